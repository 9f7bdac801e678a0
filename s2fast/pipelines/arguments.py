"""Reads and rewrites the arguments of a pipeline call, whose signature a subclass or a decorator may have changed."""

from collections.abc import Callable, Mapping
from inspect import Parameter, Signature, signature
from typing import Any

import torch

from s2fast.utils.call_args import CallArgs, get_leaves

CALLBACK_PARAMETERS = ("callback_on_step_end", "callback")
STOCK_CLASS_ATTRIBUTE = "_s2fast_stock"  # of a compiled subclass


def get_stock_class(pipe: object) -> type:
    """Return the class that `pipe` had before `compile`."""
    return vars(type(pipe)).get(STOCK_CLASS_ATTRIBUTE, type(pipe))


def get_diffusers_class(cls: type) -> type:
    """Return the diffusers class whose `__call__` `cls` inherits or wraps, or `cls` if there is none."""
    for candidate in cls.__mro__:
        is_stock = candidate.__module__.startswith("diffusers.") and STOCK_CLASS_ATTRIBUTE not in vars(candidate)
        if is_stock and any("__call__" in vars(base) for base in candidate.__mro__):
            return candidate
    return cls


def has_wrapping_call(cls: type) -> bool:
    """Return whether `cls` overrides the `__call__` of its diffusers class."""
    return cls.__call__ is not get_diffusers_class(cls).__call__


def bind_call_arguments(cls: type, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """Return the arguments of `cls.__call__` by name, including the defaults.

    Nothing is validated, since a decorator may accept arguments that its signature does not show.
    """
    defaults = {
        name: parameter.default
        for owner in (get_diffusers_class(cls), cls)
        for name, parameter in signature(owner.__call__).parameters.items()
    }
    return {**defaults, **bind_explicit_arguments(cls, args, kwargs)}


def bind_explicit_arguments(cls: type, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """Return the arguments that a call of `cls.__call__` passes, by name."""
    return {**dict(zip(_get_positional_names(cls), args, strict=False)), **kwargs}


def find_generator(arguments: Mapping[str, Any]) -> torch.Generator | None:
    """Return the first generator in `arguments`, or else in the `PipelineState` that a modular call continues."""
    state_values = getattr(arguments.get("state"), "values", None)
    candidates = get_leaves([arguments.get("generator"), *arguments.values(), state_values])
    return next((x for x in candidates if isinstance(x, torch.Generator)), None)


def get_samples_per_prompt(arguments: Mapping[str, Any]) -> int:
    """Return `num_images_per_prompt`, or its equivalent for video or audio, or 1."""
    counts = (value for name, value in arguments.items() if name.startswith("num_") and name.endswith("_per_prompt"))
    return max((count for count in counts if isinstance(count, int)), default=1)


def wrap_callbacks(
    cls: type, args: tuple[Any, ...], kwargs: Mapping[str, Any], invoke_callback: Callable[..., Any]
) -> CallArgs:
    """Return `args` and `kwargs`, with each callback replaced by one that calls `invoke_callback(callback, ...)`."""
    from diffusers.callbacks import MultiPipelineCallbacks, PipelineCallback

    def wrap_argument(name: str | None, value: Any) -> Any:
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            return invoke_callback(value, *args, **kwargs)

        if name not in CALLBACK_PARAMETERS or not callable(value):
            return value
        if isinstance(value, PipelineCallback | MultiPipelineCallbacks):  # pipelines read their `tensor_inputs`
            return type("WrappedCallback", (MultiPipelineCallbacks,), {"__call__": staticmethod(wrapper)})([value])
        return wrapper

    names = dict(enumerate(_get_positional_names(cls) if args else ()))
    return (
        tuple(wrap_argument(names.get(index), value) for index, value in enumerate(args)),
        {name: wrap_argument(name, value) for name, value in kwargs.items()},
    )


def add_keyword_parameters(original: Signature, annotations: Mapping[str, object]) -> Signature:
    """Return `original` with a keyword-only parameter, None by default, for each item of `annotations`."""
    parameters = [parameter for parameter in original.parameters.values() if parameter.name not in annotations]
    for name, annotation in annotations.items():
        parameters.append(Parameter(name, Parameter.KEYWORD_ONLY, default=None, annotation=annotation))
    return original.replace(parameters=sorted(parameters, key=lambda parameter: parameter.kind))


def _get_positional_names(cls: type) -> list[str]:
    """Return the positional parameters of `cls.__call__`, or of its diffusers class if it has only `*args`."""
    parameters = signature(cls.__call__).parameters.values()
    names = [parameter.name for parameter in parameters if parameter.kind < Parameter.VAR_POSITIONAL][1:]
    if names or (diffusers_class := get_diffusers_class(cls)) is cls:
        return names
    return _get_positional_names(diffusers_class)
