"""Attention for one tile of queries with the online softmax, for any GPU, dtype and strides.

This portable kernel is not tuned. It also recomputes the tiles that overflow in `attention_hopper`.
"""

import triton
import triton.language as tl

from s2fast.ops.block_sparse_attention import KEY_BLOCK_SIZE, QUERY_BLOCK_SIZE
from s2fast.ops.cuda.tiles import IS_INTERPRETED
from s2fast.ops.cuda.token_tiles import get_token_pointers

BLOCK_Q = tl.constexpr(64)  # queries for each group of four warps
SPARSE_BLOCK_Q, SPARSE_BLOCK_K = tl.constexpr(QUERY_BLOCK_SIZE), tl.constexpr(KEY_BLOCK_SIZE)
LOG2_E = tl.constexpr(1.4426950408889634)


@triton.constexpr_function
def get_padded_head_dim(head_dim: int) -> int:
    return 64 if head_dim <= 64 else 128


@triton.constexpr_function
def _get_keys_per_step(bit_width: int, tile_size: int, padded_head_dim: int) -> int:
    return 16 if bit_width == 32 else min(64 * tile_size // padded_head_dim, KEY_BLOCK_SIZE)


@triton.jit
def load_bias(
    mask: tl.tensor,
    strides: tl.tuple,
    batch: int,
    head: int,
    block: int,
    columns: tl.tensor,
    key_count: int,
    BLOCK_SIZE: tl.constexpr,
) -> tl.tensor:
    """Return the fp32 additive bias of the keys `block`·BLOCK_SIZE + `columns`, which is -inf past `key_count`."""
    in_range = columns < key_count - block * BLOCK_SIZE
    if mask is None:
        bias = 0.0
    else:
        mask += tl.cast(batch, tl.int64) * strides[0] + tl.cast(head, tl.int64) * strides[1]
        mask += tl.cast(block, tl.int64) * BLOCK_SIZE * strides[3]
        value = tl.load(mask + columns.to(tl.int64) * strides[3], in_range)
        bias = tl.where(value, 0.0, float("-inf")) if mask.dtype.element_ty == tl.int1 else value.to(tl.float32)
    return tl.where(in_range, bias, float("-inf"))


@triton.jit
def _accumulate_keys(
    state: tl.tuple,
    query: tl.tensor,
    tensors: tl.tuple,
    mask: tl.tensor,
    strides: tl.tuple,
    batch: tl.tensor,
    head: tl.tensor,
    key_count: int,
    block_indices: tl.tensor,
    block_count: int,
    HEAD_DIM: tl.constexpr,
) -> tl.tuple:
    """Return `state`, which is (row_max, row_sum, total), with the keys of `tensors` = (k, v) added.

    `strides` has those of k, v and `mask`. With `block_indices`, only its first `block_count` key blocks are read.
    """
    row_max, row_sum, total = state
    BLOCK_D: tl.constexpr = query.shape[1]
    BLOCK_K: tl.constexpr = _get_keys_per_step(query.dtype.primitive_bitwidth, query.shape[0], BLOCK_D)
    STEPS_PER_BLOCK: tl.constexpr = SPARSE_BLOCK_K // BLOCK_K
    channels = tl.arange(0, BLOCK_D).to(tl.int64)
    for step in range(tl.cdiv(key_count, BLOCK_K) if block_indices is None else block_count * STEPS_PER_BLOCK):
        block = step
        if block_indices is not None:
            index = tl.cast(step, tl.int32)
            listed_block = tl.load(block_indices + index // STEPS_PER_BLOCK).to(tl.int64)
            block = listed_block * STEPS_PER_BLOCK + index % STEPS_PER_BLOCK
        keys = tl.cast(block, tl.int64) * BLOCK_K + tl.arange(0, BLOCK_K)
        is_key = (keys < key_count)[:, None] & (channels < HEAD_DIM)[None, :]
        key = tl.load(get_token_pointers(tensors[0], strides[0], batch, head, keys, channels), is_key, 0)
        scores = _multiply_tiles(query, key.T, None) * HEAD_DIM**-0.5
        scores += load_bias(mask, strides[2], batch, head, block, tl.arange(0, BLOCK_K), key_count, BLOCK_K)[None, :]
        new_max = tl.maximum(row_max, tl.max(scores, 1))
        reference = tl.where(new_max == float("-inf"), 0.0, new_max)  # all keys so far are masked
        weights = tl.exp2((scores - reference[:, None]) * LOG2_E)
        decay = tl.exp2((row_max - reference) * LOG2_E)
        value = tl.load(get_token_pointers(tensors[1], strides[1], batch, head, keys, channels), is_key, 0)
        total = _multiply_tiles(weights.to(value.dtype), value, total * decay[:, None])
        row_max, row_sum = new_max, row_sum * decay + tl.sum(weights, 1)
    return row_max, row_sum, total


@triton.jit
def attend_tile(
    tile: tl.tensor,
    tensors: tl.tuple,
    mask: tl.tensor,
    sparsity: tl.tuple,
    strides: tl.tuple,
    sizes: tl.tuple,
    HEAD_DIM: tl.constexpr,
    TILE_SIZE: tl.constexpr,
) -> None:
    """out = softmax(q·kᵀ/√d + mask)·v for the TILE_SIZE queries with the 64-bit index `tile`.

    tensors: (out, q, k, v). sparsity: None, or (block_indices, block_counts, k_means, v_means, mean_bias) of
    `block_sparse_attention`. `strides` has those of `tensors`, of the mask and, with `sparsity`, of the means.
    """
    out, q, k, v = tensors
    tiles_per_head, head_count, query_count, key_count = sizes
    BLOCK_D: tl.constexpr = get_padded_head_dim(HEAD_DIM)
    sequence, first_query = tile // tiles_per_head, tile % tiles_per_head * TILE_SIZE
    batch, head = sequence // head_count, sequence % head_count
    queries, channels = first_query + tl.arange(0, TILE_SIZE), tl.arange(0, BLOCK_D).to(tl.int64)
    is_query = (queries < query_count)[:, None] & (channels < HEAD_DIM)[None, :]
    query = tl.load(get_token_pointers(q, strides[1], batch, head, queries, channels), is_query, 0)

    row_max = tl.full((TILE_SIZE,), float("-inf"), tl.float32)
    state = row_max, tl.zeros((TILE_SIZE,), tl.float32), tl.zeros((TILE_SIZE, BLOCK_D), tl.float32)
    if sparsity is None:
        state = _accumulate_keys(state, query, (k, v), mask, strides[2:5], batch, head, key_count, None, 0, HEAD_DIM)
    else:
        block_indices, block_counts, k_means, v_means, mean_bias = sparsity
        row = sequence * tl.cdiv(query_count, SPARSE_BLOCK_Q) + first_query // SPARSE_BLOCK_Q
        mean_count, count = tl.cdiv(key_count, SPARSE_BLOCK_K), tl.load(block_counts + row)
        indices, bias = block_indices + row * mean_count, mean_bias + row * mean_count
        state = _accumulate_keys(
            state, query, (k, v), mask, strides[2:5], batch, head, key_count, indices, count, HEAD_DIM
        )
        means, mean_strides = (k_means, v_means), (strides[5], strides[6], (0, 0, 0, 1))
        state = _accumulate_keys(state, query, means, bias, mean_strides, batch, head, mean_count, None, 0, HEAD_DIM)

    _, row_sum, total = state
    result = total / tl.where(row_sum == 0, 1.0, row_sum)[:, None]  # without any key the result is 0, as in PyTorch
    tl.store(get_token_pointers(out, strides[0], batch, head, queries, channels), result, is_query)


@triton.jit
def _multiply_tiles(a: tl.tensor, b: tl.tensor, accumulator: tl.tensor) -> tl.tensor:
    """Return a·b + accumulator. fp32 operands are not rounded to tf32."""
    if IS_INTERPRETED:  # the interpreter cannot multiply bf16
        a, b = a.to(tl.float32), b.to(tl.float32)
    return tl.dot(a, b, accumulator, input_precision="ieee")
