"""The schedule of a sampling run: each step's ω and masks, and whether the step is computed, reused or forecast."""

import hashlib
import secrets
from collections.abc import Container, Iterable
from dataclasses import dataclass
from itertools import islice
from typing import cast

import torch.distributed as dist

from s2fast.errors import OptionError
from s2fast.guidance.mask_pool import MaskPool
from s2fast.options import Options, Seed, StepMasks
from s2fast.parallel.ranks import gather_from_ranks


@dataclass(frozen=True)
class ScheduledStep:
    """
    Attributes:
        s2_scale: ω, which is 0 on an unguided step.
        masks: The masks whose correction applies at this step.
        reuses_correction: Whether the correction of an earlier step stays cached.
        is_forecast: Whether `step_budget` excludes the step. It is still computed if the forecaster has no history.
        pool_offset: The number of items of `MaskPool.draw_masks` consumed up to and including this step.
    """

    s2_scale: float = 0
    masks: StepMasks = ()
    reuses_correction: bool = False
    is_forecast: bool = False
    pool_offset: int = 0


def get_step_scales(options: Options, step_count: int) -> tuple[float, ...]:
    """Return ω for each step. A scalar `s2_scale` applies at each step i with (i + ½)/step_count in `interval`."""
    assert not options.sample_scales, "each SampleGroup has its own options"
    if isinstance(options.s2_scale, tuple):
        # `step_count` can be an estimate, or include a last timestep that the loop does not run.
        return (cast(tuple[float, ...], options.s2_scale) + (0,) * step_count)[:step_count]
    start, stop = options.interval
    return tuple(options.s2_scale if start <= (i + 0.5) / step_count <= stop else 0 for i in range(step_count))


def build_schedule(
    pool: MaskPool | None,
    options: Options,
    seed: int,
    step_count: int,
    first_step: int,
    pool_offset: int | None,
    forecast_steps: Container[int] = (),
    uses_full_run_masks: bool = False,
) -> list[ScheduledStep]:
    """Return the steps in `range(first_step, step_count)`. A step is guided if there is a `pool` and its ω is not 0.

    Args:
        pool_offset: The number of items of `pool.draw_masks(seed)` to skip. None skips one for each guided step
            before `first_step`, so img2img gets the masks that the whole schedule has at its steps.
        uses_full_run_masks: Whether a forecast step consumes an item too, so that each step has the masks that it
            would have without forecasts. Otherwise the next step gets that item, so the masks that run stay balanced.
    """
    scales = get_step_scales(options, step_count) if pool else (0,) * step_count
    offset = sum(map(bool, scales[:first_step])) if pool_offset is None else pool_offset
    mask_iterator = islice(pool.draw_masks(seed) if pool else (), offset, None)
    steps = []
    computed_count = 0  # consecutive guided steps that were computed
    has_unused_masks = False
    for index in range(first_step, step_count):
        is_forecast = index in forecast_steps
        if not scales[index]:
            steps.append(ScheduledStep(reuses_correction=is_forecast, is_forecast=is_forecast, pool_offset=offset))
            if not is_forecast:
                computed_count = 0  # the step discards the correction, which could be stale at the next guided step
            continue
        needs_refresh = computed_count % options.refresh_every == 0
        if needs_refresh and not has_unused_masks:
            masks, offset = next(mask_iterator), offset + 1
        has_unused_masks = is_forecast and needs_refresh and not uses_full_run_masks
        steps.append(ScheduledStep(scales[index], masks, is_forecast or not needs_refresh, is_forecast, offset))
        if not is_forecast:
            computed_count += 1
    return steps


def compute_mask_digest(steps: Iterable[ScheduledStep]) -> str:
    """Return a hash of the masks and reuse pattern of `steps`. Calibrations store it, so its input must not change."""
    return hashlib.sha256(repr([(step.masks, step.reuses_correction) for step in steps]).encode()).hexdigest()[:16]


def resolve_seed(seed: Seed, is_parallel: bool = False) -> int:
    """Return `seed`, or for `"random"` a value drawn without any global RNG. All distributed ranks get rank 0's."""
    if isinstance(seed, int):
        return seed
    if seed == "generator":  # a pipeline or a guider has replaced it with an integer if it has a generator
        raise OptionError(
            "s2_seed='generator' needs the generator of a pipeline call, and this sampler has none. Pass "
            "s2_seed=s2fast.derive_s2_seed(seed), with the seed of your noise."
        )
    seeds = [secrets.randbits(32)]
    if is_parallel:
        return gather_from_ranks(seeds[0])[0]  # unlike a broadcast, this applies S2FAST_TIMEOUT
    if dist.is_available() and dist.is_initialized():
        dist.broadcast_object_list(seeds, src=0)
    return seeds[0]
