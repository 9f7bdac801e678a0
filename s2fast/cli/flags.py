"""The flags that several commands have, and the conversions between flags and values in both directions."""

import argparse
import math
import shlex
from collections.abc import Callable, Container, Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch

from s2fast.cli.console import summarize_error
from s2fast.cli.parsing import (
    ExtendUniqueAction,
    make_float_or_list_parser,
    make_int_parser,
    make_value_parser,
    parse_finite_float,
    parse_fraction,
    parse_step_budget,
)
from s2fast.errors import OptionError
from s2fast.options import CHOICES, DEFAULTS, NATIVE_ATTENTION_NAMES, QUANTIZATIONS, Options, Seed

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
# The limits are far above real use. They reject a mistyped value before a model is loaded.
MAX_SIDE, MAX_FRAMES, MAX_STEPS, MAX_FPS, MAX_PIXELS = 16_384, 10_000, 10_000, 1_000, 2**33


class PipelineFlag(NamedTuple):
    flag: str
    parse_value: Callable[[str], object]
    metavar: str
    help: str


# The key is the parameter of the pipeline's `__call__` that the flag sets.
PIPELINE_FLAGS = {
    "negative_prompt": PipelineFlag("--negative-prompt", str, "TEXT", "the prompt of CFG's unconditional branch"),
    "num_inference_steps": PipelineFlag(
        "--steps", make_int_parser(1, MAX_STEPS), "N", f"the number of denoising steps, up to {MAX_STEPS:,}"
    ),
    "guidance_scale": PipelineFlag(
        "--guidance-scale", parse_finite_float, "SCALE", "λ, the CFG scale; in most pipelines 1 disables CFG"
    ),
    "guidance_scale_2": PipelineFlag(
        "--guidance-scale-2", parse_finite_float, "SCALE", "λ of Wan 2.2's second transformer"
    ),
    "true_cfg_scale": PipelineFlag(
        "--true-cfg-scale", parse_finite_float, "SCALE", "λ in FLUX.1, Qwen-Image and HunyuanVideo"
    ),
    "height": PipelineFlag(
        "--height", make_int_parser(1, MAX_SIDE), "PIXELS", f"the output height, up to {MAX_SIDE:,}"
    ),
    "width": PipelineFlag("--width", make_int_parser(1, MAX_SIDE), "PIXELS", f"the output width, up to {MAX_SIDE:,}"),
    "num_frames": PipelineFlag(
        "--frames", make_int_parser(1, MAX_FRAMES), "N", f"the number of video frames, up to {MAX_FRAMES:,}"
    ),
    "strength": PipelineFlag(
        "--strength", parse_fraction, "FRACTION", "the denoising strength for --image or --video, up to 1"
    ),
}

# The key is a field of `Options`, and the value has the keyword arguments of `add_argument`.
OPTION_FLAGS: dict[str, dict[str, Any]] = {
    "s2_scale": {
        "type": make_float_or_list_parser(float, "a number, or a comma-separated number for each step"),
        "metavar": "SCALE",
        "help": "ω, the scale of the S² correction; 0 disables it, and 0,1,1,0.5 sets it for each of four steps",
    },
    "s2_seed": {
        "type": make_value_parser(
            lambda text: text if text in ("generator", "random") else int(text), "an integer, generator or random"
        ),
        "metavar": "N|generator|random",
        "help": "the seed that determines which blocks are dropped at each step",
    },
    "drop_ratio": {"type": float, "metavar": "FRACTION", "help": "the fraction of the blocks that a sub-network drops"},
    "masks_per_step": {"type": int, "metavar": "N", "help": "the number of sub-networks averaged at each step"},
    "protect": {
        "action": ExtendUniqueAction,
        "type": make_int_parser(0, 10_000),
        "nargs": "*",
        "metavar": "BLOCK",
        "help": "zero-based indices of the blocks that are never dropped (default: the first and the last)",
    },
    "interval": {
        "type": float,
        "nargs": 2,
        "metavar": ("START", "STOP"),
        "help": "the range of steps, as fractions from 0 to 1, in which a scalar --s2-scale applies (default: 0.1 0.9)",
    },
    "backend": {
        "choices": CHOICES["backend"],
        "help": "the implementation of the blocks; auto fuses each supported block",
    },
    "attention": {
        "metavar": "NAME",
        "help": f"the attention kernel: {', '.join(NATIVE_ATTENTION_NAMES)}, or one of diffusers' backends such as "
        "xformers, flash or sage",
    },
    "parallel": {
        "choices": CHOICES["parallel"][1:],
        "help": "under torchrun, all ranks compute each result together (default: the results are divided among ranks)",
    },
    "preset": {
        "choices": CHOICES["preset"],
        "help": "fast approximates the correction, and uses 8-bit layers and sparse attention where they are faster; "
        "turbo also forecasts most steps",
    },
    "refresh_every": {
        "type": int,
        "metavar": "N",
        "help": "compute the correction at every Nth step, and reuse it at the others (default: the preset's)",
    },
    "drop_from": {
        "type": float,
        "metavar": "FRACTION",
        "help": "drop only blocks at or after this fraction of the depth (default: the preset's)",
    },
    "step_budget": {
        "type": parse_step_budget,
        "metavar": "BUDGET",
        "help": "the fraction of the steps that run the transformer, such as 0.5; their indices, such as 0,1,3,6; or a "
        "result of calibrate, such as outputs/calibration.json:0.45. The other steps are forecast "
        "(default: the preset's)",
    },
    "quantization": {
        "choices": QUANTIZATIONS,
        "help": "the format of the blocks' linear layers; auto is the 8-bit format that is faster on the device "
        "(default: the preset's)",
    },
    "attention_density": {
        "type": float,
        "metavar": "FRACTION",
        "help": "the fraction of key blocks that self-attention computes exactly (default: the preset's)",
    },
}


def add_model_flags(parser: argparse.ArgumentParser, help_suffix: str = "") -> None:
    help_text = "a Hub name, a diffusers directory, a .safetensors checkpoint, or demo for the bundled model"
    model_action = parser.add_argument("model", metavar="MODEL", help=help_text + help_suffix)
    parser.set_defaults(model_action=model_action)  # for `ExtendUniqueAction`
    parser.add_argument(
        "--base",
        metavar="MODEL",
        help="for a checkpoint: the Hub name or directory that has its configuration and its missing components "
        "(default: the model that diffusers infers from the checkpoint)",
    )


def add_output_flags(parser: argparse.ArgumentParser, overwrite_help: str) -> None:
    parser.add_argument(
        "--out", type=Path, default=Path("outputs"), metavar="DIR", help="the output directory (default: outputs)"
    )
    parser.add_argument("--overwrite", action="store_true", help=overwrite_help)


def add_device_flags(parser: argparse.ArgumentParser, default_dtype: str | None) -> None:
    parser.add_argument(
        "--device", help="the PyTorch device, such as cpu, mps or cuda:1 (default: cuda or mps if available, else cpu)"
    )
    add_dtype_flag(parser, default_dtype)


def add_dtype_flag(parser: argparse.ArgumentParser, default: str | None) -> None:
    help_text = f"the dtype of the weights (default: {default or 'fp32 on a CPU, else bf16'})"
    parser.add_argument("--dtype", choices=DTYPES, default=default, help=help_text)


def add_option_flags(
    parser: argparse.ArgumentParser,
    names: Iterable[str] = OPTION_FLAGS,
    multi_value_names: Container[str] = (),
    default_s2_seed: Seed | None = Options.s2_seed,
) -> None:
    """Add a flag for each field of `Options` in `names`. Those in `multi_value_names` are parsed into lists.

    If `default_s2_seed` is None, the command must take the value from its output directory, or else use "generator".
    """
    defaults = {**DEFAULTS, "s2_seed": default_s2_seed}
    group = parser.add_argument_group("options of s2fast.compile")
    for name in names:
        kwargs = OPTION_FLAGS[name] | {"default": defaults[name]}
        if name == "s2_seed" and default_s2_seed is None:
            kwargs["help"] += " (default: that of the results in --out, else generator, which follows --seed)"
        if "(default" not in kwargs["help"]:
            kwargs["help"] += f" (default: {defaults[name]})"
        add_flag(group, get_flag_name(name), name in multi_value_names, **kwargs)


def add_flag(group: Any, flag: str, is_multi_value: bool, **kwargs: Any) -> None:
    """Add `flag` to a parser or an argument group. If `is_multi_value`, its value and its default are lists."""
    if is_multi_value:
        kwargs |= {"action": ExtendUniqueAction, "help": f"one or more: {kwargs['help']}"}
        kwargs["default"] = [kwargs.get("default")]
    group.add_argument(flag, **kwargs)


def get_option_values(flags: argparse.Namespace, names: Iterable[str] = OPTION_FLAGS) -> dict[str, Any]:
    """Return the values of the flags in `names`, and of the options in `--settings` that no command has a flag for."""
    file_options = flags.settings.options if flags.settings else {}
    values = {name: value for name, value in file_options.items() if name not in OPTION_FLAGS}
    return values | {name: vars(flags)[name] for name in names}


def build_options(flags: argparse.Namespace, names: Iterable[str] = OPTION_FLAGS, **overrides: Any) -> Options:
    return Options(**get_option_values(flags, names) | overrides)


def select_device(name: str | None) -> torch.device:
    """Return the device of `--device`, with its index resolved. The default is CUDA, then MPS, then the CPU."""
    name = name or ("cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else "cpu")
    try:
        return torch.empty(0, device=name).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise OptionError(
            f"--device {name} is not usable ({summarize_error(error)}). Select another device, such as cpu."
        ) from None


def validate_pixel_count(*dimensions: int | None) -> None:
    if (pixel_count := math.prod(size or 1 for size in dimensions)) > MAX_PIXELS:
        raise OptionError(
            f"The output has {pixel_count:,} pixels, which exceeds the limit of {MAX_PIXELS:,}. "
            "Reduce --height, --width or --frames."
        )


def get_flag_name(name: str) -> str:
    """Return "--s2-scale" for "s2_scale"."""
    return f"--{name.replace('_', '-')}"


def format_value(value: object) -> str:
    """Return the text that a flag parses into `value`."""
    if isinstance(value, list | tuple):
        return ",".join(map(format_value, value)) + "," * (len(value) == 1)
    return str(value).removesuffix(".0") if isinstance(value, float) else str(value)


def format_flag(flag: str, *values: object) -> str:
    """Return `flag` with its `values`, quoted for a shell."""
    tokens = [shlex.quote(format_value(value)) for value in values]
    if values and format_value(values[0]).startswith("-"):  # argparse would read a separate token as a flag
        return f"{flag}={tokens[0]}"
    return " ".join([flag, *tokens])


def format_option_flags(options: Options, excluded_names: Container[str]) -> list[str]:
    """Return the flags that reproduce `options`, without those that the preset implies and `excluded_names`."""
    defaults, formatted_flags = replace(Options(preset=options.preset), preset="exact"), []
    for name, kwargs in OPTION_FLAGS.items():
        if name not in excluded_names and (value := getattr(options, name)) != getattr(defaults, name):
            formatted_flags.append(format_flag(get_flag_name(name), *(value if "nargs" in kwargs else [value])))
    return formatted_flags
