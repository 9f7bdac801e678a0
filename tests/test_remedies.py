"""The remedy in each error message works.

A scenario is a generator. It yields a function that must raise, and then applies the remedy from the error's message.
"""

import ast
import re
from inspect import signature
from pathlib import Path

import diffusers
import pytest
import torch
from diffusers.modular_pipelines.stable_diffusion_3 import before_denoise
from torch._dynamo.testing import CompileCounter

import s2fast
from examples.own_model import SiT, sample
from s2fast.cli import main
from s2fast.pipelines.transformer_resolver import TransformerResolver
from tests.census.entry import load_entries
from tests.support import saved_models
from tests.support.custom_models import build_model_and_inputs
from tests.support.modular import make_modular_cases
from tests.support.oracle import assert_matches_reference, compute_max_relative_error, run_stock_loop
from tests.support.tiny import make_case
from tests.support.variants import make_noise, make_variant

SCENARIOS = {}
REMEDY_PATTERN = re.compile(
    r"[.:] (Use|Pass|Call|Leave|Change|Lower|Give|Move|Save|Write|Take|Try|Load|Remove|Disable|Protect|Guide|Compile"
    r"|Start|Increase|Omit|Upgrade|pip install|For CUDA)\b"
)
# Remedies that need other hardware, packages or processes, and the test that covers each, if there is one.
EXTERNAL_TESTS = {
    "Pass --backend diffusers": "test_a_request_with_an_option_equals_compile_alone",
    "--diffusion-load-format diffusers": "test_a_request_with_an_option_equals_compile_alone",
    "Remove parallel from the settings file": "test_a_request_without_fields_gets_the_settings_and_is_logged",
    "one row for each sample, or a single number": "test_a_wrong_row_count_raises_after_one_step",
    "Pass one s2_scale for the whole batch": "test_a_prediction_that_is_not_batch_first_is_rejected",
    "Pass preset to the outermost call only": "test_a_nested_call_inherits_the_preset_and_cannot_change_it",
    "Move the whole with statement": "test_two_tasks_of_one_event_loop_must_lock_in_threads",
    "Compile it uncalibrated": "test_pipeline_without_a_scheduler_is_guided",
    "Use a settings file for this model": "test_block_indices_for_another_structure_raise",
    "cannot apply. Use ": "test_step_lists_for_another_step_count_raise",
    "Pass num_inference_steps to save_settings": "test_saving_a_step_list_requires_the_step_count",
    "of s2fast compare or calibrate": "test_saved_settings_reproduce_the_result",
    "s2fast.load_settings(path)": "test_saved_settings_reproduce_the_result",
    "Start with torchrun": "test_the_branches_example_prints_the_same_result_on_both_ranks",
    "Give every rank the same": "test_a_mismatched_failed_or_exited_rank_raises",
    "Give it a mesh that has one more dimension": "test_ulysses_works_with_and_without_branches",
    "Replace the iterator with an int counter": "test_an_iterator_is_rejected_before_it_advances_and_an_int_works",
    "Remove that cache, or pass s2_scale=0": "test_removing_a_cache_resolves_the_error",
    "Protect that block": "test_ulysses_works_with_and_without_branches",
    "old results. Remove them": "test_caches_block_skipping_and_unknown_models_are_rejected",
    "through asyncio.to_thread": "test_warmup_of_a_coroutine_in_an_event_loop_needs_a_thread",
    "copy_context().run": "test_late_workers_of_calls_with_different_options_need_their_context",
    "are not supported. Remove the S² node": "test_caches_block_skipping_and_unknown_models_are_rejected",
    "in one step. Remove the S² node": "test_autoregressive_model_is_rejected_and_stays_usable",
    "Use CFGGuider or BasicGuider": "test_node_matches_reference_and_reuses_the_prefix",
    "Pass --drop, or cut --depth": "test_openvino_baseline_matches_s2fast_and_stays_offline",
    "returns its streams as the block does": "test_two_stream_passthrough_is_inferred_or_described",
    "Description(blocks=...)": "test_errors_name_each_missing_description_field",
    "Description(passthrough=...)": "test_errors_name_each_missing_description_field",
    "Pass step_budget=1, and leave parallel out": "test_a_returned_cache_cannot_be_forecast",
    "Use a diffusion transformer's pipeline": None,
    "one that returns zeros": "test_blocks_without_a_residual_require_a_passthrough",
    "Call pipe.to('cuda')": "test_pipeline_runs_on_engines_without_cuda_graphs",
    "Pass --base": "test_a_checkpoint_overrides_the_base_models_transformer",
    "Pass --negative-prompt": "test_several_true_cfg_scales_need_a_negative_prompt",
    "Pass one value for --steps": "test_a_per_step_value_needs_a_single_step_count",
    "Call it from Python": "test_variant_matches_reference",
    "Omit the input flags": "test_inputs_that_a_video_model_cannot_use_are_rejected",
    "Omit the others": "test_inputs_that_an_image_model_cannot_use_are_rejected",
    "parallel='branches' is not supported": None,
    "pip install": None,
    "install onnxruntime-gpu": None,
    "Upgrade": None,
}


def register_scenario(*phrases):
    """Return a decorator for a scenario whose errors, taken together, must contain all `phrases`."""
    return lambda scenario: SCENARIOS.setdefault(scenario.__name__, (phrases, scenario))


@register_scenario("Call s2fast.compile(pipe) first")
def apply_uncompiled_pipeline_remedy():
    case = make_case("sd3", steps=1)
    yield lambda: s2fast.warmup(case.pipe, **case.arguments)
    s2fast.warmup(case.compile().pipe, **case.arguments)


@register_scenario("Use quantization='auto'")
def apply_quantization_remedy():
    case = make_case("sd3", steps=1)
    yield case.compile(quantization="fp8")
    assert case.compile(quantization="auto")().isfinite().all()


@register_scenario("Use attention_density=1")
def apply_sparse_attention_remedy():
    case = make_case("sd3", steps=1)
    with torch.autocast("cpu"):
        yield case.compile(attention_density=0.2)
        assert case.compile(attention_density=1)().isfinite().all()


@register_scenario(
    "Use attention='auto'", "Use backend='auto'", "Use cuda_graphs='auto'", "Remove one of the two options"
)
def apply_explicit_option_remedies():
    pytest.importorskip("onnxruntime")
    case = make_case("pixart", steps=1, activation_fn="geglu")  # which has no fused block
    for options in (
        {"attention": "cudnn"},
        {"backend": "fused"},
        {"backend": "onnx"},
        {"backend": "tensorrt"},
        {"cuda_graphs": True},
        {"attention": "sdpa", "backend": "stock"},
    ):
        yield lambda options=options: case.compile(**options)()
        for name in options:
            assert_matches_reference(case.compile(**options | {name: "auto"}), run_stock_loop)


@register_scenario("Use torch.float32 or torch.float16")
def apply_onnx_dtype_remedy():
    pytest.importorskip("onnxruntime")
    case = make_case("sd3", dtype=torch.bfloat16, steps=1, depth=3).compile(backend="onnx")
    yield case
    for dtype in (torch.float32, torch.float16):
        case.model.to(dtype)
        case.arguments |= {name: x.to(dtype) for name, x in case.arguments.items() if torch.is_tensor(x)}
        assert case().isfinite().all()


@register_scenario(
    "Lower masks_per_step, or add masks to pool",
    "Change the mask, or pass protect=()",
    "Change the mask, or pass drop_from=0",
    "Use indices from 0",
    "use a deeper model, or pass s2_scale=0",
)
def apply_mask_remedies():
    case = make_case("sd3", steps=1, depth=4)
    for options, *changes in (
        ({"pool": [(1,)], "masks_per_step": 2}, {"masks_per_step": 1}, {"pool": [(1,), (2,)]}),
        ({"pool": [(0,)]}, {"pool": [(1,)]}, {"protect": ()}),
        ({"pool": [(1,)], "drop_from": 0.5}, {"pool": [(2,)]}, {"drop_from": 0}),
        ({"protect": [0, 4]}, {"protect": [0, 3]}),
        (
            {"drop_ratio": 0.5, "drop_from": 0.5},
            {"drop_ratio": 0.1},
            {"drop_from": 0},
            {"protect": ()},
            {"s2_scale": 0},
        ),
    ):
        yield lambda options=options: case.compile(**options)
        for change in changes:
            assert_matches_reference(
                case.compile(**options | change), run_stock_loop, expect_guidance="s2_scale" not in change
            )
    assert_matches_reference(make_case("sd3", steps=1, depth=20).compile(drop_ratio=0.4, drop_from=0.5))


@register_scenario("Pass one value for each step, or a single number")
def apply_scale_length_remedy():
    case = make_case("sd3", steps=2).compile(s2_scale=[0.5, 1, 2])
    yield case
    assert_matches_reference(case, s2_scale=[0.5, 1])
    assert_matches_reference(case, s2_scale=0.5)


@register_scenario("Disable the cache, or pass s2_scale=0")
def apply_step_cache_remedies():
    pyramid_config = diffusers.PyramidAttentionBroadcastConfig(2, current_timestep_callback=int)
    for config in (diffusers.TaylorSeerCacheConfig(), pyramid_config):
        case = make_case("wan2.1", steps=2).compile()
        case.model.enable_cache(config)
        yield case
        case(s2_scale=0)
        case.model.disable_cache()
        assert_matches_reference(case)
        assert case(step_budget=0.5).isfinite().all()


@register_scenario(
    "Disable the cache, or pass step_budget=1", "Pass a fraction", "requires --prompt", "Omit --contenders and --drop"
)
def apply_step_budget_remedies(capsys):
    case = make_case("wan2.1", steps=2, depth=3).compile(preset="turbo", drop_from=0)
    case.model.enable_cache(diffusers.FirstBlockCacheConfig())
    yield case
    case(step_budget=1)
    case.model.disable_cache()
    yield lambda: case(step_budget=[0, 2])
    assert case(step_budget=0.5).isfinite().all()
    yield make_command_runner(f"bench {saved_models.save_pipeline(saved_models.build_sd3, 'model')} --fidelity", capsys)
    yield make_command_runner(
        "bench demo --fidelity --drop 3", capsys
    )  # tests/bench/test_fidelity.py applies these remedies


@register_scenario("Pass step_budget=1, and use fewer steps", "cannot follow. Take fewer steps")
def apply_stochastic_sampler_remedies():
    def run_noisy_sampler(steps, step_budget, x=make_noise(2, 6, 4)):  # noqa: B008
        with s2fast.Denoiser(build_model_and_inputs(SiT)[0]).sampling(steps, step_budget=step_budget) as guide:
            for i in range(steps):
                x = (
                    x / 2
                    + guide(i, (x, torch.full((2,), i / steps), torch.tensor([1, 2]))) / steps
                    + make_noise(2, 6, 4, seed=i + 1)
                )
        return x

    yield lambda: run_noisy_sampler(8, 0.5)
    assert run_noisy_sampler(4, 1).isfinite().all()
    case = load_entries()["ZImagePipeline"].build().compile()  # its loop negates the prediction
    case.pipe.scheduler = diffusers.FlowMatchEulerDiscreteScheduler(stochastic_sampling=True)
    yield lambda: case(step_budget=0.5)
    assert case(step_budget=1, num_inference_steps=2).isfinite().all()


@register_scenario("Disable the cache first", "would bypass. Use backend='auto'")
def apply_engine_step_cache_remedies():
    pytest.importorskip("onnxruntime")
    case = make_case("wan2.1", steps=1, depth=3)
    case.model.enable_cache(diffusers.FirstBlockCacheConfig())
    yield lambda: case.compile(backend="onnx")
    assert case.compile(backend="auto")().isfinite().all()
    yield (validate := lambda: TransformerResolver().validate_pipeline(case.pipe))
    case.model.disable_cache()
    validate()


@register_scenario("Load the model again without that cache, or pass s2_scale=0")
def apply_cache_dit_remedy():
    cache_dit, case = pytest.importorskip("cache_dit"), make_variant("wan-vace")
    cache_dit.enable_cache(case.pipe)
    cache_dit.disable_cache(case.pipe)
    yield case.compile
    case.compile(s2_scale=0)(num_inference_steps=1)
    case.pipe.transformer = make_variant("wan-vace").model
    assert_matches_reference(case.compile(), run_stock_loop, num_inference_steps=1)


@register_scenario("Remove the step cache or the patch")
def apply_skipped_block_remedy():
    case = make_case("sd3", steps=1).compile()
    hook = case.model.register_forward_pre_hook(lambda _, a, k: (a, k | {"skip_layers": [9]}), with_kwargs=True)
    yield case
    hook.remove()
    assert_matches_reference(case)


@register_scenario("Load it with one")
def apply_missing_transformer_remedy():
    case = make_case("sd3", steps=1)
    model, case.pipe.transformer = case.model, None
    yield case.compile
    case.pipe.transformer = model
    assert_matches_reference(case.compile())


@register_scenario("Call .compile() on each block")
def apply_compiled_transformer_remedy(monkeypatch):
    """The note about a compiled transformer has the same remedy."""
    for name in ("sd3", "dit", "pixart", "sana", "cogvideox"):
        torch.compiler.reset()
        case, counter = make_case(name, steps=3, depth=4).compile(), CompileCounter()
        expected, model = case(), case.model
        with monkeypatch.context() as patch:
            patch.setattr("s2fast.utils.module_inspection.get_missing_api_reason", lambda feature: "removed")
            case.pipe.transformer = torch.compile(model)
            yield case
            case.pipe.transformer = model
            for block in model.transformer_blocks:
                block.compile(backend=counter)
            assert compute_max_relative_error(case(), expected) < 1e-5 and counter.frame_count


@register_scenario("Increase num_inference_steps", "Load the model in another dtype")
def apply_calibration_remedies():
    case = make_case("sd3", steps=2, depth=3).compile(interval=(0.4, 0.6))
    yield lambda: s2fast.calibrate(case.pipe, **case.arguments)
    assert s2fast.calibrate(case.pipe, **case.arguments | {"num_inference_steps": 5}).protect
    for dtype in (torch.float16, torch.float32):
        case = make_case("sd3", dtype=dtype, steps=1, depth=3)
        case.model.proj_out.weight.data.mul_(1e5)
        if dtype == torch.float16:
            yield lambda case=case: s2fast.calibrate(case.pipe, **case.arguments)
    assert s2fast.calibrate(case.pipe, **case.arguments).protect


@register_scenario("Guide samples that have different scales apart")
def apply_per_sample_scale_remedy():
    model, x, labels = build_model_and_inputs(SiT)
    rows = [(x[i], torch.ones(len(x[i])), labels[i]) for i in (slice(2), slice(1), slice(1, 2))]
    with s2fast.Denoiser(model).sampling(1) as guided:
        yield lambda: guided(0, rows[0], rows[0], torch.tensor([2.0, 3.0]))
        separate_results = [
            guided(0, row, row, scale) for row, scale in zip(rows[1:], torch.tensor([2.0, 3.0]), strict=True)
        ]
        assert compute_max_relative_error(torch.cat(separate_results), guided(0, rows[0])) < 1e-5


@register_scenario("such as ClassifierFreeGuidance", "Give it to compile", "Use s2fast.compile(pipe)")
def apply_guider_remedies():
    case = make_modular_cases("sd3", guider=lambda x: diffusers.SkipLayerGuidance(x, skip_layer_guidance_layers=[2]))[0]
    yield lambda: s2fast.S2Guidance(base=case.pipe.guider)
    s2fast.S2Guidance(base=diffusers.ClassifierFreeGuidance(7.5)), case.compile()()
    case.pipe.update_components(guider=s2fast.S2Guidance(s2_scale=1.0))
    yield case
    case.compile(s2_scale=1.0)()
    s2fast.restore(case.pipe).update_components(scheduler=diffusers.FlowMatchHeunDiscreteScheduler())
    yield case
    case.compile(s2_scale=1.0)()
    assert len(case.run.masks) == 4


@register_scenario("Compile the pipeline that denoises", "Use diffusers' own denoising block")
def apply_modular_block_remedies(monkeypatch):
    case = make_modular_cases("sd3", guider=diffusers.AdaptiveProjectedGuidance)[0]
    partial_pipe = before_denoise.StableDiffusion3SetTimestepsStep().init_pipeline()
    partial_pipe.update_components(scheduler=case.pipe.scheduler)
    partial_pipe.transformer, partial_pipe.guider = case.model, case.pipe.guider
    s2fast.compile(partial_pipe)
    yield lambda: partial_pipe(num_inference_steps=2, latents=make_noise(1, 4, 4, 6), height=32, width=48)
    expected, prepare_inputs = case.compile()(), diffusers.ClassifierFreeGuidance.prepare_inputs
    with monkeypatch.context() as patch:
        state_class = type(prepare_inputs(case.pipe.guider, {"x": (1, 2)})[0])
        patch.setattr(
            state_class,
            "__setattr__",
            lambda self, name, x: vars(self).update({name: torch.ones(x.shape) if name == "noise_pred" else x}),
        )
        yield case
    assert torch.equal(case(), expected)


def make_command_runner(line, capsys):
    """Return a function that runs the command line, and raises its stderr if the exit code is nonzero."""

    def run_command():
        if main(line.split()):
            raise s2fast.S2FastError(capsys.readouterr().err)

    return run_command


@register_scenario("Pass --overwrite, or another --out", "Omit the flag", "Write one on each line", "Save it as UTF-8")
def apply_generate_remedies(capsys):
    base_flags = (
        f"{saved_models.save_pipeline(saved_models.build_sd3, 'model')} --steps 1 --height 16 --width 16 --device cpu"
    )
    for name in ("generate", "compare"):
        make_command_runner(first_line := f"{name} {base_flags} --prompt a --out {name}", capsys)()
        yield make_command_runner(changed_line := f"{first_line} --s2-scale 1", capsys)
        (
            make_command_runner(f"{changed_line} --out other-{name}", capsys)(),
            make_command_runner(f"{changed_line} --overwrite", capsys)(),
        )
    line = f"generate {base_flags} --prompts list.txt --overwrite"
    for content in (b"\n", "café".encode("latin-1")):
        Path("list.txt").write_bytes(content)
        yield make_command_runner(line, capsys)
    Path("list.txt").write_text("café\n", encoding="utf-8")
    for flag in ("--offload", "--frames 5"):
        yield make_command_runner(f"{line} {flag}", capsys)
    make_command_runner(line, capsys)()


@register_scenario("Lower the scales, or try another --dtype")
def apply_overflow_remedy(capsys):
    directory = saved_models.save_pipeline(saved_models.build_sd3, "model")
    line = f"generate {directory} --steps 1 --height 16 --width 16 --prompt a"
    yield make_command_runner(line := f"{line} --device cpu --overwrite --dtype fp16 --guidance-scale 1e9", capsys)
    make_command_runner(f"{line} --guidance-scale 3", capsys)(), make_command_runner(f"{line} --dtype fp32", capsys)()


@register_scenario("Pass generator= to the call", "Pass s2_seed=s2fast.derive_s2_seed(seed)")
def apply_missing_generator_remedies():
    case, _ = make_modular_cases("sd3", depth=4, steps=1, guider=lambda x: s2fast.S2Guidance(x, s2_seed="generator"))
    yield lambda: case(generator=None)
    case()
    model, x, labels = build_model_and_inputs(SiT)
    yield lambda: sample(s2fast.Denoiser(model, s2_seed="generator"), x, labels, steps=1)
    sample(s2fast.Denoiser(model, s2_seed=s2fast.derive_s2_seed(3)), x, labels, steps=1)


@register_scenario("Move it, or pass another --out", "Pass another --out")
def apply_output_directory_remedies(capsys, cached_embed_head_traces):
    Path("outputs").mkdir(), Path("outputs/bench-other.json").write_text("[]")
    yield make_command_runner(
        line := "bench demo --steps 1 --rounds 1 --contenders s2fast --no-reference --device cpu", capsys
    )
    make_command_runner(f"{line} --out other", capsys)()
    Path("outputs/bench-other.json").rename("outputs/other.json")
    make_command_runner(line, capsys)()
    model = saved_models.save_pipeline(lambda: make_case("wan2.1").pipe, "model")
    yield make_command_runner(line := f"export {model} --dtype fp32 --out outputs", capsys)
    make_command_runner(f"{line} --out new", capsys)()


@pytest.mark.parametrize("name", SCENARIOS)
def test_remedy_resolves_the_error(name, request, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (phrases, scenario), messages = SCENARIOS[name], []
    for action in scenario(*map(request.getfixturevalue, signature(scenario).parameters)):
        with pytest.raises(s2fast.S2FastError) as error_info:
            action()
        messages.append(str(error_info.value))
    assert all(any(phrase in message for message in messages) for phrase in phrases), messages


def test_every_remedy_has_a_scenario_or_an_external_test():
    covered_phrases = [*EXTERNAL_TESTS, *(phrase for phrases, _ in SCENARIOS.values() for phrase in phrases)]
    for path in Path(s2fast.__file__).parent.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Call) and re.fullmatch(
                r"(s2fast\.)?(Option|Unsupported|Backend|S2Fast)Error", ast.unparse(node.func)
            ):
                message = "".join(
                    x.value for x in ast.walk(node) if isinstance(x, ast.Constant) and isinstance(x.value, str)
                )
                assert not REMEDY_PATTERN.search(message) or any(phrase in message for phrase in covered_phrases), (
                    path,
                    message,
                )
    test_sources = "".join(path.read_text(encoding="utf-8") for path in Path(__file__).parent.rglob("test_*.py"))
    assert all(f"def {name}(" in test_sources for name in EXTERNAL_TESTS.values() if name)
