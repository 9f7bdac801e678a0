"""Pipeline calls with fused blocks match the stock pipeline in their results and their peak memory."""

import copy

import pytest
import torch
from peft import LoraConfig
from torch.utils._pytree import tree_leaves, tree_map_only

from s2fast.bench.memory import measure_peak_bytes
from s2fast.blocks.fused import block_ops
from s2fast.blocks.optimizer import get_call_context
from s2fast.layers import linear
from tests.gpu import GPU
from tests.support.blocks import build_fused_overrides, randomize_norms, record_block_calls
from tests.support.oracle import assert_matches_reference, compute_max_relative_error, run_stock_loop
from tests.support.tiny import add_lora, make_case
from tests.support.variants import make_variant

# Each entry is a model name, its head count and its head dimension.
REAL_WIDTHS = [("sd3", 24, 64), ("sd3.5", 24, 64), ("sd3.5", 38, 64), ("wan2.1", 12, 128), ("wan2.1", 40, 128)]
MODEL_SIZES = [
    *(pytest.param(name, 3, 24, "cpu") for name in ("sd3", "sd3.5", "wan2.1", "dit")),
    *(pytest.param(name, 3, 16, "cpu") for name in ("flux", "qwen")),
    *(pytest.param(name, 24, 16, GPU, marks=pytest.mark.gpu) for name in ("flux", "qwen")),
    *(pytest.param(*sizes, GPU, marks=pytest.mark.gpu) for sizes in (*REAL_WIDTHS, ("dit", 16, 72))),
]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize(("name", "head_count", "head_dim", "device_name"), MODEL_SIZES)
@torch.no_grad()
def test_block_error_is_within_25_percent_of_stock(name, head_count, head_dim, device_name, dtype):
    config = {"num_attention_heads": head_count, "attention_head_dim": head_dim, "depth": 6 if head_count == 3 else 2}
    case = make_case(name, device_name, dtype, batch=2, size=(96, 80), steps=1, **config)
    randomize_norms(case.model)
    calls = record_block_calls(case)
    overrides = build_fused_overrides(case, get_call_context(torch.empty(0, device=device_name, dtype=dtype), {}), {})
    for block, (args, kwargs) in calls.items():
        fp32_args, fp32_kwargs = tree_map_only(
            torch.Tensor, lambda x: x.float() if x.is_floating_point() else x, (args, kwargs)
        )
        outputs = (
            overrides[block](*args, **kwargs),
            block(*args, **kwargs),
            copy.deepcopy(block).float()(*fp32_args, **fp32_kwargs),
        )
        for fused, stock, reference in zip(*map(tree_leaves, outputs), strict=True):
            if reference is None:
                assert fused is None
            elif dtype == torch.float32:
                assert compute_max_relative_error(fused, reference) < 1e-5
            else:
                assert (fused - reference).norm() <= 1.25 * (stock - reference).norm()


@pytest.mark.parametrize("name", ["sd3", "sd3.5", "wan2.1", "dit", "flux", "qwen"])
def test_long_sequence_paths_match_stock_loop(device_config, name, monkeypatch, force_kernel_rule):
    force_kernel_rule(cpp_gemm_max_numel=0)
    monkeypatch.setattr(linear, "MIN_TOKENS_PER_GEMM", 4)
    monkeypatch.setattr(block_ops, "MAX_CPU_CHUNK_ROWS", 13)
    case = make_case(name, device_config.device, batch=2, steps=1).compile(backend="fused")
    randomize_norms(case.model)
    assert_matches_reference(case, run_stock_loop)


def test_wan_without_cross_attention_norm_matches_reference(device_config):
    case = make_case("wan2.1", device_config.device, steps=1, cross_attn_norm=False)
    assert_matches_reference(case.compile(backend="fused"))


@pytest.mark.parametrize("name", ["sd3", "sd3.5", "wan2.1", "dit"])
def test_peak_memory_is_within_5_percent_of_stock_cfg(name):
    config = {"ffn_dim": 128 * 6} if name == "wan2.1" else {}
    case, cpu = make_case(name, size=(512, 512), steps=1, depth=4, num_attention_heads=8, **config), torch.device("cpu")
    stock_bytes = measure_peak_bytes(case, cpu)
    case.compile(backend="fused")()
    assert measure_peak_bytes(case, cpu) <= 1.05 * stock_bytes


def test_blocks_stay_fused_with_layerwise_casting():
    case = make_case("sd3.5", steps=1).compile(backend="fused")
    original_output = case()
    case.model.enable_layerwise_casting(torch.float8_e4m3fn, torch.float32)
    assert compute_max_relative_error(case(), original_output) > 1e-3
    assert compute_max_relative_error(case(), case.compile(backend="stock")()) < 1e-5


@pytest.mark.parametrize("has_lora", [False, True])
@pytest.mark.parametrize("name", ["sd3", "sd3-qk-norm", "wan", "wan-i2v", "wan-vace", "flux"])
def test_blocks_stay_fused_with_fused_projections(device_config, name, has_lora):
    """The separate layers remain in the model with their old weights, and SD3's fused processor skips the QK-norm."""
    if name == "sd3-qk-norm":
        case = make_case("sd3", device_config.device, qk_norm="rms_norm")
    else:
        case = make_variant(name, device_config.device)
    case.arguments["num_inference_steps"] = 1
    original_output = case.compile(backend="fused")()
    case.model.fuse_qkv_projections()
    for path, layer in case.model.named_modules():
        if path.endswith(("to_qkv", "to_kv", "to_added_qkv", "to_added_kv")):
            layer.weight.data.mul_(-2)
    if has_lora:
        case.model.add_adapter(LoraConfig(r=2, target_modules=["to_qkv"], init_lora_weights=False))
    assert compute_max_relative_error(assert_matches_reference(case, run_stock_loop), original_output) > 1e-3
    if not has_lora:
        case.model.unfuse_qkv_projections()
        assert torch.equal(case(), original_output)


def test_bf16_lora_matches_stock_backend_up_to_rounding():
    case = make_case("sd3", dtype=torch.bfloat16, steps=1)
    output_without_lora = case.compile()()
    add_lora(case)
    actual, expected = case(), case.compile(backend="stock")()
    assert compute_max_relative_error(actual, expected) < compute_max_relative_error(output_without_lora, expected) / 4


@pytest.mark.parametrize("name", ["flux", "qwen", "sd3", "wan2.1"])
def test_fp16_output_near_overflow_is_finite_if_stock_is(backend_config, name):
    """FLUX and Qwen-Image clamp a stream that overflows. For the other models it stays just below the limit."""
    case = make_case(name, backend_config.device, torch.float16, steps=1)
    block = (case.model.blocks if name == "wan2.1" else case.model.transformer_blocks)[1]
    ff = next(getattr(block, path) for path in ("ff_context", "txt_mlp", "ffn") if hasattr(block, path))
    clamps_overflow = name in ("flux", "qwen")
    ff.net[2].bias.data[:2] = torch.tensor([6e4, -6e4]) / (1 if clamps_overflow else 4)
    if clamps_overflow:
        modulation_layer = block.norm1_context.linear if name == "flux" else block.txt_mod[1]
        modulation_layer.bias.data[5 * 32 :] = 4  # the feed-forward's gate
    assert case().isfinite().all()
    assert case.compile(**backend_config.options)().isfinite().all()
    assert case.run.backend == backend_config.backend
