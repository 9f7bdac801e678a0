"""Reorders the tokens, with a separate permutation for each head."""

import torch
from torch import Tensor

from s2fast.ops.op import InputFactory, Op


def permute_tokens(x: Tensor, order: Tensor, inverse: bool) -> Tensor:
    """Return the contiguous out[b, i, h] = x[b, order[b, h, i], h], or with `inverse` the x that gives such an out.

    x: (B, T, H, d). order: int32 (B, H, T), a permutation in each row.
    """
    batch_size, token_count, head_count = x.shape[:3]
    tokens = order.long()
    if inverse:
        positions = torch.arange(token_count, device=x.device).expand_as(tokens)
        tokens = torch.empty_like(tokens).scatter_(2, tokens, positions)
    samples, heads = (torch.arange(count, device=x.device) for count in (batch_size, head_count))
    rows = (samples[:, None, None] * token_count + tokens.mT) * head_count + heads
    return x.flatten(0, 2).index_select(0, rows.flatten()).view(x.shape)


def make_sample_order(randn: InputFactory, *shape: int) -> Tensor:
    """Return random permutations along the last dimension, for a self-check."""
    return randn(*shape).argsort(stable=True).int()


PERMUTE_TOKENS = Op(permute_tokens, lambda randn: (randn(2, 141, 2, 72), make_sample_order(randn, 2, 2, 141), True))
