"""A result keeps its audio, and only a missing or truncated result is generated again."""

import subprocess
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from diffusers.configuration_utils import FrozenDict
from diffusers.pipelines.kandinsky6.pipeline_output import Kandinsky6TI2VAPipelineOutput
from imageio_ffmpeg import get_ffmpeg_exe
from PIL import Image

import s2fast
from s2fast.cli import build_parser, main
from s2fast.cli.flags import MAX_SIDE
from s2fast.cli.job import Job
from s2fast.cli.media import Audio, is_complete_result, read_frames, save_frames
from s2fast.utils.atomic_io import write_json
from tests.census.families.ltx2 import build_ltx2
from tests.support.commands import QUICK_FLAGS, read_directory

FRAMES = np.zeros((6, 16, 16, 3), np.uint8)


def make_tones(frequencies, sample_rate, seconds):
    return np.sin(2 * np.pi * np.outer(frequencies, np.arange(round(seconds * sample_rate))) / sample_rate) / 2


def measure_tones(path, channel_count):
    """Return the dominant frequency of each audio channel, and the duration in seconds."""
    command = [get_ffmpeg_exe(), "-i", path, "-f", "f32le", "-ar", "8000", "-"]
    samples = np.frombuffer(subprocess.run(command, capture_output=True, check=True).stdout, "<f4")
    seconds = len(samples := samples.reshape(-1, channel_count)) / 8000
    return list(np.abs(np.fft.rfft(samples, axis=0)).argmax(0) / seconds), seconds


class ToneVocoder(torch.nn.Module):
    config = FrozenDict(output_sampling_rate=24000)
    device, dtype = torch.device("cpu"), torch.float32

    def __init__(self):
        super().__init__()
        self.waveforms = torch.nn.Parameter(torch.tensor(make_tones([400, 1000], 24000, 9 / 24))[None].bfloat16())

    def forward(self, spectrogram):
        return self.waveforms


def test_generate_writes_the_audio_of_ltx2(monkeypatch):
    case = build_ltx2("LTX2Pipeline")
    case.pipe.register_modules(vocoder=ToneVocoder())
    write_json(Path("model_index.json"), {"_class_name": "LTX2Pipeline"})
    arguments = {name: value for name, value in case.arguments.items() if name != "output_type"}
    monkeypatch.setattr(Job, "load_pipeline", lambda _: case.pipe)
    monkeypatch.setattr(Job, "build_call_arguments", lambda *_: arguments | {"num_inference_steps": 2})
    assert main(["generate", ".", "--prompt", "a bell", "--s2-scale", "0", *QUICK_FLAGS]) == 0
    frequencies, seconds = measure_tones(path := Path("outputs/0001-a-bell-seed0.mp4"), 2)
    assert frequencies == pytest.approx([400, 1000], abs=5) and seconds == pytest.approx(9 / 24, abs=0.05)
    assert len(read_frames(path)) == 9 and len(read_directory()) == 2


def test_the_mono_audio_of_kandinsky_6_is_extracted_and_must_be_finite():
    write_json(Path("model_index.json"), {"_class_name": "Kandinsky6TI2VAPipeline"})
    job = Job.from_flags(build_parser().parse_args(["generate", ".", "--prompt", "a"]))

    def call_pipeline(**_):
        return Kandinsky6TI2VAPipelineOutput(FRAMES[None], samples)

    samples, record = make_tones([400], 44100, 0.1).astype(np.float32), job.make_record(None, "a", 0)
    vars(call_pipeline).update(audio_sample_rate=44100, vocoder=SimpleNamespace())
    audio = job.generate_media(call_pipeline, record).audio
    assert (audio.sample_rate, audio.fps) == (44100, 24) and np.array_equal(audio.samples, samples)
    samples[0, 5] = np.nan
    with pytest.raises(s2fast.S2FastError, match="overflowed"):
        job.generate_media(call_pipeline, record)


@pytest.mark.parametrize("fps", [2, 12])
def test_audio_stays_synchronized_and_keeps_its_pitch_at_another_frame_rate(fps):
    save_frames(FRAMES, path := Path("a.mp4"), fps, Audio(make_tones([400], 24000, 1), 24000, fps=6))
    frequencies, seconds = measure_tones(path, 1)
    assert frequencies == pytest.approx([400], abs=5) and seconds == pytest.approx(6 / fps, rel=0.1)


@pytest.mark.parametrize(("command", "name"), [("generate", "0001-bag-seed0.png"), ("compare", "s2/0001.png")])
def test_a_result_that_the_user_has_replaced_is_not_overwritten(command, name, capsys):
    assert main(argv := [command, "demo", "--prompt", "bag", *QUICK_FLAGS]) == 0
    original_content = (path := Path("outputs", name)).read_bytes()
    for image_format in ("WEBP", "JPEG"):
        Image.new("RGB", (32, 16), "red").save(path, image_format)
        content = path.read_bytes()
        assert main(argv) == 0 and path.read_bytes() == content
    path.write_bytes(content := b"\0\0\0\x18ftypheic")
    assert main(argv) == 1 and path.read_bytes() == content and "Delete or rename it" in capsys.readouterr().err
    path.unlink()
    assert main(argv) == 0 and path.read_bytes() == original_content


def test_a_video_is_incomplete_only_if_it_is_a_truncated_result():
    save_frames(FRAMES, path := Path("a.mp4"), 8)
    content = path.read_bytes()
    assert is_complete_result(path)
    for size in range(0, len(content), 7):
        path.write_bytes(content[:size])
        assert not is_complete_result(path), size
    path.write_bytes(content + b"metadata that another program has appended")
    assert is_complete_result(path)
    save_frames(FRAMES, Path("a.mkv"), 8)
    assert is_complete_result(Path("a.mkv").replace(path))
    Image.new("RGB", (8, 8)).save(path, "WEBP")
    assert is_complete_result(path)
    path.write_text("notes")
    with pytest.raises(s2fast.OptionError, match="cannot be read"):
        is_complete_result(path)


@pytest.mark.filterwarnings("error")
def test_an_image_at_the_size_limit_is_complete():
    default_limit = Image.MAX_IMAGE_PIXELS
    Image.new("1", (MAX_SIDE, MAX_SIDE)).save("result.png", compress_level=0)
    assert is_complete_result(Path("result.png")) and default_limit == Image.MAX_IMAGE_PIXELS


@pytest.mark.filterwarnings("error")
def test_an_image_above_pillows_limit_is_read(monkeypatch):
    Image.new("RGB", (16, 16)).save("result.png")
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 10)
    assert read_frames(Path("result.png"))[0].size == (16, 16)
