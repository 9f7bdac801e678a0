"""Plots the effect of each block as a bar, on a linear axis from zero so that heights are proportional to effects."""

import math
from collections.abc import Mapping, Sequence

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator

from s2fast.options import Mask

DROPPABLE_COLOR, PROTECTED_COLOR, OUTLIER_COLOR = "#1f6fb2", "#888888", "#c0392b"
LEGEND = (DROPPABLE_COLOR, "may be dropped"), (PROTECTED_COLOR, "protected"), (OUTLIER_COLOR, "outlier, protected")
# Outliers above this multiple of the largest other effect are clipped, because they would flatten all other bars.
MAX_HEIGHT_RATIO = 3


def plot_effects(
    effects: Mapping[str, Sequence[float]],
    cfg_effects: Mapping[str, float | None],
    outliers: Mask,
    protect: Mask,
    s2_scale: float,
) -> Figure:
    """Return a figure with one bar chart for each transformer. The arguments are the fields of a `Calibration`."""
    figure = Figure(figsize=(8, 2.6 * len(effects)), layout="constrained")
    for axes, name in zip(figure.subplots(len(effects), squeeze=False)[:, 0], effects, strict=True):
        _draw_bars(axes, effects[name], outliers, protect)
        cfg_effect = cfg_effects.get(name)
        cfg_text = "cannot be seen" if cfg_effect is None else f"is {cfg_effect:.2g}"
        axes.set(xlabel="Dropped block", ylabel="Effect\n‖sub − cond‖ / ‖cond‖")
        axes.set_title(f"{name}: CFG's effect {cfg_text}; suggested ω = {s2_scale}", fontsize="medium")
    handles = [Patch(color=color, label=label) for color, label in LEGEND]
    figure.legend(handles=handles, loc="outside lower center", ncols=len(handles), frameon=False, borderpad=0)
    return figure


def _draw_bars(axes: Axes, effects: Sequence[float], outliers: Mask, protect: Mask) -> None:
    """A bar above the axis limit is clipped, hatched and labeled with its value."""
    y_max = _compute_axis_limit(effects, outliers)
    for block, effect in enumerate(effects):
        color = OUTLIER_COLOR if block in outliers else PROTECTED_COLOR if block in protect else DROPPABLE_COLOR
        is_clipped = not effect <= y_max  # also true for NaN
        height = y_max if is_clipped else effect
        axes.bar(block, height, facecolor=color, hatch="//" * is_clipped, edgecolor="white", lw=0)
        if is_clipped:
            label = f"{effect:.3g} →" if math.isfinite(effect) else "not finite"
            box = {"fc": "white", "lw": 0, "pad": 1}
            axes.text(block, 0.97 * y_max, label, rotation=90, ha="center", va="top", fontsize="small", bbox=box)
    axes.set_ylim(0, y_max)
    axes.xaxis.set_major_locator(MaxNLocator(20, integer=True))
    axes.set_xlim(-0.7, len(effects) - 0.3)


def _compute_axis_limit(effects: Sequence[float], outliers: Mask) -> float:
    finite_effects = {block: effect for block, effect in enumerate(effects) if math.isfinite(effect)}
    max_inlier = max((effect for block, effect in finite_effects.items() if block not in outliers), default=0)
    unclipped_effects = (x for x in finite_effects.values() if x <= MAX_HEIGHT_RATIO * max_inlier or not max_inlier)
    y_max = 1.1 * max(unclipped_effects, default=0) or 1
    if len(finite_effects) < len(effects) or max(effects) > y_max:
        y_max *= 1.4  # so that a clipped bar is clearly taller than all others
    return y_max
