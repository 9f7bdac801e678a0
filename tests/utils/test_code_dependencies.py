"""Each form of patch is found without an earlier value to compare with, and a library's own code is never reported."""

import functools
import inspect
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from diffusers.models import activations, attention_dispatch, embeddings, normalization
from diffusers.models.attention_processor import Attention, CogVideoXAttnProcessor2_0
from diffusers.models.transformers import transformer_flux, transformer_ltx, transformer_wan
from torch import nn
from torch.nn import functional

from s2fast.blocks.stock.rotary_embedding import patch_rotary_function
from s2fast.utils.module_inspection import describe_custom_code, get_code_dependencies
from tests.support.third_party_quantizers import quantize_with_torchao

BACKENDS = attention_dispatch._AttentionBackendRegistry._backends


@pytest.fixture(scope="module")
def model():
    return nn.Sequential(
        transformer_wan.WanTransformerBlock(8, 8, 2),
        transformer_flux.FluxSingleTransformerBlock(8, 2, 4),
        Attention(8, processor=CogVideoXAttnProcessor2_0()),
    ).eval()


def describe_model(model):
    return next(filter(None, map(describe_custom_code, model.modules())), None)


def execute_edited_source(function):
    """Return the result of executing the edited source of `function` in its module's globals."""
    exec(inspect.getsource(function).replace("dim=-1", "dim=2"), function.__globals__, definitions := {})
    return definitions[function.__name__]


def wrap_function(function):
    return functools.wraps(function)(lambda *args, **kwargs: function(*args, **kwargs))


# The owner, the name, and a function from the original value to the patch.
PATCHES = {
    "wraps": (transformer_wan, "dispatch_attention_fn", wrap_function),
    "partial": (transformer_wan, "dispatch_attention_fn", lambda x: functools.partial(x, scale=1)),
    "mock": (transformer_wan, "dispatch_attention_fn", lambda x: mock.Mock(wraps=x)),
    "edited source": (transformer_wan, "_get_qkv_projections", execute_edited_source),
    "library decorator": (transformer_wan.WanAttnProcessor, "__call__", torch.autocast("cpu")),
    "function of another model": (transformer_flux, "apply_rotary_emb", lambda _: transformer_ltx.apply_rotary_emb),
    "import in a function": (embeddings, "apply_rotary_emb", wrap_function),
    "method that a processor calls": (Attention, "prepare_attention_mask", wrap_function),
    "method of the base class": (normalization.FP32LayerNorm, "forward", lambda _: nn.LayerNorm.forward),
    "inherited method": (nn.LayerNorm, "__call__", wrap_function),
    "other builtin": (functional, "gelu", lambda _: torch.relu),
    "other function": (functional, "gelu", lambda _: functional.silu),
    "module proxy": (activations, "F", lambda _: SimpleNamespace(gelu=torch.relu)),
    "torch function": (torch, "layer_norm", wrap_function),
    "tensor method": (torch.Tensor, "chunk", wrap_function),
}


@pytest.mark.parametrize("form", PATCHES)
def test_a_patch_is_reported_until_it_is_removed(model, form):
    owner, name, make_patch = PATCHES[form]
    with mock.patch.object(owner, name, make_patch(getattr(owner, name))):
        assert describe_model(model).endswith(f"{owner.__name__}.{name} is patched")
    assert describe_model(model) is None


def test_a_replaced_code_object_is_reported(model, monkeypatch):
    assert describe_model(model) is None
    monkeypatch.setattr(transformer_wan._get_qkv_projections, "__code__", describe_model.__code__)
    assert describe_model(model).endswith("_get_qkv_projections is patched")


def test_only_the_selected_attention_backend_is_reported(model, monkeypatch):
    monkeypatch.setitem(BACKENDS, "_native_math", BACKENDS["flex"])
    assert describe_model(model) is None
    with attention_dispatch.attention_backend("_native_math"):
        assert describe_model(model) == "diffusers' attention backend '_native_math' is patched"
    with attention_dispatch.attention_backend("_native_flash"):
        assert describe_model(model) is None
    monkeypatch.setattr(model[0].attn1.processor, "_attention_backend", "_native_math")
    assert describe_model(model) == "diffusers' attention backend '_native_math' is patched"


def test_restoring_a_method_by_assignment_is_not_a_patch(model):
    activation = model[0].ffn.net[0]
    with mock.patch.object(nn.LayerNorm, "__call__", nn.LayerNorm.__call__):
        assert describe_model(model) is None
    with mock.patch.object(activation, "gelu", activation.gelu):
        assert describe_model(model) is None
    with mock.patch.object(activation, "gelu", torch.relu):
        assert describe_model(model) == "GELU.gelu is patched on the instance"


def test_the_rotary_replacement_is_not_a_patch(model):
    dependencies = get_code_dependencies(model[2])
    with patch_rotary_function((embeddings, "apply_rotary_emb")):
        assert dependencies.is_current() and describe_model(model) is None


def test_peft_accelerate_torchao_and_parametrizations_are_not_patches():
    from accelerate import cpu_offload
    from peft import LoraConfig, get_peft_model

    model = nn.Sequential(*(nn.Linear(32, 32) for _ in range(4)))
    quantize_with_torchao(model[0], "Int8WeightOnlyConfig")
    cpu_offload(model[1], "cpu")
    nn.utils.parametrizations.weight_norm(model[2])
    assert describe_model(get_peft_model(model, LoraConfig(target_modules=["3"], use_dora=True))) is None
