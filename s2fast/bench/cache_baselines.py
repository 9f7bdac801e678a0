"""The baselines of the fidelity benchmark: step caches with the settings to sweep, and other solvers."""

import io
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, redirect_stdout
from functools import partial
from importlib.util import find_spec
from itertools import product
from typing import Any

import diffusers
from diffusers import hooks

from s2fast.pipelines.components import Pipeline

# A cache's parameters, and a function that returns the context in which the cache is enabled with them.
type CacheSetting = tuple[dict[str, Any], Callable[[], AbstractContextManager[None]]]
type Sweep = Callable[[], list[CacheSetting]]

THRESHOLDS = 0.05, 0.08, 0.12, 0.18, 0.27, 0.4


def create_solvers(scheduler: Any) -> dict[str, Any]:
    """Return Euler, UniPC and DPM schedulers on the noise schedule of `scheduler`, which is reused for its class."""
    config, settings = scheduler.config, {}
    if is_flow := type(scheduler).__name__.startswith("FlowMatch") or config.get("use_flow_sigmas"):
        shift = config.get("flow_shift" if config.get("use_flow_sigmas") else "shift", 1.0)
        settings = {"prediction_type": "flow_prediction", "use_flow_sigmas": True, "flow_shift": shift, "shift": shift}
    classes = {
        "Euler": diffusers.FlowMatchEulerDiscreteScheduler if is_flow else diffusers.DDIMScheduler,
        "UniPC": diffusers.UniPCMultistepScheduler,
        "DPM": diffusers.DPMSolverMultistepScheduler,
    }
    return {
        name: scheduler if type(scheduler) is cls else cls.from_config(config, **settings)
        for name, cls in classes.items()
    }


def get_cache_sweeps(
    pipe: Pipeline, models: list[Any], depth: int, step_count: int, call_pipeline: Callable[[], object]
) -> dict[str, Sweep]:
    """Return a sweep for each installed cache. `call_pipeline` runs the stock pipeline, to calibrate MagCache.

    diffusers' caches are included only if all `models` have `enable_cache`.
    """
    sweeps: dict[str, Sweep] = {}
    if find_spec("cache_dit"):
        sweeps["cache-dit DBCache"] = partial(_list_cache_dit_settings, pipe, depth, step_count, False)
        sweeps["cache-dit DBCache and TaylorSeer"] = partial(_list_cache_dit_settings, pipe, depth, step_count, True)
    if all(hasattr(model, "enable_cache") for model in models):

        def list_threshold_settings(config_class: Any, scale: float = 1, **fixed_settings: Any) -> list[CacheSetting]:
            swept_settings = [{"threshold": scale * x} for x in THRESHOLDS]
            return [
                (x, partial(_enable_diffusers_cache, models, config_class(**x, **fixed_settings)))
                for x in swept_settings
            ]

        def list_mag_cache_settings() -> list[CacheSetting]:
            with _enable_diffusers_cache(models, hooks.MagCacheConfig(num_inference_steps=step_count, calibrate=True)):
                ratios = _capture_mag_ratios(call_pipeline)
            return list_threshold_settings(
                hooks.MagCacheConfig, num_inference_steps=step_count, mag_ratios=ratios, max_skip_steps=5
            )

        sweeps["FirstBlockCache"] = partial(list_threshold_settings, hooks.FirstBlockCacheConfig)
        sweeps["MagCache"] = list_mag_cache_settings
        if hasattr(hooks, "SeaCacheConfig"):  # diffusers 0.40 has none
            sweeps["SeaCache"] = partial(list_threshold_settings, hooks.SeaCacheConfig, 2, max_consecutive_cached=5)
    return sweeps


def _list_cache_dit_settings(pipe: Pipeline, depth: int, step_count: int, use_taylor_seer: bool) -> list[CacheSetting]:
    import cache_dit

    @contextmanager
    def enable_cache(settings: dict[str, Any]) -> Iterator[None]:
        # The encoder calibrator fails on SD3, whose last block returns no text stream. No block reads the cached one.
        calibrator = cache_dit.TaylorSeerCalibratorConfig(enable_encoder_calibrator=False) if use_taylor_seer else None
        cache_dit.enable_cache(pipe, cache_config=cache_dit.DBCacheConfig(**settings), calibrator_config=calibrator)
        try:
            yield
        finally:
            cache_dit.disable_cache(pipe)

    names = "Fn_compute_blocks", "max_warmup_steps", "max_continuous_cached_steps", "residual_diff_threshold"
    grid = product({1, max(depth // 6, 1)}, [max(2, step_count // 10)], (2, -1), THRESHOLDS)
    return [(x, partial(enable_cache, x)) for x in (dict(zip(names, values, strict=True)) for values in grid)]


@contextmanager
def _enable_diffusers_cache(models: list[Any], config: Any) -> Iterator[None]:
    try:
        for model in models:
            model.enable_cache(config)
        yield
    finally:
        for model in models:
            model.disable_cache()


def _capture_mag_ratios(call_pipeline: Callable[[], object]) -> list[float]:
    """Return MagCache's calibrated ratios, which it only prints."""
    with redirect_stdout(io.StringIO()) as printed:
        call_pipeline()
    line = next(line for line in printed.getvalue().splitlines() if line.startswith("[1.0"))
    return [float(x) for x in line.strip("[]").split(",")]
