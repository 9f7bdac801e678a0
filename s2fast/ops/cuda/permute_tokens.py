"""Gathers or scatters the tokens of each head by that head's `order`."""

import triton
import triton.language as tl
from torch import Tensor

from s2fast.ops.cuda.launch import launch_kernel
from s2fast.ops.cuda.tiles import ceil_divide
from s2fast.ops.cuda.token_tiles import get_channel_block, get_head_pointers, get_token_pointers, get_token_strides

TILE_ELEMENTS = 4096


@triton.jit(do_not_specialize=["token_count", "head_count", "inverse"])
def _permute_tokens(
    out: tl.tensor,
    x: tl.tensor,
    order: tl.tensor,
    strides: tl.tuple,
    token_count: int,
    head_count: int,
    inverse: int,
    HEAD_DIM: tl.constexpr,
    BLOCK: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    program, tile_count = tl.program_id(0).to(tl.int64), tl.cdiv(token_count, TILE)
    batch, tile, head = program // head_count // tile_count, program // head_count % tile_count, program % head_count
    positions, channels = tile * TILE + tl.arange(0, TILE), tl.arange(0, BLOCK)
    tokens = tl.load(get_head_pointers(order, strides[2], batch, head, positions), positions < token_count, 0)
    sources, destinations = tl.where(inverse != 0, positions, tokens), tl.where(inverse != 0, tokens, positions)
    mask = (positions < token_count)[:, None] & (channels < HEAD_DIM)[None, :]
    values = tl.load(get_token_pointers(x, strides[1], batch, head, sources, channels), mask)
    tl.store(get_token_pointers(out, strides[0], batch, head, destinations, channels), values, mask)


def permute_tokens(x: Tensor, order: Tensor, inverse: bool) -> Tensor:
    batch_size, token_count, head_count, head_dim = x.shape
    out, block = x.new_empty(x.shape), get_channel_block(head_dim)
    strides = get_token_strides((out, x, order), (x.shape, x.shape, (batch_size, head_count, token_count)))
    tile = max(TILE_ELEMENTS // block, 1)
    arguments = out, x, order, strides, token_count, head_count, int(inverse), head_dim, block, tile
    launch_kernel(_permute_tokens, (batch_size * ceil_divide(token_count, tile) * head_count,), x.device, *arguments)
    return out
