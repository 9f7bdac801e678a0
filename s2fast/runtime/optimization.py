"""Attaches forward overrides to a model: fused or compiled blocks, engines, and quantized layers."""

from collections.abc import Callable, Hashable, Iterable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from s2fast.blocks.optimizer import BlockOptimizer, CallContext, get_call_context
from s2fast.blocks.types import Forward, ForwardOverrides, QuantizedLayers
from s2fast.options import Options
from s2fast.run import Run
from s2fast.runtime.discovery.block_tracer import find_block_lists
from s2fast.runtime.quantization import QuantizedModel
from s2fast.runtime.state import RuntimeState
from s2fast.runtime.transformer import TransformerHandle, TransformerSpec
from s2fast.utils.call_args import CallArgs, get_latents
from s2fast.utils.intercept import intercept_calls, override_forwards
from s2fast.utils.module_inspection import is_compiled
from s2fast.utils.patching import Patch


class TransformerOptimizer:
    """Optimizes the models of one pipeline call, and reports its decisions in `record`.

    An auxiliary model is one that is optimized but not guided, such as a ControlNet.

    Attributes:
        device: The device of the most recently optimized model's inputs.
    """

    def __init__(self, state: RuntimeState, record: Run) -> None:
        self.state, self.record, self.device = state, record, torch.device("cpu")
        self.optimized_handles: dict[Hashable, TransformerHandle] = {}
        self.auxiliary_handles: dict[nn.Module, TransformerHandle] = {}
        self.quantized_models: dict[Hashable, QuantizedModel] = {}

    def invalidate_models(self) -> None:
        self.optimized_handles.clear()
        self.auxiliary_handles.clear()
        self.quantized_models.clear()
        if self.state.engines is not None and self.state.engines.is_full:
            self.state.engines.clear()

    def optimize_transformer(
        self, transformer: TransformerHandle, call_args: CallArgs, is_auxiliary: bool = False
    ) -> TransformerHandle:
        """Return `transformer` with its forward overrides, and update its 8-bit copies for `call_args`."""
        # The device and dtype are those of the inputs, because offloaded or quantized weights have others.
        context, state = get_call_context(get_latents(call_args), call_args[1]), self.state
        if (key := (transformer.model, transformer.spec, context)) not in self.optimized_handles:
            quantized_layers: QuantizedLayers = {}
            self.device = context.device
            if transformer.is_compiled:
                self.record.add_note("The transformer's own torch.compile is bypassed. Call .compile() on each block.")
            if not is_auxiliary:
                quantized_model = state.quantization.quantize_model(transformer, context, call_args, self.record)
                self.quantized_models[key], quantized_layers = quantized_model, quantized_model.layers
                state.graphs.invalidate_on_change("dropped copies", state.quantization.dropped_count)
            overrides = self._get_overrides(transformer, context, quantized_layers, is_auxiliary)
            self.optimized_handles[key] = replace(
                transformer,
                forward_overrides={**overrides, **quantized_layers},
                sparse_attention=state.sparse_attention,
            )
        if key in self.quantized_models:
            self.quantized_models[key].refresh_copies(call_args)
        return self.optimized_handles[key]

    def optimize_auxiliary_models(self, models: Iterable[nn.Module]) -> Patch:
        """Return a patch under which `models` run optimized. They are not recorded, and ignore explicit options."""
        return intercept_calls([model for model in models if not is_compiled(model)], self._call_auxiliary_model)

    def check_engine_outputs(self, predictions: list[Tensor], run_stock: Callable[[], list[Tensor]]) -> None:
        """Raise `BackendError` if engines computed `predictions`, and only `run_stock()` is finite."""
        if (engines := self.state.engines) is not None:
            self.record.backend = self.record.attention = engines.backend
            if not _is_finite(predictions) and _is_finite(run_stock()):
                raise engines.make_unsupported_error(
                    "the engines return non-finite values, but the stock blocks do not"
                )

    def _call_auxiliary_model(self, model: nn.Module, stock_call: Forward, call_args: CallArgs) -> Any:
        if model not in self.auxiliary_handles:
            snapshot = self.state.spec_cache.snapshots.get_current(model)
            spec = snapshot.memoize("auxiliary spec", lambda: TransformerSpec(find_block_lists(model), None))
            self.auxiliary_handles[model] = TransformerHandle("auxiliary model", model, spec, snapshot=snapshot)
        optimized = self.optimize_transformer(self.auxiliary_handles[model], call_args, is_auxiliary=True)
        with override_forwards(optimized.forward_overrides):
            return stock_call(*call_args[0], **call_args[1])

    def _get_overrides(
        self,
        transformer: TransformerHandle,
        context: CallContext,
        quantized_layers: QuantizedLayers,
        is_auxiliary: bool,
    ) -> ForwardOverrides:
        """Return the overrides, which are built once for each state of the model, and record how the blocks run."""
        state = self.state

        def build_overrides() -> tuple[BlockOptimizer, ForwardOverrides]:
            options, engines, sparse = state.options, state.engines, state.sparse_attention
            if is_auxiliary:
                options = Options(backend="stock" if options.backend == "stock" else "auto")
                engines = sparse = None
            if sparse and not sparse.is_supported(context.device, context.dtype):
                sparse = None
            optimizer = BlockOptimizer(options, state.self_check_results, Run(s2_scale=0, s2_seed=0), sparse)
            arguments = transformer.model, transformer.all_blocks, context, quantized_layers
            return optimizer, (engines or optimizer).build_overrides(*arguments)

        # The overrides also depend on the self-check results, which are never removed, and on the 8-bit copies.
        version = len(state.self_check_results), len(quantized_layers), state.quantization.dropped_count
        key = "forward overrides", transformer.spec, context, is_auxiliary
        optimizer, overrides = transformer.memoize(key, build_overrides, version)
        if not is_auxiliary:
            optimizer.attach_run(self.record)
        return overrides


def _is_finite(predictions: list[Tensor]) -> bool:
    return all(prediction.isfinite().all() for prediction in predictions)
