from tests.census.builders import (
    HEADS,
    TEXT_IMAGE,
    build_case,
    build_model,
    make_default_cfg_modes,
    make_text_arguments,
)
from tests.census.entry import Entry
from tests.support.tiny import ROPE


def build_ovis_image():
    config = HEADS | {"in_channels": 16, "out_channels": 16, "num_layers": 3, "num_single_layers": 3}
    model = build_model("OvisImageTransformer2DModel", config | {"joint_attention_dim": 12, "axes_dims_rope": ROPE})
    return build_case("OvisImagePipeline", model, make_text_arguments(batch=2) | {"negative_prompt": None})


BLOCKS = {"transformer_blocks": TEXT_IMAGE, "single_transformer_blocks": TEXT_IMAGE}
ENTRIES = {"OvisImagePipeline": Entry(build_ovis_image, BLOCKS, make_default_cfg_modes(5.0, "c", "u"))}
