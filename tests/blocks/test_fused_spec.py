"""A block or a call that does not match its `FusedBlockSpec` runs stock."""

from functools import partial

import pytest
import torch
from diffusers.models.attention import BasicTransformerBlock
from diffusers.models.transformers import transformer_flux2
from torch.utils._pytree import tree_leaves

import s2fast
from s2fast.blocks.errors import UnsupportedBlockError
from s2fast.blocks.fused.models import get_fused_block_spec
from s2fast.blocks.fused.spec import match_block
from tests.blocks.tiny_models import (
    IMAGE_LENGTH,
    MODEL_FACTORIES,
    PADDING_MASK,
    TEXT_LENGTH,
    build_flux2,
    build_overrides,
    build_skyreels,
    build_z_image,
    prepare_model,
    record_first_block_call,
    run_fused_model,
    run_model,
)
from tests.support.oracle import compute_max_relative_error

pytestmark = pytest.mark.usefixtures("seeded_no_grad")


def build_flux2_with_kv_cache():
    model, inputs = build_flux2()
    for block in model.transformer_blocks:
        block.attn.set_processor(transformer_flux2.Flux2KVAttnProcessor())
    for block in model.single_transformer_blocks:
        block.attn.set_processor(transformer_flux2.Flux2KVParallelSelfAttnProcessor())
    return model, inputs | {"kv_cache_mode": "extract", "num_ref_tokens": 4}


@pytest.mark.parametrize(
    ("factory", "reason"),
    [(build_flux2_with_kv_cache, "is a Flux2KV"), (partial(build_z_image, qk_norm=False), "has no attention.norm_k")],
)
def test_block_with_unknown_processor_or_missing_module_runs_stock(factory, reason):
    (model, inputs), run = prepare_model(factory), s2fast.Run(0, 0)
    actual = run_fused_model(model, inputs, backend="auto", run=run)
    assert compute_max_relative_error(actual, run_model(model, inputs)) < 1e-5
    assert run.backend != "fused"
    assert any(reason in note for note in run.notes)


@pytest.mark.filterwarnings("ignore::s2fast.S2FastWarning")
def test_causal_mask_runs_stock_before_and_after_the_self_check():
    (model, inputs), self_check_results = prepare_model(build_skyreels), {}
    run_fused_model(model, inputs, self_check_results=self_check_results)
    model.register_to_config(num_frame_per_block=2)
    inputs["hidden_states"] = torch.cat([inputs["hidden_states"], torch.randn(2, 4, 2, 6, 10)], 2)
    expected, run = run_model(model, inputs), s2fast.Run(0, 0)
    checked_output = run_fused_model(model, inputs, backend="auto", self_check_results=self_check_results)
    unchecked_output = run_fused_model(model, inputs, backend="auto", run=run)
    assert compute_max_relative_error(checked_output, expected) < 1e-5
    assert compute_max_relative_error(unchecked_output, expected) < 1e-5
    assert any("does not support the argument attention_mask" in note for note in run.notes)


def create_random_mask(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize(
    ("name", "overrides"),
    [
        ("pixart", {"encoder_attention_mask": create_random_mask(2, 1, 1, TEXT_LENGTH)}),
        ("ltx2", {"encoder_attention_mask": create_random_mask(2, 1, 1, TEXT_LENGTH)}),
        ("ltx2", {"all_perturbed": None, "perturbation_mask": torch.zeros(2, 1, 1)}),
        ("ltx2", {"all_perturbed": None, "perturbation_mask": torch.tensor([0.0, 1]).view(2, 1, 1)}),
        ("hunyuan", {"attention_mask": create_random_mask(IMAGE_LENGTH + TEXT_LENGTH, IMAGE_LENGTH + TEXT_LENGTH)}),
    ],
    ids=["pixart-4d-mask", "ltx2-4d-mask", "ltx2-all-perturbed", "ltx2-partly-perturbed", "hunyuan-2d-mask"],
)
def test_call_with_other_arguments_than_the_self_check_matches_stock_block(name, overrides):
    model, inputs = prepare_model(MODEL_FACTORIES[name])
    block, arguments = record_first_block_call(model, inputs)
    forward = build_overrides(model)[block]
    first_output = tree_leaves(forward(**arguments))[0]
    actual, expected = (tree_leaves(function(**arguments | overrides))[0] for function in (forward, block))
    assert compute_max_relative_error(actual, expected) < 1e-5
    assert compute_max_relative_error(actual, first_output) > 1e-4


def build_dit_block(**config):
    defaults = {"activation_fn": "gelu-approximate", "norm_type": "ada_norm_zero", "num_embeds_ada_norm": 3}
    return BasicTransformerBlock(32, 2, 16, **defaults | config).eval()


@pytest.mark.parametrize(
    "config",
    [
        {"cross_attention_dim": 8},
        {"double_self_attention": True},
        {"norm_type": "layer_norm"},
        {"norm_type": "ada_norm_single", "cross_attention_dim": 32, "only_cross_attention": True},
        {"activation_fn": "geglu"},
        {"positional_embeddings": "sinusoidal", "num_positional_embeddings": 4},
        {"attention_type": "gated", "cross_attention_dim": 8},
    ],
    ids=str,
)
def test_basic_block_with_unknown_config_is_rejected(config):
    block = build_dit_block(**config)
    with pytest.raises(UnsupportedBlockError):
        match_block(block, get_fused_block_spec(block))


@pytest.mark.parametrize(
    "extra_arguments",
    [
        {"attention_mask": torch.tensor([[[0, -9.0, 0]]] * 2)},
        {"encoder_hidden_states": torch.ones(2, 5, 32)},
    ],
    ids=["mask", "context"],
)
def test_argument_unknown_to_the_fused_forward_is_not_dropped(extra_arguments):
    block, self_check_results = build_dit_block(), {}
    block.only_cross_attention = True
    x, arguments = torch.randn(2, 3, 32), {"timestep": torch.tensor([1, 9]), "class_labels": torch.tensor([0, 1])}
    baseline = build_overrides(block, self_check_results=self_check_results)[block](x, **arguments)
    forward = build_overrides(block, "auto", self_check_results=self_check_results)[block]
    actual = forward(x, **arguments, **extra_arguments)
    assert compute_max_relative_error(actual, block(x, **arguments, **extra_arguments)) < 1e-5
    assert compute_max_relative_error(actual, baseline) > 1e-3


@pytest.mark.parametrize(
    ("overrides", "reason"),
    [
        ({"image_rotary_emb": None}, "requires the argument image_rotary_emb"),
        ({"joint_attention_kwargs": {"attention_mask": PADDING_MASK}}, "support the argument joint_attention_kwargs"),
        ({"split_hidden_states": True}, "support the argument split_hidden_states"),
    ],
)
def test_select_arguments_names_the_unsupported_argument(overrides, reason):
    spec = get_fused_block_spec(transformer_flux2.Flux2SingleTransformerBlock(32, 2, 16))
    arguments = dict.fromkeys(("hidden_states", "temb_mod", "image_rotary_emb"), PADDING_MASK)
    no_op_arguments = {"encoder_hidden_states": None, "joint_attention_kwargs": {"scale": 2}}
    assert spec.select_arguments(arguments | no_op_arguments) == arguments
    with pytest.raises(UnsupportedBlockError, match=reason):
        spec.select_arguments(arguments | overrides)
