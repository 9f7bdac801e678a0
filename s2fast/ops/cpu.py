"""Launchers for the C++ kernels in `csrc/`. Each has the name and the signature of its op's reference function."""

import torch
from torch import Tensor
from torch.utils.dlpack import to_dlpack

from s2fast._C import THREADED, get_supported_kernels
from s2fast.ops.add_norm import bind_launcher
from s2fast.ops.attention import MAX_HEAD_DIM
from s2fast.ops.block_sparse_attention import BLOCK_SPARSE_ATTENTION
from s2fast.ops.key_bias import convert_mask_to_bias
from s2fast.ops.strides import coalesce_dims

if not get_supported_kernels():
    raise ImportError("s2fast._C was built for no instruction set that this CPU supports")
ISA, KERNELS = next(iter(get_supported_kernels().items()))  # the fastest instruction set
FALLBACK_REASON = (
    None if THREADED else "The C++ kernels run on one thread: reinstall s2fast with a compiler that has OpenMP."
)


def combine(cond: Tensor, uncond: Tensor, subs: list[Tensor], cfg_scale: float, s2_scale: float) -> Tensor:
    out = cond.new_empty(cond.shape)
    output, *inputs = map(to_dlpack, coalesce_dims([out, cond, uncond, *subs]))
    KERNELS.combine(output, inputs, cfg_scale, s2_scale, torch.get_num_threads())
    return out


def gelu(x: Tensor) -> Tensor:
    out = x.new_empty(x.shape)
    KERNELS.gelu(*map(to_dlpack, coalesce_dims([out, x])), torch.get_num_threads())
    return out


def swiglu(out: Tensor, gate: Tensor, value: Tensor) -> None:
    KERNELS.swiglu(*_export_tensors(out, gate, value), torch.get_num_threads())


def _launch_add_norm(
    total: Tensor | None,
    normed: Tensor | None,
    x: Tensor,
    update: Tensor | None,
    modulation: Tensor,
    table: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    gate: int,
    shift: int,
    scale: int,
    eps: float | None,
    rms: bool = False,
    update_weight: Tensor | None = None,
    update_eps: float = 0.0,
) -> None:
    tensors = _export_tensors(total, normed, x, update, modulation, table, weight, bias, update_weight)
    KERNELS.add_norm(*tensors, gate, shift, scale, eps or 0.0, rms, update_eps, torch.get_num_threads())


add_norm, add_norm_into = bind_launcher(_launch_add_norm)


def norm_rope(
    out: Tensor,
    x: Tensor,
    weight: Tensor,
    cos: Tensor | None,
    sin: Tensor | None,
    eps: float,
    bias: Tensor | None = None,
    centered: bool = False,
) -> None:
    layer_norm_arguments = (*_export_tensors(bias), centered) if centered or bias is not None else ()
    KERNELS.norm_rope(*_export_tensors(out, x, weight, cos, sin), eps, torch.get_num_threads(), *layer_norm_arguments)


def rotate(out: Tensor, x: Tensor, cos: Tensor, sin: Tensor, halves: bool) -> None:
    KERNELS.rotate(*_export_tensors(out, x, cos, sin), halves, torch.get_num_threads())


def gated_conv(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    out = x.new_empty(*x.shape[:-1], x.shape[-1] // 2)
    KERNELS.gated_conv(*_export_tensors(out, x, weight, bias), torch.get_num_threads())
    return out


def linear(out: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None, gelu: bool) -> None:
    KERNELS.linear(*_export_tensors(out, x, weight, bias), gelu, torch.get_num_threads())


def attention(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None) -> Tensor:
    out, bias = q.new_empty(q.shape), None if mask is None else convert_mask_to_bias(mask, k)
    KERNELS.attention(*_export_tensors(out, q, k, v, bias), torch.get_num_threads())
    return out


def block_sparse_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    key_bias: Tensor | None,
    block_indices: Tensor,
    block_counts: Tensor,
    k_means: Tensor,
    v_means: Tensor,
    mean_bias: Tensor,
    max_pair_count: int,
) -> Tensor:
    selection = block_indices, block_counts, k_means, v_means, mean_bias
    if q.shape[-1] > MAX_HEAD_DIM:
        return BLOCK_SPARSE_ATTENTION.reference(q, k, v, key_bias, *selection, max_pair_count)
    # Every query block reads its keys again, and a head stays in the cache only if it is contiguous.
    k, v = (x.transpose(1, 2).contiguous().transpose(1, 2) for x in (k, v))
    out = q.new_empty(q.shape)
    KERNELS.block_sparse_attention(*_export_tensors(out, q, k, v, key_bias, *selection), torch.get_num_threads())
    return out


def peaks(x: Tensor) -> Tensor:
    out = x.new_empty(x.shape[-1], dtype=torch.float32)
    KERNELS.peaks(*_export_tensors(out, x), torch.get_num_threads())
    return out


def to_int8(x: Tensor, channels: Tensor, gelu: bool) -> list[Tensor]:
    values = x.new_empty(x.shape, dtype=torch.uint8)
    scales = x.new_empty(len(x), dtype=torch.float32)
    outliers = x.new_empty(len(x), *channels.shape, dtype=torch.float32)
    KERNELS.to_int8(*_export_tensors(values, scales, outliers, x, channels.contiguous()), gelu, torch.get_num_threads())
    return [values, scales, outliers]


def from_int8(
    out: Tensor, sums: Tensor, scales: Tensor, outliers: Tensor, outlier_weights: Tensor, bias: Tensor | None
) -> None:
    KERNELS.from_int8(*_export_tensors(out, sums, scales, outliers, outlier_weights, bias), torch.get_num_threads())


def linear_int8(*tensors: Tensor | None) -> None:
    KERNELS.linear_int8(*_export_tensors(*tensors), torch.get_num_threads())


def _export_tensors(*tensors: Tensor | None) -> list[object]:
    """Return a DLPack capsule for each tensor, because `s2fast._C` does not link PyTorch."""
    return [None if x is None else to_dlpack(x) for x in tensors]
