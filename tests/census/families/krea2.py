"""Krea 2."""

from tests.census.builders import (
    ROPE_HEADS,
    build_flow_case,
    build_model,
    make_cfg_modes,
    make_embeddings,
    make_ragged_masks,
)
from tests.census.entry import Entry

CONFIG = ROPE_HEADS | {"in_channels": 16, "num_layers": 6, "num_key_value_heads": 1, "intermediate_size": 48}
CONFIG |= {"text_hidden_dim": 8, "text_num_attention_heads": 2, "text_num_key_value_heads": 2}
CONFIG |= {"text_intermediate_size": 16, "num_layerwise_text_blocks": 1, "num_refiner_text_blocks": 1}


def build_krea2():
    masks = {name: mask.bool() for name, mask in make_ragged_masks("prompt_embeds_mask", 2).items()}
    components = {"transformer": build_model("Krea2Transformer2DModel", CONFIG)}
    return build_flow_case("Krea2Pipeline", components, {}, make_embeddings(2, 5, 12, 8) | masks)


ENTRIES = {
    "Krea2Pipeline": Entry(
        build_krea2, {"transformer_blocks": "hidden_states"}, make_cfg_modes(-4.5, guidance_scale=0.0)
    )
}
