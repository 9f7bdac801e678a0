"""Runs the GPU tests and the GPU benchmarks. docs/gpu-check.md describes the stages and their output files.

The modules tests.gpu.plugin and benchmarks.gpu describe the order of the work and the recovery from failures.
"""

import argparse
import math
import os
import signal
import sys
from collections.abc import Sequence
from pathlib import Path

from benchmarks.gpu.cases import CASES
from benchmarks.gpu.scheduler import Limits
from benchmarks.gpu.stage import run_speed_stage
from tests.gpu import DRY_RUN_VARIABLE
from tests.gpu.stage import run_tests_stage
from tests.gpu.summary import format_summaries

DEFAULT_TIMEOUTS = {"tests": 270, "speed": 420}  # seconds
MAX_WORKERS = 16


def parse_arguments(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m tests.gpu", description=__doc__)
    names = [case.name for case in CASES]
    parser.add_argument("stages", nargs="*", metavar="STAGE", help="tests or speed (default: both)")
    parser.add_argument("--out", type=Path, required=True, metavar="DIR", help="the output directory")
    parser.add_argument("--cases", nargs="+", choices=names, default=names, help="speed cases, in the order to run")
    parser.add_argument("--tests", default="", metavar="EXPRESSION", help="select tests, as with pytest -k")
    parser.add_argument("--timeout", type=float, metavar="SECONDS", help=f"of each stage (default: {DEFAULT_TIMEOUTS})")
    worker_count = min(os.cpu_count() or 1, MAX_WORKERS)
    parser.add_argument("--workers", type=int, default=worker_count, help="concurrent processes (default: %(default)s)")
    parser.add_argument("--rehearse", action="store_true", help="run on the CPU with small models, and ignore targets")
    arguments = parser.parse_args(argv)
    if unknown := [stage for stage in arguments.stages if stage not in DEFAULT_TIMEOUTS]:
        parser.error(f"unknown stage {unknown[0]!r} (choose from {', '.join(DEFAULT_TIMEOUTS)})")
    if arguments.workers < 1 or (arguments.timeout is not None and not arguments.timeout > 0):
        parser.error("--workers and --timeout must be positive")
    return arguments


def main(argv: Sequence[str] | None = None) -> int:
    arguments = parse_arguments(argv)
    output_directory, is_dry_run = arguments.out.resolve(), arguments.rehearse
    output_directory.mkdir(parents=True, exist_ok=True)
    if is_dry_run:  # for the child processes
        os.environ.update({DRY_RUN_VARIABLE: "1", "CUDA_VISIBLE_DEVICES": ""})
    summaries = []
    for stage in arguments.stages or DEFAULT_TIMEOUTS:
        timeout = arguments.timeout or (math.inf if is_dry_run else DEFAULT_TIMEOUTS[stage])
        print(f"Running the {stage} stage. Its log is {output_directory / stage}.log", flush=True)
        if stage == "tests":
            selection = ["tests", "-k", arguments.tests]
            summaries.append(run_tests_stage(selection, output_directory, timeout, arguments.workers, is_dry_run))
        else:
            cases_by_name = {case.name: case for case in CASES}
            cases = [cases_by_name[name] for name in dict.fromkeys(arguments.cases)]
            summaries.append(run_speed_stage(cases, output_directory, Limits(timeout, arguments.workers), is_dry_run))
    print(format_summaries(summaries))
    return 0 if all(summary.passed for summary in summaries) else 1


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the stages kill their workers
    sys.exit(main())
