import diffusers

from tests.census.builders import (
    HEADS,
    IMAGE_TEXT,
    MASK,
    build_case,
    build_model,
    make_default_cfg_modes,
    make_text_arguments,
)
from tests.census.entry import Entry


def build_mochi():
    config = HEADS | {"in_channels": 4, "num_layers": 6, "pooled_projection_dim": 16}
    model = build_model("MochiTransformer3DModel", config | {"text_embed_dim": 16, "time_embed_dim": 8})
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler(invert_sigmas=True)
    return build_case("MochiPipeline", model, make_text_arguments(MASK, 2, (5, 16)) | {"num_frames": 7}, scheduler)


ENTRIES = {"MochiPipeline": Entry(build_mochi, {"transformer_blocks": IMAGE_TEXT}, make_default_cfg_modes(4.5, "uc"))}
