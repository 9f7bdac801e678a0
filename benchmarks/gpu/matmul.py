"""Times the 8-bit GEMM candidates against bf16 at the shapes of the bench families, and the quantizing kernels."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from benchmarks.gpu.benchmark import MicroBenchmark, Timer
from s2fast.layers.gpu_quantized_linear import (
    GpuQuantizedLinear,
    GpuQuantizedWeight,
    InputFormat,
    QuantizedTensor,
    write_weights,
)
from s2fast.layers.kernel_selection import TiledGemmRule, get_quantization_formats
from s2fast.layers.linear import compute_linear
from s2fast.ops.quantize import ADD_NORM_QUANTIZE, FP8, GELU_QUANTIZE, INT8, QUANTIZE, SWIGLU_QUANTIZE
from s2fast.ops.scaled_matmul import TileConfig
from tests.gpu import IS_DRY_RUN

CHECKED_TOKEN_COUNT = 64


class GemmShape(NamedTuple):
    """With `has_gelu`, an 8-bit candidate includes the GELU and the quantization of its result."""

    batch_size: int
    token_count: int
    k: int
    n: int
    has_gelu: bool = False


GEMM_SHAPES = {
    "sd3-medium qkv": GemmShape(2, 4096, 1536, 4608),
    "sd3-medium out": GemmShape(2, 4096, 1536, 1536),
    "sd3-medium up": GemmShape(2, 4096, 1536, 6144, True),
    "sd3-medium down": GemmShape(2, 4096, 6144, 1536),
    "sd3-medium text qkv": GemmShape(2, 333, 1536, 4608),
    "sd3-medium text up": GemmShape(2, 333, 1536, 6144, True),
    "sd3-medium text down": GemmShape(2, 333, 6144, 1536),
    "wan-1.3b qkv": GemmShape(1, 32760, 1536, 4608),
    "wan-1.3b out": GemmShape(1, 32760, 1536, 1536),
    "wan-1.3b up": GemmShape(1, 32760, 1536, 8960, True),
    "wan-1.3b down": GemmShape(1, 32760, 8960, 1536),
    "flux qkv": GemmShape(1, 4608, 3072, 9216),
    "flux up": GemmShape(1, 4608, 3072, 12288, True),
    "flux single out": GemmShape(1, 4608, 15360, 3072),
}
TILE_CONFIGS = (
    TileConfig(128, 128, 128, 4, 3, 0),
    TileConfig(128, 128, 128, 8, 3, 0),
    TileConfig(128, 256, 128, 8, 3, 1),
    TileConfig(128, 256, 128, 8, 4, 0),
    TileConfig(256, 128, 128, 8, 3, 1),
)


def create_gemm_calls(
    make: Callable[..., Tensor], shape: GemmShape, dtypes: list[torch.dtype], configs: tuple[TileConfig, ...]
) -> tuple[dict[str, Callable[[], Any]], Tensor]:
    """Return a call for each candidate, and the fp32 result for the last tokens. `configs` apply to `dtypes[0]`."""
    x, weight, bias = make(*shape[:3]), make(shape.n, shape.k) * shape.k**-0.5, make(shape.n)
    expected = functional.linear(x[-1, -CHECKED_TOKEN_COUNT:].float(), weight.float(), bias.float())
    calls: dict[str, Callable[[], Any]] = {"bf16": partial(compute_linear, weight, bias, x, gelu=shape.has_gelu)}
    for dtype in dtypes:
        scales, bound = (x.new_empty(size, dtype=torch.float32) for size in (shape.n, 2))
        copy = GpuQuantizedWeight(torch.empty_like(weight, dtype=dtype), scales, torch.empty_like(bias), bound)
        write_weights([copy], [weight], [bias])
        rows = QuantizedTensor.allocate_like(x.shape, x, InputFormat(dtype, needs_norms=True))
        QUANTIZE(rows.values, rows.scales, rows.norms, x, None, None)
        epilogue = "gelu" if shape.has_gelu and dtype == FP8 else "bias"
        for config in (None, *(configs if dtype == dtypes[0] else ())):
            linear = GpuQuantizedLinear(None, copy, x.dtype, {epilogue: TiledGemmRule(0, config)} if config else {})
            name = f"{'fp8' if dtype == FP8 else 'int8'} {tuple(config) if config else 'library'}"
            calls[name] = partial(linear.compute_gelu_output if shape.has_gelu else linear.compute_output, rows)
    return calls, functional.gelu(expected, approximate="tanh") if shape.has_gelu else expected


def compute_gemm_error(result: Tensor | QuantizedTensor, expected: Tensor) -> float:
    """Return the relative error of the last tokens of the last sample."""
    tokens = -1, slice(-CHECKED_TOKEN_COUNT, None)
    if isinstance(result, QuantizedTensor):
        actual = result.values[tokens].float() * result.scales[tokens][:, None]
    else:
        actual = result[tokens].float()
    return float((actual - expected).norm() / expected.norm())


def create_quantizer_calls(
    make: Callable[..., Tensor], dtype: torch.dtype, token_count: int
) -> dict[str, tuple[Callable[[], object], int]]:
    """Return a call of each quantizing kernel at the widths of SD3, Wan and FLUX, and the bytes that it moves."""

    def make_outputs(width: int) -> tuple[Tensor, Tensor]:
        out = QuantizedTensor.allocate_like((1, token_count, width), x, InputFormat(dtype))
        return out.values, out.scales

    x, update, total = make(3, 1, token_count, 1536)
    norm_arguments = x.new_empty(1, token_count, dtype=torch.float32), total, x, update, make(1, 1, 3, 1536)
    calls = {
        "quantize 1536": (partial(QUANTIZE, *make_outputs(1536), None, x, None, None), 3 * x.numel()),
        "add_norm_quantize 1536": (
            partial(ADD_NORM_QUANTIZE, *make_outputs(1536), *norm_arguments, None, None, None, 0, 1, 2, 1e-6),
            7 * x.numel(),
        ),
    }
    for prefix_width, width in ((0, 6144), (0, 8960), (3072, 12288)):
        prefix, total_width = make(1, token_count, prefix_width) if prefix_width else None, prefix_width + width
        call = partial(GELU_QUANTIZE, *make_outputs(total_width), prefix, make(1, token_count, width))
        calls[f"gelu_quantize {total_width}"] = call, 3 * token_count * total_width
    call = partial(SWIGLU_QUANTIZE, *make_outputs(9216), None, *make(1, token_count, 2 * 9216).chunk(2, 2))
    return calls | {"swiglu_quantize 9216": (call, 5 * token_count * 9216)}


class MatmulBenchmark(MicroBenchmark):
    """A tile configuration that beats "library" at a GPU's shapes belongs in `TILED_GEMM_RULES`."""

    @torch.no_grad()
    def time_kernels(self, timer: Timer) -> dict[str, Any]:
        names = ["fp8", "int8"] if IS_DRY_RUN else get_quantization_formats(self.device, torch.bfloat16)
        if not names:
            return {"skipped": "8-bit GEMMs need compute capability 8.0 or higher"}
        dtypes = [FP8 if name == "fp8" else INT8 for name in names]
        gemms = {label: self._time_gemms(label, shape, dtypes, timer) for label, shape in GEMM_SHAPES.items()}
        quantizers = {}
        calls = create_quantizer_calls(self.make_tensor, dtypes[0], 4 if IS_DRY_RUN else 32768)
        for name, (call, byte_count) in calls.items():
            with self.record_error(name):
                quantizers[name] = {"gb_per_s": byte_count / timer(call) / 1e9}
        return {"gemms": gemms, "quantizers": quantizers}

    def _time_gemms(self, label: str, shape: GemmShape, dtypes: list[torch.dtype], timer: Timer) -> dict[str, Any]:
        if IS_DRY_RUN:
            shape = shape._replace(token_count=8, k=32, n=48)
        (calls, expected), kernels = create_gemm_calls(self.make_tensor, shape, dtypes, TILE_CONFIGS), {}
        for name, call in calls.items():
            with self.record_error(f"{name} at {label}"):
                kernel_seconds = timer(call)
                kernels[name] = {
                    "ms": 1e3 * kernel_seconds,
                    "tflop_per_s": 2 * shape.batch_size * shape.token_count * shape.k * shape.n / kernel_seconds / 1e12,
                    "error": compute_gemm_error(call(), expected),
                }
        return {"shape": shape._asdict(), "kernels": kernels}
