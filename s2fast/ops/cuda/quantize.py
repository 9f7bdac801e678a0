"""Per-token quantization to FP8 or int8, fused with an add, GELU or SwiGLU."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from s2fast.ops import quantize as reference
from s2fast.ops.cuda.launch import launch_kernel
from s2fast.ops.cuda.tiles import IS_INTERPRETED, ceil_divide, get_checked_strides, round_up_to_power_of_2

MAX_FP8, MAX_INT8 = (tl.constexpr(reference.MAX_VALUES[dtype]) for dtype in (reference.FP8, reference.INT8))
MIN_SCALE = tl.constexpr(reference.MIN_SCALE)
ALIGNMENT = tl.constexpr(16)  # in elements
ELEMENTS_PER_LOAD = 8  # 128 bits of a 16-bit dtype
ELEMENTS_PER_THREAD = 48  # of a row, held in registers between the reduction and the stores
MAX_WARP_COUNT = 16


@triton.jit
def _compute_tanh(x: tl.tensor) -> tl.tensor:
    """Return tanh(x) with one special-function instruction instead of two. Its error of 2⁻¹¹ is far below FP8's."""
    if IS_INTERPRETED:
        result = 1 - 2 / (1 + tl.exp(tl.minimum(2 * x, 80.0)))
    else:
        result = tl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=f,f", [x], tl.float32, True, 1)
    return result


@triton.jit
def compute_gelu(x: tl.tensor) -> tl.tensor:
    half = 0.5 * x
    return half + half * _compute_tanh(x * (0.7978845608 + 0.0356774081 * x * x))


@triton.jit
def get_magnitude_bits(x: tl.tensor) -> tl.tensor:
    """Return |x| as int32. The integer maximum preserves the order, and unlike the float one propagates NaN."""
    return x.to(tl.int32, bitcast=True) & 0x7FFFFFFF


@triton.jit
def compute_scale(magnitude_bits: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    scale = tl.max(magnitude_bits, 0).to(tl.float32, bitcast=True) / (MAX_INT8 if dtype == tl.int8 else MAX_FP8)
    return tl.where(scale < MIN_SCALE, MIN_SCALE, scale)


@triton.jit
def cast_to_8_bits(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Round to nearest even. The FP8 cast saturates; for int8, |x| must be at most 127."""
    if dtype == tl.int8:
        x = (x + 12582912.0).to(tl.int32, bitcast=True)  # adding 1.5·2²³ leaves the rounded integer in the low bits
    return x.to(dtype)


@triton.jit
def _load_chunk(
    x: tl.tensor, strides: tl.tuple, batch: tl.tensor, token: tl.tensor, columns: tl.tensor, width: int
) -> tl.tensor:
    pointers = x + batch * strides[0] + token * strides[1] + columns * strides[2]
    return tl.load(pointers, columns < width, 0.0).to(tl.float32)


@triton.jit(do_not_specialize=["token_count"])
def _quantize(
    values: tl.tensor,
    scales: tl.tensor,
    norms: tl.tensor,
    min_scales: tl.tensor,
    prefix: tl.tensor,
    x: tl.tensor,
    other: tl.tensor,
    offsets: tl.tensor,
    strides: tl.tuple,
    token_count: int,
    FUNCTION: tl.constexpr,
    PREFIX_WIDTH: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Quantize cat([prefix, FUNCTION(x, other)]) with one program for each token.

    `strides` has those of the first seven tensors.
    The row is held as chunks of BLOCK columns, since padding it to a power of two could nearly double the arithmetic.
    `offsets` (B, 3) shifts `values`, `scales` and `x` for each sample, so that samples can be separate allocations.
    """
    program = tl.program_id(0).to(tl.int64)
    batch, token = program // token_count, program % token_count
    if offsets is not None:
        values += tl.multiple_of(tl.load(offsets + 3 * batch), ALIGNMENT)
        scales += tl.load(offsets + 3 * batch + 1)
        x += tl.multiple_of(tl.load(offsets + 3 * batch + 2), ALIGNMENT)
    columns = tl.arange(0, BLOCK).to(tl.int64)
    chunks = ()  # type: tuple
    for start in tl.static_range(0, PREFIX_WIDTH, BLOCK):
        chunks += (_load_chunk(prefix, strides[4], batch, token, start + columns, PREFIX_WIDTH),)
    for start in tl.static_range(0, WIDTH, BLOCK):
        chunk = _load_chunk(x, strides[5], batch, token, start + columns, WIDTH)
        if FUNCTION == "gelu":
            chunk = compute_gelu(chunk)
        elif FUNCTION == "swiglu":
            chunk *= 0.5
            chunk += chunk * _compute_tanh(chunk)  # SiLU(x) = x/2 + x/2·tanh(x/2)
            chunk *= _load_chunk(other, strides[6], batch, token, start + columns, WIDTH)
        elif other is not None:
            chunk += _load_chunk(other, strides[6], batch, token, start + columns, WIDTH)
        chunks += (chunk,)

    magnitude_bits, squares = tl.zeros((BLOCK,), tl.int32), tl.zeros((BLOCK,), tl.float32)
    for index in tl.static_range(len(chunks)):
        magnitude_bits = tl.maximum(magnitude_bits, get_magnitude_bits(chunks[index]))
        squares += chunks[index] * chunks[index]
    dtype: tl.constexpr = values.dtype.element_ty
    scale = compute_scale(magnitude_bits, dtype)
    if min_scales is not None:
        min_scale = tl.load(min_scales + batch * strides[3][0] + token * strides[3][1])
        scale = tl.where(scale < min_scale, min_scale, scale)
    tl.store(scales + batch * strides[1][0] + token * strides[1][1], scale)
    if norms is not None:
        tl.store(norms + batch * strides[2][0] + token * strides[2][1], tl.sqrt(tl.sum(squares, 0)))

    values += batch * strides[0][0] + token * strides[0][1]
    inverse_scale = 1 / scale
    prefix_count: tl.constexpr = (PREFIX_WIDTH + BLOCK - 1) // BLOCK
    for index in tl.static_range(len(chunks)):
        if index < prefix_count:
            out_columns, end = index * BLOCK + columns, PREFIX_WIDTH
        else:
            out_columns, end = PREFIX_WIDTH + (index - prefix_count) * BLOCK + columns, PREFIX_WIDTH + WIDTH
        pointers = values + out_columns * strides[0][2]
        tl.store(pointers, cast_to_8_bits(chunks[index] * inverse_scale, dtype), out_columns < end)


def _launch_quantize(
    function: str, *tensors: Tensor | None, x: Tensor, other: Tensor | None = None, offsets: Tensor | None = None
) -> None:
    """`tensors` are the kernel's `values`, `scales`, `norms`, `min_scales` and `prefix`."""
    batch_size, token_count, width = x.shape
    token_shape, prefix_width = (batch_size, token_count), 0 if tensors[4] is None else tensors[4].shape[2]
    values_shape, prefix_shape = (*token_shape, prefix_width + width), (*token_shape, prefix_width)
    shapes = values_shape, token_shape, token_shape, token_shape, prefix_shape, x.shape, x.shape
    strides = get_checked_strides((*tensors, x, other), shapes)
    if x.numel():
        warp_count = round_up_to_power_of_2(ceil_divide(prefix_width + width, 32 * ELEMENTS_PER_THREAD))
        warp_count = min(warp_count, MAX_WARP_COUNT)
        arguments = *tensors, x, other, offsets, strides, token_count, function, prefix_width, width
        block = 32 * warp_count * ELEMENTS_PER_LOAD
        launch_kernel(_quantize, (batch_size * token_count,), x.device, *arguments, block, num_warps=warp_count)


def quantize(
    values: Tensor, scales: Tensor, norms: Tensor | None, x: Tensor, addend: Tensor | None, min_scales: Tensor | None
) -> None:
    _launch_quantize("add", values, scales, norms, min_scales, None, x=x, other=addend)


def quantize_weights(values: list[Tensor], scales: list[Tensor], norms: Tensor | None, weights: list[Tensor]) -> None:
    first_weight = weights[0]
    if any((x.shape, x.dtype) != (first_weight.shape, first_weight.dtype) for x in weights):
        specs = [(tuple(x.shape), x.dtype) for x in weights]
        raise ValueError(f"The shapes and dtypes of `weights` must agree, but are {specs}. Quantize them separately.")
    alignment = ALIGNMENT.value * first_weight.itemsize
    weights = [
        x if x.is_contiguous() and not x.data_ptr() % alignment else x.new_empty(x.shape).copy_(x) for x in weights
    ]
    operands = values, scales, weights
    addresses = torch.tensor([list(map(Tensor.data_ptr, row)) for row in zip(*operands, strict=True)], device="cpu")
    offsets = (addresses - addresses[0]) // torch.tensor([x[0].itemsize for x in operands], device="cpu")
    # CUDA stages a small pageable source before the call returns, so the host does not wait for the stream.
    offsets = offsets.to(first_weight.device, non_blocking=True)
    *outputs, x = (tensors[0].expand(len(weights), *tensors[0].shape) for tensors in operands)
    _launch_quantize("add", *outputs, norms, None, None, x=x, offsets=offsets)


def gelu_quantize(values: Tensor, scales: Tensor, prefix: Tensor | None, x: Tensor) -> None:
    _launch_quantize("gelu", values, scales, None, None, prefix, x=x)


def swiglu_quantize(values: Tensor, scales: Tensor, prefix: Tensor | None, gate: Tensor, value: Tensor) -> None:
    _launch_quantize("swiglu", values, scales, None, None, prefix, x=gate, other=value)
