"""Rotary embedding without a norm, for stock blocks."""

import torch
from torch import Tensor

from s2fast.ops.op import Op, upcast_to_fp32


def rotate(out: Tensor, x: Tensor, cos: Tensor, sin: Tensor, halves: bool) -> None:
    """Write (a·cos − b·sin, b·cos + a·sin) to `out`, for each pair of channels (a, b) of `x`.

    The channels of a pair are adjacent, or with `halves` d/2 apart.
    out, x: (B, T, H, d). cos, sin: fp32 (B, T, H, d), or with `halves` (B, T, H, d/2) for one angle per pair.
    The last dimension of each tensor is contiguous.
    """
    pair_shape, pair_dim = ((2, -1), -2) if halves else ((-1, 2), -1)
    a, b = upcast_to_fp32(x).unflatten(3, pair_shape).unbind(pair_dim)
    if cos.shape[3] != x.shape[3]:
        cos, sin = cos.tile(2), sin.tile(2)
    out.copy_(upcast_to_fp32(x) * cos + torch.stack([-b, a], pair_dim).flatten(3) * sin)


ROTATE = Op(
    rotate,
    lambda randn: (
        randn(2, 5, 3, 40),
        randn(2, 5, 3, 40),
        randn(2, 5, 3, 40).float(),
        randn(2, 5, 3, 40).float(),
        False,
    ),
    mutates=("out",),
)
