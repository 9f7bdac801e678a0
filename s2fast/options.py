"""The options of `s2fast.compile`, with their presets and all validation that needs no model."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, fields
from itertools import pairwise
from numbers import Integral, Real
from types import MappingProxyType
from typing import Any, Literal, Self

from s2fast.errors import OptionError

type Mask = tuple[int, ...]  # the sorted indices of the blocks that one sub-network drops
type StepMasks = tuple[Mask, ...]  # the masks of one step
type SampleScales = tuple[tuple[float, ...], ...]  # for each sample, one ω or ω at each step
type S2Scale = float | tuple[float, ...] | SampleScales  # ω within `interval`, at each step, or for each sample
type ScaleArgument = float | Iterable[float] | Iterable[Iterable[float]]
type StepBudget = float | tuple[int, ...]  # the fraction of the steps that are computed, or their indices
type ForecastWeights = tuple[tuple[float, ...], ...]  # for each step, a weight for each of the last computed steps
Seed = int | Literal["random", "generator"]  # evaluated at run time, for the signature of a compiled pipeline

MAX_POOL_SIZE = 4096
MAX_FIT_HISTORY = 5  # computed steps from which a fitted forecast is made
MAX_FIT_WEIGHT = 100.0
# A list of steps does not state its step count, so the forecast steps after its last step are limited: to this multiple
# of its longest gap, or to this fraction of the steps if that is more.
MAX_TRAILING_GAP_RATIO, MAX_TRAILING_FRACTION = 2, 0.1
PRESET_VALUE: Any = None  # the default of an option that `Options.__post_init__` takes from the preset
PRESETS: dict[str, dict[str, Any]] = {
    "exact": {"refresh_every": 1, "drop_from": 0.0, "step_budget": 1.0, "quantization": "none"},
    "fast": {"refresh_every": 2, "drop_from": 0.5, "step_budget": 1.0, "quantization": "auto"},
    "turbo": {"refresh_every": 1, "drop_from": 0.5, "step_budget": 0.36, "quantization": "auto"},
}
MIN_TURBO_STEP_COUNT = 8  # with fewer computed steps, forecasts are worse than a shorter schedule
QUANTIZATIONS = ("none", "auto", "fp8", "int8")
ENGINE_BACKENDS = ("onnx", "tensorrt")
UNFUSED_BACKENDS = ("stock", "compiled", *ENGINE_BACKENDS)  # these have no 8-bit layers and no sparse attention
# Any other value of `attention` is the name of one of diffusers' attention backends.
NATIVE_ATTENTION_NAMES = ("auto", "sdpa", "triton", "cudnn", "flash_4", "cpu")

CHOICES: dict[str, tuple[str | bool | None, ...]] = {
    "backend": ("auto", "stock", "fused", "compiled", *ENGINE_BACKENDS),
    "cuda_graphs": ("auto", True, False),
    "parallel": (None, "branches"),
    "preset": tuple(PRESETS),
}


class CalibratedSteps(tuple[int, ...]):
    """Step indices that apply only to a call of `step_count` steps. It is None in the copy that `asdict` makes."""

    step_count: int | None

    def __new__(cls, steps: Iterable[int], step_count: int | None = None) -> Self:
        instance = super().__new__(cls, steps)
        instance.step_count = step_count
        return instance


@dataclass(frozen=True)
class ForecastFit:
    """Forecast weights that `calibrate` has fitted for one schedule.

    Attributes:
        steps: The computed steps for which the weights were fitted.
        psnr: The PSNR in dB of the latents with these steps and weights, against a run that computes every step.
        scheduler: The scheduler's class name and solver settings.
        timesteps: The scheduler's timesteps.
        mask_digest: Identifies each step's masks in the full run. `correction_weights` apply only to the same masks.
        prediction_weights: One row for each step, which is empty for a computed step. For a forecast step it has the
            weights of the preceding computed steps, with the most recent last.
        correction_weights: The same for the S² correction. With an empty row, the last correction is reused.
    """

    steps: tuple[int, ...]
    psnr: float
    scheduler: str
    timesteps: tuple[float, ...]
    mask_digest: str
    prediction_weights: ForecastWeights
    correction_weights: ForecastWeights

    def __post_init__(self) -> None:
        object.__setattr__(self, "steps", CalibratedSteps(self.steps, len(self.prediction_weights)))


@dataclass(frozen=True)
class Placement:
    """The result of `calibrate` for one fraction of the steps. Pass it, or only its `steps`, as `step_budget`.

    Attributes:
        steps: The best computed steps for default forecasts, in calls with the same scheduler and step count.
        psnr: The PSNR in dB of the latents with `steps` as `step_budget`, against a run that computes every step. It
            is 0 if it was not measured.
        default_psnr: The PSNR with the fraction itself as `step_budget`.
        step_count: The number of steps that a call must run. None in a file from before release 0.7.0.
        fit: Replaces `steps` and the default weights where it applies. None unless its `psnr` was higher.
    """

    steps: tuple[int, ...]
    psnr: float = 0.0
    default_psnr: float = 0.0
    step_count: int | None = None
    fit: ForecastFit | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "steps", CalibratedSteps(self.steps, self.step_count))


@dataclass(frozen=True)
class Options:
    """The options of `s2fast.compile`, which documents each field.

    The constructor validates and normalizes the values, so `with_overrides` validates per-call values too.
    """

    s2_scale: S2Scale = 0.25
    drop_ratio: float = 0.1
    protect: Mask | None = None
    interval: tuple[float, float] = (0.1, 0.9)
    masks_per_step: int = 1
    pool: int | tuple[Mask, ...] = 32
    s2_seed: Seed = 0
    backend: str = "auto"
    attention: str = "auto"
    cuda_graphs: bool | Literal["auto"] = "auto"
    parallel: str | None = None
    preset: str = "exact"
    refresh_every: int = PRESET_VALUE
    drop_from: float = PRESET_VALUE
    step_budget: StepBudget | Placement = PRESET_VALUE
    quantization: str = PRESET_VALUE
    attention_density: float | None = None  # None stays None, since the preset's value depends on the device
    _preset_names = frozenset[str]()  # not a field: the options whose values are the preset's

    def __post_init__(self) -> None:
        for name, choices in CHOICES.items():
            value = getattr(self, name)
            if not any(type(value) is type(choice) and value == choice for choice in choices):
                raise OptionError(f"{name} must be {' or '.join(map(repr, choices))}, not {value!r}.")
        preset_overrides = {} if isinstance(self.pool, Integral) else {"drop_from": 0.0}
        preset_values = PRESETS[self.preset] | preset_overrides
        object.__setattr__(self, "_preset_names", frozenset(x for x in preset_values if getattr(self, x) is None))
        for name in self._preset_names:
            object.__setattr__(self, name, preset_values[name])
        for name, (parse, expected) in PARSERS.items():
            value = getattr(self, name)
            try:
                object.__setattr__(self, name, parse(value))
            except OptionError:
                raise
            except (TypeError, ValueError, OverflowError):
                raise OptionError(f"{name} must be {expected}, not {value!r}.") from None
        self._check_backend_supports("attention", self.attention != "auto", ("stock", *ENGINE_BACKENDS))
        self._check_backend_supports("quantization", self.quantization in ("fp8", "int8"), UNFUSED_BACKENDS)
        self._check_backend_supports("attention_density", self.attention_density not in (None, 1), UNFUSED_BACKENDS)

    def _check_backend_supports(self, name: str, is_requested: bool, unsupported_backends: tuple[str, ...]) -> None:
        if is_requested and self.backend in unsupported_backends:
            raise OptionError(
                f"{name}={getattr(self, name)!r} has no effect with backend={self.backend!r}. Remove one of the two "
                "options."
            )

    @property
    def explicit_values(self) -> dict[str, Any]:
        """The value of each option, or None where it is the preset's."""
        return {name: None if name in self._preset_names else getattr(self, name) for name in DEFAULTS}

    @property
    def sample_scales(self) -> SampleScales:
        """The rows of a 2-D `s2_scale`. Empty if all samples have one ω."""
        return tuple(x for x in self.s2_scale if isinstance(x, tuple)) if isinstance(self.s2_scale, tuple) else ()

    @property
    def step_scale_count(self) -> int:
        """The number of steps for which `s2_scale` has a value, or 0 if it applies within `interval`."""
        if rows := self.sample_scales:
            return len(rows[0]) if len(rows[0]) > 1 else 0
        return len(self.s2_scale) if isinstance(self.s2_scale, tuple) else 0

    @property
    def max_s2_scale(self) -> float:
        """The largest ω of any sample and step. At 0 no sub-network runs."""
        if not isinstance(self.s2_scale, tuple):
            return self.s2_scale
        return max(max(x) if isinstance(x, tuple) else x for x in self.s2_scale)

    @property
    def drops_blocks(self) -> bool:
        """Whether any pass skips blocks, as with sub-networks, `parallel` and forecasts."""
        return bool(self.max_s2_scale or self.parallel or self.uses_forecasts)

    @property
    def uses_forecasts(self) -> bool:
        return self.step_budget != 1

    def is_scale_length_valid(self, step_count: int) -> bool:
        """Return whether `s2_scale` applies within `interval` or has values for exactly `step_count` steps."""
        return self.step_scale_count in (0, step_count)

    def validate_scale_length(self, step_count: int) -> None:
        if not self.is_scale_length_valid(step_count):
            subject = "Each row of s2_scale" if self.sample_scales else "s2_scale"
            raise OptionError(
                f"{subject} has length {self.step_scale_count}, but the schedule's length is {step_count}. Pass one "
                "value for each step, or a single number. One ω for each sample has shape (batch, 1)."
            )

    def validate_step_count(self, step_count: int) -> None:
        """Raise if `step_budget` was made for a call that runs another number of steps than `step_count`."""
        if isinstance(self.step_budget, tuple):
            _validate_trailing_steps(self.step_budget, step_count)
        if isinstance(self.step_budget, Placement) and self.step_budget.step_count != step_count:
            raise OptionError(
                f"step_budget was calibrated for {self.step_budget.step_count} steps, but this call runs {step_count}. "
                "Calibrate with this call's step count, or pass a fraction such as step_budget=0.5."
            )

    def get_step_budget(self, step_count: int) -> StepBudget | Placement:
        """Return `step_budget`. The turbo preset's fraction is increased for a model that is distilled to few steps."""
        turbo_fraction = PRESETS["turbo"]["step_budget"]
        if self.preset == "turbo" and self.step_budget == turbo_fraction:
            return min(max(turbo_fraction, MIN_TURBO_STEP_COUNT / step_count), 1.0)
        return self.step_budget

    def with_overrides(self, **values: Any) -> "Options":
        """Return these options with each of `values` that is not None. Another `preset` keeps the explicit values."""
        overrides = {name: value for name, value in values.items() if value is not None}
        return Options(**self.explicit_values | overrides) if overrides else self


DEFAULTS: Mapping[str, Any] = MappingProxyType({field.name: field.default for field in fields(Options)})


def _validate_trailing_steps(steps: tuple[int, ...], step_count: int) -> None:
    """Raise if `steps` ends so early in a call of `step_count` steps that it must be a list for fewer steps."""
    longest_gap = max((later - earlier for earlier, later in pairwise(steps)), default=1)
    if step_count - 1 - steps[-1] > max(MAX_TRAILING_GAP_RATIO * longest_gap, MAX_TRAILING_FRACTION * step_count):
        raise OptionError(
            f"step_budget={list(steps)} ends at step {steps[-1]}, but this call runs {step_count} steps, and the model "
            "would run at none of the remaining ones. Pass a fraction such as step_budget=0.5, or a list with later "
            "steps."
        )


# The parsers raise `TypeError` or `ValueError` without a message, and `Options` reports the text from `PARSERS`.


def _parse_number(value: object, minimum: float, maximum: float) -> float:
    if isinstance(value, bool) or not isinstance(value, Real) or not math.isfinite(value):
        raise TypeError
    if not minimum <= float(value) <= maximum:
        raise ValueError
    return float(value)


def _parse_fraction(value: object) -> float:
    """Parse a number in (0, 1]."""
    return _parse_number(value, math.ulp(0), 1)


def _parse_integer(value: object, minimum: int, maximum: float = math.inf) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or not minimum <= int(value) <= maximum:
        raise ValueError
    return int(value)


def _parse_indices(value: Iterable[int]) -> Mask:
    return tuple(sorted({_parse_integer(index, 0) for index in value}))


def convert_to_python(value: object) -> object:
    """Return an array or a tensor as a list or a number, and any other value unchanged."""
    return value.tolist() if hasattr(value, "tolist") else value


def _parse_s2_scale(value: object, max_ndim: int = 2) -> object:
    """Return a number, a tuple of numbers, or a tuple of such tuples that have one length."""
    if not (isinstance(value := convert_to_python(value), list | tuple | range | Iterator) and max_ndim):
        return _parse_number(value, 0, math.inf)
    items = tuple(_parse_s2_scale(x, max_ndim - 1) for x in value)
    if len({len(x) if isinstance(x, tuple) else None for x in items}) != 1:
        raise ValueError
    return items


def _parse_interval(value: Sequence[float]) -> tuple[float, float]:
    start, stop = value
    return _parse_number(start, 0, 1), _parse_number(stop, start, 1)


def _parse_pool(value: object) -> int | tuple[Mask, ...]:
    if not isinstance(value, Iterable):
        return _parse_integer(value, 1, MAX_POOL_SIZE)
    masks = tuple(map(_parse_indices, value))
    if not masks or not all(masks):
        raise ValueError
    return masks


def _parse_step_budget(value: object) -> StepBudget | Placement:
    if isinstance(value, CalibratedSteps):
        value = Placement(value, step_count=value.step_count)
    if isinstance(value, Placement | Mapping):
        return _parse_placement(asdict(value) if isinstance(value, Placement) else value)
    return _parse_steps(value) if isinstance(value, Iterable) else _parse_fraction(value)


def _parse_steps(value: Iterable[int], step_count: float = math.inf) -> tuple[int, ...]:
    if (steps := _parse_indices(value))[:1] != (0,) or steps[-1] >= step_count:
        raise ValueError
    return steps


def _parse_placement(data: Mapping[str, Any]) -> StepBudget | Placement:
    """Parse the fields of a `Placement`. One without `step_count` is returned as its list of steps."""
    field_name = "keys"
    try:
        placement = Placement(**{name: value for name, value in data.items() if name != "share"})
        field_name = "steps or step_count"
        if placement.step_count is None and placement.fit is None:
            return _parse_steps(placement.steps)
        steps = _parse_steps(placement.steps, step_count := _parse_integer(placement.step_count, 1))
        field_name = "psnr or default_psnr"
        psnr, default_psnr = (_parse_number(x, -math.inf, math.inf) for x in (placement.psnr, placement.default_psnr))
        field_name = f"fit, whose weights must be within ±{MAX_FIT_WEIGHT:g} and match its steps"
        fit = None if placement.fit is None else _parse_fit(ForecastFit(**data["fit"]), step_count)
    except (TypeError, ValueError, OverflowError):
        raise OptionError(
            "step_budget must be one unmodified item of calibrate's step_budgets, such as step_budgets[0.45], but it "
            f"has invalid {field_name}."
        ) from None
    return Placement(steps, psnr, default_psnr, step_count, fit)


def _parse_fit(fit: ForecastFit, step_count: int) -> ForecastFit:
    steps = _parse_steps(fit.steps, step_count)
    prediction_weights, correction_weights = (
        tuple(tuple(_parse_number(x, -MAX_FIT_WEIGHT, MAX_FIT_WEIGHT) for x in row) for row in rows)
        for rows in (fit.prediction_weights, fit.correction_weights)
    )
    for step, row, correction_row in zip(range(step_count), prediction_weights, correction_weights, strict=True):
        if (step in steps) == bool(row) or len(correction_row) not in (0, len(row)):
            raise ValueError
        if len(row) > min(sum(x < step for x in steps), MAX_FIT_HISTORY):
            raise ValueError
    if not isinstance(fit.scheduler, str) or not isinstance(fit.mask_digest, str):
        raise TypeError
    psnr, *timesteps = (_parse_number(x, -math.inf, math.inf) for x in (fit.psnr, *fit.timesteps))
    return ForecastFit(
        steps, psnr, fit.scheduler, tuple(timesteps), fit.mask_digest, prediction_weights, correction_weights
    )


def parse_step_fractions(values: Iterable[float]) -> list[float]:
    try:
        return [_parse_fraction(value) for value in values]
    except (TypeError, ValueError):
        raise OptionError(f"step_budgets must be a list of fractions above 0 and at most 1, not {values!r}.") from None


def _parse_attention(value: object) -> str:
    if value not in NATIVE_ATTENTION_NAMES:
        from diffusers import AttentionBackendName

        return str(AttentionBackendName(value).value)
    return str(value)


def _parse_quantization(value: object) -> str:
    if not isinstance(value, str) or value not in QUANTIZATIONS:
        raise ValueError
    return value


# For each option, its parser and the description of a valid value.
PARSERS: dict[str, tuple[Callable[[Any], object], str]] = {
    "s2_scale": (
        _parse_s2_scale,
        "a finite number, 0 or more, a list with one such number for each step, or a nested list of shape "
        "(batch, 1) or (batch, steps)",
    ),
    "drop_ratio": (_parse_fraction, "above 0 and at most 1 (s2_scale=0 disables S²)"),
    "protect": (lambda x: None if x is None else _parse_indices(x), "None or a list of block indices, counted from 0"),
    "interval": (_parse_interval, "(start, stop) with 0 <= start <= stop <= 1"),
    "masks_per_step": (lambda x: _parse_integer(x, 1, MAX_POOL_SIZE), f"an integer from 1 to {MAX_POOL_SIZE}"),
    "pool": (_parse_pool, f"an integer from 1 to {MAX_POOL_SIZE}, or non-empty masks such as [(3, 7), (5, 9)]"),
    "attention": (
        _parse_attention,
        "'auto', 'sdpa', 'triton', 'cudnn', 'flash_4', 'cpu', 'xformers' or another of diffusers' backends",
    ),
    "refresh_every": (lambda x: _parse_integer(x, 1), "None or an integer, 1 or more"),
    "drop_from": (lambda x: _parse_number(x, 0, 1), "None or a fraction of the blocks, from 0 to 1"),
    "step_budget": (
        _parse_step_budget,
        "None, a fraction above 0 and at most 1, a list of steps that includes step 0, or an item of calibrate's "
        "step_budgets",
    ),
    "quantization": (_parse_quantization, f"None or {' or '.join(map(repr, QUANTIZATIONS))}"),
    "attention_density": (
        lambda x: None if x is None else _parse_fraction(x),
        "None or a fraction above 0 and at most 1",
    ),
    "s2_seed": (
        lambda x: x if x in ("random", "generator") else _parse_integer(x, 0),
        "an integer, 0 or more, 'generator' or 'random'",
    ),
}
