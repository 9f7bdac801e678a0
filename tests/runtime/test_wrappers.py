"""Transformers wrapped by PEFT or `torch.compile`, and pipelines that are supported only with `s2_scale=0`."""

import diffusers
import pytest
import torch
from accelerate import cpu_offload_with_hook
from torch._dynamo.testing import CompileCounter

import s2fast
from examples.own_model import SiT, sample
from tests.support.custom_models import build_model_and_inputs
from tests.support.loops import CFG_FORMULA, edit_pipeline_loop
from tests.support.modular import make_modular_cases
from tests.support.oracle import assert_matches_reference, compute_max_relative_error, run_stock_loop
from tests.support.tiny import make_case


def wrap_with_peft(model):
    from peft import LoraConfig, get_peft_model

    torch.manual_seed(0)
    return get_peft_model(model, LoraConfig(r=2, target_modules=["to_q", "to_v"], init_lora_weights=False)).eval()


@pytest.mark.parametrize("name", ["sd3", "wan2.1", "qwen"])
def test_a_peft_model_matches_the_stock_loop(backend_config, name):
    case = make_case(name, backend_config.device, depth=5, steps=2).compile(
        cuda_graphs=backend_config.graphs, pool=[(3,)], **backend_config.options
    )
    without_lora, case.pipe.transformer = case(), wrap_with_peft(case.model)
    assert compute_max_relative_error(assert_matches_reference(case, run_stock_loop), without_lora) > 1e-4
    assert (case.run.backend, case.run.cuda_graphs) == (backend_config.backend, backend_config.graphs)
    with case.model.disable_adapter():
        assert compute_max_relative_error(case(), without_lora) < 1e-5


def test_a_peft_model_under_a_guider_matches_the_compiled_pipeline():
    case, standard_case = make_modular_cases("sd3", guider=s2fast.S2Guidance)
    standard_case.pipe.transformer = wrap_with_peft(case.model)
    case.pipe.update_components(transformer=standard_case.model)
    assert compute_max_relative_error(case(), standard_case.compile()()) < 1e-5


def offload_model(model):
    return cpu_offload_with_hook(model, "cpu")[0]


COMPILE_METHODS = {
    "wrapper": lambda model, backend: torch.compile(model, backend=backend),
    "in place": lambda model, backend: model.compile(backend=backend) or model,
    "forward": lambda model, backend: setattr(model, "forward", torch.compile(model.forward, backend=backend)) or model,
    "offloaded wrapper": lambda model, backend: offload_model(torch.compile(model, backend=backend)),
}


@pytest.mark.parametrize(("name", "method"), [*(("sd3", method) for method in COMPILE_METHODS), ("pixart", "wrapper")])
def test_a_compiled_transformer_is_not_compiled_for_each_mask(name, method):
    torch.compiler.reset()
    case, counter = make_case(name, depth=4), CompileCounter()
    expected, backend = case.compile()(), case.run.backend
    case.pipe.transformer = COMPILE_METHODS[method](case.model, counter)
    assert compute_max_relative_error(case.compile()(), expected) < 1e-5
    assert (counter.frame_count, case.run.backend) == (0, backend)
    assert any("torch.compile" in note for note in case.run.notes)
    unguided = case(s2_scale=0, num_inference_steps=1)
    assert counter.frame_count > 0, "at ω = 0 the compiled model runs"
    s2fast.restore(case.pipe)
    assert torch.equal(case(num_inference_steps=1), unguided)


def test_a_denoiser_runs_a_compiled_model_eagerly():
    model, x, labels = build_model_and_inputs(SiT)
    expected, counter = sample(s2fast.Denoiser(model), x, labels, 3)[0], CompileCounter()
    assert torch.equal(sample(s2fast.Denoiser(torch.compile(model, backend=counter)), x, labels, 3)[0], expected)
    assert counter.frame_count == 0


def enable_cache_dit(case):
    pytest.importorskip("cache_dit").enable_cache(case.pipe)


PYRAMID_SETTINGS = {"spatial_attention_block_skip_range": 2, "spatial_attention_timestep_skip_range": (0, 1000)}
CACHES = {
    "first block": lambda case: case.model.enable_cache(diffusers.FirstBlockCacheConfig(threshold=0.5)),
    "taylor": lambda case: case.model.enable_cache(
        diffusers.TaylorSeerCacheConfig(cache_identifiers=[r"blocks\.\d+\.ffn"], taylor_factors_dtype=torch.float32)
    ),
    "pyramid": lambda case: case.model.enable_cache(
        diffusers.PyramidAttentionBroadcastConfig(**PYRAMID_SETTINGS, current_timestep_callback=lambda: 500)
    ),
    "cache-dit": enable_cache_dit,
}


@pytest.mark.parametrize("cache", CACHES)
def test_zero_scale_supports_any_step_cache(device_config, cache):
    case = make_case("wan2.1", device_config.device, depth=10 if cache == "cache-dit" else 4, steps=14)
    if cache == "cache-dit":  # it patches the pipeline's class
        case.pipe.__class__ = type("WanPipeline", (type(case.pipe),), {})
    uncached = case()
    CACHES[cache](case)
    expected = case()
    assert compute_max_relative_error(case.compile(s2_scale=0)(), expected) < 1e-5
    assert compute_max_relative_error(uncached, expected) > 1e-5
    if cache in ("taylor", "pyramid"):
        with pytest.raises(s2fast.UnsupportedError, match=r"step cache.*step_budget"):
            case(s2_scale=0.25)


def test_zero_scale_supports_any_loop(device_config):
    skip_layer_arguments = {"skip_guidance_layers": [3], "skip_layer_guidance_start": 0, "skip_layer_guidance_stop": 1}
    config = diffusers.LayerSkipConfig([2], "transformer_blocks", skip_attention=False)
    three_pass_case, _ = make_modular_cases(
        "sd3", device_config.device, lambda x: diffusers.SkipLayerGuidance(x, 3.0, 0.0, 1.0, None, config)
    )
    for case, arguments in (
        (make_case("sd3", device_config.device), skip_layer_arguments),
        (edit_pipeline_loop(make_case("sd3", device_config.device), CFG_FORMULA, f"0.9 * ({CFG_FORMULA})"), {}),
        (three_pass_case, {}),
    ):
        expected = case(**arguments)
        assert compute_max_relative_error(case.compile()(**arguments, s2_scale=0), expected) < 1e-5
        assert (case.run.backend, case.run.masks) == ("fused", [()] * 4)


@pytest.mark.parametrize("depth", [1, 2])
@pytest.mark.parametrize("name", ["sd3", "wan2.1", "flux", "dit", "pixart"])
def test_zero_scale_supports_any_depth(name, depth):
    case = make_case(name, depth=depth)
    expected = case()
    s2fast.warmup(case.compile(s2_scale=0).pipe, **case.arguments)
    assert compute_max_relative_error(case(), expected) < 1e-5
    with pytest.raises(s2fast.OptionError, match="too shallow"):
        case(s2_scale=0.25)
