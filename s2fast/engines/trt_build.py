"""Builds engines with TensorRT 10, TensorRT 11 or TensorRT-RTX. TensorRT-RTX can build without a GPU."""

from collections.abc import Callable
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from tqdm import tqdm

from s2fast.engines.disk_cache import load_or_build
from s2fast.engines.engine import DynamicSizes
from s2fast.engines.trace import OnnxGraph
from s2fast.errors import BackendError

PACKAGES = ("tensorrt", "tensorrt_rtx")  # in order of preference

type Profile = tuple[tuple[str, int, int], ...]  # each dynamic dimension's name, minimum size and maximum size


@cache
def load_tensorrt() -> tuple[Any, Any]:
    """Return the TensorRT module and its logger. The logger must outlive every TensorRT object, so it is cached."""
    trt = import_module(next(filter(find_spec, PACKAGES)))
    if trt.__name__ == "tensorrt" and int(trt.__version__.split(".")[0]) < 10:
        raise BackendError(f"backend='tensorrt' needs TensorRT 10 or later, not {trt.__version__}. Upgrade it.")
    return trt, trt.Logger(trt.Logger.ERROR)


def get_profile(sizes: DynamicSizes) -> Profile:
    """Return the range between consecutive powers of two that contains each size, so that close sizes use one engine.

    Sizes 1 and 2 have the same range, since a CFG batch has two samples and its sub-network one.
    """
    max_sizes = {name: max(2, 1 << (size - 1).bit_length()) for name, size in sorted(sizes.items())}
    return tuple((name, max_size // 2 + 1 if max_size > 2 else 1, max_size) for name, max_size in max_sizes.items())


def load_or_build_engine[T](graph: OnnxGraph, profile: Profile, gpu_name: str, load: Callable[[bytes], T | None]) -> T:
    """Return `load` of the serialized engine, which comes from the disk cache if it is there."""
    trt, _ = load_tensorrt()
    key = repr((trt.__name__, trt.__version__, gpu_name, profile)).encode() + graph.serialized  # which has the dtypes
    return load_or_build(key, lambda: build_engine(graph, profile), load)


def build_engine(graph: OnnxGraph, profile: Profile) -> bytes:
    """Return a serialized engine that is optimized for the maximum sizes in `profile`."""
    trt, logger = load_tensorrt()
    builder = trt.Builder(logger)
    strongly_typed = getattr(trt.NetworkDefinitionCreationFlag, "STRONGLY_TYPED", None)  # optional only in TensorRT 10
    network = builder.create_network(0 if strongly_typed is None else 1 << int(strongly_typed))
    parser = trt.OnnxParser(network, logger)
    if not parser.parse(graph.serialized):
        raise BackendError(
            f"backend='tensorrt' failed to parse a block's graph ({parser.get_error(0)}). Use backend='auto'."
        )
    config, optimization_profile = builder.create_builder_config(), builder.create_optimization_profile()
    if hasattr(trt.BuilderFlag, "TF32"):
        config.clear_flag(trt.BuilderFlag.TF32)
    min_sizes = {name: min_size for name, min_size, _ in profile}
    max_sizes = {name: max_size for name, _, max_size in profile}
    for name, shape in graph.inputs.items():
        if any(isinstance(size, str) for size in shape):
            min_shape, max_shape = (
                [sizes[size] if isinstance(size, str) else size for size in shape] for sizes in (min_sizes, max_sizes)
            )
            optimization_profile.set_shape(name, min_shape, max_shape, max_shape)
    config.add_optimization_profile(optimization_profile)
    with tqdm(desc="Building a TensorRT engine", unit="step", leave=False, disable=None) as progress_bar:
        config.progress_monitor = monitor = _create_progress_monitor(trt, progress_bar)
        engine = builder.build_serialized_network(network, config)
    if monitor.was_interrupted:
        raise KeyboardInterrupt
    if engine is None:
        raise BackendError(
            f"backend='tensorrt' failed to build an engine for sizes up to {max_sizes}; see TensorRT's log above. "
            "Use backend='auto'."
        )
    return bytes(engine)


def _create_progress_monitor(trt: Any, progress_bar: tqdm) -> Any:
    class ProgressMonitor(trt.IProgressMonitor):
        was_interrupted = False

        def phase_start(self, phase_name: str, parent_phase: str | None, num_steps: int) -> None:
            progress_bar.total = (progress_bar.total or 0) + num_steps

        def step_complete(self, phase_name: str, step: int) -> bool:
            """Return whether the build should continue."""
            try:
                progress_bar.update()
            except KeyboardInterrupt:  # TensorRT would discard the exception
                self.was_interrupted = True
            return not self.was_interrupted

        def phase_finish(self, phase_name: str) -> None:
            pass

    return ProgressMonitor()
