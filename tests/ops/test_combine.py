"""The kernels of the S²-Guidance equation, against the reference in fp64."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from s2fast.ops.combine import combine
from s2fast.ops.op import KERNEL_DTYPES
from tests.support.tensors import DTYPES, compute_magnitudes, make_large_offset_tensor, strided_tensors


def test_the_reference_matches_precomputed_values():
    cond, uncond, first, second = (torch.tensor([x]) for x in (3.0, 1.0, 4.0, 10.0))
    assert combine(cond, uncond, [first], 7.5, 0.25) == 1 + 7.5 * 2 - 0.25 * 1
    assert combine(cond, uncond, [first, second], 7.5, 0.25) == 1 + 7.5 * 2 - 0.25 * 4
    assert combine(cond, cond, [first], 1.0, 0.25) == 3 - 0.25


def assert_combine_is_accurate(kernels, cond, uncond, subs, cfg_scale, s2_scale):
    result = kernels.module.combine(cond, uncond, subs, cfg_scale, s2_scale)
    expected = combine(cond.double(), uncond.double(), [sub.double() for sub in subs], cfg_scale, s2_scale)
    assert (result.dtype, result.shape, result.is_contiguous()) == (cond.dtype, cond.shape, True)
    c, u, *sub_magnitudes = compute_magnitudes((cond, uncond, *subs))
    terms = u + cfg_scale * (c + u) + s2_scale * (sum(sub_magnitudes) / len(sub_magnitudes) + c)
    kernels.assert_rounded_once(result, expected, terms, 6 + len(subs))


@given(st.data(), st.lists(st.integers(0, 3), max_size=3), st.sampled_from([1, 7, 16, 37, 1100]), st.integers(1, 5))
def test_combine_is_accurate_for_any_strides_and_subnetwork_count(kernels, data, outer_shape, width, sub_count):
    torch.manual_seed(0)
    tensors = strided_tensors((*outer_shape, width), data.draw(DTYPES), kernels.device)
    cond, uncond, *subs = (data.draw(tensors) for _ in range(2 + sub_count))
    assert_combine_is_accurate(kernels, cond, uncond, subs, data.draw(st.floats(0, 10, width=16)), 0.75)


@pytest.mark.parametrize("dtype", KERNEL_DTYPES)
@pytest.mark.parametrize("shape", [(), (2, 4, 5, 31, 33)], ids=["scalar", "threaded"])
def test_combine_is_accurate_for_contiguous_inputs(kernels, dtype, shape):
    cond, uncond, *subs = torch.randn(4, *shape, generator=torch.Generator().manual_seed(0)).to(kernels.device, dtype)
    assert_combine_is_accurate(kernels, cond, uncond, subs, 7.5, 0.25)


@pytest.mark.filterwarnings("ignore:.*encountered in")
@pytest.mark.parametrize("dtype", KERNEL_DTYPES)
def test_intermediates_do_not_overflow_and_non_finite_values_propagate(kernels, dtype):
    cond, uncond = torch.tensor([[49152, float("nan"), 1], [-49152, 1, 1]]).to(kernels.device, dtype)
    sub = torch.tensor([49152, 1, float("inf")]).to(cond)
    expected = torch.tensor([24576, float("nan"), -float("inf")]).to(cond)  # cond − uncond overflows fp16
    torch.testing.assert_close(kernels.module.combine(cond, uncond, [sub], 0.75, 0.25), expected, equal_nan=True)


@pytest.mark.parametrize("transposed", [False, True])
def test_offsets_beyond_32_bits_are_addressed_correctly(kernels, transposed):
    large_offset = make_large_offset_tensor((3, 4), kernels.device)
    large_offset = large_offset.T if transposed else large_offset
    assert_combine_is_accurate(kernels, large_offset, large_offset.contiguous() * 2, [large_offset], 3.0, 0.25)


def test_mismatched_inputs_are_rejected(kernels):
    x = torch.ones(4, device=kernels.device)
    for other in (x[:3], x.half()):
        with pytest.raises(ValueError, match="must agree"):
            kernels.module.combine(x, x, [other], 1.0, 1.0)
