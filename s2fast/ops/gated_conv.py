"""The activation, depthwise convolution and gate of a convolutional feed-forward (diffusers' GLUMBConv)."""

from torch import Tensor
from torch.nn import functional

from s2fast.ops.op import Op, upcast_to_fp32


def gated_conv(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Return value·SiLU(gate), where value and gate are the channel halves of a 3×3 depthwise convolution of SiLU(x).

    x: (B, height, width, 2C), with a contiguous last dimension; it is zero-padded. weight: (2C, 9). bias: (2C,).
    The result: (B, height, width, C).
    """
    activated, taps = (
        functional.silu(upcast_to_fp32(x)).permute(0, 3, 1, 2),
        upcast_to_fp32(weight).reshape(-1, 1, 3, 3),
    )
    convolved = functional.conv2d(
        activated, taps, None if bias is None else upcast_to_fp32(bias), padding=1, groups=len(weight)
    )
    value, gate = convolved.permute(0, 2, 3, 1).chunk(2, 3)
    return (value * functional.silu(gate)).to(x.dtype).contiguous()


GATED_CONV = Op(gated_conv, lambda randn: (randn(2, 4, 5, 300), randn(300, 9), randn(300)))
