"""A linear layer, for the CPUs and sizes on which PyTorch's GEMM is slow. It has no CUDA kernel."""

from torch import Tensor
from torch.nn import functional

from s2fast.ops.op import Op, upcast_to_fp32

# From this token count on, one library GEMM for each sample of a strided batch is faster than a copy of the batch.
MIN_TOKENS_PER_GEMM = 1024


def linear(out: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None, gelu: bool) -> None:
    """Write x·weightᵀ + bias to `out`, or with `gelu` its tanh GELU.

    x: (..., K). weight: (N, K). bias: (N,). out: (..., N), with a contiguous last dimension.
    The C++ kernel makes a temporary copy of one tile of the weight at a time, in fp32 unless AVX-512 BF16 multiplies it
    directly. With few tokens it may read the weight without a copy.
    """
    value = functional.linear(upcast_to_fp32(x), upcast_to_fp32(weight), None if bias is None else upcast_to_fp32(bias))
    out.copy_(functional.gelu(value, approximate="tanh") if gelu else value)


LINEAR = Op(
    linear, lambda randn: (randn(2, 9, 70), randn(2, 9, 300), randn(70, 300), randn(70), True), mutates=("out",)
)
