"""Runs ranks as real processes, on gloo over loopback. They fork from one server, so imports run only once."""

import json
import multiprocessing
import os
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed import run

TORCHRUN_FLAGS = "--nproc-per-node 2 --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0 --local-addr 127.0.0.1"
LOOPBACK_ENVIRONMENT = {"GLOO_SOCKET_IFNAME": "lo"}


def _run_processes(target, *arguments):
    """Run `target(*args)` in one process for each `args` in `arguments`, and return the exit codes."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["tests.support.preload"])
    processes = [context.Process(target=target, args=args) for args in arguments]
    try:
        for process in processes:
            process.start()
        for process in processes:
            process.join(150)
        return [process.exitcode for process in processes]
    finally:
        for process in filter(lambda x: x.is_alive(), processes):
            process.terminate()  # torchrun passes this signal on to its ranks


def _run_rank(function, rank, world_size, directory):
    os.environ |= LOOPBACK_ENVIRONMENT | {"S2FAST_TIMEOUT": "60"}
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{directory}/store", rank=rank, world_size=world_size)
    (directory / f"{rank}.json").write_text(json.dumps(function(rank)))


def run_on_ranks(function, world_size, directory):
    """Return the result of `function(rank)` on each rank, or None for a rank that did not return."""
    _run_processes(_run_rank, *((function, rank, world_size, directory) for rank in range(world_size)))
    return [
        json.loads(path.read_text()) if (path := directory / f"{rank}.json").exists() else None
        for rank in range(world_size)
    ]


def _launch_torchrun(arguments, directory):
    os.environ |= LOOPBACK_ENVIRONMENT
    torch.set_num_threads(1)
    for descriptor, name in enumerate(("stdout", "stderr"), 1):
        os.dup2(os.open(directory / name, os.O_WRONLY | os.O_CREAT | os.O_APPEND), descriptor)
    run.main([*TORCHRUN_FLAGS.split(), "--start-method", "fork", "--run-path", *arguments])


def run_torchrun(directory, script, *arguments):
    """Run `script`, a path in this repository, on two ranks, and return their standard output."""
    exit_codes = _run_processes(_launch_torchrun, ([str(Path(__file__).parents[2] / script), *arguments], directory))
    assert exit_codes == [0], (directory / "stderr").read_text()
    return (directory / "stdout").read_text()
