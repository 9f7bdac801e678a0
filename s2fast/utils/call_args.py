"""Inspects, slices and copies the `(args, kwargs)` of a transformer call."""

import copy
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from enum import Enum
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from s2fast.utils.patching import enter_function_mode

type CallArgs = tuple[tuple[Any, ...], dict[str, Any]]  # (args, kwargs)

SCALAR_TYPES = (bool, int, float, str, type(None), Enum, torch.dtype)


def map_leaves(function: Callable[[Any], object], value: Any) -> Any:
    """Return `value` with `function` applied to each leaf. It is ten times faster than PyTorch's `tree_map`.

    Only `tuple`, `list` and `dict` themselves are containers. An instance of a subclass is a leaf.
    """
    if (cls := type(value)) is tuple or cls is list:
        return cls([map_leaves(function, item) for item in value])
    return {key: map_leaves(function, item) for key, item in value.items()} if cls is dict else function(value)


def get_leaves(value: object) -> list[Any]:
    """Return the leaves of `value`, in the order in which `map_leaves` visits them."""
    leaves: list[Any] = []
    map_leaves(leaves.append, value)
    return leaves


def get_latents(call_args: CallArgs) -> Tensor:
    """Return `kwargs["hidden_states"]`, or else the first floating-point tensor with two or more dimensions.

    Without such a tensor, more dimensions and then a floating-point dtype are preferred. If the latents are a list of
    samples, the result is the first sample.
    """
    if isinstance(latents := call_args[1].get("hidden_states"), Tensor):
        return latents
    position_ids = call_args[1].get("position_ids")  # which can be floating-point, and precede the latents
    tensors = (leaf for leaf in get_leaves(call_args) if isinstance(leaf, Tensor))
    return max(tensors, key=lambda x: (x is not position_ids, min(x.ndim, 2), x.is_floating_point()))


def get_samples(call_args: CallArgs) -> Any:
    """Return the batch of latents: a tensor of shape (batch, ...), or a list with one item for each sample."""
    latents = get_latents(call_args)
    lists = (value for value in (*call_args[0], *call_args[1].values()) if type(value) is list and value)
    return next((items for items in lists if any(leaf is latents for leaf in get_leaves(items[0]))), latents)


def get_batch_size(call_args: CallArgs) -> int:
    return 1 if isinstance(samples := get_samples(call_args), Tensor) and not samples.ndim else len(samples)


def get_shape_key(call_args: CallArgs) -> tuple[tuple[torch.Size, torch.dtype], ...]:
    return tuple((leaf.shape, leaf.dtype) for leaf in get_leaves(call_args) if isinstance(leaf, Tensor))


def get_control_flow_key(call_args: CallArgs) -> Hashable:
    """Return a key for what `forward` may branch on: the values of bools and strings, and the types of the rest."""

    def get_key(value: object) -> object:
        if type(value) is dict:
            return tuple((name, get_key(item)) for name, item in value.items())
        return value if isinstance(value, bool | str) else type(value)

    return tuple(map(get_key, call_args[0])), get_key(call_args[1])


def get_scale_arguments(call_args: CallArgs) -> list[str]:
    """Return the names of the keyword arguments in which diffusers' models take a LoRA scale."""
    return [name for name in call_args[1] if name.endswith("attention_kwargs")]


def split_lora_scale(call_args: CallArgs, argument_name: str | None) -> tuple[CallArgs, Any]:
    """Return `call_args` without `kwargs[argument_name]["scale"]`, and that scale. An emptied argument is removed."""
    args, kwargs = call_args
    if argument_name not in kwargs or not isinstance(kwargs[argument_name], dict | None):
        return call_args, 1.0
    kwargs = dict(kwargs)
    remaining = dict(kwargs.pop(argument_name) or {})
    scale = remaining.pop("scale", 1.0)
    return (args, kwargs | ({argument_name: remaining} if remaining else {})), scale


@dataclass(frozen=True)
class BatchChunk:
    """Chunk `index` of a batch that is split into `chunk_count` equal chunks, such as the conditional half."""

    index: int = 0
    chunk_count: int = 1

    def slice_tensor(self, x: Tensor) -> Tensor:
        """Return this chunk of `x` along dim 0, or `x` itself if that dimension is absent or not divisible."""
        if self.chunk_count == 1 or not x.ndim or len(x) % self.chunk_count:
            return x
        return x.chunk(self.chunk_count)[self.index]

    def slice_args(self, call_args: CallArgs) -> CallArgs:
        """Return `call_args` for this chunk alone.

        Each tensor or list whose length equals the batch size is assumed to be batched. That is a heuristic, so the
        caller must validate the result.
        """
        if self.chunk_count == 1:
            return call_args
        batch_size, has_sample_list = get_batch_size(call_args), type(get_samples(call_args)) is list
        rows = slice(self.index * batch_size // self.chunk_count, (self.index + 1) * batch_size // self.chunk_count)

        def slice_value(value: Any) -> Any:
            if isinstance(value, Tensor):
                if value.shape[:1] == (batch_size,):
                    return value[rows]
                # Per-layer inputs have shape (layers, batch, ...).
                return value[:, rows] if value.ndim > 3 and value.shape[1] == batch_size and len(value) > 1 else value
            if (
                type(value) is list
                and len(value) == batch_size
                and (has_sample_list or not isinstance(value[0], Tensor))
            ):
                return value[rows]
            if type(value) is dict:
                return {key: slice_value(item) for key, item in value.items()}
            return type(value)(map(slice_value, value)) if type(value) in (tuple, list) else value

        return slice_value(call_args)


FULL_BATCH = BatchChunk()


def copy_containers(call_args: CallArgs) -> CallArgs:
    """Return `call_args` with new containers and the same leaves, because a `forward` may mutate a list or dict."""
    return map_leaves(lambda leaf: leaf, call_args)


def deepcopy_args(call_args: CallArgs, copy_tensor: Callable[[Tensor], Tensor] = lambda tensor: tensor) -> CallArgs:
    """Return a deep copy for a pass that must not mutate its arguments, such as a KV cache.

    Each tensor is replaced with `copy_tensor(tensor)`, which by default is the tensor itself.
    """

    def copy_leaf(leaf: object) -> object:
        if isinstance(leaf, Tensor):
            return copy_tensor(leaf)
        if isinstance(leaf, SCALAR_TYPES):
            return leaf
        try:
            with enter_function_mode(_TensorCopyMode(copy_tensor)):
                return copy.deepcopy(leaf)
        except TypeError:  # an object that holds a lock or a file is assumed not to be a cache
            return leaf

    return map_leaves(copy_leaf, call_args)


class _TensorCopyMode(TorchFunctionMode):
    """Makes `copy.deepcopy` call `copy_tensor` for each tensor."""

    def __init__(self, copy_tensor: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.copy_tensor = copy_tensor

    def __torch_function__(
        self, func: Callable[..., Any], types: object, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        return self.copy_tensor(args[0]) if func is Tensor.__deepcopy__ else func(*args, **kwargs or {})
