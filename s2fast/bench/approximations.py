"""Measures the PSNR against exact S² and the time of each approximation, alone and in the presets."""

import copy
import gc
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from tqdm import tqdm

import s2fast
from s2fast.bench.timing import time_call
from s2fast.calibration.step_search import compute_psnr
from s2fast.errors import BackendError, OptionError
from s2fast.options import PRESETS, Options
from s2fast.pipelines.components import Pipeline

CORRECTION, QUANTIZATION, SPARSITY, FORECASTS = "cheaper correction", "8-bit layers", "sparse attention", "forecasts"
# For each approximation, a substring of its line in `Run.approximations`.
RUN_PHRASES = {
    CORRECTION: "Masks leave the first",
    QUANTIZATION: "linear layers run in",
    SPARSITY: "of the key blocks",
    FORECASTS: "get a forecast",
}
DENSITIES = (0.4, 0.2, 0.1)
STEP_BUDGETS = (0.5, PRESETS["turbo"]["step_budget"])
PRESET_DENSITY = 0.2


@dataclass
class ApproximationMeasurement:
    """The result of one configuration. The fields are JSON keys.

    Attributes:
        options: The arguments of `s2fast.compile`.
        seconds: The time of a warm call, or None if `compile` or the call rejected `options`.
        psnr: The PSNR of the latents against exact S², in dB. None if no approximation in `options` took effect.
        inactive: The approximations in `options` that had no effect on this model and device.
        approximations, notes: Those of `last_run`. For rejected `options`, `notes` has the error message.
    """

    name: str
    options: dict[str, Any]
    seconds: float | None = None
    psnr: float | None = None
    inactive: list[str] = field(default_factory=list)
    approximations: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def list_configurations() -> list[tuple[str, dict[str, Any]]]:
    """Return the name and options of each measurement. The first is the reference."""
    return [
        ("exact", {}),
        ("exact, with other masks", {"s2_seed": 1}),
        (CORRECTION, {name: PRESETS["fast"][name] for name in ("refresh_every", "drop_from")}),
        (QUANTIZATION, {"quantization": "auto"}),
        *((SPARSITY, {"attention_density": density}) for density in DENSITIES),
        *((FORECASTS, {"step_budget": budget}) for budget in STEP_BUDGETS),
        *(
            (f"{preset}, {label}", {"preset": preset, "attention_density": density})
            for preset in ("fast", "turbo")
            for label, density in (("dense attention", 1), (SPARSITY, PRESET_DENSITY))
        ),
    ]


def list_requested_approximations(options: Options) -> list[str]:
    is_requested = {
        CORRECTION: options.drop_from > 0,
        QUANTIZATION: options.quantization != "none",
        SPARSITY: options.attention_density not in (None, 1),
        FORECASTS: options.uses_forecasts,
    }
    return [name for name in RUN_PHRASES if is_requested[name]]


def measure_approximations(pipe: Pipeline, arguments: dict[str, Any], **options: Any) -> list[ApproximationMeasurement]:
    """Return a measurement of `pipe(**arguments)` for each configuration, on the same noise. All have `options`."""
    measurements = [ApproximationMeasurement(name, options | overrides) for name, overrides in list_configurations()]
    expected = _measure_call(pipe, arguments, measurements[0])
    for measurement in tqdm(measurements[1:], "Approximations", disable=None):
        gc.collect()  # frees the previous pipeline's graphs and 8-bit weights
        try:
            actual = _measure_call(pipe, arguments, measurement)
        except (OptionError, BackendError, s2fast.UnsupportedError) as error:
            measurement.notes = [str(error)]
            continue
        requested = list_requested_approximations(Options(**measurement.options))
        lines = " ".join(measurement.approximations)
        measurement.inactive = [name for name in requested if RUN_PHRASES[name] not in lines]
        if not requested or measurement.inactive != requested:
            measurement.psnr = compute_psnr(actual, expected)
    return measurements


def _measure_call(pipe: Pipeline, arguments: dict[str, Any], measurement: ApproximationMeasurement) -> Tensor:
    """Return the output of a warm call with `measurement.options`, and store its time and record in `measurement`."""
    compiled = s2fast.compile(copy.copy(pipe), **measurement.options)
    s2fast.warmup(compiled, **arguments)
    generator = torch.Generator().manual_seed(0)
    output, measurement.seconds = time_call(lambda: compiled(**arguments | {"generator": generator})[0])
    run = s2fast.last_run(compiled)
    assert run is not None
    measurement.approximations, measurement.notes = run.approximations, run.notes
    return torch.as_tensor(output)
