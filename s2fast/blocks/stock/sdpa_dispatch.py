"""Dispatches a stock block's calls of `scaled_dot_product_attention` (SDPA) to the selected attention kernel."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from s2fast.blocks.errors import UnsupportedBlockError
from s2fast.blocks.types import Forward
from s2fast.layers.attention import AttentionFunction, get_diffusers_backend
from s2fast.utils.module_inspection import get_attention_processor, get_unsupported_reason
from s2fast.utils.patching import enter_function_mode

type KernelSelector = Callable[[int], AttentionFunction]  # takes the head dimension


def require_sdpa_override_support(
    named_modules: Iterable[tuple[str, nn.Module]], allow_custom_code: bool = False
) -> None:
    """Raise `UnsupportedBlockError` if one of a block's modules needs its SDPA calls to run unchanged."""
    for path, module in named_modules:
        if reason := get_unsupported_reason(module, allow_weight_hooks=True, allow_custom_code=allow_custom_code):
            raise UnsupportedBlockError(f"{path or 'the block'} {reason}")
        processor = get_attention_processor(module)
        if processor is not None and (backend := get_diffusers_backend(processor)) != "auto":
            raise UnsupportedBlockError(f"{path} is set to diffusers' {backend} backend")


def override_sdpa(block: nn.Module, select_kernel: KernelSelector) -> Forward:
    """Return a forward that calls `block`, and dispatches its supported SDPA calls to `select_kernel`'s kernel."""

    def forward(*args: Any, **kwargs: Any) -> Any:
        with enter_function_mode(_SdpaDispatchMode(select_kernel)):
            return block._call_impl(*args, **kwargs)

    return forward


class _SdpaDispatchMode(TorchFunctionMode):
    """While active, receives every PyTorch call in its thread, and changes only those of SDPA."""

    def __init__(self, select_kernel: KernelSelector) -> None:
        super().__init__()
        self.select_kernel = select_kernel

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        if func is nn.functional.scaled_dot_product_attention and (tensors := match_sdpa_call(*args, **kwargs)):
            return run_sdpa_with_kernel(self.select_kernel(tensors[0].shape[3]), *tensors)
        return func(*args, **kwargs)


def run_sdpa_with_kernel(
    kernel: AttentionFunction, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None
) -> Tensor:
    """Return SDPA's output. The tensors are (B, heads, T, d); `key` and `value` may have one head for each group."""
    q, k, v = (x.transpose(1, 2) for x in (query, key, value))
    if (group_size := q.shape[2] // k.shape[2]) > 1:
        k, v = k.repeat_interleave(group_size, 2), v.repeat_interleave(group_size, 2)
    return kernel(q, k, v, mask).transpose(1, 2)


def match_sdpa_call(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    *other_args: object,
    scale: float | None = None,
    enable_gqa: bool = False,
    **other_kwargs: object,
) -> tuple[Tensor, Tensor, Tensor, Tensor | None] | None:
    """Return the tensors for `run_sdpa_with_kernel` from SDPA's arguments, or None if the call is not supported.

    A supported call has the default scale, no dropout, no causal flag, and a mask that is the same for all queries.
    """
    if any(other_args) or any(other_kwargs.values()):  # `dropout_p` and `is_causal` have falsy defaults
        return None
    if not query.ndim == key.ndim == 4 or not (key.numel() and query.numel()):
        return None
    (batch_size, head_count, query_count, head_dim), (_, key_head_count, key_count, _) = query.shape, key.shape
    if not (batch_size, key_head_count, key_count, head_dim) == key.shape == value.shape:
        return None
    if not query.dtype == key.dtype == value.dtype:
        return None
    if head_count % key_head_count if enable_gqa else head_count != key_head_count:
        return None
    if scale is not None and not math.isclose(scale, head_dim**-0.5):
        return None
    if attn_mask is None:
        return query, key, value, None
    if not 2 <= attn_mask.ndim <= 4 or attn_mask.dtype not in (torch.bool, torch.float32, query.dtype):
        return None
    mask = attn_mask[(None,) * (4 - attn_mask.ndim)]
    if mask.shape[2] == query_count and not mask.stride(2):  # one row, expanded over the queries
        mask = mask[:, :, :1]
    key_mask_shape = batch_size, head_count, 1, key_count
    is_key_mask = all(size in (1, full_size) for size, full_size in zip(mask.shape, key_mask_shape, strict=True))
    return (query, key, value, mask) if is_key_mask else None
