"""`outputs_match` with each named tolerance."""

import pytest
import torch

from s2fast.ops.self_check import (
    BATCH_TOLERANCE,
    BLOCK_TOLERANCE,
    EXACT,
    FINGERPRINT_TOLERANCE,
    KERNEL_TOLERANCE,
    QUANTIZED_BLOCK_TOLERANCE,
    QUANTIZING_KERNEL_TOLERANCE,
    ROW_TOLERANCE,
    outputs_match,
)


@pytest.mark.parametrize(
    ("tolerance", "max_error"),
    [
        (BATCH_TOLERANCE, 2e-5),
        (KERNEL_TOLERANCE, 1e-4),
        (QUANTIZING_KERNEL_TOLERANCE, 2e-3),
        (BLOCK_TOLERANCE, 2e-3),
        (FINGERPRINT_TOLERANCE, 0.01),
        (QUANTIZED_BLOCK_TOLERANCE, 0.125),
    ],
)
def test_an_error_is_accepted_only_within_the_tolerance(tolerance, max_error):
    expected = torch.ones(8)
    assert outputs_match(expected + 0.9 * max_error, expected, tolerance)
    assert not outputs_match(expected + 1.1 * max_error, expected, tolerance)
    assert not outputs_match(expected[None], expected, tolerance)


def test_exact_comparison_rejects_a_last_bit_difference():
    expected = torch.ones(8)
    assert not outputs_match(expected.nextafter(expected + 1), expected, EXACT)


@pytest.mark.parametrize(
    ("tolerance", "accepts_same_nan", "accepts_finite_value"),
    [
        (EXACT, True, False),
        (KERNEL_TOLERANCE, True, False),
        (BLOCK_TOLERANCE, True, True),
        (BATCH_TOLERANCE, False, False),
    ],
)
def test_nan_is_compared_as_the_tolerance_specifies(tolerance, accepts_same_nan, accepts_finite_value):
    with_nan, finite = torch.tensor([1, torch.nan]), torch.ones(2)
    assert outputs_match(with_nan, with_nan, tolerance) == accepts_same_nan
    assert outputs_match(finite, with_nan, tolerance) == accepts_finite_value
    assert not outputs_match(with_nan, finite, tolerance)


@pytest.mark.parametrize("tolerance", [EXACT, KERNEL_TOLERANCE, BATCH_TOLERANCE, ROW_TOLERANCE])
def test_a_finite_output_does_not_match_an_infinite_one(tolerance):
    assert not outputs_match(torch.ones(2), torch.tensor([1, torch.inf]), tolerance)


def test_a_residual_input_makes_the_error_relative_to_the_change():
    block_input = torch.full((8,), 100.0)
    actual, expected = block_input + 1.1, block_input + 1
    assert outputs_match(actual, expected, BLOCK_TOLERANCE, [torch.ones(3)])
    assert not outputs_match(actual, expected, BLOCK_TOLERANCE, [torch.ones(3), block_input])
