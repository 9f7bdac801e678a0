"""Applies a linear layer with the fastest GEMM for its device, dtype and size."""

from collections.abc import Container
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from s2fast.layers.kernel_selection import get_kernel_rule
from s2fast.ops.gelu import GELU
from s2fast.ops.linear import LINEAR, MIN_TOKENS_PER_GEMM
from s2fast.utils.module_inspection import get_unsupported_reason
from s2fast.utils.private_apis import get_missing_api_reason


def is_unwrapped_layer(layer: nn.Module, dtype: torch.dtype, classes: Container[type] = (nn.Linear,)) -> bool:
    """Return whether calling `layer` only runs PyTorch's op for one of `classes`, on `nn.Parameter`s of `dtype`.

    The parameters' device is not checked: with offloading, they are moved only when the model or the block is called.
    """
    if type(layer) not in classes:
        return False
    weight, bias = layer._parameters.get("weight"), layer._parameters.get("bias", False)
    tensors = (weight,) if bias is None else (weight, bias)
    return all(type(x) is nn.Parameter and x.dtype == dtype for x in tensors) and not get_unsupported_reason(layer)


def matches_weight(x: Tensor, weight: Tensor, dtype: torch.dtype) -> bool:
    """Return whether `x` has `dtype`, and the device and input width of `weight`."""
    return (x.dtype, x.device, x.shape[-1:]) == (dtype, weight.device, weight.shape[1:])


def apply_linear(layer: nn.Module, x: Tensor, out: Tensor | None = None, gelu: bool = False) -> Tensor:
    """Return `compute_linear` of the weight and bias of `layer`, which must satisfy `is_unwrapped_layer`."""
    parameters: Any = layer._parameters  # `nn.Module.__getattr__` takes about 1 µs
    return compute_linear(parameters["weight"], parameters["bias"], x, out, gelu)


def compute_linear(
    weight: Tensor, bias: Tensor | None, x: Tensor, out: Tensor | None = None, gelu: bool = False
) -> Tensor:
    """Return x·weightᵀ + bias, or with `gelu` its tanh GELU.

    x: (..., K). weight: (N, K). out: (B, T, N), with each sample contiguous. Pass at most one of `out` and `gelu`.
    """
    rule = get_kernel_rule(x.device, x.dtype)
    if weight.numel() <= rule.cpp_gemm_max_numel:
        out = x.new_empty((*x.shape[:-1], weight.shape[0])) if out is None else out
        LINEAR(out, x, weight, bias, gelu)
        return out
    # The libraries' epilogues assume a contiguous bias, and do not check its stride.
    bias = weight.new_zeros(len(weight)) if bias is None else bias.contiguous()
    if gelu:
        has_epilogue = rule.has_gelu_epilogue and not get_missing_api_reason(f"{x.device.type} epilogue")
        return _run_gelu_epilogue(x, weight, bias) if has_epilogue else GELU(compute_linear(weight, bias, x))
    if x.ndim == 3 and x.shape[1] >= MIN_TOKENS_PER_GEMM and (out is not None or not x.is_contiguous()):
        out = x.new_empty(*x.shape[:2], weight.shape[0]) if out is None else out
        transposed_weight = weight.t()
        for sample, result in zip(x.unbind(), out.unbind(), strict=True):
            torch.addmm(bias, sample, transposed_weight, out=result)
        return out
    # On a strided input F.linear rounds once before it adds the bias and once after.
    result = functional.linear(x.contiguous(), weight, bias)
    return result if out is None else out.copy_(result)


def apply_linear_to_concatenation(layer: Any, first: Tensor, second: Tensor) -> Tensor:
    """Return `layer(cat([first, second], -1))`. A library GEMM accumulates two products, so nothing is copied.

    That rounds the first product, which in fp16 could overflow even if the sum does not. So fp16 concatenates.
    """
    weight, first_width = layer.weight, first.shape[-1]
    if first.dtype == torch.float16 or weight.numel() <= get_kernel_rule(first.device, first.dtype).cpp_gemm_max_numel:
        return apply_linear(layer, torch.cat([first, second], -1))
    result = compute_linear(weight[:, :first_width], layer.bias, first)
    result.view(-1, len(weight)).addmm_(second.flatten(0, -2), weight[:, first_width:].T)
    return result


def _run_gelu_epilogue(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    if x.is_cuda:  # cuBLASLt's epilogue is the tanh form; on a CPU this op is the erf form
        result = torch._addmm_activation(bias, x.flatten(0, -2), weight.t(), use_gelu=True)
        return torch.unflatten(result, 0, x.shape[:-1])
    return torch.ops.mkldnn._linear_pointwise(x.contiguous(), weight.contiguous(), bias, "gelu", [], "tanh")
