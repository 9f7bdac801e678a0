"""No failure of `generate` or `compare` loses or corrupts a file, or pairs a result with another result's record."""

import errno
import shutil
import signal
import subprocess
import sys
import time
from functools import cache
from itertools import count
from pathlib import Path

import numpy as np
import pytest
from jinja2 import Environment

import s2fast
from s2fast.cli import main, media
from s2fast.cli.commands.compare import runner
from s2fast.cli.job import Job
from s2fast.utils.atomic_io import hold_file_lock, prepare_directory
from tests.support.commands import QUICK_FLAGS, TINY_FLAGS, list_output_files, read_directory
from tests.support.write_faults import call_before_each_write


@pytest.fixture
def stub_pipeline(monkeypatch):
    """Run commands without a model, for hundreds of runs. A result depends only on its record, and reports 1 second."""

    class StubPipeline:
        scheduler = None

    def generate_media(job, pipe, record, **_):
        pixel_value = record["arguments"]["num_inference_steps"] + 100 * bool(record["options"])
        return media.Media(np.full((1, 4, 4, 3), pixel_value, np.uint8))

    monkeypatch.setattr(Job, "load_pipeline", lambda job: StubPipeline())
    monkeypatch.setattr(Job, "generate_media", generate_media)
    monkeypatch.setattr(Job, "build_call_arguments", lambda *_: {})
    monkeypatch.setattr(s2fast, "compile", lambda pipe, **_: pipe)
    monkeypatch.setattr(s2fast, "warmup", lambda pipe, **_: None)
    monkeypatch.setattr(s2fast, "last_run", lambda pipe: s2fast.Run(0.25, 0))
    monkeypatch.setattr(runner, "time_call", lambda function: (function(), 1.0))
    monkeypatch.setattr("s2fast.cli.job.version", lambda name: "1")
    compile_template = cache(Environment.from_string.__get__(Environment(autoescape=True)))
    monkeypatch.setattr(Environment, "from_string", lambda self, source: compile_template(source))


def read_published_files(directory="outputs"):
    files = read_directory(directory)
    return {name: content for name, content in files.items() if not name.startswith((".", "unfinished"))}


def make_nth_call_trigger(call_index, action):
    """Return a function that runs `action` at its call number `call_index`, counted from 0."""
    call_indices = count()
    return lambda: action() if next(call_indices) == call_index else None


def raise_disk_full():
    raise OSError(errno.ENOSPC, "No space left on device")


@pytest.mark.parametrize("has_old_results", [True, False])
@pytest.mark.parametrize("command", ["generate", "compare"])
def test_a_kill_or_an_error_at_any_write_leaves_the_old_or_the_new_files(
    stub_pipeline, monkeypatch, command, has_old_results
):
    argv = [command, "demo", "--prompt", "bag", "--overwrite"]
    Path("outputs").mkdir()
    if has_old_results:
        assert main([*argv, "--steps", "1", *["--prompt", "coat"] * (command == "compare")]) == 0
    old_files, argv = read_directory(shutil.copytree("outputs", "old")), [*argv, "--steps", "2"]

    snapshots = []  # what a kill before each write would leave on disk
    with monkeypatch.context() as patch:
        call_before_each_write(patch, lambda: snapshots.append(read_directory()))
        assert main(argv) == 0
    new_files = read_directory()
    assert len(snapshots) > 6 and old_files != new_files == read_published_files()
    for index, snapshot in enumerate(snapshots):
        directory = Path(f"killed{index}")
        for name, content in snapshot.items():
            (directory / name).parent.mkdir(parents=True, exist_ok=True)
            (directory / name).write_bytes(content)
        assert any(read_published_files(directory).items() <= files.items() for files in (old_files, new_files))
        prepare_directory(directory)
        assert read_published_files(directory) in (old_files, new_files) and not list(directory.glob(".*"))

    for index in range(len(snapshots)):
        shutil.rmtree("outputs")
        shutil.copytree("old", "outputs")
        with monkeypatch.context() as patch:
            call_before_each_write(patch, make_nth_call_trigger(index, raise_disk_full))
            assert main(argv) == 1, index
        assert read_published_files() == old_files and not list(Path("outputs").rglob(".*")), index
    assert main(argv) == 0 and read_directory() == new_files


def test_sigterm_at_any_write_exits_with_143_and_leaves_no_staging_directory(stub_pipeline, monkeypatch):
    argv, signal_counter = ["generate", "demo", "--prompt", "bag", "--overwrite"], count()
    # A deferred signal must arrive before the command returns.
    monkeypatch.setattr("tqdm.tqdm.write", lambda *_: [time.sleep(0.001) for _ in range(5000)])

    def send_sigterm():
        next(signal_counter)
        signal.raise_signal(signal.SIGTERM)

    for index in range(7):
        with monkeypatch.context() as patch, pytest.raises(SystemExit, match="143"):
            call_before_each_write(patch, make_nth_call_trigger(index, send_sigterm))
            main(argv)
        assert len(list_output_files()) in (0, 2) and not list(Path("outputs").glob(".*"))
    assert next(signal_counter) == 7 and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL


def test_ctrl_c_exits_with_130(stub_pipeline, monkeypatch):
    monkeypatch.setattr(Job, "generate_media", lambda *_: signal.default_int_handler(signal.SIGINT, None))
    assert main(["generate", "demo", "--prompt", "bag"]) == 130 and not list_output_files()


def test_compare_rejects_a_directory_that_another_compare_has_locked(capsys):
    prepare_directory(Path("outputs"))
    with hold_file_lock(Path("outputs/.s2fast-compare")):
        assert main(["compare", "demo", "--prompt", "bag", *QUICK_FLAGS]) == 1
    assert "Another s2fast compare" in capsys.readouterr().err


@pytest.mark.skipif(sys.platform == "win32", reason="no file-size limits")
@pytest.mark.parametrize("ignores_sigxfsz", [False, True])
def test_an_ffmpeg_failure_under_a_file_size_limit_preserves_the_old_video(wan, monkeypatch, capsys, ignores_sigxfsz):
    argv = ["generate", wan, "--prompt", "waves", "--frames", "5", *TINY_FLAGS]
    assert main(argv) == 0
    old_files, video_path, original_run = read_directory(), Path("outputs/0001-waves-seed0.mp4"), subprocess.run
    limit_prefix = ["sh", "-c", "trap '' XFSZ; " * ignores_sigxfsz + 'ulimit -f 1; exec "$@"', "sh"]
    with monkeypatch.context() as patch:
        patch.setattr(subprocess, "run", lambda command, **kwargs: original_run([*limit_prefix, *command], **kwargs))
        assert main([*argv, "--s2-scale", "2", "--overwrite"]) == 1
    assert "ffmpeg could not write" in capsys.readouterr().err and read_directory() == old_files

    video_path.write_bytes(old_files[video_path.name][:512])  # earlier releases could leave a truncated video
    assert main(argv) == 0
    assert video_path.read_bytes() == old_files[video_path.name]


def test_a_truncated_image_is_regenerated():
    assert main(argv := ["generate", "demo", "--prompt", "bag", *QUICK_FLAGS]) == 0
    expected = (image_path := Path("outputs/0001-bag-seed0.png")).read_bytes()
    for size in (5, len(expected) // 2, len(expected) - 14):
        image_path.write_bytes(expected[:size])
        assert main(argv) == 0 and image_path.read_bytes() == expected


def test_a_saved_video_preserves_its_size_and_pixels():
    frames = np.random.default_rng(0).integers(0, 255, (3, 1, 1, 3), np.uint8).repeat(18, 1).repeat(24, 2)
    media.save_frames(frames, path := Path("a: b.mp4"), 8)
    assert np.abs(np.stack(media.read_frames(path)).astype(int) - frames).max() < 6
