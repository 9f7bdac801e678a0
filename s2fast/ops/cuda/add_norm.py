"""The residual add, norm and modulation of a block in one kernel, with optional 8-bit output."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from s2fast.ops.add_norm import bind_launcher
from s2fast.ops.cuda.launch import launch_kernel
from s2fast.ops.cuda.quantize import cast_to_8_bits, compute_scale, get_magnitude_bits
from s2fast.ops.cuda.tiles import get_checked_strides, get_warp_count, round_up_to_power_of_2


@triton.jit
def _load_modulation(
    modulation: tl.tensor,
    table: tl.tensor,
    strides: tl.tuple,
    table_strides: tl.tuple,
    index: tl.constexpr,
    columns: tl.tensor,
    in_bounds: tl.tensor,
) -> tl.tensor:
    """Return `columns` of row `index` of `modulation`, plus those of `table` unless it is None, in fp32."""
    row = tl.full((), index, tl.int64)  # a stride below 2³¹ is an i32, whose product with a constexpr would wrap
    value = tl.load(modulation + row * strides[2] + columns * strides[3], mask=in_bounds, other=0).to(tl.float32)
    if table is not None:
        value += tl.load(table + row * table_strides[0] + columns * table_strides[1], in_bounds, 0).to(tl.float32)
    return value


@triton.jit(do_not_specialize=["token_count"])
def _add_norm(
    total: tl.tensor,
    normed: tl.tensor,
    scales: tl.tensor,
    norms: tl.tensor,
    x: tl.tensor,
    update: tl.tensor,
    modulation: tl.tensor,
    table: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    update_weight: tl.tensor,
    strides: tl.tuple,
    token_count: int,
    eps: float,
    update_eps: float,
    HAS_NORM: tl.constexpr,
    RMS: tl.constexpr,
    GATE: tl.constexpr,
    SHIFT: tl.constexpr,
    SCALE: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """total = x + gate·update; normed = Norm(total)·(1 + scale) + shift. Each program computes one token.

    `strides` has those of x, update, modulation, table, weight, bias, update_weight, total, normed, scales and norms.
    GATE, SHIFT and SCALE are row indices in `modulation`; a negative index omits that term.
    With `scales`, `normed` has an 8-bit dtype, and without HAS_NORM it receives the quantized sum.
    """
    program = tl.program_id(0).to(tl.int64)
    batch, token = program // token_count, program % token_count
    columns = tl.arange(0, BLOCK).to(tl.int64)
    in_bounds = columns < WIDTH
    modulation += batch * strides[2][0] + token * strides[2][1]

    x = x + batch * strides[0][0] + token * strides[0][1]
    value = tl.load(x + columns * strides[0][2], in_bounds, 0).to(tl.float32)
    if update is not None:
        update += batch * strides[1][0] + token * strides[1][1]
        delta = tl.load(update + columns * strides[1][2], in_bounds, 0).to(tl.float32)
        if update_weight is not None:
            delta *= tl.rsqrt(tl.sum(delta * delta, 0) / WIDTH + update_eps)
            delta *= tl.load(update_weight + columns * strides[6][0], in_bounds, 0).to(tl.float32)
        if GATE >= 0:
            delta *= _load_modulation(modulation, table, strides[2], strides[3], GATE, columns, in_bounds)
        value += delta
        total += batch * strides[7][0] + token * strides[7][1]
        tl.store(total + columns * strides[7][2], value.to(total.dtype.element_ty), in_bounds)
    if HAS_NORM:
        if not RMS:
            value = tl.where(in_bounds, value - tl.sum(value, 0) / WIDTH, 0.0)
        value *= tl.rsqrt(tl.sum(value * value, 0) / WIDTH + eps)
        if weight is not None:
            value *= tl.load(weight + columns * strides[4][0], in_bounds, 0).to(tl.float32)
        if bias is not None:
            value += tl.load(bias + columns * strides[5][0], in_bounds, 0).to(tl.float32)
        if SCALE >= 0:
            value *= 1 + _load_modulation(modulation, table, strides[2], strides[3], SCALE, columns, in_bounds)
        if SHIFT >= 0:
            value += _load_modulation(modulation, table, strides[2], strides[3], SHIFT, columns, in_bounds)
    if normed is not None:
        if scales is not None:
            scale = compute_scale(get_magnitude_bits(value), normed.dtype.element_ty)
            tl.store(scales + batch * strides[9][0] + token * strides[9][1], scale)
            if norms is not None:
                tl.store(norms + batch * strides[10][0] + token * strides[10][1], tl.sqrt(tl.sum(value * value, 0)))
            value = cast_to_8_bits(value * (1 / scale), normed.dtype.element_ty)
        normed += batch * strides[8][0] + token * strides[8][1] + columns * strides[8][2]
        # With 16 bytes per thread, an 8-bit store would exchange the row through shared memory.
        tl.store(tl.max_contiguous(normed, 8), value.to(normed.dtype.element_ty), in_bounds)


def _launch_add_norm(
    total: Tensor | None,
    normed: Tensor | None,
    x: Tensor,
    update: Tensor | None,
    modulation: Tensor,
    table: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    gate: int,
    shift: int,
    scale: int,
    eps: float | None,
    rms: bool = False,
    update_weight: Tensor | None = None,
    update_eps: float = 0.0,
    scales: Tensor | None = None,
    norms: Tensor | None = None,
) -> None:
    batch_size, token_count, width = shape = x.shape
    modulation_token_count, row_count = modulation.shape[1:3]
    if max(gate, shift, scale) >= row_count:
        raise ValueError(
            f"Shapes must agree: {gate=}, {shift=} and {scale=} must be below modulation.shape[2]={row_count}."
        )
    inputs = x, update, modulation, table, weight, bias, update_weight
    modulation_shape = batch_size, 1 if modulation_token_count == 1 else token_count, row_count, width
    row_shape, token_shape = (width,), (batch_size, token_count)
    input_shapes = shape, shape, modulation_shape, (row_count, width), row_shape, row_shape, row_shape
    outputs = total, normed, scales, norms
    strides = get_checked_strides((*inputs, *outputs), (*input_shapes, shape, shape, token_shape, token_shape))
    if modulation_token_count == 1:  # a token stride of 0 broadcasts it, and costs less than a view
        strides = *strides[:2], (strides[2][0], 0, *strides[2][2:]), *strides[3:]
    if x.numel():
        block = round_up_to_power_of_2(width)
        arguments = *outputs, *inputs, strides, token_count, eps or 0.0, update_eps
        constants = eps is not None, rms, gate, shift, scale, width, block
        grid = (batch_size * token_count,)
        launch_kernel(_add_norm, grid, x.device, *arguments, *constants, num_warps=get_warp_count(block))


def add_norm_quantize(
    values: Tensor, scales: Tensor, norms: Tensor | None, total: Tensor | None, *arguments: Any
) -> None:
    _launch_add_norm(total, values, *arguments, scales=scales, norms=norms)  # type: ignore[misc]


add_norm, add_norm_into = bind_launcher(_launch_add_norm)
