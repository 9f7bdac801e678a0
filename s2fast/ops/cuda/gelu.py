"""GELU with the tanh approximation."""

import triton
import triton.language as tl
from torch import Tensor

from s2fast.ops.cuda.launch import launch_kernel
from s2fast.ops.cuda.tiles import get_row_tiling, load_tile, locate_tile, store_tile
from s2fast.ops.strides import coalesce_dims


@triton.jit
def _gelu(out: tl.tensor, source: tl.tensor, sizes: tl.tuple, strides: tl.tuple, BLOCK: tl.constexpr) -> None:
    """out = x·sigmoid(2·√(2/π)·(x + 0.044715x³))."""
    row, columns = locate_tile(sizes, BLOCK)
    x = load_tile(source, sizes, strides, row, columns)
    store_tile(out, sizes, row, columns, x / (1 + tl.exp(-1.5957691216 * x * (1 + 0.044715 * x * x))))


def gelu(x: Tensor) -> Tensor:
    out = x.new_empty(x.shape)
    if out.numel():
        (source,) = coalesce_dims([x])
        grid, block = get_row_tiling(source.shape)
        launch_kernel(_gelu, grid, x.device, out, source, tuple(source.shape), source.stride(), BLOCK=block)
    return out
