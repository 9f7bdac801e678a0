"""Selects the layers that run as a `GpuQuantizedLinear`, and owns their 8-bit copies."""

import math
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from s2fast.layers.gpu_quantized_linear import GpuQuantizedLinear, GpuQuantizedWeight, write_weights
from s2fast.layers.kernel_selection import get_tiled_gemm_rules
from s2fast.layers.linear import is_unwrapped_layer
from s2fast.layers.quantizer import Quantizer, has_quantizable_shape, is_modulation
from s2fast.ops.quantize import FP8
from s2fast.utils.module_inspection import get_diffusers_hooks, get_unsupported_reason, is_compiled, is_torchao_tensor

# Sibling layers that can have the same input, and are then stored as one matrix.
GROUPS = (("to_q", "to_k", "to_v"), ("add_q_proj", "add_k_proj", "add_v_proj"), ("w1", "w3"))
GELU_PROJECTIONS = ("net.0.proj", "proj_mlp")
# In cross-attention these read the text: few tokens, which no norm kernel has quantized.
TEXT_PROJECTIONS = ("to_k", "to_v", "to_kv", "add_k_proj", "add_v_proj", "to_added_kv")
# PEFT layers that call their base layer unmodified. `ParamWrapper` replaces the base layer's weight during the call.
ADAPTER_CLASSES = ("Linear", "TorchaoLoraLinear")
# For each block class, the layers whose quantization loses too much accuracy.
SENSITIVE_LAYERS = {"QwenImageTransformerBlock": ("img_mlp.net.2",)}

type Adapters = Mapping[nn.Module, Sequence[str]]  # the active adapters of each PEFT layer that can be merged


class LayerSource(NamedTuple):
    """`layer` is the module to replace: `base` itself, or the PEFT layer that adds `adapters` to it."""

    layer: Any
    base: Any
    adapters: Sequence[str]


@dataclass(frozen=True)
class LayerSelection:
    """The layers to quantize. Each of `groups` is the layers of one copy, and whether a GELU follows them."""

    groups: list[tuple[tuple[LayerSource, ...], bool]] = field(default_factory=list)
    fp8_layers: list[nn.Module] = field(default_factory=list)  # whose weights are already FP8


@dataclass(eq=False)
class WeightCopy:
    """One layer's rows of a `GpuQuantizedWeight`, and the LoRA scales that are merged into them: None if unwritten."""

    weight: GpuQuantizedWeight
    lora_scales: list[float] | None = None


def update_copies(copies: Sequence[tuple[WeightCopy, LayerSource]], call_scale: float, force: bool) -> None:
    """Quantize each source again if `force`, or if its LoRA scales times `call_scale` have changed."""
    batches: dict[Hashable, list[tuple[WeightCopy, LayerSource]]] = {}
    for copy, source in copies:
        scales = [source.layer.scaling[name] * call_scale for name in source.adapters]
        if force or not _has_same_scales(copy.lora_scales, scales):
            if scales:
                _write_batch([(copy, source)], scales, _compute_lora_delta(source, scales))
            else:
                key = copy.weight.values.shape, copy.weight.bias is None, copy.weight.bound is None
                batches.setdefault(key, []).append((copy, source))
    for batch in batches.values():
        _write_batch(batch, [], None)


def _has_same_scales(old: list[float] | None, new: list[float]) -> bool:
    # diffusers multiplies each scale and divides it again in every forward pass, which changes its last bit.
    return old is not None and len(old) == len(new) and all(map(math.isclose, old, new))


def _write_batch(
    batch: Sequence[tuple[WeightCopy, LayerSource]], lora_scales: list[float], delta: Tensor | None
) -> None:
    for copy, _ in batch:
        copy.lora_scales = None  # so that an interrupted write is repeated
    weights, biases = ([source.base._parameters[name] for _, source in batch] for name in ("weight", "bias"))
    write_weights([copy.weight for copy, _ in batch], weights, biases, delta)
    for copy, _ in batch:
        copy.lora_scales = lora_scales


class GpuQuantizer(Quantizer["GroupStorage"]):
    """Owns the copies of each group of layers, keyed by its first layer. Updates keep a copy's address."""

    def drop_unused_copies(self, model: nn.Module, selection: LayerSelection) -> None:
        """Free the copies of the layers of `model` that are not in `selection`."""
        unused = set(self.copies).difference(sources[0].base for sources, _ in selection.groups)
        for layer in unused.intersection(model.modules()) if unused else ():
            self._drop_copy(layer)

    def count_missing_bytes(self, selection: LayerSelection) -> int:
        """Return the memory that `build_layers` would allocate for the groups that have no copy yet."""
        missing = (sources for sources, _ in selection.groups if sources[0].base not in self.copies)
        return sum(source.base.weight.numel() for sources in missing for source in sources)

    def build_layers(
        self, selection: LayerSelection, device: torch.device, dtype: torch.dtype, quantized_dtype: torch.dtype
    ) -> tuple[dict[nn.Module, GpuQuantizedLinear], list[tuple[WeightCopy, LayerSource]]]:
        """Return the replacements, and the copies that must be updated before those run."""
        rules = get_tiled_gemm_rules(device, quantized_dtype)
        layers = {layer: GpuQuantizedLinear(layer, None, dtype, rules) for layer in selection.fp8_layers}
        copies = []
        for sources, has_gelu in selection.groups:
            storage = self._get_storage(sources, quantized_dtype, has_gelu and "gelu" in rules)
            for index, (source, copy) in enumerate(zip(sources, storage.copies, strict=True)):
                layers[source.layer] = linear = GpuQuantizedLinear(source.layer, copy.weight, dtype, rules)
                if index < len(sources) - 1:
                    members = tuple(member.layer for member in sources[index:])
                    linear.groups[members] = GpuQuantizedLinear(None, storage.suffixes[index], dtype, rules)
                copies.append((copy, source))
        return layers, copies

    def _get_storage(self, sources: Sequence[LayerSource], dtype: torch.dtype, has_bound: bool) -> "GroupStorage":
        first_layer = sources[0].base
        row_counts = tuple(len(source.base.weight) for source in sources)
        layout = _StorageLayout(row_counts, _get_input_layout(first_layer), dtype, has_bound)
        if (storage := self.copies.get(first_layer)) is None or storage.layout != layout:
            self._drop_copy(first_layer)
            self.copies[first_layer] = storage = GroupStorage(layout)
        return storage


class _InputLayout(NamedTuple):
    width: int
    device: torch.device
    bias_dtype: torch.dtype | None


class _StorageLayout(NamedTuple):
    row_counts: tuple[int, ...]
    input: _InputLayout
    dtype: torch.dtype
    has_bound: bool


class GroupStorage:
    """`copies[i]` has the rows of layer i, and `suffixes[i]` those of layer i and all later ones."""

    def __init__(self, layout: _StorageLayout) -> None:
        (width, device, bias_dtype), row_count = layout.input, sum(layout.row_counts)
        with torch.inference_mode(False):
            values = torch.empty(row_count, width, dtype=layout.dtype, device=device)
            scales = values.new_empty(row_count, dtype=torch.float32)
            bias = None if bias_dtype is None else values.new_empty(row_count, dtype=bias_dtype)
            weight = GpuQuantizedWeight(values, scales, bias, scales.new_empty(2) if layout.has_bound else None)
            starts = [sum(layout.row_counts[:index]) for index in range(len(layout.row_counts))]
            self.suffixes = [weight.slice_rows(start, row_count) for start in starts]
            self.copies = [
                WeightCopy(x.slice_rows(0, count)) for x, count in zip(self.suffixes, layout.row_counts, strict=True)
            ]
        self.layout = layout


def select_layers(
    blocks: Sequence[nn.Module],
    device: torch.device,
    dtype: torch.dtype,
    quantized_dtype: torch.dtype,
    adapters: Adapters,
    min_width: int,
) -> LayerSelection:
    """Return the linear layers of `blocks` that run in `quantized_dtype`. The result references no parameter."""
    selection, visited = LayerSelection(), set()
    for block in blocks:
        for path, parent in _walk_modules(block, ""):
            sources = {}
            for name, layer in parent.named_children():
                is_adapter = type(layer).__name__ in ADAPTER_CLASSES
                base: Any = layer._modules.get("base_layer", layer) if is_adapter else layer
                if base in visited or not _is_quantizable_linear(base, device, min_width):
                    continue
                visited.add(base)
                if is_modulation(path + name) or path + name in SENSITIVE_LAYERS.get(type(block).__name__, ()):
                    continue
                if quantized_dtype == FP8 and _has_fp8_weight(base, dtype):
                    selection.fp8_layers.append(base)
                elif is_unwrapped_layer(base, dtype) and not _is_text_projection(path, parent, name):
                    sources[name] = (
                        LayerSource(layer, base, adapters[layer]) if layer in adapters else LayerSource(base, base, ())
                    )
            for names in GROUPS:
                if sources.keys() >= set(names) and len({_get_input_layout(sources[x].base) for x in names}) == 1:
                    selection.groups.append((tuple(map(sources.pop, names)), False))
            selection.groups.extend(((x,), (path + name).endswith(GELU_PROJECTIONS)) for name, x in sources.items())
    return selection


def _walk_modules(module: nn.Module, path: str) -> Iterator[tuple[str, nn.Module]]:
    """Yield each path, with a final dot, and its module. Skip compiled modules and the children of PEFT layers."""
    if module._modules and "base_layer" not in module._modules and not is_compiled(module):
        yield path, module
        for name, child in module.named_children():
            yield from _walk_modules(child, f"{path}{name}.")


def _is_quantizable_linear(layer: nn.Module, device: torch.device, min_width: int) -> bool:
    if type(layer) is not nn.Linear or (weight := layer._parameters.get("weight")) is None:
        return False
    return weight.device == device and has_quantizable_shape(weight, min_width)


def _is_text_projection(path: str, attention: nn.Module, name: str) -> bool:
    return name in TEXT_PROJECTIONS and path.endswith("attn2.") and vars(attention).get("is_cross_attention", True)


def _has_fp8_weight(layer: Any, dtype: torch.dtype) -> bool:
    """Return whether the weight is FP8 with at most one scale for each row, through torchao or layerwise casting."""
    weight = layer.weight
    if is_torchao_tensor(weight):
        if get_unsupported_reason(layer) or type(weight).__name__ != "Float8Tensor" or weight.dtype != dtype:
            return False
        has_row_scales = weight.scale.numel() == 1 or weight.scale.shape == (len(weight), 1)
        return has_row_scales and weight.qdata.dtype == FP8 and weight.qdata.is_contiguous()
    hooks = list(get_diffusers_hooks(layer).values())
    is_only_cast = [type(hook).__name__ for hook in hooks] == ["LayerwiseCastingHook"]
    if not is_only_cast or get_unsupported_reason(layer, allow_weight_hooks=True):
        return False
    return weight.dtype == hooks[0].storage_dtype == FP8 and hooks[0].compute_dtype == dtype and weight.is_contiguous()


def _get_input_layout(layer: Any) -> _InputLayout:
    weight, bias = layer._parameters["weight"], layer._parameters["bias"]
    return _InputLayout(weight.shape[1], weight.device, None if bias is None else bias.dtype)


def _compute_lora_delta(source: LayerSource, scales: Sequence[float]) -> Tensor | None:
    """Return the sum of scale·B·A. It is added to the weight in fp32, where a small update is not rounded away."""
    delta = None
    for adapter, scale in zip(source.adapters, scales, strict=True):
        factors = source.layer.lora_B[adapter].weight, source.layer.lora_A[adapter].weight
        product = factors[0] * scale @ factors[1]
        delta = product if delta is None else delta + product
    return delta
