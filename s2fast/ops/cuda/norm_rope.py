"""The query or key norm and the rotary embedding in one kernel."""

import triton
import triton.language as tl
from torch import Tensor

from s2fast.ops.cuda.launch import launch_kernel
from s2fast.ops.cuda.tiles import get_checked_strides, get_warp_count, round_up_to_power_of_2


@triton.jit
def _compute_mean(
    value: tl.tensor, HEAD_COUNT: tl.constexpr, HEAD_DIM: tl.constexpr, ACROSS_HEADS: tl.constexpr
) -> tl.tensor:
    """Return the mean of each row of `value`, or of all rows if ACROSS_HEADS. Padding must be zero."""
    sums = tl.sum(value, 1)
    return tl.sum(sums, 0) / (HEAD_COUNT * HEAD_DIM) if ACROSS_HEADS else sums[:, None] / HEAD_DIM


@triton.jit
def _apply_affine(
    value: tl.tensor, weight: tl.tensor, bias: tl.tensor, strides: tl.tuple, channel: tl.tensor, in_bounds: tl.tensor
) -> tl.tensor:
    value *= tl.load(weight + channel * strides[2][0], in_bounds, 0).to(tl.float32)
    if bias is not None:
        value += tl.load(bias + channel * strides[5][0], in_bounds, 0).to(tl.float32)
    return value


@triton.jit(do_not_specialize=["token_count"])
def _norm_rope(
    out: tl.tensor,
    x: tl.tensor,
    weight: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    bias: tl.tensor,
    strides: tl.tuple,
    token_count: int,
    eps: float,
    HEAD_COUNT: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    ACROSS_HEADS: tl.constexpr,
    CENTERED: tl.constexpr,
    HALVES: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """out = rotate(Norm(x)·weight + bias). Each program computes one token. `strides` has those of the six tensors.

    With HALVES, channel i is paired with channel i + HEAD_DIM/2; otherwise adjacent channels are paired.
    """
    program = tl.program_id(0).to(tl.int64)
    batch, token = program // token_count, program % token_count
    head = tl.arange(0, ROWS).to(tl.int64)[:, None]
    column = tl.arange(0, BLOCK).to(tl.int64)[None, :]
    in_bounds = (head < HEAD_COUNT) & (column < HEAD_DIM)
    first_channel = head * (HEAD_DIM if ACROSS_HEADS else 0)

    x += batch * strides[1][0] + token * strides[1][1] + head * strides[1][2]
    value = tl.load(x + column * strides[1][3], in_bounds, 0).to(tl.float32)
    mean = 0.0
    if CENTERED:
        mean = _compute_mean(value, HEAD_COUNT, HEAD_DIM, ACROSS_HEADS)
        value = tl.where(in_bounds, value - mean, 0.0)
    inverse_std = tl.rsqrt(_compute_mean(value * value, HEAD_COUNT, HEAD_DIM, ACROSS_HEADS) + eps)
    value = _apply_affine(value * inverse_std, weight, bias, strides, first_channel + column, in_bounds)
    # Each operand is loaded for every head and column, so that all have one layout and threads exchange no values.
    if cos is not None:
        cos += batch * strides[3][0] + token * strides[3][1]
        sin += batch * strides[4][0] + token * strides[4][1]
        if HALVES:
            angle, paired_column = column % (HEAD_DIM // 2), (column + HEAD_DIM // 2) % HEAD_DIM
            paired = (tl.load(x + paired_column * strides[1][3], in_bounds, 0).to(tl.float32) - mean) * inverse_std
            paired = _apply_affine(paired, weight, bias, strides, first_channel + paired_column, in_bounds)
            cosines = tl.load(cos + head * strides[3][2] + angle * strides[3][3], in_bounds, 0).to(tl.float32)
            sines = tl.load(sin + head * strides[4][2] + angle * strides[4][3], in_bounds, 0).to(tl.float32)
            value = value * cosines + tl.where(column < HEAD_DIM // 2, -paired, paired) * sines
        else:
            angle = head * 0 + column
            cosines = tl.load(cos + angle * strides[3][2], in_bounds, 0).to(tl.float32)
            sines = tl.load(sin + angle * strides[4][2], in_bounds, 0).to(tl.float32)
            pair_cos, _ = tl.split(tl.reshape(cosines, (ROWS, BLOCK // 2, 2)))
            _, pair_sin = tl.split(tl.reshape(sines, (ROWS, BLOCK // 2, 2)))
            even, odd = tl.split(tl.reshape(value, (ROWS, BLOCK // 2, 2)))
            rotated = tl.join(even * pair_cos - odd * pair_sin, even * pair_sin + odd * pair_cos)
            value = tl.reshape(rotated, (ROWS, BLOCK))
    out += batch * strides[0][0] + token * strides[0][1]
    tl.store(out + head * strides[0][2] + column * strides[0][3], value.to(out.dtype.element_ty), in_bounds)


def norm_rope(
    out: Tensor,
    x: Tensor,
    weight: Tensor,
    cos: Tensor | None,
    sin: Tensor | None,
    eps: float,
    bias: Tensor | None = None,
    centered: bool = False,
) -> None:
    batch_size, token_count, head_count, head_dim = x.shape
    table_rank = 0 if cos is None else cos.ndim
    across_heads, rotates_halves = weight.shape[0] != head_dim, table_rank == 4
    tensors = out, x, weight, cos, sin, bias
    affine_shape = (head_count * head_dim if across_heads else head_dim,)
    table_shape: tuple[int, ...]
    if rotates_halves:
        table_shape = batch_size, token_count, head_count, head_dim // 2
    else:
        table_shape = (token_count, head_dim) if table_rank == 2 else (batch_size, token_count, head_dim)
    shape = batch_size, token_count, head_count, head_dim if cos is None else head_dim - head_dim % 2
    strides = get_checked_strides(tensors, (shape, shape, affine_shape, table_shape, table_shape, affine_shape))
    if table_rank == 2:  # a batch stride of 0 broadcasts the tables, and costs less than views
        strides = *strides[:3], (0, *strides[3]), (0, *strides[4]), strides[5]
    if x.numel():
        row_count, block = round_up_to_power_of_2(head_count), round_up_to_power_of_2(head_dim)
        constants = head_count, head_dim, across_heads, centered, rotates_halves, row_count, block
        grid, warp_count = (batch_size * token_count,), get_warp_count(row_count * block)
        launch_kernel(_norm_rope, grid, x.device, *tensors, strides, token_count, eps, *constants, num_warps=warp_count)
