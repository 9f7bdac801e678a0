"""`S2Guidance`, and `compile` on modular pipelines."""

import copy
import json
from pathlib import Path

import diffusers
import pytest
import torch
from diffusers.modular_pipelines import insert_step_callback
from diffusers.modular_pipelines.qwenimage.modular_blocks_qwenimage import QwenImageCoreDenoiseStep

import s2fast
from tests.support.modular import BLOCKS, ModularCase, make_modular_cases, make_reference_guider
from tests.support.oracle import compute_max_relative_error, remove_blocks, run_reference_loop
from tests.support.tiny import make_case
from tests.support.variants import make_noise


@pytest.mark.parametrize("name", BLOCKS)
def test_compiled_modular_pipeline_matches_reference_and_standard_masks(backend_config, name):
    case, standard = make_modular_cases(name, backend_config.device, steps=6, depth=5)
    stock_result, guider = case(), case.pipe.guider
    result = case.compile(**backend_config.options)(s2_scale=0.5, s2_seed=3)
    assert compute_max_relative_error(result, run_reference_loop(standard, case.run.masks, 0.5)) < 1e-5
    assert compute_max_relative_error(result, stock_result) > 1e-4
    standard.compile()(s2_seed=3)
    assert (case.run.masks, case.run.block_evaluations) == (standard.run.masks, standard.run.block_evaluations)
    assert (case.run.backend, case.run.cuda_graphs) == (backend_config.backend, backend_config.graphs)
    assert s2fast.restore(case.pipe).guider is guider and torch.equal(case(), stock_result)


@pytest.mark.parametrize("name", BLOCKS)
def test_guider_matches_compile_and_is_not_applied_twice(name):
    case = make_modular_cases(name, guider=s2fast.S2Guidance, steps=6)[0]
    expected = make_modular_cases(name, steps=6)[0].compile()()
    results = [case(), case()]
    assert case.pipe.guider.run.overhead < 0.45
    assert all(compute_max_relative_error(x, expected) < 1e-6 for x in (*results, case.compile()()))


def test_guider_options_are_preserved_and_conflicts_raise():
    case = make_modular_cases("sd3", guider=lambda x: s2fast.S2Guidance(x, protect=[0, 3, 9]))[0]
    with pytest.raises(s2fast.OptionError, match="protect"):
        case.compile()()
    case.compile(protect=[0, 3, 9])()
    s2fast.restore(case.pipe).guider.guidance_scale = 2.0
    case()
    assert case.pipe.guider.run.seconds > 0
    assert copy.deepcopy(case.pipe.guider).guidance_scale == 2
    assert s2fast.S2Guidance(base=diffusers.AdaptiveProjectedGuidance(3.0)).new(guidance_scale=5.0).guidance_scale == 5


@pytest.mark.parametrize("base_class", [diffusers.ClassifierFreeZeroStarGuidance, diffusers.AdaptiveProjectedGuidance])
def test_guider_with_a_base_matches_reference_after_save_and_load(base_class, tmp_path):
    case = make_modular_cases("sd3", steps=6)[0]
    s2fast.S2Guidance(base=base_class(guidance_scale=3.0), pool=[(2,), (5,)], protect={0}).save_pretrained(tmp_path)
    case.pipe.update_components(guider=copy.deepcopy(s2fast.S2Guidance.from_pretrained(tmp_path)))
    result, masks = case(), case.pipe.guider.run.masks
    assert {mask for step in masks for mask in step} == {(2,), (5,)}
    assert "S2Guidance" in repr(case.pipe.guider) and case.pipe.guider.new(s2_scale=1).guidance_scale == 3
    case.pipe.update_components(guider=base_class(guidance_scale=3.0))
    assert compute_max_relative_error(case.compile(pool=[(2,), (5,)])(), result) < 1e-6
    s2fast.restore(case.pipe).update_components(guider=make_reference_guider(base_class(guidance_scale=3.0), masks))
    assert compute_max_relative_error(result, case()) < 1e-5


def test_guider_config_of_release_0_2_is_unchanged_by_load_and_save(tmp_path):
    saved_directory = Path(__file__).parents[1] / "data/guider-0.2.0"
    s2fast.S2Guidance.from_pretrained(saved_directory).save_pretrained(tmp_path)
    before, after = (
        json.loads((directory / "guider_config.json").read_bytes()) for directory in (saved_directory, tmp_path)
    )
    new_options = dict.fromkeys(("step_budget", "quantization", "attention_density"))
    assert after | {"_diffusers_version": None} == before | {"_diffusers_version": None} | new_options


def test_modular_pipeline_supports_img2img_heun_callbacks_and_warmup():
    case, standard = make_modular_cases("sd3", steps=6)
    case.pipe.update_components(scheduler=diffusers.FlowMatchEulerDiscreteScheduler())
    case.compile()()
    full_masks = case.run.masks
    case(image_latents=make_noise(1, 4, 4, 6), strength=0.5)
    assert case.run.masks == full_masks[3:]

    standard.pipe.scheduler = diffusers.FlowMatchHeunDiscreteScheduler()
    case.pipe.update_components(scheduler=standard.pipe.scheduler)
    insert_step_callback(case.pipe)
    s2fast.warmup(case.pipe, **case.arguments)
    result = case(callback_on_step_end=lambda pipe, *_: setattr(pipe.guider, "guidance_scale", 1.0))
    expected = run_reference_loop(standard, full_masks, on_step_end=lambda _, kwargs: kwargs.update(guidance_scale=1))
    assert compute_max_relative_error(result, expected) < 1e-5
    s2fast.restore(case.pipe).update_components(guider=s2fast.S2Guidance())
    with pytest.raises(s2fast.UnsupportedError, match="second-order"):
        case()


def test_three_pass_guider_can_be_compiled_but_is_rejected_as_a_base():
    def make_skip_layer_guider(scale):
        config = diffusers.LayerSkipConfig([2], "transformer_blocks", skip_attention=False)
        return diffusers.SkipLayerGuidance(scale, skip_layer_guidance_stop=1.0, skip_layer_config=config)

    case = make_modular_cases("sd3", guider=make_skip_layer_guider)[0].compile(interval=(0.3, 0.9))
    result, masks = case(), case.run.masks
    s2fast.restore(case.pipe).update_components(guider=make_reference_guider(make_skip_layer_guider(7.5), masks))
    assert compute_max_relative_error(result, case()) < 1e-5
    with pytest.raises(s2fast.UnsupportedError, match="SkipLayerGuidance"):
        s2fast.S2Guidance(base=make_skip_layer_guider(7.5))


def test_failed_call_removes_the_guider_patch():
    case = make_modular_cases("sd3", guider=s2fast.S2Guidance)[0]
    expected = case()
    with pytest.raises(RuntimeError):
        case(pooled_prompt_embeds=make_noise(1, 3), negative_pooled_prompt_embeds=make_noise(1, 3))
    assert "_compiled_call_impl" not in vars(case.model) and torch.equal(case(), expected)


@torch.no_grad()
def test_qwen_without_cfg_rescales_the_corrected_prediction_under_compile_and_the_guider():
    """Unlike the standard loop, the modular one rescales to cond's norm even without CFG."""
    standard, pipe, calls = make_case("qwen", depth=3, steps=2), QwenImageCoreDenoiseStep().init_pipeline(), []
    model, scheduler, options = standard.model, standard.pipe.scheduler, {"s2_scale": 4.0, "pool": [(1,)]}
    pipe.update_components(transformer=model, scheduler=scheduler, guider=diffusers.ClassifierFreeGuidance(1.0))
    case = ModularCase(
        pipe, {x.name: standard.arguments[x.name] for x in pipe.blocks.inputs if x.name in standard.arguments}
    )
    case.arguments |= dict.fromkeys(("prompt_embeds_mask", "negative_prompt_embeds_mask"), torch.ones(1, 5).long())
    with model.register_forward_pre_hook(lambda _, __, kwargs: calls.append(kwargs), with_kwargs=True):
        case()
    latents = calls[0]["hidden_states"]
    for kwargs, sigma_step in zip(calls, scheduler.sigmas.diff(), strict=True):
        cond = model(**kwargs | {"hidden_states": latents})[0]
        with remove_blocks(model, [1]):
            guided = cond - 4 * (model(**kwargs | {"hidden_states": latents})[0] - cond)
        latents = latents + sigma_step * guided * cond.norm(dim=-1, keepdim=True) / guided.norm(dim=-1, keepdim=True)
    compiled_result = case.compile(**options)()
    s2fast.restore(pipe).update_components(guider=s2fast.S2Guidance(1.0, **options))
    expected = pipe.pachifier.unpack_latents(latents, case.arguments["height"], case.arguments["width"], 8)
    assert compute_max_relative_error(case(), expected) < 1e-5
    assert compute_max_relative_error(compiled_result, expected) < 1e-5
