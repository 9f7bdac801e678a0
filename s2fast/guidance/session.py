"""A guided step of S²-Guidance (Chen et al., 2026, Eq. 3 and 4). Every entry point uses this module.

    cond   = D(x_t, t, c)         the full network, on the prompt
    sub_n  = D(x_t, t, c | m_n)   the same with the blocks of mask m_n dropped, resumed from cond's prefix
    uncond = D(x_t, t, ∅)
    guided = uncond + λ·(cond − uncond) − ω·(mean(sub_1 … sub_N) − cond)

For each evaluation, the caller uses `begin_evaluation`, `run_cond`, `run_uncond` for each other transformer call,
`pop_predictions`, and then `combine_predictions` or `compute_correction`.

*Delta* is mean(subs) − cond. On a forecast step, cond and uncond are extrapolated, and the last delta is reused, or
extrapolated with fitted weights.
"""

from collections.abc import Container, Hashable
from typing import NamedTuple

from torch import Tensor

from s2fast.errors import OptionError
from s2fast.guidance.forecast.forecaster import DenoisingGetter, Forecaster, HistoryKey, SchedulerSpecGetter
from s2fast.guidance.mask_pool import get_mask_pool
from s2fast.guidance.pass_runner import PassRunner
from s2fast.guidance.sample_groups import (
    SampleGroup,
    apply_sample_scales,
    build_sample_groups,
    get_sample_sizes,
    join_masks,
    split_subs,
)
from s2fast.guidance.schedule import ScheduledStep, build_schedule, compute_mask_digest, resolve_seed
from s2fast.ops.combine import COMBINE, compute_subnetwork_delta
from s2fast.ops.op import upcast_to_fp32
from s2fast.options import Options, StepMasks
from s2fast.runtime.accounting import Rollback
from s2fast.runtime.plan import ExecutionPlan
from s2fast.runtime.runner import DeferredUncond, Runner
from s2fast.runtime.transformer import TransformerHandle
from s2fast.utils.call_args import FULL_BATCH, BatchChunk, CallArgs, get_batch_size, get_latents


class StepPosition(NamedTuple):
    """Both fields count the whole schedule, including the steps that img2img skips."""

    step_index: int
    step_count: int


class BranchPredictions(NamedTuple):
    """Tensors of one shape. `uncond` is None unless it was paired with `cond`. `subs` is empty on an unguided step.

    With one ω for each sample, the only sub is the result of `apply_sample_scales`.
    """

    cond: Tensor
    uncond: Tensor | None
    subs: list[Tensor]


class GuidanceSession:
    """Owns the schedule, the cached deltas and the forecaster of one sampling run.

    The caller must use `options.validate_scale_length` and `options.validate_step_count` once it knows the step count.

    Args:
        get_denoising: Describes the sampler to the forecaster. Without it, the sampler must add no noise.
        get_scheduler_spec: Identifies the scheduler. Without it, fitted forecast weights are not used.
        assume_static_inputs: Whether no user code runs between steps, so forecasts need no change detection.
        has_custom_loop: Whether the loop can change the latents unobserved, so forecasts must examine them.
        samples_per_prompt: The number of consecutive samples to which a row of `s2_scale` may apply, instead of one.

    Attributes:
        passes: Runs every pass that is not forecast.
        step_index: The current step's index in the whole schedule, or None before the first evaluation.
        step_count: With forecasts, the number of steps from the first that runs to the end of the schedule. Else 0.
    """

    def __init__(
        self,
        options: Options,
        runner: Runner,
        get_denoising: DenoisingGetter | None = None,
        get_scheduler_spec: SchedulerSpecGetter | None = None,
        assume_static_inputs: bool = False,
        has_custom_loop: bool = True,
        samples_per_prompt: int = 1,
    ) -> None:
        self.options = options
        self.step_index: int | None = None
        self.step_count = 0
        self._runner, self._run = runner, runner.record
        self._has_step_scales = bool(options.step_scale_count)
        self._row_count, self._samples_per_prompt = len(options.sample_scales), samples_per_prompt
        self._sample_sizes: list[int] = []  # of the current cond, if `s2_scale` has rows
        self._unmatched_sample_count: int | None = None  # of a cond of the current step, if it does not suit the rows
        self._record_options()
        self.passes = PassRunner(runner)
        self._forecaster = (
            Forecaster(self.passes, assume_static_inputs, get_denoising, has_custom_loop)
            if options.uses_forecasts
            else None
        )
        self._get_scheduler_spec = get_scheduler_spec
        self._forecast_steps: set[int] = set()  # those that `step_budget` does not compute
        self._groups = build_sample_groups(options)
        self._schedule_input_key: Hashable = None  # the transformer and latent shape for which the schedules were built
        # The evaluation's index within its step (Heun's method and tiled loops have several), and its input key.
        self._evaluation_key: tuple[int, Hashable] = 0, None
        self._plan = ExecutionPlan()
        self._pending_pair: tuple[Tensor, DeferredUncond] | None = None
        self._predictions: BranchPredictions | None = None

    def begin_evaluation(
        self,
        transformer: TransformerHandle,
        call_args: CallArgs,
        position: StepPosition,
        cond_chunk: BatchChunk = FULL_BATCH,
        layout_key: Hashable = None,
    ) -> None:
        """Select an evaluation's masks, from its first call. A new `layout_key` resets the forecast history."""
        self._advance_schedule(transformer, call_args, position, cond_chunk)
        self._runner.begin_step(*position)
        is_forecast = False
        if self._forecaster:
            history_key = HistoryKey(*self._evaluation_key, (cond_chunk, layout_key))
            is_forecast = self._forecaster.prepare_step(
                transformer, call_args, history_key, position.step_index, self._groups[0].step.is_forecast
            )
        for group in self._groups:
            if group.step.is_forecast and not is_forecast:
                group.cached_deltas.pop(self._evaluation_key, None)
            has_cached_delta = self._evaluation_key in group.cached_deltas
            if self._has_step_scales and is_forecast and group.step.s2_scale and not has_cached_delta:
                self._run.add_approximation(
                    "Some forecast steps are not corrected, since the last computed step had ω = 0."
                )
            group.masks = () if is_forecast or has_cached_delta else group.step.masks
        self._plan = ExecutionPlan(join_masks(group.masks for group in self._groups), cond_chunk)
        if self._plan.masks:
            self._runner.recorder.set_masks(self._plan.masks)

    def run_cond(
        self, transformer: TransformerHandle, call_args: CallArgs, is_paired: bool = False, is_predicted: bool = False
    ) -> Tensor:
        """Run the full network and the sub-networks, and return the full network's prediction for the whole batch.

        If `is_paired`, `run_uncond` must come next. Parallel ranks need both calls before they start, so the result
        may be a placeholder that `run_uncond` fills. If `is_predicted`, the branch layout may be wrong, and the caller
        must use `validate_sample_count` once it is known.
        """
        if self._row_count:
            self._sample_sizes = get_sample_sizes(call_args, self._plan.cond_chunk)
            if len(self._sample_sizes) not in (self._row_count, self._row_count * self._samples_per_prompt):
                self._unmatched_sample_count = len(self._sample_sizes)
            if not is_predicted:
                self.validate_sample_count()
        runner = self._forecaster or self.passes
        if is_paired:
            cond, deferred_uncond = runner.run_pair(transformer, self._plan, call_args)
            cond = cond.clone()
            self._pending_pair = cond, deferred_uncond
            return cond
        prediction, *subs = runner.run_plan(transformer, self._plan, call_args)
        cond = self._plan.cond_chunk.slice_tensor(prediction)
        self._predictions = BranchPredictions(cond, None, self._resolve_subs(cond, subs))
        return prediction

    def run_uncond(self, transformer: TransformerHandle, call_args: CallArgs) -> Tensor:
        """Return the prediction of a call that has no conditional rows."""
        if self._pending_pair is None:
            return (self._forecaster or self.passes).run_uncond(transformer, call_args)
        (cond, deferred_uncond), self._pending_pair = self._pending_pair, None
        uncond, *subs = deferred_uncond(transformer, call_args, cond)
        self._predictions = BranchPredictions(cond, uncond, self._resolve_subs(cond, subs))
        return uncond

    def run_speculative_subs(
        self, transformer: TransformerHandle, call_args: CallArgs
    ) -> dict[StepMasks, list[Tensor]]:
        """Return `PassRunner.known_subs` for a call that may turn out to be cond's. Its passes are not counted."""
        rollback_runner = self._runner.snapshot_state()
        masks = self._plan.masks or join_masks(group.step.masks for group in self._groups)
        subs = self._runner.run_plan(transformer, ExecutionPlan(masks), call_args)[1:] if masks else []
        rollback_runner()
        return {masks: subs}

    def validate_sample_count(self) -> None:
        """Raise if the rows of `s2_scale` do not match the batch of a cond of the current step."""
        if (sample_count := self._unmatched_sample_count) is not None:
            raise OptionError(
                f"s2_scale has {self._row_count} rows, but the transformer's batch has {sample_count} samples. Pass "
                "one row for each sample, or a single number."
            )

    def pop_predictions(self) -> BranchPredictions | None:
        """Return the evaluation's predictions if they are complete, and release the session's reference to them."""
        predictions, self._predictions = self._predictions, None
        return predictions

    def combine_predictions(self, cond: Tensor, uncond: Tensor, subs: list[Tensor], cfg_scale: float) -> Tensor:
        """Return uncond + λ·(cond − uncond) − ω·(mean(subs) − cond), with λ = `cfg_scale` and the current step's ω."""
        self._runner.check_ranks_match({"the CFG scale": float(cfg_scale)})
        kernel = COMBINE.get_kernel(cond.device, cond.dtype)
        requires_grad = cond.requires_grad or uncond.requires_grad
        self._run.combination = "pytorch" if requires_grad else kernel.name
        if kernel.fallback_reason:
            self._run.add_note(kernel.fallback_reason)
        combine = COMBINE.reference if requires_grad else COMBINE
        if not self._row_count:
            return combine(cond, uncond, subs, float(cfg_scale), self._groups[0].step.s2_scale)
        subs = list(map(upcast_to_fp32, subs))  # they include each sample's ω
        return combine(upcast_to_fp32(cond), upcast_to_fp32(uncond), subs, float(cfg_scale), 1.0).to(cond.dtype)

    def compute_correction(self, predictions: BranchPredictions) -> Tensor:
        """Return −ω·(mean(subs) − cond) in fp32 or wider, since a 16-bit sum would round a small correction away."""
        cond, subs = upcast_to_fp32(predictions.cond), list(map(upcast_to_fp32, predictions.subs))
        return self.combine_predictions(cond, cond.new_zeros(()).expand_as(cond), subs, cfg_scale=0)

    def snapshot_state(self) -> Rollback:
        """Return a function that rolls the session and its runner back to their current state."""
        attributes, groups = dict(vars(self)), [group.copy_group() for group in self._groups]
        rollback_runner = self._runner.snapshot_state()

        def rollback_session() -> None:
            vars(self).update(attributes)
            self._groups = groups
            rollback_runner()

        return rollback_session

    def reset_forecasts(self) -> None:
        if self._forecaster:
            self._forecaster.reset_history()

    @property
    def has_started(self) -> bool:
        return self.step_index is not None

    @property
    def has_masks(self) -> bool:
        """Whether the current evaluation runs sub-networks."""
        return bool(self._plan.masks)

    @property
    def is_uncond_pending(self) -> bool:
        """Whether a paired `run_cond` still needs its `run_uncond`."""
        return self._pending_pair is not None

    @property
    def is_forecasting(self) -> bool:
        return self._forecaster is not None and self._forecaster.is_forecasting

    @property
    def depends_on_branch_layout(self) -> bool:
        """Whether the current step's result depends on which branch ran as cond."""
        is_guided = any(group.step.s2_scale for group in self._groups)
        return is_guided or self._forecaster is not None or self._unmatched_sample_count is not None

    @property
    def history_key(self) -> HistoryKey | None:
        """The current evaluation's key in the forecast history, or None without forecasts."""
        return self._forecaster.history_key if self._forecaster else None

    @property
    def mask_digest(self) -> str:
        """The digest of the masks that the run would have without forecasts. Empty if it has no forecasts or masks."""
        return self._forecaster.mask_digest if self._forecaster else ""

    def _record_options(self) -> None:
        options, run = self.options, self._run
        run.s2_scale, run.s2_seed = options.s2_scale, resolve_seed(options.s2_seed, bool(options.parallel))
        if options.max_s2_scale and options.refresh_every > 1:
            run.add_approximation(
                f"The correction is computed once in {options.refresh_every} guided steps, and reused."
            )
        if options.max_s2_scale and options.drop_from:
            run.add_approximation(f"Masks leave the first {options.drop_from:.0%} of the blocks alone.")
        if self._has_step_scales and options.interval not in (Options.interval, (0, 1)):
            run.add_note(f"interval={options.interval} has no effect: s2_scale has a value for each step.")

    def _advance_schedule(
        self, transformer: TransformerHandle, call_args: CallArgs, position: StepPosition, cond_chunk: BatchChunk
    ) -> None:
        """Move to the next evaluation of the current step, or to the step at `position`."""
        sample_count = get_batch_size(call_args) // cond_chunk.chunk_count
        input_key = transformer.name, transformer.block_list_lengths, sample_count, get_latents(call_args).shape[1:]
        step_index = position.step_index
        if step_index == self.step_index:
            self._evaluation_key = self._evaluation_key[0] + 1, input_key
            return
        is_consecutive = self.step_index == step_index - 1
        # Another expert or latent shape needs its own masks, and cannot use the cached tensors.
        if not is_consecutive or input_key != self._schedule_input_key:
            self._rebuild_schedule(transformer, position, is_consecutive)
        else:
            for group in self._groups:
                group.schedule = group.schedule[1:]
        self.step_index, self._schedule_input_key, self._evaluation_key = step_index, input_key, (0, input_key)
        self._runner.recorder.add_step()
        self._unmatched_sample_count = None
        for group in self._groups:
            if not group.step.reuses_correction:
                group.cached_deltas = {}

    def _rebuild_schedule(self, transformer: TransformerHandle, position: StepPosition, is_consecutive: bool) -> None:
        options, forecaster, is_first_step = self.options, self._forecaster, not self.has_started
        if is_first_step and forecaster:
            self._select_forecast_steps(forecaster, position)
        if transformer.step_cache and len(self._groups) > 1:  # the cache's runner stores one delta
            self._groups, is_consecutive = build_sample_groups(options, merges_groups=True), False
            self._run.add_approximation("With a step cache, samples whose ω is 0 at different steps share their masks.")
        pool = get_mask_pool(transformer, options) if options.max_s2_scale else None
        step_index, step_count = position

        def build_steps(group: SampleGroup, forecast_steps: Container[int] = ()) -> list[ScheduledStep]:
            start = step_index, group.step.pool_offset if is_consecutive else None
            seed, uses_fit = self._run.s2_seed, self._uses_fitted_corrections(group)
            return build_schedule(pool, group.options, seed, step_count, *start, forecast_steps, uses_fit)

        if is_first_step and forecaster and pool:
            for group in self._groups:
                group.mask_digest = compute_mask_digest(build_steps(group))
            digests, fit = [group.mask_digest for group in self._groups], forecaster.fit
            forecaster.set_mask_digest(fit.mask_digest if fit and fit.mask_digest in digests else digests[0])
        for group in self._groups:
            group.schedule = build_steps(group, self._forecast_steps)
        steps = (step for group in self._groups for step in group.schedule)
        if is_first_step and pool and not any(step.masks and not step.is_forecast for step in steps):
            cause = "s2_scale is 0 at all" if self._has_step_scales else f"interval={options.interval} contains none of"
            self._run.add_note(f"S² is not applied: {cause} the steps that run.")
        self.reset_forecasts()

    def _select_forecast_steps(self, forecaster: Forecaster, position: StepPosition) -> None:
        first_step, end_step = position
        self.step_count = end_step - first_step
        budget = self.options.get_step_budget(self.step_count)
        computed_offsets = forecaster.select_steps(budget, first_step, self.step_count, self._get_scheduler_spec)
        self._forecast_steps = set(range(first_step, end_step)) - {first_step + offset for offset in computed_offsets}

    def _uses_fitted_corrections(self, group: SampleGroup) -> bool:
        fit = self._forecaster.fit if self._forecaster else None
        return fit is not None and fit.mask_digest == group.mask_digest

    def _resolve_subs(self, cond: Tensor, subs: list[Tensor]) -> list[Tensor]:
        """Return `BranchPredictions.subs`, from the predictions of the plan's sub-networks."""
        if not self._row_count:
            return self._apply_delta_cache(self._groups[0], cond, subs)
        group_subs = [
            (group, resolved_subs)
            for group, computed_subs in zip(self._groups, split_subs(self._groups, subs), strict=True)
            if (resolved_subs := self._apply_delta_cache(group, cond, computed_subs))
        ]
        if not group_subs or self._unmatched_sample_count is not None:
            return []
        samples_per_row = len(self._sample_sizes) // self._row_count
        return [apply_sample_scales(cond, group_subs, self.step_index or 0, self._sample_sizes, samples_per_row)]

    def _apply_delta_cache(self, group: SampleGroup, cond: Tensor, subs: list[Tensor]) -> list[Tensor]:
        """Return [cond + delta] on a step that reuses a delta. Else return `subs`, and cache their delta if needed."""
        fitted_forecaster = self._forecaster if self._uses_fitted_corrections(group) else None
        delta = fitted_forecaster.fitted_correction if fitted_forecaster else None
        if delta is None:
            delta = group.cached_deltas.get(self._evaluation_key)
        if delta is not None and group.step.s2_scale:
            return [(cond + delta).to(cond.dtype)]
        if subs and (self.options.refresh_every > 1 or self._forecaster):
            delta = group.cached_deltas[self._evaluation_key] = compute_subnetwork_delta(cond, subs)
            if fitted_forecaster:
                fitted_forecaster.store_correction(delta)
        return subs
