"""The kernels of rotate, gated_conv and linear_attention, against their references in fp64."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from s2fast.ops.gated_conv import gated_conv
from s2fast.ops.linear_attention import linear_attention
from s2fast.ops.op import KERNEL_DTYPES
from s2fast.ops.rotate import rotate
from tests.support.tensors import DTYPES, cast_to_fp64, make_large_offset_tensor, strided_tensors


def make_noise(*shape, dtype=torch.float32, device="cpu"):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).to(device, dtype)


def assert_rotate_is_accurate(kernels, out, x, cos, sin, halves):
    expected = torch.empty_like(x, dtype=torch.float64)
    kernels.module.rotate(out, x, cos, sin, halves)
    rotate(expected, x.double(), cos.double(), sin.double(), halves)
    kernels.assert_rounded_once(out, expected, 2 * x.double().abs().max(), 2)


def assert_gated_conv_is_accurate(kernels, x, weight, bias):
    bias_magnitude = None if bias is None else bias.double().abs() + 1
    terms = gated_conv(x.double().abs() + 1, weight.double().abs() + 0.1, bias_magnitude)
    result = kernels.module.gated_conv(x, weight, bias)
    kernels.assert_rounded_once(result, gated_conv(*cast_to_fp64((x, weight, bias))), terms, 40)


def assert_linear_attention_is_accurate(kernels, q, k, v):
    """The result is a convex combination of the values, so their largest magnitude bounds its terms."""
    result, expected = kernels.module.linear_attention(q, k, v), linear_attention(*cast_to_fp64((q, k, v)))
    kernels.assert_rounded_once(result, expected, v.double().abs().max(), 64)


@pytest.mark.parametrize("dtype", KERNEL_DTYPES)
@pytest.mark.parametrize(
    ("head_dim", "angle_count", "halves"),
    [(2, 2, False), (70, 70, False), (70, 70, True), (64, 32, True), (1030, 515, True)],
)
def test_rotate_is_accurate_and_writes_only_its_slice(kernels, dtype, head_dim, angle_count, halves):
    x = make_noise(2, 3, 5, head_dim + 1, dtype=dtype, device=kernels.device)[..., 1:].transpose(1, 2)
    cos, sin = (
        make_noise(2, 5, 1, angle_count, device=kernels.device).clamp(-1, 1)[:, None].expand(2, 2, 5, 3, angle_count)
    )
    padded = x.new_zeros(2, 5, 3, head_dim + 2)
    assert_rotate_is_accurate(kernels, padded[..., 1:-1], x, cos, sin, halves)
    assert not padded[..., :: head_dim + 1].any()


@pytest.mark.parametrize("dtype", KERNEL_DTYPES)
@pytest.mark.parametrize(
    ("shape", "has_bias"), [((1, 1, 1, 2), True), ((2, 3, 2, 38), False), ((1, 1, 2, 530), True), ((1, 2, 18, 4), True)]
)
def test_gated_conv_is_accurate_for_strided_inputs(kernels, dtype, shape, has_bias):
    options = {"dtype": dtype, "device": kernels.device}
    x, weight = make_noise(*shape, **options).transpose(1, 2), make_noise(9, shape[3], **options).T
    assert_gated_conv_is_accurate(kernels, x, weight, make_noise(2 * shape[3], **options)[::2] if has_bias else None)


@settings(max_examples=12)
@given(st.data(), st.sampled_from([1, 130]), st.sampled_from([1, 70, 300]), st.sampled_from([8, 32, 40, 72]), DTYPES)
def test_linear_attention_is_accurate_for_any_length_and_strides(
    triton_kernels, data, query_count, key_count, head_dim, dtype
):
    torch.manual_seed(0)
    shapes = [(2, count, 2, head_dim) for count in (query_count, key_count, key_count)]
    q, k, v = (data.draw(strided_tensors(shape, dtype, triton_kernels.device)) for shape in shapes)
    assert_linear_attention_is_accurate(triton_kernels, q, k, v)


def test_linear_attention_of_a_sample_does_not_depend_on_its_batch(triton_kernels):
    q, k, v = make_noise(3, 2, 300, 1, 32, device=triton_kernels.device)
    kernel = triton_kernels.module.linear_attention
    assert torch.equal(kernel(q, k, v)[1:], kernel(q[1:], k[1:], v[1:]))


def test_offsets_beyond_32_bits_are_addressed_correctly(triton_kernels):
    large_offset = make_large_offset_tensor((3, 1, 2, 16), triton_kernels.device)
    weight = make_noise(16, 9, dtype=large_offset.dtype, device=large_offset.device)
    for x in (large_offset, large_offset.transpose(0, 1), large_offset.transpose(0, 2)):
        table = x.float().clamp(-1, 1)
        assert_rotate_is_accurate(triton_kernels, x.new_empty(x.shape), x, table, table, True)
        assert_gated_conv_is_accurate(triton_kernels, x, weight, None)
        assert_linear_attention_is_accurate(triton_kernels, x, x, x)


def test_triton_launchers_reject_shapes_that_would_be_read_out_of_bounds(triton_kernels):
    x, module = make_noise(1, 2, 3, 8, device=triton_kernels.device), triton_kernels.module
    calls = (
        (module.rotate, (x, x, x[:, :1], x, False)),
        (module.rotate, (x[..., :7],) * 4 + (False,)),
        (module.gated_conv, (x, x.new_ones(8, 8), None)),
        (module.gated_conv, (x[..., :7], x.new_ones(7, 9), None)),
        (module.linear_attention, (x, x, x[:, :1])),
    )
    for launcher, arguments in calls:
        with pytest.raises(ValueError, match="must agree"):
            launcher(*arguments)


def test_cpp_launchers_reject_invalid_shapes(cpp):
    x = make_noise(1, 2, 3, 8)
    for table in (x[:, :1], x[..., :4], x.bfloat16(), x[0]):
        with pytest.raises(ValueError, match="must agree"):
            cpp.module.rotate(torch.empty_like(x), x, table, table, False)
    for image, weight in (
        (x, make_noise(8, 8)),
        (x[..., :7], make_noise(7, 9)),
        (x[0], make_noise(8, 9)),
        (x.half(), make_noise(8, 9)),
    ):
        with pytest.raises(ValueError, match="must agree"):
            cpp.module.gated_conv(image, weight, None)
