"""Counts the steps and block evaluations of one pipeline call, and writes them to its `Run`."""

import time
from collections.abc import Callable
from typing import Protocol

import torch

from s2fast.options import StepMasks
from s2fast.run import Run

type Rollback = Callable[[], None]


class CountablePlan(Protocol):
    """The part of `ExecutionPlan` that the recorder reads. That class's module imports this one."""

    def count_full_evaluations(self, depth: int) -> int: ...

    def count_subnetwork_evaluations(self, depth: int) -> int: ...


class RunRecorder:
    """Holds the step counter of one pipeline call.

    Attributes:
        step_count: The steps executed so far, in all of the call's sampling loops. It is unrelated to the position in
            the schedule, which may start above 0 and restart.
    """

    def __init__(self) -> None:
        self.record = Run(s2_scale=0, s2_seed=0)
        self.start_time = time.perf_counter()
        self.step_count = 0

    @property
    def step_index(self) -> int:
        """The index of the current step among the executed steps."""
        return self.step_count - 1

    def add_step(self) -> None:
        self.step_count += 1
        self.record.masks.append(())

    def set_masks(self, masks: StepMasks) -> None:
        """Record `masks` for the current step."""
        self.record.masks[self.step_index] = masks

    def mark_forecast_step(self) -> None:
        """Record that the current step is a forecast."""
        self.record.add_approximation("Some steps run no block, and get a forecast of the prediction.")
        if self.step_index not in self.record.forecast_steps[-1:]:
            self.record.forecast_steps.append(self.step_index)

    def add_block_evaluations(self, executed_count: int = 0, cfg_count: int = 0) -> None:
        """Add the block evaluations that have run, and those that the stock pipeline would have run."""
        self.record.block_evaluations += executed_count
        self.record.cfg_block_evaluations += cfg_count

    def add_plan_evaluations(self, plan: CountablePlan, depth: int) -> None:
        """Add the block evaluations of all passes of `plan`, on a model with `depth` blocks."""
        full_count = plan.count_full_evaluations(depth)
        self.add_block_evaluations(full_count + plan.count_subnetwork_evaluations(depth), cfg_count=full_count)

    def update_duration(self) -> None:
        self.record.seconds = time.perf_counter() - self.start_time

    def update_peak_memory(self, device: torch.device) -> None:
        """Read the allocator's counter on the host. It is not reset, since the user may be measuring with it."""
        if get_peak_bytes := getattr(torch.get_device_module(device), "max_memory_allocated", None):
            self.record.peak_memory_bytes = get_peak_bytes(device)

    def snapshot_state(self) -> Rollback:
        """Return a function that restores the current steps, masks and block counts."""
        record, step_count = self.record, self.step_count
        block_counts = record.block_evaluations, record.cfg_block_evaluations
        current_masks, forecast_count = record.masks[-1:], len(record.forecast_steps)

        def rollback_record() -> None:
            self.step_count = step_count
            record.block_evaluations, record.cfg_block_evaluations = block_counts
            record.masks[step_count - len(current_masks) :] = current_masks
            del record.forecast_steps[forecast_count:]

        return rollback_record
