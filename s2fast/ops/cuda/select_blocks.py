"""Estimates each key block's error and selects the exact blocks, with one program per query block and head."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from s2fast.ops import select_blocks as reference
from s2fast.ops.attention import MAX_HEAD_DIM
from s2fast.ops.block_sparse_attention import QUERY_BLOCK_SIZE
from s2fast.ops.cuda.attention_tile import LOG2_E
from s2fast.ops.cuda.launch import launch_kernel
from s2fast.ops.cuda.tiles import ceil_divide, get_checked_strides, get_warp_count, round_up_to_power_of_2
from s2fast.ops.cuda.token_tiles import (
    clamp_finite,
    get_channel_block,
    get_token_pointers,
    get_token_strides,
    round_to_16_bits,
)

BLOCK_TOKENS = tl.constexpr(QUERY_BLOCK_SIZE)
LOG2_SCALE = tl.constexpr(reference.INVERSE_TEMPERATURE * LOG2_E.value)
MAX_ERROR = tl.constexpr(reference.MAX_ERROR)


@triton.jit
def _compute_scores(
    query: tl.tensor,
    means: tl.tensor,
    block_bias: tl.tensor,
    blocks: tl.tensor,
    block_count: tl.tensor,
    HEAD_DIM: tl.constexpr,
    TRANSPOSED: tl.constexpr,
) -> tl.tensor:
    """Return the base-2 scores of `query` against the tile at `means`: (queries, blocks) unless TRANSPOSED."""
    is_block = blocks < block_count
    keys = round_to_16_bits(tl.load(means, is_block[:, None] & (tl.arange(0, query.shape[1]) < HEAD_DIM)[None, :], 0))
    bias = tl.load(block_bias + blocks, is_block, float("-inf")) * LOG2_SCALE
    if TRANSPOSED:
        scores = tl.dot(keys, query.T) * (LOG2_SCALE * HEAD_DIM**-0.5) + bias[:, None]
    else:
        scores = tl.dot(query, keys.T) * (LOG2_SCALE * HEAD_DIM**-0.5) + bias[None, :]
    return scores


@triton.jit(do_not_specialize=["query_count", "block_count", "head_count"])
def _estimate_block_errors(
    errors: tl.tensor,
    q: tl.tensor,
    k_means: tl.tensor,
    block_bias: tl.tensor,
    error_scales: tl.tensor,
    strides: tl.tuple,
    query_count: int,
    block_count: int,
    head_count: int,
    HEAD_DIM: tl.constexpr,
    BLOCK: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """The first pass finds each query's softmax denominator. The second is transposed, so that it too reduces rows."""
    row, query_block_count = tl.program_id(0).to(tl.int64), tl.cdiv(query_count, BLOCK_TOKENS)
    batch, head = row // query_block_count // head_count, row // query_block_count % head_count
    errors += row * block_count
    block_bias += row // query_block_count * block_count
    error_scales += row // query_block_count * block_count
    tokens, channels = row % query_block_count * BLOCK_TOKENS + tl.arange(0, BLOCK_TOKENS), tl.arange(0, BLOCK)
    mask = (tokens < query_count)[:, None] & (channels < HEAD_DIM)[None, :]
    query = round_to_16_bits(tl.load(get_token_pointers(q, strides[0], batch, head, tokens, channels), mask, 0))

    row_max, row_sum = tl.full((BLOCK_TOKENS,), -MAX_ERROR, tl.float32), tl.zeros((BLOCK_TOKENS,), tl.float32)
    for start in range(0, block_count, TILE):
        blocks = start + tl.arange(0, TILE)
        means = get_token_pointers(k_means, strides[1], batch, head, blocks, channels)
        scores = _compute_scores(query, means, block_bias, blocks, block_count, HEAD_DIM, False)
        new_max = tl.maximum(row_max, tl.max(scores, 1))
        row_sum = row_sum * tl.exp2(row_max - new_max) + tl.sum(tl.exp2(scores - new_max[:, None]), 1)
        row_max = new_max
    log_denominator = tl.where(tokens < query_count, row_max + tl.log2(row_sum), float("inf"))

    top_sums, top_blocks = tl.full((TILE,), -1.0, tl.float32), tl.zeros((TILE,), tl.int32)
    for start in range(0, block_count, TILE):
        blocks = start + tl.arange(0, TILE)
        means = get_token_pointers(k_means, strides[1], batch, head, blocks, channels)
        scores = _compute_scores(query, means, block_bias, blocks, block_count, HEAD_DIM, True)
        weights = tl.exp2(scores - log_denominator[None, :])
        sums = tl.sum(tl.where(weights == weights, weights * weights, 0.0), 1)
        error = sums * tl.load(error_scales + blocks, blocks < block_count, 0)
        tl.store(errors + blocks, clamp_finite(error, 0.0, MAX_ERROR), blocks < block_count)
        is_top = (sums > top_sums) & (blocks < block_count)
        top_sums, top_blocks = tl.where(is_top, sums, top_sums), tl.where(is_top, blocks, top_blocks)
    top_block = tl.min(tl.where(top_sums == tl.max(top_sums), top_blocks, block_count - 1))
    tl.debug_barrier()
    tl.store(errors + top_block, float("inf"))


@triton.jit(do_not_specialize=["query_block_count", "rows_per_sample", "sparse_query_blocks", "sparse_key_blocks"])
def _select_blocks(
    block_indices: tl.tensor,
    block_counts: tl.tensor,
    mean_bias: tl.tensor,
    errors: tl.tensor,
    thresholds: tl.tensor,
    block_bias: tl.tensor,
    block_count: int,
    query_block_count: int,
    rows_per_sample: int,
    sparse_query_blocks: int,
    sparse_key_blocks: int,
    BLOCK: tl.constexpr,
) -> None:
    row, blocks = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    is_block = blocks < block_count
    error = tl.load(errors + row * block_count + blocks, is_block, float("-inf"))
    top_block = tl.min(tl.where(error == tl.max(error), blocks, block_count - 1))
    is_selected = error > tl.load(thresholds + row // rows_per_sample)
    is_selected |= blocks >= tl.where(row % query_block_count < sparse_query_blocks, sparse_key_blocks, 0)
    is_selected &= is_block & (blocks != top_block)
    ranks, count = tl.cumsum(is_selected.to(tl.int32), 0), tl.sum(is_selected.to(tl.int32)) + 1
    slots = tl.where(is_selected, ranks, count + blocks - ranks - (blocks > top_block).to(tl.int32))
    tl.store(block_indices + row * block_count + tl.where(blocks == top_block, 0, slots), blocks, is_block)
    tl.store(block_counts + row, count)
    bias = tl.load(block_bias + row // query_block_count * block_count + blocks, is_block)
    bias = tl.where(is_selected | (blocks == top_block), float("-inf"), bias)
    tl.store(mean_bias + row * block_count + blocks, bias, is_block)


def estimate_block_errors(q: Tensor, k_means: Tensor, block_bias: Tensor, error_scales: Tensor) -> Tensor:
    (batch_size, query_count, head_count, head_dim), block_count = q.shape, k_means.shape[1]
    if head_dim > MAX_HEAD_DIM:
        return reference.estimate_block_errors(q, k_means, block_bias, error_scales)
    shapes = [q.shape, (batch_size, block_count, head_count, head_dim)] + [(batch_size, head_count, block_count)] * 2
    strides = get_token_strides((q, k_means, block_bias, error_scales), shapes)[:2]
    errors = block_bias.new_empty(batch_size, head_count, ceil_divide(query_count, QUERY_BLOCK_SIZE), block_count)
    tensors = errors, q, k_means, block_bias.contiguous(), error_scales.contiguous()
    sizes = query_count, block_count, head_count, head_dim, get_channel_block(head_dim), 128 // q.itemsize
    launch_kernel(_estimate_block_errors, (errors[..., 0].numel(),), q.device, *tensors, strides, *sizes, num_stages=2)
    return errors


def select_blocks(
    errors: Tensor, thresholds: Tensor, block_bias: Tensor, sparse_query_blocks: int, sparse_key_blocks: int
) -> list[Tensor]:
    batch_size, head_count, query_block_count, block_count = errors.shape
    get_checked_strides((thresholds, block_bias), ((batch_size,), (batch_size, head_count, block_count)))
    block_indices, block_counts = (
        errors.new_empty(shape, dtype=torch.int32) for shape in (errors.shape, errors.shape[:3])
    )
    outputs = [block_indices, block_counts, errors.new_empty(errors.shape)]
    inputs = (x.contiguous() for x in (errors, thresholds, block_bias))
    block = max(round_up_to_power_of_2(block_count), 128)
    rows_per_sample = head_count * query_block_count
    sizes = block_count, query_block_count, rows_per_sample, sparse_query_blocks, sparse_key_blocks, block
    grid = (block_counts.numel(),)
    launch_kernel(_select_blocks, grid, errors.device, *outputs, *inputs, *sizes, num_warps=get_warp_count(block))
    return outputs
