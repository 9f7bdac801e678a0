"""Flags and file helpers for the tests of the command line."""

import json
from pathlib import Path

import diffusers
import numpy as np
import torch
from PIL import Image

import s2fast

ROOT = Path(__file__).parent.parent.parent
DATA = ROOT / "tests/data"
QUICK_FLAGS = ["--steps", "2", "--device", "cpu"]
SIZE_FLAGS = ["--height", "16", "--width", "32"]
TINY_FLAGS = [*QUICK_FLAGS, *SIZE_FLAGS]


def list_output_files():
    return sorted(path.name for path in Path("outputs").glob("*"))


def read_directory(directory="outputs"):
    """Return the bytes of every file under `directory`, including hidden files, by relative path."""
    return {x.relative_to(directory).as_posix(): x.read_bytes() for x in Path(directory).rglob("*") if x.is_file()}


def load_json(path):
    return json.loads(Path(path).read_bytes())


def read_pixels(path):
    with Image.open(path) as image:
        return np.array(image)


def load_saved_pipeline(directory, class_name="StableDiffusion3Pipeline"):
    missing_components = {
        name: None for name, entry in load_json(f"{directory}/model_index.json").items() if entry == [None, None]
    }
    return getattr(diffusers, class_name).from_pretrained(directory, **missing_components)


def generate_from_record(pipe, record, **extra_arguments):
    """Return the uint8 pixels that the Python API generates from the settings in `record`."""
    s2fast.compile(pipe, **record["options"])
    generator = torch.Generator().manual_seed(record["seed"])
    result = pipe(
        prompt=record["prompt"], **record["arguments"], **extra_arguments, generator=generator, output_type="np"
    )[0][0]
    return (result * 255).round().astype(np.uint8)


def write_settings_file(path="chosen.json", **sections):
    Path(path).write_text(json.dumps({"type": "s2fast settings", "format": 1} | sections))
