"""Compares a compiled pipeline with the oracle in fp16 and bf16.

Rounding errors there can be as large as the effect of S² at its usual ω, so no fixed tolerance would detect a wrong
correction. Each criterion is relative to the oracle's own results instead.
"""

import torch

import s2fast
from tests.census.casting import StockPipelineError, build_cast_case, draw_noise_in_fp32
from tests.census.comparison import ModeResult, Status, describe_unsupported
from tests.census.oracle import run_pipeline, run_reference_s2
from tests.gpu.errors import compute_relative_error

DTYPES = {"fp16": torch.float16, "bf16": torch.bfloat16}
S2_SCALE = 8.0  # ω, so that the correction exceeds the rounding errors of the loop and of CFG
MAX_ERROR_RATIO = 1.5  # s2fast's error against fp32, over the oracle's: two draws of the same rounding noise
MAX_EFFECT_DEVIATION = 0.1  # between the sizes of the changes that s2fast and the oracle make to the stock result
# The distance to the oracle, over the size of its change. A missing correction gives 1. Rounding alone gives 0.45 for
# Wan-Animate-2 in bf16, where the oracle is itself 0.7 from fp32. `MAX_ERROR_RATIO` bounds the precision.
MAX_NOISE_RATIO = 0.75


def select_mode(entry):
    """Return the first mode with a known `uncond_weight`, where cond can be mistaken, or else the first mode."""
    return min(entry.modes.values(), key=lambda mode: mode.uncond_weight is None)


def build_cpu_case(entry, mode, dtype):
    """Return the result of `build_cast_case`. The VAE keeps its dtype if the stock pipeline fails with it cast."""
    try:
        return build_cast_case(entry, mode, "cpu", dtype)
    except StockPipelineError:
        return build_cast_case(entry, mode, "cpu", dtype, casts_vae=False)


@draw_noise_in_fp32()
def check_dtype(entry, dtype):
    """Return the `ModeResult` of one mode of `entry` in `dtype`."""
    fp32_mode = select_mode(entry)
    try:
        case, mode, stock = build_cpu_case(entry, fp32_mode, dtype)
    except StockPipelineError as error:
        return ModeResult(Status.STOCK_FAILED, str(error))
    try:
        actual = run_pipeline(case.compile(s2_scale=S2_SCALE), mode.arguments)
    except s2fast.UnsupportedError as error:
        return describe_unsupported(error)
    masks = case.run.masks
    s2fast.restore(case.pipe)
    expected = run_reference_s2(entry, case, mode, masks, S2_SCALE)
    exact = run_reference_s2(entry, entry.build_case(fp32_mode), fp32_mode, masks, S2_SCALE)
    from_uncond = run_reference_s2(entry, case, mode, masks, S2_SCALE, "u") if mode.uncond_weight else None
    return judge_result(actual, expected, exact, stock, from_uncond)


def judge_result(actual, expected, exact, stock, from_uncond):
    """Return the `ModeResult` of s2fast's output `actual`. All arguments are vectors from `run_pipeline`.

    Args:
        expected: The oracle's output in the same dtype.
        exact: The oracle's output in fp32.
        stock: The output without S², in the same dtype.
        from_uncond: Like `expected`, with the correction computed from uncond. None if there is no uncond.
    """
    distance, effect = (actual - expected).norm(), (expected - stock).norm()
    effect_ratio = (actual - stock).norm() / effect
    error, oracle_error = compute_relative_error(actual, exact), compute_relative_error(expected, exact)
    # Each comparison is false for NaN.
    if not abs(effect_ratio - 1) < MAX_EFFECT_DEVIATION:
        return ModeResult(Status.FAILED, f"The effect of S² is {effect_ratio:.2f} times the reference loop's.", error)
    if not distance < MAX_NOISE_RATIO * effect:
        return ModeResult(Status.FAILED, f"The error is {distance / effect:.2f} times the effect of S².", error)
    if from_uncond is not None and not distance < (actual - from_uncond).norm():
        return ModeResult(Status.FAILED, "The result is closer to a correction from uncond than from cond.", error)
    detail = f"The error against fp32 is {error:.1e}, and the reference loop's is {oracle_error:.1e}."
    return ModeResult(Status.PASSED if error <= MAX_ERROR_RATIO * oracle_error else Status.FAILED, detail, error)
