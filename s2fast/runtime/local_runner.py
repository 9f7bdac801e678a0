"""The runner of a single process. It validates a plan, optimizes the model, and runs the plan or replays its graph."""

from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Self

import torch
from torch import Tensor, nn

from s2fast.layers.sparse_attention import is_sparse_step
from s2fast.options import Options
from s2fast.runtime.accounting import Rollback
from s2fast.runtime.cuda_graphs.policy import CUDAGraphPolicy
from s2fast.runtime.optimization import TransformerOptimizer
from s2fast.runtime.plan import ExecutionPlan, execute_plan, get_rng_states, set_rng_states
from s2fast.runtime.runner import Runner
from s2fast.runtime.state import RuntimeState
from s2fast.runtime.state_monitor import StateMonitor
from s2fast.runtime.step_cache_hooks import StepCache
from s2fast.runtime.step_cache_runner import StepCacheRunner
from s2fast.runtime.transformer import TransformerHandle
from s2fast.utils.call_args import FULL_BATCH, CallArgs, get_latents
from s2fast.utils.patching import Patch


class LocalRunner(Runner):
    """Runs the plans of one pipeline call. As a context manager, it calls `finish_run` on exit.

    Attributes:
        options: By default those of `state`, which can serve several presets.
        is_internal_run: Whether the call is a warm-up or a calibration. Such a call is not logged, bypasses a step
            cache, and captures graphs regardless of the capture budget.
        last_plan: The most recently executed plan, as it was after validation.
    """

    def __init__(self, state: RuntimeState, is_internal_run: bool = False, options: Options | None = None) -> None:
        super().__init__()
        self.state, self.options, self.is_internal_run = state, options or state.options, is_internal_run
        self.optimizer = TransformerOptimizer(state, self.record)
        self.graph_policy = CUDAGraphPolicy(
            state.options, state.graphs, state.capture_budget, self.record, is_internal_run
        )
        self.step_cache_runner = StepCacheRunner(self.recorder, self.options.refresh_every)
        self.state_monitor = StateMonitor(state, self.recorder)
        self.is_sparse_step, self.last_plan = False, ExecutionPlan()
        if state.spec_cache.has_too_many_output_specs:
            state.spec_cache.clear_output_specs()
            state.graphs.clear()  # a replay needs the spec of its output
        self.invalidate_models()  # clears the engine cache if earlier calls have filled it

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_class: object, error: BaseException | None, traceback: object) -> None:
        self.finish_run(error)

    def begin_step(self, step_index: int, step_count: int) -> None:
        self.state_monitor.schedule_length = step_count
        self.is_sparse_step = self.state.sparse_attention is not None and is_sparse_step(step_index, step_count)

    def run_plan(self, transformer: TransformerHandle, plan: ExecutionPlan, call_args: CallArgs) -> list[Tensor]:
        return self._run_plan(transformer, plan, call_args)

    def snapshot_state(self) -> Rollback:
        rollback_record, rollback_step_cache = super().snapshot_state(), self.step_cache_runner.snapshot_state()

        def rollback_state() -> None:
            rollback_record()
            rollback_step_cache()

        return rollback_state

    def invalidate_models(self) -> None:
        self.optimizer.invalidate_models()
        self.graph_policy.invalidate_models()

    def optimize_auxiliary_models(self, models: Iterable[nn.Module]) -> Patch:
        return self.optimizer.optimize_auxiliary_models(models)

    def finish_run(self, error: BaseException | None = None) -> None:
        """Wait for the device, then record the duration and log the run, unless it has failed with `error`."""
        if error is None and not self.is_internal_run:
            if (device := self.optimizer.device).type != "cpu":
                torch.accelerator.current_stream(device).synchronize()
                self.recorder.update_peak_memory(device)
            self.state_monitor.finish_call()
            self.recorder.update_duration()
            self.record.log_summary()

    def _run_plan(
        self,
        transformer: TransformerHandle,
        plan: ExecutionPlan,
        call_args: CallArgs,
        extra_plans: Iterable[ExecutionPlan] = (),
    ) -> list[Tensor]:
        """As `run_plan`. If graphs are in use, it also captures those of `extra_plans`."""
        if transformer.has_custom_code:
            return self._run_with_custom_code(transformer, plan, call_args, extra_plans)
        return self._execute_plan(transformer, plan, call_args, extra_plans)

    def _run_with_custom_code(
        self,
        transformer: TransformerHandle,
        plan: ExecutionPlan,
        call_args: CallArgs,
        extra_plans: Iterable[ExecutionPlan],
    ) -> list[Tensor]:
        """Execute `plan`, and execute it again if its passes show that a shortcut was invalid."""
        original_args, rollback_state = transformer.spec.copy_args(call_args), self.snapshot_state()
        monitor, execute = self.state_monitor, partial(self._execute_uncached, transformer)
        device, has_cache = get_latents(call_args).device, transformer.step_cache is not None
        plan_key, rng_states = monitor.get_plan_key(transformer), get_rng_states(device)

        def execute_again() -> list[Tensor]:
            rollback_state()
            set_rng_states(device, rng_states)  # a later call does not repeat the plan, and must draw the same numbers
            return self._execute_plan(transformer, plan, transformer.spec.copy_args(original_args))

        with monitor.track_plan(transformer, plan, original_args, execute):
            try:
                predictions = self._execute_plan(transformer, plan, call_args, extra_plans)
            except (RuntimeError, LookupError, ValueError) as error:
                # A passive hook may expect both branches in the batch.
                uses_whole_batch = not plan.masks or self.last_plan.subnetwork_chunk == FULL_BATCH
                if uses_whole_batch or has_cache or isinstance(error, torch.OutOfMemoryError):
                    raise
                monitor.activate_hooks(transformer)
                predictions = execute_again()
        if not all(map(torch.equal, rng_states, get_rng_states(device))):  # each pass must draw its own numbers
            monitor.disable_prefix_reuse(transformer)
        used_plan = self.last_plan
        is_comparable = not (has_cache or self.record.cuda_graphs)
        monitor.check_plan(transformer, used_plan, original_args, execute, predictions if is_comparable else None)
        has_new_findings = plan_key != monitor.get_plan_key(transformer) or not monitor.allows_prefix_reuse(transformer)
        if has_new_findings and self._validate_plan(transformer, plan, original_args) != used_plan:
            with self._monitor_state(transformer, plan, original_args):
                return execute_again()
        return predictions

    @contextmanager
    def _monitor_state(
        self, transformer: TransformerHandle, plan: ExecutionPlan, call_args: CallArgs
    ) -> Iterator[None]:
        """Raise `StatefulModelError` on exit if the enclosed passes write state on which the model's output depends."""
        if not transformer.has_custom_code:
            yield
            return
        original_args, execute = transformer.spec.copy_args(call_args), partial(self._execute_uncached, transformer)
        with self.state_monitor.track_plan(transformer, plan, original_args, execute):
            yield
        self.state_monitor.check_plan(
            transformer, self._validate_plan(transformer, plan, original_args), original_args, execute
        )

    def _execute_plan(
        self,
        transformer: TransformerHandle,
        plan: ExecutionPlan,
        call_args: CallArgs,
        extra_plans: Iterable[ExecutionPlan] = (),
    ) -> list[Tensor]:
        if transformer.step_cache is not None:
            return self._run_with_step_cache(transformer, transformer.step_cache, plan, call_args)
        predictions = self.state.plan_validator.validate_new_masks(transformer, plan.masks, call_args)
        self.last_plan = plan = self._validate_plan(transformer, plan, call_args)
        self.recorder.add_plan_evaluations(plan, len(transformer.blocks))
        if predictions is not None:
            return predictions

        # Samples with different schedules join their masks, in too many combinations to capture.
        uses_graphs = self.graph_policy.can_use_graphs(transformer) and len(plan.masks) <= self.options.masks_per_step
        optimized = self.optimizer.optimize_transformer(transformer, call_args)
        extra_plans = [self._validate_plan(transformer, x, call_args) for x in extra_plans] if uses_graphs else ()
        with self._track_attention():
            if uses_graphs:
                predictions = self.graph_policy.replay_plan(
                    optimized, plan, call_args, extra_plans, self.is_sparse_step
                )
            if predictions is None:
                predictions = execute_plan(optimized, plan, call_args, self.recorder)
        self.optimizer.check_engine_outputs(predictions, lambda: execute_plan(transformer, plan, call_args))
        return predictions

    def _run_with_step_cache(
        self, transformer: TransformerHandle, cache: StepCache, plan: ExecutionPlan, call_args: CallArgs
    ) -> list[Tensor]:
        self.graph_policy.can_use_graphs(transformer)  # records why graphs are off, or raises
        with cache.disable_cache():
            if self.is_internal_run:  # its passes are not the sequence of steps that the cache expects
                return self._execute_plan(replace(transformer, step_cache=None), plan, call_args)
            self.state.plan_validator.validate_new_masks(transformer, plan.masks, call_args)
            plan = self._validate_plan(transformer, plan, call_args)
            optimized = self.optimizer.optimize_transformer(transformer, call_args)
        self.last_plan = plan
        with self._track_attention():
            return self.step_cache_runner.run_plan(optimized, cache, plan, call_args)

    def _validate_plan(
        self, transformer: TransformerHandle, plan: ExecutionPlan, call_args: CallArgs, always: bool = False
    ) -> ExecutionPlan:
        """Return `PlanValidator.validate_plan`'s result. A plan without masks is validated only if `always` is true."""
        if not (plan.masks or always):
            return plan
        code_key = None
        if transformer.has_custom_code:
            if transformer.step_cache is not None:
                return self._disable_shortcuts(plan, "a step cache")
            code_key = self.state_monitor.get_plan_key(transformer)
            if not self.state_monitor.allows_prefix_reuse(transformer):
                plan = replace(plan, reuses_prefix=False)
        return self.state.plan_validator.validate_plan(
            transformer, plan, call_args, self.optimizer.optimize_transformer, self.record, code_key
        )

    def _disable_shortcuts(self, plan: ExecutionPlan, feature: str) -> ExecutionPlan:
        """Return `plan` for custom code whose passes cannot be repeated if a shortcut turns out to be invalid."""
        self.record.add_note(f"With custom code and {feature}, sub-networks run from block 0 on the whole batch.")
        return replace(plan, reuses_prefix=False, uses_cond_chunk_only=plan.cond_chunk == FULL_BATCH)

    def _execute_uncached(
        self, transformer: TransformerHandle, plan: ExecutionPlan, call_args: CallArgs
    ) -> list[Tensor]:
        """Return the result of `execute_plan`, without graphs, a known step cache or accounting."""
        cache = transformer.step_cache
        with cache.disable_cache() if cache else nullcontext(), self._track_attention():
            return execute_plan(self.optimizer.optimize_transformer(transformer, call_args), plan, call_args)

    def _track_attention(self) -> AbstractContextManager[None]:
        """Return the context in which attention may be sparse. Validation passes run outside it, and are dense."""
        if (sparse := self.state.sparse_attention) is None:
            return nullcontext()
        return sparse.track_call(self.is_sparse_step, self.record)
