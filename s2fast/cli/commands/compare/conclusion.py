"""Decides whether S² helped in a complete grid, and states the limits of that result."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from s2fast.cli.commands.compare.gain import ScoreGain, compute_gain
from s2fast.cli.commands.compare.grid import CFG_AXES, STEPS_AXIS, Grid, Setting, get_axis_flag
from s2fast.cli.flags import format_flag, format_value

# The range of a stock setting's time, relative to an S² setting's, that counts as equal. It favors the stock pipeline.
MIN_EQUAL_TIME_RATIO, MAX_EQUAL_TIME_RATIO = 0.95, 1.25
MIN_SAMPLE_COUNT = 4  # of prompts and of seeds; below it, Student's t quantile dominates an interval


@dataclass(frozen=True)
class Conclusion:
    """The result of a comparison.

    Attributes:
        text: Whether S² helped.
        notes: The comparisons at equal time, and what the grid did not measure.
        best_setting: The top-scoring S² setting, or None unless some gain is significant.
        chosen_setting: `best_setting`, or else the top-scoring stock setting. None if no gain could be tested.
    """

    text: str
    notes: Sequence[str] = ()
    best_setting: Setting | None = None
    chosen_setting: Setting | None = None

    def format_text(self) -> str:
        return "\n".join([self.text, *(f"- {note}" for note in self.notes)])


def compute_conclusion(grid: Grid) -> Conclusion:
    """Compare the S² settings of `grid` with its top-scoring stock setting."""
    if not grid.scorer_name:
        return Conclusion("No result was scored. Inspect the page, or add --scorer to the same command.")
    if unscored_count := sum(cell.score is None for cell in grid.cells):
        remedy = f"Add {format_flag('--scorer', grid.scorer_name)} to the same command."
        return Conclusion(f"No score for {unscored_count} of the {len(grid.cells)} results. {remedy}")
    ranked_settings = sorted(grid.settings, key=lambda setting: -setting.mean_score)
    stock_settings = [setting for setting in ranked_settings if setting.options is None]
    s2_settings = [setting for setting in ranked_settings if setting.options and setting.options.max_s2_scale]
    if not s2_settings:
        return Conclusion("No setting runs S². Add a value above 0 to --s2-scale.")
    baseline, top, comparison_count = stock_settings[0], s2_settings[0], len(s2_settings)
    gain = compute_gain(top, baseline)
    if gain.compute_interval() is None:
        return Conclusion("One prompt with one seed cannot show whether S² helps. Add more prompts and seeds.")

    baseline_name = f"“{baseline.label}”" + (", the best stock setting in the grid" if len(stock_settings) > 1 else "")
    gain_text = f"{gain.format_text(comparison_count)} over {baseline_name}"
    notes = [
        *_describe_selection_bias(comparison_count),
        *_describe_equal_time_gains(s2_settings, stock_settings),
        *_describe_grid_edges(grid, top, baseline),
        *_describe_small_samples(gain),
        *_describe_constant_factors(top, gain),
    ]
    significant = next((x for x in s2_settings if compute_gain(x, baseline).is_significant(comparison_count)), None)
    if significant:
        text = f"Best: {top.flags}. It gains {gain_text}."
        if significant is not top:
            text += f" That gain is not significant, but the smaller gain of “{significant.label}” is."
        return Conclusion(text, notes, best_setting=top, chosen_setting=top)
    if gain.mean <= 0:
        text = f"S² did not help in this grid. Its best setting, “{top.label}”, gains {gain_text}."
    else:
        text = (
            f"S² did not help beyond chance, so far. “{top.label}” gains {gain_text}. "
            "More prompts and seeds would narrow the interval."
        )
    return Conclusion(text, notes, chosen_setting=baseline)


def _describe_selection_bias(comparison_count: int) -> Iterator[str]:
    if comparison_count > 1:
        yield (
            f"The best of {comparison_count} S² settings was selected on the same results, so its mean is optimistic. "
            "The intervals in this conclusion are widened for that."
        )


def _describe_equal_time_gains(s2_settings: Sequence[Setting], stock_settings: Sequence[Setting]) -> Iterator[str]:
    """Yield a comparison for each of several step counts, if the grid has one. Both lists are ranked by score."""
    step_counts = sorted({setting.axis_values.get(STEPS_AXIS, 0) for setting in s2_settings})
    top, baseline, has_comparison = s2_settings[0], stock_settings[0], False
    for step_count in step_counts if len(step_counts) > 1 else ():
        candidates = (setting for setting in s2_settings if setting.axis_values[STEPS_AXIS] == step_count)
        for setting in candidates:
            if stock := _find_equal_time_baseline(setting, stock_settings):
                has_comparison = True
                yield (
                    f"At equal time, “{setting.label}” ({setting.median_seconds:.3g} s) gains "
                    f"{compute_gain(setting, stock).format_text(len(s2_settings))} over “{stock.label}” "
                    f"({stock.median_seconds:.3g} s), the best stock setting within about that time."
                )
                break
    is_slower = baseline.median_seconds < MIN_EQUAL_TIME_RATIO * top.median_seconds
    if is_slower and not has_comparison and (baseline_step_count := baseline.arguments.get(STEPS_AXIS)):
        time_ratio = top.median_seconds / baseline.median_seconds
        step_count = math.ceil(baseline_step_count * time_ratio)
        flag = format_flag(get_axis_flag(STEPS_AXIS), *sorted({*step_counts, baseline_step_count, step_count} - {0}))
        yield f"“{top.label}” takes {time_ratio:.2f}× the time of “{baseline.label}”. For equal time, try {flag}."


def _find_equal_time_baseline(setting: Setting, stock_settings: Sequence[Setting]) -> Setting | None:
    """Return the first stock setting that takes at most about the time of `setting`, if any takes about as long."""
    time_ratios = {stock: stock.median_seconds / setting.median_seconds for stock in stock_settings}
    candidates = [stock for stock, ratio in time_ratios.items() if ratio <= MAX_EQUAL_TIME_RATIO]
    return candidates[0] if any(time_ratios[stock] >= MIN_EQUAL_TIME_RATIO for stock in candidates) else None


def _describe_grid_edges(grid: Grid, top: Setting, baseline: Setting) -> Iterator[str]:
    """Yield a note for each scale of `top` and `baseline` that the grid does not bracket."""
    for name in (*CFG_AXES, "s2_scale", "drop_ratio"):
        if name not in grid.axis_symbols or not isinstance(top.axis_values.get(name), int | float):
            continue
        symbol, flag = grid.axis_symbols[name], get_axis_flag(name)
        values = {x for setting in grid.settings if isinstance(x := setting.axis_values.get(name), int | float)}
        if len(values) == 1:
            yield f"The grid has only {symbol} {format_value(min(values))}. Add other values to {flag}."
            continue
        # Below 1, a CFG scale has no further effect in most pipelines.
        lower_limit = 1 if name in CFG_AXES else 0
        for value, edge, direction in ((min(values), "smallest", "smaller"), (max(values), "largest", "larger")):
            methods = [x for x, best in (("stock", baseline), ("S²", top)) if best.axis_values.get(name) == value]
            if methods and (edge == "largest" or value > lower_limit):
                yield (
                    f"The best {symbol} for {' and '.join(methods)}, {format_value(value)}, is the {edge} in the grid. "
                    f"Add a {direction} value to {flag}."
                )


def _describe_small_samples(gain: ScoreGain) -> Iterator[str]:
    for name, count in (("prompts", gain.prompt_count), ("seeds", gain.seed_count)):
        if 1 < count < MIN_SAMPLE_COUNT:
            yield f"With only {count} {name}, the intervals are very wide. Use at least {MIN_SAMPLE_COUNT}."


def _describe_constant_factors(top: Setting, gain: ScoreGain) -> Iterator[str]:
    """Yield a note for each source of variance that the intervals omit."""
    assert top.options is not None
    s2_seed = top.options.s2_seed
    if gain.prompt_count == 1:
        yield "The intervals hold only for this prompt. Add prompts."
    if gain.seed_count == 1:
        factors = "noise and mask order" if s2_seed == "generator" else "noise"
        yield f"The intervals hold only for this seed's {factors}. Add values to --seed."
    if isinstance(s2_seed, int):
        yield (
            f"The intervals hold only for the mask order of --s2-seed {s2_seed}. To include other orders, pass "
            "--s2-seed generator and another --out."
        )
