"""Replacements for the norms of stock blocks. Each returns None for an unsupported module or input."""

import torch
from torch import Tensor, nn

from s2fast.blocks.types import UntypedModule
from s2fast.ops.add_norm import ADD_NORM, NO_ROW
from s2fast.ops.norm_rope import NORM_ROPE

MAX_WIDTH = 1 << 14  # channels of one token, which a Triton program holds in registers


def apply_rms_norm(norm: UntypedModule, hidden_states: Tensor) -> Tensor | None:
    """Replaces diffusers' `RMSNorm`, whose output has the strides of its 3-D or 4-D input."""
    x, weight = hidden_states, norm.weight
    if x.ndim not in (3, 4) or x.stride(-1) != 1 or norm.eps is None or getattr(norm, "bias", None) is not None:
        return None
    if weight is not None and not (_is_valid_parameter(weight, x) and weight.dtype == x.dtype):
        return None
    output = torch.empty_like(x)
    if x.ndim == 3:
        views = output.unsqueeze(2), x.unsqueeze(2)
    else:
        views = (output.transpose(1, 2), x.transpose(1, 2)) if x.stride(1) < x.stride(2) else (output, x)
    if views[0].shape[2:].numel() > MAX_WIDTH or output.stride(-1) != 1:
        return None
    NORM_ROPE(*views, x.new_ones(x.shape[-1]) if weight is None else weight, None, None, norm.eps)
    return output


def apply_torch_rms_norm(norm: nn.RMSNorm, x: Tensor) -> Tensor | None:
    """Needs descending strides. For other inputs, the strides of PyTorch's output vary between releases."""
    has_descending_strides = list(x.stride()) == sorted(x.stride(), reverse=True)
    return apply_rms_norm(norm, x) if has_descending_strides and norm.normalized_shape == x.shape[-1:] else None


def apply_layer_norm(norm: nn.LayerNorm, input: Tensor) -> Tensor | None:
    """Only for 16-bit inputs. In fp32, PyTorch's kernel is as fast."""
    if input.ndim not in (3, 4) or input.dtype == torch.float32:
        return None
    x = input.flatten(0, -3)
    output = _apply_modulated_norm(norm, x, x[:, :1, None], NO_ROW, NO_ROW)  # no modulation row is read
    return None if output is None else output.view(input.shape)


def apply_fp32_layer_norm(norm: nn.LayerNorm, inputs: Tensor) -> Tensor | None:
    """Replaces diffusers' `FP32LayerNorm`, whose forward has another parameter name than `nn.LayerNorm`'s."""
    return apply_layer_norm(norm, inputs)


def apply_ada_norm_zero(
    norm: UntypedModule,
    x: Tensor,
    timestep: Tensor | None = None,
    class_labels: Tensor | None = None,
    hidden_dtype: torch.dtype | None = None,
    emb: Tensor | None = None,
) -> tuple[Tensor, ...] | None:
    """Return the modulated norm, the attention gate, and the feed-forward's shift, scale and gate."""
    return _apply_norm_with_gates(norm, x, emb, 6) if norm.emb is None else None


def apply_ada_norm_zero_single(norm: UntypedModule, x: Tensor, emb: Tensor | None = None) -> tuple[Tensor, ...] | None:
    """Return the modulated norm and the gate."""
    return _apply_norm_with_gates(norm, x, emb, 3)


def apply_ada_norm_continuous(norm: UntypedModule, x: Tensor, conditioning_embedding: Tensor) -> Tensor | None:
    rows = _compute_modulation_rows(norm, conditioning_embedding, 2)
    return None if rows is None else _apply_modulated_norm(norm.norm, x, rows, shift=1, scale=0)


def apply_cogvideox_norm_zero(
    norm: UntypedModule, hidden_states: Tensor, encoder_hidden_states: Tensor, temb: Tensor
) -> tuple[Tensor, ...] | None:
    """Return the modulated norms of the video and the text, and then their (B, 1, D) gates."""
    if (rows := _compute_modulation_rows(norm, temb, 6)) is None:
        return None
    video = _apply_modulated_norm(norm.norm, hidden_states, rows, shift=0, scale=1)
    text = _apply_modulated_norm(norm.norm, encoder_hidden_states, rows, shift=3, scale=4)
    return None if video is None or text is None else (video, text, rows[:, 0, 2, None], rows[:, 0, 5, None])


def _apply_norm_with_gates(
    norm: UntypedModule, x: Tensor, emb: Tensor | None, row_count: int
) -> tuple[Tensor, ...] | None:
    """Return the modulated norm, and each (B, D) modulation row after the shift and the scale."""
    if (rows := _compute_modulation_rows(norm, emb, row_count)) is None:
        return None
    output = _apply_modulated_norm(norm.norm, x, rows, shift=0, scale=1)
    return None if output is None else (output, *rows[:, 0, 2:].unbind(1))


def _compute_modulation_rows(norm: UntypedModule, conditioning: Tensor | None, row_count: int) -> Tensor | None:
    """Return the (B, 1, row_count, D) modulation for a (B, E) conditioning."""
    if conditioning is None or conditioning.ndim != 2:
        return None
    rows = norm.linear(norm.silu(conditioning))
    return None if rows.shape[1] % row_count else rows.unflatten(1, (1, row_count, -1))


def _apply_modulated_norm(norm: nn.LayerNorm, x: Tensor, rows: Tensor, shift: int, scale: int) -> Tensor | None:
    """Return norm(x)·(1 + rows[scale]) + rows[shift]. x: (B, T, D). rows: (B or 1, 1, row count, D)."""
    if not _is_layer_norm(norm) or x.ndim != 3 or x.shape[2] > MAX_WIDTH or norm.normalized_shape != x.shape[2:]:
        return None
    if len(rows) not in (1, len(x)) or rows.shape[3] != x.shape[2] or rows.dtype != x.dtype:
        return None
    dtypes = (x.dtype,) if type(norm) is nn.LayerNorm else (x.dtype, torch.float32)
    weight, bias = norm.weight, norm.bias
    if not all(
        affine is None or (_is_valid_parameter(affine, x) and affine.dtype in dtypes) for affine in (weight, bias)
    ):
        return None
    return ADD_NORM(x, None, rows.expand(len(x), -1, -1, -1), None, weight, bias, NO_ROW, shift, scale, norm.eps)[0]


def _is_layer_norm(norm: nn.Module) -> bool:
    return (type(norm).__module__, type(norm).__name__) in (
        (nn.LayerNorm.__module__, "LayerNorm"),
        ("diffusers.models.normalization", "FP32LayerNorm"),
    )


def _is_valid_parameter(parameter: Tensor, x: Tensor) -> bool:
    """Return whether `parameter` is no tensor subclass, and has one value for each channel of `x` on its device."""
    return type(parameter) is nn.Parameter and (parameter.shape, parameter.device) == (x.shape[-1:], x.device)
