"""The main pipelines and their variants, on every backend, against the reference loop."""

from functools import cache

import diffusers
import pytest
import torch

import s2fast
from s2fast.bench.reference import patch_initial_noise, upcast_pipeline
from s2fast.bench.stock_s2 import run_stock_s2
from s2fast.blocks.fused.spec import FusedBlockSpec
from tests.support.oracle import (
    assert_matches_reference,
    compute_max_relative_error,
    run_reference_loop,
    run_stock_loop,
)
from tests.support.tiny import EXTRA_MODEL_CONFIGS, MODEL_NAMES, make_case
from tests.support.variants import VARIANTS, make_variant, shrink_qwen_edit_inputs

UNFUSED_VARIANTS = ("sd3-ip-adapter",)


@pytest.fixture(autouse=True)
def _small_edit_inputs(monkeypatch):
    shrink_qwen_edit_inputs(monkeypatch)


def make_short_variant(name, device):
    """Return a variant that runs 3 steps, which use both masks and repeat one. Img2img runs half of its 6 steps."""
    case = make_variant(name, device)
    if "strength" not in case.arguments:
        case.arguments["num_inference_steps"] = 3
    return case


@cache
def get_reference_result(name, device, masks):
    return run_stock_loop(make_short_variant(name, device), masks, 1.0)


@pytest.mark.parametrize("name", VARIANTS)
def test_variant_matches_reference(backend_config, name):
    """One mask's prefix includes the first ControlNet and VACE residuals, and one mask drops a block that gets one."""
    case = make_short_variant(name, backend_config.device)
    case.compile(s2_scale=1.0, pool=[(2, 7), (3, 6)], cuda_graphs=backend_config.graphs, **backend_config.options)
    result = case()
    expected = get_reference_result(name, backend_config.device, tuple(case.run.masks))
    assert compute_max_relative_error(result, expected) < 1e-5
    assert compute_max_relative_error(result, case(s2_scale=0.9)) > 3e-5
    assert (case.run.cuda_graphs, case.run.captures) == (backend_config.graphs, 0)
    assert case.run.backend == ("stock" if name.startswith(UNFUSED_VARIANTS) else backend_config.backend)
    assert (case.run.attention == "stock") == (backend_config.backend == "stock")


@pytest.mark.parametrize("name", MODEL_NAMES)
def test_stock_loop_matches_the_reference_loop(name):
    case, masks = make_case(name, batch=2), [((2, 5),), (), ((1,), (7,)), ((3,),)]
    assert compute_max_relative_error(run_stock_loop(case, masks), run_reference_loop(case, masks)) < 1e-5


@pytest.mark.parametrize("name", ["flux-true-cfg", "ltx", "cogvideox", "hunyuan"])
def test_benchmark_baseline_matches_the_stock_loop(name):
    case, masks = make_variant(name), [((2, 6),), (), ((1,), (7,)), ((3,),)]
    result = run_stock_s2(case.pipe, masks, 1.0, **case.make_seeded_arguments({}))[0]
    assert compute_max_relative_error(result, run_stock_loop(case, masks, 1.0)) < 1e-5


@pytest.mark.parametrize("name", ["pixart", "sana", "cogvideox", "ltx"])
def test_result_without_cfg_matches_reference(name):
    assert_matches_reference(make_variant(name).compile(), run_stock_loop, guidance_scale=1.0)


@pytest.mark.parametrize("name", ["sd3-img2img", "wan-v2v", "flux-img2img"])
def test_img2img_uses_the_last_masks_of_the_schedule(name):
    case = make_variant(name).compile()
    case(strength=1.0)
    full_masks = case.run.masks
    case(strength=0.5)
    assert case.run.masks == full_masks[3:]
    result = case(**(low_strength := {"strength": 0.17 if name == "wan-v2v" else 0.1}))
    assert case.run.masks == [()] and any("contains none" in note for note in case.run.notes)
    s2fast.restore(case.pipe)
    assert compute_max_relative_error(result, case(**low_strength)) < 1e-5


def test_img2img_with_a_second_order_scheduler_matches_reference(backend_config):
    case = make_variant("sd3-img2img", backend_config.device).compile(**backend_config.options)
    case.pipe.scheduler = diffusers.FlowMatchHeunDiscreteScheduler()
    assert_matches_reference(case, run_stock_loop)
    assert [len(step) for step in case.run.masks] == [1, 1, 0]


@pytest.mark.parametrize("name", ["flux", "hunyuan"])
def test_first_and_last_blocks_of_both_lists_are_protected(name):
    case = make_case(name, steps=8).compile(interval=(0, 1))
    case()
    assert {block for (mask,) in case.run.masks for block in mask} == {1, 2, 3, 6, 7, 8}
    assert_matches_reference(case.compile(protect=(), pool=[(4, 5), (0, 9)]), run_stock_loop, num_inference_steps=2)


def test_vace_blocks_run_once_for_each_branch():
    case, calls = make_variant("wan-vace").compile(masks_per_step=2), []
    case.model.vace_blocks[1].register_forward_hook(lambda *_: calls.append(1))
    case()
    assert len(calls) == 2 * 4


def test_controlnet_blocks_are_fused(monkeypatch):
    fused_blocks, forward = set(), FusedBlockSpec.forward

    def record_block(spec, ops, block, /, *args, **kwargs):
        fused_blocks.add(block)
        return forward(spec, ops, block, *args, **kwargs)

    monkeypatch.setattr(FusedBlockSpec, "forward", record_block)
    case = make_variant("sd3-controlnet").compile()
    case()
    fused_blocks.clear()  # the first call also runs self-checks
    case()
    assert fused_blocks >= set(case.pipe.controlnet.transformer_blocks)


@pytest.mark.parametrize("name", ["pixart", "sana", "cogvideox", "hunyuan", "sd3-ip-adapter"])
@pytest.mark.usefixtures("no_fused_blocks")
def test_stock_blocks_call_the_selected_attention_kernel(name):
    case = make_variant(name).compile(attention="cpu")
    with torch.profiler.profile() as trace:
        result = case(num_inference_steps=1)
    assert compute_max_relative_error(result, run_stock_loop(case, case.run.masks, num_inference_steps=1)) < 1e-5
    assert sum(event.name() == "s2fast::attention" for event in trace.profiler.kineto_results.events()) > 10


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("name", EXTRA_MODEL_CONFIGS)
def test_low_precision_error_is_close_to_that_of_the_stock_loop(name, dtype):
    """Both errors are measured against fp32 arithmetic on the same weights and noise."""
    case = make_case(name, dtype=dtype, batch=2, steps=1).compile(s2_scale=3.0, drop_ratio=0.3)
    with patch_initial_noise(case.pipe, dtype):
        result, masks = case(), case.run.masks
        stock_result = run_stock_loop(case, masks, 3.0)
        with upcast_pipeline(case.pipe):
            fp32_arguments = {
                key: x.float() for key, x in case.arguments.items() if torch.is_tensor(x) and x.is_floating_point()
            }
            fp32_result = run_stock_loop(case, masks, 3.0, **fp32_arguments)
    assert (result - fp32_result).norm() < 1.25 * (stock_result - fp32_result).norm()


@pytest.mark.parametrize("scale", [1.00001, 7.5])
def test_qwen_in_bf16_preserves_a_small_correction(scale):
    case = make_case("qwen", dtype=torch.bfloat16, steps=1, size=(256, 256)).compile(backend="stock")
    with patch_initial_noise(case.pipe, torch.bfloat16):
        results = [case(true_cfg_scale=scale, s2_scale=x) for x in (0.25, 1e-9)]
        with upcast_pipeline(case.pipe):
            fp32_arguments = {key: x.float() for key, x in case.arguments.items() if torch.is_tensor(x)}
            expected = case(true_cfg_scale=scale, **fp32_arguments) - case(
                true_cfg_scale=scale, s2_scale=0, **fp32_arguments
            )
    assert results[0].dtype == torch.bfloat16
    assert 0.9 < ((results[0].float() - results[1]) * expected).sum() / expected.square().sum() < 1.1


def test_auto_captures_nothing_in_a_short_qwen_call_without_warmup(graph_config):
    case = make_case("qwen", graph_config.device, steps=2).compile(pool=[(3,)])
    case()
    assert not case.run.cuda_graphs
    s2fast.warmup(case.pipe, **case.arguments)
    for height in range(3, 140):  # overflows the model's RoPE cache of 128 sizes
        case.model.pos_embed((1, height, 1), torch.device(graph_config.device), 1)
    assert_matches_reference(case, run_stock_loop)
    assert (case.run.cuda_graphs, case.run.captures) == (True, 0)
