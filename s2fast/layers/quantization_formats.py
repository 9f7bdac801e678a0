"""Selects the 8-bit format for a device and dtype, and runs its self-check."""

from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor, nn

from s2fast.layers.cpu_quantized_linear import (
    CpuQuantizedLinear,
    CpuQuantizedWeight,
    OneDnnInt8Weight,
    ReducedRangeInt8Weight,
    VnniInt8Weight,
)
from s2fast.layers.gpu_quantized_linear import GpuQuantizedLinear, GpuQuantizedWeight, write_weights
from s2fast.layers.kernel_selection import get_device_features, get_quantization_formats, get_tiled_gemm_rules
from s2fast.ops.quantize import ADD_NORM_QUANTIZE, FP8, GELU_QUANTIZE, INT8, QUANTIZE, QUANTIZE_WEIGHTS, SWIGLU_QUANTIZE
from s2fast.ops.scaled_matmul import SCALED_MATMUL, TILED_SCALED_MATMUL
from s2fast.ops.self_check import make_input_factory, outputs_match
from s2fast.utils.private_apis import get_missing_api_reason

type Format = torch.dtype | type[CpuQuantizedWeight]  # the first for a GPU, and the second for a CPU

MIN_WIDTH = 512  # below this, quantizing the input takes about the time that the 8-bit GEMM saves
FORMATS: dict[str, Format] = {
    "fp8": FP8,
    "int8": INT8,
    "cpu_int8": OneDnnInt8Weight,
    "cpu_int7": ReducedRangeInt8Weight,
}
REQUIREMENTS = {
    "fp8": "FP8 needs a bf16 or fp16 model on an NVIDIA GPU of compute capability 8.9 or higher",
    "int8": "int8 needs AVX2, or a bf16 or fp16 model on an NVIDIA GPU of compute capability 8.0 or higher",
}


@cache
def select_format(option: str, device: torch.device, dtype: torch.dtype) -> Format | str:
    """Return the format for `quantization=option` and a model in `dtype`, or the reason why there is none."""
    formats = [FORMATS[name] for name in get_quantization_formats(device, dtype)]
    formats = [x for x in formats if option in ("auto", get_format_name(x).lower())]
    if not formats:
        return f"{REQUIREMENTS['fp8' if option == 'fp8' else 'int8']}, and the model is {dtype} on {device}"
    selected = formats[0]
    # On Intel CPUs, oneDNN stays selected because it can use AMX.
    if selected is OneDnnInt8Weight and get_device_features(device, dtype) >= {"amd", "cpp_avx512bf16"}:
        selected = VnniInt8Weight
    reason = _find_missing_kernel(selected, device, dtype) or _run_self_check(selected, device, dtype)
    return reason.rstrip(".") if reason else selected


def get_format_name(weight_format: Format) -> str:
    return "FP8" if weight_format == FP8 else "int8"


def _find_missing_kernel(weight_format: Format, device: torch.device, dtype: torch.dtype) -> str | None:
    """Return the reason why an op that `weight_format` needs has no fast kernel, or None."""
    if not isinstance(weight_format, torch.dtype):
        if issubclass(weight_format, OneDnnInt8Weight) and (reason := get_missing_api_reason("int8")):
            return reason
        ops, kernel_dtype = weight_format.ops, dtype
    elif device.type == "cuda":
        ops = QUANTIZE, QUANTIZE_WEIGHTS, ADD_NORM_QUANTIZE, GELU_QUANTIZE, SWIGLU_QUANTIZE, SCALED_MATMUL
        ops += (TILED_SCALED_MATMUL,) if get_tiled_gemm_rules(device, weight_format) else ()
        kernel_dtype = weight_format
    else:
        return None
    return next(filter(None, (op.get_kernel(device, kernel_dtype).fallback_reason for op in ops)), None)


def _run_self_check(weight_format: Format, device: torch.device, dtype: torch.dtype) -> str | None:
    """Return the reason why a sample layer fails, or None. A library may lack the GEMM for `device` or `dtype`."""
    randn, name = make_input_factory(device, dtype), get_format_name(weight_format)
    layer = nn.Linear(128, 96, device="meta")
    # Values of ±1 are exact in 8 bits, and give the largest sums.
    layer.weight, layer.bias = (nn.Parameter(x, requires_grad=False) for x in (randn(96, 128).sign(), randn(96)))
    x = randn(3, 23, 128).sign()
    try:
        with torch.no_grad():
            result = build_replacement(layer, weight_format)(x)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        return f"the {name} GEMM failed for {dtype} on {device} ({str(error).strip()})"
    return None if outputs_match(result, layer(x)) else f"the {name} GEMM gave a wrong result in its self-check"


def build_replacement(layer: nn.Linear, weight_format: Format) -> Callable[[Tensor], Tensor]:
    """Return `layer` in `weight_format`, with a copy that does not follow later changes of its weight."""
    if not isinstance(weight_format, torch.dtype):
        return CpuQuantizedLinear(layer, weight_format(layer.weight))
    weight, bias = layer.weight, layer.bias
    scales = weight.new_empty(len(weight), dtype=torch.float32)
    copy = GpuQuantizedWeight(torch.empty_like(weight, dtype=weight_format), scales, torch.empty_like(bias))
    write_weights([copy], [weight], [bias])
    return GpuQuantizedLinear(layer, copy, weight.dtype)
