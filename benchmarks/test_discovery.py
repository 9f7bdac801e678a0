"""The time that block discovery, plan validation and branch detection add to a call."""

import time

import pytest
import torch

from benchmarks.builders import create_benchmark
from s2fast.pipelines.branch_detection import BranchDetector
from s2fast.pipelines.tape import Tape
from s2fast.runtime.discovery.plan_validation import PlanValidator
from s2fast.runtime.discovery.spec_cache import TransformerSpecCache

STEP_COUNT = 4
TIMED_METHODS = (
    (TransformerSpecCache, "get_traced_spec"),
    (PlanValidator, "validate_plan"),
    (BranchDetector, "analyze_tape"),
    (Tape, "record_op"),
    (Tape, "add_leaf"),
)


@pytest.mark.parametrize(
    ("name", "depth", "size"),
    [
        ("sana", None, {"height": 256, "width": 256}),
        ("flux2-klein-4b", 12, {"height": 128, "width": 128}),
        ("z-image", 12, {"height": 128, "width": 128}),
    ],
)
def test_discovery_costs_1_step_when_cold_and_1_percent_when_warm(
    monkeypatch, record_metric, assert_target, name, depth, size
):
    """The cold time includes the self-checks of the fused blocks, which first run during plan validation."""
    durations = []

    def add_timer(function):
        def wrapper(*args, **kwargs):
            start = time.perf_counter()
            try:
                return function(*args, **kwargs)
            finally:
                durations.append(time.perf_counter() - start)

        return wrapper

    for owner, method in TIMED_METHODS:
        monkeypatch.setattr(owner, method, add_timer(getattr(owner, method)))
    speed_benchmark = create_benchmark(name, "cpu", torch.bfloat16, STEP_COUNT, depth, size)
    speed_benchmark.call_method("s2fast")
    cold_seconds = sum(durations)
    durations.clear()
    speed_benchmark.call_method("s2fast")
    cold_steps = record_metric("steps in the first call", cold_seconds / (speed_benchmark.run.seconds / STEP_COUNT))
    warm_percent = record_metric("% of a later call", 100 * sum(durations) / speed_benchmark.run.seconds)
    assert_target(cold_steps <= 1 and warm_percent < 1)
