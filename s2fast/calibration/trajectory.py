"""Searches for the computed steps that suit default forecasts, without calling the transformer.

A forecast is a linear combination of earlier predictions, so the inner products of one recorded run's predictions give
the error of any forecast.
"""

from bisect import bisect
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, partial

import numpy as np
import torch
from torch import Tensor

from s2fast.calibration.forecast_fitting import Steps
from s2fast.guidance.forecast.extrapolation import DEFAULT_HISTORY_LENGTH, compute_default_weights
from s2fast.guidance.forecast.step_budget import count_computed_steps

MAX_GAP_RATIO = 3  # the largest gap between computed steps that is searched, as a multiple of the mean gap
ERROR_CORRELATION = 0.01  # the extent to which errors at opposite ends of the schedule are assumed to cancel
REFINEMENT_PASS_COUNT = 4
MAX_REFINEMENT_SHIFT = 2


@dataclass(frozen=True)
class Trajectory:
    """The predictions of a run that computes every step. The trajectories of several prompts can be added.

    Attributes:
        gram: (step_count, step_count), the inner products of the predictions.
        timesteps: (step_count,)
    """

    gram: np.ndarray
    timesteps: np.ndarray

    @classmethod
    def from_predictions(cls, predictions: Sequence[Tensor], timesteps: Sequence[float]) -> "Trajectory":
        values = torch.stack(list(predictions)).double()
        return cls((values @ values.T).numpy(), np.array(timesteps))

    def __add__(self, other: "Trajectory") -> "Trajectory":
        return Trajectory(self.gram + other.gram, self.timesteps)

    def find_best_steps(self, fraction: float, noise_exponent: float) -> Steps:
        """Return the `fraction` of the steps to compute. An error is weighted by noise_level ** `noise_exponent`."""
        search = _StepSearch(self, noise_exponent)
        return search.refine_steps(search.find_initial_steps(count_computed_steps(fraction, len(self.timesteps))))


class _StepSearch:
    """Minimizes the squared distance by which the forecasts move the final latents."""

    def __init__(self, trajectory: Trajectory, noise_exponent: float) -> None:
        noise_levels = trajectory.timesteps / trajectory.timesteps.max()
        self.gram, self.step_count = trajectory.gram, len(noise_levels)
        self.error_scales = np.abs(np.diff(noise_levels, append=0)) * noise_levels**noise_exponent
        self.correlations = ERROR_CORRELATION ** np.abs(noise_levels[:, None] - noise_levels)
        self.compute_weights = cache(compute_default_weights)

    def find_initial_steps(self, computed_count: int) -> Steps:
        """Return the best steps if the gaps' errors were independent, by dynamic programming on the last two steps."""
        paths: dict[Steps, tuple[float, Steps]] = {(): (0.0, (0,))}
        compute_cost, max_gap = cache(self._compute_cost), MAX_GAP_RATIO * self.step_count // computed_count

        def compute_gap_cost(path: Steps, stop: int) -> float:
            return compute_cost(path[-DEFAULT_HISTORY_LENGTH:], path[-1], stop)

        for remaining_count in range(computed_count - 1, 0, -1):
            extended_paths: dict[Steps, tuple[float, Steps]] = {}
            for cost, path in paths.values():
                for step in range(path[-1] + 1, min(path[-1] + max_gap, self.step_count - remaining_count) + 1):
                    candidate = cost + compute_gap_cost(path, step), (*path, step)
                    extended_paths[path[-1], step] = min(candidate, extended_paths.get((path[-1], step), candidate))
            paths = extended_paths
        return min((cost + compute_gap_cost(path, self.step_count), path) for cost, path in paths.values())[1]

    def refine_steps(self, steps: Steps) -> Steps:
        """Return `steps` after moving one step at a time, so that the errors of different gaps cancel."""
        compute_cost = cache(partial(self._compute_cost, start=0, stop=self.step_count))
        for index in [*range(1, len(steps))] * REFINEMENT_PASS_COUNT:
            start, stop = steps[index] - MAX_REFINEMENT_SHIFT, steps[index] + MAX_REFINEMENT_SHIFT + 1
            targets = [step for step in range(max(start, 1), min(stop, self.step_count)) if step not in steps]
            neighbors = (tuple(sorted((*steps[:index], target, *steps[index + 1 :]))) for target in targets)
            steps = min([steps, *neighbors], key=compute_cost)
        return steps

    def _compute_cost(self, steps: Steps, start: int, stop: int) -> float:
        """Return the cost of the forecasts in `range(start, stop)` if `steps` are computed."""
        forecast_steps, offset = [step for step in range(start, stop) if step not in steps], steps[0]
        errors = np.zeros((len(forecast_steps), stop - offset))  # coefficients over the recorded predictions
        for error, step in zip(errors, forecast_steps, strict=True):
            history = steps[: bisect(steps, step)][-DEFAULT_HISTORY_LENGTH:]
            coefficients = np.array([*self.compute_weights(history, step), -1])
            error[np.array((*history, step)) - offset] = self.error_scales[step] * coefficients
        error_gram = errors @ self.gram[offset:stop, offset:stop] @ errors.T
        return float((error_gram * self.correlations[np.ix_(forecast_steps, forecast_steps)]).sum())
