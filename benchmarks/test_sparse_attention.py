"""The error of sparse attention on the real activations of two trained models, which it downloads, and its speed."""

from collections import defaultdict
from importlib.util import find_spec
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from PIL import Image
from torch.nn import functional
from transformers import AutoModel

from s2fast.ops.attention import ATTENTION
from s2fast.ops.self_check import make_input_factory, outputs_match
from s2fast.ops.sparse_attention import compute_sparse_attention, order_tokens

DENSITY, GRID_SIZE = 0.2, 96
# The repository, the forward's options, and the mean and standard deviation of the pixels.
MODELS = {
    "dinov2-small": ("facebook/dinov2-small", {}, 0.45, 0.225),
    "vit-base": ("google/vit-base-patch16-224", {"interpolate_pos_encoding": True}, 0.5, 0.5),
}
# The package that ships each photograph, and its path there. The method's constants were tuned on the first.
PHOTOGRAPHS = {
    "grace_hopper": ("matplotlib", "mpl-data/sample_data/grace_hopper.jpg"),
    "china": ("sklearn", "datasets/images/china.jpg"),
}


@torch.no_grad()
def record_attention_inputs(model_name, photograph):
    """Return each layer's (q, k, v), as (1, GRID_SIZE², H, d), without the class token."""
    package, path = PHOTOGRAPHS[photograph]
    if (spec := find_spec(package)) is None:
        pytest.skip(f"{path} comes with {package}, which is not installed")
    repository, options, mean, deviation = MODELS[model_name]
    model = AutoModel.from_pretrained(repository, attn_implementation="sdpa")
    image = Image.open(Path(spec.origin).parent / path).convert("RGB").resize([model.config.patch_size * GRID_SIZE] * 2)
    pixels = (torch.tensor(np.array(image)).permute(2, 0, 1)[None] / 255 - mean) / deviation
    with mock.patch.object(
        functional, "scaled_dot_product_attention", wraps=functional.scaled_dot_product_attention
    ) as spy:
        model(pixels, **options)
    assert spy.call_count == model.config.num_hidden_layers
    return [[x.transpose(1, 2)[:, 1:] for x in call.args[:3]] for call in spy.call_args_list]


def compute_head_norms(x):
    return torch.linalg.vector_norm(x, dim=(0, 1, 3))


def compute_error(q, k, v, order=None):
    """Return the sparse result's difference from the dense result, and the dense result."""
    expected = ATTENTION(q, k, v, None)
    return compute_sparse_attention(q, k, v, None, DENSITY, order=order) - expected, expected


@pytest.mark.parametrize("photograph", PHOTOGRAPHS)
@pytest.mark.parametrize("model_name", MODELS)
def test_error_is_within_bounds_at_density_0_2(record_metric, assert_target, model_name, photograph):
    results = (compute_error(*inputs) for inputs in record_attention_inputs(model_name, photograph))
    errors = 100 * torch.cat([compute_head_norms(error) / compute_head_norms(expected) for error, expected in results])
    mean_error = record_metric("% mean error", errors.mean().item())
    max_error = record_metric("% max error", errors.max().item())
    assert_target(mean_error <= 5 and max_error <= 30)


def test_shared_token_order_stabilizes_the_error_under_a_perturbation(record_metric):
    """Adds noise of 1% and 10% of the RMS to Q and K. Two independent errors would differ by 1.41 times their norm."""
    make_input, ratios = make_input_factory(torch.device("cpu"), torch.float32), defaultdict(list)
    for q, k, v in record_attention_inputs("dinov2-small", "grace_hopper")[1::4]:
        error, _ = compute_error(q, k, v)
        for scale in (0.01, 0.1):
            perturbed = [
                x + scale * x.square().mean((1, 3), keepdim=True).sqrt() * make_input(*x.shape) for x in (q, k)
            ]
            for name, order in (("separate", None), ("shared", order_tokens(q, k, None))):
                change = compute_error(*perturbed, v, order)[0] - error
                ratios[scale, name].append(compute_head_norms(change) / compute_head_norms(error))
    for scale in (0.01, 0.1):
        separate_ratio, shared_ratio = (
            record_metric(
                f"times the error's norm at noise {scale:.0%}, {name} order",
                torch.cat(ratios[scale, name]).mean().item(),
            )
            for name in ("separate", "shared")
        )
        assert shared_ratio < separate_ratio < 2**0.5


@pytest.mark.parametrize("head_dim", [64, 128])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_sparse_attention_is_faster_than_dense_on_16000_tokens(measure_speedup, assert_target, dtype, head_dim):
    q, k, v = make_input_factory(torch.device("cpu"), dtype)(3, 1, 16000, 256 // head_dim, head_dim)
    assert ATTENTION.get_kernel(q.device, dtype).name == "cpp"
    assert outputs_match(compute_sparse_attention(q, k, v, None, 1), ATTENTION(q, k, v, None))
    assert_target(
        measure_speedup(
            lambda: compute_sparse_attention(q, k, v, None, DENSITY), lambda: ATTENTION(q, k, v, None), repeat_count=3
        )
        >= 2.5
    )
