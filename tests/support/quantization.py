"""Runs the 8-bit layers of a GPU on the CPU, through the ops' PyTorch references."""

from functools import cache

import torch

from s2fast.layers import kernel_selection, quantization_formats
from s2fast.ops.op import KERNEL_DTYPES
from s2fast.ops.quantize import FP8
from s2fast.ops.scaled_matmul import TileConfig

TILE_CONFIG = TileConfig(64, 64, 64, 4, 2, 0)


def enable_gpu_formats(monkeypatch, min_width=32):
    """Give the CPU both formats in every dtype, and quantize layers from `min_width` up."""
    cpu_rules = [("cpu", KERNEL_DTYPES, name) for name in ("fp8", "int8")]
    get_features = kernel_selection.get_device_features
    monkeypatch.setattr(
        kernel_selection, "get_device_features", lambda device, dtype: {device.type, *get_features(device, dtype)}
    )
    monkeypatch.setattr(kernel_selection, "QUANTIZATION_RULES", (*cpu_rules, *kernel_selection.QUANTIZATION_RULES))
    monkeypatch.setattr(quantization_formats, "select_format", cache(quantization_formats.select_format.__wrapped__))
    monkeypatch.setattr(quantization_formats, "MIN_WIDTH", min_width)


def select_gemm(monkeypatch, gemm):
    """Make "library" or "tiled" the GEMM for all token counts on every device. Call `enable_gpu_formats` first."""
    keys = (FP8, "bias"), (FP8, "gelu"), (torch.int8, "bias")
    table = {
        (device, *key): kernel_selection.TiledGemmRule(0, TILE_CONFIG) for device in ("cpu", "cuda") for key in keys
    }
    monkeypatch.setattr(kernel_selection, "TILED_GEMM_RULES", table if gemm == "tiled" else {})
