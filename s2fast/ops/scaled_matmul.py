"""A GEMM of FP8 or int8 operands, with one scale for each token and one for each output channel."""

from typing import NamedTuple

from torch import Tensor
from torch.nn import functional

from s2fast.ops.op import InputFactory, Op, OpArgs
from s2fast.ops.quantize import QUANTIZED_DTYPES, cast_saturating


class TileConfig(NamedTuple):
    """The launch parameters of `tiled_scaled_matmul`. If `programs_per_sm` is 0, one program runs per tile."""

    block_m: int
    block_n: int
    block_k: int
    warp_count: int
    stage_count: int
    programs_per_sm: int


def scaled_matmul(
    values: Tensor, scales: Tensor, weight: Tensor, weight_scales: Tensor, bias: Tensor | None, out: Tensor
) -> None:
    """Write (values·scales)·(weight·weight_scales)ᵀ + bias to `out`. On CUDA the GEMM is PyTorch's.

    values: (B, T, K) and weight: (N, K) are contiguous and have one 8-bit dtype. K and N are multiples of 16.
    scales: (B, T) and weight_scales: (N,) are contiguous and fp32. bias: (N,) and out: (B, T, N) have one dtype.

    In FP8 that is the row-wise scaled matmul with fast accumulation; the few small shapes that cuBLASLt rejects use
    `tiled_scaled_matmul`. In int8, a second kernel applies the scales to the int32 sums.
    """
    out.copy_(_compute_product(values, scales, weight, weight_scales, bias))


def tiled_scaled_matmul(
    values: Tensor,
    scales: Tensor,
    weight: Tensor,
    weight_scales: Tensor,
    bias: Tensor | None,
    out: Tensor,
    out_scales: Tensor | None,
    config: list[int],
) -> None:
    """As `scaled_matmul`, but on CUDA a Triton GEMM, which applies the scales and the bias in its epilogue.

    `config` is a `TileConfig` as a list.
    With `out_scales` (B, T), `out` is FP8 and receives GELU(result) / out_scales.
    The rows of `out` are contiguous and aligned to 16 bytes.
    """
    result = _compute_product(values, scales, weight, weight_scales, bias)
    if out_scales is not None:
        result = cast_saturating(functional.gelu(result, approximate="tanh") / out_scales[:, :, None], out.dtype)
    out.copy_(result)


def _compute_product(
    values: Tensor, scales: Tensor, weight: Tensor, weight_scales: Tensor, bias: Tensor | None
) -> Tensor:
    result = values.float() @ weight.float().T * scales[:, :, None] * weight_scales
    return result if bias is None else result + bias


def _make_sample(randn: InputFactory) -> OpArgs:
    scales, weight_scales = (randn(*shape).float().abs() / 50 + 0.1 for shape in ((2, 70), (96,)))
    return randn(2, 70, 160), scales, randn(96, 160), weight_scales, randn(96).bfloat16(), randn(2, 70, 96).bfloat16()


def _make_tiled_sample(randn: InputFactory) -> OpArgs:
    *arguments, out = _make_sample(randn)
    outputs = (randn(2, 70, 96), arguments[1] / 8) if arguments[0].is_floating_point() else (out, None)
    return *arguments, *outputs, list(TileConfig(64, 64, 64, 4, 2, 1))


SCALED_MATMUL = Op(scaled_matmul, _make_sample, mutates=("out",), dtypes=QUANTIZED_DTYPES)
TILED_SCALED_MATMUL = Op(tiled_scaled_matmul, _make_tiled_sample, mutates=("out",), dtypes=QUANTIZED_DTYPES)
