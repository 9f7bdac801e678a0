"""One census pipeline for each pattern of transformer calls. `make census` checks all pipelines."""

import pytest
import torch

from tests.census import low_precision
from tests.census.comparison import Status, check_mode
from tests.census.entry import load_entries
from tests.census.low_precision import check_dtype
from tests.census.page import list_modular_pipelines, list_pipelines

PIPELINES_BY_PATTERN = {
    "lists of samples, cond first, truncation, a clamp in Python": "ZImagePipeline",
    "double- and single-stream blocks, two calls": "Flux2KleinPipeline",
    "a cache in the result": "Flux2KleinKVPipeline",
    "a cache that the pass fills, and results of two lengths": "QwenImage21Pipeline",
    "calls that only fill a cache": "GlmImagePipeline",
    "video with audio, and four branches": "LTX2Pipeline",
    "a renormalized and negated sum": "Lumina2Pipeline",
    "a batch on the second dimension": "HiDreamImagePipeline",
    "a scheduler that converts the branches first": "CosmosTextToWorldPipeline",
    "a scheduler for each frame, and segments": "SkyReelsV2DiffusionForcingPipeline",
    "processors that split the batch": "StableDiffusion3PAGPipeline",
    "long skip connections, and a list that the forward empties": "HunyuanDiTControlNetPipeline",
    "a second network for uncond": "Ideogram4Pipeline",
    "sequential tiles, with unbatched rotary angles": "LTXI2VLongMultiPromptPipeline",
    "an image scale above the text scale": "OmniGenPipeline",
    "a guider": "HunyuanVideo15Pipeline",
    "modular blocks, with a guider for each expert": "Wan22ModularPipeline",
}


@pytest.mark.parametrize("name", PIPELINES_BY_PATTERN.values())
def test_pipeline_matches_the_reference_loop(name):
    entry = load_entries()[name]
    results = {mode_name: check_mode(entry, mode) for mode_name, mode in entry.modes.items()}
    assert all(result.status == Status.PASSED for result in results.values()), results


def test_bf16_check_accepts_s2fast_and_rejects_wrong_corrections(monkeypatch):
    entry, judge_result, outputs = load_entries()["StableDiffusion3Pipeline"], low_precision.judge_result, []
    monkeypatch.setattr(low_precision, "judge_result", lambda *args: outputs.extend(args) or judge_result(*args))
    result = check_dtype(entry, torch.bfloat16)
    assert result.status == Status.PASSED, result

    actual, expected, exact, stock, from_uncond = outputs
    wrong_outputs = {f"correction times {x}": torch.lerp(stock, actual, x) for x in (-1.0, 0.0, 0.85, 1.15)}
    for fault, output in (wrong_outputs | {"correction from uncond": from_uncond}).items():
        assert judge_result(output, expected, exact, stock, from_uncond).status == Status.FAILED, fault


def test_every_entry_is_a_pipeline_of_the_installed_diffusers():
    assert load_entries().keys() <= {*list_pipelines(), *list_modular_pipelines()}
