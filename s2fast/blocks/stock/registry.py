"""Maps the classes of norms, activations and linear attention to their replacements, and self-checks those."""

import warnings
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from s2fast.blocks.self_check import SELF_CHECK_TOKEN_COUNT
from s2fast.blocks.stock import activations, norms
from s2fast.blocks.stock.linear_attention import apply_linear_attention, has_linear_attention
from s2fast.blocks.types import ForwardOverrides, QuantizedLayers, SelfCheckResults, UntypedModule
from s2fast.errors import S2FastWarning
from s2fast.layers.linear import is_unwrapped_layer
from s2fast.ops.self_check import outputs_match
from s2fast.utils.module_inspection import get_unsupported_reason

type Replacement = Callable[..., Tensor | tuple[Tensor, ...] | None]

DIFFUSERS_NORMS = "diffusers.models.normalization"
# The keys are a class's `__module__` and `__name__`, so a subclass is never replaced.
REPLACEMENTS: dict[tuple[str, str], Replacement] = {
    ("diffusers.models.activations", "GELU"): activations.apply_projected_gelu,
    (DIFFUSERS_NORMS, "RMSNorm"): norms.apply_rms_norm,
    (DIFFUSERS_NORMS, "FP32LayerNorm"): norms.apply_fp32_layer_norm,
    (DIFFUSERS_NORMS, "AdaLayerNormZero"): norms.apply_ada_norm_zero,
    (DIFFUSERS_NORMS, "AdaLayerNormZeroSingle"): norms.apply_ada_norm_zero_single,
    (DIFFUSERS_NORMS, "AdaLayerNormContinuous"): norms.apply_ada_norm_continuous,
    (DIFFUSERS_NORMS, "CogVideoXLayerNormZero"): norms.apply_cogvideox_norm_zero,
    ("diffusers.models.transformers.sana_transformer", "GLUMBConv"): activations.apply_gated_convolutions,
    ("diffusers.models.attention_processor", "Attention"): apply_linear_attention,
}
CPU_REPLACEMENTS: dict[tuple[str, str], Replacement] = REPLACEMENTS | {
    # On a GPU each of these is already one kernel, with less launch overhead than a Triton kernel.
    (nn.GELU.__module__, "GELU"): activations.apply_gelu,
    (nn.RMSNorm.__module__, "RMSNorm"): norms.apply_torch_rms_norm,
    (nn.LayerNorm.__module__, "LayerNorm"): norms.apply_layer_norm,
}


def build_module_overrides(
    modules: Iterable[UntypedModule],
    device: torch.device,
    dtype: torch.dtype,
    quantized_layers: QuantizedLayers,
    self_check_results: SelfCheckResults,
) -> ForwardOverrides:
    """Return overrides for the `modules` that have a replacement. None reads a float weight of `quantized_layers`."""
    replacements = CPU_REPLACEMENTS if device.type == "cpu" else REPLACEMENTS
    overrides: ForwardOverrides = {}
    for module in modules:
        if feed_forward := activations.build_quantized_feed_forward(module, quantized_layers):
            overrides[module] = feed_forward
        replacement = replacements.get((type(module).__module__, type(module).__name__))
        if replacement is None or (replacement is apply_linear_attention and not has_linear_attention(module)):
            continue
        if any(map(get_unsupported_reason, module.modules() if module._modules else (module,))):
            continue
        if (
            replacement is activations.apply_projected_gelu
            and module.proj not in quantized_layers
            and is_unwrapped_layer(module.proj, dtype)
        ):
            replacement = activations.apply_gelu_in_epilogue
        cache_key = replacement, device, dtype
        overrides[module] = partial(_run_replacement, replacement, module, dtype, self_check_results, cache_key)
    return overrides


def _run_replacement(
    replacement: Replacement,
    module: nn.Module,
    dtype: torch.dtype,
    self_check_results: SelfCheckResults,
    cache_key: Hashable,
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """Return the output of `replacement`, or of `module.forward` if the replacement does not support the call.

    The first supported call for each `cache_key` is self-checked, since the module's code varies between releases.
    """
    output = None
    if not self_check_results.get(cache_key) and all(_is_supported_input(x, dtype) for x in (*args, *kwargs.values())):
        try:
            output = replacement(module, *args, **kwargs)
        except (TypeError, AttributeError):  # unknown arguments, which `module.forward` accepts or rejects
            output = None
    if output is None:
        return module.forward(*args, **kwargs)
    if cache_key not in self_check_results:
        self_check_results[cache_key] = failure = _run_self_check(replacement, module, args, kwargs)
        if failure:
            warnings.warn(failure, S2FastWarning, stacklevel=2)
            return module.forward(*args, **kwargs)
    return output


def _run_self_check(
    replacement: Replacement, module: nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> str | None:
    """Return a failure message, or None. The inputs are sliced, since copies of a video's activations may not fit."""

    def slice_input(x: Tensor) -> Tensor:
        channel_dim = 1 if replacement is activations.apply_gated_convolutions else x.ndim - 1
        return x[tuple(slice(None if dim == channel_dim else SELF_CHECK_TOKEN_COUNT) for dim in range(x.ndim))].clone()

    args, kwargs = tree_map_only(Tensor, slice_input, (args, kwargs))
    actual, expected = tree_leaves(replacement(module, *args, **kwargs)), tree_leaves(module.forward(*args, **kwargs))
    if [getattr(x, "dtype", None) for x in actual] == [x.dtype for x in expected] and outputs_match(actual, expected):
        return None
    return f"The replacement for {type(module).__name__} failed its self-check, and is not used."


def _is_supported_input(x: object, dtype: torch.dtype) -> bool:
    """Checked on every call, since a block may enable autocast or gradients for some of its modules."""
    if not isinstance(x, Tensor):
        return True
    is_supported = type(x) is Tensor and x.dtype == dtype and x.numel() > 0 and not x.requires_grad
    return is_supported and not torch.is_autocast_enabled(x.device.type) and not torch.is_grad_enabled()
