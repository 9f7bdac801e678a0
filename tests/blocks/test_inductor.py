"""`backend="compiled"`. Dynamo is real; its graphs are counted and run eagerly, since Inductor takes minutes."""

import pytest
import torch
from peft import LoraConfig, inject_adapter_in_model
from torch import nn

import s2fast
from s2fast.blocks import inductor
from s2fast.blocks.optimizer import BlockOptimizer, get_call_context
from s2fast.options import Options
from s2fast.utils.intercept import override_forwards
from tests.support.oracle import assert_matches_reference, compute_max_relative_error, run_stock_loop
from tests.support.tiny import make_case


@pytest.fixture(autouse=True)
def graphs(monkeypatch, force_kernel_rule):
    """The FX graphs that Inductor would have compiled."""
    force_kernel_rule(attention=("cpu",), cpp_gemm_max_numel=float("inf"))
    compiled_graphs = []
    monkeypatch.setattr(
        inductor, "compile_with_inductor", lambda graph, _: compiled_graphs.append(graph) or graph.forward
    )
    yield compiled_graphs
    torch.compiler.reset()


def get_target_names(graph):
    return {getattr(node.target, "__name__", "") for node in graph.graph.nodes}


@pytest.mark.usefixtures("no_fused_blocks")
def test_each_shape_compiles_once_and_reads_current_weights(graphs):
    """The full pass has two samples, and a sub-network has one. PixArt's first block receives a transposed input."""
    case = make_case("pixart", depth=4, steps=3).compile(backend="compiled", protect=(), pool=[(0,), (1,), (1, 2)])
    attribute_names = [set(vars(module)) for module in case.model.modules()]
    assert_matches_reference(case, run_stock_loop)
    assert (case.run.backend, case.run.attention, len(graphs)) == ("compiled", "cpu", 2)
    assert {"run_attention", "compute_linear"} <= get_target_names(graphs[0])
    assert not {"scaled_dot_product_attention", "linear", "gelu"} & get_target_names(graphs[0])
    case.model.load_state_dict({name: 1.5 * x for name, x in case.model.state_dict().items()}, assign=True)
    assert_matches_reference(case, run_stock_loop, s2_seed=5)
    assert len(graphs) == 2
    assert [set(vars(module)) for module in case.model.modules()] == attribute_names


def test_fusable_blocks_are_fused_and_not_compiled(graphs):
    case = make_case("sd3", depth=3, steps=1).compile(backend="compiled")
    assert_matches_reference(case)
    assert (case.run.backend, graphs) == ("fused", [])


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.to_q, self.conv = nn.Linear(4, 4), nn.Conv2d(4, 4, 1)

    def forward(self, x):
        return x + self.conv(self.to_q(x)[:, None].permute(0, 3, 1, 2))[:, :, 0].mT


class BranchingBlock(Block):
    def forward(self, x):
        return x if x.sum() > 0 else -x


@torch.no_grad()
def run_compiled(model, x):
    optimizer = BlockOptimizer(Options(backend="compiled"), {}, s2fast.Run(0, 0))
    with override_forwards(optimizer.build_overrides(model, list(model), get_call_context(x, {}), {})):
        return model(x)


def test_recompile_limit_is_lifted_and_restored(graphs):
    model, limits = nn.Sequential(Block(), Block()), {"recompile_limit": 1, "accumulated_recompile_limit": 1}
    with torch._dynamo.config.patch(limits):
        for token_count in (2, 3, 4, 2):
            x = torch.randn(2, token_count, 4)
            assert compute_max_relative_error(run_compiled(model, x), model(x).detach()) < 1e-5
        assert {name: getattr(torch._dynamo.config, name) for name in limits} == limits
    assert len(graphs) == 3
    assert "apply_pointwise_conv" in get_target_names(graphs[0])


def test_lora_change_takes_effect_at_the_next_call():
    model, x = nn.Sequential(Block()), torch.randn(2, 3, 4)
    outputs = [run_compiled(model, x)]
    inject_adapter_in_model(LoraConfig(r=2, target_modules=["to_q"], init_lora_weights=False), model)
    for scale in (1.0, 0.25):
        model[0].to_q.set_scale("default", scale)
        outputs.append(run_compiled(model, x))
        assert compute_max_relative_error(outputs[-1], model(x).detach()) < 1e-5
        assert compute_max_relative_error(*outputs[-2:]) > 1e-5


def test_uncompilable_block_raises_backend_error():
    model, x = nn.Sequential(Block()), torch.randn(2, 3, 4)
    with pytest.raises(s2fast.BackendError, match="failed on BranchingBlock"):
        run_compiled(nn.Sequential(BranchingBlock()), x)
    with (
        torch.compiler.set_stance("force_eager"),
        pytest.raises(s2fast.BackendError, match="compile is disabled"),
    ):
        run_compiled(model, x)
    with pytest.raises(RuntimeError, match="mat1 and mat2 shapes") as shape_error:
        run_compiled(model, x[..., :3])
    assert shape_error.type is RuntimeError  # PyTorch's error, not a BackendError or a Dynamo wrapper
    model[0].to_q.register_forward_hook(lambda *_: None)
    with pytest.raises(s2fast.BackendError, match="to_q is offloaded or has a hook"):
        run_compiled(model, x)
