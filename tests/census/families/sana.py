from functools import partial

import diffusers

from tests.census.builders import (
    HEADS,
    IMAGE,
    MASK,
    build_case,
    build_model,
    make_default_cfg_modes,
    make_text_arguments,
)
from tests.census.entry import Entry, Mode
from tests.support.tiny import EXTRA_MODEL_CONFIGS
from tests.support.variants import build_component, make_image, override_arguments

BLOCKS = {"transformer_blocks": IMAGE}
CONFIG = HEADS | EXTRA_MODEL_CONFIGS["sana"] | {"in_channels": 4, "num_layers": 6}
VAE = {"latent_channels": 4, "attention_head_dim": 2} | {
    f"{side}_{key}": (value,) * 4
    for side in ("encoder", "decoder")
    for key, value in {"block_out_channels": 8, "layers_per_block": 1, "qkv_multiscales": ()}.items()
}
SIZE = {"height": 32, "width": 64, "use_resolution_binning": False}


def build_sana(name, batch=1, **components):
    scheduler = diffusers.DPMSolverMultistepScheduler(
        prediction_type="flow_prediction", use_flow_sigmas=True, flow_shift=3.0
    )
    model = build_model("SanaTransformer2DModel", CONFIG)
    arguments = make_text_arguments(MASK, batch) | SIZE | {"negative_prompt": None}
    return build_case(name, model, arguments, scheduler, vae=build_component("AutoencoderDC", VAE), **components)


def build_controlnet():
    controlnet = build_model("SanaControlNetModel", CONFIG | {"num_layers": 2})
    return override_arguments(build_sana("SanaControlNetPipeline", controlnet=controlnet), control_image=make_image())


def build_sprint(name, **arguments):
    model = build_model(
        "SanaTransformer2DModel", CONFIG | {"guidance_embeds": True, "qk_norm": "rms_norm_across_heads"}
    )
    arguments |= make_text_arguments(MASK, prefixes=[""]) | SIZE | {"intermediate_timesteps": None}
    return build_case(name, model, arguments, diffusers.SCMScheduler(), vae=build_component("AutoencoderDC", VAE))


def build_sprint_img2img():
    return build_sprint("SanaSprintImg2ImgPipeline", image=make_image(), strength=0.7, num_inference_steps=6)


ENTRIES = {
    "SanaPipeline": Entry(partial(build_sana, "SanaPipeline", 2), BLOCKS, make_default_cfg_modes(4.5, "uc")),
    "SanaControlNetPipeline": Entry(build_controlnet, BLOCKS, make_default_cfg_modes(4.5, "uc")),
    "SanaSprintPipeline": Entry(partial(build_sprint, "SanaSprintPipeline"), BLOCKS, {"CFG off": Mode()}),
    "SanaSprintImg2ImgPipeline": Entry(build_sprint_img2img, BLOCKS, {"CFG off": Mode()}),
}
