"""Identifies which transformer calls of an evaluation, and which chunks of their batches, are conditional branches.

The branches of one sample enter the loop's result in the same way, apart from their weights. So their gradients are
parallel, and those of different samples are not. The calls with parallel gradients form a *window*. A loop has several
if it predicts tiles or groups of frames separately, and each has its own cond and its own correction.

cond is the only branch of its window with a positive weight. If that leaves it open, nominal scales decide.
"""

import math
from collections.abc import Hashable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, partial
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import cosine_similarity, normalize

from s2fast.pipelines.tape import Tape
from s2fast.pipelines.tape_gradients import TapeGradients, Weighting, compute_gradients, find_zero_rows
from s2fast.runtime.discovery.registry import is_cond_first
from s2fast.utils.call_args import FULL_BATCH, BatchChunk, CallArgs, get_batch_size, get_leaves, get_samples
from s2fast.utils.traced_tensor import TracedTensor

MAX_CHUNK_COUNT = 4  # branches in one batch
MAX_CACHED_ANALYSES = 256
MIN_POSITIVE_WEIGHT = 1e-6
# Weights are normalized to a sum of 1. Above these magnitudes, their sum was in fact zero.
MAX_ACTUAL_WEIGHT, MAX_NOMINAL_WEIGHT = 1e5, 20
# The cosine between gradients is near ±1 for two branches of one sample, and near 0 for two samples.
MIN_BRANCH_COSINE = 0.5
MAX_SAMPLE_COSINE = 0.9

UNTRACED_PREDICTION = "passed scheduler.step a prediction that cannot be traced to its transformer"
LEAKED_PREDICTION = "copies a prediction to an array or a module, where it cannot be traced"

type BatchKey = tuple[int, int]  # the batch size, and the number of chunks that have equal latents


class CondLocation(NamedTuple):
    """cond is `chunk` of the batch of the transformer call `call_index`."""

    call_index: int = 0
    chunk: BatchChunk = FULL_BATCH


@dataclass(frozen=True)
class BranchLayout:
    """For each transformer call, the cond whose correction it gets, or None if the loop does not use the call."""

    conds: tuple[CondLocation | None, ...] = (CondLocation(),)

    @property
    def used_call_indices(self) -> list[int]:
        return [index for index, cond in enumerate(self.conds) if cond]

    @property
    def chunk(self) -> BatchChunk:
        """That of the cond that runs first."""
        return min(filter(None, self.conds), key=lambda cond: cond.call_index).chunk

    def get_cond(self, call_index: int) -> CondLocation | None:
        """A call beyond the layout is assumed to be another branch of the last window."""
        return self.conds[call_index] if call_index < len(self.conds) else [*filter(None, self.conds)][-1]

    def is_cfg_off(self, call_count: int = 0) -> bool:
        """Return whether each used call, of at least `call_count`, has cond alone."""
        return all(self.get_cond(x) in (None, CondLocation(x)) for x in range(max(call_count, len(self.conds))))

    def has_separate_uncond_call(self, call_index: int) -> bool:
        """Return whether cond fills the batch of call `call_index`, and the next call is in the same window."""
        return self.conds[call_index : call_index + 2] == (CondLocation(call_index),) * 2

    def remove_unused_calls(self) -> "BranchLayout":
        if all(self.conds):
            return self
        indices = self.used_call_indices
        return BranchLayout(tuple(x._replace(call_index=indices.index(x.call_index)) for x in self.conds if x))


@dataclass(frozen=True)
class BranchAnalysis:
    """
    Attributes:
        single_branch_mask: A bit for each call that is the only branch of its window.
        is_cacheable: False if other scales could give another layout, as when a branch has weight 0.
        is_direct: Whether the scheduler receives the prediction without negation, conversion or reshaping.
        is_complete: Whether every row of every call is used. If not, a later `scheduler.step` may use the others.
        is_stacked: Whether each call is a window of its own, and fills other rows of the result than the other calls.
        used_output_mask: A boolean mask over dim 1 of cond, true where the value reaches the scheduler.
    """

    layout: BranchLayout
    single_branch_mask: int = 0
    is_cacheable: bool = False
    is_direct: bool = True
    is_complete: bool = True
    is_stacked: bool = False
    used_output_mask: Tensor | None = None


class BranchDetectionError(Exception):
    """`args` are the cause, as a predicate with the pipeline as its subject, and optionally a remedy."""


class ConstantOutputError(BranchDetectionError):
    """Every branch has weight 0."""


class _AmbiguousCondError(BranchDetectionError):
    """The weights do not identify cond."""


class _Window(NamedTuple):
    """`locations` has each branch, and `gradients` has shape (branches, samples, ..., draws)."""

    locations: list[CondLocation]
    gradients: Tensor

    @property
    def call_indices(self) -> list[int]:
        return sorted({location.call_index for location in self.locations})


class BranchLayoutCache:
    """The results of branch detection that a compiled pipeline keeps between calls.

    Attributes:
        layouts: The last layout for each batch key. It only avoids a rerun, since every evaluation is analyzed.
        analyses: By `Tape.get_program`, which determines the analysis.
    """

    def __init__(self) -> None:
        self.layouts: dict[BatchKey, BranchLayout] = {}
        self.analyses: dict[Hashable, BranchAnalysis] = {}

    @staticmethod
    def get_batch_key(call_args: CallArgs) -> BatchKey:
        """Compare the chunks of the latents in `call_args`, which synchronizes with the device."""
        samples, batch_size = get_samples(call_args), get_batch_size(call_args)
        for chunk_count in range(MAX_CHUNK_COUNT, 1, -1):
            if batch_size % chunk_count == 0:
                size = batch_size // chunk_count
                first, *others = (get_leaves(samples[i * size : (i + 1) * size]) for i in range(chunk_count))
                if all(all(map(torch.equal, first, other)) for other in others):
                    return batch_size, chunk_count
        return batch_size, 1

    def predict_layout(self, batch_key: BatchKey, model: nn.Module) -> BranchLayout:
        """Return the last layout for `batch_key`, or else the usual one for `model`."""
        if layout := self.layouts.get(batch_key):
            return layout
        _, repeat_count = batch_key
        chunk_count = 3 if repeat_count == 3 else min(repeat_count, 2)
        chunk = BatchChunk(0 if chunk_count == 1 or is_cond_first(model) else 1, chunk_count)
        return BranchLayout((CondLocation(0, chunk),))

    def store_layout(self, batch_key: BatchKey, layout: BranchLayout) -> None:
        self.layouts[batch_key] = layout.remove_unused_calls()


class BranchDetector:
    """Caches `detect_branches`, which synchronizes with the device, for the evaluations of one loop.

    Args:
        branch_names: `Description.branches`.
        program_analyses: `BranchLayoutCache.analyses`, which has the results of earlier loops.
    """

    def __init__(self, branch_names: Sequence[str], program_analyses: dict[Hashable, BranchAnalysis]) -> None:
        self._branch_names, self._program_analyses = branch_names, program_analyses
        self._structure_analyses: dict[Hashable, BranchAnalysis] = {}  # by `Tape.structure` and output indices

    def analyze_tape(self, tape: Tape, outputs: Sequence[TracedTensor]) -> BranchAnalysis:
        """Return the result of `detect_branches`."""
        if (key := (tape.structure, *(x.metadata.index for x in outputs))) in self._structure_analyses:
            return self._structure_analyses[key]
        if (analysis := self._get_program_analysis(tape, outputs)).is_cacheable:
            self._structure_analyses[key] = analysis
        return analysis

    def _get_program_analysis(self, tape: Tape, outputs: Sequence[TracedTensor]) -> BranchAnalysis:
        if (program := tape.get_program(*outputs)) is None:
            return detect_branches(tape, outputs, self._branch_names)
        if program not in self._program_analyses:
            if len(self._program_analyses) >= MAX_CACHED_ANALYSES:
                self._program_analyses.clear()
            self._program_analyses[program] = detect_branches(tape, outputs, self._branch_names)
        return self._program_analyses[program]


def detect_branches(tape: Tape, outputs: Sequence[TracedTensor], branch_names: Sequence[str]) -> BranchAnalysis:
    """Analyze the gradients of `outputs`, which are the scheduler's inputs or the next latents.

    Raises:
        BranchDetectionError: The gradients do not show the layout.
    """
    get_gradients = cache(partial(_compute_gradients, tape, outputs))

    def analyze_gradients(weighting: Weighting, names: Sequence[str] = (), is_strict: bool = False) -> BranchAnalysis:
        return _analyze_gradients(tape, outputs, get_gradients(weighting), weighting, names, is_strict)

    with suppress(_AmbiguousCondError, ConstantOutputError):
        return analyze_gradients(Weighting.ACTUAL, is_strict=True)
    with suppress(_AmbiguousCondError, ConstantOutputError):
        return analyze_gradients(Weighting.NOMINAL)
    try:
        return analyze_gradients(Weighting.ACTUAL, branch_names)
    except _AmbiguousCondError:
        with suppress(_AmbiguousCondError, ConstantOutputError):
            return analyze_gradients(Weighting.WITHOUT_EDITS)
        raise


def _compute_gradients(tape: Tape, outputs: Sequence[TracedTensor], weighting: Weighting) -> TapeGradients:
    try:
        return compute_gradients(tape, outputs, weighting)
    except RuntimeError as error:
        raise BranchDetectionError(f"combines its predictions non-differentiably ({str(error)[:60]}…)") from error


def _analyze_gradients(
    tape: Tape,
    outputs: Sequence[TracedTensor],
    gradients: TapeGradients,
    weighting: Weighting,
    branch_names: Sequence[str],
    is_strict: bool,
) -> BranchAnalysis:
    """With `is_strict`, raise `_AmbiguousCondError` if a scale of 0 or one of varying sign can have hidden a branch."""
    windows = _find_windows(tape, outputs, gradients.calls)
    has_zero_rows = any(find_zero_rows(gradient).any() for gradient in gradients.calls)
    has_difference = any(entry.lineage.is_difference or entry.op.name == "lerp" for entry in tape.operations)
    if is_strict and has_difference and (has_zero_rows or any(len(window.locations) == 1 for window in windows)):
        raise _AmbiguousCondError
    is_stacked = len(windows) > 1 and _are_stacked(windows, gradients.cotangents)
    totals = [sum(gradients.call_sums[i] for i in window.call_indices) for window in windows]
    if min(totals) < 0 < max(totals) and not is_stacked:
        raise _AmbiguousCondError("subtracts predictions that cover different parts of the latents")

    conds: list[CondLocation | None] = [None] * len(tape.leaves)
    single_branch_mask, has_zero_weight = 0, False
    for window in windows:
        if _has_parallel_samples(window.gradients.sum(0)):
            raise BranchDetectionError("interleaves the samples of different branches in its batch")
        weights = _compute_branch_weights(window.gradients)
        has_zero_weight |= not all(weights)
        max_weight = MAX_ACTUAL_WEIGHT if weighting is Weighting.ACTUAL else MAX_NOMINAL_WEIGHT
        cond = window.locations[_select_cond_branch(weights, max_weight, branch_names)]
        for index in window.call_indices:
            conds[index] = cond
        if sum(map(bool, weights)) == 1:
            single_branch_mask |= 1 << cond.call_index
    if tape.has_leaked and has_zero_weight:
        raise BranchDetectionError(LEAKED_PREDICTION)
    if tape.untraced_branches and has_zero_weight and weighting is Weighting.ACTUAL:  # that branch may be cond
        raise _AmbiguousCondError("sums an untraced branch and a branch with weight 0")

    cond_gradient, total_gradient = gradients.calls[cond.call_index].abs(), windows[-1].gradients.sum(0)
    has_same_shape = len(windows) == 1 and cond_gradient.shape[1:] == total_gradient.shape[1:]
    has_output_mask = len(windows) == 1 and cond_gradient.ndim > 2
    return BranchAnalysis(
        BranchLayout(tuple(conds)),
        single_branch_mask,
        is_cacheable=not has_zero_weight or weighting is not Weighting.ACTUAL,
        is_direct=has_same_shape and _matches_cotangents(total_gradient, gradients.cotangents),
        is_complete=not has_zero_rows,
        is_stacked=is_stacked,
        used_output_mask=cond_gradient.transpose(0, 1).flatten(1).any(1) if has_output_mask else None,
    )


def _find_windows(tape: Tape, outputs: Sequence[TracedTensor], call_gradients: list[Tensor]) -> list[_Window]:
    """Group the calls with a nonzero gradient, and those of a matching shape that the loop uses with weight 0."""
    nonzero_indices = [index for index, gradient in enumerate(call_gradients) if gradient.any()]
    if tape.has_leaked and len(nonzero_indices) < len(call_gradients) and nonzero_indices:
        raise BranchDetectionError(LEAKED_PREDICTION)
    if not nonzero_indices:
        raise ConstantOutputError(LEAKED_PREDICTION if tape.has_leaked else "gives each prediction a weight of 0")
    zero_weight_indices = [
        index
        for index in range(len(call_gradients))
        if index not in nonzero_indices and any(x.metadata.lineage.call_mask >> index & 1 for x in outputs)
    ]
    windows: list[_Window] = []
    for index in nonzero_indices + zero_weight_indices:
        for position, window in enumerate(windows):
            if extended := _split_branches(call_gradients, sorted([*window.call_indices, index])):
                windows[position] = extended
                break
        else:
            if index in nonzero_indices and (new_window := _split_branches(call_gradients, [index])):
                windows.append(new_window)
    return windows


def _split_branches(call_gradients: list[Tensor], call_indices: list[int]) -> _Window | None:
    """Split those calls into the most chunks whose gradients are all parallel. Return None if no split has that."""
    untrimmed = [call_gradients[index] for index in call_indices]
    gradients = trim_to_common_suffix(*untrimmed)
    if gradients is None or any(
        x is not y and x.count_nonzero() != y.count_nonzero() for x, y in zip(gradients, untrimmed, strict=True)
    ):
        return None
    min_batch_size = min(map(len, gradients))
    for split_count in range(MAX_CHUNK_COUNT, 0, -1):
        sample_count, remainder = divmod(min_batch_size, split_count)
        if remainder or any(len(gradient) % sample_count for gradient in gradients):
            continue
        branch_gradients = _stack_branches(gradients, sample_count)
        vectors = branch_gradients.flatten(1)
        norms = vectors.norm(dim=1)
        is_parallel = cosine_similarity(vectors, vectors[norms.argmax()][None]).abs() > MIN_BRANCH_COSINE
        if (is_parallel | (norms == 0)).all():
            chunk_counts = zip(call_indices, (len(gradient) // sample_count for gradient in gradients), strict=True)
            locations = [CondLocation(call, BatchChunk(i, count)) for call, count in chunk_counts for i in range(count)]
            return _Window(locations, branch_gradients)
    return None


def _are_stacked(windows: list[_Window], cotangents: Tensor) -> bool:
    """Return whether each window has one branch, and the result has as many rows as all of them together."""
    row_count = sum(window.gradients.shape[1] for window in windows)
    return all(len(window.locations) == 1 for window in windows) and row_count == len(cotangents)


def _stack_branches(batches: Sequence[Tensor], sample_count: int) -> Tensor:
    """Return the concatenated `batches` with shape (branches, sample_count, ...)."""
    return torch.cat(list(batches)).unflatten(0, (-1, sample_count))


def _has_parallel_samples(total_gradient: Tensor) -> bool:
    """Return whether two rows of `total_gradient`, of shape (samples, ..., draws), are branches of one sample."""
    if len(total_gradient) <= 1 or total_gradient.ndim <= 2:
        return False
    directions = normalize(total_gradient.flatten(1))
    return bool((directions @ directions.T).triu(1).abs().max() > MAX_SAMPLE_COSINE)


def _compute_branch_weights(branch_gradients: Tensor) -> list[float]:
    """Return each branch's weight in the scheduler's input, normalized to a sum of 1."""
    total_gradient = branch_gradients.sum(0)
    return (branch_gradients.flatten(1) @ total_gradient.flatten() / total_gradient.square().sum()).tolist()


def _select_cond_branch(weights: list[float], max_weight: float, branch_names: Sequence[str]) -> int:
    if not all(abs(weight) <= max_weight for weight in weights):
        raise _AmbiguousCondError(f"sums {len(weights)} branches whose weights add up to 0")
    positive_indices = [index for index, weight in enumerate(weights) if weight > MIN_POSITIVE_WEIGHT]
    if len(positive_indices) == 1:
        return positive_indices[0]
    if len(branch_names) == len(weights):
        return branch_names.index("cond")
    raise _AmbiguousCondError(
        f"sums {len(weights)} branches whose weights do not identify the conditional one",
        "Name them in s2fast.Description(branches=...).",
    )


def _matches_cotangents(total_gradient: Tensor, cotangents: Tensor) -> bool:
    """Return whether the gradient is about a positive multiple of `cotangents`, as it is for a weighted sum."""
    if total_gradient.ndim != cotangents.ndim:
        return False
    overlap = tuple(slice(min(sizes)) for sizes in zip(total_gradient.shape, cotangents.shape, strict=True))
    actual, expected = total_gradient[overlap].flatten(), cotangents[overlap].flatten()
    return bool(actual @ expected > MIN_BRANCH_COSINE * expected.norm() * actual.norm())


def compute_cfg_effect(
    tape: Tape, outputs: Sequence[TracedTensor], layout: BranchLayout, predictions: Sequence[Tensor]
) -> float:
    """Return ‖guided − cond‖ / ‖cond‖ in the first window, where guided is `predictions` with the loop's weights.

    The weights are computed again, since a cached `layout` applies to every λ. The result is NaN if they are
    undefined, as when the loop zeroes the step.
    """
    location = next(filter(None, layout.conds))
    call_indices = [index for index, cond in enumerate(layout.conds) if cond == location]
    if (suffixes := trim_to_common_suffix(*(predictions[i].float() for i in call_indices))) is None:
        return math.nan
    cond = location.chunk.slice_tensor(suffixes[call_indices.index(location.call_index)])
    try:
        call_gradients = compute_gradients(tape, outputs, Weighting.ACTUAL).calls
        gradients = trim_to_common_suffix(*(call_gradients[i] for i in call_indices)) or ()
        branch_gradients, branches = _stack_branches(gradients, len(cond)), _stack_branches(suffixes, len(cond))
    except RuntimeError:
        return math.nan
    difference = torch.tensordot(cond.new_tensor(_compute_branch_weights(branch_gradients)), branches - cond, dims=1)
    is_used = branch_gradients.any(0).any(-1)
    return float((difference * is_used).norm() / (cond * is_used).norm())


def trim_to_common_suffix(*tensors: Tensor) -> tuple[Tensor, ...] | None:
    """Return views with the same length in dim 1, or None if a later dimension differs.

    Some models also predict for their text tokens, which come first and differ in number between branches.
    """
    shapes = {tensor.shape[1:] for tensor in tensors}
    if len(shapes) == 1:
        return tensors
    if len({shape[1:] for shape in shapes}) > 1 or not all(shapes):
        return None
    return tuple(tensor[:, tensor.shape[1] - min(shapes)[0] :] for tensor in tensors)
