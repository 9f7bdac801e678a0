"""`--image`, `--mask` and `--video`: selects the pipeline class that takes them, and reads them as its arguments."""

import argparse
import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from PIL import Image

from s2fast.cli.console import print_warning
from s2fast.cli.flags import MAX_FRAMES
from s2fast.cli.loading.pipeline_spec import get_pipeline_spec
from s2fast.cli.media import read_frames
from s2fast.errors import OptionError

type InputPaths = dict[str, list[Path]]  # by input name: "image", "mask" or "video"

# Input name -> the parameter names that pipelines use for it. The first one that a pipeline has is used.
INPUT_PARAMETERS = {
    "image": ("image", "control_image", "cond_image", "images", "input_images", "reference_images"),
    "mask": ("mask_image", "mask", "control_mask"),
    "video": ("video", "control_video"),
}
# Matches the names of the pipeline classes that take several reference images.
MULTI_IMAGE_PATTERN = "Flux2(Klein(KV)?)?Pipeline|EditPlus|QwenImage21|Omni(Gen|Pipeline)|GlmImage|VACE|Ideogram46"
# diffusers names the variants of a pipeline `{family}{task}Pipeline`.
TASKS = ("Img2Img", "ImageToVideo", "Image2Video", "Inpaint", "VideoToVideo")


def add_input_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("inputs (s2fast selects the model's pipeline that takes them)")
    help_texts = {
        "image": "an image to transform, edit or animate; repeat it for a model that takes several references",
        "mask": "an image or video that is white where the input is to be inpainted",
        "video": "a video to transform or continue; when transforming, --frames keeps only its first frames",
    }
    for name, help_text in help_texts.items():
        group.add_argument(f"--{name}", action="append", type=Path, metavar="FILE", help=help_text)


def get_input_paths(flags: argparse.Namespace) -> InputPaths:
    return {name: paths for name in INPUT_PARAMETERS if (paths := vars(flags)[name])}


def select_pipeline_class(saved_class: type, input_names: Collection[str]) -> type:
    """Return `saved_class`, or else its first task variant, that takes `input_names` and requires no other input."""
    import diffusers

    family = re.sub(f"({'|'.join(TASKS)})?Pipeline$", "", saved_class.__name__)
    variants = (getattr(diffusers, f"{family}{task}Pipeline", None) for task in TASKS if input_names)
    message = None
    for pipeline_class in filter(None, (saved_class, *variants)):
        if (parameters := _get_input_parameters(pipeline_class)).keys() >= set(input_names):
            if not (missing_inputs := _describe_missing_inputs(pipeline_class, parameters, input_names)):
                return pipeline_class
            message = message or f"{pipeline_class.__name__} needs {missing_inputs}"
    input_flags = " with ".join(f"--{name}" for name in input_names)
    raise OptionError(message or f"{saved_class.__name__} does not take {input_flags}. Omit the flag.")


def read_inputs(pipeline_class: type, input_paths: InputPaths, frame_count: int | None) -> dict[str, Any]:
    """Return the input media as PIL images, by the parameter names of `pipeline_class`. `frame_count` is `--frames`."""
    parameters, inputs = _get_input_parameters(pipeline_class), dict[str, Any]()
    for name, paths in input_paths.items():
        if len(paths) > 1 and not (name == "image" and re.search(MULTI_IMAGE_PATTERN, pipeline_class.__name__)):
            raise OptionError(f"{pipeline_class.__name__} takes one --{name}, not {len(paths)}. Omit the others.")
    if "image" in input_paths:
        images = [read_frames(path, 1)[0].convert("RGB") for path in input_paths["image"]]
        inputs["image"] = images if len(images) > 1 or parameters["image"].endswith("images") else images[0]
    if "video" in input_paths:
        inputs["video"] = _read_input_video(pipeline_class, input_paths["video"][0], frame_count)
    if "mask" in input_paths and "video" in inputs:
        masks = _read_masks(input_paths["mask"][0], len(inputs["video"]))
        inputs["mask"] = masks * len(inputs["video"]) if len(masks) == 1 else masks
    elif "mask" in input_paths:
        inputs["mask"] = _read_masks(input_paths["mask"][0], 1)[0]
    return {parameters[name]: value for name, value in inputs.items()}


def is_video_to_video(pipeline_class: type) -> bool:
    """Return whether the pipeline transforms the frames of its input video, as opposed to continuing the video."""
    has_frame_count = "num_frames" in get_pipeline_spec(pipeline_class).parameters
    return not has_frame_count or bool(re.search("VACE|Control|LucyEdit|Inpaint", pipeline_class.__name__))


def _read_input_video(pipeline_class: type, path: Path, frame_count: int | None) -> list[Image.Image]:
    is_transformed = is_video_to_video(pipeline_class)
    frame_count = frame_count if is_transformed else None
    frames = [frame.convert("RGB") for frame in read_frames(path, frame_count or MAX_FRAMES + 1)]
    if not (frame_count or 1) <= len(frames) <= MAX_FRAMES:
        raise OptionError(
            f"--video {path} has {len(frames):,} frames. Set --frames to at most that number and {MAX_FRAMES:,}."
        )
    if is_transformed and pipeline_class.__name__.startswith(("Wan", "Lucy")) and (excess := (len(frames) - 1) % 4):
        print_warning(f"This model takes 4n + 1 frames, so the last {excess} of {len(frames)} are dropped.")
        return frames[:-excess]
    return frames


def _read_masks(path: Path, max_frames: int) -> list[Image.Image]:
    masks = read_frames(path, max_frames)
    # Transparency is ambiguous: image editors disagree on whether it means "inpaint" or "keep".
    if any(mask.mode == "RGBA" and mask.getchannel("A").getextrema()[0] != 255 for mask in masks):
        raise OptionError(f"--mask {path} is partly transparent. Make it white where to inpaint, and black elsewhere.")
    return [mask.convert("RGB") for mask in masks]


def _get_input_parameters(pipeline_class: type) -> dict[str, str]:
    """Return the parameter name for each input that `pipeline_class` takes."""
    parameters = get_pipeline_spec(pipeline_class).parameters
    return {
        input_name: matches[0]
        for input_name, candidates in INPUT_PARAMETERS.items()
        if (matches := [name for name in candidates if name in parameters])
    }


def _describe_missing_inputs(
    pipeline_class: type, input_parameters: Mapping[str, str], input_names: Collection[str]
) -> str | None:
    """Return what the pipeline requires besides `input_names`, as the end of a sentence, or None."""
    spec = get_pipeline_spec(pipeline_class)
    required = (*spec.required_parameters, *{"control_image"} & spec.parameters.keys())
    unsupported = [name for name in required if name not in input_parameters.values()]
    if unsupported or (spec.required_input and not input_parameters):
        description = " and ".join(unsupported) or spec.required_input
        return f"{description}, which the command line cannot provide. Call it from Python."
    missing_flags = [
        f"--{name}"
        for name, parameter in input_parameters.items()
        if parameter in spec.required_parameters and name not in input_names
    ]
    if spec.required_input and not missing_flags and not {"image", "video"} & set(input_names):
        missing_flags.append(" or ".join(f"--{name}" for name in input_parameters if name != "mask"))
    if "mask" in input_parameters and "mask" not in input_names and re.search("Inpaint|Fill", pipeline_class.__name__):
        missing_flags.append("--mask")
    return f"{' and '.join(missing_flags)}." if missing_flags else None
