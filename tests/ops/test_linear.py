"""The C++ linear kernel against fp64."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from s2fast.ops.linear import linear
from s2fast.ops.op import KERNEL_DTYPES
from tests.support.tensors import (
    DTYPES,
    GELU_ROUNDINGS,
    cast_to_fp64,
    compute_magnitudes,
    make_large_offset_tensor,
    strided_tensors,
)


def assert_linear_is_accurate(cpp, out, x, weight, bias, gelu):
    """Equal terms round in the same direction, so the bound counts each addition. The GELU's slope is below 2."""
    expected, terms = torch.empty(2, *out.shape, dtype=torch.float64)
    linear(expected, *cast_to_fp64((x, weight, bias)), gelu)
    linear(terms, *compute_magnitudes((x, weight, bias)), False)
    cpp.module.linear(out, x, weight, bias, gelu)
    addition_count = weight.shape[1] + 2
    cpp.assert_rounded_once(out, expected, terms, 2 * addition_count + GELU_ROUNDINGS if gelu else addition_count)


@given(st.data(), st.integers(0, 19), st.sampled_from([1, 7, 16, 64, 261]), st.integers(1, 101), st.booleans())
def test_linear_is_accurate_for_any_shape_and_strides(cpp, data, token_count, in_features, out_features, gelu):
    torch.manual_seed(0)
    dtype = data.draw(DTYPES)
    x, weight, bias = (
        data.draw(strided_tensors(s, dtype, "cpu"))
        for s in ((2, token_count, in_features), (out_features, in_features), (out_features,))
    )
    joint = x.new_full((2, token_count + 1, out_features + 1), 7)
    assert_linear_is_accurate(cpp, joint[:, 1:, :-1], x, weight, data.draw(st.sampled_from([bias, None])), gelu)
    assert (joint[:, 0] == 7).all() and (joint[..., -1] == 7).all()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("token_count", "in_features", "out_features"), [(1, 2, 16), (19, 1570, 112), (83, 70, 176), (5, 71, 32)]
)
def test_a_token_result_does_not_depend_on_the_token_count(cpp, dtype, token_count, in_features, out_features):
    torch.manual_seed(0)
    x, weight = torch.randn(in_features, 100).to(dtype).T, torch.randn(out_features, in_features + 2).to(dtype)[:, 1:-1]
    for bias, gelu in ((None, False), (weight[:, 0], True)):
        full_output, partial_output = x.new_empty(100, out_features), x.new_full((token_count + 1, out_features + 1), 7)
        cpp.module.linear(full_output, x, weight, bias, gelu)
        assert_linear_is_accurate(cpp, partial_output[:-1, :-1], x[:token_count], weight, bias, gelu)
        assert (
            torch.equal(partial_output[:-1, :-1], full_output[:token_count])
            and (partial_output[-1] == 7).all()
            and (partial_output[:, -1] == 7).all()
        )


def test_a_sum_of_equal_terms_is_within_the_error_bound(cpp):
    x, weight = torch.full((1, 1), 1.8287).expand(3, 64), torch.full((1, 1), -1.8287).expand(5, 64)
    assert_linear_is_accurate(cpp, torch.empty(3, 5), x, weight, None, False)


@pytest.mark.parametrize("dtype", KERNEL_DTYPES)
@pytest.mark.parametrize("gelu", [False, True])
def test_a_sum_in_several_slices_is_as_accurate_as_pytorchs(cpp, dtype, gelu):
    """The worst-case bound of `assert_linear_is_accurate` is loose for so many terms."""
    torch.manual_seed(0)
    arguments = *((torch.randn(shape) / 8).to(dtype) for shape in ((19, 3101), (101, 3101), (101,))), gelu
    (kernel_output, reference_output), expected = (
        torch.empty(2, 19, 101, dtype=dtype),
        torch.empty(19, 101, dtype=torch.float64),
    )
    assert_linear_is_accurate(cpp, kernel_output, *arguments)
    linear(reference_output, *arguments), linear(expected, *cast_to_fp64(arguments))
    assert (kernel_output - expected).norm() <= (4 if dtype == torch.float32 else 1.01) * (
        reference_output - expected
    ).norm()


@pytest.mark.parametrize("dtype", KERNEL_DTYPES)
@pytest.mark.parametrize(
    ("row_count", "in_features", "out_features"), [(1030, 40, 790), (1, 600, 1600), (9, 1600, 150), (50, 800, 160)]
)
def test_the_result_does_not_depend_on_the_thread_count(cpp, dtype, row_count, in_features, out_features):
    torch.manual_seed(0)
    arguments = (
        *(
            torch.randn(shape).to(dtype)
            for shape in ((row_count, in_features), (out_features, in_features), (out_features,))
        ),
        False,
    )
    outputs, original_thread_count = torch.empty(2, row_count, out_features, dtype=dtype), torch.get_num_threads()
    try:
        for thread_count, out in zip((1, 3), outputs, strict=True):
            torch.set_num_threads(thread_count)
            assert_linear_is_accurate(cpp, out, *arguments)
    finally:
        torch.set_num_threads(original_thread_count)
    assert torch.equal(*outputs)


def test_offsets_beyond_32_bits_are_addressed_correctly(cpp):
    large_offset = make_large_offset_tensor((3, 16), "cpu")
    assert_linear_is_accurate(
        cpp, make_large_offset_tensor((3, 3), "cpu"), large_offset, large_offset, large_offset[:, 0], False
    )
    out, x = (part.view(torch.bfloat16) for part in (make_large_offset_tensor((3, 16), "cpu"), large_offset[:, :2]))
    assert_linear_is_accurate(cpp, out, x.copy_(torch.randn(3, 2)), torch.randn(16, 2).bfloat16(), None, False)


def test_invalid_shapes_are_rejected(cpp):
    x, weight = torch.ones(2, 8), torch.ones(3, 8)
    for arguments in (
        (x[:1], weight, x[0, :3]),
        (x, weight[:, :4], x[0, :3]),
        (x, weight, x[0]),
        (x.half(), weight, x),
    ):
        with pytest.raises(ValueError, match="must agree"):
            cpp.module.linear(torch.empty(2, 3), *arguments, False)
