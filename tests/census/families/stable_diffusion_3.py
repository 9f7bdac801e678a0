"""SD3 and SD3.5, with their ControlNets."""

from tests.census.builders import (
    TEXT_IMAGE,
    build_flow_case,
    build_image_vae,
    build_model,
    make_cfg_modes,
    make_embeddings,
    make_entries,
    make_img2img_arguments,
    make_inpaint_arguments,
    make_mask_image,
)
from tests.census.entry import Mode
from tests.support.variants import make_image

CONFIG = {"num_layers": 6, "num_attention_heads": 2, "attention_head_dim": 16, "caption_projection_dim": 32}
CONFIG |= {"in_channels": 16, "out_channels": 16, "joint_attention_dim": 12, "pooled_projection_dim": 8}
CONFIG |= {"pos_embed_max_size": 8}
MEDIUM_3_5 = {"qk_norm": "rms_norm", "dual_attention_layers": (0, 1, 2)}


def build_stable_diffusion_3(name, batch=1, control_channels=None, **arguments):
    components = {"vae": build_image_vae(16)}
    if control_channels is not None:
        control = {"num_layers": 2, "extra_conditioning_channels": control_channels}
        components["controlnet"] = build_model("SD3ControlNetModel", CONFIG | control)
    components["transformer"] = build_model(
        "SD3Transformer2DModel", CONFIG | ({} if "controlnet" in components else MEDIUM_3_5)
    )
    common = (
        make_embeddings(batch, 5, 12)
        | make_embeddings(batch, 8, name="pooled_prompt_embeds")
        | {"control_image": make_image(2)}
    )
    return build_flow_case(name, components, common, arguments)


MODES = make_cfg_modes(-6.0, ("uc",))
SKIP_LAYERS = Mode(
    {"skip_guidance_layers": [2], "skip_layer_guidance_stop": 0.7},
    lambda step: ("uc", "p") if step in (1, 2) else ("uc",),
    -6.0,
)
PIPELINES = {
    "StableDiffusion3Pipeline": (MODES | {"skip-layer guidance": SKIP_LAYERS}, lambda: {"batch": 2}),
    "StableDiffusion3Img2ImgPipeline": (MODES, make_img2img_arguments),
    "StableDiffusion3InpaintPipeline": (MODES, make_inpaint_arguments),
    "StableDiffusion3ControlNetPipeline": (MODES, lambda: {"control_channels": 0}),
    "StableDiffusion3ControlNetInpaintingPipeline": (
        MODES,
        lambda: {"control_channels": 1, "control_mask": make_mask_image()},
    ),
}
ENTRIES = make_entries(build_stable_diffusion_3, {"transformer_blocks": TEXT_IMAGE}, PIPELINES)
