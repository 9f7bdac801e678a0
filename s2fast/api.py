"""The public functions that take or configure a pipeline."""

import warnings
from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager
from os import PathLike
from typing import Any, Literal

from s2fast.calibration.driver import calibrate_pipeline
from s2fast.calibration.result import Calibration
from s2fast.calibration.step_search import DEFAULT_STEP_FRACTIONS
from s2fast.description import Description
from s2fast.errors import OptionError, S2FastError, S2FastWarning
from s2fast.guidance.warmup import WarmupRunner
from s2fast.options import DEFAULTS, Options, Placement, ScaleArgument, Seed
from s2fast.pipelines.arguments import get_stock_class
from s2fast.pipelines.components import Pipeline, find_transformers
from s2fast.pipelines.lock import lock_pipeline
from s2fast.pipelines.modular import create_interceptor
from s2fast.pipelines.settings_checks import get_model_info
from s2fast.pipelines.subclass import (
    STATE_ATTRIBUTE,
    PipelineState,
    get_compiled_subclass,
    has_cache_dit_patch,
    pop_overrides,
)
from s2fast.pipelines.transformer_resolver import TransformerResolver
from s2fast.run import Run
from s2fast.settings import STEP_COUNT_ARGUMENT, Settings, create_settings, read_settings, write_settings


def compile[P](
    pipe: P,
    *,
    s2_scale: ScaleArgument = Options.s2_scale,
    drop_ratio: float = Options.drop_ratio,
    protect: Iterable[int] | None = Options.protect,
    interval: tuple[float, float] = Options.interval,
    masks_per_step: int = Options.masks_per_step,
    pool: int | Iterable[Iterable[int]] = Options.pool,
    s2_seed: Seed = Options.s2_seed,
    backend: str = Options.backend,
    attention: str = Options.attention,
    cuda_graphs: bool | Literal["auto"] = Options.cuda_graphs,
    parallel: str | None = Options.parallel,
    preset: str = Options.preset,
    refresh_every: int | None = Options.refresh_every,
    drop_from: float | None = Options.drop_from,
    step_budget: float | Iterable[int] | Placement | Mapping[str, Any] | None = Options.step_budget,
    quantization: str | None = Options.quantization,
    attention_density: float | None = Options.attention_density,
    description: Description | None = None,
    settings: Settings | None = None,
) -> P:
    """Add S²-Guidance to a diffusers pipeline, in place. Compiling again replaces all options.

    Each guided step runs a *sub-network*: the transformer on the prompt, without the blocks in that step's *mask*.
    The *correction* −ω·(mean(subs) − cond) is added to the result of classifier-free guidance. Calls of the pipeline
    also accept `s2_scale`, `s2_seed`, `step_budget` and `preset`, which override these options for that call.

    Args:
        pipe: A pipeline whose denoiser is a transformer.
        s2_scale: ω, at least 0. At 0 no sub-network runs. A list, an array or a 1-D tensor has one value for each
            step of the whole schedule, and `interval` then has no effect. Shape (batch, 1) or (batch, steps) has a row
            for each sample, or for each prompt.
        drop_ratio: The fraction of the blocks in each mask: `max(1, round(drop_ratio * block_count))` are dropped.
        protect: The indices of blocks that are never dropped, from 0 in execution order. None protects the first and
            the last block of each of the model's block lists.
        interval: (start, stop). Step i of n is guided if start <= (i + 0.5) / n <= stop. i and n count the whole
            schedule, including steps that img2img skips.
        masks_per_step: The number of sub-networks that are averaged at each step.
        pool: The minimum number of masks to generate, which is rounded up so that all droppable blocks are dropped
            equally often. Or the masks themselves, such as `[(3, 7), (5, 9)]`, without protected blocks.
        s2_seed: The seed for the order in which steps draw masks from the pool. "generator" derives it from the call's
            generator (the first, in a list), so each seed has its own order. "random" draws a new seed for each call.
            Nothing is drawn from PyTorch's random number generators.
        backend: "fused" runs s2fast's code for every block, or raises. "stock" runs the model's code. "auto" fuses
            the blocks that it can. "compiled" does too, and runs the others under `torch.compile`. "onnx" and
            "tensorrt" run each block as an engine.
        attention: "auto", "sdpa", "triton", "cudnn", "flash_4", "cpu", or the name of one of diffusers' attention
            backends, such as "xformers". It must be "auto" if `backend` is "stock", "onnx" or "tensorrt".
        cuda_graphs: "auto" uses CUDA graphs where they are correct and expected to save time. True raises where they
            cannot be used. False disables them.
        parallel: "branches" distributes the passes of each step over the ranks of `torch.distributed`.
        preset: The source of the next five options where they are None. "exact" approximates nothing. "fast" uses a
            cheaper correction, 8-bit linear layers and, on a GPU, sparse attention for long sequences. "turbo" is
            like "fast", but computes 36% of the steps (at least 8), each with a new correction, and forecasts the rest.
        refresh_every: The correction is computed once in this many guided steps, and reused in between.
        drop_from: Masks contain only blocks from this fraction of the depth on: 0.5 is the second half. With explicit
            masks as `pool`, None means 0.
        step_budget: The fraction of the steps that run the transformer, a list of their indices from 0 to near the
            last step, or an item of `Calibration.step_budgets`. The predictions of the other steps are forecast.
        quantization: The format of the blocks' linear layers: "none"; "auto", the 8-bit format that is faster on the
            device, if there is one; or "fp8" or "int8", which raise where they cannot run.
        attention_density: The fraction of key blocks that self-attention computes exactly, above 0 and at most 1.
        description: The properties of the pipeline that s2fast cannot detect. An error says when one is needed.
        settings: `load_settings` sets it. The model and each call are compared with those that the file was made for.

    Returns:
        `pipe`, which is still an instance of its original class. After an exception it is unchanged.

    Raises:
        OptionError: An option is invalid, or the model has too few blocks for it.
        UnsupportedError: The pipeline has no transformer, or is in a state in which S² would be wrong.
        BackendError: An explicit choice, such as `cuda_graphs=True`, cannot run here. Choices that depend on the
            call's arguments are checked when the pipeline is called.
    """
    options = Options(**{name: value for name, value in locals().items() if name in DEFAULTS})
    if not isinstance(description, Description | None):
        raise OptionError(f"description must be an s2fast.Description, not {description!r}.")
    if not isinstance(settings, Settings | None):
        raise OptionError(f"settings must not be {settings!r}. Call compile(pipe, **s2fast.load_settings(path)).")
    state = PipelineState(options, description or Description(), create_interceptor, settings)
    if settings and hasattr(pipe, "__dict__") and find_transformers(pipe, state.description):
        settings.validate_model(get_model_info(pipe, state.description), options)
    TransformerResolver(options, state.runtime_state.spec_cache).validate_pipeline(pipe)
    vars(pipe)[STATE_ATTRIBUTE], pipe.__class__ = state, get_compiled_subclass(get_stock_class(pipe))
    return pipe


def restore[P](pipe: P) -> P:
    """Undo `compile` in place, and return `pipe`. A pipeline that is not compiled is returned unchanged."""
    if get_stock_class(pipe) is not type(pipe):
        # cache-dit must remove its patch from the class that it patched. Without a state, that class runs stock code.
        if not has_cache_dit_patch(pipe):
            pipe.__class__ = get_stock_class(pipe)
        vars(pipe).pop(STATE_ATTRIBUTE, None)
    return pipe


def warmup(pipe: Pipeline, **call_arguments: Any) -> None:
    """Run the one-time work of `pipe(**call_arguments)` in advance, so that the first real call is fast.

    It runs the text encoders, one step for each input shape, the self-checks and the VAE. Where CUDA graphs are used,
    it captures one for every mask in the pool, at about the cost of one step each. Later calls with the same shapes
    and adapters, and the same `preset`, then capture nothing, whatever their `s2_seed` or step count.

    `last_run`, the generators in `call_arguments` and PyTorch's global RNG are unchanged. A callback receives
    meaningless latents.

    Args:
        pipe: A compiled pipeline.
        **call_arguments: The keyword arguments of the pipeline call. A list as `s2_scale` may have any length.

    Raises:
        S2FastError: `pipe` is not compiled.
    """
    state = _get_state(pipe)
    overrides = pop_overrides(pipe, get_stock_class(pipe), call_arguments)
    runtime_state, options = state.resolve_preset(overrides["preset"])
    s2_scale = options.with_overrides(s2_scale=overrides["s2_scale"]).max_s2_scale
    arguments = call_arguments | {"s2_scale": s2_scale, "step_budget": 1}
    state.call_unrecorded(pipe, arguments, WarmupRunner(runtime_state, options))


def calibrate(
    pipe: Pipeline, *, step_budgets: Iterable[float] = DEFAULT_STEP_FRACTIONS, **call_arguments: Any
) -> Calibration:
    """Run `pipe(**call_arguments)`, and suggest values for `protect`, `s2_scale` and `step_budget`.

    It samples without S², and at about four steps within `interval` it drops each block separately, to measure how
    much that changes the prediction. The pipeline, the generators in `call_arguments` and PyTorch's global RNG are
    unchanged.

    Args:
        pipe: A pipeline, which need not be compiled. If it is, its `drop_ratio`, `protect`, `interval`,
            `masks_per_step`, `pool`, `drop_from` and `description` apply.
        step_budgets: Fractions of the steps, above 0 and at most 1. For each, it selects the computed steps, fits
            forecast weights and measures their PSNR. That runs the call twice in full, and up to six times for each
            fraction. `()` skips it.
        **call_arguments: The keyword arguments of the pipeline call. Pass the CFG scale and the step count that you
            will use, because the suggestions depend on them. s2fast's per-call options are ignored.

    Returns:
        The measurements and the suggested values.

    Raises:
        OptionError: `step_budgets` is invalid, or no step is within `interval`.
        UnsupportedError: As in `compile`.
        S2FastError: The model's prediction is not finite.
    """
    return calibrate_pipeline(pipe, [call_arguments], step_budgets)


def last_run(pipe: Pipeline) -> Run | None:
    """Return the record of the current thread's last call of `pipe`, or None if there was none or it raised.

    In an asyncio task, that is the task's last call, including one that it awaited through `asyncio.to_thread`.

    Raises:
        S2FastError: `pipe` is not compiled.
    """
    return _get_state(pipe).last_run.get_value()


def lock(pipe: Pipeline) -> AbstractContextManager[None]:
    """Return a context in which this thread can change adapters and call `pipe`, with no other call in between.

    It excludes other threads' `lock`, and their calls of every compiled pipeline that shares a transformer with `pipe`.
    It is reentrant. A worker thread shares it only if it has a copy of the context, as `asyncio.to_thread` makes.

    Raises:
        UnsupportedError: `pipe` has no transformer, or another task of this thread's event loop holds the lock.
    """
    state = getattr(pipe, "__dict__", {}).get(STATE_ATTRIBUTE)
    return lock_pipeline(pipe, state.description if state else Description())


def save_settings(
    pipe: Pipeline,
    path: str | PathLike[str],
    *,
    num_inference_steps: int | None = None,
    guidance_scale: float | None = None,
    guidance_scale_2: float | None = None,
    true_cfg_scale: float | None = None,
    negative_prompt: str | None = None,
) -> None:
    """Write the options of a compiled pipeline to the JSON file `path`, atomically.

    The file also records the model, and the call arguments for which the options were chosen. Commands and servers use
    those as defaults. A step count or a CFG scale that is None is that of the last call, or else of the loaded file.
    So is `negative_prompt`, if that call had `true_cfg_scale` above 1, which has no effect without it.

    Raises:
        S2FastError: `pipe` is not compiled.
        OptionError: An argument is invalid, or `step_budget` is a list and the step count is unknown.
    """
    explicit_arguments = {name: value for name, value in locals().items() if value is not None}
    state = _get_state(pipe)
    arguments = {**(state.settings.arguments if state.settings else {}), **state.last_arguments, **explicit_arguments}
    if isinstance(step_budget := state.options.step_budget, tuple) and STEP_COUNT_ARGUMENT not in arguments:
        raise OptionError(
            f"step_budget={list(step_budget)} applies to one step count, which is unknown. Pass num_inference_steps to "
            "save_settings."
        )
    model = get_model_info(pipe, state.description)
    if state.description.passthrough:
        message = f"{path} omits Description.passthrough, which is code. Pass the description to compile again."
        warnings.warn(message, S2FastWarning, stacklevel=2)
    description = None if state.description.passthrough else state.description
    write_settings(create_settings(state.options, model, arguments, description), path)


def load_settings(path: str | PathLike[str]) -> dict[str, Any]:
    """Return the keyword arguments of `compile` in a file from `save_settings`, `s2fast compare` or `s2fast calibrate`.

    The item "settings" makes `compile` and each call warn of another model or step count, or raise where an option
    would change its meaning. Its attribute `arguments` has the step count and the CFG scale to pass to the pipeline.

    Raises:
        OptionError: The content is invalid. The message names the file and the key.
        OSError: The file cannot be read.
    """
    return read_settings(path).get_compile_arguments()


def _get_state(pipe: Pipeline) -> PipelineState:
    state = getattr(pipe, "__dict__", {}).get(STATE_ATTRIBUTE)
    if state is None:
        raise S2FastError(f"This {type(pipe).__name__} is not compiled. Call s2fast.compile(pipe) first.")
    return state
