"""The runner of `parallel="branches"`. Every rank runs the same sampling loop, and gets the same result."""

from collections.abc import Hashable, Mapping
from contextlib import suppress
from dataclasses import asdict

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from s2fast.errors import BackendError
from s2fast.options import Options, StepMasks
from s2fast.parallel.branches import RankWorker
from s2fast.parallel.ranks import (
    FAILURE_KEY,
    BranchProcessGroup,
    check_ranks_match,
    compute_fingerprint,
    compute_model_fingerprint,
)
from s2fast.runtime.local_runner import LocalRunner
from s2fast.runtime.plan import ExecutionPlan, run_forward
from s2fast.runtime.runner import DeferredUncond
from s2fast.runtime.state import RuntimeState
from s2fast.runtime.transformer import TransformerHandle
from s2fast.utils.call_args import BatchChunk, CallArgs, copy_containers, get_shape_key
from s2fast.utils.intercept import override_forwards


def create_runner(state: RuntimeState, options: Options | None = None) -> LocalRunner:
    """Return the runner for one pipeline call with `options`, by default `state.options`."""
    return BranchParallelRunner(state, options) if state.options.parallel else LocalRunner(state, options=options)


class BranchParallelRunner(LocalRunner):
    """Runs this rank's part of each plan, and exchanges the predictions with the other ranks.

    Attributes:
        groups: The process group of each transformer, by name.
        placeholders: A NaN tensor in the prediction's shape, for each transformer and input shape.
        custom_code_names: The transformers that have had custom code on any rank. All ranks need the same plan.
        is_synchronized: Whether the other ranks' next collective is `check_ranks_match`. It is false during every
            exchange, and stays false if the exchange raises.
    """

    def __init__(self, state: RuntimeState, options: Options | None = None) -> None:
        super().__init__(state, options=options)
        self.groups: dict[str, BranchProcessGroup] = {}
        self.placeholders: dict[Hashable, Tensor] = {}
        self.custom_code_names: set[str] = set()
        self.is_synchronized = True

    def run_plan(self, transformer: TransformerHandle, plan: ExecutionPlan, call_args: CallArgs) -> list[Tensor]:
        self._validate_call(transformer, plan, call_args)
        cond_chunk = plan.cond_chunk
        can_split_batch = (
            cond_chunk.chunk_count == 2
            and self._validate_plan(transformer, plan, call_args, always=True).uses_cond_chunk_only
        )
        if not can_split_batch:
            full, *subs = self._run_on_ranks(transformer, plan.masks, call_args, uncond_args=None)
            return [full, *map(cond_chunk.slice_tensor, subs)]
        cond_args, uncond_args = (
            cond_chunk.slice_args(call_args),
            BatchChunk(1 - cond_chunk.index, 2).slice_args(call_args),
        )
        cond, uncond, *subs = self._run_on_ranks(transformer, plan.masks, cond_args, uncond_args)
        return [torch.cat([uncond, cond] if cond_chunk.index else [cond, uncond]), *subs]

    def run_pair(
        self, transformer: TransformerHandle, plan: ExecutionPlan, call_args: CallArgs
    ) -> tuple[Tensor, DeferredUncond]:
        """The passes can start only when the arguments of both calls are known. Until then, cond is NaN."""
        cond_args = copy_containers(call_args)  # the loop may reuse its dicts for the second call
        self._validate_call(transformer, plan, cond_args)

        def run_both_branches(
            transformer: TransformerHandle, uncond_args: CallArgs, cond_buffer: Tensor
        ) -> list[Tensor]:
            self._validate_call(transformer, ExecutionPlan(), uncond_args)
            cond, uncond, *subs = self._run_on_ranks(transformer, plan.masks, cond_args, uncond_args)
            cond_buffer.copy_(cond)
            return [uncond, *subs]

        return self._get_placeholder(transformer, cond_args), run_both_branches

    def check_ranks_match(self, values: Mapping[str, object]) -> None:
        self.is_synchronized = False
        check_ranks_match(values)
        self.is_synchronized = True

    def finish_run(self, error: BaseException | None = None) -> None:
        """Notify the other ranks, which would otherwise wait for this one until the timeout."""
        if self.is_synchronized and error is None:
            self.check_ranks_match({"the step": "past the last"})
        elif self.is_synchronized:
            with suppress(BackendError):
                self.check_ranks_match({FAILURE_KEY: repr(error)})
        super().finish_run(error)

    def _validate_plan(
        self, transformer: TransformerHandle, plan: ExecutionPlan, call_args: CallArgs, always: bool = False
    ) -> ExecutionPlan:
        if transformer.name in self.custom_code_names:
            return self._disable_shortcuts(plan, "parallel='branches'")
        return super()._validate_plan(transformer, plan, call_args, always)

    def _run_on_ranks(
        self, transformer: TransformerHandle, masks: StepMasks, cond_args: CallArgs, uncond_args: CallArgs | None
    ) -> list[Tensor]:
        """Return the result of `RankWorker.run_step`."""
        placeholder = self._get_placeholder(transformer, cond_args)
        worker = self._create_worker(transformer, cond_args)
        with self._monitor_state(transformer, ExecutionPlan(masks), cond_args):
            self.is_synchronized = False
            with override_forwards(worker.transformer.forward_overrides), self._track_attention():
                predictions = worker.run_step(uncond_args, masks, placeholder)
            self.is_synchronized = True
        self.recorder.add_block_evaluations(cfg_count=len(transformer.blocks) * (1 if uncond_args is None else 2))
        self.optimizer.check_engine_outputs(predictions, lambda: [run_forward(transformer, cond_args)])
        return predictions

    def _get_placeholder(self, transformer: TransformerHandle, cond_args: CallArgs) -> Tensor:
        if (key := (transformer.name, get_shape_key(cond_args))) not in self.placeholders:
            worker = self._create_worker(transformer, cond_args)
            with override_forwards(worker.transformer.forward_overrides):
                self.placeholders[key] = worker.make_placeholder()
        return self.placeholders[key]

    def _create_worker(self, transformer: TransformerHandle, cond_args: CallArgs) -> RankWorker:
        is_unvalidated = transformer.spec.is_custom_model and not self.state.plan_validator.validated_call_count
        can_resume = (
            not is_unvalidated
            and self._validate_plan(transformer, ExecutionPlan(), cond_args, always=True).reuses_prefix
        )
        optimized = self.optimizer.optimize_transformer(transformer, cond_args)
        return RankWorker(self.groups[transformer.name], optimized, cond_args, can_resume, self.recorder)

    def _validate_call(self, transformer: TransformerHandle, plan: ExecutionPlan, call_args: CallArgs) -> None:
        """Raise `BackendError` unless all ranks can run this same call. A model's first call creates its group."""
        validator, leaves = self.state.plan_validator, tree_leaves(call_args)
        self.graph_policy.can_use_graphs(transformer)  # records why graphs are off, or raises
        validator.validate_new_masks(transformer, plan.masks, call_args, checks_all_starts=True)
        if reason := transformer.spec.eager_reason:
            raise BackendError(f"parallel='branches' is not supported: {reason}. Leave it out.")
        if torch.is_grad_enabled() and any(isinstance(x, Tensor) and x.requires_grad for x in leaves):
            raise BackendError(
                "parallel='branches' is not supported: an argument has requires_grad=True, and gradients do not "
                "propagate between ranks. Leave it out."
            )
        values = {
            "the step": self.recorder.step_count,
            **asdict(self.options),
            "s2_scale": self.record.s2_scale,
            "s2_seed": self.record.s2_seed,
            "the masks": plan.masks,
            "whether the prefix can be shared": validator.custom_model_reuses_prefix,
            "the sizes or the scalar arguments": [
                x.shape if isinstance(x, Tensor) else x for x in leaves if isinstance(x, Tensor | int | float)
            ],
            "the latents, the timestep or the prompt": compute_fingerprint(leaves),
        }
        is_first_call = transformer.name not in self.groups
        if is_first_call:
            values |= compute_model_fingerprint(transformer.model)
        self.is_synchronized = False
        if check_ranks_match(values, flag=transformer.has_custom_code):
            self.custom_code_names.add(transformer.name)
        if is_first_call:
            self.groups[transformer.name] = BranchProcessGroup(transformer.model)
        self.is_synchronized = True
