"""`step_budget`: steps that run no block."""

import copy
import functools
from collections import Counter
from contextlib import nullcontext

import diffusers
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import s2fast
from examples.own_model import SiT
from s2fast.calibration.step_search import compute_psnr
from s2fast.demo.model import call_arguments, load_pipeline
from s2fast.guidance.forecast.step_budget import get_computed_steps
from s2fast.options import Options, Placement
from tests.support.custom_models import build_model_and_inputs
from tests.support.modular import make_modular_cases
from tests.support.oracle import (
    assert_matches_reference,
    compute_max_relative_error,
    extrapolate_prediction,
    run_stock_loop,
)
from tests.support.tiny import PipelineCase, add_lora, make_case
from tests.support.variants import make_variant, shrink_qwen_edit_inputs

COMPUTED_STEPS, FORECAST_STEPS = [0, 1, 3, 6], [2, 4, 5, 7]


def assert_matches_forecast_reference(
    case, result=None, forecast_steps=FORECAST_STEPS, expect_guidance=True, **overrides
):
    result, run = case(**overrides) if result is None else result, case.run
    guided_steps = [i for i in forecast_steps if (i + 0.5) / len(run.masks) <= 0.9]
    assert run.forecast_steps == forecast_steps and not any(run.masks[i] for i in forecast_steps)
    expected = run_stock_loop(case, run.masks, run.s2_scale, forecast_steps, guided_steps, expect_guidance, **overrides)
    assert compute_max_relative_error(result, expected) < 2e-5
    return result


@pytest.mark.parametrize(
    "name", ["dit", "wan", "flux", "qwen-edit", "pixart", "cogvideox-dynamic", "ltx-rescale", "sd3-controlnet"]
)
def test_forecasts_match_the_reference_loop_for_each_calling_convention(name, monkeypatch):
    shrink_qwen_edit_inputs(monkeypatch)
    assert_matches_forecast_reference(make_variant(name).compile(step_budget=COMPUTED_STEPS), num_inference_steps=8)


def test_only_the_computed_steps_run_blocks(backend_config):
    case = make_case("sd3", backend_config.device, steps=8).compile(
        step_budget=COMPUTED_STEPS, **backend_config.options
    )
    result, run = assert_matches_forecast_reference(case), case.run
    assert run.block_evaluations == 4 * 20 + sum(9 - mask[0] for step in run.masks for mask in step)
    assert (run.cfg_block_evaluations, run.cuda_graphs, len(run.approximations)) == (8 * 20, backend_config.graphs, 1)
    assert (
        compute_max_relative_error(
            result,
            assert_matches_forecast_reference(
                case.compile(step_budget=COMPUTED_STEPS, s2_scale=0), expect_guidance=False
            ),
        )
        > 1e-3
    )
    assert_matches_reference(case.compile(step_budget=COMPUTED_STEPS), step_budget=1)
    assert not case.run.approximations and not case.run.forecast_steps


def test_both_evaluations_of_a_heun_step_are_forecast():
    case = make_case("sd3", steps=8).compile(step_budget=COMPUTED_STEPS)
    case.pipe.scheduler = diffusers.FlowMatchHeunDiscreteScheduler()
    assert_matches_forecast_reference(case)


@pytest.mark.parametrize(
    "scheduler",
    [
        lambda: diffusers.FlowMatchEulerDiscreteScheduler(stochastic_sampling=True),
        diffusers.FlowMatchLCMScheduler,
        lambda: diffusers.DPMSolverMultistepScheduler(
            algorithm_type="sde-dpmsolver++", prediction_type="flow_prediction", use_flow_sigmas=True
        ),
    ],
    ids=["euler", "lcm", "dpm"],
)
def test_forecasts_with_a_stochastic_sampler_stay_close_to_the_full_run(scheduler):
    case = PipelineCase(
        load_pipeline(), call_arguments([0, 8]) | {"num_inference_steps": 14, "guidance_scale": 2.0}
    ).compile()
    case.pipe.scheduler = scheduler()
    results = [(torch.manual_seed(0), case(step_budget=budget))[1] for budget in (1, 0.6)]
    assert compute_psnr(*results[::-1]) > 18 and case.run.forecast_steps


@pytest.mark.parametrize(
    ("name", "scheduler", "arguments"),
    [
        ("pixart", lambda: diffusers.DDIMScheduler(clip_sample=False), {"eta": 1.0}),
        ("pixart", diffusers.EulerAncestralDiscreteScheduler, {}),
        ("dit", lambda: diffusers.DDPMScheduler(clip_sample=False, prediction_type="v_prediction"), {}),
    ],
)
def test_forecast_for_a_stochastic_sampler_preserves_the_last_denoised_image(name, scheduler, arguments):
    case, denoised = make_case(name, depth=3, steps=8).compile(step_budget=COMPUTED_STEPS, s2_scale=0), []
    case.pipe.scheduler = scheduler()
    original_step = case.pipe.scheduler.step

    @functools.wraps(original_step)
    def record_step(*args, **kwargs):
        result = original_step(*args, **kwargs | {"return_dict": True})
        denoised.append(result.pred_original_sample)
        return result

    case.pipe.scheduler.step = record_step
    case(**arguments)
    assert [i for i in range(1, 8) if compute_max_relative_error(denoised[i], denoised[i - 1]) < 1e-3] == FORECAST_STEPS


def test_history_is_reset_when_cfg_is_enabled_or_disabled():
    case = make_modular_cases(
        "sd3", steps=12, depth=3, guider=lambda x: diffusers.ClassifierFreeGuidance(x, start=0.25, stop=0.6)
    )[0]
    case.compile(step_budget={"steps": [0, 1], "step_count": 12})()
    assert case.run.forecast_steps == [2, 5, 6, 9, 10, 11]


@torch.no_grad()
def test_list_of_latents_does_not_reset_the_history():
    class ListInputSiT(SiT):
        def forward(self, x, t, labels):
            return list(super().forward(torch.stack(x), t, labels))

    model, x, labels = build_model_and_inputs(ListInputSiT)
    with s2fast.Denoiser(model).sampling(8, step_budget=COMPUTED_STEPS) as guide:
        for step in range(8):
            x = x + torch.stack(guide(step, (list(x), torch.full((2,), step / 8), labels))) / 8
    assert guide.run.forecast_steps == FORECAST_STEPS


def test_new_ip_adapter_scale_applies_at_the_next_step():
    def callback(pipe, step, *_):
        return (step == 3 and pipe.set_ip_adapter_scale(0)) or {}

    case = make_variant("sd3-ip-adapter").compile(step_budget=COMPUTED_STEPS)
    case(num_inference_steps=8, callback_on_step_end=callback)
    assert case.run.forecast_steps == [2, 7]


def test_img2img_step_indices_exclude_the_skipped_steps():
    case = make_variant("sd3-img2img")
    assert_matches_forecast_reference(
        case.compile(step_budget=[0, 2], interval=(0, 0.95)), forecast_steps=[1, 3], num_inference_steps=8
    )


def test_history_is_reset_for_the_second_expert():
    case = make_case("wan2.2", steps=10).compile(step_budget=[0, 1, 8])
    result, switch_step = case(), int((case.pipe.scheduler.timesteps >= 800).sum())
    assert_matches_forecast_reference(
        case, result, [i for i in range(10) if i not in (0, 1, 8, switch_step, switch_step + 1)]
    )


@pytest.mark.parametrize("name", ["wan", "qwen"])
def test_in_bf16_a_forecast_before_the_first_correction_keeps_the_dtype(name):
    case = make_case(name, dtype=torch.bfloat16, steps=8, depth=4)
    assert case().dtype == case.compile(step_budget=[0, 4])().dtype


def test_forecast_of_a_sample_does_not_depend_on_its_batch():
    case = make_case("sd3", steps=8, batch=2).compile(step_budget=0.5)
    batch_result = case(generator=[torch.Generator().manual_seed(seed) for seed in (5, 3)])
    assert (
        compute_max_relative_error(
            case(**{key: x[1:] for key, x in case.arguments.items() if torch.is_tensor(x)}), batch_result[1:]
        )
        < 1e-5
    )


CHANGES = {
    "nothing": lambda case, tensors: {"prompt_embeds": tensors["prompt_embeds"].clone()},
    "λ": lambda case, tensors: setattr(case.pipe, "_guidance_scale", 2.0),
    "new prompt": lambda case, tensors: {"prompt_embeds": -tensors["prompt_embeds"]},
    "prompt edited in place": lambda case, tensors: {"prompt_embeds": tensors["prompt_embeds"].neg_()},
    "LoRA": lambda case, tensors: add_lora(case),
    "load_state_dict": lambda case, tensors: case.model.load_state_dict(case.model.state_dict()),
}


@pytest.mark.parametrize(
    ("change", "mode"), [*((name, nullcontext) for name in CHANGES), ("prompt edited in place", torch.inference_mode)]
)
def test_change_in_a_callback_resets_the_history_at_the_next_step(change, mode):
    def callback(pipe, step, timestep, tensors):
        result = CHANGES[change](case, tensors) if step == 3 else None
        return result if isinstance(result, dict) else {}

    case = make_case("sd3", steps=8, depth=4).compile(step_budget=COMPUTED_STEPS)
    with mode():
        case(callback_on_step_end=callback, callback_on_step_end_tensor_inputs=["prompt_embeds"])
    assert case.run.forecast_steps == (FORECAST_STEPS if change in ("nothing", "λ") else [2, 7])


def test_new_negative_prompt_is_computed_at_the_next_step():
    def callback(pipe, step, timestep, tensors):
        return {"negative_prompt_embeds": -tensors["negative_prompt_embeds"]} if step == 3 else {}

    case, timesteps = make_case("wan", steps=8, depth=4).compile(step_budget=COMPUTED_STEPS, s2_scale=0), []
    case.model.register_forward_pre_hook(lambda _, args, kwargs: timesteps.append(kwargs["timestep"]), with_kwargs=True)
    case(callback_on_step_end=callback, callback_on_step_end_tensor_inputs=["negative_prompt_embeds"])
    assert list(Counter(map(int, timesteps)).values()) == [2, 2, 2, 1, 2, 2]


def test_offloading_does_not_reset_the_history():
    from accelerate import cpu_offload

    case = make_case("sd3", steps=8, depth=4).compile(step_budget=COMPUTED_STEPS)
    expected = case()
    cpu_offload(case.model, "cpu")
    assert compute_max_relative_error(case(callback_on_step_end=lambda *_: {}), expected) < 1e-5


@pytest.mark.parametrize("entry_point", ["guider", "compile"])
def test_modular_pipeline_matches_the_standard_pipeline(entry_point):
    guider = (lambda scale: s2fast.S2Guidance(scale, step_budget=COMPUTED_STEPS)) if entry_point == "guider" else None
    case, standard_case = make_modular_cases("sd3", steps=8, **({"guider": guider} if guider else {}))
    result = case() if guider else case.compile()(step_budget=COMPUTED_STEPS)
    assert compute_max_relative_error(result, standard_case.compile(step_budget=COMPUTED_STEPS)()) < 1e-5


@pytest.mark.parametrize(("switch_step", "forecast_steps"), [(None, FORECAST_STEPS), (1, [4, 5, 7]), (4, [2, 7])])
@torch.no_grad()
def test_denoiser_resets_the_history_for_a_new_label_but_not_for_a_new_timestep(switch_step, forecast_steps):
    (model, x, labels), history = build_model_and_inputs(SiT), {}
    with s2fast.Denoiser(model, s2_scale=0).sampling(8, step_budget=COMPUTED_STEPS) as guide:
        for step in range(8):
            labels = labels + (step == switch_step)
            cond, uncond = ((x, torch.full((2,), step / 8), y) for y in (labels, torch.full_like(labels, 10)))
            if step in (switch_step, 2 if switch_step == 1 else None):
                history = {}
            if step not in forecast_steps:
                history[step] = model(*uncond) + 4 * (model(*cond) - model(*uncond))
            velocity = guide(step, cond, uncond, 4)
            assert compute_max_relative_error(velocity, extrapolate_prediction(history, step)) < 1e-5
            x = x + velocity / 8
    assert guide.run.forecast_steps == forecast_steps


@given(st.floats(1e-6, 1), st.integers(1, 300))
def test_fraction_gives_the_expected_step_count_with_growing_gaps(fraction, step_count):
    steps = get_computed_steps(fraction, step_count)
    gaps = [b - a for a, b in zip(steps, (*steps[1:], step_count), strict=True)]
    assert steps[0] == 0 and len(steps) == max(1, round(fraction * step_count)) and min(gaps) >= 1
    assert all(later >= gap - 1 for i, gap in enumerate(gaps) for later in gaps[i:])


def test_turbo_costs_under_half_of_cfg_and_its_masks_are_balanced():
    case = make_case("sd3", depth=24, steps=28, size=(16, 16)).compile(preset="turbo")
    case()
    counts = Counter(block for step in case.run.masks for mask in step for block in mask)
    assert case.run.overhead < -0.58 and set(counts) <= set(range(12, 23)) and max(counts.values()) <= 2
    for steps, computed_count in ((4, 4), (12, 8)):
        case(num_inference_steps=steps)
        assert steps - len(case.run.forecast_steps) == computed_count


@pytest.mark.parametrize("budget", [0, 1.5, 12, True, "half", [], [1, 2], [0, 0.5], float("nan")])
def test_invalid_step_budget_raises(budget):
    with pytest.raises(s2fast.OptionError, match="step_budget must be"):
        make_case("sd3", depth=3).compile()(step_budget=budget)


def test_list_for_fewer_steps_raises_at_the_first_step():
    case, steps = make_case("sd3", depth=3, steps=50).compile(step_budget=[0, 1, 2, 4, 6, 8, 10, 13]), []
    with pytest.raises(s2fast.OptionError, match="ends at step 13, but this call runs 50 steps"):
        case(callback_on_step_end=lambda *args: steps.append(args) or {})
    assert not steps
    case(num_inference_steps=16)
    assert case.run.forecast_steps == [3, 5, 7, 9, 11, 12, 14, 15]


@pytest.mark.parametrize(
    ("steps", "max_step_count"), [([0, 1, 2, 4, 7, 11], 20), (range(45), 50), (range(0, 20, 2), 23), ([0], 3)]
)
def test_steps_after_the_end_of_a_list_are_limited(steps, max_step_count):
    options = Options(step_budget=steps)
    options.validate_step_count(max_step_count)
    with pytest.raises(s2fast.OptionError, match="ends at step"):
        options.validate_step_count(max_step_count + 1)


def test_calibrated_steps_require_their_step_count():
    options = Options(step_budget=copy.deepcopy(Placement((0, 1, 3), 30.0, 29.0, 16).steps))
    options.validate_step_count(16)
    with pytest.raises(s2fast.OptionError, match="calibrated for 16 steps, but this call runs 5"):
        options.validate_step_count(5)
