"""The setup that `generate`, `compare` and `calibrate` have in common: their flags, the pipeline, and its calls."""

import argparse
from collections.abc import Collection, Container, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from functools import cached_property
from importlib.metadata import version
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch

from s2fast import __version__
from s2fast.cli.console import is_out_of_memory, print_warning, summarize_error
from s2fast.cli.flags import (
    DTYPES,
    MAX_FPS,
    PIPELINE_FLAGS,
    add_device_flags,
    add_flag,
    add_model_flags,
    add_output_flags,
    format_flag,
    select_device,
    validate_pixel_count,
)
from s2fast.cli.loading.fingerprints import compute_model_fingerprint, compute_model_sha256, compute_sha256
from s2fast.cli.loading.inputs import add_input_flags, get_input_paths, is_video_to_video, read_inputs
from s2fast.cli.loading.loras import LORA_FLAGS, add_lora_flags, load_loras, validate_loras
from s2fast.cli.loading.model import ModelSource, resolve_model, translate_value_errors
from s2fast.cli.media import Audio, Media, read_frame_rate
from s2fast.cli.parsing import make_int_parser, parse_seed
from s2fast.cli.prompts import read_prompts
from s2fast.cli.records import Record
from s2fast.cli.settings_flag import add_settings_flag, apply_settings_arguments
from s2fast.description import Description
from s2fast.errors import OptionError, S2FastError
from s2fast.options import Options
from s2fast.pipelines.components import Pipeline
from s2fast.settings import STEP_COUNT_ARGUMENT, ModelInfo, Settings, create_settings


def add_job_flags(parser: argparse.ArgumentParser, multi_value_names: Container[str] = ()) -> None:
    """Add the flags that `Job.from_flags` reads. The arguments in `multi_value_names` are parsed into lists."""
    add_model_flags(parser)
    prompt_group = parser.add_mutually_exclusive_group(required=True)
    help_text = "the text prompt; may be repeated. demo and DiT take a class name or index, such as sneaker"
    prompt_group.add_argument("--prompt", action="append", metavar="TEXT", help=help_text)
    help_text = (
        "a UTF-8 file with one prompt on each line, or a .csv, .tsv, .json or .jsonl file with a prompt column or key; "
        "may be repeated"
    )
    prompt_group.add_argument("--prompts", action="append", type=Path, metavar="FILE", help=help_text)
    add_output_flags(parser, "replace existing results, once the new ones are complete")
    help_text = "the seed of the initial noise; every prompt runs with each seed (default: 0)"
    add_flag(parser, "--seed", is_multi_value=True, type=parse_seed, default=0, metavar="N", help=help_text)
    help_text = f"a video's frames per second, up to {MAX_FPS:,} (default: the model family's)"
    parser.add_argument("--fps", type=make_int_parser(1, MAX_FPS), metavar="N", help=help_text)
    add_settings_flag(parser)
    add_loading_flags(parser)
    add_input_flags(parser)
    add_pipeline_flags(parser, PIPELINE_FLAGS, multi_value_names)


def add_loading_flags(parser: argparse.ArgumentParser) -> None:
    """Add the flags that `select_job_device` and `load_pipeline_on_device` read."""
    add_lora_flags(parser)
    add_device_flags(parser, default_dtype=None)
    parser.add_argument("--offload", action="store_true", help="keep only the running component on the GPU")


def add_pipeline_flags(
    parser: argparse.ArgumentParser,
    names: Iterable[str],
    multi_value_names: Container[str] = (),
    title: str = "pipeline arguments",
) -> None:
    group = parser.add_argument_group(f"{title} (default: the pipeline's)")
    for name in names:
        flag, parse_value, metavar, help_text = PIPELINE_FLAGS[name]
        add_flag(group, flag, name in multi_value_names, dest=name, type=parse_value, metavar=metavar, help=help_text)


@dataclass(frozen=True)
class Job:
    """A command's flags, resolved and validated as far as possible without loading the model's weights.

    Attributes:
        dtype: A key of `DTYPES`.
        arguments: The pipeline arguments in `PIPELINE_FLAGS`. The pipeline's defaults are filled in, so that a record
            is complete. A flag with several values contributes its first.
        inputs: The decoded input images, masks and videos, by pipeline parameter.
        fps: The frame rate of the results, or None if they are images.
    """

    flags: argparse.Namespace
    prompts: list[str]
    device: torch.device
    dtype: str
    model: ModelSource
    arguments: dict[str, Any]
    inputs: dict[str, Any]
    fps: int | None

    @classmethod
    def from_flags(cls, flags: argparse.Namespace) -> Self:
        prompts = flags.prompt or [prompt for path in flags.prompts for prompt in read_prompts(path)]
        device, input_paths = select_job_device(flags), get_input_paths(flags)
        validate_pixel_count(flags.height, flags.width, flags.num_frames)
        model = resolve_model(flags.model, flags.base, input_paths.keys())
        validate_loras(model, flags.loras)
        inputs = read_inputs(model.pipeline_class, input_paths, flags.num_frames)
        dtype = _select_dtype(flags, device)
        apply_settings_arguments(flags, model.spec)
        arguments, fps = resolve_pipeline_arguments(flags, model, input_paths), flags.fps
        if "video" in input_paths and is_video_to_video(model.pipeline_class):
            fps = fps or round(read_frame_rate(input_paths["video"][0]))
            if "num_frames" in arguments:
                arguments["num_frames"] = len(inputs.get("video") or inputs["control_video"])
        job = cls(flags, prompts, device, dtype, model, arguments, inputs, model.spec.fps and (fps or model.spec.fps))
        if job.lacks_negative_prompt and arguments["true_cfg_scale"] > 1:
            print_warning('CFG is off: --true-cfg-scale requires a negative prompt, such as --negative-prompt " ".')
        return job

    @property
    def lacks_negative_prompt(self) -> bool:
        """True if the pipeline needs a negative prompt to run CFG, and has none."""
        return "true_cfg_scale" in self.arguments and self.arguments.get("negative_prompt") is None

    @property
    def file_suffix(self) -> str:
        return ".mp4" if self.model.spec.fps else ".png"

    @cached_property
    def base_record(self) -> Record:
        """The keys of a record that are the same for all results of this job."""
        model = self.model
        return {
            "format": 1,
            "model": model.name,
            "base": model.base if model.base != model.name else None,
            "fingerprint": model.base and compute_model_fingerprint(model.name, model.base, model.components),
            "model_sha256": model.base and compute_model_sha256(model.name, model.base, model.components),
            "loras": [asdict(lora) | {"sha256": compute_sha256(Path(lora.source))} for lora in self.flags.loras],
            "inputs": [
                {"flag": name, "path": str(path), "sha256": compute_sha256(path)}
                for name, paths in get_input_paths(self.flags).items()
                for path in paths
            ],
            "pipeline": model.pipeline_class.__name__,
            "device": str(self.device),
            "dtype": self.dtype,
            "fps": self.fps,
            "versions": {"s2fast": __version__} | {name: version(name) for name in ("torch", "diffusers")},
        } | ({"description": asdict(self.description)} if self.description else {})

    def make_record(self, options: Options | None, prompt: str, seed: int, **argument_overrides: object) -> Record:
        """Return the record of one result. `options` is None for the stock pipeline."""
        call = {"prompt": prompt, "seed": seed, "arguments": self.arguments | argument_overrides}
        return self.base_record | call | {"options": options and asdict(options)}

    @cached_property
    def model_info(self) -> ModelInfo:
        return self.model.read_model_info(self.description or Description())

    def make_settings(self, options: Options, **argument_overrides: object) -> Settings:
        """Return the content of a settings file for `options` and this job's model and arguments."""
        return create_settings(options, self.model_info, self.arguments | argument_overrides, self.description)

    @property
    def description(self) -> Description | None:
        return self.flags.settings and self.flags.settings.description

    def validate_settings(self, options: Options, **argument_overrides: Any) -> None:
        """Warn or raise if `--settings` was made for another model or step count. No weights are loaded."""
        if settings := self.flags.settings:
            settings.validate_model(self.model_info, options)
            settings.validate_step_count((self.arguments | argument_overrides).get(STEP_COUNT_ARGUMENT), options)

    def format_explicit_flags(self, excluded_names: Container[str]) -> list[str]:
        """Return the user's flags that affect a result, except prompts, seeds, `Options` and `excluded_names`."""
        values = vars(self.flags)
        items = [(name, PIPELINE_FLAGS[name].flag, values[name]) for name in PIPELINE_FLAGS]
        items += [(name, f"--{name}", values[name]) for name in ("base", "dtype", "fps")]
        items += [("loras", LORA_FLAGS[lora.into], f"{lora.source}:{lora.weight}") for lora in self.flags.loras]
        items += [(name, f"--{name}", path) for name, paths in get_input_paths(self.flags).items() for path in paths]
        return [format_flag(flag, x) for name, flag, x in items if x is not None and name not in excluded_names]

    def load_pipeline(self) -> Pipeline:
        """Return the stock pipeline with its LoRAs, on the device or offloaded."""
        pipe = load_pipeline_on_device(self.model, self.flags, self.device)
        for prompt in self.prompts:  # an invalid class name must fail before any result is generated
            self.model.spec.get_prompt_arguments(pipe, prompt)
        pipe.set_progress_bar_config(leave=False, disable=None)
        return pipe

    def build_call_arguments(self, pipe: Pipeline, record: Record) -> dict[str, Any]:
        generator = torch.Generator().manual_seed(record["seed"])
        # Some pipelines mutate a list of images.
        inputs = {name: list(value) if isinstance(value, list) else value for name, value in self.inputs.items()}
        return {
            **self.model.spec.get_prompt_arguments(pipe, record["prompt"]),
            **inputs,
            **record["arguments"],
            "generator": generator,
        }

    @contextmanager
    def translate_pipeline_errors(self) -> Iterator[None]:
        """Re-raise a pipeline call's errors as `OptionError`.

        Pipelines do not validate inputs against their weights, so a mismatch raises an arbitrary error in a layer.
        """
        try:
            with translate_value_errors():
                yield
        except (RuntimeError, TypeError, AttributeError, IndexError, AssertionError) as error:
            if isinstance(error, S2FastError) or is_out_of_memory(error):
                raise
            input_flags = "".join(f"--{name} and " for name in get_input_paths(self.flags))
            raise OptionError(
                f"{self.model.pipeline_class.__name__} failed with {input_flags}these settings, which the model may "
                f"not support. {type(error).__name__}: {summarize_error(error)}"
            ) from error

    def generate_media(self, pipe: Pipeline, record: Record, **call_options: object) -> Media:
        """Return the result that `record` describes."""
        with self.translate_pipeline_errors():
            result = pipe(**self.build_call_arguments(pipe, record), **call_options, output_type="np")
            output, audio = np.asarray(result[0]), self._extract_audio(pipe, result)
        if not np.isfinite(output).all() or (audio and not np.isfinite(audio.samples).all()):
            raise S2FastError(
                f"The result for the prompt {record['prompt']!r} overflowed in {self.dtype}. "
                "Lower the scales, or try another --dtype."
            )
        frames = output.reshape(-1, *output.shape[-3:])  # some pipelines return no batch dimension
        if len(frames) > 1 and not self.model.spec.fps:
            raise OptionError(
                f"{self.model.name} returns {len(frames)} images per call, but the command line supports only one. "
                "Call it from Python."
            )
        frames = frames.repeat(3, -1) if frames.shape[-1] == 1 else frames
        return Media((frames * 255).round().astype(np.uint8), audio)

    def _extract_audio(self, pipe: Pipeline, result: object) -> Audio | None:
        """Return the audio in the output of LTX-2 or Kandinsky 6, of shape (1, channels, samples) or (1, samples)."""
        if (waveforms := getattr(result, "audio", None)) is None:
            return None
        samples = np.atleast_2d(torch.as_tensor(waveforms)[0].float().numpy(force=True))
        # LTX-2's `audio_sampling_rate` is the rate of its spectrograms, which its vocoder upsamples.
        sample_rate = getattr(pipe, "audio_sample_rate", None) or pipe.vocoder.config.output_sampling_rate
        return Audio(samples, sample_rate, self.model.spec.parameters["frame_rate"].default)


def select_job_device(flags: argparse.Namespace) -> torch.device:
    if (device := select_device(flags.device)).type == "cpu" and flags.offload:
        raise OptionError("--offload requires a GPU, but the device is cpu. Omit the flag.")
    return device


def load_pipeline_on_device(model: ModelSource, flags: argparse.Namespace, device: torch.device) -> Pipeline:
    """Return the stock pipeline with its LoRAs, on `device` or offloaded from it."""
    dtype = _select_dtype(flags, device)
    print(f"Loading {model.name} as {model.pipeline_class.__name__}, in {dtype} on {device}.", flush=True)
    pipe = model.load_pipeline(DTYPES[dtype])
    load_loras(pipe, flags.loras)
    if flags.offload:
        pipe.enable_model_cpu_offload(device=device)
    else:
        pipe.to(device)
    return pipe


def _select_dtype(flags: argparse.Namespace, device: torch.device) -> str:
    return flags.dtype or ("fp32" if device.type == "cpu" else "bf16")


def resolve_pipeline_arguments(
    flags: argparse.Namespace, model: ModelSource, input_paths: Collection[str] = ()
) -> dict[str, Any]:
    """Return the value or the default of each `PIPELINE_FLAGS` entry that `model` supports. Raise if another is set."""
    spec, arguments = model.spec, {}
    for name, (flag, *_) in PIPELINE_FLAGS.items():
        value = vars(flags).get(name)
        value = value[0] if isinstance(value, list) else value
        lacks_input = name == "strength" and not input_paths
        if spec.takes_argument(name) and not lacks_input:
            default = spec.default_arguments.get(name, spec.parameters[name].default)
            arguments[name] = default if value is None else value
        elif value is not None and not (name == "num_frames" and "video" in input_paths):
            condition = " without an input" if lacks_input else ""
            raise OptionError(f"{model.name} does not take {flag}{condition}. Omit the flag.")
    return arguments
