"""The fidelity of forecast steps and their baselines on the bundled model, on noise that was not used for fitting."""

from functools import cache

import numpy as np
import pytest
import torch
from diffusers import FlowMatchEulerDiscreteScheduler

import s2fast
from s2fast.bench.fidelity import (
    CALIBRATED,
    DEFAULT,
    TURBO,
    FidelityBenchmark,
    compute_pareto_frontier,
    interpolate_psnr,
)
from s2fast.calibration.step_search import compute_psnr
from s2fast.demo.model import call_arguments, load_pipeline

CASES = [(24, 1.5, 4.0), (32, 5.0, 1.5), (40, 3.0, 2.0), (28, 2.5, 3.0)]  # steps, λ, shift
CACHE, TAYLOR_SEER = "CFG, cache-dit DBCache", "CFG, cache-dit DBCache and TaylorSeer"


def load_case(steps, scale, shift):
    pipe = load_pipeline()
    pipe.scheduler = FlowMatchEulerDiscreteScheduler(shift=shift)
    pipe.set_progress_bar_config(disable=True)
    return pipe, call_arguments(list(range(10)) * 3) | {"num_inference_steps": steps, "guidance_scale": scale}


@cache
def measure_methods(steps, scale, shift):
    return FidelityBenchmark(*load_case(steps, scale, shift)).measure_methods()["methods"]


@cache
def calibrate_on_single_image():
    pipe, arguments = load_case(*CASES[-1])
    arguments |= call_arguments([0]) | {"generator": torch.Generator().manual_seed(1)}
    return s2fast.calibrate(pipe, step_budgets=[0.5], **arguments).step_budgets[0.5]


@pytest.mark.parametrize("method", [DEFAULT, CALIBRATED], ids=["default", "calibrated"])
@pytest.mark.parametrize("work", [0.6, 0.4])
@pytest.mark.parametrize("case", CASES, ids=str)
def test_forecasts_have_a_higher_psnr_than_baselines_at_equal_work(record_metric, case, work, method):
    psnr_values = {name: interpolate_psnr(points, work) or 0 for name, points in measure_methods(*case).items()}
    for name in [x for x in psnr_values if x != TURBO] if method == DEFAULT else ():
        record_metric(f"dB: {name}", psnr_values[name])
    solver_psnr_values = [value for name, value in psnr_values.items() if name.startswith("S², fewer")]
    assert psnr_values[method] >= max(
        psnr_values[CACHE] + 4, psnr_values["S², fewer Euler steps"] + 2, *solver_psnr_values
    )


@pytest.mark.parametrize("work", [0.6, 0.4])
@pytest.mark.parametrize("case", CASES, ids=str)
def test_calibrated_forecasts_match_taylor_seer(case, work):
    assert interpolate_psnr(measure_methods(*case)[CALIBRATED], work) >= interpolate_psnr(
        measure_methods(*case)[TAYLOR_SEER], work
    )


@pytest.mark.parametrize(
    ("cfg_scale", "options"),
    [
        *((cfg_scale, {}) for cfg_scale in (2.5, 1.0, 7.0)),
        *((2.5, x) for x in ({"s2_scale": 0}, {"s2_scale": 1}, {"s2_seed": 5}, {"preset": "fast"})),
    ],
    ids=str,
)
def test_single_image_fit_beats_default_forecasts_at_other_settings(record_metric, cfg_scale, options):
    placement, (pipe, arguments) = calibrate_on_single_image(), load_case(*CASES[-1])
    s2fast.compile(pipe, **options)
    arguments["guidance_scale"] = cfg_scale
    expected, fitted, default = (
        pipe(**arguments, step_budget=budget, generator=torch.Generator().manual_seed(0))[0]
        for budget in (1, placement, placement.steps)
    )
    assert (
        record_metric("dB above the default weights", compute_psnr(fitted, expected) - compute_psnr(default, expected))
        > 0
    )


@pytest.mark.parametrize("case", CASES, ids=str)
def test_cache_dit_needs_more_work_for_turbos_fidelity(record_metric, case):
    (turbo,), frontier = measure_methods(*case)[TURBO], compute_pareto_frontier(measure_methods(*case)[CACHE])
    record_metric("dB for turbo", turbo.psnr)
    record_metric("of CFG's work for turbo", turbo.work)
    cache_work = np.interp(turbo.psnr, [point.psnr for point in frontier], [point.work for point in frontier])
    assert record_metric("for cache-dit", cache_work) > turbo.work
