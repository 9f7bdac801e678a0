"""One CUDA graph for each plan, call signature and set of adapters, with shared buffers and one memory pool."""

import threading
from collections.abc import Callable, Hashable, Iterable, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from s2fast.ops.self_check import outputs_match
from s2fast.runtime.cuda_graphs.capture import CaptureInterruptedError, CUDAGraphCapturer
from s2fast.runtime.cuda_graphs.guards import AdapterKey, UncapturableError
from s2fast.runtime.cuda_graphs.host_constants import HostConstantCache
from s2fast.runtime.cuda_graphs.signature import GraphCall
from s2fast.runtime.plan import ExecutionPlan, execute_plan, profile_range
from s2fast.runtime.transformer import TransformerHandle
from s2fast.utils.call_args import CallArgs

MAX_SHAPES = 8  # call signatures, not counting those of `s2fast.warmup`
MAX_ADAPTER_SETS = 16
MAX_CAPTURE_ATTEMPTS = 3


class CaptureFailedError(UncapturableError):
    """A capture raised, or its graph failed the self-check."""


@dataclass(eq=False)
class StaticBuffers:
    """The tensors that all graphs of one call signature read and write.

    They are allocated outside the memory pool, so the graphs can be replayed in any order.

    Attributes:
        outputs: By index in the result of `execute_plan`, shape and dtype.
        is_warmed_up: Whether `s2fast.warmup` has seen the signature, which exempts it from `MAX_SHAPES`.
        sparse_key: `ExecutionPlan.is_sparse` of the graphs that dense and sparse steps share. None if the signature
            has attention that is long enough to be sparse, so that those steps need separate graphs.
    """

    device: torch.device
    inputs: CallArgs
    sparse_key: bool | None
    outputs: dict[tuple[int, torch.Size, torch.dtype], Tensor] = field(default_factory=dict)
    is_warmed_up: bool = False
    host_constants: HostConstantCache = field(default_factory=HostConstantCache)


class CapturedGraph(NamedTuple):
    graph: torch.cuda.CUDAGraph
    outputs: list[Tensor]  # the static buffers that a replay writes


@dataclass
class AdapterGraphs:
    """The graphs of one model with one set of adapters, and the buffer from which they read the LoRA scales."""

    scale_buffer: Tensor
    scale_values: list[float] = field(default_factory=list)  # the contents of `scale_buffer`
    graphs: dict[tuple[StaticBuffers, ExecutionPlan], CapturedGraph] = field(default_factory=dict)
    # The output buffers of each warm-up run. They are per thread, because cuBLAS and cuDNN have a handle for each
    # thread and cannot create one during a capture.
    warmup_outputs: threading.local = field(default_factory=threading.local)

    def write_scales(self, values: list[float]) -> None:
        if values != self.scale_values:
            self.scale_values = []  # in case of an interrupt after the copy
            # CUDA stages a small pageable source before the call returns, so the host does not wait for the stream.
            self.scale_buffer.copy_(torch.tensor(values, dtype=torch.float32, device="cpu"), non_blocking=True)
            self.scale_values = values


class CUDAGraphCache:
    """The graphs of one pipeline. It holds no reference to a model or its weights."""

    def __init__(self) -> None:
        self.tracked_states: dict[str, object] = {}
        self.state_version = 0
        self.capturers: dict[torch.device, CUDAGraphCapturer] = {}
        self.static_buffers: dict[Hashable, StaticBuffers] = {}  # by call signature
        self.adapter_sets: dict[tuple[str, AdapterKey], AdapterGraphs] = {}  # the least recently used first
        self.failure_reasons: dict[AdapterKey, str] = {}
        self.capture_count = 0  # including those that failed

    def run_call(
        self, call: GraphCall, plan: ExecutionPlan, extra_plans: Iterable[ExecutionPlan] = (), is_warmup: bool = False
    ) -> list[Tensor]:
        """Return the result of `execute_plan` from a replay, after capturing `plan` and `extra_plans` if they are new.

        With `is_warmup`, a new call signature is added even if the cache has `MAX_SHAPES` of them.
        """
        self.check_capturable(call)
        plans = plan, *extra_plans
        for _ in range(MAX_CAPTURE_ATTEMPTS):
            with suppress(CaptureInterruptedError):
                return _replay_graph(*self._capture_missing_graphs(call, plans, is_warmup), plan, call)
        raise CaptureFailedError(
            f"{MAX_CAPTURE_ATTEMPTS} captures in a row were invalidated, as by torch.cuda.synchronize() in another "
            "thread; a later call tries again"
        )

    def check_capturable(self, call: GraphCall) -> None:
        """Raise `UncapturableError` if a capture has failed for the model in this state."""
        if reason := self.failure_reasons.get(call.adapters):
            raise UncapturableError(reason)

    def has_graph(self, call: GraphCall, plan: ExecutionPlan) -> bool:
        adapter_graphs = self.adapter_sets.get((call.transformer.name, call.adapters))
        return adapter_graphs is not None and (self.static_buffers.get(call.signature), plan) in adapter_graphs.graphs

    def get_sparse_key(self, call: GraphCall, is_sparse_step: bool) -> bool:
        """Return `ExecutionPlan.is_sparse` for the graphs of `call`."""
        buffers = self.static_buffers.get(call.signature)
        return is_sparse_step if buffers is None or buffers.sparse_key is None else buffers.sparse_key

    def merge_long_attention(self, call: GraphCall, has_long_attention: bool) -> bool:
        """Return whether this or any earlier run of `call` had attention that is long enough to be sparse.

        A replay does not call the blocks, so only the run that captures a graph can observe that.
        """
        buffers = self.static_buffers[call.signature]
        if has_long_attention:
            buffers.sparse_key = None
        return buffers.sparse_key is None

    def invalidate_on_change(self, name: str, state: object) -> None:
        """Discard all graphs if `state` differs from the last one that was passed with `name`."""
        if (previous := self.tracked_states.get(name, state)) is not state and previous != state:
            self.clear()
            self.state_version += 1
            self.failure_reasons = {}
        self.tracked_states[name] = state

    def clear(self) -> None:
        """Discard all graphs. A memory pool is released only when its last graph is destroyed."""
        self._synchronize_streams()
        self.static_buffers, self.adapter_sets, self.capturers = {}, {}, {}

    @property
    def is_full_and_warmed_up(self) -> bool:
        """Whether a new call signature would discard the graphs of `s2fast.warmup`."""
        return MAX_SHAPES <= self._count_cold_signatures() < len(self.static_buffers)

    def _count_cold_signatures(self) -> int:
        return sum(not buffers.is_warmed_up for buffers in self.static_buffers.values())

    def _capture_missing_graphs(
        self, call: GraphCall, plans: Sequence[ExecutionPlan], is_warmup: bool
    ) -> tuple[AdapterGraphs, StaticBuffers]:
        """Return the cache entries for `call`, with a graph for each of `plans`."""
        if call.signature not in self.static_buffers:
            if self._count_cold_signatures() >= MAX_SHAPES and not is_warmup:
                self.clear()
            inputs = tree_map_only(Tensor, _allocate_buffer, call.graph_args)
            self.static_buffers[call.signature] = StaticBuffers(call.device, inputs, sparse_key=plans[0].is_sparse)
        if call.device not in self.capturers:
            self.capturers[call.device] = CUDAGraphCapturer(call.device)
        buffers = self.static_buffers[call.signature]
        buffers.is_warmed_up |= is_warmup
        self.capturers[call.device].wait_for_last_stream()
        try:
            adapter_graphs = self._get_adapter_graphs(call)
            for plan in plans:
                if (buffers, plan) not in adapter_graphs.graphs:
                    self._capture_graph(adapter_graphs, buffers, plan, call)
        except BaseException as error:
            self.clear()  # a memory pool that has lost its only graph cannot be captured into again
            if isinstance(error, CaptureFailedError) and not isinstance(error.__cause__, torch.OutOfMemoryError):
                failures = [*self.failure_reasons.items(), (call.adapters, str(error))]
                self.failure_reasons = dict(failures[-MAX_ADAPTER_SETS:])
            raise
        if len(self.adapter_sets) > MAX_ADAPTER_SETS:
            self._evict_oldest_adapter_set()
        return adapter_graphs, buffers

    def _capture_graph(
        self, adapter_graphs: AdapterGraphs, buffers: StaticBuffers, plan: ExecutionPlan, call: GraphCall
    ) -> None:
        """Add the graph of `plan` to `adapter_graphs`.

        The first plan for each `warmup_key` also runs eagerly on the call's arguments, and its replay must match that
        result. It is captured on zeros, so a graph that has frozen an input fails this self-check.
        """
        capturer = self.capturers[call.device]
        warmup_outputs: dict[Hashable, list[Tensor]] = vars(adapter_graphs.warmup_outputs)  # type: ignore[assignment]
        warmup_key = buffers, len(plan.masks), plan.subnetwork_chunk, plan.is_sparse
        expected = None
        self.capture_count += 1
        if warmup_key not in warmup_outputs:
            warm_up = partial(_warm_up_plan, buffers, call.transformer, plan, call.call_args)
            expected = _translate_errors(lambda: capturer.run_warmup(warm_up), torch.OutOfMemoryError)
            warmup_outputs[warmup_key] = [
                buffers.outputs.setdefault((index, output.shape, output.dtype), _allocate_buffer(output))
                for index, output in enumerate(expected)
            ]
            for buffer in _get_tensors(buffers.inputs):
                buffer.zero_()
        outputs = warmup_outputs[warmup_key]

        def execute_on_buffers() -> None:
            _copy_tensors(outputs, _execute_with_constants(buffers, call.transformer, plan, buffers.inputs))

        with call.scales.patch_layers(adapter_graphs.scale_buffer):
            graph = _translate_errors(lambda: capturer.capture_graph(execute_on_buffers), Exception)
            adapter_graphs.graphs[buffers, plan] = CapturedGraph(graph, outputs)
        if expected is not None and not outputs_match(_replay_graph(adapter_graphs, buffers, plan, call), expected):
            raise CaptureFailedError("a graph's result differed from the eager result in the self-check")

    def _get_adapter_graphs(self, call: GraphCall) -> AdapterGraphs:
        """Return the entry for the call's adapters, marked as the most recently used."""
        key = call.transformer.name, call.adapters
        if (adapter_graphs := self.adapter_sets.pop(key, None)) is None:
            with torch.inference_mode(False):
                scale_buffer = torch.zeros(len(call.scale_values), dtype=torch.float32, device=call.device)
            adapter_graphs = AdapterGraphs(scale_buffer)
        self.adapter_sets[key] = adapter_graphs
        return adapter_graphs

    def _evict_oldest_adapter_set(self) -> None:
        self._synchronize_streams()
        del self.adapter_sets[next(iter(self.adapter_sets))]
        devices = {buffers.device for entry in self.adapter_sets.values() for buffers, _ in entry.graphs}
        self.capturers = {device: capturer for device, capturer in self.capturers.items() if device in devices}

    def _synchronize_streams(self) -> None:
        for capturer in self.capturers.values():
            capturer.synchronize()


def _replay_graph(
    adapter_graphs: AdapterGraphs, buffers: StaticBuffers, plan: ExecutionPlan, call: GraphCall
) -> list[Tensor]:
    graph, outputs = adapter_graphs.graphs[buffers, plan]
    adapter_graphs.write_scales(call.scale_values)
    _copy_tensors(_get_tensors(buffers.inputs), _get_tensors(call.graph_args))
    with profile_range("graph replay"):
        graph.replay()
    if call.call_scale == 0:  # diffusers cannot divide by 0 after the pass, so it resets the adapters' weights to 1
        from diffusers.utils import unscale_lora_layers

        unscale_lora_layers(call.transformer.model, 0)
    return [output.clone() for output in outputs]


def _warm_up_plan(
    buffers: StaticBuffers, transformer: TransformerHandle, plan: ExecutionPlan, call_args: CallArgs
) -> list[Tensor]:
    if plan.masks and plan.subnetwork_chunk.chunk_count > 1:
        # An empty mask runs every block at the sub-network's batch size, because cuDNN cannot build a plan for a new
        # shape during the capture of another mask.
        all_blocks_plan = ExecutionPlan(((),), plan.cond_chunk, reuses_prefix=False)
        _execute_with_constants(buffers, transformer, all_blocks_plan, call_args)
    return _execute_with_constants(buffers, transformer, plan, call_args)


def _execute_with_constants(
    buffers: StaticBuffers, transformer: TransformerHandle, plan: ExecutionPlan, call_args: CallArgs
) -> list[Tensor]:
    has_constants = transformer.spec.host_constant_modules
    with buffers.host_constants.patch_transformer(transformer) if has_constants else nullcontext():
        return execute_plan(transformer, plan, call_args)


def _translate_errors[T](function: Callable[[], T], error_type: type[Exception]) -> T:
    """Return `function()`, and raise `CaptureFailedError` for an `error_type` that a retry would not fix."""
    try:
        return function()
    except CaptureInterruptedError:
        raise
    except error_type as error:
        raise CaptureFailedError(f"a capture failed ({error})") from error


def _allocate_buffer(template: Tensor) -> Tensor:
    with torch.inference_mode(False):  # a later call outside inference mode must be able to write to it
        return torch.zeros_like(template)


def _get_tensors(call_args: CallArgs) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(call_args) if isinstance(leaf, Tensor)]


def _copy_tensors(targets: list[Tensor], sources: list[Tensor]) -> None:
    for target, source in zip(targets, sources, strict=True):
        target.copy_(source)
