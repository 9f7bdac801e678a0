"""Gives each sample of a batch the correction that it would get in a call of its own.

The mask order advances only at guided steps, so two samples share their masks only if ω is 0 at the same steps.
"""

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate, pairwise

from torch import Tensor

from s2fast.errors import UnsupportedError
from s2fast.guidance.schedule import ScheduledStep
from s2fast.ops.combine import compute_subnetwork_delta
from s2fast.ops.op import upcast_to_fp32
from s2fast.options import Options, StepMasks
from s2fast.utils.call_args import BatchChunk, CallArgs, get_batch_size, get_samples


@dataclass
class SampleGroup:
    """The samples that share a schedule. Without one ω for each sample, that is the whole batch.

    Attributes:
        options: Their `s2_scale` is the largest of the group's, at each step.
        row_scales: The group's rows of a 2-D `s2_scale`, by row index.
        schedule: From the current step on.
        cached_deltas: By evaluation key, for the steps that reuse the correction.
        masks: Those that run in the current evaluation.
        mask_digest: Of the schedule without forecasts. It is set only in a run with forecasts.
    """

    options: Options
    row_scales: dict[int, tuple[float, ...]] = field(default_factory=dict)
    schedule: Sequence[ScheduledStep] = (ScheduledStep(),)
    cached_deltas: dict[Hashable, Tensor] = field(default_factory=dict)
    masks: StepMasks = ()
    mask_digest: str = ""

    @property
    def step(self) -> ScheduledStep:
        return self.schedule[0]

    def copy_group(self) -> "SampleGroup":
        return SampleGroup(
            self.options, self.row_scales, self.schedule, dict(self.cached_deltas), self.masks, self.mask_digest
        )


def build_sample_groups(options: Options, merges_groups: bool = False) -> list[SampleGroup]:
    """Return one group for each pattern of zeros in `s2_scale`, or with `merges_groups` one for all samples."""
    rows_by_pattern: dict[tuple[bool, ...], dict[int, tuple[float, ...]]] = {}
    for index, row in enumerate(options.sample_scales):
        if any(row):
            rows_by_pattern.setdefault(() if merges_groups else tuple(map(bool, row)), {})[index] = row
    groups = []
    for rows in rows_by_pattern.values():
        max_scales = tuple(map(max, zip(*rows.values(), strict=True)))
        groups.append(
            SampleGroup(replace(options, s2_scale=max_scales if options.step_scale_count else max_scales[0]), rows)
        )
    return groups or [SampleGroup(replace(options, s2_scale=0) if options.sample_scales else options)]


def join_masks(group_masks: Iterable[StepMasks]) -> StepMasks:
    """Return the masks of one plan for all groups. Groups with equal masks share their sub-networks."""
    return sum(dict.fromkeys(group_masks), ())


def split_subs(groups: Sequence[SampleGroup], subs: list[Tensor]) -> list[list[Tensor]]:
    """Return the items of `subs`, which are the results for `join_masks`, that belong to each group."""
    if len(groups) == 1:  # a step cache returns one tensor for any number of masks
        return [subs]
    remaining = iter(subs)
    subs_by_masks = {masks: [next(remaining) for _ in masks] for masks in dict.fromkeys(x.masks for x in groups)}
    return [subs_by_masks[group.masks] for group in groups]


def get_sample_sizes(call_args: CallArgs, chunk: BatchChunk) -> list[int]:
    """Return the relative size of each sample in `chunk` of the batch. They differ only in a list of latents."""
    samples, sample_count = get_samples(call_args), get_batch_size(call_args) // chunk.chunk_count
    if type(samples) is list and all(isinstance(x, Tensor) for x in samples):
        return [x.numel() for x in samples[chunk.index * sample_count :][:sample_count]]
    return [1] * sample_count


def apply_sample_scales(
    cond: Tensor,
    group_subs: Iterable[tuple[SampleGroup, list[Tensor]]],
    step_index: int,
    sample_sizes: list[int],
    samples_per_row: int,
) -> Tensor:
    """Return cond + ω·(mean(subs) − cond) in fp32 or wider, with each sample's ω and subs. It acts as a sub at ω = 1.

    Each ω is a kernel argument, so nothing is copied to the device. A sample with ω = 0 ignores a non-finite sub.
    """
    result, ranges = upcast_to_fp32(cond).clone(), _get_row_ranges(cond, sample_sizes, samples_per_row)
    for group, subs in group_subs:
        delta = compute_subnetwork_delta(cond, subs)
        for index, row in group.row_scales.items():
            if scale := row[step_index if len(row) > 1 else 0]:
                result[ranges[index]].add_(delta[ranges[index]], alpha=scale)
    return result


def _get_row_ranges(prediction: Tensor, sample_sizes: list[int], samples_per_row: int) -> list[slice]:
    """Return the range of dim 0 of `prediction` to which each row of `s2_scale` applies."""
    is_ragged, total_size = len(set(sample_sizes)) > 1, sum(sample_sizes)
    if is_ragged and prediction.ndim == 1 and not any(size * len(prediction) % total_size for size in sample_sizes):
        lengths = [size * len(prediction) // total_size for size in sample_sizes]  # flattened and concatenated
    elif len(prediction) == len(sample_sizes) and not (
        is_ragged and prediction.ndim == 2
    ):  # or several outputs, joined
        lengths = [1] * len(sample_sizes)
    elif len(sample_sizes) == samples_per_row:
        return [slice(None)]
    else:
        raise UnsupportedError(
            f"s2_scale has a row for each sample, but the prediction of shape {tuple(prediction.shape)} does not have "
            f"the {len(sample_sizes)} samples along its first dimension. Pass one s2_scale for the whole batch."
        )
    bounds = [0, *accumulate(lengths)][::samples_per_row]
    return [slice(start, stop) for start, stop in pairwise(bounds)]
