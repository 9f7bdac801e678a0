"""Projects queries and keys onto the few directions along which they change the attention scores most."""

import torch
from torch import Tensor

from s2fast.ops.op import InputFactory, Op, OpArgs

FEATURE_COUNT = 16
MAX_FEATURE = 8.0  # the features of a head have a total variance of at most 1
MASKED_BIAS = -5000.0  # a token whose bias is at most this is padding
SAMPLE_COUNT = 1024
SAMPLE_MULTIPLIER = 40503  # 2¹⁶ over the golden ratio, so that the samples do not alias with an image's width
SUBSPACE_ITERATIONS = 2
RANK_TOLERANCE = 1e-5
TINY = 1e-30  # added to denominators


def project_tokens(q: Tensor, k: Tensor, key_bias: Tensor | None) -> list[Tensor]:
    """Return the features of q and k, fp16 (B, H, 2, T, FEATURE_COUNT), and the mean of q², fp32 (B, H, d).

    q, k: (B, T, H, d). key_bias: fp32 (B, H, T). The distance between two keys' features approximates the RMS
    difference of their scores over all queries, up to a factor; likewise for two queries. The features are finite.
    Masked tokens do not affect the directions, and masked keys have the features 0.
    """
    is_unmasked = None if key_bias is None else key_bias[..., None] > MASKED_BIAS
    q, k = q.transpose(1, 2), k.transpose(1, 2)
    (q_mean, q_covariance), (k_mean, k_covariance) = (_compute_moments(x, is_unmasked) for x in (q, k))
    # A softmax ignores the keys' mean, but not the queries'.
    q_moment = q_covariance + q_mean.mT * q_mean
    bases = _compute_basis(torch.stack([q_covariance, k_covariance]), torch.stack([k_covariance, q_moment]))
    q_features, k_features = (q.float() - q_mean) @ bases[0], (k.float() - k_mean) @ bases[1]
    if is_unmasked is not None:
        k_features = k_features.where(is_unmasked, 0)
    features = torch.stack([q_features, k_features], 2).nan_to_num_(0).clamp_(-MAX_FEATURE, MAX_FEATURE)
    return [features.half(), q_moment.diagonal(0, 2, 3).contiguous()]


def round_to_16_bits(x: Tensor) -> Tensor:
    """Return `x` in fp32, with the precision of a tensor core operand: fp32 and fp64 are rounded to bf16."""
    return (x if x.itemsize == 2 else x.bfloat16()).float()


def _compute_moments(x: Tensor, is_unmasked: Tensor | None) -> tuple[Tensor, Tensor]:
    """Return the mean (B, H, 1, d) and the covariance (B, H, d, d) of a fixed sample of the tokens (B, H, T, d)."""
    tokens = torch.arange(SAMPLE_COUNT, device=x.device) * SAMPLE_MULTIPLIER % 2**16 * x.shape[2] // 2**16
    samples = round_to_16_bits(x.index_select(2, tokens))
    count: Tensor | int = SAMPLE_COUNT
    if is_unmasked is not None:
        is_used = is_unmasked.index_select(2, tokens)
        samples, count = samples.where(is_used, 0), is_used.sum(2, keepdim=True).clamp(min=1)
    mean = samples.sum(2, keepdim=True) / count
    return mean, samples.mT @ samples / count - mean.mT * mean


def _compute_basis(covariance: Tensor, metric: Tensor) -> Tensor:
    """Return metric·X, (..., d, FEATURE_COUNT), where X spans the top eigenvectors of covariance·metric.

    This is subspace iteration, with Gram-Schmidt in the metric, since `torch.linalg.eigh` syncs with the host.
    Both matrices are scaled to a trace of 1, and the result is for tokens with the unscaled covariance.
    """
    head_dim = covariance.shape[-1]
    variance, metric_trace = (x.diagonal(0, -2, -1).abs().sum(-1)[..., None, None] + TINY for x in (covariance, metric))
    covariance, metric = covariance / variance, metric / metric_trace
    columns = torch.arange(FEATURE_COUNT, device=covariance.device)
    basis = (torch.arange(head_dim, device=covariance.device)[:, None] % FEATURE_COUNT == columns).float()
    for _ in range(SUBSPACE_ITERATIONS):
        vectors = covariance @ basis
        basis = metric @ vectors
        min_norms = (vectors * basis).sum(-2, keepdim=True).abs() * RANK_TOLERANCE + TINY
        for index in range(FEATURE_COUNT):
            column = slice(index, index + 1)
            products = (basis[..., column] * vectors).sum(-2, keepdim=True)
            norm = products[..., column].abs() + min_norms[..., column]
            coefficients = torch.where(columns > index, products / norm, 0)
            scales = torch.where(columns == index, norm.rsqrt(), 1)
            vectors, basis = ((x - x[..., column] * coefficients) * scales for x in (vectors, basis))
    return basis * variance.rsqrt()


def _make_sample(randn: InputFactory) -> OpArgs:
    return randn(1, 141, 2, 72), randn(1, 141, 2, 72), randn(1, 2, 141).float() * -MASKED_BIAS


PROJECT_TOKENS = Op(project_tokens, _make_sample)
