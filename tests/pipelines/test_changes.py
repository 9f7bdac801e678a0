"""A pipeline that changes between calls or between steps matches the reference loop for its new state."""

import gc
import weakref

import diffusers
import pytest
import torch
from diffusers.callbacks import SD3CFGCutoffCallback

import s2fast
from tests.support import saved_models
from tests.support.oracle import (
    assert_matches_reference,
    compute_max_relative_error,
    run_reference_loop,
    run_stock_loop,
)
from tests.support.tiny import PipelineCase, add_lora, make_case
from tests.support.variants import make_variant


def make_compiled_case(backend_config, name, steps=2):
    return make_case(name, backend_config.device, depth=5, steps=steps).compile(pool=[(1, 3)], **backend_config.options)


@pytest.mark.parametrize(("name", "kwargs_name"), [("sd3", "joint_attention_kwargs"), ("wan2.1", "attention_kwargs")])
def test_lora_changes_apply_to_the_next_call(backend_config, name, kwargs_name):
    case = make_compiled_case(backend_config, name, steps=1)
    model, previous_result = case.model, case()
    for apply_change in (
        lambda: add_lora(case),
        lambda: model.set_adapters("style", 0.3),
        lambda: case.arguments.update({kwargs_name: {"scale": 0.7}}),
        lambda: add_lora(case, "character"),
        lambda: model.set_adapters(["style", "character"]),
        model.disable_lora,
        model.enable_lora,
        lambda: model.fuse_lora(lora_scale=2.0),
        model.unfuse_lora,
        model.unload_lora,
    ):
        apply_change()
        result = assert_matches_reference(case)
        assert compute_max_relative_error(result, previous_result) > 1e-4
        assert (case.run.cuda_graphs, case.run.backend) == (backend_config.graphs, backend_config.backend)
        previous_result = result


def test_weight_changes_apply_to_the_next_call(backend_config):
    case = make_compiled_case(backend_config, "sd3")
    case()
    state_dict = {name: value * 1.1 for name, value in case.model.state_dict().items()}
    case.model.load_state_dict(state_dict)
    assert_matches_reference(case)
    assert case.run.captures == 0
    case.model.load_state_dict({name: value * 0.8 for name, value in state_dict.items()}, assign=True)
    assert_matches_reference(case)
    case.model.half().float()
    assert_matches_reference(case)
    case.pipe.transformer = make_case("sd3.5", backend_config.device, depth=7).model
    assert_matches_reference(case)


@pytest.mark.parametrize("name", ["sd3", "wan2.1"])
def test_callback_can_change_scale_embeddings_and_weights(backend_config, name):
    case = make_compiled_case(backend_config, name, steps=3)
    add_lora(case)

    def update_pipeline(pipe, step, t, tensors):
        pipe._guidance_scale = 3.0  # Wan's loop reads this only to see whether CFG is on
        pipe.transformer.set_adapters("style", 0.5 - step)
        return {key: value * 0.5 for key, value in tensors.items()}

    def update_reference(step, arguments):
        case.model.set_adapters("style", 0.5 - step)
        arguments["prompt_embeds"] = arguments["prompt_embeds"] * 0.5
        if name == "sd3":
            arguments.update(guidance_scale=3.0, negative_prompt_embeds=arguments["negative_prompt_embeds"] * 0.5)

    result = case(callback_on_step_end=update_pipeline, callback_on_step_end_tensor_inputs=["prompt_embeds"])
    case.model.set_adapters("style", 1.0)
    assert (
        compute_max_relative_error(result, run_reference_loop(case, case.run.masks, on_step_end=update_reference))
        < 1e-5
    )


@pytest.mark.parametrize("name", ["sd3", "wan2.1"])
def test_callback_can_disable_cfg(backend_config, name):
    def disable_cfg(pipe, step, t, tensors):
        pipe._guidance_scale = 0.0
        return {}

    case = make_compiled_case(backend_config, name, steps=3)
    cutoff = SD3CFGCutoffCallback(cutoff_step_ratio=None, cutoff_step_index=0) if name == "sd3" else disable_cfg
    result = case(callback_on_step_end=cutoff)
    expected = run_reference_loop(
        case, case.run.masks, on_step_end=lambda step, arguments: arguments.update(guidance_scale=0)
    )
    assert compute_max_relative_error(result, expected) < 1e-5
    assert case.run.cfg_block_evaluations == 4 * 5


def test_callback_can_call_the_transformer_and_retain_latents(backend_config):
    case, retained_latents = make_compiled_case(backend_config, "wan2.1"), []

    def run_preview(pipe, step, t, tensors):
        pipe.transformer(tensors["latents"], t[None], case.arguments["prompt_embeds"])
        retained_latents.append((tensors["latents"], tensors["latents"].clone()))
        return {}

    assert_matches_reference(case, callback_on_step_end=run_preview)
    assert all(torch.equal(*pair) for pair in retained_latents)


@pytest.mark.parametrize("name", ["sd3", "wan2.1"])
def test_interrupted_or_failed_call_does_not_affect_the_next_call(backend_config, name):
    def raise_interrupt(pipe, step, t, tensors):
        raise KeyboardInterrupt

    case = make_compiled_case(backend_config, name)
    first_result = case()
    case(callback_on_step_end=lambda pipe, *_: setattr(pipe, "_interrupt", True) or {})
    assert len(case.run.masks) == 1
    with pytest.raises(KeyboardInterrupt):
        case(callback_on_step_end=raise_interrupt)
    assert case.run is None
    assert torch.equal(case(), first_result)


def test_last_callback_can_free_the_transformer(backend_config):
    def free_transformer(pipe, step, t, tensors):
        if step == 1:
            weights, pipe.transformer = weakref.ref(pipe.transformer.proj_out.weight.untyped_storage()), None
            gc.collect()
            assert weights() is None
        return {}

    case = make_compiled_case(backend_config, "sd3")
    expected = case()
    assert torch.equal(case(callback_on_step_end=free_transformer), expected) and len(case.run.masks) == 2


@pytest.mark.parametrize("component_name", ["controlnet", "scheduler"])
def test_last_callback_can_remove_other_components(component_name):
    case = make_variant("sd3-controlnet").compile()
    expected = case(num_inference_steps=1)
    remove_component = lambda pipe, *_: setattr(pipe, component_name, None) or {}  # noqa: E731
    assert (
        compute_max_relative_error(case(num_inference_steps=1, callback_on_step_end=remove_component), expected) < 1e-5
    )


def test_expert_removed_by_a_callback_is_freed(backend_config):
    def remove_component(pipe, step, t, tensors):
        if t < 800:
            pipe.transformer = None
            gc.collect()
            is_freed_by_step.append(weights() is None)
        return {}

    case, is_freed_by_step = make_compiled_case(backend_config, "wan2.2", steps=6), []
    expected, weights = case(), weakref.ref(case.model.blocks[3].ffn.net[2].weight.untyped_storage())
    assert torch.equal(case(callback_on_step_end=remove_component), expected)
    assert is_freed_by_step and all(is_freed_by_step)


def test_compile_in_a_callback_applies_to_the_next_call():
    case = make_case("sd3", steps=2).compile()
    assert_matches_reference(case, callback_on_step_end=lambda pipe, *_: s2fast.compile(pipe, s2_scale=1.0) and {})
    assert case.run.s2_scale == 0.25
    assert_matches_reference(case)
    assert case.run.s2_scale == 1


def test_cfg_can_be_disabled_between_the_two_calls_of_a_step():
    case = make_case("wan2.1", steps=1).compile()
    expected = assert_matches_reference(case, guidance_scale=1.0)
    case.model.register_forward_hook(lambda *_: setattr(case.pipe, "_guidance_scale", 1.0))
    assert compute_max_relative_error(case(), expected) < 1e-5


def test_lora_files_can_be_loaded_hot_swapped_and_unloaded(backend_config, tmp_path):
    from peft.utils import get_peft_model_state_dict

    for name in ("first", "second"):
        add_lora(source := make_case("sd3", depth=5), name)
        layers = get_peft_model_state_dict(source.model, adapter_name=name)
        source.pipe.save_lora_weights(tmp_path / name, transformer_lora_layers=layers)
    case = make_compiled_case(backend_config, "sd3", steps=1)
    pipe, previous_result, load_arguments = case.pipe, case(), {"weight_name": "pytorch_lora_weights.safetensors"}
    pipe.enable_lora_hotswap(target_rank=4)
    for apply_change in (
        lambda: pipe.load_lora_weights(tmp_path / "first", adapter_name="slot", **load_arguments),
        lambda: pipe.load_lora_weights(tmp_path / "second", adapter_name="slot", hotswap=True, **load_arguments),
        lambda: pipe.set_adapters("slot", 0.4),
        pipe.unload_lora_weights,
    ):
        apply_change()
        result = assert_matches_reference(case)
        assert compute_max_relative_error(result, previous_result) > 1e-4
        assert (case.run.cuda_graphs, case.run.backend) == (backend_config.graphs, backend_config.backend)
        previous_result = result


@pytest.mark.parametrize("name", ["flux", "qwen", "ltx"])
def test_lora_matches_reference_on_other_families(backend_config, name):
    case = make_case(name, backend_config.device, depth=6, steps=1)
    case.compile(cuda_graphs=backend_config.graphs, **backend_config.options)
    before, backend = case(), case.run.backend
    add_lora(case)
    scale_arguments = {f"{'joint_' * (name == 'flux')}attention_kwargs": {"scale": 0.5}}
    assert compute_max_relative_error(assert_matches_reference(case, run_stock_loop), before) > 1e-4
    assert compute_max_relative_error(assert_matches_reference(case, run_stock_loop, **scale_arguments), case()) > 1e-4
    assert case.run.backend == backend


def test_custom_scheduler_matches_reference():
    class ScaledScheduler(diffusers.FlowMatchEulerDiscreteScheduler):
        def step(self, velocity, t, x, **options):
            return super().step(velocity * 0.9, t, x, **options)

    case = make_case("sd3").compile()
    case.pipe.scheduler = ScaledScheduler()
    assert_matches_reference(case)


def test_replaced_scheduler_and_attention_processor_are_detected(backend_config):
    case = make_compiled_case(backend_config, "sd3")
    case()
    case.pipe.scheduler = diffusers.FlowMatchHeunDiscreteScheduler(shift=2.0)
    assert_matches_reference(case)
    case.model.fuse_qkv_projections()
    assert_matches_reference(case)
    assert {type(x).__name__ for x in case.model.attn_processors.values()} == {"FusedJointAttnProcessor2_0"}


@pytest.mark.parametrize("name", ["sd3", "wan2.1"])
def test_shapes_can_change_and_a_cached_shape_needs_no_capture(backend_config, name):
    case = make_compiled_case(backend_config, name, steps=1)
    first_result = assert_matches_reference(case)
    longer_prompts = make_case(name, backend_config.device, batch=2).arguments
    longer_prompts = {
        key: torch.cat([x, x], 1) if x.ndim == 3 else x for key, x in longer_prompts.items() if torch.is_tensor(x)
    }
    other_size = {"width": 16} if name == "sd3" else {"num_frames": 9}
    for overrides in ({"height": 64}, {"num_inference_steps": 3}, longer_prompts, other_size):
        assert_matches_reference(case, run_stock_loop, **overrides)
    assert torch.equal(case(), first_result)
    assert case.run.captures == 0


def test_multiple_images_per_prompt_match_reference(backend_config):
    torch.manual_seed(0)
    pipe = saved_models.build_sd3().to(backend_config.device)
    arguments = {"height": 8, "width": 8, "num_inference_steps": 2, "output_type": "latent"}
    names = ("prompt_embeds", "negative_prompt_embeds", "pooled_prompt_embeds", "negative_pooled_prompt_embeds")
    case = PipelineCase(pipe, arguments).compile(**backend_config.options)
    for count in (1, 3):
        result = case(prompt=["a cat", "dog"], num_images_per_prompt=count)
        embeddings = pipe.encode_prompt(["a cat", "dog"], None, None, num_images_per_prompt=count)
        expected = run_stock_loop(case, case.run.masks, **dict(zip(names, embeddings, strict=True)))
        assert compute_max_relative_error(result, expected) < 1e-5


def test_callback_can_modify_an_embedding_in_place(backend_config):
    def negate_embeddings(pipe, step, t, tensors):
        tensors["prompt_embeds"].mul_(-1)
        return {}

    case = make_compiled_case(backend_config, "wan2.1", steps=2)
    result = case(callback_on_step_end=negate_embeddings, callback_on_step_end_tensor_inputs=["prompt_embeds"])
    expected = run_reference_loop(
        case, case.run.masks, on_step_end=lambda _, arguments: arguments["prompt_embeds"].mul_(-1)
    )
    assert compute_max_relative_error(result, expected) < 1e-5


@pytest.mark.parametrize("compile_mode", ["repeated", "wrapped"])
def test_torch_compiled_blocks_are_not_recompiled_for_each_mask(compile_mode):
    from torch._dynamo.testing import CompileCounter

    torch.compiler.reset()
    case, counter = make_case("wan2.1", steps=8), CompileCounter()
    expected = case.compile()()
    if compile_mode == "repeated":
        case.model.compile_repeated_blocks(backend=counter)
    else:
        case.model.blocks = torch.nn.ModuleList(torch.compile(block, backend=counter) for block in case.model.blocks)
    assert compute_max_relative_error(case(), expected) < 1e-5
    case(s2_seed=1)
    assert counter.frame_count == 1
