"""Fixtures that time a function against a baseline, record metrics and assert targets."""

import gc
from functools import partial
from statistics import median

import pytest
import torch

from s2fast.bench.timing import measure_seconds

METRIC_LINES = pytest.StashKey[list[str]]()


@pytest.fixture
def record_metric(request):
    """Return a function that adds `value` with its `unit` to the terminal summary, and returns `value`."""

    def record_value(unit, value):
        request.config.stash.setdefault(METRIC_LINES, []).append(f"{request.node.name}: {value:.2f} {unit}")
        request.node.user_properties.append((unit, value))
        return value

    return record_value


@pytest.fixture
def assert_target():
    """Return a function that asserts a performance target, as opposed to correctness."""

    def assert_met(is_met):
        assert is_met, "the target is missed; the terminal summary has the measured value"

    return assert_met


@pytest.fixture
def measure_speedup(benchmark, record_metric):
    """Return a function that times `function` and `baseline` alternately, and returns the ratio of their medians."""

    @torch.no_grad()
    def time_pair(function, baseline, repeat_count):
        baseline_times = []
        function()  # both are warmed up
        measure_seconds(baseline)
        benchmark.pedantic(
            lambda: measure_seconds(function),
            setup=lambda: baseline_times.append(measure_seconds(baseline)),
            rounds=repeat_count,
        )
        benchmark.extra_info["speed-up"] = median(baseline_times) / benchmark.stats.stats.median
        return record_metric("times as fast", benchmark.extra_info["speed-up"])

    return time_pair


@pytest.fixture
def compare_with_baseline(measure_speedup):
    """Return a function that returns the speedup of `method` over `baseline`, two methods of a `SpeedBenchmark`."""

    def compare_methods(speed_benchmark, baseline, repeat_count=3, method="s2fast"):
        call_method = speed_benchmark.call_method
        if method != "s2fast":
            call_method("s2fast")  # the baseline uses this call's masks
        return measure_speedup(partial(call_method, method), partial(call_method, baseline), repeat_count)

    return compare_methods


@pytest.fixture(autouse=True)
def _reset_compiler():
    yield
    torch.compiler.reset()
    gc.collect()


def pytest_terminal_summary(terminalreporter, config):
    terminalreporter.section("metrics (times are interleaved medians)")
    for line in config.stash.get(METRIC_LINES, []):
        terminalreporter.line(line)
