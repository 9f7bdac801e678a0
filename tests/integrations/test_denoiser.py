"""`Denoiser` with custom models and samplers, and `s2fast.combine`."""

import logging
import runpy
from types import SimpleNamespace

import diffusers
import numpy
import pytest
import torch
from torch import nn

import s2fast
from examples.own_model import Block, SiT, sample
from s2fast.bench import models
from tests.support.custom_models import LongSkipSiT, build_model_and_inputs, run_three_pass_loop
from tests.support.oracle import compute_max_relative_error
from tests.support.tiny import make_case
from tests.support.variants import make_noise


def test_denoiser_matches_the_three_pass_loop(device_config):
    model, x, labels = build_model_and_inputs(SiT, device_config.device)
    denoiser = s2fast.Denoiser(model, masks_per_step=2, drop_ratio=0.2, cuda_graphs=device_config.graphs)
    for _ in range(2):
        result, run = sample(denoiser, x, labels, steps=3)
        assert compute_max_relative_error(result, run_three_pass_loop(model, x, labels, run.masks)) < 1e-5
        assert compute_max_relative_error(result, run_three_pass_loop(model, x, labels, [()] * 3)) > 1e-4
        model.head[1].weight = nn.Parameter(-model.head[1].weight)
    assert run.cuda_graphs == device_config.graphs
    assert run.block_evaluations == 3 * 24 + sum(12 - mask[0] - 2 for step in run.masks for mask in step)


def test_example_script_runs(capsys):
    runpy.run_path("examples/own_model.py", run_name="__main__")
    assert "(2, 64, 4)" in capsys.readouterr().out


def test_long_skips_disable_prefix_reuse(device_config):
    model, x, labels = build_model_and_inputs(LongSkipSiT, device_config.device)
    denoiser = s2fast.Denoiser(model, pool=[(1,), (8,)], cuda_graphs=device_config.graphs)
    result, run = sample(denoiser, x, labels, steps=4)
    assert compute_max_relative_error(result, run_three_pass_loop(model, x, labels, run.masks)) < 1e-5
    assert any("long skips" in note for note in run.notes)


class NanCleaningSiT(LongSkipSiT):
    def forward(self, *args):
        return super().forward(*args).nan_to_num()


class StatefulBlock(Block):
    def forward(self, x, state):
        state["sum"] = state.get("sum", 0) + x
        return super().forward(x + 0.1 * state["gain"] * state["sum"], state["condition"])


class StatefulSiT(SiT):
    """The blocks accumulate a sum in a dict, which has no effect at t = 0."""

    def __init__(self, width, tokens):
        super().__init__(width, tokens=tokens)
        self.blocks = nn.ModuleList(StatefulBlock(width) for _ in self.blocks)

    def forward(self, x, t, labels):
        x, state = self.embed(x), {"condition": self.time(t[:, None]) + self.label(labels), "gain": t[0]}
        for block in self.blocks:
            x = block(x, state)
        return self.head(x)


@pytest.mark.parametrize("pool", [[(8,)], 32])
@pytest.mark.parametrize("model_class", [NanCleaningSiT, StatefulSiT])
def test_prefix_is_reused_only_if_the_resumed_pass_matches_the_full_pass(device_config, model_class, pool):
    model, x, labels = build_model_and_inputs(model_class, device_config.device)
    denoiser = s2fast.Denoiser(model, pool=pool, s2_scale=0.25, cuda_graphs=device_config.graphs)
    for _ in range(2):
        result, run = sample(denoiser, x, labels, steps=4)
        assert compute_max_relative_error(result, run_three_pass_loop(model, x, labels, run.masks)) < 1e-5
        assert any("not shared" in note for note in run.notes)


def test_prefix_reuse_is_validated_again_when_a_flag_changes():
    class OptionalSkipSiT(LongSkipSiT):
        def forward(self, x, t, labels, uses_skips):
            return (LongSkipSiT if uses_skips else SiT).forward(self, x, t, labels)

    model, x, labels = build_model_and_inputs(OptionalSkipSiT)
    denoiser, t = s2fast.Denoiser(model, pool=[(8,)], interval=(0, 1)), torch.ones(2)
    with s2fast.Denoiser(build_model_and_inputs(LongSkipSiT)[0], pool=[(8,)]).sampling(1) as guided:
        expected = guided(0, (x, t, labels))
    with denoiser.sampling(4) as guided:
        assert [torch.equal(guided(step, (x, t, labels, step == 3)), expected) for step in range(4)] == [0, 0, 0, 1]


@pytest.mark.parametrize("t", [0.3, torch.tensor(0.3)], ids=["number", "tensor"])
@torch.no_grad()
def test_scalar_timestep_can_be_the_first_argument(t):
    class TimestepFirstSiT(SiT):
        def forward(self, t, x, labels):
            return super().forward(x, t * torch.ones(len(x)), labels)

    (model, x, labels), reference_model = build_model_and_inputs(TimestepFirstSiT), build_model_and_inputs(SiT)[0]
    with (
        s2fast.Denoiser(model, preset="fast").sampling(2) as guided,
        s2fast.Denoiser(reference_model, preset="fast").sampling(2) as reference,
    ):
        for step in range(2):
            assert torch.equal(guided(step, (t, x, labels)), reference(step, (x, torch.full((2,), 0.3), labels)))


@pytest.mark.parametrize("output_format", ["output", "tuple", "bare list"])
@torch.no_grad()
def test_list_of_per_sample_predictions_is_guided(output_format, monkeypatch):
    config = {"in_channels": 4, "dim": 32, "n_layers": 4, "n_refiner_layers": 1, "n_heads": 2, "n_kv_heads": 2}
    config |= {"cap_feat_dim": 8, "axes_dims": [8, 4, 4], "axes_lens": [64, 32, 32]}
    model = models.build_seeded_model(diffusers.ZImageTransformer2DModel, config, torch.float32, "cpu")
    model.x_pad_token.data.zero_(), model.cap_pad_token.data.zero_()
    x, t = [make_noise(4, 1, 4, 6), make_noise(4, 1, 8, 4)], torch.full((2,), 0.4)
    return_dict = output_format != "tuple"
    cond, uncond = ((x, t, [make_noise(3, 8, seed=i), make_noise(5, 8, seed=i)], return_dict) for i in (1, 2))
    conds, unconds = model(*cond)[0], model(*uncond)[0]
    with monkeypatch.context() as patch:
        patch.setattr(model.layers[2], "forward", lambda x, *_: x)
        subs = model(*cond)[0]
    if output_format == "bare list":
        model.register_forward_hook(lambda _, __, output: output[0])
    with s2fast.Denoiser(model, pool=[(2,)], interval=(0, 1)).sampling(3) as guided:
        for step in range(3):
            for actual, c, u, sub in zip(guided(step, cond, uncond, 3.0), conds, unconds, subs, strict=True):
                assert compute_max_relative_error(actual, u + 3 * (c - u) - 0.25 * (sub - c)) < 1e-5
    assert not guided.run.notes


def test_first_item_of_a_list_output_is_the_prediction():
    model, x, labels = build_model_and_inputs(SiT)
    expected = sample(s2fast.Denoiser(model), x, labels, steps=2)[0]
    model.register_forward_hook(lambda _, __, output: [output, output.sum()])
    assert torch.equal(sample(s2fast.Denoiser(model), x, labels, steps=2)[0], expected)


@pytest.mark.parametrize(
    "passthrough", [torch.zeros_like, nn.Dropout(1.0), lambda x: 0 * x, lambda x, condition: 0 * x]
)
@torch.no_grad()
def test_passthrough_can_take_only_the_first_argument(passthrough):
    class ExternalResidualModel(SiT):
        def forward(self, x, t, labels, skipped=()):
            x, condition = self.embed(x), self.time(t[:, None]) + self.label(labels)
            for i, block in enumerate(self.blocks):
                x = x if i in skipped else x + 0.1 * block(x, condition)
            return self.head(x)

    model, x, labels = build_model_and_inputs(ExternalResidualModel)
    args = x, torch.ones(2), labels
    with s2fast.Denoiser(model, "blocks", passthrough, pool=[(5,)], interval=(0, 1)).sampling(3) as guided:
        for step in range(3):
            result = guided(step, args)
            assert compute_max_relative_error(result, 1.25 * model(*args) - 0.25 * model(*args, [5])) < 1e-5


def test_combine_accepts_tensor_scales(device):
    cond, uncond, sub = make_noise(3, 2, 40).to(device)
    for scale in (torch.tensor(4.0), torch.tensor([[4.0], [2.0]]), numpy.float32(4), numpy.array(4.0)):
        expected = uncond + torch.as_tensor(scale).to(device) * (cond - uncond) - 0.25 * (sub - cond)
        assert compute_max_relative_error(s2fast.combine(cond, uncond, sub, scale, 0.25), expected) < 1e-6
    assert s2fast.combine(*(x.half() for x in (cond, uncond, sub)), 4, torch.tensor(0.25)).dtype == torch.float16
    for scale in (torch.ones(3), "4", None):
        with pytest.raises(s2fast.OptionError, match="cfg_scale must be"):
            s2fast.combine(cond, uncond, sub, scale, 0.25)


@torch.no_grad()
def test_two_stream_passthrough_is_inferred_or_described():
    model = make_case("sd3").model
    kwargs = {"hidden_states": make_noise(2, 4, 4, 4), "encoder_hidden_states": make_noise(2, 3, 12)}
    kwargs |= {"pooled_projections": make_noise(2, 8), "timestep": torch.ones(2)}
    with (
        s2fast.Denoiser(model, passthrough=lambda x: x).sampling(1) as guided,
        pytest.raises(s2fast.UnsupportedError, match="passthrough"),
    ):
        guided(0, kwargs)
    swap_streams = lambda hidden_states, encoder_hidden_states, **_: (encoder_hidden_states, hidden_states)  # noqa: E731
    expected = 3 * model(**kwargs).sample - 2 * model(**kwargs, skip_layers=[4]).sample
    for description_args in ((), ("transformer_blocks",), ("transformer_blocks", swap_streams)):
        with s2fast.Denoiser(model, *description_args, pool=[(4,)]).sampling(1, s2_scale=2.0) as guided:
            assert compute_max_relative_error(guided(0, kwargs), expected) < 1e-5


def test_changes_to_python_state_apply_by_default(device_config):
    model, x, labels = build_model_and_inputs(SiT, device_config.device)
    settings, denoiser = SimpleNamespace(gain=1.0), s2fast.Denoiser(model)
    model.__class__ = type("Scaled", (SiT,), {"forward": lambda self, *args: settings.gain * SiT.forward(self, *args)})
    for settings.gain in (1.0, 0.5):
        result, run = sample(denoiser, x, labels, steps=2)
        assert compute_max_relative_error(result, run_three_pass_loop(model, x, labels, run.masks)) < 1e-5


def test_each_tile_and_batch_has_a_separate_cached_correction():
    model, x, labels = build_model_and_inputs(SiT)
    denoiser, t = s2fast.Denoiser(model, preset="fast"), torch.ones(1)
    tiles = [(x[i : i + 1], t, labels[i : i + 1]) for i in (0, 1)]
    with denoiser.sampling(5) as guided:
        expected = [[guided(step, tile) for step in range(5)] for tile in tiles]
    with denoiser.sampling(5) as guided:
        for step in range(5):
            assert all(torch.equal(guided(step, tile), expected[i][step]) for i, tile in enumerate(tiles))


@torch.no_grad()
def test_blocks_without_a_residual_require_a_passthrough():
    class ExternalResidualModel(nn.ModuleDict):
        def forward(self, x, skipped=()):
            for i, block in enumerate(self.blocks):
                x = x if i in skipped else x + block(x)
            return x

    model, x = ExternalResidualModel({"blocks": nn.ModuleList(nn.Linear(64, 64) for _ in range(5))}), make_noise(2, 64)
    with s2fast.Denoiser(model).sampling(1) as guided, pytest.raises(s2fast.UnsupportedError, match="returns zeros"):
        guided(0, (x,))
    with s2fast.Denoiser(model, "blocks", torch.zeros_like, pool=[(2,)]).sampling(1) as guided:
        assert compute_max_relative_error(guided(0, (x,)), 1.25 * model(x) - 0.25 * model(x, [2])) < 1e-5


def test_invalid_arguments_are_named_in_the_error():
    model, x, labels = build_model_and_inputs(SiT)
    for arguments, cause in (({"blocks": "layers"}, "such as.*blocks"), ({"backend": "fused"}, "no option backend")):
        with pytest.raises(s2fast.OptionError, match=cause):
            s2fast.Denoiser(model, **arguments)
    cond = x, x[:, 0, 0], labels
    with s2fast.Denoiser(model).sampling(2) as guided:
        for arguments, cause in (((2, cond), "0 to 1"), ((0, cond, None, 3.0), "unconditional"), ((0, x), "tuple")):
            with pytest.raises(s2fast.OptionError, match=cause):
                guided(*arguments)


def test_combine_matches_the_equation_eagerly_compiled_and_under_autograd(device):
    cond, uncond, sub = make_noise(3, 2, 40).to(device)

    def combine_with_scale(scale):
        return s2fast.combine(cond, uncond, sub, scale, 0.25)

    compiled = torch.compile(combine_with_scale, fullgraph=True, backend="aot_eager" if device == "cpu" else "inductor")
    for scale in (4.0, 2.5, 1.5):
        expected = uncond + scale * (cond - uncond) - 0.25 * (sub - cond)
        assert compute_max_relative_error(combine_with_scale(scale), expected) < 1e-6
        assert compute_max_relative_error(compiled(scale), expected) < 1e-6
    sub.requires_grad_()
    assert (torch.autograd.grad(combine_with_scale(4.0).sum(), sub)[0] == -0.25).all()
    with pytest.raises(s2fast.OptionError, match=r"one shape.*uncond is \(1, 40\)"):
        s2fast.combine(cond, uncond[:1], [sub], 1, 1)
    with pytest.raises(s2fast.OptionError, match="subs must have at least one"):
        s2fast.combine(cond, uncond, [], 1, 1)


def test_call_is_logged_serializable_and_visible_to_the_profiler(caplog):
    case = make_case("sd3", steps=1).compile(pool=[(3, 4)])
    with caplog.at_level(logging.DEBUG, "s2fast"), torch.profiler.profile() as trace:
        case()
    assert "1 steps in" in caplog.text and "CUDA graphs are off" in caplog.text
    assert {"s2fast: full network", "s2fast: sub-network"} <= {event.name for event in trace.events()}
    assert case.run.to_dict().items() >= {"masks": [[[3, 4]]], "overhead": 0.25, "backend": "fused"}.items()
