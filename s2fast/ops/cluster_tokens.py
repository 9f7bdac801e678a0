"""Orders tokens so that each block holds similar ones, by recursive bisection along the principal axis."""

import torch
from torch import Tensor

from s2fast.ops.block_sparse_attention import KEY_BLOCK_SIZE
from s2fast.ops.op import InputFactory, Op
from s2fast.ops.permute_tokens import make_sample_order
from s2fast.ops.project_tokens import FEATURE_COUNT, TINY

SQUARING_COUNT = 4  # the axis comes from the covariance to the power of 2 ** SQUARING_COUNT
# A token's coordinate along the axis is quantized, so that a kernel finds the median in COORDINATE_BITS passes.
COORDINATE_BITS = 12
STEPS_PER_DEVIATION = 256


def cluster_tokens(features: Tensor) -> Tensor:
    """Return a permutation of the tokens, int32 (N, T), for the finite fp16 `features`, (N, T, FEATURE_COUNT).

    Each segment of `get_segment_sizes` is partitioned stably, with the tokens that have the lowest coordinates in its
    first half. So every aligned run of 2ⁿ·KEY_BLOCK_SIZE tokens is a cluster.
    """
    sequence_count, token_count = features.shape[:2]
    rows = features.float().flatten(0, 1)
    order = torch.arange(len(rows), device=features.device).view(sequence_count, token_count)
    for segment_size in get_segment_sizes(token_count):
        partial_start = token_count - token_count % segment_size
        for part in order[:, :partial_start], order[:, partial_start:]:
            if (length := min(part.shape[1], segment_size)) > segment_size // 2:
                part.copy_(_bisect_segments(rows, part.reshape(-1, length), segment_size // 2).view_as(part))
    return (order % token_count).int()


def get_segment_sizes(token_count: int) -> list[int]:
    """Return the powers of two, in descending order, whose segments are bisected. The last is two key blocks."""
    return [2**bits for bits in range((token_count - 1).bit_length(), KEY_BLOCK_SIZE.bit_length() - 1, -1)]


def _bisect_segments(rows: Tensor, segments: Tensor, left_count: int) -> Tensor:
    """Return `segments`, (n, length) indices into `rows`, with each one's `left_count` lowest coordinates first."""
    length = segments.shape[1]
    points = rows.index_select(0, segments.flatten()).unflatten(0, segments.shape)
    points -= points.mean(1, keepdim=True)
    power = covariance = points.mT @ points / length
    for _ in range(SQUARING_COUNT):
        power = power / (power.abs().amax((1, 2), keepdim=True) + TINY)
        power = power @ power
    axis = power.sum(1, keepdim=True)
    axis = axis * STEPS_PER_DEVIATION * ((axis @ covariance @ axis.mT).abs() + TINY).rsqrt()
    limit = 2 ** (COORDINATE_BITS - 1)
    coordinates = (axis @ points.mT)[:, 0].clamp_(-limit, limit - 1).floor_().long()
    positions = torch.arange(length, device=rows.device)
    sort_keys = coordinates * length + positions
    is_left = sort_keys <= sort_keys.topk(left_count, largest=False, sorted=False).values.amax(1, keepdim=True)
    left_ranks = is_left.cumsum(1)
    destinations = torch.where(is_left, left_ranks - 1, left_count + positions - left_ranks)
    return torch.empty_like(segments).scatter_(1, destinations, segments)


def _make_sample(randn: InputFactory) -> tuple[Tensor]:
    """Return four clusters with a gap at each cut, so that rounding cannot change the order."""
    features, ranks = randn(2, 205, FEATURE_COUNT) / 64, make_sample_order(randn, 2, 205)
    features[..., 3] += ranks // 128
    features[..., 10] += ranks // 64 % 2 / 2
    return (features,)


CLUSTER_TOKENS = Op(cluster_tokens, _make_sample)
