"""Measures the PSNR of each method that saves work, against the same method's run with all steps computed."""

import copy
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from inspect import signature
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from tqdm import tqdm

import s2fast
from s2fast.bench import cache_baselines
from s2fast.bench.discovery import count_blocks, resolve_transformers
from s2fast.bench.timing import time_call
from s2fast.calibration.step_search import compute_psnr
from s2fast.guidance.forecast.step_budget import count_computed_steps
from s2fast.options import Placement
from s2fast.pipelines.components import Pipeline

STEP_FRACTIONS = 0.25, 0.34, 0.43, 0.52, 0.62
DEFAULT, CALIBRATED, TURBO = "S², step_budget", "S², calibrated step_budget", "S², turbo preset"


@dataclass(frozen=True)
class FidelityPoint:
    """One measured setting. `work` is its block evaluations divided by those of stock CFG. The fields are JSON keys."""

    setting: dict[str, Any]
    work: float
    seconds: float
    psnr: float


def compute_pareto_frontier(points: list[FidelityPoint]) -> list[FidelityPoint]:
    """Return the points whose PSNR exceeds that of all points with less work, in order of work."""
    frontier: list[FidelityPoint] = []
    for point in sorted(points, key=lambda point: (point.work, -point.psnr)):
        if not frontier or point.psnr > frontier[-1].psnr:
            frontier.append(point)
    return frontier


def interpolate_psnr(points: list[FidelityPoint], work: float) -> float | None:
    """Return the PSNR of the Pareto frontier at `work`, or None if all `points` need more work."""
    frontier = compute_pareto_frontier(points)
    work_values, psnr_values = [point.work for point in frontier], [point.psnr for point in frontier]
    return float(np.interp(work, work_values, psnr_values)) if work >= work_values[0] else None


class FidelityBenchmark:
    """Compares the methods on one stock pipeline and one set of call arguments, with the same initial noise."""

    def __init__(self, pipe: Pipeline, arguments: dict[str, Any], **options: Any) -> None:
        pipe.set_progress_bar_config(disable=True)
        self.stock_pipe, self.arguments, self.options = pipe, arguments, options
        self.step_count = (
            arguments.get("num_inference_steps") or signature(pipe).parameters["num_inference_steps"].default
        )
        self.transformers = resolve_transformers(pipe, arguments)
        self._call_pipeline(pipe)  # warm-up
        self.cfg_result, self.cfg_seconds, self.cfg_sample_count = self._measure_stock_call()

    def measure_methods(self) -> dict[str, Any]:
        """Return each method's points. A baseline that fails on this pipeline is skipped, with a note."""
        s2fast_methods: dict[str, Callable[[], Iterator[FidelityPoint]]] = {
            DEFAULT: partial(self._measure_budgets, STEP_FRACTIONS),
            CALIBRATED: self._measure_calibrated_budgets,
            TURBO: partial(self._measure_budgets, [None], preset="turbo"),
            "CFG, step_budget": partial(self._measure_budgets, STEP_FRACTIONS, s2_scale=0),
        }
        baselines: dict[str, Callable[[], Iterator[FidelityPoint]]] = {}
        for name, scheduler in cache_baselines.create_solvers(self.stock_pipe.scheduler).items():
            baselines[f"S², fewer {name} steps"] = partial(self._measure_fewer_steps, scheduler)
            baselines[f"CFG, fewer {name} steps"] = partial(self._measure_fewer_steps, scheduler, s2_scale=0)
        models, depth = list(self.transformers), count_blocks(self.transformers)
        call_pipeline = partial(self._call_pipeline, self.stock_pipe, seed=1)
        sweeps = cache_baselines.get_cache_sweeps(self.stock_pipe, models, depth, self.step_count, call_pipeline)
        for name, sweep in sweeps.items():
            baselines[f"CFG, {name}"] = partial(self._measure_cache, sweep)
        methods: dict[str, list[FidelityPoint]] = {}
        notes = []
        for name, measure_method in tqdm((s2fast_methods | baselines).items(), unit="method", disable=None):
            try:
                if points := list(measure_method()):
                    methods[name] = points
            except Exception as error:
                if name in s2fast_methods or isinstance(error, torch.OutOfMemoryError):
                    raise
                notes.append(f"Skipped {name}: {error!r}")
        return {"steps": self.step_count, "cfg_seconds": self.cfg_seconds, "methods": methods, "notes": notes}

    def _measure_budgets(self, budgets: Iterable[float | Placement | None], **options: Any) -> Iterator[FidelityPoint]:
        settings = [{"step_budget": budget} for budget in budgets]
        return self._measure_settings(self.stock_pipe.scheduler, settings, options)

    def _measure_calibrated_budgets(self) -> Iterator[FidelityPoint]:
        """Calibrate on seed 1, so that the budgets are not tuned on the noise that measures them."""
        calibration = s2fast.calibrate(self.stock_pipe, step_budgets=STEP_FRACTIONS, **self._make_seeded_arguments(1))
        return self._measure_budgets(list(calibration.step_budgets.values()))

    def _measure_fewer_steps(self, scheduler: Any, **options: Any) -> Iterator[FidelityPoint]:
        settings = [{"num_inference_steps": count_computed_steps(x, self.step_count)} for x in STEP_FRACTIONS]
        return self._measure_settings(scheduler, settings, options)

    def _measure_settings(
        self, scheduler: Any, settings: list[dict[str, Any]], options: dict[str, Any]
    ) -> Iterator[FidelityPoint]:
        """Yield a point for each of `settings`, which override the call arguments. `options` go to `compile`."""
        pipe = copy.copy(self.stock_pipe)
        vars(pipe)["scheduler"] = scheduler
        s2fast.warmup(s2fast.compile(pipe, **self.options | options), **self.arguments)
        expected, cfg_block_count = self._call_pipeline(pipe, step_budget=1), _get_last_run(pipe).cfg_block_evaluations
        for setting in settings:
            result, seconds = time_call(partial(self._call_pipeline, pipe, **setting))
            work = _get_last_run(pipe).block_evaluations / cfg_block_count
            yield FidelityPoint(setting, work, seconds, compute_psnr(result, expected))

    def _measure_cache(self, sweep: cache_baselines.Sweep) -> Iterator[FidelityPoint]:
        for setting, enable_cache in sweep():
            with enable_cache():
                result, seconds, sample_count = self._measure_stock_call()
            work = sample_count / self.cfg_sample_count
            yield FidelityPoint(setting, work, seconds, compute_psnr(result, self.cfg_result))

    def _measure_stock_call(self) -> tuple[Tensor, float, int]:
        """Return the result and the seconds of a stock call, and the number of samples that its blocks processed.

        The count comes from each block's last linear layer, because a cache can call a block and skip its body.
        """
        sample_counts: list[int] = []
        with ExitStack() as hooks:
            for block in (block for transformer in self.transformers.values() for block in transformer.blocks):
                layer = [x for x in block.modules() if isinstance(x, nn.Linear)][-1]
                hooks.enter_context(layer.register_forward_pre_hook(lambda _, args: sample_counts.append(len(args[0]))))
            return *time_call(partial(self._call_pipeline, self.stock_pipe)), sum(sample_counts)

    def _call_pipeline(self, pipe: Pipeline, seed: int = 0, **overrides: Any) -> Tensor:
        return torch.as_tensor(pipe(**self._make_seeded_arguments(seed) | overrides)[0])

    def _make_seeded_arguments(self, seed: int) -> dict[str, Any]:
        return self.arguments | {"generator": torch.Generator().manual_seed(seed)}


def _get_last_run(pipe: Pipeline) -> s2fast.Run:
    run = s2fast.last_run(pipe)
    assert run is not None
    return run
