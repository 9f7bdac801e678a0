"""Tensors with unusual strides and offsets, and rounding constants, for the tests of kernels."""

import mmap

import torch
from hypothesis import strategies as st

from s2fast.ops.op import KERNEL_DTYPES

DTYPES = st.sampled_from(KERNEL_DTYPES)
UNIT_ROUNDOFF = 2.0**-24  # the relative error of one rounding in fp32
# X| | in units of |x| · UNIT_ROUNDOFF: from the cubic, the exponential and a GPU's approximate division.
GELU_ROUNDINGS = 16


@st.composite
def strided_tensors(draw, shape, dtype, device, constant_rows=True):
    """Draw a tensor of `shape` with permuted, padded and broadcast dims. `constant_rows` allows a last stride of 0."""
    order = draw(st.permutations(range(len(shape))))
    steps = [draw(st.sampled_from([0, 1, 1, 1, 2])) for _ in shape]
    steps[-1] = steps[-1] or int(not constant_rows)
    sizes = [size * step + draw(st.integers(step == 0, 1)) for size, step in zip(shape, steps, strict=True)]
    base = torch.randn([sizes[dim] for dim in order]).to(device, dtype).permute([order.index(d) for d in sorted(order)])
    slices = [slice(0, size * step, step) if step else slice(0, 1) for size, step in zip(shape, steps, strict=True)]
    return base[tuple(slices)].expand(shape)


def make_large_offset_tensor(shape, device):
    """Return fp16 noise whose last sample starts beyond element 2³¹, although the batch stride fits in 32 bits."""
    values, stride = torch.randn(shape, generator=torch.Generator().manual_seed(0)), 2**30 + 16
    numel = 2 * stride + values[0].numel()
    if device == "cpu":
        base = torch.frombuffer(mmap.mmap(-1, 2 * numel), dtype=torch.float16)  # untouched pages use no memory
    else:
        base = torch.empty(numel, dtype=torch.float16, device=device)
    assert len(values) == 3
    return base.as_strided(shape, (stride, *values.stride()[1:])).copy_(values)


def cast_to_fp64(arguments):
    return [x.double() if torch.is_tensor(x) else x for x in arguments]


def compute_magnitudes(arguments):
    return [x.double().abs() if torch.is_tensor(x) else x for x in arguments]
