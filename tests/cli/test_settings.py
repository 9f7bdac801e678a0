"""`--settings`, and the settings file that `calibrate` writes."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import s2fast
from s2fast.cli import main
from s2fast.cli.loading.model import resolve_model
from s2fast.description import Description
from s2fast.pipelines.settings_checks import get_model_info
from tests.support.commands import QUICK_FLAGS, list_output_files, load_json, read_pixels, write_settings_file
from tests.support.markers import mark_exhaustive

RESULT_RECORD = "outputs/0001-bag-seed0.json"
GENERATE_ARGV = ["generate", "demo", "--prompt", "Bag", "--device", "cpu", "--settings", "chosen.json"]


@pytest.mark.parametrize("fixture_name", [None, "sd3", mark_exhaustive("wan")])
def test_model_info_without_weights_equals_that_of_the_loaded_pipeline(request, fixture_name):
    model = resolve_model(name := str(request.getfixturevalue(fixture_name)) if fixture_name else "demo")
    model_info = model.read_model_info(Description())
    assert model_info.name == name and model_info.block_count > 1
    assert model_info == get_model_info(model.load_pipeline(torch.float32), Description())


def test_generate_uses_the_file_except_for_explicit_flags():
    options = {"s2_scale": 1, "drop_ratio": 0.2, "pool": 4, "protect": [0, 5], "preset": "fast", "s2_seed": 3}
    arguments = {"num_inference_steps": 2, "guidance_scale": 2, "true_cfg_scale": 4}
    write_settings_file(options=options, arguments=arguments, description={"blocks": "transformer_blocks"})
    assert main(GENERATE_ARGV) == 0
    record = load_json(RESULT_RECORD)
    assert options.items() <= record["options"].items() and record["options"]["refresh_every"] == 2
    assert (record["arguments"]["num_inference_steps"], record["arguments"]["guidance_scale"]) == (2, 2)
    assert record["description"]["blocks"] == ["transformer_blocks"]
    # Each of these flags has its default value.
    flags = ["--s2-scale", "0.25", "--preset", "exact", "--guidance-scale", "1.5", "--protect", "--overwrite"]
    assert main([*GENERATE_ARGV, *flags]) == 0
    record = load_json(RESULT_RECORD)
    expected = options | {"s2_scale": 0.25, "preset": "exact", "refresh_every": 1, "protect": []}
    assert expected.items() <= record["options"].items() and record["arguments"]["guidance_scale"] == 1.5


@pytest.mark.parametrize(
    ("sections", "message"),
    [
        ({"model": {"block_count": 24}, "options": {"protect": [0, 3]}}, "was made for 24 blocks"),
        ({"arguments": {"num_inference_steps": 4}, "options": {"step_budget": [0, 1]}}, "was made for 4 steps"),
        ({"arguments": {"num_inference_steps": 10**6}}, "arguments.num_inference_steps must be"),
        ({"options": {"s2_scale": -1}}, "s2_scale must be"),
    ],
)
def test_a_file_that_cannot_apply_fails_before_the_model_is_loaded(sections, message, capsys):
    write_settings_file(**sections)
    assert main([*GENERATE_ARGV, "--steps", "2"]) == 1
    output = capsys.readouterr()
    assert "error: chosen.json" in output.err and message in output.err and "Loading" not in output.out
    assert list_output_files() == []


@pytest.mark.filterwarnings("default::s2fast.S2FastWarning")
def test_another_model_or_step_count_is_a_warning_if_the_options_still_apply(capsys):
    write_settings_file(model={"name": "owner/other"}, arguments={"num_inference_steps": 4}, options={"s2_scale": 1})
    assert main([*GENERATE_ARGV, "--steps", "2"]) == 0
    first_line, second_line = capsys.readouterr().err.splitlines()
    assert "warning: chosen.json was made for owner/other" in first_line and "made for 4 steps" in second_line


@pytest.mark.exhaustive
def test_calibrate_reads_and_writes_a_settings_file(capsys):
    write_settings_file(options={"drop_ratio": 0.2, "protect": [4]}, arguments={"guidance_scale": 1})
    argv = ["calibrate", "demo", "--prompt", "Bag", "--step-budgets", "--settings", "chosen.json", *QUICK_FLAGS]
    assert main(argv) == 0
    calibration, settings = load_json("outputs/calibration.json"), s2fast.load_settings("outputs/settings.json")
    assert settings["protect"] == calibration["protect"] == [0, 4, 11] and settings["drop_ratio"] == 0.2
    assert settings["s2_scale"] == calibration["s2_scale"]
    assert settings["settings"].arguments == {"num_inference_steps": 2, "guidance_scale": 1}
    shutil.copy("outputs/settings.json", "chosen.json")
    assert main(GENERATE_ARGV) == 0 and load_json(RESULT_RECORD)["options"]["protect"] == [0, 4, 11]
    for name in ("calibration.json", "calibration.png"):
        Path("outputs", name).unlink()
    assert main(argv) == 1 and "settings.json exists" in capsys.readouterr().err


@pytest.mark.exhaustive
def test_compare_uses_the_file_and_prints_flags_that_reproduce_its_calibrated_budget():
    budget = {"steps": [0, 1], "step_count": 3}
    options = {"s2_scale": 1, "s2_seed": 3, "step_budget": budget}
    write_settings_file(options=options, arguments={"num_inference_steps": 3})
    assert main(["compare", *GENERATE_ARGV[1:], "--out", "grid"]) == 0
    (setting,) = (x for x in load_json("grid/comparison.json")["settings"] if x["folder"] == "s2")
    assert main([*GENERATE_ARGV[:-2], *setting["flags"].split()]) == 0
    assert load_json(RESULT_RECORD)["run"]["forecast_steps"] == [2]
    assert np.array_equal(read_pixels("outputs/0001-bag-seed0.png"), read_pixels("grid/s2/0001.png"))
    assert main(["compare", *GENERATE_ARGV[1:], "--out", "other", "--steps", "4"]) == 1 and not Path("other").exists()
