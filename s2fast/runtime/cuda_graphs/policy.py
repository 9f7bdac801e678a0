"""Decides whether a plan runs as a CUDA graph. `cuda_graphs="auto"` counts calls, and never measures time."""

import warnings
from collections import Counter
from collections.abc import Hashable, Iterable
from dataclasses import replace

import torch
from torch import Tensor

from s2fast.errors import BackendError, S2FastWarning
from s2fast.options import ENGINE_BACKENDS, Options
from s2fast.run import Run
from s2fast.runtime.cuda_graphs import capture
from s2fast.runtime.cuda_graphs.cache import CaptureFailedError, CUDAGraphCache
from s2fast.runtime.cuda_graphs.guards import ModelState, UncapturableError, get_model_state
from s2fast.runtime.cuda_graphs.signature import GraphCall, describe_call
from s2fast.runtime.plan import ExecutionPlan
from s2fast.runtime.transformer import TransformerHandle
from s2fast.utils.call_args import CallArgs, get_latents

# Largest latents.numel() that cuda_graphs="auto" captures (an estimate). Above it, launch overhead is negligible and
# the graph memory pool takes memory that the VAE needs.
MAX_AUTO_GRAPH_NUMEL = 1 << 20
# The number of replays that save as much time as one capture costs (an estimate).
CAPTURE_COST = 8
# Captures that need no earlier replays: two mask pools of the default size.
FREE_CAPTURE_COUNT = 72
MAX_BALANCE = 4 * FREE_CAPTURE_COUNT * CAPTURE_COST
MAX_DEFERRED_GRAPHS = 4096  # graphs whose missed replays are counted; all counts are reset above it
# Eager runs before a graph is captured for a model with variable-length (ragged) inputs. It exceeds the 10 unguided
# steps of a default 50-step call, so a prompt length that occurs once captures nothing, and the unconditional pass is
# captured early in the first call.
MIN_RAGGED_RUN_COUNT = 12


class CaptureBudget:
    """Limits what captures cost to what replays have saved, plus a fixed allowance. The unit is one replay's saving.

    A graph that is never replayed only costs time, as when each request loads another LoRA or has a new size. A replay
    adds 1 to `balance`, up to `MAX_BALANCE`, and a capture subtracts `CAPTURE_COST`. A warm-up is not counted.

    A graph is captured once `balance` plus the replays that it has missed cover `CAPTURE_COST`. Until then its plan
    runs eagerly, and existing graphs are still replayed. Missed replays let a stable workload get its graphs when the
    balance is empty. They are not credited, so after a capture that is never replayed, the next graph has to miss
    `CAPTURE_COST` replays more.
    """

    def __init__(self) -> None:
        self.balance = FREE_CAPTURE_COUNT * CAPTURE_COST
        self.missed_replay_counts: Counter[Hashable] = Counter()

    def request_capture(self, graph_key: Hashable, min_missed_count: int = 0) -> bool:
        """Return whether to capture the graph now. If not, the caller runs it eagerly."""
        missed_count = self.missed_replay_counts[graph_key]
        if missed_count >= min_missed_count and self.balance + missed_count >= CAPTURE_COST:
            del self.missed_replay_counts[graph_key]
            return True
        if len(self.missed_replay_counts) >= MAX_DEFERRED_GRAPHS:
            self.missed_replay_counts.clear()
        self.missed_replay_counts[graph_key] += 1
        return False

    def record_captures(self, capture_count: int) -> None:
        self.balance -= capture_count * CAPTURE_COST

    def record_replay(self) -> None:
        self.balance = min(self.balance + 1, MAX_BALANCE)


class CUDAGraphPolicy:
    """Applies the `cuda_graphs` option to one pipeline call.

    Where a graph cannot be used, it adds the reason to `record`, or raises `BackendError` if `cuda_graphs` is True.

    Attributes:
        is_warmup: Whether captures are exempt from `budget` and from the cache's size limit.
        model_states: The state of each checked model by name, or None if the model runs eagerly.
        has_capture_failed: Whether a capture has failed. The rest of the call then runs eagerly.
    """

    def __init__(
        self, options: Options, graphs: CUDAGraphCache, budget: CaptureBudget, record: Run, is_warmup: bool
    ) -> None:
        self.options, self.graphs, self.budget, self.record, self.is_warmup = options, graphs, budget, record, is_warmup
        self.model_states: dict[str, ModelState | None] = {}
        self.has_capture_failed = False

    def invalidate_models(self) -> None:
        self.model_states.clear()

    def can_use_graphs(self, transformer: TransformerHandle) -> bool:
        """Return whether the model can be captured. If its state has changed, this also discards all graphs."""
        if self.options.cuda_graphs is False:
            return False
        if transformer.spec.eager_reason:
            self._fall_back_to_eager(UncapturableError(transformer.spec.eager_reason))
            return False
        if transformer.name not in self.model_states:
            model_state = None
            try:
                model_state = self._get_model_state(transformer)
            except UncapturableError as error:
                self._fall_back_to_eager(error)
            self.graphs.invalidate_on_change(transformer.name, model_state and model_state.base)
            self.model_states[transformer.name] = model_state
        return self.model_states[transformer.name] is not None and not self.has_capture_failed

    def replay_plan(
        self,
        transformer: TransformerHandle,
        plan: ExecutionPlan,
        call_args: CallArgs,
        extra_plans: Iterable[ExecutionPlan],
        is_sparse_step: bool,
    ) -> list[Tensor] | None:
        """Return the result of `execute_plan` from a graph, or None if the plan must run eagerly.

        It captures `plan` and `extra_plans` if they are new. `can_use_graphs(transformer)` must have returned True.
        """
        graphs, previous_count = self.graphs, self.graphs.capture_count
        try:
            call = describe_call(transformer, call_args, self.model_states[transformer.name])
            graphs.check_capturable(call)
            if graphs.get_sparse_key(call, is_sparse_step):
                plan, *extra_plans = (replace(x, is_sparse=True) for x in (plan, *extra_plans))
            if self.options.cuda_graphs == "auto":
                self._apply_auto_rules(call, plan)
            predictions = graphs.run_call(call, plan, extra_plans, self.is_warmup)
        except UncapturableError as error:
            # The forward of an unregistered model may well synchronize with the host, so its failure is expected.
            self._fall_back_to_eager(error, warn=transformer.spec.is_registered or transformer.spec.is_custom_model)
            return None
        finally:
            self.budget.record_captures(0 if self.is_warmup else graphs.capture_count - previous_count)
        if sparse := transformer.sparse_attention:
            sparse.has_long_attention = graphs.merge_long_attention(call, sparse.has_long_attention)
        self.record.cuda_graphs = True
        self.record.captures += graphs.capture_count - previous_count
        return predictions

    def _get_model_state(self, transformer: TransformerHandle) -> ModelState:
        """Raise `UncapturableError` if the model or the options rule out a capture."""
        device = next(transformer.model.parameters(), torch.empty(0)).device
        if device.type != capture.DEVICE_TYPE:
            raise UncapturableError(f"the weights are on {device.type}")
        if self.options.parallel:
            raise UncapturableError("with parallel='branches' the ranks exchange tensors in the middle of a pass")
        if transformer.step_cache is not None:
            raise UncapturableError(f"{transformer.step_cache.name} decides on the host which blocks run")
        # TensorRT needs an execution context for each graph, and sharing one could give incorrect results silently.
        if self.options.backend in ENGINE_BACKENDS:
            raise UncapturableError(f"backend={self.options.backend!r} runs its engines without capture")
        return get_model_state(transformer, device)

    def _apply_auto_rules(self, call: GraphCall, plan: ExecutionPlan) -> None:
        """Raise `UncapturableError` unless "auto" replays or captures the graph of `plan`."""
        if get_latents(call.call_args).numel() > MAX_AUTO_GRAPH_NUMEL:
            raise UncapturableError(
                f"the latents have over {MAX_AUTO_GRAPH_NUMEL:,} elements, so 'auto' saves the graphs' memory; "
                "cuda_graphs=True overrides that"
            )
        if self.is_warmup:
            return
        if self.graphs.has_graph(call, plan):
            self.budget.record_replay()
        else:
            self._request_capture(call, plan)

    def _request_capture(self, call: GraphCall, plan: ExecutionPlan) -> None:
        """Raise `UncapturableError` unless "auto" captures the missing graph of `plan` now."""
        graphs, buffers = self.graphs, self.graphs.static_buffers.get(call.signature)
        if buffers is None and graphs.is_full_and_warmed_up:
            raise UncapturableError("the graph cache is full, and clearing it would undo s2fast.warmup")
        must_repeat = call.transformer.spec.has_variable_length_inputs and not (buffers and buffers.is_warmed_up)
        # A failed capture discards all graphs, so a new prompt length would put those of the warm-up at risk.
        if must_repeat and any(other.is_warmed_up for other in graphs.static_buffers.values()):
            raise UncapturableError("each prompt length needs a graph, and s2fast.warmup has not seen this length")
        # A hash, so that the counts do not keep large keys alive. A collision can only make a capture happen earlier.
        graph_key = hash((graphs.state_version, call.signature, call.adapters, plan))
        if self.budget.request_capture(graph_key, MIN_RAGGED_RUN_COUNT if must_repeat else 0):
            return
        raise UncapturableError(
            f"each prompt length needs a graph, so 'auto' captures a pass only after {MIN_RAGGED_RUN_COUNT} eager runs"
            if must_repeat
            else "'auto' defers new captures until replays have repaid the earlier ones; s2fast.warmup overrides that"
        )

    def _fall_back_to_eager(self, error: UncapturableError, warn: bool = True) -> None:
        if self.options.cuda_graphs is True:
            raise BackendError(f"cuda_graphs=True is not supported: {error}. Use cuda_graphs='auto'.") from error
        self.record.add_note(message := f"CUDA graphs are off: {error}.")
        if isinstance(error, CaptureFailedError):
            self.has_capture_failed = True
            if warn:
                warnings.warn(message, S2FastWarning, stacklevel=2)
