"""Functions that quantize a model in place with torchao, bitsandbytes or GGUF."""

import pytest
import torch


def quantize_with_torchao(model, config_name):
    quantization = pytest.importorskip("torchao.quantization")
    quantization.quantize_(model, getattr(quantization, config_name)())


def quantize_with_bitsandbytes(model):
    bnb = pytest.importorskip("bitsandbytes")
    for path, layer in list(model.named_modules()):
        if isinstance(layer, torch.nn.Linear) and "blocks" in path:
            quantized_layer = bnb.nn.Linear4bit(layer.in_features, layer.out_features, compute_dtype=torch.float32)
            quantized_layer.load_state_dict(layer.state_dict())
            model.set_submodule(path, quantized_layer.to(layer.weight.device))


def quantize_with_gguf(model):
    library = pytest.importorskip("gguf")
    from diffusers.quantizers.gguf.utils import GGUFLinear, GGUFParameter

    quantization_type = library.GGMLQuantizationType.Q8_0
    for path, layer in list(model.named_modules()):
        if isinstance(layer, torch.nn.Linear) and "blocks" in path:
            packed = torch.from_numpy(library.quants.quantize(layer.weight.detach().cpu().numpy(), quantization_type))
            quantized_layer = GGUFLinear(layer.in_features, layer.out_features, True, torch.float32)
            quantized_layer.weight, quantized_layer.bias = (
                GGUFParameter(packed.to(layer.weight.device), quant_type=quantization_type),
                layer.bias,
            )
            model.set_submodule(path, quantized_layer)
