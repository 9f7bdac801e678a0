"""Adapters for other packages' attention kernels. Each takes q, k and v as (B, T, H, d), and no mask."""

from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor

from s2fast.ops.strides import has_aligned_rows
from s2fast.utils.private_apis import get_missing_api_reason

MAX_GRID_SIZE = 65535  # CUDA's limit for the y and z dimensions of a grid, which hold the heads and the batch
# Name prefixes of the diffusers backends that compute exact attention. The others quantize it or make it sparse.
EXACT_BACKENDS = ("native", "_native", "flash", "_flash", "flex", "xformers", "aiter_fa2")

type LibraryKernel = Callable[[Tensor, Tensor, Tensor], Tensor]


class KernelUnavailableError(Exception):
    """The message gives the reason why an attention kernel cannot run."""


def has_library_layout(q: Tensor, k: Tensor, v: Tensor) -> bool:
    """Return whether cuDNN and FlashAttention support the shapes and strides of `q`, `k` and `v`."""
    fits_grid = max(q.shape[0], q.shape[2]) <= MAX_GRID_SIZE
    return fits_grid and k.shape[1] > 1 and q.numel() > 0 and all(map(has_aligned_rows, (q, k, v)))


def load_cudnn() -> LibraryKernel:
    if not torch.cuda.is_available():
        raise KernelUnavailableError("PyTorch finds no CUDA device")
    if reason := get_missing_api_reason("cuDNN"):
        raise KernelUnavailableError(reason)
    return call_cudnn


def call_cudnn(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Return cuDNN's attention.

    This calls the ATen op: `sdpa_kernel` would change a setting for all threads, and diffusers' backend makes copies.
    """
    heads_first = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
    return torch.ops.aten._scaled_dot_product_cudnn_attention(*heads_first, None, False)[0].transpose(1, 2)


def load_flash_4() -> LibraryKernel:
    try:
        from flash_attn.cute import flash_attn_func  # noqa: F401
    except Exception as error:  # its compiler raises other errors too, such as for a missing driver
        raise KernelUnavailableError(f"importing flash-attn-4 failed ({error}); install the extra `flash`") from error
    return _register_flash_4()


@cache
def _register_flash_4() -> LibraryKernel:
    """Return FlashAttention 4 as a custom op.

    It launches nothing on fake tensors, so a trace would omit a direct call.
    """

    @torch.library.custom_op("s2fast::flash_attention_4", mutates_args=())
    def call_flash_4(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        from flash_attn.cute import flash_attn_func

        with torch.cuda.device_of(q):
            return flash_attn_func(q, k, v)[0].contiguous()

    call_flash_4.register_fake(lambda q, k, v: q.new_empty(q.shape))
    return call_flash_4


def load_diffusers_backend(name: str) -> LibraryKernel:
    from diffusers.models import attention_dispatch as dispatch

    if reason := get_missing_api_reason("attention backends"):
        raise KernelUnavailableError(reason)
    backend = dispatch.AttentionBackendName(name)
    try:
        dispatch._check_attention_backend_requirements(backend)
        dispatch._maybe_download_kernel_for_backend(backend)
    except Exception as error:
        raise KernelUnavailableError(str(error).rstrip(".")) from error
    # Kernels are cached, so a reference to the function would keep a patch of it in effect after its removal.
    return lambda q, k, v: dispatch.dispatch_attention_fn(q, k, v, backend=backend)
