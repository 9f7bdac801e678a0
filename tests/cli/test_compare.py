import html
import json
import re
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file, save_file
from scipy import stats

import s2fast
from s2fast.cli import build_parser, main
from s2fast.cli.commands.compare.grid import build_grid
from s2fast.cli.commands.compare.metrics import Scorer
from s2fast.cli.job import Job
from s2fast.demo.model import SCORER_DIRECTORY
from s2fast.settings import read_settings as read_settings_file
from tests.support import saved_models
from tests.support.commands import DATA, TINY_FLAGS, load_json, read_directory, read_pixels
from tests.support.markers import mark_exhaustive

DEMO_FLAGS = ["demo", "--prompt", "bag", "--device", "cpu"]
DEMO_ARGV = ["compare", *DEMO_FLAGS, "--steps", "4"]


@pytest.fixture
def generated_records(monkeypatch):
    """The record of each pipeline call that is made during the test."""
    records, original_generate = [], Job.generate_media

    def generate_media(job, pipe, record, **kwargs):
        records.append(record)
        return original_generate(job, pipe, record, **kwargs)

    monkeypatch.setattr(Job, "generate_media", generate_media)
    return records


def read_settings():
    """Return the `settings` of comparison.json, by directory name."""
    return {setting["folder"]: setting for setting in load_json("outputs/comparison.json")["settings"]}


def test_the_cfg_and_s2_results_equal_those_of_generate(sd3, capsys):
    prompts = ['<script>alert("x")</script> & co', "一本书"]
    Path("list.txt").write_bytes(b"\xef\xbb\xbf" + "\r\n\r\n".join(prompts).encode())
    flags = [sd3, "--prompts", "list.txt", "--s2-scale", "3", *TINY_FLAGS]
    assert main(["compare", *flags]) == 0
    page = Path("outputs/index.html").read_text(encoding="utf-8")
    assert "<script>alert" not in page and prompts[0] in html.unescape(page) and prompts[1] in page
    assert all(Path("outputs", url).exists() for url in re.findall(r'src="(.*?)"', page))
    assert load_json("outputs/s2/prompts.json") == {"0001.png": prompts[0], "0002.png": prompts[1]}
    for role, role_flags in (("s2", []), ("cfg", ["--s2-scale", "0", "--backend", "stock"])):
        assert main(["generate", *flags, *role_flags, "--out", role]) == 0
        assert next(Path(role).glob("0002*.png")).read_bytes() == Path("outputs", role, "0002.png").read_bytes()
    assert main(["compare", *flags, "--s2-seed", "1"]) == 1
    assert "differs in s2_seed). Pass --overwrite" in capsys.readouterr().err
    Path("list.txt").write_text("single prompt")
    assert main(["compare", *flags, "--overwrite"]) == 0
    assert sorted(path.name for path in Path("outputs/cfg").iterdir()) == ["0001.png", "prompts.json", "settings.json"]


def test_the_flags_of_each_setting_reproduce_its_results_in_generate():
    axes = "--guidance-scale 1 3 --s2-scale 0.5 --s2-scale 2 --step-budget 0,1,3 --protect 0 1 2 --drop-from 0.5"
    assert main([*DEMO_ARGV, *axes.split(), "--seed", "4", "5"]) == 0
    settings = read_settings()
    assert list(settings)[:5] == [
        "cfg_guidance-scale-1",
        *(f"{role}_guidance-scale-1_s2-scale-{scale}" for role in ("s2", "exact") for scale in (0.5, 2)),
    ]
    for name, setting in settings.items():
        assert main(["generate", *DEMO_FLAGS, *shlex.split(setting["flags"]), "--seed", "5", "--out", name]) == 0
        pixels = read_pixels(f"outputs/{name}/0001-seed5.png").astype(float)
        tolerance = 1 if name.startswith("cfg") else 0  # stock blocks round differently from fused blocks
        assert np.abs(pixels - read_pixels(f"{name}/0001-bag-seed5.png")).max() <= tolerance
        if setting["exact"]:
            mse = np.square(pixels - read_pixels(f"outputs/{setting['exact']}/0001-seed5.png")).mean()
            assert setting["results"][1]["psnr"] == pytest.approx(10 * np.log10(255**2 / mse))
    distinct_images = {content for name, content in read_directory().items() if name.endswith(".png")}
    assert len(distinct_images) == 2 * len(settings) == 20
    assert len(load_json("outputs/comparison.json")["results"]) == 8


def test_the_flags_reproduce_an_option_that_only_a_settings_file_can_set():
    content = {"type": "s2fast settings", "format": 1, "options": {"pool": [[3, 4]], "s2_scale": 2}}
    Path("pool.json").write_text(json.dumps(content))
    assert main(["compare", *DEMO_FLAGS, "--steps", "2", "--settings", "pool.json"]) == 0
    assert main(["generate", *DEMO_FLAGS, *shlex.split(read_settings()["s2"]["flags"]), "--out", "generated"]) == 0
    assert Path("generated/0001-bag-seed0.png").read_bytes() == Path("outputs/s2/0001.png").read_bytes()


def test_per_step_scales_are_settings_named_by_index():
    assert main([*DEMO_ARGV, "--s2-scale", "1", "1,1,1,1", "0,0,0,2"]) == 0
    scalar, constant, varying = (read_directory()[f"s2_s2-scale-{name}/0001.png"] for name in ("1", "list2", "list3"))
    assert scalar == constant != varying
    assert (
        read_settings()["s2_s2-scale-list3"]["flags"]
        == "--steps 4 --guidance-scale 1.5 --s2-scale 0,0,0,2 --s2-seed generator"
    )


def test_a_random_s2_seed_is_drawn_once_per_row():
    assert main([*DEMO_ARGV, "--s2-seed", "random", "--seed", "0", "1", "--drop-from", "0.01"]) == 0
    settings = read_settings()
    s2_seeds, exact_seeds = ([cell["run"]["s2_seed"] for cell in settings[role]["results"]] for role in ("s2", "exact"))
    assert s2_seeds == exact_seeds and len(set(s2_seeds)) == 2 and settings["s2"]["psnr"] == 100


def test_cfg_scales_with_identical_results_cause_a_warning(capsys):
    assert main([*DEMO_ARGV, "--guidance-scale", "0", "1", "2"]) == 0
    assert re.findall("“CFG, λ (.)”", capsys.readouterr().err) == ["0", "1"]


def test_unfinished_results_are_not_reused_after_the_weights_change(sd3, generated_records):
    argv = ["compare", shutil.copytree(sd3, "model"), "--prompt", "a", *TINY_FLAGS, "--overwrite", "--s2-scale", "1"]
    assert main([*argv, "3e38"]) == 1 and len(generated_records) == 3
    weights = load_file(path := "model/transformer/diffusion_pytorch_model.safetensors")
    save_file({name: tensor * (2 if "to_v" in name else 1) for name, tensor in weights.items()}, "new")
    Path("new").replace(path)
    assert main(argv) == 0 and len(generated_records) == 5 and not Path("outputs/unfinished").exists()


def test_a_preset_adds_an_exact_setting():
    assert main([*DEMO_ARGV, "--preset", "fast"]) == 0
    runs = {name: setting["results"][0]["run"] for name, setting in read_settings().items()}
    assert runs["cfg"] is None and runs["s2"]["approximations"] and not runs["exact"]["approximations"]
    assert 10 < read_settings()["s2"]["psnr"] < 100


def test_the_exact_setting_has_dense_attention():
    assert main([*DEMO_ARGV, "--attention-density", "0.2"]) == 0
    options = {name: setting["options"] for name, setting in read_settings().items()}
    assert options.keys() == {"cfg", "s2", "exact"} and options["cfg"] is None
    assert (options["s2"]["attention_density"], options["exact"]["attention_density"]) == (0.2, None)


def test_an_interrupted_or_extended_comparison_generates_only_the_missing_cells(generated_records, monkeypatch, capsys):
    argv, original_generate = [*DEMO_ARGV, "--prompt", "coat"], Job.generate_media

    def exit_at_fourth_call(*args, **kwargs):
        if len(generated_records) == 3:
            raise SystemExit(3)
        return original_generate(*args, **kwargs)

    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(Job, "generate_media", exit_at_fourth_call)
        main(argv)
    page = Path("outputs/unfinished/index.html").read_text(encoding="utf-8")
    assert [Path("outputs/unfinished", url).exists() for url in re.findall(r'src="(.*?)"', page)] == [True] * 3
    assert main(argv) == 0 and len(generated_records) == 4 and not Path("outputs/unfinished").exists()
    initial_files = read_directory()
    assert main(argv) == 0 and len(generated_records) == 4 and read_directory() == initial_files

    assert main([*argv, "--s2-scale", "1", "0.25", "--seed", "0", "1"]) == 0 and len(generated_records) == 12
    extended_files = read_directory()
    assert extended_files["s2_s2-scale-0.25/0002-seed0.png"] == initial_files["s2/0002.png"]
    assert not Path("outputs/s2").exists()
    assert main(argv) == 1 and read_directory() == extended_files
    assert "is not part of this comparison" in capsys.readouterr().err


def test_a_failed_overwrite_preserves_the_old_comparison_and_the_new_results(generated_records, capsys):
    assert main(DEMO_ARGV) == 0
    Path("outputs/cfg/notes.txt").write_text("unrelated")
    shutil.copytree("outputs/s2", "outputs/s2_backup")
    old_files, argv = read_directory(), [*DEMO_ARGV, "--seed", "1", "--overwrite", "--s2-scale", "1"]
    assert main([*argv, "3e38"]) == 1
    assert re.search("With .*ω 3e.38”: .* overflowed", capsys.readouterr().err)
    assert old_files.items() < read_directory().items() and len(generated_records) == 5
    assert main(argv) == 0 and len(generated_records) == 5
    new_files = read_directory()
    assert new_files.keys() == old_files.keys() and new_files["s2/0001.png"] != old_files["s2/0001.png"]


@pytest.mark.parametrize(
    "name", ["index.html", "comparison.json", "s2/0001.png", "s2/settings.json", "best-settings.json"]
)
def test_an_unrelated_file_is_not_overwritten(name, capsys):
    Path("outputs/s2").mkdir(parents=True)
    Path("outputs", name).write_text("[]")
    assert main(DEMO_ARGV) == 1
    assert "--overwrite" in capsys.readouterr().err and read_directory() == {name: b"[]"}


def test_a_comparison_from_release_0_2_resumes(sd3, generated_records):
    shutil.copytree(DATA / "compare-0.2.0", "outputs")
    shutil.copytree(sd3, "model")
    old_files, old_document = read_directory(), load_json("outputs/comparison.json")
    assert main(["compare", "model", "--prompt", "book", "--prompt", "किताब", *TINY_FLAGS]) == 0
    assert not generated_records
    assert all(read_directory()[name] == content for name, content in old_files.items() if "/" in name)
    new_document = load_json("outputs/comparison.json")
    assert old_document.keys() < new_document.keys() and new_document["format"] == 1
    result_pairs = zip(old_document["results"], new_document["results"], strict=True)
    assert all(old.items() <= new.items() for old, new in result_pairs)


def test_a_comparison_from_release_0_7_resumes_with_its_mask_order(generated_records, capsys):
    shutil.copytree(DATA / "compare-0.7.0", "outputs")  # it has one unfinished result, at ω = 2
    old_files, old_document = read_directory(), load_json("outputs/comparison.json")
    argv = ["compare", *DEMO_FLAGS, "--prompt", "coat", "--steps", "2", "--s2-scale", "1"]
    assert main(argv) == 0 and not generated_records
    assert "hold only for the mask order of --s2-seed 0" in capsys.readouterr().out
    assert old_document.keys() < load_json("outputs/comparison.json").keys()
    for old, new in zip(old_document["settings"], read_settings().values(), strict=True):
        assert all(new[key] == pytest.approx(old[key]) for key in ("folder", "score", "seconds"))
        assert all(x.items() <= y.items() for x, y in zip(old["results"], new["results"], strict=True))
    assert main([*argv, "2"]) == 0 and [record["options"]["s2_seed"] for record in generated_records] == [0]
    assert {content for name, content in old_files.items() if name.endswith(".png")} < {*read_directory().values()}
    assert read_settings()["s2_s2-scale-2"]["flags"].endswith("--s2-seed 0")
    assert s2fast.load_settings("outputs/s2_s2-scale-2/settings.json")["s2_seed"] == 0
    assert main([*argv, "--overwrite"]) == 0 and read_settings()["s2"]["options"]["s2_seed"] == "generator"


def test_an_unfinished_comparison_from_release_0_7_resumes_with_its_mask_order(generated_records):
    shutil.copytree(DATA / "compare-0.7.0/unfinished", "outputs/unfinished")
    assert main(["compare", *DEMO_FLAGS, "--steps", "2", "--s2-scale", "2"]) == 0
    assert [record["options"] for record in generated_records] == [None]
    assert read_settings()["s2"]["options"]["s2_seed"] == 0


def test_the_intervals_of_two_disjoint_sets_of_seeds_overlap():
    prompt_flags, intervals, s2_seeds = ["--prompt", "sandal"], [], set()
    for seeds in ("0 1 2", "3 4 5"):
        flags = f"--guidance-scale 1 --s2-scale 1 --scorer demo --overwrite --seed {seeds}"
        assert main([*DEMO_ARGV, *prompt_flags, *flags.split()]) == 0
        setting = read_settings()["s2"]
        intervals.append(setting["gain"]["interval"])
        s2_seeds |= {result["run"]["s2_seed"] for result in setting["results"]}
    assert s2_seeds == {s2fast.derive_s2_seed(seed) for seed in range(6)}
    assert max(low for low, _ in intervals) < min(high for _, high in intervals)


@pytest.mark.parametrize(("s2_score", "expected_scale", "expected_cfg_scale"), [(9, 2, 1), mark_exhaustive(0, 0, 3)])
def test_the_best_settings_file_reproduces_the_chosen_setting(
    s2_score, expected_scale, expected_cfg_scale, monkeypatch, capsys
):
    """If S² did not help, the file has the best stock setting."""

    def set_scores(grid, *_):
        for setting, score in zip(grid.settings, (0, s2_score, 1, 0), strict=True):
            for cell in setting.cells:
                cell.score = score
        grid.scorer_name = "scorer"

    flags = "--steps 2 --seed 0 1 --guidance-scale 1 3 --s2-scale 2 --protect 0 1 11"
    argv = ["compare", *DEMO_FLAGS, *flags.split(), "--out", "my grid"]
    with monkeypatch.context() as patch:
        patch.setattr("s2fast.cli.commands.compare.compute_metrics", set_scores)
        assert main(argv) == main(argv) == 0
    assert "s2fast generate demo --settings 'my grid/best-settings.json' --prompt TEXT" in capsys.readouterr().out
    settings = read_settings_file("my grid/best-settings.json")
    assert settings.options == {"s2_scale": expected_scale, "protect": [0, 1, 11], "s2_seed": "generator"}
    assert settings.arguments == {"num_inference_steps": 2, "guidance_scale": expected_cfg_scale}
    assert settings.model.name == "demo"
    directory = Path("my grid", load_json("my grid/comparison.json")["chosen"])
    assert read_settings_file(directory / "settings.json") == settings
    assert main(["generate", *DEMO_FLAGS, "--settings", "my grid/best-settings.json", "--seed", "1"]) == 0
    frame = read_pixels("outputs/0001-bag-seed1.png")
    tolerance = 0 if expected_scale else 1  # stock blocks round differently from fused blocks
    assert np.abs(frame.astype(int) - read_pixels(directory / "0001-seed1.png")).max() <= tolerance

    assert main([*argv, "--seed", "2"]) == 0 and "No setting was chosen" in capsys.readouterr().out
    assert not Path("my grid/best-settings.json").exists() and (directory / "settings.json").exists()


def save_tiny_clip(directory):
    """Save and return a model and its processor. Like PickScore, it has CLIP's tokenizer."""
    pipe = saved_models.build_sd3()
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    text = pipe.text_encoder.config.to_dict() | {"max_position_embeddings": 16}
    config = transformers.CLIPConfig(text_config=text, vision_config=vision | {"image_size": 16, "patch_size": 8})
    processor = transformers.CLIPProcessor(transformers.CLIPImageProcessorPil(size=16, crop_size=16), pipe.tokenizer)
    torch.manual_seed(0)
    model = transformers.CLIPModel(config).eval()
    model.save_pretrained(directory)
    processor.save_pretrained(directory)
    return model, processor


def test_scores_match_the_pickscore_formula_and_can_be_added_later(sd3, generated_records):
    model, processor = save_tiny_clip("clip")
    prompts = ["a", "red book", "long " * 50]
    argv = ["compare", sd3, *(f"--prompt={prompt}" for prompt in prompts), "--s2-scale", "3", *TINY_FLAGS]
    assert main(argv) == 0 and main([*argv, "--scorer", "clip"]) == 0 and len(generated_records) == 6

    @torch.no_grad()
    def compute_pickscore(role, index):
        text = processor(text=prompts[index], truncation=True, max_length=16, return_tensors="pt")
        image = processor(images=Image.open(f"outputs/{role}/000{index + 1}.png"), return_tensors="pt")
        features = model.get_text_features(**text).pooler_output, model.get_image_features(**image).pooler_output
        return float(model.logit_scale.exp() * torch.cosine_similarity(*features))

    cfg_scores, s2_scores = ([compute_pickscore(role, index) for index in range(3)] for role in ("cfg", "s2"))
    setting = read_settings()["s2"]
    assert [result["score"] for result in setting["results"]] == pytest.approx(s2_scores, abs=1e-5)
    interval = tuple(stats.ttest_rel(s2_scores, cfg_scores).confidence_interval(0.95))
    assert setting["gain"]["interval"] == pytest.approx(interval, abs=1e-4) and s2_scores != cfg_scores
    scored_files = read_directory()
    assert main(argv) == 0 and read_directory() == scored_files


def test_stored_scores_remain_when_cells_are_added_without_a_scorer(capsys):
    def read_scores():
        return [result["score"] for setting in read_settings().values() for result in setting["results"]]

    argv = ["compare", *DEMO_FLAGS, "--steps", "2"]
    assert main([*argv, "--scorer", "demo"]) == 0
    stored_scores = read_scores()
    for added_flags in ("--s2-scale 0.25 1", "--prompt coat"):
        argv += added_flags.split()
        assert main(argv) == 0 and "Add --scorer demo to the same command" in capsys.readouterr().out
        assert [score for score in read_scores() if score is not None] == stored_scores and None in read_scores()
        assert load_json("outputs/comparison.json")["scorer"] == "demo"
    assert main([*argv, "--scorer", "demo"]) == 0 and None not in read_scores()


def test_a_stored_result_keeps_its_device_and_versions():
    assert main(DEMO_ARGV) == 0
    document, old_environment = load_json("outputs/comparison.json"), {"device": "cuda:1", "versions": {"torch": "2"}}
    new_environment = {key: document[key] for key in old_environment}
    for setting in document["settings"]:  # release 0.7.0 stored these keys only at the top level
        del setting["results"][0]["device"], setting["results"][0]["versions"]
    Path("outputs/comparison.json").write_text(json.dumps(document | old_environment))
    for _ in range(2):
        assert main([*DEMO_ARGV, "--prompt", "coat"]) == 0
        assert old_environment.items() <= load_json("outputs/comparison.json").items()
        for old_result, new_result in (setting["results"] for setting in read_settings().values()):
            assert old_environment.items() <= old_result.items() and new_environment.items() <= new_result.items()
    assert "on cuda:1 and cpu" in Path("outputs/index.html").read_text(encoding="utf-8")


def test_each_result_of_a_repeated_prompt_stays_in_its_row(capsys):
    assert main(argv := [*DEMO_ARGV, "--prompt", "bag", "--drop-from", "0.5"]) == 0
    Image.new("RGBA", (224, 224), "red").save("outputs/s2/0001.png")
    old_images = {name: content for name, content in read_directory().items() if name.endswith(".png")}
    assert main(argv) == 0 and old_images.items() < read_directory().items()
    Image.new("RGB", (8, 8)).save("outputs/s2/0001.png")
    assert main(argv) == 1 and "differ in size" in capsys.readouterr().err


def test_the_bundled_scorer_distinguishes_the_bundled_models_classes():
    assert main(["compare", "demo", "--prompt", "Bag", "--prompt", "1", "--scorer", "demo", "--device", "cpu"]) == 0
    scorer, (bag, trouser) = Scorer("demo"), ([Image.open(f"outputs/s2/000{number}.png")] for number in (1, 2))
    stored_scores = [result["score"] for result in read_settings()["s2"]["results"]]
    assert stored_scores == pytest.approx([scorer("bag", bag), scorer("1", trouser)])
    assert scorer("bag", bag) > scorer("bag", trouser) + 3 and scorer("trouser", trouser) > scorer("trouser", bag) + 3


def test_the_bundled_scorer_recovers_the_pixels_of_an_upscaled_image():
    """This needs Pillow's box filter. With torchvision installed, transformers defaults to a backend without it."""
    image = Image.frombytes("L", (28, 28), bytes(7 * index % 256 for index in range(28 * 28)))
    scorer = Scorer("demo")
    assert scorer.processor.image_processor.backend == "pil"
    assert scorer("bag", [image.resize((224, 224), Image.Resampling.NEAREST)]) == scorer("bag", [image])


def test_an_invalid_scorer_is_rejected_before_any_generation(sd3, generated_records, capsys):
    for name in ("corrupt", "partial", "no-vocabulary"):
        save_tiny_clip(name)
    Path("corrupt/model.safetensors").write_bytes((SCORER_DIRECTORY / "model.safetensors").read_bytes()[:-9])
    save_file(dict(list(load_file("no-vocabulary/model.safetensors").items())[1:]), "partial/model.safetensors")
    Path("no-vocabulary/tokenizer.json").unlink()
    messages = {
        "./absent": "absent",
        f"{sd3}/text_encoder": "must be a CLIP-style model",
        "corrupt": "is truncated",
        "partial": "lacks weights",
        "no-vocabulary": "tokenizer",
    }
    for name, message in messages.items():
        assert main([*DEMO_ARGV, "--scorer", name]) == 1
        assert message in capsys.readouterr().err and not generated_records


def test_step_counts_and_drop_ratios_are_axes_that_extend_a_stored_comparison(generated_records, capsys):
    argv = ["compare", *DEMO_FLAGS, "--s2-scale", "1", "--drop-from", "0.5", "--steps", "2"]
    assert main(argv) == 0 and main([*argv, "3", "--drop-ratio", "0.1", "0.2"]) == 0
    settings = read_settings()
    assert len(generated_records) == len(settings) == 10 and not capsys.readouterr().err
    assert len({content for name, content in read_directory().items() if name.endswith(".png")}) == 10
    setting = settings[name := "s2_steps-3_drop-ratio-0.2"]
    assert (setting["cfg"], setting["exact"]) == ("cfg_steps-3", "exact_steps-3_drop-ratio-0.2")
    assert "S², steps 3, λ 1.5, ω 1, drop ratio 0.2" in Path("outputs/index.html").read_text(encoding="utf-8")
    assert main(["generate", *DEMO_FLAGS, *shlex.split(setting["flags"]), "--out", "generated"]) == 0
    assert Path("generated/0001-bag-seed0.png").read_bytes() == Path("outputs", name, "0001.png").read_bytes()


def test_drop_ratios_with_identical_results_cause_a_warning(capsys):
    assert main(["compare", *DEMO_FLAGS, "--steps", "1", "--drop-ratio", "0.1", "0.11", "0.2"]) == 0
    assert re.findall("drop ratio (.*?)”", capsys.readouterr().err) == ["0.1", "0.11"]


@pytest.mark.parametrize("flags", ["--s2-scale 0,1,1,0", mark_exhaustive("--step-budget 0,1,3")])
def test_a_per_step_value_needs_a_single_step_count(flags, generated_records, capsys):
    assert main([*DEMO_ARGV, "6", *flags.split()]) == 1 and not generated_records
    assert f"{flags} applies to one step count" in capsys.readouterr().err
    assert main([*DEMO_ARGV, *flags.split()]) == 0


def build_grid_from_argv(argv):
    return build_grid(Job.from_flags(build_parser().parse_args(argv)))


@pytest.mark.parametrize(
    ("family", "flags", "label"),
    [
        ("Flux", "--true-cfg-scale 4 --negative-prompt ' '", "CFG, guidance 3.5, λ 4"),
        ("Flux", "--true-cfg-scale 4", "Stock, guidance 3.5, CFG off"),
        ("QwenImage", "", "Stock, CFG off"),
        ("Flux2", "", "Stock, guidance 4"),
        ("DiT", "", "CFG, λ 4"),
    ],
)
def test_a_setting_is_labeled_cfg_only_if_the_pipeline_runs_cfg(family, flags, label, capsys):
    Path("model_index.json").write_text(json.dumps({"_class_name": f"{family}Pipeline"}))
    stock = build_grid_from_argv(["compare", ".", "--prompt", "1", *shlex.split(flags)]).settings[0]
    assert stock.label == label and all(token in shlex.split(stock.flags) for token in shlex.split(flags))
    assert ("CFG is off" in capsys.readouterr().err) == label.endswith("off")


def test_several_true_cfg_scales_need_a_negative_prompt(capsys):
    Path("model_index.json").write_text('{"_class_name": "FluxPipeline"}')
    argv = ["compare", ".", "--prompt", "a", "--true-cfg-scale", "1", "4"]
    assert main(argv) == 1 and "Pass --negative-prompt" in capsys.readouterr().err
    assert len(build_grid_from_argv([*argv, "--negative-prompt", " "]).settings) == 4
