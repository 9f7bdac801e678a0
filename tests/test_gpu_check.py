"""The runner of `make gpu-check`, with fake tests and benchmarks. No test here asserts on a speed."""

import json
import math
import subprocess
import time
from itertools import pairwise

import pytest
import torch

from benchmarks.gpu.cases import CASES, COMPILED_S2, FAST, FP8, FP8_CACHE, Case, Target
from benchmarks.gpu.pipelines import PipelineBenchmark
from benchmarks.gpu.profiling import summarize_kernels
from benchmarks.gpu.scheduler import Limits, Scheduler
from benchmarks.gpu.stage import run_speed_stage
from benchmarks.gpu.targets import compute_speedup
from benchmarks.gpu.worker import read_crashes
from benchmarks.gpu.workload import (
    compute_workload,
    create_baseline_masks,
    select_default_mask_options,
    select_seed,
    select_shallow_options,
)
from s2fast.bench.model_configs import MODEL_CONFIGS
from tests.gpu import DRY_RUN_VARIABLE
from tests.gpu.__main__ import main
from tests.gpu.stage import run_tests_stage
from tests.gpu.summary import MAX_SUMMARY_LENGTH, StageSummary, format_summaries

FAKE_TESTS = """
import os, time, pytest
import tests.gpu.plugin
pytestmark = pytest.mark.gpu
def test_fails(): assert 1 == 2
def test_crashes(): os._exit(9)
def test_loses_context(): tests.gpu.plugin.get_cuda_error = lambda: "an illegal memory access"
def test_measures(record_property): record_property("speed", 3)
def test_hangs(): time.sleep(600)
def test_follows_the_hang(): pass
"""
FAKE_BENCHMARK = """
import os, time

class FakeBenchmark:
    def __init__(self, case, scratch_directory):
        self.name, self.directory = case.name, scratch_directory
        self.result = {"errors": {}, "device_memory_gib": 10, "machine": {"GPU": "fake"}}

    def run_load_phase(self):
        if self.name == "skips":
            self.result["skipped"] = "a package is missing"

    def run_warm_up_phase(self):
        self.result["warm_up_start"] = time.monotonic()
        if self.name == "crashes":
            os._exit(9)
        if self.name == "method-crashes":
            path = self.directory / f"{self.name}-crashes" / "s2fast-fast"
            if not path.exists():
                path.parent.mkdir(exist_ok=True)
                path.write_text("an illegal memory access")
                os._exit(9)
            self.result["errors"][path.name] = path.read_text()
        if self.name == "raises":
            raise ValueError("a bad shape")
        if self.name == "out-of-memory" and not (self.directory / "retry").exists():
            (self.directory / "retry").touch()
            raise RuntimeError("CUDA out of memory")
        while self.name == "slow" and not (self.directory / "measured").exists():
            with open(self.directory / "activity", "a") as file:
                file.write(".")
            time.sleep(0.01)

    def run_measure_phase(self):
        start, activity = time.monotonic(), self.directory / "activity"
        activity.touch()
        time.sleep(0.1)
        size = activity.stat().st_size
        time.sleep(600 if self.name == "hangs" else 0.1)
        self.result |= {"interval": (start, time.monotonic()), "was_alone": activity.stat().st_size == size}
        (self.directory / "measured").touch()
        facts = {"backend": "fused", "attention": "cudnn", "cuda_graphs": True}
        self.result["contenders"] = {"s2fast": {"seconds": [1, 2, 9], **facts}, "compiled-s2": {"seconds": [3]}}
        workload = {"subnetwork_fraction": 0.5, "prefix_fraction": 0.2}
        self.result |= {"size": "", "workload": workload, "default_workload": workload}
        self.result |= dict.fromkeys(("depth", "full_depth", "step_count", "default_step_count"), 4)

    def run_profile_phase(self):
        kernels = [{"name": f"kernel-of-{self.name}", "ms": 1, "count": 1}]
        profile = {"step_count": 1, "seconds": 1, "kernel_ms": 1, "category_ms": {}, "top_kernels": kernels}
        self.result["profiles"] = {"s2fast": profile}
"""


@pytest.fixture
def run_fake_tests(tmp_path, monkeypatch):
    (tmp_path / "test_fake.py").write_text(FAKE_TESTS)
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")  # the other plugins slow each start
    monkeypatch.setenv("PYTEST_PLUGINS", "xdist.plugin")
    monkeypatch.setenv(DRY_RUN_VARIABLE, "1")

    def run_stage(expression):
        arguments = [str(tmp_path), f"--rootdir={tmp_path}", "-k", expression]
        summary = run_tests_stage(arguments, tmp_path, math.inf, worker_count=1, is_dry_run=True)
        return summary, read_tests(tmp_path)

    return run_stage


def read_tests(directory):
    tests = json.loads((directory / "tests.json").read_bytes())["tests"]
    return {name.partition("::test_")[2]: test for name, test in tests.items()}


@pytest.mark.exhaustive
def test_tests_stage_continues_after_a_failure_a_crash_and_a_lost_context(run_fake_tests):
    summary, tests = run_fake_tests("not hang")
    outcomes = {name: test["outcome"] for name, test in tests.items()}
    assert outcomes == {"fails": "failed", "crashes": "failed", "loses_context": "failed", "measures": "passed"}
    assert tests["measures"]["figures"] == {"speed": 3}
    assert not summary.passed and "3 failed, 1 passed" in summary.lines[0]
    assert "  assert 1 == 2" in summary.lines and any("illegal memory access" in line for line in summary.lines)


@pytest.mark.exhaustive
def test_tests_stage_skips_a_module_that_imports_a_missing_package(run_fake_tests, tmp_path):
    (tmp_path / "test_optional.py").write_text("import a_missing_package")
    summary, _ = run_fake_tests("measures")
    assert summary.passed and "1 skipped, 1 passed" in summary.lines[0]


@pytest.mark.exhaustive
def test_tests_stage_keeps_its_results_after_a_timeout(run_fake_tests, monkeypatch, tmp_path):
    original_wait = subprocess.Popen.wait

    def time_out_at_the_hang(process, timeout=None):
        monkeypatch.setattr(subprocess.Popen, "wait", original_wait)
        while read_tests(tmp_path).get("hangs", {}).get("outcome") != "interrupted":
            assert process.poll() is None
            time.sleep(0.1)
        raise subprocess.TimeoutExpired("pytest", timeout)

    monkeypatch.setattr(subprocess.Popen, "wait", time_out_at_the_hang)
    summary, tests = run_fake_tests("measures or hang")
    assert [test["outcome"] for test in tests.values()] == ["passed", "interrupted", "not run"]
    assert not summary.passed and "timed out" in summary.lines[0]


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_tests_stage_fails_without_a_gpu(run_fake_tests, monkeypatch):
    monkeypatch.delenv(DRY_RUN_VARIABLE)
    summary, tests = run_fake_tests("measures")
    assert not summary.passed and not tests and "no CUDA device" in summary.lines[1]


@pytest.fixture
def make_case(tmp_path, monkeypatch):
    (tmp_path / "fake_benchmark.py").write_text(FAKE_BENCHMARK)
    monkeypatch.syspath_prepend(tmp_path)

    def make_fake_case(name, memory_gib=1, min_speedup=1.15):
        targets = [Target("s2fast", COMPILED_S2, min_speedup)]
        return Case(name, memory_gib, targets=targets, benchmark="fake_benchmark:FakeBenchmark")

    return make_fake_case


def run_speed_cases(cases, directory, **limits):
    summary = run_speed_stage(cases, directory, Limits(math.inf, 8, **limits), is_dry_run=False)
    return summary, json.loads((directory / "speed.json").read_bytes())["cases"]


def test_speed_stage_loses_only_the_case_that_fails(make_case, tmp_path):
    names = ("crashes", "raises", "hangs", "skips", "out-of-memory", "passes")
    summary, results = run_speed_cases([make_case(name) for name in names], tmp_path, phase_timeout=3)
    assert {name for name in names if "contenders" in results[name]} == {"out-of-memory", "passes"}
    assert {name for name in names if results[name]["errors"]} == {"crashes", "raises", "hangs"}
    assert not summary.passed
    for message in ("exited with code 9", "ValueError: a bad shape", "before its timeout", "a package is missing"):
        assert any(message in line for line in summary.lines)


def test_a_case_is_repeated_without_the_method_that_crashed_it(make_case, tmp_path):
    summary, results = run_speed_cases([make_case("method-crashes")], tmp_path)
    assert results["method-crashes"]["errors"] == {"s2fast-fast": "an illegal memory access"}
    assert COMPILED_S2 in results["method-crashes"]["contenders"] and not summary.passed


def test_a_failing_method_is_recorded_and_only_a_crash_leaves_its_file(tmp_path):
    benchmark = PipelineBenchmark(CASES[0], tmp_path)
    benchmark.device = torch.device("cpu")
    with benchmark.guard_method(COMPILED_S2):
        raise ValueError("a bad shape")
    with pytest.raises(SystemExit), benchmark.guard_method(FAST):
        raise SystemExit
    assert "a bad shape" in benchmark.result["errors"][COMPILED_S2] and COMPILED_S2 not in benchmark.iter_methods()
    assert list(read_crashes(tmp_path, CASES[0])) == [FAST]


def test_a_shorter_call_is_scaled_to_the_step_count_of_its_case():
    methods = {COMPILED_S2: {"seconds": [7.5], "step_count": 5}, FAST: {"seconds": [6], "step_count": 10}}
    assert compute_speedup({"step_count": 50, "contenders": methods}, FAST, COMPILED_S2) == 2.5


def test_the_shorter_wan_calls_do_not_favor_the_fast_preset():
    (step_counts,) = (case.step_counts for case in CASES if case.name == "wan-1.3b-presets")
    for name in (COMPILED_S2, FP8, FP8_CACHE):
        masks = create_baseline_masks([30], step_counts[name], 50)
        assert sum(map(bool, masks)) == 0.8 * step_counts[name]
    default = compute_workload([30], 50, preset="fast")
    seed = select_seed([30], step_counts[FAST], default, preset="fast")
    reduced = compute_workload([30], step_counts[FAST], preset="fast", s2_seed=seed)
    assert 0 <= reduced.subnetwork_fraction - default.subnetwork_fraction < 0.01
    assert step_counts[FAST] % 5 == 0  # exactly 20% of the steps have dense attention


def test_cases_warm_up_together_if_they_fit_in_memory_and_are_timed_alone(make_case, tmp_path):
    summary, results = run_speed_cases([make_case("a", 5), make_case("b", 5), make_case("c", 4)], tmp_path)
    assert results["c"]["warm_up_start"] < results["a"]["interval"][0]
    assert results["b"]["warm_up_start"] > results["c"]["interval"][1]
    assert all(end <= start for (_, end), (start, _) in pairwise(results[name]["interval"] for name in "acb"))
    assert summary.passed


def test_a_slow_warm_up_is_suspended_while_other_cases_are_timed(make_case, tmp_path):
    _, results = run_speed_cases([make_case("slow"), make_case("fast")], tmp_path, warmup_timeout=0.5)
    assert results["fast"]["was_alone"]
    assert results["slow"]["interval"][0] > results["fast"]["interval"][1]


def test_speed_stage_keeps_its_results_after_a_timeout(make_case, tmp_path):
    def time_out_after_the_first_case(results):
        if "contenders" in results["first"]:
            scheduler.deadline = 0

    cases = [make_case("first"), make_case("hangs"), make_case("queued", 9)]
    scheduler = Scheduler(cases, Limits(math.inf, 8), tmp_path, tmp_path / "log", time_out_after_the_first_case)
    scheduler.run_cases()
    assert "contenders" in scheduler.results["first"]
    assert all("timeout" in str(scheduler.results[name]["errors"]) for name in ("hangs", "queued"))
    assert not any(worker.process.is_alive() for worker in scheduler.workers.values())


def test_a_missed_target_fails_the_stage_and_the_report_shows_its_kernels(make_case, tmp_path):
    summary, _ = run_speed_cases([make_case("met", min_speedup=1.5), make_case("missed", min_speedup=1.6)], tmp_path)
    report = (tmp_path / "speed.md").read_text(encoding="utf-8")
    assert not summary.passed
    assert [line for line in summary.lines if "MISS" in line] == [
        "  MISS s2fast speedup over compiled-s2: 1.5 (target ≥ 1.6)"
    ]
    assert report.count("**Missed**") == 1 and "kernel-of-missed" in report and "kernel-of-met" not in report


def test_every_bench_model_except_the_demo_has_a_case():
    assert MODEL_CONFIGS.keys() - {case.name for case in CASES} == {"demo"}


@pytest.mark.parametrize(
    ("full_counts", "default_step_count", "depth", "step_count"),
    [([30], 50, 30, 4), ([24], 28, 24, 10), ([19, 38], 28, 6, 10), ([40], 50, 4, 2), ([20, 40], 50, 4, 3)],
)
def test_a_reduced_call_does_not_favor_s2fast(full_counts, default_step_count, depth, step_count):
    default = compute_workload(full_counts, default_step_count)
    if depth == sum(full_counts):
        options = select_default_mask_options(full_counts, step_count, default)
    else:
        options = select_shallow_options(depth, step_count, default)
    reduced = compute_workload([depth], step_count, **options)
    assert 0 <= reduced.subnetwork_fraction - default.subnetwork_fraction < 0.1
    assert 0 <= default.prefix_fraction - reduced.prefix_fraction < 0.1


@pytest.mark.parametrize(
    ("kernel", "category"),
    [
        ("cudnn_generated_fort_native_sdpa_sm90_flash_fprop_wgmma_f16_knob_7", "attention"),
        ("fmha_cutlassF_bf16_aligned_64x128_rf_sm80", "attention"),
        ("triton_poi_fused__scaled_dot_product_cudnn_attention_cat_2", "Inductor"),
        ("nvjet_tst_256x128_64x4_1x2_h_bz_coopA_bias_TNT", "GEMM"),
        ("sm90_xmma_fprop_implicit_gemm_bf16bf16", "convolution"),
        ("_gated_conv", "s2fast Triton"),
        ("Memcpy DtoD (Device -> Device)", "copy"),
    ],
)
def test_profile_sums_a_kernel_under_its_category(kernel, category):
    assert summarize_kernels([(kernel, 1), (kernel, 2)])["category_ms"] == {category: 3}


def test_a_long_summary_keeps_the_totals_of_each_stage():
    text = format_summaries([StageSummary(False, [name, *["error"] * 5000]) for name in ("tests: 1", "speed: 2")])
    assert len(text) < MAX_SUMMARY_LENGTH + 100 and "tests: 1" in text and "speed: 2" in text


@pytest.mark.exhaustive
def test_a_real_case_passes_its_dry_run(tmp_path, monkeypatch):
    for name in (DRY_RUN_VARIABLE, "CUDA_VISIBLE_DEVICES"):  # `main` sets them, and monkeypatch restores them
        monkeypatch.setenv(name, "")
    assert main(["speed", "--cases", "dit-xl", "--out", str(tmp_path), "--rehearse"]) == 0
    result = json.loads((tmp_path / "speed.json").read_bytes())["cases"]["dit-xl"]
    assert result["contenders"]["s2fast"]["cuda_graphs"] and result["contenders"][COMPILED_S2]["cuda_graphs"]
    assert all(result["profiles"][name]["top_kernels"] for name in ("s2fast", COMPILED_S2))
