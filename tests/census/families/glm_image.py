import diffusers
import torch

from tests.census.builders import (
    HEADS,
    IMAGE_TEXT,
    build_case,
    build_model,
    make_default_cfg_modes,
    make_text_arguments,
)
from tests.census.entry import Entry, Mode
from tests.support.variants import IMAGE_VAE, build_component, make_image


def build_glm_image():
    config = HEADS | {"in_channels": 4, "out_channels": 4, "num_layers": 6, "text_embed_dim": 12}
    config |= {"time_embed_dim": 8, "condition_dim": 4, "prior_vq_quantizer_codebook_size": 16}
    vae = build_component("AutoencoderKL", IMAGE_VAE | {"latents_mean": [0.0] * 4, "latents_std": [1.0] * 4})
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler(
        use_dynamic_shifting=True, time_shift_type="linear", base_shift=0.25, max_shift=0.75
    )
    arguments = make_text_arguments(batch=2) | {"width": 64, "prior_token_ids": torch.arange(16).view(2, 8)}
    return build_case(
        "GlmImagePipeline", build_model("GlmImageTransformer2DModel", config), arguments, scheduler, vae=vae
    )


def is_cache_fill(kwargs):
    return kwargs["encoder_hidden_states"].shape[1] == 0


# The images' keys and values are cached before the loop. Only the conditional call reads them.
IMAGES = {
    "image": [[make_image()], [make_image(1)]],
    "prior_token_image_ids": [torch.arange(6), torch.arange(6, 12)],
    "source_image_grid_thw": [torch.tensor([[1, 2, 3]])] * 2,
}
MODES = make_default_cfg_modes(1.5, "c", "u") | {"KV cache": Mode(IMAGES, ("c", "u"), -0.5)}
ENTRIES = {"GlmImagePipeline": Entry(build_glm_image, {"transformer_blocks": IMAGE_TEXT}, MODES, is_cache_fill)}
