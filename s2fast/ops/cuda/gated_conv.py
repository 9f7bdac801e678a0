"""SANA's depthwise 3×3 convolution with both of its activations, on (B, height, width, C) tensors."""

import triton
import triton.language as tl
from torch import Tensor

from s2fast.ops.cuda.launch import launch_kernel
from s2fast.ops.cuda.tiles import ceil_divide, compute_silu, get_checked_strides

# A thread keeps 18 weights for each of its 4 channels in registers, and reuses them for STRIP_ROWS pixels.
BLOCK_CHANNELS, WARP_COUNT, STRIP_ROWS = 256, 2, 16


@triton.jit
def _load_filter(
    weight: tl.tensor, bias: tl.tensor, strides: tl.tuple, channels: tl.tensor, mask: tl.tensor
) -> tuple[tl.tuple, tl.tensor]:
    """Return the nine taps of `channels`, and their bias, in fp32."""
    taps: tl.tuple = ()
    weight += channels * strides[1][0]
    for _ in tl.static_range(9):
        taps = taps + (tl.load(weight, mask, 0).to(tl.float32),)  # noqa: RUF005 (Triton 3.6 cannot unpack here)
        weight += strides[1][1]
    bias_values = tl.zeros(channels.shape, tl.float32)
    if bias is not None:
        bias_values += tl.load(bias + channels * strides[2][0], mask, 0).to(tl.float32)
    return taps, bias_values


@triton.jit
def _accumulate_row(
    pixel: tl.tensor,
    column_stride: int,
    masks: tl.tuple,
    taps: tl.tuple,
    above: tl.tensor,
    center: tl.tensor,
    below: tl.tensor,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Add three adjacent input pixels to the sums of the output pixels above, in and below their row."""
    pixel -= column_stride
    for column in tl.static_range(3):
        activated = compute_silu(tl.load(pixel, masks[column], 0).to(tl.float32))
        above += activated * taps[6 + column]
        center += activated * taps[3 + column]
        below += activated * taps[column]
        pixel += column_stride
    return above, center, below


@triton.jit(do_not_specialize=["height", "width"])
def _gated_conv(
    out: tl.tensor,
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    strides: tl.tuple,
    height: int,
    width: int,
    CHANNELS: tl.constexpr,
    BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """out = value·SiLU(gate), where (value, gate) = conv3×3(SiLU(x)). `strides` has those of x, weight and bias.

    A program moves down ROWS pixels of one image column, so it computes 3 SiLUs for each pixel and channel, not 9.
    """
    program, block_count, strip_count = tl.program_id(0).to(tl.int64), tl.cdiv(CHANNELS, BLOCK), tl.cdiv(height, ROWS)
    channels = program % block_count * BLOCK + tl.arange(0, BLOCK)
    column, strip = program // block_count % width, program // block_count // width
    batch, first_row = strip // strip_count, strip % strip_count * ROWS
    in_bounds = channels < CHANNELS
    value_taps, value_bias = _load_filter(weight, bias, strides, channels, in_bounds)
    gate_taps, gate_bias = _load_filter(weight, bias, strides, channels + CHANNELS, in_bounds)
    value_above, value_center, gate_above, gate_center = value_bias, value_bias, gate_bias, gate_bias
    x += batch * strides[0][0] + column * strides[0][2]
    for step in range(tl.minimum(height - first_row, ROWS) + 2):
        row = first_row - 1 + step
        mask = tl.where((row >= 0) & (row < height), in_bounds, False)
        masks = tl.where(column > 0, mask, False), mask, tl.where(column + 1 < width, mask, False)
        pixel = x + row * strides[0][1]
        value, value_above, value_center = _accumulate_row(
            pixel + channels * strides[0][3], strides[0][2], masks, value_taps, value_above, value_center, value_bias
        )
        gate, gate_above, gate_center = _accumulate_row(
            pixel + (channels + CHANNELS) * strides[0][3],
            strides[0][2],
            masks,
            gate_taps,
            gate_above,
            gate_center,
            gate_bias,
        )
        offsets = ((batch * height + row - 1) * width + column) * CHANNELS + channels
        tl.store(
            out + offsets,
            (value * compute_silu(gate)).to(out.dtype.element_ty),
            tl.where(row > first_row, in_bounds, False),
        )


def gated_conv(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    batch_size, height, width, channel_count = *x.shape[:3], x.shape[-1] // 2
    shapes = (batch_size, height, width, 2 * channel_count), (2 * channel_count, 9), (2 * channel_count,)
    strides = get_checked_strides((x, weight, bias), shapes)
    out = x.new_empty(batch_size, height, width, channel_count)
    if out.numel():
        grid = (batch_size * ceil_divide(height, STRIP_ROWS) * width * ceil_divide(channel_count, BLOCK_CHANNELS),)
        arguments = out, x, weight, bias, strides, height, width, channel_count, BLOCK_CHANNELS, STRIP_ROWS
        launch_kernel(_gated_conv, grid, x.device, *arguments, num_warps=WARP_COUNT)
    return out
