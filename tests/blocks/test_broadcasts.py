"""A fused block accepts every batch broadcast and every stride that the stock block accepts."""

from contextlib import suppress
from functools import cache
from inspect import signature

import pytest
import torch
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from torch.utils._pytree import tree_leaves, tree_map_only

from s2fast.blocks.optimizer import get_call_context
from tests.support.blocks import build_fused_overrides, randomize_norms, record_block_calls
from tests.support.oracle import compute_max_relative_error, run_stock_loop
from tests.support.tensors import DTYPES, strided_tensors
from tests.support.tiny import make_case
from tests.support.variants import make_variant, shrink_qwen_edit_inputs

VARIANT_NAMES = [
    "sd3-img2img",
    "wan",
    "wan-i2v",
    "wan2.2-per-token",
    "wan-vace",
    "dit",
    "flux",
    "qwen-padded",
    "qwen-edit-plus",
    "cogvideox-rope",
    "hunyuan",
    "pixart",
    "sana",
]
ROPE_ARGUMENTS = ("rotary_emb", "image_rotary_emb", "freqs_cis")  # these keep their shape and dtype


def get_tolerance(dtype):
    """In 16 bits, the stock block rounds a few dozen intermediate results."""
    return max(1e-5, 8 * torch.finfo(dtype).eps)


@cache
def record_block_arguments(name, device, dtype):
    """Return the variant's case, and the named arguments that its pipeline passes to each block, all in `dtype`."""
    with pytest.MonkeyPatch.context() as patch:
        shrink_qwen_edit_inputs(patch)
        case = make_variant(name, device)
        case.arguments["num_inference_steps"] = 2
        randomize_norms(case.model)
        calls = record_block_calls(case)

    def cast_tensor(x):
        return x.to(dtype) if x.dtype == torch.float32 else x

    for parameter in case.model.parameters():
        parameter.data = cast_tensor(parameter.data)
    return case, {
        block: {
            key: value if key in ROPE_ARGUMENTS else tree_map_only(torch.Tensor, cast_tensor, value)
            for key, value in signature(block.forward).bind(*args, **kwargs).arguments.items()
        }
        for block, (args, kwargs) in calls.items()
    }


def draw_arguments(data, block, arguments, batch_size):
    """Return `arguments`, where each tensor has random strides and a batch size of `batch_size` or 1."""
    drawn_arguments = dict(arguments)
    # Unless `temb` broadcasts them, SD3's last block splits a single sample's tokens across the batch.
    full_batch_names = ["temb"] if getattr(block, "context_pre_only", False) else []
    temb_rows = len(arguments["temb"]) // len(arguments["hidden_states"]) if "modulate_index" in arguments else 1
    for name, x in arguments.items():
        if torch.is_tensor(x) and name not in ROPE_ARGUMENTS:
            sizes = [batch_size, batch_size, batch_size if name in full_batch_names else 1]
            size = data.draw(st.sampled_from(sizes), label=name) * (temb_rows if name == "temb" else 1)
            if x.is_floating_point() and x.ndim > 1:
                # The norm of a constant row would consist of rounding error.
                strategy = strided_tensors((size, *x.shape[1:]), x.dtype, x.device, constant_rows=False)
                drawn_arguments[name] = data.draw(strategy)
            else:
                drawn_arguments[name] = x[torch.arange(size) % len(x)]
    return drawn_arguments


@pytest.mark.parametrize("name", VARIANT_NAMES)
@settings(max_examples=20, phases=[Phase.generate])  # shrinking takes minutes
@given(data=st.data(), dtype=DTYPES)
@torch.no_grad()
def test_block_matches_stock_for_any_batch_sizes_strides_and_call_order(device, name, data, dtype):
    torch.manual_seed(0)
    (case, calls), self_check_results = record_block_arguments(name, device, dtype), {}
    for _ in range(3):
        block = list(calls)[data.draw(st.integers(0, len(calls) - 1), label="block")]
        arguments = draw_arguments(data, block, calls[block], data.draw(st.integers(1, 3), label="batch"))
        context = get_call_context(arguments["hidden_states"], arguments)
        forward = build_fused_overrides(case, context, self_check_results)[block]
        try:
            expected_outputs = block(**arguments)
        except RuntimeError:
            with suppress(RuntimeError, ValueError):  # an invalid call must not be recorded as a failed self-check
                forward(**arguments)
            continue
        for actual, expected in zip(tree_leaves(forward(**arguments)), tree_leaves(expected_outputs), strict=True):
            if expected is not None:
                assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
                assert compute_max_relative_error(actual, expected) < get_tolerance(dtype)
    assert not any(self_check_results.values())


def broadcast_negative_prompt(case):
    """Return pipeline arguments with a single negative prompt for the whole batch."""
    negative = {name: x[:1] for name, x in case.arguments.items() if name.startswith("negative")}
    if "negative_pooled_prompt_embeds" not in negative:
        return negative | {"true_cfg_scale": 4.0}
    # FLUX broadcasts only a negative prompt that is passed as text, so the text encoder is stubbed.
    embeddings = {name.removeprefix("negative_"): x for name, x in negative.items()}

    def encode_prompt(**kwargs):
        return type(case.pipe).encode_prompt(case.pipe, **kwargs | (embeddings if kwargs["prompt"] else {}))

    case.pipe.encode_prompt = encode_prompt
    return dict.fromkeys(negative) | {"negative_prompt": " ", "true_cfg_scale": 4.0}


def broadcast_prompt(case):
    """Return arguments for two outputs from a single embedding. diffusers repeats only embeddings that it computes."""
    embeddings = {name: x[:1] for name, x in case.arguments.items() if name.endswith("embeds")}
    return embeddings | {"num_videos_per_prompt" if "num_frames" in case.arguments else "num_images_per_prompt": 2}


@pytest.mark.parametrize("is_first_call", [True, False], ids=["first-call", "later-call"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    ("name", "make_arguments"),
    [
        ("flux", broadcast_negative_prompt),
        ("qwen", broadcast_negative_prompt),
        ("flux", broadcast_prompt),
        ("wan2.1", broadcast_prompt),
    ],
)
def test_blocks_stay_fused_with_broadcast_prompts(device_config, name, make_arguments, dtype, is_first_call):
    case = make_case(name, device_config.device, dtype, batch=2, steps=2, depth=6).compile()
    if not is_first_call:
        case()
    actual, run = case(**make_arguments(case)), case.run
    assert (len(actual), run.backend) == (2, "fused")
    assert not any("stock" in note for note in run.notes)
    expected = case.compile(backend="stock")(**make_arguments(case))
    assert compute_max_relative_error(actual, expected) < get_tolerance(dtype)
    if dtype == torch.float32 and make_arguments is broadcast_negative_prompt:
        assert compute_max_relative_error(actual, run_stock_loop(case, run.masks, **make_arguments(case))) < 1e-5


def test_onnx_backend_broadcasts_a_prompt_to_two_videos():
    pytest.importorskip("onnxruntime")
    case = make_case("wan2.1", steps=1, depth=3)
    arguments = broadcast_prompt(case)
    actual, expected = case.compile(backend="onnx")(**arguments), case.compile(backend="stock")(**arguments)
    assert compute_max_relative_error(actual, expected) < 1e-5
