"""The references of a speed benchmark: the result in fp32, and the GEMM lower bound on the time."""

import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager

import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode, sdpa_flop_count

from s2fast.bench.timing import measure_seconds
from s2fast.layers.kernel_selection import get_kernel_rule
from s2fast.layers.linear import compute_linear
from s2fast.pipelines.components import Pipeline
from s2fast.utils.patching import Patch, patch_attribute

GEMM_SIZES = {"cuda": (16384, 8192, 8192), "cpu": (2048, 3072, 3072)}  # M, K, N


def patch_initial_noise(pipe: Pipeline, dtype: torch.dtype) -> Patch:
    """Make `pipe` draw noise in fp32 and round it to `dtype`, so that a seed gives the same noise in every dtype."""
    module = sys.modules[type(pipe).__module__]
    randn_tensor, rounding_dtype = module.randn_tensor, dtype

    def draw_rounded_noise(
        shape: Sequence[int], generator: torch.Generator, device: torch.device, dtype: torch.dtype
    ) -> torch.Tensor:
        return randn_tensor(shape, generator, device, torch.float32).to(rounding_dtype).to(dtype)

    return patch_attribute([module], "randn_tensor", lambda *_: draw_rounded_noise)


def upcast_pipeline(pipe: Pipeline) -> AbstractContextManager[None]:
    return upcast_modules(component for component in pipe.components.values() if isinstance(component, nn.Module))


@contextmanager
def upcast_modules(modules: Iterable[nn.Module]) -> Iterator[None]:
    """Temporarily cast `modules` to fp32, in place because a large model does not fit twice. The cast is lossless."""
    tensors = [x for module in modules for x in (*module.parameters(), *module.buffers()) if x.is_floating_point()]
    original_dtypes = {x: x.dtype for x in tensors if x.itemsize < 4}
    try:
        for x in original_dtypes:
            x.data = x.data.float()
        yield
    finally:
        for x, dtype in original_dtypes.items():
            x.data = x.data.to(dtype)


def count_flops[T](function: Callable[[], T]) -> tuple[T, int]:
    """Return the result of `function()`, and the FLOPs of its matmuls and attention."""

    def count_attention_flops(q: torch.Size, k: torch.Size, v: torch.Size, *_: object, **__: object) -> int:
        return sdpa_flop_count(q, k, v)

    cpu_formulas = {torch.ops.aten._scaled_dot_product_flash_attention_for_cpu: count_attention_flops}
    with FlopCounterMode(display=False, custom_mapping=cpu_formulas) as counter:
        result = function()
    return result, counter.get_total_flops()


def measure_gemm_rate(device: torch.device, dtype: torch.dtype) -> float:
    """Return the FLOP/s of a large GEMM in PyTorch or s2fast, whichever is faster. An emulated `dtype` becomes fp32."""
    dtype = torch.float32 if get_kernel_rule(device, dtype).is_emulated else dtype
    row_count, inner_size, column_count = GEMM_SIZES.get(device.type, GEMM_SIZES["cpu"])
    x, weight = (torch.randn(n, inner_size, device=device, dtype=dtype) for n in (row_count, column_count))
    implementations = (lambda: nn.functional.linear(x, weight), lambda: compute_linear(weight, None, x))
    return 2 * row_count * inner_size * column_count / min(map(measure_seconds, implementations * 8))
