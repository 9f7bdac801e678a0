"""The properties of a model that a graph freezes, as values that are compared before it is replayed."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from functools import partial
from types import BuiltinFunctionType, FunctionType, MethodType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from s2fast.runtime.cuda_graphs.lora import (
    LoraScales,
    find_lora_scales,
    is_adapter_layer,
    select_running_adapters,
    unmerge_disabled_layers,
)
from s2fast.runtime.transformer import TransformerHandle
from s2fast.utils.call_args import SCALAR_TYPES
from s2fast.utils.code_dependencies import IdentityKey
from s2fast.utils.module_inspection import (
    CALL_IMPL_ATTRIBUTE,
    get_attention_processor,
    get_unsupported_reason,
    is_torchao_tensor,
    merge_code_dependencies,
)
from s2fast.utils.private_apis import get_missing_api_reason

FUNCTION_TYPES = (FunctionType, BuiltinFunctionType, MethodType, partial)
FREEZABLE_TYPES = (*SCALAR_TYPES, *FUNCTION_TYPES, np.generic, Tensor, dict, list, tuple, set)
MODULE_INTERNAL_ATTRIBUTES = frozenset(vars(nn.Module())) - {"training", "_parameters", "_buffers"}
# These two list a model's adapters. Only the state of the adapter layers affects a forward pass.
IGNORED_ATTRIBUTES = MODULE_INTERNAL_ATTRIBUTES | {"peft_config", "_hf_peft_config_loaded"}
# `get_unsupported_reason` checks these two, which removed hooks and s2fast's patches leave on a module.
IGNORED_ATTRIBUTES |= {"forward", CALL_IMPL_ATTRIBUTE}
# Likewise on PEFT's model wrappers. Another class may read attributes of these names in its forward pass.
IGNORED_PEFT_WRAPPER_ATTRIBUTES = ("active_adapter", "targeted_module_names")


class UncapturableError(Exception):
    """A graph would give a wrong result, or could not be captured. The message is a clause with the reason."""


class AdapterKey:
    """The frozen state of a model's adapter layers. It caches its hash, which is needed at every replay."""

    def __init__(self, state: tuple[Hashable, ...] = ()) -> None:
        self.state, self.hash = state, hash(state)

    def __hash__(self) -> int:
        return self.hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, AdapterKey) and (self.state is other.state or self.state == other.state)


@dataclass(frozen=True)
class ModelState:
    """Each module's class, tensor addresses and Python attributes. Tensor contents are read at each replay.

    Attributes:
        base: The model without its adapter layers. When this changes, all graphs are discarded.
        adapters: The adapter layers, and the functions of a custom model, which depend on them. Graphs are cached for
            each value, and are valid whenever that value recurs.
        scales: The LoRA scales that are inputs of the graphs, and therefore absent from `adapters`.
        has_tensor_scales: Whether an adapter's scale is a tensor, as after `enable_lora_hotswap`.
    """

    base: tuple[Hashable, ...] = ()
    adapters: AdapterKey = field(default_factory=AdapterKey)
    scales: LoraScales = field(default_factory=LoraScales)
    has_tensor_scales: bool = False


def get_model_state(transformer: TransformerHandle, device: torch.device) -> ModelState:
    """Return the result of `compute_model_state`, computed once for each snapshot of the model."""

    def compute_state() -> ModelState | str:
        if transformer.snapshot is not None:
            transformer.snapshot.track_addresses()
        try:
            return compute_model_state(transformer.model, device, transformer.spec.is_custom_model)
        except UncapturableError as reason:
            return str(reason)  # the exception's traceback would keep the model alive

    if reason := get_missing_api_reason("graphs") or get_missing_api_reason("forward overrides"):
        raise UncapturableError(reason)
    if isinstance(state := transformer.memoize("graph state", compute_state), str):
        raise UncapturableError(state)
    return state


def compute_model_state(model: nn.Module, device: torch.device, allow_custom_code: bool = False) -> ModelState:
    """Return the state of `model`, or raise `UncapturableError` if a replay would skip code or miss a weight."""
    layers = list(filter(is_adapter_layer, model.modules()))
    unmerge_disabled_layers(layers)
    scales = find_lora_scales(model, layers)
    builder = _StateBuilder(device, allow_custom_code, has_scale_inputs=scales is not None)
    builder.add_module("", model, builder.base)
    builder.base.append(_freeze_attention_backends())
    if allow_custom_code:  # otherwise all functions are the libraries'
        builder.adapters.append(merge_code_dependencies(model.modules()).cache_key)
    scale_values = (value for layer in layers for value in getattr(layer, "scaling", {}).values())
    has_tensor_scales = any(isinstance(value, Tensor) for value in scale_values)
    return ModelState(
        tuple(builder.base), AdapterKey(tuple(builder.adapters)), scales or LoraScales(), has_tensor_scales
    )


@dataclass
class _StateBuilder:
    """Collects `ModelState.base` and `.adapters`. A wrapped layer is in `base`, under the path of its adapter layer."""

    device: torch.device
    allow_custom_code: bool
    has_scale_inputs: bool
    base: list[Any] = field(default_factory=list)
    adapters: list[Any] = field(default_factory=list)
    paths: dict[nn.Module, str] = field(default_factory=dict)

    def add_module(self, path: str, module: Any, target: list[Any]) -> None:
        if self.paths.setdefault(module, path) != path:  # a module that is registered twice
            target.append((path, self.paths[module]))
            return
        attributes, children = vars(module), module._modules
        if is_adapter_layer(module):
            target, children = self.adapters, dict(children)
            self.add_module(path, children.pop("base_layer"), self.base)
            if self.has_scale_inputs:
                attributes, children = select_running_adapters(module, children)
        elif type(module).__module__.startswith("peft."):
            attributes = {
                name: value for name, value in attributes.items() if name not in IGNORED_PEFT_WRAPPER_ATTRIBUTES
            }
        reason = get_unsupported_reason(module, allow_custom_code=self.allow_custom_code)
        if reason := reason or _get_unsupported_weight_reason(module, self.device):
            raise UncapturableError(f"{path or 'the transformer'} {reason}")
        target.append((path, type(module), type(module).forward, _freeze_attribute_dict(attributes)))
        if (processor := get_attention_processor(module)) is not None:
            target.append((type(processor), type(processor).__call__, freeze_attributes(processor)))
        for name, child in children.items():
            if child is not None:
                self.add_module(f"{path}.{name}" if path else name, child, target)


def _freeze_attention_backends() -> Hashable:
    """Return the functions in diffusers' registry, which the `attention` option can select for any model."""
    from diffusers.models.attention_dispatch import _AttentionBackendRegistry

    return frozenset((name, IdentityKey(function)) for name, function in _AttentionBackendRegistry._backends.items())


def _get_unsupported_weight_reason(module: nn.Module, device: torch.device) -> str | None:
    for tensor in (*module._parameters.values(), *module._buffers.values()):
        if tensor is not None and type(tensor) not in (Tensor, nn.Parameter) and not _is_capturable(tensor):
            return f"has quantized or sharded weights ({type(tensor).__name__})"
        if tensor is not None and tensor.device != device:
            return f"has weights on {tensor.device}, not on {device}"
    return None


def _is_capturable(weight: Tensor) -> bool:
    """Return whether `weight` is torchao's, unless its activations are int8: that GEMM reads its input on the host."""
    has_int8_activations = (
        type(weight).__name__ == "Int8Tensor" and getattr(weight, "act_quant_kwargs", None) is not None
    )
    return is_torchao_tensor(weight) and not has_int8_activations


def freeze_attributes(owner: object) -> tuple[Hashable, ...]:
    """Return the attributes of `owner` that can affect a forward pass, as a comparable value."""
    return _freeze_attribute_dict(vars(owner))


def _freeze_attribute_dict(attributes: dict[str, Any]) -> tuple[Hashable, ...]:
    return tuple(
        [
            (name, _freeze_value(value))
            for name, value in attributes.items()
            if name not in IGNORED_ATTRIBUTES and isinstance(value, FREEZABLE_TYPES)
        ]
    )


def _freeze_value(value: Any) -> Any:
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, float):
        # diffusers multiplies and divides a LoRA scale in each forward pass, which can change its last bit.
        return f"{value:.12g}"
    if isinstance(value, SCALAR_TYPES):
        return value
    if isinstance(value, FUNCTION_TYPES):
        return IdentityKey(value)
    if isinstance(value, dict):
        return tuple([(key, _freeze_value(item)) for key, item in value.items()])
    if is_torchao_tensor(value):
        names, settings = value.__tensor_flatten__()
        return type(value), repr(settings), *(_freeze_value(getattr(value, name)) for name in names)
    if isinstance(value, Tensor):
        # A CUDA kernel takes a 0-dimensional CPU tensor by value, and its address can recur with another value.
        scalar = _freeze_value(value.item()) if value.is_cpu and not value.ndim else None
        return value.data_ptr(), value.shape, value.stride(), value.dtype, scalar
    return tuple(map(_freeze_value, value)) if isinstance(value, list | tuple | set) else type(value)
