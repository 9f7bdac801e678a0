"""The Triton kernels that write or multiply 8-bit values, against their PyTorch references."""

from importlib import import_module

import numpy as np
import pytest
import torch
import triton
import triton.language as tl
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from packaging.version import Version
from triton.runtime import interpreter

from s2fast.errors import S2FastWarning
from s2fast.ops import op, quantize, scaled_matmul
from s2fast.ops.quantize import FP8, INT8, MAX_VALUES
from s2fast.ops.scaled_matmul import TileConfig
from s2fast.ops.self_check import make_input_factory
from tests.support.tensors import strided_tensors

matmul_kernels = import_module("s2fast.ops.cuda.scaled_matmul")  # the package has a function of this name
FEW_EXAMPLES = settings(max_examples=3, suppress_health_check=[HealthCheck.function_scoped_fixture])


@pytest.fixture(params=[FP8, INT8], ids=["fp8", "int8"])
def quantized_dtype(request, triton_kernels, monkeypatch):
    """The interpreter's FP8 conversion rounds incorrectly, so it is replaced by PyTorch's."""
    if triton_kernels.device == "cuda" and request.param == FP8 and torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("this GPU has no FP8")
    convert_float = interpreter._convert_float

    def convert_with_pytorch(values, source, target, rounding_mode):
        if (source, target) == (tl.float32, tl.float8e4nv):
            return quantize.cast_saturating(torch.from_numpy(values.copy()), FP8).view(torch.uint8).numpy()
        if (source, target) == (tl.float8e4nv, tl.float16):
            return torch.from_numpy(values.view(np.uint8).copy()).view(FP8).half().numpy().view(np.uint16)
        return convert_float(values, source, target, rounding_mode)

    monkeypatch.setattr(interpreter, "_convert_float", convert_with_pytorch)
    monkeypatch.setattr(
        interpreter.InterpreterBuilder, "cast_impl", _wrap_fp8_cast(interpreter.InterpreterBuilder.cast_impl)
    )
    return request.param


def _wrap_fp8_cast(cast):
    return lambda self, x, dtype: (
        self.create_fp_to_fp(x, dtype, None) if dtype.scalar.is_fp8() else cast(self, x, dtype)
    )


def run_kernel_and_reference(kernels, name, dtype, shape, make_arguments):
    """Return (values, scales, norms) from the kernel and from the reference. The outputs are slices of buffers."""
    results = []
    for function in (getattr(kernels.module, name), getattr(quantize, name)):
        values = torch.zeros(shape[0], shape[1] + 2, shape[2] + 16, device=kernels.device).to(dtype)
        scales, norms = torch.zeros(2, *values.shape[:2], device=kernels.device)
        function(values[:, 1:-1, :-16], scales[:, 1:-1], *make_arguments(norms[:, 1:-1]))
        results.append((values.float(), scales, norms))
    return results


def assert_same_quantization(actual, expected, dtype):
    """Another fp32 rounding, or the GPU's approximate tanh, can move a few values to the adjacent 8-bit value."""
    torch.testing.assert_close(actual[1:], expected[1:], rtol=2e-3, atol=1e-36)
    difference = (actual[0] - expected[0]).abs()
    assert (difference <= (1 if dtype == INT8 else expected[0].abs() / 8 + 0.05)).all()
    assert difference.norm() <= 0.01 * expected[0].norm()


@pytest.mark.parametrize("name", ["quantize", "gelu_quantize", "swiglu_quantize"])
@FEW_EXAMPLES
@given(st.data(), st.sampled_from([16, 272, 1552]), st.sampled_from([torch.bfloat16, torch.float16]), st.booleans())
def test_a_row_kernel_matches_its_reference(triton_kernels, quantized_dtype, name, data, width, dtype, has_optional):
    torch.manual_seed(0)
    shapes = (2, 2, width), (2, 2, width), (2, 2, 48)
    x, other, prefix = (data.draw(strided_tensors(shape, dtype, triton_kernels.device)) for shape in shapes)
    if name == "quantize":
        min_scales = torch.tensor([[0.0, 1.0]] * 2, device=x.device)
        make_arguments = lambda norms: (norms, x, other, min_scales) if has_optional else (None, x, None, None)  # noqa: E731
    else:
        width += 48 * has_optional
        make_arguments = lambda _: (prefix if has_optional else None, x, other)[: 3 if "swiglu" in name else 2]  # noqa: E731
    assert_same_quantization(
        *run_kernel_and_reference(triton_kernels, name, quantized_dtype, (2, 2, width), make_arguments), quantized_dtype
    )


@pytest.mark.parametrize(("has_update", "eps", "rms"), [(True, 1e-6, False), (False, 1e-6, True), (True, None, False)])
def test_the_norm_kernel_matches_its_reference(triton_kernels, quantized_dtype, has_update, eps, rms):
    torch.manual_seed(0)
    x, update, rows = (
        torch.randn(shape, device=triton_kernels.device).half() for shape in ((2, 3, 80), (2, 3, 80), (2, 1, 3, 80))
    )
    totals = []

    def make_arguments(norms):
        totals.append(torch.empty_like(x) if has_update else None)
        return norms, totals[-1], x, update if has_update else None, rows, None, None, None, 2, 0, 1, eps, rms

    results = run_kernel_and_reference(triton_kernels, "add_norm_quantize", quantized_dtype, x.shape, make_arguments)
    assert_same_quantization(*results, quantized_dtype)
    torch.testing.assert_close(*totals)


def test_weights_in_separate_allocations_are_quantized_together(triton_kernels, quantized_dtype):
    """One weight is transposed, and one is not aligned."""
    randn = make_input_factory(torch.device(triton_kernels.device), torch.float16)
    weights, results = [randn(48, 3).T, randn(3, 48), randn(3 * 48 + 1)[1:].view(3, 48)], []
    for module in (triton_kernels.module, quantize):
        values, scales, norms = (
            [x.to(quantized_dtype) for x in randn(3, 3, 48)],
            [randn(3).float() for _ in weights],
            randn(3, 3).float(),
        )
        module.quantize_weights(values, scales, norms, weights)
        results.append((torch.stack([x.float() for x in values]), torch.stack(scales), norms))
    assert_same_quantization(*results, quantized_dtype)


@pytest.mark.filterwarnings("ignore:.*encountered in:RuntimeWarning")
def test_zeros_stay_zeros_and_a_non_finite_row_stays_non_finite(triton_kernels, quantized_dtype):
    x = torch.ones(1, 4, 32, device=triton_kernels.device, dtype=torch.float16)
    x[0, 0], x[0, 1, 3], x[0, 2, 3], x[0, 3, 3] = 0, torch.nan, torch.inf, -65504
    for values, scales, _ in run_kernel_and_reference(
        triton_kernels, "quantize", quantized_dtype, x.shape, lambda _: (None, x, None, None)
    ):
        rows = (values * scales[:, :, None])[0, 1:-1]
        assert rows.isfinite().all(1).tolist() == [True, False, False, True]
        assert not rows[0].any() and values[0, 4, 3] == -MAX_VALUES[quantized_dtype]


def make_operands(device, dtype, token_count, n=80, k=144):
    torch.manual_seed(0)
    values, weight = (
        quantize.cast_saturating(30 * torch.randn(shape), dtype) for shape in ((2, token_count, k), (n, k))
    )
    scales, weight_scales = (torch.rand(shape) / 50 + 0.002 for shape in ((2, token_count), (n,)))
    return [x.to(device) for x in (values, scales, weight, weight_scales, torch.randn(n).half())]


def assert_gemm_matches_reference(kernels, name, operands, dtype, *arguments):
    """The output is a slice of a longer sequence, whose other tokens must stay zero."""
    results = []
    for module in (kernels.module, scaled_matmul):
        out = torch.zeros(2, operands[0].shape[1] + 3, len(operands[2]), device=kernels.device).to(dtype)
        getattr(module, name)(*operands, out[:, 3:], *arguments)
        results.append(out.float())
    assert not results[0][:, :3].any()
    assert (results[0] - results[1]).norm() < (0.02 if dtype == FP8 else 0.003) * results[1].norm()


@pytest.mark.parametrize("token_count", [1, 9, 12])
def test_the_library_gemm_matches_its_reference(triton_kernels, quantized_dtype, token_count, monkeypatch):
    """With 12 tokens each sample has a separate GEMM, and 1 is fewer rows than `torch._int_mm` takes."""
    if triton_kernels.device == "cpu" and quantized_dtype == FP8 and torch.__version__ < "2.16":
        pytest.skip("this PyTorch has no row-wise FP8 GEMM on a CPU")
    if triton_kernels.device == "cpu" and quantized_dtype == INT8:  # without VNNI, oneDNN's sums can saturate
        monkeypatch.setattr(torch, "_int_mm", lambda a, b: a.int() @ b.int())
    monkeypatch.setattr(matmul_kernels, "MIN_TOKENS_PER_GEMM", 8)
    operands = make_operands(triton_kernels.device, quantized_dtype, token_count)
    assert_gemm_matches_reference(triton_kernels, "scaled_matmul", operands, torch.float16)


def test_a_shape_that_cublas_rejects_falls_back_to_the_tiled_gemm(triton_kernels, monkeypatch):
    def raise_not_supported(*args, **kwargs):
        raise RuntimeError("CUDA error: CUBLAS_STATUS_NOT_SUPPORTED when calling `cublasLtMatmulAlgoGetHeuristic`")

    monkeypatch.setattr(torch, "_scaled_mm", raise_not_supported)
    assert_gemm_matches_reference(
        triton_kernels, "scaled_matmul", make_operands(triton_kernels.device, FP8, 12), torch.float16
    )


@pytest.mark.parametrize(("use_tma", "programs_per_sm"), [(True, 0), (True, 1), (False, 0)])
def test_the_tiled_gemm_matches_its_reference(triton_kernels, quantized_dtype, use_tma, programs_per_sm, monkeypatch):
    """No size is a multiple of the tile's, and the ten row tiles make one whole group and one partial group."""
    if programs_per_sm and matmul_kernels.IS_INTERPRETED and Version(triton.__version__) < Version("3.8"):
        pytest.skip("this interpreter cannot run a loop with a run-time bound")
    if not use_tma:
        monkeypatch.setattr(matmul_kernels, "_has_tma", lambda device: False)
    operands = make_operands(triton_kernels.device, quantized_dtype, 270)
    config = list(TileConfig(64, 64, 128, 4, 2, programs_per_sm))
    assert_gemm_matches_reference(triton_kernels, "tiled_scaled_matmul", operands, torch.float16, None, config)
    if quantized_dtype == FP8:
        assert_gemm_matches_reference(triton_kernels, "tiled_scaled_matmul", operands, FP8, operands[1] * 2, config)


@pytest.mark.parametrize("name", ["QUANTIZE", "GELU_QUANTIZE", "SWIGLU_QUANTIZE", "ADD_NORM_QUANTIZE"])
def test_a_kernel_passes_its_self_check_unless_a_scale_is_wrong(triton_kernels, quantized_dtype, name, monkeypatch):
    monkeypatch.setitem(op.PROVIDERS, "cpu", op.PROVIDERS["cuda"])
    checked_op = getattr(quantize, name)
    arguments = checked_op, torch.empty(0, device=triton_kernels.device).device, quantized_dtype
    kernel = op._select_kernel.__wrapped__(*arguments)
    assert kernel.name == "triton"
    monkeypatch.setattr(
        triton_kernels.module, checked_op.name, lambda *args: (kernel.function(*args), args[1].mul_(1.01))
    )
    with pytest.warns(S2FastWarning, match="wrong result"):
        assert op._select_kernel.__wrapped__(*arguments).name == "pytorch"
