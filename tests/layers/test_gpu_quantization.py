"""The FP8 and int8 linear layers of a GPU. On the CPU they run through the ops' PyTorch references."""

import gc
import weakref
from collections import Counter

import pytest
import torch
from accelerate import cpu_offload
from peft import LoraConfig
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import s2fast
from s2fast.layers import gpu_quantizer, quantization_formats
from s2fast.layers.gpu_quantized_linear import GpuQuantizedLinear, GpuQuantizedWeight, write_weights
from s2fast.ops import quantize
from s2fast.ops.quantize import FP8
from s2fast.runtime import local_runner
from tests.gpu import GPU
from tests.support.blocks import record_block_calls
from tests.support.oracle import assert_matches_reference, compute_max_relative_error, run_stock_loop
from tests.support.quantization import enable_gpu_formats, select_gemm
from tests.support.real_width import build_real_width_pipeline
from tests.support.third_party_quantizers import quantize_with_torchao
from tests.support.tiny import add_lora, make_case

FORMAT_NAMES = {"fp8": "FP8", "int8": "int8"}


@pytest.fixture(autouse=True)
def _use_gpu_formats(monkeypatch):
    enable_gpu_formats(monkeypatch)


def skip_without_format(device, option):
    if device == "cuda" and torch.cuda.get_device_capability() < {"fp8": (8, 9), "int8": (8, 0)}[option]:
        pytest.skip(f"this GPU has no {option} GEMM")


def get_depth(name):
    """Return the fewest blocks of which one can be dropped."""
    return 6 if name == "flux" else 3


def make_small_case(name, device="cpu", dtype=None, steps=1):
    """Return a case without CFG, which would amplify the rounding errors."""
    case = make_case(
        name, device, dtype or (torch.bfloat16 if device == "cuda" else torch.float32), get_depth(name), steps=steps
    )
    case.arguments["guidance_scale"] = 1.0
    return case


def get_replacements(case, monkeypatch):
    """Call `case`, and return the forward override of each replaced module."""
    replacements, execute = {}, local_runner.execute_plan
    with monkeypatch.context() as patch:
        patch.setattr(
            local_runner, "execute_plan", lambda x, *rest: replacements.update(x.forward_overrides) or execute(x, *rest)
        )
        case()
    return replacements


def get_copies(case):
    return case.pipe._s2fast.runtime_state.quantization.gpu_quantizer.copies


@pytest.mark.parametrize(
    ("name", "option", "gemm", "dtype"),
    [
        ("sd3", "fp8", "library", torch.bfloat16),
        ("sd3.5", "fp8", "tiled", torch.float16),
        ("wan", "fp8", "library", torch.float16),
        ("flux", "fp8", "tiled", torch.bfloat16),
        ("flux", "int8", "library", torch.bfloat16),
        ("wan", "int8", "tiled", torch.float16),
    ],
    ids=str,
)
def test_a_quantized_call_is_close_to_the_unquantized_call(device, name, option, gemm, dtype, monkeypatch):
    skip_without_format(device, option)
    select_gemm(monkeypatch, gemm)
    case = make_small_case(name, device, dtype)
    expected = case.compile(cuda_graphs=False)()
    assert 1e-4 < compute_max_relative_error(case.compile(quantization=option)(), expected) < 0.06
    assert case.run.approximations == [f"The blocks' linear layers run in {FORMAT_NAMES[option]}."]
    assert case.run.backend == "fused" and (case.run.cuda_graphs or device == "cpu")
    assert {(type(x), x.itemsize > 1) for x in case.model.parameters()} == {(nn.Parameter, True)}


@pytest.mark.gpu
@pytest.mark.parametrize("option", FORMAT_NAMES)
@pytest.mark.parametrize("name", ["sd3-medium", "wan-1.3b", "flux"])
def test_quantized_models_are_accurate_at_real_width(name, option, monkeypatch):
    """With the committed table of GEMMs. A wrong scale, row or stride gives an error near 1."""
    skip_without_format(GPU, option)
    monkeypatch.setattr(quantization_formats, "MIN_WIDTH", 512 if GPU == "cuda" else 32)
    size = {"frames": 9} if name.startswith("wan") else {}
    pipe, arguments = build_real_width_pipeline(name, GPU, torch.bfloat16, steps=2, depth=6, size=size)
    arguments |= dict.fromkeys(arguments.keys() & {"true_cfg_scale"} or ["guidance_scale"], 1.0)  # CFG amplifies errors
    expected, actual = (
        s2fast.compile(pipe, quantization=x)(**arguments | {"generator": torch.Generator().manual_seed(0)})[0].float()
        for x in ("none", option)
    )
    run = s2fast.last_run(pipe)
    print(f"{name} in {option}: relative error {(relative_error := (actual - expected).norm() / expected.norm()):.4f}")
    assert 1e-4 < relative_error < 0.15
    assert (run.backend, run.cuda_graphs, len(run.approximations)) == ("fused", True, 1)


class OpTrace(TorchDispatchMode):
    """Records each op that is not a view or an allocation: its name, and the ops that last wrote its arguments."""

    def __init__(self):
        super().__init__()
        self.calls, self.writers, self.tensors = [], {}, []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result, name = func(*args, **kwargs or {}), func.name().split("::")[1]
        if not func.is_view and "empty" not in name and name != "_unsafe_view":
            outputs = [x for x, spec in zip(args, func._schema.arguments, strict=False) if spec.is_write]
            outputs = [x for x in tree_leaves((outputs, result)) if torch.is_tensor(x)]
            inputs = [x for x in tree_leaves(args) if torch.is_tensor(x) and not any(x is y for y in outputs)]
            sources = {self.writers.get(x.untyped_storage().data_ptr()) for x in inputs if x.ndim > 2}
            self.calls.append((name, sources, max((x.numel() for x in outputs), default=0)))
            self.writers |= {x.untyped_storage().data_ptr(): name for x in outputs}
            self.tensors += outputs  # so that no address is reused
        return result


@pytest.mark.parametrize("gemm", ["library", "tiled"])
@pytest.mark.parametrize(
    ("name", "block_path", "gemm_count", "attention_output_count", "gelu_count"),
    [
        ("sd3", "transformer_blocks.0", 8, 2, 2),
        ("sd3.5", "transformer_blocks.0", 10, 3, 2),
        ("wan", "blocks.0", 6, 2, 1),
        ("flux", "transformer_blocks.0", 8, 2, 2),
        ("flux", "single_transformer_blocks.0", 3, 0, 1),
    ],
)
@torch.no_grad()
def test_separate_quantize_kernels_follow_only_attention_or_a_library_gemm(
    name, block_path, gemm_count, attention_output_count, gelu_count, gemm, monkeypatch
):
    """`gemm_count` has one GEMM for the queries, keys and values of each stream."""
    select_gemm(monkeypatch, gemm)
    case = make_case(name, depth=get_depth(name), steps=1, size=(64, 96))
    block = case.model.get_submodule(block_path)
    args, kwargs = record_block_calls(case)[block]
    forwards = get_replacements(case.compile(quantization="fp8"), monkeypatch)
    with OpTrace() as trace:
        forwards[block](*args, **kwargs)

    counts, is_tiled = Counter(op_name for op_name, *_ in trace.calls), gemm == "tiled"
    for op_name, sources, _ in trace.calls:
        if op_name == "quantize":
            assert sources == {"attention"}
        elif op_name == "gelu_quantize":
            assert sources - {"attention"} == {"scaled_matmul"}
    assert counts["tiled_scaled_matmul" if is_tiled else "scaled_matmul"] == gemm_count
    assert counts["quantize"] == (attention_output_count or is_tiled)
    assert counts["gelu_quantize"] == (0 if is_tiled else gelu_count)
    token_sized = {op_name for op_name, _, size in trace.calls if size >= get_token_tensor_size(args, kwargs)}
    assert all(hasattr(torch.ops.s2fast, op_name) for op_name in token_sized), token_sized
    assert "gelu" not in token_sized


def get_token_tensor_size(args, kwargs):
    return (args[0] if args else kwargs["hidden_states"]).numel()


def test_stock_blocks_run_the_quantized_layers(device, no_fused_blocks):
    skip_without_format(device, "fp8")
    case = make_small_case("flux", device).compile(quantization="fp8")
    assert 1e-4 < compute_max_relative_error(case(), run_stock_loop(case, case.run.masks)) < 0.06
    assert (case.run.backend, len(case.run.approximations)) == ("stock", 1)


@torch.no_grad()
def test_a_stock_feed_forward_quantizes_in_its_gelu_kernel(no_fused_blocks, monkeypatch):
    monkeypatch.setattr("s2fast.blocks.optimizer.MAX_SMALL_WEIGHT_NUMEL", 0)
    case = make_small_case("sd3").compile(quantization="fp8")
    ff, x = case.model.transformer_blocks[0].ff, torch.randn(2, 5, 32)
    replacement = get_replacements(case, monkeypatch)[ff]
    with OpTrace() as trace:
        actual = replacement(x)
    assert [name for name, *_ in trace.calls] == ["quantize", "scaled_matmul", "gelu_quantize", "scaled_matmul"]
    assert compute_max_relative_error(actual, ff(x)) < 0.1


@pytest.mark.parametrize("name", ["sd3", "wan", "flux"])
def test_fused_qkv_projections_give_the_same_result(name):
    case = make_small_case(name).compile(quantization="fp8")
    expected = case()
    case.model.fuse_qkv_projections()
    assert (
        compute_max_relative_error(case(), expected)
        < 1e-3
        < compute_max_relative_error(expected, run_stock_loop(case, case.run.masks))
    )
    assert case.run.backend == "fused"


@pytest.mark.parametrize("gemm", ["library", "tiled"])
@torch.no_grad()
def test_a_sample_does_not_depend_on_its_batch(gemm, monkeypatch):
    select_gemm(monkeypatch, gemm)
    case = make_case("sd3", depth=4, steps=1, batch=2).compile(quantization="fp8")
    latents = torch.randn(2, 4, 4, 6, generator=torch.Generator().manual_seed(0))
    scaled = latents * torch.tensor([1, 100]).view(2, 1, 1, 1)
    assert torch.equal(case(latents=latents)[0], case(latents=scaled)[0])


@pytest.fixture
def assert_is_current(device_config, monkeypatch):
    """Return a function that calls a case, and asserts that it equals the stock loop up to rounding.

    On the CPU the copies are 16-bit integers, whose rounding is far smaller than the effect of a stale copy.
    """
    if device_config.device == "cpu":
        monkeypatch.setitem(quantize.MAX_VALUES, torch.int16, 32767.0)
        monkeypatch.setitem(quantization_formats.FORMATS, "fp8", torch.int16)
    results = []

    def assert_call_is_current(case, **arguments):
        actual = case(**arguments)
        assert (len(case.run.approximations), case.run.cuda_graphs) == (1, device_config.graphs)
        assert compute_max_relative_error(actual, run_stock_loop(case, case.run.masks, **arguments)) < (
            2e-4 if device_config.device == "cpu" else 0.06
        )
        assert not results or compute_max_relative_error(actual, results[-1]) > 1e-3
        results.append(actual)

    return assert_call_is_current


def test_copies_follow_weight_edits_without_a_new_capture(device_config, assert_is_current):
    case = make_small_case("sd3", device_config.device).compile(quantization="auto")
    block = case.model.transformer_blocks[0]
    assert_is_current(case)
    for tensor in (block.ff.net[2].weight, block.attn.to_v.weight, block.attn.to_v.bias):
        tensor.data.mul_(-8)
        assert_is_current(case)
        assert case.run.captures == 0


def test_an_edit_in_a_callback_takes_effect_at_the_next_step(device_config):
    case = make_small_case("sd3", device_config.device, steps=2).compile(quantization="auto")
    weights = [block.ff.net[2].weight.data.mul_(30) for block in case.model.transformer_blocks]

    def negate_weights(pipe, step_index, timestep, tensors):
        for weight in weights:
            weight.neg_()
        return {}

    unedited = case()
    assert not torch.equal(case(callback_on_step_end=negate_weights), unedited)
    assert torch.equal(case(), unedited)


def test_copies_follow_every_lora_change(device_config, assert_is_current):
    case = make_small_case("sd3", device_config.device).compile(quantization="auto")
    model = case.model
    assert_is_current(case)
    addresses = [storage.suffixes[0].values.data_ptr() for storage in get_copies(case).values()]
    add_lora(case, "style")
    assert_is_current(case)
    for scale in (0.3, 0.0, 2.0):
        assert_is_current(case, joint_attention_kwargs={"scale": scale})
        assert case.run.captures == 0
    add_lora(case, "subject")

    def swap_weights():
        for name, parameter in model.named_parameters():
            if "lora_B" in name:
                parameter.data.neg_()

    changes = [
        lambda: model.set_adapters(["style", "subject"], [0.5, -1.0]),
        lambda: model.set_adapters(["subject"]),
        swap_weights,
        model.disable_lora,
        lambda: (model.enable_lora(), model.fuse_lora()),
        model.disable_lora,  # which unmerges in the next forward pass
        model.enable_lora,
        model.unload_lora,
    ]
    for change in changes:
        change()
        assert_is_current(case)
    assert addresses == [storage.suffixes[0].values.data_ptr() for storage in get_copies(case).values()]


@pytest.mark.parametrize("variant", [{}, {"use_dora": True}, {"lora_bias": True}], ids=str)
@pytest.mark.parametrize("device_config", ["eager", "simulated"], indirect=True)
def test_loras_are_merged_unless_they_have_dora_or_a_bias(device_config, variant, assert_is_current):
    case = make_small_case("sd3").compile(quantization="auto")
    torch.manual_seed(0)
    case.model.add_adapter(
        LoraConfig(r=2, target_modules=["to_q", "to_v", "net.2"], init_lora_weights=False, **variant)
    )
    assert_is_current(case)
    assert_is_current(case, joint_attention_kwargs={"scale": 0.3})
    layer = case.model.transformer_blocks[0].attn.to_v
    copy = get_copies(case)[case.model.transformer_blocks[0].attn.to_q.base_layer].copies[2].weight
    is_merged = compute_max_relative_error(copy.values * copy.scales[:, None], layer.base_layer.weight) > 1e-3
    assert is_merged == (not variant)


@pytest.mark.parametrize("device_config", ["eager"], indirect=True)
def test_a_lora_that_parametrizes_a_weight_applies(device_config, assert_is_current):
    case = make_small_case("sd3").compile(quantization="auto")
    assert_is_current(case)
    torch.manual_seed(0)
    case.model.add_adapter(
        LoraConfig(r=2, target_modules=[], target_parameters=["to_v.weight"], init_lora_weights=False)
    )
    assert_is_current(case)


@pytest.mark.parametrize("device_config", ["eager"], indirect=True)
def test_a_lora_scale_that_is_set_during_the_forward_pass_applies(device_config, assert_is_current):
    case = make_small_case("sd3").compile(quantization="auto")
    add_lora(case)
    assert_is_current(case)
    assert_is_current(case, joint_attention_kwargs={"scale": torch.tensor(0.5)})
    case.model.set_adapters(["style"], [1.0])
    hooks = case.model.pos_embed, case.model.proj_out
    for module, weight in zip(hooks, (3.0, 1.0), strict=True):
        module.register_forward_pre_hook(lambda *_, weight=weight: case.model.set_adapters(["style"], [weight]))
    assert_is_current(case)


@pytest.mark.parametrize("storage", ["torchao", "layerwise"])
def test_fp8_weights_run_without_a_copy(device_config, storage, monkeypatch):
    skip_without_format(device_config.device, "fp8")
    case = make_small_case("sd3", device_config.device)
    if storage == "torchao":
        quantize_with_torchao(case.model.transformer_blocks, "Float8WeightOnlyConfig")
    else:
        case.model.enable_layerwise_casting(FP8, case.model.dtype)
    weight_only = case.compile(cuda_graphs=False)()
    assert not case.run.approximations
    assert 1e-4 < compute_max_relative_error(case.compile(quantization="fp8")(), weight_only) < 0.06
    assert (case.run.backend, case.run.cuda_graphs) == ("fused", device_config.graphs and storage == "torchao")
    assert len(case.run.approximations) == 1 and not get_copies(case)


def test_modulation_text_projections_and_sensitive_layers_are_not_quantized(monkeypatch):
    def get_unquantized_paths(name, block_path):
        case = make_small_case(name).compile(quantization="fp8")
        replacements = get_replacements(case, monkeypatch)
        layers = {path: x for path, x in case.model.get_submodule(block_path).named_modules() if type(x) is nn.Linear}
        return {path for path, layer in layers.items() if layer not in replacements}

    assert get_unquantized_paths("wan", "blocks.0") == {"attn2.to_k", "attn2.to_v"}
    assert get_unquantized_paths("sd3.5", "transformer_blocks.0") == {"norm1.linear", "norm1_context.linear"}
    assert get_unquantized_paths("qwen", "transformer_blocks.0") == {"img_mod.1", "txt_mod.1", "img_mlp.net.2"}


@pytest.mark.parametrize("cause", ["autocast", "offloaded", "no block has", "GEMM failed", "FP8 needs"])
def test_an_explicit_format_raises_where_auto_leaves_a_note(cause, monkeypatch):
    case = make_small_case("sd3")
    if cause == "offloaded":
        cpu_offload(case.model, "cpu")
    elif cause == "no block has":
        monkeypatch.setattr(quantization_formats, "MIN_WIDTH", 512)
    elif cause == "GEMM failed":
        monkeypatch.setattr(GpuQuantizedLinear, "compute_output", lambda *_: 1 / 0)
    elif cause == "FP8 needs":
        monkeypatch.setattr("s2fast.layers.kernel_selection.QUANTIZATION_RULES", ())
    with torch.autocast("cpu", enabled=cause == "autocast"):
        with pytest.raises(s2fast.BackendError, match=f"quantization='fp8' is not supported: .*{cause}"):
            case.compile(quantization="fp8")()
        assert case.compile(quantization="auto")().isfinite().all()
    assert not case.run.approximations
    assert any(
        note.startswith("No layer is quantized") and cause.replace("FP8", "int8") in note for note in case.run.notes
    )


def test_auto_leaves_a_note_on_a_backend_without_8_bit_layers():
    assert_matches_reference(case := make_small_case("sd3").compile(backend="stock", quantization="auto"))
    assert "No layer is quantized: backend='stock' has no 8-bit layers." in case.run.notes


def test_copies_are_freed_with_the_model():
    case = make_small_case("sd3").compile(quantization="fp8")
    case()
    assert get_copies(case)
    weight = weakref.ref(case.model.transformer_blocks[0].attn.to_q.weight)
    case.pipe.transformer = None
    gc.collect()
    assert weight() is None and not get_copies(case)


@torch.no_grad()
def test_the_gelu_epilogue_does_not_saturate_on_an_input_parallel_to_a_weight_row(monkeypatch):
    """Cauchy–Schwarz is an equality there, so a smaller bound would clip the largest output."""
    select_gemm(monkeypatch, "tiled")
    torch.manual_seed(0)
    layer = nn.Linear(64, 32)
    layer.weight[5] *= 10
    copy = GpuQuantizedWeight(torch.empty(32, 64, dtype=FP8), torch.empty(32), torch.empty(32), torch.empty(2))
    write_weights([copy], [layer.weight], [layer.bias])
    linear = GpuQuantizedLinear(
        layer, copy, torch.float32, quantization_formats.get_tiled_gemm_rules(torch.device("cpu"), FP8)
    )
    x = torch.stack([layer.weight[5], torch.zeros(64)])[None]
    hidden = linear.compute_gelu_output(x)
    assert hidden.values[0, 0, 5].float() >= 416
    expected = nn.functional.gelu(layer(x), approximate="tanh")
    assert all(
        compute_max_relative_error(a, b) < 0.05
        for a, b in zip(hidden.values[0].float() * hidden.scales.T, expected[0], strict=True)
    )


def test_auto_makes_no_copies_that_would_fill_the_gpu(monkeypatch):
    case = make_small_case("sd3")
    expected = case.compile()()
    monkeypatch.setattr("s2fast.runtime.quantization.get_memory_fraction", lambda device, added_bytes: 0.81)
    assert torch.equal(case.compile(quantization="auto")(), expected) and not get_copies(case)
    assert not case.run.approximations and any("80% of the GPU's memory" in note for note in case.run.notes)
    assert not torch.equal(case.compile(quantization="fp8")(), expected)


def test_running_out_of_memory_frees_the_copies(monkeypatch):
    case, allocate = make_small_case("sd3"), gpu_quantizer.GroupStorage

    def allocate_until_full(layout):
        if len(get_copies(case)) == 2:
            raise torch.OutOfMemoryError
        return allocate(layout)

    expected = case.compile()()
    monkeypatch.setattr(gpu_quantizer, "GroupStorage", allocate_until_full)
    assert torch.equal(case.compile(quantization="auto")(), expected) and not get_copies(case)
    with pytest.raises(s2fast.BackendError, match="too little free memory"):
        case.compile(quantization="fp8")()
    assert not get_copies(case)


@pytest.mark.parametrize(("row_count", "is_quantized"), [(4, False), (512, True)])
@torch.no_grad()
def test_a_matrix_of_packed_tokens_is_quantized(row_count, is_quantized):
    layer, x = nn.Linear(32, 48), torch.randn(row_count, 32)
    difference = compute_max_relative_error(quantization_formats.build_replacement(layer, FP8)(x), layer(x))
    assert difference < 0.1 and (difference > 0) == is_quantized
