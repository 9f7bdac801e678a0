"""Sparse self-attention: clusters the tokens, and computes exactly the block pairs with the largest estimated error.

Each head's tokens are clustered into blocks of 128 queries and of 64 keys. A query block reads some key blocks exactly,
and every other key block as one mean key and one mean value, all in one softmax. The ops, in order:

    project_tokens           Reduces each query and key to 16 features.
    cluster_tokens           Orders the tokens by recursive bisection of those features.
    permute_tokens           Gathers the queries into that order, and finally restores the order of the result.
    pool_key_blocks          Gathers the keys and values, and computes each block's means and variances.
    estimate_block_errors    Estimates the squared error of using the means, for each block pair.
    select_blocks            Lists the pairs whose error exceeds the sample's threshold.
    block_sparse_attention   Computes the softmax.

None syncs with the host or draws random numbers, so a CUDA graph can capture them. A sample's result does not depend on
its batch. At density 1, the result equals dense attention up to rounding.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from s2fast.ops.block_sparse_attention import BLOCK_SPARSE_ATTENTION, KEY_BLOCK_SIZE, QUERY_BLOCK_SIZE
from s2fast.ops.cluster_tokens import CLUSTER_TOKENS
from s2fast.ops.key_bias import convert_mask_to_bias
from s2fast.ops.permute_tokens import PERMUTE_TOKENS
from s2fast.ops.pool_key_blocks import POOL_KEY_BLOCKS
from s2fast.ops.project_tokens import PROJECT_TOKENS
from s2fast.ops.select_blocks import ESTIMATE_BLOCK_ERRORS, SELECT_BLOCKS


class TokenOrder(NamedTuple):
    tokens: Tensor  # int32 (B, H, 2, Tk): the order of the queries, and that of the keys
    q_squares: Tensor  # (B, H, d): the mean of q²


def compute_sparse_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    density: float,
    exact_prefix: int = 0,
    exact_suffix: int = 0,
    order: TokenOrder | None = None,
) -> Tensor:
    """Return an approximation of `attention(q, k, v, mask)` that computes the fraction `density` of the block pairs.

    That budget is per sample, over all of its heads and query blocks. Every query block gets at least one pair.
    The first `exact_prefix` and last `exact_suffix` tokens are exact, as keys and as queries, outside the budget.
    The queries are the first Tq <= Tk tokens of the key sequence. `order` is from `order_tokens`, for these inputs or
    for similar ones with the same sizes and exact tokens.
    """
    _validate_arguments(q, k, v, density, exact_prefix, exact_suffix)
    if not q.numel():
        return q.new_empty(q.shape)
    order = order or order_tokens(q, k, mask, exact_prefix, exact_suffix)
    key_bias, end = None if mask is None else convert_mask_to_bias(mask, k), k.shape[1] - exact_suffix
    out = _map_samples(
        _compute_ordered_attention, (_pad_queries(q, end), k, v, key_bias, *order), density, exact_prefix, end
    )[0]
    return out[:, : q.shape[1]].contiguous()


def order_tokens(q: Tensor, k: Tensor, mask: Tensor | None, exact_prefix: int = 0, exact_suffix: int = 0) -> TokenOrder:
    """Return the order in which the clustered tokens come first, and the exact ones follow in their original order."""
    key_bias, end = None if mask is None else convert_mask_to_bias(mask, k), k.shape[1] - exact_suffix
    return TokenOrder(*_map_samples(_compute_token_order, (_pad_queries(q, end), k, key_bias), exact_prefix, end))


def _pad_queries(q: Tensor, count: int) -> Tensor:
    return q if q.shape[1] >= count else functional.pad(q, (0, 0, 0, 0, 0, count - q.shape[1]))


def _map_samples(function: Callable[..., list[Tensor]], tensors: tuple[Any, ...], *arguments: float) -> list[Tensor]:
    """Return `function(*tensors, *arguments)`, computed sample by sample where the ops run on their references.

    PyTorch's matmuls round differently for different batch sizes, and the clustering would amplify that.
    """
    q = tensors[0]
    if len(q) == 1 or PROJECT_TOKENS.get_kernel(q.device, q.dtype).name != "pytorch":
        return function(*tensors, *arguments)
    samples = zip(*([None] * len(q) if x is None else x.split(1) for x in tensors), strict=True)
    return [torch.cat(parts) for parts in zip(*(function(*sample, *arguments) for sample in samples), strict=True)]


def _validate_arguments(q: Tensor, k: Tensor, v: Tensor, density: float, exact_prefix: int, exact_suffix: int) -> None:
    if q.ndim != 4 or k.shape != v.shape or k[:, : q.shape[1]].shape != q.shape:
        raise ValueError(
            "q must be (B, Tq, H, d), and k and v (B, Tk, H, d) with Tq <= Tk: "
            f"got {tuple(q.shape)}, {tuple(k.shape)} and {tuple(v.shape)}."
        )
    if not 0 < density <= 1:
        raise ValueError(f"density must be in (0, 1], got {density}.")
    if min(exact_prefix, exact_suffix) < 0 or exact_prefix + exact_suffix > k.shape[1]:
        raise ValueError(
            f"exact_prefix={exact_prefix} and exact_suffix={exact_suffix} must be non-negative, "
            f"with a sum of at most the {k.shape[1]} keys."
        )


def _compute_ordered_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    key_bias: Tensor | None,
    order: Tensor,
    q_squares: Tensor,
    density: float,
    start: int,
    end: int,
) -> list[Tensor]:
    """Return the result of `compute_sparse_attention` in a list. The tokens outside [start, end) are exact."""
    query_count = q.shape[1]
    q_order, k_order = order[:, :, 0, :query_count], order[:, :, 1]
    q = PERMUTE_TOKENS(q, q_order, False)
    if key_bias is not None:
        key_bias = key_bias.gather(2, k_order.long())
    k, v, k_means, v_means, block_bias, error_scales = POOL_KEY_BLOCKS(k, v, k_order, key_bias, q_squares)
    errors = ESTIMATE_BLOCK_ERRORS(q, k_means, block_bias, error_scales)

    # A block that holds any exact token is exact.
    sparse_query_blocks = (end - start) // QUERY_BLOCK_SIZE if end - start < query_count else errors.shape[2]
    sparse_key_blocks = (end - start) // KEY_BLOCK_SIZE if end - start < k.shape[1] else errors.shape[3]
    candidates = errors[:, :, :sparse_query_blocks, :sparse_key_blocks].flatten(1)
    budget = math.floor(density * candidates.shape[1])
    indices, counts, mean_bias = SELECT_BLOCKS(
        errors, _find_thresholds(candidates, budget), block_bias, sparse_query_blocks, sparse_key_blocks
    )
    exact_pair_count = math.prod(errors.shape[1:]) - candidates.shape[1]
    max_pair_count = max(budget, q.shape[2] * sparse_query_blocks) + exact_pair_count
    out = BLOCK_SPARSE_ATTENTION(q, k, v, key_bias, indices, counts, k_means, v_means, mean_bias, max_pair_count)
    del q, k, v  # the permuted copies
    return [PERMUTE_TOKENS(out, q_order, True)]


def _compute_token_order(q: Tensor, k: Tensor, key_bias: Tensor | None, start: int, end: int) -> list[Tensor]:
    """Return the fields of a `TokenOrder`, in which the tokens in [start, end) are clustered."""
    batch_size, key_count, head_count, head_dim = k.shape
    if start < end:
        sparse_bias = None if key_bias is None else key_bias[:, :, start:end]
        features, q_squares = PROJECT_TOKENS(q[:, start:end], k[:, start:end], sparse_bias)
        order = CLUSTER_TOKENS(features.flatten(0, 2)).view(features.shape[:4])
    else:
        q_squares = q.new_zeros(batch_size, head_count, head_dim, dtype=torch.float32)
        order = q.new_empty(batch_size, head_count, 2, 0, dtype=torch.int32)
    if end - start < key_count:
        tokens = torch.arange(key_count, dtype=torch.int32, device=k.device).expand(*order.shape[:3], -1)
        order = torch.cat([order + start, tokens[..., :start], tokens[..., end:]], 3)
    return [order, q_squares]


def _find_thresholds(candidates: Tensor, budget: int) -> Tensor:
    """Return the lowest value, for each row of `candidates`, that at most `budget` entries exceed."""
    if budget == candidates.shape[1]:
        return candidates.new_full((len(candidates),), -math.inf)
    return candidates.topk(budget + 1, sorted=False).values.amin(1)
