"""Loads pipeline components from a single-file checkpoint, with diffusers' converters."""

import re
from collections.abc import Iterable, Mapping, Sequence
from importlib import import_module
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from s2fast.cli.console import print_warning
from s2fast.cli.loading.quantized_weights import reject_scaled_weights
from s2fast.errors import OptionError

# The prefixes of each component's keys in a checkpoint.
VAE_PREFIXES = ("vae.", "first_stage_model.")
TEXT_ENCODER_PREFIXES = ("text_encoders.", "conditioner.")
TRANSFORMER_PREFIX = "model.diffusion_model."
BLOCK_INDEX_PATTERN = re.compile(r"(?:blocks|layers)\.(\d+)\.")


def infer_base_model(path: Path) -> str:
    """Return the Hub name of the model that diffusers infers from the keys of the checkpoint at `path`."""
    from diffusers.loaders.single_file_utils import fetch_diffusers_config, infer_diffusers_model_type

    if infer_diffusers_model_type(weights := load_file(path)) == "v1":  # its fallback for unknown keys
        raise OptionError(
            f"diffusers does not recognize the model in {path}. "
            "Pass --base with the model from which the checkpoint was trained."
        )
    return fetch_diffusers_config(weights)["pretrained_model_name_or_path"]


def load_checkpoint_components(
    path: Path, base: str, index_entries: Mapping[str, Sequence[str]], dtypes: Mapping[str, torch.dtype]
) -> dict[str, nn.Module | None]:
    """Return the checkpoint's transformer, and its VAE and text encoders if it has them, by component name.

    Args:
        base: The Hub name or directory that has the components' configurations.
        index_entries: `[library, class name]` for each component to look for.
        dtypes: The dtype by component name, with the key "default" for all others.
    """
    import diffusers
    from diffusers.loaders.single_file import load_single_file_sub_model

    weights, components = load_file(path), {}
    weights_by_name = {
        name: component_weights
        for name, entry in index_entries.items()
        if (component_weights := _select_weights(weights, name, *entry))
    }
    loads_text_encoder = any(name.startswith("text") for name in weights_by_name)
    reject_scaled_weights([path], ignored_prefixes=() if loads_text_encoder else TEXT_ENCODER_PREFIXES)
    for name, component_weights in weights_by_name.items():
        library, class_name = index_entries[name]
        is_pipeline_module = hasattr(diffusers.pipelines, library)
        components[name] = load_single_file_sub_model(
            library,
            class_name,
            name,
            dict(component_weights),  # a copy, because the converters pop keys
            diffusers.pipelines,
            is_pipeline_module,
            base,
            torch_dtype=dtypes.get(name, dtypes["default"]),
        )
        if name == "transformer":
            # diffusers silently drops the blocks beyond the configured depth.
            actual_count, expected_count = map(_count_blocks, (component_weights, components[name].state_dict()))
            if actual_count != expected_count:
                raise OptionError(
                    f"Checkpoint {path} has {actual_count} blocks, but --base {base} has {expected_count}. "
                    "Pass --base with the model from which the checkpoint was trained."
                )
    if "transformer" not in components:
        raise OptionError(f"Checkpoint {path} has no transformer for --base {base}. Select one that has a transformer.")
    if not loads_text_encoder and any(key.startswith(TEXT_ENCODER_PREFIXES) for key in weights):
        print_warning(f"diffusers cannot read the text encoder in {path}, so that of {base} is used.")
    return components


def _select_weights(weights: dict[str, Tensor], name: str, library: str, class_name: str) -> dict[str, Tensor]:
    """Return the weights to pass to the converter of the component `name`, or {} if the checkpoint lacks it."""
    if name == "transformer":
        return {
            key.removeprefix(TRANSFORMER_PREFIX): tensor  # some converters do not expect the prefix
            for key, tensor in weights.items()
            if not key.startswith(VAE_PREFIXES + TEXT_ENCODER_PREFIXES)
        }
    if name == "vae":
        return {key: tensor for key, tensor in weights.items() if key.startswith(VAE_PREFIXES)}
    return weights if name.startswith("text_encoder") and _has_text_encoder(weights, library, class_name) else {}


def _has_text_encoder(weights: Mapping[str, Tensor], library: str, class_name: str) -> bool:
    from diffusers.loaders.single_file_utils import is_clip_model_in_single_file, is_t5_in_single_file

    if "T5" in class_name:
        return is_t5_in_single_file(weights)
    if library != "transformers":
        return False
    return is_clip_model_in_single_file(getattr(import_module(library), class_name), weights)


def _count_blocks(keys: Iterable[str]) -> int:
    """Return the length of the longest block list, from the keys of a state dict."""
    return 1 + max((int(match[1]) for key in keys if (match := BLOCK_INDEX_PATTERN.search(key))), default=0)
