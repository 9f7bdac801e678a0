"""The bundled model for the command line: it takes a class name as the prompt, and returns a 224×224 image."""

from types import MappingProxyType
from typing import Any

import torch
from diffusers import ConfigMixin, ModelMixin
from diffusers.configuration_utils import register_to_config
from diffusers.models.autoencoders.autoencoder_tiny import AutoencoderTinyOutput
from torch import Tensor, nn

from s2fast.demo.model import CLASSES, DEFAULT_CFG_SCALE, DEFAULT_STEP_COUNT, call_arguments, load_pipeline
from s2fast.errors import OptionError
from s2fast.pipelines.components import Pipeline

SCALE_FACTOR = 8
DEFAULT_ARGUMENTS = MappingProxyType({"guidance_scale": DEFAULT_CFG_SCALE, "num_inference_steps": DEFAULT_STEP_COUNT})
# The prompt is passed as embeddings, which SD3's pipeline does not repeat for `num_images_per_prompt`.
IGNORED_ARGUMENTS = (
    "negative_prompt",
    "negative_prompt_2",
    "negative_prompt_3",
    "prompt_2",
    "prompt_3",
    "num_images_per_prompt",
)


class ResizingAutoencoder(ModelMixin, ConfigMixin):
    """Replaces the VAE. The model's latents are grayscale pixels, so this only resizes them."""

    config_name = "config.json"

    @register_to_config
    def __init__(
        self,
        block_out_channels: tuple[int, ...] = (1,) * 4,  # pipelines derive the scale factor from its length
        latent_channels: int = 1,
        scaling_factor: float = 1.0,
        shift_factor: float = 0.0,
    ) -> None:
        super().__init__()
        self.luma_weights = nn.Parameter(torch.tensor([0.299, 0.587, 0.114]).view(3, 1, 1), requires_grad=False)

    def encode(self, images: Tensor) -> AutoencoderTinyOutput:
        grayscale = (images * self.luma_weights).sum(1, keepdim=True)
        return AutoencoderTinyOutput(nn.functional.avg_pool2d(grayscale, SCALE_FACTOR))

    def decode(self, latents: Tensor, return_dict: bool = False) -> tuple[Tensor]:
        return (latents.repeat_interleave(SCALE_FACTOR, 2).repeat_interleave(SCALE_FACTOR, 3).expand(-1, 3, -1, -1),)


def load_cli_pipeline(pipeline_class: type, dtype: torch.dtype) -> Pipeline:
    """Return the bundled model as an instance of `pipeline_class`, which is one of SD3's."""
    return pipeline_class(**load_pipeline(dtype=dtype).components | {"vae": nn.Module.to(ResizingAutoencoder(), dtype)})


def get_prompt_arguments(pipe: Pipeline, prompt: str) -> dict[str, Any]:
    """Return the embeddings for `prompt`, which is a case-insensitive class name or its index."""
    labels = {name: index for index, class_name in enumerate(CLASSES) for name in (class_name.lower(), str(index))}
    if (label := labels.get(prompt.strip().lower())) is None:
        raise OptionError(f"The bundled model's prompt must be one of {', '.join(CLASSES)}, not {prompt!r}.")
    arguments = call_arguments([label], pipe._execution_device, pipe.transformer.dtype)
    return {name: value for name, value in arguments.items() if name != "output_type"}
