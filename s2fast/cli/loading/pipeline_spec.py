"""Infers a pipeline class's inputs and outputs from its name and signature, without loading any weights."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from inspect import Parameter, signature
from typing import Any

from s2fast.errors import OptionError
from s2fast.pipelines.components import Pipeline, get_raw_output_type

# Each pattern here is matched against the name of the pipeline class. The frame rates are from diffusers' examples.
FPS_BY_PREFIX = {"Wan|AnyFlow|Cosmos2_5|SanaVideo": 16, "Allegro": 15, "CogVideoX|EasyAnimate": 8, "LTXPipeline": 24}
FP32_VAE_PREFIX = "Wan|Allegro|Bria|Helios|SanaVideo"
REQUIRED_MEDIA_PATTERNS = {
    "a video": "VideoToVideo|TemporalRefine|SRPipeline",
    "an image": "Img2Img|I2I|I2VPipeline|Image(To|2)Video|ToWorld(?<!TextToWorld)|Inpaint|Fill|Control|ImageEdit"
    "|Layered|Refiner|VisualCloze",
}
DEFAULT_FPS = 24
# A pipeline that has any of these parameters outputs video.
VIDEO_PARAMETERS = {"num_frames", "frames", "video_length", "video", "control_video"}


@dataclass(frozen=True)
class PipelineSpec:
    """How the command line calls a pipeline class.

    Attributes:
        get_prompt_arguments: Maps the pipeline and the text of a prompt to call arguments.
        parameters: The parameters of `__call__`.
        required_input: A description of what it requires besides a prompt, such as "an image", or None.
        required_parameters: The parameters without a default, except the prompt.
        raw_output_type: The `output_type` with the least postprocessing.
        fps: The default frame rate, or None if the pipeline outputs images.
        fp32_components: The components that are loaded in fp32 regardless of `--dtype`.
        default_arguments: Overrides of the pipeline's defaults for this model.
        ignored_arguments: The parameters that have no effect on this model.
    """

    get_prompt_arguments: Callable[[Pipeline, str], Mapping[str, Any]]
    parameters: Mapping[str, Parameter]
    required_input: str | None
    required_parameters: tuple[str, ...]
    raw_output_type: str
    fps: int | None
    fp32_components: tuple[str, ...]
    default_arguments: Mapping[str, Any] = field(default_factory=dict)
    ignored_arguments: tuple[str, ...] = ()

    def takes_argument(self, name: str) -> bool:
        return name in self.parameters and name not in self.ignored_arguments


def get_pipeline_spec(pipeline_class: type) -> PipelineSpec:
    class_name, parameters = pipeline_class.__name__, signature(pipeline_class.__call__).parameters
    is_class_conditional = "class_labels" in parameters and "prompt" not in parameters
    required_parameters = tuple(
        name
        for name, parameter in list(parameters.items())[1:]
        if parameter.default is Parameter.empty
        and parameter.kind < Parameter.VAR_POSITIONAL
        and name not in ("prompt", "class_labels")
    )
    required_media = (media for media, pattern in REQUIRED_MEDIA_PATTERNS.items() if re.search(pattern, class_name))
    return PipelineSpec(
        get_prompt_arguments=_get_class_arguments if is_class_conditional else lambda pipe, text: {"prompt": text},
        parameters=parameters,
        required_input=next(required_media, " and ".join(required_parameters) or None),
        required_parameters=required_parameters,
        raw_output_type=get_raw_output_type(pipeline_class) or "pt",
        fps=_get_default_fps(class_name, parameters) if parameters.keys() & VIDEO_PARAMETERS else None,
        fp32_components=("vae",) if re.match(FP32_VAE_PREFIX, class_name) else (),
    )


def _get_default_fps(class_name: str, parameters: Mapping[str, Parameter]) -> int:
    candidates = [fps for prefix, fps in FPS_BY_PREFIX.items() if re.match(prefix, class_name)]
    candidates += [parameters[name].default for name in ("frame_rate", "fps") if name in parameters]
    return round(next(filter(None, candidates), DEFAULT_FPS))


def _get_class_arguments(pipe: Pipeline, prompt: str) -> dict[str, list[int]]:
    class_count = pipe.transformer.config.num_embeds_ada_norm
    label = int(prompt) if prompt.isdecimal() else pipe.labels.get(prompt)
    if label is None or label >= class_count:
        raise OptionError(
            f"The prompt must be one of this model's class names, or an index below {class_count}, not {prompt!r}."
        )
    return {"class_labels": [label]}
