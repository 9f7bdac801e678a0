"""The OpenVINO baseline. Each mask gets a separate model with static shapes, converted from the fp32 transformer."""

import os
import warnings
from collections.abc import Callable, Hashable
from importlib.util import find_spec
from typing import Any

import psutil
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

from s2fast.bench.reference import upcast_modules
from s2fast.bench.stock_s2 import run_eager_pass
from s2fast.errors import BackendError
from s2fast.options import Mask
from s2fast.runtime.transformer import TransformerHandle
from s2fast.utils.call_args import CallArgs, get_latents

# The CPU capability, and the precision hint.
PRECISIONS = {torch.bfloat16: ("BF16", "bf16"), torch.float16: ("FP16", "f16")}
BYTES_PER_WEIGHT = 8  # per model: the converted fp32 value, and a packed copy


class OpenVinoPass:
    """A `ForwardPass` that caches its compiled models. It computes in `dtype` if the CPU supports it, else fp32."""

    def __init__(self, device: torch.device, dtype: torch.dtype, parameter_count: int) -> None:
        """`parameter_count` is the total over the models of all masks, including the full model."""
        if device.type != "cpu":
            raise BackendError(f"openvino-s2 runs only on a CPU, but the device is {device}. Set --device cpu.")
        if not find_spec("openvino"):
            raise BackendError('OpenVINO is not installed: pip install "s2fast[openvino]".')
        required_bytes, available_bytes = parameter_count * BYTES_PER_WEIGHT, psutil.virtual_memory().available
        if required_bytes > available_bytes:
            raise BackendError(
                f"OpenVINO needs {required_bytes / 2**30:.0f} GiB for one model per mask, but only "
                f"{available_bytes / 2**30:.0f} GiB is available. Pass --drop, or cut --depth."
            )
        # Otherwise the import and each conversion send telemetry to Intel.
        os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"
        import openvino

        self.library, self.core = openvino, openvino.Core()
        capability, hint = PRECISIONS.get(dtype, ("FP32", "f32"))
        self.precision = hint if capability in self.core.get_property("CPU", "OPTIMIZATION_CAPABILITIES") else "f32"
        self.metadata = {"version": openvino.__version__.partition("-")[0], "precision": self.precision}
        self.requests: dict[Hashable, Any] = {}

    def __call__(self, transformer: TransformerHandle, mask: Mask, call_args: CallArgs) -> Tensor:
        leaves, structure = tree_flatten(call_args)
        key = transformer.name, mask, structure, tuple(x.shape if isinstance(x, Tensor) else x for x in leaves)
        if key not in self.requests:
            self.requests[key] = self._compile_model(transformer, mask, call_args).create_infer_request()
        result = self.requests[key].infer([x.numpy() for x in _get_fp32_tensors(call_args)], share_inputs=True)[0]
        return torch.from_numpy(result).to(get_latents(call_args).dtype)

    def _compile_model(self, transformer: TransformerHandle, mask: Mask, call_args: CallArgs) -> Any:
        leaves, structure = tree_flatten(call_args)

        def run_pass(*tensors: Tensor) -> Tensor:
            tensor_iterator = iter(tensors)
            new_leaves = [next(tensor_iterator) if isinstance(x, Tensor) else x for x in leaves]
            return run_eager_pass(transformer, mask, tree_unflatten(new_leaves, structure))

        example_inputs = tuple(x.clone() for x in _get_fp32_tensors(call_args))
        settings = {
            "INFERENCE_PRECISION_HINT": self.precision,
            "PERFORMANCE_HINT": "LATENCY",
            "INFERENCE_NUM_THREADS": torch.get_num_threads(),
        }
        try:
            with upcast_modules([transformer.model]), warnings.catch_warnings(action="ignore"):
                program = torch.export.export(
                    _ExportableModule(transformer.model, run_pass), example_inputs, strict=False
                )
                model = self.library.convert_model(program, input=[list(x.shape) for x in example_inputs])
            return self.core.compile_model(model, "CPU", settings)
        except Exception as error:
            reason = " ".join(str(error).split())[:300]
            raise BackendError(f"OpenVINO cannot convert {type(transformer.model).__name__}: {reason}") from error


class _ExportableModule(nn.Module):
    """Registers `model` as a submodule, so that `torch.export` treats its weights as parameters."""

    def __init__(self, model: nn.Module, function: Callable[..., Tensor]) -> None:
        super().__init__()
        self.model, self.function = model, function

    def forward(self, *tensors: Tensor) -> Tensor:
        return self.function(*tensors)


def _get_fp32_tensors(call_args: CallArgs) -> list[Tensor]:
    tensors = (leaf.contiguous() for leaf in tree_leaves(call_args) if isinstance(leaf, Tensor))
    return [x.float() if x.is_floating_point() else x for x in tensors]
