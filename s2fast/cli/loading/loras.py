"""Parses `--lora` and `--lora-2`, and loads the LoRAs into a pipeline."""

import argparse
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from s2fast.cli.console import print_warning
from s2fast.cli.loading.model import ModelSource, require_safetensors, translate_loading_errors
from s2fast.cli.loading.model_files import find_local_file
from s2fast.cli.loading.quantized_weights import reject_scaled_weights
from s2fast.errors import OptionError
from s2fast.pipelines.components import Pipeline

LORA_FLAGS = {"transformer": "--lora", "transformer_2": "--lora-2"}  # by the component that the LoRA is loaded into
DEFAULT_LORA_FILE = "pytorch_lora_weights.safetensors"  # diffusers prefers it if no file is named


@dataclass(frozen=True)
class Lora:
    """One LoRA flag. The field names are JSON keys of a record.

    Attributes:
        source: A file, a directory, a Hub name, or a Hub name followed by the path of a file in that repository.
        into: A key of `LORA_FLAGS`.
    """

    source: str
    weight: float
    into: str


def add_lora_flags(parser: argparse.ArgumentParser) -> None:
    help_texts = (
        "a .safetensors file, a directory or a Hub name, with its weight (default: 1); may be repeated",
        "the same for Wan 2.2's second, low-noise transformer",
    )
    for (component, flag), help_text in zip(LORA_FLAGS.items(), help_texts, strict=True):
        parse_value = partial(_parse_lora, component)
        parser.add_argument(
            flag, dest="loras", action="append", default=[], type=parse_value, metavar="LORA[:WEIGHT]", help=help_text
        )


def validate_loras(model: ModelSource, loras: Sequence[Lora]) -> None:
    """Raise `OptionError` if `model` cannot load `loras`, or if a local source does not exist."""
    components = {lora.into for lora in loras}
    for component in components:
        has_component = component == "transformer" or component in model.components
        if not has_component or not hasattr(model.pipeline_class, "load_lora_weights"):
            raise OptionError(f"{model.name} does not take {LORA_FLAGS[component]}. Omit the flag.")
    if components == {"transformer"} and "transformer_2" in model.components:
        print_warning("--lora applies only to the first of this model's two transformers. --lora-2 is for the second.")
    for lora in loras:
        is_local = lora.source.startswith((".", "/")) or "/" not in lora.source or Path(lora.source).parent.is_dir()
        if is_local and not Path(lora.source).exists():
            raise OptionError(f"{LORA_FLAGS[lora.into]} {lora.source}: no such file or directory. Check the path.")


def get_adapter_names(loras: Sequence[Lora]) -> list[str]:
    return [f"lora_{index}" for index in range(len(loras))]


def load_loras(pipe: Pipeline, loras: Sequence[Lora]) -> None:
    """Load `loras`, and activate them with their weights."""
    adapter_names = get_adapter_names(loras)
    for name, lora in zip(adapter_names, loras, strict=True):
        with translate_loading_errors(lora.source):
            location, file_name = _split_source(lora.source)
            kwargs = {"load_into_transformer_2": True} if lora.into == "transformer_2" else {}
            pipe.load_lora_weights(location, weight_name=file_name, adapter_name=name, use_safetensors=True, **kwargs)
            if path := find_local_file(location, file_name or DEFAULT_LORA_FILE):  # a Hub file is cached by now
                reject_scaled_weights([path])
        if not any(name in loaded_names for loaded_names in pipe.get_list_adapters().values()):
            raise OptionError(
                f"{LORA_FLAGS[lora.into]} {lora.source} has no LoRA weights for any layer of this model. "
                "Check that it was trained for this model."
            )
    if loras:
        pipe.set_adapters(adapter_names, [lora.weight for lora in loras])


def _parse_lora(component: str, text: str) -> Lora:
    source, _, weight = text.rpartition(":")
    try:
        lora = Lora(source, float(weight), component) if source else Lora(text, 1.0, component)
    except ValueError:  # the colon follows a Windows drive letter
        return Lora(text, 1.0, component)
    if not math.isfinite(lora.weight):
        raise argparse.ArgumentTypeError(f"the weight must be finite, not {weight!r}")
    return lora


def _split_source(source: str) -> tuple[str, str | None]:
    """Return the directory or Hub name in `source`, and the weight file in it. None lets diffusers select the file."""
    if (path := Path(source)).is_file():
        return str(path.parent), path.name
    if path.is_dir():
        if len(files := sorted(path.glob("*.safetensors"))) != 1:
            raise OptionError(f"The LoRA directory {source} has {len(files)} .safetensors files. Specify one file.")
        return source, files[0].name
    segments = source.split("/", 2)  # owner, repository, file
    if len(segments) < 3:
        return source, None
    require_safetensors(source)
    return "/".join(segments[:2]), segments[2]
