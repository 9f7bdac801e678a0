"""Complete pipeline calls against independent implementations of the method."""

from functools import cache

import diffusers
import pytest
import torch

import s2fast
from s2fast.bench.stock_s2 import run_stock_s2
from tests.support.oracle import (
    assert_matches_reference,
    compute_max_relative_error,
    run_reference_loop,
    skip_blocks_with_diffusers,
)
from tests.support.tiny import MODEL_NAMES, PipelineCase, make_case


def make_batched_case(name, device, uses_cfg):
    case = make_case(name, device, batch=2, steps=6)
    if not uses_cfg:
        case.arguments["guidance_scale"] = 1.0
    return case


@cache
def get_reference_results(name, device, uses_cfg, masks):
    """Return the results for both methods of dropping a block, and for other values of ω. No backend affects them."""
    case = make_batched_case(name, device, uses_cfg)
    expected = [
        run_reference_loop(case, masks),
        run_reference_loop(case, masks, drop_blocks=skip_blocks_with_diffusers),
    ]
    return expected, [run_reference_loop(case, masks, x, expect_guidance=x > 0) for x in (0.0, 0.225, 0.275)]


@pytest.mark.parametrize("backend", ["stock", "fused"])
@pytest.mark.parametrize("uses_cfg", [True, False], ids=["cfg", "no-cfg"])
@pytest.mark.parametrize("name", MODEL_NAMES)
def test_result_matches_the_reference_loop_and_diffusers_layer_skipping(device_config, name, uses_cfg, backend):
    case = make_batched_case(name, device_config.device, uses_cfg).compile(drop_ratio=0.2, backend=backend)
    result, masks = case(), case.run.masks
    assert (case.run.cuda_graphs, case.run.backend) == (device_config.graphs, backend)
    assert [len(step) for step in masks] == [0, 1, 1, 1, 1, 0]
    expected, wrong_scale_results = get_reference_results(name, device_config.device, uses_cfg, tuple(masks))
    assert max(compute_max_relative_error(result, x) for x in expected) < 1e-5
    assert min(compute_max_relative_error(result, x) for x in wrong_scale_results) > 4e-5


@pytest.mark.parametrize("name", ["sd3", "sd3.5"])
def test_result_matches_sd3_skip_layer_guidance(device_config, name):
    case = make_case(name, device_config.device).compile(drop_ratio=0.2)
    result, masks = case(), case.run.masks
    layers = list(masks[0][0])

    def set_next_mask(pipe, step, t, tensors):
        layers[:] = masks[(step + 1) % len(masks)][0]
        return {}

    s2fast.restore(case.pipe)
    all_steps = {"skip_layer_guidance_start": -1, "skip_layer_guidance_stop": 2}
    expected = case(
        skip_guidance_layers=layers, skip_layer_guidance_scale=0.25, callback_on_step_end=set_next_mask, **all_steps
    )
    assert compute_max_relative_error(result, expected) < 1e-5


@pytest.mark.parametrize("name", ["sd3.5", "wan2.1", "dit"])
@pytest.mark.parametrize(
    "options",
    [{"masks_per_step": 3}, {"masks_per_step": 3, "pool": [(2, 5), (2, 3), (4,)]}],
    ids=["generated", "same-prefix"],
)
def test_multiple_masks_per_step_match_reference(device_config, name, options):
    case = make_case(name, device_config.device, steps=2).compile(s2_scale=0.7, **options)
    assert_matches_reference(case)
    assert [len(step) for step in case.run.masks] == [3, 3]


@pytest.mark.parametrize("name", ["sd3", "wan2.1", "dit"])
def test_first_and_last_blocks_can_be_dropped(device_config, name):
    case = make_case(name, device_config.device, steps=2).compile(protect=(), pool=[(0, 4), (9,)])
    result = case()
    expected = run_reference_loop(case, case.run.masks, drop_blocks=skip_blocks_with_diffusers)
    assert compute_max_relative_error(result, expected) < 1e-5


@pytest.mark.parametrize(("scales", "pass_count"), [((4.0, 1.0), 2), ((1.0, 3.0), 1), ((4.0, None), 2)])
def test_each_wan_expert_uses_a_separate_cfg_scale(device_config, scales, pass_count):
    case = make_case("wan2.2", device_config.device).compile()
    assert_matches_reference(case, guidance_scale=scales[0], guidance_scale_2=scales[1])
    assert case.run.cfg_block_evaluations == pass_count * 4 * 10


def test_wan_experts_can_be_identical_absent_or_of_different_depth(backend_config):
    case = make_case("wan2.2", backend_config.device)
    for second_expert in (case.model, make_case("wan2.1", backend_config.device, depth=14).model):
        case.pipe.transformer_2 = second_expert
        assert_matches_reference(case.compile(**backend_config.options))
    case.pipe.transformer = None
    case.pipe.register_to_config(boundary_ratio=1.1)
    assert_matches_reference(case)


def test_wan_with_a_timestep_per_token_matches_reference(device_config):
    case = make_case("wan2.1", device_config.device).compile()
    case.pipe.register_to_config(expand_timesteps=True)
    assert_matches_reference(case)


@pytest.mark.parametrize(
    ("name", "scheduler"), [("sd3", "FlowMatchHeunDiscreteScheduler"), ("dit", "HeunDiscreteScheduler")]
)
def test_both_evaluations_of_a_heun_step_use_the_same_mask(name, scheduler):
    case = make_case(name, steps=6).compile()
    case.pipe.scheduler = getattr(diffusers, scheduler)()
    assert_matches_reference(case)
    assert [len(step) for step in case.run.masks] == [0, 1, 1, 1, 1, 0]


@pytest.mark.parametrize("name", MODEL_NAMES)
def test_zero_scale_on_the_stock_backend_is_bit_identical_to_stock(name):
    case = make_case(name)
    stock_result = case()
    assert torch.equal(case.compile(backend="stock")(s2_scale=0), stock_result)
    assert case.run.masks == [()] * 4
    assert case.run.overhead == 0


@cache
def get_fp32_and_rounded_references(name, device, dtype, masks):
    case = make_case(name, device, dtype, batch=8)
    rounded = run_reference_loop(case, masks, 5.0)
    arguments = {key: x.float() if torch.is_tensor(x) else x for key, x in case.arguments.items()}
    fp32_case = PipelineCase(case.pipe.to(torch.float32), arguments)
    return run_reference_loop(fp32_case, masks, 5.0, noise_dtype=dtype), rounded


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("name", MODEL_NAMES)
def test_low_precision_error_is_close_to_that_of_the_reference_loop(device_config, name, dtype):
    """Both are measured against fp32 arithmetic on the same weights and noise. ω is large enough to exceed rounding."""
    case = make_case(name, device_config.device, dtype, batch=8).compile(s2_scale=5.0, drop_ratio=0.3)
    result = case()
    reference, rounded = get_fp32_and_rounded_references(name, device_config.device, dtype, tuple(case.run.masks))
    error, rounded_error = (result.float() - reference).norm(), (rounded.float() - reference).norm()
    assert error < 1.25 * rounded_error
    assert error < (case(s2_scale=0).float() - reference).norm() / 2


@pytest.mark.parametrize("scale", [1.0, 4.0])
@pytest.mark.parametrize("name", MODEL_NAMES)
def test_benchmark_baseline_matches_the_reference_loop(name, scale):
    case = make_case(name)
    masks = [((2, 5),), (), ((1,), (7,)), ((3,),)]
    result = run_stock_s2(case.pipe, masks, 0.25, **case.make_seeded_arguments({"guidance_scale": scale}))[0]
    assert compute_max_relative_error(result, run_reference_loop(case, masks, guidance_scale=scale)) < 1e-5
