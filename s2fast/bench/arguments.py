"""Call arguments for pipelines without a text encoder, with seeded noise as the prompt embeddings."""

from collections.abc import Callable
from inspect import signature
from typing import Any

import torch

from s2fast.pipelines.components import Pipeline

type ArgumentFactory = Callable[..., dict[str, Any]]


def _create_text_factory(
    width_key: str, default_token_count: int, mask_name: str | None = None, **fixed_arguments: Any
) -> ArgumentFactory:
    """Return the argument factory of a text-conditioned pipeline.

    `width_key` is the config key of the embedding width. The masks named `mask_name` pad the last third of the tokens.
    """

    def make_arguments(
        pipe: Pipeline,
        batch_size: int,
        height: int,
        width: int,
        frames: int | None = None,
        token_count: int = default_token_count,
    ) -> dict[str, Any]:
        generator, config, device = torch.Generator().manual_seed(1), pipe.transformer.config, pipe._execution_device
        shapes: dict[str, Any] = {"prompt_embeds": (batch_size, token_count, config[width_key])}
        if "pooled_prompt_embeds" in (parameters := signature(pipe.__call__).parameters):
            shapes["pooled_prompt_embeds"] = batch_size, config.pooled_projection_dim
        arguments: dict[str, Any] = {"height": height, "width": width, "output_type": "latent", **fixed_arguments}
        for prefix in ("", "negative_") if "negative_prompt_embeds" in parameters else ("",):
            for name, shape in shapes.items():
                arguments[prefix + name] = torch.randn(shape, generator=generator).to(device, pipe.transformer.dtype)
            if mask_name:
                is_text = torch.arange(token_count, device=device) < token_count - token_count // 3
                arguments[prefix + mask_name] = is_text.long().repeat(batch_size, 1)
        return arguments | ({"num_frames": frames} if frames else {})

    return make_arguments


MASK, NO_PREPROCESSING = "prompt_attention_mask", {"negative_prompt": None, "use_resolution_binning": False}
make_sd3_arguments = _create_text_factory("joint_attention_dim", 333, guidance_scale=7.5)
make_wan_arguments = _create_text_factory("text_dim", 512, guidance_scale=5.0)
make_flux_arguments = _create_text_factory("joint_attention_dim", 512)
make_flux2_arguments = _create_text_factory("joint_attention_dim", 512)
make_qwen_arguments = _create_text_factory("joint_attention_dim", 64)
make_pixart_arguments = _create_text_factory("caption_channels", 300, MASK, **NO_PREPROCESSING, clean_caption=False)
make_sana_arguments = _create_text_factory("caption_channels", 300, MASK, **NO_PREPROCESSING)
make_cogvideox_arguments = _create_text_factory("text_embed_dim", 226)
make_hunyuan_arguments = _create_text_factory("text_embed_dim", 256, MASK)
make_ltx_arguments = _create_text_factory("caption_channels", 128, MASK)
# By default LTX-2 runs two more passes, for spatio-temporal and modality guidance.
CFG_ONLY: dict[str, Any] = {"stg_scale": 0.0, "modality_scale": 1.0, "guidance_rescale": 0.0}
make_ltx2_arguments = _create_text_factory(
    "caption_channels", 1024, MASK, **CFG_ONLY, **{f"audio_{name}": x for name, x in CFG_ONLY.items()}
)


def make_z_image_arguments(pipe: Pipeline, *size: int, **kwargs: int) -> dict[str, Any]:
    """Return Z-Image's arguments, in which embeddings are lists with one tensor for each prompt."""
    arguments = _create_text_factory("cap_feat_dim", 64)(pipe, *size, **kwargs)
    return {name: list(x) if isinstance(x, torch.Tensor) else x for name, x in arguments.items()}


def make_dit_arguments(pipe: Pipeline, batch_size: int) -> dict[str, Any]:
    return {"class_labels": list(range(batch_size)), "guidance_scale": 4.0, "output_type": "pt"}
