"""Chooses S² options under which a short or shallow call costs what the default call does, or slightly more.

s2fast is faster than compiled S² by the prefix that each sub-network reuses from the full pass, and slower than CFG by
the blocks that the sub-network runs. A reduced call must not have a longer prefix or fewer such blocks.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from s2fast.guidance.mask_pool import build_mask_pool
from s2fast.guidance.schedule import build_schedule, get_step_scales
from s2fast.options import Options, StepMasks

SEED_COUNT = 200


@dataclass(frozen=True)
class Workload:
    """Block evaluations of the sub-networks as fractions of steps × depth: those that run, and those reused."""

    subnetwork_fraction: float
    prefix_fraction: float


def compute_workload(block_counts: Sequence[int], step_count: int, **options: Any) -> Workload:
    """Return the workload of a call with `options` on a model whose block lists have the lengths `block_counts`."""
    parsed_options, depth = Options(**options), sum(block_counts)
    steps = build_schedule(
        build_mask_pool(block_counts, parsed_options), parsed_options, int(parsed_options.s2_seed), step_count, 0, None
    )
    masks = [mask for step in steps if not step.reuses_correction for mask in step.masks]
    evaluated_count, prefix_count = sum(depth - len(mask) - mask[0] for mask in masks), sum(mask[0] for mask in masks)
    return Workload(evaluated_count / (step_count * depth), prefix_count / (step_count * depth))


def select_default_mask_options(block_counts: Sequence[int], step_count: int, default: Workload) -> dict[str, Any]:
    """Return the `interval` and `s2_seed` with which the default masks come closest to `default` in fewer steps."""
    candidates = []
    for guided_count in range(1, step_count + 1):
        for seed in range(SEED_COUNT):
            options = {"interval": (0, guided_count / step_count), "s2_seed": seed}
            workload = compute_workload(block_counts, step_count, **options)
            extra_work = workload.subnetwork_fraction - default.subnetwork_fraction
            lost_prefix = default.prefix_fraction - workload.prefix_fraction
            if extra_work >= 0 and lost_prefix >= 0:
                candidates.append((extra_work + lost_prefix, options))
    if not candidates:
        raise ValueError(f"No seed makes step_count={step_count} as costly as {default}. Increase step_count.")
    return min(candidates, key=lambda candidate: candidate[0])[1]


def select_seed(block_counts: Sequence[int], step_count: int, default: Workload, **options: Any) -> int:
    """Return the `s2_seed` whose sub-networks run the fewest blocks in `step_count` steps, but at least `default`'s."""
    fractions = {
        seed: compute_workload(block_counts, step_count, **options, s2_seed=seed).subnetwork_fraction
        for seed in range(SEED_COUNT)
    }
    seeds = [seed for seed, fraction in fractions.items() if fraction >= default.subnetwork_fraction]
    if not seeds:
        raise ValueError(f"No seed makes step_count={step_count} as costly as {default}. Increase step_count.")
    return min(seeds, key=fractions.get)


def create_baseline_masks(block_counts: Sequence[int], step_count: int, default_step_count: int) -> list[StepMasks]:
    """Return each step's masks, with no larger a fraction of guided steps than the default call has, but at least one.

    A baseline's time depends only on a mask's length, so all guided steps have the same mask, which needs one graph.
    """
    options = Options()
    default_guided_count = sum(map(bool, get_step_scales(options, default_step_count)))
    guided_count = max(default_guided_count * step_count // default_step_count, 1)
    start, entry = (step_count - guided_count) // 2, build_mask_pool(block_counts, options).unique_step_masks[0]
    return [entry if start <= index < start + guided_count else () for index in range(step_count)]


def select_shallow_options(depth: int, step_count: int, default: Workload) -> dict[str, Any]:
    """Return options that drop one early block in each guided step. Default masks reuse too much at low `depth`."""
    pass_evaluations = step_count * depth
    prefix_count = math.floor(default.prefix_fraction * pass_evaluations)
    evaluated_count = math.ceil(default.subnetwork_fraction * pass_evaluations)
    guided_count = min(math.ceil((evaluated_count + prefix_count) / (depth - 1)), step_count)
    prefix_count = min(prefix_count, guided_count * (depth - 1) - evaluated_count)
    if prefix_count < 0:
        raise ValueError(f"depth={depth} cannot be as costly as {default}. Increase depth.")
    # The indices of the dropped blocks differ by at most 1 and sum to `prefix_count`.
    pool = [((prefix_count + index) // guided_count,) for index in range(guided_count)]
    return {"interval": (0, guided_count / step_count), "pool": pool, "protect": ()}
