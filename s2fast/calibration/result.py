"""`Calibration`, and the rules that derive `protect` and `s2_scale` from the measured effects of the blocks."""

import json
import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from os import PathLike
from statistics import median
from typing import Any

from s2fast.guidance.mask_pool import get_mask_size
from s2fast.options import DEFAULTS, Mask, Options, Placement

FORMAT_VERSION = 1
MIN_OUTLIER_RATIO = 3.0  # as a multiple of the median effect
MIN_OUTLIER_DEVIATIONS = 3.0  # robust standard deviations above the median, on a log scale
CRITICAL_EFFECT = 0.5  # above this, `MIN_OUTLIER_RATIO` alone makes an outlier, however much the effects vary
MAD_TO_STANDARD_DEVIATION = 1.4826  # for the median absolute deviation of a normal distribution
TARGET_EFFECT = 0.1  # of CFG and the correction together, relative to the prediction; tuned on the bundled model
MIN_S2_SCALE, MAX_S2_SCALE = 0.05, 1.0


@dataclass(frozen=True)
class Calibration:
    """The result of `s2fast.calibrate`. Pass `protect`, `s2_scale` and an item of `step_budgets` to `s2fast.compile`.

    Attributes:
        effects: For each transformer, by attribute name, and each block: ‖sub − cond‖ / ‖cond‖ with that block
            dropped. It is 0 for a block that cannot be dropped.
        outliers: The blocks whose effect is over 3 times the median, and also either above 0.5 or three robust
            standard deviations above the median on a log scale.
        protect: `outliers`, the first and the last block of each list, the blocks that cannot be dropped, and a
            compiled pipeline's `protect`. It omits the blocks that the masks of an explicit `pool` drop.
        s2_scale: The suggested ω, from 0.05 to 1, for masks of the other blocks and the calibrated call's CFG scale.
            With several transformers it is the lowest of their values.
        step_budgets: For each requested fraction of the steps, a value for `step_budget`, with its PSNR. It is empty
            if the model has a step cache, or if the pipeline runs several denoising loops or cannot use forecasts.
        cfg_effects: For each transformer, ‖guided − cond‖ / ‖cond‖ without S², which is 0 without CFG. It is None if
            guidance is distilled into the model, or if a guider does not compute a weighted sum.
    """

    effects: dict[str, tuple[float, ...]]
    outliers: Mask
    protect: Mask
    s2_scale: float
    step_budgets: dict[float, Placement] = field(default_factory=dict)
    cfg_effects: dict[str, float | None] = field(default_factory=dict)

    def to_dict(self) -> dict[str, Any]:
        """Return the fields as JSON data, with `"format": 1`.

        An effect that is not finite is None. `step_budgets` is a list, whose items have their fraction under the key
        "share" and are valid values for `step_budget`.
        """
        effects = {name: [x if math.isfinite(x) else None for x in values] for name, values in self.effects.items()}
        lists = {"effects": effects, "outliers": list(self.outliers), "protect": list(self.protect)}
        budgets = [{"share": fraction, **asdict(budget)} for fraction, budget in self.step_budgets.items()]
        return {"format": FORMAT_VERSION} | asdict(self) | lists | {"step_budgets": json.loads(json.dumps(budgets))}

    def plot(self, path: str | PathLike[str]) -> None:
        """Save a bar chart of `effects` to `path`, in the image format of its extension."""
        from s2fast.calibration.plot import plot_effects  # matplotlib is slow to import

        plot_effects(self.effects, self.cfg_effects, self.outliers, self.protect, self.s2_scale).savefig(path, dpi=100)


def build_calibration(
    effects: dict[str, tuple[float, ...]],
    cfg_effects: dict[str, float | None],
    protected_blocks: set[int],
    options: Options,
) -> Calibration:
    """Return the calibration for these measurements, whose `protect` and `s2_scale` suit the masks of `options`."""
    outliers = sorted({block for values in effects.values() for block in _find_outliers(values)})
    explicit_masks = () if isinstance(options.pool, int) else options.pool
    protect = tuple(sorted(protected_blocks.union(outliers, options.protect or ()).difference(*explicit_masks)))
    s2_scale = min(
        suggest_s2_scale(_estimate_mask_effect(values, protect, options), cfg_effects[name])
        for name, values in effects.items()
    )
    return Calibration(effects, tuple(outliers), protect, s2_scale, cfg_effects=cfg_effects)


def merge_calibrations(calibrations: Sequence[Calibration], options: Options) -> Calibration:
    """Return the calibration for the RMS effects of several calls. An outlier in any of them stays an outlier."""
    effects, cfg_effects = {}, {}
    for name in calibrations[0].effects:
        effects[name] = tuple(map(compute_rms, zip(*(x.effects[name] for x in calibrations), strict=True)))
        measured_effects = [effect for x in calibrations if (effect := x.cfg_effects[name]) is not None]
        cfg_effects[name] = compute_rms(measured_effects) if measured_effects else None
    merged = build_calibration(effects, cfg_effects, {block for x in calibrations for block in x.protect}, options)
    return replace(merged, outliers=tuple(sorted({block for x in (merged, *calibrations) for block in x.outliers})))


def suggest_s2_scale(mask_effect: float, cfg_effect: float | None) -> float:
    """Return the ω at which `cfg_effect` + ω·`mask_effect` equals `TARGET_EFFECT`.

    Strong CFG exceeds the target alone, and unmeasured guidance (None) may. The paper is the only evidence for large
    models in that range, so ω does not fall below the paper's value unless the correction alone exceeds the target.
    """
    mask_effect = max(mask_effect, 1e-9)
    fallback_scale: float = min(DEFAULTS["s2_scale"], TARGET_EFFECT / mask_effect)
    remaining_effect = 0 if cfg_effect is None else TARGET_EFFECT - cfg_effect
    return round(min(max(remaining_effect / mask_effect, fallback_scale, MIN_S2_SCALE), MAX_S2_SCALE), 2)


def compute_rms(values: Sequence[float]) -> float:
    return math.hypot(*values) / math.sqrt(len(values))


def _estimate_mask_effect(effects: Sequence[float], protect: Mask, options: Options) -> float:
    """Return the effect of a typical mask. The effects of its blocks are nearly independent, so their squares add."""
    if not isinstance(options.pool, int):
        return compute_rms([math.hypot(*(x for i, x in enumerate(effects) if i in mask)) for mask in options.pool])
    candidates = range(int(options.drop_from * len(effects)), len(effects))
    block_effect = compute_rms([effects[block] for block in candidates if block not in protect] or [0])
    return block_effect * math.sqrt(get_mask_size(options.drop_ratio, len(effects)))


def _find_outliers(effects: Sequence[float]) -> list[int]:
    log_effects = [math.log(min(max(effect, 1e-12), 1e12)) for effect in effects]
    # An undroppable block has effect 0, which is not a measurement.
    measured = [log_effect for log_effect, effect in zip(log_effects, effects, strict=True) if effect] or log_effects
    center = median(measured)
    deviation = MAD_TO_STANDARD_DEVIATION * median(abs(log_effect - center) for log_effect in measured)
    deviation_threshold = min(center + MIN_OUTLIER_DEVIATIONS * deviation, math.log(CRITICAL_EFFECT))
    threshold = max(deviation_threshold, center + math.log(MIN_OUTLIER_RATIO))
    return [block for block, log_effect in enumerate(log_effects) if log_effect > threshold]
