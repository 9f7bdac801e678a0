"""Gathers keys and values into blocks, and computes each block's means and variances."""

import math

from torch import Tensor

from s2fast.ops.block_sparse_attention import KEY_BLOCK_SIZE, split_blocks
from s2fast.ops.op import InputFactory, Op, OpArgs, upcast_to_fp32
from s2fast.ops.permute_tokens import make_sample_order, permute_tokens

# The mean of exp(score) exceeds exp of the mean score by σ²/2 in the exponent if the scores are normal. The estimate
# of σ² is for an average query, so the correction is damped and capped.
VARIANCE_GAIN = 0.25
MAX_CORRECTION = 1.0


def pool_key_blocks(k: Tensor, v: Tensor, order: Tensor, key_bias: Tensor | None, q_squares: Tensor) -> list[Tensor]:
    """Return [k, v, k_means, v_means, block_bias, error_scales], all contiguous, with the tokens in `order`.

    k, v: (B, T, H, d). order: int32 (B, H, T). key_bias: fp32 (B, H, T), already in that order.
    q_squares: fp32 (B, H, d), the mean of q², from which the variance σ² of a block's scores is estimated.
    k_means, v_means: (B, Kb, H, d), weighted by exp(key_bias).
    block_bias: fp32 (B, H, Kb), the log of the block's total weight, plus a correction for σ².
    error_scales: fp32 (B, H, Kb), σ² times the variance of the block's values.
    """
    k, v = permute_tokens(k, order, False), permute_tokens(v, order, False)
    bias = q_squares.new_zeros(1, 1, k.shape[1]) if key_bias is None else key_bias
    bias = split_blocks(bias[..., None], KEY_BLOCK_SIZE, -math.inf)
    weights = bias.softmax(3).nan_to_num_(0)

    def compute_moments(x: Tensor) -> tuple[Tensor, Tensor]:
        # `split_blocks` returns a copy, so `blocks` may be modified in place.
        blocks = upcast_to_fp32(split_blocks(x.transpose(1, 2), KEY_BLOCK_SIZE))
        if key_bias is not None:
            blocks.masked_fill_(weights == 0, 0)
        means = (blocks * weights).sum(3)  # not a matmul, which TF32 would make too coarse for the self-check
        variances = blocks.sub_(means[:, :, :, None]).square_().mul_(weights).sum(3)
        return means.transpose(1, 2).to(x.dtype).contiguous(), variances.float()

    (k_means, k_variances), (v_means, v_variances) = compute_moments(k), compute_moments(v)
    score_variances = (k_variances * q_squares[:, :, None]).mean(3)
    corrections = (VARIANCE_GAIN * score_variances).nan_to_num(0).clamp(0, MAX_CORRECTION)
    return [k, v, k_means, v_means, bias.logsumexp((3, 4)) + corrections, score_variances * v_variances.sum(3)]


def _make_sample(randn: InputFactory) -> OpArgs:
    order = make_sample_order(randn, 2, 2, 141)
    return *randn(2, 2, 141, 2, 72), order, randn(2, 2, 141).float(), randn(2, 2, 72).float().square()


POOL_KEY_BLOCKS = Op(pool_key_blocks, _make_sample)
