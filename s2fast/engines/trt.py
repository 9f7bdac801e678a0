"""The `EngineRuntime` for TensorRT. It runs engines on PyTorch's buffers, ordered with PyTorch's current stream.

This module needs a GPU. `trt_build` builds the engines.
"""

from collections.abc import Hashable, Mapping
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, cuda

from s2fast.engines.block_graph import compute_standard_attention
from s2fast.engines.engine import DynamicSizes, Engine, require_packages
from s2fast.engines.streams import use_private_stream
from s2fast.engines.trace import OnnxGraph
from s2fast.engines.trt_build import PACKAGES, get_profile, load_or_build_engine, load_tensorrt
from s2fast.errors import BackendError

__all__ = ["check_support", "compute_attention", "get_profile", "load_engine"]

DEVICE_TYPE = "cuda"
ALIGNMENT_BYTES = 256  # which TensorRT requires of every tensor's address
compute_attention = compute_standard_attention


def check_support(device: torch.device | None = None, dtype: torch.dtype | None = None) -> None:
    require_packages("backend='tensorrt'", "tensorrt", *PACKAGES)
    if not cuda.is_available():
        raise BackendError("backend='tensorrt' needs a GPU, and PyTorch finds no CUDA device. Use backend='auto'.")
    if device is not None and device.type != DEVICE_TYPE:
        raise BackendError(f"backend='tensorrt' needs the model on a GPU, not on {device.type}. Call pipe.to('cuda').")


def load_engine(graph: OnnxGraph, sizes: DynamicSizes, device: torch.device, dtype: torch.dtype) -> Engine:
    trt, logger = load_tensorrt()
    gpu_name = f"{cuda.get_device_name(device)} {cuda.get_device_capability(device)}"
    with cuda.device(device):
        runtime = trt.Runtime(logger)
        engine = load_or_build_engine(graph, get_profile(sizes), gpu_name, runtime.deserialize_cuda_engine)
    context_config = allocation_strategy = trt.ExecutionContextAllocationStrategy.USER_MANAGED
    # By default, TensorRT-RTX starts with fallback kernels and replaces them in later calls.
    if hasattr(trt, "DynamicShapesKernelSpecializationStrategy"):
        context_config = engine.create_runtime_config()
        context_config.set_execution_context_allocation_strategy(allocation_strategy)
        eager_strategy = trt.DynamicShapesKernelSpecializationStrategy.EAGER
        context_config.dynamic_shapes_kernel_specialization_strategy = eager_strategy
    # For each set of input shapes: an execution context, its workspace size, and the runtime, which must outlive it.
    # The first enqueue after a change of shape is slow, so a context is not reused for other shapes.
    contexts: dict[Hashable, tuple[Any, int, Any]] = {}

    def run_engine(inputs: Mapping[str, Tensor], outputs: Mapping[str, Tensor]) -> None:
        with cuda.device(device):
            if (shapes := tuple(x.shape for x in inputs.values())) not in contexts:
                context = engine.create_execution_context(context_config)
                _require_success(context is not None, "create an execution context")
                are_shapes_set = all(context.set_input_shape(name, tuple(x.shape)) for name, x in inputs.items())
                _require_success(are_shapes_set, "set the input shapes")
                contexts[shapes] = context, context.update_device_memory_size_for_shapes(), runtime
            context, workspace_size, _ = contexts[shapes]
            # PyTorch's allocator is stream-ordered, so consecutive engines reuse the same memory.
            workspace = torch.empty(workspace_size, dtype=torch.uint8, device=device)
            context.set_device_memory(workspace.data_ptr(), workspace_size)
            # A weight may be an unaligned view into a file's buffer.
            tensors = {name: x.clone() if x.data_ptr() % ALIGNMENT_BYTES else x for name, x in inputs.items()}
            tensors.update(outputs)
            are_addresses_set = all(context.set_tensor_address(name, x.data_ptr()) for name, x in tensors.items())
            _require_success(are_addresses_set, "bind the tensors")
            # On the default stream, TensorRT synchronizes the device. The caller's stream waits for the private one,
            # so the allocator cannot reuse these tensors before the engine has finished.
            is_default_stream = cuda.current_stream(device) == cuda.default_stream(device)
            with use_private_stream(device, "tensorrt") if is_default_stream else nullcontext():
                _require_success(context.execute_async_v3(cuda.current_stream(device).cuda_stream), "run an engine")

    return run_engine


def _require_success(succeeded: bool, action: str) -> None:
    if not succeeded:
        raise BackendError(f"backend='tensorrt' failed to {action}; see TensorRT's log above. Use backend='auto'.")
