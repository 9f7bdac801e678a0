"""Attention in which each query block reads some key blocks exactly, and every other key block as its mean."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from s2fast.ops.op import InputFactory, Op, OpArgs, upcast_to_fp32

QUERY_BLOCK_SIZE = 128
KEY_BLOCK_SIZE = 64

# The reference splits each query block's exact key blocks into at most this many segments of equal capacity.
_MAX_SEGMENTS_PER_ROW = 16
_MAX_SCORES_PER_CHUNK = 2**23


def block_sparse_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    key_bias: Tensor | None,
    block_indices: Tensor,
    block_counts: Tensor,
    k_means: Tensor,
    v_means: Tensor,
    mean_bias: Tensor,
    max_pair_count: int,
) -> Tensor:
    """Return one softmax over the keys of the listed blocks and over `k_means`. A row with no unmasked key gives 0.

    q and the contiguous result: (B, Tq, H, d), in Qb blocks of QUERY_BLOCK_SIZE, of which the last may be partial.
    k, v: (B, Tk, H, d), in Kb blocks of KEY_BLOCK_SIZE, likewise.
    key_bias: fp32 (B, H, Tk), added to the scaled scores of the exact keys.
    block_indices: int32 (B, H, Qb, Kb). The first `block_counts[b, h, i]` >= 1 entries are the exact key blocks of
        query block i, and the others are unspecified. Kernels are fastest if the first has the highest scores.
    k_means, v_means: (B, Kb, H, d), in the dtype of q.
    mean_bias: fp32 (B, H, Qb, Kb), added to q·k_mean/√d: the log of the block's weight, or -inf for an exact block.
    max_pair_count: an upper bound on `block_counts[b].sum()`, which gives the reference static shapes.
    """
    out = q.new_empty(q.shape)
    if key_bias is None:
        key_bias = mean_bias.new_zeros(()).expand(len(k), k.shape[2], k.shape[1])
    tensors = q, k, v, key_bias, block_indices, block_counts, k_means, v_means, mean_bias
    for index in range(len(q)):
        out[index] = _attend_sample(max_pair_count, *(x[index] for x in tensors))
    return out


def split_blocks(x: Tensor, block_size: int, padding: float = 0.0) -> Tensor:
    """Return (..., T, d) as (..., blocks, block_size, d), with the last block padded with `padding`."""
    return functional.pad(x, (0, 0, 0, -x.shape[-2] % block_size), value=padding).unflatten(-2, (-1, block_size))


def _attend_sample(max_pair_count: int, *tensors: Tensor) -> Tensor:
    """Return the op's result for one sample. A row is one query block of one head."""
    q, k, v, key_bias, block_indices, block_counts, k_means, v_means, mean_bias = tensors
    head_count, query_block_count, key_block_count = block_indices.shape
    row_count = head_count * query_block_count
    q_blocks = split_blocks(upcast_to_fp32(q).transpose(0, 1) * q.shape[2] ** -0.5, QUERY_BLOCK_SIZE)
    k_blocks, v_blocks = (split_blocks(upcast_to_fp32(x).transpose(0, 1), KEY_BLOCK_SIZE).flatten(0, 1) for x in (k, v))
    bias_blocks = split_blocks(key_bias[..., None], KEY_BLOCK_SIZE, -math.inf).flatten(0, 1)[..., 0]

    mean_results = [
        _compute_attention(
            q_blocks[head], upcast_to_fp32(k_means[:, head]), upcast_to_fp32(v_means[:, head]), mean_bias[head]
        )
        for head in range(head_count)
    ]
    out, logsumexp = (torch.cat(parts) for parts in zip(*mean_results, strict=True))

    # Rows have different counts, but the number of segments in all rows together has a static bound.
    capacity = math.ceil(key_block_count / _MAX_SEGMENTS_PER_ROW)
    max_segments_per_row = math.ceil(key_block_count / capacity)
    segment_count = min((max_pair_count + row_count * (capacity - 1)) // capacity, row_count * max_segments_per_row)
    counts = block_counts.flatten().long()
    row_lengths = (counts + capacity - 1) // capacity
    row_ends = row_lengths.cumsum(0)
    row_starts = row_ends - row_lengths
    segments = torch.arange(segment_count, device=q.device)
    rows = torch.searchsorted(row_ends, segments, right=True).clamp(max=row_count - 1)
    slots = (segments - row_starts[rows])[:, None] * capacity + torch.arange(capacity, device=q.device)
    is_used = slots < counts[rows, None]
    blocks = block_indices.flatten(0, 1)[rows[:, None], slots * is_used]
    blocks = blocks + rows[:, None] // query_block_count * key_block_count

    segment_out = out.new_empty(segment_count, *out.shape[1:])
    segment_logsumexp = logsumexp.new_empty(segment_count, *logsumexp.shape[1:])
    chunk_size = max(_MAX_SCORES_PER_CHUNK // (QUERY_BLOCK_SIZE * KEY_BLOCK_SIZE * capacity), 1)
    for start in range(0, segment_count, chunk_size):
        chunk = slice(start, start + chunk_size)
        keys, values = (x[blocks[chunk]].flatten(1, 2) for x in (k_blocks, v_blocks))
        bias = bias_blocks[blocks[chunk]].masked_fill(~is_used[chunk, :, None], -math.inf).flatten(1)
        segment_out[chunk], segment_logsumexp[chunk] = _compute_attention(
            q_blocks.flatten(0, 1)[rows[chunk]], keys, values, bias
        )

    # A loop of gathers, because `index_add_` is not deterministic on a GPU.
    for position in range(max_segments_per_row):
        sources = row_starts + row_lengths.clamp(max=position + 1) - 1
        added_logsumexp = segment_logsumexp[sources].masked_fill((position >= row_lengths)[:, None, None], -math.inf)
        weights, logsumexp = _apply_softmax(torch.cat([logsumexp, added_logsumexp], -1))
        out = out.mul_(weights[..., :1]).addcmul_(segment_out[sources], weights[..., 1:])
    return out.view(head_count, -1, q.shape[2])[:, : len(q)].transpose(0, 1)


def _compute_attention(q: Tensor, k: Tensor, v: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
    """Return softmax(q·kᵀ + bias)·v and the log of the softmax's denominator. q: (n, queries, d). bias: (n, keys)."""
    weights, logsumexp = _apply_softmax((q @ k.mT).add_(bias[:, None]))
    return weights @ v, logsumexp


def _apply_softmax(scores: Tensor) -> tuple[Tensor, Tensor]:
    """Return the softmax of `scores`, in place, and their logsumexp. The weights are 0 where all scores are -inf."""
    row_max = scores.amax(-1, keepdim=True).clamp(min=torch.finfo(scores.dtype).min)
    row_sum = scores.sub_(row_max).exp_().sum(-1, keepdim=True)
    return scores.div_(row_sum.clamp(min=1)), row_max + row_sum.log()


def _make_sample(randn: InputFactory) -> OpArgs:
    q, (k, v), (k_means, v_means) = randn(2, 141, 2, 72), randn(2, 2, 205, 2, 72), randn(2, 2, 4, 2, 72)
    block_indices = randn(2, 2, 2, 4).argsort(stable=True)
    block_counts = torch.arange(8, dtype=torch.int32, device=q.device).view(2, 2, 2) % 4 + 1
    mean_bias = randn(2, 2, 2, 4).float().masked_fill(block_indices.argsort() < block_counts[..., None], -math.inf)
    return q, k, v, randn(2, 2, 205).float(), block_indices.int(), block_counts, k_means, v_means, mean_bias, 10


BLOCK_SPARSE_ATTENTION = Op(block_sparse_attention, _make_sample)
