"""`Run`, the public record that `last_run` returns."""

import json
import logging
from dataclasses import asdict, dataclass, field
from typing import Any

from s2fast.options import S2Scale, StepMasks


@dataclass
class Run:
    """The record of one pipeline call or sampling run.

    Attributes:
        s2_scale: ω, or a tuple with its value at each step of the whole schedule, or a tuple with a row for each
            sample.
        s2_seed: The seed of the mask order. With `"generator"` or `"random"`, the integer that was used.
        masks: The masks of each executed step, each a sorted tuple of dropped block indices. Empty on an unguided step,
            and on one that reuses a correction, such as a forecast or cached step.
        backend: `"onnx"` or `"tensorrt"`; else `"compiled"` if any block was compiled; else `"fused"` if any was fused;
            else `"stock"`.
        attention: The attention kernel. `"stock"` is whichever the model's attention processors call.
        combination: The kernel that combined the branches: `"cpp"`, `"triton"` or `"pytorch"`. None if none ran.
        cuda_graphs: Whether CUDA graphs were replayed.
        captures: The number of graphs that this call captured.
        block_evaluations: The number of blocks run, counted separately for cond, uncond and each sub-network. With
            `parallel`, those of this rank.
        cfg_block_evaluations: The same count for the stock pipeline, with its step cache if it has one.
        seconds: The wall time of the call, from when it first held the model's lock.
        notes: Each reason why a faster path was not used, or why S² was not applied.
        approximations: Each way in which the result differs from exact S².
        forecast_steps: The indices in `masks` of the steps that were forecast, and thus ran no block.
        lock_wait_seconds: The time spent waiting for other threads. The first call in `s2fast.lock` includes its wait.
        peak_memory_bytes: The most memory that the process's tensors have taken on the GPU, until the end of the call,
            since PyTorch's peak statistics were last reset. None on a CPU.
    """

    s2_scale: S2Scale
    s2_seed: int
    masks: list[StepMasks] = field(default_factory=list)
    backend: str = "stock"
    attention: str = "stock"
    combination: str | None = None
    cuda_graphs: bool = False
    captures: int = 0
    block_evaluations: int = 0
    cfg_block_evaluations: int = 0
    seconds: float = 0.0
    notes: list[str] = field(default_factory=list)
    approximations: list[str] = field(default_factory=list)
    forecast_steps: list[int] = field(default_factory=list)
    lock_wait_seconds: float = 0.0
    peak_memory_bytes: int | None = None

    @property
    def overhead(self) -> float:
        """The extra block evaluations as a fraction of the stock pipeline's: 0.25 is +25%."""
        return self.block_evaluations / self.cfg_block_evaluations - 1 if self.cfg_block_evaluations else 0.0

    def to_dict(self) -> dict[str, Any]:
        """Return all fields and `overhead`, converted to JSON types."""
        return json.loads(json.dumps(asdict(self) | {"overhead": self.overhead}))

    def log_summary(self) -> None:
        """Log the totals at INFO level, and the approximations and notes at DEBUG level."""
        logger, message = logging.getLogger("s2fast"), "%d steps in %.3f s: %s backend, %+.0f%% blocks, %d captures"
        logger.info(message, len(self.masks), self.seconds, self.backend, 100 * self.overhead, self.captures)
        for line in (*self.approximations, *self.notes):
            logger.debug("%s", line)

    def add_note(self, note: str) -> None:
        if note not in self.notes:
            self.notes.append(note)

    def add_approximation(self, description: str) -> None:
        if description not in self.approximations:
            self.approximations.append(description)
