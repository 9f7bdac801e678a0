"""Measures the time, memory and error of s2fast and its baselines on one pipeline call."""

import copy
from collections.abc import Container, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any, cast

import torch
from torch import Tensor
from tqdm import tqdm

import s2fast
from s2fast.bench import fp8
from s2fast.bench.discovery import count_blocks, resolve_transformers
from s2fast.bench.memory import get_graph_pool_bytes, measure_memory_growth, measure_peak_bytes
from s2fast.bench.openvino import OpenVinoPass
from s2fast.bench.reference import count_flops, measure_gemm_rate, patch_initial_noise, upcast_pipeline
from s2fast.bench.report import FP8_BASELINES, FP8_CACHE
from s2fast.bench.step_cache import CachedS2, create_static_settings, get_equal_psnr_fraction, select_computed_steps
from s2fast.bench.stock_s2 import run_eager_pass, run_stock_s2
from s2fast.bench.timing import measure_seconds, time_interleaved
from s2fast.bench.torch_compile import CompiledBlocks
from s2fast.errors import BackendError
from s2fast.layers.kernel_selection import get_kernel_rule
from s2fast.options import S2Scale, StepMasks
from s2fast.pipelines.components import Pipeline, find_transformers
from s2fast.pipelines.subclass import STATE_ATTRIBUTE

VARIANT_OPTIONS: dict[str, dict[str, Any]] = {
    "s2fast-fast": {"preset": "fast", "pool": 32, "protect": None},
    "s2fast-turbo": {"preset": "turbo", "pool": 32, "protect": None},
    "s2fast-eager": {"cuda_graphs": False},
    "s2fast-onnx": {"backend": "onnx"},
    "s2fast-tensorrt": {"backend": "tensorrt"},
}
# These allocate outside PyTorch, and retain the memory of their first call.
EXTERNAL_ALLOCATOR_METHODS = ("s2fast-onnx", "openvino-s2")
MAX_REASON_LENGTH = 400
# A stock baseline that takes longer is timed only once. Its warm-up cost is negligible in such a call.
SINGLE_CALL_SECONDS = 60.0


@dataclass
class SpeedMeasurement:
    """The measurements of one method. The fields are JSON keys.

    Attributes:
        seconds: The time of each warm call.
        first_call: The seconds of the cold call. None for the stock baselines.
        peak_bytes: The peak memory beyond the weights.
        error: The relative L2 error against S² in fp32. None for CFG, and without the fp32 reference.
    """

    seconds: list[float] = field(default_factory=list)
    first_call: float | None = None
    peak_bytes: int | None = None
    error: float | None = None


class SpeedBenchmark:
    """Runs the methods of `report.METHOD_LABELS` with the same weights, initial noise and masks."""

    def __init__(self, pipe: Pipeline, arguments: dict[str, Any], **options: Any) -> None:
        pipe.set_progress_bar_config(disable=True)
        self.stock_pipe, self.arguments, self.options = pipe, arguments, options
        self.s2fast_pipe = s2fast.compile(copy.copy(pipe), **options)
        self.pipeline_state = vars(self.s2fast_pipe)[STATE_ATTRIBUTE]
        self.model_names = find_transformers(pipe, self.pipeline_state.description)
        self.model: Any = next(iter(self.model_names))  # a diffusers model
        self.device: torch.device = pipe._execution_device
        self.dtype = cast(torch.dtype, self.model.dtype)
        # Without hardware for the dtype, fp32 is several times faster than any 16-bit path of torch.compile.
        self.has_fp32_baselines = get_kernel_rule(self.device, self.dtype).is_emulated
        self.fp8_settings: dict[str, Any] = dict(fp8.INDUCTOR_SETTINGS)
        self.cache_block_fraction: float | None = None  # None selects it by the call's step count
        self.run: s2fast.Run | None = None
        self.variants: dict[str, Pipeline] = {}

    def call_method(self, name: str, **overrides: Any) -> Tensor:
        """Return the output of method `name`, with `overrides` applied to the arguments.

        All baselines except stock CFG use the masks of the last "s2fast" call, which must have as many steps.
        """
        arguments = _add_seeded_generator(self.arguments | overrides)
        if name == "s2fast":
            result = self.s2fast_pipe(**arguments)[0]
            self.run = s2fast.last_run(self.s2fast_pipe)
            return result
        if name in VARIANT_OPTIONS:
            return self._get_variant(name)(**arguments)[0]
        if name == "s2fast-cfg":
            return self.s2fast_pipe(**arguments, s2_scale=0)[0]
        if name == "stock-cfg":
            return self.stock_pipe(**arguments)[0]
        assert self.run is not None
        masks = [()] * len(self.run.masks) if name.endswith("cfg") else self.run.masks
        return self.call_baseline(name, masks, self.run.s2_scale, **overrides)

    def call_baseline(self, name: str, masks: Sequence[StepMasks], s2_scale: S2Scale, **overrides: Any) -> Tensor:
        """Return the output of baseline `name`. `masks` has the masks of each step."""
        arguments = _add_seeded_generator(self.arguments | overrides)
        if not name.startswith("compiled"):
            forward_pass = self._openvino_pass if name == "openvino-s2" else run_eager_pass
            return run_stock_s2(self.stock_pipe, masks, s2_scale, forward_pass, self.pipeline_state, **arguments)[0]
        pipe, blocks = self._get_compiled(name)
        if self.has_fp32_baselines and name not in FP8_BASELINES:
            arguments = _upcast_arguments(arguments)
        with blocks.activate():
            if name != FP8_CACHE:
                return run_stock_s2(pipe, masks, s2_scale, blocks, self.pipeline_state, **arguments)[0]
            settings = create_static_settings(self._select_computed_steps(masks), len(masks))
            return self._cached_s2.call_pipeline(pipe, masks, s2_scale, settings, self.pipeline_state, arguments)[0]

    def _select_computed_steps(self, masks: Sequence[StepMasks]) -> tuple[int, ...]:
        """Return the steps that cache-dit computes. Before any s2fast call, the pipeline is assumed to run CFG."""
        branch_count = 2
        if self.run is not None:
            branch_count = round(self.run.cfg_block_evaluations / (self._depth * len(self.run.masks)))
        fraction = self.cache_block_fraction or get_equal_psnr_fraction(len(masks))
        return select_computed_steps(masks, self._depth, branch_count, fraction)

    def get_last_run(self, name: str) -> s2fast.Run | None:
        """Return `last_run` of the pipeline that the s2fast method `name` calls."""
        return s2fast.last_run(self.variants.get(name, self.s2fast_pipe))

    def describe_compiled_baseline(self, name: str = "compiled-s2") -> dict[str, Any]:
        """Return the attention kernel, the use of CUDA graphs and the notes of a `torch.compile` baseline."""
        blocks = self._get_compiled(name)[1]
        notes = [blocks.eager_reason] if blocks.eager_reason else []
        metadata: dict[str, Any] = {"attention": blocks.attention, "notes": notes}
        metadata["cuda_graphs"] = blocks.graphs is not None and name != FP8_CACHE
        metadata |= {"block_fraction": self._cached_s2.block_fraction} if name == FP8_CACHE else {}
        return metadata | {"total_captures": blocks.graphs.capture_count if blocks.graphs else 0}

    def _get_compiled(self, name: str) -> tuple[Pipeline, CompiledBlocks]:
        return self._fp8_baseline if name in FP8_BASELINES else self._compiled_baseline

    def _get_variant(self, name: str) -> Pipeline:
        if name not in self.variants:
            options: dict[str, Any] = self.options | VARIANT_OPTIONS[name]
            self.variants[name] = s2fast.compile(copy.copy(self.stock_pipe), **options)
        return self.variants[name]

    def measure_methods(
        self, names: Iterable[str], repeat_count: int, run_reference: bool = True, optional: Container[str] = ()
    ) -> dict[str, Any]:
        """Return the measurements of "s2fast" and the methods `names`, under the keys of the result file.

        Each method gets `repeat_count` timed calls. Without `run_reference`, the errors and "flops" are None. A method
        in `optional` that cannot run is skipped, with the reason in "notes".
        """
        measurements = {name: SpeedMeasurement() for name in ("s2fast", *names)}
        for name in VARIANT_OPTIONS.keys() & measurements.keys():
            self._get_variant(name)  # an unsupported variant raises before anything is timed
        expected, flops = None, None
        with patch_initial_noise(self.stock_pipe, self.dtype):
            outputs, notes = self._warm_up_methods(measurements, optional)
            untimed = {name: partial(self.call_method, name) for name in measurements if not measurements[name].seconds}
            for name, times in time_interleaved(untimed, repeat_count).items():
                measurements[name].seconds = times
            if run_reference:
                with suppress(torch.OutOfMemoryError):  # the times are still useful without the reference
                    expected, flops = self._run_fp32_reference()
        for name, output in outputs.items():
            if expected is not None and not name.endswith("cfg"):
                measurements[name].error = float((output.float() - expected).norm() / expected.norm())
        compiled = self.describe_compiled_baseline() if measurements.keys() & {"compiled-s2", "compiled-cfg"} else {}
        fp8_baselines = {name: self.describe_compiled_baseline(name) for name in FP8_BASELINES if name in measurements}
        notes += dict.fromkeys(note for x in (compiled, *fp8_baselines.values()) for note in x.get("notes", ()))
        return {
            "contenders": measurements,
            "peer_in_fp32": self.has_fp32_baselines,
            "peer_graphs": compiled.get("cuda_graphs", False),
            "openvino": self._openvino_pass.metadata if "openvino-s2" in measurements else None,
            "fp8_baselines": fp8_baselines,
            "notes": notes,
            "run": self.run,
            "weight_bytes": sum(x.nbytes for model in self.model_names for x in model.parameters()),
            "flops": flops,
            "gemm_rate": measure_gemm_rate(self.device, self.dtype),
        }

    def _warm_up_methods(
        self, measurements: dict[str, SpeedMeasurement], optional: Container[str]
    ) -> tuple[dict[str, Tensor], list[str]]:
        """Return each method's output, and a note for each `optional` method that it removes from `measurements`."""
        outputs, notes = {}, []
        for name in tqdm(list(measurements), "Warming up", disable=None):
            try:
                outputs[name] = self._warm_up_method(name, measurements[name])
            except Exception as error:  # torchao and cache-dit can raise any exception on an untested model
                if name not in optional or not (isinstance(error, BackendError) or name in FP8_BASELINES):
                    raise
                del measurements[name]
                notes.append(f"Skipped {name}: {' '.join(str(error).split())[:MAX_REASON_LENGTH]}")
        return outputs, notes

    def _warm_up_method(self, name: str, measurement: SpeedMeasurement) -> Tensor:
        """Return the output of method `name`, and store its cold time and peak memory in `measurement`."""
        outputs: list[Tensor] = []
        times: list[float] = []

        def time_method() -> None:
            times.append(measure_seconds(lambda: outputs.append(self.call_method(name))))

        if name in EXTERNAL_ALLOCATOR_METHODS:
            measurement.peak_bytes, measurement.first_call = measure_memory_growth(time_method, self.device), times[0]
            return outputs[-1]
        initial_pool_bytes = get_graph_pool_bytes(self.device)
        if not name.startswith("stock"):
            time_method()
            measurement.first_call = times[0]
        measurement.peak_bytes = (
            measure_peak_bytes(time_method, self.device) + get_graph_pool_bytes(self.device) - initial_pool_bytes
        )
        if name.startswith("stock") and times[0] > SINGLE_CALL_SECONDS:
            measurement.seconds = times
        return outputs[-1]

    def _run_fp32_reference(self) -> tuple[Tensor, int]:
        """Return the output of S² with stock blocks in fp32, and the matmul FLOPs of s2fast's execution plans."""
        options: dict[str, Any] = self.options | {"backend": "stock", "attention": "auto", "cuda_graphs": False}
        pipe = s2fast.compile(copy.copy(self.stock_pipe), **options)
        with upcast_pipeline(pipe):
            return count_flops(lambda: pipe(**_add_seeded_generator(_upcast_arguments(self.arguments)))[0])

    @cached_property
    def _openvino_pass(self) -> OpenVinoPass:
        assert self.run is not None
        model_count = 1 + len({mask for step_masks in self.run.masks for mask in step_masks})
        parameter_count = sum(x.numel() for model in self.model_names for x in model.parameters())
        return OpenVinoPass(self.device, self.dtype, model_count * parameter_count)

    @cached_property
    def _compiled_baseline(self) -> tuple[Pipeline, CompiledBlocks]:
        pipe = self.stock_pipe
        if self.has_fp32_baselines:
            with upcast_pipeline(pipe):
                pipe = copy.deepcopy(pipe)
        return pipe, CompiledBlocks(self.device, self.dtype)

    @cached_property
    def _fp8_baseline(self) -> tuple[Pipeline, CompiledBlocks]:
        fp8.check_fp8_support(self.device, self.dtype)
        pipe = copy.copy(self.stock_pipe)
        vars(pipe).update({name: fp8.create_fp8_model(model) for model, name in self.model_names.items()})
        return pipe, CompiledBlocks(self.device, self.dtype, self.fp8_settings)

    @cached_property
    def _cached_s2(self) -> CachedS2:
        return CachedS2(self._fp8_baseline[1])

    @cached_property
    def _depth(self) -> int:
        return count_blocks(resolve_transformers(self.stock_pipe, self.arguments))


def _add_seeded_generator(arguments: dict[str, Any]) -> dict[str, Any]:
    return arguments | {"generator": torch.Generator().manual_seed(0)}


def _upcast_arguments(arguments: dict[str, Any]) -> dict[str, Any]:
    return {name: x.float() if isinstance(x, Tensor) else x for name, x in arguments.items()}
