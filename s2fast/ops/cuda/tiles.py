"""Tile sizes, shape checks, and the loads and stores of the elementwise kernels."""

import math
from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

IS_INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


def ceil_divide(dividend: int, divisor: int) -> int:
    """Return `triton.cdiv(dividend, divisor)` without its constexpr wrapper, which takes microseconds on the host."""
    return -(-dividend // divisor)


def round_up_to_power_of_2(value: int) -> int:
    """Return `triton.next_power_of_2(value)` without its constexpr wrapper."""
    return value and 1 << (value - 1).bit_length()


def get_row_tiling(sizes: tuple[int, ...]) -> tuple[tuple[int], int]:
    """Return the grid and BLOCK for a tensor of shape `sizes`, with one program for each BLOCK columns of a row."""
    block = min(1024, round_up_to_power_of_2(sizes[-1]))
    return (math.prod(sizes[:-1]) * ceil_divide(sizes[-1], block),), block


@triton.jit
def locate_tile(sizes: tl.tuple, BLOCK: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Return this program's row index and its BLOCK column indices, as int64."""
    tile_count = (sizes[len(sizes) - 1] - 1) // BLOCK + 1
    program = tl.program_id(0).to(tl.int64)
    return program // tile_count, program % tile_count * BLOCK + tl.arange(0, BLOCK)


@triton.jit
def load_tile(pointer: tl.tensor, sizes: tl.tuple, strides: tl.tuple, row: tl.tensor, columns: tl.tensor) -> tl.tensor:
    """Return `columns` of `row` in fp32. `row` is a flat index over all dimensions but the last."""
    last_dim: tl.constexpr = len(sizes) - 1
    for dim in tl.static_range(last_dim - 1, -1, -1):
        pointer += row % sizes[dim] * strides[dim]
        row = row // sizes[dim]
    return tl.load(pointer + columns * strides[last_dim], mask=columns < sizes[last_dim]).to(tl.float32)


@triton.jit
def store_tile(out: tl.tensor, sizes: tl.tuple, row: tl.tensor, columns: tl.tensor, values: tl.tensor) -> None:
    """Write `values` to `columns` of `row`. `out` must be contiguous."""
    width = sizes[len(sizes) - 1]
    tl.store(out + row * width + columns, values.to(out.dtype.element_ty), mask=columns < width)


@triton.jit
def compute_silu(x: tl.tensor) -> tl.tensor:
    return x / (1 + tl.exp(-x))


def get_warp_count(element_count: int) -> int:
    """Return `num_warps` for about 16 elements per thread, which keeps two 128-bit loads in flight without spills."""
    return min(max(element_count // 512, 1), 16)


def get_checked_strides(
    tensors: Sequence[Tensor | None], shapes: Sequence[Sequence[int]]
) -> tuple[tuple[int, ...], ...]:
    """Return each tensor's strides, or (0,) for None.

    Raise ValueError if a tensor's shape differs from its entry in `shapes`, since a kernel would read out of bounds.
    """
    strides: list[tuple[int, ...]] = []
    for x, shape in zip(tensors, shapes, strict=True):
        if x is not None and x.shape != shape:
            raise ValueError(
                f"Shapes must agree: operand {len(strides)} has shape {tuple(x.shape)}, but must have {tuple(shape)}."
            )
        strides.append((0,) if x is None else x.stride())
    return tuple(strides)
