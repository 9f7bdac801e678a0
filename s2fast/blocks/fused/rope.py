"""Rotary embedding (RoPE) tables, in the form that the `norm_rope` op reads."""

import torch
from torch import Tensor

from s2fast.blocks.self_check import SELF_CHECK_TOKEN_COUNT

type Rope = tuple[Tensor, Tensor]  # (cos, sin)


def unpack_complex_rope(angles: Tensor) -> Rope:
    """Return real (..., d) views of complex (..., d/2) `angles`.

    The op reads cosines from the even columns and sines from the odd columns, which is the layout of complex numbers.
    """
    pairs = torch.view_as_real(angles).flatten(-2)
    return pairs, pairs


def is_unbatched_rope(rope: Rope | None) -> bool:
    """Return whether `rope` is None, or a single pair of (T, d) tables for all samples."""
    return rope is None or all(table.ndim == 2 for table in rope)


def slice_rope(rope: Rope | None) -> Rope | None:
    """Return the rows of an unbatched `rope` for the tokens of a self-check."""
    return None if rope is None else (rope[0][:SELF_CHECK_TOKEN_COUNT], rope[1][:SELF_CHECK_TOKEN_COUNT])
