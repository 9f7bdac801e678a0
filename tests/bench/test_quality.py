"""The quality benchmark's metrics and baselines, against cases whose answers are known."""

import json
from dataclasses import asdict
from pathlib import Path

import pytest
import torch

from benchmarks.quality import methods, metrics, report, tasks
from benchmarks.quality.experiments import Experiment, build_sections
from s2fast.demo.model import load_pipeline
from tests.support.oracle import compute_max_relative_error
from tests.support.variants import make_noise

RESULTS_DIRECTORY = Path(__file__).parents[2] / "benchmarks/results/quality"


def load_stored_sections():
    return json.loads((RESULTS_DIRECTORY / "quality.json").read_bytes())["sections"]


def test_distances_match_known_values():
    x = make_noise(20000, 2)
    assert metrics.compute_frechet_distance(x, 2 * x + torch.tensor([3.0, 4.0])) == pytest.approx(25 + 2, rel=0.02)
    assert metrics.compute_sliced_wasserstein(x) < 0.03
    assert metrics.compute_sliced_wasserstein(x[:, :1] + 2) == pytest.approx(2, rel=0.02)
    actual = metrics.compute_precision_and_recall(x[:500] / 10, x[500:1000])
    assert actual["precision"] > 0.9 and actual["recall"] < 0.2


def test_mode_shift_is_radial_and_ignores_a_tangential_offset():
    mode = torch.tensor([-3.0, 4.0])
    actual = metrics.compare_with_mode(0.5 * make_noise(20000, 2) + 1.2 * mode + torch.tensor([4.0, 3.0]), mode)
    assert (actual["shift"], actual["width"]) == pytest.approx((1, 0.5), abs=0.02)


def test_a_table_pairs_seeds_at_the_same_scale():
    def make_entry(scale, *distances):
        return {"scale": scale, "steps": 4, "seeds": [{"distance": x, "passes": 4} for x in distances]}

    rows = {"CFG": [make_entry(2, 0, 0), make_entry(1, 10, 20)], "S²": [make_entry(1, 9, 19), make_entry(3, 1, 1)]}
    differences = [line.split("|")[-2].strip() for line in report.format_table(rows, ["CFG"]).splitlines()[2:]]
    assert differences == ["", "", "-1.000 ± 0.000", ""]


def test_stored_report_has_the_planned_experiments_and_scores():
    results, page = load_stored_sections(), (RESULTS_DIRECTORY / "quality-report.md").read_text(encoding="utf-8")
    assert report.SECTIONS.keys() == build_sections().keys()
    for name, rows in build_sections().items():
        actual = {key: [{**x, "seeds": None} for x in row] for key, row in results[name].items()}
        assert actual == {key: [asdict(x) | {"seeds": None} for x in row] for key, row in rows.items()}
        assert report.format_table(results[name], report.SECTIONS[name].baselines) in page


@torch.no_grad()
def test_every_method_runs_and_the_baselines_reduce_to_cfg(tmp_path):
    task, x, labels = (
        tasks.build_toy_task("toy-2d", tmp_path, training_scale=0),
        make_noise(12, 2, 1, 1),
        [0, 1, 2, 3] * 3,
    )
    task.pipe.set_progress_bar_config(disable=True)

    def run_method(method, scale, **options):
        return methods.METHODS[method](task, x, labels, Experiment("", scale=scale, steps=3), 0, **options)[0]

    assert compute_max_relative_error(run_method("seg", 2.0, strength=0), run_method("product", 2.0, s2_scale=0)) < 1e-5
    assert compute_max_relative_error(run_method("autoguidance", 1.0), run_method("product", 1.0, s2_scale=0)) < 1e-5
    assert compute_max_relative_error(run_method("cfg_plus_plus", 0.0), run_method("classifier", 0.0)) < 1e-5
    options_by_method = {
        experiment.method: experiment.options
        for rows in build_sections().values()
        for row in rows.values()
        for experiment in row
    }
    assert all(run_method(method, 1.5, **options).isfinite().all() for method, options in options_by_method.items())


@torch.no_grad()
def test_guidance_of_scalar_samples_is_independent_of_the_batch_size(tmp_path):
    task, x, labels = tasks.build_toy_task("toy-1d", tmp_path, training_scale=0), make_noise(600, 1, 1, 1), [0, 1] * 300
    large_batch, small_batch = (
        methods.sample_s2fast(task, x[:n], labels[:n], Experiment("", scale=2.0, steps=1), 0)[0] for n in (600, 2)
    )
    assert compute_max_relative_error(large_batch[:2], small_batch) < 1e-5


@torch.no_grad()
def test_seg_changes_an_image_and_removes_its_hook():
    task = tasks.Task(load_pipeline(), None, 10, (1, 28, 28), 1, None)
    blurred, unblurred = (
        methods.sample_seg(task, make_noise(1, 1, 28, 28), [0], Experiment("", steps=2), 0, x)[0] for x in (1.0, 0.0)
    )
    assert compute_max_relative_error(blurred, unblurred) > 1e-2
    assert (
        compute_max_relative_error(
            unblurred,
            methods.sample_s2fast(task, make_noise(1, 1, 28, 28), [0], Experiment("", steps=2), 0, s2_scale=0)[0],
        )
        < 1e-5
    )
