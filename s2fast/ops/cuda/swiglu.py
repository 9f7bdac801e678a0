"""SwiGLU into an output with any strides."""

import triton
import triton.language as tl
from torch import Tensor

from s2fast.ops.cuda.launch import launch_kernel
from s2fast.ops.cuda.tiles import compute_silu, get_checked_strides, get_row_tiling, load_tile, locate_tile


@triton.jit
def _swiglu(
    out: tl.tensor, gate: tl.tensor, value: tl.tensor, sizes: tl.tuple, strides: tl.tuple, BLOCK: tl.constexpr
) -> None:
    """out = gate·sigmoid(gate)·value. `strides` has those of the three tensors."""
    row, columns = locate_tile(sizes, BLOCK)
    x = load_tile(gate, sizes, strides[1], row, columns)
    result = compute_silu(x) * load_tile(value, sizes, strides[2], row, columns)
    out += row // sizes[1] * strides[0][0] + row % sizes[1] * strides[0][1]
    tl.store(out + columns * strides[0][2], result.to(out.dtype.element_ty), columns < sizes[2])


def swiglu(out: Tensor, gate: Tensor, value: Tensor) -> None:
    batch_size, token_count, width = out.shape
    strides = get_checked_strides((out, gate, value), [out.shape] * 3)
    if out.numel():
        grid, block = get_row_tiling(out.shape)
        sizes = batch_size, token_count, width
        launch_kernel(_swiglu, grid, out.device, out, gate, value, sizes, strides, BLOCK=block)
