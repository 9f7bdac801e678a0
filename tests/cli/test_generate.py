import json
import re
import shutil
import unicodedata
from pathlib import Path

import diffusers
import imageio
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import s2fast
from s2fast.cli import main
from s2fast.cli.loading.model import patch_numpy_linspace, resolve_model
from s2fast.cli.prompts import make_slug, read_prompts
from s2fast.demo.model import call_arguments, load_pipeline
from tests.support import saved_models
from tests.support.commands import (
    DATA,
    QUICK_FLAGS,
    TINY_FLAGS,
    list_output_files,
    load_json,
    read_directory,
    read_pixels,
)


def read_recorded_prompts():
    return [load_json(path)["prompt"] for path in sorted(Path("outputs").glob("*.json"))]


def test_the_record_reproduces_the_image(sd3):
    flags = ["--prompt", "A red book", "--seed", "4", "--s2-scale", "3", "--s2-seed", "random"]
    assert main(["generate", sd3, *flags, *TINY_FLAGS]) == 0
    assert list_output_files() == ["0001-a-red-book-seed4.json", "0001-a-red-book-seed4.png"]
    record = load_json("outputs/0001-a-red-book-seed4.json")
    assert (record["format"], record["arguments"]["guidance_scale"], len(record["run"]["masks"])) == (1, 7.0, 2)
    assert record["run"].keys() >= {"lock_wait_seconds", "peak_memory_bytes"}

    pipe = diffusers.DiffusionPipeline.from_pretrained(record["model"], text_encoder_3=None, tokenizer_3=None)
    s2fast.compile(pipe, **record["options"] | {"s2_seed": record["run"]["s2_seed"]})
    reproduced, unguided = (
        pipe(record["prompt"], **record["arguments"], generator=torch.Generator().manual_seed(4), s2_scale=scale)[0][0]
        for scale in (None, 0)
    )
    assert Image.open("outputs/0001-a-red-book-seed4.png").tobytes() == reproduced.tobytes() != unguided.tobytes()


def test_an_unrelated_file_is_replaced_only_with_overwrite(sd3, capsys):
    argv = ["generate", sd3, "--prompt", "a", "--prompt", "b", *TINY_FLAGS]
    Path("outputs").mkdir()
    unrelated_path = Path("outputs/0002-b-seed0.json")
    unrelated_path.write_text("unrelated")
    assert main(argv) == 1
    assert "--overwrite" in capsys.readouterr().err
    assert (list_output_files(), unrelated_path.read_text()) == ([unrelated_path.name], "unrelated")
    assert main([*argv, "--overwrite"]) == 0
    assert len(list_output_files()) == 4


def test_resuming_regenerates_only_the_incomplete_results(sd3, capsys):
    argv = ["generate", sd3, *(token for prompt in "abcd" for token in ("--prompt", prompt)), *TINY_FLAGS]
    assert main(argv) == 0
    image_paths = sorted(Path("outputs").glob("*.png"))
    expected, record = [path.read_bytes() for path in image_paths], load_json(image_paths[0].with_suffix(".json"))
    for name in ("refresh_every", "drop_from"):  # release 0.1.0 did not record them
        del record["options"][name]
    image_paths[0].with_suffix(".json").write_text(json.dumps(record))
    mtime = image_paths[0].stat().st_mtime_ns
    image_paths[1].unlink()
    image_paths[2].unlink()
    image_paths[2].with_suffix(".json").write_text("")
    assert main(argv) == 0
    assert "Keeping 2 existing results" in capsys.readouterr().out
    assert ([path.read_bytes() for path in image_paths], image_paths[0].stat().st_mtime_ns) == (expected, mtime)
    assert main([*argv, "--s2-scale", "1"]) == 1
    assert "not generated with these settings" in capsys.readouterr().err


def test_prompts_with_special_characters_are_recorded_verbatim(sd3):
    prompts = ['../../"x" $(y) <b>', "一本红色的书" * 30, "?!"]
    Path("list.txt").write_text("\n".join(prompts), encoding="utf-8")
    assert main(["generate", sd3, "--prompts", "list.txt", *TINY_FLAGS]) == 0
    assert read_recorded_prompts() == prompts


def test_a_video_has_the_requested_size_and_the_familys_frame_rate(wan):
    assert main(["generate", wan, "--prompt", "waves", "--frames", "5", *TINY_FLAGS]) == 0
    with imageio.get_reader("outputs/0001-waves-seed0.mp4") as video:
        assert (video.count_frames(), video.get_meta_data()["fps"], video.get_data(0).shape) == (5, 16, (16, 32, 3))


def test_dit_accepts_class_names_and_indices(tmp_path, capsys):
    model = saved_models.save_pipeline(saved_models.build_dit, tmp_path / "dit")
    assert main(["generate", model, "--prompt", "1", "--prompt", "a sheep", *QUICK_FLAGS]) == 1
    assert "class names" in capsys.readouterr().err
    assert main(["generate", model, "--prompt", "1", *TINY_FLAGS]) == 1
    assert "does not take --height" in capsys.readouterr().err
    assert list_output_files() == []
    assert main(["generate", model, "--prompt", "goldfish", "--prompt", "1", "--prompt", "2", *QUICK_FLAGS]) == 0
    by_name, by_index, other_class = map(read_pixels, sorted(Path("outputs").glob("*.png")))
    assert (by_name == by_index).all() and (by_name != other_class).any()


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_prompt_files_can_have_any_line_ending_and_a_byte_order_mark(newline, encoding):
    Path("list.txt").write_bytes(newline.join(["café, #1 ", "", " \t", "كتاب", "赤い本"]).encode(encoding))
    assert read_prompts(Path("list.txt")) == ["café, #1", "كتاب", "赤い本"]


@pytest.mark.parametrize(
    ("content", "pattern"),
    [
        (b"\n \n", "no prompts"),
        ("café".encode("utf-16"), "not UTF-8"),
        ("a cat\r\n".encode("utf-16-le"), "NUL characters from line 1.*UTF-16"),
        ("a cat".encode("utf-16-be"), "NUL"),
        (b"a cat\r\n" + "a dog\r\n".encode("utf-16-le"), "NUL characters from line 2.*PowerShell"),
    ],
)
def test_empty_and_utf_16_prompt_files_are_rejected(content, pattern):
    Path("list.txt").write_bytes(content)
    with pytest.raises(s2fast.OptionError, match=pattern):
        read_prompts(Path("list.txt"))


def test_concatenated_and_repeated_prompt_files_are_read_in_order():
    Path("a.txt").write_bytes("bag\n".encode("utf-8-sig") + "coat\n".encode("utf-8-sig"))
    Path("b.txt").write_text("3")
    assert main(["generate", "demo", "--prompts", "a.txt", "--prompts", "b.txt", *QUICK_FLAGS]) == 0
    assert read_recorded_prompts() == ["bag", "coat", "3"]


def test_a_slug_preserves_non_latin_scripts_and_combining_marks():
    assert make_slug("लाल किताब!") == "लाल-किताब" and make_slug("น้ำ ❤️") == "น้ำ"
    assert make_slug(unicodedata.normalize("NFD", "Café")) == "café"


@given(st.text())
def test_the_slug_of_any_text_is_a_safe_file_name(text):
    slug = make_slug(text)
    assert 0 < len(slug.encode()) <= 160 and not re.search(r"""[\s./\\:*?"<>|\x00-\x1f]|^-""", slug)


def test_the_demo_model_matches_the_python_api_for_each_seed(capsys):
    assert main(["generate", "demo", "--prompt", "ankle BOOT", "--seed", "1", "--seed", "2", "3", *QUICK_FLAGS]) == 0
    pipe = s2fast.compile(load_pipeline(), s2_seed="generator")
    for seed in (1, 2, 3):
        generator = torch.Generator().manual_seed(seed)
        latents = pipe(**call_arguments([9]), num_inference_steps=2, guidance_scale=1.5, generator=generator).images
        expected = ((latents[0, 0] / 2 + 0.5).clamp(0, 1) * 255).round().numpy()
        assert (read_pixels(f"outputs/0001-ankle-boot-seed{seed}.png")[::8, ::8, 0] == expected).all()
    messages = {"--prompt sheep": "T-shirt, Trouser", "--prompt 1 --negative-prompt 2": "not take"}
    for flags, message in messages.items():
        assert main(["generate", "demo", *flags.split()]) == 1
        assert message in capsys.readouterr().err


def test_a_directory_from_release_0_2_resumes_with_any_spelling_of_the_model_path(sd3, capsys):
    shutil.copytree(DATA / "generate-0.2.0", "outputs")
    shutil.copytree(sd3, "model")
    shutil.copytree(sd3, "other")
    old_files, flags = read_directory(), ["--prompt", "book", "--prompt", "किताब", *TINY_FLAGS]
    for model in ("model", "./model/", str(Path("model").absolute())):
        assert main(["generate", model, *flags]) == 0
        assert capsys.readouterr().out.endswith("Keeping 2 existing results.\n") and read_directory() == old_files
    assert main(["generate", "other", *flags]) == 1
    assert "it differs in model" in capsys.readouterr().err
    assert main(["generate", "model", *flags, "--seed", "0", "1"]) == 0
    assert old_files.items() < read_directory().items() and len(list_output_files()) == 8
    assert "0002-किताब-seed1.png" in list_output_files()


def test_a_moved_model_resumes_and_a_changed_model_at_the_same_path_does_not(sd3, capsys):
    flags = ["--prompt", "a", *TINY_FLAGS]
    assert main(["generate", shutil.copytree(sd3, "model"), *flags]) == 0
    assert main(["generate", sd3, *flags]) == 0 and "Keeping 1" in capsys.readouterr().out
    saved_models.save_pipeline(lambda: saved_models.build_sd3().to(torch.float16), "model")
    assert main(["generate", "model", *flags]) == 1 and "differs in model" in capsys.readouterr().err


@pytest.mark.parametrize("component", ["transformer", "text_encoder", "vae"])
def test_the_error_names_a_truncated_weights_file(sd3, capsys, component):
    path = next(Path(shutil.copytree(sd3, "model"), component).glob("*.safetensors"))
    path.write_bytes(path.read_bytes()[:-100])
    assert main(["generate", "model", "--prompt", "a", *TINY_FLAGS]) == 1
    assert f"{path} is truncated" in capsys.readouterr().err


@pytest.mark.parametrize("scheduler_name", ["HeliosScheduler", "HeliosDMDScheduler"])
def test_a_helios_scheduler_loads_although_linspace_rejects_tensors(monkeypatch, scheduler_name):
    pipe = saved_models.build_wan()
    with patch_numpy_linspace():
        pipe.register_modules(scheduler=getattr(diffusers, scheduler_name)())
    pipe.save_pretrained("model")

    def call_strict_linspace(*args, original=np.linspace, **kwargs):
        """Behave like NumPy 2.6 on every release."""
        if any(map(torch.is_tensor, args)):
            raise TypeError("return arrays must be of ArrayType")
        return original(*args, **kwargs)

    monkeypatch.setattr(np, "linspace", call_strict_linspace)
    timesteps = resolve_model("model").load_pipeline(torch.float32).scheduler.timesteps_per_stage[0]
    assert (timesteps[0], len(timesteps)) == (999, 1000) and (timesteps.diff() < 0).all()
    assert np.linspace is call_strict_linspace
