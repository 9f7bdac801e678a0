"""The int8 GEMM of a CPU, and the ops that quantize its input and dequantize its sums.

Trained models have a few outlier channels that are far larger than the others. A scale that covered them would round
the other channels to zero, so the outliers stay in fp32 and get a separate, narrow GEMM (Dettmers et al., 2022).
"""

import torch
from torch import Tensor
from torch.nn import functional

from s2fast.ops.op import InputFactory, Op, OpArgs
from s2fast.ops.quantize import MIN_SCALE

ZERO_POINT = 128  # the CPU's int8 instructions take unsigned activations


def peaks(x: Tensor) -> Tensor:
    """Return each channel's largest magnitude, fp32 (D,). x: (T, D), with T > 0."""
    return x.abs().amax(0).float()


def to_int8(x: Tensor, channels: Tensor, gelu: bool) -> list[Tensor]:
    """Return [values, scales, outliers] for x, or with `gelu` for its tanh GELU.

    x: (T, D). channels: int64 (C,), the indices of the outlier channels.
    values: uint8 (T, D). scales: fp32 (T,). (values − ZERO_POINT)·scales approximates x with those channels set to 0.
    outliers: fp32 (T, C), the values of those channels.
    """
    value = functional.gelu(x.float(), approximate="tanh") if gelu else x.float()
    inliers = value.index_fill(1, channels, 0)
    scales = (inliers.abs().amax(1) / 127).clamp(min=MIN_SCALE)
    values = (inliers / scales[:, None]).round().nan_to_num() + ZERO_POINT
    return [values.to(torch.uint8).contiguous(), scales, value[:, channels].contiguous()]


def from_int8(
    out: Tensor, sums: Tensor, scales: Tensor, outliers: Tensor, outlier_weights: Tensor, bias: Tensor | None
) -> None:
    """Write sums·scales + outliers·outlier_weights + bias to `out`.

    out, sums: (T, N). scales: (T,). outliers: (T, C). outlier_weights: (C, N). bias: (N,).
    """
    value = sums.float() * scales[:, None].float() + outliers.float() @ outlier_weights.float()
    out.copy_(value if bias is None else value + bias)


def pack_weight(weight: Tensor) -> Tensor:
    """Return (N, D) as (N/16, D/4, 16, 4), so that a vector holds 4 adjacent inputs for each of 16 outputs."""
    return weight.unflatten(1, (-1, 4)).unflatten(0, (-1, 16)).transpose(1, 2).contiguous()


def linear_int8(
    out: Tensor,
    values: Tensor,
    packed: Tensor,
    weight_scales: Tensor,
    offsets: Tensor,
    scales: Tensor,
    outliers: Tensor,
    outlier_weights: Tensor,
    bias: Tensor | None,
) -> None:
    """Apply `from_int8` to the sums values·weightᵀ·weight_scales + offsets.

    packed: `pack_weight(weight)`, in int8. weight_scales, offsets: fp32 (N,).
    The C++ kernel dequantizes tile by tile, and is fast only with AVX-512 VNNI.
    """
    weight = packed.transpose(1, 2).flatten(2).flatten(0, 1)
    from_int8(
        out, values.double() @ weight.double().T * weight_scales + offsets, scales, outliers, outlier_weights, bias
    )


def _make_linear_sample(randn: InputFactory) -> OpArgs:
    values, scales, outliers = to_int8(randn(9, 20), randn(20).float().topk(3).indices, False)
    weight, (weight_scales, offsets) = (20 * randn(80, 20)).to(torch.int8), randn(2, 80).float()
    return (
        randn(9, 80),
        values,
        pack_weight(weight),
        weight_scales / 100,
        offsets,
        scales,
        outliers,
        randn(3, 80).float(),
        randn(80),
    )


PEAKS = Op(peaks, lambda randn: (randn(9, 70),))
TO_INT8 = Op(to_int8, lambda randn: (x := randn(9, 70), x[0].float().topk(3).indices, True))
FROM_INT8 = Op(
    from_int8,
    lambda randn: (randn(9, 70), *(x.float() for x in (randn(9, 70), randn(9), randn(9, 3), randn(3, 70))), randn(70)),
    mutates=("out",),
)
LINEAR_INT8 = Op(linear_int8, _make_linear_sample, mutates=("out",))
