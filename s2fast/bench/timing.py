"""Wall-clock timing that waits for the device."""

import time
from collections.abc import Callable, Mapping

import torch
from tqdm import tqdm


def measure_seconds(function: Callable[[], object]) -> float:
    return time_call(function)[1]


def time_call[T](function: Callable[[], T]) -> tuple[T, float]:
    """Return the result of `function()`, and the seconds until the device has finished its work."""
    start = time.perf_counter()
    result = function()
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    elif torch.backends.mps.is_available():
        torch.mps.synchronize()
    return result, time.perf_counter() - start


def time_interleaved(methods: Mapping[str, Callable[[], object]], repeat_count: int) -> dict[str, list[float]]:
    """Return `repeat_count` times for each of `methods`, which the caller has warmed up.

    The methods alternate, so that drift in the machine's speed affects them equally.
    """
    times: dict[str, list[float]] = {name: [] for name in methods}
    for name in tqdm(list(methods) * repeat_count, desc="Timing", unit="call", leave=False, disable=None):
        times[name].append(measure_seconds(methods[name]))
    return times
