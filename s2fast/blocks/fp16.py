"""The overflow handling of diffusers' blocks, for both fused and stock blocks."""

import torch
from torch import Tensor

FP16_MAX = torch.finfo(torch.float16).max


def clamp_fp16(x: Tensor) -> Tensor:
    """Return `x`, clamped in place to the finite range if it is float16, as FLUX, Qwen-Image and Sana do."""
    return x.clamp_(-FP16_MAX, FP16_MAX) if x.dtype == torch.float16 else x
