"""Loops that are generated from parts give the S² equation's result. `make fuzz` runs 2,000 of them."""

import os
from collections import Counter
from dataclasses import dataclass, replace
from itertools import pairwise

import pytest
import torch
from hypothesis import Phase, assume, given, note, seed, settings
from hypothesis import strategies as st

import s2fast
from tests.support.loop_pipeline import (
    CFG_FORMULAS,
    COPY_OPS,
    STEP_COUNT,
    LoopSpec,
    build_pipeline,
    run_in_worker,
)
from tests.support.oracle import compute_max_relative_error

DRAW_COUNT = int(os.environ.get("LOOP_DRAW_COUNT", "40"))
MAX_REJECTED_FRACTION = 0.25
MAX_PART_COUNT = 6
TOLERANCE = 1e-5
S2_SCALE = 1.0

# A draw sets every field in BASE_PARTS, and the fields of up to MAX_PART_COUNT items of OPTIONAL_PARTS.
BASE_PARTS = {
    "sample_count": [1, 2, 3],
    "formula": list(CFG_FORMULAS),
    "cfg_scale": [5.0, 2.0, 1.5, 1.0, 0.9, 0.5, 0.25, 0.0],
    "third_role": ["perturbed", "image"],
    "third_scale": [1.5, 3.0, 1.0, 0.5, 0.0],
}
OPTIONAL_PARTS = [
    {"has_cfg_cutoff": [True]},
    {"scale_form": ["tensor", "decay"]},
    {"negation": ["branch", "sum"]},
    {"branch_copy": list(filter(None, COPY_OPS))},
    {"sum_copy": list(filter(None, COPY_OPS))},
    {"buffer": ["assign", "copy", "accumulate", "tiles", "windows"], "buffer_target": ["sum", "branch"]},
    {
        "model_change": [
            "forward_hook",
            "pre_hook",
            "stream_pre_hook",
            "model_hook",
            "forward_override",
            "adapter",
            "merged_adapter",
        ],
        "changed_branch": ["uncond", "cond", "third"],
    },
    {"uncond_source": ["cache", "external_model", "same_class_attribute", "other_class_attribute"]},
    {"worker_scope": ["call", "loop", "cond", "uncond"]},
    {"update": ["euler", "euler_in_place"]},
    {"first_step": [1], "sets_num_timesteps": [False, True]},
    {"repetition": ["new_timesteps", "same_timesteps"]},
    {"returns_estimate": [True]},
    {"has_callback": [True]},
    {"uses_inference_mode": [True]},
    {"is_generator": [True]},
]


@dataclass(frozen=True)
class Scenario:
    """A loop, and how its pipeline is compiled and used.

    Attributes:
        first_guided_step: The index in the schedule at which `interval` starts.
        previous_calls: `LoopSpec.calls` for one more pipeline call, which leaves another branch layout in the caches.
    """

    spec: LoopSpec
    first_guided_step: int = 0
    masks_per_step: int = 1
    previous_calls: tuple[tuple[str, ...], ...] | None = None


def draw_calls(rng):
    """Return one to three branches in any order, split into batches in any way."""
    branch_count = rng.choice([1, 2, 2, 2, 3, 3])
    branches = rng.sample(["cond", "uncond", "third"][:branch_count], branch_count)
    bounds = [0, *(index for index in range(1, branch_count) if rng.random() < 0.5), branch_count]
    return tuple(tuple(branches[start:stop]) for start, stop in pairwise(bounds))


def draw_scenario(rng):
    parts = rng.sample(OPTIONAL_PARTS, rng.randint(0, MAX_PART_COUNT))
    fields = {name: rng.choice(values) for part in (BASE_PARTS, *parts) for name, values in part.items()}
    spec = LoopSpec(calls=draw_calls(rng), **fields)
    return Scenario(spec, rng.randint(0, 1), rng.randint(1, 2), draw_calls(rng) if rng.random() < 0.25 else None)


def is_cond_identifiable(spec):
    """Return whether the loop's arithmetic shows which branch is cond, without the names of its variables.

    At the excluded scales, a formula equals an ordinary one in which cond and uncond are exchanged.
    """
    if spec.formula == "reversed_difference":
        return spec.cfg_scale > 1
    return not spec.formula.startswith("weighted") or spec.cfg_scale >= 1


def remove_rejectable_parts(spec):
    """Return `spec` without an untraced uncond, a worker thread inside the call, or a generator."""
    return replace(
        spec,
        uncond_source=spec.uncond_source if spec.uncond_source == "same_class_attribute" else None,
        worker_scope=spec.worker_scope if spec.worker_scope == "call" else None,
        is_generator=False,
    )


def scale_latents(pipe, step, timestep, tensors):
    assert type(tensors["latents"]) is torch.Tensor
    return {"latents": 0.9 * tensors["latents"]}


def call_pipeline(pipe, spec, *args):
    result = pipe(spec, *args, callback_on_step_end=scale_latents if spec.has_callback else None)
    return list(result)[-1] if spec.is_generator else result


def call_compiled(pipe, spec):
    """Return the result and the masks of one call."""

    def run_call():
        return call_pipeline(pipe, spec), s2fast.last_run(pipe).masks

    return run_in_worker(run_call) if spec.worker_scope == "call" else run_call()


def assert_matches_reference(scenario, spec, pipe, stock_pipe):
    """Call `pipe`, assert that the result is that of `stock_pipe` with the same masks, and return it."""
    actual, masks = call_compiled(pipe, spec)
    assert type(actual) is torch.Tensor
    expected_counts = [scenario.masks_per_step * (index >= scenario.first_guided_step) for index in spec.step_indices]
    assert list(map(len, masks)) == expected_counts
    expected = call_pipeline(stock_pipe, spec, masks, S2_SCALE)
    assert actual.dtype == expected.dtype
    assert compute_max_relative_error(actual, expected) < TOLERANCE
    return actual


def check_scenario(scenario):
    """Assert that a cold call and a warm call are equal, match the reference, and differ from CFG."""
    spec = scenario.spec
    stock_pipe = build_pipeline(spec)
    pipe = s2fast.compile(
        build_pipeline(spec),
        s2_scale=S2_SCALE,
        interval=(scenario.first_guided_step / STEP_COUNT, 1),
        masks_per_step=scenario.masks_per_step,
    )
    cold_result = assert_matches_reference(scenario, spec, pipe, stock_pipe)
    assert compute_max_relative_error(cold_result, call_pipeline(stock_pipe, spec)) > 100 * TOLERANCE
    if scenario.previous_calls:
        assert_matches_reference(scenario, replace(spec, calls=scenario.previous_calls), pipe, stock_pipe)
    warm_result, _ = call_compiled(pipe, spec)
    assert type(warm_result) is torch.Tensor
    assert torch.equal(warm_result, cold_result)


def test_adapter_that_is_merged_for_the_first_of_three_calls_matches_reference():
    calls = (("uncond",), ("third",), ("cond",))
    check_scenario(Scenario(LoopSpec(calls, model_change="merged_adapter", update="euler")))


def test_untraced_uncond_is_rejected_if_cond_has_weight_zero():
    spec = LoopSpec((("uncond", "third", "cond"),), cfg_scale=0.0, third_role="image", third_scale=3.0)
    with pytest.raises(s2fast.UnsupportedError, match="a branch with weight 0"):
        check_scenario(Scenario(replace(spec, uncond_source="external_model")))


@pytest.mark.parametrize(
    "spec",
    [
        LoopSpec(formula="addcmul", cfg_scale=0.0),
        LoopSpec(formula="stack", cfg_scale=0.0),
        LoopSpec(formula="weighted_difference", buffer="windows", buffer_target="branch", update="euler_in_place"),
    ],
)
def test_untraced_uncond_in_an_unmeasurable_sum_is_rejected(spec):
    with pytest.raises(s2fast.UnsupportedError, match="may be another branch"):
        check_scenario(Scenario(replace(spec, uncond_source="external_model")))


def test_merged_windows_of_cond_are_not_taken_for_cfg():
    spec = LoopSpec((("third",), ("uncond", "cond")), cfg_scale=0.25, buffer="windows", buffer_target="branch")
    check_scenario(Scenario(replace(spec, uncond_source="cache")))


def test_generated_loops_match_the_reference():
    outcomes = Counter()

    @seed(0)
    @settings(max_examples=DRAW_COUNT, derandomize=False, phases=[Phase.generate])
    @given(st.randoms(use_true_random=True))  # a strategy for each part would mostly repeat earlier draws
    def check_draw(rng):
        scenario = draw_scenario(rng)
        assume(is_cond_identifiable(scenario.spec))
        note(scenario)
        try:
            check_scenario(scenario)
        except s2fast.UnsupportedError:
            # This raises again unless one of the removed parts was the cause.
            check_scenario(replace(scenario, spec=remove_rejectable_parts(scenario.spec)))
            outcomes["rejected"] += 1
        else:
            outcomes["matched"] += 1

    check_draw()
    print(dict(outcomes))
    assert outcomes.total() >= DRAW_COUNT
    assert outcomes["rejected"] <= MAX_REJECTED_FRACTION * outcomes.total()
