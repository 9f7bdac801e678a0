"""A guider is a component, not a call argument, so each pipeline has one mode. The refiner has no guider."""

import diffusers

from tests.census.builders import HEADS, IMAGE_TEXT, build_case, build_model, make_text_arguments
from tests.census.entry import Entry, Mode
from tests.support.tiny import ROPE
from tests.support.variants import make_noise

BLOCKS = {"transformer_blocks": IMAGE_TEXT, "single_transformer_blocks": IMAGE_TEXT}
CONFIG = HEADS | {"out_channels": 4, "text_embed_dim": 12}
CONFIG |= {"num_layers": 3, "num_single_layers": 3, "num_refiner_layers": 1}


def build_base():
    config = CONFIG | {"in_channels": 4, "text_embed_2_dim": 6, "rope_axes_dim": (8, 8)}
    arguments = make_text_arguments("prompt_embeds_mask", 2)
    arguments |= make_text_arguments("prompt_embeds_mask_2", 2, (3, 6), "prompt_embeds_2")
    model, guider = build_model("HunyuanImageTransformer2DModel", config), diffusers.ClassifierFreeGuidance(3.5)
    return build_case("HunyuanImagePipeline", model, arguments | {"height": 128, "width": 192}, guider=guider)


def build_refiner():
    config = CONFIG | {"in_channels": 8, "patch_size": (1, 1, 1), "rope_axes_dim": ROPE, "guidance_embeds": True}
    arguments = make_text_arguments("prompt_embeds_mask") | {
        "image": make_noise(1, 4, 1, 4, 6),
        "height": 64,
        "width": 96,
    }
    return build_case("HunyuanImageRefinerPipeline", build_model("HunyuanImageTransformer2DModel", config), arguments)


ENTRIES = {
    "HunyuanImagePipeline": Entry(build_base, BLOCKS, {"CFG on": Mode({}, ("c", "u"), -2.5)}),
    "HunyuanImageRefinerPipeline": Entry(build_refiner, BLOCKS, {"CFG off": Mode()}),
}
