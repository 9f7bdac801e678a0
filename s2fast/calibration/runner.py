"""The runners of `calibrate`'s pipeline calls: `CalibrationRunner` measures blocks, `RecordingRunner` records steps."""

import math
from itertools import batched

import torch
from torch import Tensor

from s2fast.calibration.forecast_fitting import Recording
from s2fast.calibration.result import Calibration, build_calibration, compute_rms
from s2fast.calibration.trajectory import Trajectory
from s2fast.errors import OptionError, S2FastError
from s2fast.guidance.mask_pool import get_boundary_blocks
from s2fast.options import Options
from s2fast.pipelines.branch_detection import BranchAnalysis
from s2fast.pipelines.evaluation import StepEvaluation
from s2fast.pipelines.loop_controller import LoopController
from s2fast.pipelines.scheduler import Scheduler, get_prediction_argument, get_timestep_argument
from s2fast.pipelines.tape import unwrap_traced
from s2fast.runtime.accounting import Rollback
from s2fast.runtime.local_runner import LocalRunner
from s2fast.runtime.plan import ExecutionPlan
from s2fast.runtime.state import RuntimeState
from s2fast.runtime.transformer import TransformerHandle
from s2fast.utils.call_args import CallArgs

MEASURED_STEP_COUNT = 4  # the approximate number of guided steps, evenly spaced, at which effects are measured
MAX_MASKS_PER_PLAN = 4  # each mask holds one block output in memory
SUBSAMPLE_SIZE = 1 << 16  # `subsample_values` returns fewer than twice this many elements


class CalibrationRunner(LocalRunner):
    """Samples without the S² correction. At some of the guided steps it also drops each block separately.

    Args:
        scheduler_order: The number of evaluations in a step.
    """

    def __init__(self, state: RuntimeState, scheduler_order: int) -> None:
        super().__init__(state, is_internal_run=True)
        self.scheduler_order = scheduler_order
        self.schedule_length = 1
        self.protected_blocks: set[int] = set()
        self.used_output_mask: Tensor | None = None
        self.step_predictions: dict[int, tuple[Tensor, float]] = {}  # the scheduler's first input and timestep

        # By transformer name.
        self.guided_call_counts: dict[str, int] = {}
        # For each measured step, (1 + block_count, prediction.shape[1]): of cond, then of each block's sub − cond.
        self.squared_norms: dict[str, list[Tensor]] = {}
        self.cfg_effects: dict[str, list[float]] = {}  # for each guided step whose CFG formula could be traced
        self.distilled_names: set[str] = set()  # these apply a `guidance` input internally, where it cannot be measured

    def begin_step(self, step_index: int, step_count: int) -> None:
        super().begin_step(step_index, step_count)
        self.schedule_length = step_count

    def run_plan(self, transformer: TransformerHandle, plan: ExecutionPlan, call_args: CallArgs) -> list[Tensor]:
        """Return only the full pass's prediction. `plan.masks` just indicates that the step is guided."""
        guided_call_count = self.guided_call_counts.get(transformer.name, 0)
        self.guided_call_counts[transformer.name] = guided_call_count + bool(plan.masks)
        if call_args[1].get("guidance") is not None:
            self.distilled_names.add(transformer.name)
        if plan.masks and guided_call_count % self._get_measurement_stride() == 0:
            return [self._measure_blocks(transformer, plan, call_args)]
        return super().run_plan(transformer, ExecutionPlan((), plan.cond_chunk), call_args)

    def snapshot_state(self) -> Rollback:
        rollback_base, guided_call_counts = super().snapshot_state(), dict(self.guided_call_counts)
        squared_norms = {name: list(norms) for name, norms in self.squared_norms.items()}

        def rollback() -> None:
            rollback_base()
            self.guided_call_counts, self.squared_norms = guided_call_counts, squared_norms

        return rollback

    def set_used_output_mask(self, used_output_mask: Tensor) -> None:
        # Pipelines discard the learned variance, and the tokens of an input image.
        self.used_output_mask = used_output_mask.cpu()

    def record_cfg_effect(self, evaluation: StepEvaluation, analysis: BranchAnalysis, scheduler_args: CallArgs) -> None:
        """Only guided steps are measured, since only they get a correction."""
        if (measurement := evaluation.measure_cfg_effect(analysis, scheduler_args)) is not None:
            name, effect = measurement
            if name not in self.distilled_names and math.isfinite(effect):
                self.cfg_effects.setdefault(name, []).append(effect)

    def record_scheduler_step(self, scheduler: Scheduler, scheduler_args: CallArgs) -> CallArgs:
        """Record the first evaluation of each step, and return `scheduler_args` unchanged."""
        prediction = unwrap_traced(get_prediction_argument(scheduler_args))
        if self.recorder.step_index not in self.step_predictions:
            timestep = get_timestep_argument(scheduler, scheduler_args)
            max_timestep = float(0 if timestep is None else torch.as_tensor(timestep).max())
            self.step_predictions[self.recorder.step_index] = subsample_values(prediction), max_timestep
        return scheduler_args

    @property
    def has_constant_prediction_size(self) -> bool:
        return len({len(values) for values, _ in self.step_predictions.values()}) == 1

    def get_trajectory(self) -> Trajectory:
        return Trajectory.from_predictions(*zip(*self.step_predictions.values(), strict=True))

    def get_calibration(self, options: Options) -> Calibration:
        """Return the calibration of the finished call for the masks of `options`, without `step_budgets`."""
        if not self.squared_norms:
            raise OptionError(
                f"None of the {self.recorder.step_count} steps is within interval={self.options.interval}, so no "
                "block was measured. Increase num_inference_steps."
            )
        effects = {}
        for name, step_norms in self.squared_norms.items():
            totals = torch.stack([self._select_used_outputs(norms).sum(1) for norms in step_norms])
            ratios = (totals[:, 1:] / totals[:, :1]).mean(0).sqrt()
            effects[name] = tuple(ratios.nan_to_num(math.inf, math.inf).tolist())
        cfg_effects = {name: compute_rms(x) if (x := self.cfg_effects.get(name)) else None for name in effects}
        return build_calibration(effects, cfg_effects, self.protected_blocks, options)

    def _get_measurement_stride(self) -> int:
        start, stop = self.options.interval
        evaluation_count = (self.schedule_length - 1) * self.scheduler_order + 1  # the last step has one
        return max(1, round((stop - start) * evaluation_count / MEASURED_STEP_COUNT))

    def _measure_blocks(self, transformer: TransformerHandle, plan: ExecutionPlan, call_args: CallArgs) -> Tensor:
        """Run a sub-network for each droppable block, record the norms, and return the full pass's prediction."""
        undroppable_blocks = transformer.spec.undroppable_blocks
        single_block_masks = [(block,) for block in range(len(transformer.blocks)) if block not in undroppable_blocks]
        delta_norms = []
        for masks in batched(single_block_masks, MAX_MASKS_PER_PLAN):
            prediction, *subs = super().run_plan(transformer, ExecutionPlan(masks, plan.cond_chunk), call_args)
            cond = plan.cond_chunk.slice_tensor(prediction).cpu().double()  # MPS has no fp64
            if not cond.isfinite().all():
                raise S2FastError(
                    f"The {prediction.dtype} prediction of {transformer.name} is not finite with no block dropped. "
                    "Load the model in another dtype."
                )
            delta_norms += [_compute_squared_norms(sub.cpu() - cond) for sub in subs]
        for block in undroppable_blocks:
            delta_norms.insert(block, torch.zeros_like(delta_norms[0]))
        step_norms = torch.stack([_compute_squared_norms(cond), *delta_norms])
        self.squared_norms.setdefault(transformer.name, []).append(step_norms)
        self.protected_blocks.update(get_boundary_blocks(transformer.block_list_lengths), undroppable_blocks)
        return prediction

    def _select_used_outputs(self, norms: Tensor) -> Tensor:
        mask = self.used_output_mask
        return norms[:, mask] if mask is not None and len(mask) == norms.shape[1] else norms


class RecordingRunner(LocalRunner):
    """Samples as a compiled pipeline does, and records the scheduler's input at each evaluation."""

    def __init__(self, state: RuntimeState) -> None:
        super().__init__(state, is_internal_run=True)
        self.recording = Recording()
        self.loops: list[LoopController] = []  # a pipeline subclass that calls its parent has two

    def record_evaluation(self, evaluation: StepEvaluation, scheduler_args: CallArgs) -> None:
        values, history_key = evaluation.get_scheduler_input(scheduler_args), evaluation.session.history_key
        if values is not None and history_key is not None:
            uncorrected, corrected = map(subsample_values, values)
            self.recording.predictions.append(uncorrected)
            self.recording.corrections.append(corrected - uncorrected)
            self.recording.history_keys.append(history_key)


def subsample_values(prediction: Tensor) -> Tensor:
    """Return evenly spaced elements as fp32 on the CPU. The stride is odd, so it does not alias with channels."""
    values = prediction.flatten()
    return values[:: len(values) // SUBSAMPLE_SIZE | 1].to("cpu", torch.float32, copy=True)


def _compute_squared_norms(x: Tensor) -> Tensor:
    """Return the sum of squares over all dimensions except dim 1. `x` may have fewer than two dimensions."""
    return x.square().reshape(*x.shape, 1, 1).transpose(0, 1).flatten(1).sum(1)
