"""A patch of any function that a fast path bypasses applies as in stock. After its removal, the fast path returns."""

import contextlib
import copy
import functools
import gc
import sys
import weakref
from types import FunctionType
from unittest import mock

import pytest
import torch
from accelerate import cpu_offload
from diffusers.models import attention_dispatch
from diffusers.models.transformers import transformer_wan, transformer_z_image
from hypothesis import given, settings
from hypothesis import strategies as st
from peft import LoraConfig, inject_adapter_in_model
from torch import nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

import s2fast
from s2fast.blocks import inductor, optimizer
from s2fast.options import Options
from s2fast.runtime.snapshot import SnapshotCache
from s2fast.utils.intercept import override_forwards
from s2fast.utils.module_inspection import merge_code_dependencies
from tests.blocks.tiny_models import (
    MODEL_FACTORIES,
    build_overrides,
    find_blocks,
    prepare_model,
    record_first_block_call,
    record_model_block_calls,
    run_model,
)
from tests.support.oracle import assert_matches_reference, compute_max_relative_error, run_reference_loop
from tests.support.third_party_quantizers import quantize_with_torchao
from tests.support.tiny import add_lora, make_case

BACKENDS = attention_dispatch._AttentionBackendRegistry._backends
NATIVE = attention_dispatch.AttentionBackendName.NATIVE
# These modules only look up attributes and run hooks.
IGNORED_MODULE_NAMES = ("torch.nn.modules.module", "torch.nn.modules.container")
SELF_CHECK_RESULTS = {}  # shared, so that a self-check cannot detect a patch for the test


def halve_tensors(output):
    return tree_map_only(torch.Tensor, lambda x: x / 2 if x.is_floating_point() else x, output)


def make_halving_patch(original, calls=None):
    def halve_output(*args, **kwargs):
        if calls is not None:
            calls.append(None)
        return halve_tensors(original(*args, **kwargs))

    return halve_output


def get_function(owner, name):
    return owner[name] if owner is BACKENDS else getattr(owner, name)


def set_function(monkeypatch, owner, name, function):
    (monkeypatch.setitem if owner is BACKENDS else monkeypatch.setattr)(owner, name, function)


def find_patch_targets(frame, event, builtin):
    """Yield each `(owner, name)` through which the call of a profiler event was looked up."""
    if event == "c_call" and getattr(functional, builtin.__name__, None) is builtin:
        yield functional, builtin.__name__
    module_name, code = frame.f_globals["__name__"], frame.f_code
    if event != "call" or not module_name.startswith(("diffusers.", "torch.nn.")):
        return
    class_name, _, name = code.co_qualname.rpartition(".")
    if module_name in IGNORED_MODULE_NAMES or (name.startswith("__") and name != "__call__"):
        return
    module, caller = sys.modules[module_name], sys.modules[frame.f_back.f_globals["__name__"]]
    if code is BACKENDS[NATIVE].__code__:
        yield BACKENDS, NATIVE
    elif class_name and class_name in vars(module):
        yield vars(module)[class_name], name
    elif not class_name:
        yield caller if name in vars(caller) else module, name


@functools.cache
@torch.no_grad()
def prepare_family(name):
    """Return the model, its inputs, and the patch targets that a profiler finds in its stock blocks."""
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        model, inputs = prepare_model(MODEL_FACTORIES[name])
    targets = {}

    def record_targets(*event):
        targets.update(((id(owner), key), (owner, key)) for owner, key in find_patch_targets(*event))

    calls = {type(block): (block, call) for block, call in record_model_block_calls(model, inputs).items()}
    for block, (args, kwargs) in calls.values():
        sys.setprofile(record_targets)
        try:
            block(*args, **kwargs)
        finally:
            sys.setprofile(None)
    return model, inputs, list(targets.values())


@pytest.mark.parametrize("name", MODEL_FACTORIES)
def test_every_function_that_a_stock_block_runs_is_a_dependency(name):
    model, _, targets = prepare_family(name)
    dependencies = merge_code_dependencies(x for block in find_blocks(model) for x in block.modules())
    binding_keys = {
        (id(x.dictionary if x.dictionary is BACKENDS else x.namespace), x.key) for x in dependencies.bindings
    }
    assert len(targets) > 8
    assert [(owner, key) for owner, key in targets if (id(owner), key) not in binding_keys] == []
    assert merge_code_dependencies(model.modules()).describe_patch() is None


@torch.no_grad()
def test_every_fused_block_class_stays_fused_with_peft_accelerate_and_torchao():
    blocks = {type(block): block for name in MODEL_FACTORIES for block in find_blocks(prepare_family(name)[0])}
    for block in map(copy.deepcopy, blocks.values()):
        paths = [path for path, module in block.named_modules() if type(module) is nn.Linear]
        inject_adapter_in_model(LoraConfig(r=2, target_modules=paths[-1]), block)
        quantize_with_torchao(block.get_submodule(paths[-1]).base_layer, "Int8WeightOnlyConfig")
        cpu_offload(block.get_submodule(paths[0]), "cpu")
        assert block in build_overrides(nn.Sequential(block), "fused")


@settings(max_examples=12)
@given(st.sampled_from(list(MODEL_FACTORIES)), st.integers(0, 99), st.booleans(), st.booleans())
@torch.no_grad()
def test_a_random_patch_of_a_random_family_applies_as_in_stock(name, target_index, uses_wraps, is_wide):
    model, inputs, targets = prepare_family(name)
    (owner, key), snapshots, calls = targets[target_index % len(targets)], SnapshotCache(), []

    def run_optimized():
        def build_with_run():
            run = s2fast.Run(0, 0)
            return build_overrides(model, "auto", run, SELF_CHECK_RESULTS), run

        overrides, run = snapshots.get_current(model).memoize("overrides", build_with_run)
        with override_forwards(overrides):
            return run_model(model, inputs), run

    original_output, original_run = run_optimized()
    assert original_run.backend == "fused"
    with pytest.MonkeyPatch.context() as monkeypatch:
        if is_wide:  # stock blocks then have replacements for their norms, activations and rotary functions
            monkeypatch.setattr(optimizer, "MAX_SMALL_WEIGHT_NUMEL", 0)
        patch = make_halving_patch(original := get_function(owner, key), calls)
        patch = functools.wraps(original)(patch) if uses_wraps else patch
        is_static = isinstance(owner, type) and not isinstance(vars(owner)[key], FunctionType)
        set_function(monkeypatch, owner, key, staticmethod(patch) if is_static else patch)
        expected, expected_call_count = run_model(model, inputs), len(calls)
        actual, run = run_optimized()
    assert len(calls) == 2 * expected_call_count > 0
    assert compute_max_relative_error(actual, expected) < 1e-5
    assert any("is patched" in note for note in run.notes)
    output, run = run_optimized()
    assert torch.equal(output, original_output)
    assert (run.backend, run.notes) == ("fused", original_run.notes)


def apply_windowed_attention(query, key, value, attn_mask=None, **_):
    """Attend to the first 24 keys, which is dense attention on the inputs of a self-check."""
    q, k, v = (x.transpose(1, 2) for x in (query, key[:, :24], value[:, :24]))
    return functional.scaled_dot_product_attention(q, k, v).transpose(1, 2)


def make_wan_case(device="cpu", **options):
    return make_case("wan2.1", device, depth=3, steps=2, size=(64, 64)).compile(pool=[(1,)], **options)


@pytest.mark.parametrize(
    ("owner", "name", "label"),
    [
        (transformer_wan, "dispatch_attention_fn", "transformer_wan.dispatch_attention_fn"),
        (BACKENDS, NATIVE, "'native'"),
    ],
    ids=["global", "registry"],
)
def test_windowed_attention_applies_from_its_installation_to_its_removal(device_config, owner, name, label):
    case, outputs = make_wan_case(device_config.device), []
    for _ in range(2):  # before the first call, then between calls
        with pytest.MonkeyPatch.context() as monkeypatch:
            set_function(monkeypatch, owner, name, apply_windowed_attention)
            windowed = case()
            assert compute_max_relative_error(windowed, run_reference_loop(case, case.run.masks)) < 1e-5
        assert (case.run.backend, case.run.cuda_graphs) == ("stock", False)
        assert any(f"{label} is patched" in note for note in case.run.notes)
        outputs.append(case())
        assert (case.run.backend, case.run.cuda_graphs) == ("fused", device_config.graphs)
    assert torch.equal(*outputs)
    assert compute_max_relative_error(windowed, outputs[0]) > 1e-4


@torch.no_grad()
def test_a_clamp_in_a_method_keeps_z_image_finite_in_fp16(monkeypatch):
    model, inputs = prepare_model(MODEL_FACTORIES["z-image"])
    block, arguments = record_first_block_call(model, inputs)
    arguments = tree_map_only(torch.Tensor, lambda x: x.half() if x.is_floating_point() else x, arguments)
    build_overrides(block.half(), "auto", self_check_results=(results := {}))[block](**arguments)
    for layer in (block.feed_forward.w1, block.feed_forward.w3):
        layer.weight.mul_(1000)
    assert not block(**arguments).isfinite().all()
    gate = transformer_z_image.FeedForward._forward_silu_gating
    monkeypatch.setattr(
        transformer_z_image.FeedForward, "_forward_silu_gating", lambda *args: gate(*args).clamp(-1e3, 1e3)
    )
    with override_forwards(build_overrides(block, "auto", self_check_results=results)):
        actual = block(**arguments)
    assert compute_max_relative_error(actual, block(**arguments)) < 1e-2


def test_a_patch_that_a_callback_installs_and_removes_applies_to_the_steps_between(device_config):
    case = make_wan_case(device_config.device)
    unpatched = case(num_inference_steps=3)

    def toggle_patch(step_index):
        monkeypatch.undo() if step_index else patch_attention(monkeypatch)
        return {}

    monkeypatch = pytest.MonkeyPatch()  # `undo` on the fixture would also remove the CUDA simulator
    actual = case(num_inference_steps=3, callback_on_step_end=lambda _, step_index, *__: toggle_patch(step_index))
    expected = run_reference_loop(
        case, case.run.masks, on_step_end=lambda step_index, _: toggle_patch(step_index), num_inference_steps=3
    )
    assert compute_max_relative_error(actual, expected) < 1e-5 < compute_max_relative_error(actual, unpatched)


def patch_attention(monkeypatch):
    monkeypatch.setattr(transformer_wan, "dispatch_attention_fn", apply_windowed_attention)


def test_a_patch_that_exists_only_during_the_forward_pass_applies():
    case, monkeypatch = make_wan_case(), pytest.MonkeyPatch()
    unpatched = case()
    case.model.register_forward_pre_hook(lambda *_: patch_attention(monkeypatch))
    case.model.register_forward_hook(lambda *_: monkeypatch.undo(), always_call=True)
    assert compute_max_relative_error(assert_matches_reference(case), unpatched) > 1e-4
    assert any("patched during the transformer's forward pass" in note for note in case.run.notes)
    with pytest.raises(s2fast.BackendError, match=r"backend='fused' .* patched during"):
        case.compile(backend="fused")()


@pytest.mark.parametrize(
    "options",
    [
        {"backend": "fused"},
        {"backend": "onnx"},
        {"attention": "cpu"},
        {"attention_density": 0.5},
        {"cuda_graphs": True},
    ],
    ids=str,
)
@pytest.mark.usefixtures("simulated_cuda")
def test_an_explicit_option_that_would_bypass_a_patch_raises(options, monkeypatch):
    if options.get("backend") == "onnx":
        pytest.importorskip("onnxruntime")
    patch_attention(monkeypatch)
    with pytest.raises(s2fast.BackendError, match=f"{next(iter(options))}=.*dispatch_attention_fn is patched"):
        make_wan_case(**options)()


def test_quantized_layers_do_not_bypass_a_patched_linear_function(monkeypatch):
    monkeypatch.setattr(functional, "linear", make_halving_patch(functional.linear))
    case = make_wan_case(quantization="auto")
    assert_matches_reference(case)
    assert "No layer is quantized: torch.nn.functional.linear is patched." in case.run.notes
    with pytest.raises(s2fast.BackendError, match=r"quantization='int8' .*functional.linear is patched"):
        case.compile(quantization="int8")()


@pytest.mark.usefixtures("clear_kernel_caches")
def test_a_patch_at_the_first_call_does_not_fail_the_self_check_of_a_kernel(monkeypatch):
    case = make_wan_case()
    with monkeypatch.context() as context:
        context.setattr(functional, "gelu", make_halving_patch(functional.gelu))
        assert_matches_reference(case)
    case()
    assert case.run.backend == "fused"


def test_a_patch_of_a_function_that_no_block_calls_keeps_every_fast_path(device_config, monkeypatch):
    for owner, name in ((functional, "interpolate"), (nn.GroupNorm, "forward"), (BACKENDS, "sage")):
        set_function(monkeypatch, owner, name, make_halving_patch(get_function(owner, name)))
    add_lora(case := make_wan_case(device_config.device))
    case()
    assert (case.run.backend, case.run.cuda_graphs) == ("fused", device_config.graphs)


def scale_activations(x):
    """Change only tensors of the blocks' shape, (batch, tokens, width), and none in the sampling loop."""
    return x * 0.9 if torch.is_tensor(x) and x.ndim == 3 and x.shape[-1] == 32 else x


class ScalingFunctionMode(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        output = function(*args, **kwargs or {})
        return scale_activations(output) if function is functional.layer_norm else output


class ScalingDispatchMode(TorchDispatchMode):
    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        output = function(*args, **kwargs or {})
        return output * 0.9 if function is torch.ops.aten.gelu.default else output


def patch_tensor_method(name):
    method = getattr(torch.Tensor, name)
    return mock.patch.object(torch.Tensor, name, lambda *args, **kwargs: scale_activations(method(*args, **kwargs)))


@pytest.mark.parametrize(
    ("make_context", "label"),
    [
        (ScalingFunctionMode, "ScalingFunctionMode is active"),
        (ScalingDispatchMode, "ScalingDispatchMode is active"),
        (functools.partial(patch_tensor_method, "__add__"), "Tensor.__add__ is patched"),
        (functools.partial(patch_tensor_method, "to"), "Tensor.to is patched"),
    ],
    ids=["function mode", "dispatch mode", "operator", "to"],
)
def test_a_mode_or_a_patched_tensor_method_applies_as_in_stock(graph_config, make_context, label):
    case = make_case("wan2.1", graph_config.device, depth=3, steps=1, size=(16, 16))
    unpatched = case.compile(pool=[(1,)], interval=(0, 1))()
    with make_context():
        actual, expected = case(), run_reference_loop(case, case.run.masks)
    assert compute_max_relative_error(actual, expected) < 1e-5 < compute_max_relative_error(actual, unpatched)
    assert (case.run.backend, case.run.cuda_graphs) == ("stock", False)
    assert any(label in note for note in case.run.notes)
    assert torch.equal(case(), unpatched) and (case.run.backend, case.run.cuda_graphs) == ("fused", True)


def test_a_mode_that_exists_only_during_the_forward_pass_applies():
    case, stack = make_wan_case(), contextlib.ExitStack()
    unpatched = case()
    case.model.register_forward_pre_hook(lambda *_: stack.enter_context(ScalingFunctionMode()) and None)
    case.model.register_forward_hook(lambda *_: stack.close(), always_call=True)
    assert compute_max_relative_error(assert_matches_reference(case), unpatched) > 1e-4


def test_a_mode_that_counts_calls_is_rejected():
    class WarmupMode(TorchFunctionMode):
        call_count = 0

        def __torch_function__(self, function, types, args=(), kwargs=None):
            self.call_count += function is functional.gelu
            output = function(*args, **kwargs or {})
            return output * self.call_count if function is functional.gelu else output

    case = make_wan_case()
    with WarmupMode(), pytest.raises(s2fast.UnsupportedError, match=r"WarmupMode\.call_count"):
        case()


def test_a_default_device_keeps_every_fast_path(graph_config):
    case = make_wan_case(graph_config.device)
    with torch.device("cpu"):
        case()
    assert (case.run.backend, case.run.cuda_graphs) == ("fused", True)


@pytest.mark.parametrize("target", ["method", "handler"])
def test_a_patch_of_torchao_applies_as_in_stock(graph_config, target, monkeypatch):
    case = make_case("wan2.1", graph_config.device, depth=3, steps=1, size=(16, 16))
    quantize_with_torchao(case.model.blocks, "Int8WeightOnlyConfig")
    unpatched, cls = case.compile(pool=[(1,)], interval=(0, 1))(), type(case.model.blocks[0].attn1.to_q.weight)
    assert case.run.cuda_graphs
    if target == "handler":
        table = cls._TORCH_FN_TABLE[cls]
        monkeypatch.setitem(table, functional.linear, make_halving_patch(table[functional.linear]))
    else:
        dispatch = cls.__torch_function__

        def halve_linear_output(_, function, *args, **kwargs):
            return (
                dispatch(function, *args, **kwargs) / 2
                if function is functional.linear
                else dispatch(function, *args, **kwargs)
            )

        monkeypatch.setattr(cls, "__torch_function__", classmethod(halve_linear_output))
    actual, expected = case(), run_reference_loop(case, case.run.masks)
    assert compute_max_relative_error(actual, expected) < 1e-5 < compute_max_relative_error(actual, unpatched)
    assert any("torchao" in note and "is patched" in note for note in case.run.notes)


def apply_gain(x):
    return x


class GainBlock(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.activation = nn.Linear(4, 4), torch.tanh

    def forward(self, x):
        return x + apply_gain(self.activation(self.layer(x))) / 4


class GainModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(GainBlock() for _ in range(3))

    def forward(self, x):
        for block in self.blocks:
            x = block(x)
        return x


@pytest.mark.parametrize("target", ["global", "method", "attribute"])
@torch.no_grad()
def test_the_graphs_of_a_custom_model_follow_its_functions(graph_config, target, monkeypatch):
    model, x = GainModel().eval().to(graph_config.device), torch.ones(1, 2, 4).to(graph_config.device)
    denoiser = s2fast.Denoiser(model, cuda_graphs=True, s2_scale=0)
    owner, name = {
        "global": (sys.modules[__name__], "apply_gain"),
        "method": (nn.Linear, "forward"),
        "attribute": (model.blocks[0], "activation"),
    }[target]
    for _ in range(3):
        with denoiser.sampling(steps=1) as guided:
            assert compute_max_relative_error(guided(0, (x,)), model(x)) < 1e-5
        assert guided.run.cuda_graphs
        monkeypatch.setattr(owner, name, make_halving_patch(getattr(owner, name)))


@torch.no_grad()
def test_a_compiled_block_follows_a_patched_method_and_rejects_a_patched_torch_function(monkeypatch):
    monkeypatch.setattr(inductor, "compile_with_inductor", lambda graph, _: graph.forward)
    block, x = nn.Sequential(nn.Linear(4, 4), nn.Softsign()).eval(), torch.ones(1, 2, 4)

    def run_compiled():
        block_optimizer = optimizer.BlockOptimizer(Options(backend="compiled"), {}, s2fast.Run(0, 0))
        return block_optimizer.build_overrides(block, [block], optimizer.get_call_context(x, {}), {})[block](x)

    try:
        for _ in range(3):
            assert compute_max_relative_error(run_compiled(), block(x)) < 1e-5
            monkeypatch.setattr(nn.Softsign, "forward", make_halving_patch(nn.Softsign.forward))
        monkeypatch.setattr(functional, "softsign", make_halving_patch(functional.softsign))
        with pytest.raises(s2fast.BackendError, match=r"backend='compiled' .*functional.softsign is patched"):
            run_compiled()
    finally:
        torch.compiler.reset()


def test_a_removed_patch_does_not_keep_its_model_alive():
    case = make_wan_case()
    with pytest.MonkeyPatch.context() as monkeypatch:
        patch = functools.partial(apply_windowed_attention, model=case.model)
        monkeypatch.setattr(transformer_wan, "dispatch_attention_fn", patch)
        case()
    model = weakref.ref(case.model)
    del case, patch
    gc.collect()
    assert model() is None
