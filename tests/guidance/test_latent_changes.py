"""Forecasts start again when a callback or a custom loop replaces or edits the latents."""

from contextlib import nullcontext

import pytest
import torch
from diffusers.modular_pipelines import insert_step_callback

import s2fast
from examples.own_model import SiT
from s2fast.demo.model import call_arguments, load_pipeline
from s2fast.guidance.forecast.latent_changes import LatentJumpDetector
from tests.support.custom_models import build_model_and_inputs
from tests.support.loops import edit_pipeline_loop, subclass_pipeline
from tests.support.modular import make_modular_cases
from tests.support.tiny import PipelineCase, make_case
from tests.support.variants import make_noise

OPTIONS = {"step_budget": [0, 1, 3, 6], "s2_scale": 0, "backend": "stock"}
FORECAST_STEPS, FORECAST_STEPS_AFTER_RESET = [2, 4, 5, 7], [2, 7]  # the latents change after step 3
CALLBACK_CHANGES = {
    "same tensor": lambda latents: {"latents": latents},
    "equal tensor": lambda latents: {"latents": latents.clone()},
    "replaced": lambda latents: {"latents": latents + 1e-3},
    "edited in place": lambda latents: latents.add_(1e-3) is None or {},
}


def make_small_case(name="sd3"):
    return make_case(name, depth=3, steps=8)


@pytest.mark.parametrize("mode", [nullcontext, torch.inference_mode])
@pytest.mark.parametrize("change", CALLBACK_CHANGES)
def test_any_change_by_a_callback_resets_the_history(change, mode):
    case = make_small_case().compile(**OPTIONS)
    with mode():
        case(callback_on_step_end=lambda _, step, __, x: CALLBACK_CHANGES[change](x["latents"]) if step == 3 else {})
    assert case.run.forecast_steps == (FORECAST_STEPS if "tensor" in change else FORECAST_STEPS_AFTER_RESET)


def test_edit_by_a_legacy_callback_resets_the_history():
    case = make_small_case("pixart").compile(**OPTIONS)
    case(callback=lambda step, _, latents: step == 3 and latents.add_(1e-3))
    assert case.run.forecast_steps == FORECAST_STEPS_AFTER_RESET


@pytest.mark.parametrize(
    ("statement", "expected"),
    [
        ("pass", FORECAST_STEPS),
        ("latents[..., :3] = self.scheduler.sigmas[i] * start[..., :3] + 1 - self.scheduler.sigmas[i]", FORECAST_STEPS),
        ("latents = start.flip(-1) if i == 4 else latents", FORECAST_STEPS_AFTER_RESET),
        ("latents[..., :2] *= -1 if i == 4 else 1", FORECAST_STEPS_AFTER_RESET),
    ],
    ids=["nothing", "inpainting", "replaced", "edited in place"],
)
def test_jump_in_a_custom_loop_resets_the_history(statement, expected):
    line = "latent_model_input = torch.cat([latents] * 2)"
    edit = f"start = start if i else latents.clone(); {statement}; {line}"
    case = edit_pipeline_loop(make_small_case(), line, edit).compile(**OPTIONS)
    case()
    assert case.run.forecast_steps == expected


def test_strong_cfg_on_a_trained_model_is_no_jump():
    case = PipelineCase(load_pipeline(), call_arguments([0, 8]) | {"num_inference_steps": 8, "guidance_scale": 7.0})
    case.pipe.scheduler, stock_call = type(case.pipe.scheduler)(shift=5.0), type(case.pipe).__call__
    subclass_pipeline(case, __call__=lambda pipe, **kwargs: stock_call(pipe, **kwargs)).compile(step_budget=0.4)()
    assert len(case.run.forecast_steps) == 5


@pytest.mark.parametrize("entry_point", ["guider", "compile"])
def test_modular_pipeline_compares_latents_only_with_a_callback(entry_point, monkeypatch):
    guider = {"guider": lambda scale: s2fast.S2Guidance(scale, **OPTIONS)} if entry_point == "guider" else {}
    case = make_modular_cases("sd3", depth=3, steps=8, **guider)[0]
    with monkeypatch.context() as patch:
        patch.delattr(LatentJumpDetector, "detect_jump")
        (case if guider else case.compile(**OPTIONS))()
    insert_step_callback(case.pipe)
    case(callback_on_step_end=lambda _, step, *__: {"latents": make_noise(1, 4, 4, 6, seed=9)} if step == 3 else {})
    assert (case.pipe.guider.run if guider else case.run).forecast_steps == FORECAST_STEPS_AFTER_RESET


@torch.no_grad()
def test_denoiser_resets_the_history_for_one_replaced_sample():
    model, x, labels = build_model_and_inputs(SiT)
    with s2fast.Denoiser(model, s2_scale=0).sampling(8, step_budget=OPTIONS["step_budget"]) as guide:
        for step in range(8):
            x = x + guide(step, (x, torch.full((2,), step / 8), labels)) / 8
            x[1] *= -1 if step == 3 else 1
    assert guide.run.forecast_steps == FORECAST_STEPS_AFTER_RESET
