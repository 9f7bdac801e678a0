"""Compares a block's forward override with the stock block, on a slice of the first real inputs."""

from collections.abc import Callable, Mapping, Sequence
from inspect import signature
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from s2fast.blocks.errors import UnsupportedBlockError
from s2fast.blocks.types import BlockArguments, Forward
from s2fast.ops.self_check import BLOCK_TOLERANCE, QUANTIZED_BLOCK_TOLERANCE, outputs_match

SELF_CHECK_TOKEN_COUNT = 24


def find_block_mismatch(
    block: nn.Module,
    forward: Forward,
    slice_inputs: Callable[..., BlockArguments],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    is_quantized: bool = False,
) -> str | None:
    """Return how `forward` differs from `block.forward`, or None if they match.

    Tensors with more than two dimensions are cut to `SELF_CHECK_TOKEN_COUNT` along dim 1. `slice_inputs` receives the
    full arguments by name, and returns those that need other values. An exception from the stock block means that
    the arguments are invalid, and propagates.
    """
    arguments = signature(block.forward).bind(*args, **kwargs).arguments
    try:
        sliced = tree_map_only(Tensor, _slice_tokens, dict(arguments)) | slice_inputs(**arguments)
    except UnsupportedBlockError as error:
        return str(error)
    expected_outputs = block.forward(**sliced)
    try:
        actual_outputs = forward(**sliced)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        return f"it raised {error!r}"
    inputs = [x for x in tree_leaves(sliced) if isinstance(x, Tensor)]
    is_quantized |= any(type(weight) is not nn.Parameter for weight in block.parameters())
    tolerance = QUANTIZED_BLOCK_TOLERANCE if is_quantized else BLOCK_TOLERANCE
    for actual, expected in zip(tree_leaves(actual_outputs), tree_leaves(expected_outputs), strict=True):
        if expected is None:
            continue
        if actual.dtype != expected.dtype or not outputs_match(actual, expected, tolerance, inputs):
            return "its output differs from the stock block's"
    return None


def slice_padding_mask(mask: Tensor) -> Tensor:
    """Return `SELF_CHECK_TOKEN_COUNT` columns of a (B, T) mask, half from each end.

    The padding is at one end, so a slice of that end alone could mask every key of a sample.
    """
    if mask.shape[1] <= SELF_CHECK_TOKEN_COUNT:
        return mask
    half_count = SELF_CHECK_TOKEN_COUNT // 2
    return torch.cat([mask[:, :half_count], mask[:, -half_count:]], 1)


def slice_attention_mask(mask: Tensor | None) -> Tensor | None:
    """Return a (B, 1 or queries, keys) mask, cut to `SELF_CHECK_TOKEN_COUNT` queries and keys."""
    if mask is None:
        return None
    if mask.shape[1] == 1:
        return slice_padding_mask(mask[:, 0])[:, None]
    return mask[:, :SELF_CHECK_TOKEN_COUNT, :SELF_CHECK_TOKEN_COUNT]


def _slice_tokens(x: Tensor) -> Tensor:
    return x[:, :SELF_CHECK_TOKEN_COUNT] if x.ndim > 2 else x
