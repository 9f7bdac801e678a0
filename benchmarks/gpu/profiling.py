"""Summarizes a PyTorch profile by kernel and by category."""

import re
from collections import Counter
from collections.abc import Iterable
from typing import Any

import torch
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile

TOP_KERNEL_COUNT = 24
# The first pattern that matches a kernel's name gives its category. Inductor names its kernels after the fused ops.
CATEGORY_PATTERNS = {
    "Inductor": r"^triton_",
    "attention": r"(?i)sdpa|flash|fmha|attention",
    "convolution": r"(?i)^[^_].*(conv(?!ert)|fprop)|^conv",
    "GEMM": r"(?i)nvjet|gemm|gemv|cutlass|matmul|cublas",
    "s2fast Triton": r"^_[a-z]",
    "copy": r"Memcpy|Memset|copy|CatArray",
}
CATEGORIES = (*CATEGORY_PATTERNS, "other")


def create_profiler(device: torch.device) -> profile:
    return profile(activities=[ProfilerActivity.CUDA if device.type == "cuda" else ProfilerActivity.CPU])


def get_kernel_durations(profiler: profile, device: torch.device) -> list[tuple[str, float]]:
    """Return the name and milliseconds of each kernel, or on a CPU of each operator. `key_averages` is much slower."""
    device_type = DeviceType.CUDA if device.type == "cuda" else DeviceType.CPU
    return [
        (event.name(), event.duration_ns() / 1e6)
        for event in profiler.profiler.kineto_results.events()
        if event.device_type() == device_type and not event.is_user_annotation()
    ]


def summarize_kernels(durations: Iterable[tuple[str, float]]) -> dict[str, Any]:
    totals: Counter[str] = Counter()
    counts: Counter[str] = Counter()
    categories: Counter[str] = Counter()
    for name, milliseconds in durations:
        totals[name] += milliseconds
        counts[name] += 1
    for name, milliseconds in totals.items():
        category = next((key for key, pattern in CATEGORY_PATTERNS.items() if re.search(pattern, name)), "other")
        categories[category] += milliseconds
    return {
        "kernel_ms": sum(totals.values()),
        "kernel_count": counts.total(),
        "category_ms": dict(categories.most_common()),
        "top_kernels": [
            {"name": name[:200], "ms": milliseconds, "count": counts[name]}
            for name, milliseconds in totals.most_common(TOP_KERNEL_COUNT)
        ],
    }
