"""The interface that the onnxruntime and TensorRT modules implement."""

from collections.abc import Callable, Hashable, Mapping
from importlib import import_module
from importlib.util import find_spec
from typing import Protocol, cast

import torch
from torch import Tensor

from s2fast.engines.trace import OnnxGraph
from s2fast.errors import BackendError

RUNTIME_MODULES = {"onnx": "s2fast.engines.ort", "tensorrt": "s2fast.engines.trt"}  # by `backend`

type DynamicSizes = Mapping[str, int]  # the size of each dynamic dimension, by name
# Reads the inputs and writes into the outputs. Both are contiguous tensors, by their names in the graph.
type Engine = Callable[[Mapping[str, Tensor], Mapping[str, Tensor]], None]


class EngineRuntime(Protocol):
    """The functions of each module in `RUNTIME_MODULES`."""

    def compute_attention(self, q: Tensor, k: Tensor, v: Tensor, mask: None = None) -> Tensor:
        """Return the attention of (B, T, heads, d) tensors, traced as the operators that this runtime runs fastest."""

    def check_support(self, device: torch.device | None = None, dtype: torch.dtype | None = None) -> None:
        """Raise `BackendError` if the runtime is unavailable, or does not support `device` and `dtype`."""

    def get_profile(self, sizes: DynamicSizes) -> Hashable:
        """Return a key that is equal for all sizes that one engine can run."""

    def load_engine(self, graph: OnnxGraph, sizes: DynamicSizes, device: torch.device, dtype: torch.dtype) -> Engine:
        """Return an engine that runs `graph` at every size in the profile of `sizes`."""


def require_packages(feature: str, extra: str, *runtime_packages: str) -> None:
    """Raise `BackendError` unless onnx, onnxscript and one of any `runtime_packages` are installed.

    The message names the `feature` that needs them, and the `extra` of s2fast that installs them.
    """
    for alternatives in (("onnx",), ("onnxscript",), runtime_packages):
        if alternatives and not any(map(find_spec, alternatives)):
            names = " or ".join(alternatives)
            raise BackendError(f'{feature} needs the {names} package: pip install "s2fast[{extra}]".')


def load_runtime(backend: str) -> EngineRuntime:
    runtime = cast(EngineRuntime, import_module(RUNTIME_MODULES[backend]))
    runtime.check_support()
    return runtime
