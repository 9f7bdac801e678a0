"""Argument parsing, console output and errors of all commands, and `calibrate`, `demo` and `doctor`."""

import argparse
import logging
import os
import re
import socket
import subprocess
import sys
import warnings
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image

from s2fast.bench.model_configs import MODEL_CONFIGS
from s2fast.cli import build_parser, main
from s2fast.cli.commands import demo, doctor
from s2fast.cli.console import is_out_of_memory
from s2fast.cli.flags import select_device
from s2fast.cli.job import Job
from s2fast.demo.model import DEFAULT_STEP_COUNT
from tests.support import saved_models
from tests.support.commands import QUICK_FLAGS, ROOT, TINY_FLAGS, list_output_files, load_json


def test_help_explains_every_flag_and_lists_its_choices():
    actions = build_parser()._actions
    subparsers = next(action for action in actions if isinstance(action, argparse._SubParsersAction)).choices
    for name, subparser in subparsers.items():
        help_text = "".join(subparser.format_help().split())
        for action in subparser._actions:
            assert len(re.sub(r"\(default.*", "", action.help).split()) >= 3, (name, action.dest)
            assert all(choice in help_text for choice in action.choices or ()), (name, action.dest)
    assert all(name in "".join(subparsers["bench"].format_help().split()) for name in MODEL_CONFIGS)


def test_redirected_output_has_no_third_party_messages_or_progress_bars_in_an_ascii_locale(sd3):
    """It runs in a subprocess, because other packages print at their first import."""
    Path("list.txt").write_text("café 本", encoding="utf-8")
    ascii_env = os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0", "PYTHONPATH": str(ROOT)}
    commands = [
        ["generate", sd3, "--prompts", "list.txt", *TINY_FLAGS],
        ["compare", "demo", "--prompt", "bag", "--scorer", "demo", "--out", "grid", "--dtype", "bf16", *QUICK_FLAGS],
        *(["demo", "--device", "cpu", "--dtype", dtype] for dtype in ("fp32", "bf16")),
        ["bench", "demo", "--rounds", "1", "--contenders", "s2fast", "--no-reference", "--out", "timed", *QUICK_FLAGS],
        ["--help"],
    ]
    script = f"""
from s2fast.cli import main
from s2fast.cli.commands import demo
demo.SAMPLES_PER_CLASS = demo.REPEAT_COUNT = 1
for argv in {commands!r}:
    assert main(argv) == 0
    import s2fast.demo.model; s2fast.demo.model.DEFAULT_STEP_COUNT = 2
"""
    process = subprocess.run([sys.executable, "-c", script], env=ascii_env, capture_output=True, text=True)
    assert (process.returncode, process.stderr) == (0, "")
    assert process.stdout.startswith("Loading ") and not re.search("[\x1b\r]|%\\|", process.stdout)
    assert all(f"ran fused blocks in {dtype}" in process.stdout for dtype in ("fp32", "bf16"))
    assert load_json("outputs/0001-caf-seed0.json")["prompt"] == "café 本"


@pytest.mark.filterwarnings("always::UserWarning")
def test_third_party_warnings_are_printed_last_once_and_without_ansi_escapes(sd3, monkeypatch, capsys):
    original_generate, verbose_logger = Job.generate_media, logging.Logger("verbose")
    verbose_logger.addHandler(logging.StreamHandler(sys.stdout))

    def generate_with_warnings(*args):
        logging.getLogger("transformers.loading").warning("\x1b[1m%s\x1b[0m was truncated", "prompt")
        verbose_logger.info("working")
        warnings.warn("example", stacklevel=1)
        return original_generate(*args)

    monkeypatch.setattr(Job, "generate_media", generate_with_warnings)
    monkeypatch.setattr(sys, "stderr", sys.stdout)
    assert main(["generate", sd3, "--prompt", "a", "--prompt", "b", *TINY_FLAGS]) == 0
    assert capsys.readouterr().out.splitlines()[2:] == [
        str(Path("outputs/0002-b-seed0.png")),
        "Notice from transformers: prompt was truncated",
        "Notice from UserWarning: example",
    ]


@pytest.mark.parametrize("command", ["generate", "compare", "calibrate", "bench"])
@pytest.mark.parametrize(
    ("flag", "limit"), [("--height", "16,384"), ("--width", "16,384"), ("--frames", "10,000"), ("--steps", "10,000")]
)
def test_the_parser_rejects_a_value_above_the_limit(command, flag, limit, capsys):
    with pytest.raises(SystemExit, match="2"):
        main([command, "absent", "--prompt", "a", flag, "9" * 20])
    assert f"{flag}: must be an integer from 1 to {limit}" in capsys.readouterr().err


def test_the_fps_limit_the_pixel_limit_and_out_of_memory_are_reported(sd3, monkeypatch, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["generate", "absent", "--prompt", "a", "--fps", "1001"])
    assert main(["generate", "absent", "--prompt", "a", "--height", "9000", "--width", "9000", "--frames", "999"]) == 1
    monkeypatch.setattr(Job, "build_call_arguments", lambda *_: torch.empty(2**60, dtype=torch.uint8))
    assert main(["generate", sd3, "--prompt", "a"]) == 1
    assert re.search("(?s)from 1 to 1,000.*exceeds the limit.*Out of memory", capsys.readouterr().err)


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ("DefaultCPUAllocator: not enough memory: you tried to allocate 8 bytes.", True),
        ("unable to mmap 8 bytes from file <a>: Cannot allocate memory (12)", True),
        ("MPS backend out of memory (MPS allocated: 9.06 GB)", True),
        ("CUDA error: out of memory", True),
        ("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`", True),
        ("CUDA error: an illegal memory access was encountered", False),
        ("more than one element of the written-to tensor refers to a single memory location", False),
        ("out of resource: shared memory, Required: 131072, Hardware limit: 101376", False),
    ],
)
def test_only_a_failed_allocation_is_out_of_memory(message, expected):
    assert is_out_of_memory(RuntimeError(message)) == expected


def test_out_of_memory_while_loading_is_not_blamed_on_the_weights(sd3, monkeypatch, capsys):
    monkeypatch.setattr("diffusers.DiffusionPipeline.from_pretrained", lambda *_, **__: torch.empty(2**58))
    assert main(["generate", sd3, "--prompt", "a"]) == 1
    assert "error: Out of memory" in capsys.readouterr().err


def test_the_model_can_follow_a_multi_value_flag():
    flags = build_parser().parse_args(["compare", "--seed", "1", "2", "model", "--prompt", "a", "--seed", "2", "3"])
    assert (flags.model, flags.seed) == ("model", [1, 2, 3])
    with pytest.raises(SystemExit, match="2"):
        build_parser().parse_args(["compare", "model", "--prompt", "a", "--seed", "1", "x"])


@pytest.mark.parametrize(
    ("argv", "name", "expected"),
    [
        ("bench --contenders s2fast model", "contenders", ["s2fast"]),
        ("generate --prompt a --protect model", "protect", []),
        ("calibrate --prompt a --step-budgets model", "step_budgets", []),
    ],
)
def test_the_model_can_follow_every_list_flag(argv, name, expected, capsys):
    flags = build_parser().parse_args(argv.split())
    assert (flags.model, vars(flags)[name]) == ("model", expected)
    with pytest.raises(SystemExit, match="2"):  # a mistyped value is not taken for the model
        build_parser().parse_args([*argv.split(), "--device", "cpu", "other"])
    assert "not 'model'" in capsys.readouterr().err


def test_a_repeated_single_value_flag_warns_and_uses_the_last_value(capsys):
    flags = build_parser().parse_args(["generate", "model", "--prompt", "a", "--steps", "1", "--steps", "2"])
    assert flags.num_inference_steps == 2
    assert "--steps takes one value" in capsys.readouterr().err


def test_calibrate_prints_flags_that_generate_accepts(sd3, capsys):
    assert main(["calibrate", sd3, "--prompt", "a", "--prompt", "b", *TINY_FLAGS]) == 0
    stdout = capsys.readouterr().out
    flags = " ".join(re.search(pattern, stdout)[1] for pattern in ("Suggested: (.*)", r"(--step-budget \S+)"))
    record = load_json("outputs/calibration.json")
    assert (record["format"], record["protect"], len(record["effects"]["transformer"])) == (1, [0, 9], 10)
    assert [budget["share"] for budget in record["step_budgets"]] == [0.6, 0.45, 0.3]
    assert Image.open("outputs/calibration.png").size == (800, 260)
    assert main(["generate", sd3, "--prompt", "a", *flags.split(), *TINY_FLAGS]) == 0


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--prompt", "a", "--s2-scale", "-1"], "s2_scale"),
        (["--prompt", "a", "--device", "abacus"], "--device abacus"),
        (["--prompt", "a", "--height", "17"], "divisible"),
        (["--prompt", "a", "--s2-scale", "1e38", *TINY_FLAGS], "overflowed"),
        (["--prompts", "absent.txt"], "absent.txt"),
    ],
)
def test_an_invalid_flag_value_is_reported_and_nothing_is_written(sd3, capsys, flags, message):
    assert main(["generate", sd3, *flags]) == 1
    assert message in capsys.readouterr().err
    assert list_output_files() == []


def test_missing_unsupported_and_pickled_models_are_rejected(tmp_path, capsys):
    (tmp_path / "unet").mkdir()
    (tmp_path / "unet/model_index.json").write_text('{"_class_name": "KandinskyPipeline"}')
    saved_models.save_pipeline(saved_models.build_dit, tmp_path / "pickled", safe_serialization=False)
    messages = {"./absent": "neither", "unet": "KandinskyPipeline has no transformer", "pickled": "safetensors"}
    for model, message in messages.items():
        assert main(["generate", model, "--prompt", "1"]) == 1
        assert message in capsys.readouterr().err


def test_demo_runs_offline_and_preserves_an_existing_image(monkeypatch, capsys):
    monkeypatch.setattr(socket.socket, "connect", lambda *_: pytest.fail("the demo opened a connection"))
    monkeypatch.setattr(demo, "SAMPLES_PER_CLASS", 1)
    monkeypatch.setattr(demo, "REPEAT_COUNT", 1)
    Path("demo.png").write_text("existing")
    assert main(["demo"]) == 0
    assert Path("demo.png").read_text() == "existing"
    assert np.array(Image.open("demo-2.png")).std() > 50
    cfg_count, stock_s2_count, s2fast_count = map(int, re.findall(r"(\d+) \(\+", capsys.readouterr().out))
    assert cfg_count == 2 * 12 * DEFAULT_STEP_COUNT < s2fast_count < stock_s2_count


@pytest.mark.parametrize(
    ("has_cuda", "has_mps", "expected"), [(True, True, "cuda"), (False, True, "mps"), (False, False, "cpu")]
)
def test_the_default_device_is_cuda_then_mps_then_cpu(monkeypatch, has_cuda, has_mps, expected):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: has_cuda)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: has_mps)
    monkeypatch.setattr(torch, "empty", lambda size, device: SimpleNamespace(device=device))
    assert select_device(None) == expected


def test_doctor_finds_triton_under_its_windows_name(monkeypatch, capsys):
    monkeypatch.setattr(doctor, "packages_distributions", lambda: {"triton": ["triton-windows"]})
    monkeypatch.setattr(doctor, "version", {"triton-windows": "3.6"}.get)
    monkeypatch.setattr(doctor, "_run_checks", tuple)
    assert main(["doctor"]) == 0
    assert "triton-windows 3.6" in capsys.readouterr().out


def test_doctor_reports_the_kernels_and_cuda_graphs(capsys, device, record_property):
    assert main(["doctor"]) == 0
    stdout = capsys.readouterr().out
    record_property(f"doctor with {device}", stdout.splitlines())
    assert re.search(r"C\+\+ kernels +ok", stdout)
    assert re.search(rf"CUDA graphs +{'ok' if torch.cuda.is_available() else 'off'}", stdout)
