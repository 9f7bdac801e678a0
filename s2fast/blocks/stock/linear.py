"""Overrides that run linear layers and convolutions on s2fast's C++ GEMM.

They apply to layers that are called as modules: in embedders and stock blocks, inside a LoRA, or quantized by torchao.
"""

from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from s2fast.blocks.types import ForwardOverrides, UntypedModule
from s2fast.layers.kernel_selection import MAX_SMALL_WEIGHT_NUMEL, UNLIMITED, KernelRule
from s2fast.layers.linear import compute_linear, is_unwrapped_layer
from s2fast.utils.module_inspection import get_unsupported_reason, is_torchao_tensor


def build_linear_overrides(modules: Iterable[UntypedModule], rule: KernelRule, dtype: torch.dtype) -> ForwardOverrides:
    """Return overrides for the supported layers among `modules`, if `rule` selects the C++ GEMM for every size."""
    if rule.cpp_gemm_max_numel != UNLIMITED:
        return {}
    overrides: ForwardOverrides = {}
    # On a small layer, an override's host time exceeds what it saves, unless the CPU emulates the dtype.
    numel_threshold = 0 if rule.is_emulated else MAX_SMALL_WEIGHT_NUMEL
    for layer in modules:
        if type(layer) is nn.Linear:
            is_large = layer.in_features * layer.out_features > numel_threshold
            if is_large and (is_unwrapped_layer(layer, dtype) or _is_weight_only_quantized(layer)):
                overrides[layer] = partial(_linear_forward, layer)
        elif is_unwrapped_layer(layer, dtype, (nn.Conv2d, nn.Conv3d)) and (
            rule.is_emulated or layer.weight.shape[:2].numel() > numel_threshold
        ):
            overrides[layer] = partial(_convolution_forward, layer, rule.is_emulated)
    return overrides


def is_valid_linear_input(weight: Tensor, x: Tensor) -> bool:
    """Return whether `x` has the dtype, device and width of `weight`. Other inputs go to PyTorch, for its error."""
    return (x.dtype, x.device, x.shape[-1:]) == (weight.dtype, weight.device, weight.shape[1:])


def is_pointwise_conv(
    x: Tensor, weight: Tensor, stride: Sequence[int], padding: Sequence[int] | str, dilation: Sequence[int], groups: int
) -> bool:
    """Return whether this 2-D convolution is a linear layer on each pixel of a channels-last `x`."""
    if (stride, padding, groups, weight.shape[2:]) != ((1, 1), (0, 0), 1, (1, 1)) or x.ndim != 4:
        return False
    pixels = x.permute(0, 2, 3, 1)
    return pixels.is_contiguous() and is_valid_linear_input(weight.flatten(1), pixels)


def apply_pointwise_conv(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Return the channels-last (B, out, H, W) output. x: (B, in, H, W). weight: (out, in, 1, 1)."""
    return compute_linear(weight.flatten(1), bias, x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)


def _is_weight_only_quantized(layer: nn.Linear) -> bool:
    """Return whether torchao would dequantize the layer's weight and pass it to PyTorch's GEMM."""
    return (
        not get_unsupported_reason(layer)
        and is_torchao_tensor(layer.weight)
        and getattr(layer.weight, "act_quant_kwargs", True) is None
        and getattr(layer.weight, "act_pre_scale", None) is None
    )


def _linear_forward(layer: nn.Linear, input: Tensor) -> Tensor:
    if not is_valid_linear_input(weight := layer.weight, input):
        return layer.forward(input)
    return compute_linear(_dequantize_weight(weight) if is_torchao_tensor(weight) else weight, layer.bias, input)


def _convolution_forward(layer: nn.Conv2d | nn.Conv3d, use_fp32: bool, input: Tensor) -> Tensor:
    """Run a 1×1 convolution as a GEMM, since oneDNN repacks the weight on every call; others in fp32 if `use_fp32`."""
    if is_pointwise_conv(input, layer.weight, layer.stride, layer.padding, layer.dilation, layer.groups):
        return apply_pointwise_conv(input, layer.weight, layer.bias)
    if not use_fp32 or input.dtype != layer.weight.dtype:
        return layer.forward(input)
    bias = None if layer.bias is None else layer.bias.float()
    return layer._conv_forward(input.float(), layer.weight.float(), bias).to(input.dtype)


def _dequantize_weight(weight: Any) -> Tensor:
    """Return a torchao weight as floats.

    Symmetric per-row scales are applied in the weight's dtype. torchao's `dequantize` takes five times as long.
    """
    zero_point = getattr(weight, "zero_point", None)
    has_row_scales = weight.scale.shape == (len(weight), 1)
    if not has_row_scales or weight.dtype == torch.float16 or (zero_point is not None and zero_point.any()):
        return weight.dequantize()
    return weight.qdata.to(weight.dtype).mul_(weight.scale.to(weight.dtype))
