"""The error bound of the attention kernels."""

import torch

from s2fast.ops.attention import attention
from tests.support.tensors import UNIT_ROUNDOFF

MAX_BIAS = 4  # the largest additive bias of a key whose softmax weight is not negligible


def assert_attention_is_accurate(kernels, q, k, v, mask=None):
    """Assert the error bound, and return the kernel's result and the fp64 reference. Tensors are (B, T, heads, d).

    The bound is relative to the attention-weighted magnitudes of `v`. In 16 bits the weights are rounded once, as in
    FlashAttention, and the result once. In fp32 the error of a score is the relative error of its weight, in both the
    numerator and the denominator, each of which is a sum over the keys.
    """
    fp64_mask = mask if mask is None or mask.dtype == torch.bool else mask.double()
    result, expected = kernels.module.attention(q, k, v, mask), attention(q.double(), k.double(), v.double(), fp64_mask)
    assert result.is_contiguous() and result.dtype == q.dtype
    key_count, head_dim, finfo = k.shape[1], k.shape[3], torch.finfo(q.dtype)
    score_terms = (
        torch.einsum("bqhd,bkhd->bqhk", q.double().abs(), k.double().abs()).amax(3, keepdim=True) / head_dim**0.5
    )
    rounding_count = 2 * ((head_dim + 4) * (score_terms + MAX_BIAS) + key_count + 8)
    bound = (finfo.eps * (1 + kernels.truncates_bf16) + rounding_count * UNIT_ROUNDOFF) * attention(
        q.double(), k.double(), v.double().abs(), fp64_mask
    )
    assert ((result - expected).abs() <= bound + finfo.tiny * finfo.eps).all()
    return result, expected
