"""Each integration against a three-pass baseline in the same setting, in fp32 on a CPU, at two model sizes."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial
from statistics import median

import diffusers
import pytest
import torch
import torch.distributed as dist

import s2fast
from examples.own_model import SiT, sample
from s2fast.bench.stock_s2 import run_stock_s2
from s2fast.bench.timing import time_interleaved
from tests.support import saved_models
from tests.support.custom_models import run_three_pass_loop
from tests.support.modular import make_modular_cases, make_reference_guider
from tests.support.ranks import run_on_ranks
from tests.support.server import build_servable_sd3, run_server
from tests.support.tiny import make_case
from tests.support.variants import make_noise

# 24 blocks and 10 steps. Width 64 with 16 tokens, and width 384 with 64.
SIZES = {"small": {"num_attention_heads": 2, "attention_head_dim": 32, "size": (64, 64)}}
SIZES["large"] = {"num_attention_heads": 6, "attention_head_dim": 64, "size": (128, 128)}
REPEAT_COUNTS = {"small": 9, "large": 3}
parametrize_sizes = pytest.mark.parametrize("size", SIZES)


@parametrize_sizes
def test_denoiser_is_faster_than_three_passes(measure_speedup, size):
    width, token_count = (64, 16) if size == "small" else (384, 64)
    model, x, labels = SiT(width, 24, token_count).eval(), make_noise(1, token_count, 4), torch.tensor([3])
    run_s2fast = partial(sample, s2fast.Denoiser(model), x, labels, 10)
    speedup = measure_speedup(
        run_s2fast, partial(run_three_pass_loop, model, x, labels, run_s2fast()[1].masks), REPEAT_COUNTS[size]
    )
    assert speedup > 1


@parametrize_sizes
@pytest.mark.parametrize("interface", ["guider", "compile"])
def test_modular_pipeline_is_faster_than_three_passes(measure_speedup, size, interface):
    guider = s2fast.S2Guidance if interface == "guider" else diffusers.ClassifierFreeGuidance
    s2fast_case, baseline = (
        make_modular_cases("sd3", guider=guider, steps=10, depth=24, **SIZES[size])[0] for _ in range(2)
    )
    (s2fast_case if interface == "guider" else s2fast_case.compile())()
    masks = (s2fast_case.pipe.guider if interface == "guider" else s2fast_case).run.masks
    baseline.pipe.update_components(guider=make_reference_guider(diffusers.ClassifierFreeGuidance(7.5), masks))
    assert measure_speedup(s2fast_case, baseline, REPEAT_COUNTS[size]) > 1


def measure_parallel_speedup(size, rank):
    s2fast_case, baseline = (make_case("sd3", steps=10, depth=24, **SIZES[size]) for _ in range(2))
    s2fast_case.compile(parallel="branches")()

    def run_baseline():
        if rank == 0:
            run_stock_s2(baseline.pipe, s2fast_case.run.masks, 0.25, **baseline.make_seeded_arguments({}))
        dist.barrier()

    times = time_interleaved({"s2fast": s2fast_case, "baseline": run_baseline}, 3)
    return median(times["baseline"]) / median(times["s2fast"])


@parametrize_sizes
def test_two_ranks_are_faster_than_three_passes(record_metric, size, tmp_path):
    """Each rank has one core, and so has the baseline."""
    assert record_metric("times as fast", run_on_ranks(partial(measure_parallel_speedup, size), 2, tmp_path)[0]) > 1


@parametrize_sizes
def test_server_is_faster_than_skip_layer_guidance(measure_speedup, size, tmp_path):
    """The stock server's third pass is `skip_guidance_layers`."""

    def build_pipeline():
        pipe = build_servable_sd3()
        pipe.transformer = make_case("sd3", depth=24, sample_size=8, **SIZES[size]).model
        return pipe

    model, side = saved_models.save_pipeline(build_pipeline, tmp_path / "model"), SIZES[size]["size"][0] // 8
    parameters = {"height": side, "width": side, "steps": 10, "max_sequence_length": 8}
    skip_layer_parameters = {
        "skip_guidance_layers": [7, 15],
        "skip_layer_guidance_start": 0.01,
        "skip_layer_guidance_stop": 0.9,
    }
    (tmp_path / "stock").mkdir()
    stock_server = run_server(model, tmp_path / "stock", ("-m", "diffusers.commands.diffusers_cli", "serve"))
    with run_server(model, tmp_path) as (_, request_s2fast), stock_server as (_, request_stock):
        speedup = measure_speedup(
            partial(request_s2fast, **parameters),
            partial(request_stock, **parameters, **skip_layer_parameters),
            REPEAT_COUNTS[size],
        )
        assert speedup > 1


@parametrize_sizes
def test_comfyui_node_is_faster_than_three_passes(measure_speedup, size):
    from tests.support import comfy  # skips without a checkout

    head_count, side = (1, 8) if size == "small" else (6, 16)
    embedder = {"target": "torch.nn.Linear", "params": {"in_features": 12, "out_features": 64 * head_count}}
    model = comfy.load_model("SD3", depth=head_count, num_blocks=24, context_embedder_config=embedder)
    s2fast_model = comfy.apply_s2_node(model, ratio=0.1)
    baseline_model = comfy.apply_reference_s2(model, recompute_cond=False, ratio=0.1)
    # ComfyUI also samples in a worker thread. Under pytest's deep stack, the cost of Python calls varies.
    with ThreadPoolExecutor(1) as worker:

        def sample_in_worker(patched):
            return worker.submit(comfy.run_sampler, patched, size=side, batch=1).result()

        speedup = measure_speedup(
            partial(sample_in_worker, s2fast_model),
            partial(sample_in_worker, baseline_model),
            3 * REPEAT_COUNTS[size],
        )
        assert speedup > 1
