"""Times the approximate presets against compiled S², the FP8 baseline, and that baseline with cache-dit.

SD3-medium runs its default call. Wan-1.3B runs the shorter calls of `Case.step_counts`, whose times are scaled to the
default of 50 steps. Each shorter call has these properties of the default call:

- Every baseline: 80% of the steps are guided.
- "compiled-fp8-cache": it evaluates no larger a fraction of the blocks.
- "s2fast-fast": 20% of the steps have dense attention and 40% run a sub-network, on no smaller a fraction of blocks.

"compiled-fp8" runs without Inductor's coordinate descent tuning, which affects only the kernels in the Inductor column
of its profile. To include it, set TORCHINDUCTOR_COORDINATE_DESCENT_TUNING=1 and increase TIMEOUT.
"""

import multiprocessing
from contextlib import suppress
from dataclasses import asdict, replace
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from torch import Tensor

from benchmarks.gpu.cases import FAST, FP8, FP8_CACHE, IDEAL_CACHE, TURBO, Case
from benchmarks.gpu.pipelines import PipelineBenchmark
from benchmarks.gpu.workload import compute_workload, create_baseline_masks, select_seed
from s2fast.bench.step_cache import get_equal_psnr_fraction
from s2fast.bench.timing import measure_seconds
from s2fast.options import Options
from tests.gpu import IS_DRY_RUN

PRECOMPILE_DEPTH = 3  # the first block, a dropped one and the last block
# A preset's call of 5 steps has a step with dense attention, steps with sparse attention and, in turbo, forecasts.
SHORT_CALL_ARGUMENTS = {
    FAST: {"num_inference_steps": 5},
    TURBO: {"num_inference_steps": 5, "step_budget": (0, 1, 3)},
    FP8_CACHE: {"num_inference_steps": 2},
}


class PresetBenchmark(PipelineBenchmark):
    """The model has its full depth and the default options. `case.step_counts` shortens some methods' calls."""

    profiled_methods = (FAST, TURBO, FP8)

    def run_load_phase(self) -> None:
        context = multiprocessing.get_context("spawn")
        receiver, self.start_sender = context.Pipe(duplex=False)
        self.precompiler = context.Process(
            target=precompile_fp8_blocks, args=(self.case, self.scratch_directory, receiver)
        )
        self.precompiler.start()
        super().run_load_phase()

    def select_options(self) -> dict[str, Any]:
        return {}

    def build_pipeline(self) -> None:
        super().build_pipeline()
        self.speed_benchmark.fp8_settings = {}  # coordinate descent tuning would take minutes
        self.speed_benchmark.cache_block_fraction = get_equal_psnr_fraction(self.default_step_count)
        self.seed = Options().s2_seed
        if step_count := self.case.step_counts.get(FAST):
            default = compute_workload(self.block_counts, self.default_step_count, preset="fast")
            self.seed = select_seed(self.block_counts, step_count, default, preset="fast")
            workload = compute_workload(self.block_counts, step_count, preset="fast", s2_seed=self.seed)
            self.result |= {"workload": asdict(workload), "default_workload": asdict(default)}

    def get_step_count(self, name: str) -> int:
        return self.step_count if IS_DRY_RUN else self.case.step_counts.get(name, self.step_count)

    def get_short_arguments(self, name: str) -> dict[str, Any]:
        return SHORT_CALL_ARGUMENTS.get(name, {"num_inference_steps": 1})

    def get_profiled_arguments(self, name: str) -> dict[str, Any]:
        """With CUDA graphs a preset is profiled in its timed call, because a short call can need other graphs."""
        return {} if name in (FAST, TURBO) and self._uses_graphs(name) else self.get_short_arguments(name)

    def _uses_graphs(self, name: str) -> bool:
        return self.speed_benchmark.get_last_run(name).cuda_graphs

    def call_method(self, name: str, **arguments: Any) -> Tensor:
        step_count = arguments.setdefault("num_inference_steps", self.get_step_count(name))
        if name in (FAST, TURBO):
            return self.speed_benchmark.call_method(
                name, **arguments, **({"s2_seed": self.seed} if name == FAST else {})
            )
        masks = create_baseline_masks(self.block_counts, step_count, self.default_step_count)
        return self.speed_benchmark.call_baseline(name, masks, Options().s2_scale, **arguments)

    def run_warm_up_phase(self) -> None:
        """The presets come first, so that a retry after a crash in one of their kernels loses little time."""
        self.build_pipeline()
        with suppress(OSError):  # if that process has failed, the worker compiles the blocks
            self.start_sender.send(None)
        for name in sorted(self.iter_methods(), key=lambda name: name not in (FAST, TURBO)):
            if name == FP8:
                self.precompiler.join()
            with self.guard_method(name):
                self.call_method(name, **self.get_short_arguments(name))
                if name in (FAST, TURBO) and self._uses_graphs(name):
                    self.call_method(name)
            self.release_memory()
        self.precompiler.join()

    def warm_up_device(self) -> None:
        """The other baselines replay graphs, and a short call of a preset takes a large part of its timed call."""
        if FP8_CACHE in self.iter_methods():
            with self.guard_method(FP8_CACHE):
                measure_seconds(partial(self.call_method, FP8_CACHE, **self.get_short_arguments(FP8_CACHE)))

    def run_measure_phase(self) -> None:
        super().run_measure_phase()
        measurements, fraction = self.result["contenders"], self.speed_benchmark.cache_block_fraction
        if FP8 in measurements:
            measurements[IDEAL_CACHE] = {
                "seconds": [fraction * time for time in measurements[FP8]["seconds"]],
                "step_count": measurements[FP8]["step_count"],
                "block_fraction": fraction,
                "is_derived": True,
            }


def precompile_fp8_blocks(case: Case, scratch_directory: Path, start_receiver: Connection) -> None:
    """Fill Inductor's disk cache from a shallow model while the worker compiles the other methods."""
    benchmark = PresetBenchmark(replace(case, depth=PRECOMPILE_DEPTH, step_counts={}), scratch_directory)
    PipelineBenchmark.run_load_phase(benchmark)
    start_receiver.recv()
    benchmark.build_pipeline()
    benchmark.call_method(FP8, **benchmark.get_short_arguments(FP8))
