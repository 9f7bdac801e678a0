"""The S² guidance equation in one kernel."""

import triton
import triton.language as tl
from torch import Tensor

from s2fast.ops.cuda.launch import launch_kernel
from s2fast.ops.cuda.tiles import get_row_tiling, load_tile, locate_tile, store_tile
from s2fast.ops.strides import coalesce_dims


@triton.jit
def _combine(
    out: tl.tensor,
    inputs: tl.tuple,
    sizes: tl.tuple,
    strides: tl.tuple,
    cfg_scale: float,
    s2_scale: float,
    BLOCK: tl.constexpr,
) -> None:
    """out = uncond + λ(cond − uncond) − ω(mean(subs) − cond), where inputs = (cond, uncond, *subs)."""
    row, columns = locate_tile(sizes, BLOCK)
    cond = load_tile(inputs[0], sizes, strides[0], row, columns)
    uncond = load_tile(inputs[1], sizes, strides[1], row, columns)
    sub_sum = load_tile(inputs[2], sizes, strides[2], row, columns)
    for index in tl.static_range(3, len(inputs)):
        sub_sum += load_tile(inputs[index], sizes, strides[index], row, columns)
    guided = uncond + cfg_scale * (cond - uncond) - s2_scale * (sub_sum * (1.0 / (len(inputs) - 2)) - cond)
    store_tile(out, sizes, row, columns, guided)


def combine(cond: Tensor, uncond: Tensor, subs: list[Tensor], cfg_scale: float, s2_scale: float) -> Tensor:
    out = cond.new_empty(cond.shape)
    inputs = tuple(coalesce_dims([cond, uncond, *subs]))
    if out.numel():
        sizes = tuple(inputs[0].shape)
        grid, block = get_row_tiling(sizes)
        strides = tuple(x.stride() for x in inputs)
        launch_kernel(_combine, grid, out.device, out, inputs, sizes, strides, cfg_scale, s2_scale, BLOCK=block)
    return out
