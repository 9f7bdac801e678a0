"""Compiles each launcher's kernels for GPUs that need not be present, and prints a JSON report of their properties.

    python -m tests.ops.compile_for_gpus [--quick | --all] [OP ...]

To check a new kernel, add its launcher's arguments to `LAUNCHES`. By default, an op's first launch is compiled for
every target in bf16 and for sm_90 in every dtype, and its other launches for sm_90 in bf16.

This runs as a separate process because the test suite enables Triton's interpreter.
"""

import argparse
import json
import re
from contextlib import contextmanager
from functools import partial
from itertools import product
from types import SimpleNamespace
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from s2fast.ops import cuda
from s2fast.ops.cuda.launch import get_capability
from s2fast.ops.op import KERNEL_DTYPES
from s2fast.ops.quantize import FP8, INT8
from s2fast.ops.scaled_matmul import TileConfig
from tests.ops.kernel_ir import count_spills, find_32_bit_offsets

CAPABILITIES = (80, 89, 90, 100, 120)
# These take seconds for each compilation, so without `--all` they are compiled for fewer targets, in bf16.
SLOW_OPS = ("project_tokens", "cluster_tokens", "pool_key_blocks", "estimate_block_errors")


def generate_combine_launches(make):
    channels, latent = make(2, 8, 32, 32)[:, :4], make(1, 16, 21, 60, 104)
    yield channels, channels, [channels.contiguous()] * 3, 5.0, 0.25
    yield latent, latent, [latent], 5.0, 0.25


def generate_add_norm_launches(make):
    x, rows, table, affine = make(2, 333, 5120), make(2, 1, 6, 5120), make(6, 5120).float(), make(5120).float()
    yield x, x, make(2, 333, 6, 5120), table, affine, affine, 2, 3, 4, 1e-6
    yield x, None, rows, table, None, None, -1, 0, 1, 1e-6
    yield x, x, rows, table, None, None, 5, -1, -1, None
    for width in (1152, 1536, 2432):
        x = make(2, 333, width)
        yield x, x, make(2, 1, 6, width), None, None, None, 2, 3, 4, 1e-6
    x, weight = make(2, 333, 3840), make(3840)
    yield x, x, make(2, 1, 4, 3840), None, weight, None, 1, -1, 2, 1e-5, True, weight, 1e-5


def generate_norm_rope_launches(make):
    for heads in (40, 12):
        x, angles = make(1, 330, heads, 128), make(330, 128).float()
        yield x, x, make(heads * 128), angles, angles, 1e-6
    for heads in (24, 38):
        yield make(2, 397, heads, 64)[:, 64:], make(2, 333, heads, 64), make(64), None, None, 1e-6
    x, angles = make(2, 330, 48, 64), make(330, 64).float()
    yield x, x, make(64), angles, angles, 1e-6, make(64), True
    x, angles = make(2, 330, 32, 128), make(2, 330, 32, 64).float()
    yield x, x, make(4096), angles, angles, 1e-6
    x, angles = make(2, 330, 1, 4096), make(2, 330, 4096).float()
    yield x, x, make(4096), angles, angles, 1e-6


def generate_add_norm_into_launches(make):
    x, joint = make(2, 333, 3072), make(2, 589, 3072)[:, :333]
    yield joint, joint, x, joint, make(2, 1, 6, 3072), None, None, None, 2, 3, 4, 1e-6


def generate_rotate_launches(make):
    x = make(2, 330, 24, 128)
    for angle_count, halves in ((128, False), (128, True), (64, True)):
        angles = make(330, 1, angle_count).float().expand(2, 330, 24, -1)
        yield x, x, angles, angles, halves


def generate_attention_launches(make):
    for head_dim, mask in ((128, None), (128, make(2, 1, 1, 333).bool()), (64, None), (72, make(1, 1, 1, 333))):
        yield *make(3, 2, 333, 4, head_dim), mask


def generate_block_sparse_attention_launches(make):
    indices, counts, mean_bias = make(2, 4, 3, 6).int(), make(2, 4, 3).int(), make(2, 4, 3, 6).float()
    for head_dim, key_bias in ((128, None), (128, make(2, 4, 333).float()), (64, None)):
        yield *make(3, 2, 333, 4, head_dim), key_bias, indices, counts, *make(2, 2, 6, 4, head_dim), mean_bias, 72


def make_quantized(*shape):
    """Return `values` and `scales`, in the 8-bit format of the target for which Triton compiles."""
    has_fp8 = triton.runtime.driver.active.get_current_target().arch >= 89
    return torch.empty(shape, dtype=FP8 if has_fp8 else INT8), torch.empty(shape[:-1])


def generate_add_norm_quantize_launches(make):
    x, norms = make(2, 333, 5120), torch.empty(2, 333)
    yield *make_quantized(*x.shape), norms, x, x, x, make(2, 1, 6, 5120), None, None, None, 2, 3, 4, 1e-6


def generate_scaled_matmul_launches(make):
    """Only int8 has a Triton kernel here."""
    values, weight = torch.empty(1, 24, 32, dtype=INT8), torch.empty(1536, 32, dtype=INT8)
    yield values, torch.empty(1, 24), weight, torch.empty(1536), make(1536), make(1, 24, 1536)


def generate_tiled_scaled_matmul_launches(make):
    operands = *make_quantized(2, 333, 1536), *make_quantized(6144, 1536), make(6144)
    outputs = make_quantized(2, 333, 6144) if operands[0].dtype == FP8 else (make(2, 333, 6144), None)
    yield *operands, *outputs, TileConfig(64, 64, 128, 4, 3, 0)


def generate_project_tokens_launches(make):
    yield *make(2, 2, 333, 4, 128), None
    yield *make(2, 2, 333, 4, 72), make(2, 4, 333).float()


def generate_pool_key_blocks_launches(make):
    for head_dim, key_bias in ((128, None), (72, make(2, 4, 333).float())):
        yield *make(2, 2, 333, 4, head_dim), make(2, 4, 333).int(), key_bias, make(2, 4, head_dim).float()


# For each launcher in `s2fast.ops.cuda`, a function from `make(*shape)` to argument tuples, the most demanding first.
LAUNCHES = {
    "project_tokens": generate_project_tokens_launches,
    "cluster_tokens": lambda make: [(make(4, 8200, 16).half(),)],
    "permute_tokens": lambda make: [(make(2, 333, 4, 128), make(2, 4, 333).int(), False)],
    "pool_key_blocks": generate_pool_key_blocks_launches,
    "estimate_block_errors": lambda make: [(make(2, 333, 4, 128), make(2, 6, 4, 128), *make(2, 2, 4, 6).float())],
    "select_blocks": lambda make: [(make(2, 4, 3, 513).float(), make(2).float(), make(2, 4, 513).float(), 2, 512)],
    "attention": generate_attention_launches,
    "block_sparse_attention": generate_block_sparse_attention_launches,
    "combine": generate_combine_launches,
    "gelu": lambda make: [(make(2, 333, 6144),)],
    "swiglu": lambda make: [(make(2, 333, 1536)[:, :, 512:], *make(2, 333, 2048).chunk(2, 2))],
    "add_norm": generate_add_norm_launches,
    "add_norm_into": generate_add_norm_into_launches,
    "add_norm_quantize": generate_add_norm_quantize_launches,
    "quantize": lambda make: [(*make_quantized(2, 333, 1536), torch.empty(2, 333), *make(2, 2, 333, 1536), None)],
    "quantize_weights": lambda make: [(*map(list, make_quantized(2, 64, 1536)), None, list(make(2, 64, 1536)))],
    "gelu_quantize": lambda make: [(*make_quantized(2, 333, 15360), make(2, 333, 3072), make(2, 333, 12288))],
    "swiglu_quantize": lambda make: [(*make_quantized(2, 333, 10240), None, *make(2, 333, 20480).chunk(2, 2))],
    "scaled_matmul": generate_scaled_matmul_launches,
    "tiled_scaled_matmul": generate_tiled_scaled_matmul_launches,
    "norm_rope": generate_norm_rope_launches,
    "rotate": generate_rotate_launches,
    "gated_conv": lambda make: [(make(2, 32, 32, 11200), make(11200, 9), make(11200))],
    "linear_attention": lambda make: [(make(2, 1024, 70, 32),) * 3, (make(2, 1024, 8, 64),) * 3],
}


@contextmanager
def compile_without_launching(capability):
    """Make every kernel launch compile for `capability` instead. Yields the list that collects the kernels."""
    kernels, run = [], JITFunction.run

    def compile_kernel(self, *args, warmup, **kwargs):
        kernels.append(run(self, *args, warmup=True, **kwargs))

    driver = SimpleNamespace(
        get_current_device=lambda: capability,  # Triton keeps one kernel cache for each device
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
    )
    triton.runtime.driver.set_active(driver)
    get_capability.cache_clear()
    with (
        mock.patch.object(JITFunction, "run", compile_kernel),
        mock.patch("torch.cuda.get_device_capability", lambda device=None: divmod(capability, 10)),
        mock.patch("torch.cuda.get_device_properties", lambda device: SimpleNamespace(multi_processor_count=132)),
    ):
        yield kernels


def describe_kernel(kernel):
    ttir, ptx = kernel.asm.get("ttir") or kernel.asm["ttgir"], kernel.asm["ptx"]  # Gluon starts at the second
    return {
        "kernel": kernel.name,
        "target": int(re.search(r"\.target sm_(\d+)", ptx)[1]),
        "fp_fusion": kernel.metadata.enable_fp_fusion,
        "shared_bytes": kernel.metadata.shared,
        "offsets_in_32_bits": find_32_bit_offsets(ttir),
        "spill_count": count_spills(kernel.asm["cubin"], has_loop="scf.for" in ttir or "scf.while" in ttir),
        "accesses": sorted(set(re.findall(r"(?:ld|st)\.global\S*", ptx))),
    }


def get_launch_limit(op, capability, dtype, coverage):
    """Return how many of `op`'s launches are compiled for `capability` and `dtype`, or None for all of them."""
    is_hopper, is_bf16 = capability == 90, dtype == torch.bfloat16
    if coverage == "all":
        return None
    if coverage == "quick":  # sm_89 has the least shared memory, and none of Hopper's instructions
        return int(is_bf16 and (is_hopper or (capability == 89 and op not in SLOW_OPS)))
    if is_hopper and is_bf16:
        return None
    return int(is_bf16 and capability == 89 if op in SLOW_OPS else is_hopper or is_bf16)


def generate_report(ops, coverage):
    for op, capability, dtype in product(ops, CAPABILITIES, KERNEL_DTYPES):
        if (launch_limit := get_launch_limit(op, capability, dtype, coverage)) == 0:
            continue
        with compile_without_launching(capability):
            launches = list(LAUNCHES[op](partial(lambda *shape, dtype: torch.empty(shape, dtype=dtype), dtype=dtype)))
        for index, arguments in enumerate(launches[:launch_limit]):
            with compile_without_launching(capability) as kernels:
                getattr(cuda, op)(*arguments)
            for kernel in kernels:
                yield {"op": op, "launch": index, "dtype": str(dtype), **describe_kernel(kernel)}


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("ops", nargs="*", default=list(LAUNCHES))
    for coverage, launches in (
        ("quick", "each op's first launch for sm_89 and sm_90 in bf16"),
        ("all", "every launch for every target and dtype"),
    ):
        parser.add_argument(f"--{coverage}", action="store_const", dest="coverage", const=coverage, help=launches)
    options = parser.parse_args()
    print(json.dumps(list(generate_report(options.ops, options.coverage))))
