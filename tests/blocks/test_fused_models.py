"""Whole transformers with fused blocks match their stock forward."""

import copy
from functools import partial
from itertools import product

import pytest
import torch
from peft import LoraConfig, inject_adapter_in_model
from torch.utils._pytree import tree_leaves, tree_map_only

from s2fast.blocks.fused import block_ops
from s2fast.layers import linear
from tests.blocks.tiny_models import (
    MODEL_FACTORIES,
    build_overrides,
    build_sana,
    prepare_model,
    record_first_block_call,
    record_model_block_calls,
    run_fused_model,
    run_model,
)
from tests.support.oracle import compute_max_relative_error

pytestmark = pytest.mark.usefixtures("seeded_no_grad")


@pytest.mark.parametrize("name", MODEL_FACTORIES)
def test_fused_model_matches_stock_forward(name, device):
    model, inputs = prepare_model(MODEL_FACTORIES[name], device)
    assert 0 < compute_max_relative_error(run_fused_model(model, inputs), run_model(model, inputs)) < 1e-5


def cast_tensors(tree, source_dtype, target_dtype):
    return tree_map_only(torch.Tensor, lambda x: x.to(target_dtype) if x.dtype == source_dtype else x, tree)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(
    "name",
    [
        "flux2-klein",
        "z-image",
        "z-image-omni",
        "chroma",
        "ltx",
        "flux",
        "cogvideox",
        "hunyuan-token-replace",
        "ltx2.3",
        "pixart",
        "sana",
    ],
)
def test_16_bit_block_error_is_within_25_percent_of_stock(name, dtype, device):
    model, inputs = prepare_model(MODEL_FACTORIES[name], device)
    calls = record_model_block_calls(model.to(dtype), cast_tensors(inputs, torch.float32, dtype))
    overrides = build_overrides(model)
    for block, (args, kwargs) in calls.items():
        fp32_args, fp32_kwargs = cast_tensors((args, kwargs), dtype, torch.float32)
        fp32_outputs = copy.deepcopy(block).float()(*fp32_args, **fp32_kwargs)
        outputs = overrides[block](*args, **kwargs), block(*args, **kwargs), fp32_outputs
        for fused, stock, reference in zip(*map(tree_leaves, outputs), strict=True):
            assert (fused - reference).norm() <= 1.25 * (stock - reference).norm()


@pytest.mark.parametrize("name", ["flux2-klein", "z-image", "ltx", "cogvideox", "hunyuan", "ltx2", "sana"])
def test_long_sequence_paths_match_stock_forward(name, monkeypatch, force_kernel_rule):
    force_kernel_rule(cpp_gemm_max_numel=0)
    monkeypatch.setattr(linear, "MIN_TOKENS_PER_GEMM", 4)
    monkeypatch.setattr(block_ops, "MAX_CPU_CHUNK_ROWS", 13)
    model, inputs = prepare_model(MODEL_FACTORIES[name])
    assert compute_max_relative_error(run_fused_model(model, inputs), run_model(model, inputs)) < 1e-5


def add_lora(model):
    names = [name for name, x in model.named_modules() if type(x) is torch.nn.Linear and "embed" not in name]
    inject_adapter_in_model(LoraConfig(r=2, target_modules=names, init_lora_weights=False), model)


def cast_weights(model):
    model.enable_layerwise_casting(torch.float8_e4m3fn, torch.float32)


def fuse_model_projections(model):
    model.fuse_qkv_projections()
    for name, module in model.named_modules():
        if name.endswith(("to_qkv", "to_kv")):
            module.weight.mul_(-2)


def fuse_layer_projections(model):
    for module in [*model.modules()]:
        if type(module).__name__ in ("Attention", "Flux2Attention"):
            module.fuse_projections()
            module.to_qkv.weight.mul_(-2)  # FLUX.2 then reads this layer, and Z-Image does not
            module.to_v.weight.mul_(3)


@pytest.mark.parametrize(
    ("name", "modify_model"),
    [
        *product(["flux2-klein", "z-image", "hunyuan"], [add_lora, cast_weights, fuse_layer_projections]),
        *product(["cogvideox", "pixart"], [add_lora, fuse_model_projections]),
        *product(["ltx2.3", "hunyuan1.5", "sana"], [add_lora]),
        ("sana", cast_weights),
    ],
)
def test_blocks_stay_fused_with_modified_linear_layers(name, modify_model):
    model, inputs = prepare_model(MODEL_FACTORIES[name])
    original_output = run_model(model, inputs)
    modify_model(model)
    expected = run_model(model, inputs)
    assert compute_max_relative_error(run_fused_model(model, inputs), expected) < 1e-5
    assert compute_max_relative_error(original_output, expected) > 1e-3


def test_attention_kernel_is_selected_per_head_dim(force_kernel_rule):
    """The C++ kernel supports the self-attention's head dimension of 16, but not the cross-attention's of 136."""
    force_kernel_rule(attention=("cpu",))
    model, inputs = prepare_model(partial(build_sana, num_cross_attention_heads=1, cross_attention_head_dim=136))
    assert compute_max_relative_error(run_fused_model(model, inputs), run_model(model, inputs)) < 1e-5


def test_sana_clamps_fp16_overflow_of_linear_attention():
    model, inputs = prepare_model(partial(build_sana, attention_bias=True))
    block, arguments = record_first_block_call(model, inputs)
    block.half()
    arguments = tree_map_only(torch.Tensor, torch.Tensor.half, arguments)
    block.attn1.to_v.bias.fill_(100)
    block.attn1.to_out[0].weight.fill_(100)
    arguments["timestep"] = torch.zeros_like(arguments["timestep"])
    block.scale_shift_table[2] = 1e-4  # the gate, which scales the clamped value back into the normal range
    expected = block(**arguments)
    assert expected.isfinite().all()
    assert compute_max_relative_error(build_overrides(model)[block](**arguments), expected) < 1e-2


def test_concatenated_fp16_gemm_is_finite_if_only_a_partial_product_overflows(force_kernel_rule):
    force_kernel_rule(cpp_gemm_max_numel=0)
    layer, x = torch.nn.Linear(16, 4, bias=False, dtype=torch.float16), torch.full((1, 3, 8), 2.0**14).half()
    layer.weight.fill_(1)
    assert not linear.apply_linear_to_concatenation(layer, x, -x).any()
