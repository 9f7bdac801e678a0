"""What `s2fast bench` computes and writes. No test here asserts on a time."""

import json
import shlex
import shutil
import socket
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch

from s2fast.bench import fp8, report, torch_compile
from s2fast.bench.benchmark import SpeedBenchmark
from s2fast.bench.model_configs import MODEL_CONFIGS
from s2fast.bench.step_cache import CachedS2, create_static_settings, select_computed_steps
from s2fast.bench.stock_s2 import run_stock_s2
from s2fast.cli import main
from s2fast.errors import BackendError
from s2fast.guidance.forecast.step_budget import get_computed_steps
from s2fast.layers.attention import AttentionKernel
from s2fast.layers.kernel_selection import FLASH_3, FLASH_4
from tests.support import saved_models
from tests.support.fp8_gemm import emulate_fp8_gemm
from tests.support.markers import mark_exhaustive
from tests.support.tiny import make_case

OLD_RESULTS_DIRECTORY = Path(__file__).parents[1] / "data/bench-0.2.0"
QUICK_FLAGS = ["--steps", "1", "--rounds", "2", "--device", "cpu", "--contenders", "stock-cfg", "stock-s2"]


@pytest.fixture(autouse=True)
def empty_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    ("name", "expected_billions"),
    [
        ("sd3-medium", 2.03),
        ("sd3.5-medium", 2.24),
        ("sd3.5-large", 8.06),
        ("wan-1.3b", 1.42),
        ("wan-14b", 14.29),
        ("dit-xl", 0.75),
    ],
)
def test_model_configs_have_the_published_parameter_counts(name, expected_billions):
    pipe = MODEL_CONFIGS[name].build_pipeline(torch.bfloat16, "meta")
    assert round(pipe.transformer.num_parameters() / 1e9, 2) == expected_billions


@pytest.mark.parametrize("name", ["sd3", "wan2.1", "dit"])
def test_errors_are_measured_against_fp32_on_the_same_noise(name):
    case = make_case(name, dtype=torch.bfloat16, steps=2)
    original_weights = {key: value.clone() for key, value in case.model.state_dict().items()}
    speed_benchmark = SpeedBenchmark(case.pipe, case.arguments)
    measurements = speed_benchmark.measure_methods(["stock-s2", "stock-cfg"], repeat_count=2)["contenders"]
    assert 1e-4 < measurements["s2fast"].error < 1.25 * measurements["stock-s2"].error < 0.1
    assert [len(measurement.seconds) for measurement in measurements.values()] == [2, 2, 2]
    torch.testing.assert_close(dict(case.model.state_dict()), original_weights, rtol=0, atol=0)


def test_flop_count_excludes_the_reused_prefix():
    def count_flops(depth, mask):
        case = make_case("dit", steps=1, depth=depth, size=(64, 64))
        return SpeedBenchmark(case.pipe, case.arguments, pool=[mask]).measure_methods([], repeat_count=1)["flops"]

    tokens, width = 16, 32
    block = 2 * (12 * tokens * width**2 + 2 * tokens**2 * width + 7 * width**2 + 256 * width)
    assert count_flops(6, (1,)) - count_flops(6, (3,)) == 2 * block


@pytest.mark.parametrize("backend", ["aot_eager", mark_exhaustive("inductor")])
def test_compiled_baseline_matches_s2fast(backend, monkeypatch):
    from torch._inductor import config

    # With a cold cache, probing each instruction set and precompiling headers take longer than compiling the kernels.
    monkeypatch.setattr(config.cpp, "vec_isa_ok", True)
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=backend))
    case = make_case("dit", steps=1, depth=3)
    speed_benchmark = SpeedBenchmark(case.pipe, case.arguments, s2_scale=3.0)
    measurements = speed_benchmark.measure_methods(["compiled-s2"], repeat_count=1)["contenders"]
    assert measurements["compiled-s2"].error < 1e-5
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] > 0


def test_compiled_baseline_replays_cuda_graphs(graph_config, monkeypatch):
    if graph_config.device == "cpu":  # the CUDA simulator records only ATen calls
        monkeypatch.setattr(torch, "compile", lambda function, **_: function)
    case = make_case("sd3", graph_config.device, steps=3, depth=4)
    speed_benchmark = SpeedBenchmark(case.pipe, case.arguments, s2_scale=3.0, pool=[(1,), (2,)])
    result = speed_benchmark.measure_methods(["compiled-s2"], repeat_count=1)
    assert result["peer_graphs"] and result["contenders"]["compiled-s2"].error < 1e-4
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as trace:
        speed_benchmark.call_method("compiled-s2")
    assert "aten::linear" not in {event.name for event in trace.events()}


@pytest.mark.parametrize("attention", ["sdpa", FLASH_4])
def test_compiled_baseline_caches_the_graphs_of_all_masks(simulated_cuda, monkeypatch, attention):
    monkeypatch.setattr(torch, "compile", lambda function, **_: function)  # the CUDA simulator records only ATen calls
    monkeypatch.setattr(torch_compile, "select_library_attention", lambda *_: attention)
    monkeypatch.setattr(torch_compile, "load_flash_4", lambda: None)  # the model's head_dim stays with SDPA
    monkeypatch.setattr("s2fast.runtime.cuda_graphs.cache.MAX_ADAPTER_SETS", 1)
    case = make_case("sd3", steps=2, depth=4)
    speed_benchmark = SpeedBenchmark(case.pipe, case.arguments, pool=[(1,), (2,)], cuda_graphs=False)
    for name in ("s2fast", "compiled-s2", "compiled-s2"):
        speed_benchmark.call_method(name)
    assert speed_benchmark.describe_compiled_baseline()["total_captures"] == 3  # the full pass and each mask


@pytest.mark.parametrize(("available_kernels", "expected"), [({"triton", "cudnn"}, "cudnn"), ({"triton"}, "sdpa")])
def test_compiled_baseline_uses_only_third_party_attention(force_kernel_rule, monkeypatch, available_kernels, expected):
    def select_kernel(name, *_):
        if name not in available_kernels:
            raise BackendError(name)
        return AttentionKernel(name, None)

    force_kernel_rule(attention=("triton", FLASH_3, "cudnn"))
    monkeypatch.setattr(torch_compile, "select_attention_kernel", select_kernel)
    assert torch_compile.CompiledBlocks(torch.device("cpu"), torch.bfloat16).attention == expected


@pytest.mark.parametrize("name", ["sd3", "wan2.1"])
def test_compiled_baseline_traces_flash_attention_4_into_its_graphs(name, monkeypatch):
    """The fake kernel marks each of its calls in the graph with `aten.mul`."""
    targets = []

    def record_targets(graph, inputs):
        targets.extend(node.target for node in graph.graph.nodes)
        return graph

    def call_kernel(*qkv):
        return torch.ops.aten.mul.Tensor(sdpa(*(x.transpose(1, 2) for x in qkv)).transpose(1, 2), 1)

    sdpa = torch.nn.functional.scaled_dot_product_attention
    monkeypatch.setattr(torch_compile, "select_library_attention", lambda *_: FLASH_4)
    monkeypatch.setattr(torch_compile, "load_flash_4", lambda: call_kernel)
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=record_targets, fullgraph=True))
    case = make_case(name, steps=1, depth=3, attention_head_dim=64)
    speed_benchmark = SpeedBenchmark(case.pipe, case.arguments, s2_scale=3.0)
    torch.testing.assert_close(
        speed_benchmark.call_method("s2fast"), speed_benchmark.call_method("compiled-s2"), rtol=1e-4, atol=1e-4
    )
    assert targets.count(torch.ops.aten.mul.Tensor) == targets.count(sdpa) > 0
    assert torch.nn.functional.scaled_dot_product_attention is sdpa


@pytest.mark.skipif(not find_spec("openvino"), reason="needs OpenVINO")
@pytest.mark.parametrize("name", ["sd3", "wan2.1"])
def test_openvino_baseline_matches_s2fast_and_stays_offline(name, monkeypatch):
    monkeypatch.delenv("OPENVINO_TELEMETRY_OPTOUT", raising=False)
    attempts = []
    monkeypatch.setattr(socket, "getaddrinfo", lambda *args, **_: attempts.append(args) or [])
    case = make_case(name, steps=1, depth=3)
    result = SpeedBenchmark(case.pipe, case.arguments, s2_scale=3.0).measure_methods(["openvino-s2"], repeat_count=1)
    assert result["contenders"]["openvino-s2"].error < 1e-5
    assert result["openvino"]["precision"] == "f32"
    assert not attempts


def test_missing_openvino_is_skipped_by_default_and_fails_if_requested(monkeypatch, capsys):
    monkeypatch.setattr("s2fast.bench.openvino.find_spec", lambda name: None)
    monkeypatch.setattr("s2fast.cli.commands.bench.DEFAULT_METHODS", ("stock-s2", "openvino-s2"))
    command = ["bench", "demo", "--no-reference", "--overwrite", *QUICK_FLAGS[:6]]
    assert main(command) == 0
    assert "s2fast[openvino]" in capsys.readouterr().out
    assert main([*command, "--contenders", "openvino-s2"]) == 1
    assert "s2fast[openvino]" in capsys.readouterr().err


@pytest.mark.skipif(not find_spec("torchao"), reason="needs torchao")
@pytest.mark.parametrize("name", ["sd3", "sd3.5", "wan2.1"])
def test_fp8_baseline_computes_s2_on_a_quantized_copy(name, monkeypatch):
    emulate_fp8_gemm(monkeypatch)
    monkeypatch.setattr(torch, "compile", lambda function, **_: function)
    case = make_case(name, dtype=torch.bfloat16, steps=1, depth=3)
    original_weights = {key: value.clone() for key, value in case.model.state_dict().items()}
    speed_benchmark = SpeedBenchmark(case.pipe, case.arguments, s2_scale=20.0)
    expected, cfg, actual = (speed_benchmark.call_method(x).float() for x in ("s2fast", "stock-cfg", "compiled-fp8"))
    assert (actual - expected).norm() < 0.5 * (cfg - expected).norm()
    assert not actual.equal(speed_benchmark.call_method("stock-s2").float())
    model = fp8.create_fp8_model(case.model)
    paths = [path for path, weight in model.named_parameters() if type(weight).__name__ == "Float8Tensor"]
    assert paths and all("blocks" in path and "norm" not in path for path in paths)
    assert any("to_qkv" in path for path in paths) == (name != "sd3.5")
    torch.testing.assert_close(dict(case.model.state_dict()), original_weights, rtol=0, atol=0)


@pytest.mark.skipif(not find_spec("cache_dit"), reason="needs cache-dit")
@pytest.mark.parametrize("name", ["sd3", "wan2.1"])
def test_the_cache_baseline_skips_the_blocks_and_subnetworks_of_cached_steps(name):
    case, masks, cached = make_case(name, steps=4, depth=4), [((1,),)] * 4, CachedS2()

    def call_cached(steps):
        arguments = case.arguments | {"generator": torch.Generator().manual_seed(0)}
        return cached.call_pipeline(case.pipe, masks, 3.0, create_static_settings(steps, 4), None, arguments)[0]

    approximate = call_cached((0, 2))
    assert cached.block_fraction == (2 * (2 * 4 + 3) + 2 * 2) / (4 * (2 * 4 + 3))
    assert select_computed_steps(masks, 4, 2, cached.block_fraction) == get_computed_steps(0.5, 4)
    expected = run_stock_s2(case.pipe, masks, 3.0, **case.arguments, generator=torch.Generator().manual_seed(0))[0]
    assert call_cached(range(4)).equal(expected) and not approximate.equal(expected)
    assert call_cached((0, 2)).equal(approximate)


@pytest.mark.skipif(not find_spec("torchao") or not find_spec("cache_dit"), reason="needs torchao and cache-dit")
def test_report_compares_a_preset_with_the_fp8_baselines_or_notes_the_skip(monkeypatch):
    command = ["bench", "demo", "--no-reference", "--overwrite", "--steps", "2", "--rounds", "1", "--device", "cpu"]
    command += ["--contenders", "s2fast-turbo"]
    page = Path("outputs/bench-report.md")
    assert main(command) == 0
    assert "Skipped compiled-fp8-cache: torchao's FP8 needs a GPU" in page.read_text(encoding="utf-8")
    emulate_fp8_gemm(monkeypatch)
    monkeypatch.setattr(torch, "compile", lambda function, **_: function)
    assert main(command) == 0
    text = page.read_text(encoding="utf-8")
    assert text.count("Speedup of s2fast, turbo preset over compiled S², torchao FP8") == 2 and "Skipped" not in text


def test_report_includes_results_of_release_0_2():
    shutil.copytree(OLD_RESULTS_DIRECTORY, "outputs")
    stored_results = [json.loads(path.read_bytes()) for path in Path("outputs").glob("*.json")]
    assert main(["bench", "demo", "--no-reference", *QUICK_FLAGS]) == 0
    page = Path("outputs/bench-report.md").read_text(encoding="utf-8")
    assert any("openvino" not in result for result in stored_results)
    assert all(report.format_table(result) in page for result in stored_results)


def test_report_merges_all_results_in_the_output_directory(tmp_path, capsys):
    model = saved_models.save_pipeline(saved_models.build_sd3, tmp_path / "<b>my|model$")
    assert main(["bench", "demo", "--no-reference", *QUICK_FLAGS]) == 0
    assert (
        main(["bench", model, "--height", "16", "--width", "32", "--batch", "2", "--dtype", "fp32", *QUICK_FLAGS]) == 0
    )
    results = [json.loads(path.read_bytes()) for path in sorted(Path("outputs").glob("*.json"))]
    page = Path("outputs/bench-report.md").read_text(encoding="utf-8")
    assert all(report.format_table(result) in page for result in results) and len(results) == 2
    assert r"\<b\>my\|model\$, fp32 on cpu, 16×32, batch 2, 10 blocks" in page
    assert Path("outputs/bench-chart.png").read_bytes().startswith(b"\x89PNG")

    rerun_command = shlex.split(results[0]["command"])[1:]
    assert main(rerun_command) == 1
    assert "--overwrite" in capsys.readouterr().err
    assert main([*rerun_command, "--overwrite"]) == 0


def test_table_row_matches_precomputed_values():
    def make_measurement(*seconds):
        return {"seconds": seconds, "peak_bytes": 2**20, "first_call": None, "error": 0.01}

    times = {"stock-cfg": (10,), "stock-s2": (14,), "compiled-s2": (12,), "openvino-s2": (9, 8, 13), "s2fast": (4, 5)}
    result = {"contenders": {name: make_measurement(*x) for name, x in times.items()}, "flops": 9, "gemm_rate": 4}
    last_row = report.format_table(
        result | {"peer_in_fp32": False, "openvino": {"version": "1", "precision": "f32"}}
    ).splitlines()[-1]
    assert last_row == "| s2fast | 4.5 | 4–5 (2) | 2.00 | -55% | 50% | 1.0 |  | 1.00e-02 |"


@pytest.mark.parametrize(
    ("flags", "expected_message"),
    [
        (["demo", "--depth", "3"], "does not take --depth"),
        (["dit-xl", "--frames", "5"], "does not take --frames"),
        (["demo", "--drop", "40"], "block 40"),
        (["./nowhere"], "neither"),
    ],
)
def test_invalid_flag_is_named_in_the_error(capsys, flags, expected_message):
    assert main(["bench", *flags]) == 1
    assert expected_message in capsys.readouterr().err
