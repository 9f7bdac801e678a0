"""The replacements for modules, rotary functions and SDPA inside blocks that have no fused forward."""

import copy
from collections import Counter
from functools import partial

import pytest
import torch
from diffusers.models import activations, attention_processor, embeddings, normalization
from diffusers.models.transformers import sana_transformer, transformer_ltx, transformer_ltx2
from torch import nn
from torch.nn import functional
from torch.utils._pytree import tree_leaves

import s2fast
from s2fast.blocks import optimizer
from s2fast.blocks.optimizer import BlockOptimizer, get_call_context
from s2fast.blocks.stock import linear, registry, rotary_embedding
from s2fast.blocks.stock.sdpa_dispatch import override_sdpa
from s2fast.ops.attention import ATTENTION
from s2fast.ops.op import Op
from s2fast.options import Options
from s2fast.utils.intercept import override_forwards
from tests.gpu import IS_DRY_RUN
from tests.support.oracle import assert_matches_reference, compute_max_relative_error, run_stock_loop
from tests.support.tiny import add_lora, make_case

BF16, FP32, WIDTH = torch.bfloat16, torch.float32, 24
TOKEN_SHAPE, HEAD_SHAPE, CONDITIONING_SHAPE, IMAGE_SHAPE = (2, 5, WIDTH), (2, 5, 3, WIDTH), (2, WIDTH), (2, 4, 3, WIDTH)
LINEAR_ATTENTION_CONFIG = {
    "processor": attention_processor.SanaLinearAttnProcessor2_0(),
    "qk_norm": "rms_norm_across_heads",
}
# Each entry has a module factory, the shapes of the module's arguments by name, and the op that replaces it.
MODULE_CASES = {
    "rms": (partial(normalization.RMSNorm, WIDTH, 1e-6), {"hidden_states": HEAD_SHAPE}, "norm_rope"),
    "bare rms": (partial(normalization.RMSNorm, WIDTH, 1e-6, False), {"hidden_states": TOKEN_SHAPE}, "norm_rope"),
    "torch rms": (partial(nn.RMSNorm, WIDTH, 1e-6), {"x": TOKEN_SHAPE}, "norm_rope"),
    "layer": (partial(nn.LayerNorm, WIDTH), {"input": HEAD_SHAPE}, "add_norm"),
    "fp32 layer": (partial(normalization.FP32LayerNorm, WIDTH), {"inputs": TOKEN_SHAPE}, "add_norm"),
    "zero": (partial(normalization.AdaLayerNormZero, WIDTH), {"x": TOKEN_SHAPE, "emb": CONDITIONING_SHAPE}, "add_norm"),
    "single": (partial(normalization.AdaLayerNormZeroSingle, WIDTH), {"x": TOKEN_SHAPE, "emb": (1, WIDTH)}, "add_norm"),
    "continuous": (
        partial(normalization.AdaLayerNormContinuous, WIDTH, WIDTH),
        {"x": TOKEN_SHAPE, "conditioning_embedding": CONDITIONING_SHAPE},
        "add_norm",
    ),
    "two streams": (
        partial(normalization.CogVideoXLayerNormZero, WIDTH, WIDTH),
        {"hidden_states": TOKEN_SHAPE, "encoder_hidden_states": (2, 3, WIDTH), "temb": CONDITIONING_SHAPE},
        "add_norm",
    ),
    "gelu": (partial(nn.GELU, "tanh"), {"input": TOKEN_SHAPE}, "gelu"),
    "projected gelu": (partial(activations.GELU, WIDTH, 40, "tanh"), {"hidden_states": TOKEN_SHAPE}, "linear"),
    "linear attention": (
        partial(attention_processor.Attention, WIDTH, heads=3, kv_heads=3, dim_head=8, **LINEAR_ATTENTION_CONFIG),
        {"hidden_states": TOKEN_SHAPE},
        "linear_attention",
    ),
    "glumb": (
        partial(sana_transformer.GLUMBConv, WIDTH, WIDTH, 2, None, False),
        {"hidden_states": IMAGE_SHAPE},
        "gated_conv",
    ),
}


@pytest.fixture(autouse=True)
def _treat_all_layers_as_large(monkeypatch, force_kernel_rule, request, no_fused_blocks, seeded_no_grad):
    """Gives tiny layers the same replacements as real ones, on any CPU."""
    if not request.node.get_closest_marker("gpu") or IS_DRY_RUN:
        force_kernel_rule(attention=("cpu",), cpp_gemm_max_numel=float("inf"))
    monkeypatch.setattr(optimizer, "MAX_SMALL_WEIGHT_NUMEL", 0)
    monkeypatch.setattr(linear, "MAX_SMALL_WEIGHT_NUMEL", 0)


@pytest.fixture
def op_counts(monkeypatch):
    """The number of calls of each s2fast op, by name."""
    counts, original_call = Counter(), Op.__call__
    monkeypatch.setattr(Op, "__call__", lambda op, *args: counts.update([op.name]) or original_call(op, *args))
    return counts


def build_module_and_inputs(name, dtype, device="cpu"):
    factory, shapes, _ = MODULE_CASES[name]
    module = factory().eval()
    for weight in module.parameters():
        weight += 0.2 * torch.randn_like(weight)
    inputs = {key: torch.randn(shape).to(device, dtype) for key, shape in shapes.items()}
    inputs = {key: x.permute(0, 3, 1, 2) if x.shape == IMAGE_SHAPE else x for key, x in inputs.items()}  # channels last
    return module.to(device, dtype), inputs


def enable_replacement(module, dtype, self_check_results=None, device="cpu"):
    self_check_results = {} if self_check_results is None else self_check_results
    return override_forwards(
        registry.build_module_overrides([module], torch.device(device), dtype, {}, self_check_results)
    )


@pytest.mark.parametrize("dtype", [FP32, BF16])
@pytest.mark.parametrize("name", MODULE_CASES)
def test_replacement_matches_module(name, dtype, op_counts, device):
    module, inputs = build_module_and_inputs(name, dtype, device)
    if device != "cpu" and (type(module).__module__, type(module).__name__) not in registry.REPLACEMENTS:
        pytest.skip("PyTorch's module is a single kernel on a GPU")
    reference_dtype = FP32 if name == "fp32 layer" else torch.float64  # FP32LayerNorm always computes in fp32
    reference_inputs = {key: x.to(reference_dtype) for key, x in inputs.items()}
    reference_outputs = copy.deepcopy(module).to(reference_dtype)(**reference_inputs)
    stock_outputs = module(**inputs)
    with enable_replacement(module, dtype, self_check_results := {}, device):
        actual_outputs = module(**inputs)
    if dtype == BF16 or not name.endswith("layer"):  # a layer norm is not replaced in fp32
        assert list(self_check_results.values()) == [None]
        assert MODULE_CASES[name][2] in op_counts or (device, name) == ("cuda", "projected gelu")
    outputs = actual_outputs, stock_outputs, reference_outputs
    for actual, stock, reference in zip(*map(tree_leaves, outputs), strict=True):
        assert (actual.dtype, actual.stride()) == (stock.dtype, stock.stride())
        tolerance = 1e-5 if dtype == FP32 else 1.05 * compute_max_relative_error(stock, reference)
        assert compute_max_relative_error(actual, reference) <= tolerance


@pytest.mark.parametrize("name", [name for name in MODULE_CASES if name not in ("gelu", "bare rms")])
def test_invalid_input_raises_the_stock_error(name):
    module, inputs = build_module_and_inputs(name, BF16)
    key = next(iter(inputs))
    for invalid_inputs in (inputs | {key: inputs[key].narrow(1 if name == "glumb" else -1, 0, 7)}, {"unknown": 1}):
        with pytest.raises((RuntimeError, TypeError)) as stock_error:
            module(**invalid_inputs)
        with enable_replacement(module, BF16), pytest.raises(stock_error.type) as actual_error:
            module(**invalid_inputs)
        assert str(actual_error.value) == str(stock_error.value)


class DoubledRMSNorm(nn.RMSNorm):
    def forward(self, x):
        return 2 * super().forward(x)


def build_hooked_gelu():
    module = activations.GELU(WIDTH, WIDTH, "tanh")
    module.proj.register_forward_hook(lambda _, __, output: -output)
    return module


@pytest.mark.parametrize(
    "factory",
    [
        build_hooked_gelu,
        partial(DoubledRMSNorm, WIDTH, 1e-6),
        partial(nn.RMSNorm, WIDTH),
        partial(nn.LayerNorm, (5, WIDTH)),
        partial(normalization.RMSNorm, WIDTH, 1e-6, bias=True),
        partial(activations.GELU, WIDTH, WIDTH),
        nn.GELU,
    ],
)
def test_unsupported_module_is_not_replaced(factory, op_counts):
    module, x = factory().to(BF16), torch.randn(TOKEN_SHAPE).to(BF16)
    expected = module(x)
    with enable_replacement(module, BF16):
        assert torch.equal(module(x), expected)
    assert not op_counts


def test_replacement_that_fails_its_self_check_is_not_used():
    module, inputs = build_module_and_inputs("zero", FP32)
    expected = module(**inputs)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(registry.norms, "ADD_NORM", lambda x, *_: [x])
        with enable_replacement(module, FP32):
            with pytest.warns(s2fast.S2FastWarning, match="AdaLayerNormZero failed"):
                first_output = module(**inputs)
            torch.testing.assert_close([first_output, module(**inputs)], [expected] * 2, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("module", "name", "shape", "table_shape", "kwargs", "is_replaced"),
    [
        (embeddings, "apply_rotary_emb", (2, 5, 5, 8), (5, 8), {}, True),
        (embeddings, "apply_rotary_emb", (2, 5, 5, 8), (5, 8), {"sequence_dim": 1}, True),
        (embeddings, "apply_rotary_emb", (2, 3, 5, 8), (5, 8), {"use_real_unbind_dim": -2}, True),
        (transformer_ltx, "apply_rotary_emb", (2, 5, 24), (2, 5, 24), {}, True),
        (transformer_ltx2, "apply_interleaved_rotary_emb", (2, 5, 24), (1, 5, 24), {}, True),
        (transformer_ltx2, "apply_split_rotary_emb", (2, 5, 24), (2, 3, 5, 4), {}, True),
        (embeddings, "apply_rotary_emb_allegro", (2, 3, 5, 8), (5, 8), {}, False),
    ],
)
def test_rotate_op_replaces_supported_rotary_functions(
    module, name, shape, table_shape, kwargs, is_replaced, op_counts, device
):
    x, tables = torch.randn(shape).to(device), tuple(torch.randn(2, *table_shape).to(device))
    stock_function = getattr(module, name)
    processor_class = type("Processor", (), {"__module__": module.__name__})
    assert (module, name) in rotary_embedding.find_rotary_functions([processor_class])
    with rotary_embedding.patch_rotary_function((module, name)):
        if is_replaced:
            getattr(module, name)(x, tables, **kwargs)  # infers the layout
            op_counts.clear()
            actual, expected = getattr(module, name)(x, tables, **kwargs), stock_function(x, tables, **kwargs)
            assert compute_max_relative_error(actual, expected) < 1e-6
            assert actual.stride() == expected.stride()
            assert op_counts["rotate"] == 1
        with pytest.raises((RuntimeError, TypeError), match=r"size|shape|positions"):
            getattr(module, name)(x[:, :4, :4], tables, **kwargs)
    assert getattr(module, name) is stock_function


def test_third_party_rotary_function_is_not_replaced(monkeypatch):
    calls = []
    monkeypatch.setattr(embeddings, "apply_rotary_emb", lambda x, tables: calls.append(x) or x)
    with rotary_embedding.patch_rotary_function((embeddings, "apply_rotary_emb")):
        embeddings.apply_rotary_emb(x := torch.randn(2, 3, 5, 8), tuple(torch.randn(2, 5, 8)))
    assert [argument is x for argument in calls] == [True]


class SdpaModule(nn.Module):
    def forward(self, *args, **kwargs):
        return functional.scaled_dot_product_attention(*args, **kwargs)


@pytest.mark.parametrize(
    ("key_head_count", "kwargs", "is_replaced"),
    [
        (2, {"enable_gqa": True}, True),
        (4, {"scale": 8**-0.5}, True),
        (4, {"attn_mask": torch.arange(7)[None] < 5}, True),
        (4, {"attn_mask": torch.arange(14.0).view(2, 1, 1, 7).expand(2, 4, 5, 7)}, True),
        (4, {"attn_mask": torch.arange(35.0).view(5, 7).sin()}, False),
        (4, {"scale": 1.0}, False),
        (4, {"is_causal": True}, False),
    ],
)
def test_only_supported_sdpa_calls_are_dispatched(key_head_count, kwargs, is_replaced, op_counts):
    inputs, block = (torch.randn(2, 4, 5, 8), *torch.randn(2, 2, key_head_count, 7, 8)), SdpaModule()
    forward = override_sdpa(block, lambda _: ATTENTION)
    assert compute_max_relative_error(forward(*inputs, **kwargs), block(*inputs, **kwargs)) < 1e-5
    assert op_counts["attention"] == is_replaced


@pytest.mark.parametrize(
    ("name", "op_name"),
    [("sana", "gated_conv"), ("cogvideox", "add_norm"), ("hunyuan", "rotate")],
)
def test_pipeline_with_replacements_matches_stock_loop(name, op_name, op_counts, device):
    case = make_case(name, device, steps=1, depth=6).compile()
    assert_matches_reference(case, run_stock_loop)
    assert op_counts[op_name]


def test_replacements_match_stock_loop_in_cuda_graphs(graph_config):
    case = make_case("sana", graph_config.device, steps=1, depth=3).compile(cuda_graphs=True)
    assert_matches_reference(case, run_stock_loop)
    assert_matches_reference(case, run_stock_loop)


def test_lora_added_after_the_first_call_takes_effect(op_counts):
    case = make_case("sana", steps=1, depth=3).compile()
    original_output = case()
    add_lora(case)
    assert_matches_reference(case, run_stock_loop)
    assert op_counts["gelu"]
    assert compute_max_relative_error(case(), original_output) > 1e-4


def test_block_with_only_small_layers_has_no_replacements(monkeypatch):
    monkeypatch.setattr(optimizer, "MAX_SMALL_WEIGHT_NUMEL", WIDTH * WIDTH)
    model = nn.Sequential(nn.Sequential(nn.RMSNorm(WIDTH, 1e-6), nn.Linear(WIDTH, WIDTH)))
    block_optimizer, context = BlockOptimizer(Options(), {}, s2fast.Run(0, 0)), get_call_context([torch.empty(3)], {})
    assert model[0][0] not in block_optimizer.build_overrides(model, list(model), context, {})
    model[0].append(nn.Linear(WIDTH, WIDTH + 1))
    assert model[0][0] in block_optimizer.build_overrides(model, list(model), context, {})
