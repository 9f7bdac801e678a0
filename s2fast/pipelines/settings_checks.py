"""Reads from a pipeline and its calls what a settings file records: the model, the step count and the CFG scales."""

from collections.abc import Container, Mapping, Sized
from inspect import signature
from numbers import Integral, Real
from typing import Any

from torch import nn

from s2fast.description import Description
from s2fast.options import Options
from s2fast.pipelines.arguments import has_wrapping_call
from s2fast.pipelines.components import Pipeline, find_transformers, is_modular
from s2fast.pipelines.transformer_resolver import TransformerResolver
from s2fast.runtime.discovery.spec_cache import TransformerSpecCache
from s2fast.settings import CFG_SCALE_ARGUMENTS, STEP_COUNT_ARGUMENT, CallArgument, ModelInfo, Settings
from s2fast.utils.module_inspection import unwrap_model


def get_model_info(pipe: Pipeline, description: Description) -> ModelInfo:
    models = find_transformers(pipe, description)
    model_name = getattr(pipe, "name_or_path", None) or getattr(pipe, "_pretrained_model_name_or_path", None)
    return get_transformer_info(min(models, key=models.__getitem__), model_name and str(model_name), description)


def get_transformer_info(model: nn.Module, model_name: str | None, description: Description) -> ModelInfo:
    """`model` is not run, so it may be on the meta device."""
    block_count = TransformerResolver(None, TransformerSpecCache(description)).count_blocks(model, "transformer")
    classes = type(unwrap_model(model)).__mro__  # FSDP and users subclass a model without changing its blocks
    stock_classes = (cls for cls in classes if cls.__module__.startswith("diffusers.models.transformers."))
    return ModelInfo(model_name, next(stock_classes, classes[0]).__name__, block_count)


def get_settings_arguments(
    pipe: Pipeline, cls: type, arguments: Mapping[str, Any], explicit_names: Container[str]
) -> dict[str, CallArgument]:
    """Return the step count and the CFG scales of a call of `cls.__call__`, where they are known.

    `arguments` is the result of `bind_call_arguments`. The negative prompt is included only if it enables true CFG.
    """
    if is_wrapped := has_wrapping_call(cls):  # it may pass other values than the defaults of the diffusers class
        parameters = signature(cls.__call__).parameters
        arguments = {name: value for name, value in arguments.items() if name in explicit_names or name in parameters}
    step_count = arguments.get(STEP_COUNT_ARGUMENT)
    for name in ("timesteps", "sigmas"):
        if isinstance(schedule := arguments.get(name), Sized):
            step_count = len(schedule)
    if not isinstance(step_count, Integral) and is_modular(pipe) and not is_wrapped:
        step_count = pipe.default_call_parameters.get(STEP_COUNT_ARGUMENT)
    scales = {name: float(x) for name in CFG_SCALE_ARGUMENTS if isinstance(x := arguments.get(name), Real)}
    values: dict[str, CallArgument] = {STEP_COUNT_ARGUMENT: int(step_count)} if isinstance(step_count, Integral) else {}
    if scales.get("true_cfg_scale", 1) > 1 and isinstance(negative_prompt := arguments.get("negative_prompt"), str):
        values["negative_prompt"] = negative_prompt
    return values | scales


def validate_call(
    settings: Settings, options: Options, arguments: Mapping[str, Any], explicit_names: Container[str]
) -> None:
    """Compare a call with `settings`. `arguments` is the result of `get_settings_arguments`."""
    settings.validate_step_count(arguments.get(STEP_COUNT_ARGUMENT), options)
    settings.validate_default_scales({name: value for name, value in arguments.items() if name not in explicit_names})
