"""A module's weights as graph inputs. They are read at each call, so a new weight or LoRA takes effect immediately."""

import copy
from collections.abc import Callable, Iterator, Mapping
from functools import partial

import torch
from torch import Tensor, nn

from s2fast.blocks.errors import UnsupportedBlockError
from s2fast.blocks.types import UntypedModule

type WeightReader = Callable[[], Tensor]


def iter_weight_readers(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, WeightReader]]:
    """Yield a reader for each parameter and buffer, with the name that it has in a model without a LoRA.

    The reader of a LoRA layer's weight returns it with the active adapters merged in.
    """
    if hasattr(module, "base_layer"):
        _require_standard_lora(module, prefix.rstrip("."))
        readers = dict(iter_weight_readers(module.get_submodule("base_layer"), prefix))
        readers[f"{prefix}weight"] = partial(_compute_merged_weight, module)
        yield from readers.items()
        return
    for name, tensor in (module._parameters | module._buffers).items():
        if tensor is not None:
            if type(tensor) not in (nn.Parameter, Tensor) or tensor.itemsize == 1:
                raise UnsupportedBlockError(f"{prefix}{name} is quantized ({type(tensor).__name__}, {tensor.dtype})")
            yield prefix + name, partial(getattr, module, name)
    for name, child in module._modules.items():
        if child is not None:
            yield from iter_weight_readers(child, f"{prefix}{name}.")


def copy_with_tensors(module: nn.Module, tensors: Mapping[str, Tensor], prefix: str = "") -> UntypedModule:
    """Return a copy of `module` without its LoRAs, whose parameters and buffers are `tensors`.

    `module` is not modified, so other threads can continue to use it.
    """
    module_copy = copy.copy(getattr(module, "base_layer", module))
    attributes = vars(module_copy)
    for registry_name in ("_parameters", "_buffers"):
        attributes[registry_name] = {name: tensors.get(prefix + name) for name in attributes[registry_name]}
    module_copy._modules = {
        name: None if child is None else copy_with_tensors(child, tensors, f"{prefix}{name}.")
        for name, child in module_copy._modules.items()
    }
    attributes.pop("forward", None)  # removing a hook leaves a method that is bound to the original module
    return module_copy


def _require_standard_lora(layer: UntypedModule, path: str) -> None:
    is_lora_linear = type(layer).__module__ == "peft.tuners.lora.layer" and isinstance(layer.base_layer, nn.Linear)
    if not is_lora_linear or layer.lora_variant or any(layer.lora_bias.values()):
        raise UnsupportedBlockError(f"{path} has an adapter other than a standard LoRA (fuse it, and then unload it)")


def _compute_merged_weight(layer: UntypedModule) -> Tensor:
    """Return the weight with which the base layer equals PEFT's forward in the layer's current state."""
    if layer.disable_adapters and layer.merged:
        layer.unmerge()  # as PEFT's forward does
    weight = layer.base_layer.weight
    if layer.disable_adapters or layer.merged:
        return weight
    adapter_names = [name for name in layer.active_adapters if name in layer.lora_A]
    if not adapter_names:
        return weight
    up = torch.cat([layer.lora_B[name].weight * layer.scaling[name] for name in adapter_names], 1)
    down = torch.cat([layer.lora_A[name].weight for name in adapter_names])
    return torch.addmm(weight.float(), up.float(), down.float()).to(weight.dtype)
