"""Reorders keys and values, and computes the means, bias and error scale of each key block."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from s2fast.ops import pool_key_blocks as reference
from s2fast.ops.attention import MAX_HEAD_DIM
from s2fast.ops.block_sparse_attention import KEY_BLOCK_SIZE
from s2fast.ops.cuda.launch import launch_kernel
from s2fast.ops.cuda.tiles import ceil_divide
from s2fast.ops.cuda.token_tiles import (
    clamp_finite,
    get_channel_block,
    get_head_pointers,
    get_token_pointers,
    get_token_strides,
)

BLOCK_TOKENS = tl.constexpr(KEY_BLOCK_SIZE)
VARIANCE_GAIN = tl.constexpr(reference.VARIANCE_GAIN)
MAX_CORRECTION = tl.constexpr(reference.MAX_CORRECTION)


@triton.jit
def _pool_block(means: tl.tensor, values: tl.tensor, weights: tl.tensor, is_channel: tl.tensor) -> tl.tensor:
    """Store the weighted mean of `values` at `means`, and return their weighted squared deviations from it."""
    values = tl.where(weights > 0, values.to(tl.float32), 0.0)
    mean = tl.sum(values * weights, 0)
    tl.store(means, mean.to(means.dtype.element_ty), is_channel)
    deviations = values - mean[None, :]
    return deviations * deviations * weights


@triton.jit(do_not_specialize=["token_count", "head_count"])
def _pool_key_blocks(
    outputs: tl.tuple,
    inputs: tl.tuple,
    key_bias: tl.tensor,
    strides: tl.tuple,
    token_count: int,
    head_count: int,
    HEAD_DIM: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """`strides` has those of k_out, k, v, order, key_bias and q_squares."""
    k_out, v_out, k_means, v_means, block_bias, error_scales = outputs
    k, v, order, q_squares = inputs
    program, block_count = tl.program_id(0).to(tl.int64), tl.cdiv(token_count, BLOCK_TOKENS)
    batch, block, head = program // head_count // block_count, program // head_count % block_count, program % head_count
    positions, channels = block * BLOCK_TOKENS + tl.arange(0, BLOCK_TOKENS), tl.arange(0, BLOCK)
    is_token, is_channel = positions < token_count, channels < HEAD_DIM
    tokens = tl.load(get_head_pointers(order, strides[3], batch, head, positions), is_token, 0)
    mask = is_token[:, None] & is_channel[None, :]
    keys = tl.load(get_token_pointers(k, strides[1], batch, head, tokens, channels), mask, 0)
    values = tl.load(get_token_pointers(v, strides[2], batch, head, tokens, channels), mask, 0)
    squares = tl.load(get_head_pointers(q_squares, strides[5], batch, head, channels), is_channel, 0)
    tl.store(get_token_pointers(k_out, strides[0], batch, head, positions, channels), keys, mask)
    tl.store(get_token_pointers(v_out, strides[0], batch, head, positions, channels), values, mask)

    if key_bias is None:
        max_bias, weights = 0.0, is_token.to(tl.float32)
        weight_sum = tl.minimum(token_count - block * BLOCK_TOKENS, BLOCK_TOKENS).to(tl.float32)
    else:
        bias = tl.load(get_head_pointers(key_bias, strides[4], batch, head, positions), is_token, float("-inf"))
        max_bias = tl.max(bias)
        weights = tl.exp(bias - tl.where(max_bias == float("-inf"), 0.0, max_bias))
        weight_sum = tl.maximum(tl.sum(weights), 1.0)
    weights = (weights / weight_sum)[:, None]

    k_terms = _pool_block(k_means + program * HEAD_DIM + channels, keys, weights, is_channel) * squares[None, :]
    score_variance = tl.sum(tl.sum(k_terms, 1)) / HEAD_DIM
    v_terms = _pool_block(v_means + program * HEAD_DIM + channels, values, weights, is_channel)
    correction = clamp_finite(score_variance * VARIANCE_GAIN, 0.0, MAX_CORRECTION)
    index = (batch * head_count + head) * block_count + block
    tl.store(block_bias + index, max_bias + tl.log(weight_sum) + correction)
    tl.store(error_scales + index, score_variance * tl.sum(tl.sum(v_terms, 1)))


def pool_key_blocks(k: Tensor, v: Tensor, order: Tensor, key_bias: Tensor | None, q_squares: Tensor) -> list[Tensor]:
    batch_size, token_count, head_count, head_dim = k.shape
    if head_dim > MAX_HEAD_DIM:
        return reference.pool_key_blocks(k, v, order, key_bias, q_squares)
    block_count, block = ceil_divide(token_count, KEY_BLOCK_SIZE), get_channel_block(head_dim)
    outputs = [
        k.new_empty(batch_size, row_count, head_count, head_dim)
        for row_count in (token_count,) * 2 + (block_count,) * 2
    ]
    outputs += [k.new_empty(batch_size, head_count, block_count, dtype=torch.float32) for _ in range(2)]
    shapes = [k.shape] * 3 + [(batch_size, head_count, width) for width in (token_count, token_count, head_dim)]
    strides = get_token_strides((outputs[0], k, v, order, key_bias, q_squares), shapes)
    arguments = tuple(outputs), (k, v, order, q_squares), key_bias, strides, token_count, head_count, head_dim, block
    launch_kernel(_pool_key_blocks, (batch_size * block_count * head_count,), k.device, *arguments)
    return outputs
