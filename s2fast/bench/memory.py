"""Measures the memory that a function uses, in addition to what was allocated before it."""

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import accumulate

import psutil
import torch
from torch.profiler import ProfilerActivity, profile

SAMPLE_INTERVAL_SECONDS = 0.005


def measure_peak_bytes(function: Callable[[], object], device: torch.device) -> int:
    """Return the peak bytes that PyTorch allocates on `device` during `function()`."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        initial_bytes = torch.cuda.memory_allocated(device)
        function()
        return torch.cuda.max_memory_allocated(device) - initial_bytes
    with _suppress_stderr(), profile(activities=[ProfilerActivity.CPU], profile_memory=True) as trace:
        function()
    events = trace.profiler.kineto_results.events()
    memory_events = sorted(
        (event for event in events if event.name() == "[memory]"), key=lambda event: event.start_ns()
    )
    return max(accumulate(event.nbytes() for event in memory_events), default=0)


@contextmanager
def _suppress_stderr() -> Iterator[None]:
    """Redirect file descriptor 2, to which the profiler's C++ code writes at each start and stop."""
    saved_stderr = os.dup(2)
    try:
        with open(os.devnull, "wb") as null_file:
            os.dup2(null_file.fileno(), 2)
        yield
    finally:
        os.dup2(saved_stderr, 2)
        os.close(saved_stderr)


def measure_memory_growth(function: Callable[[], object], device: torch.device) -> int:
    """Return the peak growth of the process's or the GPU's memory, which includes allocations outside PyTorch."""

    def get_used_bytes() -> int:
        return -torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else psutil.Process().memory_info().rss

    def sample_memory() -> None:
        while not stop_event.wait(SAMPLE_INTERVAL_SECONDS):
            samples.append(get_used_bytes())

    samples, stop_event = [get_used_bytes()], threading.Event()
    sampler_thread = threading.Thread(target=sample_memory)
    sampler_thread.start()
    try:
        function()
    finally:
        stop_event.set()
        sampler_thread.join()
    return max(samples) - samples[0]


def get_graph_pool_bytes(device: torch.device) -> int:
    """Return the size of the CUDA graph memory pools. `measure_peak_bytes` misses them: a replay allocates nothing."""
    if device.type != "cuda":
        return 0
    segments = [segment for segment in torch.cuda.memory_snapshot() if segment["device"] == device.index]
    return sum(segment["total_size"] for segment in segments if tuple(segment["segment_pool_id"]) != (0, 0))
