"""The activation of a gated feed-forward."""

from torch import Tensor
from torch.nn import functional

from s2fast.ops.op import Op, upcast_to_fp32


def swiglu(out: Tensor, gate: Tensor, value: Tensor) -> None:
    """Write SiLU(gate)·value to `out`. All are (B, T, D), and the last dimension of `out` is contiguous."""
    out.copy_(functional.silu(upcast_to_fp32(gate)) * upcast_to_fp32(value))


SWIGLU = Op(swiglu, lambda randn: (randn(2, 3, 176), randn(2, 3, 176), randn(2, 3, 176)), mutates=("out",))
