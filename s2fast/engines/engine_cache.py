"""Overrides each block's forward with an engine. Execution plans then call or skip these blocks like any others."""

from collections.abc import Hashable, Sequence
from functools import partial
from inspect import signature
from typing import Any

import torch
from torch import Tensor, nn

from s2fast.blocks.errors import UnsupportedBlockError, make_backend_error
from s2fast.blocks.fused.models import get_fused_block_spec
from s2fast.blocks.optimizer import CallContext
from s2fast.blocks.patch_guard import PATCHED_IN_FORWARD_REASON, guard_overrides
from s2fast.blocks.self_check import find_block_mismatch
from s2fast.blocks.types import Forward, ForwardOverrides, QuantizedLayers
from s2fast.engines.block_graph import GraphBindings, export_block_graph, get_block_cache_key, require_export_signature
from s2fast.engines.engine import Engine, load_runtime
from s2fast.engines.trace import OnnxGraph
from s2fast.engines.weights import WeightReader, iter_weight_readers
from s2fast.errors import BackendError
from s2fast.utils.module_inspection import is_offloaded

MAX_SHAPE_COUNT = 64  # an engine keeps state for each input shape, so the cache is cleared above this count


class EngineCache:
    """The graphs and engines of one pipeline. They hold no weights."""

    def __init__(self, backend: str) -> None:
        self.backend = backend
        self.runtime = load_runtime(backend)
        self.graphs: dict[Hashable, OnnxGraph] = {}
        self.engines: dict[Hashable, Engine] = {}  # only those that have passed their self-check
        self.shapes: set[Hashable] = set()

    @property
    def is_full(self) -> bool:
        return len(self.shapes) > MAX_SHAPE_COUNT

    def clear(self) -> None:
        """Drop the engines, with their state for each shape. The graphs stay."""
        self.engines.clear()
        self.shapes.clear()

    def make_unsupported_error(self, reason: object) -> BackendError:
        return make_backend_error("backend", self.backend, reason)

    def build_overrides(
        self, model: nn.Module, blocks: Sequence[nn.Module], context: CallContext, quantized_layers: QuantizedLayers
    ) -> ForwardOverrides:
        """Return an override for every block, or raise `BackendError`.

        The signature is that of `BlockOptimizer.build_overrides`. Engines do not use `quantized_layers`.
        """
        self.runtime.check_support(context.device, context.dtype)
        if reason := context.disabled_reason or context.fusion_disabled_reason:
            raise self.make_unsupported_error(reason)
        if any(map(is_offloaded, model.modules())):
            raise self.make_unsupported_error("the weights are offloaded, or are cast layer by layer")
        try:
            overrides = {block: self._build_forward(block, context.device) for block in blocks}
        except UnsupportedBlockError as error:
            raise self.make_unsupported_error(error) from None
        return guard_overrides(model, overrides, self._reject_patch_in_forward)

    def _reject_patch_in_forward(self) -> None:
        raise self.make_unsupported_error(PATCHED_IN_FORWARD_REASON)

    def _build_forward(self, block: nn.Module, device: torch.device) -> Forward:
        spec = get_fused_block_spec(block)
        require_export_signature(spec)
        weight_readers, forward_signature = dict(iter_weight_readers(block)), signature(block.forward)
        block_key = get_block_cache_key(block, spec)
        if any(x.device != device for x in block.parameters()):
            raise UnsupportedBlockError(f"some weights are not on {device}")

        def forward(*args: Any, **kwargs: Any) -> Any:
            bindings = GraphBindings.from_arguments(block, spec, forward_signature.bind(*args, **kwargs).arguments)
            graph_key = block_key, bindings.cache_key
            if graph_key not in self.graphs:
                self.graphs[graph_key] = export_block_graph(block, spec, bindings, self.runtime.compute_attention)
            graph = self.graphs[graph_key]
            sizes = {
                axis_name: bindings.tensors[input_name].shape[dim]
                for input_name, axes in bindings.axes.items()
                for dim, axis_name in axes.items()
            }
            self.shapes.add(tuple(sizes.items()))
            engine_key = graph, self.runtime.get_profile(sizes), device
            if engine_key not in self.engines:
                engine = self.runtime.load_engine(graph, sizes, device, bindings.tensors["hidden_states"].dtype)
                run_engine = partial(_run_engine, engine, graph, bindings, weight_readers)
                # The inputs are not sliced, since smaller sizes could need another engine.
                if mismatch := find_block_mismatch(block, lambda **_: run_engine(), dict, args, kwargs):
                    raise self.make_unsupported_error(f"an engine failed its self-check: {mismatch}")
                self.engines[engine_key] = engine
            return _run_engine(self.engines[engine_key], graph, bindings, weight_readers)

        return forward


def _run_engine(
    engine: Engine, graph: OnnxGraph, bindings: GraphBindings, weight_readers: dict[str, WeightReader]
) -> Tensor | tuple[Tensor | None, ...]:
    """Return the engine's outputs in the form that the stock block returns."""
    tensors = bindings.tensors
    inputs = {
        name: (tensors[name] if name in tensors else weight_readers[name]()).contiguous() for name in graph.inputs
    }
    outputs = {name: (x := tensors[name.removeprefix("next_")]).new_empty(x.shape) for name in graph.outputs}
    engine(inputs, outputs)
    block_outputs = tuple(outputs.get(f"next_{name}") for name in bindings.export_signature.outputs)
    return outputs[graph.outputs[0]] if len(block_outputs) == 1 else block_outputs
