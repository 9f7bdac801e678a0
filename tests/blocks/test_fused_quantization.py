"""Fused blocks with quantized linear layers."""

import pytest
import torch

from s2fast.layers import quantization_formats
from s2fast.layers.cpu_quantizer import CpuQuantizer
from s2fast.layers.gpu_quantizer import GpuQuantizer, select_layers, update_copies
from s2fast.ops import quantize
from s2fast.utils.intercept import override_forwards
from tests.blocks.tiny_models import MODEL_FACTORIES, find_blocks, prepare_model, run_fused_model, run_model
from tests.support.oracle import compute_max_relative_error

pytestmark = pytest.mark.usefixtures("seeded_no_grad")


@pytest.mark.parametrize("name", ["flux2-klein", "z-image", "cogvideox", "hunyuan"])
def test_fused_blocks_use_cpu_quantized_layers(name, monkeypatch):
    monkeypatch.setattr(quantization_formats, "MIN_WIDTH", 32)
    model, inputs = prepare_model(MODEL_FACTORIES[name])
    weight_format = quantization_formats.select_format("auto", torch.device("cpu"), torch.float32)
    if isinstance(weight_format, str):  # the reason why this CPU has no 8-bit format
        pytest.skip(weight_format)
    layers = CpuQuantizer().build_layers(model, find_blocks(model), torch.float32, weight_format)
    actual = run_fused_model(model, inputs, quantized_layers=layers)
    assert 1e-4 < compute_max_relative_error(actual, run_model(model, inputs)) < 2e-2


def build_gpu_quantized_layers(model, quantized_dtype):
    """Return the replacements that a GPU would use for the layers of `model`."""
    weight = next(model.parameters())
    arguments = weight.device, weight.dtype, quantized_dtype
    layers, copies = GpuQuantizer().build_layers(select_layers(find_blocks(model), *arguments, {}, 16), *arguments)
    update_copies(copies, 1.0, force=True)
    return layers


@pytest.mark.parametrize("name", MODEL_FACTORIES)
def test_gpu_quantized_layers_match_stock_forward(name, monkeypatch):
    """With int16 instead of int8, the rounding error is too small to hide a wrong scale, row or segment."""
    monkeypatch.setitem(quantize.MAX_VALUES, torch.int16, 32767.0)
    model, inputs = prepare_model(MODEL_FACTORIES[name])
    layers, expected = build_gpu_quantized_layers(model, torch.int16), run_model(model, inputs)
    with override_forwards(layers):
        assert 1e-7 < compute_max_relative_error(run_model(model, inputs), expected) < 5e-4
        actual = run_fused_model(model, inputs, quantized_layers=layers)
        assert 1e-7 < compute_max_relative_error(actual, expected) < 5e-4
