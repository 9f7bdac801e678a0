"""Pointers, strides and casts for the kernels that read tiles of one head's tokens."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from s2fast.ops.cuda.tiles import IS_INTERPRETED, get_checked_strides, round_up_to_power_of_2

FP32_PRECISION = tl.constexpr("ieee" if torch.version.hip else "tf32x3")  # ROCm has no TF32


def get_channel_block(head_dim: int) -> int:
    return max(round_up_to_power_of_2(head_dim), 32)


def get_token_strides(
    tensors: Sequence[Tensor | None], shapes: Sequence[Sequence[int]]
) -> tuple[tuple[int | tl.constexpr, ...], ...]:
    """Return `strides_of`, with the head stride of each (B, T, H, d) tensor as a constant if it is d.

    Triton knows of a run-time integer only whether 16 divides it, so it would not vectorize loads for heads of 72.
    """
    return tuple(
        (*strides[:2], tl.constexpr(strides[2]), strides[3])
        if len(strides) == 4 and strides[2] == shape[3]
        else strides
        for strides, shape in zip(get_checked_strides(tensors, shapes), shapes, strict=True)
    )


@triton.jit
def get_token_pointers(
    x: tl.tensor, strides: tl.tuple, batch: tl.tensor, head: tl.tensor, tokens: tl.tensor, channels: tl.tensor
) -> tl.tensor:
    """Return the pointers to x[batch, tokens, head, channels]. `batch` and `head` have 64 bits."""
    rows = x + batch * strides[0] + head * strides[2] + tokens.to(tl.int64) * strides[1]
    return rows[:, None] + channels.to(tl.int64)[None, :] * strides[3]


@triton.jit
def get_head_pointers(
    x: tl.tensor, strides: tl.tuple, batch: tl.tensor, head: tl.tensor, tokens: tl.tensor
) -> tl.tensor:
    """Return the pointers to x[batch, head, tokens]. `batch` and `head` have 64 bits."""
    return x + batch * strides[0] + head * strides[1] + tokens.to(tl.int64) * strides[2]


@triton.jit
def round_to_16_bits(x: tl.tensor) -> tl.tensor:
    if x.dtype == tl.float32:
        x = x.to(tl.bfloat16)
    if IS_INTERPRETED:  # the interpreter cannot multiply bf16
        x = x.to(tl.float32)
    return x


@triton.jit
def clamp_finite(x: tl.tensor, low: tl.constexpr, high: tl.constexpr) -> tl.tensor:
    """Return `x` clamped to [low, high], with 0 for NaN."""
    return tl.where(x == x, tl.minimum(tl.maximum(x, low), high), 0.0)
