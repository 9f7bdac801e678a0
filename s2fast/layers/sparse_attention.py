"""Decides which attention calls of a pass are sparse, and which of their tokens are text."""

import math
import re
import sys
from collections.abc import Callable, Container, Hashable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor, nn

from s2fast.layers.attention import AttentionFunction
from s2fast.ops.attention import MAX_HEAD_DIM
from s2fast.ops.block_sparse_attention import BLOCK_SPARSE_ATTENTION
from s2fast.ops.sparse_attention import TokenOrder, compute_sparse_attention, order_tokens
from s2fast.options import UNFUSED_BACKENDS, Options
from s2fast.run import Run
from s2fast.utils.call_args import CallArgs
from s2fast.utils.module_inspection import get_parameter_names, get_wrapper_chain

type TextPosition = Literal["first", "last"] | None  # of the text in a joint sequence; None is unknown

PRESET_DENSITY = 0.2
PRESET_MIN_TOKEN_COUNT = 12_000  # below this, by estimate, clustering costs much of what sparsity saves
MIN_TOKEN_COUNT = 1024  # for an explicit density
DENSE_STEP_FRACTION = 0.2  # the first steps decide the composition, and are the most sensitive
TEXT_PADDING = 32  # Z-Image pads its text to a multiple of this, and other models do not
TEXT_ARGUMENT = re.compile(r"(encoder_hidden_states|cap_feats|caption|prompt|text|txt)(?!.*(ids|mask))")


@dataclass
class TokenOrderCache:
    """The token orders of a full pass, which its sub-networks reuse in `blocks`.

    With a separate order, a sub-network would have another approximation error, which is noise in the correction.

    Attributes:
        select_rows: Returns the sub-networks' part of the batch. It is None after the full pass.
        orders: The key is the block, the index of the attention call in it, and that call's sizes.
    """

    blocks: Container[nn.Module]
    select_rows: Callable[[Tensor], Tensor] | None
    orders: dict[Hashable, TokenOrder] = field(default_factory=dict)


class SparseAttention:
    """Wraps blocks and their attention kernels, and holds the state of the current pass for those wrappers.

    Attributes:
        is_enabled: Whether long self-attention is sparse in the current pass.
        has_long_attention: Whether the current pass has made such a call, sparse or not.
    """

    def __init__(self, density: float | None) -> None:
        self.is_explicit = density is not None
        self.density = density or PRESET_DENSITY
        self.min_token_count = MIN_TOKEN_COUNT if self.is_explicit else PRESET_MIN_TOKEN_COUNT
        self.is_enabled = self.has_long_attention = False
        self.model_text_count = 0  # the text tokens among the transformer's arguments
        self.max_block_text_count = 0  # a model may add text tokens, visible only in two-stream blocks' arguments
        self.refiners: Container[nn.Module] = ()
        self.block_token_count = 0  # of the current block's `hidden_states`
        self.block_text_lengths: list[int] = []  # of the current block's other arguments
        self.text_position: TextPosition = None
        self.order_cache: TokenOrderCache | None = None
        self.block: nn.Module | None = None
        self.call_index = 0  # of the sparse attention calls in the current block

    @classmethod
    def from_options(cls, options: Options) -> "SparseAttention | None":
        """Return None if `options` leave attention dense on every device."""
        density = options.attention_density
        is_dense = density == 1 or (density is None and options.preset == "exact")
        return None if is_dense or options.backend in UNFUSED_BACKENDS else cls(density)

    def is_supported(self, device: torch.device, dtype: torch.dtype) -> bool:
        """Return whether the density applies: a preset's needs a GPU kernel, and an explicit one applies anywhere."""
        return self.is_explicit or (
            device.type == "cuda" and not BLOCK_SPARSE_ATTENTION.get_kernel(device, dtype).fallback_reason
        )

    @contextmanager
    def track_call(self, is_enabled: bool, run: Run) -> Iterator[None]:
        """Set the state for the passes of one transformer call, and record in `run` what they did."""
        self.is_enabled, self.has_long_attention, self.max_block_text_count = is_enabled, False, 0
        try:
            yield
        finally:
            self.is_enabled = False
        if is_enabled and self.has_long_attention:
            run.add_approximation(
                f"Self-attention over {self.min_token_count:,} tokens or more computes {self.density * 100:g}% of the "
                f"key blocks exactly, after the first {DENSE_STEP_FRACTION:.0%} of the steps."
            )
        elif self.is_explicit and not self.has_long_attention:
            run.add_note(
                f"attention_density={self.density} has no effect on a transformer call without self-attention over "
                f"{self.min_token_count:,} tokens or more in heads of up to {MAX_HEAD_DIM} channels."
            )

    @contextmanager
    def track_pass(
        self, model: nn.Module, inputs: CallArgs, refiners: Container[nn.Module], order_cache: TokenOrderCache | None
    ) -> Iterator[None]:
        """Set the state for one forward pass. `refiners` stay dense, since their input stream is unknown."""
        try:
            self.model_text_count = sum(_get_text_lengths(_get_named_arguments(get_wrapper_chain(model)[-1], *inputs)))
            self.refiners, self.order_cache = refiners, order_cache
            yield
        finally:
            self.refiners, self.order_cache, self.block = (), None, None

    def wrap_block(
        self, block: nn.Module, forward: Callable[..., Any], text_position: TextPosition = None
    ) -> Callable[..., Any]:
        """Return `forward`, wrapped to record the token counts of each call of `block`."""
        return partial(self._call_block, block, forward, text_position)

    def wrap_kernel(self, dense_kernel: AttentionFunction) -> AttentionFunction:
        """Return a kernel that is sparse for long self-attention. Call it only inside a block from `wrap_block`."""
        return partial(self._dispatch_attention, dense_kernel)

    def _call_block(
        self, block: nn.Module, forward: Callable[..., Any], text_position: TextPosition, /, *args: Any, **kwargs: Any
    ) -> Any:
        arguments = _get_named_arguments(block, args, kwargs)
        x = arguments.get("hidden_states", next(iter(arguments.values()), None))
        self.block_token_count = math.prod(x.shape[1:-1]) if isinstance(x, Tensor) else 0
        self.block_text_lengths, self.text_position = _get_text_lengths(arguments), text_position
        self.max_block_text_count = max(self.max_block_text_count, sum(self.block_text_lengths))
        self.block, self.call_index = block, 0
        return forward(*args, **kwargs)

    def _dispatch_attention(
        self, dense_kernel: AttentionFunction, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None
    ) -> Tensor:
        key_count, text_count = k.shape[1], self._get_text_count(q.shape[1], k.shape[1])
        if text_count is None or key_count < self.min_token_count or q.shape[3] > MAX_HEAD_DIM or not q.numel():
            return dense_kernel(q, k, v, mask)
        prefix, suffix = (0 if self.text_position == position else text_count for position in ("last", "first"))
        if prefix + suffix >= key_count:
            return dense_kernel(q, k, v, mask)
        self.has_long_attention = True
        if not self.is_enabled:
            return dense_kernel(q, k, v, mask)
        return compute_sparse_attention(
            q, k, v, mask, self.density, prefix, suffix, self._get_order(q, k, mask, prefix, suffix)
        )

    def _get_order(self, q: Tensor, k: Tensor, mask: Tensor | None, prefix: int, suffix: int) -> TokenOrder | None:
        """Return the cached order, which a full pass stores and a sub-network reads, or None if this call has none."""
        order_cache, self.call_index = self.order_cache, self.call_index + 1
        if order_cache is None or self.block not in order_cache.blocks:
            return None
        key = self.block, self.call_index, q.shape[1:], k.shape[1:], prefix, suffix
        if order_cache.select_rows is None:
            order = order_cache.orders.get(key)
            return order if order and len(order.tokens) == len(q) else None
        order = order_tokens(q, k, mask, prefix, suffix)
        order_cache.orders[key] = TokenOrder(*(order_cache.select_rows(x).clone() for x in order))
        return order

    def _get_text_count(self, query_count: int, key_count: int) -> int | None:
        """Return an upper bound on the text tokens among the keys, or None if the call is not self-attention."""
        if self.block in self.refiners or key_count in (*self.block_text_lengths, sum(self.block_text_lengths)):
            return None
        text_count = max(self.model_text_count, self.max_block_text_count)
        padded_text_count = math.ceil(text_count / TEXT_PADDING) * TEXT_PADDING
        if query_count != key_count:  # some blocks compute no queries for the text
            has_text_keys = query_count == self.block_token_count and 0 < key_count - query_count <= padded_text_count
            return key_count - query_count if has_text_keys else None
        if self.block_text_lengths:  # the block has joined two streams, or else it reads the text by cross-attention
            return max(key_count - self.block_token_count, 0)
        return padded_text_count  # the model has joined the streams before this block


def is_sparse_step(step_index: int, step_count: int) -> bool:
    return step_index / step_count >= DENSE_STEP_FRACTION


def _get_named_arguments(module: nn.Module, args: Iterable[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    return dict(zip(get_parameter_names(type(module).forward), args, strict=False), **kwargs)


def _get_text_lengths(arguments: Mapping[str, Any]) -> list[int]:
    lengths = (_count_tokens(x) for name, x in arguments.items() if TEXT_ARGUMENT.search(name))
    return [length for length in lengths if length]


def _count_tokens(x: object) -> int:
    """Return the token count of a text argument, or 0 if `x` holds no tokens.

    x: (B, T, D), perhaps with a dimension for encoder layers; or a list with one tensor for each sample.
    """
    if isinstance(x, list | tuple):
        if any(isinstance(item, list | tuple) for item in x):  # several texts for a sample, at unknown positions
            return sys.maxsize
        return max((_count_tokens(item[None]) for item in x if isinstance(item, Tensor)), default=0)
    return max(x.shape[1:-1], default=0) if isinstance(x, Tensor) else 0
