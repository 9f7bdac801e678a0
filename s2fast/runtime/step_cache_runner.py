"""Runs a plan on a model that has another library's step cache.

cond and uncond use the cache as they would without S². If every block of cond has run, the sub-networks run with the
cache disabled, and the delta mean(subs) − cond is stored. If the cache has skipped blocks of cond, it is reused.
"""

from collections.abc import Hashable
from dataclasses import replace

from torch import Tensor

from s2fast.ops.combine import compute_subnetwork_delta
from s2fast.runtime.accounting import Rollback, RunRecorder
from s2fast.runtime.plan import ExecutionPlan, PrefixCache, execute_plan, run_forward
from s2fast.runtime.step_cache_hooks import StepCache
from s2fast.runtime.transformer import TransformerHandle
from s2fast.utils.call_args import FULL_BATCH, CallArgs, get_shape_key
from s2fast.utils.intercept import override_forwards


class StepCacheRunner:
    """Holds the deltas of one pipeline call, and counts the blocks that actually run.

    Attributes:
        deltas: The latest mean(subs) − cond for each transformer, cache context and input shape.
        last_guided_step: The index of the latest executed step whose plan had masks.
        last_computed_step: The index of the latest executed step at which sub-networks ran.
    """

    def __init__(self, recorder: RunRecorder, refresh_every: int) -> None:
        self.recorder, self.refresh_every = recorder, refresh_every
        self.deltas: dict[Hashable, Tensor] = {}
        self.last_guided_step = self.last_computed_step = -1

    def run_plan(
        self, transformer: TransformerHandle, cache: StepCache, plan: ExecutionPlan, call_args: CallArgs
    ) -> list[Tensor]:
        """Return what `execute_plan` does. If the cache skips blocks of cond, the only sub is cond plus the delta."""
        recorder, prefix, depth = self.recorder, PrefixCache(transformer), len(transformer.blocks)
        with cache.track_block_calls(transformer.forward_overrides) as flags:
            if plan.masks:
                full = prefix.run_full_pass(plan, call_args, allow_skipped_blocks=True)
            else:
                full = run_forward(transformer, call_args)
        full_count = plan.count_full_evaluations(sum(flags[block].was_called for block in transformer.blocks))
        recorder.add_block_evaluations(full_count, cfg_count=full_count)
        is_computed = all(flag.was_called for flag in flags.values())
        if not is_computed:
            recorder.record.add_approximation(
                f"{cache.name} skips blocks. At those steps, the last computed correction is reused."
            )
        if not plan.masks:
            return [full]

        # A longer gap means unguided steps, after which another sampling loop may have begun.
        if recorder.step_index - self.last_guided_step > self.refresh_every:
            self.deltas.clear()
        self.last_guided_step = recorder.step_index
        cond = plan.cond_chunk.slice_tensor(full)
        key = transformer.name, cache.context_name, cond.shape, get_shape_key(call_args)
        if is_computed:
            with cache.disable_cache(), override_forwards(transformer.forward_overrides):
                subs = prefix.run_subnetworks(plan, recorder)
            self._store_delta(key, compute_subnetwork_delta(cond, subs), plan, depth)
            return [full, *subs]

        if key not in self.deltas:  # the cache may skip blocks at every guided step, and S² would then never apply
            uncached_plan = replace(plan, cond_chunk=FULL_BATCH) if plan.uses_cond_chunk_only else plan
            with cache.disable_cache():
                uncached_full, *subs = execute_plan(transformer, uncached_plan, prefix.subnetwork_args, recorder)
            recorder.add_block_evaluations(depth)
            uncached_cond = uncached_plan.cond_chunk.slice_tensor(uncached_full)
            self._store_delta(key, compute_subnetwork_delta(uncached_cond, subs), plan, depth)
        elif self.last_computed_step != recorder.step_index:
            recorder.set_masks(())
        return [full, (cond + self.deltas[key]).to(cond.dtype)]

    def snapshot_state(self) -> Rollback:
        """Return a function that restores the current deltas and step indices."""
        deltas, step_indices = dict(self.deltas), (self.last_guided_step, self.last_computed_step)

        def rollback_state() -> None:
            self.deltas, (self.last_guided_step, self.last_computed_step) = dict(deltas), step_indices

        return rollback_state

    def _store_delta(self, key: Hashable, delta: Tensor, plan: ExecutionPlan, depth: int) -> None:
        self.deltas[key], self.last_computed_step = delta, self.recorder.step_index
        self.recorder.add_block_evaluations(plan.count_subnetwork_evaluations(depth))
        self.recorder.set_masks(plan.masks)
