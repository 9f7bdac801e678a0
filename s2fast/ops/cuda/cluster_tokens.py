"""Orders tokens by recursive bisection, with one launch for each level and one program for each segment."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from s2fast.ops import cluster_tokens as reference
from s2fast.ops.cuda.launch import get_capability, launch_kernel
from s2fast.ops.cuda.project_tokens import FEATURE_COUNT, TINY
from s2fast.ops.cuda.tiles import IS_INTERPRETED, ceil_divide

SQUARING_COUNT = tl.constexpr(reference.SQUARING_COUNT)
COORDINATE_BITS = tl.constexpr(reference.COORDINATE_BITS)
COORDINATE_LIMIT = tl.constexpr(2 ** (reference.COORDINATE_BITS - 1))
STEPS_PER_DEVIATION = tl.constexpr(reference.STEPS_PER_DEVIATION)

WARP_TOKENS = tl.constexpr(128)  # features that a warp loads at a time
WARP_COORDINATES = tl.constexpr(512)
# (min_segment_size, warp_count). The first levels have few segments, so each needs many warps to hide its latency.
WARP_COUNTS = ((8192, 16), (1024, 4), (0, 1))
LARGE_SHARED_MEMORY_MAJORS = (9, 10)  # 16 warps need 128 KiB, so other compute capabilities skip the first entry


@triton.jit
def _load_order(order: tl.tensor, positions: tl.tensor, end: tl.tensor, is_first_level: tl.tensor) -> tl.tensor:
    """Return the tokens at `positions`. The first level's order is the identity, and is not in memory."""
    return tl.load(order + positions, positions < tl.where(is_first_level == 0, end, 0), positions)


@triton.jit
def _load_points(
    features: tl.tensor, order: tl.tensor, positions: tl.tensor, end: tl.tensor, is_first_level: tl.tensor
) -> tl.tensor:
    tokens = _load_order(order, positions, end, is_first_level).to(tl.int64)
    pointers = features + tokens[:, :, None] * FEATURE_COUNT + tl.arange(0, FEATURE_COUNT)[None, None, :]
    return tl.load(pointers, (positions < end)[:, :, None], 0)


@triton.jit
def _compute_axis(covariance: tl.tensor) -> tl.tensor:
    """Return the principal axis, scaled to give coordinates in steps."""
    power = covariance
    for _ in range(SQUARING_COUNT):
        power /= tl.max(tl.abs(power)) + TINY
        power = tl.dot(power, power, input_precision="ieee")
    axis = tl.sum(power, 0)
    variance = tl.sum(axis[:, None] * covariance * axis[None, :])
    return axis * STEPS_PER_DEVIATION * tl.rsqrt(tl.abs(variance) + TINY)


@triton.jit
def _find_threshold(
    coordinates: tl.tensor, start: tl.tensor, end: tl.tensor, left_count: tl.tensor, TILE: tl.constexpr
) -> tl.tuple:
    """Return the highest threshold with at most `left_count` coordinates below it, and that count."""
    threshold, below_count = 0, 0
    for bit in range(COORDINATE_BITS):
        candidate = threshold + (COORDINATE_LIMIT >> bit)
        counts = tl.zeros((TILE,), tl.int32)
        for tile_start in range(start, end, TILE):
            positions = tl.multiple_of(tile_start, WARP_TOKENS) + tl.arange(0, TILE)
            counts += (tl.load(coordinates + positions, positions < end, 2 * COORDINATE_LIMIT) < candidate).to(tl.int32)
        count = tl.sum(counts)
        threshold = tl.where(count <= left_count, candidate, threshold)
        below_count = tl.where(count <= left_count, count, below_count)
    return threshold, below_count


@triton.jit(do_not_specialize=["token_count", "is_first_level"])
def _bisect_segments(
    new_order: tl.tensor,
    order: tl.tensor,
    coordinates: tl.tensor,
    features: tl.tensor,
    token_count: int,
    segment_size: int,
    is_first_level: int,
    WARP_COUNT: tl.constexpr,
) -> None:
    """`coordinates` is int16 scratch memory, with rows padded to WARP_TOKENS so that their loads are vectorized."""
    segment_count = tl.cdiv(token_count, segment_size)
    sequence = (tl.program_id(0) // segment_count).to(tl.int64)
    new_order += sequence * token_count
    order += sequence * token_count
    coordinates += sequence * tl.cdiv(token_count, WARP_TOKENS) * WARP_TOKENS
    features += sequence * token_count * FEATURE_COUNT
    start = (tl.program_id(0) % segment_count).to(tl.int64) * segment_size
    end = tl.minimum(start + segment_size, token_count)
    padded_end = tl.cdiv(end, WARP_TOKENS) * WARP_TOKENS
    length, left_count = (end - start).to(tl.float32), segment_size // 2
    TILE: tl.constexpr = WARP_COUNT * WARP_TOKENS
    offsets = tl.arange(0, WARP_COUNT)[:, None] * WARP_TOKENS + tl.arange(0, WARP_TOKENS)[None, :]

    # The products are batched over the warps, because Triton does not split a product's inner dimension.
    products = tl.zeros((WARP_COUNT, FEATURE_COUNT, FEATURE_COUNT), tl.float32)
    sums = tl.zeros((WARP_COUNT, FEATURE_COUNT, FEATURE_COUNT), tl.float32)
    ones = tl.full((WARP_COUNT, FEATURE_COUNT, WARP_TOKENS), 1, tl.float16)
    for tile_start in range(start, end, TILE):
        points = _load_points(features, order, tile_start + offsets, end, is_first_level)
        products = tl.dot(tl.permute(points, (0, 2, 1)), points, products)
        sums = tl.dot(ones, points, sums)
    mean = tl.max(tl.sum(sums, 0), 0) / length  # the rows are equal
    axis = _compute_axis(tl.sum(products, 0) / length - mean[:, None] * mean[None, :])

    center = tl.sum(mean * axis)
    for tile_start in range(start, end, TILE):
        positions = tile_start + offsets
        points = _load_points(features, order, positions, end, is_first_level)
        coordinate = tl.sum(points.to(tl.float32) * axis[None, None, :], 2) - center
        coordinate = tl.floor(tl.clamp(coordinate, -COORDINATE_LIMIT, COORDINATE_LIMIT - 1)) + COORDINATE_LIMIT
        # A segment of at most `left_count` tokens gets equal coordinates, which preserves its order.
        coordinate = tl.where(length > left_count, coordinate, 0.0)
        coordinate = tl.where(positions < end, coordinate, 2 * COORDINATE_LIMIT)
        tl.store(coordinates + positions, coordinate.to(tl.int16), positions < padded_end)
    tl.debug_barrier()

    threshold, below_count = _find_threshold(coordinates, start, padded_end, left_count, WARP_COUNT * WARP_COORDINATES)
    left_tie_count = left_count - below_count
    previous_below, previous_ties = 0, 0
    for tile_start in range(start, end, TILE):
        tile_positions = tile_start + tl.arange(0, TILE)
        value = tl.load(coordinates + tile_positions, tile_positions < padded_end, 2 * COORDINATE_LIMIT)
        is_below, is_tie = value < threshold, value == threshold
        flags = is_below.to(tl.int32) + tl.where(is_tie, 65536, 0)  # two counters in one scan
        ranks, totals = tl.cumsum(flags, 0) - flags, tl.sum(flags)
        tie_rank = previous_ties + (ranks >> 16)
        left_rank = previous_below + (ranks & 65535) + tl.minimum(tie_rank, left_tie_count)
        is_left = is_below | (is_tie & (tie_rank < left_tie_count))
        destinations = tl.where(is_left, start + left_rank, tile_positions + left_count - left_rank)
        tokens = _load_order(order, tile_positions, end, is_first_level)
        tl.store(new_order + destinations, tokens, tile_positions < end)
        previous_below += totals & 65535
        previous_ties += totals >> 16


def cluster_tokens(features: Tensor) -> Tensor:
    sequence_count, token_count = features.shape[:2]
    if not (segment_sizes := reference.get_segment_sizes(token_count)):
        return reference.cluster_tokens(features)
    if features.shape[2:] != (FEATURE_COUNT.value,):
        raise ValueError(f"features must be (N, T, {FEATURE_COUNT.value}), got {tuple(features.shape)}.")
    features = features.half().contiguous()
    order, new_order = (features.new_empty(sequence_count, token_count, dtype=torch.int32) for _ in range(2))
    padded_count = ceil_divide(token_count, WARP_TOKENS.value) * WARP_TOKENS.value
    coordinates = features.new_empty(sequence_count, padded_count, dtype=torch.int16)
    major = 0 if IS_INTERPRETED or torch.version.hip else get_capability(features.device)[0]
    warp_counts = WARP_COUNTS if major in LARGE_SHARED_MEMORY_MAJORS else WARP_COUNTS[1:]
    for level, segment_size in enumerate(segment_sizes):
        warp_count = next(count for min_segment_size, count in warp_counts if segment_size >= min_segment_size)
        grid = (sequence_count * ceil_divide(token_count, segment_size),)
        arguments = new_order, order, coordinates, features, token_count, segment_size, int(level == 0), warp_count
        launch_kernel(_bisect_segments, grid, features.device, *arguments, num_warps=warp_count, num_stages=1)
        order, new_order = new_order, order
    return order
