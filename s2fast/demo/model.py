"""The bundled model: a 12-block SD3 transformer that generates 28×28 Fashion-MNIST images."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

import torch
from diffusers import FlowMatchEulerDiscreteScheduler, SD3Transformer2DModel, StableDiffusion3Pipeline
from safetensors.torch import load_file

from s2fast.demo.assemble import assemble_pipeline

WEIGHTS_DIRECTORY = Path(__file__).parent / "weights"
SCORER_DIRECTORY = WEIGHTS_DIRECTORY / "scorer"
CLASSES = ("T-shirt", "Trouser", "Pullover", "Dress", "Coat", "Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot")
DEFAULT_STEP_COUNT, DEFAULT_CFG_SCALE = 16, 1.5  # for the command line


def create_transformer() -> SD3Transformer2DModel:
    """Return the untrained model. It operates on pixels in [-1, 1], in 4×4 patches."""
    return SD3Transformer2DModel(
        sample_size=28,
        patch_size=4,
        in_channels=1,
        out_channels=1,
        num_layers=12,
        num_attention_heads=2,
        attention_head_dim=32,
        caption_projection_dim=64,
        joint_attention_dim=len(CLASSES),
        pooled_projection_dim=len(CLASSES),
        pos_embed_max_size=7,
    )


def load_pipeline(
    checkpoint: Literal["final", "early"] = "final", dtype: torch.dtype = torch.float32
) -> StableDiffusion3Pipeline:
    """Return the bundled model as a stock pipeline on the CPU. Call it with `call_arguments`.

    The pipeline has no text encoder and no VAE.

    Args:
        checkpoint: "final" is the moving average of the weights after 8,000 training steps. "early" is a weaker model,
            after 500 steps.
        dtype: The dtype of the weights.
    """
    with torch.random.fork_rng(devices=[]):
        transformer = create_transformer()
    transformer.load_state_dict(load_file(WEIGHTS_DIRECTORY / f"{checkpoint}.safetensors"))
    torch.nn.Module.to(transformer, dtype)  # diffusers' override of `to` warns at every cast
    scheduler = FlowMatchEulerDiscreteScheduler()
    return assemble_pipeline("StableDiffusion3Pipeline", transformer=transformer.eval(), scheduler=scheduler)


def call_arguments(
    labels: Sequence[int], device: torch.device | str = "cpu", dtype: torch.dtype = torch.float32
) -> dict[str, Any]:
    """Return the keyword arguments for a pipeline call that generates one image for each of `labels`.

    The call's `.images` has shape (len(labels), 1, 28, 28), with values in about [-1, 1]. The prompt is one one-hot
    token, and the negative prompt is zero.

    Args:
        labels: Indices into `CLASSES`.
        device: The pipeline's device.
        dtype: The pipeline's dtype.
    """
    pooled = torch.eye(len(CLASSES), device=device, dtype=dtype)[list(labels)]
    return {
        "prompt_embeds": pooled[:, None],
        "pooled_prompt_embeds": pooled,
        "negative_prompt_embeds": torch.zeros_like(pooled)[:, None],
        "negative_pooled_prompt_embeds": torch.zeros_like(pooled),
        "output_type": "latent",
    }
