"""cuBLASLt's GELU epilogue, which has no self-check, on layers with unusual shapes and alignments."""

import pytest
import torch
from torch.nn import functional

from s2fast.layers.linear import compute_linear
from s2fast.ops.self_check import make_input_factory, outputs_match
from tests.gpu import GPU, IS_DRY_RUN

LAYERS = {
    "aligned": {},
    "one-token": {"token_count": 1},
    "widths-not-multiples-of-8": {"in_features": 250, "out_features": 510},
    "transposed-input": {"is_transposed": True},
    "misaligned-bias": {"bias_offset": 1},
    "misaligned-weight": {"weight_offset": 1},
}


def make_layer(token_count=64, in_features=256, out_features=512, bias_offset=0, weight_offset=0, is_transposed=False):
    """Return weight, bias and input. The offsets are in elements from an aligned address."""
    make = make_input_factory(torch.device(GPU), torch.bfloat16)
    weight = (make(weight_offset + out_features * in_features) / 16)[weight_offset:].view(out_features, in_features)
    x = make(1, in_features, token_count).mT if is_transposed else make(1, token_count, in_features)
    return weight, make(bias_offset + out_features)[bias_offset:], x


def record_epilogue_calls(monkeypatch):
    calls, original = [], torch._addmm_activation
    monkeypatch.setattr(torch, "_addmm_activation", lambda *args, **kw: calls.append(kw) or original(*args, **kw))
    return calls


@pytest.mark.gpu
@pytest.mark.parametrize("layer", LAYERS)
def test_linear_with_gelu_matches_fp32(layer, monkeypatch):
    weight, bias, x = make_layer(**LAYERS[layer])
    expected = functional.gelu(functional.linear(x.float(), weight.float(), bias.float()), approximate="tanh")
    calls = record_epilogue_calls(monkeypatch)

    actual = compute_linear(weight, bias, x, gelu=True)

    assert outputs_match(actual, expected.to(x.dtype))
    if layer == "aligned" and not IS_DRY_RUN:
        assert calls == [{"use_gelu": True}]
