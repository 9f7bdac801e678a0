"""Z-Image, whose transformer takes and returns a list with one tensor for each sample."""

from tests.census.builders import (
    build_flow_case,
    build_image_vae,
    build_model,
    make_cfg_modes,
    make_entries,
    make_img2img_arguments,
    make_inpaint_arguments,
    make_mask_image,
)
from tests.census.entry import Mode
from tests.support.tiny import ROPE
from tests.support.variants import make_image, make_noise

WIDTH = {"dim": 32, "n_heads": 2, "n_kv_heads": 2, "n_refiner_layers": 1}
CONFIG = WIDTH | {"in_channels": 4, "n_layers": 6, "cap_feat_dim": 12, "axes_dims": ROPE, "axes_lens": (256, 32, 32)}


def build_z_image(name, lengths=(5,), control_channels=None, **arguments):
    is_omni = name == "ZImageOmniPipeline"
    model = build_model("ZImageTransformer2DModel", CONFIG | {"siglip_feat_dim": 6 if is_omni else None})
    components = {"transformer": model, "vae": build_image_vae()}
    if control_channels:
        control = {"control_layers_places": [0, 3], "control_in_dim": control_channels}
        components["controlnet"] = build_model("ZImageControlNetModel", WIDTH | control)
    common = {"control_image": make_image(2)}
    for key, trim_count in ("prompt_embeds", 0), ("negative_prompt_embeds", 1):
        prompts = [make_noise(length - trim_count, 12, seed=length + trim_count) for length in lengths]
        common[key] = [prompts] if is_omni else prompts  # Omni takes one prompt in segments that surround the images
    case = build_flow_case(name, components, common, arguments)
    if is_omni:
        case.pipe.vae.bfloat16()  # the pipeline casts its images to bf16
        case.pipe.prepare_siglip_embeds = lambda images, **_: [[make_noise(2, 2, 6) for _ in images]]
    return case


MODES = make_cfg_modes(-5.0, ("cu",), guidance_scale=0.0)
EXTRA_MODES = {
    "renormalized": Mode({"cfg_normalization": True}, ("cu",), -5.0),
    "truncated": Mode({"cfg_truncation": 0.2}, lambda step: ("cu",) if step < 2 else ("c",), -5.0),
}
PIPELINES = {
    # Prompts are padded to a multiple of 32 tokens, so only these lengths give the batch an attention mask.
    "ZImagePipeline": (MODES | EXTRA_MODES, lambda: {"lengths": (5, 35)}),
    "ZImageImg2ImgPipeline": (MODES, make_img2img_arguments),
    # With the 96 values of one prompt, the ratio of two bf16 errors varies from 0.7 to 1.6 between seeds.
    "ZImageInpaintPipeline": (MODES, lambda: make_inpaint_arguments(lengths=(5, 6, 7, 8))),
    "ZImageControlNetPipeline": (MODES, lambda: {"control_channels": 4}),
    "ZImageControlNetInpaintPipeline": (
        MODES,
        lambda: {"control_channels": 9, "image": make_image(), "mask_image": make_mask_image()},
    ),
    "ZImageOmniPipeline": (MODES, lambda: {"lengths": (3, 5, 2), "image": make_image().resize((64, 64))}),
}
ENTRIES = make_entries(build_z_image, {"layers": "x"}, PIPELINES)
