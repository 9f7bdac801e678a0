"""The rotary embedding without a norm."""

import triton
import triton.language as tl
from torch import Tensor

from s2fast.ops.cuda.launch import launch_kernel
from s2fast.ops.cuda.tiles import ceil_divide, get_checked_strides, get_warp_count, round_up_to_power_of_2

TILE_ELEMENTS = 2048


@triton.jit
def _get_row_pointers(
    x: tl.tensor, strides: tl.tuple, batch: tl.tensor, token: tl.tensor, heads: tl.tensor
) -> tl.tensor:
    return x + batch * strides[0] + token * strides[1] + heads * strides[2]


@triton.jit(do_not_specialize=["token_count", "head_count"])
def _rotate(
    out: tl.tensor,
    x: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    strides: tl.tuple,
    token_count: int,
    head_count: int,
    HEAD_DIM: tl.constexpr,
    ANGLE_COUNT: tl.constexpr,
    HALVES: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """out = x·cos + paired(x)·sin, for ROWS heads of one token. `strides` has those of the four tensors."""
    program, tile_count = tl.program_id(0).to(tl.int64), tl.cdiv(head_count, ROWS)
    batch, token = program // tile_count // token_count, program // tile_count % token_count
    heads = program % tile_count * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.arange(0, BLOCK).to(tl.int64)[None, :]
    in_bounds = (heads < head_count) & (columns < HEAD_DIM)

    x = _get_row_pointers(x, strides[1], batch, token, heads)
    value = tl.load(x + columns * strides[1][3], in_bounds, 0).to(tl.float32)
    if HALVES:
        paired = tl.load(x + (columns + HEAD_DIM // 2) % HEAD_DIM * strides[1][3], in_bounds, 0).to(tl.float32)
        paired = tl.where(columns < HEAD_DIM // 2, -paired, paired)
    else:
        even, odd = tl.split(tl.reshape(value, (ROWS, BLOCK // 2, 2)))
        paired = tl.reshape(tl.join(-odd, even), (ROWS, BLOCK))
    angles = columns if ANGLE_COUNT == HEAD_DIM else columns % ANGLE_COUNT
    cos = _get_row_pointers(cos, strides[2], batch, token, heads)
    value *= tl.load(cos + angles * strides[2][3], in_bounds, 0)
    sin = _get_row_pointers(sin, strides[3], batch, token, heads)
    value += paired * tl.load(sin + angles * strides[3][3], in_bounds, 0)
    out = _get_row_pointers(out, strides[0], batch, token, heads)
    tl.store(out + columns * strides[0][3], value.to(out.dtype.element_ty), in_bounds)


def rotate(out: Tensor, x: Tensor, cos: Tensor, sin: Tensor, halves: bool) -> None:
    batch_size, token_count, head_count, head_dim = x.shape
    angle_count = head_dim // 2 if halves and cos.shape[-1] != head_dim else head_dim
    shape, table_shape = (*x.shape[:3], head_dim - head_dim % 2), (*x.shape[:3], angle_count)
    strides = get_checked_strides((out, x, cos, sin), (shape, shape, table_shape, table_shape))
    if x.numel():
        block = round_up_to_power_of_2(head_dim)
        row_count = min(round_up_to_power_of_2(head_count), ceil_divide(TILE_ELEMENTS, block))
        grid = (batch_size * token_count * ceil_divide(head_count, row_count),)
        arguments = out, x, cos, sin, strides, token_count, head_count, head_dim, angle_count, halves, row_count, block
        launch_kernel(_rotate, grid, x.device, *arguments, num_warps=get_warp_count(row_count * block))
