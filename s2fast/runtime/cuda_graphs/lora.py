"""Makes LoRA scales inputs of a CUDA graph, so that a new scale needs no capture.

PEFT multiplies an adapter's output by `layer.scaling[adapter]`, a Python float that a capture would freeze, and
diffusers multiplies that float by `attention_kwargs["scale"]` for the duration of a forward pass. During a capture each
float is replaced by one element of a device buffer, and before a replay the products are written into that buffer.
"""

import inspect
from collections import UserDict
from collections.abc import Iterable
from dataclasses import dataclass
from numbers import Real
from threading import get_ident
from typing import Any

import torch
from torch import Tensor, nn

from s2fast.utils.module_inspection import is_third_party, unwrap_model
from s2fast.utils.patching import Patch, patch_attribute

type PeftLayer = Any  # an `nn.Module` and a `BaseTunerLayer` of PEFT, which is an optional dependency

# The layers and variants whose forward uses `scaling` only as a factor of a tensor.
SUPPORTED_LAYERS = frozenset(
    (
        *(f"peft.tuners.lora.layer.{name}" for name in ("Linear", "Conv1d", "Conv2d", "Conv3d")),
        "peft.tuners.lora.torchao.TorchaoLoraLinear",
    )
)
SUPPORTED_VARIANTS = frozenset(f"Dora{name}Variant" for name in ("Linear", "Conv1d", "Conv2d", "Conv3d"))


class DeviceScale:
    """Replaces a Python float as the factor of a tensor, and gives a bit-identical product."""

    def __init__(self, value: Tensor) -> None:
        self.value = value  # (1,), float32

    def __mul__(self, x: Tensor) -> Tensor:
        # PyTorch multiplies by a Python float in float32, and would round a 0-dimensional factor to `x.dtype` first.
        return torch.mul(x, self.value, out=torch.empty_like(x))

    __rmul__ = __mul__


class _ThreadScaling(UserDict[str, Any]):
    """A view of a layer's `scaling` with `device_scales` in the creating thread, and the floats in other threads."""

    def __init__(self, scaling: dict[str, Any], device_scales: dict[str, DeviceScale]) -> None:
        self.data, self.device_scales, self.thread_id = scaling, device_scales, get_ident()

    def __getitem__(self, adapter: str) -> Any:
        is_replaced = get_ident() == self.thread_id and adapter in self.device_scales
        return (self.device_scales if is_replaced else self.data)[adapter]


@dataclass(frozen=True)
class LoraScales:
    """The scales that a model's graphs read from a buffer.

    Attributes:
        slots: The layer and the adapter name for each element of the buffer.
        argument_name: The keyword argument whose "scale" entry the model applies to all slots, if there is one.
    """

    slots: tuple[tuple[PeftLayer, str], ...] = ()
    argument_name: str | None = None

    def get_values(self, call_scale: float) -> list[float]:
        return [layer.scaling[adapter] * call_scale for layer, adapter in self.slots]

    def patch_layers(self, buffer: Tensor) -> Patch:
        """Return the patch under which the layers take their scales from `buffer`, of shape (len(slots),)."""
        scales: dict[nn.Module, dict[str, DeviceScale]] = {}
        for index, (layer, adapter) in enumerate(self.slots):
            scales.setdefault(layer, {})[adapter] = DeviceScale(buffer[index : index + 1])
        return patch_attribute(scales, "scaling", lambda layer, scaling: _ThreadScaling(scaling, scales[layer]))


def is_peft_module(module: nn.Module) -> bool:
    """Return whether `module` holds adapters: it is an adapter layer, or PEFT's wrapper for `modules_to_save`."""
    return hasattr(type(module), "adapter_layer_names")


def is_adapter_layer(module: nn.Module) -> bool:
    """Return whether `module` is a PEFT layer that wraps a `base_layer`."""
    return is_peft_module(module) and "base_layer" in module._modules


def unmerge_disabled_layers(layers: Iterable[PeftLayer]) -> None:
    """Unmerge each disabled layer, as its next forward pass would. Graph replays and 8-bit copies bypass that pass."""
    for layer in layers:
        if layer.disable_adapters and layer.merged:
            layer.unmerge()


def get_running_adapters(layer: PeftLayer) -> list[str]:
    """Return the adapters that the forward pass of a supported layer applies, in order."""
    is_bypassed = layer.disable_adapters or layer.merged
    return [] if is_bypassed else [adapter for adapter in layer.active_adapters if adapter in layer.lora_A]


def select_running_adapters(layer: PeftLayer, children: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the attributes and `children` of a supported layer, without its scales and the adapters that do not run.

    The result does not change when another adapter is loaded into the layer.
    """
    running, loaded = get_running_adapters(layer), set(layer.lora_A)
    attributes = vars(layer) | {"scaling": None, "_active_adapter": running}
    for name, value in attributes.items():
        if isinstance(value, dict) and value.keys() <= loaded:
            attributes[name] = [value.get(adapter) for adapter in running]
    selected: dict[str, Any] = {}
    for name, child in children.items():
        if isinstance(child, nn.ModuleDict):
            selected |= {f"{name}.{adapter}": child[adapter] for adapter in running if adapter in child}
        else:
            selected[name] = child
    return attributes, selected


def find_lora_scales(model: nn.Module, layers: Iterable[PeftLayer]) -> LoraScales | None:
    """Return the scales of `layers`, all adapter layers of `model`, or None if graphs must freeze them."""
    unwrapped_model, layers = unwrap_model(model), list(layers)
    classes = {base for cls in set(map(type, model.modules())) for base in cls.__mro__}
    scaling_forwards = {vars(cls)["forward"] for cls in classes if _uses_call_scale(vars(cls).get("forward"))}
    if not scaling_forwards <= {type(unwrapped_model).forward} or not all(map(_is_supported_layer, layers)):
        return None
    if any(map(is_third_party, scaling_forwards)):  # custom code can take the scale from any argument
        return None
    argument_name = None
    if scaling_forwards:  # through the decorator `apply_lora_scale`, or by calling `scale_lora_layers`
        argument_name = inspect.getclosurevars(type(unwrapped_model).forward).nonlocals.get(
            "kwargs_name", "attention_kwargs"
        )
    slots = tuple((layer, adapter) for layer in layers for adapter in get_running_adapters(layer))
    return LoraScales(slots, argument_name)


def _uses_call_scale(forward: object) -> bool:
    code = getattr(forward, "__code__", None)
    return code is not None and "scale_lora_layers" in code.co_names


def _is_supported_layer(layer: PeftLayer) -> bool:
    if f"{type(layer).__module__}.{type(layer).__name__}" not in SUPPORTED_LAYERS:
        return False
    return all(type(variant).__name__ in SUPPORTED_VARIANTS for variant in layer.lora_variant.values()) and all(
        isinstance(layer.scaling[adapter], Real) and layer.lora_B[adapter].weight.dtype != torch.float64
        for adapter in get_running_adapters(layer)
    )
