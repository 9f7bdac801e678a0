"""Exports a block's fused forward as an ONNX graph."""

import hashlib
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn

from s2fast.blocks.errors import UnsupportedBlockError
from s2fast.blocks.fused.block_ops import BlockOps, Projection, ProjectionInput
from s2fast.blocks.fused.modulation import broadcast_batch
from s2fast.blocks.fused.spec import ExportSignature, FusedBlockSpec, match_block
from s2fast.blocks.types import BlockArguments
from s2fast.engines.disk_cache import load_or_build
from s2fast.engines.trace import Axes, OnnxGraph, trace_to_onnx
from s2fast.engines.weights import copy_with_tensors, iter_weight_readers
from s2fast.layers.attention import AttentionFunction
from s2fast.ops.norm_rope import NORM_ROPE

PACKAGE_DIRECTORY = Path(__file__).parent.parent
EXAMPLE_SIZES = {"batch": 3, "tokens": 11, "text_tokens": 7}  # none is 1, on which torch.export would specialize


class ExportBlockOps(BlockOps):
    """`BlockOps` without writes to slices, which would export as scatters."""

    def apply_linear(self, layer: Projection, x: Any, out: Tensor | None = None) -> Tensor:
        # A 2-D input exports as a Gemm, which reads the weight without a transpose.
        return layer(x.flatten(0, -2)).unflatten(0, x.shape[:-1])

    def project_heads(self, head_count: int, *inputs: ProjectionInput) -> Tensor:
        segments = [self.apply_linear(stream.layer, stream.tokens).unflatten(2, (head_count, -1)) for stream in inputs]
        for index, (_, _, norm, rope) in enumerate(inputs):
            if norm is not None:
                projected, segments[index] = segments[index], torch.empty_like(segments[index])
                NORM_ROPE(segments[index], projected, norm.weight, *(rope or (None, None)), norm.eps)
        return torch.cat(segments, 1) if len(segments) > 1 else segments[0]


def compute_standard_attention(q: Tensor, k: Tensor, v: Tensor, mask: None = None) -> Tensor:
    """Return the attention of (B, T, heads, d) tensors, computed with standard ONNX operators.

    TensorRT fuses them into one kernel only if both matrix products are in the dtype of `q`.
    """
    scores = (q.transpose(1, 2) * q.shape[3] ** -0.5) @ k.permute(0, 2, 3, 1)
    return (scores.float().softmax(-1).to(v.dtype) @ v.transpose(1, 2)).transpose(1, 2)


@dataclass(frozen=True)
class GraphBindings:
    """The arguments of one block call, as the flat inputs of a graph. A tuple `x` becomes `x.0`, `x.1` and so on."""

    export_signature: ExportSignature
    tensors: dict[str, Tensor]

    @classmethod
    def from_arguments(cls, block: nn.Module, spec: FusedBlockSpec, arguments: Mapping[str, Any]) -> Self:
        export_signature = require_export_signature(spec)(block, **arguments)
        tensors: dict[str, Tensor] = {}
        for name in export_signature.axes:
            value = arguments[name]
            tensors |= {f"{name}.{i}": x for i, x in enumerate(value)} if isinstance(value, tuple) else {name: value}
        # All inputs of a graph have the same batch size.
        batched_names = [name for name in tensors if 0 in export_signature.axes[name.partition(".")[0]]]
        tensors |= zip(batched_names, broadcast_batch(*(tensors[name] for name in batched_names)), strict=True)
        return cls(
            export_signature, {name: x.float() if x.dtype == torch.float64 else x for name, x in tensors.items()}
        )

    @property
    def axes(self) -> Axes:
        return {name: self.export_signature.axes[name.partition(".")[0]] for name in self.tensors}

    @property
    def example_inputs(self) -> dict[str, Tensor]:
        """Meta tensors for tracing, whose dynamic dimensions have the `EXAMPLE_SIZES`."""

        def make_example(x: Tensor, axes: Mapping[int, str]) -> Tensor:
            shape = [EXAMPLE_SIZES[axes[dim]] if dim in axes else size for dim, size in enumerate(x.shape)]
            return torch.empty(shape, dtype=x.dtype, device="meta")

        return {name: make_example(self.tensors[name], axes) for name, axes in self.axes.items()}

    @property
    def cache_key(self) -> Hashable:
        """Equal for calls that differ only in their dynamic dimensions."""
        return tuple((name, x.shape, x.dtype) for name, x in self.example_inputs.items())

    def unflatten_arguments(self, tensors: Mapping[str, Tensor]) -> BlockArguments:
        """Return the block's arguments, from `tensors` that have the graph's input names."""
        return {
            name: tuple(tensors[key] for key in self.tensors if key.startswith(f"{name}.")) or tensors[name]
            for name in self.export_signature.axes
        }


def require_export_signature(spec: FusedBlockSpec) -> Callable[..., ExportSignature]:
    """Return `spec.get_export_signature`. Raise `UnsupportedBlockError` if the spec has none."""
    if spec.get_export_signature is None:
        raise UnsupportedBlockError(f"s2fast has no engine for {spec.module_classes[''].split()[0]}")
    return spec.get_export_signature


def get_block_cache_key(block: nn.Module, spec: FusedBlockSpec) -> Hashable:
    """Return a key that is equal for blocks with the same graph. A LoRA does not change it."""
    match = match_block(block, spec)
    for module in match.called_modules:
        if (layer_class := type(getattr(module, "base_layer", module))) is not nn.Linear:
            raise UnsupportedBlockError(f"a block has a {layer_class.__name__} instead of an nn.Linear")
    weights = ((name.replace(".base_layer", ""), x) for name, x in block.named_parameters() if "lora_" not in name)
    return match.cache_key, tuple((name, x.shape, x.dtype) for name, x in weights)


def export_block_graph(
    block: nn.Module, spec: FusedBlockSpec, bindings: GraphBindings, attention: AttentionFunction
) -> OnnxGraph:
    """Return the block's graph, from the disk cache if it is there. The output `next_x` has the shape of input `x`."""

    def forward(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        ops = ExportBlockOps(frozenset(), attention)
        output = spec.forward(ops, copy_with_tensors(block, tensors), **bindings.unflatten_arguments(tensors))
        outputs = zip(
            bindings.export_signature.outputs, output if isinstance(output, tuple) else (output,), strict=True
        )
        return {f"next_{name}": x for name, x in outputs if x is not None}

    def build_graph() -> bytes:
        weights = {name: read_weight() for name, read_weight in iter_weight_readers(block)}
        return trace_to_onnx(forward, bindings.example_inputs | weights, bindings.axes).serialized

    code_version = _get_code_version(PACKAGE_DIRECTORY)
    cache_key = get_block_cache_key(block, spec), bindings.cache_key, attention.__module__, code_version
    return load_or_build(repr(cache_key).encode(), build_graph, OnnxGraph.from_bytes)


@cache
def _get_code_version(package_directory: Path) -> Hashable:
    """Return a hash of s2fast's source, and the versions of the exporter's packages.

    A graph is traced through several subpackages. Hashing all of them keeps the key correct when code moves.
    """
    digest = hashlib.sha256()
    for path in sorted(package_directory.rglob("*.py")):
        digest.update(path.read_bytes())
    return digest.hexdigest(), *map(version, ("torch", "onnxscript", "onnx"))
