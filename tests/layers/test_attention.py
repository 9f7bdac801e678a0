"""The selection of the attention kernel, and the fallback of each kernel."""

import sys
from types import SimpleNamespace

import pytest
import torch
from diffusers.models import attention_dispatch

import s2fast
from s2fast.layers import attention, attention_libraries
from s2fast.ops.op import Kernel
from s2fast.ops.self_check import make_input_factory
from tests.gpu import GPU, IS_DRY_RUN
from tests.support.oracle import assert_matches_reference, compute_max_relative_error, run_stock_loop
from tests.support.tiny import make_case

pytestmark = pytest.mark.usefixtures("clear_kernel_caches")


@pytest.fixture
def math_calls(monkeypatch):
    calls, backends = [], attention_dispatch._AttentionBackendRegistry._backends
    original_backend = backends["_native_math"]
    monkeypatch.setitem(
        backends, "_native_math", lambda **kwargs: calls.append(kwargs["query"].shape) or original_backend(**kwargs)
    )
    return calls


@pytest.mark.parametrize("kernel", ["sdpa", "cpu", "_native_math"])
@pytest.mark.parametrize("name", ["sd3.5", "wan2.1", "dit"])
def test_an_explicit_kernel_runs_and_matches_the_reference(name, kernel, math_calls):
    case = make_case(name, steps=1).compile(attention=kernel)
    assert_matches_reference(case)
    assert case.run.attention == kernel
    assert (len(math_calls) > 10) == (kernel == "_native_math")


def test_auto_keeps_a_backend_that_was_set_through_diffusers(device_config):
    case = make_case("wan2.1", device_config.device, steps=1).compile()
    with attention_dispatch.attention_backend("_native_math"):
        assert_matches_reference(case)
    assert case.run.attention == "_native_math"
    assert_matches_reference(case)
    assert case.run.attention != "_native_math"
    case.model.set_attention_backend("_native_math")
    assert_matches_reference(case)
    assert case.run.attention == "_native_math"


def test_a_missing_or_broken_kernel_is_rejected(monkeypatch):
    case = make_case("sd3", steps=1)
    monkeypatch.setattr(attention_dispatch, "_CAN_USE_XFORMERS_ATTN", False)
    with pytest.raises(s2fast.BackendError, match="install `xformers"):
        case.compile(attention="xformers")
    with pytest.raises(s2fast.OptionError, match="has no effect"):
        case.compile(attention="sdpa", backend="stock")
    with pytest.raises(s2fast.BackendError, match="CUDA"):
        case.compile(attention="cudnn")()
    with pytest.raises(s2fast.BackendError, match="it failed"):
        case.compile(attention="_native_cudnn")()


def test_a_head_dim_above_128_falls_back_to_sdpa_or_raises(force_kernel_rule):
    force_kernel_rule(attention=("cpu",))
    case = make_case("sd3", steps=1, depth=3, attention_head_dim=160).compile()
    assert_matches_reference(case)
    assert case.run.attention == "sdpa"
    with pytest.raises(s2fast.BackendError, match="up to 128"):
        case.compile(attention="cpu")()


ALL_KERNELS = ("flash_4", "_flash_3", "triton", "cudnn")


@pytest.fixture
def fake_gpu(monkeypatch):
    """Return a function that selects "auto" on a fake GPU, where each available kernel returns its name."""

    def select_kernel(major, available, dtype=torch.bfloat16, head_dim=64):
        def load_library(name):
            if name not in available:
                raise attention.KernelUnavailableError("absent")
            return lambda q, k, v: name

        def call_triton(*_):
            return "triton"

        fallback = attention.attention
        call_triton.get_kernel = lambda *_: Kernel(
            "triton", call_triton if "triton" in available else fallback, "absent"
        )
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (major, 0))
        monkeypatch.setattr(attention, "TRITON_MIN_KEY_COUNTS", {64: 1024})
        monkeypatch.setattr(attention, "TRITON_MIN_SCORE_COUNT", 8 * 4096)
        monkeypatch.setattr(attention, "_load_library", load_library)
        monkeypatch.setattr(attention, "_run_self_check", lambda *_: None)
        monkeypatch.setattr(attention, "ATTENTION", call_triton)
        return attention.select_attention_kernel("auto", torch.device("cuda", 0), dtype, head_dim)

    return select_kernel


@pytest.mark.parametrize(
    ("major", "dtype", "available", "expected"),
    [
        (9, torch.bfloat16, ALL_KERNELS, "flash_4"),
        (9, torch.bfloat16, ALL_KERNELS[1:], "_flash_3"),
        (9, torch.bfloat16, ALL_KERNELS[2:], "triton"),
        (9, torch.float16, ("cudnn",), "cudnn"),
        (9, torch.float16, (), "sdpa"),
        (9, torch.float32, ALL_KERNELS, "sdpa"),
        (10, torch.bfloat16, ALL_KERNELS, "flash_4"),
        (10, torch.bfloat16, ALL_KERNELS[1:], "cudnn"),
        (12, torch.bfloat16, ALL_KERNELS, "cudnn"),
        (8, torch.bfloat16, ALL_KERNELS, "sdpa"),
    ],
)
def test_auto_selects_the_first_available_kernel_of_the_gpu_rule(fake_gpu, major, dtype, available, expected):
    assert fake_gpu(major, available, dtype).name == expected


def test_auto_passes_each_call_to_the_first_kernel_that_supports_it(fake_gpu):
    short, long = torch.zeros(1, 8, 1, 64), torch.zeros(1, 4096, 1, 64)
    mask = torch.ones(1, 1, 1, 4096, dtype=torch.bool)
    function = fake_gpu(9, ALL_KERNELS).function
    assert function(short, long, long) == "flash_4"
    assert function(short, long, long, mask) == "triton"
    attention.select_attention_kernel.cache_clear()
    function = fake_gpu(9, ("triton", "cudnn")).function
    assert function(short, long, long) == "triton"
    assert function(short, short, short) == function(short[:, :7], long, long) == "cudnn"
    assert fake_gpu(9, ("triton", "cudnn"), head_dim=48).name == "cudnn"


def make_unsupported_layouts(randn):
    """Return (q, k, v) triples that cuDNN and FlashAttention cannot take."""
    x = randn(2, 136, 4, 64)
    return {
        "channels first": [randn(2, 4, 64, 136).permute(0, 3, 1, 2)] * 3,
        "interleaved": [x, *randn(2, 136, 4, 64, 2).unbind(-1)],
        "batch above 65535": [randn(70_000, 2, 1, 8)] * 3,
        "misaligned": [x, x, randn(2, 136, 4 + 256)[..., 4:].unflatten(2, (4, 64))],
        "one key": [x, x[:, :1], x[:, :1]],
    }


def test_sdpa_gets_no_misaligned_tensor(fake_gpu, monkeypatch):
    monkeypatch.setattr(attention, "attention", lambda q, k, v, mask: v)
    q = k = torch.randn(1, 8, 1, 64)
    v = torch.randn(q.numel() + 1)[1:].view(q.shape)
    result = fake_gpu(9, ("cudnn",)).function(q, k, v)
    assert torch.equal(result, v) and result.data_ptr() % 16 == 0 != v.data_ptr() % 16


def test_unsupported_layouts_go_to_sdpa(fake_gpu):
    function = fake_gpu(9, ("triton", "cudnn")).function
    for inputs in make_unsupported_layouts(make_input_factory(torch.device("cpu"), torch.bfloat16)).values():
        assert compute_max_relative_error(function(*inputs), attention.attention(*inputs)) < 0.01


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["auto", "cudnn", "triton"])
def test_gpu_kernels_take_every_layout_that_sdpa_takes(name):
    device = torch.device(GPU)
    randn = make_input_factory(device, torch.bfloat16)
    broadcast, batch = randn(1, 1100, 4, 64).expand(3, -1, -1, -1), randn(3, 1100, 4, 64)
    cases = make_unsupported_layouts(randn) | {
        "broadcast keys": [batch, broadcast, broadcast],
        "broadcast queries": [broadcast, batch, batch],
        "one query": [batch[:, :1], batch, batch],
        "two keys": [batch, batch[:, :2], batch[:, :2]],
        "packed": randn(2, 1100, 3, 4, 64).unbind(2),
    }
    cases |= {f"head_dim {x}": randn(3, 2, 333, 4, x) for x in (72, 120, 256) if name != "triton" or x <= 128}
    for label, (q, k, v) in cases.items():
        function = attention.select_attention_kernel(
            "auto" if IS_DRY_RUN else name, device, q.dtype, q.shape[3]
        ).function
        assert (
            compute_max_relative_error(function(q, k, v), attention.attention(q.float(), k.float(), v.float())) < 0.01
        ), label


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["cudnn", "triton"])
def test_gpu_kernels_are_accurate_beyond_2_31_elements(name):
    """Wan-14B's cross-attention at 720p and batch 6, which needs 10 GB."""
    token_counts = (300, 8, 8) if IS_DRY_RUN else (75_600, 512, 512)
    q, k, v = (torch.randn(6, count, 40, 128, device=GPU, dtype=torch.bfloat16) for count in token_counts)
    result = attention.select_attention_kernel("auto" if IS_DRY_RUN else name, q.device, q.dtype, 128).function(q, k, v)
    assert (
        compute_max_relative_error(
            result[-1:, -256:], attention.attention(q[-1:, -256:].float(), k[-1:].float(), v[-1:].float())
        )
        < 0.01
    )


def test_the_cudnn_call_matches_the_aten_signature():
    q, k = torch.empty(2, 9, 3, 64, device="meta").half(), torch.empty(2, 5, 3, 64, device="meta").half()
    assert attention_libraries.call_cudnn(q, k, k).shape == q.shape


@pytest.fixture
def install_backend(monkeypatch):
    """Return a function that makes one of diffusers' backends run on SDPA, and returns the list of its masks."""

    def replace_backend(name):
        masks, registry = [], attention_dispatch._AttentionBackendRegistry

        def call_backend(query, key, value, attn_mask=None, **_):
            masks.append(attn_mask)
            return attention.attention(query, key, value)

        monkeypatch.setitem(registry._backends, name, call_backend)
        monkeypatch.setattr(attention_dispatch, "_check_attention_backend_requirements", lambda backend: None)
        return masks

    return replace_backend


@pytest.mark.parametrize("name", ["xformers", "flash", "sage"])
def test_masked_calls_stay_with_sdpa(install_backend, name):
    masks = install_backend(name)
    case = make_case("pixart", steps=1, depth=3).compile(attention=name)
    case.arguments["prompt_attention_mask"][:, -2:] = 0
    assert_matches_reference(case, run_stock_loop)
    assert len(masks) > 3 and all(mask is None for mask in masks)


@pytest.mark.parametrize(("name", "count"), [("xformers", 0), ("sage", 1), ("comfy_kitchen_sol", 1)])
def test_an_approximate_kernel_is_listed(install_backend, name, count):
    install_backend(name)
    case = make_case("sd3", steps=1).compile(attention=name)
    case()
    assert [name in line for line in case.run.approximations] == [True] * count


def test_flash_attention_4_runs_where_it_is_installed(monkeypatch):
    case = make_case("sd3", dtype=torch.bfloat16, steps=1, attention_head_dim=8)
    monkeypatch.setitem(sys.modules, "flash_attn.cute", None)
    with pytest.raises(s2fast.BackendError, match="install the extra `flash`"):
        case.compile(attention="flash_4")
    expected, calls = case.compile(attention="sdpa")(), []

    def flash_attn_func(q, k, v):
        calls.append(q.shape)
        return attention.attention(q, k, v), None

    monkeypatch.setitem(sys.modules, "flash_attn.cute", SimpleNamespace(flash_attn_func=flash_attn_func))
    assert torch.equal(case.compile(attention="flash_4")(), expected)
    assert case.run.attention == "flash_4" and not case.run.approximations and len(calls) > 10


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["sd3.5", "wan2.1", "dit"])
@pytest.mark.parametrize("kernel", ["cudnn", "triton"])
def test_gpu_kernels_match_sdpa_inside_cuda_graphs(name, kernel):
    case = make_case(name, GPU, torch.float16, attention_head_dim=64, steps=2)
    result = case.compile(attention="cpu" if IS_DRY_RUN else kernel, cuda_graphs=True)()
    assert compute_max_relative_error(result, case.compile(attention="sdpa", cuda_graphs=False)()) < 1e-2


def test_auto_respects_the_sdpa_kernel_context(device_config):
    case = make_case("sd3", device_config.device, steps=1).compile()
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        assert_matches_reference(case)
    assert case.run.attention == "sdpa"


@pytest.mark.parametrize(("side", "kernel"), [(32, "sdpa"), (384, "cpu")])
@pytest.mark.usefixtures("no_fused_blocks")
def test_narrow_stock_blocks_use_the_cpp_kernel_only_for_many_tokens(force_kernel_rule, side, kernel):
    force_kernel_rule(attention=("cpu",))
    case = make_case("pixart", steps=1, depth=3, size=(side, side)).compile()
    assert_matches_reference(case, run_stock_loop)
    assert case.run.attention == kernel
