from functools import partial

import diffusers

from tests.census.builders import (
    HEADS,
    IMAGE_TEXT,
    build_case,
    build_model,
    make_default_cfg_modes,
    make_text_arguments,
)
from tests.census.entry import Entry
from tests.support.variants import IMAGE_VAE, build_component, make_image, override_arguments

BLOCKS = {"transformer_blocks": IMAGE_TEXT}
CONFIG = HEADS | {"in_channels": 4, "out_channels": 4, "num_layers": 6, "text_embed_dim": 12}
CONFIG |= {"time_embed_dim": 8, "condition_dim": 4, "pos_embed_max_size": 8}


def build_cogview3():
    scheduler = diffusers.CogVideoXDDIMScheduler(prediction_type="v_prediction", clip_sample=False)
    return build_case(
        "CogView3PlusPipeline",
        build_model("CogView3PlusTransformer2DModel", CONFIG),
        make_text_arguments(batch=2),
        scheduler,
    )


def build_cogview4(name, batch=1, channels=4, **components):
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler(
        use_dynamic_shifting=True, time_shift_type="linear", base_shift=0.25, max_shift=0.75
    )
    model = build_model("CogView4Transformer2DModel", CONFIG | {"in_channels": channels})
    return build_case(name, model, make_text_arguments(batch=batch), scheduler, **components)


def build_control():
    case = build_cogview4("CogView4ControlPipeline", channels=8, vae=build_component("AutoencoderKL", IMAGE_VAE))
    return override_arguments(case, control_image=make_image())


ENTRIES = {
    "CogView3PlusPipeline": Entry(build_cogview3, BLOCKS, make_default_cfg_modes(5.0, "uc")),
    "CogView4Pipeline": Entry(
        partial(build_cogview4, "CogView4Pipeline", 2), BLOCKS, make_default_cfg_modes(5.0, "c", "u")
    ),
    "CogView4ControlPipeline": Entry(build_control, BLOCKS, make_default_cfg_modes(5.0, "c", "u")),
}
