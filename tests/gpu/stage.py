"""Runs the tests marked `gpu` in parallel, and writes tests.json and tests.log."""

import json
import math
import os
import subprocess
import sys
import time
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path

from s2fast.utils.atomic_io import write_json
from tests.gpu.processes import kill_process_tree
from tests.gpu.summary import StageSummary, get_last_error_line

ROOT = Path(__file__).parents[2]
TEST_TIMEOUT = 150  # seconds; pytest 9 then logs the stack and exits the worker
MAX_WORKER_RESTARTS = 50
MAX_NAMES_PER_ERROR = 4


def run_tests_stage(
    pytest_arguments: Sequence[str], output_directory: Path, timeout: float, worker_count: int, is_dry_run: bool
) -> StageSummary:
    """The stage passes if pytest ends within `timeout` seconds, a test passes, and all others pass or are skipped."""
    start, report_path = time.monotonic(), output_directory / "tests.json"
    write_json(report_path, {"stage": "tests", "rehearsal": is_dry_run, "tests": {}})
    command = [sys.executable, "-u", "-m", "pytest", "-m", "gpu", "--verbose", "--tb=short", *pytest_arguments]
    command += ["-p", "tests.gpu.plugin", f"--stage-report={report_path}", "--continue-on-collection-errors"]
    # With chunks of one test, the workers follow the order of the plugin. xdist replaces a worker that exits.
    command += [f"--numprocesses={worker_count}", "--maxschedchunk=1", f"--max-worker-restart={MAX_WORKER_RESTARTS}"]
    if not is_dry_run:
        command += ["-o", f"faulthandler_timeout={TEST_TIMEOUT}", "-o", "faulthandler_exit_on_timeout=true"]
    environment = os.environ | {"OMP_NUM_THREADS": "1", "TORCHINDUCTOR_COMPILE_THREADS": "1"}
    log_path = output_directory / "tests.log"
    with log_path.open("wb") as log:
        process = subprocess.Popen(command, cwd=ROOT, env=environment, stdout=log, stderr=subprocess.STDOUT)
        try:
            exit_code = process.wait(None if math.isinf(timeout) else timeout)
        except subprocess.TimeoutExpired:
            exit_code = None
        finally:
            if process.poll() is None:
                kill_process_tree(process.pid)
                process.wait()

    report = json.loads(report_path.read_bytes())
    outcomes = Counter(test["outcome"] for test in report["tests"].values())
    passed = exit_code == 0 and "passed" in outcomes and outcomes.keys() <= {"passed", "skipped"}
    report |= {"passed": passed, "timed_out": exit_code is None, "seconds": round(time.monotonic() - start)}
    write_json(report_path, report)
    counts = ", ".join(f"{count} {outcome}" for outcome, count in outcomes.items()) or "no test ran"
    lines = [f"tests: {counts} in {report['seconds']} s{', timed out' * report['timed_out']}"]
    if not outcomes:
        lines.append(f"  {get_last_error_line(log_path.read_text(errors='replace'))}")
    return StageSummary(passed, [*lines, *_format_failures(report["tests"])])


def _format_failures(tests: dict[str, dict]) -> list[str]:
    """Return each distinct error line, followed by the tests that ended with it."""
    names_by_error = defaultdict(list)
    for name, test in tests.items():
        if test["outcome"] in ("failed", "interrupted"):
            error = get_last_error_line(test.get("message", "The test was running at the timeout."))
            names_by_error[error].append(name.removeprefix("tests/"))
    lines = []
    for error, names in names_by_error.items():
        lines += [f"  {error}", *(f"    {name}" for name in names[:MAX_NAMES_PER_ERROR])]
        if len(names) > MAX_NAMES_PER_ERROR:
            lines.append(f"    and {len(names) - MAX_NAMES_PER_ERROR} more")
    return lines
