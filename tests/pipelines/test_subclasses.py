"""Pipelines whose `__call__` is overridden by a subclass or wrapped by a decorator."""

import functools
import inspect
from concurrent.futures import ThreadPoolExecutor

import diffusers
import pytest
import torch

import s2fast
from tests.support.loops import CFG_FORMULA, edit_pipeline_loop, subclass_pipeline
from tests.support.oracle import (
    assert_matches_reference,
    compute_max_relative_error,
    run_reference_loop,
    run_stock_loop,
)
from tests.support.tiny import PipelineCase, add_lora, make_case


@pytest.mark.parametrize("name", ["sd3", "wan2.2", "qwen"])
def test_copied_loop_matches_reference(backend_config, name):
    case = edit_pipeline_loop(make_case(name, backend_config.device, depth=5))
    case.compile(pool=[(3,)], **backend_config.options)
    assert_matches_reference(case, run_stock_loop, callback_on_step_end=lambda *_: {})
    assert type(s2fast.restore(case.pipe)).__name__ == "Custom"


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_copied_loop_matches_reference_in_16_bits(dtype):
    case = edit_pipeline_loop(make_case("sd3", dtype=dtype)).compile()
    assert compute_max_relative_error(case(), run_reference_loop(case, case.run.masks)) < 16 * torch.finfo(dtype).eps


def test_subclass_that_calls_its_parent_twice_guides_both_stages():
    class TwoStagePipeline(diffusers.WanPipeline):
        def __call__(self, strength, **kwargs):
            first_stage_latents = super().__call__(**kwargs | {"guidance_scale": strength}).frames
            return super().__call__(**kwargs | {"guidance_scale": 1.0, "latents": first_stage_latents})

    case, steps = make_case("wan2.1").compile(), []
    expected = case(guidance_scale=1.0, latents=case(guidance_scale=2.0, s2_scale=0.6), s2_scale=0.6)
    two_stage_case = PipelineCase(TwoStagePipeline(**case.pipe.components), case.arguments).compile()
    result = two_stage_case(strength=2.0, s2_scale=0.6, callback_on_step_end=lambda *args: steps.append(args[1]) or {})
    assert compute_max_relative_error(result, expected) < 1e-5
    assert (two_stage_case.run.masks, steps) == (case.run.masks * 2, [0, 1, 2, 3] * 2)
    parameter_names = list(inspect.signature(two_stage_case.pipe.__call__).parameters)
    assert parameter_names == ["strength", "s2_scale", "s2_seed", "step_budget", "preset", "kwargs"]


def test_loop_with_a_custom_cfg_scale_matches_reference():
    case = edit_pipeline_loop(make_case("sd3"), CFG_FORMULA, CFG_FORMULA.replace("self.guidance_scale", "(2 + i)"))
    assert_matches_reference(case.compile(), run_stock_loop)


@pytest.mark.parametrize("patch_target", ["subclass", "stock class"])
@pytest.mark.parametrize("name", ["sd3", "wan2.1", "dit"])
def test_decorator_receives_the_original_arguments(name, patch_target, monkeypatch):
    case, received_arguments = make_case(name), []
    stock_call = type(case.pipe).__call__

    @functools.wraps(stock_call)
    def call_with_step_limit(self, *args, max_step_count, **kwargs):
        received_arguments.append((args, set(kwargs)))
        kwargs["num_inference_steps"] = min(kwargs["num_inference_steps"], max_step_count)
        return stock_call(self, *args, **kwargs | {"guidance_scale": 2.5}, generator=torch.Generator().manual_seed(3))

    if patch_target == "subclass":
        subclass_pipeline(case, __call__=call_with_step_limit)
    else:
        monkeypatch.setattr(type(case.pipe), "__call__", call_with_step_limit)
    result = case.compile().pipe(**case.arguments, max_step_count=2, s2_scale=1.0)[0]
    assert received_arguments == [((), set(case.arguments))] and len(case.run.masks) == 2
    expected = run_reference_loop(case, case.run.masks, 1.0, num_inference_steps=2, guidance_scale=2.5)
    assert compute_max_relative_error(result, expected) < 1e-5


def test_loop_that_disables_cfg_internally_matches_reference():
    case = edit_pipeline_loop(make_case("dit", batch=2), "batch_size = len(", "guidance_scale = 1; batch_size = len(")
    result = case.compile()()
    expected = run_reference_loop(make_case("dit", batch=2), case.run.masks, guidance_scale=1)
    assert compute_max_relative_error(result, expected) < 1e-5


def decorate_pipeline(case, monkeypatch, wrapper):
    """Wrap `__call__` without `functools.wraps`, which hides its signature."""
    stock_call = type(case.pipe).__call__
    monkeypatch.setattr(type(case.pipe), "__call__", lambda self, **kwargs: wrapper(stock_call, self, kwargs))
    return case


@pytest.mark.parametrize(
    ("name", "overrides"),
    [
        ("flux", {"true_cfg_scale": 2.5}),
        ("qwen", {"true_cfg_scale": 2.5}),
        ("pixart", {"guidance_scale": 1.0}),
        ("dit", {"guidance_scale": 1.0}),
    ],
)
def test_decorator_can_enable_or_disable_cfg(name, overrides, monkeypatch):
    expected, case = make_case(name, batch=2).compile()(**overrides), make_case(name, batch=2)
    decorate_pipeline(case, monkeypatch, lambda stock_call, pipe, kwargs: stock_call(pipe, **kwargs | overrides))
    assert compute_max_relative_error(case.compile()(), expected) < 1e-5


@pytest.mark.parametrize("name", ["sd3", "wan2.1"])
def test_decorator_can_retry_with_a_new_scheduler(name, monkeypatch):
    def call_with_retry(stock_call, pipe, kwargs):
        hook = pipe.transformer.register_forward_hook(lambda *_: 1 / 0 if pipe.scheduler.step_index == 2 else None)
        with pytest.raises(ZeroDivisionError), hook:
            stock_call(pipe, **kwargs | {"generator": None})
        pipe.scheduler = type(pipe.scheduler).from_config(pipe.scheduler.config)
        return stock_call(pipe, **kwargs)

    expected, case = (
        make_case(name).compile()(),
        decorate_pipeline(make_case(name), monkeypatch, call_with_retry).compile(),
    )
    assert compute_max_relative_error(case(), expected) < 1e-5
    case(s2_scale=0)
    assert case.run.masks == [()] * 6


def test_decorator_can_skip_the_loop_but_not_run_it_in_another_thread(monkeypatch):
    def call_in_thread(stock_call, pipe, kwargs):
        with ThreadPoolExecutor(1) as executor:
            return executor.submit(stock_call, pipe, **kwargs).result() if kwargs["height"] else ["cached"]

    case = decorate_pipeline(make_case("sd3"), monkeypatch, call_in_thread).compile()
    assert case(height=0) == "cached"
    with pytest.raises(s2fast.UnsupportedError, match="another thread"):
        case()


@pytest.mark.parametrize("scale", [0, 1.0])
@pytest.mark.parametrize("name", ["sd3", "wan2.1"])
def test_gradients_match_the_reference_loop(device_config, name, scale):
    case = make_case(name, device_config.device, steps=2)
    subclass_pipeline(case, __call__=type(case.pipe).__call__.__wrapped__)
    prompt_embeds = case.arguments["prompt_embeds"].requires_grad_()
    result = case.compile(s2_scale=scale)()
    case.pipe.scheduler = type(case.pipe.scheduler).from_config(case.pipe.scheduler.config)  # so that it can be copied
    expected = run_reference_loop.__wrapped__(case, case.run.masks, scale, expect_guidance=scale > 0)
    gradients = [torch.autograd.grad(x.square().sum(), prompt_embeds)[0] for x in (result, expected)]
    assert compute_max_relative_error(*gradients) < 1e-4
    assert "All blocks run stock: gradients are on." in case.run.notes


def test_model_change_in_a_subclass_call_is_detected(backend_config):
    def __call__(self, *args, strength, **kwargs):
        self.transformer.set_adapters("style", strength)
        return diffusers.StableDiffusion3Pipeline.__call__(self, *args, **kwargs)

    add_lora(case := make_case("sd3", backend_config.device, steps=1))
    subclass_pipeline(case, __call__=__call__).compile(pool=[(1,)], **backend_config.options)
    for strength in (1.0, 1.0, 0.0):
        assert compute_max_relative_error(case(strength=strength), run_reference_loop(case, case.run.masks)) < 1e-5


def test_subclass_supports_a_custom_step_signature_and_a_cfg_scale_of_zero():
    case = make_case("cogvideox").compile()
    case.pipe.scheduler = diffusers.CogVideoXDPMScheduler(prediction_type="v_prediction")
    arguments = {"callback_on_step_end": lambda pipe, *_: setattr(pipe, "_guidance_scale", 0) or {}}
    expected = case(**arguments)
    s2fast.restore(case.pipe)
    assert compute_max_relative_error(subclass_pipeline(case).compile()(**arguments), expected) < 1e-5


def test_last_run_has_the_scale_that_a_subclass_passes():
    class FixedScalePipeline(diffusers.StableDiffusion3Pipeline):
        def __call__(self, **kwargs):
            return super().__call__(**kwargs, s2_scale=0.5)

    case = PipelineCase(FixedScalePipeline(**make_case("sd3").pipe.components), make_case("sd3").arguments).compile()
    result, run = case(), case.run
    assert run.s2_scale == 0.5
    assert compute_max_relative_error(result, run_reference_loop(case, run.masks, 0.5)) < 1e-5
    s2fast.warmup(case.pipe, **case.arguments)
    calibration = s2fast.calibrate(case.pipe, step_budgets=[0.5], **case.arguments)
    assert len(calibration.effects["transformer"]) == 10 and calibration.step_budgets[0.5].step_count == 4
    assert case.run is run
