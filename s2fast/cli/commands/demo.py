"""Sample the bundled model with CFG and with S², time both, and write the images side by side."""

import argparse
import copy
from itertools import count
from pathlib import Path
from statistics import median
from typing import Any

import torch

import s2fast
from s2fast.cli.flags import DTYPES, add_device_flags, select_device
from s2fast.utils.atomic_io import prepare_directory, write_atomically

SAMPLES_PER_CLASS = 4
REPEAT_COUNT = 3  # timed calls of each method


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--out", type=Path, metavar="FILE", help="the PNG to write (default: demo.png, or demo-2.png if that exists)"
    )
    add_device_flags(parser, "fp32")


def run_command(flags: argparse.Namespace) -> None:
    default_paths = (Path("demo.png" if number == 1 else f"demo-{number}.png") for number in count(1))
    output_path = flags.out or next(path for path in default_paths if not path.exists())
    if output_path.suffix.lower() != ".png" or output_path.is_dir():
        raise s2fast.OptionError(f"--out must be a .png file, not {output_path}.")
    device, dtype = select_device(flags.device), DTYPES[flags.dtype]
    prepare_directory(output_path.parent)

    from s2fast.bench.stock_s2 import run_stock_s2
    from s2fast.bench.timing import time_interleaved
    from s2fast.demo.image_grid import draw_image_grid
    from s2fast.demo.model import CLASSES, DEFAULT_CFG_SCALE, DEFAULT_STEP_COUNT, call_arguments, load_pipeline

    stock_pipe = load_pipeline(dtype=dtype).to(device)
    stock_pipe.set_progress_bar_config(leave=False, disable=None)
    s2fast_pipe = s2fast.compile(copy.copy(stock_pipe))
    labels = [label for label in range(len(CLASSES)) for _ in range(SAMPLES_PER_CLASS)]
    arguments: dict[str, Any] = call_arguments(labels, device, dtype) | {
        "guidance_scale": DEFAULT_CFG_SCALE,
        "num_inference_steps": DEFAULT_STEP_COUNT,
        "latents": torch.randn(len(labels), 1, 28, 28, generator=torch.Generator().manual_seed(0)),
    }

    cfg_images, s2_images = stock_pipe(**arguments).images, s2fast_pipe(**arguments).images
    run = s2fast.last_run(s2fast_pipe)
    assert run is not None
    for pipe in (stock_pipe, s2fast_pipe):
        pipe.set_progress_bar_config(disable=True)
    methods = {
        "stock CFG": lambda: stock_pipe(**arguments),
        "stock S2": lambda: run_stock_s2(stock_pipe, run.masks, run.s2_scale, **arguments),
        "s2fast": lambda: s2fast_pipe(**arguments),
    }
    seconds = time_interleaved(methods, REPEAT_COUNT)

    depth, cfg_count = stock_pipe.transformer.config.num_layers, run.cfg_block_evaluations
    subnetwork_count = sum(depth - len(mask) for step_masks in run.masks for mask in step_masks)
    evaluation_counts = cfg_count, cfg_count + subnetwork_count, run.block_evaluations
    table = [("", "block evaluations", f"seconds on {device.type}")]
    for name, evaluations in zip(methods, evaluation_counts, strict=True):
        table.append((name, f"{evaluations} ({evaluations / cfg_count - 1:+.0%})", f"{median(seconds[name]):.2f}"))
    panels = {
        f"CFG, scale {DEFAULT_CFG_SCALE}": cfg_images,
        f"S2-Guidance, same noise, s2_scale {run.s2_scale}": s2_images,
    }
    with write_atomically(output_path, overwrite=flags.out is not None) as staged_path:
        draw_image_grid(panels, CLASSES, table).save(staged_path)

    for row in table:
        print("{:<12}{:<20}{}".format(*row))
    print(f"s2fast ran {run.backend} blocks in {flags.dtype}, with {run.attention} attention.")
    for note in run.notes:
        print(note)
    print(f"Wrote {output_path}")
