"""Launches Triton kernels with little host time, by reusing what Triton derives from equal arguments."""

import marshal
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton import knobs
from triton.compiler import CompiledKernel

MAX_CACHE_ENTRIES = 4096
POINTER_ALIGNMENT = 16  # bytes; the only property of an address on which Triton specializes
SCALAR_TYPES = frozenset((int, float, bool, str, type(None)))


@dataclass(slots=True)
class LaunchEntry:
    """The kernel that Triton chose for one key, and the values of the parameters that follow the positional ones."""

    compiled: CompiledKernel | None = None
    trailing_arguments: tuple[object, ...] = ()


def launch_kernel(
    kernel: triton.JITFunction, grid: tuple[int, ...], device: torch.device, *args: object, **options: object
) -> None:
    """Run `kernel[grid](*args, **options)` on `device`, with FMA contraction on in every Triton release."""
    device_index = device.index  # None for the interpreter's CPU tensors
    if device_index is not None and device_index != torch.cuda.current_device():
        with torch.cuda.device(device_index):
            return launch_kernel(kernel, grid, device, *args, **options)
    settings = device_index, knobs.runtime.debug, knobs.compilation.instrumentation_mode
    entry = get_launch_entry(kernel.fn, settings, tuple(options), compute_argument_key((*args, *options.values())))
    if entry.compiled is not None:
        stream = triton.runtime.driver.active.get_current_stream(device_index)
        entry.compiled[(*grid, 1, 1)[:3]](*args, *entry.trailing_arguments, stream=stream)
        return None
    compiled = kernel[grid](*args, enable_fp_fusion=True, **options)
    # The interpreter compiles nothing, and on ROCm Triton also specializes on the size of each tensor's storage.
    if isinstance(compiled, CompiledKernel) and not torch.version.hip:
        trailing = tuple(options.get(parameter.name, parameter.default) for parameter in kernel.params[len(args) :])
        if SCALAR_TYPES.issuperset(map(type, trailing)):
            entry.trailing_arguments, entry.compiled = trailing, compiled
    return None


@lru_cache(MAX_CACHE_ENTRIES)
def get_launch_entry(*key: Hashable) -> LaunchEntry:
    """Return the cached entry of `key`, which is empty until `launch_kernel` fills it."""
    return LaunchEntry()


def compute_argument_key(arguments: Iterable[Any]) -> tuple[Hashable, ...]:
    """Return a key that references no tensor. Triton selects the same kernel for arguments with equal keys.

    It has each scalar's type and value, so it does not depend on the rules by which Triton specializes integers.
    """
    key: list[Any] = []
    for x in arguments:
        cls = type(x)
        if cls in SCALAR_TYPES:
            key += cls, x
        elif isinstance(x, Tensor):
            key += x.dtype, x.data_ptr() % POINTER_ALIGNMENT
        elif isinstance(x, tuple):
            try:
                key.append(marshal.dumps(x, 2))  # encodes nested scalars in C, and distinguishes 1, 1.0 and True
            except ValueError:  # it contains a tensor or another object
                key.append((cls, compute_argument_key(x)))
        elif cls is tl.constexpr:
            key += cls, compute_argument_key((x.value,))
        elif (template := getattr(x, "template", None)) is not None:
            key.append(template)
        else:  # a subclass of a scalar, such as NumPy's float64; or an unknown type, whose key matches no other
            key += cls, x if isinstance(x, int | float) else object()
    return tuple(key)


@dataclass(frozen=True, eq=False)
class DescriptorTemplate:
    """The validated attributes of a TMA descriptor. Its identity represents them in a launch key."""

    attributes: dict[str, object]


def make_descriptor(
    cls: type,
    x: Tensor,
    block_shape: tuple[int, ...],
    dims: tuple[int, ...] | None = None,
    get_layout: Callable[[], object] | None = None,
) -> Any:
    """Return `cls.from_tensor(x.permute(dims), block_shape)`, with the layout `get_layout()` if `cls` is Gluon's."""
    if x.data_ptr() % POINTER_ALIGNMENT:
        raise ValueError(f"TMA needs x.data_ptr() to be a multiple of {POINTER_ALIGNMENT}, not {x.data_ptr()}. Copy x.")
    template = _build_descriptor_template(cls, x.dtype, x.shape, x.stride(), block_shape, dims, get_layout)
    descriptor: Any = object.__new__(cls)
    descriptor.__dict__.update(template.attributes, base=x, template=template)
    return descriptor


@lru_cache(MAX_CACHE_ENTRIES)
def _build_descriptor_template(
    cls: Any,
    dtype: torch.dtype,
    shape: torch.Size,
    strides: tuple[int, ...],
    block_shape: tuple[int, ...],
    dims: tuple[int, ...] | None,
    get_layout: Callable[[], object] | None,
) -> DescriptorTemplate:
    x = torch.empty_strided(shape, strides, dtype=dtype, device="meta")
    layouts = () if get_layout is None else (get_layout(),)
    return DescriptorTemplate(vars(cls.from_tensor(x.permute(dims) if dims else x, list(block_shape), *layouts)))


@cache
def get_capability(device: torch.device) -> tuple[int, int]:
    return torch.cuda.get_device_capability(device)


@cache
def get_sm_count(device: torch.device) -> int:
    return int(torch.cuda.get_device_properties(device).multi_processor_count)
