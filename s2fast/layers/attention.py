"""Selects the attention kernel for a value of the `attention` option, and runs its self-check."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial

import torch
from torch import Tensor, nn

from s2fast.errors import BackendError, S2FastWarning
from s2fast.layers import attention_libraries as libraries
from s2fast.layers.attention_libraries import KernelUnavailableError, LibraryKernel
from s2fast.layers.kernel_selection import (
    FLASH_3,
    FLASH_4,
    TRITON_MIN_KEY_COUNTS,
    TRITON_MIN_SCORE_COUNT,
    get_kernel_rule,
)
from s2fast.ops.attention import ATTENTION, MAX_HEAD_DIM, attention
from s2fast.ops.self_check import make_input_factory, outputs_match
from s2fast.ops.strides import has_aligned_rows

DEFAULT_HEAD_DIM = 64
NATIVE_DEVICE_TYPES = {"cpu": "cpu", "triton": "cuda"}  # the kernel names that run the op `ATTENTION`
HALF_PRECISION_LIBRARIES = ("cudnn", FLASH_3, FLASH_4)

type AttentionFunction = Callable[..., Tensor]  # with the signature of `s2fast.ops.attention.attention`


@dataclass(frozen=True)
class AttentionKernel:
    """A selected kernel.

    Attributes:
        function: Runs the kernel `name` on the calls that it supports, and a fallback on the others.
        notes: For `Run.notes`: why "auto" selected none of the faster kernels.
        approximation: For `Run.approximations`, or None if the kernel is exact.
    """

    name: str
    function: AttentionFunction
    notes: tuple[str, ...] = ()
    approximation: str | None = None


def require_attention_kernel(name: str) -> None:
    """Raise `BackendError` if the kernel `name` cannot run on any device or dtype."""
    try:
        if name not in ("auto", "sdpa", *NATIVE_DEVICE_TYPES):
            _load_library(name)
    except KernelUnavailableError as reason:
        raise _make_unavailable_error(name, reason) from reason


def get_diffusers_backend(processor: object) -> str:
    """Return the attention backend that the user has set for `processor` through diffusers, or "auto"."""
    from diffusers.models.attention_dispatch import _AttentionBackendRegistry

    if not hasattr(processor, "_attention_backend"):
        return "auto"
    backend = processor._attention_backend or _AttentionBackendRegistry.get_active_backend()[0]
    return "auto" if backend == "native" else str(getattr(backend, "value", backend))


def get_head_dim(module: nn.Module) -> int:
    """Return the head dimension of the first attention layer in `module`, or `DEFAULT_HEAD_DIM` if none declares one.

    The default is safe, because the attention calls of a stock block are dispatched by their tensors' shapes.
    """
    pending = [module]
    while pending:
        attributes = vars(pending.pop(0))
        head_count, width = attributes.get("heads"), attributes.get("inner_dim")
        if isinstance(head_count, int) and isinstance(width, int) and 0 < head_count <= width:
            return width // head_count
        if isinstance(head_dim := attributes.get("head_dim"), int):
            return head_dim
        pending += [x for x in attributes["_modules"].values() if x is not None]
    return DEFAULT_HEAD_DIM


@cache
def select_attention_kernel(name: str, device: torch.device, dtype: torch.dtype, head_dim: int) -> AttentionKernel:
    """Return the kernel `name`. With "auto", each of the rule's kernels is the fallback of the one before it."""
    if name != "auto":
        try:
            function = _build_attention(name, device, dtype, head_dim, attention)
        except KernelUnavailableError as reason:
            raise _make_unavailable_error(name, reason) from reason
        approximation = f"Attention runs on the approximate kernel {name!r}."
        return AttentionKernel(name, function, approximation=None if _is_exact(name) else approximation)
    selected = AttentionKernel("sdpa", attention)
    for candidate in reversed(get_kernel_rule(device, dtype).attention):
        if candidate == "triton" and head_dim not in TRITON_MIN_KEY_COUNTS:
            continue
        try:
            function = _build_attention(candidate, device, dtype, head_dim, selected.function)
        except KernelUnavailableError as reason:
            note = f"Attention does not use {candidate!r}: {reason}."
            selected = AttentionKernel(selected.name, selected.function, (note, *selected.notes))
            continue
        if candidate == "triton":
            function = partial(_dispatch_by_key_count, TRITON_MIN_KEY_COUNTS[head_dim], function, selected.function)
        selected = AttentionKernel(candidate, function)
    return selected


def _is_exact(name: str) -> bool:
    return name in ("sdpa", "cudnn", *NATIVE_DEVICE_TYPES) or name.startswith(libraries.EXACT_BACKENDS)


def _load_library(name: str) -> LibraryKernel:
    loaders = {"cudnn": libraries.load_cudnn, FLASH_4: libraries.load_flash_4}
    return loaders[name]() if name in loaders else libraries.load_diffusers_backend(name)


def _build_attention(
    name: str, device: torch.device, dtype: torch.dtype, head_dim: int, fallback: AttentionFunction
) -> AttentionFunction:
    """Return the self-checked kernel `name`. A library passes the calls that it does not support to `fallback`."""
    if name == "sdpa":
        return attention
    if name in NATIVE_DEVICE_TYPES:
        if device.type != NATIVE_DEVICE_TYPES[name] or head_dim > MAX_HEAD_DIM:
            limits = f"head_dim up to {MAX_HEAD_DIM} on {NATIVE_DEVICE_TYPES[name]}"
            raise KernelUnavailableError(f"it supports {limits}, got head_dim={head_dim} on {device.type}")
        if (kernel := ATTENTION.get_kernel(device, dtype)).function is attention:
            raise KernelUnavailableError(str(kernel.fallback_reason).rstrip("."))
        if name == "triton":  # Triton compiles a separate kernel for each head dimension
            _run_self_check(name, ATTENTION, device, dtype, head_dim)
        return ATTENTION
    if name in HALF_PRECISION_LIBRARIES and dtype not in (torch.float16, torch.bfloat16):
        raise KernelUnavailableError(f"it supports fp16 and bf16 on CUDA, got {dtype} on {device.type}")
    library = _load_library(name)
    _run_self_check(name, library, device, dtype, head_dim)
    return partial(_dispatch_to_library, name in HALF_PRECISION_LIBRARIES, library, fallback)


def _run_self_check(
    name: str, function: AttentionFunction, device: torch.device, dtype: torch.dtype, head_dim: int
) -> None:
    """Raise `KernelUnavailableError` if a sample call fails or is wrong. A package may import and still fail."""
    randn = make_input_factory(device, dtype)
    if name == "triton":
        # Each persistent program takes several tiles and wraps its ring buffer. One score overflows, and is retried.
        q, k, v = randn(3, 2, 648, 24, head_dim)
        k[0, -1, 0] = 32 * q[0, 0, 0]
    else:
        q, k, v = randn(2, 136, 2, head_dim), randn(2, 200, 2, head_dim), randn(2, 200, 2, head_dim)
    try:
        result = function(q, k, v)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        raise KernelUnavailableError(f"it failed ({str(error).strip()})") from error
    if _is_exact(name) and not outputs_match(result, attention(q, k, v)):
        warnings.warn(f"The {name} attention kernel failed its self-check.", S2FastWarning, stacklevel=2)
        raise KernelUnavailableError("it gave a wrong result in its self-check")


def _dispatch_to_library(
    needs_library_layout: bool,
    library: LibraryKernel,
    fallback: AttentionFunction,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None = None,
) -> Tensor:
    """Call `library`, or `fallback` for a mask or an unsupported layout.

    Most libraries raise on a mask, and diffusers' xformers backend adds a boolean mask to the scores as 1 and 0.
    """
    if mask is None and (not needs_library_layout or libraries.has_library_layout(q, k, v)):
        return library(q, k, v)
    # SDPA in PyTorch 2.11 passes a misaligned tensor on to cuDNN, which then gives a wrong result.
    q, k, v = (x if has_aligned_rows(x) else x.clone(memory_format=torch.contiguous_format) for x in (q, k, v))
    return fallback(q, k, v, mask)


def _dispatch_by_key_count(
    min_key_count: int,
    kernel: AttentionFunction,
    fallback: AttentionFunction,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None = None,
) -> Tensor:
    """Call `kernel` for the sizes and layouts on which it was timed to be faster, and otherwise `fallback`."""
    is_large = k.shape[1] >= min_key_count and q.shape[1] * k.shape[1] * q.shape[2] >= TRITON_MIN_SCORE_COUNT
    is_faster = is_large and libraries.has_library_layout(q, k, v)
    return (kernel if is_faster else fallback)(q, k, v, mask)


def _make_unavailable_error(name: str, reason: KernelUnavailableError) -> BackendError:
    return BackendError(f"attention={name!r} is not supported: {reason}. Use attention='auto'.")
