"""HiDream-I1. The model appends different text tokens before each block, and removes them after it."""

import diffusers

from tests.census.builders import ROPE_HEADS, build_flow_case, build_model, make_cfg_modes, make_embeddings
from tests.census.entry import Entry


def build_hidream_image():
    config = ROPE_HEADS | {
        "patch_size": 2,
        "in_channels": 4,
        "num_layers": 3,
        "num_single_layers": 3,
        "text_emb_dim": 8,
    }
    config |= {"caption_channels": [12, 10], "llama_layers": [0, 1, 2, 0, 1, 2], "max_resolution": (8, 8)}
    scheduler = diffusers.UniPCMultistepScheduler(prediction_type="flow_prediction", use_flow_sigmas=True, flow_shift=3)
    components = {"transformer": build_model("HiDreamImageTransformer2DModel", config), "scheduler": scheduler}
    arguments = make_embeddings(2, 5, 12, name="prompt_embeds_t5")
    arguments |= make_embeddings(3, 2, 3, 10, name="prompt_embeds_llama3")
    case = build_flow_case(
        "HiDreamImagePipeline", components, {}, arguments | make_embeddings(2, 8, name="pooled_prompt_embeds")
    )
    case.pipe.default_sample_size = 8  # every image is scaled to this area
    return case


BLOCKS = {"double_stream_blocks": ("hidden_states", "encoder_hidden_states"), "single_stream_blocks": "hidden_states"}
ENTRIES = {"HiDreamImagePipeline": Entry(build_hidream_image, BLOCKS, make_cfg_modes(-4.0, ("uc",)))}
