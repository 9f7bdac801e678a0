"""The fraction of its block evaluations that S² with cache-dit needs for the turbo preset's PSNR on the bundled model.

Each method is compared with the same method with all steps computed, so 8-bit layers add no error to either.
"""

import copy
from itertools import product

import numpy as np
import pytest
import torch

import s2fast
from s2fast.bench.fidelity import FidelityPoint, compute_pareto_frontier
from s2fast.bench.step_cache import EQUAL_PSNR_FRACTIONS, CachedS2, CacheSettings, create_static_settings
from s2fast.bench.stock_s2 import run_stock_s2
from s2fast.calibration.step_search import compute_psnr
from s2fast.demo.model import call_arguments, load_pipeline
from s2fast.guidance.forecast.step_budget import get_computed_steps

STEP_FRACTIONS = (0.25, 0.32, 0.39, 0.46)
THRESHOLDS = (0.12, 0.27, 0.4, 0.6)


def iter_cache_settings(step_count):
    """Yield static step lists, spaced like s2fast's computed steps, and then settings with cache-dit's thresholds."""
    for fraction, order in product(STEP_FRACTIONS, (1, 2)):
        yield create_static_settings(get_computed_steps(fraction, step_count), step_count, order)
    for threshold in THRESHOLDS:
        config = {"Fn_compute_blocks": 1, "max_warmup_steps": step_count // 10, "residual_diff_threshold": threshold}
        yield CacheSettings(config)


@pytest.mark.parametrize(("step_count", "guidance_scale"), [(28, 7.5), (50, 5.0)], ids=["as-sd3", "as-wan"])
def test_cache_baseline_is_timed_with_no_more_blocks_than_it_needs(record_metric, step_count, guidance_scale):
    def create_arguments():
        settings = {"num_inference_steps": step_count, "guidance_scale": guidance_scale}
        return call_arguments(list(range(10)) * 2) | settings | {"generator": torch.Generator().manual_seed(0)}

    pipe = load_pipeline()
    pipe.set_progress_bar_config(disable=True)
    turbo, exact = (s2fast.compile(copy.copy(pipe), preset=preset) for preset in ("turbo", "exact"))
    turbo_psnr = record_metric(
        "dB, turbo", compute_psnr(turbo(**create_arguments())[0], turbo(**create_arguments(), step_budget=1)[0])
    )
    exact(**create_arguments())
    run, cached, points = s2fast.last_run(exact), CachedS2(), []
    expected = run_stock_s2(pipe, run.masks, run.s2_scale, **create_arguments())[0]
    for settings in iter_cache_settings(step_count):
        actual = cached.call_pipeline(pipe, run.masks, run.s2_scale, settings, None, create_arguments())[0]
        points.append(FidelityPoint(settings.config, cached.block_fraction, 0, compute_psnr(actual, expected)))
    frontier = compute_pareto_frontier(points)
    assert frontier[0].psnr < turbo_psnr < frontier[-1].psnr
    fraction = np.interp(turbo_psnr, [point.psnr for point in frontier], [point.work for point in frontier])
    assert record_metric("of the blocks", fraction) >= EQUAL_PSNR_FRACTIONS[step_count]
