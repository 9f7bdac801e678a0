"""The state machine of a pipeline's denoising loop.

An *evaluation* is the transformer calls that lead to one update of the latents. A step has one, or two with Heun's
method. The update is `scheduler.step`, or else the loop's *own update*: arithmetic on the tape.

    event                                     transition
    a transformer call with new timesteps     start a loop, with a new `GuidanceSession`
    a transformer call                        open an evaluation with the predicted branch layout, or add to it
    `scheduler.step`                          detect the actual layout, and finalize the evaluation
    the next transformer call, or user code   end the evaluation; first finalize it if the loop has its own update, or
                                              roll it back if the loop ignored its predictions
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import wraps
from typing import Any, Concatenate

from torch import Tensor, nn

from s2fast.errors import UnsupportedError
from s2fast.guidance.session import GuidanceSession
from s2fast.options import Options
from s2fast.pipelines.arguments import get_samples_per_prompt
from s2fast.pipelines.branch_detection import (
    LEAKED_PREDICTION,
    UNTRACED_PREDICTION,
    BatchKey,
    BranchAnalysis,
    BranchDetectionError,
    BranchDetector,
    BranchLayout,
    BranchLayoutCache,
    CondLocation,
    ConstantOutputError,
)
from s2fast.pipelines.components import Pipeline, Scheduler, find_transformers, is_modular
from s2fast.pipelines.evaluation import StepEvaluation
from s2fast.pipelines.recorded_call import get_weight_version, read_timestep
from s2fast.pipelines.scheduler import SchedulerNoiseModel, get_prediction_argument
from s2fast.pipelines.stale_tensors import StaleTracer
from s2fast.pipelines.tape import ReplayDivergedError, unwrap_traced
from s2fast.pipelines.timestep_tracker import TimestepTracker
from s2fast.pipelines.untraced_branches import LoopContext, UntracedBranchDetector
from s2fast.runtime.local_runner import LocalRunner
from s2fast.runtime.plan import ExecutionPlan
from s2fast.runtime.transformer import TransformerHandle
from s2fast.utils.call_args import CallArgs, copy_containers, get_batch_size, get_latents, get_leaves, map_leaves
from s2fast.utils.traced_tensor import NO_LOCK, TracedTensor

DEFAULT_REMEDY = "Change the loop, or guide it with s2fast.Denoiser."


def _hold_tape_lock[**P, T](
    method: Callable[Concatenate["LoopController", P], T],
) -> Callable[Concatenate["LoopController", P], T]:
    """Decorate a transition, so that no other thread operates on a traced tensor during it."""

    @wraps(method)
    def run_transition(self: "LoopController", /, *args: P.args, **kwargs: P.kwargs) -> T:
        with self._stale_tracer.lock if self._stale_tracer else NO_LOCK:
            return method(self, *args, **kwargs)

    return run_transition


class LoopController:
    """Owns the timestep index, the session and the open evaluation of one pipeline call, and makes every transition.

    `has_user_code` is whether a callback or custom code can change the model or its arguments between steps.
    `has_custom_loop` is as in `GuidanceSession`.

    Attributes:
        session: That of the current loop. A call can run several loops, as for the segments of a long video.
        on_branches_detected: A hook for calibration, called with the arguments of `scheduler.step`.
        on_evaluation_finalized: Likewise, once the evaluation's tape has its final values.
    """

    def __init__(
        self,
        pipe: Pipeline,
        arguments: Mapping[str, Any],
        options: Options,
        runner: LocalRunner,
        layout_cache: BranchLayoutCache,
        has_user_code: bool,
        has_custom_loop: bool,
    ) -> None:
        self._has_custom_loop, self._samples_per_prompt = has_custom_loop, get_samples_per_prompt(arguments)
        self._pipe, self._options, self._runner, self._layout_cache = pipe, options, runner, layout_cache
        self._stale_tracer = StaleTracer() if has_user_code else None
        self._tracker = TimestepTracker(pipe, arguments.get("num_inference_steps"))
        self.noise_model = SchedulerNoiseModel(self._tracker.get_scheduler, arguments.get("eta"))
        self._is_sampler_known = True  # false if the session is for a loop with its own update
        self.session = self._create_session(options)
        self.on_branches_detected: Callable[[StepEvaluation, BranchAnalysis, CallArgs], None] | None = None
        self.on_evaluation_finalized: Callable[[StepEvaluation, CallArgs], None] | None = None
        self._evaluation: StepEvaluation | None = None
        self._batch_key: BatchKey = 0, 0  # of the open evaluation's first call
        self._has_direct_forward = self._has_worker_call = False
        self._has_recent_worker_call = False  # since the last own update
        self._has_unguided_call = False  # since the last `scheduler.step`
        spec_cache = runner.state.spec_cache
        models = find_transformers(pipe, spec_cache.description) if has_user_code and options.max_s2_scale else {}
        self._weight_versions = {id(x): get_weight_version(spec_cache.snapshots.get_current(x)) for x in models}
        self._reset_loop_state()

    @_hold_tape_lock
    def prepare_transformer_call(self, call_args: CallArgs) -> bool:
        """End the evaluation if this call belongs to the next one. Return whether the call starts a loop."""
        if evaluation := self._evaluation:
            if evaluation.tape.owns_tensor(latents := evaluation.tape.trace_buffer_view(get_latents(call_args))):
                self._end_evaluation(latents)
            elif evaluation.is_finalized:
                self._end_evaluation()
        has_new_timesteps = self._tracker.poll_timesteps()
        is_new_loop = has_new_timesteps or self._tracker.is_exhausted
        if is_new_loop:
            self._end_evaluation(is_before_loop=True)
            self._tracker.start_loop(has_new_timesteps)
            self._reset_loop_state()
            self.restart_session()
        if has_new_timesteps:  # a call that only fills a cache may come before the timesteps are set
            self._tracker.validate_scale_length(self._options)
        if self._stale_tracer is not None:
            self._stale_tracer.resume_tracing()
        return is_new_loop

    @_hold_tape_lock
    def run_transformer(
        self, transformer: TransformerHandle, stock_call: Callable[..., Any], call_args: CallArgs
    ) -> Any:
        """Return the transformer's output, in which the prediction is traced unless guidance is off."""
        if not self._options.drops_blocks:
            return self._run_unguided(transformer, stock_call, call_args)
        has_new_weights = self._poll_weights(transformer)
        if self._evaluation is None and self._tracker.is_first_evaluation and (has_new_weights or self._hides_start):
            self._tracker.estimate_first_index(read_timestep(transformer, call_args))
        evaluation = self._evaluation or self._open_evaluation(transformer, call_args)
        try:
            return evaluation.run_transformer(transformer, call_args, has_new_weights)
        except ReplayDivergedError:
            raise self._make_unsupported_error(
                "read a Python scalar from a prediction before the last transformer call of the step"
            ) from None

    @_hold_tape_lock
    def handle_scheduler_step(self, scheduler: Scheduler, scheduler_args: CallArgs) -> CallArgs:
        """Finalize the evaluation, and return the arguments with which `scheduler.step` must run.

        One evaluation can have several such calls, for video and audio or for each frame.
        """
        evaluation = self._evaluation
        if not self._options.drops_blocks:
            self._count_unguided_step()
            return scheduler_args
        output = evaluation.find_scheduler_input(scheduler_args) if evaluation else None
        with self._convert_errors():
            if evaluation and not evaluation.is_finalized:
                if not self._finalize_at_scheduler(evaluation, output, scheduler, scheduler_args):
                    return scheduler_args  # still traced: some loops have the scheduler convert each branch first
            elif evaluation and output is not None:
                self._add_scheduler_input(evaluation, output, scheduler_args)
            else:
                self._validate_untraced_step(scheduler, scheduler_args)
        return map_leaves(unwrap_traced, scheduler_args)

    @_hold_tape_lock
    def end_evaluation(self) -> None:
        """Close the open evaluation, if any. No tensor is traced afterwards, so user code may run."""
        self._end_evaluation()
        self.close_tapes()

    @_hold_tape_lock
    def close_tapes(self) -> None:
        """Make every traced tensor a plain one. Call it when the pipeline call ends, for any reason."""
        evaluation, self._evaluation = self._evaluation, None
        if evaluation:
            evaluation.close_tape()
        if self._stale_tracer is not None:
            self._stale_tracer.suspend_tracing()

    def finish_call(self) -> None:
        """End the last evaluation. Raise if the pipeline ran a loop of which no step was intercepted."""
        had_evaluation = self._evaluation is not None
        self.end_evaluation()
        if not self._options.drops_blocks:
            return
        has_steps = bool(self._runner.recorder.step_count)
        if had_evaluation and not has_steps:
            raise self._make_unsupported_error("never used a transformer's output to update its latents")
        has_missed_loop = self._tracker.poll_timesteps() and getattr(self._pipe, "_num_timesteps", None) != 0
        has_missed_loop |= self._has_worker_call and not has_steps
        if has_missed_loop and (self._has_worker_call or not has_steps):
            raise self._make_unsupported_error("ran its loop in another thread, or on another transformer")

    def restart_session(self) -> None:
        """Replace a session that has started with a new one that has the same seed."""
        if self.session.has_started:
            self.session = self._create_session(self._options.with_overrides(s2_seed=self._runner.record.s2_seed))

    def assume_stock_loop(self) -> None:
        """Do not examine the latents, since `super().__call__` runs diffusers' loop. Call it before the first step."""
        self._has_custom_loop = False
        self.session = self._create_session(self._options)

    def ignore_current_timesteps(self) -> None:
        """Do not treat the timesteps that the scheduler has now as the start of a loop."""
        self._tracker.poll_timesteps()

    def report_direct_forward(self) -> None:
        """Record that a transformer ran without being intercepted. The next branch detection raises."""
        self._has_direct_forward |= not (self._evaluation and self._evaluation.is_rerunning)

    def report_worker_call(self) -> None:
        """Record that another thread has called a transformer. Any unexplained offset may then be its cond."""
        self._has_worker_call = self._has_recent_worker_call = True

    def _reset_loop_state(self) -> None:
        self._detector = BranchDetector(self._runner.state.spec_cache.description.branches, self._layout_cache.analyses)
        self._untraced_detector = UntracedBranchDetector()
        self._batch_keys: dict[int, BatchKey] = {}  # by batch size
        self._has_scheduler_step = self._has_manual_update = False  # whether such an update has ended an evaluation
        self._is_sampler_known = True

    @property
    def _hides_start(self) -> bool:
        """Whether a custom loop does not say how many timesteps it runs, as diffusers' do in `_num_timesteps`."""
        return bool(self._weight_versions) and not (is_modular(self._pipe) or hasattr(self._pipe, "_num_timesteps"))

    def _poll_weights(self, transformer: TransformerHandle) -> bool:
        """Return whether user code has written to a parameter since the model's last call."""
        if (key := id(transformer.model)) not in self._weight_versions or transformer.snapshot is None:
            return False
        previous_version, self._weight_versions[key] = (
            self._weight_versions[key],
            get_weight_version(transformer.snapshot),
        )
        return self._weight_versions[key] != previous_version and not self._runner.is_internal_run

    def _open_evaluation(self, transformer: TransformerHandle, call_args: CallArgs) -> StepEvaluation:
        if self._tracker.has_manual_update:
            self._tracker.seek_manual_timestep(read_timestep(transformer, call_args))
        layout = self._predict_layout(transformer.model, call_args)
        self._evaluation = StepEvaluation(
            self.session, self._runner, self._tracker.position, layout, self._stale_tracer
        )
        self._evaluation.tape.before_read = self._resolve_before_read
        self._evaluation.tape.before_backward = self._reject_backward
        return self._evaluation

    def _end_evaluation(self, latents: TracedTensor | None = None, is_before_loop: bool = False) -> None:
        """`latents` are those of the next transformer call, if they were computed from the predictions."""
        if (evaluation := self._evaluation) is None:
            return
        if not evaluation.is_finalized:
            has_update = latents is not None or any(x.lineage.has_offset for x in evaluation.tape.operations)
            is_in_loop = self._has_manual_update or self._has_scheduler_step or not is_before_loop
            if has_update or (evaluation.has_used_predictions and is_in_loop):
                with self._convert_errors():
                    if evaluation.tape.has_leaked and not (has_update or self._has_manual_update):
                        raise BranchDetectionError(LEAKED_PREDICTION)
                    self._finalize_manual_update(evaluation)
            else:
                evaluation.rollback_session()
                evaluation.tape.branch_masks = 0, 0
        self._evaluation = None
        evaluation.close_tape(latents)
        if evaluation.is_layout_detected:
            evaluation.session.validate_sample_count()

    def _predict_layout(self, model: nn.Module, call_args: CallArgs) -> BranchLayout:
        if (batch_size := get_batch_size(call_args)) not in self._batch_keys:  # a new key synchronizes with the device
            self._batch_keys[batch_size] = self._layout_cache.get_batch_key(call_args)
        self._batch_key = self._batch_keys[batch_size]
        return self._layout_cache.predict_layout(self._batch_key, model)

    def _finalize_at_scheduler(
        self, evaluation: StepEvaluation, output: TracedTensor | None, scheduler: Scheduler, scheduler_args: CallArgs
    ) -> bool:
        """Return false, and leave the evaluation open, if `output` has branches that are not yet summed."""
        evaluation.outputs = [] if output is None else [output]
        self._correct_untraced_branches(evaluation, scheduler_args)
        analysis = self._detect_branches(evaluation, get_prediction_argument(scheduler_args))
        if analysis.is_stacked:
            return False
        if self.on_branches_detected:
            self.on_branches_detected(evaluation, analysis, scheduler_args)
        self._synchronize_with_scheduler(scheduler, scheduler_args)
        if self._options.uses_forecasts and not analysis.is_direct:
            self.noise_model.require_deterministic_scheduler()
        self._finalize_evaluation(evaluation, analysis)
        self._tracker.advance_index()
        self._has_scheduler_step = True
        if self.on_evaluation_finalized:
            self.on_evaluation_finalized(evaluation, scheduler_args)
        return True

    def _add_scheduler_input(self, evaluation: StepEvaluation, output: TracedTensor, scheduler_args: CallArgs) -> None:
        """Handle a later `scheduler.step` of a finalized evaluation. It may use rows that the earlier ones did not."""
        evaluation.outputs.append(output)
        self._correct_untraced_branches(evaluation, scheduler_args)
        if evaluation.calls:
            self._finalize_evaluation(evaluation, self._detect_branches(evaluation, output))

    def _validate_untraced_step(self, scheduler: Scheduler, scheduler_args: CallArgs) -> None:
        """Raise if a step begins without a transformer call, unless it reuses an earlier guided prediction."""
        is_guided = self._stale_tracer is not None and get_prediction_argument(scheduler_args) in self._stale_tracer
        is_new_step = not self.session.has_started or self._tracker.is_pending_step(scheduler, scheduler_args)
        if self._tracker.has_manual_update or (is_new_step and not is_guided):
            raise BranchDetectionError(UNTRACED_PREDICTION)

    def _finalize_manual_update(self, evaluation: StepEvaluation) -> None:
        analysis = self._analyze_manual_update(evaluation)
        if self._has_recent_worker_call and not evaluation.tape.untraced_branches:  # a whole step may be untraced
            raise BranchDetectionError("calls its transformer in another thread")
        self._has_recent_worker_call = False
        if self.on_branches_detected:
            self.on_branches_detected(evaluation, analysis, ((evaluation.outputs[0],), {}))
        self._tracker.validate_scale_length(self._options)
        if not (self._has_manual_update or self._has_scheduler_step):
            step_index, step_count = self._tracker.position
            self._options.validate_step_count(step_count - step_index)
        self._finalize_evaluation(evaluation, analysis)
        self._has_manual_update = True

    def _analyze_manual_update(self, evaluation: StepEvaluation) -> BranchAnalysis:
        evaluation.outputs, timestep = evaluation.find_updated_latents(), None
        if not self._tracker.has_manual_update or evaluation.has_leaked_between_calls:
            timestep = evaluation.read_timestep()
        if not self._tracker.has_manual_update:
            self._tracker.begin_manual_update(timestep)
            if not self._has_scheduler_step:
                self._is_sampler_known = False
                self.restart_session()
        self._correct_untraced_branches(evaluation)
        return self._detect_branches(evaluation, evaluation.outputs[0])

    def _resolve_before_read(self) -> None:
        """Correct the values that the loop reads before its evaluation ends, as when it decodes its last latents.

        The loop may also be reading a preview of an unfinished sum, so errors are left to the finalization.
        """
        if (evaluation := self._evaluation) is None or evaluation.is_finalized or evaluation.session.is_uncond_pending:
            return
        with self._convert_errors(), suppress(BranchDetectionError):
            if self._has_scheduler_step and not self._tracker.is_last_step:
                evaluation.outputs = []
                self._correct_untraced_branches(evaluation)
            else:
                analysis = self._analyze_manual_update(evaluation)
                evaluation.resolve_predictions(analysis, self._tracker.position, self.session)

    def _reject_backward(self) -> None:
        raise self._make_unsupported_error("differentiates a function of a prediction in its loop")

    def _correct_untraced_branches(self, evaluation: StepEvaluation, scheduler_args: CallArgs | None = None) -> None:
        if self._stale_tracer is None:
            return
        arguments = (*evaluation.input_tensors, *get_leaves(scheduler_args))
        latents = [x for x in arguments if type(x) is Tensor and x.ndim > 1]
        context = LoopContext(scheduler_args is None, self._has_manual_update, self._has_worker_call)
        branches = self._untraced_detector.find_branches(evaluation.tape, evaluation.outputs, latents, context)
        evaluation.set_untraced_branches(branches)

    def _detect_branches(self, evaluation: StepEvaluation, prediction: object) -> BranchAnalysis:
        """Return the analysis of `evaluation.outputs`, or the predicted layout if the layout cannot matter.

        That is so if no branch has a weight, or if `prediction` has overflowed or is zero, as at first in CFG-Zero*.
        """
        if self._has_direct_forward:
            raise BranchDetectionError("calls its transformer's forward directly")
        try:
            if not evaluation.outputs:
                raise BranchDetectionError(UNTRACED_PREDICTION)
            return self._detector.analyze_tape(evaluation.tape, evaluation.outputs)
        except BranchDetectionError as error:
            value = unwrap_traced(prediction)
            is_degenerate = isinstance(value, Tensor) and not (value.any() and value.isfinite().all())
            has_cond_choice = len(evaluation.calls) > 1 and bool(evaluation.tape.untraced_branches)
            is_constant = isinstance(error, ConstantOutputError) and not has_cond_choice
            if not (is_degenerate or is_constant):
                raise
        call_count, predicted = len(evaluation.calls), evaluation.layout
        conds = (predicted.get_cond(index) or CondLocation(0, predicted.chunk) for index in range(call_count))
        layout = BranchLayout(tuple(x._replace(call_index=min(x.call_index, call_count - 1)) for x in conds))
        return BranchAnalysis(layout, single_branch_mask=-1)

    def _finalize_evaluation(self, evaluation: StepEvaluation, analysis: BranchAnalysis) -> None:
        self._layout_cache.store_layout(self._batch_key, analysis.layout)
        if analysis.used_output_mask is not None:
            self._runner.set_used_output_mask(analysis.used_output_mask)
        position = evaluation.position if evaluation.is_finalized else self._tracker.position
        evaluation.resolve_predictions(analysis, position, self.session)
        evaluation.is_finalized = True
        if analysis.is_complete:
            evaluation.calls = []
        if self._options.parallel:
            self._runner.check_ranks_match({"the CFG scale": evaluation.tape.scalar_operands})

    def _synchronize_with_scheduler(self, scheduler: Scheduler, scheduler_args: CallArgs) -> None:
        """Correct the scheduler, the position and `eta`, which are estimates until the first `scheduler.step`."""
        has_switched = self._tracker.switch_scheduler(scheduler)
        is_first_evaluation = self._tracker.is_first_evaluation
        has_moved = self._tracker.seek_timestep(scheduler, scheduler_args)
        self._tracker.validate_scale_length(self._options)
        if is_first_evaluation:
            step_index, step_count = self._tracker.position
            self._options.validate_step_count(step_count - step_index)
            if self.noise_model.update_eta(scheduler_args) or has_moved or has_switched or not self._is_sampler_known:
                self._is_sampler_known = True
                self.restart_session()

    def _run_unguided(self, transformer: TransformerHandle, stock_call: Callable[..., Any], call_args: CallArgs) -> Any:
        """Run a call that is only optimized. Nothing is traced, so the loop may have any structure."""
        self._has_unguided_call = True
        if transformer.is_compiled:
            self._runner.record.add_note("All blocks run stock: the transformer is compiled with torch.compile.")
            args, kwargs = call_args
            return stock_call(*args, **kwargs)
        original_args = copy_containers(call_args)
        self._runner.begin_step(*self._tracker.position)
        cond_chunk = self._predict_layout(transformer.model, call_args).chunk  # only to count block evaluations
        prediction = self._runner.run_plan(transformer, ExecutionPlan((), cond_chunk), call_args)[0]
        return transformer.spec.output_packer.unpack_output(prediction, original_args, prediction)

    def _count_unguided_step(self) -> None:
        if self._has_unguided_call:
            if self._tracker.is_start_of_step:
                self._runner.recorder.add_step()
            self._tracker.advance_index()
            self._has_unguided_call = False

    def _create_session(self, options: Options) -> GuidanceSession:
        return GuidanceSession(
            options,
            self._runner,
            get_denoising=self.noise_model.get_denoising_coefficients if self._is_sampler_known else None,
            get_scheduler_spec=self.noise_model.get_scheduler_spec if self._is_sampler_known else None,
            assume_static_inputs=self._stale_tracer is None,
            has_custom_loop=self._has_custom_loop,
            samples_per_prompt=self._samples_per_prompt,
        )

    @contextmanager
    def _convert_errors(self) -> Iterator[None]:
        """Raise `UnsupportedError` for a failed detection or replay."""
        try:
            yield
        except (BranchDetectionError, ReplayDivergedError) as error:
            raise self._make_unsupported_error(*error.args) from None

    def _make_unsupported_error(self, cause: str, remedy: str = DEFAULT_REMEDY) -> UnsupportedError:
        return UnsupportedError(
            f"{type(self._pipe).__name__} {cause}, so S² cannot be applied. {remedy} "
            "With s2_scale=0 and step_budget=1 it runs unguided."
        )
