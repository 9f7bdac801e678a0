"""QK-norm and rotary embedding, written directly into the buffer that attention reads."""

import torch
from torch import Tensor

from s2fast.ops.op import Op, upcast_to_fp32


def compute_rms_norm(x: Tensor, eps: float) -> Tensor:
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps)


def norm_rope(
    out: Tensor,
    x: Tensor,
    weight: Tensor,
    cos: Tensor | None,
    sin: Tensor | None,
    eps: float,
    bias: Tensor | None = None,
    centered: bool = False,
) -> None:
    """Write rotate(Norm(x)·weight + bias) to `out`. The norm is an RMS norm, or a layer norm if `centered`.

    out, x: (B, T, H, d); out's last dimension is contiguous.
    weight, bias: (d,) normalizes each head, and (H·d,) all heads together.
    cos, sin: (T, d) or (B, T, d), with each angle repeated twice, rotates pairs of adjacent channels.
        (B, T, H, d/2) rotates pairs of channels that are d/2 apart.
    """
    value = upcast_to_fp32(x).flatten(2).unflatten(2, (-1, len(weight)))
    value = compute_rms_norm(value - value.mean(-1, keepdim=True) if centered else value, eps) * weight
    value = (value if bias is None else value + bias).reshape(x.shape)
    if cos is not None and sin is not None:
        if cos.ndim == 4:
            a, b = value.chunk(2, -1)
            value = torch.cat([a * cos - b * sin, a * sin + b * cos], dim=-1)
        else:
            a, b, c, s = value[..., 0::2], value[..., 1::2], cos[..., None, 0::2], sin[..., None, 1::2]
            value = torch.stack([a * c - b * s, a * s + b * c], dim=-1).flatten(-2)
    out.copy_(value)


NORM_ROPE = Op(
    norm_rope,
    lambda randn: (randn(2, 5, 3, 32), randn(2, 5, 3, 32), randn(96), randn(5, 32), randn(5, 32), 1e-6),
    mutates=("out",),
)
