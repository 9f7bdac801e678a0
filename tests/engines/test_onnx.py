"""Pipeline calls with `backend="onnx"`."""

import importlib.util

import pytest
import torch
from accelerate import cpu_offload, cpu_offload_with_hook
from peft import LoraConfig

import s2fast
from s2fast.engines import engine_cache
from tests.support.blocks import HalvingProcessor, randomize_norms
from tests.support.markers import mark_exhaustive
from tests.support.oracle import (
    assert_matches_reference,
    compute_max_relative_error,
    run_reference_loop,
    run_stock_loop,
)
from tests.support.third_party_quantizers import quantize_with_torchao
from tests.support.tiny import add_lora, make_case
from tests.support.variants import make_variant

ort = pytest.importorskip("s2fast.engines.ort")
pytest.importorskip("onnxruntime")
pytestmark = pytest.mark.usefixtures("cached_onnx_registry")


@pytest.mark.parametrize(("name", "graph_count"), [("sd3", 2), mark_exhaustive("sd3.5", 3), ("wan2.2", 1)])
def test_engines_are_reused_across_sizes_weights_and_loras(name, graph_count):
    case = make_case(name, steps=3).compile(backend="onnx", drop_ratio=0.2)
    randomize_norms(case.model)
    assert compute_max_relative_error(assert_matches_reference(case), case(s2_scale=0.2)) > 3e-5
    assert case.run.backend == "onnx"
    forecast_output = case(step_budget=[0, 1])
    steps = case.run.forecast_steps
    expected = run_stock_loop(case, case.run.masks, forecast_steps=steps, reuse_steps=steps)
    assert compute_max_relative_error(forecast_output, expected) < 1e-5
    case.arguments |= make_case(name, batch=3, size=(16, 16)).arguments
    assert_matches_reference(case, guidance_scale=1.0)
    case.arguments |= make_case(name, size=(80, 48), steps=1).arguments
    model, previous_output = case.model, assert_matches_reference(case)
    for modify_model in (
        lambda: model.load_state_dict({key: x * 0.9 for key, x in model.state_dict().items()}),
        lambda: add_lora(case),
        lambda: case.arguments.update({f"{'joint_' * (name != 'wan2.2')}attention_kwargs": {"scale": 0.7}}),
        lambda: add_lora(case, "character"),
        lambda: model.set_adapters(["style", "character"], [0.3, 1.0]),
        lambda: model.fuse_lora(lora_scale=2.0),
        model.disable_lora,
        model.enable_lora,
        model.unload_lora,
    ):
        modify_model()
        output = assert_matches_reference(case)
        assert compute_max_relative_error(output, previous_output) > 1e-4
        previous_output = output
    assert len(case.pipe._s2fast.runtime_state.engines.engines) == graph_count


@pytest.mark.parametrize("name", ["sd3-controlnet", "wan2.2-per-token", *map(mark_exhaustive, ["wan-i2v", "wan-vace"])])
def test_pipeline_variant_matches_stock_loop(name):
    assert_matches_reference(make_variant(name).compile(backend="onnx"), run_stock_loop, num_inference_steps=2)


def test_fp16_is_no_worse_than_stock_and_scores_do_not_overflow():
    case, fp32_case = make_case("sd3", dtype=torch.float16, steps=1), make_case("sd3", steps=1)
    for layer in (case.model.transformer_blocks[1].attn.to_q, case.model.transformer_blocks[1].attn.to_k):
        layer.bias.data[0] = 300
    fp32_case.model.load_state_dict(case.model.state_dict())
    output = case.compile(backend="onnx")()
    reference = run_reference_loop(fp32_case, case.run.masks, noise_dtype=torch.float16)
    assert (output - reference).norm() < 1.25 * (run_reference_loop(case, case.run.masks) - reference).norm()


def add_dora(model):
    model.add_adapter(LoraConfig(r=2, target_modules=["to_q"], use_dora=True))


@pytest.mark.parametrize(
    ("modify_model", "reason"),
    [
        (lambda model: cpu_offload(model, "cpu"), "offloaded"),
        (lambda model: cpu_offload_with_hook(model, "cpu"), "offloaded"),
        (lambda model: model.enable_layerwise_casting(torch.float8_e4m3fn, torch.float32), "cast layer by layer"),
        (lambda model: quantize_with_torchao(model, "Int8WeightOnlyConfig"), "is quantized"),
        (lambda model: model.set_attn_processor(HalvingProcessor()), "custom code"),
        (add_dora, "other than a standard LoRA"),
    ],
)
def test_unsupported_model_raises_with_the_reason(modify_model, reason):
    case = make_case("sd3", steps=1).compile(backend="onnx")
    modify_model(case.model)
    with pytest.raises(s2fast.BackendError, match=reason):
        case()
    assert case.compile()().isfinite().all()


def test_unsupported_dtype_or_block_class_or_missing_package_raises(monkeypatch):
    with pytest.raises(s2fast.BackendError, match="bfloat16 kernels on cpu"):
        make_case("sd3", dtype=torch.bfloat16).compile(backend="onnx")()
    with pytest.raises(s2fast.BackendError, match="no engine for FluxTransformerBlock"):
        make_case("flux").compile(backend="onnx")()
    monkeypatch.setattr(
        "s2fast.engines.engine.find_spec", lambda name: name != "onnxruntime" and importlib.util.find_spec(name)
    )
    with pytest.raises(s2fast.BackendError, match=r"onnxruntime package: pip install \"s2fast\[onnx\]\""):
        make_case("sd3").compile(backend="onnx")


def test_engine_with_wrong_or_non_finite_output_raises(monkeypatch):
    load_engine, output_scale = ort.load_engine, 1.5

    def load_scaling_engine(*args):
        engine = load_engine(*args)

        def run_engine(inputs, outputs):
            engine(inputs, outputs)
            for x in outputs.values():
                x.mul_(output_scale)

        return run_engine

    monkeypatch.setattr(ort, "load_engine", load_scaling_engine)
    monkeypatch.setattr(engine_cache, "MAX_SHAPE_COUNT", 1)
    case = make_case("wan2.1", steps=1).compile(backend="onnx")
    for _ in range(2):
        with pytest.raises(s2fast.BackendError, match="self-check"):
            case()
    output_scale = 1
    for height in (16, 32, 48):
        assert_matches_reference(case, height=height)
    assert len(case.pipe._s2fast.runtime_state.engines.shapes) == 2  # 3 if the cache had not been cleared
    nan_embeds = case.arguments["prompt_embeds"] * torch.nan
    assert case(prompt_embeds=nan_embeds, height=48).isnan().all()  # as in the stock pipeline
    output_scale = torch.inf
    with pytest.raises(s2fast.BackendError, match="non-finite"):
        case(height=48)
