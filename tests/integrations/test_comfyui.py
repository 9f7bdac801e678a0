"""The node in a real ComfyUI. `S2FAST_COMFYUI` is the path of its checkout."""

import json
import logging
from types import SimpleNamespace

import pytest
import torch

import s2fast
from s2fast.comfyui import NODE_CLASS_MAPPINGS
from s2fast.integrations.comfyui.sampler_noise import is_sampler_stochastic
from tests.support.comfy import (
    FAMILIES,
    SIGMAS,
    apply_reference_s2,
    apply_s2_node,
    count_block_rows,
    get_block_lists,
    get_blocks,
    load_model,
    make_conditioning,
    run_sampler,
    seed_weights,
)
from tests.support.oracle import compute_max_relative_error, extrapolate_prediction
from tests.support.variants import make_noise


def assert_node_matches_reference(model, **arguments):
    """Return the node's result, and the number of samples on which each block has run for it."""
    with count_block_rows(model) as row_counts:
        result = run_sampler(apply_s2_node(model), **arguments)
    assert compute_max_relative_error(result, run_sampler(apply_reference_s2(model), **arguments)) < 1e-5
    assert compute_max_relative_error(result, run_sampler(model, **arguments)) > 1e-4
    return result, row_counts


@pytest.mark.parametrize(
    ("name", "cfg"),
    [*((x, 4.0) for x in FAMILIES if x not in ("WAN21_Vace", "WAN21_CausalAR_T2V", "WAN_Animate2")), ("Flux", 1.0)],
)
def test_node_matches_reference_and_reuses_the_prefix(name, cfg):
    _, row_counts = assert_node_matches_reference(load_model(name), cfg=cfg, batch=1)
    # HunyuanDiT has long skips, Krea 2 copies into one buffer, and Qwen-Image 2.1 has an extra call to fill its cache.
    if name not in ("HunyuanDiT", "Krea2", "QwenImage21"):
        assert row_counts[0] == 6 * (1 if cfg == 1 else 2)  # the first block never runs for a sub-network


@pytest.mark.parametrize("name", ["SD3", "Flux", "QwenImage"])
def test_text_and_image_streams_with_equal_shapes_are_not_swapped(name):
    assert_node_matches_reference(load_model(name), tokens=4, size=4)


def test_second_node_replaces_the_first():
    model = load_model("SD3")
    assert torch.equal(run_sampler(apply_s2_node(apply_s2_node(model, 5.0))), run_sampler(apply_s2_node(model)))


def test_default_mask_order_follows_the_sampler_seed():
    model = load_model("SD3")
    results = [run_sampler(apply_s2_node(model, s2_seed=-1), seed=seed) for seed in (7, 2**64 - 1)]
    assert not torch.equal(*results)
    assert torch.equal(results[0], run_sampler(apply_s2_node(model, s2_seed=s2fast.derive_s2_seed(7)), seed=8))


@pytest.mark.parametrize(
    ("name", "text", "protect"), [("Flux", "0-5, 9", (0, 1, 2, 3, 4, 5, 9)), ("SD3", "none", ()), ("Flux", "none", ())]
)
def test_protect_matches_reference(name, text, protect):
    model = load_model(name)
    result = run_sampler(apply_s2_node(model, protect=text))
    assert compute_max_relative_error(result, run_sampler(apply_reference_s2(model, protect=protect))) < 1e-5


@pytest.mark.parametrize("step_count", [20, 28])
def test_turbo_runs_under_half_of_the_blocks_of_stock_cfg(step_count, caplog):
    model, totals = load_model("SD3", num_blocks=24), []
    with caplog.at_level(logging.INFO, "s2fast"):
        turbo_model = apply_s2_node(model, 0.25, 0.1, preset="turbo")
    assert "8-bit layers and sparse attention do not apply" in caplog.text
    for patcher in (model, turbo_model):
        with count_block_rows(model) as row_counts:
            run_sampler(patcher, sigmas=torch.linspace(1, 0, step_count + 1), batch=1, size=4)
        totals.append(sum(row_counts))
    assert totals[0] == 2 * 24 * step_count
    assert row_counts[-1] > row_counts[0]  # sub-networks have run
    assert totals[1] < totals[0] / 2


def test_fast_preset_computes_every_second_correction_from_late_blocks():
    with count_block_rows(model := load_model("SD3")) as row_counts:
        run_sampler(apply_s2_node(model, preset="fast", interval=(0, 1)), batch=1)
    assert (row_counts[:5], row_counts[-1]) == ([12] * 5, 15)


def test_settings_file_equals_the_same_widget_values(tmp_path, monkeypatch, caplog):
    def patch_from_settings(options, **sections):
        content = {"type": "s2fast settings", "format": 1, "options": options, **sections}
        path.write_text(json.dumps(content), encoding="utf-8")
        return node.patch(model, "a.json")[0]

    import folder_paths

    monkeypatch.setitem(folder_paths.folder_names_and_paths, "s2fast", ([str(tmp_path)], set()))
    node, model, path = NODE_CLASS_MAPPINGS["S2FastSettings"](), load_model("SD3"), tmp_path / "a.json"
    options = {"s2_scale": 1.0, "drop_ratio": 0.2, "preset": "fast", "protect": [9], "quantization": "fp8"}
    result = run_sampler(patch_from_settings(options | {"parallel": "branches"}), seed=5)
    assert "do not apply in ComfyUI: parallel='branches', quantization='fp8'" in caplog.text
    assert torch.equal(result, run_sampler(apply_s2_node(model, s2_seed=-1, preset="fast", protect="9"), seed=5))
    digest = node.IS_CHANGED(settings="a.json", model=None)
    with pytest.raises(s2fast.OptionError, match="made for 24 blocks"):
        patch_from_settings(options, model={"block_count": 24})
    assert node.IS_CHANGED(settings="a.json", model=None) != digest
    with pytest.raises(s2fast.OptionError, match="made for 8 steps"):
        run_sampler(patch_from_settings({"step_budget": [0, 1, 3, 5]}, arguments={"num_inference_steps": 8}))


@pytest.mark.filterwarnings("ignore")  # those of the samplers
def test_each_sampler_is_classified_by_whether_it_adds_noise():
    import comfy.samplers
    from comfy.k_diffusion.sa_solver import get_tau_interval_func

    def denoise_latents(x, sigma, model_options=None, **_):
        for function in (model_options or {}).get("sampler_post_cfg_function", ()):
            function({"uncond_denoised": x / 3, "uncond": [], "denoised": x / 2})
        return x / 2

    def sample_latents(sampler, seed):
        torch.manual_seed(seed)
        arguments = {"extra_args": {"seed": seed}, "callback": None, "disable": True, **sampler.extra_options}
        return sampler.sampler_function(denoise_latents, make_noise(1, 4, 2, 2), SIGMAS * 0.99, **arguments)

    model = load_model("SD3")
    denoise_latents.inner_model = SimpleNamespace(model_patcher=model, inner_model=model.model)
    samplers = {name: comfy.samplers.sampler_object(name) for name in comfy.samplers.SAMPLER_NAMES}
    for name, options in (
        ("euler", {"s_churn": 1.0}),
        ("euler_ancestral", {"eta": 0.0}),
        ("dpmpp_2m_sde", {"s_noise": 0.0}),
        ("dpm_adaptive", {"eta": 1.0}),
        ("lcm", {"s_noise": 0.0, "s_noise_end": 1.0}),
        ("sa_solver", {"tau_func": get_tau_interval_func(1.0, 0.0, eta=0.0)}),
        ("sa_solver", {"tau_func": get_tau_interval_func(1.0, 0.0, eta=1.0)}),
    ):
        samplers[f"{name} {options}"] = comfy.samplers.ksampler(name, options)
    with torch.random.fork_rng([]):
        expected = {name: not torch.equal(sample_latents(x, 1), sample_latents(x, 2)) for name, x in samplers.items()}
    assert {name: is_sampler_stochastic(x, SIGMAS) for name, x in samplers.items()} == expected
    assert not expected["res_multistep"]


@pytest.mark.parametrize("name", ["SD3", "Flux"])
def test_multiple_conditionings_match_reference(name):
    positive = make_conditioning(1) + make_conditioning(5, start_percent=0.4)
    positive += make_conditioning(3, area=(4, 4, 0, 0), strength=0.7)
    positive += make_conditioning(4, 7, mask=make_noise(1, 8, 8).abs())
    assert_node_matches_reference(load_model(name), positive=positive, sampler="heun")


def test_per_step_scales_match_reference():
    model, scales = load_model("SD3"), [2.0, 0.5, 0.0, 1.0, 0.25, 3.0]
    result = run_sampler(apply_s2_node(model, scales))
    assert compute_max_relative_error(result, run_sampler(apply_reference_s2(model, scales=scales))) < 1e-5
    with pytest.raises(s2fast.OptionError, match=r"length 5, .* is 6"):
        run_sampler(apply_s2_node(model, scales[1:]))


def test_step_budget_extrapolates_the_sampler_slope():
    def apply_forecast(args):
        step = int((SIGMAS - args["sigma"][0]).abs().argmin())
        if step in (3, 5):
            return args["input"] - SIGMAS[step] * extrapolate_prediction(slopes, step)
        slopes[step] = (args["input"] - args["denoised"]) / SIGMAS[step]
        return args["denoised"]

    model, slopes, calls = load_model("SD3"), {}, []
    (reference_model := model.clone()).set_model_sampler_post_cfg_function(apply_forecast)
    expected = run_sampler(reference_model)
    get_block_lists(model)[0][0].register_forward_hook(lambda *_: calls.append(1))
    assert compute_max_relative_error(run_sampler(apply_s2_node(model, 0.0, step_budget=0.67)), expected) < 1e-5
    assert len(calls) == 4
    forecast_effect = run_sampler(apply_s2_node(model, step_budget=0.67)) - expected
    exact_effect = run_sampler(apply_s2_node(model)) - run_sampler(model)
    assert torch.cosine_similarity(forecast_effect.flatten(), exact_effect.flatten(), 0) > 0.5


@pytest.mark.parametrize(("sampler", "expected_steps"), [("euler_ancestral", [3, 5]), ("res_multistep", [])])
def test_only_a_stochastic_sampler_reuses_the_denoised_image(sampler, expected_steps):
    model, denoised_images = load_model("SD3"), []
    model.set_model_sampler_post_cfg_function(lambda args: denoised_images.append(args["denoised"]) or args["denoised"])
    run_sampler(apply_s2_node(model, 0.0, step_budget=0.67), sampler=sampler)
    assert [
        i for i in range(1, 6) if compute_max_relative_error(denoised_images[i], denoised_images[i - 1]) < 1e-4
    ] == expected_steps


def test_model_wrapper_that_batches_tiles_matches_reference():
    def run_tiled(apply_model, args):
        doubled = {key: torch.cat([x, x]) if torch.is_tensor(x) else x for key, x in args["c"].items()}
        tiles = torch.cat(args["input"].chunk(2, 3))
        return torch.cat(apply_model(tiles, args["timestep"].repeat(2), **doubled).chunk(2), 3)

    (model := load_model("SD3")).set_model_unet_function_wrapper(run_tiled)
    assert_node_matches_reference(model)


def test_vace_with_two_contexts_matches_reference():
    frames, masks = ([make_noise(1, n, 3, 8, 8, seed=i) for i in (0, 1)] for n in (32, 64))
    control = {"vace_frames": frames, "vace_mask": masks, "vace_strength": [1.0, 0.5]}
    assert_node_matches_reference(load_model("WAN21_Vace"), positive=make_conditioning(1, **control), cfg=1.0, batch=1)


def test_blocks_that_are_called_through_a_method_match_reference():
    assert_node_matches_reference(load_model("WAN_Animate2"), batch=1, pose_video_latent=make_noise(1, 16, 2, 8, 8))


def test_one_scale_for_each_sample_matches_separate_runs():
    model = load_model("SD3")
    expected = torch.stack([run_sampler(apply_s2_node(model, scale))[i] for i, scale in enumerate((0.5, 2.0))])
    assert compute_max_relative_error(run_sampler(apply_s2_node(model, [[0.5], [2.0]])), expected) < 1e-5


def test_context_windows_match_reference():
    from comfy.context_windows import IndexListContextHandler, get_matching_context_schedule, get_matching_fuse_method

    model = load_model("WAN21_T2V")
    window_methods = get_matching_context_schedule("standard_static"), get_matching_fuse_method("pyramid")
    model.model_options["context_handler"] = IndexListContextHandler(
        *window_methods, context_length=2, context_overlap=1, dim=2
    )
    assert_node_matches_reference(model, batch=1)


@pytest.mark.parametrize("is_other_node_first", [True, False])
def test_node_composes_with_other_block_and_cfg_patches(is_other_node_first):
    def apply_other_node(model):
        def add_offset(args, extra):
            output = extra["original_block"](args)
            return output | {"img": output["img"] + 0.1}

        model = model.clone()
        for index in range(10):
            model.set_model_patch_replace(add_offset, "dit", "double_block", index)
        model.set_model_sampler_pre_cfg_function(lambda args: [args["conds_out"][0] * 0.9, args["conds_out"][1]])
        return model

    model = load_model("SD3")
    patched_model = (
        apply_s2_node(apply_other_node(model)) if is_other_node_first else apply_other_node(apply_s2_node(model))
    )
    result, expected = run_sampler(patched_model), run_sampler(apply_reference_s2(apply_other_node(model)))
    assert compute_max_relative_error(result, expected) < 1e-5


def test_patch_that_reads_or_skips_a_block_matches_reference():
    def mix_input(args, extra):
        block_input = args["img"].clone()
        return (output := extra["original_block"](args)) | {"img": output["img"] + 0.3 * block_input}

    model = load_model("Flux")
    model.set_model_patch_replace(mix_input, "dit", "double_block", 1)
    model.set_model_patch_replace(lambda args, extra: args, "dit", "single_block", 2)
    assert_node_matches_reference(model)


@pytest.mark.parametrize("name", ["Flux", "QwenImage", "HunyuanDiT"])
def test_controlnet_residuals_apply_to_the_subnetwork(name):
    from comfy.controlnet import ControlBase

    class ConstantControl(ControlBase):
        def get_control(self, x, *_):
            residuals = [make_noise(1, 16, 32, seed=i).repeat(len(x), 1, 1) for i in range(4)]
            return {"input": residuals, "output": residuals.copy()}

    model = load_model(name)
    result, row_counts = assert_node_matches_reference(model, control=ConstantControl(), batch=1)
    assert compute_max_relative_error(result, run_sampler(apply_s2_node(model), batch=1)) > 1e-3
    assert row_counts[0] == 12 or name == "HunyuanDiT"


def test_z_image_controlnet_applies_to_the_subnetwork():
    import comfy.ops
    from comfy.ldm.lumina.controlnet import ZImage_Control
    from comfy_extras.nodes_model_patch import ZImageControlPatch

    control = ZImage_Control(256, 16, 16, 8, 0.25, n_control_layers=6, operations=comfy.ops.disable_weight_init)
    vae = SimpleNamespace(encode=lambda _: make_noise(1, 16, 8, 8), spacial_compression_encode=lambda: 1)
    patch = ZImageControlPatch(SimpleNamespace(model=seed_weights(control)), vae, torch.zeros(1, 8, 8, 3), 1.0)
    model = load_model("ZImage")
    (patched_model := model.clone()).set_model_double_block_patch(lambda args: patch(args))
    result, row_counts = assert_node_matches_reference(patched_model, batch=1, cfg=1.0)
    assert compute_max_relative_error(result, run_sampler(apply_s2_node(model), batch=1, cfg=1.0)) > 1e-3
    assert row_counts[0] == 6


def test_lora_applies_to_the_subnetwork():
    from comfy.lora import load_lora

    model, key = load_model("QwenImage"), "diffusion_model.transformer_blocks.8.attn.to_v.weight"
    expected_without_lora = run_sampler(apply_s2_node(model))
    weights = {"a.lora_up.weight": make_noise(32, 2), "a.lora_down.weight": make_noise(2, 32)}
    model = model.clone()
    assert model.add_patches(load_lora(weights, {"a": key})) == [key]
    assert compute_max_relative_error(assert_node_matches_reference(model)[0], expected_without_lora) > 1e-3


def test_compiled_model_matches_reference():
    from comfy_api.torch_helpers import set_torch_compile_wrapper

    model = load_model("WAN21_T2V")
    expected = run_sampler(apply_reference_s2(model, scales=[1.0] * 6))
    set_torch_compile_wrapper(model, backend="eager")
    assert compute_max_relative_error(run_sampler(apply_s2_node(model, [1.0] * 6)), expected) < 1e-5


def test_patches_that_replace_every_droppable_block_are_rejected():
    model = load_model("SD3")
    for index in range(1, 5):
        model.set_model_patch_replace(lambda args, extra: args, "dit", "double_block", index)
    with pytest.raises(s2fast.UnsupportedError, match=r"replaces blocks \[1, 2, 3, 4\]"):
        run_sampler(apply_s2_node(model, protect="0, 5-9"))
    assert compute_max_relative_error(run_sampler(apply_s2_node(model, protect="0-4")), run_sampler(model)) > 1e-4


def test_autoregressive_model_is_rejected_and_stays_usable():
    model = load_model("WAN21_CausalAR_T2V")
    with pytest.raises(s2fast.UnsupportedError, match="writes to a cache"):
        run_sampler(apply_s2_node(model), sampler="ar_video", cfg=1.0, batch=1)
    assert not any("_call_impl" in vars(block) for block in get_blocks(model))
    assert run_sampler(model, sampler="ar_video", cfg=1.0, batch=1).isfinite().all()


def test_caches_block_skipping_and_unknown_models_are_rejected():
    cached_model, skipping_model = load_model("SD3"), load_model("SD3")
    cached_model.model_options["transformer_options"]["easycache"] = object()
    skipping_model.set_model_unet_function_wrapper(lambda apply_model, args: args["input"])
    for model, cause in ((cached_model, "EasyCache"), (skipping_model, "each of its blocks")):
        with pytest.raises(s2fast.UnsupportedError, match=cause):
            run_sampler(apply_s2_node(model))
    from comfy.supported_models import SD15

    config = {"image_size": 8, "in_channels": 4, "out_channels": 4, "model_channels": 32, "channel_mult": [1, 1]}
    config |= {"num_res_blocks": [1, 1], "transformer_depth": [1, 1], "transformer_depth_output": [1] * 4}
    unet_config = SD15(config | {"transformer_depth_middle": 1, "context_dim": 12, "use_spatial_transformer": True})
    unet_config.set_inference_dtype(torch.float32, None)
    with pytest.raises(s2fast.UnsupportedError, match="no list of transformer blocks"):
        apply_s2_node(SimpleNamespace(model=unet_config.get_model({})))
