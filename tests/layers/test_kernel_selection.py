"""The kernel rules on simulated devices, and each GEMM that applies a linear layer."""

import pytest
import torch
from accelerate.hooks import ModelHook, add_hook_to_module
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from s2fast.layers import kernel_selection
from s2fast.layers import linear as gemm
from s2fast.layers.attention import select_attention_kernel
from s2fast.layers.kernel_selection import BF16, FP16, FP32, MAX_SMALL_WEIGHT_NUMEL, UNLIMITED
from s2fast.ops import cpu
from s2fast.ops.linear import linear
from s2fast.ops.quantize import FP8
from tests.support.tensors import (
    DTYPES,
    GELU_ROUNDINGS,
    UNIT_ROUNDOFF,
    cast_to_fp64,
    compute_magnitudes,
    strided_tensors,
)
from tests.support.tiny import add_lora, make_case

pytestmark = pytest.mark.usefixtures("clear_kernel_caches")

CPU = torch.device("cpu")
AVX512 = "avx2 avx512_f avx512_bf16"
CPP, PYTORCH, MIXED = ("cpu", UNLIMITED), ("sdpa", 0), ("sdpa", MAX_SMALL_WEIGHT_NUMEL)
# PyTorch's capabilities, the C++ instruction set, and (attention kernel, cpp_gemm_max_numel) for fp32, bf16 and fp16.
MACHINES = {
    "Zen 3": ("sse4a avx2", "avx2", CPP, CPP, CPP),
    "Zen 4 and 5": (f"sse4a {AVX512}", "avx512bf16", CPP, CPP, CPP),
    "Zen 5, an old compiler": (f"sse4a {AVX512}", "avx2", PYTORCH, PYTORCH, CPP),
    "Zen 3, no OpenMP": ("sse4a avx2", None, PYTORCH, PYTORCH, PYTORCH),
    "Alder Lake": ("avx2", "avx2", ("cpu", MAX_SMALL_WEIGHT_NUMEL), CPP, CPP),
    "Ice Lake": ("avx2 avx512_f", "avx2", PYTORCH, PYTORCH, CPP),
    "Cooper Lake": (AVX512, "avx512bf16", MIXED, ("cpu", MAX_SMALL_WEIGHT_NUMEL), CPP),
    "Sapphire Rapids": (f"{AVX512} amx_bf16 avx512_fp16", "avx512bf16", MIXED, MIXED, MIXED),
    "Sapphire Rapids, no OpenMP": (f"{AVX512} amx_bf16 avx512_fp16", None, PYTORCH, PYTORCH, PYTORCH),
    "ARM": ("neon bf16", "portable", PYTORCH, PYTORCH, PYTORCH),
}


def simulate_machine(monkeypatch, machine):
    features, isa, *_ = MACHINES[machine]
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: dict.fromkeys(features.split(), True) | {"sve": False})
    monkeypatch.setattr(cpu, "ISA", isa)
    monkeypatch.setattr(cpu, "FALLBACK_REASON", None if isa else "One thread.")


@pytest.mark.parametrize("machine", MACHINES)
def test_each_cpu_selects_the_expected_kernels(monkeypatch, machine):
    simulate_machine(monkeypatch, machine)
    selected = [
        (select_attention_kernel("auto", CPU, x, 64).name, kernel_selection.get_kernel_rule(CPU, x).cpp_gemm_max_numel)
        for x in (FP32, BF16, FP16)
    ]
    assert tuple(selected) == MACHINES[machine][2:]


def test_every_rule_for_a_cpu_is_reached():
    reached = set()
    for features, isa, *_ in MACHINES.values():
        device_features = {*features.replace("sse4a", "amd").split(), f"cpp_{isa}"}
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(
                kernel_selection, "get_device_features", lambda *_, device_features=device_features: device_features
            )
            reached |= {kernel_selection.get_kernel_rule.__wrapped__(CPU, dtype) for dtype in (FP32, BF16, FP16)}
    assert {rule.features for rule in set(kernel_selection.KERNEL_RULES) - reached} == {
        "sm_9",
        "sm_10",
        "sm_12",
        "cuda",
    }


@pytest.mark.parametrize(
    ("capability", "expected"),
    [
        ((7, 5), []),
        ((8, 0), ["int8"]),
        ((8, 6), ["int8"]),
        *((x, ["fp8", "int8"]) for x in ((8, 9), (9, 0), (10, 0), (12, 0))),
    ],
)
def test_each_gpu_gets_its_8_bit_formats(monkeypatch, capability, expected):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    formats = [
        kernel_selection.get_quantization_formats(torch.device("cuda", 0), dtype) for dtype in (BF16, FP16, FP32)
    ]
    assert formats == [expected, expected, []]


def test_a_tiled_gemm_rule_applies_only_to_its_gpu_and_format(monkeypatch):
    monkeypatch.setattr(kernel_selection, "TILED_GEMM_RULES", {("sm_9", FP8, "gelu"): (rule := object())})
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (device.index, 0))
    arguments = (9, FP8), (9, torch.int8), (10, FP8)
    assert [kernel_selection.get_tiled_gemm_rules(torch.device("cuda", major), x) for major, x in arguments] == [
        {"gelu": rule},
        {},
        {},
    ]


def test_rocm_does_not_match_the_hopper_rule(monkeypatch):
    """An MI300 reports capability 9.4."""
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 4))
    monkeypatch.setattr(torch.version, "hip", "7.0")
    assert kernel_selection.get_kernel_rule(torch.device("cuda", 0), BF16).attention == ()
    assert kernel_selection.get_quantization_formats(torch.device("cuda", 0), BF16) == []


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.data(), st.sampled_from(["cpp", "library", "epilogue"]), st.sampled_from([1, 3, 9]), st.booleans())
@torch.no_grad()
def test_every_gemm_takes_any_strides(device, force_kernel_rule, monkeypatch, data, backend_config, token_count, gelu):
    """A library may round to the dtype after the sum, after the bias and after the GELU."""
    torch.manual_seed(0)
    dtype = data.draw(DTYPES)
    if (
        backend_config == "epilogue"
        and device == "cpu"
        and (dtype != BF16 or not torch.ops.mkldnn._is_mkldnn_bf16_supported())
    ):
        dtype = FP32
    force_kernel_rule(
        cpp_gemm_max_numel=UNLIMITED if (backend_config, device) == ("cpp", "cpu") else 0,
        has_gelu_epilogue=backend_config == "epilogue",
    )
    monkeypatch.setattr(gemm, "MIN_TOKENS_PER_GEMM", 4)
    x, weight, bias = (
        data.draw(strided_tensors(shape, dtype, device)) for shape in ((2, token_count, 24), (40, 24), (40,))
    )
    bias, joint = data.draw(st.sampled_from([bias, None])), x.new_zeros(2, token_count + 1, 40)
    result = gemm.compute_linear(weight, bias, x, joint[:, 1:] if not gelu and data.draw(st.booleans()) else None, gelu)
    expected, terms = torch.empty(2, *result.shape, dtype=torch.float64, device=device)
    (
        linear(expected, *cast_to_fp64((x, weight, bias)), gelu),
        linear(terms, *compute_magnitudes((x, weight, bias)), False),
    )
    assert (
        (result - expected).abs() <= (2 * torch.finfo(dtype).eps + (52 + GELU_ROUNDINGS) * UNIT_ROUNDOFF) * terms + 1e-7
    ).all()
    assert not joint[:, 0].any()


def test_the_onednn_epilogue_applies_a_strided_bias_correctly(force_kernel_rule):
    force_kernel_rule(has_gelu_epilogue=True)
    x, weight, bias = torch.zeros(1, 3, 8), torch.zeros(16, 8), torch.arange(10.0, 42)[::2]
    assert torch.equal(gemm.compute_linear(weight, bias, x, gelu=True), bias.expand(1, 3, 16))


def record_library_gemms(case):
    """Return the weight shapes of PyTorch's GEMMs in a warm call."""
    case()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], record_shapes=True) as trace:
        case()
    return {tuple(event.input_shapes[1]) for event in trace.events() if event.name == "aten::linear"}


@pytest.mark.parametrize("name", ["sd3", "hunyuan"])
def test_no_layer_uses_an_emulated_16_bit_gemm(name, monkeypatch, request):
    """That includes the embedders, a LoRA's layers and the layers of stock blocks."""
    if name == "hunyuan":
        request.getfixturevalue("no_fused_blocks")
    simulate_machine(monkeypatch, "Zen 3")
    case = make_case(name, dtype=BF16, steps=1).compile()
    add_lora(case)
    assert not record_library_gemms(case)


@pytest.mark.parametrize("dtype", [FP32, BF16])
@pytest.mark.usefixtures("no_fused_blocks")
def test_stock_blocks_use_the_cpp_gemm_on_amd_with_avx512(monkeypatch, dtype):
    simulate_machine(monkeypatch, "Zen 4 and 5")
    case = make_case("pixart", dtype=dtype, steps=1, depth=3, num_attention_heads=17, cross_attention_dim=272).compile()
    assert all(rows * columns <= MAX_SMALL_WEIGHT_NUMEL for rows, columns in record_library_gemms(case))
    assert (case.run.backend, case.run.attention) == ("stock", "cpu")
    assert (272, 272) in record_library_gemms(case.compile(backend="stock"))


class OffloadHook(ModelHook):
    """Simulates `enable_model_cpu_offload`: the weights are on another device until the model is called."""

    def pre_forward(self, module, *args, **kwargs):
        for (layer, name), weight in self.weights.items():
            layer._parameters[name] = weight
        return args, kwargs

    def post_forward(self, module, output):
        layers = [layer for layer in module.transformer_blocks.modules() if isinstance(layer, torch.nn.Linear)]
        self.weights = {(layer, name): x for layer in layers for name, x in layer._parameters.items()}
        for (layer, name), weight in self.weights.items():
            layer._parameters[name] = torch.nn.Parameter(weight.to("meta"))
        return output


def test_model_offload_keeps_the_fast_gemms(monkeypatch):
    simulate_machine(monkeypatch, "Zen 3")
    case, hook = make_case("sd3", dtype=BF16, steps=2).compile(), OffloadHook()
    expected = case()
    hook.post_forward(add_hook_to_module(case.model, hook), None)
    assert not record_library_gemms(case)
    assert torch.equal(case(), expected)
