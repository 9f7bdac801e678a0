"""The int8 linear layers of a CPU. Those of a GPU are in test_gpu_quantization.py."""

from functools import cache

import pytest
import torch
from accelerate import cpu_offload
from diffusers.models.attention import FeedForward
from torch import nn

import s2fast
from s2fast.blocks.fused import block_ops
from s2fast.layers import cpu_quantized_linear, quantization_formats
from s2fast.layers.cpu_quantized_linear import CpuQuantizedLinear, ReducedRangeInt8Weight, VnniInt8Weight
from s2fast.ops.self_check import make_input_factory, outputs_match
from tests.support.oracle import assert_matches_reference, compute_max_relative_error, run_stock_loop
from tests.support.tiny import add_lora, make_case

INT8_OPTIONS = {"preset": "fast", "refresh_every": 1, "drop_from": 0}


@pytest.fixture(autouse=True)
def _quantize_narrow_layers(monkeypatch):
    monkeypatch.setattr(quantization_formats, "select_format", cache(quantization_formats.select_format.__wrapped__))
    monkeypatch.setattr(quantization_formats, "MIN_WIDTH", 32)


def require_copy_class():
    """Return this CPU's subclass of `CpuQuantizedWeight`, or skip the test if there is none."""
    if isinstance(copy_class := quantization_formats.select_format("auto", torch.device("cpu"), torch.float32), str):
        assert "int8 needs" in copy_class
        pytest.skip(copy_class)
    return copy_class


@pytest.mark.parametrize("name", ["sd3", "wan", "flux", "ltx", "hunyuan"])
def test_copies_follow_the_weights_and_leave_the_model_stock(name, request):
    if name == "hunyuan":
        request.getfixturevalue("no_fused_blocks")
    require_copy_class()
    case = make_case(name, steps=1)
    case.arguments["guidance_scale"] = 1.0
    weight = (case.model.blocks[1].ffn if name == "wan" else case.model.transformer_blocks[1].ff).net[2].weight.data
    weight[3] = 0
    changes = [lambda: None, weight.neg_, *(lambda dim=dim: weight.copy_(weight.roll(2, dim)) for dim in (0, 1))]
    changes += [lambda: add_lora(case), case.model.fuse_lora] * (name != "wan")
    previous = None
    case.compile(**INT8_OPTIONS)
    for change in changes:
        change()
        result = case()
        assert 1e-5 < compute_max_relative_error(result, run_stock_loop(case, case.run.masks)) < 0.01
        assert previous is None or not torch.equal(result, previous)
        previous = result
    assert case.run.approximations == ["The blocks' linear layers run in int8."]
    assert case.run.backend == ("stock" if name == "hunyuan" else "fused")
    assert {type(x) for x in case.model.parameters()} == {nn.Parameter}


@pytest.mark.parametrize("weight_factor", [1, 1e-3], ids=["typical weights", "small weights"])
@pytest.mark.parametrize("token_count", [3, 200])
@torch.no_grad()
def test_an_outlier_channel_does_not_increase_the_error(weight_factor, token_count):
    """With a small `weight_factor`, as after training, the other channels dominate the result."""
    torch.manual_seed(0)
    layer, x = nn.Linear(1536, 512), torch.randn(2, token_count, 1536)
    quantized = CpuQuantizedLinear(layer, require_copy_class()(layer.weight))
    baseline_error = compute_max_relative_error(quantized(x), layer(x))
    x[:, 1:4, 77] *= 1000  # as in trained models, where an outlier may occur in a few tokens only
    x[..., 99] *= 1000
    layer.weight[:, [77, 99]] *= weight_factor
    quantized = CpuQuantizedLinear(layer, require_copy_class()(layer.weight))
    assert compute_max_relative_error(quantized(x), layer(x)) < 1.2 * baseline_error < 0.015
    assert torch.equal(quantized(x)[1:], quantized(x[1:]))


@pytest.mark.parametrize("weight_factor", [1, 1e-3], ids=["typical weights", "small weights"])
@torch.no_grad()
def test_a_model_with_an_outlier_channel_is_accurate_to_1_percent(weight_factor):
    case = make_case("sd3", steps=1, depth=4, num_attention_heads=8, attention_head_dim=64)
    for block in case.model.transformer_blocks:
        block.norm1.linear.bias.view(6, -1)[4, 77] = 1000  # a scale of the feed-forward's norm
        block.ff.net[0].proj.weight[:, 77] *= weight_factor
    result = case.compile(**INT8_OPTIONS)(guidance_scale=1.0)
    expected = run_stock_loop(case, case.run.masks, guidance_scale=1.0)
    assert 1e-5 < (result - expected).norm() / expected.norm() < 0.01


@pytest.mark.parametrize("token_count", [5, 1024])
@torch.no_grad()
def test_a_chunked_gemm_writes_only_its_output_slice(token_count, monkeypatch):
    monkeypatch.setattr(cpu_quantized_linear, "MAX_SUMS_PER_CHUNK", 3000)
    layer, x = nn.Linear(64, 48), make_input_factory(torch.device("cpu"), torch.float32)(2, token_count, 64)
    quantized, joint = (
        CpuQuantizedLinear(layer, require_copy_class()(layer.weight)),
        x.new_zeros(2, token_count + 3, 48),
    )
    quantized.compute_output(quantized.copy.quantize_input(x, False), joint[:, 3:])
    assert compute_max_relative_error(joint[:, 3:], layer(x)) < 0.05 and not joint[:, :3].any()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@torch.no_grad()
def test_the_vnni_gemm_matches_onednn(dtype, monkeypatch):
    """oneDNN's sums of 7-bit weights are exact on every x86 CPU. 300 tokens make two jobs and a partial tile."""
    require_copy_class()
    monkeypatch.setattr(cpu_quantized_linear, "MAX_SUMS_PER_CHUNK", 3000)
    monkeypatch.setattr(VnniInt8Weight, "max_value", ReducedRangeInt8Weight.max_value)
    layer, x = nn.Linear(64, 80).to(dtype), make_input_factory(torch.device("cpu"), dtype)(2, 300, 64)
    vnni_output, onednn_output = (
        CpuQuantizedLinear(layer, cls(layer.weight))(x) for cls in (VnniInt8Weight, ReducedRangeInt8Weight)
    )
    assert outputs_match(vnni_output, onednn_output) and compute_max_relative_error(onednn_output, layer(x)) < 0.05


@pytest.mark.parametrize("token_count", [9, 25])
@torch.no_grad()
def test_a_chunked_feed_forward_does_not_depend_on_the_batch(token_count, monkeypatch):
    monkeypatch.setattr(block_ops, "MAX_CPU_CHUNK_ROWS", 10)
    ff, x = FeedForward(32, activation_fn="gelu-approximate"), torch.randn(3, token_count, 32)
    copies = {
        layer: CpuQuantizedLinear(layer, require_copy_class()(layer.weight)) for layer in (ff.net[0].proj, ff.net[2])
    }
    feed_forward = block_ops.BlockOps(frozenset(), None, copies).apply_feed_forward
    assert compute_max_relative_error(feed_forward(ff, x), ff(x)) < 0.05 and torch.equal(
        feed_forward(ff, x)[1:2], feed_forward(ff, x[1:2])
    )


def test_a_failing_gemm_disables_quantization_with_a_note(monkeypatch):
    def raise_missing_kernel(*_):
        raise RuntimeError("no such kernel")

    monkeypatch.setattr(require_copy_class(), "multiply_samples", raise_missing_kernel)
    monkeypatch.setattr(quantization_formats, "select_format", quantization_formats.select_format.__wrapped__)
    assert_matches_reference(case := make_case("sd3", steps=1).compile(**INT8_OPTIONS))
    assert not case.run.approximations and any("no such kernel" in note for note in case.run.notes)


def test_restore_the_stock_backend_and_offloading_disable_quantization():
    case = make_case("sd3", steps=1)
    stock = case()
    case.compile(**INT8_OPTIONS)()
    s2fast.restore(case.pipe)
    assert torch.equal(case(), stock)
    assert_matches_reference(case.compile(backend="stock", **INT8_OPTIONS))
    case.compile(**INT8_OPTIONS)()
    cpu_offload(case.model, "cpu")
    case()
    assert not case.run.approximations and not case.pipe._s2fast.runtime_state.quantization.cpu_quantizer.copies


def test_warmup_keeps_both_experts_graphs(simulated_cuda):
    require_copy_class()
    case = make_case("wan2.2", depth=4).compile(pool=[(2,)], **INT8_OPTIONS)
    s2fast.warmup(case.pipe, **case.arguments)
    case()
    assert (case.run.cuda_graphs, case.run.captures, len(case.run.approximations)) == (True, 0, 1)
