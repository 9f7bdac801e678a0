"""Converts an attention mask to the form that the kernels read."""

import torch
from torch import Tensor


def convert_mask_to_bias(mask: Tensor, k: Tensor) -> Tensor:
    """Return the mask of `attention`, (B or 1, H or 1, 1, Tk), as an additive fp32 (B, H, Tk). k: (B, Tk, H, d)."""
    bias = mask.float().log() if mask.dtype == torch.bool else mask.float()
    return bias.expand(len(k), k.shape[2], 1, k.shape[1])[:, :, 0]
