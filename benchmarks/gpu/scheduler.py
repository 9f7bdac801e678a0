"""Runs the cases in batches that fit in GPU memory. A batch warms up concurrently, and is timed one case at a time."""

import math
import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any

from benchmarks.gpu.cases import Case
from benchmarks.gpu.worker import Worker, read_crashes, set_suspended

USABLE_MEMORY_FRACTION = 0.95


@dataclass(frozen=True)
class Limits:
    """The timeouts and the concurrency of the speed stage.

    Attributes:
        timeout: Seconds for all cases.
        max_workers: The most workers that warm up concurrently.
        warmup_timeout: Seconds after which the workers that are still warming up move to the next batch.
        phase_timeout: Seconds after which a worker that is measuring or profiling is killed.
    """

    timeout: float
    max_workers: int
    warmup_timeout: float = 100
    phase_timeout: float = 120


class Scheduler:
    """Owns the workers. It calls `on_update` with the results by case name whenever one of them changes."""

    def __init__(
        self,
        cases: Sequence[Case],
        limits: Limits,
        scratch_directory: Path,
        log_path: Path,
        on_update: Callable[[dict[str, Any]], None],
    ) -> None:
        self.limits, self.on_update, self.paths = limits, on_update, (scratch_directory, log_path)
        self.deadline = time.monotonic() + limits.timeout
        self.pending = list(cases)
        self.workers: dict[str, Worker] = {}
        self.batch: list[Worker] = []
        self.retried_names: set[str] = set()
        self.crash_counts: Counter[str] = Counter()
        self.results: dict[str, Any] = {case.name: {"errors": {}} for case in cases}

    def run_cases(self) -> None:
        try:
            while (self.pending or self.batch) and time.monotonic() < self.deadline:
                self._load_workers()
                self._fill_batch()
                self._run_batch()
        finally:
            message = f"The stage ended before this case (timeout={self.limits.timeout:g} s). Increase TIMEOUT."
            for worker in self.workers.values():
                worker.stop_process(None if worker.is_stopped else message)
            for case in self.pending:
                self.results[case.name]["errors"] = self.results[case.name]["errors"] or {"scheduler": message}
            self.on_update(self.results)

    def _load_workers(self) -> None:
        """Start workers ahead of their batch: imports are slow, and need no GPU memory."""
        started = []
        for case in self.pending[: 2 * self.limits.max_workers - len(self.batch)]:
            if case.name not in self.workers:
                worker = self.workers[case.name] = Worker(case, *self.paths)
                # A retry keeps the first attempt's times until it has new ones.
                worker.result = self.results[case.name] = self.results[case.name] | worker.result
                worker.request_phase("load")
                started.append(worker)
        self._wait_for_phases(started, math.inf)

    def _fill_batch(self) -> None:
        for case in list(self.pending):
            worker = self.workers.get(case.name)
            if worker is None or worker.phase:
                continue
            if worker.is_stopped:
                self.pending.remove(case)
                continue
            usable_gib = USABLE_MEMORY_FRACTION * worker.result.get("device_memory_gib", math.inf)
            needed_gib = sum(self._get_memory_gib(member.case) for member in (*self.batch, worker))
            if not self.batch or (len(self.batch) < self.limits.max_workers and needed_gib <= usable_gib):
                self.pending.remove(case)
                self.batch.append(worker)
                worker.request_phase("warm_up")

    def _get_memory_gib(self, case: Case) -> float:
        return case.memory_gib * (2 if case.name in self.retried_names else 1)

    def _run_batch(self) -> None:
        # Half of the remaining time is kept for timing the workers that are ready.
        self._wait_for_phases(
            self.batch, min(self.limits.warmup_timeout, max((self.deadline - time.monotonic()) / 2, 1))
        )
        warming_up = [worker for worker in self.batch if worker.phase]
        ready = [worker for worker in self.batch if not worker.phase]
        set_suspended(warming_up, True)
        for worker in ready:
            self._run_phase([worker], "measure")
        self._run_phase(ready, "profile")
        for worker in ready:
            worker.stop_process()
            self._retry_if_recoverable(worker)
        set_suspended(warming_up, False)
        self.batch = warming_up

    def _run_phase(self, workers: Sequence[Worker], phase: str) -> None:
        running = [worker for worker in workers if not worker.is_stopped]
        for worker in running:
            worker.request_phase(phase)
        self._wait_for_phases(running, self.limits.phase_timeout)
        for worker in running:
            if worker.phase:
                worker.stop_process(
                    f"Phase {phase!r} did not end before its timeout of {self.limits.phase_timeout:g} s."
                )

    def _retry_if_recoverable(self, worker: Worker) -> None:
        """Queue the case again: without a method that has crashed it, or once with twice its memory estimate."""
        name, errors = worker.case.name, worker.result["errors"].values()
        crash_count = len(read_crashes(self.paths[0], worker.case))
        if crash_count > self.crash_counts[name]:
            self.crash_counts[name] = crash_count
            self.pending.insert(0, self.workers.pop(name).case)
        elif name not in self.retried_names and any("out of memory" in error for error in errors):
            self.retried_names.add(name)
            self.pending.append(self.workers.pop(name).case)

    def _wait_for_phases(self, workers: Sequence[Worker], timeout: float) -> None:
        deadline = min(self.deadline, time.monotonic() + timeout)
        while (busy := {x.connection: x for x in workers if x.phase}) and time.monotonic() < deadline:
            for connection in wait(list(busy), min(deadline - time.monotonic(), 60)):
                busy[connection].receive_result()
                self.on_update(self.results)
