"""Makes the pipeline calls of `calibrate`: first to measure the blocks' effects, then to compare step budgets."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from s2fast.calibration.result import Calibration, merge_calibrations
from s2fast.calibration.runner import CalibrationRunner, RecordingRunner
from s2fast.calibration.step_search import CallResult, search_step_budgets
from s2fast.description import Description
from s2fast.errors import OptionError, UnsupportedError
from s2fast.guidance.mask_pool import build_mask_pool
from s2fast.options import Options, Placement, StepBudget, parse_step_fractions
from s2fast.pipelines.arguments import bind_call_arguments, get_diffusers_class, get_stock_class
from s2fast.pipelines.branch_detection import BranchLayoutCache
from s2fast.pipelines.components import Pipeline, find_transformers, get_raw_output_type, is_modular
from s2fast.pipelines.interceptor import PipelineInterceptor
from s2fast.pipelines.modular import create_interceptor
from s2fast.pipelines.scheduler import get_scheduler_order, intercept_scheduler_step
from s2fast.pipelines.subclass import STATE_ATTRIBUTE, PipelineState
from s2fast.pipelines.transformer_resolver import TransformerResolver
from s2fast.runtime.local_runner import LocalRunner
from s2fast.utils.patching import acquire_model_locks, undo_patches_on_exit

# A compiled pipeline's options that select the masks.
INHERITED_OPTIONS = ("drop_ratio", "protect", "interval", "masks_per_step", "pool", "drop_from")


@undo_patches_on_exit
def calibrate_pipeline(
    pipe: Pipeline, calls: Sequence[Mapping[str, Any]], step_budgets: Iterable[float]
) -> Calibration:
    """Return the result of `s2fast.calibrate` for several calls, whose keyword arguments give the same schedule."""
    fractions, (options, description) = parse_step_fractions(step_budgets), _get_inherited_settings(pipe)
    # The states are temporary, so that a compiled pipeline's caches are not modified. `CalibrationRunner` replaces the
    # masks, so this pool is a placeholder that needs only one block.
    placeholder_options = replace(options, protect=(), masks_per_step=1, pool=((0,),), drop_from=0)
    state = PipelineState(placeholder_options, description, _create_interceptor)
    transformers = TransformerResolver(state.options, state.runtime_state.spec_cache).validate_pipeline(pipe)
    overrides = _get_argument_overrides(pipe)
    calls = [{**arguments, **overrides} for arguments in calls]
    acquire_model_locks(find_transformers(pipe, state.description))
    runners = [_measure_effects(state, pipe, arguments) for arguments in calls]
    calibration = merge_calibrations([runner.get_calibration(options) for runner in runners], options)

    # `step_budget` cannot be combined with a step cache, and a trajectory needs scheduler inputs of one size.
    has_step_cache = any(transformer.step_cache for transformer in transformers)
    if has_step_cache or not all(runner.has_constant_prediction_size for runner in runners):
        return calibration
    options = _apply_calibration(options, calibration)
    pipeline_calls = [
        partial(_run_call, PipelineState(options, state.description, _create_interceptor), pipe, arguments)
        for arguments in calls
    ]
    first_trajectory, *other_trajectories = (runner.get_trajectory() for runner in runners)
    trajectory = sum(other_trajectories, first_trajectory)
    with suppress(UnsupportedError):  # the loop does not support forecasts
        return replace(calibration, step_budgets=search_step_budgets(trajectory, fractions, pipeline_calls))
    return calibration


def _get_inherited_settings(pipe: Pipeline) -> tuple[Options, Description]:
    compiled_state = getattr(pipe, "__dict__", {}).get(STATE_ATTRIBUTE)
    inherited = {name: getattr(compiled_state.options, name) for name in INHERITED_OPTIONS} if compiled_state else {}
    return Options(**inherited, cuda_graphs=False), compiled_state.description if compiled_state else Description()


def _get_argument_overrides(pipe: Pipeline) -> dict[str, str | None]:
    """Return the call arguments that disable per-call options and, if the pipeline allows it, skip the VAE."""
    overrides: dict[str, str | None] = {"s2_scale": None, "step_budget": None}
    if is_modular(pipe):
        overrides |= {"output_type": "latent", "output": "latents"}
    elif output_type := get_raw_output_type(get_diffusers_class(get_stock_class(pipe))):
        overrides["output_type"] = output_type
    return overrides


def _measure_effects(state: PipelineState, pipe: Pipeline, arguments: Mapping[str, Any]) -> CalibrationRunner:
    scheduler = getattr(pipe, "scheduler", None)
    runner = CalibrationRunner(state.runtime_state, get_scheduler_order(scheduler))
    with ExitStack() as patches:
        if scheduler is not None:  # a step is recorded in any thread
            patches.enter_context(intercept_scheduler_step(scheduler, runner.record_scheduler_step, lambda: True))
        state.call_unrecorded(pipe, arguments, runner)
    return runner


def _apply_calibration(options: Options, calibration: Calibration) -> Options:
    """Return `options` with the suggested values, or with `s2_scale=0` if no mask is possible."""
    options = replace(options, protect=calibration.protect, s2_scale=calibration.s2_scale)
    try:
        for effects in calibration.effects.values():
            build_mask_pool([len(effects)], options)
    except OptionError:
        return replace(options, s2_scale=0)
    return options


def _create_interceptor(
    pipe: Pipeline, arguments: Mapping[str, Any], options: Options, runner: LocalRunner, layout_cache: BranchLayoutCache
) -> PipelineInterceptor:
    """Return the result of `create_interceptor`, with the callbacks through which `runner` observes the loop."""
    interceptor = create_interceptor(pipe, arguments, options, runner, layout_cache)
    if isinstance(runner, CalibrationRunner):
        interceptor.loop.on_branches_detected = runner.record_cfg_effect
    elif isinstance(runner, RecordingRunner):
        interceptor.loop.on_evaluation_finalized = runner.record_evaluation
        runner.loops.append(interceptor.loop)
    return interceptor


def _run_call(
    state: PipelineState,
    pipe: Pipeline,
    arguments: Mapping[str, Any],
    step_budget: StepBudget | Placement,
    uses_other_noise: bool = False,
) -> CallResult:
    runner = RecordingRunner(state.runtime_state)
    overrides = _get_reseeded_arguments(pipe, arguments) if uses_other_noise else {}
    output = state.call_unrecorded(pipe, {**arguments, **overrides, "step_budget": step_budget}, runner)
    latents = next((leaf for leaf in tree_leaves(output) if isinstance(leaf, Tensor)), None)
    loop = max(runner.loops, key=lambda loop: loop.session.step_count)
    runner.loops.clear()  # breaks a reference cycle: each loop refers to the runner
    session, scheduler = loop.session, loop.noise_model.get_scheduler_spec()
    return CallResult(latents, runner.recording, session.step_count, scheduler, session.mask_digest)


def _get_reseeded_arguments(pipe: Pipeline, arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Return a `generator` argument whose noise differs from that of `arguments`, and is the same for each call."""

    def derive_generator(generator: torch.Generator) -> torch.Generator:
        seed = torch.randint(2**62, (), generator=generator.clone_state(), device=generator.device)
        return torch.Generator(generator.device).manual_seed(int(seed))

    if not is_modular(pipe) and "generator" not in bind_call_arguments(get_stock_class(pipe), (), arguments):
        return {}
    generators = arguments.get("generator") or torch.Generator().manual_seed(0)
    return {"generator": tree_map_only(torch.Generator, derive_generator, generators)}
