"""Follows a loop's position in its timesteps."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from s2fast.guidance.session import StepPosition
from s2fast.options import Options
from s2fast.pipelines.components import Pipeline, Scheduler, find_schedulers
from s2fast.pipelines.scheduler import get_scheduler_order, get_timestep_argument
from s2fast.utils.call_args import CallArgs

DEFAULT_TRAIN_TIMESTEP_COUNT = 1000
TIMESTEP_TOLERANCE = 0.01  # relative; a model's timestep may be rounded to bf16 twice


class ManualSchedule:
    """Finds the position in a loop that updates its latents itself, from the timesteps that the transformer receives.

    Consecutive evaluations with equal timesteps belong to one step.

    Args:
        timesteps: The schedule, or None if only its length `step_count` is known.
        first_index: The expected index of `first_timestep`.
        max_timestep: A model may receive a timestep divided by this, or 1 minus that quotient.
    """

    def __init__(
        self,
        timesteps: list[float] | None,
        step_count: int,
        first_index: int,
        first_timestep: float | None,
        max_timestep: int,
    ) -> None:
        self.index, self._first_index, self._step_count = first_index, first_index, step_count
        self._timesteps, self._last_timestep, self._last_change = timesteps or [], first_timestep, 0.0
        self._convert: Callable[[float], float] | None = None  # to the unit of `timesteps`; None counts evaluations
        if not timesteps or first_timestep is None:
            return
        conversions = (float, lambda t: t * max_timestep, lambda t: (1 - t) * max_timestep)
        for convert in conversions:
            if self._is_near(convert(first_timestep), first_index):
                self._convert = convert
                return
        convert = conversions[first_timestep <= 1 < max(timesteps)]
        if self._is_near(convert(first_timestep), nearest := self._find_nearest(convert(first_timestep))):
            self._convert, self.index = convert, nearest

    def seek_timestep(self, timestep: float | None) -> None:
        """Move to the step of the next evaluation."""
        previous_timestep, self._last_timestep = self._last_timestep, timestep
        if timestep is None or previous_timestep is None:
            self.index = (self.index + 1) % self._step_count
        elif not (change := timestep - previous_timestep):
            return
        elif self._convert is None:
            is_new_loop = change * self._last_change < 0
            self.index = self._first_index if is_new_loop else min(self.index + 1, self._step_count - 1)
            self._last_change = 0 if is_new_loop else change
        elif self._is_near(timestep := self._convert(timestep), self.index + 1):
            self.index += 1
        elif self._is_near(timestep, nearest := self._find_nearest(timestep)):
            self.index = nearest
        else:  # between two timesteps, as in the midpoint method
            direction = math.copysign(1, self._timesteps[0] - self._timesteps[-1])
            self.index = max(sum(direction * x >= direction * timestep for x in self._timesteps) - 1, 0)

    def _is_near(self, timestep: float, index: int) -> bool:
        return index < len(self._timesteps) and math.isclose(
            timestep, self._timesteps[index], rel_tol=TIMESTEP_TOLERANCE, abs_tol=1e-6
        )

    def _find_nearest(self, timestep: float) -> int:
        return min(range(len(self._timesteps)), key=lambda index: abs(self._timesteps[index] - timestep))


class TimestepTracker:
    """Counts a loop's index in `scheduler.timesteps`, since the index that a scheduler itself keeps is unreliable."""

    def __init__(self, pipe: Pipeline, num_inference_steps: object) -> None:
        self._pipe = pipe
        self._num_inference_steps = num_inference_steps  # the call's argument, which some loops ignore
        self._other_scheduler: Scheduler = None
        self._polled_timesteps: Any = None  # those of `pipe.scheduler`
        self._timesteps: Any = None
        self._last_timestep: object = None  # the argument of the last `scheduler.step`
        self._has_set_timesteps = False  # in this call; if not, they are left over from another
        self._manual_schedule: ManualSchedule | None = None
        self._first_index: int | None = None
        self._index = self._timestep_count = 0
        self._order = 1

    def get_scheduler(self) -> Scheduler:
        """Return the current loop's scheduler, which is `pipe.scheduler` until `switch_scheduler` finds another."""
        if self._other_scheduler is not None:
            return self._other_scheduler
        return getattr(self._pipe, "scheduler", None)

    @property
    def has_manual_update(self) -> bool:
        """Whether the loop's last evaluation has updated the latents without `scheduler.step`."""
        return self._manual_schedule is not None

    @property
    def position(self) -> StepPosition:
        return StepPosition(self._index // self._order, math.ceil(self._timestep_count / self._order))

    @property
    def is_first_evaluation(self) -> bool:
        return self._index == self._first_index

    @property
    def is_start_of_step(self) -> bool:
        return self.is_first_evaluation or self._index % self._order == 0

    @property
    def is_last_step(self) -> bool:
        return self._index + 1 >= self._timestep_count

    @property
    def is_exhausted(self) -> bool:
        return self._index >= self._timestep_count

    def poll_timesteps(self) -> bool:
        """Return whether `pipe.scheduler.timesteps` was replaced since the last poll, as it is before each loop."""
        previous_timesteps = self._polled_timesteps
        self._polled_timesteps = getattr(getattr(self._pipe, "scheduler", None), "timesteps", None)
        if self._other_scheduler is None:
            self._timesteps = self._polled_timesteps
        return self._polled_timesteps is not previous_timesteps

    def start_loop(self, has_new_timesteps: bool, other_scheduler: Scheduler = None) -> None:
        """Assume that a loop with fewer timesteps than the schedule runs the last ones. `seek_timestep` verifies it."""
        self._other_scheduler, self._manual_schedule = other_scheduler, None
        self._has_set_timesteps |= has_new_timesteps
        self._timesteps = getattr(self.get_scheduler(), "timesteps", None)
        loop_length = schedule_length = 1 if self._timesteps is None else len(self._timesteps)
        if other_scheduler is None:
            loop_length = getattr(self._pipe, "_num_timesteps", None) or schedule_length
        self._first_index = self._index = max(schedule_length - loop_length, 0)
        self._timestep_count = max(schedule_length, loop_length)
        self._order = get_scheduler_order(self.get_scheduler())

    def switch_scheduler(self, scheduler: Scheduler) -> bool:
        """Start a loop if `scheduler` is another component than the current loop's, such as an inverse scheduler."""
        if scheduler is self.get_scheduler():
            is_reset = (
                scheduler is self._other_scheduler and getattr(scheduler, "timesteps", None) is not self._timesteps
            )
            if not is_reset:
                return False
        elif not any(scheduler is component for component in find_schedulers(self._pipe)):
            return False  # a copy, as for the audio or for each frame
        self.start_loop(False, None if scheduler is getattr(self._pipe, "scheduler", None) else scheduler)
        return True

    def begin_manual_update(self, timestep: float | None) -> None:
        """Follow the transformer's timesteps, of which `timestep` is the current evaluation's."""
        timesteps, step_count = None, self._num_inference_steps
        max_timestep = self._get_max_timestep()
        if self._timesteps is not None and (self._has_set_timesteps or not self.is_first_evaluation):
            timesteps = torch.as_tensor(self._timesteps).flatten().tolist()
        elif isinstance(step_count, int):
            self._first_index, self._index, self._timestep_count, self._order = 0, 0, step_count, 1
        else:  # the number of steps is unknown, so each noise level counts as one
            timesteps = [float(x) for x in range(max_timestep, 0, -1)]
            self._first_index, self._index, self._timestep_count, self._order = 0, 0, max_timestep, 1
        self._manual_schedule = ManualSchedule(timesteps, self._timestep_count, self._index, timestep, max_timestep)
        self._move_to_index(self._manual_schedule.index)

    def estimate_first_index(self, timestep: float | None) -> None:
        """Move to the transformer's `timestep`, if the scheduler has it."""
        if self._timesteps is not None and self._manual_schedule is None:
            timesteps = torch.as_tensor(self._timesteps).flatten().tolist()
            schedule = ManualSchedule(timesteps, self._timestep_count, self._index, timestep, self._get_max_timestep())
            self._move_to_index(schedule.index)

    def seek_manual_timestep(self, timestep: float | None) -> None:
        if self._manual_schedule:
            self._manual_schedule.seek_timestep(timestep)
            self._index = self._manual_schedule.index

    def advance_index(self) -> None:
        """Move past an evaluation that has reached `scheduler.step`."""
        self._index, self._manual_schedule = self._index + 1, None

    def seek_timestep(self, scheduler: Scheduler, scheduler_args: CallArgs) -> bool:
        """Move to the timestep in `scheduler_args`, and return whether that changed `position`."""
        timestep, timesteps = get_timestep_argument(scheduler, scheduler_args), self._timesteps
        if not isinstance(timesteps, Tensor) or timestep is None:
            return False
        previous_position = self.position
        if scheduler is self.get_scheduler():  # only a loop with a copy for each frame can outlast the schedule
            self._timestep_count = len(timesteps)
        index = self._find_view_index(timestep)
        previous_timestep, self._last_timestep = self._last_timestep, timestep
        is_repeated = timestep is previous_timestep  # as for each window of one step
        if index is None and (self.is_first_evaluation or is_repeated):  # comparing values synchronizes with the device
            matches = (timesteps == torch.as_tensor(timestep).max().to(timesteps.device)).nonzero()[:, 0].tolist()
            if matches and self._index not in matches:
                index = matches[0]
        if index is not None:
            self._move_to_index(index)
        return self.position != previous_position

    def is_pending_step(self, scheduler: Scheduler, scheduler_args: CallArgs) -> bool:
        """Return whether the timestep in `scheduler_args` is a view of the one that has not been evaluated yet."""
        return self._find_view_index(get_timestep_argument(scheduler, scheduler_args)) == self._index

    def validate_scale_length(self, options: Options) -> None:
        """Raise unless `s2_scale` has a value for each step. Sana Sprint's loop and others omit the last timestep."""
        step_index, step_count = self.position
        if not options.is_scale_length_valid(step_count):
            loop_step_count = self._num_inference_steps
            may_omit_last = isinstance(loop_step_count, int) and step_index < loop_step_count == step_count - 1
            options.validate_scale_length(step_count - 1 if may_omit_last else step_count)

    def _get_max_timestep(self) -> int:
        return getattr(self.get_scheduler(), "config", {}).get("num_train_timesteps") or DEFAULT_TRAIN_TIMESTEP_COUNT

    def _move_to_index(self, index: int) -> None:
        if self.is_first_evaluation:
            self._first_index = index
        self._index = index

    def _find_view_index(self, timestep: object) -> int | None:
        """Return the index of `timestep` from its address, if it is a view of `timesteps`, as iteration yields."""
        timesteps = self._timesteps
        if not (isinstance(timestep, Tensor) and isinstance(timesteps, Tensor) and timesteps.ndim == 1):
            return None
        byte_stride = timesteps.stride(0) * timesteps.itemsize or 1
        index, remainder = divmod(timestep.data_ptr() - timesteps.data_ptr(), byte_stride)
        return index if timestep.device == timesteps.device and not remainder and 0 <= index < len(timesteps) else None
