"""ReLU linear attention in two kernels: one sums the keys into a state, and one applies it to the queries."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from s2fast.ops import linear_attention as reference
from s2fast.ops.cuda.launch import launch_kernel
from s2fast.ops.cuda.tiles import ceil_divide, get_checked_strides, round_up_to_power_of_2
from s2fast.ops.cuda.token_tiles import FP32_PRECISION

MAX_HEAD_DIM = 64  # a program holds a d×d state in registers
TILE_TOKENS = 64
# The keys are split into chunks, with one program for each. The split depends on the key count alone, so a sample's
# result does not depend on its batch.
MIN_CHUNK_TOKENS, MAX_CHUNK_COUNT = 256, 8


@triton.jit
def _load_tokens(
    x: tl.tensor,
    strides: tl.tuple,
    batch: tl.tensor,
    head: tl.tensor,
    tokens: tl.tensor,
    columns: tl.tensor,
    mask: tl.tensor,
) -> tl.tensor:
    x += batch * strides[0] + head * strides[2]
    return tl.load(x + tokens[:, None] * strides[1] + columns[None, :] * strides[3], mask, 0).to(tl.float32)


@triton.jit
def _compute_relu(x: tl.tensor) -> tl.tensor:
    return tl.where(x < 0, 0.0, x)  # propagates NaN, unlike tl.maximum


@triton.jit(do_not_specialize=["key_count", "chunk_count"])
def _sum_keys(
    states: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    strides: tl.tuple,
    key_count: int,
    chunk_count: int,
    HEAD_COUNT: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK: tl.constexpr,
    TILE: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """states[batch, chunk, head] = ReLU(k)ᵀ·v over one chunk of keys, with Σ ReLU(k) as an extra row."""
    program = tl.program_id(0).to(tl.int64)
    batch, chunk, head = program // HEAD_COUNT // chunk_count, program // HEAD_COUNT % chunk_count, program % HEAD_COUNT
    columns = tl.arange(0, BLOCK).to(tl.int64)
    state, key_sums = tl.zeros((BLOCK, BLOCK), tl.float32), tl.zeros((TILE, BLOCK), tl.float32)
    for tile in range(chunk, tl.cdiv(key_count, TILE), chunk_count):
        tokens = tl.arange(0, TILE).to(tl.int64) + tile * TILE
        mask = (tokens < key_count)[:, None] & (columns < HEAD_DIM)[None, :]
        keys = _compute_relu(_load_tokens(k, strides[0], batch, head, tokens, columns, mask))
        values = _load_tokens(v, strides[1], batch, head, tokens, columns, mask)
        state = tl.dot(tl.trans(keys), values, state, input_precision=PRECISION)
        key_sums += keys
    states += program * (BLOCK + 1) * BLOCK
    tl.store(states + columns[:, None] * BLOCK + columns[None, :], state)
    tl.store(states + BLOCK * BLOCK + columns, tl.sum(key_sums, 0))


@triton.jit(do_not_specialize=["query_count", "chunk_count"])
def _apply_state(
    out: tl.tensor,
    q: tl.tensor,
    states: tl.tensor,
    strides: tl.tuple,
    query_count: int,
    chunk_count: int,
    EPS: tl.constexpr,
    HEAD_COUNT: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK: tl.constexpr,
    TILE: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """out = ReLU(q)·state / (ReLU(q)·key_sum + EPS) for one tile of queries, with the chunks' states summed."""
    program, tile_count = tl.program_id(0).to(tl.int64), tl.cdiv(query_count, TILE)
    batch, tile, head = program // HEAD_COUNT // tile_count, program // HEAD_COUNT % tile_count, program % HEAD_COUNT
    columns, tokens = tl.arange(0, BLOCK).to(tl.int64), tile * TILE + tl.arange(0, TILE)
    mask = (tokens < query_count)[:, None] & (columns < HEAD_DIM)[None, :]
    queries = _compute_relu(_load_tokens(q, strides, batch, head, tokens, columns, mask))
    state, key_sum = tl.zeros((BLOCK, BLOCK), tl.float32), tl.zeros((BLOCK,), tl.float32)
    for chunk in range(chunk_count):
        chunk_state = states + ((batch * chunk_count + chunk) * HEAD_COUNT + head) * (BLOCK + 1) * BLOCK
        state += tl.load(chunk_state + columns[:, None] * BLOCK + columns[None, :])
        key_sum += tl.load(chunk_state + BLOCK * BLOCK + columns)
    result = tl.dot(queries, state, input_precision=PRECISION) / (tl.sum(queries * key_sum[None, :], 1) + EPS)[:, None]
    out += ((batch * query_count + tokens[:, None]) * HEAD_COUNT + head) * HEAD_DIM + columns[None, :]
    tl.store(out, result.to(out.dtype.element_ty), mask)


def linear_attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    (batch_size, query_count, head_count, head_dim), key_count = q.shape, k.shape[1]
    strides = get_checked_strides((k, v), [(batch_size, key_count, head_count, head_dim)] * 2)
    if head_dim > MAX_HEAD_DIM or not q.numel() or not key_count:
        return reference.linear_attention(q, k, v)
    block = max(16, round_up_to_power_of_2(head_dim))
    chunk_count = min(ceil_divide(key_count, MIN_CHUNK_TOKENS), MAX_CHUNK_COUNT)
    out = q.new_empty(q.shape)
    states = q.new_empty(batch_size, chunk_count, head_count, block + 1, block, dtype=torch.float32)
    # TF32 holds a 16-bit value exactly. Three TF32 products give about the precision of fp32; ROCm lacks that mode.
    fp32_precision = FP32_PRECISION.value
    precision = fp32_precision if torch.version.hip or torch.float32 in (k.dtype, v.dtype) else "tf32"
    arguments = states, k, v, strides, key_count, chunk_count, head_count, head_dim, block, TILE_TOKENS, precision
    launch_kernel(_sum_keys, (batch_size * chunk_count * head_count,), q.device, *arguments)
    query_tile = 4096 // block
    grid = (batch_size * ceil_divide(query_count, query_tile) * head_count,)
    constants = reference.EPS, head_count, head_dim, block, query_tile, fp32_precision
    launch_kernel(_apply_state, grid, q.device, out, q, states, q.stride(), query_count, chunk_count, *constants)
    return out
