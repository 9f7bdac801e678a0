"""The FP8 baseline's weights: torchao's per-row dynamic FP8, as in its recipe for diffusers."""

import copy
from importlib.util import find_spec
from typing import Any

import torch
from torch import nn

from s2fast.errors import BackendError

# The settings of torchao's `recommended_inductor_config_setter`, which would apply them to every baseline in the
# process.
INDUCTOR_SETTINGS = {"coordinate_descent_tuning": True, "coordinate_descent_check_all_directions": True}
MIN_CAPABILITY = (8, 9)


def has_fp8_gemm(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= MIN_CAPABILITY


def check_fp8_support(device: torch.device, dtype: torch.dtype) -> None:
    """Raise `BackendError` if torchao cannot run per-row FP8 on `device` for a model in `dtype`."""
    if not has_fp8_gemm(device):
        raise BackendError(f"torchao's FP8 needs a GPU of compute capability 8.9 or higher, which {device} is not.")
    if dtype != torch.bfloat16:
        raise BackendError(f"torchao's per-row FP8 needs --dtype bf16, not {dtype}.")
    if not find_spec("torchao"):
        raise BackendError("torchao is not installed: pip install torchao.")


def copy_modules[T: nn.Module](model: T) -> T:
    """Return a copy of the module tree that shares the parameters and buffers of `model`."""
    return copy.deepcopy(model, {id(x): x for x in (*model.parameters(), *model.buffers())})


def quantize_blocks(model: nn.Module) -> None:
    """Quantize the blocks' linear layers in place. Modulation layers get only one row per sample, and stay in bf16."""
    from torchao import quantization

    def is_block_linear(module: nn.Module, path: str) -> bool:
        is_in_block = any(name.isdigit() for name in path.split(".")[:2]) and "embed" not in path
        is_modulation = any(word in path.lower() for word in ("norm", "_mod", "adaln"))
        return type(module) is nn.Linear and is_in_block and not is_modulation and module.weight.dtype == torch.bfloat16

    config = quantization.Float8DynamicActivationFloat8WeightConfig(
        granularity=quantization.PerRow(), set_inductor_config=False
    )
    quantization.quantize_(model, config, is_block_linear)


def create_fp8_model(model: nn.Module) -> nn.Module:
    """Return a copy of `model` with fused QKV projections and FP8 blocks. `model` is unchanged."""
    result: Any = copy_modules(model)
    if _supports_fused_qkv(result):
        result.fuse_qkv_projections()
    quantize_blocks(result)
    return result


def _supports_fused_qkv(model: Any) -> bool:
    """Return true only for tested classes. diffusers' fused processor for SD3 lacks SD3.5's second attention."""
    name = type(model).__name__
    if name == "SD3Transformer2DModel":
        return not model.config.dual_attention_layers and not model.config.qk_norm
    return name in ("WanTransformer3DModel", "FluxTransformer2DModel", "Flux2Transformer2DModel")
