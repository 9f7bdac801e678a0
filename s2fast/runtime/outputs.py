"""Packs a transformer's output into one tensor, whether it is a tuple, video with audio, or a list of samples."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from s2fast.errors import UnsupportedError
from s2fast.utils.call_args import (
    CallArgs,
    get_batch_size,
    get_control_flow_key,
    get_samples,
    get_scale_arguments,
    get_shape_key,
    split_lora_scale,
)

# The attribute of a packed tensor that holds the output's items that are not predictions, such as a KV cache.
EXTRAS_ATTRIBUTE = "_s2fast_extras"

type ItemKey = int | str  # the position or name of an item in the output
type Prediction = Tensor | list[Tensor]


class OutputPacker(Protocol):
    def pack_output(self, output: Any, call_args: CallArgs) -> Tensor:
        """Return one tensor with all predictions in `output`, which the forward returned for `call_args`."""

    def unpack_output(self, packed: Tensor, call_args: CallArgs, original: Tensor) -> Any:
        """Return `packed` in the structure of the forward's output. It replaces `original`, the pass's own tensor."""


class TensorOutputPacker:
    """The stateless packer of diffusers' usual output, which has one tensor."""

    def pack_output(self, output: Any, call_args: CallArgs) -> Tensor:
        return output if isinstance(output, Tensor) else output[0]

    def unpack_output(self, packed: Tensor, call_args: CallArgs, original: Tensor) -> Any:
        from diffusers.models.modeling_outputs import Transformer2DModelOutput

        return Transformer2DModelOutput(packed) if call_args[1].get("return_dict", True) else (packed,)


class PredictionSpec(NamedTuple):
    """The shapes and dtypes of one prediction, which is a tensor or a list of tensors."""

    tensors: list[tuple[torch.Size, torch.dtype]]
    is_list: bool


@dataclass(frozen=True)
class OutputSpec:
    """The structure of an output.

    Attributes:
        container_class: A subclass of dict, tuple or list. None if the output is itself a prediction.
        keys: The keys of all items, including those that are None or extras.
    """

    container_class: Any
    keys: tuple[ItemKey, ...]
    predictions: dict[ItemKey, PredictionSpec]
    has_extras: bool


class StructuredOutputPacker:
    """Packs any output. It caches an `OutputSpec` for each call signature, since replays and forecasts run no forward.

    With `first_item_only`, it discards all items of the output but the first.
    """

    def __init__(self, first_item_only: bool = False) -> None:
        self.first_item_only = first_item_only
        self.output_specs: dict[Hashable, OutputSpec] = {}

    def pack_output(self, output: Any, call_args: CallArgs) -> Tensor:
        if self.first_item_only and not _is_bare_prediction(output, call_args):
            output = output[0]
        is_bare = self.first_item_only or _is_bare_prediction(output, call_args)
        items: dict[ItemKey, Any] = {0: output} if is_bare else _get_items(output)
        predictions = {key: item for key, item in items.items() if _is_prediction(item)}
        extras = {key: item for key, item in items.items() if key not in predictions and item is not None}
        self.output_specs[_get_cache_key(call_args)] = OutputSpec(
            container_class=None if is_bare else type(output),
            keys=tuple(items),
            predictions={key: _describe_prediction(item) for key, item in predictions.items()},
            has_extras=bool(extras),
        )
        packed = _join_predictions(list(predictions.values()), get_batch_size(call_args))
        if extras:
            setattr(packed, EXTRAS_ATTRIBUTE, extras)
        return packed

    def unpack_output(self, packed: Tensor, call_args: CallArgs, original: Tensor) -> Any:
        spec = self.output_specs[_get_cache_key(call_args)]
        if spec.has_extras and not hasattr(original, EXTRAS_ATTRIBUTE):
            raise UnsupportedError(
                "The transformer returns a cache, which neither a forecast nor another rank can provide. "
                "Pass step_budget=1, and leave parallel out."
            )
        extras = getattr(original, EXTRAS_ATTRIBUTE, {})
        items: dict[Any, Any] = dict.fromkeys(spec.keys) | _split_predictions(packed, spec.predictions) | extras
        if (cls := spec.container_class) is None:
            return items[0]
        return cls(**items) if issubclass(cls, dict) else getattr(cls, "_make", cls)(items.values())


def has_extra_outputs(output: object) -> bool:
    """Return whether `output` has an item that is not a prediction, such as a KV cache."""
    if _is_prediction(output):
        return False
    return not all(item is None or _is_prediction(item) for item in _get_items(output).values())


def _get_cache_key(call_args: CallArgs) -> Hashable:
    for name in get_scale_arguments(call_args):  # one CUDA graph serves calls with and without a LoRA scale
        call_args = split_lora_scale(call_args, name)[0]
    return get_control_flow_key(call_args), get_shape_key(call_args)


def _get_items(output: object) -> dict[ItemKey, Any]:
    if not isinstance(output, dict | tuple | list):
        raise UnsupportedError(
            f"The transformer's output has type {type(output).__name__}. Make it a tensor, tuple or dict."
        )
    return dict(output) if isinstance(output, dict) else dict(enumerate(output))


def _is_prediction(item: object) -> bool:
    tensors = item if type(item) is list else [item]
    return bool(tensors) and all(isinstance(x, Tensor) and x.is_floating_point() for x in tensors)


def _is_bare_prediction(output: object, call_args: CallArgs) -> bool:
    """Return whether `output` is not a container of items. A list is bare if it has one tensor for each sample."""
    if type(output) is not list or not _is_prediction(output):
        return output is None or isinstance(output, Tensor)
    if type(samples := get_samples(call_args)) is list:
        return [x.shape[1:] for x in output] == [getattr(x, "shape", ())[1:] for x in samples]
    return len(output) == len(samples) and all(x.ndim == samples.ndim - 1 for x in output)


def _describe_prediction(prediction: Prediction) -> PredictionSpec:
    tensors = prediction if isinstance(prediction, list) else [prediction]
    return PredictionSpec([(x.shape, x.dtype) for x in tensors], is_list=tensors is prediction)


def _join_predictions(predictions: list[Prediction], batch_size: int) -> Tensor:
    """Return one tensor. If all predictions are batch-first, its chunks along dim 0 are chunks of the batch."""
    if not predictions:
        return torch.empty(batch_size, 0)
    if len(predictions) == 1:
        if not isinstance(samples := predictions[0], list):
            return samples
        return torch.stack(samples) if len({x.shape for x in samples}) == 1 else _flatten_samples(samples)
    tensors = [_flatten_samples(x) if isinstance(x, list) else x for x in predictions]
    is_batch_first = all(len(x) == batch_size for x in predictions) and not any(x.numel() % batch_size for x in tensors)
    return torch.cat([x.reshape(batch_size if is_batch_first else 1, -1) for x in tensors], 1)


def _flatten_samples(samples: list[Tensor]) -> Tensor:
    return torch.cat([x.flatten() for x in samples])


def _split_predictions(packed: Tensor, specs: dict[ItemKey, PredictionSpec]) -> dict[ItemKey, Prediction]:
    """The inverse of `_join_predictions`."""
    if len(specs) == 1 and not next(iter(specs.values())).is_list:
        return dict.fromkeys(specs, packed)
    sizes = [[shape.numel() for shape, _ in spec.tensors] for spec in specs.values()]
    columns = packed.split([sum(x) // len(packed) for x in sizes], 1) if len(specs) > 1 else [packed] * len(specs)
    predictions: dict[ItemKey, Prediction] = {}
    for (key, spec), tensor_sizes, column in zip(specs.items(), sizes, columns, strict=True):
        flat_tensors = column.flatten().split(tensor_sizes)
        tensors = [x.view(shape).to(dtype) for x, (shape, dtype) in zip(flat_tensors, spec.tensors, strict=True)]
        predictions[key] = tensors if spec.is_list else tensors[0]
    return predictions
