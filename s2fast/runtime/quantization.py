"""Applies the `quantization` option to a transformer, and keeps the 8-bit copies equal to its weights and LoRAs."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from inspect import signature
from typing import Any

import torch
from torch import Tensor, nn

from s2fast.blocks.optimizer import CallContext
from s2fast.blocks.types import QuantizedLayers
from s2fast.errors import BackendError
from s2fast.layers import quantization_formats
from s2fast.layers.cpu_quantizer import CpuQuantizer
from s2fast.layers.gpu_quantizer import (
    Adapters,
    GpuQuantizer,
    LayerSelection,
    LayerSource,
    WeightCopy,
    select_layers,
    update_copies,
)
from s2fast.options import UNFUSED_BACKENDS, Options
from s2fast.run import Run
from s2fast.runtime.cuda_graphs.lora import (
    find_lora_scales,
    get_running_adapters,
    is_adapter_layer,
    unmerge_disabled_layers,
)
from s2fast.runtime.transformer import TransformerHandle
from s2fast.utils.call_args import CallArgs, get_scale_arguments, split_lora_scale
from s2fast.utils.module_inspection import get_diffusers_hooks, get_unsupported_reason, is_offloaded, unwrap_model

OFFLOADED_REASON = "the weights are offloaded, and the 8-bit copies would stay on the device"
MAX_MEMORY_FRACTION = 0.8  # of a GPU, with the copies; the rest is for activations and the VAE


@dataclass
class QuantizedModel:
    """The replacements for a model's layers. It is valid until user code runs, which may edit any weight.

    Attributes:
        copies: The copies that `refresh_copies` writes, each with its source.
        scale_argument: The keyword argument whose "scale" entry the model applies to its LoRAs.
    """

    layers: QuantizedLayers = field(default_factory=dict)
    copies: Sequence[tuple[WeightCopy, LayerSource]] = ()
    scale_argument: str | None = None
    is_written: bool = False

    def refresh_copies(self, call_args: CallArgs) -> None:
        """Make the copies current for a transformer call with `call_args`.

        The first call writes all of them. Only a pass over a weight can detect an edit through `.data`, and
        quantizing it again costs about as much as that pass, but needs no host sync.
        """
        if self.copies:
            call_scale = float(split_lora_scale(call_args, self.scale_argument)[1])
            update_copies(self.copies, call_scale, force=not self.is_written)
            self.is_written = True


class QuantizationManager:
    """Holds the 8-bit copies of one pipeline."""

    def __init__(self, options: Options) -> None:
        self.options, self.cpu_quantizer, self.gpu_quantizer = options, CpuQuantizer(), GpuQuantizer()

    @property
    def dropped_count(self) -> int:
        """The number of copies that were freed or moved. Graphs and overrides from another count are invalid."""
        return self.cpu_quantizer.dropped_count + self.gpu_quantizer.dropped_count

    def quantize_model(
        self, transformer: TransformerHandle, context: CallContext, call_args: CallArgs, record: Run
    ) -> QuantizedModel:
        """Return the quantized layers of `transformer`, and add to `record` their format or why there are none."""
        if self.options.quantization == "none":
            return QuantizedModel()
        if self.options.backend in UNFUSED_BACKENDS:
            return self._skip_quantization(f"backend={self.options.backend!r} has no 8-bit layers", record)
        if context.disabled_reason:
            return self._skip_quantization(context.disabled_reason, record)
        model = transformer.model
        # A dtype selects the GPU quantizer, and a class the CPU quantizer. A string is the reason why neither applies.
        weight_format = quantization_formats.select_format(self.options.quantization, context.device, context.dtype)
        if transformer.memoize("offloaded", lambda: _unmerge_and_check_offload(model)):
            weight_format = OFFLOADED_REASON
        selection, scale_argument = LayerSelection(), None
        if isinstance(weight_format, torch.dtype):
            selection, scale_argument = _select_layers(transformer, context, call_args, weight_format)
            if self.options.quantization == "auto" and (reason := self._check_memory(selection, context.device)):
                selection, weight_format = LayerSelection(), reason
        # Both quantizers are called even without a format, so that they free the copies of an earlier call.
        self.gpu_quantizer.drop_unused_copies(model, selection)
        copy_class = weight_format if isinstance(weight_format, type) else None
        result = QuantizedModel(
            self.cpu_quantizer.build_layers(model, transformer.all_blocks, context.dtype, copy_class)
        )
        if isinstance(weight_format, str):
            return self._skip_quantization(weight_format, record)
        if isinstance(weight_format, torch.dtype):
            try:
                layers, copies = self.gpu_quantizer.build_layers(
                    selection, context.device, context.dtype, weight_format
                )
            except torch.OutOfMemoryError:
                self.gpu_quantizer.drop_unused_copies(model, LayerSelection())
                return self._skip_quantization("the device has too little free memory for the 8-bit copies", record)
            result = QuantizedModel(layers, copies, scale_argument)
        if not result.layers:
            min_width = quantization_formats.MIN_WIDTH
            reason = f"no block has an unwrapped linear layer whose widths are multiples of 16 and at least {min_width}"
            return self._skip_quantization(reason, record)
        record.add_approximation(
            f"The blocks' linear layers run in {quantization_formats.get_format_name(weight_format)}."
        )
        return result

    def _check_memory(self, selection: LayerSelection, device: torch.device) -> str | None:
        """Return the reason why the missing copies would leave too little memory, or None."""
        if not (byte_count := self.gpu_quantizer.count_missing_bytes(selection)):
            return None
        if get_memory_fraction(device, byte_count) <= MAX_MEMORY_FRACTION:
            return None
        return (
            f"8-bit copies of {byte_count / 2**30:.1f} GiB would fill over {MAX_MEMORY_FRACTION:.0%} of the GPU's "
            "memory; an explicit quantization='fp8' or 'int8' overrides that"
        )

    def _skip_quantization(self, reason: str, record: Run) -> QuantizedModel:
        """Return a model without quantized layers if `quantization` is "auto", and else raise `BackendError`."""
        if (name := self.options.quantization) != "auto":
            raise BackendError(f"quantization={name!r} is not supported: {reason}. Use quantization='auto'.")
        record.add_note(f"No layer is quantized: {reason}.")
        return QuantizedModel()


def get_memory_fraction(device: torch.device, added_bytes: int) -> float:
    """Return the fraction of a GPU's memory that this process's tensors would take with `added_bytes` more."""
    if device.type != "cuda":
        return 0
    return (torch.cuda.memory_allocated(device) + added_bytes) / torch.cuda.get_device_properties(device).total_memory


def _unmerge_and_check_offload(model: nn.Module) -> bool:
    """Apply the weight changes that the next forward pass would make, and return whether the model is offloaded."""
    unmerge_disabled_layers(filter(is_adapter_layer, model.modules()))
    return any(is_offloaded(module) and not _has_only_casting_hook(module) for module in model.modules())


def _has_only_casting_hook(module: nn.Module) -> bool:
    hook_modules = {type(hook).__module__ for hook in get_diffusers_hooks(module).values()}
    return hook_modules == {"diffusers.hooks.layerwise_casting"} and "_hf_hook" not in vars(module)


def _select_layers(
    transformer: TransformerHandle, context: CallContext, call_args: CallArgs, quantized_dtype: torch.dtype
) -> tuple[LayerSelection, str | None]:
    """Return the layers to quantize, and the keyword argument that scales the LoRAs that are merged into them."""
    can_merge = not any(
        isinstance(split_lora_scale(call_args, name)[1], Tensor) for name in get_scale_arguments(call_args)
    )

    def compute_selection() -> tuple[LayerSelection, str | None]:
        adapters, scale_argument = _find_mergeable_adapters(transformer.model) if can_merge else ({}, None)
        arguments = context.device, context.dtype, quantized_dtype, adapters, quantization_formats.MIN_WIDTH
        return select_layers(transformer.all_blocks, *arguments), scale_argument

    key = "quantized layers", transformer.spec, context.device, context.dtype, quantized_dtype, can_merge
    return transformer.memoize(key, compute_selection)


def _find_mergeable_adapters(model: nn.Module) -> tuple[Adapters, str | None]:
    """Return the PEFT layers that add scale·B·A·x and nothing else, and the keyword argument that scales them.

    Hooks and custom code could change a scale during the forward pass, so with either nothing is merged.
    """
    layers: list[Any] = list(filter(is_adapter_layer, model.modules()))
    if (
        not layers
        or any(map(get_unsupported_reason, model.modules()))
        or (scales := find_lora_scales(model, layers)) is None
    ):
        return {}, None
    if scales.argument_name not in (None, *signature(unwrap_model(model).forward).parameters):
        return {}, None
    adapters = {layer: get_running_adapters(layer) for layer in layers}
    mergeable = {
        layer: names
        for layer, names in adapters.items()
        if not any(name in layer.lora_variant or layer.lora_B[name].bias is not None for name in names)
    }
    return mergeable, scales.argument_name
