from tests.census.builders import (
    HEADS,
    IMAGE,
    MASK,
    TEXT_IMAGE,
    build_case,
    build_model,
    make_default_cfg_modes,
    make_text_arguments,
)
from tests.census.entry import Entry


def build_aura_flow():
    config = HEADS | {"num_mmdit_layers": 3, "num_single_dit_layers": 3, "sample_size": 8, "pos_embed_max_size": 16}
    model = build_model(
        "AuraFlowTransformer2DModel", config | {"joint_attention_dim": 12, "caption_projection_dim": 32}
    )
    return build_case("AuraFlowPipeline", model, make_text_arguments(MASK, 2))


BLOCKS = {"joint_transformer_blocks": TEXT_IMAGE, "single_transformer_blocks": IMAGE}
ENTRIES = {"AuraFlowPipeline": Entry(build_aura_flow, BLOCKS, make_default_cfg_modes(3.5, "uc"))}
