"""FLUX.1."""

from functools import partial

from tests.census.builders import (
    ROPE_HEADS,
    TEXT_IMAGE,
    build_flow_case,
    build_image_vae,
    build_model,
    make_embeddings,
    make_entries,
    make_img2img_arguments,
    make_inpaint_arguments,
)
from tests.census.entry import Mode
from tests.support.variants import make_image

CONFIG = ROPE_HEADS | {"in_channels": 16, "num_layers": 3, "num_single_layers": 3, "joint_attention_dim": 12}
BLOCKS = {"transformer_blocks": TEXT_IMAGE, "single_transformer_blocks": TEXT_IMAGE}
CONCATENATED_BLOCKS = BLOCKS | {"single_transformer_blocks": "hidden_states"}


def build_flux(name, batch=1, channels=16, **arguments):
    config = CONFIG | {"pooled_projection_dim": 8, "guidance_embeds": True}
    model = build_model("FluxTransformer2DModel", config | {"in_channels": channels, "out_channels": 16})
    components = {"transformer": model, "vae": build_image_vae()}
    if "ControlNet" in name:
        components["controlnet"] = build_model(
            "FluxControlNetModel", config | {"num_layers": 2, "num_single_layers": 1}
        )
    common = make_embeddings(batch, 5, 12) | make_embeddings(batch, 8, name="pooled_prompt_embeds")
    common |= {"control_image": make_image(2), "max_area": 32 * 48, "_auto_resize": False}
    return build_flow_case(name, components, common, arguments)


DISTILLED = {"CFG off": Mode()}
TRUE_CFG = DISTILLED | {"CFG on": Mode({"true_cfg_scale": 3.0}, ("c", "u"), -2.0)}
PIPELINES = {
    "FluxPipeline": (TRUE_CFG, lambda: {"batch": 2}),
    "FluxImg2ImgPipeline": (TRUE_CFG, make_img2img_arguments),
    "FluxInpaintPipeline": (TRUE_CFG, make_inpaint_arguments),
    "FluxControlPipeline": (DISTILLED, lambda: {"channels": 32}),
    "FluxControlImg2ImgPipeline": (DISTILLED, partial(make_img2img_arguments, channels=32)),
    "FluxControlInpaintPipeline": (DISTILLED, partial(make_inpaint_arguments, channels=32)),
    "FluxControlNetPipeline": (TRUE_CFG, dict),
    "FluxControlNetImg2ImgPipeline": (DISTILLED, make_img2img_arguments),
    "FluxControlNetInpaintPipeline": (DISTILLED, make_inpaint_arguments),
    "FluxFillPipeline": (DISTILLED, partial(make_inpaint_arguments, channels=32 + 16 * 16)),
    "FluxKontextPipeline": (TRUE_CFG, lambda: {"image": make_image()}),
    "FluxKontextInpaintPipeline": (TRUE_CFG, lambda: make_inpaint_arguments(image_reference=make_image(3))),
}


ENTRIES = make_entries(build_flux, BLOCKS, PIPELINES)
