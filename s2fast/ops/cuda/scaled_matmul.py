"""8-bit GEMMs with row and column scales: through PyTorch's GEMMs, and as a tiled Triton kernel."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional
from triton.tools.tensor_descriptor import TensorDescriptor

from s2fast.ops.cuda.launch import get_capability, get_sm_count, launch_kernel, make_descriptor
from s2fast.ops.cuda.quantize import compute_gelu
from s2fast.ops.cuda.tiles import IS_INTERPRETED, ceil_divide, get_checked_strides, get_row_tiling, locate_tile
from s2fast.ops.linear import MIN_TOKENS_PER_GEMM
from s2fast.ops.scaled_matmul import TileConfig
from s2fast.ops.strides import has_aligned_rows

MIN_INT8_ROW_COUNT = 17  # of `torch._int_mm`
FALLBACK_CONFIG = TileConfig(64, 128, 128, 4, 3, 0)  # for few rows
GROUP_SIZE = tl.constexpr(8)  # row tiles that run at the same time, so that they share weight tiles in the L2 cache


@triton.jit(do_not_specialize=["token_count"])
def _rescale_sums(
    out: tl.tensor,
    sums: tl.tensor,
    scales: tl.tensor,
    weight_scales: tl.tensor,
    bias: tl.tensor,
    strides: tl.tuple,
    token_count: int,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """out = sums·scales·weight_scales + bias. `strides` has those of `out`; the other tensors are contiguous."""
    row, columns = locate_tile((WIDTH,), BLOCK)
    in_bounds = columns < WIDTH
    result = tl.load(sums + row * WIDTH + columns, in_bounds).to(tl.float32) * tl.load(scales + row)
    result *= tl.load(weight_scales + columns, in_bounds)
    if bias is not None:
        result += tl.load(bias + columns, in_bounds).to(tl.float32)
    out += row // token_count * strides[0] + row % token_count * strides[1]
    tl.store(out + columns * strides[2], result.to(out.dtype.element_ty), in_bounds)


@triton.jit
def _load_operand(
    x: tl.tensor, row: tl.tensor, row_count: int, k: int, K: tl.constexpr, ROWS: tl.constexpr, BLOCK_K: tl.constexpr
) -> tl.tensor:
    """Load from a contiguous (row_count, K) matrix through pointers. Rows past its end repeat the last one."""
    rows, columns = tl.minimum(row + tl.arange(0, ROWS), row_count - 1), k + tl.arange(0, BLOCK_K)
    return tl.load(x + rows[:, None] * K + columns[None, :], columns[None, :] < K, 0.0)


@triton.jit
def _compute_tile(
    tile: tl.tensor, tensors: tl.tuple, sizes: tl.tuple, out_strides: tl.tuple, N: tl.constexpr, K: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, IS_INT8: tl.constexpr, USE_TMA: tl.constexpr,
    scales: tl.tensor, weight_scales: tl.tensor, bias: tl.tensor, out_scales: tl.tensor,
) -> None:  # fmt: skip
    """Compute and store one (BLOCK_M, BLOCK_N) tile. No tile spans two samples, so `out` may be a slice of tokens."""
    values, weight, out = tensors
    batch_size, token_count = sizes[0].to(tl.int64), sizes[1].to(tl.int64)
    tile = tl.cast(tile, tl.int64)
    tiles_per_sample, tiles_per_group = tl.cdiv(token_count, BLOCK_M), GROUP_SIZE * ((N + BLOCK_N - 1) // BLOCK_N)
    first_row_tile = tile // tiles_per_group * GROUP_SIZE
    group_size = tl.minimum(batch_size * tiles_per_sample - first_row_tile, GROUP_SIZE)
    row_tile, n = first_row_tile + tile % group_size, tile % tiles_per_group // group_size * BLOCK_N
    sample, m = row_tile // tiles_per_sample, row_tile % tiles_per_sample * BLOCK_M
    first_row = sample * token_count + m

    sums = tl.zeros((BLOCK_M, BLOCK_N), tl.int32 if IS_INT8 else tl.float32)
    for k in range(0, K, BLOCK_K):
        if USE_TMA:
            a, b = values.load([first_row.to(tl.int32), k]), weight.load([n.to(tl.int32), k])
        else:
            a = _load_operand(values, first_row, batch_size * token_count, k, K, BLOCK_M, BLOCK_K)
            b = _load_operand(weight, n, N, k, K, BLOCK_N, BLOCK_K)
        sums = tl.dot(a, b.T, sums, out_dtype=sums.dtype)

    tokens, columns = m + tl.arange(0, BLOCK_M), n + tl.arange(0, BLOCK_N)
    rows = sample * token_count + tl.minimum(tokens, token_count - 1)
    result = sums.to(tl.float32) * tl.load(scales + rows)[:, None]
    result *= tl.load(weight_scales + columns, columns < N, 0.0)[None, :]
    if bias is not None:
        result += tl.load(bias + columns, columns < N, 0.0).to(tl.float32)[None, :]
    if out_scales is not None:
        result = compute_gelu(result) * (1 / tl.load(out_scales + rows))[:, None]
    if USE_TMA:
        offsets = [sample.to(tl.int32), m.to(tl.int32), n.to(tl.int32)]
        out.store(offsets, result.to(out.dtype).reshape(1, BLOCK_M, BLOCK_N))
    else:
        out += sample * out_strides[0] + tokens[:, None] * out_strides[1] + columns[None, :]
        tl.store(out, result.to(out.dtype.element_ty), (tokens[:, None] < token_count) & (columns[None, :] < N))


@triton.jit(do_not_specialize=["batch_size", "token_count"])
def _tiled_scaled_matmul(
    values: tl.tensor, weight: tl.tensor, out: tl.tensor,
    scales: tl.tensor, weight_scales: tl.tensor, bias: tl.tensor, out_scales: tl.tensor,
    batch_size: int, token_count: int, out_strides: tl.tuple, N: tl.constexpr, K: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, IS_INT8: tl.constexpr, USE_TMA: tl.constexpr,
    PROGRAM_COUNT: tl.constexpr,
) -> None:  # fmt: skip
    """`values`, `weight` and `out` are tensor descriptors if USE_TMA.

    With a PROGRAM_COUNT the kernel is persistent, and loads a tile's operands during the previous tile's epilogue.
    """
    tensors, sizes = (values, weight, out), (batch_size, token_count)
    if PROGRAM_COUNT:
        tile_count = batch_size * tl.cdiv(token_count, BLOCK_M) * ((N + BLOCK_N - 1) // BLOCK_N)
        for tile in tl.range(tl.program_id(0), tile_count, PROGRAM_COUNT, flatten=True):
            _compute_tile(
                tile, tensors, sizes, out_strides, N, K, BLOCK_M, BLOCK_N, BLOCK_K, IS_INT8, USE_TMA,
                scales, weight_scales, bias, out_scales,
            )  # fmt: skip
    else:
        _compute_tile(
            tl.program_id(0), tensors, sizes, out_strides, N, K, BLOCK_M, BLOCK_N, BLOCK_K, IS_INT8, USE_TMA,
            scales, weight_scales, bias, out_scales,
        )  # fmt: skip


def scaled_matmul(
    values: Tensor, scales: Tensor, weight: Tensor, weight_scales: Tensor, bias: Tensor | None, out: Tensor
) -> None:
    _check_operands(values, scales, weight, weight_scales, bias, out)
    if not out.numel():
        return
    if values.dtype == torch.int8:
        _multiply_int8(values, scales, weight, weight_scales, bias, out)
        return
    try:
        _multiply_fp8(values, scales, weight, weight_scales, bias, out)
    except RuntimeError as error:
        # cuBLASLt has no kernel with row scales for some shapes, such as 48×6144×1536. It has then launched nothing.
        if "CUBLAS_STATUS_NOT_SUPPORTED" not in str(error):
            raise
        tiled_scaled_matmul(values, scales, weight, weight_scales, bias, out, None, list(FALLBACK_CONFIG))


def _multiply_fp8(
    values: Tensor, scales: Tensor, weight: Tensor, weight_scales: Tensor, bias: Tensor | None, out: Tensor
) -> None:
    def multiply_rows(rows: Tensor, row_scales: Tensor, result: Tensor) -> Tensor:
        operands = rows.flatten(0, -2), weight.T, row_scales.view(-1, 1), weight_scales[None]
        torch._scaled_mm(*operands, bias, None, out.dtype, True, out=result.view(-1, len(weight)))
        return result

    token_count = values.shape[1]
    if out.is_contiguous():
        multiply_rows(values, scales, out)
    # cuBLASLt requires each sample's scales to be aligned to 16 bytes.
    elif token_count >= MIN_TOKENS_PER_GEMM and token_count % 4 == 0 and out[0].is_contiguous():
        for sample in zip(values, scales, out, strict=True):
            multiply_rows(*sample)
    else:
        out.copy_(multiply_rows(values, scales, out.new_empty(out.shape)))


def _multiply_int8(
    values: Tensor, scales: Tensor, weight: Tensor, weight_scales: Tensor, bias: Tensor | None, out: Tensor
) -> None:
    rows = values.flatten(0, 1)
    if len(rows) < MIN_INT8_ROW_COUNT:
        rows = functional.pad(rows, (0, 0, 0, MIN_INT8_ROW_COUNT - len(rows)))
    grid, block = get_row_tiling(out.shape)
    arguments = out, torch._int_mm(rows, weight.T), scales, weight_scales, bias, out.stride(), *out.shape[1:], block
    launch_kernel(_rescale_sums, grid, out.device, *arguments)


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
    _check_operands(values, scales, weight, weight_scales, bias, out, out_scales)
    if not out.numel():
        return
    block_m, block_n, block_k, warp_count, stage_count, programs_per_sm = TileConfig(*config)
    (batch_size, token_count, k), n = values.shape, weight.shape[0]
    if not has_aligned_rows(out):
        raise ValueError(
            f"The rows of `out` must be contiguous and aligned to 16 bytes; its strides are {out.stride()}."
        )
    tensors, use_tma = [values.view(-1, k), weight, out], _has_tma(out.device)
    if use_tma:
        block_shapes = (block_m, block_k), (block_n, block_k), (1, block_m, block_n)
        tensors = [make_descriptor(TensorDescriptor, *pair) for pair in zip(tensors, block_shapes, strict=True)]
    tile_count = batch_size * ceil_divide(token_count, block_m) * ceil_divide(n, block_n)
    sm_count = 2 if IS_INTERPRETED else get_sm_count(out.device)
    program_count = programs_per_sm * sm_count
    arguments = *tensors, scales, weight_scales, bias, out_scales, batch_size, token_count, out.stride(), n, k
    constants = block_m, block_n, block_k, values.dtype == torch.int8, use_tma, program_count
    grid = (min(program_count or tile_count, tile_count),)
    options = {"num_warps": warp_count, "num_stages": stage_count}
    launch_kernel(_tiled_scaled_matmul, grid, out.device, *arguments, *constants, **options)


def _has_tma(device: torch.device) -> bool:
    return bool(IS_INTERPRETED) or get_capability(device) >= (9, 0)


def _check_operands(
    values: Tensor,
    scales: Tensor,
    weight: Tensor,
    weight_scales: Tensor,
    bias: Tensor | None,
    out: Tensor,
    out_scales: Tensor | None = None,
) -> None:
    token_shape, (n, k) = values.shape[:2], weight.shape
    inputs = values, scales, weight, weight_scales, bias, out_scales
    input_shapes = (*token_shape, k), token_shape, (n, k), (n,), (n,), token_shape
    get_checked_strides((*inputs, out), (*input_shapes, (*token_shape, n)))
    if not all(x is None or x.is_contiguous() for x in inputs):
        strides = [None if x is None else x.stride() for x in inputs]
        raise ValueError(f"All operands except `out` must be contiguous, but have {strides=}. Call `contiguous()`.")
