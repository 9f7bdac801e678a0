"""Measures the sample quality of S² and other guidance methods, and writes tables and charts. It is resumable."""

import argparse
import hashlib
import json
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from dataclasses import asdict
from functools import partial
from pathlib import Path

import torch
from tqdm import tqdm

import s2fast
from benchmarks.quality.experiments import build_sections
from benchmarks.quality.report import write_report
from benchmarks.quality.worker import initialize_worker, run_experiment, train_task
from s2fast.bench.machine import describe_machine


def compute_code_version():
    """Return a hash of all code and weights that affect a score, so that a change invalidates the cached scores."""
    benchmark_directory, package_directory = Path(__file__).parent, Path(s2fast.__file__).parent
    benchmark_files = [benchmark_directory / f"{name}.py" for name in ("methods", "metrics", "tasks", "worker")]
    files = sorted([*benchmark_files, *package_directory.rglob("*.py"), *package_directory.rglob("*.safetensors")])
    return hashlib.sha256(b"".join(path.read_bytes() for path in files)).hexdigest()[:12]


def describe_setup():
    """Return the hardware and versions, on which the locally trained classifier and toys depend."""
    machine = describe_machine(torch.device("cpu"))
    return "; ".join(f"{name} {value}" for name, value in machine.items() if name != "threads")


def main(argv=None):
    parser = argparse.ArgumentParser(prog="python -m benchmarks.quality", description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("benchmarks/results/quality"))
    parser.add_argument("--work", type=Path, default=Path("build/quality"), help="trained models and cached scores")
    parser.add_argument("--data", type=Path, default=Path("/usr/share/datasets/fashion-mnist"))
    parser.add_argument("--samples", type=int, default=500)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--training", type=float, default=1.0, help="scales the toys' and the classifier's training")
    parser.add_argument("--jobs", type=int, default=os.cpu_count())
    parser.add_argument(
        "--sections", nargs="+", choices=build_sections(), help="measure these again, and keep the others"
    )
    flags = parser.parse_args(argv)
    if not flags.data.is_dir():
        parser.error(f"{flags.data} is missing. Run `apt-get install dataset-fashion-mnist`, or pass --data.")
    for directory in (flags.work, flags.out):
        directory.mkdir(parents=True, exist_ok=True)

    def make_cache_key(experiment, seed):
        return json.dumps([asdict(experiment), seed, flags.samples, flags.training], sort_keys=True)

    log_path, plan = flags.work / f"scores-{compute_code_version()}.jsonl", build_sections()
    stored = json.loads((flags.out / "quality.json").read_bytes()) if flags.sections else {"sections": {}}
    if stored.setdefault("samples", flags.samples) != flags.samples:
        parser.error(
            f"--samples is {flags.samples}, but the stored sections have {stored['samples']}, and distances depend "
            f"on the sample count. Pass --samples {stored['samples']}, or omit --sections."
        )
    plan = {name: plan[name] for name in flags.sections or plan}
    log_path.touch()
    scores_by_key = dict(map(json.loads, filter(lambda line: line.endswith("}]"), log_path.read_text().splitlines())))
    jobs = [(x, seed) for rows in plan.values() for row in rows.values() for x in row for seed in range(flags.seeds)]
    pending = {make_cache_key(*job): job for job in jobs if make_cache_key(*job) not in scores_by_key}
    with (
        ProcessPoolExecutor(flags.jobs, multiprocessing.get_context("spawn"), initialize_worker) as workers,
        log_path.open("a") as file,
    ):
        list(workers.map(partial(train_task, flags), {experiment.task for experiment, _ in pending.values()}))
        results = workers.map(partial(run_experiment, flags), *zip(*pending.values(), strict=True)) if pending else ()
        for key, result in zip(tqdm(pending, unit="experiment"), results, strict=True):
            scores_by_key[key] = result
            # The leading newline ends a line that an interruption truncated.
            print("\n" + json.dumps([key, result]), end="", file=file, flush=True)

    def make_entry(experiment):
        seed_scores = [scores_by_key[make_cache_key(experiment, seed)] for seed in range(flags.seeds)]
        return asdict(experiment) | {"seeds": seed_scores}

    new_sections = {
        section: {name: list(map(make_entry, row)) for name, row in rows.items()} for section, rows in plan.items()
    }
    setups = stored.get("setups", {}) | dict.fromkeys(new_sections, describe_setup())
    write_report(stored | {"sections": stored["sections"] | new_sections, "setups": setups}, flags.out)


if __name__ == "__main__":
    main()
