"""ReLU linear attention, whose cost is linear in the token count."""

import torch
from torch import Tensor

from s2fast.ops.op import Op, upcast_to_fp32

EPS = 1e-15


def linear_attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Return q·(kᵀv) / (q·Σk + EPS) for each head, after a ReLU on q and k.

    q and the result: (B, Tq, H, d). k, v: (B, Tk, H, d).
    """
    out = q.new_empty(q.shape)
    for index in range(len(q)):  # within one sample, the matmuls need no transposed copy of the heads
        keys = upcast_to_fp32(k[index].relu())
        state = torch.cat(
            [keys.permute(1, 2, 0) @ upcast_to_fp32(v[index]).transpose(0, 1), keys.sum(0).unsqueeze(2)], 2
        )
        product = (upcast_to_fp32(q[index].relu()).transpose(0, 1) @ state).transpose(0, 1)
        out[index] = product[..., :-1].div_(product[..., -1:] + EPS)
    return out


LINEAR_ATTENTION = Op(linear_attention, lambda randn: (randn(2, 70, 3, 32), randn(2, 300, 3, 32), randn(2, 300, 3, 32)))
