"""`refresh_every`, `drop_from`, and the fast preset that combines them."""

import copy
from collections import Counter

import pytest
import torch

import s2fast
from tests.support.oracle import assert_matches_reference, compute_max_relative_error, remove_blocks, run_stock_loop
from tests.support.tiny import make_case


@torch.no_grad()
def run_loop_with_reuse(case, masks, guided_steps):
    """Return the result of SD3's loop, with sub − cond reused from the last step that had a mask."""
    model, arguments, scheduler = case.model, case.make_seeded_arguments({}), copy.deepcopy(case.pipe.scheduler)
    x = torch.randn(1, 4, 4, 6, generator=arguments["generator"]).to(model.device)
    scheduler.set_timesteps(len(masks), device=model.device)
    for i, t in enumerate(scheduler.timesteps):
        cond_args, uncond_args = (
            (x, arguments[f"{prefix}prompt_embeds"], arguments[f"{prefix}pooled_prompt_embeds"], t[None])
            for prefix in ("", "negative_")
        )
        cond, uncond = model(*cond_args).sample, model(*uncond_args).sample
        for mask in masks[i]:
            with remove_blocks(model, mask):
                difference = model(*cond_args).sample - cond
        x = scheduler.step(
            uncond + 7.5 * (cond - uncond) - (0.25 * difference if i in guided_steps else 0), t, x
        ).prev_sample
    return x


def test_reused_correction_matches_the_reference_loop(backend_config):
    case = make_case("sd3", backend_config.device, steps=10).compile(refresh_every=3, **backend_config.options)
    result, masks = case(), case.run.masks
    assert [len(step) for step in masks] == [0, 1, 0, 0, 1, 0, 0, 1, 0, 0]
    assert compute_max_relative_error(result, run_loop_with_reuse(case, masks, range(1, 9))) < 1e-5
    assert compute_max_relative_error(result, run_stock_loop(case, masks)) > 1e-3
    assert case.run.approximations == ["The correction is computed once in 3 guided steps, and reused."]


def test_correction_is_recomputed_for_the_second_expert():
    case = make_case("wan2.2", steps=6).compile(refresh_every=100, interval=(0, 1))
    case()
    switch_step = int((case.pipe.scheduler.timesteps >= 800).sum())
    assert [i for i, step in enumerate(case.run.masks) if step] == [0, switch_step]


def test_fast_preset_has_under_8_percent_overhead_and_balanced_late_masks():
    case = make_case("sd3", depth=24, steps=28, size=(16, 16)).compile(preset="fast")
    case()
    counts = Counter(block for step in case.run.masks for mask in step for block in mask)
    assert set(counts) == set(range(12, 23)) and max(counts.values()) - min(counts.values()) <= 1
    assert case.run.overhead < 0.08
    assert len(case.run.approximations) == 2
    assert_matches_reference(case.compile(preset="fast", refresh_every=1, pool=[(3,)]), num_inference_steps=2)
    assert case.run.approximations == []
    with pytest.raises(s2fast.OptionError, match="drop_from"):
        case.compile(drop_from=0.5, pool=[(3,)])
