"""Runs a tape on perturbed inputs, one operation at a time, to measure what each operation does to a prediction.

The *gain* of a tensor is its derivative when a constant is added to all predictions.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from s2fast.pipelines.lineage import SUBTRACTION_OP_NAMES, Lineage, get_uncorrected, is_full_size, is_statistic
from s2fast.pipelines.tape import Tape, TapeEntry, ValueGetter, run_without_downcast
from s2fast.pipelines.tape_gradients import draw_leaves, make_noise_source
from s2fast.utils.call_args import map_leaves
from s2fast.utils.traced_tensor import TracedTensor

PERTURBATION = 2**-4
# Scaling a factor by 1 + PERTURBATION changes a product's variation by that fraction. Scaling a summand does not.
MAX_SUM_VARIATION_CHANGE = PERTURBATION / 100
LINEAR_OP_NAMES = SUBTRACTION_OP_NAMES | {"add", "lerp"}


class Term(NamedTuple):
    """An argument of a sum. `variation` is its change when the predictions are replaced with unrelated ones."""

    position: int
    argument: Any
    value: Tensor
    gain: Tensor
    variation: Tensor
    lineage: Lineage

    @property
    def is_constant(self) -> bool:
        """Whether the term depends on no prediction, apart from their statistics."""
        return not self.variation.nan_to_num(1).any()


class PerturbedTape:
    """Five evaluations of `tape`, which `run_entry` advances together. Use it without gradients.

    The predictions are at a base point, at that point plus `PERTURBATION`, or at an unrelated point. The last two
    evaluations repeat the base and the unrelated point, and scale each untraced tensor that `may_be_branch` accepts.
    """

    def __init__(self, tape: Tape, may_be_branch: Callable[[TapeEntry, Tensor], bool]) -> None:
        self._may_be_branch = may_be_branch
        self._buffer_indices: set[int] = set()
        draw_noise = make_noise_source(tape.leaves[0].value.device)
        base = draw_leaves(tape, draw_noise, torch.float32)
        unrelated = [draw_noise(x.shape) for x in base]
        points = base, [x + PERTURBATION for x in base], unrelated, base, unrelated
        evaluators = [_run_with_fixed_statistics] * 3 + [self._run_with_scaled_constants] * 2
        self._evaluations = [
            tape.evaluate_stepwise([x.clone() for x in leaves], evaluator)
            for leaves, evaluator in zip(points, evaluators, strict=True)
        ]
        self._getters = list(map(next, self._evaluations))

    def measure_term(self, entry: TapeEntry, position: int) -> Term:
        """Return argument `position` of `entry`, which must be the next entry to run."""
        argument = entry.op.call_args[0][position]
        if not isinstance(argument, TracedTensor):
            zero = argument.new_zeros((), dtype=torch.float32)
            return Term(position, argument, argument.float(), zero, zero, Lineage())
        base, shifted, unrelated = (get_value(argument).float() for get_value in self._getters[:3])
        lineage = next(
            x for operand, x in zip(entry.op.operands, entry.operand_lineages, strict=True) if operand is argument
        )
        variation = torch.where(unrelated == base, 0, unrelated - base)
        return Term(position, argument, base.clone(), (shifted - base) / PERTURBATION, variation, lineage)

    def run_entry(self, entry: TapeEntry) -> bool:
        """Run the next entry, and return whether it adds a scaled untraced tensor to a prediction, by any operation."""
        self._scale_new_buffer(entry)
        self._getters = list(map(next, self._evaluations))
        return sum(self._remove_scaling(x) for x in entry.outputs if x.value.is_floating_point()) > 0

    def _run_with_scaled_constants(self, entry: TapeEntry, get_value: ValueGetter) -> Any:
        def scale_constant(value: Any) -> Any:
            return value * (1 + PERTURBATION) if type(value) is Tensor and self._may_be_branch(entry, value) else value

        if not is_binary_sum(entry):
            entry = replace(entry, op=entry.op._replace(call_args=map_leaves(scale_constant, entry.op.call_args)))
        return _run_with_fixed_statistics(entry, get_value)

    def _scale_new_buffer(self, entry: TapeEntry) -> None:
        """Scale the initial contents of a buffer at its first view, since the loop may have stored a branch in it."""
        for storage in entry.op.operands[:1]:
            is_storage = any(x.metadata.buffer is storage.metadata for x in entry.outputs)
            if is_storage and storage.metadata.index not in self._buffer_indices:
                self._buffer_indices.add(storage.metadata.index)
                if self._may_be_branch(entry, self._getters[0](storage)):
                    for get_value in self._getters[3:]:
                        get_value(storage).mul_(1 + PERTURBATION)

    def _remove_scaling(self, output: TracedTensor) -> bool:
        """Undo the scaling in `output` if it has reached a prediction. Return whether it did so as a summand."""
        base, _, unrelated, scaled_base, scaled_unrelated = (get_value(output) for get_value in self._getters)
        is_affected = ((unrelated - base).abs() > 0) & ((scaled_base - base).abs() > 0)  # false for NaN
        if not is_affected.any():
            return False
        variation, scaled_variation = (unrelated - base)[is_affected], (scaled_unrelated - scaled_base)[is_affected]
        scaled_base.copy_(base)
        scaled_unrelated.copy_(unrelated)
        return bool((scaled_variation - variation).norm() < MAX_SUM_VARIATION_CHANGE * variation.norm())


def is_binary_sum(entry: TapeEntry) -> bool:
    """Return whether `entry` is a weighted sum of its first two arguments, and both have a prediction's size."""
    if entry.op.name not in LINEAR_OP_NAMES or not entry.outputs:
        return False
    return sum(is_full_size(get_uncorrected(x), entry.outputs[0].value) for x in entry.op.call_args[0][:2]) == 2


def _run_with_fixed_statistics(entry: TapeEntry, get_value: ValueGetter) -> Any:
    outputs = entry.uncorrected_outputs
    if is_statistic(entry.op, outputs):
        return [x.clone() for x in outputs]
    return run_without_downcast(entry.op, get_value, outputs)
