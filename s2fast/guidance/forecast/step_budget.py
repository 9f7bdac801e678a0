"""Selects the steps of a `step_budget` that run the transformer, and checks that fitted weights apply."""

import math
from itertools import accumulate
from typing import NamedTuple

from s2fast.errors import OptionError
from s2fast.options import ForecastFit, StepBudget

# The fraction of the steps that are all computed at the start, where a large model decides the composition.
INITIAL_STEP_FRACTION = 0.1
# The first gap after those steps. It is smaller if the budget is so large that the later gaps could not grow from it.
MAX_FIRST_GAP = 2
TIMESTEP_TOLERANCE = 1e-4  # as a fraction of the largest timestep


class SchedulerSpec(NamedTuple):
    """The scheduler's properties that fitted weights depend on. `name` has its class name and solver settings."""

    name: str
    timesteps: tuple[float, ...]


def get_fit_mismatch(fit: ForecastFit, actual: SchedulerSpec | None) -> str | None:
    """Return why `fit` does not apply to the scheduler, or None if it does."""
    if actual is None:
        return "the sampler adds noise"
    if actual.name != fit.scheduler:
        return f"they were fitted for {fit.scheduler}, but the scheduler is {actual.name}"
    tolerance = TIMESTEP_TOLERANCE * max(actual.timesteps)
    pairs = zip(actual.timesteps, fit.timesteps, strict=False)
    if len(actual.timesteps) != len(fit.timesteps) or not all(math.isclose(a, b, abs_tol=tolerance) for a, b in pairs):
        return "they were fitted for other timesteps, as with another shift or image size"
    return None


def get_computed_steps(budget: StepBudget, step_count: int) -> tuple[int, ...]:
    """Return the indices of the steps that run the transformer.

    For a fraction they follow published methods, and are not tuned to a model. `INITIAL_STEP_FRACTION` of the steps are
    computed first: at least 2, but at most half of the budget. The later gaps grow linearly.
    """
    if isinstance(budget, tuple):
        if budget[-1] >= step_count:
            raise OptionError(
                f"step_budget contains step {budget[-1]}, but this call's steps are 0 to {step_count - 1}. Pass a "
                "fraction, such as step_budget=0.5."
            )
        return budget
    computed_count = count_computed_steps(budget, step_count)
    initial_count = min(max(2, round(INITIAL_STEP_FRACTION * step_count)), math.ceil(computed_count / 2))
    gap_count = computed_count - initial_count + 1  # the last gap ends at `step_count`
    mean_gap = (step_count - initial_count + 1) / gap_count
    first_gap = min(MAX_FIRST_GAP, (1 + 2 * mean_gap) / 3)
    gaps = (first_gap + 2 * (mean_gap - first_gap) * i / (gap_count - 1) for i in range(gap_count - 1))
    return (*range(initial_count), *(initial_count - 1 + int(distance + 0.5) for distance in accumulate(gaps)))


def count_computed_steps(fraction: float, step_count: int) -> int:
    return max(1, round(fraction * step_count))
