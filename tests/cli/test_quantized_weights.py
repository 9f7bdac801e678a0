"""Quantized weights are never loaded without their scales."""

import re
import shutil
from pathlib import Path
from unittest import mock

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import s2fast
from s2fast.cli import main
from s2fast.cli.loading.checkpoints import load_checkpoint_components
from s2fast.cli.loading.loras import Lora, load_loras
from s2fast.cli.loading.model import resolve_model
from s2fast.cli.loading.quantized_weights import reject_scaled_weights, reject_unscaled_model
from s2fast.utils.atomic_io import write_json
from tests.support.commands import TINY_FLAGS, list_output_files, load_json

FP8 = torch.float8_e4m3fn
TRANSFORMER_FILE = "transformer/diffusion_pytorch_model.safetensors"


def make_lora_weights(model_directory):
    output_size, input_size = load_file(Path(model_directory, TRANSFORMER_FILE))["proj_out.weight"].shape
    return {
        "transformer.proj_out.lora_A.weight": torch.ones(2, input_size),
        "transformer.proj_out.lora_B.weight": torch.ones(output_size, 2),
    }


def check_state_dict(state_dict):
    save_file(state_dict, "model.safetensors")
    reject_scaled_weights([Path("model.safetensors")])


@pytest.mark.parametrize("shape", [(), (8, 1), (2, 2)], ids=["tensor", "row", "block"])
@pytest.mark.parametrize(
    "name", ["weight_scale_inv", "weight_scale", "scale_weight", "weight.absmax", "scale", "scales", "SCB", "new_name"]
)
def test_a_scale_of_any_name_and_shape_is_rejected_by_name(name, shape):
    with pytest.raises(s2fast.OptionError, match=f"model.safetensors is quantized .*tensor a.0.{name}\\)"):
        check_state_dict({"a.0.weight": torch.ones(8, 8).to(FP8), f"a.0.{name}": torch.ones(shape)})


@pytest.mark.parametrize(
    "state_dict",
    [
        {"a.weight": torch.ones(8, 8, dtype=torch.int8)},
        {"a.weight": torch.full((8, 8), 448.0).to(FP8), "factors.0": torch.ones(1)},
        {"a.weight._data": torch.ones(8, 8).to(FP8), "a.weight._scale": torch.ones(1)},
        {"a._weight_qdata": torch.ones(8, 8).to(FP8)},
        {"a.qweight": torch.ones(8, 1, dtype=torch.int32), "a.scales": torch.ones(1)},
    ],
)
def test_scaled_weights_in_other_layouts_are_rejected(state_dict):
    with pytest.raises(s2fast.OptionError, match=r"quantized .*tensor a\."):
        check_state_dict(state_dict)


def test_fp8_weights_without_scales_load_with_their_values(sd3):
    weights = {key: tensor.to(FP8) for key, tensor in load_file(Path(sd3, TRANSFORMER_FILE)).items()}
    parameters = {"block.scale_shift_table": torch.ones(6, 8), "block.norm.query_norm.scale": torch.ones(8)}
    check_state_dict(weights | parameters | {"shared.weight": torch.full((8, 8), 448.0).to(FP8)})
    check_state_dict(weights)
    pipe = resolve_model("model.safetensors", sd3).load_pipeline(torch.float32, ["transformer"])
    assert torch.equal(pipe.transformer.proj_out.weight, weights["proj_out.weight"].float())


@pytest.mark.parametrize(
    ("file_name", "arguments"),
    [
        (TRANSFORMER_FILE, f"model/{TRANSFORMER_FILE} --base model"),
        (TRANSFORMER_FILE, "model"),
        ("text_encoder/model.safetensors", "model"),
        ("lora.safetensors", "model --lora model/lora.safetensors"),
    ],
)
def test_generate_rejects_scales_in_a_checkpoint_a_directory_and_a_lora(sd3, capsys, file_name, arguments):
    path = Path(shutil.copytree(sd3, "model"), file_name)
    weights = load_file(path) if path.exists() else make_lora_weights(sd3)
    key = next(key for key, tensor in weights.items() if key.endswith(".weight") and tensor.ndim == 2)
    scale = weights[key].abs().max() / 448
    weights = {key: tensor.clone() for key, tensor in weights.items()}
    save_file(weights | {key: (weights[key] / scale).to(FP8), f"{key}_scale_inv": scale}, path, {"format": "pt"})
    if file_name.startswith("text_encoder"):  # transformers ignores a method that it does not know
        config_path = path.with_name("config.json")
        write_json(config_path, load_json(config_path) | {"quantization_config": {"quant_method": "unknown"}})
    assert main(["generate", *arguments.split(), "--prompt", "a", *TINY_FLAGS]) == 1
    assert re.search(f"{path.name} is quantized .*{key}_scale_inv", capsys.readouterr().err)
    assert not list_output_files()


def test_the_cached_files_of_a_hub_model_are_checked_unless_a_quantizer_has_loaded_them(monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", "hub")
    (directory := Path("hub/models--owner--name/snapshots/main/transformer")).mkdir(parents=True)
    write_json(directory / "config.json", {})
    save_file({"a.weight_scale_inv": torch.ones(1)}, directory / "diffusion_pytorch_model.safetensors")
    with pytest.raises(s2fast.OptionError, match="weight_scale_inv"):
        reject_unscaled_model(model := torch.nn.Module(), "owner/name", "transformer")
    model.hf_quantizer = object()
    reject_unscaled_model(model, "owner/name", "transformer")


def test_every_shard_is_checked_and_an_unused_variant_is_not(sd3):
    directory, scales = Path(shutil.copytree(sd3, "model"), "transformer"), {"proj_out.weight_scale": torch.ones(())}
    save_file(scales, directory / "diffusion_pytorch_model.fp8.safetensors")
    assert resolve_model("model").load_pipeline(torch.float32, ["transformer"]).transformer is not None

    Path("model", TRANSFORMER_FILE).rename(directory / "shard-1.safetensors")
    save_file(scales, directory / "shard-2.safetensors")
    weight_map = {key: path.name for path in directory.glob("shard-*") for key in load_file(path)}
    write_json(directory / "diffusion_pytorch_model.safetensors.index.json", {"metadata": {}, "weight_map": weight_map})
    with pytest.raises(s2fast.OptionError, match=r"shard-2\.safetensors is quantized"):
        resolve_model("model").load_pipeline(torch.float32, ["transformer"])


@pytest.mark.parametrize("source", ["owner/name", "owner/name/pytorch_lora_weights.safetensors"])
def test_a_hub_lora_with_scales_is_rejected(monkeypatch, source):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", "hub")
    (directory := Path("hub/models--owner--name/snapshots/main")).mkdir(parents=True)
    save_file({"a.lora_A.weight_scale": torch.ones(1)}, directory / "pytorch_lora_weights.safetensors")
    pipe = mock.Mock(get_list_adapters=lambda: {"transformer": ["lora_0"]})
    with pytest.raises(s2fast.OptionError, match="is quantized"):
        load_loras(pipe, [Lora(source, 1.0, "transformer")])


def test_scales_in_a_text_encoder_that_is_not_loaded_are_accepted(sd3):
    weights, layer = load_file(Path(sd3, TRANSFORMER_FILE)), "text_encoders.t5xxl.transformer.shared"
    text_encoder_weights = {f"{layer}.weight": torch.ones(8, 8).to(FP8), f"{layer}.scale_weight": torch.ones(())}
    save_file(weights | text_encoder_weights, "model.safetensors")
    pipe = resolve_model("model.safetensors", sd3).load_pipeline(torch.float32, ["transformer"])
    assert torch.equal(pipe.transformer.proj_out.weight, weights["proj_out.weight"])
    index_entries = {"text_encoder_3": ["transformers", "T5EncoderModel"]}
    with pytest.raises(s2fast.OptionError, match="scale_weight"):
        load_checkpoint_components(Path("model.safetensors"), sd3, index_entries, {"default": torch.float32})


@pytest.mark.parametrize("config_key", [None, "text_config"])
def test_a_text_encoder_that_transformers_has_dequantized_is_accepted(config_key):
    sizes = {"hidden_size": 4, "intermediate_size": 4, "num_attention_heads": 1, "num_hidden_layers": 1}
    model = transformers.CLIPModel(transformers.CLIPConfig(text_config=sizes, vision_config=sizes))
    model.save_pretrained("encoder")
    weights, key = load_file("encoder/model.safetensors"), "text_model.encoder.layers.0.mlp.fc1.weight"
    weights |= {key: torch.ones(4, 4).to(FP8), f"{key}_scale_inv": torch.full((1, 1), 0.5)}
    save_file({name: tensor.clone() for name, tensor in weights.items()}, "encoder/model.safetensors", {"format": "pt"})
    config = load_json("encoder/config.json")
    config.get(config_key, config)["quantization_config"] = {"quant_method": "fp8", "weight_block_size": [4, 4]}
    write_json(Path("encoder/config.json"), config)
    reject_unscaled_model(model := transformers.CLIPModel.from_pretrained("encoder"), "encoder")
    assert model.get_parameter(key).eq(0.5).all()
