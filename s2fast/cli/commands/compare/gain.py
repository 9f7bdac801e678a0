"""The paired score difference between two settings, and its confidence interval."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from s2fast.cli.commands.compare.grid import Setting

SIGNIFICANCE_LEVEL = 0.05


class VarianceComponent(NamedTuple):
    """The variance of the mean gain, estimated from the means over one factor: prompts or seeds."""

    variance: float
    degrees_of_freedom: int


@dataclass(frozen=True)
class ScoreGain:
    """The mean paired difference between two settings' scores. `components` is empty for a single pair."""

    mean: float
    components: tuple[VarianceComponent, ...]
    prompt_count: int
    seed_count: int

    @property
    def sample_count(self) -> int:
        """The number of prompts, or of seeds if there is one prompt."""
        return self.prompt_count if self.prompt_count > 1 else self.seed_count

    def compute_interval(self, comparison_count: int = 1) -> tuple[float, float] | None:
        """Return the two-sided interval, or None for a single pair.

        Each component has its own Student's t quantile, as in Banerjee's interval. Welch-Satterthwaite degrees of
        freedom would give too little coverage with few seeds, since they rise when that variance is underestimated.
        With the Bonferroni correction for `comparison_count` gains, it also holds for one that was selected from them.
        """
        from scipy.special import stdtrit

        if not self.components:
            return None
        probability = 1 - SIGNIFICANCE_LEVEL / comparison_count / 2
        margin = math.sqrt(sum(stdtrit(x.degrees_of_freedom, probability) ** 2 * x.variance for x in self.components))
        return self.mean - margin, self.mean + margin

    def is_significant(self, comparison_count: int) -> bool:
        interval = self.compute_interval(comparison_count)
        return interval is not None and interval[0] > 0

    def format_text(self, comparison_count: int = 1) -> str:
        interval = self.compute_interval(comparison_count)
        return f"{self.mean:+.3g}" + (f" ({interval[0]:+.3g} to {interval[1]:+.3g})" if interval else "")


def compute_gain(setting: Setting, baseline: Setting) -> ScoreGain:
    """Return the gain of `setting` over `baseline`, with prompts and seeds as crossed random effects.

    All prompts of a seed have the same noise and the same mask order, so they are not independent samples. The
    variance is the sum of those over prompt means and over seed means. With one prompt or one seed, the interval is
    that of the paired t-test.
    """
    by_prompt: dict[str, dict[int, float]] = {}  # a repeated prompt counts once
    for cell, baseline_cell in zip(setting.cells, baseline.cells, strict=True):
        assert cell.score is not None and baseline_cell.score is not None
        by_prompt.setdefault(cell.record["prompt"], {})[cell.record["seed"]] = cell.score - baseline_cell.score
    differences = np.array([list(by_seed.values()) for by_seed in by_prompt.values()])  # (prompts, seeds)
    factor_means = [means for means in (differences.mean(1), differences.mean(0)) if len(means) > 1]
    components = tuple(VarianceComponent(float(x.var(ddof=1)) / len(x), len(x) - 1) for x in factor_means)
    prompt_count, seed_count = differences.shape
    return ScoreGain(float(differences.mean()), components, prompt_count, seed_count)
