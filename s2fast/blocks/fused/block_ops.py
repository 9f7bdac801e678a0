"""`BlockOps`: the linear layers, attention and feed-forwards from which fused forwards are written."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from s2fast.blocks.fused.modulation import Modulation, broadcast_batch
from s2fast.blocks.fused.rope import Rope
from s2fast.blocks.types import QuantizedLayers, UntypedModule
from s2fast.layers import linear
from s2fast.layers.attention import AttentionFunction
from s2fast.layers.cpu_quantized_linear import CpuQuantizedLinear
from s2fast.layers.gpu_quantized_linear import (
    Activation,
    GpuQuantizedLinear,
    InputFormat,
    QuantizedTensor,
    quantize_gelu,
    quantize_swiglu,
)
from s2fast.ops.attention import attention
from s2fast.ops.gelu import GELU
from s2fast.ops.norm_rope import NORM_ROPE
from s2fast.ops.swiglu import SWIGLU

# Tokens in one chunk of a feed-forward on a CPU. This bounds the hidden activation and keeps the GEMM at full rate.
MAX_CPU_CHUNK_ROWS = 2048
# The name of the layer that `fuse_qkv_projections` adds, and then the names of the layers that it replaces.
QKV = "to_qkv", "to_q", "to_k", "to_v"
ADDED_QKV = "to_added_qkv", "add_q_proj", "add_k_proj", "add_v_proj"

# A linear layer of any class, or a function from `merge_linears` or `get_projections` that returns a layer's output.
type Projection = Any


class ProjectionInput(NamedTuple):
    """(B, T, D) tokens with their query, key or value projection. `rope` is applied only if there is a `norm`."""

    tokens: Activation
    layer: Projection
    norm: UntypedModule = None
    rope: Rope | None = None


def normalize_heads(x: Tensor, norm: UntypedModule, rope: Rope | None, out: Tensor | None = None) -> Tensor:
    """Return the RMS norm or layer norm of `x`, rotated by `rope`. x, out: (B, T, heads, d)."""
    out = x.new_empty(x.shape) if out is None else out
    if rope is not None and rope[0].device != x.device:  # diffusers' apply_rotary_emb accepts tables on any device
        rope = rope[0].to(x.device), rope[1].to(x.device)
    layer_norm_arguments = (norm.bias, True) if isinstance(norm, nn.LayerNorm) else ()
    NORM_ROPE(out, x, norm.weight, *(rope or (None, None)), norm.eps, *layer_norm_arguments)
    return out


def is_attention_mask(mask: Tensor | None, keys: Tensor) -> bool:
    """Return whether `mask` is None, or has shape (B, 1 or queries, T) for `keys` of shape (B, T, D)."""
    return mask is None or (mask.ndim == 3 and mask.shape[2] == keys.shape[1])


def has_fused_projections(attn: UntypedModule) -> bool:
    """Return whether `attn` runs the layers that `fuse_qkv_projections` adds.

    For diffusers' generic `Attention` the processor decides, since unfusing resets neither the flag nor the layers.
    """
    if type(attn).__name__ == "Attention":
        return type(attn.processor).__name__.startswith("Fused")
    return bool(attn.fused_projections)


@dataclass(frozen=True)
class BlockOps:
    """Applies one block's layers, each with the fastest implementation that supports it.

    An input may be a `QuantizedTensor` only if the `get_*_format` method for its layers has returned that format.

    Attributes:
        unwrapped_linears: The layers that run as a GEMM on their weights. A layer that is neither here nor in
            `quantized_layers` is called as a module.
        attention_kernel: Runs each attention that has no mask, or a mask on the keys only.
        quantized_layers: The 8-bit replacement of each quantized layer.
        quantized_inputs: On a CPU, the 8-bit copy of each live input, which all layers that read the input reuse.
    """

    unwrapped_linears: frozenset[nn.Module]
    attention_kernel: AttentionFunction
    quantized_layers: QuantizedLayers = field(default_factory=dict)
    quantized_inputs: WeakIdKeyDictionary = field(default_factory=WeakIdKeyDictionary)

    # Input formats, for the `out_format` of the norm before a layer

    def get_input_format(self, *layers: nn.Module) -> InputFormat | None:
        """Return the 8-bit format that all of `layers` take, or None if any of them takes floats."""
        formats = [x.input_format for x in map(self.quantized_layers.get, layers) if isinstance(x, GpuQuantizedLinear)]
        return max(formats, key=attrgetter("needs_norms")) if len(formats) == len(layers) else None

    def get_attention_format(
        self, attn: UntypedModule, *other_layers: nn.Module, names: Sequence[str] = QKV
    ) -> InputFormat | None:
        """As `get_input_format`, for the query, key and value projections of `attn`, and `other_layers`."""
        if not self.quantized_layers:
            return None
        return self.get_input_format(*_get_projection_layers(attn, names), *other_layers)

    def get_feed_forward_format(self, ff: UntypedModule) -> InputFormat | None:
        return self.get_input_format(ff.net[0].proj) if self.quantized_layers else None

    # Linear layers

    def apply_linear(self, layer: Projection, x: Any, out: Tensor | None = None) -> Tensor:
        """Return `layer(x)`, written to `out` if that is not None. `x` is an `Activation`."""
        if layer in self.unwrapped_linears:
            return linear.apply_linear(layer, x, out)
        quantized = self.quantized_layers.get(layer)
        if isinstance(quantized, GpuQuantizedLinear) and len(x.shape) == 3:
            if out is None or len(out) == len(x):
                return quantized.compute_output(x, out)
            return out.copy_(quantized.compute_output(x))
        if isinstance(quantized, CpuQuantizedLinear) and x.ndim == 3 and x.numel():
            if x not in self.quantized_inputs:
                self.quantized_inputs[x] = quantized.copy.quantize_input(x, False)
            return quantized.compute_output(self.quantized_inputs[x], out)
        return layer(x) if out is None else out.copy_(layer(x))

    def apply_linear_gelu(self, layer: nn.Module, x: Any) -> Tensor:
        """Return `GELU(layer(x))`. `x` is an `Activation`."""
        if layer in self.unwrapped_linears:
            return linear.apply_linear(layer, x, gelu=True)
        return GELU(self.apply_linear(layer, x))

    def apply_linear_concatenated(self, layer: nn.Module, first: Tensor, second: Tensor) -> Tensor:
        """Return `layer(cat([first, second], 2))`."""
        if layer in self.unwrapped_linears:
            return linear.apply_linear_to_concatenation(layer, first, second)
        return self.apply_linear(layer, torch.cat([first, second], 2))

    def compute_modulation(self, layer: nn.Module, conditioning: Tensor, width: int) -> Modulation:
        """Return `layer(conditioning)`, split into rows of `width` channels. conditioning: (B, E), after any SiLU."""
        return Modulation(torch.unflatten(self.apply_linear(layer, conditioning), 1, (1, -1, width)))

    def get_merged_linear(self, *layers: nn.Module) -> GpuQuantizedLinear | None:
        """Return the single 8-bit GEMM that computes the concatenated outputs of `layers`, or None."""
        if not isinstance(first := self.quantized_layers.get(layers[0]), GpuQuantizedLinear):
            return None
        return first if len(layers) == 1 else first.groups.get(layers)

    def merge_linears(self, *layers: nn.Module) -> Sequence[Projection]:
        """Return functions that compute `layers` in a single GEMM if there is one, and otherwise `layers`.

        The layers must have the same input and the same output width.
        """
        merged = self.get_merged_linear(*layers)
        return layers if merged is None else _split_output(merged.compute_output, len(layers))

    # Attention

    def get_merged_projection(self, attn: UntypedModule, names: Sequence[str]) -> GpuQuantizedLinear | None:
        """As `get_merged_linear`, for the query, key and value projections of `attn`."""
        return self.get_merged_linear(*_get_projection_layers(attn, names)) if self.quantized_layers else None

    def get_projections(self, attn: UntypedModule, fused_name: str, *names: str) -> Sequence[Projection]:
        """Return a projection for each of `names`. If `attn` has fused projections, all come from `fused_name`."""
        if has_fused_projections(attn):
            return _split_output(partial(self.apply_linear, attn._modules[fused_name]), len(names))
        return self.merge_linears(*(attn._modules[name] for name in names))

    def project_heads(self, head_count: int, *inputs: ProjectionInput) -> Tensor:
        """Return the queries, keys or values of `inputs`, concatenated along T in a (B, T, head_count, d) tensor."""
        x, layer, norm, _ = inputs[0]
        if len(inputs) == 1 and norm is None:
            return torch.unflatten(self.apply_linear(layer, x), 2, (head_count, -1))
        lengths = [stream.tokens.shape[1] for stream in inputs]
        output = x.new_empty(x.shape[0], sum(lengths), head_count, x.shape[2] // head_count)
        segments = output.split_with_sizes(lengths, 1) if len(inputs) > 1 else (output,)
        for (x, layer, norm, rope), out in zip(inputs, segments, strict=True):
            if norm is None:
                self.apply_linear(layer, x, out.flatten(2))
            else:
                normalize_heads(torch.unflatten(self.apply_linear(layer, x), 2, (head_count, -1)), norm, rope, out)
        return output

    def run_attention_kernel(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None) -> Tensor:
        """Return the attention output, with the shape of `q`. q, k, v: (B or 1, T, heads, d).

        mask: (B or 1, 1, 1 or queries, keys). A mask with a row for each query goes to SDPA, which alone supports it.
        """
        kernel: AttentionFunction = self.attention_kernel if mask is None or mask.shape[2] == 1 else attention
        return kernel(*broadcast_batch(q, k, v), mask)

    def compute_attention(
        self,
        attn: UntypedModule,
        x: Activation,
        context: Activation,
        rope: Rope | None = None,
        mask: Tensor | None = None,
    ) -> Tensor:
        """Return the (B, T, D) attention of `x` to `context`, before the output projection of `attn`."""
        if x is context:
            to_q, to_k, to_v = self.get_projections(attn, *QKV)
        else:
            to_q, to_k, to_v = attn.to_q, *self.get_projections(attn, "to_kv", "to_k", "to_v")
        return self.run_attention_kernel(
            self.project_heads(attn.heads, ProjectionInput(x, to_q, attn.norm_q, rope)),
            self.project_heads(attn.heads, ProjectionInput(context, to_k, attn.norm_k, rope)),
            self.project_heads(attn.heads, ProjectionInput(context, to_v)),
            mask,
        ).flatten(2)

    def apply_attention(
        self,
        attn: UntypedModule,
        x: Activation,
        context: Activation,
        rope: Rope | None = None,
        mask: Tensor | None = None,
    ) -> Tensor:
        """Return `attn(x, context)`. For self-attention, pass the same object as `x` and `context`."""
        return self.apply_linear(attn.to_out[0], self.compute_attention(attn, x, context, rope, mask))

    # Feed-forwards

    def apply_feed_forward(self, ff: UntypedModule, x: Any) -> Tensor:
        """Return `ff(x)`, for diffusers' `FeedForward` with the tanh GELU. `x` is an `Activation`."""
        activation, _, down, *_ = ff.net
        up = activation.proj
        if (hidden := self._quantize_gelu(up, down, x)) is not None:
            return self.apply_linear(down, hidden)
        if isinstance(quantized_down := self.quantized_layers.get(down), CpuQuantizedLinear) and x.numel():
            return self._apply_cpu_quantized_feed_forward(up, quantized_down, x)
        return self._apply_chunked_feed_forward(x, [up], partial(self.apply_linear_gelu, up), down)

    def apply_gated_feed_forward(self, x: Activation, up_layers: Sequence[nn.Module], down: nn.Module) -> Tensor:
        """Return `down(SiLU(gate)·value)`. `up_layers` is one layer for each of gate and value, or one for both."""

        def compute_hidden(rows: Activation) -> Activation:
            if len(up_layers) == 2:
                projections = self.merge_linears(*up_layers)
            else:
                projections = _split_output(partial(self.apply_linear, up_layers[0]), 2)
            gate, value = (self.apply_linear(projection, rows) for projection in projections)
            return self._apply_swiglu(down, gate, value)

        return self._apply_chunked_feed_forward(x, up_layers, compute_hidden, down)

    def apply_gelu_projection(self, down: nn.Module, prefix: Tensor, up: nn.Module, x: Activation) -> Tensor:
        """Return `down(cat([prefix, GELU(up(x))], 2))`."""
        if (hidden := self._quantize_gelu(up, down, x, prefix)) is not None:
            return self.apply_linear(down, hidden)
        return self.apply_linear_concatenated(down, prefix, self.apply_linear_gelu(up, x))

    def prepare_swiglu_projection(
        self, down: nn.Module, gate: Tensor, value: Tensor, prefix: Tensor
    ) -> Callable[[], Tensor]:
        """Return a function that computes `down(cat([prefix, SiLU(gate)·value], 2))`.

        The function references neither `gate` nor `value`, so the caller can free them before the GEMM.
        """
        hidden = self._apply_swiglu(down, gate, value, prefix)
        if isinstance(hidden, QuantizedTensor):
            return partial(self.apply_linear, down, hidden)
        return partial(self.apply_linear_concatenated, down, prefix, hidden)

    def _quantize_gelu(
        self, up: nn.Module, down: nn.Module, x: Activation, prefix: Tensor | None = None
    ) -> QuantizedTensor | None:
        """Return `cat([prefix, GELU(up(x))], 2)` in 8 bits, or None if `down` takes floats."""
        if (out_format := self.get_input_format(down)) is None:
            return None
        if (quantized_up := self.get_merged_linear(up)) is not None:
            return quantized_up.compute_gelu_output(x, prefix)
        return quantize_gelu(self.apply_linear(up, x), out_format.dtype, prefix)

    def _apply_swiglu(self, down: nn.Module, gate: Tensor, value: Tensor, prefix: Tensor | None = None) -> Activation:
        """Return `SiLU(gate)·value`. If `down` takes 8 bits, the result is quantized and starts with `prefix`."""
        if (out_format := self.get_input_format(down)) is not None:
            return quantize_swiglu(gate, value, out_format.dtype, prefix)
        SWIGLU(out := gate.new_empty(gate.shape), gate, value)
        return out

    def _apply_chunked_feed_forward(
        self, x: Any, up_layers: Sequence[nn.Module], compute_hidden: Callable[[Any], Any], down: nn.Module
    ) -> Tensor:
        """Return `down(compute_hidden(x))`. On a CPU, unwrapped layers run on chunks of the tokens."""
        is_unwrapped = self.unwrapped_linears.issuperset((*up_layers, down))
        if not is_unwrapped or not x.is_cpu or len(x) * x.shape[1] <= MAX_CPU_CHUNK_ROWS:
            return self.apply_linear(down, compute_hidden(x))
        output, chunk_count = torch.empty_like(x), math.ceil(len(x) * x.shape[1] / MAX_CPU_CHUNK_ROWS)
        input_chunks, output_chunks = (full.view(1, -1, x.shape[2]).chunk(chunk_count, 1) for full in (x, output))
        for rows, out in zip(input_chunks, output_chunks, strict=True):
            linear.apply_linear(down, compute_hidden(rows), out)
        return output

    def _apply_cpu_quantized_feed_forward(self, up: nn.Module, down: CpuQuantizedLinear, x: Tensor) -> Tensor:
        def compute_chunk(rows: Tensor, out: Tensor | None = None) -> Tensor:
            # The second argument makes the quantization apply the GELU first.
            return down.compute_output(down.copy.quantize_input(self.apply_linear(up, rows), True), out)

        if not x.is_cpu or len(x) * x.shape[1] <= MAX_CPU_CHUNK_ROWS:
            return compute_chunk(x)
        # Each sample is chunked separately, so that its outlier channels do not depend on the rest of the batch.
        output, chunk_count = x.new_empty(x.shape), math.ceil(x.shape[1] / MAX_CPU_CHUNK_ROWS)
        for sample, sample_output in zip(x.split(1), output.split(1), strict=True):
            for rows, out in zip(sample.chunk(chunk_count, 1), sample_output.chunk(chunk_count, 1), strict=True):
                compute_chunk(rows, out)
        return output


def _get_projection_layers(attn: UntypedModule, names: Sequence[str]) -> list[nn.Module]:
    """Return the layers that run for `names`, which is `QKV` or `ADDED_QKV`."""
    return [attn._modules.get(name) for name in (names[:1] if has_fused_projections(attn) else names[1:])]


def _split_output(function: Callable[[Activation], Tensor], chunk_count: int) -> list[Projection]:
    """Return functions that each return one of `chunk_count` equal chunks of the output. `function` runs only once."""
    chunks: list[Tensor] = []

    def get_chunk(index: int, x: Activation) -> Tensor:
        chunks[:] = chunks or function(x).chunk(chunk_count, -1)
        return chunks[index]

    return [partial(get_chunk, index) for index in range(chunk_count)]
