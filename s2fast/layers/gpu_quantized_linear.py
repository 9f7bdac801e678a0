"""Linear layers in FP8 or int8 on a GPU, with one scale for each weight row and one for each token.

Where possible, the op that produces a layer's input also quantizes it:

    Input of                                       Quantized by
    the QKV projections, which are one GEMM        add_norm_quantize
    a feed-forward's first layer                   add_norm_quantize
    a feed-forward's second layer                  gelu_quantize or swiglu_quantize, or the first GEMM if it is Triton's
    a single-stream block's output projection      the same, with the result of attention as `prefix`
    attention's output projection                  quantize
    a layer of a stock block                       quantize; within diffusers' `FeedForward`, as in a fused block

With PyTorch's GEMM, a feed-forward's widest tensor exists in 16 and in 8 bits at once, which takes 1.5 times the memory
of the unquantized path. Its result is copied into a joint sequence if a sample has fewer than `MIN_TOKENS_PER_GEMM`
tokens, or a token count that is not a multiple of 4.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn

from s2fast.layers.kernel_selection import TiledGemmRule
from s2fast.layers.linear import matches_weight
from s2fast.ops.quantize import FP8, GELU_QUANTIZE, MAX_VALUES, MIN_SCALE, QUANTIZE, QUANTIZE_WEIGHTS, SWIGLU_QUANTIZE
from s2fast.ops.scaled_matmul import SCALED_MATMUL, TILED_SCALED_MATMUL
from s2fast.utils.module_inspection import is_torchao_tensor

# A 2-D input with at least this many rows is treated as packed tokens, and not as one row for each sample.
MIN_PACKED_TOKEN_COUNT = 512


class InputFormat(NamedTuple):
    """The 8-bit dtype of a layer's input, and whether the layer needs each token's L2 norm."""

    dtype: torch.dtype
    needs_norms: bool = False


@dataclass(frozen=True)
class QuantizedTensor:
    """Represents values·scales in `dtype`. values: (B, T, D) in 8 bits. scales, norms: (B, T) in fp32."""

    values: Tensor
    scales: Tensor
    norms: Tensor | None
    dtype: torch.dtype

    @classmethod
    def allocate_like(cls, shape: Sequence[int], like: "Activation", input_format: InputFormat) -> "QuantizedTensor":
        """Return an uninitialized tensor with the device and the dtype of `like`."""
        values = torch.empty(shape, dtype=input_format.dtype, device=like.device)
        scales = values.new_empty(shape[:2], dtype=torch.float32)
        return cls(values, scales, torch.empty_like(scales) if input_format.needs_norms else None, like.dtype)

    @property
    def shape(self) -> torch.Size:
        return self.values.shape

    @property
    def device(self) -> torch.device:
        return self.values.device

    def __len__(self) -> int:
        return self.values.shape[0]

    def new_empty(self, *shape: int) -> Tensor:
        return self.values.new_empty(shape, dtype=self.dtype)

    def get_outputs(self, start: int, stop: int) -> tuple[Tensor, Tensor, Tensor | None]:
        """Return `values`, `scales` and `norms` for the tokens from `start` to `stop`."""
        norms = None if self.norms is None else self.norms[:, start:stop]
        return self.values[:, start:stop], self.scales[:, start:stop], norms


type Activation = Tensor | QuantizedTensor


@dataclass(frozen=True, eq=False)
class GpuQuantizedWeight:
    """An 8-bit copy of the weights of one or more layers with the same input. It references none of them.

    Attributes:
        values: (N, K).
        scales: (N,) in fp32.
        bias: (N,), a copy of the biases.
        bound: (2,) in fp32. For an input x, no output exceeds 448·(‖x‖·bound[0] + bound[1]) in magnitude.
    """

    values: Tensor
    scales: Tensor
    bias: Tensor | None
    bound: Tensor | None = None

    def slice_rows(self, start: int, stop: int) -> "GpuQuantizedWeight":
        bias = None if self.bias is None else self.bias[start:stop]
        return GpuQuantizedWeight(self.values[start:stop], self.scales[start:stop], bias, self.bound)


def write_weights(
    copies: Sequence[GpuQuantizedWeight], weights: list[Tensor], biases: list[Any], delta: Tensor | None = None
) -> None:
    """Quantize `weights` into `copies` in place, so that captured graphs read the new values. There is no host sync.

    All copies have one shape, and all or none have a bias and a bound. `delta` is added to a single weight.
    """
    first = copies[0]
    norms = None if first.bound is None else first.scales.new_empty(len(copies), len(first.scales))
    if delta is None:
        QUANTIZE_WEIGHTS([copy.values for copy in copies], [copy.scales for copy in copies], norms, weights)
    else:
        QUANTIZE(first.values[None], first.scales[None], norms, weights[0][None], delta[None], None)
    if first.bias is not None:
        torch._foreach_copy_(cast(list[Tensor], [copy.bias for copy in copies]), biases)
    if norms is not None:
        magnitudes = torch.zeros_like(norms) if first.bias is None else torch.stack(biases).abs().float()
        bounds = (torch.stack([norms, magnitudes], 1).amax(2) / MAX_VALUES[FP8]).clamp(min=MIN_SCALE)
        torch._foreach_copy_(cast(list[Tensor], [copy.bound for copy in copies]), bounds.unbind())


@dataclass(frozen=True, eq=False)
class GpuQuantizedLinear:
    """Replaces the linear layer `layer`, whose inputs and outputs have `dtype`.

    Attributes:
        copy: Its 8-bit weight, or None if `layer.weight` is already FP8.
        tiled_rules: For the epilogues "bias" and "gelu", when the Triton GEMM replaces PyTorch's.
        groups: For this layer followed by others with the same input, the single GEMM of all their outputs.
    """

    layer: Any
    copy: GpuQuantizedWeight | None
    dtype: torch.dtype
    tiled_rules: Mapping[str, TiledGemmRule] = field(default_factory=dict)
    groups: dict[tuple[nn.Module, ...], "GpuQuantizedLinear"] = field(default_factory=dict)

    @property
    def input_format(self) -> InputFormat:
        if self.copy is None:
            return InputFormat(FP8)
        return InputFormat(self.copy.values.dtype, self.copy.bound is not None)

    def supports_input(self, x: Tensor) -> bool:
        """Return False if `x` must get PyTorch's error, needs autograd or autocast, or has one row for each sample."""
        is_match = matches_weight(x, self.layer.weight, self.dtype)
        is_inference = not torch.is_grad_enabled() and not torch.is_autocast_enabled(x.device.type)
        has_tokens = x.ndim >= 3 or (x.ndim == 2 and len(x) >= MIN_PACKED_TOKEN_COUNT)
        return is_match and is_inference and type(x) is Tensor and has_tokens and x.numel() > 0

    def __call__(self, input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if args or kwargs or not self.supports_input(input):
            return self.layer.forward(input, *args, **kwargs)
        return self.compute_output(input[None] if input.ndim == 2 else input.flatten(1, -2)).view(*input.shape[:-1], -1)

    def compute_output(self, x: Activation, out: Tensor | None = None) -> Tensor:
        """Return the layer's (B, T, N) result for `x` of shape (B, T, K). `out` may be a slice of a longer sequence."""
        x, weight = self._quantize_input(x), self._get_weight()
        out = x.new_empty(*x.shape[:2], weight.values.shape[0]) if out is None else out
        operands = x.values, x.scales, weight.values, weight.scales, weight.bias
        if config := self._get_tile_config("bias", x):
            TILED_SCALED_MATMUL(*operands, out, None, config)
        else:
            SCALED_MATMUL(*operands, out)
        return out

    def compute_gelu_output(self, x: Activation, prefix: Tensor | None = None) -> QuantizedTensor:
        """Return cat([prefix, GELU(layer(x))], 2) in 8 bits."""
        x, weight = self._quantize_input(x), self._get_weight()
        config = self._get_tile_config("gelu", x)
        if not config or weight.bound is None or x.norms is None:
            return quantize_gelu(self.compute_output(x), x.values.dtype, prefix)
        out = _allocate_concatenated(x, prefix, len(weight.values), FP8)
        # The GEMM cannot know a row's maximum, so it scales by the upper bound ‖x‖·max‖w‖ + max|b|.
        # FP8's relative precision is unaffected.
        bounds = torch.addcmul(weight.bound[1], x.norms, weight.bound[0], out=out.scales if prefix is None else None)
        start = 0 if prefix is None else prefix.shape[2]
        if prefix is not None:
            QUANTIZE(out.values[:, :, :start], out.scales, None, prefix, None, bounds)
        operands = x.values, x.scales, weight.values, weight.scales, weight.bias
        TILED_SCALED_MATMUL(*operands, out.values[:, :, start:], out.scales, config)
        return out

    def _quantize_input(self, x: Activation) -> QuantizedTensor:
        if isinstance(x, QuantizedTensor):
            return x
        result = QuantizedTensor.allocate_like(x.shape, x, self.input_format)
        QUANTIZE(result.values, result.scales, result.norms, x, None, None)
        return result

    def _get_tile_config(self, epilogue: str, x: QuantizedTensor) -> list[int] | None:
        """Return the Triton GEMM's `TileConfig` as a list, or None if PyTorch's GEMM is faster.

        The choice depends on the token count of one sample, so that a sample's result does not depend on its batch.
        """
        rule = self.tiled_rules.get(epilogue)
        return list(rule.config) if rule and x.shape[1] >= rule.min_token_count else None

    def _get_weight(self) -> GpuQuantizedWeight:
        if self.copy is not None:
            return self.copy
        weight, bias = self.layer.weight, self.layer.bias
        if is_torchao_tensor(weight):
            weight, scales = weight.qdata, weight.scale.view(-1).float().expand(len(weight)).contiguous()
        else:
            scales = weight.new_ones(len(weight), dtype=torch.float32)
        return GpuQuantizedWeight(weight, scales, None if bias is None else bias.to(self.dtype).contiguous())


def quantize_gelu(x: Tensor, dtype: torch.dtype, prefix: Tensor | None = None) -> QuantizedTensor:
    """Return cat([prefix, GELU(x)], 2) in the 8-bit `dtype`."""
    out = _allocate_concatenated(x, prefix, x.shape[2], dtype)
    GELU_QUANTIZE(out.values, out.scales, prefix, x)
    return out


def quantize_swiglu(gate: Tensor, value: Tensor, dtype: torch.dtype, prefix: Tensor | None = None) -> QuantizedTensor:
    """Return cat([prefix, SiLU(gate)·value], 2) in the 8-bit `dtype`."""
    out = _allocate_concatenated(gate, prefix, gate.shape[2], dtype)
    SWIGLU_QUANTIZE(out.values, out.scales, prefix, gate, value)
    return out


def _allocate_concatenated(x: Activation, prefix: Tensor | None, width: int, dtype: torch.dtype) -> QuantizedTensor:
    shape = *x.shape[:2], width + (0 if prefix is None else prefix.shape[2])
    return QuantizedTensor.allocate_like(shape, x, InputFormat(dtype))
