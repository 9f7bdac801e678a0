"""The mask pool: its balance, its defaults, and the order that a seed gives."""

from collections import Counter
from itertools import islice

import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from s2fast.guidance.mask_pool import build_mask_pool
from s2fast.guidance.schedule import build_schedule
from s2fast.options import Options
from s2fast.runtime.plan import ExecutionPlan


def get_scheduled_masks(pool, seed, interval, steps):
    return [step.masks for step in build_schedule(pool, Options(interval=interval), seed, steps, 0, None)]


def compute_count_spread(all_step_masks, blocks):
    """Return the largest difference between two blocks' drop counts."""
    counts = Counter(block for step_masks in all_step_masks for mask in step_masks for block in mask)
    assert set(counts) <= set(blocks)
    return max(counts[block] for block in blocks) - min(counts[block] for block in blocks)


@given(st.integers(3, 60), st.floats(0.01, 0.5), st.integers(1, 5), st.integers(1, 70), st.integers(0), st.data())
def test_pool_and_every_prefix_of_the_drawn_masks_are_balanced(
    depth, ratio, masks_per_step, min_mask_count, seed, data
):
    protect = data.draw(st.sets(st.integers(0, depth - 1), max_size=4))
    droppable, mask_size = set(range(depth)) - protect, max(1, round(ratio * depth))
    assume(mask_size <= len(droppable))
    pool = build_mask_pool(
        [depth], Options(drop_ratio=ratio, masks_per_step=masks_per_step, pool=min_mask_count, protect=protect)
    )
    all_step_masks = [step_masks for partition in pool.partitions for step_masks in partition]
    assert len(all_step_masks) * masks_per_step >= min_mask_count
    assert compute_count_spread(all_step_masks, droppable) == 0
    for step_masks in all_step_masks:
        assert len(step_masks) == masks_per_step
        assert all(list(mask) == sorted(set(mask)) and len(mask) == mask_size for mask in step_masks)
    drawn_masks = list(islice(pool.draw_masks(seed), len(all_step_masks) + 25))
    assert sorted(drawn_masks[: len(all_step_masks)]) == sorted(all_step_masks)
    assert all(compute_count_spread(drawn_masks[:length], droppable) <= 1 for length in range(len(drawn_masks)))


@pytest.mark.parametrize(("depth", "mask_size", "count"), [(24, 2, 33), (30, 3, 56), (40, 4, 38), (3, 1, 32)])
def test_default_pool_has_the_expected_masks_and_protects_the_boundary_blocks(depth, mask_size, count):
    masks = [mask for partition in build_mask_pool([depth], Options()).partitions for (mask,) in partition]
    assert len(masks) == count
    assert {len(mask) for mask in masks} == {mask_size}
    assert {block for mask in masks for block in mask} == set(range(1, depth - 1))


def test_a_seed_gives_the_same_masks_in_every_release():
    assert get_scheduled_masks(build_mask_pool([24], Options()), 0, (0.1, 0.9), 6) == [
        (),
        ((6, 19),),
        ((14, 16),),
        ((8, 22),),
        ((4, 21),),
        (),
    ]


def test_seeds_give_different_orders():
    pool = build_mask_pool([24], Options())
    assert len({tuple(get_scheduled_masks(pool, seed, (0.1, 0.9), 28)) for seed in range(200)}) == 200


@pytest.mark.parametrize(("steps", "first", "last"), [(28, 3, 24), (50, 5, 44), (5, 0, 4), (1, 0, 0), (15, 1, 13)])
def test_only_steps_within_the_interval_have_masks(steps, first, last):
    all_step_masks = get_scheduled_masks(build_mask_pool([24], Options()), 0, (0.1, 0.9), steps)
    assert [i for i, step_masks in enumerate(all_step_masks) if step_masks] == list(range(first, last + 1))


def test_explicit_masks_are_sorted_and_used_evenly():
    pool = build_mask_pool([12], Options(pool=[[7, 3], {5, 9}, range(1, 3)], masks_per_step=2))
    mask_counts = Counter(mask for step_masks in get_scheduled_masks(pool, 4, (0, 1), 6) for mask in step_masks)
    assert mask_counts == {(3, 7): 4, (5, 9): 4, (1, 2): 4}


@pytest.mark.parametrize(("depth", "steps", "max_overhead"), [(24, 28, 0.26), (30, 50, 0.285)])
def test_overhead_is_bounded_for_every_seed(depth, steps, max_overhead):
    pool = build_mask_pool([depth], Options())
    for seed in range(300):
        extra_count = sum(
            ExecutionPlan(step_masks).count_subnetwork_evaluations(depth)
            for step_masks in get_scheduled_masks(pool, seed, (0.1, 0.9), steps)
        )
        assert extra_count / (2 * depth * steps) <= max_overhead
