"""Row-wise quantization to FP8 or int8, alone or fused into the op that produces the rows.

Each op writes `values` (B, T, D), whose dtype selects the format, and `scales` (B, T) in fp32, such that
values·scales approximates its result. `norms` (B, T), in fp32, receives each row's L2 norm unless it is None.
The outputs may be slices of larger tensors.
"""

import torch
from torch import Tensor
from torch.nn import functional

from s2fast.ops.add_norm import add_norm
from s2fast.ops.op import InputFactory, Op, OpArgs, upcast_to_fp32

FP8, INT8 = torch.float8_e4m3fn, torch.int8
QUANTIZED_DTYPES = (FP8, INT8)
MAX_VALUES = {FP8: 448.0, INT8: 127.0}
MIN_SCALE = 1e-30  # so that a row of zeros is not divided by zero


def cast_saturating(x: Tensor, dtype: torch.dtype) -> Tensor:
    """Return the nearest values of `dtype`. PyTorch 2.11 would cast an FP8 overflow to NaN."""
    x = x.clamp(-MAX_VALUES[dtype], MAX_VALUES[dtype])
    return (x if dtype.is_floating_point else x.round().nan_to_num()).to(dtype)


def quantize(
    values: Tensor, scales: Tensor, norms: Tensor | None, x: Tensor, addend: Tensor | None, min_scales: Tensor | None
) -> None:
    """Quantize x + addend, both (B, T, D). `min_scales` (B, T) is a lower bound on the scales."""
    rows = x.float() if addend is None else x.float() + addend.float()
    row_scales = (rows.abs().amax(2) / MAX_VALUES[values.dtype]).clamp(min=MIN_SCALE)
    scales.copy_(row_scales if min_scales is None else row_scales.maximum(min_scales))
    values.copy_(cast_saturating(rows / scales[:, :, None], values.dtype))
    if norms is not None:
        norms.copy_(torch.linalg.vector_norm(rows, dim=2))


def quantize_weights(values: list[Tensor], scales: list[Tensor], norms: Tensor | None, weights: list[Tensor]) -> None:
    """Apply `quantize` to (N, K) matrices of one shape and dtype, in one launch. norms: (len(weights), N).

    Each of `values` (N, K) and `scales` (N,) is contiguous, and `values` are aligned to 16 bytes.
    """
    for index, weight in enumerate(weights):
        row_norms = None if norms is None else norms[index, None]
        quantize(values[index][None], scales[index][None], row_norms, weight[None], None, None)


def gelu_quantize(values: Tensor, scales: Tensor, prefix: Tensor | None, x: Tensor) -> None:
    """Quantize cat([prefix, GELU(x)], 2), with the tanh GELU."""
    _quantize_concatenated(values, scales, prefix, functional.gelu(upcast_to_fp32(x), approximate="tanh"))


def swiglu_quantize(values: Tensor, scales: Tensor, prefix: Tensor | None, gate: Tensor, value: Tensor) -> None:
    """Quantize cat([prefix, SiLU(gate)·value], 2)."""
    _quantize_concatenated(values, scales, prefix, functional.silu(upcast_to_fp32(gate)) * upcast_to_fp32(value))


def add_norm_quantize(
    values: Tensor,
    scales: Tensor,
    norms: Tensor | None,
    total: Tensor | None,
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
    """Quantize the last result of `add_norm`. `total` receives the residual sum, and is None if `update` is None."""
    results = add_norm(
        upcast_to_fp32(x),
        update,
        modulation,
        table,
        weight,
        bias,
        gate,
        shift,
        scale,
        eps,
        rms,
        update_weight,
        update_eps,
    )
    if total is not None:
        total.copy_(results[0])
    quantize(values, scales, norms, results[-1], None, None)


def _quantize_concatenated(values: Tensor, scales: Tensor, prefix: Tensor | None, x: Tensor) -> None:
    quantize(values, scales, None, x if prefix is None else torch.cat([upcast_to_fp32(prefix), x], 2), None, None)


def _make_outputs(randn: InputFactory) -> tuple[Tensor, Tensor]:
    return randn(2, 5, 96), randn(2, 5).float()


def _make_inputs(randn: InputFactory, *shapes: tuple[int, ...]) -> list[Tensor]:
    """Return bf16 tensors. Each sums two results of `randn`, whose 8-bit dtype has too few distinct values."""
    return [(randn(*shape).float() / 7 + randn(*shape).float() / 31).bfloat16() for shape in shapes]


def _make_add_norm_sample(randn: InputFactory) -> OpArgs:
    tensors = _make_inputs(randn, *[(2, 5, 96)] * 3, (2, 1, 3, 96), (3, 96), (96,), (96,))
    return *_make_outputs(randn), randn(2, 5).float(), *tensors, 2, 0, 1, 1e-6


QUANTIZE = Op(
    quantize,
    lambda randn: (*_make_outputs(randn), randn(2, 5).float(), *_make_inputs(randn, (2, 5, 96), (2, 5, 96)), None),
    mutates=("values", "scales", "norms"),
    dtypes=QUANTIZED_DTYPES,
)
QUANTIZE_WEIGHTS = Op(
    quantize_weights,
    lambda randn: (*map(list, _make_outputs(randn)), randn(2, 5).float(), _make_inputs(randn, (5, 96), (5, 96))),
    mutates=("values", "scales", "norms"),
    dtypes=QUANTIZED_DTYPES,
)
GELU_QUANTIZE = Op(
    gelu_quantize,
    lambda randn: (*_make_outputs(randn), *_make_inputs(randn, (2, 5, 32), (2, 5, 64))),
    mutates=("values", "scales"),
    dtypes=QUANTIZED_DTYPES,
)
SWIGLU_QUANTIZE = Op(
    swiglu_quantize,
    lambda randn: (*_make_outputs(randn), *_make_inputs(randn, (2, 5, 32), (2, 5, 64), (2, 5, 64))),
    mutates=("values", "scales"),
    dtypes=QUANTIZED_DTYPES,
)
ADD_NORM_QUANTIZE = Op(
    add_norm_quantize, _make_add_norm_sample, mutates=("values", "scales", "norms", "total"), dtypes=QUANTIZED_DTYPES
)
