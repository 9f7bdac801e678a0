"""Runs launchers through Triton's real dispatch with a stub compiler and driver, and prints a JSON report.

For each launch of `LAUNCHES` and of a probe kernel, it compares what reaches the driver from the launch cache with
what Triton's dispatch passes. This runs as a separate process because the test suite enables the interpreter.
"""

import json
from itertools import product
from types import SimpleNamespace
from unittest import mock

import torch
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import CompiledKernel
from triton.runtime.jit import JITFunction

from s2fast.ops import cuda
from s2fast.ops.cuda import launch
from tests.ops.compile_for_gpus import LAUNCHES


class RecordingKernel(CompiledKernel):
    """Appends each driver call to `calls`. `function` identifies the specialization that Triton selected."""

    def __init__(self, key, calls):
        self.name = self.function = key
        self.packed_metadata = self.src = None
        self._run = lambda *arguments: calls.append(describe_argument(arguments[:6] + arguments[9:]))

    def _init_handles(self):
        pass

    def __del__(self):
        pass


def describe_argument(x):
    if isinstance(x, tuple):
        return tuple(map(describe_argument, x))
    if isinstance(x, torch.Tensor):
        return x.dtype, x.shape, x.stride(), x.data_ptr() % 16
    if hasattr(x, "block_shape"):
        return describe_argument(x.base), x.shape, x.strides, x.block_shape
    return repr(x)


@triton.jit
def _probe_specialization(x, value, nested, CONSTANT: tl.constexpr, DEFAULT: tl.constexpr = 3):
    pass


def generate_probe_launches():
    """Yield launches that differ in one property on which Triton specializes."""
    x = torch.empty(64)
    tensors = x, x[1:], x[4:], x.half(), None
    scalars = 0, 1, True, 1.0, 16, 17, -16, 2**31, 2**63, None, tl.constexpr(16), tl.constexpr(1)
    for tensor, scalar in product(tensors, scalars):
        yield (tensor, scalar, (2,), 1), {}
        yield (x, 2, (tensor, (scalar, 2)), 1), {}
        yield (x, 2, ((scalar, 2), (2,)), 1), {}
    for constant, warp_count in product((1, 2, "gelu", None), (4, 8)):
        yield (x, 2, (2,)), {"CONSTANT": constant, "num_warps": warp_count}
        yield (x, 2, (2,), 1), {"DEFAULT": constant, "num_warps": warp_count}


def run_launches():
    for name, generate_launches in LAUNCHES.items():
        for arguments in generate_launches(lambda *shape: torch.empty(shape, dtype=torch.bfloat16)):
            getattr(cuda, name)(*arguments)
    for grid, (arguments, options) in product([(3,), (3, 4), (3, 4, 5)], generate_probe_launches()):
        launch.launch_kernel(_probe_specialization, grid, torch.device("cpu"), *arguments, **options)


def compare_launches():
    calls, driver = [], SimpleNamespace(get_current_device=lambda: 0, get_current_stream=lambda device: 7)
    driver.get_current_target = lambda: GPUTarget("cuda", 90, 32)
    triton.runtime.driver.set_active(driver)
    with (
        mock.patch.object(JITFunction, "_do_compile", lambda self, key, *_: RecordingKernel(f"{self} {key}", calls)),
        mock.patch("torch.cuda.get_device_capability", lambda device=None: (9, 0)),
        mock.patch("torch.cuda.get_device_properties", lambda device: SimpleNamespace(multi_processor_count=132)),
    ):
        run_launches()
        calls.clear()
        with mock.patch.object(JITFunction, "run", side_effect=AssertionError("A repeated launch missed the cache.")):
            run_launches()
        cached_calls = calls.copy()
        calls.clear()
        with mock.patch.object(launch, "get_launch_entry", lambda *key: launch.LaunchEntry()):
            run_launches()
    mismatches = [repr(pair) for pair in zip(cached_calls, calls, strict=True) if pair[0] != pair[1]]
    return {"launch_count": len(calls), "mismatches": mismatches}


if __name__ == "__main__":
    print(json.dumps(compare_launches()))
