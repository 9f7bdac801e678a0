"""`BlockOptimizer` falls back to the stock block, or raises for an explicit option, if a block cannot be fused."""

import functools
from contextlib import nullcontext

import pytest
import torch
from diffusers.models.attention_processor import JointAttnProcessor2_0
from diffusers.models.normalization import RMSNorm
from torch.utils._pytree import tree_map_only

import s2fast
from s2fast.blocks.fused.block_ops import BlockOps
from tests.support.blocks import HalvingProcessor
from tests.support.oracle import assert_matches_reference, compute_max_relative_error
from tests.support.tiny import make_case

TOKEN_MASK = torch.linspace(0, 1, 6)[:, None]


@pytest.mark.parametrize(
    ("modify_block", "reason"),
    [
        (lambda block: block.attn.set_processor(HalvingProcessor()), "attn runs custom code (HalvingProcessor)"),
        (lambda block: block.register_forward_hook(lambda _, __, out: (out[0], out[1] / 2)), "has a hook"),
        (lambda block: block.norm2.register_forward_hook(lambda _, __, out: out * 2), "norm2 is offloaded or"),
        (lambda block: setattr(block, "norm2", torch.nn.Identity()), "norm2 is a Identity"),
        (lambda block: setattr(block.ff.net[0], "approximate", "none"), "approximate='none'"),
        (lambda block: block.ff.net.append(torch.nn.Tanh()), "ff.net.3 is a Tanh"),
        (lambda block: setattr(block.ff.net[0], "gelu", torch.relu), "ff.net.0 runs custom code"),
        (lambda block: setattr(block.attn, "norm_q", torch.nn.RMSNorm(16)), "no eps"),
        (lambda block: setattr(block.attn, "norm_k", RMSNorm(16, 1e-6, bias=True)), "has a bias"),
        (lambda block: block.attn.to_v.register_forward_hook(lambda _, __, out: out * TOKEN_MASK), "to_v is offloaded"),
        (lambda block: block.set_chunk_feed_forward(1), "_chunk_size=1"),
    ],
)
def test_modified_block_runs_stock(modify_block, reason):
    case = make_case("sd3", steps=1).compile()
    case()
    modify_block(case.model.transformer_blocks[4])
    assert_matches_reference(case)
    assert case.run.backend == "fused"
    assert any(note.startswith("Blocks [4] run stock") and reason in note for note in case.run.notes)
    with pytest.raises(s2fast.BackendError, match=r"backend='fused' is not supported: .* Use backend='auto'"):
        case.compile(backend="fused")()
    runs_third_party_code = "hook" in reason or "custom" in reason or "offloaded" in reason
    attention_error = pytest.raises(s2fast.BackendError, match=r"attention='cpu' is not .* Use attention='auto'")
    with attention_error if runs_third_party_code else nullcontext():
        assert_matches_reference(case.compile(attention="cpu"))


@pytest.mark.parametrize(
    ("owner", "name"),
    [(JointAttnProcessor2_0, "__call__"), (torch.nn.functional, "scaled_dot_product_attention")],
    ids=["processor", "sdpa"],
)
def test_monkeypatch_after_the_first_call_takes_effect(device_config, monkeypatch, owner, name):
    case = make_case("sd3", device_config.device, steps=1).compile()
    original_output = case()
    original_function = getattr(owner, name)

    @functools.wraps(original_function)
    def halve_output(*args, **kwargs):
        return tree_map_only(torch.Tensor, lambda x: x / 2, original_function(*args, **kwargs))

    monkeypatch.setattr(owner, name, halve_output)
    assert compute_max_relative_error(assert_matches_reference(case), original_output) > 1e-2
    assert (case.run.backend, case.run.cuda_graphs) == ("stock", False)


def test_blocks_run_stock_with_autocast_or_attention_kwargs():
    case = make_case("sd3", steps=1).compile()
    with torch.autocast("cpu", torch.bfloat16):
        case()
    assert "All blocks run stock: autocast is on." in case.run.notes
    assert_matches_reference(case, joint_attention_kwargs={"attention_mask": None})
    assert case.run.backend == "stock"


@pytest.mark.parametrize("faulty_method", [lambda self, ff, x: x * 0, lambda *_: 1 / 0], ids=["wrong", "raises"])
def test_fused_block_that_fails_its_self_check_is_never_used(device_config, monkeypatch, faulty_method):
    monkeypatch.setattr(BlockOps, "apply_feed_forward", faulty_method)
    case = make_case("wan2.1", device_config.device, steps=1).compile()
    with pytest.warns(s2fast.S2FastWarning, match="self-check"):
        first_output = assert_matches_reference(case)
    assert case.run.backend == "stock"
    assert torch.equal(case(), first_output)
    assert any("self-check" in note for note in case.run.notes)
    case.compile(backend="fused")
    for _ in range(2):
        with pytest.raises(s2fast.BackendError, match="self-check"):
            case()
