"""Each op on a CPU against the eager PyTorch that it replaces. `benchmarks/gpu/kernels.py` times the ops on a GPU."""

import pytest
import torch
from torch.nn import functional

from s2fast.layers.attention import select_attention_kernel
from s2fast.layers.linear import apply_linear
from s2fast.ops.add_norm import ADD_NORM
from s2fast.ops.attention import attention
from s2fast.ops.combine import COMBINE
from s2fast.ops.gelu import GELU
from s2fast.ops.norm_rope import NORM_ROPE
from s2fast.ops.self_check import make_input_factory

TOKEN_COUNT = 4096


@pytest.fixture
def make_input():
    return make_input_factory(torch.device("cpu"), torch.bfloat16)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_combine_is_twice_as_fast_on_a_wan_480p_latent(measure_speedup, assert_target, dtype):
    cond, uncond, sub = (torch.randn(1, 16, 21, 60, 104).to(dtype) for _ in range(3))
    speedup = measure_speedup(
        lambda: COMBINE(cond, uncond, [sub], 5.0, 0.25),
        lambda: uncond + 5.0 * (cond - uncond) - 0.25 * (sub - cond),
        repeat_count=200,
    )
    assert_target(speedup >= 2)


def test_combine_speedup_on_a_large_batch(measure_speedup, make_input):
    cond, uncond, sub = (make_input(TOKEN_COUNT, 1536) for _ in range(3))
    measure_speedup(
        lambda: COMBINE(cond, uncond, [sub], 5.0, 0.25),
        lambda: uncond + 5.0 * (cond - uncond) - 0.25 * (sub - cond),
        repeat_count=30,
    )


def test_add_norm_speedup(measure_speedup, make_input):
    x, update, modulation = (
        make_input(1, TOKEN_COUNT, 1536),
        make_input(1, TOKEN_COUNT, 1536),
        make_input(1, 1, 3, 1536),
    )
    gate, shift, scale = modulation.unbind(2)
    measure_speedup(
        lambda: ADD_NORM(x, update, modulation, None, None, None, 0, 1, 2, 1e-6),
        lambda: functional.layer_norm(x + gate * update, (1536,)) * (1 + scale) + shift,
        repeat_count=30,
    )


def test_norm_rope_speedup(measure_speedup, make_input):
    x, angles = make_input(1, TOKEN_COUNT, 12, 128), make_input(2, TOKEN_COUNT, 128).float()
    arguments = torch.empty_like(x), x, make_input(1536), *angles, 1e-6
    measure_speedup(lambda: NORM_ROPE(*arguments), lambda: NORM_ROPE.reference(*arguments), repeat_count=30)


def test_gelu_speedup(measure_speedup, make_input):
    x = make_input(TOKEN_COUNT, 1536)
    measure_speedup(lambda: GELU(x), lambda: GELU.reference(x), repeat_count=30)


def test_linear_with_gelu_speedup(measure_speedup, record_metric, benchmark, make_input):
    layer, x = torch.nn.Linear(1536, 6144).to(torch.bfloat16), make_input(1, TOKEN_COUNT // 4, 1536)
    measure_speedup(lambda: apply_linear(layer, x, gelu=True), lambda: GELU.reference(layer(x)), repeat_count=5)
    record_metric("GFLOP/s", 2 * x.numel() * 6144 / benchmark.stats.stats.median / 1e9)


@pytest.mark.parametrize(("token_count", "head_count", "head_dim"), [(4429, 24, 64), (256, 16, 72), (4680, 12, 128)])
def test_attention_speedup(
    measure_speedup, record_metric, assert_target, benchmark, make_input, token_count, head_count, head_dim
):
    q, k, v = make_input(3, 1, token_count, head_count, head_dim)
    kernel = select_attention_kernel("auto", q.device, q.dtype, head_dim)
    speedup = measure_speedup(
        lambda: kernel.function(q, k, v), lambda: attention(q, k, v), repeat_count=5 if token_count > 1000 else 50
    )
    record_metric(f"GFLOP/s with {kernel.name}", 4 * token_count * q.numel() / benchmark.stats.stats.median / 1e9)
    if kernel.name == "cpu" and torch.cpu.get_capabilities().get("avx512_bf16") and token_count > 1000:
        assert_target(speedup >= 2)
