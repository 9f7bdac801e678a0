"""The kernels of the ops that fused blocks use, against their references in fp64."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from s2fast.ops.add_norm import ADD_NORM, ADD_NORM_INTO, NO_ROW, add_norm
from s2fast.ops.attention import ATTENTION
from s2fast.ops.combine import COMBINE
from s2fast.ops.gelu import GELU, gelu
from s2fast.ops.int8 import FROM_INT8, LINEAR_INT8, PEAKS, TO_INT8
from s2fast.ops.linear import LINEAR
from s2fast.ops.norm_rope import NORM_ROPE, norm_rope
from s2fast.ops.op import KERNEL_DTYPES
from s2fast.ops.swiglu import SWIGLU, swiglu
from tests.support.tensors import (
    DTYPES,
    GELU_ROUNDINGS,
    cast_to_fp64,
    compute_magnitudes,
    make_large_offset_tensor,
    strided_tensors,
)

SMALL_SIZES = st.integers(1, 3)
ROW_INDICES = st.integers(NO_ROW, 2)


def estimate_rounding_count(count):
    """Return the error of a sum of `count` terms, in roundings. Long sums here have independent terms: √count."""
    return count if count < 200 else count**0.5


def assert_add_norm_is_accurate(kernels, *arguments):
    x, update, modulation, table, weight, bias, gate, shift, scale, eps, *rms_options = compute_magnitudes(arguments)
    rms = any(rms_options[:1])
    terms = (
        []
        if update is None
        else add_norm(x, update, modulation, table, None, None, gate, NO_ROW, NO_ROW, None, *rms_options)
    )
    rounding_counts = [estimate_rounding_count(x.shape[2]) + 12 if rms_options[1:] else 4] * len(terms)
    if eps is not None:
        # The mean's error is proportional to the largest term, and the division by the deviation amplifies it.
        value = arguments[0].double() if update is None else add_norm(*cast_to_fp64(arguments))[0]
        value = value if rms else value - value.mean(-1, keepdim=True)
        deviation = (value.square().mean(-1, keepdim=True) + eps).sqrt()
        max_magnitude = (terms[0] if terms else x).amax(-1, keepdim=True)
        normed = (1 + value.abs() / deviation) * (1 + max_magnitude / deviation)
        normed = normed * (1 if weight is None else weight) + (0 if bias is None else bias)
        rows = modulation + (0 if table is None else table)
        terms.append(
            normed * (1 if scale == NO_ROW else 1 + rows[:, :, scale]) + (0 if shift == NO_ROW else rows[:, :, shift])
        )
        rounding_counts.append(estimate_rounding_count(x.shape[2]) + 12)
    results = kernels.module.add_norm(*arguments)
    for result, *expected in zip(results, add_norm(*cast_to_fp64(arguments)), terms, rounding_counts, strict=True):
        assert result.is_contiguous() and result.dtype == arguments[0].dtype
        kernels.assert_rounded_once(result, *expected)


def assert_norm_rope_is_accurate(kernels, out, x, weight, cos, sin, eps):
    expected, terms = torch.empty(2, *out.shape, dtype=torch.float64, device=out.device)
    norm_rope(expected, *cast_to_fp64((x, weight, cos, sin)), eps)
    norm_rope(terms, *compute_magnitudes((x, weight)), None, None, eps)
    if cos is not None:
        pairs = terms.unflatten(3, (-1, 2)).sum(4) * torch.maximum(
            cos[..., 0::2].abs(), sin[..., 1::2].abs()
        ).unsqueeze(-2)
        terms = pairs.repeat_interleave(2, 3)
    kernels.module.norm_rope(out, x, weight, cos, sin, eps)
    kernels.assert_rounded_once(out, expected, terms, estimate_rounding_count(len(weight)) + 12)


def assert_gelu_is_accurate(kernels, x):
    kernels.assert_rounded_once(kernels.module.gelu(x), gelu(x.double()), x.double().abs(), GELU_ROUNDINGS)


def assert_swiglu_is_accurate(kernels, out, gate, value):
    expected = torch.empty_like(out, dtype=torch.float64)
    swiglu(expected, gate.double(), value.double())
    kernels.module.swiglu(out, gate, value)
    kernels.assert_rounded_once(out, expected, (gate.double() * value).abs(), GELU_ROUNDINGS)


@given(
    st.data(), SMALL_SIZES, st.integers(0, 3), st.sampled_from([5, 16, 72, 131]), ROW_INDICES, ROW_INDICES, ROW_INDICES
)
def test_add_norm_is_accurate_for_any_options_and_strides(
    kernels, data, batch_size, token_count, width, gate, shift, scale
):
    torch.manual_seed(0)
    dtype = data.draw(DTYPES)

    def make_strategy(*shape, dtype=None):
        return strided_tensors(shape, dtype or data.draw(DTYPES), kernels.device)

    x = make_strategy(batch_size, token_count, width, dtype=dtype)
    update, eps = data.draw(st.tuples(x, st.sampled_from([None, 1e-3])) | st.just((None, 1e-3)))
    modulation = data.draw(make_strategy(batch_size, data.draw(st.sampled_from([1, token_count])), 3, width))
    table, weight, bias = (data.draw(st.none() | make_strategy(*shape)) for shape in ((3, width), (width,), (width,)))
    arguments = data.draw(x), update, modulation, table, weight, bias, gate, shift, scale, eps
    update_norm = data.draw(st.just(()) | st.tuples(make_strategy(width), st.just(0.1)))
    assert_add_norm_is_accurate(kernels, *arguments, data.draw(st.booleans()), *update_norm)


@given(
    st.data(),
    SMALL_SIZES,
    SMALL_SIZES,
    st.sampled_from([1, 3, 4]),
    st.sampled_from([6, 16, 72]),
    st.booleans(),
    st.booleans(),
)
def test_norm_rope_is_accurate_and_writes_only_its_slice(
    kernels, data, batch_size, token_count, head_count, head_dim, is_across_heads, has_rope
):
    torch.manual_seed(0)
    x = data.draw(strided_tensors((batch_size, token_count, head_count, head_dim), data.draw(DTYPES), kernels.device))
    weight = data.draw(
        strided_tensors((head_count * head_dim if is_across_heads else head_dim,), data.draw(DTYPES), kernels.device)
    )
    angles = data.draw(st.sampled_from([(token_count, head_dim), (batch_size, token_count, head_dim)]))
    cos, sin = (data.draw(strided_tensors(angles, torch.float32, kernels.device)) if has_rope else None for _ in "cs")
    joint = x.new_full((batch_size, token_count + 2, head_count, head_dim), 7)
    assert_norm_rope_is_accurate(kernels, joint[:, 1:-1], x, weight, cos, sin, 1e-6)
    assert (joint[:, 0] == 7).all() and (joint[:, -1] == 7).all()


@settings(max_examples=30)
@given(st.data(), SMALL_SIZES, st.sampled_from([1, 3]), st.sampled_from([6, 16, 72]), st.booleans(), st.booleans())
def test_norm_rope_is_accurate_with_a_layer_norm_and_split_halves(
    kernels, data, batch_size, head_count, head_dim, is_across_heads, centered
):
    torch.manual_seed(0)
    x = data.draw(
        strided_tensors((batch_size, 2, head_count, head_dim), data.draw(DTYPES), kernels.device, constant_rows=False)
    )
    affine = strided_tensors(
        (head_count * head_dim if is_across_heads else head_dim,), data.draw(DTYPES), kernels.device
    )
    weight, bias = data.draw(affine), data.draw(st.none() | affine)
    table_shape = data.draw(st.sampled_from([None, (2, head_dim), (batch_size, 2, head_count, head_dim // 2)]))
    cos, sin = (table_shape and data.draw(strided_tensors(table_shape, torch.float32, kernels.device)) for _ in "cs")
    arguments = x, weight, cos, sin, 0.1, bias, centered
    joint, expected = x.new_full((batch_size, 4, head_count, head_dim), 7), torch.empty_like(x, dtype=torch.float64)
    norm_rope(expected, *cast_to_fp64(arguments))
    kernels.module.norm_rope(joint[:, 1:-1], *arguments)
    # With eps = 0.1 the norm scales by less than 4, centering at most doubles a value, and rotation adds two terms.
    magnitude = 8 * x.double().abs().max() * weight.abs().max() + (0 if bias is None else bias.abs().max())
    magnitude *= 1 if cos is None else cos.abs().max() + sin.abs().max()
    kernels.assert_rounded_once(joint[:, 1:-1], expected, magnitude, estimate_rounding_count(len(weight)) + 12)
    assert (joint[:, ::3] == 7).all()


@pytest.mark.parametrize(("has_update", "eps"), [(True, 1e-6), (True, None), (False, 1e-6)])
def test_add_norm_into_writes_the_results_of_add_norm_to_slices(kernels, has_update, eps):
    torch.manual_seed(0)
    (x, update), rows = torch.randn(2, 2, 3, 20).to(kernels.device), torch.randn(2, 1, 3, 20).to(kernels.device)
    arguments = x, update if has_update else None, rows, None, None, None, 2, 0, 1, eps
    expected, buffers = kernels.module.add_norm(*arguments), x.new_full((2, 2, 5, 24), 7)
    outputs = buffers[: len(expected), :, 1:4, 2:22]
    kernels.module.add_norm_into(outputs[0], outputs[1] if len(expected) == 2 else None, *arguments)
    assert torch.equal(outputs, torch.stack(expected))
    assert (buffers != 7).sum() == outputs.numel()


@given(st.data(), st.integers(0, 3), st.sampled_from([1, 19, 4200]))
def test_gelu_is_accurate_for_any_strides(kernels, data, rows, width):
    torch.manual_seed(0)
    x = data.draw(strided_tensors((rows, width), data.draw(DTYPES), kernels.device))
    assert_gelu_is_accurate(kernels, x)


@given(st.data(), SMALL_SIZES, st.integers(0, 3), st.sampled_from([1, 19, 1100]), DTYPES)
def test_swiglu_is_accurate_and_writes_only_its_slice(kernels, data, batch_size, token_count, width, dtype):
    torch.manual_seed(0)
    gate, value = (data.draw(strided_tensors((batch_size, token_count, width), dtype, kernels.device)) for _ in "gv")
    buffer = gate.new_full((batch_size, token_count, width + 2), 7)
    assert_swiglu_is_accurate(kernels, buffer[:, :, 1:-1], gate, value)
    assert (buffer[:, :, 0] == 7).all() and (buffer[:, :, -1] == 7).all()


@pytest.mark.filterwarnings("ignore:.*encountered in")
@pytest.mark.parametrize("dtype", KERNEL_DTYPES)
def test_activations_are_accurate_over_the_whole_range(kernels, dtype):
    x = torch.cat([torch.linspace(-30, 30, 40001), torch.tensor([-6e4, 6e4])]).to(kernels.device, dtype)
    assert_gelu_is_accurate(kernels, x)
    assert kernels.module.gelu(x.new_full((1,), torch.nan)).isnan()
    gate = x[None, None]
    assert_swiglu_is_accurate(kernels, torch.empty_like(gate), gate, torch.full_like(gate, -0.75))
    kernels.module.swiglu(out := x.new_zeros(1, 1, 1), out + torch.nan, out + 1)
    assert out.isnan()


@pytest.mark.parametrize(("head_count", "head_dim"), [(16, 72), (24, 64), (38, 64), (12, 128), (40, 128)])
def test_norms_are_accurate_at_real_widths_near_fp16_overflow(kernels, head_count, head_dim):
    """The squares overflow fp16, and the mean is large relative to the deviation. The size enables threading."""
    torch.manual_seed(0)
    x = (torch.randn(2, 16, head_count * head_dim) * 2000 + 30000).to(kernels.device, torch.float16)
    rows, angles = torch.randn(2, 1, 3, head_count * head_dim).to(x), torch.randn(2, 16, head_dim, device=x.device)
    assert_add_norm_is_accurate(kernels, x, -x / 8, rows, None, None, None, NO_ROW, 0, 1, 1e-6)
    assert_add_norm_is_accurate(
        kernels, x, x, rows, None, rows[0, 0, 0], None, 2, NO_ROW, 1, 1e-6, True, rows[0, 0, 1], 1e-6
    )
    split = x.unflatten(2, (head_count, head_dim))
    assert_norm_rope_is_accurate(kernels, torch.empty_like(split), split, rows[0, 0, 0], *angles, 1e-6)


def test_offsets_beyond_32_bits_are_addressed_correctly(kernels):
    large_offset = make_large_offset_tensor((3, 2, 16), kernels.device)
    assert_gelu_is_accurate(kernels, large_offset)
    assert_swiglu_is_accurate(kernels, make_large_offset_tensor((3, 2, 16), kernels.device), large_offset, large_offset)
    for x in (large_offset, large_offset.transpose(0, 1)):
        assert_add_norm_is_accurate(kernels, x, x, x[:, :, None], None, None, None, 0, 0, 0, 1e-6)
    rows = large_offset.transpose(0, 1)[:, None]  # modulation row 2 starts beyond element 2³¹, and so does table row 2
    assert_add_norm_is_accurate(kernels, x, x, rows, large_offset[:, 0], None, None, 2, 2, 2, 1e-6)
    assert_norm_rope_is_accurate(
        kernels,
        make_large_offset_tensor((3, 2, 1, 16), kernels.device),
        large_offset[:, :, None],
        large_offset[0, 0],
        None,
        None,
        1e-6,
    )


def test_shapes_that_would_be_read_out_of_bounds_are_rejected(kernels):
    x, rows = torch.ones(2, 3, 8, device=kernels.device), torch.ones(2, 1, 2, 8, device=kernels.device)
    invalid_arguments = (x[:1], rows, None, 0), (x, rows[:1], None, 0), (x, rows, x[0, 0, :4], 0), (x, rows, None, 2)
    for update, modulation, weight, gate in invalid_arguments:
        with pytest.raises(ValueError, match="must agree"):
            kernels.module.add_norm(x, update, modulation, None, weight, None, gate, 0, 0, 1e-6)
    with pytest.raises(ValueError, match="must agree"):
        kernels.module.norm_rope(x[:, :, None], x[:, :, None], x[0, 0], x[0, :2], x[0, :2], 1e-6)
    with pytest.raises(ValueError, match="must agree"):
        kernels.module.norm_rope(x[:, :, None], x[:, :, None], x[0, 0], x[:1], x[:1], 1e-6)
    with pytest.raises(ValueError, match="must agree"):
        kernels.module.add_norm(x, x, rows, None, None, None, 0, 0, 0, 1e-6, True, x[0, 0, :4], 1e-6)
    with pytest.raises(ValueError, match="must agree"):
        kernels.module.swiglu(x, x, x[:, :2])


@pytest.mark.parametrize(
    "op",
    [
        COMBINE,
        ADD_NORM,
        ADD_NORM_INTO,
        NORM_ROPE,
        GELU,
        SWIGLU,
        LINEAR,
        ATTENTION,
        PEAKS,
        TO_INT8,
        FROM_INT8,
        LINEAR_INT8,
    ],
    ids=lambda op: op.name,
)
def test_each_op_passes_opcheck_and_appears_in_the_profiler(op):
    arguments = op.sample_factory(torch.randn)
    torch.library.opcheck(getattr(torch.ops.s2fast, op.name), arguments, test_utils=("test_schema", "test_faketensor"))
    assert {op.get_kernel(torch.device("cpu"), dtype).name for dtype in KERNEL_DTYPES} == {"cpp"}
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as trace:
        op(*arguments)
    assert f"s2fast::{op.name}" in {event.name for event in trace.events()}
