"""Decides at each step whether a forecast replaces the transformer, and stores the predictions that forecasts need."""

from collections.abc import Callable, Hashable
from typing import NamedTuple

import torch
from torch import Tensor

from s2fast.errors import UnsupportedError
from s2fast.guidance.forecast.change_detection import InputChangeDetector
from s2fast.guidance.forecast.extrapolation import (
    DEFAULT_HISTORY_LENGTH,
    DenoisingCoefficients,
    NoisyLatents,
    StepPredictions,
    compute_weighted_sum,
    extrapolate_predictions,
)
from s2fast.guidance.forecast.latent_changes import LatentJumpDetector
from s2fast.guidance.forecast.step_budget import SchedulerSpec, get_computed_steps, get_fit_mismatch
from s2fast.options import MAX_FIT_HISTORY, ForecastFit, Placement, StepBudget
from s2fast.runtime.plan import ExecutionPlan
from s2fast.runtime.runner import DeferredUncond, Runner
from s2fast.runtime.transformer import TransformerHandle
from s2fast.utils.call_args import CallArgs, get_control_flow_key, get_latents

# The cosine similarity of the first two updates of the latents is near 1, unless the sampler adds noise.
MIN_UPDATE_COSINE = 0.25

# (step index, evaluation index) -> coefficients, or None if the sampler adds no noise
type DenoisingGetter = Callable[[int, int], DenoisingCoefficients | None]
type SchedulerSpecGetter = Callable[[], SchedulerSpec | None]  # returns None if the sampler adds noise


class HistoryKey(NamedTuple):
    """Identifies the evaluations, one in each step, whose predictions form one history.

    Attributes:
        evaluation_index: The position in the step, such as 1 for Heun's second evaluation or for the second tile.
        input_key: The transformer and the shape of its latents.
        layout_key: How the branches are distributed over the transformer calls.
    """

    evaluation_index: int
    input_key: Hashable
    layout_key: Hashable


class Forecaster(Runner):
    """Wraps `runner`: it returns forecasts on forecast steps, and stores copies of the predictions on other steps.

    Each history has the last 3 computed steps, or with fitted weights the last 5 and their fp32 corrections, on the
    model's device.

    Args:
        assume_static_inputs: Whether no user code runs between the steps, so that change detection can be skipped.
        get_denoising: None if the sampler is unknown. The first latents must then show that it adds no noise.
        has_custom_loop: Whether the loop can change the latents unobserved. Each step then waits for the device.
    """

    def __init__(
        self, runner: Runner, assume_static_inputs: bool, get_denoising: DenoisingGetter | None, has_custom_loop: bool
    ) -> None:
        super().__init__(runner.recorder)
        self.runner, self.get_denoising = runner, get_denoising
        self.change_detector = None if assume_static_inputs else InputChangeDetector()
        self.jump_detector = LatentJumpDetector() if has_custom_loop else None
        self.histories: dict[HistoryKey, list[StepPredictions]] = {}
        self.computed_steps: set[int] = set()
        self.control_flow_keys: dict[Hashable, Hashable] = {}  # for each unconditional call of each history
        self.initial_latents: list[Tensor] | None = None if get_denoising else []  # None if no check is pending

        self.fit: ForecastFit | None = None  # while it applies
        self.first_step = 0  # the schedule's index of the fit's step 0
        self.mask_digest = ""  # of the call's schedule without forecasts; empty if no step has masks

        # The state of the current evaluation.
        self.history_key = HistoryKey(0, None, None)
        self.current = StepPredictions(0, [], None, [])
        self.is_forecasting = False
        self.pending_forecasts: list[Tensor] = []  # one for each remaining transformer call
        self.fitted_correction: Tensor | None = None
        self.uncond_call_count = 0

    def select_steps(
        self,
        budget: StepBudget | Placement,
        first_step: int,
        step_count: int,
        get_scheduler_spec: SchedulerSpecGetter | None,
    ) -> tuple[int, ...]:
        """Return the computed steps of a call that runs `step_count` steps, and enable the fit if it applies."""
        self.fit, self.first_step = None, first_step
        if not isinstance(budget, Placement):
            return get_computed_steps(budget, step_count)
        # The caller validates `step_count` later, since it can still be an estimate here.
        if budget.fit is None or step_count != budget.step_count:
            return budget.steps
        if get_scheduler_spec is None:
            self._disable_fit("only a compiled pipeline can verify the scheduler")
        elif reason := get_fit_mismatch(budget.fit, get_scheduler_spec()):
            self._disable_fit(reason)
        else:
            self.fit = budget.fit
        return (self.fit or budget).steps

    def set_mask_digest(self, mask_digest: str) -> None:
        self.mask_digest = mask_digest
        if self.fit and not self.uses_fitted_corrections:
            self.record.add_note(
                "Forecasts reuse the last correction, since step_budget's correction weights were fitted for other "
                "masks, as with another s2_seed, protect or preset."
            )

    @property
    def uses_fitted_corrections(self) -> bool:
        return self.fit is not None and self.fit.mask_digest == self.mask_digest

    def prepare_step(
        self,
        transformer: TransformerHandle,
        call_args: CallArgs,
        history_key: HistoryKey,
        step_index: int,
        should_forecast: bool,
    ) -> bool:
        """Begin an evaluation, and return whether it is a forecast. That needs `should_forecast` and enough history."""
        if any(key[:2] == history_key[:2] and key != history_key for key in self.histories):
            self.reset_history()  # only `layout_key` differs, as when CFG is enabled or disabled
        latents = get_latents(call_args)
        coefficients = self.get_denoising and self.get_denoising(step_index, history_key.evaluation_index)
        if history_key.evaluation_index == 0:
            self._check_sampler_is_deterministic(latents)
        noisy_latents = NoisyLatents(coefficients, latents.clone()) if coefficients else None
        self.history_key, self.current = history_key, StepPredictions(step_index, [], noisy_latents, [])
        self.pending_forecasts, self.fitted_correction, self.uncond_call_count = [], None, 0
        self._reset_on_change(history_key, transformer, call_args, check_weights=True)
        if self.jump_detector and self.jump_detector.detect_jump(history_key, step_index, latents, bool(coefficients)):
            self.reset_history()
        history = self._prune_history()
        # One prediction is repeated only if the budget has computed no other step so far.
        min_history_length = 1 if len(self.computed_steps) == 1 else 2
        if should_forecast and len(history) >= min_history_length:
            self.pending_forecasts = self._compute_forecasts(history)
            self.recorder.mark_forecast_step()
        elif should_forecast:
            self.record.add_note(
                "Steps beyond step_budget were computed, since the model or its arguments had changed."
            )
        self.is_forecasting = bool(self.pending_forecasts)
        return self.is_forecasting

    def reset_history(self) -> None:
        self.histories = {}
        if self.jump_detector:
            self.jump_detector.discard_updates()

    def store_correction(self, correction: Tensor) -> None:
        if self.uses_fitted_corrections:
            self.current.corrections[:] = [correction]

    def run_plan(self, transformer: TransformerHandle, plan: ExecutionPlan, call_args: CallArgs) -> list[Tensor]:
        if self.pending_forecasts:
            self.recorder.add_block_evaluations(cfg_count=plan.count_full_evaluations(len(transformer.blocks)))
            return [self.pending_forecasts.pop(0)]
        predictions = self.runner.run_plan(transformer, plan, call_args)
        self._store_predictions(predictions[0])
        return predictions

    def run_pair(
        self, transformer: TransformerHandle, plan: ExecutionPlan, call_args: CallArgs
    ) -> tuple[Tensor, DeferredUncond]:
        def forecast_uncond(transformer: TransformerHandle, uncond_args: CallArgs, _: Tensor) -> list[Tensor]:
            return [self.run_uncond(transformer, uncond_args)]

        def compute_uncond(transformer: TransformerHandle, uncond_args: CallArgs, loop_cond: Tensor) -> list[Tensor]:
            self._reset_on_change((self.history_key, 1), transformer, uncond_args)
            uncond, *subs = deferred_uncond(transformer, uncond_args, loop_cond)
            self._store_predictions(loop_cond, uncond)
            return [uncond, *subs]

        if self.pending_forecasts:
            return self.run_plan(transformer, plan, call_args)[0], forecast_uncond
        cond, deferred_uncond = self.runner.run_pair(transformer, plan, call_args)
        return cond, compute_uncond

    def run_uncond(self, transformer: TransformerHandle, call_args: CallArgs) -> Tensor:
        self.uncond_call_count += 1
        call_key, control_flow_key = (self.history_key, self.uncond_call_count), get_control_flow_key(call_args)
        if self.control_flow_keys.get(call_key, control_flow_key) != control_flow_key:
            self.reset_history()
            self.pending_forecasts = []
        self.control_flow_keys[call_key] = control_flow_key
        has_changed = self._reset_on_change(call_key, transformer, call_args)
        if self.pending_forecasts and not has_changed:
            return self.run_plan(transformer, ExecutionPlan(), call_args)[0]
        del self.pending_forecasts[:1]
        prediction = self.runner.run_uncond(transformer, call_args)
        self._store_predictions(prediction)
        return prediction

    def _prune_history(self) -> list[StepPredictions]:
        """Remove the entries of the current history that a forecast of this step cannot use, and return the rest."""
        # A step that was rolled back runs again, and has an entry already.
        history = [x for x in self.histories.get(self.history_key, []) if x.step_index < self.current.step_index]
        if len({tuple(prediction.shape for prediction in entry.predictions) for entry in history}) > 1:
            history = history[-1:]  # a transformer call was added to the evaluation, or removed from it
        self.histories[self.history_key] = history
        return history

    def _compute_forecasts(self, history: list[StepPredictions]) -> list[Tensor]:
        """Return a forecast for each transformer call of the evaluation, and set `fitted_correction`."""
        if self.fit is None:
            return extrapolate_predictions(history, self.current)
        fit_step = self.current.step_index - self.first_step
        prediction_weights = self.fit.prediction_weights[fit_step]
        inputs = history[-len(prediction_weights) :]
        expected_steps = [x + self.first_step for x in self.fit.steps if x < fit_step][-len(prediction_weights) :]
        if [entry.step_index for entry in inputs] != expected_steps:
            # Later weights would cancel errors that this call no longer has, so the fit stays disabled.
            self._disable_fit(f"the forecast history was reset before step {fit_step}")
            return extrapolate_predictions(history, self.current)
        self.record.add_approximation("Forecasts use the weights that calibrate has fitted.")
        weighted_entries = zip(self.fit.correction_weights[fit_step], inputs, strict=False)
        terms = [(weight, entry) for weight, entry in weighted_entries if weight]
        if terms and all(entry.corrections for _, entry in terms):
            weights, corrections = zip(*((weight, entry.corrections[0]) for weight, entry in terms), strict=True)
            self.fitted_correction = compute_weighted_sum(weights, corrections)
        return extrapolate_predictions(history, self.current, prediction_weights)

    def _disable_fit(self, reason: str) -> None:
        self.fit = None
        self.record.add_note(f"Forecasts use the default weights instead of step_budget's fitted ones: {reason}.")

    def _store_predictions(self, *predictions: Tensor) -> None:
        if self.is_forecasting:
            return
        self.current.predictions.extend(prediction.clone() for prediction in predictions)
        earlier_entries = [entry for entry in self.histories.get(self.history_key, ()) if entry is not self.current]
        max_length = MAX_FIT_HISTORY if self.fit else DEFAULT_HISTORY_LENGTH
        self.histories[self.history_key] = [*earlier_entries, self.current][-max_length:]
        self.computed_steps.add(self.current.step_index)

    def _reset_on_change(
        self, call_key: Hashable, transformer: TransformerHandle, call_args: CallArgs, check_weights: bool = False
    ) -> bool:
        """Reset the history if the call's arguments or the weights have changed, and return whether they have."""
        detector = self.change_detector
        if has_changed := detector is not None and detector.detect_change(
            call_key, transformer, call_args, check_weights
        ):
            self.reset_history()
        return has_changed

    def _check_sampler_is_deterministic(self, latents: Tensor) -> None:
        """Collect the first three latents of one shape, and raise if their two updates are nearly uncorrelated."""
        if (collected := self.initial_latents) is None:
            return
        collected[:] = [*(x for x in collected if x.shape == latents.shape), latents.to(torch.float32, copy=True)]
        if len(collected) == 3:
            self.initial_latents = None
            first_update, second_update = collected[1] - collected[0], collected[2] - collected[1]
            if (first_update * second_update).sum() < MIN_UPDATE_COSINE * first_update.norm() * second_update.norm():
                raise UnsupportedError(
                    "The sampler adds noise at each step, and step_budget supports that only in a compiled pipeline. "
                    "Pass step_budget=1, and use fewer steps."
                )
