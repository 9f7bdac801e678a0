"""Export a model's transformer as ONNX graphs, weights, a mask pool and a manifest."""

import argparse
from pathlib import Path

from s2fast.cli.flags import DTYPES, add_dtype_flag, add_model_flags, add_option_flags, build_options
from s2fast.cli.loading.model import resolve_model
from s2fast.errors import OptionError
from s2fast.utils.atomic_io import prepare_directory, replace_files_atomically

OPTION_NAMES = ("s2_scale", "s2_seed", "drop_ratio", "masks_per_step", "protect", "interval")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_flags(parser, ". It must be of the SD3, SD3.5 or Wan family")
    parser.add_argument("--out", type=Path, required=True, metavar="DIR", help="a new or empty output directory")
    add_dtype_flag(parser, "fp32")
    add_option_flags(parser, OPTION_NAMES)


def run_command(flags: argparse.Namespace) -> None:
    from s2fast.engines.engine import require_packages

    options, output_directory = build_options(flags, OPTION_NAMES), flags.out.resolve()
    if not isinstance(options.s2_seed, int):
        raise OptionError(
            f"--s2-seed must be an integer, not {options.s2_seed}, because an export stores one fixed mask order."
        )
    if output_directory.is_dir():
        prepare_directory(output_directory)  # a killed export leaves a staging directory
    if output_directory.exists() and (not output_directory.is_dir() or any(output_directory.iterdir())):
        raise OptionError(f"--out {flags.out} exists and is not an empty directory. Pass another --out.")
    require_packages("s2fast export", "onnx")
    model = resolve_model(flags.model, flags.base, input_names=None)

    from s2fast.cli.commands.export.writer import INPUT_SHAPE_GETTERS, MANIFEST_FILE, export_pipeline

    if (class_name := model.pipeline_class.__name__) not in INPUT_SHAPE_GETTERS:
        raise OptionError(f"MODEL must be SD3, SD3.5 or Wan without VACE for s2fast export, not {class_name}.")
    prepare_directory(output_directory)

    pipe = model.load_pipeline(DTYPES[flags.dtype], component_names=("scheduler", "transformer", "transformer_2"))
    with replace_files_atomically(output_directory) as staging_directory:
        export_pipeline(pipe, options, staging_directory)
    print(f"Wrote {flags.out / MANIFEST_FILE}")
