"""The error of an 8-bit feed-forward on the real activations of two trained models, which it downloads."""

from functools import cache
from statistics import mean

import numpy as np
import pytest
import torch
from diffusers.models.attention import FeedForward
from matplotlib.cbook import get_sample_data
from PIL import Image
from torch import nn
from torch.nn import functional
from transformers import AutoModel

from s2fast.blocks.fused.block_ops import BlockOps
from s2fast.layers.gpu_quantizer import GpuQuantizer, select_layers, update_copies
from s2fast.ops.quantize import FP8, INT8
from tests.support.quantization import enable_gpu_formats, select_gemm

MODELS = {"dinov2-small": "facebook/dinov2-small", "vit-base": "google/vit-base-patch16-224"}
MAX_ERROR_RATIO = 1.1


@cache
@torch.no_grad()
def record_feed_forwards(name):
    """Return each block's feed-forward in bf16, with the tanh GELU, and its input for a 224×224 photograph."""
    model = AutoModel.from_pretrained(MODELS[name])
    image = Image.open(get_sample_data("grace_hopper.jpg")).convert("RGB").resize((224, 224))
    pixels = (torch.tensor(np.array(image)).permute(2, 0, 1)[None] / 255 - 0.45) / 0.225
    layers, inputs = [layer for layer in model.modules() if isinstance(layer, nn.Linear)], []
    up_projections = [layer for layer in layers if layer.out_features == 4 * layer.in_features]
    down_projections = [layer for layer in layers if layer.in_features == 4 * layer.out_features]
    for layer in up_projections:
        layer.register_forward_pre_hook(lambda _, args: inputs.append(args[0].bfloat16()))
    model(pixels)
    feed_forwards = [FeedForward(layer.in_features, activation_fn="gelu-approximate") for layer in up_projections]
    for ff, up, down in zip(feed_forwards, up_projections, down_projections, strict=True):
        ff.net[0].proj.load_state_dict(up.state_dict())
        ff.net[2].load_state_dict(down.state_dict())
    return [(ff.bfloat16().eval(), x) for ff, x in zip(feed_forwards, inputs, strict=True)]


def quantize_rows_to_fp8(x):
    scales = x.abs().amax(-1, keepdim=True).clamp(min=1e-30) / 448
    return (x / scales).clamp(-448, 448).to(FP8).float() * scales


def run_reference(ff, x, quantize_rows=lambda x: x):
    """Return `ff(x)` in fp32, with `quantize_rows` applied to both operands of both GEMMs."""

    def apply_layer(layer, x):
        return functional.linear(quantize_rows(x), quantize_rows(layer.weight.float()), layer.bias.float())

    return apply_layer(ff.net[2], functional.gelu(apply_layer(ff.net[0].proj, x.float()), approximate="tanh"))


def run_quantized(ff, x, dtype):
    arguments = x.device, x.dtype, dtype
    layers, copies = GpuQuantizer().build_layers(select_layers([ff], *arguments, {}, 16), *arguments)
    assert len(layers) == 2
    update_copies(copies, 1.0, force=True)
    return BlockOps(frozenset(), None, layers).apply_feed_forward(ff, x)


@torch.no_grad()
def compute_errors(name, run):
    """Return the relative error of `run(ff, x)` in each block."""
    pairs = ((run(ff, x), run_reference(ff, x)) for ff, x in record_feed_forwards(name))
    return [float((actual - expected).norm() / expected.norm()) for actual, expected in pairs]


@pytest.mark.parametrize("gemm", ["library", "tiled"])
@pytest.mark.parametrize("name", MODELS)
def test_an_fp8_feed_forward_is_as_accurate_as_scaling_by_row_maxima(
    name, gemm, monkeypatch, record_metric, assert_target
):
    """The "tiled" GEMM scales its GELU by an upper bound, and the "library" path by each row's maximum."""
    enable_gpu_formats(monkeypatch)
    select_gemm(monkeypatch, gemm)
    errors = compute_errors(name, lambda ff, x: run_quantized(ff, x, FP8))
    baseline_errors = compute_errors(name, lambda ff, x: run_reference(ff, x, quantize_rows_to_fp8))
    record_metric("% mean error", 100 * mean(errors))
    record_metric("% mean error with row maxima", 100 * mean(baseline_errors))
    record_metric("× in the worst block", max(a / b for a, b in zip(errors, baseline_errors, strict=True)))
    assert_target(record_metric("× on average", mean(errors) / mean(baseline_errors)) <= MAX_ERROR_RATIO)


@pytest.mark.parametrize("name", MODELS)
def test_an_int8_feed_forward_is_within_twice_the_error_of_fp8(name, record_metric, assert_target):
    errors = compute_errors(name, lambda ff, x: run_quantized(ff, x, INT8))
    record_metric("% in the worst block", 100 * max(errors))
    baseline_errors = compute_errors(name, lambda ff, x: run_reference(ff, x, quantize_rows_to_fp8))
    assert_target(record_metric("% mean error", 100 * mean(errors)) <= 200 * mean(baseline_errors))
