"""The tables from which "auto" selects the attention kernel, the GEMM and the 8-bit format.

Nothing is timed at run time. The rules for AMD CPUs and for Hopper were timed in advance; those for Intel CPUs and for
other GPUs were not. An attention kernel that does not support the head dimension is skipped. "cpu" is the C++ kernel.
"""

import math
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import torch

from s2fast.ops.linear import LINEAR
from s2fast.ops.scaled_matmul import TileConfig

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
FLASH_3, FLASH_4 = "_flash_3", "flash_4"
# Up to this weight.numel(), a library's call overhead and a separate GELU take longer than the whole C++ kernel.
MAX_SMALL_WEIGHT_NUMEL = 1 << 16
UNLIMITED = math.inf


@dataclass(frozen=True)
class KernelRule:
    """The fastest kernels for `dtypes` on a device that has all of `features`.

    Attributes:
        features: Names from `get_device_features`, separated by spaces.
        attention: The exact kernels that are faster than SDPA, the fastest first.
        cpp_gemm_max_numel: The largest `weight.numel()` for which the C++ GEMM is the fastest. If it is `UNLIMITED`,
            the C++ GEMM also runs the layers of stock blocks, embedders and LoRAs; small ones only if `is_emulated`.
        has_gelu_epilogue: Whether the library's GEMM, which runs the larger layers, can apply the GELU.
        is_emulated: Whether PyTorch has no optimized code for the dtype, so that casting to fp32 and back is faster.
    """

    features: str
    dtypes: tuple[torch.dtype, ...]
    attention: tuple[str, ...] = ()
    cpp_gemm_max_numel: float = 0
    has_gelu_epilogue: bool = False
    is_emulated: bool = False


# The first matching rule applies. On AMD CPUs, MKL uses only 256-bit vectors, and SDPA runs on MKL.
KERNEL_RULES = (
    # GPUs. fp32 matches no rule, and uses SDPA and cuBLAS.
    KernelRule("sm_9", (BF16, FP16), (FLASH_4, FLASH_3, "triton", "cudnn"), has_gelu_epilogue=True),
    KernelRule("sm_10", (BF16, FP16), (FLASH_4, "cudnn"), has_gelu_epilogue=True),
    KernelRule("sm_12", (BF16, FP16), ("cudnn",), has_gelu_epilogue=True),
    KernelRule("cuda", (BF16, FP16), has_gelu_epilogue=True),
    # CPUs that run the AVX-512 BF16 build of the C++ kernels.
    KernelRule("amx_bf16 cpp_avx512bf16", (BF16,), (), MAX_SMALL_WEIGHT_NUMEL, has_gelu_epilogue=True),
    KernelRule("amd cpp_avx512bf16", (BF16, FP32), ("cpu",), UNLIMITED),
    KernelRule("cpp_avx512bf16", (BF16,), ("cpu",), MAX_SMALL_WEIGHT_NUMEL, has_gelu_epilogue=True),
    KernelRule("cpp_avx512bf16", (FP32,), (), MAX_SMALL_WEIGHT_NUMEL),
    KernelRule("avx512_fp16 cpp_avx512bf16", (FP16,), (), MAX_SMALL_WEIGHT_NUMEL),
    KernelRule("cpp_avx512bf16", (FP16,), ("cpu",), UNLIMITED, is_emulated=True),
    # With AVX-512, PyTorch has wider vectors than the AVX2 build of the C++ kernels.
    KernelRule("avx512_bf16", (BF16,), has_gelu_epilogue=True),
    KernelRule("avx512_fp16", (FP16,)),
    KernelRule("avx512_f", (BF16, FP32)),
    # CPUs that run the AVX2 build, and the dtypes that the rules above do not match.
    KernelRule("amd cpp_avx2", (FP32,), ("cpu",), UNLIMITED),
    KernelRule("cpp_avx2", (FP32,), ("cpu",), MAX_SMALL_WEIGHT_NUMEL),
    KernelRule("cpp_avx2", (BF16, FP16), ("cpu",), UNLIMITED, is_emulated=True),
    KernelRule("avx2", (BF16, FP16), is_emulated=True),
)
DEFAULT_RULE = KernelRule("", ())
# For each head dimension, the key count from which the Triton attention kernel was timed to beat cuDNN on Hopper.
TRITON_MIN_KEY_COUNTS = {64: 4096, 72: 4096, 128: 512}
TRITON_MIN_SCORE_COUNT = 200_000_000  # queries × keys × heads; a smaller call takes less time than its launch
# (device feature, model dtypes, 8-bit format). "auto" selects the first matching format.
# "fp8" and "int8" run as a `GpuQuantizedLinear`, and "cpu_int8" and "cpu_int7" as a `CpuQuantizedLinear`.
QUANTIZATION_RULES = (
    ("fp8_gemm", (BF16, FP16), "fp8"),
    ("int8_gemm", (BF16, FP16), "int8"),
    ("avx512_vnni", (BF16, FP16, FP32), "cpu_int8"),
    ("avx_vnni", (BF16, FP16, FP32), "cpu_int8"),
    ("avx2", (BF16, FP16, FP32), "cpu_int7"),
)


class TiledGemmRule(NamedTuple):
    min_token_count: int  # of one sample
    config: TileConfig


# Where the Triton GEMM was timed to beat PyTorch's (benchmarks/gpu/matmul.py). The key is the GPU's feature, the 8-bit
# dtype and the epilogue: "bias", or for FP8 "gelu", which also applies the GELU and writes FP8.
TILED_GEMM_RULES: dict[tuple[str, torch.dtype, str], TiledGemmRule] = {
    ("sm_9", torch.float8_e4m3fn, "gelu"): TiledGemmRule(1024, TileConfig(128, 256, 128, 8, 3, 1)),
}


@cache
def get_kernel_rule(device: torch.device, dtype: torch.dtype) -> KernelRule:
    """Return the first of `KERNEL_RULES` that matches, or `DEFAULT_RULE`, which selects PyTorch's kernels."""
    features = get_device_features(device, dtype)
    matches = (rule for rule in KERNEL_RULES if dtype in rule.dtypes and features.issuperset(rule.features.split()))
    return next(matches, DEFAULT_RULE)


def get_quantization_formats(device: torch.device, dtype: torch.dtype) -> list[str]:
    """Return the names of the 8-bit formats that run on `device` for a model in `dtype`, the fastest first."""
    features = get_device_features(device, dtype)
    return [name for feature, dtypes, name in QUANTIZATION_RULES if feature in features and dtype in dtypes]


def get_tiled_gemm_rules(device: torch.device, quantized_dtype: torch.dtype) -> dict[str, TiledGemmRule]:
    """Return the rule for each epilogue with which the Triton GEMM is faster than PyTorch's."""
    features = get_device_features(device, BF16)
    return {
        epilogue: rule
        for (feature, dtype, epilogue), rule in TILED_GEMM_RULES.items()
        if feature in features and dtype == quantized_dtype
    }


def get_device_features(device: torch.device, dtype: torch.dtype) -> set[str]:
    """Return the feature names that the rules match.

    A CPU has PyTorch's capability names, and "cpp_<instruction set>" if the C++ kernels are usable for `dtype`.
    A GPU has "sm_<major compute capability>": 9 is Hopper, and 10 and 12 are Blackwell.
    """
    if device.type == "cuda":
        capability = (0, 0) if torch.version.hip else torch.cuda.get_device_capability(device)
        gemms = [name for name, minimum in (("int8_gemm", (8, 0)), ("fp8_gemm", (8, 9))) if capability >= minimum]
        return {"cuda", f"sm_{capability[0]}", *gemms}
    if device.type != "cpu":
        return set()
    features = {name for name, is_present in torch.cpu.get_capabilities().items() if is_present is True}
    if "sse4a" in features:  # only AMD implements it, and a virtual machine may hide the vendor name
        features.add("amd")
    if not LINEAR.get_kernel(device, dtype).fallback_reason:
        from s2fast.ops.cpu import ISA

        features.add(f"cpp_{ISA}")
    return features
