"""Stride checks and transformations that the launchers use."""

import math
from collections.abc import Sequence

from torch import Tensor


def coalesce_dims(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Return views of `tensors`, which have one shape, with adjacent dimensions merged wherever all strides allow."""
    first = tensors[0]
    if any((x.shape, x.dtype, x.device) != (first.shape, first.dtype, first.device) for x in tensors):
        specs = [(tuple(x.shape), x.dtype, x.device) for x in tensors]
        raise ValueError(f"The shapes, dtypes and devices of the tensors must agree, got {specs}.")
    if all(x.is_contiguous() for x in tensors):
        return [x.view(-1) for x in tensors]
    sizes: list[int] = []
    outer_dim = None
    for dim, size in enumerate(first.shape):
        if size == 1:
            continue
        if outer_dim is not None and all(x.stride(outer_dim) == x.stride(dim) * size for x in tensors):
            sizes[-1] *= size
        else:
            sizes.append(size)
        outer_dim = dim
    return [x.view(sizes) for x in tensors]


def has_aligned_rows(x: Tensor) -> bool:
    """Return whether each row of `x` is contiguous and covers whole 16-byte units, as TMA and cuDNN require."""
    *outer_strides, last_stride = x.stride()
    return last_stride == 1 and math.gcd(x.storage_offset(), x.shape[-1], *outer_strides) * x.itemsize % 16 == 0
