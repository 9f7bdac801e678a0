"""Which attention calls `attention_density` makes sparse. tests/ops/ tests the sparse attention itself."""

from dataclasses import dataclass

import pytest
import torch
from diffusers import FirstBlockCacheConfig
from torch.overrides import TorchFunctionMode

import s2fast
from s2fast.layers import sparse_attention as sparse_layer
from s2fast.ops.attention import attention
from tests.census.entry import load_entries
from tests.census.families import z_image
from tests.census.oracle import run_pipeline
from tests.gpu import GPU
from tests.support import tiny
from tests.support.oracle import TOLERANCE, compute_max_relative_error, run_reference_loop
from tests.support.variants import make_noise

TEXT_COUNT = 5  # of the tiny cases
TEMPERATURE = 8


@dataclass
class SparseCall:
    keys: torch.Tensor
    prefix: int
    suffix: int
    order: object = None


@pytest.fixture
def sparse_calls(monkeypatch):
    """Replace the sparse op by attention at another temperature, which does not depend on the order of the tokens."""
    sparse_calls = []

    def attend_sharpened(q, k, v, mask, density, prefix, suffix, order):
        sparse_calls.append(SparseCall(k, prefix, suffix, order))
        return attention(q * TEMPERATURE, k, v, mask)

    monkeypatch.setattr(sparse_layer, "compute_sparse_attention", attend_sharpened)
    monkeypatch.setattr(sparse_layer, "order_tokens", lambda q, k, *_: sparse_layer.TokenOrder(k[:, 0], k[:, 1]))
    monkeypatch.setattr(sparse_layer, "MIN_TOKEN_COUNT", TEXT_COUNT)
    return sparse_calls


class SharpenedSelfAttention(TorchFunctionMode):
    """The fixture's replacement for the reference loop, from `first_step` on."""

    def __init__(self, first_step):
        super().__init__()
        self.first_step, self.step = first_step, 0

    def end_step(self, index, arguments):
        self.step = index + 1

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        if func is torch.nn.functional.scaled_dot_product_attention and self.step >= self.first_step:
            q, k, v = args[:3] or (kwargs.pop(name) for name in ("query", "key", "value"))
            args = (q * TEMPERATURE if k.shape[2] != TEXT_COUNT else q, k, v, *args[3:])
        return func(*args, **kwargs)


def assert_sparse_from_step(case, first_step, **overrides):
    result, run = case(**overrides), case.run
    overrides.pop("s2_seed", None)

    def compute_error(step):
        with SharpenedSelfAttention(step) as mode:
            options = {"on_step_end": mode.end_step, "expect_guidance": bool(run.s2_scale)}
            return compute_max_relative_error(
                result, run_reference_loop(case, run.masks, run.s2_scale, **options, **overrides)
            )

    assert compute_error(first_step) < TOLERANCE < compute_error(first_step + 1) / 2
    assert any("key blocks" in line for line in run.approximations)


def make_case(name, device="cpu", **config):
    return tiny.make_case(name, device, **{"depth": 4, "size": (64, 48), "steps": 6} | config)


@pytest.mark.parametrize("name", ["sd3.5", "wan2.1"])
def test_all_branches_are_sparse_after_the_first_fifth_of_the_steps(device_config, sparse_calls, name):
    case = make_case(name, device_config.device).compile(attention_density=0.5, interval=(0, 1), pool=[(1,), (2,)])
    assert_sparse_from_step(case, 2)
    assert_sparse_from_step(case, 2, s2_seed=1)  # from existing graphs
    assert case.run.cuda_graphs == device_config.graphs


@pytest.mark.parametrize("name", ["sd3", "wan2.1"])
@pytest.mark.parametrize("s2_scale", [0, 0.25])
def test_stock_blocks_are_sparse_too(sparse_calls, no_fused_blocks, name, s2_scale):
    case = make_case(name, steps=5).compile(attention_density=0.5, s2_scale=s2_scale)
    assert_sparse_from_step(case, 1)
    assert case.run.backend == "stock"


@pytest.mark.parametrize(("name", "cond_index"), [("sd3", 1), ("wan2.1", 0)])
def test_a_subnetwork_reuses_the_token_orders_of_cond(sparse_calls, name, cond_index):
    """The calls of the sparse step are blocks 0 to 3 of the full pass, and then blocks 2 and 3 of the sub-network."""
    make_case(name, steps=2).compile(attention_density=0.5, interval=(0, 1), pool=[(1,)])()
    for full, sub in zip(sparse_calls[2:4], sparse_calls[4:6], strict=True):
        assert torch.equal(sub.order.tokens[0], full.keys[cond_index, 0])
        assert not torch.equal(sub.keys[0], full.keys[cond_index])
    assert sparse_calls[0].order is None


def test_a_warmup_captures_the_dense_and_the_sparse_graphs(graph_config, sparse_calls):
    case = make_case("sd3", graph_config.device).compile(attention_density=0.5, interval=(0, 1), pool=[(1,), (2,)])
    s2fast.warmup(case.pipe, **case.make_seeded_arguments({"num_inference_steps": 1}))
    assert_sparse_from_step(case, 2)
    assert case.run.cuda_graphs and not case.run.captures


def test_short_sequences_stay_exact_and_need_no_sparse_graph(graph_config):
    case, options = make_case("sd3", graph_config.device), {"interval": (0, 1), "pool": [(1,)]}
    expected = case.compile(**options)()
    assert torch.equal(case.compile(attention_density=0.2, **options)(), expected)
    assert case.run.captures == 1 and not case.run.approximations
    assert any("attention_density=0.2 has no effect" in note for note in case.run.notes)


@pytest.mark.parametrize("is_fused", [True, False])
@pytest.mark.parametrize("name", ["sd3", "flux", "qwen", "cogvideox", "hunyuan"])
def test_text_tokens_are_exact(monkeypatch, request, sparse_calls, name, is_fused):
    """If attention mixes nothing, only the keys of the text depend on the prompt."""
    if not is_fused:
        request.getfixturevalue("no_fused_blocks")

    def return_values(q, k, v, mask, density, prefix, suffix, order):
        sparse_calls.append(SparseCall(k[-1].flatten(1), prefix, suffix))
        return v[:, : q.shape[1]].contiguous()

    monkeypatch.setattr(sparse_layer, "compute_sparse_attention", return_values)
    case = make_case(name, steps=1, size=(32, 48) if name == "cogvideox" else (64, 48))
    case.compile(attention_density=0.5, s2_scale=0)()  # a dense step, for the self-checks
    monkeypatch.setattr(sparse_layer, "DENSE_STEP_FRACTION", 0)
    case()
    original_calls = sparse_calls[:]
    sparse_calls.clear()
    case(prompt_embeds=case.arguments["prompt_embeds"].flip(1))
    for before, after in zip(original_calls[:4], sparse_calls[:4], strict=True):
        is_text = (before.keys != after.keys).any(1)
        assert is_text.any() and not is_text[before.prefix : len(is_text) - before.suffix].any()
        assert before.prefix + before.suffix == (1 if is_fused else 2) * TEXT_COUNT


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("NucleusMoEImagePipeline", {(11, 5)}),  # its blocks compute no queries for the text
        ("HunyuanDiTPipeline", {(6, 0)}),  # its cross-attention has more keys than queries
        ("HiDreamImagePipeline", {(27, 11)}),  # it adds 3 tokens to its text, and then joins the streams
    ],
)
def test_text_tokens_are_detected_in_stock_blocks(monkeypatch, sparse_calls, name, expected):
    monkeypatch.setattr(sparse_layer, "TEXT_PADDING", 1)
    entry = load_entries()[name]
    run_pipeline(entry.build().compile(attention_density=0.5, s2_scale=0), next(iter(entry.modes.values())).arguments)
    assert {(call.keys.shape[1], call.prefix) for call in sparse_calls} == expected


def test_a_longer_negative_prompt_adds_no_correction(monkeypatch):
    """Z-Image pads the full pass to the longer text, and not the sub-network. The dropped block is the identity."""
    monkeypatch.setattr(sparse_layer, "MIN_TOKEN_COUNT", 256)
    monkeypatch.setattr(z_image, "CONFIG", z_image.CONFIG | {"n_layers": 3, "axes_lens": (512, 64, 64)})
    case = z_image.build_z_image("ZImagePipeline").compile(
        attention_density=0.2, interval=(0, 1), pool=[(1,)], s2_scale=1
    )
    for norm in (case.model.layers[1].attention_norm2, case.model.layers[1].ffn_norm2):
        norm.weight.data.zero_()
    case.arguments |= {"height": 384, "width": 384, "num_inference_steps": 2, "guidance_scale": 1.0}
    case.arguments |= {"prompt_embeds": [make_noise(5, 12)], "negative_prompt_embeds": [make_noise(150, 12, seed=2)]}
    assert compute_max_relative_error(case(s2_scale=0), case()) < TOLERANCE
    assert any("key blocks" in line for line in case.run.approximations)


def test_texts_between_images_leave_attention_dense(sparse_calls):
    case = z_image.build_z_image("ZImageOmniPipeline", lengths=(3, 5, 2), image=z_image.make_image().resize((64, 64)))
    case.compile(attention_density=0.2, s2_scale=0)()
    assert not sparse_calls and not case.run.approximations


def test_a_model_with_cross_attention_has_no_exact_tokens(sparse_calls):
    make_case("wan2.1").compile(attention_density=0.5)()
    assert {(call.keys.shape[1], call.prefix, call.suffix) for call in sparse_calls} == {(24, 0, 0)}


def test_a_step_cache_gets_sparse_attention(sparse_calls):
    case = make_case("wan2.1")
    case.model.enable_cache(FirstBlockCacheConfig(threshold=0))
    result = case.compile(attention_density=0.5)()
    assert any("key blocks" in line for line in case.run.approximations)
    case.model.disable_cache()
    assert compute_max_relative_error(result, case()) < TOLERANCE


def test_the_presets_leave_attention_dense_on_a_cpu(monkeypatch, sparse_calls):
    monkeypatch.setattr(sparse_layer, "PRESET_MIN_TOKEN_COUNT", TEXT_COUNT)
    make_case("wan2.1").compile(preset="fast")()
    assert not sparse_calls


@pytest.mark.gpu
@pytest.mark.skipif(GPU != "cuda", reason="the presets go by the device type")
@pytest.mark.parametrize(("options", "is_sparse"), [({}, True), ({"attention_density": 1}, False)])
def test_the_presets_are_sparse_on_a_gpu(options, is_sparse):
    case = make_case("wan2.1", GPU, dtype=torch.bfloat16, size=(1024, 1536), rope_max_seq_len=128)
    assert case.compile(preset="fast", **options)().isfinite().all()
    assert any("key blocks" in line for line in case.run.approximations) == is_sparse


def test_the_real_op_is_close_to_dense_attention(device_config):
    case = make_case("wan2.1", device_config.device, depth=3, size=(384, 384), steps=2)
    expected = case.compile()()
    assert 0 < compute_max_relative_error(case.compile(attention_density=0.3)(), expected) < 0.05
    assert case.run.cuda_graphs == device_config.graphs
    assert torch.equal(case.compile(attention_density=1)(), expected)


def test_an_explicit_density_raises_where_attention_cannot_be_replaced():
    case = make_case("sd3").compile(attention_density=0.5)
    hook = case.model.transformer_blocks[1].attn.register_forward_hook(lambda *_: None)
    with hook, pytest.raises(s2fast.BackendError, match=r"attention_density=0\.5 is not supported: attn"):
        case()
    with torch.autocast("cpu"), pytest.raises(s2fast.BackendError, match="autocast"):
        case()
    assert case().isfinite().all()


@pytest.mark.parametrize(
    "options",
    [{"attention_density": value} for value in (0, 1.5, "0.2", True, float("nan"))]
    + [{"attention_density": 0.5, "backend": backend} for backend in ("stock", "compiled", "onnx")],
    ids=str,
)
def test_invalid_densities_are_rejected(options):
    with pytest.raises(s2fast.OptionError, match="attention_density"):
        make_case("sd3").compile(**options)
