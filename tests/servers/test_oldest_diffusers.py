"""The parts of s2fast that depend on diffusers' internals work on the oldest release that pyproject.toml allows."""

import tomllib
from pathlib import Path

import diffusers
import pytest
import torch

import s2fast
from s2fast.cli.loading.model import resolve_model
from s2fast.utils.private_apis import PRIVATE_APIS, get_missing_api_reason
from tests.blocks.tiny_models import MODEL_FACTORIES, prepare_model, run_fused_model, run_model
from tests.support.modular import make_modular_cases
from tests.support.oracle import compute_max_relative_error, run_reference_loop
from tests.support.tiny import make_case

FAMILIES = (
    *("chroma", "cogvideox", "flux", "flux2-klein", "hunyuan", "hunyuan1.5", "ltx", "ltx2", "pixart", "sana"),
    "z-image",
)


def test_the_installed_release_is_the_lower_bound():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    assert f"diffusers>={diffusers.__version__.removesuffix('.0')}" in project["dependencies"]


def test_only_serve_lacks_a_private_api():
    features = [name for name, apis in PRIVATE_APIS.items() if any(api.startswith("diffusers") for api in apis)]
    assert [name for name in features if get_missing_api_reason(name)] == ["serve"]


def test_serve_names_the_release_that_it_needs():
    with pytest.raises(s2fast.UnsupportedError, match=r"0\.44"):
        s2fast.serve(["model"])


def test_commands_load_a_model_in_the_requested_dtype(model_path):
    source = resolve_model(model_path)
    assert source.load_pipeline(torch.bfloat16).transformer.dtype == torch.bfloat16
    assert source.read_model_info(s2fast.Description()).block_count == 10


@pytest.mark.parametrize("name", FAMILIES)
@torch.no_grad()
def test_fused_model_matches_stock_forward(name, monkeypatch):
    stock_class = diffusers.LTX2VideoTransformer3DModel
    monkeypatch.setattr(diffusers, stock_class.__name__, lambda perturbed_attn, **config: stock_class(**config))
    torch.manual_seed(0)
    model, inputs = prepare_model(MODEL_FACTORIES[name])
    inputs.pop("sigma", None)  # like `perturbed_attn`, this came with LTX-2.3
    for parameter_name, parameter in model.named_parameters():
        if parameter_name.endswith("pad_token"):  # Z-Image leaves these uninitialized
            parameter.normal_()
    assert 0 < compute_max_relative_error(run_fused_model(model, inputs), run_model(model, inputs)) < 1e-5


def test_qwen_with_a_text_mask_runs_stock_blocks_with_a_warning():
    """This release passes the mask in `joint_attention_kwargs`."""
    case = make_case("qwen", depth=4, steps=2).compile()
    mask = torch.tensor([[1, 1, 1, 0, 0]])
    case.arguments |= {"prompt_embeds_mask": mask, "negative_prompt_embeds_mask": mask}
    with pytest.warns(s2fast.S2FastWarning, match="run stock.*joint_attention_kwargs"):
        result = case()
    assert compute_max_relative_error(result, case.compile(backend="stock")()) < 1e-5


def test_the_guider_matches_the_reference_loop():
    case, standard = make_modular_cases("wan2.1", guider=s2fast.S2Guidance, depth=4)
    result, run = case(), case.pipe.guider.run
    assert compute_max_relative_error(result, run_reference_loop(standard, run.masks)) < 1e-5
    assert compute_max_relative_error(result, standard()) > 1e-4
    assert run.backend == "fused"


def test_first_block_cache_skips_blocks_only_above_its_threshold():
    case = make_case("wan2.1", depth=4).compile()
    expected, block_count = case(), case.run.block_evaluations
    case.model.enable_cache(diffusers.FirstBlockCacheConfig(threshold=0.0))
    assert compute_max_relative_error(case(), expected) < 1e-5
    case.model.disable_cache()
    case.model.enable_cache(diffusers.FirstBlockCacheConfig(threshold=1e9))
    assert case().isfinite().all() and case.run.block_evaluations < block_count
