"""Stock pipelines with seeded random weights and no text encoder. Speed does not depend on the weights' values."""

from collections.abc import Callable, Mapping
from typing import Any

import diffusers
import torch
from torch import nn

from s2fast.demo.assemble import assemble_pipeline
from s2fast.pipelines.components import Pipeline

type ComponentConfigs = Mapping[str, tuple[str, dict[str, Any]]]  # by component name: a diffusers class and its config


def build_seeded_model(cls: Any, config: dict[str, Any], dtype: torch.dtype, device: str, seed: int = 0) -> nn.Module:
    """Return `cls(**config)` with seeded weights, in the dtypes that `from_pretrained` would select."""
    with torch.random.fork_rng([device] if device.startswith("cuda") else []), torch.device(device):
        torch.manual_seed(seed)
        model = cls(**config).eval()
    fp32_modules = set(cls._keep_in_fp32_modules or ())
    for name, tensor in model.state_dict(keep_vars=True).items():
        tensor.data = tensor.data.to(device, torch.float32 if fp32_modules & set(name.split(".")) else dtype)
    return model.to(device)


def _create_builder(
    pipeline_class: str,
    model_class: str,
    scheduler_class: str = "FlowMatchEulerDiscreteScheduler",
    extra_components: ComponentConfigs | None = None,
    **scheduler_config: Any,
) -> Callable[..., Pipeline]:
    """Return a function `(dtype, device, **transformer_config)` that builds a pipeline from diffusers class names."""

    def build_pipeline(dtype: torch.dtype, device: str, **config: Any) -> Pipeline:
        component_configs = {"transformer": (model_class, config), **(extra_components or {})}
        components = {
            name: build_seeded_model(getattr(diffusers, class_name), component_config, dtype, device)
            for name, (class_name, component_config) in component_configs.items()
        }
        scheduler = getattr(diffusers, scheduler_class)(**scheduler_config)
        return assemble_pipeline(pipeline_class, scheduler=scheduler, **components)

    return build_pipeline


# These pipelines read the statistics of their VAEs even if they return latents, so they get small VAEs.
FLUX2_COMPONENTS: ComponentConfigs = {
    "vae": ("AutoencoderKLFlux2", {"block_out_channels": (8,) * 4, "norm_num_groups": 4})
}
LTX2_COMPONENTS: ComponentConfigs = {
    "vae": (
        "AutoencoderKLLTX2Video",
        {"block_out_channels": (8, 16, 32, 64), "decoder_block_out_channels": (8, 16, 32)},
    ),
    "audio_vae": ("AutoencoderKLLTX2Audio", {"ch_mult": (1,), "num_res_blocks": 1}),
    # The connectors are part of text encoding, which is not timed, so they get no layers.
    "connectors": (
        "LTX2TextConnectors",
        {"text_proj_in_factor": 1, "video_connector_num_layers": 0, "audio_connector_num_layers": 0},
    ),
}
UNIPC: dict[str, Any] = {"prediction_type": "flow_prediction", "use_flow_sigmas": True, "flow_shift": 3.0}
DDIM: dict[str, Any] = {"prediction_type": "v_prediction", "clip_sample": False}

build_wan = _create_builder("WanPipeline", "WanTransformer3DModel", "UniPCMultistepScheduler", **UNIPC)
build_flux = _create_builder("FluxPipeline", "FluxTransformer2DModel")
build_flux2 = _create_builder("Flux2Pipeline", "Flux2Transformer2DModel", extra_components=FLUX2_COMPONENTS)
build_klein = _create_builder("Flux2KleinPipeline", "Flux2Transformer2DModel", extra_components=FLUX2_COMPONENTS)
build_qwen = _create_builder("QwenImagePipeline", "QwenImageTransformer2DModel")
build_z_image = _create_builder("ZImagePipeline", "ZImageTransformer2DModel")
build_pixart = _create_builder("PixArtSigmaPipeline", "PixArtTransformer2DModel", "DPMSolverMultistepScheduler")
build_sana = _create_builder("SanaPipeline", "SanaTransformer2DModel")
build_cogvideox = _create_builder("CogVideoXPipeline", "CogVideoXTransformer3DModel", "CogVideoXDDIMScheduler", **DDIM)
build_hunyuan = _create_builder("HunyuanVideoPipeline", "HunyuanVideoTransformer3DModel")
build_ltx = _create_builder("LTXPipeline", "LTXVideoTransformer3DModel")
build_ltx2 = _create_builder("LTX2Pipeline", "LTX2VideoTransformer3DModel", extra_components=LTX2_COMPONENTS)


def build_sd3(dtype: torch.dtype, device: str, **config: Any) -> Pipeline:
    width = config["num_attention_heads"] * config["attention_head_dim"]
    build = _create_builder("StableDiffusion3Pipeline", "SD3Transformer2DModel", shift=3.0)
    return build(dtype, device, caption_projection_dim=width, **config)


def build_dit(dtype: torch.dtype, device: str, **config: Any) -> Pipeline:
    """Return a DiT pipeline with a tiny VAE, because that pipeline cannot return latents."""
    vae_config = {
        "block_out_channels": (8,),
        "norm_num_groups": 4,
        "mid_block_add_attention": False,
        "scaling_factor": 1.0,
    }
    return diffusers.DiTPipeline(
        transformer=build_seeded_model(diffusers.DiTTransformer2DModel, {"out_channels": 8, **config}, dtype, device),
        vae=build_seeded_model(diffusers.AutoencoderKL, vae_config, dtype, device),
        scheduler=diffusers.DDIMScheduler(clip_sample=False),
    )
