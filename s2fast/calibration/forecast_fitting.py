"""Fits forecast weights to recorded runs by least squares, and searches for the steps that suit those weights.

A sampler adds up the predictions, each times its step size, so a run's *drift* from the full run is the same sum over
its prediction errors. Each forecast is fitted to the full run's prediction plus the term that cancels the drift so far.

Vectors are stored as coefficients over the recorded tensors, so only the Gram matrix of those is needed.
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from s2fast.guidance.forecast.extrapolation import DEFAULT_HISTORY_LENGTH, compute_default_weights
from s2fast.options import MAX_FIT_HISTORY, ForecastWeights

type Steps = tuple[int, ...]  # the indices of the computed steps

RIDGE_PENALTY = 1e-5  # toward the default weights, as a fraction of each input's squared norm
DRIFT_DAMPING = 0.02  # times the squared mean step size; keeps a very short step from canceling a large drift
SHIFTED_RUN_LENGTHS = 1, 2, 3  # numbers of consecutive computed steps that one move of the search shifts
MAX_SEARCH_MOVES = 30


@dataclass
class Recording:
    """Sampled values of the scheduler's input at each model evaluation of one call, as fp32 on the CPU.

    Attributes:
        predictions: Without the S² correction.
        corrections: What S² adds to each prediction.
        history_keys: The forecast history is reset where this changes, as for another transformer.
    """

    predictions: list[Tensor] = field(default_factory=list)
    corrections: list[Tensor] = field(default_factory=list)
    history_keys: list[Hashable] = field(default_factory=list)


def compute_gram(*recordings: Recording) -> np.ndarray:
    """Return the inner products of the rows: each recording's predictions, followed by its corrections."""
    rows = torch.stack([x for recording in recordings for x in (*recording.predictions, *recording.corrections)])
    return (rows.double() @ rows.double().T).numpy()


class ForecastFitter:
    """Fits forecasts to full runs of the same steps, such as one for each prompt."""

    def __init__(self, full_runs: Sequence[Recording], timesteps: np.ndarray) -> None:
        self.full_runs, self.step_count = full_runs, len(timesteps)
        self.gram = np.sum([compute_gram(run) for run in full_runs], axis=0)
        self.noise_levels = np.append(timesteps / timesteps.max(), 0)
        self.step_sizes = -np.diff(self.noise_levels)
        keys = full_runs[0].history_keys
        resets = [step for step in range(1, self.step_count) if keys[step] != keys[step - 1]]
        self.history_starts = np.maximum.accumulate([step * (step in resets) for step in range(self.step_count)])
        # `Forecaster` computes two steps after a reset, whatever the budget.
        self.required_steps = {0, *resets, *(step + 1 for step in resets if step + 1 < self.step_count)}

    def fit_weights(
        self, steps: Steps, forecast_runs: Sequence[Recording] = ()
    ) -> tuple[ForecastWeights, ForecastWeights]:
        """Return the weights of the predictions and of the corrections, for a run that computes `steps`.

        The inputs of each forecast come from `forecast_runs`, which computed those steps, or else from the full runs.
        """
        count, gram, offset = self.step_count, self.gram, 0
        if forecast_runs:
            pairs = zip(self.full_runs, forecast_runs, strict=True)
            gram, offset = np.sum([compute_gram(*pair) for pair in pairs], axis=0), 2 * count
        # Separate regressions keep both sets of weights independent of ω.
        return self._fit_term(gram, steps, offset, False), self._fit_term(gram, steps, offset, True)

    def _fit_term(self, gram: np.ndarray, steps: Steps, input_offset: int, is_correction: bool) -> ForecastWeights:
        """Return the weights of one term. The rows of the forecasts' inputs start at `input_offset` in `gram`."""
        basis, drift, rows = np.eye(len(gram)), np.zeros(len(gram)), list[tuple[float, ...]]()
        damping = DRIFT_DAMPING * self.step_sizes.mean() ** 2
        for step, step_size in enumerate(self.step_sizes):
            first_row = self.step_count * is_correction
            expected, row = basis[first_row + step], np.zeros(0)
            history = [x for x in steps if self.history_starts[step] <= x < step][-MAX_FIT_HISTORY:]
            indices = input_offset + first_row + np.array(history, dtype=int)
            is_nonzero = gram[indices, indices] > 0  # an unguided step has no correction
            if step in steps:
                actual = basis[input_offset + first_row + step]
            elif is_correction and not (is_nonzero.any() and expected @ gram @ expected):
                actual = np.zeros(len(gram))
            else:
                default = [1.0] if is_correction else compute_default_weights(history[-DEFAULT_HISTORY_LENGTH:], step)
                row = np.pad(default, (len(history) - len(default), 0)) * is_nonzero
                target = expected + drift * step_size / (step_size**2 + damping)
                row += _solve_ridge(gram[np.ix_(indices, indices)], gram[indices] @ (target - row @ basis[indices]))
                row = row.round(6)
                actual = row @ basis[indices]
            drift += step_size * (expected - actual)
            rows.append(tuple(row.tolist()))
        return tuple(rows)

    def search_steps(self, initial_steps: Steps, feedback_weight: float) -> Steps | None:
        """Return a local minimum of the drift with as many steps, or None if those are fewer than the required ones.

        `feedback_weight` weighs the drift of the model's inputs, which alters its predictions, against the final drift.
        """
        if len(initial_steps) < len(self.required_steps):
            return None
        optional_steps = set(initial_steps) - self.required_steps
        for step in sorted(self.required_steps.difference(initial_steps)):
            optional_steps.remove(min(sorted(optional_steps), key=lambda x: abs(x - step)))
        steps = tuple(sorted(self.required_steps | optional_steps))
        for _ in range(MAX_SEARCH_MOVES):
            candidates = [steps, *self._list_neighbors(steps)]
            if not (best_index := int(self._estimate_costs(np.array(candidates), feedback_weight).argmin())):
                break
            steps = candidates[best_index]
        return steps

    def _list_neighbors(self, steps: Steps) -> list[Steps]:
        shifted = {
            (*steps[:start], *(x + shift for x in steps[start : start + length]), *steps[start + length :])
            for start in range(1, len(steps))
            for length in (*SHIFTED_RUN_LENGTHS, len(steps))
            for shift in (-1, 1)
        }
        return sorted(
            x for x in shifted if len(set(x)) == len(x) and x[-1] < self.step_count and self.required_steps <= set(x)
        )

    def _estimate_costs(self, candidates: np.ndarray, feedback_weight: float) -> np.ndarray:
        """Return a cost for each row of `candidates`, from one regression for all the forecasts of a gap."""
        count, gram, batch = self.step_count, np.pad(self.gram, (0, 1)), np.arange(len(candidates))[:, None]
        basis = np.eye(len(gram))  # its last vector is zero in `gram`, and replaces inputs from before a reset
        increments = self.step_sizes[:, None] * (basis[:count] + basis[count : 2 * count])
        positions = np.cumsum(np.pad(increments, ((1, 0), (0, 0))), axis=0)
        bounds = np.pad(candidates, ((0, 0), (0, 1)), constant_values=count)
        drift, costs = np.zeros((len(candidates), len(gram))), np.zeros(len(candidates))
        squared_drift = np.zeros(len(candidates))
        for index in range(candidates.shape[1]):
            start, stop = bounds[:, index], bounds[:, index + 1]
            levels = self.noise_levels[start]
            costs += feedback_weight * squared_drift * levels**2 * (levels - self.noise_levels[stop])
            history = candidates[:, max(index + 1 - MAX_FIT_HISTORY, 0) : index + 1]
            is_usable = (history >= self.history_starts[start, None]) & (stop > start + 1)[:, None]
            inputs = np.where(np.tile(is_usable, 2), np.hstack([history, history + count]), len(gram) - 1)
            drift += positions[stop] - positions[start + 1]
            products = drift @ gram
            drift[batch, inputs] -= _solve_ridge(gram[inputs[:, :, None], inputs[:, None]], products[batch, inputs])
            squared_drift = (drift @ gram * drift).sum(1)
        return costs + squared_drift


def _solve_ridge(gram: np.ndarray, products: np.ndarray) -> np.ndarray:
    """Solve batched normal equations of shapes (..., n, n) and (..., n). An input of norm 0 gets weight 0."""
    diagonal = np.diagonal(gram, axis1=-2, axis2=-1)
    penalty = np.where(diagonal > 0, RIDGE_PENALTY * diagonal, 1)[..., None] * np.eye(gram.shape[-1])
    return np.linalg.solve(gram + penalty, products[..., None])[..., 0]
