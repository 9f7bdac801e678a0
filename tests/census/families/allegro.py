import diffusers

from tests.census.builders import IMAGE, MASK, build_case, build_model, make_default_cfg_modes, make_text_arguments
from tests.census.entry import Entry


def build_allegro():
    config = {"num_attention_heads": 2, "attention_head_dim": 12, "num_layers": 6, "cross_attention_dim": 24}
    config |= {"caption_channels": 12, "sample_height": 4, "sample_width": 6, "sample_frames": 2}
    model = build_model("AllegroTransformer3DModel", config)
    arguments = make_text_arguments(MASK, 2) | {"negative_prompt": None}
    return build_case("AllegroPipeline", model, arguments, diffusers.EulerAncestralDiscreteScheduler())


ENTRIES = {"AllegroPipeline": Entry(build_allegro, {"transformer_blocks": IMAGE}, make_default_cfg_modes(7.5, "uc"))}
