"""Avoids running a full pass again when an evaluation is repeated."""

from torch import Tensor

from s2fast.options import StepMasks
from s2fast.runtime.plan import ExecutionPlan
from s2fast.runtime.runner import DeferredUncond, Runner
from s2fast.runtime.transformer import TransformerHandle
from s2fast.utils.call_args import CallArgs


class PassRunner(Runner):
    """Wraps `runner`, and answers a call whose passes have all run already.

    Attributes:
        known_prediction: The full pass's result for the next call, from an earlier attempt at the evaluation.
        known_subs: By their masks, the results of sub-networks for the whole batch of that call.
        call_count: The number of calls of `run_plan` and `run_uncond`.
    """

    def __init__(self, runner: Runner) -> None:
        super().__init__(runner.recorder)
        self._runner = runner
        self.known_prediction: Tensor | None = None
        self.known_subs: dict[StepMasks, list[Tensor]] = {}
        self.call_count = 0

    def run_plan(self, transformer: TransformerHandle, plan: ExecutionPlan, call_args: CallArgs) -> list[Tensor]:
        self.call_count += 1
        if self.known_prediction is None or (plan.masks and plan.masks not in self.known_subs):
            return self._runner.run_plan(transformer, plan, call_args)
        self.recorder.add_plan_evaluations(plan, len(transformer.blocks))
        return [self.known_prediction, *map(plan.cond_chunk.slice_tensor, self.known_subs.get(plan.masks, ()))]

    def run_pair(
        self, transformer: TransformerHandle, plan: ExecutionPlan, call_args: CallArgs
    ) -> tuple[Tensor, DeferredUncond]:
        return self._runner.run_pair(transformer, plan, call_args)

    def run_uncond(self, transformer: TransformerHandle, call_args: CallArgs) -> Tensor:
        if self.known_prediction is not None:
            return super().run_uncond(transformer, call_args)
        self.call_count += 1
        return self._runner.run_uncond(transformer, call_args)
