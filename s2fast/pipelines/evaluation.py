"""Runs the transformer calls that lead to one update of the latents, and adds the correction to their predictions."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from s2fast.guidance.session import GuidanceSession, StepPosition
from s2fast.layers.sparse_attention import is_sparse_step
from s2fast.ops.self_check import BATCH_TOLERANCE, outputs_match
from s2fast.pipelines.branch_detection import (
    BranchAnalysis,
    BranchDetectionError,
    BranchLayout,
    compute_cfg_effect,
    trim_to_common_suffix,
)
from s2fast.pipelines.lineage import SUM_OP_NAMES
from s2fast.pipelines.recorded_call import RecordedCall, read_timestep
from s2fast.pipelines.scheduler import get_prediction_argument
from s2fast.pipelines.stale_tensors import StaleTracer
from s2fast.pipelines.tape import Tape, UntracedBranch
from s2fast.runtime.local_runner import LocalRunner
from s2fast.runtime.transformer import TransformerHandle
from s2fast.utils.call_args import CallArgs, get_control_flow_key, get_leaves
from s2fast.utils.traced_tensor import TracedTensor


class StepEvaluation:
    """Owns the calls, the predictions and the tape of one evaluation.

    The actual `position` and `layout` are known only once the loop has summed the predictions. The calls run with the
    predicted ones, and `resolve_predictions` runs the missing passes if those were wrong.

    Args:
        stale_tracer: None if the loop runs no user code.

    Attributes:
        calls: They are freed once no call can need another pass.
        outputs: The tensors by which the branches were detected: the scheduler's inputs, or the next latents.
        input_tensors: With user code, the tensor arguments of the calls. They include the latents of each modality.
        is_rerunning: Whether `resolve_predictions` is running the transformer.
        is_layout_detected: False while `layout` is only predicted. It stays false if no branch has a weight.
    """

    def __init__(
        self,
        session: GuidanceSession,
        runner: LocalRunner,
        position: StepPosition,
        layout: BranchLayout,
        stale_tracer: StaleTracer | None,
    ) -> None:
        self.session, self.layout = session, layout
        self.rollback_session = session.snapshot_state()
        self.is_finalized = self.is_rerunning = self.is_layout_detected = False
        self.tape = Tape(stale_tracer)
        self.calls: list[RecordedCall] = []
        self.outputs: list[TracedTensor] = []
        self.input_tensors: list[Tensor] = []
        self._runner, self.position, self._has_user_code = runner, position, stale_tracer is not None
        self._predictions: list[Tensor] = []  # uncorrected, for each call
        self._corrections: dict[int, Tensor] = {}  # by the index of cond's call
        self._has_begun = False  # whether the session has begun an evaluation for these calls
        self._cond_index: int | None = None  # of the call that has run as cond in the session's current evaluation
        self._unpacking_op_count = 0  # operations on the tape that are from `unpack_output`, not from the loop
        self.has_leaked_between_calls = self._has_new_weights = False

    def run_transformer(self, transformer: TransformerHandle, call_args: CallArgs, has_new_weights: bool) -> Any:
        """Return the transformer's output, with its prediction as a new leaf of the tape.

        `has_new_weights` shows that the loop writes to the parameters. Neither this call nor a later one of the
        evaluation can then be repeated, so their sub-networks run at once, in case one is cond's.
        """
        session, tape, index = self.session, self.tape, len(self.calls)
        self._has_new_weights |= has_new_weights
        self.has_leaked_between_calls |= tape.has_leaked
        if session.is_uncond_pending and not self._can_complete_pair(transformer):
            self._rerun_calls(range(index), session, self.position)
        self.calls.append(call := RecordedCall(transformer, call_args, self._has_user_code))
        if self._has_user_code:
            arguments = (*call.call_args[0], *call.call_args[1].values())
            self.input_tensors += [x for x in arguments if isinstance(x, Tensor)]
        correction_count, was_uncond_pending = len(self._corrections), session.is_uncond_pending
        pass_count, is_paired = session.passes.call_count, self._is_paired(index)
        self._predictions.append(prediction := self._run_branch(index, transformer, call_args, is_paired))
        if session.passes.call_count > pass_count or not (session.is_forecasting or is_paired):
            call.computed_prediction = prediction
        if was_uncond_pending and not session.is_forecasting:
            self.calls[index - 1].computed_prediction = self._predictions[index - 1]
        if self._has_new_weights and not (transformer.step_cache or session.options.parallel or session.is_forecasting):
            call.speculative_subs = session.run_speculative_subs(
                transformer, transformer.spec.copy_args(call.call_args)
            )
        leaf = tape.add_leaf(*self._make_leaf_values(index))
        needs_replay = self._has_user_code and tape.set_cfg_off(self.layout.is_cfg_off(index + 1))
        if needs_replay or (index and (len(self._corrections) > correction_count or was_uncond_pending)):
            self._replay_tape()  # the earlier leaves were added before the correction, or a paired cond, had its value
        op_count = len(tape.operations)
        output = transformer.spec.output_packer.unpack_output(leaf, call.call_args, prediction)
        self._unpacking_op_count += len(tape.operations) - op_count
        return output

    def resolve_predictions(self, analysis: BranchAnalysis, position: StepPosition, session: GuidanceSession) -> None:
        """Give the traced tensors their values for the actual layout, `position` and `session`.

        Raises:
            BranchDetectionError: cond has to run again, and the model's state at its call cannot be restored.
        """
        used_indices, self.is_layout_detected = analysis.layout.used_call_indices, analysis.single_branch_mask != -1
        if self._check_layout_mismatch(analysis.layout) or position != self.position or session is not self.session:
            self.layout = analysis.layout
            self._rerun_calls(used_indices, session, position)
        single_branch_mask = 0 if self.tape.untraced_branches else analysis.single_branch_mask
        self.tape.branch_masks = sum(1 << index for index in used_indices), single_branch_mask
        is_cfg_off = self._has_user_code and analysis.layout.is_cfg_off() and not self.tape.untraced_branches
        if self.tape.set_cfg_off(is_cfg_off) | self.tape.mark_branch_sums(self.outputs):
            self._replay_tape()

    def set_untraced_branches(self, branches: dict[int, UntracedBranch]) -> None:
        if branches != self.tape.untraced_branches:
            self.tape.untraced_branches = branches
            self._replay_tape()

    def close_tape(self, latents: TracedTensor | None = None) -> None:
        self.outputs = []
        self.tape.close(latents)

    def find_scheduler_input(self, scheduler_args: CallArgs) -> TracedTensor | None:
        """Return the argument of `scheduler.step` that was computed from the predictions."""
        arguments = map(
            self.tape.trace_buffer_view, (get_prediction_argument(scheduler_args), *get_leaves(scheduler_args))
        )
        return next(filter(self.tape.owns_tensor, arguments), None)

    def find_updated_latents(self) -> list[TracedTensor]:
        """Return the results of a loop that does not call `scheduler.step`: the sums that no later sum depends on.

        Without any sum, they are the predictions themselves.
        """
        sums: dict[int, TracedTensor] = {}
        last_sums: dict[int, frozenset[int]] = {}  # by node index, the nearest sums that the node depends on
        for entry in self.tape.operations:
            inputs = frozenset().union(*(last_sums.get(x.metadata.root.index, ()) for x in entry.op.operands))
            target = entry.op.target
            is_sum = entry.op.name in SUM_OP_NAMES or (target is not None and target.metadata.buffer is not None)
            is_partial = entry.lineage.is_difference and not entry.lineage.has_offset
            if is_sum and entry.outputs[0].value.ndim > 1 and not is_partial:
                output = self.tape.get_storage(entry.outputs[0])
                sums = {index: x for index, x in sums.items() if index not in inputs} | {output.metadata.index: output}
                inputs = frozenset((output.metadata.index,))
            last_sums.update((x.metadata.root.index, inputs) for x in entry.outputs)
        outputs = list(sums.values())
        # A preview or a cache of a part of the sum is not a result.
        for is_preferred in (lambda x: x.is_branch_sum, lambda x: x.has_offset):
            outputs = _remove_alternatives(outputs, is_preferred)
        return outputs or self.tape.leaves

    def read_timestep(self) -> float | None:
        """Return the timestep of the calls. Raise if the loop's update has escaped the tape and joined two steps."""
        calls = self.calls if self.has_leaked_between_calls else self.calls[:1]
        timestep, *others = {read_timestep(call.transformer, call.call_args) for call in calls}
        if others:
            raise BranchDetectionError("updates its latents in an array or a module, where they cannot be traced")
        return timestep

    @property
    def has_used_predictions(self) -> bool:
        """False if the loop has ignored the outputs, as it does those of a call that only fills a cache."""
        return len(self.tape.operations) != self._unpacking_op_count or self.tape.has_leaked

    def get_scheduler_input(self, scheduler_args: CallArgs) -> tuple[Tensor, Tensor] | None:
        """Return the scheduler's traced argument without and with the correction, or None if it has none."""
        traced = self.find_scheduler_input(scheduler_args)
        return None if traced is None else (traced.metadata.uncorrected, traced.value)

    def measure_cfg_effect(self, analysis: BranchAnalysis, scheduler_args: CallArgs) -> tuple[str, float] | None:
        """Return the transformer's name and `compute_cfg_effect`, or None if the step has no masks or is untraced."""
        if not self.session.has_masks or (traced := self.find_scheduler_input(scheduler_args)) is None:
            return None
        name = self.calls[next(filter(None, analysis.layout.conds)).call_index].transformer.name
        return name, compute_cfg_effect(self.tape, [traced], analysis.layout, self._predictions)

    def _is_paired(self, call_index: int) -> bool:
        return bool(self.session.options.parallel) and self.layout.has_separate_uncond_call(call_index)

    def _can_complete_pair(self, transformer: TransformerHandle) -> bool:
        """A paired cond runs during the next call, and thus on that call's model."""
        return self.calls[-1].transformer.model is transformer.model and not self.calls[-1].has_model_changed

    def _run_branch(
        self, call_index: int, transformer: TransformerHandle, call_args: CallArgs, is_paired: bool = False
    ) -> Tensor:
        """Run a call as cond or as uncond, according to the layout, and return its uncorrected prediction.

        Each cond has its own evaluation in the session. Any other call belongs to the current one.
        """
        session, cond = self.session, self.layout.get_cond(call_index)
        is_cond = cond is not None and cond.call_index == call_index
        if not self._has_begun or (is_cond and self._cond_index is not None):
            chunk = cond.chunk if cond and is_cond else self.layout.chunk
            session.begin_evaluation(transformer, call_args, self.position, chunk, get_control_flow_key(call_args))
            self._has_begun = True
        if is_cond:
            self._cond_index, prediction = (
                call_index,
                session.run_cond(transformer, call_args, is_paired, is_predicted=True),
            )
        else:
            prediction = session.run_uncond(transformer, call_args)
        if (branches := session.pop_predictions()) and branches.subs and self._cond_index is not None:
            self._corrections[self._cond_index] = session.compute_correction(branches)
        return prediction

    def _make_leaf_values(self, call_index: int) -> tuple[Tensor, Tensor | None]:
        """Return the call's prediction, and a copy with its window's correction added to each of its branches.

        The copy is None without a correction, or if the shapes do not match, as they may in a mispredicted layout.
        """
        prediction, cond = self._predictions[call_index], self.layout.get_cond(call_index)
        correction = self._corrections.get(cond.call_index) if cond else None
        if correction is None or len(prediction) % len(correction) or not trim_to_common_suffix(prediction, correction):
            return prediction, None
        corrected = prediction.to(correction, copy=True)
        suffix, correction = trim_to_common_suffix(corrected, correction)  # type: ignore[misc]
        suffix.unflatten(0, (-1, len(correction))).add_(correction)
        return prediction, corrected

    def _replay_tape(self) -> None:
        self.tape.replay_with_leaves({index: self._make_leaf_values(index) for index in range(len(self._predictions))})

    def _check_layout_mismatch(self, actual: BranchLayout) -> bool:
        """Return whether the predicted layout gave wrong results. Reset the forecasts if it invalidates them."""
        session, predicted = self.session, self.layout
        if session.is_uncond_pending:
            return True
        if len(self.calls) != len(predicted.conds) and session.is_forecasting:
            session.reset_forecasts()  # CFG has been enabled or disabled
            return True
        is_mismatch = any(predicted.get_cond(index) != actual.conds[index] for index in actual.used_call_indices)
        return is_mismatch and session.depends_on_branch_layout

    def _rerun_calls(self, call_indices: Sequence[int], session: GuidanceSession, position: StepPosition) -> None:
        """Repeat the calls in the session. Only a cond with masks and a former forecast run the transformer again."""
        self.rollback_session()
        if self._runner.state.sparse_attention and is_sparse_step(*position) != is_sparse_step(*self.position):
            for call in self.calls:
                call.computed_prediction = None
        self.session, self.position, self.rollback_session = session, position, session.snapshot_state()
        self._corrections, self._has_begun, self._cond_index = {}, False, None
        self.is_rerunning = True
        try:
            for index in call_indices:
                self._predictions[index] = self._rerun_call(index)
        finally:
            self.is_rerunning, session.passes.known_prediction, session.passes.known_subs = False, None, {}
        self._replay_tape()

    def _rerun_call(self, call_index: int) -> Tensor:
        call, session = self.calls[call_index], self.session
        known = session.passes.known_prediction = call.computed_prediction
        session.passes.known_subs = call.speculative_subs
        with call.restore_state() as (transformer, call_args):
            self._runner.invalidate_models()
            prediction = self._run_branch(call_index, transformer, call_args)
        self._runner.invalidate_models()
        if known is None or prediction is known or session.is_forecasting:
            return prediction
        is_comparable = self._has_user_code and not (self._runner.is_internal_run or call.transformer.step_cache)
        if is_comparable and known.isfinite().all() and not outputs_match(prediction, known, BATCH_TOLERANCE):
            raise BranchDetectionError(
                "changed its transformer after the conditional call, before that call was identified",
                "Call the pipeline again; the branch layout is now cached.",
            )
        return known


def _remove_alternatives(tensors: list[TracedTensor], is_preferred: Callable[[Any], bool]) -> list[TracedTensor]:
    """Remove each tensor whose lineage is not preferred, if a preferred one depends on one of its calls."""
    masks = [x.metadata.lineage.call_mask for x in tensors if is_preferred(x.metadata.lineage)]
    return [
        x
        for x in tensors
        if is_preferred(lineage := x.metadata.lineage) or not any(mask & lineage.call_mask for mask in masks)
    ]
