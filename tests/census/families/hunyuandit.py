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
from tests.support.variants import IMAGE_VAE, build_component, make_image, override_arguments

BLOCKS = {"blocks": IMAGE}
CONFIG = HEADS | {"in_channels": 4, "patch_size": 2, "hidden_size": 32, "pooled_projection_dim": 8}
CONFIG |= {"cross_attention_dim": 12, "cross_attention_dim_t5": 16, "text_len": 5, "text_len_t5": 3}


def build_hunyuandit(name, batch=1, **components):
    model = build_model("HunyuanDiT2DModel", CONFIG | {"num_layers": 6})
    arguments = make_text_arguments(MASK, batch) | make_text_arguments(f"{MASK}_2", batch, (3, 16), "prompt_embeds_2")
    arguments |= {"use_resolution_binning": False}
    scheduler = diffusers.DDPMScheduler(prediction_type="v_prediction", clip_sample=False, steps_offset=1)
    return build_case(name, model, arguments, scheduler, requires_safety_checker=False, **components)


def build_controlnet():
    controlnet = build_model("HunyuanDiT2DControlNetModel", CONFIG | {"transformer_num_layers": 6})
    case = build_hunyuandit(
        "HunyuanDiTControlNetPipeline", controlnet=controlnet, vae=build_component("AutoencoderKL", IMAGE_VAE)
    )
    return override_arguments(case, control_image=make_image())


RESCALE = {"rescale": Mode({"guidance_rescale": 0.7}, ("uc",), -4.0)}
ENTRIES = {
    "HunyuanDiTPipeline": Entry(
        partial(build_hunyuandit, "HunyuanDiTPipeline", 2), BLOCKS, make_default_cfg_modes(5.0, "uc") | RESCALE
    ),
    "HunyuanDiTControlNetPipeline": Entry(build_controlnet, BLOCKS, make_default_cfg_modes(5.0, "uc")),
}
