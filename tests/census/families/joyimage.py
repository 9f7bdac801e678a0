"""JoyImage. Both loops rescale the guided prediction to the norm of cond."""

import torch

from tests.census.builders import IMAGE_TEXT, build_case, build_model, make_default_cfg_modes, make_text_arguments
from tests.census.entry import Entry
from tests.support.tiny import ROPE
from tests.support.variants import VIDEO_VAE, build_component, make_image, make_noise

BLOCKS = {"double_blocks": IMAGE_TEXT}
CONFIG = {"in_channels": 4, "hidden_size": 32, "num_attention_heads": 2, "text_dim": 12, "num_layers": 6}


def build_joyimage(name, processor, arguments):
    model = build_model(f"{name}Transformer3DModel", CONFIG | {"rope_dim_list": ROPE})
    case = build_case(f"{name}Pipeline", model, arguments, vae=build_component("AutoencoderKLWan", VIDEO_VAE))
    getattr(case.pipe, processor).get_default_height_width = lambda *_: (32, 48)  # instead of one megapixel
    return case


def build_edit():
    return build_joyimage(
        "JoyImageEdit", "vae_image_processor", make_text_arguments("prompt_embeds_mask", 2) | {"image": make_image()}
    )


def encode_prompt(prompt, **options):
    tokens = 5 if "sheep" in prompt[0] else 3
    return make_noise(1, tokens, 12, seed=tokens), torch.ones(1, tokens, dtype=torch.long)


def build_edit_plus():
    case = build_joyimage(
        "JoyImageEditPlus", "image_processor", {"prompt": "a sheep", "images": [make_image(), make_image(1)]}
    )
    case.pipe.encode_prompt_multiple_images = encode_prompt
    return case


ENTRIES = {
    "JoyImageEditPipeline": Entry(build_edit, BLOCKS, make_default_cfg_modes(4.0, "c", "u")),
    "JoyImageEditPlusPipeline": Entry(build_edit_plus, BLOCKS, make_default_cfg_modes(4.0, "uc")),
}
