"""Dense attention. `s2fast.layers.attention` selects between this op's kernels and those of other libraries."""

from torch import Tensor
from torch.nn import functional

from s2fast.ops.op import Op

MAX_HEAD_DIM = 128  # of the C++ and Triton kernels


def attention(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None) -> Tensor:
    """Return softmax(q·kᵀ/√d + mask)·v. q and the contiguous result: (B, Tq, H, d). k, v: (B, Tk, H, d).

    mask: (B or 1, H or 1, 1, Tk). It is additive, or boolean with False for the masked keys.
    The C++ kernel skips masked keys.
    """
    heads_first = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
    return functional.scaled_dot_product_attention(*heads_first, mask).transpose(1, 2).contiguous()


ATTENTION = Op(
    attention, lambda randn: (randn(2, 67, 2, 72), randn(2, 141, 2, 72), randn(2, 141, 2, 72), randn(2, 1, 1, 141))
)
