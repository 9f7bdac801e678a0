"""A snapshot detects every change that affects fusing or a graph, and an unchanged model is not examined again."""

import copy
import gc
import sys
import sysconfig
import weakref
from collections import Counter

import numpy as np
import pytest
import torch
from diffusers.hooks import HookRegistry, ModelHook
from diffusers.models import attention, attention_dispatch
from diffusers.models.attention_processor import JointAttnProcessor2_0
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import s2fast
from s2fast.blocks.optimizer import BlockOptimizer
from s2fast.runtime import snapshot as snapshots
from s2fast.runtime import step_caches
from s2fast.runtime.cuda_graphs import guards
from s2fast.runtime.snapshot import ModelSnapshot
from s2fast.utils import patching
from s2fast.utils.dict_watcher import get_dict_watcher
from s2fast.utils.intercept import intercept_calls
from tests.support.oracle import assert_matches_reference, compute_max_relative_error, run_reference_loop
from tests.support.tiny import add_lora, make_case


def create_snapshot(model):
    snapshot = ModelSnapshot(model)
    snapshot.track_addresses()
    return snapshot


def get_layer(model):
    return model.transformer_blocks[1].attn.to_q


def set_weight_data(model, transform):
    weight = get_layer(model).weight
    weight.requires_grad_(False).data = transform(weight.data)


def move_first_entry_to_end(entries):
    key = next(iter(entries))
    entries[key] = entries.pop(key)


def rename_last_entry(entries):
    entries["renamed"] = entries.popitem()[1]


class LinearSubclass(nn.Linear):
    pass


# Each takes the model and pytest's monkeypatch.
CHANGES = {
    "forward hook": lambda model, _: get_layer(model).register_forward_hook(print),
    "pre-hook": lambda model, _: model.register_forward_pre_hook(print),
    "global hook": lambda _, patch: patch.setitem(nn.modules.module._global_forward_hooks, -1, print),
    "diffusers hook": lambda model, _: model._diffusers_hook.hooks.update(new=ModelHook()),
    "processor": lambda model, _: model.set_attn_processor(JointAttnProcessor2_0()),
    "processor attribute": lambda model, _: setattr(model.transformer_blocks[0].attn.processor, "scale", 2),
    "processor class": lambda _, patch: patch.setattr(JointAttnProcessor2_0, "__call__", print),
    "module": lambda model, _: setattr(model.transformer_blocks[1].attn, "to_q", nn.Linear(32, 32)),
    "added child": lambda model, _: get_layer(model).add_module("child", nn.Identity()),
    "module order": lambda model, _: move_first_entry_to_end(model.transformer_blocks._modules),
    "module class": lambda model, _: setattr(get_layer(model), "__class__", LinearSubclass),
    "attribute dictionary": lambda model, _: setattr(get_layer(model), "__dict__", vars(nn.Linear(32, 32))),
    "renamed attribute": lambda model, _: rename_last_entry(vars(get_layer(model))),
    "instance forward": lambda model, _: setattr(get_layer(model), "forward", print),
    "class forward": lambda _, patch: patch.setattr(nn.Linear, "forward", print),
    "base class method": lambda _, patch: patch.setattr(nn.Module, "extra_repr", print),
    "library global": lambda _, patch: patch.setattr(attention, "_chunked_feed_forward", print),
    "attention backend": lambda _, patch: patch.setattr(
        attention_dispatch._AttentionBackendRegistry, "_active_backend", "sage"
    ),
    "compile": lambda model, _: setattr(get_layer(model), "_compiled_call_impl", print),
    "training mode": lambda model, _: get_layer(model).train(),
    "eps": lambda model, _: setattr(model.transformer_blocks[1].norm2, "eps", 0.5),
    "scalar to equal tensor": lambda model, _: setattr(get_layer(model), "in_features", torch.tensor(32)),
    "scalar to array": lambda model, _: setattr(get_layer(model), "in_features", np.full(2, 32)),
    "nested list": lambda model, _: model.settings["sizes"].append(3),
    "equal tensor attribute": lambda model, _: setattr(model, "gain", model.gain.clone()),
    "tensor attribute data": lambda model, _: setattr(model.gain, "data", model.gain.clone()),
    "parameter": lambda model, _: setattr(get_layer(model), "weight", nn.Parameter(get_layer(model).weight.clone())),
    "removed bias": lambda model, _: setattr(get_layer(model), "bias", None),
    "added buffer": lambda model, _: get_layer(model).register_buffer("extra", torch.ones(1)),
    "updated empty dictionary": lambda model, _: get_layer(model)._buffers.update({"extra": torch.ones(1)}),
    "buffer": lambda model, _: setattr(model.pos_embed, "pos_embed", model.pos_embed.pos_embed.clone()),
    "data address": lambda model, _: set_weight_data(model, torch.clone),
    "data strides": lambda model, _: set_weight_data(model, torch.t),
    "data shape": lambda model, _: set_weight_data(model, lambda x: x[:8]),
    "data dtype": lambda model, _: set_weight_data(model, lambda x: x.view(torch.int32)),
    "device": lambda model, _: get_layer(model).to("meta"),
}


@pytest.fixture(params=["dynamo", "python"])
def comparison(request, monkeypatch):
    """With Dynamo's dictionary watcher and tensor guards, and as on a release that lacks them."""
    if request.param == "python":
        monkeypatch.setattr(patching, "get_dict_watcher", lambda: None)
        monkeypatch.setattr(snapshots, "get_missing_api_reason", lambda _: "removed")


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_is_detected(change, comparison, monkeypatch):
    model = make_case("sd3", depth=3).model.eval().requires_grad_(False)
    model.settings, model.gain = {"sizes": [1, 2]}, torch.ones(1)
    HookRegistry.check_if_exists_or_initialize(model)
    snapshot = create_snapshot(model)
    assert snapshot.is_current() and snapshot.is_current()
    CHANGES[change](model, monkeypatch)
    with intercept_calls([model], print):
        assert not snapshot.is_current()
    assert not snapshot.is_current()


def test_a_write_to_a_container_that_replaced_an_equal_container_is_detected(comparison):
    model = nn.Linear(2, 2)
    for name in ("options", "_forward_hooks", "_parameters"):
        model.options, cache = {"gain": 1}, snapshots.SnapshotCache()
        cache.get_current(model)
        vars(model)[name] = copy.copy(vars(model)[name])
        snapshot = cache.get_current(model)
        vars(model)[name]["added"] = None
        assert not snapshot.is_current()


def test_an_unchanged_model_needs_no_comparison_of_its_dictionaries_or_layouts(monkeypatch):
    snapshot = ModelSnapshot(model := make_case("sd3", depth=3).model)
    assert snapshot.is_current()
    monkeypatch.delattr(snapshots, "_get_layout")
    monkeypatch.delattr(snapshots, "get_patched_ids")
    with intercept_calls(model.transformer_blocks, print), intercept_calls([model, get_layer(model)], print):
        assert snapshot.is_current()
    assert snapshot.is_current()


def test_a_change_inside_a_torchao_weight_is_detected():
    quantization = pytest.importorskip("torchao.quantization")
    quantization.quantize_(model := nn.Sequential(nn.Linear(32, 32)), quantization.Int8WeightOnlyConfig())
    for change in (
        lambda weight: setattr(weight, "scale", weight.scale.clone()),
        lambda weight: setattr(weight, "block_size", [2, 32]),
        lambda weight: weight.block_size.reverse(),
        lambda weight: setattr(weight, "act_pre_scale", torch.ones(32)),
        lambda weight: setattr(weight.qdata, "data", weight.qdata.clone()),
        lambda weight: setattr(model[0], "weight", nn.Parameter(weight.clone(), requires_grad=False)),
        lambda _: model.to("meta"),
    ):
        snapshot = create_snapshot(model)
        assert snapshot.is_current()
        change(model[0].weight)
        assert not snapshot.is_current()


def test_tensor_contents_grad_mode_tied_weights_and_s2fast_patches_are_not_changes():
    model = make_case("sd3", depth=3).model
    model.transformer_blocks[0].attn.to_q.weight = get_layer(model).weight
    with intercept_calls([model], print):
        snapshot = ModelSnapshot(model)
    get_layer(model).weight.data.neg_()
    with intercept_calls([get_layer(model)], print), torch.inference_mode():
        assert snapshot.is_current()
    assert snapshot.is_current()


def test_a_write_during_the_creation_of_a_snapshot_is_detected(monkeypatch):
    model = nn.LayerNorm(2)
    monkeypatch.setattr(ModelSnapshot, "_add_code", lambda *_: setattr(model, "eps", 2))
    assert not ModelSnapshot(model).is_current()


def test_dictionaries_are_not_watched_without_the_gil(monkeypatch):
    monkeypatch.setitem(sysconfig.get_config_vars(), "Py_GIL_DISABLED", 1)
    assert get_dict_watcher.__wrapped__() is None


def test_a_new_version_frees_the_values_of_earlier_versions():
    snapshot = ModelSnapshot(model := nn.LayerNorm(2))
    unversioned = weakref.ref(snapshot.memoize("unversioned", nn.Identity))
    versioned = weakref.ref(snapshot.memoize("first", nn.Identity, version=0))
    snapshot.memoize("second", lambda: model.eps, version=1)
    assert versioned() is None and unversioned() is not None


def test_a_value_computed_after_a_change_is_not_memoized():
    snapshot = ModelSnapshot(model := nn.LayerNorm(2, eps=1))
    model.eps = 2
    assert snapshot.memoize("eps", lambda: model.eps) == 2
    model.eps = 1
    assert snapshot.is_current() and snapshot.memoize("eps", lambda: model.eps) == 1


EDITS = {
    "attribute": lambda layer, value: setattr(layer, "gain", value),
    "container": lambda layer, value: layer.options["gain"].__setitem__(0, value),
    "training": lambda layer, value: layer.train(value > 0),
    "bias": lambda layer, value: setattr(layer, "bias", None if value else layer.weight),
    "strides": lambda layer, value: setattr(layer.weight, "data", layer.weight.data.transpose(0, value % 2)),
}


@given(st.lists(st.tuples(st.sampled_from(sorted(EDITS)), st.integers(0, 1), st.integers(0, 2)), max_size=4))
def test_a_snapshot_is_current_exactly_when_the_graph_state_is_equal(edits):
    model = nn.Sequential(nn.Linear(2, 2, bias=False), nn.Linear(2, 2, bias=False)).eval()
    for layer in model:
        layer.gain, layer.options = 0, {"gain": [0]}
    snapshot, state = create_snapshot(model), guards.compute_model_state(model, torch.device("cpu"))
    for name, index, value in edits:
        EDITS[name](model[index], value)
        assert snapshot.is_current() == (guards.compute_model_state(model, torch.device("cpu")) == state)


@pytest.fixture
def traversal_counts(monkeypatch):
    """Counts the calls of the functions that visit every module. A full garbage collection would repeat them."""
    counts = Counter()
    for owner, name in (
        (BlockOptimizer, "build_overrides"),
        (guards, "compute_model_state"),
        (step_caches, "_find_cache_names"),
        (ModelSnapshot, "__init__"),
    ):

        def count_call(*args, name=name, function=getattr(owner, name)):  # noqa: B008
            counts[name] += 1
            return function(*args)

        monkeypatch.setattr(owner, name, count_call)
    gc.disable()
    yield counts
    gc.enable()


@pytest.mark.parametrize("name", ["sd3", "wan2.2"])
@pytest.mark.parametrize("is_subclass", [False, True])
def test_an_unchanged_model_is_not_traversed_again(device_config, traversal_counts, name, is_subclass):
    case = make_case(name, device_config.device, depth=4, steps=3)
    if is_subclass:
        case.pipe.__class__ = type("Subclass", (type(case.pipe),), {})
    case.compile(pool=[(1,)])
    for _ in range(2):
        expected, expected_run = case(), case.run
    assert traversal_counts["build_overrides"]
    traversal_counts.clear()
    assert torch.equal(case(callback_on_step_end=lambda *_: {}), expected)
    assert not traversal_counts
    assert (case.run.backend, case.run.cuda_graphs) == ("fused", device_config.graphs)
    assert (case.run.attention, case.run.notes) == (expected_run.attention, expected_run.notes)


def test_a_denoiser_does_not_traverse_an_unchanged_model_again(graph_config, traversal_counts):
    case = make_case("wan2.1", graph_config.device, depth=4)
    denoiser = s2fast.Denoiser(case.model, cuda_graphs=True, pool=[(1,)])
    inputs = torch.ones(1, 4, 1, 4, 4).to(graph_config.device), torch.ones(1).to(graph_config.device)
    for _ in range(2):
        traversal_counts.clear()
        with denoiser.sampling(steps=4) as guided:
            for step in range(4):
                guided(step, (*inputs, case.arguments["prompt_embeds"]))
    assert guided.run.cuda_graphs and not traversal_counts


STEP_CHANGES = {
    "hook": lambda case, _: get_layer(case.model).register_forward_hook(lambda _, __, output: -3 * output),
    "data": lambda case, _: set_weight_data(case.model, lambda x: -3 * x),
    "strides": lambda case, _: set_weight_data(case.model, torch.t),
    "eps": lambda case, _: setattr(case.model.transformer_blocks[1].norm2, "eps", 2.0),
    "class": lambda _, patch: patch.setattr(nn.SiLU, "forward", lambda self, x: x.tanh()),
    "lora": lambda case, _: add_lora(case),
}


@pytest.mark.parametrize("change", STEP_CHANGES)
def test_a_change_in_a_callback_applies_at_the_next_step(device_config, change, monkeypatch):
    case, reference = (make_case("sd3", device_config.device, depth=4, steps=2) for _ in range(2))
    unchanged = case.compile(pool=[(2,)])()

    def apply_change(target, step):
        if step == 0:
            STEP_CHANGES[change](target, monkeypatch)
        return {}

    result = case(callback_on_step_end=lambda _, step, *__: apply_change(case, step))
    if change == "class":
        monkeypatch.undo()
    expected = run_reference_loop(reference, case.run.masks, on_step_end=lambda step, _: apply_change(reference, step))
    assert compute_max_relative_error(result, expected) < 1e-5 < compute_max_relative_error(result, unchanged)


def test_a_change_that_the_pipeline_makes_before_its_loop_is_detected(device_config):
    case = make_case("sd3", device_config.device, depth=4, steps=1).compile(pool=[(2,)])
    unchanged, prepare_latents = assert_matches_reference(case), case.pipe.prepare_latents
    case()

    def change_and_prepare(*args):
        case.model.transformer_blocks[1].norm2.register_forward_hook(lambda _, __, output: -output)
        return prepare_latents(*args)

    case.pipe.prepare_latents = change_and_prepare
    assert compute_max_relative_error(assert_matches_reference(case), unchanged) > 1e-4


def test_a_dropped_model_and_a_replaced_weight_are_freed_without_a_collection(device_config, traversal_counts):
    case = make_case("sd3", device_config.device, depth=4, steps=1).compile(pool=[(2,)])
    case()
    gc.collect()  # frees the cycles that the first call's imports leave
    case()
    weight = weakref.ref(get_layer(case.model).weight)
    get_layer(case.model).weight = nn.Parameter(weight().detach().clone())
    assert weight() is None
    case()
    layer, case.pipe.transformer = weakref.ref(get_layer(case.model)), None
    assert layer() is None


def test_moving_a_torchao_model_frees_its_weights_without_a_collection(traversal_counts):
    """Model offloading moves a transformer to make room for the VAE or for the other expert."""
    quantization = pytest.importorskip("torchao.quantization")
    case = make_case("sd3", depth=4, steps=1)
    quantization.quantize_(case.model.transformer_blocks, quantization.Int8WeightOnlyConfig())
    case.compile(pool=[(2,)])()
    gc.collect()
    case()
    storage = weakref.ref(get_layer(case.model).weight.qdata.untyped_storage())
    case.model.to("meta")
    assert storage() is None


def test_a_dropped_model_in_a_reference_cycle_is_freed_by_a_collection():
    case = make_case("sd3", depth=4, steps=1).compile(pool=[(2,)])
    get_layer(case.model).register_forward_hook(lambda *_, model=case.model: None)
    case()
    model, case.pipe.transformer = weakref.ref(case.model), None
    gc.collect()
    assert model() is None


def test_the_python_calls_of_a_check_do_not_grow_with_the_model():
    def count_calls(depth):
        snapshot, events = ModelSnapshot(model := make_case("sd3", depth=depth).model), Counter()
        assert snapshot.is_current()
        sys.setprofile(lambda _, event, __: events.update([event]))
        try:
            assert snapshot.is_current() and model is not None
        finally:
            sys.setprofile(None)
        return events["call"]

    assert count_calls(3) == count_calls(4)
