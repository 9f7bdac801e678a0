"""A process that runs the phases of one case's benchmark on request."""

import multiprocessing
import os
import pkgutil
import time
from collections.abc import Iterable
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from traceback import format_exc
from typing import Any

import psutil

from benchmarks.gpu.cases import Case
from tests.gpu.processes import get_process_tree, kill_process_tree

# Inductor's default is a compile process for each core, in every worker.
ENVIRONMENT = {"OMP_NUM_THREADS": "1", "TORCHINDUCTOR_COMPILE_THREADS": "3", "HF_HUB_OFFLINE": "1"}


def get_crash_directory(scratch_directory: Path, case: Case) -> Path:
    """Return the directory that has a file for each method of `case` whose call has not ended normally."""
    path = scratch_directory / f"{case.name}-crashes"
    path.mkdir(exist_ok=True)
    return path


def read_crashes(scratch_directory: Path, case: Case) -> dict[str, str]:
    """Return the error of each method that has crashed a worker of `case`."""
    return {path.name: path.read_text("utf-8") for path in get_crash_directory(scratch_directory, case).iterdir()}


def serve_requests(case: Case, connection: Connection, scratch_directory: Path, log_path: Path) -> None:
    """In the worker process, run each phase whose name is received, and send the result and any traceback."""
    os.environ.update(ENVIRONMENT)
    with log_path.open("ab") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    benchmark = pkgutil.resolve_name(case.benchmark)(case, scratch_directory)
    with suppress(EOFError):
        while phase := connection.recv():
            start, error = time.monotonic(), None
            try:
                getattr(benchmark, f"run_{phase}_phase")()
            except Exception:
                error = format_exc()
            duration = time.monotonic() - start
            print(f"[{time.strftime('%X')}] {case.name}: {phase} took {duration:.1f} s. {error or ''}", flush=True)
            connection.send((benchmark.result, duration, error))


class Worker:
    """The scheduler's handle on a worker process.

    Attributes:
        result: The benchmark's latest result, with "errors" and "phase_seconds".
        phase: The phase that has been requested and has not ended.
        is_stopped: Whether the process has ended, because of a failure, a skip or `stop_process`.
    """

    def __init__(self, case: Case, scratch_directory: Path, log_path: Path) -> None:
        context = multiprocessing.get_context("spawn")  # a forked process cannot use CUDA
        self.case, self.is_stopped = case, False
        self.result: dict[str, Any] = {"errors": {}, "phase_seconds": {}}
        self.phase: str | None = None
        self.connection, child_connection = context.Pipe()
        self.process = context.Process(
            target=serve_requests, args=(case, child_connection, scratch_directory, log_path)
        )
        self.process.start()
        child_connection.close()

    def request_phase(self, phase: str) -> None:
        self.phase = phase
        with suppress(OSError):  # `receive_result` reports a process that has died
            self.connection.send(phase)

    def receive_result(self) -> None:
        """Store the response to the requested phase. Stop the process if the phase failed or the case is skipped."""
        try:
            result, duration, error = self.connection.recv()
        except (EOFError, OSError):
            self.process.join(5)
            self.stop_process(f"The worker exited with code {self.process.exitcode}.")
            return
        self.result.update(result)
        self.result["phase_seconds"][self.phase] = round(duration, 1)
        if error or "skipped" in result:
            self.stop_process(error)
        self.phase = None

    def stop_process(self, error: str | None = None) -> None:
        """Kill the process, which frees its GPU memory. Record `error` under the unfinished phase."""
        if error:
            self.result["errors"][self.phase or "scheduler"] = error
        if not self.is_stopped:
            if self.process.is_alive():
                kill_process_tree(self.process.pid)
            self.process.join()
            self.connection.close()
        self.is_stopped, self.phase = True, None


def set_suspended(workers: Iterable[Worker], is_suspended: bool) -> None:
    for worker in workers:
        for process in get_process_tree(worker.process.pid):
            with suppress(psutil.NoSuchProcess):
                process.suspend() if is_suspended else process.resume()
