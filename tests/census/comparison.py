"""Compares a compiled pipeline with the oracle in fp32, in each of its modes."""

from dataclasses import dataclass, replace
from enum import StrEnum

import torch

import s2fast
from tests.census.oracle import run_pipeline, run_reference_s2
from tests.support.oracle import compute_max_relative_error

TOLERANCE, LOOSE_TOLERANCE = 1e-5, 1e-3
S2_SCALE = 1.0  # ω, so that the correction is far above the tolerance
MIN_GUIDED_FRACTION = 0.6


class Status(StrEnum):
    PASSED = "passed"
    UNSUPPORTED = "unsupported"  # s2fast raised UnsupportedError
    FAILED = "failed"
    NOT_BUILT = "not built"  # the pipeline has no entry
    STOCK_FAILED = "not checked"  # the stock pipeline does not run in this dtype


@dataclass(frozen=True)
class ModeResult:
    """`detail` is a sentence that explains `status`. `error` is the relative error against the oracle."""

    status: Status
    detail: str = ""
    error: float = 0
    is_fused: bool = False


def describe_unsupported(error):
    """Return the `ModeResult` for an `UnsupportedError`, with the first sentence of its message."""
    return ModeResult(Status.UNSUPPORTED, str(error).partition(". ")[0].removesuffix(".") + ".")


def check_mode(entry, mode):
    """Return the `ModeResult` of one mode.

    On a sensitive model, two loops agree within `TOLERANCE` only if they round identically, which needs stock blocks.
    The default backend must then meet `LOOSE_TOLERANCE`.
    """
    if not entry.sensitive:
        return _compare_with_oracle(entry, mode, TOLERANCE)
    if (result := _compare_with_oracle(entry, mode, LOOSE_TOLERANCE)).status != Status.PASSED:
        return result
    return _compare_with_oracle(entry, replace(mode, uncond_weight=None), TOLERANCE, backend="stock")


def _compare_with_oracle(entry, mode, tolerance, **options):
    """Check a cold call, which has to discover the blocks and branches during a guided step, and a warm call."""
    case = entry.build_case(mode)
    try:
        case.compile(s2_scale=S2_SCALE, **options)
        cold, run = run_pipeline(case, mode.arguments), case.run
        warm = run_pipeline(case, mode.arguments)
    except s2fast.UnsupportedError as error:
        return describe_unsupported(error)
    if not torch.equal(cold, warm) or run.masks != case.run.masks:
        return ModeResult(Status.FAILED, "The warm call's result differs from the cold call's.")
    if (guided_count := sum(map(bool, run.masks))) < MIN_GUIDED_FRACTION * len(run.masks):
        return ModeResult(Status.FAILED, f"Only {guided_count} of {len(run.masks)} steps are guided.")
    s2fast.restore(case.pipe)
    expected = run_reference_s2(entry, case, mode, run.masks, S2_SCALE)
    if (effect := compute_max_relative_error(expected, run_pipeline(case, mode.arguments))) < 10 * TOLERANCE:
        return ModeResult(Status.FAILED, f"S² changes the result by only {effect:.0e}.")
    error = compute_max_relative_error(cold, expected)
    status = Status.PASSED if error < tolerance else Status.FAILED
    return ModeResult(status, f"The relative error is {error:.0e}.", error, run.backend == "fused")
