"""The attention kernels against fp64."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from s2fast.ops.attention import attention
from s2fast.ops.op import KERNEL_DTYPES
from tests.support.attention import MAX_BIAS, assert_attention_is_accurate
from tests.support.tensors import DTYPES, make_large_offset_tensor, strided_tensors


@given(st.data(), st.integers(1, 2), st.integers(0, 70), st.integers(1, 270), st.sampled_from([1, 7, 32, 64, 72, 128]))
def test_attention_is_accurate_for_any_length_head_dim_and_strides(
    cpp, data, batch_size, query_count, key_count, head_dim
):
    torch.manual_seed(0)
    dtype = data.draw(DTYPES)
    assert_attention_is_accurate(
        cpp,
        *(
            data.draw(strided_tensors((batch_size, n, 2, head_dim), dtype, "cpu"))
            for n in (query_count, key_count, key_count)
        ),
    )


@given(st.integers(1, 300), st.sampled_from([0, 0.1, 0.9, 1]), st.integers(1, 2), st.integers(1, 2), DTYPES, st.data())
def test_attention_is_accurate_for_any_key_mask(cpp, key_count, unmasked_fraction, batch_size, head_count, dtype, data):
    torch.manual_seed(key_count)
    q, (k, v) = torch.randn(2, 9, 2, 24).to(dtype), torch.randn(2, 2, key_count, 2, 24).to(dtype)
    mask = torch.rand(batch_size, head_count, 1, key_count) < unmasked_fraction
    if (masked_bias := data.draw(st.sampled_from([None, -torch.inf, -1e4, torch.finfo(dtype).min]))) is not None:
        mask[..., -1] = True
        mask = torch.randn(mask.shape).clamp(-MAX_BIAS, MAX_BIAS).masked_fill(~mask, masked_bias).to(dtype)
    assert_attention_is_accurate(cpp, q, k, v, mask=mask)


@pytest.mark.parametrize("dtype", KERNEL_DTYPES)
@pytest.mark.parametrize("head_dim", [64, 72, 128])
def test_long_sequences_are_as_accurate_as_sdpa(kernels, dtype, head_dim):
    if kernels.truncates_bf16:
        pytest.skip("Triton's interpreter is too slow, and does not round bf16")
    torch.manual_seed(0)
    q, k, v = (torch.randn(1, count, 1, head_dim).to(kernels.device, dtype) for count in (1101, 515, 515))
    result, expected = assert_attention_is_accurate(kernels, q := 2 * q, k, v)
    assert (result - expected).norm() <= 1.25 * (attention(q, k, v) - expected).norm()


@pytest.mark.parametrize("dtype", KERNEL_DTYPES)
@pytest.mark.parametrize("sign", [1, -1])
def test_scores_beyond_the_range_of_exp_select_the_highest_key(kernels, dtype, sign):
    """Each block of keys has a new maximum; or all scores are very negative, and padding must get no weight."""
    q, k = torch.full((1, 5, 1, 64), 256.0 * sign), torch.arange(1.0, 256).view(1, -1, 1, 1).expand(-1, -1, -1, 64)
    v = torch.randn(1, 255, 1, 64, generator=torch.Generator().manual_seed(0)).to(kernels.device, dtype)
    result = kernels.module.attention(q.to(v), k.to(v), v)
    torch.testing.assert_close(result, v[:, -1 if sign == 1 else 0].expand_as(result))


@given(st.sampled_from([1, 8, 20, 60]), st.integers(0, 399), st.integers(1, 3), DTYPES)
def test_attention_is_accurate_when_scores_increase_along_the_keys(cpp, increment, start, increment_count, dtype):
    """The kernel updates its row maximum only when the weights exceed a limit, which happens for some queries only."""
    torch.manual_seed(start)
    q, (k, v) = torch.randn(1, 50, 1, 16), torch.randn(2, 1, 400, 1, 16)
    k[0, :, 0, 0] = increment * ((torch.arange(400) - start) // 37 + 1).clamp(0, increment_count)
    assert_attention_is_accurate(cpp, q.to(dtype), k.to(dtype), v.to(dtype))


def test_zero_keys_give_zeros_as_in_sdpa(kernels):
    x = torch.ones(1, 4, 2, 8, device=kernels.device)
    assert torch.equal(kernels.module.attention(x, x[:, :0], x[:, :0]), attention(x, x[:, :0], x[:, :0]))


@pytest.mark.parametrize("dtype", KERNEL_DTYPES)
def test_a_nan_propagates_only_to_dependent_outputs(kernels, dtype):
    q, k, v = torch.ones(3, 1, 9, 3, 8, dtype=dtype, device=kernels.device)
    q[0, 4, 0, 1] = k[0, 2, 1, 0] = v[0, 8, 2, 5] = torch.nan
    expected = torch.zeros(q.shape, dtype=torch.bool)
    expected[0, 4, 0] = expected[0, :, 1] = expected[0, :, 2, 5] = True
    assert torch.equal(kernels.module.attention(q, k, v).isnan().cpu(), expected)


def test_the_result_does_not_depend_on_thread_count_or_batch(cpp):
    q, k, v = torch.randn(3, 3, 300, 1, 64, generator=torch.Generator().manual_seed(0)).bfloat16()
    original_thread_count = torch.get_num_threads()
    try:
        torch.set_num_threads(1)
        unbatched = cpp.module.attention(q[2:], k[2:], v[2:])
        torch.set_num_threads(3)
        assert torch.equal(cpp.module.attention(q, k, v)[2:], unbatched)
    finally:
        torch.set_num_threads(original_thread_count)


def test_offsets_beyond_32_bits_are_addressed_correctly(kernels):
    large_offset = make_large_offset_tensor((3, 2, 2, 8), kernels.device)
    for x in (large_offset, large_offset.transpose(0, 1), large_offset.transpose(0, 2)):
        assert_attention_is_accurate(kernels, x, x, x)


def test_invalid_shapes_are_rejected(kernels):
    x, oversized = torch.ones(1, 4, 2, 8), torch.ones(1, 4, 2, 129)
    for arguments in ((x, x, x[:, :3]), (x, x[:, :, :1], x[:, :, :1]), (oversized,) * 3):
        with pytest.raises(ValueError, match=r"must agree|head size"):
            kernels.module.attention(*arguments)
