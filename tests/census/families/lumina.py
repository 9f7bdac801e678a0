"""Lumina-Next and Lumina-Image 2.0."""

from tests.census.builders import build_flow_case, build_model, make_cfg_modes, make_embeddings, make_ragged_masks
from tests.census.entry import Entry, Mode
from tests.support.tiny import ROPE
from tests.support.variants import make_noise

CONFIG = {"sample_size": 8, "in_channels": 4, "hidden_size": 32, "num_layers": 6, "multiple_of": 16}
CONFIG |= {"num_attention_heads": 2, "num_kv_heads": 1}


def build_from_model(name, model):
    return build_flow_case(
        name, {"transformer": model}, {}, make_embeddings(2, 5, 12) | make_ragged_masks("prompt_attention_mask", 2)
    )


def build_lumina():
    model = build_model("LuminaNextDiT2DModel", CONFIG | {"cross_attention_dim": 12})
    model.pad_token.data = make_noise(32)  # starts uninitialized
    return build_from_model("LuminaPipeline", model)


def build_lumina2():
    config = CONFIG | {"num_refiner_layers": 1, "axes_dim_rope": ROPE, "axes_lens": (16,) * 3, "cap_feat_dim": 12}
    return build_from_model("Lumina2Pipeline", build_model("Lumina2Transformer2DModel", config))


EXTRA_MODES = {
    "not renormalized": Mode({"cfg_normalization": False}, ("c", "u"), -3.0),
    "truncated": Mode({"cfg_trunc_ratio": 0.5}, lambda step: ("c", "u") if step < 2 else ("c",), -3.0),
}
ENTRIES = {
    # Only the first three channels get CFG, so uncond has no single weight.
    "LuminaPipeline": Entry(build_lumina, {"layers": "hidden_states"}, make_cfg_modes(None, ("cu",))),
    "Lumina2Pipeline": Entry(build_lumina2, {"layers": "hidden_states"}, make_cfg_modes(-3.0) | EXTRA_MODES),
}
