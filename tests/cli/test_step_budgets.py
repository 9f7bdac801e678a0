"""`--step-budget FILE:FRACTION`, which reads a result of `s2fast calibrate`."""

import json
from dataclasses import asdict
from pathlib import Path

import numpy as np
import pytest

from s2fast.cli import main
from tests.support.commands import SIZE_FLAGS, generate_from_record, load_json, load_saved_pipeline, read_pixels
from tests.support.step_budgets import make_placement
from tests.support.tiny import PipelineCase

CALL_FLAGS = ["--prompt", "a", "--steps", "8", "--device", "cpu", *SIZE_FLAGS]


@pytest.fixture
def fitted_budget(sd3):
    """An item of `step_budgets` in calibration.json."""
    arguments = {"prompt": "a", "num_inference_steps": 8, "height": 16, "width": 32, "output_type": "latent"}
    return {"share": 0.6} | asdict(make_placement(PipelineCase(load_saved_pipeline(sd3), arguments)))


def write_calibration(*budgets):
    Path("calibration.json").write_text(json.dumps({"format": 1, "step_budgets": budgets}))


def test_generate_records_the_fitted_weights_and_resumes_only_if_they_are_equal(sd3, fitted_budget, capsys):
    write_calibration(fitted_budget)
    argv = ["generate", sd3, *CALL_FLAGS, "--step-budget", "calibration.json:0.6"]
    assert main(argv) == main(argv) == 0 and "Keeping 1 existing results" in capsys.readouterr().out
    record = load_json("outputs/0001-a-seed0.json")
    assert record["run"]["forecast_steps"] == [2, 4, 7]
    expected = generate_from_record(load_saved_pipeline(sd3), record)
    assert np.array_equal(read_pixels("outputs/0001-a-seed0.png"), expected)
    write_calibration(fitted_budget | {"fit": fitted_budget["fit"] | {"correction_weights": [[]] * 8}})
    assert main(argv) != 0 and "differs in step_budget" in capsys.readouterr().err


def test_compare_accepts_fitted_and_legacy_budgets_and_resumes(sd3, fitted_budget):
    write_calibration(fitted_budget, {"share": 0.3, "steps": [0, 3], "psnr": 20.0, "default_psnr": 19.0})
    argv = ["compare", sd3, *CALL_FLAGS, "--step-budget", "calibration.json:0.6", "calibration.json:0.3"]
    assert main(argv) == 0
    settings = load_json("outputs/comparison.json")["settings"]
    fitted, legacy = (setting for setting in settings if setting["folder"].startswith("s2"))
    assert fitted["folder"] == "s2_step-budget-calibrated1" and "--step-budget calibration.json:0.6" in fitted["flags"]
    assert fitted["results"][0]["run"]["forecast_steps"] == [2, 4, 7] and legacy["options"]["step_budget"] == [0, 3]
    assert main(argv) == 0 and load_json("outputs/comparison.json")["settings"] == settings


@pytest.mark.parametrize(
    ("reference", "message"),
    [
        ("missing.json:0.6", "cannot read missing.json"),
        ("other.json:0.6", "not a calibration.json"),
        ("calibration.json:0.5", "Available fractions: 0.6"),
        ("calibration.json:half", "above 0 and at most 1"),
        ("calibration.json:0.6", "invalid keys"),
    ],
)
def test_an_invalid_reference_is_an_error_that_names_the_cause(reference, message, capsys):
    write_calibration({"share": 0.6})
    Path("other.json").write_text("[]")
    try:
        exit_code = main(["generate", "demo", "--prompt", "Bag", "--step-budget", reference])
    except SystemExit as error:  # from argparse
        exit_code = error.code
    assert exit_code != 0 and message in capsys.readouterr().err
