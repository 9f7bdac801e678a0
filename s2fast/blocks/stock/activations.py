"""Replacements for the activations of stock blocks. Each returns None for an unsupported module or input."""

from typing import Any

from torch import Tensor, nn

from s2fast.blocks.stock.linear import apply_pointwise_conv, is_pointwise_conv, is_valid_linear_input
from s2fast.blocks.types import Forward, QuantizedLayers, UntypedModule
from s2fast.layers.gpu_quantized_linear import GpuQuantizedLinear
from s2fast.layers.linear import apply_linear, is_unwrapped_layer
from s2fast.ops.gated_conv import GATED_CONV
from s2fast.ops.gelu import GELU
from s2fast.utils.module_inspection import get_unsupported_reason

# The kernel_size, stride, padding, dilation and padding_mode that the `gated_conv` op implements.
GATED_CONV_CONFIG = (3, 3), (1, 1), (1, 1), (1, 1), "zeros"


def apply_gelu(activation: nn.GELU, input: Tensor) -> Tensor | None:
    return GELU(input) if activation.approximate == "tanh" and input.ndim and input.is_contiguous() else None


def apply_projected_gelu(activation: UntypedModule, hidden_states: Tensor) -> Tensor | None:
    """Replaces diffusers' `GELU` if its projection must be called as a module, as a LoRA or quantized layer must."""
    return GELU(activation.proj(hidden_states)) if activation.approximate == "tanh" and hidden_states.is_cpu else None


def apply_gelu_in_epilogue(activation: UntypedModule, hidden_states: Tensor) -> Tensor | None:
    """Replaces diffusers' `GELU` if its projection is an unwrapped `nn.Linear`."""
    x, projection = hidden_states, activation.proj
    if activation.approximate != "tanh" or x.ndim < 2 or not is_valid_linear_input(projection.weight, x):
        return None
    return apply_linear(projection, x, gelu=True)


def build_quantized_feed_forward(ff: UntypedModule, quantized_layers: QuantizedLayers) -> Forward | None:
    """Return an override for diffusers' `FeedForward` whose GELU writes 8 bits, or None if `ff` is not supported."""
    if not quantized_layers or not _is_gelu_feed_forward(ff):
        return None
    up, down = quantized_layers.get(ff.net[0].proj), quantized_layers.get(ff.net[2])
    if not isinstance(up, GpuQuantizedLinear) or not isinstance(down, GpuQuantizedLinear):
        return None

    def forward(hidden_states: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if args or kwargs or not up.supports_input(hidden_states):
            return ff.forward(hidden_states, *args, **kwargs)
        output = down.compute_output(up.compute_gelu_output(hidden_states.flatten(1, -2)))
        return output.view(*hidden_states.shape[:-1], -1)

    return forward


def _is_gelu_feed_forward(ff: UntypedModule) -> bool:
    """Return whether `ff` runs only diffusers' code for a projection, the tanh GELU and a second projection."""
    if (type(ff).__module__, type(ff).__name__) != ("diffusers.models.attention", "FeedForward") or len(ff.net) < 3:
        return False
    activation, dropout, _, *final_layers = ff.net
    if type(activation).__name__ != "GELU" or activation.approximate != "tanh" or "proj" not in activation._modules:
        return False
    if not all(type(layer) is nn.Dropout for layer in (dropout, *final_layers)):
        return False
    return not any(map(get_unsupported_reason, (ff, activation, dropout, *final_layers)))


def apply_gated_convolutions(ff: UntypedModule, hidden_states: Tensor) -> Tensor | None:
    """Replaces Sana's `GLUMBConv`. The input and the output are channels-last (B, D, H, W)."""
    x, depthwise = hidden_states, ff.conv_depth
    if ff.residual_connection or ff.norm_type or type(ff.nonlinearity) is not nn.SiLU:
        return None
    if not _is_supported_depthwise_conv(depthwise, x) or x.ndim != 4 or not x.permute(0, 2, 3, 1).is_contiguous():
        return None
    pixels = _apply_pointwise_layer(ff.conv_inverted, x).permute(0, 2, 3, 1).contiguous()
    if pixels.shape[3] != depthwise.groups or depthwise.groups % 2:
        return None
    gated = GATED_CONV(pixels, depthwise.weight.flatten(1), depthwise.bias)
    return _apply_pointwise_layer(ff.conv_point, gated.permute(0, 3, 1, 2))


def _apply_pointwise_layer(layer: nn.Conv2d, x: Tensor) -> Tensor:
    """Return `layer(x)`, as a GEMM unless the layer is wrapped. A CUDA convolution adds its bias in a second pass."""
    if is_unwrapped_layer(layer, x.dtype, (nn.Conv2d,)) and is_pointwise_conv(
        x, layer.weight, layer.stride, layer.padding, layer.dilation, layer.groups
    ):
        return apply_pointwise_conv(x, layer.weight, layer.bias)
    return layer(x)


def _is_supported_depthwise_conv(layer: nn.Conv2d, x: Tensor) -> bool:
    return (
        is_unwrapped_layer(layer, x.dtype, (nn.Conv2d,))
        and layer.weight.device == x.device
        and layer.groups == layer.in_channels == layer.out_channels
        and (layer.kernel_size, layer.stride, layer.padding, layer.dilation, layer.padding_mode) == GATED_CONV_CONFIG
    )
