"""HunyuanVideo 1.5. Its guider is a component, so each pipeline has one mode."""

import diffusers

from tests.census.builders import (
    IMAGE_TEXT,
    SEQUENTIAL,
    VIDEO_CONFIG,
    assemble_case,
    build_model,
    make_embeddings,
    make_padding_masks,
    stub_image_encoder,
)
from tests.census.entry import Entry, Mode
from tests.support.tiny import ROPE
from tests.support.variants import build_component, make_image

MODEL = VIDEO_CONFIG | {
    "in_channels": 9,
    "out_channels": 4,
    "num_refiner_layers": 1,
    "rope_axes_dim": ROPE,
    "target_size": 64,
}
WIDTHS = {"text_embed_dim": 12, "text_embed_2_dim": 8, "image_embed_dim": 6}
VAE = {"latent_channels": 4, "block_out_channels": (8,) * 5, "layers_per_block": 1}


def build_hunyuan_video(name, scale, batch=1, meanflow=False, **arguments):
    components = {
        "transformer": build_model("HunyuanVideo15Transformer3DModel", MODEL | WIDTHS | {"use_meanflow": meanflow}),
        "vae": build_component("AutoencoderKLHunyuanVideo15", VAE),
        "scheduler": diffusers.FlowMatchEulerDiscreteScheduler(shift=5.0),
        "guider": diffusers.ClassifierFreeGuidance(guidance_scale=scale),
    }
    prompts = make_embeddings(batch, 5, 12) | make_padding_masks(batch, 5, "prompt_embeds_mask")
    glyphs = make_embeddings(batch, 3, 8, name="prompt_embeds_2") | make_padding_masks(batch, 3, "prompt_embeds_mask_2")
    case = assemble_case(name, components, prompts | glyphs | {"num_frames": 9} | arguments)
    case.pipe.vision_num_semantic_tokens = 3
    return case


def build_step_distilled():
    case = build_hunyuan_video("HunyuanVideo15ImageToVideoPipeline", 1.0, meanflow=True, image=make_image())
    del case.arguments["height"], case.arguments["width"]
    return stub_image_encoder(case)


BLOCKS = {"transformer_blocks": IMAGE_TEXT}
ENTRIES = {
    "HunyuanVideo15Pipeline": Entry(
        lambda: build_hunyuan_video("HunyuanVideo15Pipeline", 6.0, batch=2),
        BLOCKS,
        {"CFG on": Mode({}, SEQUENTIAL, -5.0)},
    ),
    "HunyuanVideo15ImageToVideoPipeline": Entry(build_step_distilled, BLOCKS, {"CFG off": Mode()}),
}
