"""Times whole pipeline calls with the methods of `s2fast bench`."""

import inspect
import math
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from functools import partial
from itertools import count, cycle
from traceback import format_exc
from typing import Any

import diffusers
import pytest
import torch
from filelock import FileLock
from torch import Tensor

from benchmarks.builders import add_lora
from benchmarks.gpu.benchmark import CaseBenchmark
from benchmarks.gpu.cases import CALLBACK, COMPILED_S2, LORA_CHANGES
from benchmarks.gpu.profiling import create_profiler, get_kernel_durations, summarize_kernels
from benchmarks.gpu.worker import get_crash_directory, read_crashes
from benchmarks.gpu.workload import compute_workload, select_default_mask_options, select_shallow_options
from s2fast.bench import fp8
from s2fast.bench.benchmark import SpeedBenchmark
from s2fast.bench.model_configs import MODEL_CONFIGS
from s2fast.bench.timing import measure_seconds, time_call
from s2fast.errors import BackendError
from s2fast.pipelines.components import Pipeline
from tests.gpu import IS_DRY_RUN
from tests.support.fp8_gemm import emulate_fp8_gemm
from tests.support.real_width import build_real_width_pipeline

BLOCK_COUNT_KEYS = ("n_layers", "num_layers", "num_single_layers")
RUN_FIELDS = ("backend", "attention", "cuda_graphs", "overhead", "notes", "approximations", "forecast_steps")


def get_block_counts(config: Mapping[str, Any]) -> list[int]:
    return [config[key] for key in BLOCK_COUNT_KEYS if key in config]


class PipelineBenchmark(CaseBenchmark):
    """Times each of `case.methods` on one real-width pipeline. A `name` parameter is the name of a method."""

    profiled_methods: Sequence[str] = ("s2fast", COMPILED_S2)

    def run_load_phase(self) -> None:
        super().run_load_phase()
        _ = diffusers.StableDiffusion3Pipeline  # triggers the slow imports that all pipelines share
        if IS_DRY_RUN:
            emulate_fp8_gemm(pytest.MonkeyPatch())
        self.result["errors"] |= read_crashes(self.scratch_directory, self.case)

    def build_pipeline(self) -> None:
        model, size = self.case.model or self.case.name, self.case.size
        model_config = MODEL_CONFIGS[model]
        torch.zeros(1, device=self.device)  # creates the CUDA context outside the lock
        # The weights are created in fp32, so one worker builds at a time. A suspended worker must not hold `gpu_lock`.
        with FileLock(self.scratch_directory / "build.lock"):
            step_count = self.case.step_count or model_config.step_count
            pipe, arguments = build_real_width_pipeline(
                model, str(self.device), torch.bfloat16, step_count, self.case.depth, size
            )
            self.release_memory()
        self.modify_pipeline(pipe)
        parameters = inspect.signature(type(pipe.transformer).__init__).parameters
        full_config = {name: parameter.default for name, parameter in parameters.items()} | dict(model_config.config)
        self.block_counts, self.full_counts = get_block_counts(pipe.transformer.config), get_block_counts(full_config)
        self.step_count, self.default_step_count = arguments["num_inference_steps"], model_config.step_count
        self.default_workload = compute_workload(self.full_counts, model_config.step_count)
        options = self.select_options()
        self.speed_benchmark = SpeedBenchmark(pipe, arguments, **options)
        self.speed_benchmark.has_fp32_baselines = False  # as on a GPU, even in a dry run on a CPU that emulates bf16
        self.outputs: dict[str, Tensor] = {}
        self.result |= {
            "size": "×".join(str(arguments[name]) for name in ("height", "width", "num_frames") if name in arguments),
            "depth": sum(self.block_counts),
            "full_depth": sum(self.full_counts),
            "step_count": self.step_count,
            "default_step_count": model_config.step_count,
            "options": options,
            "workload": asdict(compute_workload(self.block_counts, self.step_count, **options)),
            "default_workload": asdict(self.default_workload),
        }

    def select_options(self) -> dict[str, Any]:
        """Return the options of `compile` with which a reduced call costs what the default call does."""
        if self.block_counts != self.full_counts:
            return select_shallow_options(sum(self.block_counts), self.step_count, self.default_workload)
        if self.step_count != self.default_step_count:
            return select_default_mask_options(self.block_counts, self.step_count, self.default_workload)
        return {}

    def get_step_count(self, name: str) -> int:
        return self.step_count

    def get_short_arguments(self, name: str) -> dict[str, Any]:
        return {"num_inference_steps": min(max(self.step_count // 4, 1), 4)}

    def get_profiled_arguments(self, name: str) -> dict[str, Any]:
        return self.get_short_arguments(name)

    def modify_pipeline(self, pipe: Pipeline) -> None:
        """Change the stock pipeline before any method uses it."""

    def call_method(self, name: str, **arguments: Any) -> Tensor:
        if name != CALLBACK:
            return self.speed_benchmark.call_method(name, **arguments)
        if "callback_on_step_end" in inspect.signature(self.speed_benchmark.stock_pipe.__call__).parameters:
            arguments["callback_on_step_end"] = lambda pipe, step_index, timestep, tensors: tensors
        else:
            arguments["callback"] = lambda step_index, timestep, latents: None
        return self.speed_benchmark.call_method("s2fast", **arguments)

    def iter_methods(self) -> Iterator[str]:
        return (name for name in self.case.methods if name not in self.result["errors"])

    @contextmanager
    def guard_method(self, name: str) -> Iterator[None]:
        """Store an exception as the error of method `name`, and continue.

        After a crash or a lost CUDA context its file remains, and the scheduler repeats the case without it.
        """
        path = get_crash_directory(self.scratch_directory, self.case) / name
        path.write_text("The worker exited or timed out in a call of this method.", encoding="utf-8")
        try:
            yield
        except Exception:
            self.result["errors"][name] = format_exc()
            path.write_text(format_exc(), encoding="utf-8")
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)  # raises if the context is lost
        path.unlink()

    def run_warm_up_phase(self) -> None:
        """A short call compiles. A full call captures the graphs of all masks, which stock methods do not have."""
        self.build_pipeline()
        for name in self.iter_methods():
            with self.guard_method(name):
                self.call_method(name, **self.get_short_arguments(name))
            self.release_memory()
        for name in self.iter_methods():
            if not name.startswith("stock") and name != CALLBACK:
                with self.guard_method(name):
                    for _ in range(self.case.warmup_call_count if name == "s2fast" else 1):
                        self.call_method(name)
                self.release_memory()

    def warm_up_device(self) -> None:
        """Refill the allocator's cache and raise the GPU's clock."""
        for name in self.iter_methods():
            with self.guard_method(name):
                measure_seconds(partial(self.call_method, name, **self.get_short_arguments(name)))

    def run_measure_phase(self) -> None:
        self.warm_up_device()
        measurements = {name: {"seconds": [], "step_count": self.get_step_count(name)} for name in self.iter_methods()}
        for _ in range(1 if IS_DRY_RUN else self.case.repeat_count):
            for name in self.iter_methods():
                with self.guard_method(name):
                    self._time_call(name, measurements[name])
        self.result["contenders"] = measurements = {name: measurements[name] for name in self.iter_methods()}
        self.release_memory()
        baseline_step_count = measurements.get(COMPILED_S2, {}).get("step_count")
        for name, measurement in measurements.items():
            if not self.outputs[name].isfinite().all():
                self.result["errors"][name] = f"The output of {name} contains NaN or infinity."
            elif name != COMPILED_S2 and measurement["step_count"] == baseline_step_count:
                expected = self.outputs[COMPILED_S2].float()
                distance = float((self.outputs[name].float() - expected).norm() / expected.norm())
                measurement["distance_from_peer"] = distance if math.isfinite(distance) else None

    def _time_call(self, name: str, measurement: dict[str, Any]) -> None:
        """Time one call of method `name`, and add its time and its description to `measurement`."""
        is_compiled = name.startswith("compiled")
        capture_count = self.speed_benchmark.describe_compiled_baseline(name)["total_captures"] if is_compiled else 0
        self.outputs[name], duration = time_call(partial(self.call_method, name))
        measurement["seconds"].append(duration)
        if is_compiled:
            measurement |= self.speed_benchmark.describe_compiled_baseline(name)
            if measurement["total_captures"] > capture_count:
                raise RuntimeError(f"{name} captured graphs in a timed call, so its time is too high.")
        elif name.startswith("s2fast"):
            run = self.speed_benchmark.get_last_run(name)
            measurement |= {field: getattr(run, field) for field in RUN_FIELDS}
            measurement.setdefault("captures", []).append(run.captures)

    def run_profile_phase(self) -> None:
        profiles = self.result["profiles"] = {}
        for name in self.iter_methods():
            if name in self.profiled_methods:
                with self.record_error(f"profile of {name}"):
                    profiles[name] = self._profile_method(name)

    def _profile_method(self, name: str) -> dict[str, Any]:
        arguments = self.get_profiled_arguments(name)
        with create_profiler(self.device) as profiler, self.gpu_lock:
            duration = measure_seconds(partial(self.call_method, name, **arguments))
            self.release_memory()
        measurement = {
            "step_count": arguments.get("num_inference_steps", self.get_step_count(name)),
            "seconds": duration,
        }
        return measurement | summarize_kernels(get_kernel_durations(profiler, self.device))


class LoraBenchmark(PipelineBenchmark):
    """Two loaded LoRAs. Each call of a method in `LORA_CHANGES` follows a switch, or has a scale that is new."""

    def modify_pipeline(self, pipe: Pipeline) -> None:
        self.adapters, self.scales = cycle(("first", "second")), (1 - index / 100 for index in count(1))
        for _ in range(2):
            self.adapter = next(self.adapters)
            add_lora(pipe, self.adapter)

    def call_method(self, name: str, **arguments: Any) -> Tensor:
        if name not in LORA_CHANGES:
            return super().call_method(name, **arguments)
        if name == "s2fast-lora-switch":
            self.adapter = next(self.adapters)
            self.speed_benchmark.stock_pipe.set_adapters([self.adapter])
        elif name == "s2fast-lora-weight":
            self.speed_benchmark.stock_pipe.set_adapters([self.adapter], [next(self.scales)])
        else:
            arguments["joint_attention_kwargs"] = {"scale": next(self.scales)}
        return self.speed_benchmark.call_method("s2fast", **arguments)

    def run_warm_up_phase(self) -> None:
        super().run_warm_up_phase()
        for _ in range(2):  # a full call with each adapter
            with self.guard_method("s2fast-lora-switch"):
                self.call_method("s2fast-lora-switch")

    def run_profile_phase(self) -> None:
        with self.gpu_lock:  # the last timed call changed the scale, and the profile must contain no capture
            measure_seconds(partial(self.call_method, "s2fast", **self.get_short_arguments("s2fast")))
        super().run_profile_phase()


class TorchaoFp8Benchmark(PipelineBenchmark):
    """The blocks' linear layers, except for the modulation, in torchao's FP8 with a scale for each row."""

    def run_load_phase(self) -> None:
        super().run_load_phase()
        try:
            fp8.check_fp8_support(self.device, torch.bfloat16)
        except BackendError as error:
            self.result["skipped"] = str(error)

    def modify_pipeline(self, pipe: Pipeline) -> None:
        fp8.quantize_blocks(pipe.transformer)


class FirstCallBenchmark(PipelineBenchmark):
    """The first call of a process, with no compiled Triton kernel on disk."""

    def run_warm_up_phase(self) -> None:
        os.environ["TRITON_CACHE_DIR"] = str(self.scratch_directory / "empty-triton-cache")
        self.build_pipeline()

    def run_measure_phase(self) -> None:
        self.result["first_call_seconds"] = measure_seconds(partial(self.speed_benchmark.call_method, "s2fast"))

    def run_profile_phase(self) -> None:
        """A first call cannot be repeated."""
