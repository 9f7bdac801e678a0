"""Images, masks, videos, LoRAs and checkpoints give the same results on the command line as in Python."""

import re
from pathlib import Path

import diffusers
import numpy as np
import pytest
import torch
from diffusers.utils import load_image, load_video
from peft import LoraConfig
from peft.utils import get_peft_model_state_dict
from PIL import ExifTags, Image
from safetensors.torch import save_file

import s2fast
from s2fast.cli import build_parser, main
from s2fast.cli.job import Job
from s2fast.cli.loading.inputs import select_pipeline_class
from s2fast.cli.loading.model import resolve_model
from s2fast.cli.media import read_frames, save_frames
from s2fast.utils.atomic_io import write_json
from tests.support import saved_models
from tests.support.commands import (
    TINY_FLAGS,
    generate_from_record,
    load_json,
    load_saved_pipeline,
    read_directory,
    read_pixels,
)
from tests.support.tiny import make_case


def make_random_pixels(*shape, seed=0):
    return np.random.default_rng(seed).integers(0, 255, shape, np.uint8)


def save_random_image(path):
    Image.fromarray(make_random_pixels(16, 32, 3)).save(path)


def make_job(model, *flags):
    return Job.from_flags(build_parser().parse_args(["generate", model, "--prompt", "a", *flags]))


def run_generate(model, *flags):
    """Generate one result, and return its record and its frames."""
    assert main(["generate", model, "--prompt", "a", *TINY_FLAGS, "--s2-scale", "3", "--overwrite", *flags]) == 0
    record_path = next(Path("outputs").glob("*.json"))
    result_path = next(path for path in Path("outputs").iterdir() if path != record_path)
    return load_json(record_path), np.stack(read_frames(result_path))


def assert_rejected(capsys, pattern, model, *flags):
    assert main(["generate", model, "--prompt", "a", *TINY_FLAGS, "--out", "rejected", *flags]) == 1
    assert re.search(pattern, capsys.readouterr().err) and not read_directory("rejected")


def test_an_input_image_is_rotated_by_its_exif_tag_and_resumes_by_content(sd3, capsys):
    (exif := Image.Exif())[ExifTags.Base.Orientation] = 6
    Image.fromarray(make_random_pixels(32, 16, 3)).save("photo.jpg", exif=exif)
    record, (actual,) = run_generate(sd3, "--image", "photo.jpg", "--strength", "0.5")
    assert (record["pipeline"], record["arguments"]["strength"]) == ("StableDiffusion3Img2ImgPipeline", 0.5)
    pipe = load_saved_pipeline(sd3, record["pipeline"])
    assert (actual == generate_from_record(pipe, record, image=load_image("photo.jpg"))).all()

    argv = ["generate", sd3, "--prompt", "a", *TINY_FLAGS, "--s2-scale", "3", "--strength", "0.5"]
    argv += ["--image", "moved.jpg"]
    Path("photo.jpg").rename("moved.jpg")
    assert main(argv) == 0 and "Keeping 1" in capsys.readouterr().out
    Image.fromarray(make_random_pixels(32, 16, 3, seed=1)).save("moved.jpg")
    assert main(argv) == 1 and "differs in inputs" in capsys.readouterr().err


def test_8_and_16_bit_masks_match_the_inpainting_pipeline(tmp_path, capsys):
    def build_16_channel_sd3():
        vae = diffusers.AutoencoderKL(block_out_channels=(8,), norm_num_groups=4, shift_factor=0.0, latent_channels=16)
        transformer = make_case("sd3", depth=3, in_channels=16, out_channels=16).model
        components = saved_models.build_sd3().components | {"vae": vae, "transformer": transformer}
        return diffusers.StableDiffusion3Pipeline(**components)

    model, mask = saved_models.save_pipeline(build_16_channel_sd3, tmp_path / "model"), np.zeros((16, 32), np.uint8)
    mask[:, 16:] = 255
    save_random_image("in.png")
    Image.fromarray(mask).save("mask.png")
    Image.fromarray(mask.astype(np.uint16) * 200 + 300).save("16-bit.png")
    Image.merge("LA", [Image.new("L", (32, 16)), Image.fromarray(mask)]).save("transparent.png")
    record, (actual,) = run_generate(model, "--image", "in.png", "--mask", "mask.png")
    pipe = load_saved_pipeline(model, "StableDiffusion3InpaintPipeline")
    expected = generate_from_record(pipe, record, image=load_image("in.png"), mask_image=load_image("mask.png"))
    assert (actual == expected).all()
    assert (actual == run_generate(model, "--image", "in.png", "--mask", "16-bit.png")[1]).all()
    assert_rejected(capsys, "partly transparent", model, "--image", "in.png", "--mask", "transparent.png")
    assert_rejected(capsys, "needs --image", model, "--mask", "mask.png")


def test_an_input_video_matches_the_video_to_video_pipeline(wan, capsys):
    save_frames(make_random_pixels(9, 16, 32, 3), Path("in.mp4"), 8)
    record, actual = run_generate(wan, "--video", "in.mp4", "--frames", "7", "--strength", "1")
    assert record["fps"] == 8 and "the last 2 of 7 are dropped" in capsys.readouterr().err
    pipe = load_saved_pipeline(wan, "WanVideoToVideoPipeline")
    save_frames(generate_from_record(pipe, record, video=load_video("in.mp4")[:5]), Path("expected.mp4"), 8)
    assert len(actual) == 5 and (actual == np.stack(read_frames(Path("expected.mp4")))).all()


def test_inputs_that_a_video_model_cannot_use_are_rejected(wan, capsys):
    save_frames(make_random_pixels(9, 16, 32, 3), Path("in.mp4"), 8)
    assert_rejected(capsys, "has 9 frames", wan, "--video", "in.mp4", "--frames", "13")
    Path("truncated.mp4").write_bytes(Path("in.mp4").read_bytes()[:900])
    assert_rejected(capsys, "truncated.mp4 cannot be read", wan, "--video", "truncated.mp4")
    save_random_image("in.png")
    assert_rejected(capsys, "failed with --image", wan, "--image", "in.png", "--frames", "5")

    index = load_json(Path(wan, "model_index.json"))
    Path("dual").mkdir()
    write_json(Path("dual/model_index.json"), index | {"transformer_2": index["transformer"]})
    assert_rejected(capsys, "without its transformer_2", "dual", "--video", "in.mp4")


def test_compare_accepts_an_input_image_for_the_demo_model():
    assert main(["generate", "demo", "--prompt", "trouser", "--out", "first", "--device", "cpu"]) == 0
    image = "first/0001-trouser-seed0.png"
    assert main(["compare", "demo", "--prompt", "bag", "--image", image, "--strength", "0.1", "--device", "cpu"]) == 0
    assert 0 < np.abs(read_pixels("outputs/s2/0001.png").astype(int) - read_pixels(image)).mean() < 12


def test_inputs_that_an_image_model_cannot_use_are_rejected(sd3, capsys):
    save_random_image("in.png")
    Path("text.png").write_text("text")
    Path("truncated.png").write_bytes(Path("in.png").read_bytes()[:500])
    for name in ("absent.png", "text.png", "truncated.png"):
        assert_rejected(capsys, f"{name} cannot be read", sd3, "--image", name)
    assert_rejected(capsys, "does not take --video", sd3, "--video", "in.png")
    assert_rejected(capsys, "takes one --image", sd3, "--image", "in.png", "--image", "in.png")
    assert_rejected(capsys, "--strength without an input", sd3, "--strength", "0.5")


@pytest.mark.parametrize(
    ("saved_name", "input_names", "expected_name"),
    [
        ("Flux", "image", "FluxImg2Img"),
        ("FluxImg2Img", "image mask", "FluxInpaint"),
        ("FluxKontext", "image", "FluxKontext"),
        ("FluxFill", "image mask", "FluxFill"),
        ("FluxControl", "image", "FluxControl"),
        ("LTX", "image", "LTXImageToVideo"),
        ("CogVideoX", "video", "CogVideoXVideoToVideo"),
        ("WanVACE", "image video mask", "WanVACE"),
    ],
)
def test_the_inputs_select_the_pipeline_class(saved_name, input_names, expected_name):
    pipeline_class = select_pipeline_class(getattr(diffusers, f"{saved_name}Pipeline"), input_names.split())
    assert pipeline_class.__name__ == f"{expected_name}Pipeline"


@pytest.mark.parametrize(
    ("saved_name", "input_names", "message"),
    [
        ("FluxFill", "image", "FluxFillPipeline needs --mask"),
        ("FluxControlImg2Img", "image", "needs control_image, which the command line cannot provide"),
        ("QwenImageEdit", "", "needs --image"),
        ("WanImageToVideo", "", "needs --image"),
        ("WanAnimate", "image", "needs pose_video and face_video"),
        ("Cosmos2VideoToWorld", "", "needs --image or --video"),
        ("DiT", "image", "does not take --image"),
    ],
)
def test_missing_and_unsupported_inputs_are_reported(saved_name, input_names, message):
    with pytest.raises(s2fast.OptionError, match=message):
        select_pipeline_class(getattr(diffusers, f"{saved_name}Pipeline"), input_names.split())


def save_random_lora(pipe, directory, seed=0):
    """Add a LoRA to `pipe`, save it, and return the path of its file."""
    torch.manual_seed(seed)
    pipe.transformer.add_adapter(LoraConfig(r=2, target_modules=["to_v"], init_lora_weights=False))
    pipe.save_lora_weights(directory, transformer_lora_layers=get_peft_model_state_dict(pipe.transformer))
    return f"{directory}/pytorch_lora_weights.safetensors"


def test_weighted_loras_match_set_adapters(sd3, capsys):
    first_file = save_random_lora(load_saved_pipeline(sd3), "first", seed=0)
    second_file = save_random_lora(load_saved_pipeline(sd3), "second", seed=1)
    pipe, without_loras = load_saved_pipeline(sd3), run_generate(sd3)[1]
    record, (actual,) = run_generate(sd3, "--lora", f"{first_file}:-0.5", "--lora", "second")
    for name, file in (("a", first_file), ("b", second_file)):
        pipe.load_lora_weights(Path(file).parent, weight_name=Path(file).name, adapter_name=name)
    pipe.set_adapters(["a", "b"], [-0.5, 1])
    assert (actual == generate_from_record(pipe, record)).all() and (actual != without_loras).any()
    argv = ["generate", sd3, "--prompt", "a", *TINY_FLAGS, "--s2-scale", "3", "--lora", first_file, "--lora", "second"]
    assert main(argv) == 1 and "differs in loras" in capsys.readouterr().err


def test_invalid_loras_are_rejected(sd3, capsys):
    save_file({"unet.x.lora_A.weight": torch.ones(1, 1)}, "unet.safetensors")
    torch.save({}, "pickled.bin")
    valid_file = save_random_lora(load_saved_pipeline(sd3), "valid")
    Path("partial.safetensors").write_bytes(Path(valid_file).read_bytes()[:-9])
    messages = {
        "unet.safetensors": "no LoRA weights",
        "pickled.bin": "not a .safetensors",
        "partial.safetensors": "is truncated",
        "absent.safetensors": "no such file",
    }
    for name, message in messages.items():
        assert_rejected(capsys, message, sd3, "--lora", name)


def test_lora_and_lora_2_load_into_different_transformers(wan, sd3, capsys):
    pipe = load_saved_pipeline(wan, "WanPipeline")
    components = pipe.components | {"transformer_2": pipe.transformer}
    diffusers.WanPipeline(**components, boundary_ratio=0.5).save_pretrained("dual")
    save_random_lora(pipe, "lora")
    loaded = make_job("dual", "--lora", "lora:2", "--lora-2", "lora:3").load_pipeline()
    layers = (model.blocks[0].attn1.to_v for model in (loaded.transformer, loaded.transformer_2))
    scales = [{name: layer.scaling[name] for name in layer.active_adapters if name in layer.lora_A} for layer in layers]
    assert scales == [{"lora_0": 2}, {"lora_1": 3}]
    make_job("dual", "--lora", "lora")
    assert capsys.readouterr().err.count("--lora-2 is for the second") == 1
    assert_rejected(capsys, "does not take --lora-2", sd3, "--lora-2", "lora")


def test_a_transformed_video_sets_the_length_and_a_continued_video_does_not():
    save_frames(make_random_pixels(14, 16, 16, 3), Path("in.mp4"), 30)
    for family, expected in {"WanVACE": (13, 13, 30), "Cosmos2VideoToWorld": (14, 93, 16)}.items():
        write_json(Path("model_index.json"), {"_class_name": f"{family}Pipeline"})
        job = make_job(".", "--video", "in.mp4")
        assert (len(job.inputs["video"]), job.arguments["num_frames"], job.fps) == expected


def rename_keys(state_dict, prefix, renames):
    pattern = re.compile("|".join(map(re.escape, renames)))
    return {prefix + pattern.sub(lambda match: renames[match[0]], key): tensor for key, tensor in state_dict.items()}


def convert_to_original_wan_format(transformer):
    """Return the state dict with the keys that Wan's original release and ComfyUI use."""
    renames = {"attn1": "self_attn", "attn2": "cross_attn", "to_out.0": "o", "to_": "", "ffn.net.0.proj": "ffn.0"}
    renames |= {"ffn.net.2": "ffn.2", "norm2": "norm3", ".scale_shift_table": ".modulation", "proj_out": "head.head"}
    renames |= {"scale_shift_table": "head.modulation", "condition_embedder.time_proj": "time_projection.1"}
    for name in ("time", "text"):
        renames |= {f"condition_embedder.{name}_embedder.linear_{i}": f"{name}_embedding.{2 * i - 2}" for i in (1, 2)}
    return rename_keys(transformer.state_dict(), "model.diffusion_model.", renames)


def test_a_checkpoint_overrides_the_base_models_transformer(wan, capsys, monkeypatch):
    pipe = load_saved_pipeline(wan, "WanPipeline")
    for parameter in pipe.transformer.parameters():
        parameter.data = parameter.data.flip(0).contiguous()
    pipe.save_pretrained("tuned")
    save_file(weights := convert_to_original_wan_format(pipe.transformer), "tuned.safetensors")
    record, actual = run_generate("tuned.safetensors", "--base", wan, "--frames", "5")
    assert (record["model"], record["base"]) == ("tuned.safetensors", wan)
    assert (actual == run_generate("tuned", "--frames", "5")[1]).all()
    assert (actual != run_generate(wan, "--frames", "5")[1]).any()

    extra_block = {key.replace("blocks.9.", "blocks.10."): tensor.clone() for key, tensor in weights.items()}
    invalid_checkpoints = {
        "has 11 blocks, but --base .* has 10": weights | extra_block,
        "could not be loaded": {key: tensor for key, tensor in weights.items() if "blocks.3.ffn" not in key},
        "quantized": weights | {"blocks.0.ffn.0.scale_weight": torch.ones(1)},
    }
    for pattern, state_dict in invalid_checkpoints.items():
        save_file(state_dict, "invalid.safetensors")
        assert_rejected(capsys, pattern, "invalid.safetensors", "--base", wan)
    save_file({"x": torch.ones(1)}, "unknown.safetensors")
    assert_rejected(capsys, "Pass --base", "unknown.safetensors")
    torch.save(weights, "pickled.ckpt")
    assert_rejected(capsys, "not a .safetensors", "pickled.ckpt")
    assert_rejected(capsys, "requires a checkpoint", wan, "--base", wan)

    monkeypatch.setattr(diffusers.DiffusionPipeline, "load_config", lambda name: {"_class_name": "WanPipeline"})
    assert resolve_model("tuned.safetensors").base.startswith("Wan-AI/")


def test_a_checkpoint_overrides_the_base_models_vae(sd3):
    pipe = load_saved_pipeline(sd3)
    pipe.vae.decoder.conv_out.bias.data += 0.5  # this shifts each pixel by 64
    renames = {"mid_block.resnets.0": "mid.block_1", "mid_block.resnets.1": "mid.block_2", "conv_norm_out": "norm_out"}
    renames |= {"mid_block.attentions.0": "mid.attn_1", "group_norm": "norm", "to_out.0": "proj_out", "to_": ""}
    renames |= {"down_blocks.0.resnets": "down.0.block", "up_blocks.0.resnets": "up.0.block"}
    vae_weights = rename_keys(pipe.vae.state_dict(), "first_stage_model.", renames)
    save_file(pipe.transformer.state_dict() | vae_weights, "full.safetensors")
    record, (actual,) = run_generate("full.safetensors", "--base", sd3)
    assert np.abs(actual.astype(int) - generate_from_record(pipe, record)).max() <= 1
