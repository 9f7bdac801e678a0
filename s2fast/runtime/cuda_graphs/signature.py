"""The signature of a transformer call: the properties of its arguments that a graph freezes."""

from collections.abc import Hashable
from contextlib import suppress
from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten

from s2fast.runtime.cuda_graphs.guards import AdapterKey, ModelState, UncapturableError
from s2fast.runtime.cuda_graphs.lora import LoraScales
from s2fast.runtime.transformer import TransformerHandle
from s2fast.utils.call_args import SCALAR_TYPES, CallArgs, get_latents, get_scale_arguments, split_lora_scale
from s2fast.utils.module_inspection import is_sdpa_patched
from s2fast.utils.tensor_modes import describe_active_mode


@dataclass(frozen=True)
class GraphCall:
    """A transformer call, split into the keys that select a graph and the values that are written to its buffers.

    Attributes:
        graph_args: `call_args` without the LoRA scale.
        call_scale: The LoRA scale in `call_args`, or 1.
        scale_values: The effective scale for each slot of `scales`.
    """

    transformer: TransformerHandle
    call_args: CallArgs
    graph_args: CallArgs
    device: torch.device
    signature: Hashable
    adapters: AdapterKey
    scales: LoraScales
    call_scale: float
    scale_values: list[float]


def describe_call(transformer: TransformerHandle, call_args: CallArgs, state: ModelState | None = None) -> GraphCall:
    """Return the `GraphCall`, or raise `UncapturableError`. Omit `state` if the model's adapters never change."""
    state, device = state or ModelState(), get_latents(call_args).device
    if state.has_tensor_scales and _has_lora_scale(call_args):
        raise UncapturableError(
            "diffusers applies the call's LoRA scale by replacing the tensors of enable_lora_hotswap"
        )
    graph_args, call_scale = split_lora_scale(call_args, state.scales.argument_name)
    if not isinstance(call_scale, int | float):
        if state.scales.slots:
            raise UncapturableError(f"the LoRA scale is a {type(call_scale).__name__}, not a float")
        call_scale = 1.0
    signature = transformer.name, _compute_signature(graph_args, device)
    scale_values = state.scales.get_values(call_scale)
    return GraphCall(
        transformer, call_args, graph_args, device, signature, state.adapters, state.scales, call_scale, scale_values
    )


def _has_lora_scale(call_args: CallArgs) -> bool:
    return any(split_lora_scale(call_args, name)[1] != 1 for name in get_scale_arguments(call_args))


def _compute_signature(call_args: CallArgs, device: torch.device) -> Hashable:
    """Return the arguments' structure, tensor layouts and scalars, and the global settings that select kernels."""
    if torch.is_grad_enabled():
        raise UncapturableError("gradients are on")
    if reason := describe_active_mode():
        raise UncapturableError(reason)
    if is_sdpa_patched():
        raise UncapturableError("scaled_dot_product_attention has been replaced")
    leaves, structure = tree_flatten(call_args)
    for leaf in leaves:
        if not (leaf.device == device if type(leaf) is Tensor else isinstance(leaf, SCALAR_TYPES)):
            raise UncapturableError(
                f"a transformer argument of type {type(leaf).__name__} is neither a scalar nor a tensor on {device}"
            )
    leaf_keys = tuple((leaf.shape, leaf.stride(), leaf.dtype) if isinstance(leaf, Tensor) else leaf for leaf in leaves)
    return structure, leaf_keys, device, _get_kernel_settings(device)


@cache
def _initialize_sdpa_priority(device: torch.device) -> None:
    """Call SDPA once. On Hopper, a process's first call changes its kernel priority, which is in every signature."""
    query = torch.zeros(1, 1, 8, 64, device=device, dtype=torch.float16)
    with suppress(RuntimeError):  # the user may have turned off every kernel that takes this input
        nn.functional.scaled_dot_product_attention(query, query, query)


def _get_kernel_settings(device: torch.device) -> Hashable:
    from diffusers.models.attention_dispatch import _AttentionBackendRegistry

    _initialize_sdpa_priority(device)
    cuda, cudnn = torch.backends.cuda, torch.backends.cudnn
    return (
        torch.is_autocast_enabled(device.type) and torch.get_autocast_dtype(device.type),
        torch.are_deterministic_algorithms_enabled(),
        cuda.matmul.fp32_precision,
        cuda.matmul.allow_fp16_accumulation,
        cuda.matmul.allow_fp16_reduced_precision_reduction,
        cuda.matmul.allow_bf16_reduced_precision_reduction,
        cudnn.enabled,
        cudnn.conv.fp32_precision,  # type: ignore[attr-defined]
        cuda.flash_sdp_enabled(),
        cuda.mem_efficient_sdp_enabled(),
        cuda.cudnn_sdp_enabled(),
        cuda.math_sdp_enabled(),
        tuple(torch._C._get_sdp_priority_order()),
        _AttentionBackendRegistry.get_active_backend()[0],
    )
