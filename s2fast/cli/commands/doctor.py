"""Report which kernels and backends work on this machine, and how to enable each of the others."""

import argparse
import platform
from collections.abc import Iterator
from importlib.metadata import packages_distributions, version
from typing import Any, NamedTuple

import torch

import s2fast
from s2fast.cli.flags import select_device
from s2fast.layers.attention import select_attention_kernel
from s2fast.layers.kernel_selection import FLASH_3, FLASH_4
from s2fast.layers.quantization_formats import get_format_name, select_format
from s2fast.ops.add_norm import ADD_NORM
from s2fast.ops.combine import COMBINE
from s2fast.ops.gelu import GELU
from s2fast.ops.norm_rope import NORM_ROPE
from s2fast.ops.op import KERNEL_DTYPES
from s2fast.ops.swiglu import SWIGLU
from s2fast.options import ENGINE_BACKENDS

ATTENTION_LABELS = {
    "sdpa": "SDPA",
    "cpu": "CPU attention",
    "triton": "Triton attention",
    "cudnn": "cuDNN attention",
    FLASH_3: "FlashAttention 3",
    FLASH_4: "FlashAttention 4",
    "xformers": "xformers",
}


class CheckResult(NamedTuple):
    is_available: bool
    detail: str


NO_GPU_RESULT = CheckResult(
    False, "PyTorch finds no CUDA device. It needs an NVIDIA GPU, its driver, and a CUDA build of PyTorch."
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """`doctor` has no flags."""


def run_command(flags: argparse.Namespace) -> None:
    # The distribution of Triton is triton-windows on Windows, and has other names for ROCm.
    distributions = packages_distributions()
    versions = ", ".join(
        f"{distributions[name][0]} {version(distributions[name][0])}" if name in distributions else f"{name} missing"
        for name in ("torch", "diffusers", "triton")
    )
    print(f"s2fast {s2fast.__version__}, Python {platform.python_version()}, {versions}")
    for label, result in _run_checks():
        print(f"{label:<18}{'ok' if result.is_available else 'off':<5}{result.detail}", flush=True)


def _run_checks() -> Iterator[tuple[str, CheckResult]]:
    """Yield the label and the result of each feature. A feature is available only if it has actually run."""
    yield "C++ kernels", _check_cpp_kernels()
    yield "stock backend", _check_pipeline_call("cpu", backend="stock")
    yield "fused backend", _check_pipeline_call("cpu", backend="fused")
    if torch.cuda.is_available():
        yield "Triton kernels", _check_op_kernels(torch.device("cuda", torch.cuda.current_device()))
        yield "CUDA graphs", _check_pipeline_call("cuda", cuda_graphs=True, backend="fused")
    else:
        yield "Triton kernels", NO_GPU_RESULT
        yield "CUDA graphs", NO_GPU_RESULT
    device = select_device(None)
    for name, label in ATTENTION_LABELS.items():
        yield label, _check_attention_kernel(name, device)
    yield "8-bit layers", _check_quantization(device)
    for backend in ENGINE_BACKENDS:
        yield backend, _check_pipeline_call(device.type if backend == "tensorrt" else "cpu", backend=backend)


def _check_cpp_kernels() -> CheckResult:
    if not (result := _check_op_kernels(torch.device("cpu"))).is_available:
        return result
    from s2fast.ops.cpu import ISA

    return CheckResult(True, f"{ISA}, {torch.get_num_threads()} threads")


def _check_op_kernels(device: torch.device) -> CheckResult:
    ops = COMBINE, ADD_NORM, NORM_ROPE, GELU, SWIGLU
    kernels = [op.get_kernel(device, dtype) for op in ops for dtype in KERNEL_DTYPES]
    reason = next((kernel.fallback_reason for kernel in kernels if kernel.fallback_reason), "")
    return CheckResult(not reason, reason)


def _check_attention_kernel(name: str, device: torch.device) -> CheckResult:
    head_dim = 64
    try:
        select_attention_kernel(name, device, torch.bfloat16, head_dim)
        is_default = select_attention_kernel("auto", device, torch.bfloat16, head_dim).name == name
    except s2fast.BackendError as error:
        return CheckResult(False, f"{error.__cause__}.")
    suffix = f", which auto selects for bf16 on {device.type}" if is_default else ""
    return CheckResult(True, f'attention="{name}"{suffix}')


def _check_quantization(device: torch.device) -> CheckResult:
    format_or_reason = select_format("auto", device, torch.bfloat16)
    if isinstance(format_or_reason, str):
        return CheckResult(False, f"{format_or_reason}.")
    return CheckResult(True, f"{get_format_name(format_or_reason)} on {device.type}")


def _check_pipeline_call(device: str, **options: Any) -> CheckResult:
    from s2fast.demo.model import call_arguments, load_pipeline

    try:
        pipe = s2fast.compile(load_pipeline().to(device), **options)
        pipe.set_progress_bar_config(disable=True)
        pipe(**call_arguments([0], device), num_inference_steps=2)
    except s2fast.S2FastError as error:
        return CheckResult(False, str(error))
    return CheckResult(True, "ran the bundled model")
