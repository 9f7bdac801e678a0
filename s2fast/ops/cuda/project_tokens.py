"""Three kernels: the moments of a sample of the tokens, the bases from those, and the projection of all tokens.

Each runs for the queries (side 0) and the keys (side 1) in one launch.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from s2fast.ops import project_tokens as reference
from s2fast.ops.attention import MAX_HEAD_DIM
from s2fast.ops.cuda.launch import launch_kernel
from s2fast.ops.cuda.tiles import ceil_divide
from s2fast.ops.cuda.token_tiles import (
    FP32_PRECISION,
    clamp_finite,
    get_channel_block,
    get_head_pointers,
    get_token_pointers,
    get_token_strides,
    round_to_16_bits,
)

FEATURE_COUNT = tl.constexpr(reference.FEATURE_COUNT)
MAX_FEATURE = tl.constexpr(reference.MAX_FEATURE)
MASKED_BIAS = tl.constexpr(reference.MASKED_BIAS)
SAMPLE_COUNT = tl.constexpr(reference.SAMPLE_COUNT)
SAMPLE_MULTIPLIER = tl.constexpr(reference.SAMPLE_MULTIPLIER)
SUBSPACE_ITERATIONS = tl.constexpr(reference.SUBSPACE_ITERATIONS)
RANK_TOLERANCE = tl.constexpr(reference.RANK_TOLERANCE)
TINY = tl.constexpr(reference.TINY)
PROJECTION_PRECISION = tl.constexpr("ieee" if torch.version.hip else "tf32")

TILE_TOKENS = tl.constexpr(64)
TILES_PER_PROGRAM = tl.constexpr(4)  # of the projection, which loads its basis once


@triton.jit
def _select_side(tensors: tl.tuple, strides: tl.tuple, side: tl.tensor, batch: tl.tensor, head: tl.tensor) -> tl.tuple:
    """Return the address of one head of q or k, and strides for `get_token_pointers`. Both have one channel stride."""
    q = tensors[0] + batch * strides[0][0] + head * strides[0][2]
    k = tensors[1] + batch * strides[1][0] + head * strides[1][2]
    return q if side == 0 else k, (0, tl.where(side == 0, strides[0][1], strides[1][1]), 0, strides[0][3])


@triton.jit(do_not_specialize=["token_count", "head_count"])
def _compute_moments(
    means: tl.tensor,
    covariances: tl.tensor,
    tensors: tl.tuple,
    key_bias: tl.tensor,
    strides: tl.tuple,
    token_count: int,
    head_count: int,
    HEAD_DIM: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """means: (B, H, 2, BLOCK). covariances: (B, H, 2, BLOCK, BLOCK). Both are 0 past HEAD_DIM."""
    sequence = tl.program_id(0).to(tl.int64)
    batch, head = sequence // 2 // head_count, sequence // 2 % head_count
    x, x_strides = _select_side(tensors, strides, sequence % 2, batch, head)
    channels = tl.arange(0, BLOCK)
    products, sums = tl.zeros((BLOCK, BLOCK), tl.float32), tl.zeros((TILE_TOKENS, BLOCK), tl.float32)
    counts = tl.zeros((TILE_TOKENS,), tl.float32)
    for start in range(0, SAMPLE_COUNT, TILE_TOKENS):
        tokens = (start + tl.arange(0, TILE_TOKENS)).to(tl.int64) * SAMPLE_MULTIPLIER % 65536 * token_count // 65536
        is_used = tl.full((TILE_TOKENS,), True, tl.int1)
        if key_bias is not None:
            is_used = tl.load(get_head_pointers(key_bias, strides[2], batch, head, tokens)) > MASKED_BIAS
        pointers = get_token_pointers(x, x_strides, batch, head, tokens, channels)
        samples = round_to_16_bits(tl.load(pointers, is_used[:, None] & (channels < HEAD_DIM)[None, :], 0))
        products = tl.dot(samples.T, samples, products)
        sums += samples.to(tl.float32)
        counts += is_used.to(tl.float32)
    count = tl.maximum(tl.sum(counts), 1.0)
    mean = tl.sum(sums, 0) / count
    tl.store(means + sequence * BLOCK + channels, mean)
    covariances += (sequence * BLOCK + channels[:, None]) * BLOCK + channels[None, :]
    tl.store(covariances, products / count - mean[:, None] * mean[None, :])


@triton.jit
def _multiply_matrix(matrix: tl.tensor, scale: tl.tensor, operand: tl.tensor, BLOCK: tl.constexpr) -> tl.tensor:
    """Return scale·matrix·operand for the addresses of a (BLOCK, BLOCK) and a (BLOCK, FEATURE_COUNT) matrix."""
    rows, columns = tl.arange(0, BLOCK), tl.arange(0, FEATURE_COUNT)
    product = tl.zeros((BLOCK, FEATURE_COUNT), tl.float32)
    for start in tl.range(0, BLOCK, 32, num_stages=1):
        inner = start + tl.arange(0, 32).to(tl.int64)
        left = tl.load(matrix + rows[:, None] * BLOCK + inner[None, :]) * scale
        right = tl.load(operand + inner[:, None] * FEATURE_COUNT + columns[None, :])
        product = tl.dot(left, right, product, input_precision=FP32_PRECISION)
    return product


@triton.jit
def _replace_operand(pointers: tl.tensor, values: tl.tensor) -> None:
    tl.debug_barrier()
    tl.store(pointers, values)
    tl.debug_barrier()


@triton.jit
def _compute_bases(
    bases: tl.tensor,
    q_squares: tl.tensor,
    means: tl.tensor,
    covariances: tl.tensor,
    HEAD_DIM: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """bases: (B, H, 2, BLOCK, FEATURE_COUNT). A program's slice also holds its products' right operands."""
    sequence = tl.program_id(0).to(tl.int64)
    is_key, channels, columns = sequence % 2 == 1, tl.arange(0, BLOCK), tl.arange(0, FEATURE_COUNT)[None, :]
    covariance, other_covariance = covariances + sequence * BLOCK * BLOCK, covariances + (sequence ^ 1) * BLOCK * BLOCK
    # The metric is other_covariance + other_mean·other_meanᵀ, with the mean for the keys only.
    other_mean = tl.where(is_key, tl.load(means + (sequence ^ 1) * BLOCK + channels), 0.0)
    metric_diagonal = tl.load(other_covariance + channels * (BLOCK + 1)) + other_mean * other_mean
    tl.store(q_squares + sequence // 2 * HEAD_DIM + channels, metric_diagonal, channels < sequence % 2 * HEAD_DIM)
    covariance_scale = 1 / (tl.sum(tl.abs(tl.load(covariance + channels * (BLOCK + 1)))) + TINY)
    metric_scale = 1 / (tl.sum(tl.abs(metric_diagonal)) + TINY)

    operand = bases + sequence * BLOCK * FEATURE_COUNT
    pointers = operand + channels[:, None] * FEATURE_COUNT + columns
    basis = (channels[:, None] % FEATURE_COUNT == columns).to(tl.float32)
    for _ in range(SUBSPACE_ITERATIONS):
        _replace_operand(pointers, basis)
        vectors = _multiply_matrix(covariance, covariance_scale, operand, BLOCK)
        _replace_operand(pointers, vectors)
        basis = _multiply_matrix(other_covariance, metric_scale, operand, BLOCK)
        basis += other_mean[:, None] * (tl.sum(other_mean[:, None] * vectors, 0) * metric_scale)[None, :]
        min_norms = tl.abs(tl.sum(vectors * basis, 0))[None, :] * RANK_TOLERANCE + TINY
        for index in range(FEATURE_COUNT):
            is_current = columns == index
            vector = tl.sum(tl.where(is_current, vectors, 0.0), 1)[:, None]
            weighted_vector = tl.sum(tl.where(is_current, basis, 0.0), 1)[:, None]
            products = tl.sum(weighted_vector * vectors, 0)[None, :]
            norm = tl.sum(tl.where(is_current, tl.abs(products) + min_norms, 0.0), 1)[:, None]
            coefficients = tl.where(columns > index, products / norm, 0.0)
            scales = tl.where(is_current, tl.rsqrt(norm), 1.0)
            vectors = (vectors - vector * coefficients) * scales
            basis = (basis - weighted_vector * coefficients) * scales
    _replace_operand(pointers, basis * tl.sqrt(covariance_scale))


@triton.jit(do_not_specialize=["token_count", "head_count"])
def _project_tokens(
    features: tl.tensor,
    means: tl.tensor,
    bases: tl.tensor,
    tensors: tl.tuple,
    key_bias: tl.tensor,
    strides: tl.tuple,
    token_count: int,
    head_count: int,
    HEAD_DIM: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    program, chunk_count = tl.program_id(0).to(tl.int64), tl.cdiv(token_count, TILE_TOKENS * TILES_PER_PROGRAM)
    side, head = program % 2, program // 2 % head_count
    chunk, batch = program // 2 // head_count % chunk_count, program // 2 // head_count // chunk_count
    sequence = (batch * head_count + head) * 2 + side
    x, x_strides = _select_side(tensors, strides, side, batch, head)
    channels, columns = tl.arange(0, BLOCK), tl.arange(0, FEATURE_COUNT)[None, :]
    mean = tl.load(means + sequence * BLOCK + channels)
    basis = tl.load(bases + (sequence * BLOCK + channels[:, None]) * FEATURE_COUNT + columns)
    for tile in tl.range(TILES_PER_PROGRAM, num_stages=2):
        tokens = (chunk * TILES_PER_PROGRAM + tile) * TILE_TOKENS + tl.arange(0, TILE_TOKENS)
        is_token = tokens < token_count
        pointers = get_token_pointers(x, x_strides, batch, head, tokens, channels)
        values = tl.load(pointers, is_token[:, None] & (channels < HEAD_DIM)[None, :], 0)
        result = tl.dot(values.to(tl.float32) - mean[None, :], basis, input_precision=PROJECTION_PRECISION)
        if key_bias is not None:
            bias = tl.load(get_head_pointers(key_bias, strides[2], batch, head, tokens), tokens < side * token_count, 0)
            result = tl.where((bias > MASKED_BIAS)[:, None], result, 0.0)
        result = clamp_finite(result, -MAX_FEATURE, MAX_FEATURE).to(tl.float16)
        tl.store(
            features + (sequence * token_count + tokens[:, None]) * FEATURE_COUNT + columns, result, is_token[:, None]
        )


def project_tokens(q: Tensor, k: Tensor, key_bias: Tensor | None) -> list[Tensor]:
    batch_size, token_count, head_count, head_dim = q.shape
    if head_dim > MAX_HEAD_DIM:
        return reference.project_tokens(q, k, key_bias)
    if q.stride(3) != k.stride(3):
        q, k = q.contiguous(), k.contiguous()
    strides = get_token_strides((q, k, key_bias), (q.shape, q.shape, (batch_size, head_count, token_count)))
    block, sequence_count = get_channel_block(head_dim), batch_size * head_count * 2
    means, covariances, bases = (
        q.new_empty(sequence_count, block, width, dtype=torch.float32) for width in (1, block, FEATURE_COUNT.value)
    )
    features = q.new_empty(batch_size, head_count, 2, token_count, FEATURE_COUNT.value, dtype=torch.float16)
    q_squares = means.new_empty(batch_size, head_count, head_dim)
    inputs = (q, k), key_bias, strides, token_count, head_count, head_dim, block
    # With two stages, Triton 3.6 refills the samples' only buffer while Hopper's asynchronous product still reads it.
    launch_kernel(_compute_moments, (sequence_count,), q.device, means, covariances, *inputs, num_warps=8, num_stages=1)
    launch_kernel(_compute_bases, (sequence_count,), q.device, bases, q_squares, means, covariances, head_dim, block)
    chunk_count = ceil_divide(token_count, TILE_TOKENS.value * TILES_PER_PROGRAM.value)
    launch_kernel(_project_tokens, (sequence_count * chunk_count,), q.device, features, means, bases, *inputs)
    return [features, q_squares]
