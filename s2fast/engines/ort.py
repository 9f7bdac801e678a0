"""The `EngineRuntime` for onnxruntime. It runs graphs directly on PyTorch's buffers."""

from collections.abc import Hashable, Mapping

import torch
from torch import Tensor

from s2fast.engines.engine import DynamicSizes, Engine, require_packages
from s2fast.engines.trace import OnnxGraph
from s2fast.errors import BackendError

PROVIDERS = {"cpu": "CPUExecutionProvider", "cuda": "CUDAExecutionProvider"}
ELEMENT_TYPES = {torch.float32: 1, torch.float16: 10, torch.bfloat16: 16}  # values of onnx.TensorProto.DataType
LOG_SEVERITY_ERROR = 3


def compute_attention(q: Tensor, k: Tensor, v: Tensor, mask: None = None) -> Tensor:
    """Trace onnxruntime's `MultiHeadAttention`. The standard operators would materialize the whole score matrix."""
    inputs = [x.flatten(2) for x in (q, k, v)]
    output = torch.onnx.ops.symbolic(
        "com.microsoft::MultiHeadAttention",
        inputs,
        {"num_heads": q.shape[2]},
        dtype=q.dtype,
        shape=inputs[0].shape,
        version=1,
    )
    return output.unflatten(2, q.shape[2:])


def check_support(device: torch.device | None = None, dtype: torch.dtype | None = None) -> None:
    require_packages("backend='onnx'", "onnx", "onnxruntime")
    import onnxruntime

    if device is None:
        return
    if PROVIDERS.get(device.type) not in onnxruntime.get_available_providers():
        raise BackendError(
            f"backend='onnx' is not supported: the installed onnxruntime has no execution provider for {device.type}. "
            "For CUDA, install onnxruntime-gpu instead of onnxruntime."
        )
    if dtype not in ELEMENT_TYPES or (device.type, dtype) == ("cpu", torch.bfloat16):
        raise BackendError(
            f"backend='onnx' is not supported: onnxruntime has no {dtype} kernels on {device.type}. "
            "Use torch.float32 or torch.float16."
        )


def get_profile(sizes: DynamicSizes) -> Hashable:
    """One session runs every size."""
    return None


def load_engine(graph: OnnxGraph, sizes: DynamicSizes, device: torch.device, dtype: torch.dtype) -> Engine:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.log_severity_level = LOG_SEVERITY_ERROR
    options.enable_mem_pattern = False  # it caches a memory plan for every input shape, without a limit
    # Spinning idle threads would take CPU time from the next block's session.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    provider_options = {"device_id": device.index, "use_tf32": 0} if device.type == "cuda" else {}
    session = onnxruntime.InferenceSession(graph.serialized, options, [(PROVIDERS[device.type], provider_options)])

    def run_session(inputs: Mapping[str, Tensor], outputs: Mapping[str, Tensor]) -> None:
        binding = session.io_binding()
        for bind, tensors in ((binding.bind_input, inputs), (binding.bind_output, outputs)):
            for name, x in tensors.items():
                bind(name, device.type, device.index or 0, ELEMENT_TYPES[x.dtype], tuple(x.shape), x.data_ptr())
        if device.type == "cuda":  # onnxruntime runs on a separate stream, which it synchronizes before it returns
            torch.cuda.current_stream(device).synchronize()
        session.run_with_iobinding(binding)

    return run_session
