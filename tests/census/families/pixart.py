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
from tests.census.entry import Entry
from tests.support.tiny import CROSS

BLOCKS = {"transformer_blocks": IMAGE}


def build_pixart(name, batch=1, **config):
    config = HEADS | CROSS | {"num_layers": 6, "sample_size": 8} | config
    arguments = make_text_arguments(MASK, batch) | {"negative_prompt": None, "use_resolution_binning": False}
    model = build_model("PixArtTransformer2DModel", config)
    return build_case(name, model, arguments, diffusers.DPMSolverMultistepScheduler())


# At this sample size the model also embeds the resolution and the aspect ratio, each in a third of its width.
build_alpha = partial(
    build_pixart, "PixArtAlphaPipeline", 2, sample_size=128, attention_head_dim=12, cross_attention_dim=24
)

ENTRIES = {
    "PixArtAlphaPipeline": Entry(build_alpha, BLOCKS, make_default_cfg_modes(4.5, "uc")),
    "PixArtSigmaPipeline": Entry(
        partial(build_pixart, "PixArtSigmaPipeline"), BLOCKS, make_default_cfg_modes(4.5, "uc")
    ),
}
