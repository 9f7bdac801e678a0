"""What `s2fast bench --fidelity` computes and writes."""

import copy
import json
import shlex

import pytest
import torch

import s2fast
from s2fast.bench import approximations, cache_baselines, fidelity
from s2fast.bench.approximations import measure_approximations
from s2fast.bench.fidelity import FidelityBenchmark, FidelityPoint, interpolate_psnr
from s2fast.bench.fidelity_report import format_approximations
from s2fast.calibration.step_search import compute_psnr
from s2fast.cli import main
from s2fast.layers import quantization_formats
from tests.support import saved_models
from tests.support.tiny import make_case

pytest.importorskip("cache_dit")


@pytest.fixture(autouse=True)
def _small_sweeps(monkeypatch):
    monkeypatch.setattr(fidelity, "STEP_FRACTIONS", (0.5, 1.0))
    monkeypatch.setattr(cache_baselines, "THRESHOLDS", (0.9,))
    monkeypatch.setattr(approximations, "DENSITIES", (0.2,))
    monkeypatch.setattr(approximations, "STEP_BUDGETS", (0.5,))


def test_every_baseline_runs_and_its_work_is_counted():
    case = make_case("wan2.1", depth=4, steps=6)
    stock_result, result = case(), FidelityBenchmark(case.pipe, case.arguments).measure_methods()
    methods = result["methods"]
    assert not result["notes"] and len(methods) == 15 and case().equal(stock_result)
    assert [(x.work, x.psnr == 100) for x in methods["CFG, fewer DPM steps"]] == [(0.5, False), (1, True)]
    for name in ("cache-dit DBCache", "cache-dit DBCache and TaylorSeer", "FirstBlockCache", "MagCache", "SeaCache"):
        assert all(0.15 < x.work < 1 and x.psnr < 100 for x in methods[f"CFG, {name}"]), name


def test_each_approximation_is_measured_against_exact_s2_with_its_options(monkeypatch):
    monkeypatch.setattr(quantization_formats, "MIN_WIDTH", 32)
    case = make_case("sd3", depth=4, steps=4, size=(512, 512))
    measurements = {item.name: item for item in measure_approximations(case.pipe, case.arguments)}
    for name in approximations.RUN_PHRASES:
        assert not measurements[name].inactive and 10 < measurements[name].psnr < 100, name
    turbo = measurements["turbo, sparse attention"]
    assert turbo.inactive == ["forecasts"]  # turbo computes at least 8 steps
    expected, actual = (
        s2fast.compile(copy.copy(case.pipe), **options)(**case.arguments, generator=torch.Generator().manual_seed(0))[0]
        for options in ({}, turbo.options)
    )
    assert turbo.psnr == compute_psnr(actual, expected)


def test_an_approximation_without_effect_gets_no_psnr():
    case = make_case("sd3", depth=4, steps=2)
    rows = format_approximations(measure_approximations(case.pipe, case.arguments, backend="stock")).splitlines()
    assert "| 8-bit layers | `backend='stock', quantization='auto'` |  |  |  | No effect here: 8-bit layers |" in rows
    assert any(row.startswith("| sparse attention |") and "|  |  |  | Cannot run: " in row for row in rows)


def test_psnr_is_interpolated_on_the_pareto_frontier():
    points = [FidelityPoint({}, work, 0, psnr) for work, psnr in ((0.2, 20), (0.4, 15), (0.6, 40), (0.6, 30))]
    assert [interpolate_psnr(points, work) for work in (0.1, 0.4, 0.9)] == [None, pytest.approx(30), 40]


def test_command_writes_json_markdown_and_chart_for_a_saved_model(tmp_path):
    model, output_directory = saved_models.save_pipeline(saved_models.build_sd3, tmp_path / "model"), tmp_path / "out"
    flags = ["--steps", "2", "--height", "8", "--width", "8", "--dtype", "fp32", "--out", str(output_directory)]
    assert main(["bench", model, "--fidelity", "--prompt=-a <b>", "--prompt", "本", *flags]) == 0
    (path,) = output_directory.glob("fidelity-*.json")
    result = json.loads(path.read_bytes())
    assert result["format"] == 1 and "batch 2" in result["title"] and not result["notes"]
    assert shlex.split(result["command"])[-3:] == ["--prompt=-a <b>", "--prompt=本", "--fidelity"]
    assert f"({path.stem}.png)" in path.with_suffix(".md").read_text("utf-8") and path.with_suffix(".png").exists()
    (sparse, *_) = (item for item in result["approximations"] if item["name"] == "sparse attention")
    assert sparse["psnr"] is None and sparse["inactive"] == ["sparse attention"]
