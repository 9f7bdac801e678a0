"""Kernels on tensors whose element offsets exceed 32 bits."""

import pytest
import torch

from s2fast.ops.add_norm import ADD_NORM, NO_ROW
from s2fast.ops.self_check import make_input_factory, outputs_match
from tests.gpu import GPU, KERNEL_PROVIDER

pytestmark = pytest.mark.gpu


def test_add_norm_reads_a_modulation_row_beyond_32_bit_offsets():
    """SkyReels-V2 14B at 720p has a (1, 6, 111600, 5120) modulation, whose last row begins at element 2.9e9.

    The buffer takes 9 GiB and begins 2³¹ elements before the modulation, so a wrapped offset reads a zero inside it.
    """
    token_count, width, row_stride, start = 4, 5120, 111_600 * 5120, 1 << 31
    buffer = torch.empty(start + 5 * row_stride + token_count * width, device=GPU, dtype=torch.bfloat16)
    wrapped_start = start + 5 * row_stride - (1 << 32)
    buffer[wrapped_start : wrapped_start + token_count * width] = 0
    modulation = buffer.as_strided((1, token_count, 6, width), (6 * row_stride, width, row_stride, 1), start)
    modulation[:, :, 5] = 1
    x, update = make_input_factory(buffer.device, buffer.dtype)(2, 1, token_count, width)

    (total,) = ADD_NORM(x, update, modulation, None, None, None, 5, NO_ROW, NO_ROW, None)

    assert ADD_NORM.get_kernel(x.device, x.dtype).name == KERNEL_PROVIDER
    assert outputs_match(total, x + update)
