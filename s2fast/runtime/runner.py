"""The interface through which a `GuidanceSession` runs the transformer."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping

from torch import Tensor

from s2fast.runtime.accounting import Rollback, RunRecorder
from s2fast.runtime.plan import ExecutionPlan
from s2fast.runtime.transformer import TransformerHandle
from s2fast.utils.call_args import CallArgs

# (transformer, arguments of the unconditional call, the tensor that the loop holds for cond) -> [uncond, *subs]
type DeferredUncond = Callable[[TransformerHandle, CallArgs, Tensor], list[Tensor]]


class Runner(ABC):
    """Runs the passes of one pipeline call, and counts them in `recorder`.

    A runner that wraps another one passes that runner's `recorder`.
    """

    def __init__(self, recorder: RunRecorder | None = None) -> None:
        self.recorder = recorder or RunRecorder()
        self.record = self.recorder.record

    @abstractmethod
    def run_plan(self, transformer: TransformerHandle, plan: ExecutionPlan, call_args: CallArgs) -> list[Tensor]:
        """Return the full pass's prediction, then each mask's prediction for the conditional chunk of the batch.

        Later calls do not overwrite the returned tensors.
        """

    def run_pair(
        self, transformer: TransformerHandle, plan: ExecutionPlan, call_args: CallArgs
    ) -> tuple[Tensor, DeferredUncond]:
        """Return cond and the function that runs uncond, for a loop that makes two transformer calls in a step.

        cond may be a placeholder, which that function fills in.
        """
        cond, *subs = self.run_plan(transformer, plan, call_args)
        return cond, lambda transformer, uncond_args, _: [self.run_uncond(transformer, uncond_args), *subs]

    def run_uncond(self, transformer: TransformerHandle, call_args: CallArgs) -> Tensor:
        """Return the prediction of a call whose batch has no conditional chunk."""
        return self.run_plan(transformer, ExecutionPlan(), call_args)[0]

    def snapshot_state(self) -> Rollback:
        """Return a function that undoes the accounting of later passes, as is needed when cond was misidentified."""
        return self.recorder.snapshot_state()

    def begin_step(self, step_index: int, step_count: int) -> None:  # noqa: B027
        """Set the position of the next passes in the whole schedule."""

    def set_used_output_mask(self, used_output_mask: Tensor) -> None:  # noqa: B027
        """Store a boolean mask over dim 1 of the prediction that is true where the value reaches `scheduler.step`."""

    def invalidate_models(self) -> None:  # noqa: B027
        """Discard all that was derived from the models, because user code may now change or free them."""

    def check_ranks_match(self, values: Mapping[str, object]) -> None:  # noqa: B027
        """Raise `BackendError` unless `values` are the same on all ranks."""
