"""The CPU speed targets for whole pipeline calls, against the baselines of `s2fast bench`."""

from functools import partial

import diffusers
import pytest
import torch

from benchmarks.builders import add_lora, create_benchmark
from s2fast.bench.benchmark import SpeedBenchmark
from s2fast.bench.models import build_seeded_model
from tests.support.variants import IMAGE_VAE, build_component, make_image

SIZE_512 = {"height": 512, "width": 512}
SIZE_256 = {"height": 256, "width": 256}
SHORT_VIDEO = {"frames": 9}
HAS_BF16 = torch.cpu.get_capabilities().get("avx512_bf16")
NEEDS_BF16 = pytest.mark.skipif(not HAS_BF16, reason="a target for AVX-512 BF16")


def create_four_block_benchmark(name, dtype, size=(), step_count=1, **options):
    """Return a benchmark of four blocks that always drops the second.

    That has the relative cost of the default options at full depth: +25% with prefix reuse, and +37.5% without.
    """
    return create_benchmark(name, "cpu", dtype, step_count, 4, size, pool=[(1,)], **options)


@pytest.mark.parametrize("backend", ["stock", "auto"])
def test_demo_model_is_faster_than_stock_s2(compare_with_baseline, assert_target, backend):
    speed_benchmark = create_benchmark("demo", "cpu", torch.float32, 28, backend=backend)
    assert_target(compare_with_baseline(speed_benchmark, "stock-s2", repeat_count=15) > 1)


@pytest.mark.parametrize("backend", ["stock", "auto"])
def test_sd3_medium_is_faster_than_stock_s2(compare_with_baseline, backend):
    speed_benchmark = create_four_block_benchmark("sd3-medium", torch.float32, SIZE_512, backend=backend)
    assert compare_with_baseline(speed_benchmark, "stock-s2") > 1


def quantize_weights(pipe):
    from torchao.quantization import Int8WeightOnlyConfig, quantize_

    quantize_(pipe.transformer, Int8WeightOnlyConfig())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("modify_pipeline", [add_lora, quantize_weights])
def test_lora_and_quantized_weights_retain_80_percent_of_the_speed(measure_speedup, modify_pipeline, dtype):
    original, modified = (create_four_block_benchmark("sd3-medium", dtype, SIZE_256) for _ in range(2))
    modify_pipeline(modified.stock_pipe)
    assert measure_speedup(partial(modified.call_method, "s2fast"), partial(original.call_method, "s2fast"), 3) > 0.8
    assert modified.run.backend == "fused"


def test_controlnet_is_faster_than_stock_s2(compare_with_baseline):
    base = create_four_block_benchmark("sd3-medium", torch.float32, SIZE_256)
    config = {key: x for key, x in base.model.config.items() if not key.startswith("_")} | {"num_layers": 2}
    components = {
        "controlnet": build_seeded_model(diffusers.SD3ControlNetModel, config, torch.float32, "cpu"),
        "vae": build_component("AutoencoderKL", IMAGE_VAE | {"latent_channels": 16}),
    }
    pipe = diffusers.StableDiffusion3ControlNetPipeline(**base.stock_pipe.components | components)
    speed_benchmark = SpeedBenchmark(pipe, base.arguments | {"control_image": make_image()}, pool=[(1,)])
    assert compare_with_baseline(speed_benchmark, "stock-s2") > 1


@pytest.mark.parametrize(
    ("name", "dtype", "size", "min_speedup_with_avx512_bf16"),
    [
        ("sd3-medium", torch.bfloat16, {}, 1.25),
        ("wan-1.3b", torch.bfloat16, SHORT_VIDEO, 1.25),
        ("sd3-medium", torch.float32, SIZE_512, 2),
        ("wan-1.3b", torch.float32, {"frames": 1}, 2),
    ],
)
def test_s2fast_is_faster_than_openvino(compare_with_baseline, name, dtype, size, min_speedup_with_avx512_bf16):
    speedup = compare_with_baseline(create_four_block_benchmark(name, dtype, size), "openvino-s2")
    assert speedup >= (min_speedup_with_avx512_bf16 if HAS_BF16 else 1)


@NEEDS_BF16
@pytest.mark.parametrize(
    ("name", "size", "baseline", "min_speedup"),
    [
        ("sd3-medium", {}, "compiled-s2", 2),
        ("wan-1.3b", SHORT_VIDEO, "compiled-s2", 2),
        ("sd3-medium", {}, "stock-cfg", 1),
        ("sd3.5-medium", {}, "stock-cfg", 1),
        ("wan-1.3b", SHORT_VIDEO, "stock-cfg", 1),
    ],
)
def test_exact_preset_meets_the_bf16_targets(compare_with_baseline, name, size, baseline, min_speedup):
    assert compare_with_baseline(create_four_block_benchmark(name, torch.bfloat16, size), baseline) >= min_speedup


@NEEDS_BF16
@pytest.mark.parametrize(("name", "size"), [("sd3-medium", {}), ("wan-1.3b", SHORT_VIDEO)])
def test_fast_preset_meets_the_bf16_target(compare_with_baseline, assert_target, name, size):
    speed_benchmark = create_benchmark(name, "cpu", torch.bfloat16, 2, 4, size)
    assert_target(compare_with_baseline(speed_benchmark, "compiled-s2", method="s2fast-fast") >= 2.5)


@pytest.mark.parametrize("baseline", ["openvino-s2", "compiled-s2"])
def test_turbo_preset_is_three_times_as_fast_over_28_steps(compare_with_baseline, assert_target, baseline):
    speed_benchmark = create_four_block_benchmark("sd3-medium", torch.bfloat16, SIZE_256, step_count=28)
    assert_target(compare_with_baseline(speed_benchmark, baseline, repeat_count=1, method="s2fast-turbo") >= 3)


def test_int8_layers_speed_up_a_step(measure_speedup):
    exact, quantized = (create_four_block_benchmark("sd3-medium", torch.bfloat16, preset=x) for x in ("exact", "fast"))
    speedup = measure_speedup(partial(quantized.call_method, "s2fast"), partial(exact.call_method, "s2fast"), 2)
    assert speedup >= (1.35 if torch.cpu.get_capabilities().get("avx512_vnni") else 1)
