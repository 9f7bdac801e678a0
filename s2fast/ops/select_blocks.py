"""Estimates the error of approximating each (query block, key block) pair, and lists the pairs to compute exactly."""

import math
from itertools import product

import torch
from torch import Tensor

from s2fast.ops.block_sparse_attention import QUERY_BLOCK_SIZE, split_blocks
from s2fast.ops.op import InputFactory, Op, OpArgs
from s2fast.ops.project_tokens import round_to_16_bits

# Scores against the blocks' means are noisy estimates, so their softmax is flattened by this factor.
INVERSE_TEMPERATURE = 0.7
MAX_ERROR = 1e38  # finite, because inf marks the blocks that are always selected
_BLOCKS_PER_CHUNK = 16  # of queries, so that the reference's scores stay in a CPU's cache


def estimate_block_errors(q: Tensor, k_means: Tensor, block_bias: Tensor, error_scales: Tensor) -> Tensor:
    """Return the squared error, up to a factor, of replacing a key block by its mean: fp32 (B, H, Qb, Kb).

    That is Σ p² · error_scales, where p is the block's softmax weight and the sum is over the query block. The entry
    with a row's largest Σ p² is inf, so that it is always selected. All other entries are finite.
    q: (B, Tq, H, d). k_means: (B, Kb, H, d). block_bias, error_scales: fp32 (B, H, Kb).
    """
    batch_size, query_count, head_count, head_dim = q.shape
    sums = block_bias.new_empty(batch_size, head_count, math.ceil(query_count / QUERY_BLOCK_SIZE), k_means.shape[1])
    factors = {"beta": INVERSE_TEMPERATURE, "alpha": INVERSE_TEMPERATURE * head_dim**-0.5}
    for sample, head in product(range(batch_size), range(head_count)):
        queries, keys = (round_to_16_bits(x[sample, :, head]) for x in (q, k_means))
        query_blocks = split_blocks(queries, QUERY_BLOCK_SIZE, math.nan)  # NaN weights are left out of the sums
        for start in range(0, len(query_blocks), _BLOCKS_PER_CHUNK):
            chunk = slice(start, start + _BLOCKS_PER_CHUNK)
            scores = torch.addmm(block_bias[sample, head], query_blocks[chunk].flatten(0, 1), keys.T, **factors)
            sums[sample, head, chunk] = scores.softmax(1).square_().unflatten(0, (-1, QUERY_BLOCK_SIZE)).nansum(1)
    errors = (sums * error_scales[:, :, None]).nan_to_num_(0).clamp_(0, MAX_ERROR)
    return errors.scatter_(3, sums.argmax(3, keepdim=True), math.inf)


def select_blocks(
    errors: Tensor, thresholds: Tensor, block_bias: Tensor, sparse_query_blocks: int, sparse_key_blocks: int
) -> list[Tensor]:
    """Return the [block_indices, block_counts, mean_bias] of `block_sparse_attention`.

    A row lists its largest error first. Then, in ascending order, it lists the blocks whose error exceeds the sample's
    threshold and the pairs outside [:sparse_query_blocks, :sparse_key_blocks], and last the unselected blocks.
    errors: fp32 (B, H, Qb, Kb), without NaN. thresholds: fp32 (B,). block_bias: fp32 (B, H, Kb).
    """
    is_selected = errors > thresholds[:, None, None, None]
    is_selected[:, :, sparse_query_blocks:].fill_(True)
    is_selected[:, :, :, sparse_key_blocks:].fill_(True)
    ranks = is_selected.to(torch.uint8).scatter_(3, errors.argmax(3, keepdim=True), 2)
    block_indices = ranks.argsort(dim=3, descending=True, stable=True).int()
    mean_bias = torch.where(ranks > 0, -math.inf, block_bias[:, :, None])
    return [block_indices, (ranks > 0).sum(3, dtype=torch.int32), mean_bias]


def _make_error_sample(randn: InputFactory) -> OpArgs:
    return randn(2, 141, 2, 72), randn(2, 70, 2, 72), randn(2, 2, 70).float(), randn(2, 2, 70).float().square()


ESTIMATE_BLOCK_ERRORS = Op(estimate_block_errors, _make_error_sample)
SELECT_BLOCKS = Op(select_blocks, lambda randn: (randn(2, 2, 3, 70), randn(2), randn(2, 2, 70), 2, 67))
