"""Generate images or videos with S²-Guidance. Repeating a command resumes it; torchrun divides the work among ranks."""

import argparse
import os
import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
from tqdm import tqdm

import s2fast
from s2fast.cli.flags import add_option_flags, build_options
from s2fast.cli.job import Job, add_job_flags
from s2fast.cli.media import is_complete_result
from s2fast.cli.prompts import make_slug
from s2fast.cli.records import Record, describe_differences, get_resume_settings, read_record, save_result
from s2fast.errors import OptionError
from s2fast.integrations.serving_requests import DEFAULT_S2_SEED
from s2fast.options import Options, Seed
from s2fast.parallel.ranks import check_ranks_match, gather_from_ranks, get_timeout
from s2fast.runtime.state import require_process_group
from s2fast.utils.atomic_io import prepare_directory

type Task = tuple[Path, Record]  # the output path and the record of one result


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_job_flags(parser)
    add_option_flags(parser, default_s2_seed=None)


def run_command(flags: argparse.Namespace) -> None:
    options = build_options(flags, s2_seed=DEFAULT_S2_SEED if flags.s2_seed is None else flags.s2_seed)
    rank, world_size = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    if world_size > 1 and flags.device in (None, "cuda") and torch.cuda.is_available():
        flags.device = f"cuda:{os.environ.get('LOCAL_RANK', 0)}"
    job = Job.from_flags(flags)
    job.validate_settings(options)
    with _open_process_group(world_size, job.device, sends_tensors=bool(options.parallel)):
        # All ranks use the value of rank 0, which it reads before any of them writes a result.
        s2_seed = _select_s2_seed(job, options) if rank == 0 else None
        s2_seed = gather_from_ranks(s2_seed)[0] if world_size > 1 else s2_seed
        options = options.with_overrides(s2_seed=s2_seed if flags.s2_seed is None else None)
        if world_size > 1:
            first_record = job.make_record(options, job.prompts[0], flags.seed[0])
            check_ranks_match(get_resume_settings(first_record) | {"seed": flags.seed, "prompts": job.prompts})
        if options.parallel:
            require_process_group()
            # All ranks must run the same tasks, so only rank 0 reads the output directory.
            tasks = _list_pending_tasks(job, options, slice(None)) if rank == 0 else []
            broadcast_tasks = gather_from_ranks([(str(path), record) for path, record in tasks])[0]
            _run_tasks(job, options, [(Path(path), record) for path, record in broadcast_tasks], rank)
            return
    # The ranks are independent from here on, and need no process group.
    _run_tasks(job, options, _list_pending_tasks(job, options, slice(rank, None, world_size)), rank)


@contextmanager
def _open_process_group(world_size: int, device: torch.device, sends_tensors: bool) -> Iterator[None]:
    """Initialize the default process group. NCCL needs a GPU per rank, so it is used only if `sends_tensors`."""
    if world_size == 1:
        yield
        return
    if device.type == "cuda":
        torch.cuda.set_device(device)
    if device.type == "cuda" and sends_tensors:
        # Without `device_id`, NCCL binds to LOCAL_RANK, which can differ from --device.
        dist.init_process_group("cpu:gloo,cuda:nccl", timeout=get_timeout(), device_id=device)
    else:
        dist.init_process_group("gloo", timeout=get_timeout())
    try:
        yield
    finally:
        dist.destroy_process_group()


def _run_tasks(job: Job, options: Options, tasks: list[Task], rank: int) -> None:
    if not tasks:
        return
    pipe = s2fast.compile(job.load_pipeline(), **asdict(options), description=job.description)
    for path, record in tqdm(tasks, unit="result", disable=True if rank else None):
        media, run = job.generate_media(pipe, record), s2fast.last_run(pipe)
        assert run is not None
        if rank == 0 or not options.parallel:
            full_record = record | {"scheduler": type(pipe.scheduler).__name__, "run": asdict(run)}
            # Another process may have written to `path` in the meantime, in which case `_is_complete` raises.
            save_result(media, full_record, path, partial(_is_complete, path, record, job.flags.overwrite))
            tqdm.write(str(path))


def _select_s2_seed(job: Job, options: Options) -> Seed:
    """Return the `s2_seed` of the stored results, unless the user has set it or they are to be overwritten.

    That is the value of this command's results, or else the value that all results in the directory have.
    """
    if job.flags.s2_seed is not None or job.flags.overwrite:
        return options.s2_seed
    for paths in ((path for path, _ in _list_tasks(job, options)), job.flags.out.glob("*-seed*.json")):
        records = filter(None, map(read_record, paths))
        if len(stored_seeds := {record["options"]["s2_seed"] for record in records if record["options"]}) == 1:
            if (stored_seed := stored_seeds.pop()) != options.s2_seed:
                print(f"Using --s2-seed {stored_seed}, like the results in {job.flags.out}.")
            return stored_seed
    return options.s2_seed


def _list_pending_tasks(job: Job, options: Options, shard: slice) -> list[Task]:
    """Return the tasks in `shard` that have no complete result yet."""
    prepare_directory(job.flags.out)
    tasks = _list_tasks(job, options)[shard]
    pending_tasks = [(path, record) for path, record in tasks if not _is_complete(path, record, job.flags.overwrite)]
    if len(pending_tasks) < len(tasks):
        print(f"Keeping {len(tasks) - len(pending_tasks)} existing results.")
    return pending_tasks


def _list_tasks(job: Job, options: Options) -> list[Task]:
    """Return a task for each prompt and seed. A stored result keeps its path, even if its prompt's slug has changed."""
    stored_paths = defaultdict(list)  # by (prompt number, seed)
    for path in job.flags.out.glob("*.json"):
        if match := re.fullmatch(r"(\d+)-.*-seed(\d+)", path.stem):
            stored_paths[int(match[1]), int(match[2])].append(path.with_suffix(job.file_suffix))
    tasks = []
    for number, prompt in enumerate(job.prompts, 1):
        for seed in job.flags.seed:
            path = job.flags.out / f"{number:04}-{make_slug(prompt)}-seed{seed}{job.file_suffix}"
            if path not in (candidates := stored_paths[number, seed]):
                path = next((other for other in candidates if (read_record(other) or {}).get("prompt") == prompt), path)
            tasks.append((path, job.make_record(options, prompt, seed)))
    return tasks


def _is_complete(path: Path, record: Record, overwrite: bool) -> bool:
    """Return whether `path` has a valid result for `record`, and is not to be overwritten.

    Raises:
        OptionError: If `path` or its JSON file has other content, and `overwrite` is false.
    """
    existing_paths = [file for file in (path.with_suffix(".json"), path) if file.exists() and file.stat().st_size]
    if overwrite or not existing_paths:
        return False
    if (stored_record := read_record(path)) is None or (differences := describe_differences(stored_record, record)):
        detail = "" if stored_record is None else f" (it differs in {differences})"
        raise OptionError(
            f"{existing_paths[0]} exists, and was not generated with these settings{detail}. "
            "Pass --overwrite, or another --out."
        )
    return is_complete_result(path)
