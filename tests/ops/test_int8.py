"""The C++ kernels of the int8 GEMM, and of the ops before and after it."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from s2fast.ops.gelu import gelu
from s2fast.ops.int8 import ZERO_POINT, from_int8, pack_weight, peaks
from tests.support.tensors import DTYPES, strided_tensors

WIDTHS = st.sampled_from([5, 16, 131, 4200])


@given(st.data(), st.integers(0, 9), WIDTHS, st.integers(0, 5), st.booleans())
def test_to_int8_rounds_to_nearest_and_extracts_the_outliers(cpp, data, token_count, width, outlier_count, has_gelu):
    torch.manual_seed(0)
    x, channels = (
        data.draw(strided_tensors((token_count, width), data.draw(DTYPES), "cpu")),
        torch.randperm(width)[:outlier_count],
    )
    expected = gelu(x.double()) if has_gelu else x.double()
    values, scales, outliers = cpp.module.to_int8(x, channels, has_gelu)
    inliers, scales = expected.index_fill(1, channels, 0), scales.double()[:, None]
    assert torch.allclose(outliers.double(), expected[:, channels], 1e-5, 1e-6)
    assert (((values.double() - ZERO_POINT) * scales - inliers).abs() <= 0.501 * scales + 1e-6).all()
    assert torch.allclose(127 * scales, inliers.abs().amax(1, keepdim=True), 1e-4, 1e-6)


def test_to_int8_preserves_zeros_and_non_finite_rows_and_rejects_an_invalid_channel(cpp):
    x = torch.zeros(3, 20)
    x[1, 3], x[2, 3] = torch.nan, torch.inf
    values, scales, _ = cpp.module.to_int8(x, torch.tensor([0]), False)
    assert (values[0] == ZERO_POINT).all() and scales.isfinite().tolist() == [True, False, False]
    with pytest.raises(ValueError, match="must agree"):
        cpp.module.to_int8(x, torch.tensor([20]), False)


@given(st.data(), st.integers(0, 19), WIDTHS, st.integers(0, 5), DTYPES)
def test_from_int8_is_accurate_and_writes_only_its_slice(cpp, data, token_count, width, outlier_count, dtype):
    torch.manual_seed(0)
    operands = [
        torch.randn(shape)
        for shape in ((token_count, width), (token_count,), (token_count, outlier_count), (outlier_count, width))
    ]
    bias, buffer = (
        data.draw(st.none() | strided_tensors((width,), dtype, "cpu")),
        torch.full((token_count, width + 1), 7, dtype=dtype),
    )
    expected, terms = torch.empty(2, token_count, width, dtype=torch.float64)
    cpp.module.from_int8(buffer[:, 1:], *operands, bias)
    from_int8(expected, *operands, bias)
    from_int8(terms, *(x.abs() for x in operands), None if bias is None else bias.abs())
    cpp.assert_rounded_once(buffer[:, 1:], expected, terms, 2 * outlier_count + 4)
    assert (buffer[:, 0] == 7).all()


@given(st.data(), st.integers(1, 9), WIDTHS)
def test_peaks_equals_its_reference(cpp, data, token_count, width):
    x = data.draw(strided_tensors((token_count, width), data.draw(DTYPES), "cpu"))
    assert torch.equal(cpp.module.peaks(x), peaks(x))


@pytest.mark.parametrize(
    ("token_count", "in_features", "width"), [(0, 4, 16), (1, 4, 16), (19, 1540, 48), (300, 20, 112)]
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_linear_int8_is_accurate_and_writes_only_its_slice(cpp, token_count, in_features, width, dtype, monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    values, weight = (
        torch.randint(256, (token_count, in_features)).byte(),
        torch.randint(-128, 128, (width, in_features)).char(),
    )
    weight_scales, offsets, bias = torch.rand(width) / 1000, torch.randn(width), torch.randn(width).to(dtype)
    epilogue_args = [torch.randn(shape) for shape in ((token_count,), (token_count, 3), (3, width))]
    sums, buffer = (
        values.double() @ weight.double().T * weight_scales,
        torch.full((token_count, width + 1), 7, dtype=dtype),
    )
    expected, terms = torch.empty(2, token_count, width, dtype=torch.float64)
    cpp.module.linear_int8(buffer[:, 1:], values, pack_weight(weight), weight_scales, offsets, *epilogue_args, bias)
    from_int8(expected, sums + offsets, *epilogue_args, bias)
    from_int8(terms, sums.abs() + offsets.abs(), *(x.abs() for x in epilogue_args), bias.abs())
    cpp.assert_rounded_once(buffer[:, 1:], expected, terms, 12)
    assert (buffer[:, 0] == 7).all()
    with pytest.raises(ValueError, match="must agree"):
        cpp.module.linear_int8(buffer, values, pack_weight(weight), weight_scales, offsets, *epilogue_args, bias)
