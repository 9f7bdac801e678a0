"""Compares a case's result with its targets."""

from dataclasses import dataclass
from statistics import median
from typing import Any

from benchmarks.gpu.cases import LORA_CHANGES, MAX_FIRST_CALL_SECONDS, MIN_COPY_BANDWIDTH_FRACTION, Case

type Result = dict[str, Any]  # one entry of "cases" in speed.json
COMPUTE_BOUND_OPS = ("gated_conv",)


@dataclass(frozen=True)
class Check:
    """`value` is None if it was not measured, which counts as a miss."""

    description: str
    value: float | None
    limit: float
    is_upper_limit: bool = False

    @property
    def is_met(self) -> bool:
        if self.value is None:
            return False
        return self.value <= self.limit if self.is_upper_limit else self.value >= self.limit

    def __str__(self) -> str:
        value = "not measured" if self.value is None else f"{self.value:.4g}"
        return f"{self.description}: {value} (target {'≤' if self.is_upper_limit else '≥'} {self.limit:g})"


def get_median_seconds(result: Result, method: str) -> float | None:
    """Return the median time of a call, scaled to the case's step count if `method` ran another."""
    if (measurement := result.get("contenders", {}).get(method)) is None:
        return None
    return median(measurement["seconds"]) * result["step_count"] / measurement.get("step_count", result["step_count"])


def compute_speedup(result: Result, method: str, baseline: str) -> float | None:
    seconds, baseline_seconds = get_median_seconds(result, method), get_median_seconds(result, baseline)
    return baseline_seconds / seconds if seconds and baseline_seconds else None


def check_targets(case: Case, result: Result) -> list[Check]:
    checks = [
        Check(f"{x.method} speedup over {x.baseline}", compute_speedup(result, x.method, x.baseline), x.min_speedup)
        for x in case.targets
    ]
    for name, measurement in result.get("contenders", {}).items():
        if name in LORA_CHANGES:
            checks.append(Check(f"{name} captures in a call", max(measurement["captures"]), 0, is_upper_limit=True))
    for name, row in result.get("bandwidth", {}).items():
        if name not in COMPUTE_BOUND_OPS:
            checks.append(
                Check(f"{name} fraction of copy bandwidth", row["copy_fraction"], MIN_COPY_BANDWIDTH_FRACTION)
            )
    if "first_call_seconds" in result:
        checks.append(Check("seconds", result["first_call_seconds"], MAX_FIRST_CALL_SECONDS, is_upper_limit=True))
    return checks


def find_misses(case: Case, result: Result) -> list[Check]:
    return [check for check in check_targets(case, result) if not check.is_met]
