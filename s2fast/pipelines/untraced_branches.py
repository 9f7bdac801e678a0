"""Finds the branches of a loop's sum that no intercepted call has returned.

Such an uncond comes from a cache, another model or another thread. It lacks the correction, so the sum would have λ
times the correction. On the tape it is an offset, as are the latents in a conversion and the image in a blend:

    u + λ·(c − u)    a branch: it is subtracted from the prediction, and the difference is added to either of them
    x − σ·v          a conversion: the offset is a multiple of the latents, or a guided value of an earlier step
    v + η·(w − v)    a blend: the prediction is subtracted, and keeps a weight in [0, 1]
    v + η·(x₀ − w)   also a blend: the difference has a converted prediction, and lowers the weight of v
    λ·c + k          undecidable, since k may be (1 − λ)·u

So is an offset that any other operation adds, such as `addcmul` or a sum over a stack.
"""

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import cosine_similarity

from s2fast.pipelines.branch_detection import LEAKED_PREDICTION, BranchDetectionError
from s2fast.pipelines.lineage import SCALING_OP_NAMES, SUBTRACTION_OP_NAMES, get_uncorrected, is_full_size, is_statistic
from s2fast.pipelines.stale_tensors import Origin
from s2fast.pipelines.tape import Tape, TapeEntry, UntracedBranch, get_sum_weights
from s2fast.pipelines.tape_perturbation import PerturbedTape, Term, is_binary_sum
from s2fast.utils.call_args import get_leaves
from s2fast.utils.traced_tensor import TracedTensor

GAIN_TOLERANCE = 5e-3
MIN_LATENTS_COSINE = 0.999  # a multiple of the latents, apart from rounding
MIN_COPY_COSINE = 0.9999
MIN_PREDICTION_COSINE = 0.3  # between the predictions of two trained models for the same latents
MAX_BRANCH_VARIATION_COSINE = 0.9  # it is 1 for two multiples of one branch
UNDECIDABLE = (
    "sums a prediction and an untraced tensor that may be another branch",
    "Write the sum as uncond + scale * (cond - uncond), and call the transformer for cond.",
)


class LoopContext(NamedTuple):
    """
    Attributes:
        has_manual_update: Whether the outputs are the next latents, and not the input of `scheduler.step`.
        has_earlier_update: Whether such an update has produced the current latents, which thus have an `Origin`.
        has_worker_call: Whether another thread has called the transformer, so that an offset may be cond.
    """

    has_manual_update: bool
    has_earlier_update: bool
    has_worker_call: bool


@dataclass(frozen=True)
class OpenDifference:
    """A difference of `prediction` and `offset` that is not yet added to anything.

    Attributes:
        branches: The entries that form it. There are several if the loop has summed such differences.
        sign: That of the prediction in the loop's formula, without the values of the scales.
    """

    branches: dict[int, UntracedBranch]
    prediction: Term
    offset: Term
    sign: int


@dataclass(frozen=True)
class NodeState:
    """
    Attributes:
        reference_gain: The magnitude of the gain after the last conversion.
        undecidable: The entries that the tensor depends on, and that add an offset to a scaled prediction.
        last_offset: The index of the last entry that added an offset.
        interpolations: The keys in `untraced_branches` that the tensor depends on, and that are for CFG with λ ≤ 1.
        has_traced_difference: Whether the tensor depends on a difference of two traced tensors.
    """

    difference: OpenDifference | None = None
    reference_gain: float | None = None
    undecidable: frozenset[int] = frozenset()
    last_offset: int | None = None
    interpolations: frozenset[int] = frozenset()
    has_traced_difference: bool = False

    def add_undecidable(self, entry: TapeEntry) -> "NodeState":
        """Return a copy whose `undecidable` also has `entry`."""
        return replace(self, undecidable=self.undecidable | {entry.index})


class UntracedBranchDetector:
    """Caches the analysis, which synchronizes with the device, for the evaluations of one loop."""

    def __init__(self) -> None:
        self._results: dict[Hashable, dict[int, UntracedBranch]] = {}

    def find_branches(
        self,
        tape: Tape,
        outputs: Sequence[TracedTensor],
        latents: Sequence[Tensor],
        context: LoopContext,
    ) -> dict[int, UntracedBranch]:
        """Return the value for `tape.untraced_branches`. `latents` has the transformer's and scheduler's inputs.

        Raises:
            BranchDetectionError: An offset on which `outputs` depend may or may not be a branch.
        """
        if not tape.has_untraced_tensors:
            return {}
        origins = tuple(entry.origin for entry in tape.operations)
        scale_ranges = tuple((x > 0, abs(x) >= 1, abs(x) > 1) for x in tape.scalar_operands)
        output_indices = tuple(x.metadata.index for x in outputs)
        key = tape.structure, origins, scale_ranges, output_indices, context
        if key not in self._results:
            with torch.no_grad():
                self._results[key] = _TapeAnalyzer(tape, latents, context).find_branches(outputs)
        return self._results[key]


class _TapeAnalyzer:
    """Visits the operations of one tape in order."""

    def __init__(self, tape: Tape, latents: Sequence[Tensor], context: LoopContext) -> None:
        self._tape, self._latents, self._context = tape, latents, context
        self._states: dict[int, NodeState] = {}
        self._branches: dict[int, UntracedBranch] = {}
        self._branch_offsets: list[Tensor] = []
        self._blended_offsets: list[Tensor] = []
        self._interpolations: set[int] = set()
        # `torch.tensor(cond - uncond)` copies its argument without an operation on the tape.
        used_indices = {x.metadata.root.index for entry in tape.operations for x in entry.op.operands}
        entries = (x for x in tape.operations if x.lineage.is_difference and not x.lineage.has_offset)
        differences = (x for entry in entries for x in entry.outputs)
        self._unused_differences = [x.value.float() for x in differences if x.metadata.root.index not in used_indices]
        self._perturbed_tape = PerturbedTape(tape, self._may_be_branch)

    def find_branches(self, outputs: Sequence[TracedTensor]) -> dict[int, UntracedBranch]:
        for entry in self._tape.operations:
            state = self._visit_entry(entry)
            self._states.update((x.metadata.root.index, state) for x in entry.outputs)
        for state in map(self._get_state, outputs):
            # The last offset of an update is not scaled any more, so it is the latents or noise.
            update_offset = state.last_offset if self._context.has_manual_update else None
            if state.undecidable - self._branches.keys() - {update_offset}:
                raise BranchDetectionError(*UNDECIDABLE)
        if any(torch.equal(x, y) for x in self._branch_offsets for y in self._blended_offsets):
            raise BranchDetectionError(*UNDECIDABLE)
        return self._branches

    def _get_state(self, value: object) -> NodeState:
        index = value.metadata.root.index if isinstance(value, TracedTensor) else -1
        return self._states.get(index, NodeState())

    def _visit_entry(self, entry: TapeEntry) -> NodeState:
        """Run `entry`, and return the state of its outputs."""
        terms = [self._perturbed_tape.measure_term(entry, x) for x in (0, 1)] if is_binary_sum(entry) else []
        has_added_offset = self._perturbed_tape.run_entry(entry)
        if not entry.outputs or is_statistic(entry.op, entry.uncorrected_outputs):
            return NodeState()
        states = list(map(self._get_state, entry.op.operands))
        state = NodeState(
            next((x.difference for x in states if x.difference), None),
            next((x.reference_gain for x in states if x.reference_gain), None),
            frozenset().union(*(x.undecidable for x in states)),
            max((x.last_offset for x in states if x.last_offset is not None), default=None),
            frozenset().union(*(x.interpolations for x in states)),
            entry.lineage.is_difference or any(x.has_traced_difference for x in states),
        )
        if has_added_offset and not any(term.is_constant for term in terms):
            return replace(state.add_undecidable(entry), last_offset=entry.index)
        if terms:
            known_interpolations = set(self._interpolations)
            state = self._visit_sum(entry, state, *terms)
            return replace(state, interpolations=state.interpolations | (self._interpolations - known_interpolations))
        if state.difference and entry.op.name == "neg":
            return replace(state, difference=replace(state.difference, sign=-state.difference.sign))
        # The operation may add the difference to a branch, even with weight 0.
        if state.difference and (self._has_prediction_operand(entry) or self._has_untraced_summand(entry)):
            return state.add_undecidable(entry)
        return state

    def _visit_sum(self, entry: TapeEntry, state: NodeState, first: Term, second: Term) -> NodeState:
        for term, other in ((first, second), (second, first)):
            if difference := self._get_state(term.argument).difference:
                if other.is_constant and other.value.any():
                    state = replace(state, last_offset=entry.index)
                return replace(state, difference=self._add_to_difference(entry, difference, term, other))
        if first.is_constant != second.is_constant:
            return self._add_offset(entry, state, *((second, first) if first.is_constant else (first, second)))
        if first.is_constant and self._context.has_worker_call:  # the traced branch may have weight 0
            return state.add_undecidable(entry)
        if all(self._get_state(x.argument).interpolations for x in (first, second)) and _is_cfg(entry, first, second):
            for index in state.interpolations:  # each branch was blended with an offset before CFG
                self._branches.pop(index, None)
        return state

    def _has_prediction_operand(self, entry: TapeEntry) -> bool:
        """Return whether an operand depends on a prediction, has its size, and holds no open difference."""
        return any(
            lineage.call_mask
            and is_full_size(x.value, self._tape.leaves[0].value)
            and not self._get_state(x).difference
            for x, lineage in zip(entry.op.operands, entry.operand_lineages, strict=True)
        )

    def _has_untraced_summand(self, entry: TapeEntry) -> bool:
        tensors = (x for x in get_leaves(entry.op.call_args) if type(x) is Tensor)
        return entry.op.name not in SCALING_OP_NAMES and any(self._may_be_branch(entry, x) and x.any() for x in tensors)

    def _may_be_branch(self, entry: TapeEntry, tensor: Tensor) -> bool:
        """Return whether an untraced operand of `entry` has a prediction's size, and is not known to be latents."""
        references = (entry.op.operands[0].value, self._tape.leaves[0].value)
        if entry.origin is not Origin.UNKNOWN or not any(is_full_size(tensor, x) for x in references):
            return False
        return not any(_compute_cosine(tensor.float(), x) > MIN_LATENTS_COSINE for x in self._latents)

    def _add_offset(self, entry: TapeEntry, state: NodeState, prediction: Term, offset: Term) -> NodeState:
        if not offset.value.any() or (_is_zero(prediction.gain) and not self._context.has_worker_call):
            return state
        if any(_compute_cosine(offset.value, x) > MIN_COPY_COSINE for x in self._unused_differences):
            raise BranchDetectionError(LEAKED_PREDICTION)
        weighted_gain = prediction.gain * get_sum_weights(entry.op)[prediction.position]
        magnitude = float(weighted_gain.abs().max())
        if self._is_conversion(entry, prediction, offset):
            return replace(state, reference_gain=magnitude, last_offset=entry.index)
        if self._context.has_worker_call:
            state = state.add_undecidable(entry)
        name, source = entry.op.name, UntracedBranch(offset.position, entry.index, prediction.position)
        sign = 1 if prediction.position == (1 if name == "lerp" else 0) else -1
        difference = OpenDifference({entry.index: source}, prediction, offset, sign)
        if name == "lerp":
            self._close_difference(difference, weighted_gain)
            return state
        scale = magnitude / (state.reference_gain or 1)
        is_scaled = min(abs(scale - 1), abs(magnitude - 1)) > GAIN_TOLERANCE
        if scale > 1:
            may_be_cfg = not self._has_cfg(prediction) or _resembles_prediction(offset, prediction)
        else:
            may_be_cfg = (
                name == "add" and _is_uniform(weighted_gain) and self._may_be_interpolated_cfg(entry, prediction)
            )
        if is_scaled and may_be_cfg:
            state = state.add_undecidable(entry)
        return replace(state, difference=None if name == "add" else difference, last_offset=entry.index)

    def _add_to_difference(
        self, entry: TapeEntry, difference: OpenDifference, term: Term, base: Term
    ) -> OpenDifference | None:
        """Handle the sum of `base` and `term`, which holds `difference`. Return the difference if it stays open."""
        if entry.op.name in SUBTRACTION_OP_NAMES and term.position == 1:
            difference = replace(difference, sign=-difference.sign)
        if not base.is_constant and (other := self._get_state(base.argument).difference):
            if min(difference.sign, other.sign) < 0:
                raise BranchDetectionError(*UNDECIDABLE)
            return replace(difference, branches=difference.branches | other.branches)
        needs_correction = _is_zero(base.gain)
        if base.is_constant:
            if not base.value.any() or entry.origin is Origin.GUIDED:
                return difference
            if self._is_conversion(entry, difference.prediction, base):
                return None
            is_undecidable = not self._get_state(term.argument).undecidable.isdisjoint(difference.branches)
            if is_undecidable and _compute_cosine(base.value, difference.offset.value) < MIN_COPY_COSINE:
                return None  # `base` may be the latents, which the model has seen only in windows
        elif needs_correction and base.lineage.is_difference and not base.lineage.has_offset:
            return difference
        if term.gain.shape != difference.prediction.gain.shape:
            raise BranchDetectionError(*UNDECIDABLE)
        weights = get_sum_weights(entry.op)
        term_gain, base_gain = (weights[x.position] * x.gain for x in (term, base))
        is_opposed = not needs_correction and bool((term_gain * base_gain <= 0).all())
        if is_opposed and difference.prediction.lineage.has_offset and not _has_equal_gain(base, difference.prediction):
            self._blended_offsets.append(difference.offset.value)
            return None
        if self._close_difference(difference, term_gain + base_gain) and needs_correction:
            self._branches[entry.index] = replace(next(iter(difference.branches.values())), position=base.position)
            if self._interpolations.issuperset(difference.branches):
                self._interpolations.add(entry.index)
        return None

    def _close_difference(self, difference: OpenDifference, gain: Tensor) -> bool:
        """Return whether the offset is a branch, and record it. `gain` is that of the sum that has the difference."""
        prediction = difference.prediction
        weights = (gain / prediction.gain)[(prediction.gain != 0).expand_as(gain)]
        if not weights.numel():
            return False
        min_weight, max_weight = map(float, weights.aminmax())
        if min_weight >= -GAIN_TOLERANCE and max_weight <= 1 + GAIN_TOLERANCE:
            is_branch = difference.sign > 0 and _is_uniform(weights) and not self._has_cfg(prediction)
            self._interpolations.update(difference.branches if is_branch else ())
        elif max_weight > 1 or difference.sign > 0:
            is_branch = True
        else:  # the untraced tensor is cond
            raise BranchDetectionError(*UNDECIDABLE)
        (self._branch_offsets if is_branch else self._blended_offsets).append(difference.offset.value)
        if is_branch:
            self._branches |= difference.branches
        return is_branch

    def _is_conversion(self, entry: TapeEntry, prediction: Term, offset: Term) -> bool:
        """A noise prediction is nearly parallel to the latents, so `offset` must be closer to them than to it."""
        if entry.origin is Origin.GUIDED:
            return True
        min_cosine = max(MIN_LATENTS_COSINE, _compute_cosine(offset.value, get_uncorrected(prediction.argument)) - 1e-6)
        return any(_compute_cosine(offset.value, x) > min_cosine for x in self._latents)

    def _has_cfg(self, prediction: Term) -> bool:
        """Without a difference, the sums in a buffer join windows, and not branches."""
        may_have_cfg = not self._tape.has_buffers or self._get_state(prediction.argument).has_traced_difference
        return may_have_cfg and prediction.lineage.is_branch_sum

    def _may_be_interpolated_cfg(self, entry: TapeEntry, prediction: Term) -> bool:
        """Return whether adding an offset to the downscaled `prediction` can be CFG with λ < 1."""
        if self._has_cfg(prediction) or entry.origin is Origin.MIXED:
            return False
        return not self._context.has_manual_update or (
            self._context.has_earlier_update and not prediction.lineage.has_offset
        )


def _is_cfg(entry: TapeEntry, first: Term, second: Term) -> bool:
    """Return whether `entry` subtracts one branch from another."""
    gains = (weight * term.gain for weight, term in zip(get_sum_weights(entry.op), (first, second), strict=True))
    has_opposite_signs = math.prod(float(gain.sum()) for gain in gains) < 0
    return has_opposite_signs and _compute_cosine(first.variation, second.variation) < MAX_BRANCH_VARIATION_COSINE


def _resembles_prediction(offset: Term, prediction: Term) -> bool:
    return _compute_cosine(offset.value, get_uncorrected(prediction.argument)) > MIN_PREDICTION_COSINE


def _has_equal_gain(first: Term, second: Term) -> bool:
    return torch.allclose(first.gain, second.gain, rtol=GAIN_TOLERANCE, atol=GAIN_TOLERANCE / 10)


def _is_zero(gain: Tensor) -> bool:
    return bool(gain.abs().max() < GAIN_TOLERANCE / 10)


def _is_uniform(gain: Tensor) -> bool:
    return bool(gain.max() - gain.min() <= 2 * GAIN_TOLERANCE * gain.abs().max().clamp(min=1))


def _compute_cosine(x: Tensor, y: Tensor) -> float:
    """Return |cos| on the leading elements that both have in each dimension. A model's input can have more."""
    if x.ndim == y.ndim and min(x.shape[1:].numel(), y.shape[1:].numel()) == x.shape[1:].numel():
        overlap = tuple(slice(min(sizes)) for sizes in zip(x.shape, y.shape, strict=True))
        x, y = x[overlap], y[overlap]
    if x.numel() != y.numel():
        return 0
    return float(cosine_similarity(x.flatten(), y.flatten().to(x), dim=0).abs())
