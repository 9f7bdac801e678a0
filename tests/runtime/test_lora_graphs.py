"""LoRAs that change for each request: scales are graph inputs, and graphs are kept for each set of adapters."""

import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from diffusers.utils import scale_lora_layers, unscale_lora_layers
from hypothesis import given
from hypothesis import strategies as st
from peft import LoKrConfig, LoraConfig, inject_adapter_in_model
from torch import nn

import s2fast
from s2fast.runtime.cuda_graphs import cache, guards, policy
from s2fast.runtime.cuda_graphs.capture import CUDAGraphCapturer
from s2fast.runtime.cuda_graphs.lora import DeviceScale
from s2fast.runtime.cuda_graphs.policy import CAPTURE_COST, CaptureBudget
from tests.support.oracle import assert_matches_reference, compute_max_relative_error
from tests.support.tiny import add_lora, make_case

pytestmark = pytest.mark.filterwarnings("ignore:Already found a `peft_config`")

OPTIONS = {"pool": [(2,)], "interval": (0, 1)}  # one graph for each transformer call


class CasePair:
    """Equal pipelines, one with graphs and one without."""

    def __init__(self, device, name="sd3", dtype=torch.float32, **options):
        self.graphed, self.eager = (
            make_case(name, device, dtype, depth=6 if name == "flux" else 4, steps=2).compile(**OPTIONS | extra)
            for extra in (options, {"cuda_graphs": False})
        )
        self.argument_name = "joint_attention_kwargs" if name in ("sd3", "flux") else "attention_kwargs"
        self.result = None

    def apply_change(self, change):
        for case in (self.graphed, self.eager):
            with torch.random.fork_rng([]):
                torch.manual_seed(0)
                change(case)

    def set_adapters(self, *args):
        self.apply_change(lambda case: case.model.set_adapters(*args))

    def count_captures(self, scale=None, has_graphs=True):
        """Call both pipelines, and assert that their results are bit-identical and differ from the previous ones."""
        arguments = {} if scale is None else {self.argument_name: {"scale": scale}}
        previous, self.result = self.result, self.graphed(**arguments)
        assert torch.equal(self.result, self.eager(**arguments))
        assert previous is None or not torch.equal(self.result, previous)
        assert self.graphed.run.cuda_graphs == has_graphs, self.graphed.run.notes
        return self.graphed.run.captures


@pytest.mark.parametrize(
    ("name", "dtype"),
    [("sd3", torch.bfloat16), ("wan2.1", torch.float32), ("qwen", torch.float16), ("ltx", torch.float32)],
)
def test_a_new_scale_captures_nothing(graph_config, name, dtype):
    pair = CasePair(graph_config.device, name, dtype, cuda_graphs=True if name == "qwen" else "auto")
    pair.apply_change(add_lora)
    assert pair.count_captures()
    assert pair.count_captures(scale=0.37) == 0
    pair.set_adapters("style", 1.7)
    assert pair.count_captures() == 0
    assert pair.count_captures(scale=-1) == 0
    assert pair.count_captures(scale=0) == 0
    assert pair.count_captures() == 0  # diffusers has reset the adapter's weight to 1


def test_scales_for_each_adapter_and_layer_apply(graph_config):
    pair = CasePair(graph_config.device)
    pair.apply_change(lambda case: (add_lora(case), add_lora(case, "character")))
    pair.set_adapters(["style", "character"], [0.2, 0.9])
    assert pair.count_captures(scale=0.6) == 1
    pair.set_adapters(["style", "character"], [0.9, 0.2])
    assert pair.count_captures(scale=0.6) == 0
    pair.apply_change(lambda case: case.model.transformer_blocks[1].attn.to_v.set_scale("character", 5.0))
    assert pair.count_captures(scale=0.6) == 0
    assert_matches_reference(pair.graphed, joint_attention_kwargs={"scale": 0.3})


def test_a_scale_that_a_callback_sets_captures_nothing(graph_config):
    def set_scale(pipe, step, *_):
        pipe.transformer.set_adapters("style", 0.5 - step)
        return {}

    pair = CasePair(graph_config.device)
    pair.apply_change(add_lora)
    pair.count_captures()
    pair.apply_change(lambda case: case.arguments.update(callback_on_step_end=set_scale))
    assert pair.count_captures() == 0


def test_a_known_set_of_adapters_captures_nothing(graph_config):
    pair = CasePair(graph_config.device)
    assert pair.count_captures() == 1
    for name in ("style", "character"):
        pair.apply_change(lambda case, name=name: add_lora(case, name))
        assert pair.count_captures() == 1
    for adapters, capture_count in (("style", 0), (["style", "character"], 1), (["character"], 0)):
        pair.set_adapters(adapters)
        assert pair.count_captures() == capture_count
    for method, capture_count in (("disable_lora", 1), ("enable_lora", 0), ("unload_lora", 0)):
        pair.apply_change(lambda case, method=method: getattr(case.model, method)())
        assert pair.count_captures() == capture_count


def test_an_adapter_that_is_replaced_while_inactive_is_captured_again(graph_config):
    pair, old_weights = CasePair(graph_config.device), []
    pair.apply_change(add_lora)
    pair.count_captures()
    pair.apply_change(lambda case: add_lora(case, "character"))
    pair.count_captures()

    def replace_weight(case):
        weight = case.model.transformer_blocks[1].attn.to_v.lora_B["style"].weight
        old_weights.append(weight.data)  # so that the address is not reused
        weight.data = -4 * weight.data

    pair.apply_change(replace_weight)
    pair.set_adapters("style")
    assert pair.count_captures() == 1


@pytest.mark.parametrize(
    ("config", "scale_capture_count"),
    [
        (LoraConfig(r=2, target_modules=["to_v", "pos_embed.proj"], init_lora_weights=False, use_dora=True), 0),
        (LoraConfig(r=2, target_modules=["to_v", "pos_embed.proj"], init_lora_weights=False, use_rslora=True), 0),
        (LoKrConfig(r=2, target_modules=["to_v"], init_weights=False), 1),
    ],
    ids=["dora", "convolution", "lokr"],
)
def test_other_adapter_types_follow_a_new_scale(graph_config, config, scale_capture_count):
    """The scale of a layer that may use it other than as a factor is part of the graph's key."""
    pair = CasePair(graph_config.device)
    pair.apply_change(lambda case: case.model.add_adapter(config, "style"))
    pair.apply_change(lambda case: case.model.eval())
    pair.count_captures()
    assert pair.count_captures(scale=0.5) == scale_capture_count
    pair.set_adapters("style", 3.0)
    assert pair.count_captures() == scale_capture_count


@pytest.mark.parametrize(
    ("config", "capture_count"),
    [
        (LoraConfig(r=2, target_modules=["to_v"], init_lora_weights=False), 0),
        (LoKrConfig(r=2, target_modules=["to_v"], init_weights=False), 1),
    ],
    ids=["lora", "lokr"],
)
def test_a_numpy_scale_applies(graph_config, config, capture_count):
    pair = CasePair(graph_config.device)
    pair.apply_change(lambda case: (case.model.add_adapter(config, "style"), case.model.eval()))
    pair.count_captures()
    for scale in np.float32([0.3, 0.7]):
        pair.set_adapters("style", scale)
        assert pair.count_captures() == capture_count


def test_a_cpu_tensor_scale_at_a_reused_address_is_another_set_of_adapters():
    add_lora(case := make_case("sd3", depth=4))
    scaling, scale, keys = case.model.transformer_blocks[1].attn.to_v.scaling, torch.zeros(()), set()
    for value in (0.3, 0.7):
        scaling["style"] = scale.fill_(value).detach()
        keys.add(guards.compute_model_state(case.model, scale.device).adapters)
    assert len(keys) == 2


def test_a_call_scale_on_hotswap_tensors_runs_without_graphs(graph_config):
    from peft.utils.hotswap import prepare_model_for_compiled_hotswap

    pair = CasePair(graph_config.device)
    pair.apply_change(lambda case: (add_lora(case), prepare_model_for_compiled_hotswap(case.model)))
    pair.count_captures()
    pair.count_captures(scale=0.5, has_graphs=False)
    assert any("enable_lora_hotswap" in note for note in pair.graphed.run.notes)
    pair.count_captures()


class CustomModel(nn.Module):
    """Selects a non-PEFT adapter by `active_adapter`, and scales PEFT's adapters by an argument."""

    def __init__(self):
        super().__init__()
        self.blocks = nn.Sequential(*(nn.Linear(8, 8) for _ in range(4)))
        self.adapters, self.active_adapter = nn.ModuleDict({name: nn.Linear(8, 8) for name in "ab"}), "a"

    def forward(self, x, lora_scale=1.0):
        scale_lora_layers(self, lora_scale)
        x = self.adapters[self.active_adapter](self.blocks(x))
        unscale_lora_layers(self, lora_scale)
        return x


def assert_graph_matches_model(denoiser, *arguments):
    with denoiser.sampling(steps=1, s2_scale=0) as guided:
        assert torch.equal(guided(0, arguments), denoiser.model(*arguments))
    assert guided.run.cuda_graphs


def test_a_custom_model_may_have_an_attribute_named_active_adapter(graph_config):
    denoiser = s2fast.Denoiser(CustomModel().to(graph_config.device), cuda_graphs=True)
    for name in "ab":
        denoiser.model.active_adapter = name
        assert_graph_matches_model(denoiser, torch.ones(2, 8, device=graph_config.device))


def test_a_custom_model_may_take_its_lora_scale_from_any_argument(graph_config):
    config = LoraConfig(r=2, target_modules=["blocks.1"], init_lora_weights=False)
    denoiser = s2fast.Denoiser(inject_adapter_in_model(config, CustomModel()).to(graph_config.device), cuda_graphs=True)
    for scale in (0.5, 2.0):
        assert_graph_matches_model(denoiser, torch.ones(2, 8, device=graph_config.device), scale)


def test_disabling_a_fused_adapter_unfuses_it_every_time(graph_config):
    case = make_case("sd3", graph_config.device, depth=4, steps=1).compile(**OPTIONS)
    expected = case()
    add_lora(case)
    for _ in range(2):
        case.model.enable_lora()
        case.model.fuse_lora()
        case.model.disable_lora()
        assert compute_max_relative_error(case(), expected) < 1e-5 and case.run.cuda_graphs


def test_the_least_recently_used_set_of_adapters_is_evicted(graph_config, monkeypatch):
    monkeypatch.setattr(cache, "MAX_ADAPTER_SETS", 2)
    pair = CasePair(graph_config.device)
    pair.apply_change(lambda case: [add_lora(case, name) for name in ("a", "bb", "ccc")])
    capture_counts = []
    for name in ("a", "bb", "a", "ccc", "a", "bb"):
        pair.set_adapters(name)
        capture_counts.append(pair.count_captures())
    assert capture_counts == [1, 1, 0, 1, 0, 1]
    assert len(pair.graphed.pipe._s2fast.runtime_state.graphs.adapter_sets) == 2


def test_auto_stops_capturing_for_single_use_adapters_and_resumes_for_a_recurring_adapter(graph_config, monkeypatch):
    monkeypatch.setattr(policy, "FREE_CAPTURE_COUNT", 2)
    monkeypatch.setattr(policy, "CAPTURE_COST", 4)
    pair, capture_counts = CasePair(graph_config.device), []
    for length in range(1, 5):
        pair.apply_change(lambda case, length=length: add_lora(case, "x" * length))
        capture_counts.append(pair.count_captures(has_graphs=length <= 2))
    assert capture_counts == [1, 1, 0, 0]
    assert any("defers new captures" in note for note in pair.graphed.run.notes)
    assert [pair.count_captures(scale) for scale in (0.5, 0.7)] == [1, 0]
    pair.set_adapters("xxx")
    s2fast.warmup(pair.graphed.pipe, **pair.graphed.arguments)
    assert pair.count_captures() == 0


def test_another_thread_sees_the_python_scales_during_a_capture(simulated_cuda, monkeypatch):
    case, results = make_case("sd3", depth=4, steps=1).compile(**OPTIONS), []
    add_lora(case)
    layer = case.model.transformer_blocks[1].attn.to_v
    x = torch.ones(1, 32)
    capture_graph = CUDAGraphCapturer.capture_graph

    def capture_with_concurrent_call(self, function):
        with ThreadPoolExecutor(1) as threads:
            results.append(threads.submit(layer, x).result())
        return capture_graph(self, function)

    monkeypatch.setattr(CUDAGraphCapturer, "capture_graph", capture_with_concurrent_call)
    assert_matches_reference(case)
    assert len(results) == 1 and torch.equal(results[0], layer(x))


def test_an_unloaded_adapter_is_freed(graph_config):
    case = make_case("sd3", graph_config.device, depth=4, steps=1).compile(**OPTIONS)
    add_lora(case)
    case()
    weight = weakref.ref(case.model.transformer_blocks[1].attn.to_v.lora_B["style"].weight)
    case.model.unload_lora()
    gc.collect()
    assert weight() is None


@given(st.lists(st.tuples(st.integers(0, 5), st.integers(1, 40)), max_size=30), st.integers(0, 20))
def test_captures_cost_no_more_than_the_savings_and_the_allowance(requests, allowance):
    """A request runs one graph several times. Key 0 represents a graph that no other request has."""
    budget, captured, net_saving, max_missed = CaptureBudget(), set(), 0, 0
    budget.balance = allowance
    for index, (key, run_count) in enumerate(requests):
        key = key or -index - 1
        for _ in range(run_count):
            missed = budget.missed_replay_counts[key]
            if key in captured:
                budget.record_replay()
                net_saving += 1
            elif budget.request_capture(key):
                budget.record_captures(1)
                captured.add(key)
                net_saving, max_missed = net_saving - CAPTURE_COST, max(max_missed, missed)
            assert net_saving >= -allowance - max_missed


@given(st.integers(1, 30))
def test_new_graphs_stop_being_captured_unless_replays_cover_the_cost(run_count):
    budget, is_captured = CaptureBudget(), False
    for key in range(policy.FREE_CAPTURE_COUNT * CAPTURE_COST + 50):
        is_captured = False
        for _ in range(run_count):
            if is_captured:
                budget.record_replay()
            elif is_captured := budget.request_capture(key):
                budget.record_captures(1)
    assert is_captured == (run_count > CAPTURE_COST)


@given(st.floats(-8, 8), st.sampled_from([torch.float32, torch.float16, torch.bfloat16]))
def test_a_device_scale_gives_the_product_of_a_python_float(device, scale, dtype):
    x = torch.randn(3, 67, generator=torch.Generator().manual_seed(0)).to(device, dtype)
    device_scale = DeviceScale(torch.tensor([scale], dtype=torch.float32, device=device))
    assert torch.equal(x * device_scale, x * scale) and torch.equal(device_scale * x, scale * x)
