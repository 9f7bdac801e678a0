"""The tanh GELU, for GEMMs without a GELU epilogue."""

from torch import Tensor
from torch.nn import functional

from s2fast.ops.op import Op


def gelu(x: Tensor) -> Tensor:
    """Return ½x·(1 + tanh(√(2/π)·(x + 0.044715x³))) as a contiguous tensor."""
    return functional.gelu(x, approximate="tanh").contiguous()


GELU = Op(gelu, lambda randn: (randn(2, 1056),))
