"""Finds the best `step_budget` for each fraction of the steps, by measuring candidates with pipeline calls."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from s2fast.calibration.forecast_fitting import ForecastFitter, Recording, Steps
from s2fast.calibration.trajectory import Trajectory
from s2fast.guidance.forecast.step_budget import SchedulerSpec, get_computed_steps
from s2fast.options import MAX_FIT_WEIGHT, ForecastFit, Placement, StepBudget

DEFAULT_STEP_FRACTIONS = 0.6, 0.45, 0.3
# One search weights all steps' errors equally. The other weights them by noise level, since later steps amplify them.
NOISE_EXPONENTS = 0, 1
# For `ForecastFitter.search_steps`, starting from evenly spaced steps and from the best steps for default forecasts.
FEEDBACK_WEIGHTS = 3, 15
MAX_FIT_STEP_COUNT = 100  # the time of the search for fitted steps grows with the fourth power of the step count


class CallResult(NamedTuple):
    """One pipeline call. `latents` is None if it returned no tensor, and `scheduler` if the sampler adds noise."""

    latents: Tensor | None
    recording: Recording
    step_count: int
    scheduler: SchedulerSpec | None
    mask_digest: str


class PipelineCall(Protocol):
    """Calls the pipeline for one prompt, with the generator in its arguments or with another one."""

    def __call__(self, step_budget: StepBudget | Placement, uses_other_noise: bool = False) -> CallResult: ...


def search_step_budgets(
    trajectory: Trajectory, fractions: Sequence[float], calls: Sequence[PipelineCall]
) -> dict[float, Placement]:
    """Return the best steps for each of `fractions`, with a fit where that increases the PSNR.

    The result is empty for a pipeline that runs several loops, has no timesteps or returns no tensor.
    """
    timestep_deltas = np.diff(trajectory.timesteps)
    has_several_loops = (timestep_deltas > 0).any() or (timestep_deltas.size and not timestep_deltas.any())
    if not fractions or has_several_loops or not trajectory.timesteps.any():
        return {}
    all_steps = tuple(range(len(trajectory.timesteps)))  # unlike 1.0, this records the steps at s2_scale=0 too
    full_runs = [call(all_steps) for call in calls]
    if any(run.latents is None for run in full_runs):
        return {}

    @cache
    def measure_psnr(steps: Steps, fit: ForecastFit | None = None) -> float:
        step_budget = Placement(steps, step_count=full_runs[0].step_count, fit=fit)
        return _compute_mean_psnr([call(step_budget) for call in calls], full_runs)

    budgets = {}
    for fraction in fractions:
        default_steps = get_computed_steps(fraction, len(all_steps))
        best_steps = max(
            default_steps,
            *(trajectory.find_best_steps(fraction, exponent) for exponent in NOISE_EXPONENTS),
            key=measure_psnr,
        )
        best_psnr, default_psnr = (round(measure_psnr(steps), 1) for steps in (best_steps, default_steps))
        budgets[fraction] = Placement(best_steps, best_psnr, default_psnr, full_runs[0].step_count)
    fittable_budgets = {fraction: x for fraction, x in budgets.items() if len(x.steps) < len(all_steps)}
    if fittable_budgets and _can_fit(full_runs, len(all_steps)):
        fit_search = FitSearch(calls, trajectory.timesteps)
        for fraction, budget in fittable_budgets.items():
            fit = fit_search.find_fit(budget)
            if fit and (fit_psnr := round(measure_psnr(budget.steps, fit), 1)) > budget.psnr:
                budgets[fraction] = replace(budget, fit=replace(fit, psnr=fit_psnr))
    return budgets


class FitSearch:
    """Fits forecasts to calls with other noise, so that the original noise is a held-out test of the fit."""

    def __init__(self, calls: Sequence[PipelineCall], timesteps: np.ndarray) -> None:
        self.calls, self.step_count = calls, len(timesteps)
        self.full_runs = self._run_calls(tuple(range(self.step_count)))
        self.fitter = ForecastFitter([run.recording for run in self.full_runs], timesteps)

    def find_fit(self, budget: Placement) -> ForecastFit | None:
        """Run each candidate with weights fitted to the full runs, and refit the best one to its resulting runs."""
        if not np.isfinite(self.fitter.gram).all():
            return None
        computed_count = len(budget.steps)
        even_steps = tuple(int(index * self.step_count / computed_count + 0.5) for index in range(computed_count))
        candidates = []
        for steps in dict.fromkeys(map(self.fitter.search_steps, (even_steps, budget.steps), FEEDBACK_WEIGHTS)):
            if steps and (fit := self._build_fit(steps)):
                runs = self._run_calls(replace(budget, fit=fit))
                candidates.append((_compute_mean_psnr(runs, self.full_runs), steps, [run.recording for run in runs]))
        return self._build_fit(*max(candidates, key=lambda candidate: candidate[0])[1:]) if candidates else None

    def _run_calls(self, step_budget: Steps | Placement) -> list[CallResult]:
        return [call(step_budget, uses_other_noise=True) for call in self.calls]

    def _build_fit(self, steps: Steps, forecast_runs: Sequence[Recording] = ()) -> ForecastFit | None:
        """Return None if a weight is out of range or not finite. The `psnr` is not measured yet."""
        scheduler, weight_tables = self.full_runs[0].scheduler, self.fitter.fit_weights(steps, forecast_runs)
        if scheduler and all(abs(x) <= MAX_FIT_WEIGHT for rows in weight_tables for row in rows for x in row):
            return ForecastFit(steps, 0.0, *scheduler, self.full_runs[0].mask_digest, *weight_tables)
        return None


def _can_fit(full_runs: Sequence[CallResult], step_count: int) -> bool:
    """Return whether the runs have the same deterministic schedule, with one recorded evaluation for each step."""
    return step_count <= MAX_FIT_STEP_COUNT and all(
        run.scheduler is not None
        and run.scheduler == full_runs[0].scheduler
        and run.step_count == len(run.recording.predictions) == step_count
        for run in full_runs
    )


def _compute_mean_psnr(runs: Sequence[CallResult], full_runs: Sequence[CallResult]) -> float:
    pairs = ((run.latents, full_run.latents) for run, full_run in zip(runs, full_runs, strict=True))
    return float(np.mean([compute_psnr(a, b) for a, b in pairs if a is not None and b is not None]))


def compute_psnr(actual: Tensor, reference: Tensor, peak: float | None = None) -> float:
    """Return the mean PSNR over dim 0, in dB from 0 to 100. The default `peak` is each reference sample's range."""
    actual, reference = (x.flatten(1).cpu().double() for x in (actual, reference))
    peaks = reference.amax(1) - reference.amin(1) if peak is None else torch.tensor(peak)
    relative_errors = ((actual - reference).square().mean(1) / peaks.square()).nan_to_num(math.inf)
    return float((-10 * relative_errors.clamp(1e-10, 1).log10()).mean())
