"""LTX-Video."""

import diffusers

from tests.census.builders import BATCHED, make_cfg_modes
from tests.census.entry import Entry, Mode
from tests.support.tiny import make_case
from tests.support.variants import build_component, convert_pipeline, make_image

VAE = {"latent_channels": 4, "block_out_channels": (8,) * 4, "decoder_block_out_channels": (8,) * 4} | {
    "layers_per_block": (1,) * 5,
    "decoder_layers_per_block": (1,) * 5,
}


def build_with_vae(name, components=(), **arguments):
    return convert_pipeline(
        make_case("ltx", depth=6),
        name,
        {"vae": build_component("AutoencoderKLLTXVideo", VAE), **dict(components)},
        **arguments,
    )


def build_long_multi_prompt():
    """Return a case with two temporal windows. The pipeline accepts no embeddings, so `encode_prompt` is stubbed."""
    windows = {"num_frames": 33, "temporal_tile_size": 24, "temporal_overlap": 8}
    components = {"scheduler": diffusers.LTXEulerAncestralRFScheduler()}
    case = build_with_vae(
        "LTXI2VLongMultiPromptPipeline", components, prompt="a | b", cond_image=make_image(), **windows
    )
    names = [side + name for side in ("", "negative_") for name in ("prompt_embeds", "prompt_attention_mask")]
    encoded = [case.arguments.pop(name) for name in names]
    case.pipe.encode_prompt = lambda **kwargs: encoded
    case.arguments["sigmas"] = [1.0, 0.9, 0.7, 0.4, 0.0]
    return case


BLOCKS, MODES = {"transformer_blocks": "hidden_states"}, make_cfg_modes(-2.0, BATCHED)
ENTRIES = {
    "LTXPipeline": Entry(
        lambda: make_case("ltx", depth=6, batch=2),
        BLOCKS,
        MODES | {"rescaled": Mode({"guidance_rescale": 0.7}, BATCHED, -2.0)},
    ),
    "LTXImageToVideoPipeline": Entry(
        lambda: build_with_vae("LTXImageToVideoPipeline", image=make_image()), BLOCKS, MODES
    ),
    "LTXConditionPipeline": Entry(lambda: build_with_vae("LTXConditionPipeline", image=make_image()), BLOCKS, MODES),
    "LTXI2VLongMultiPromptPipeline": Entry(
        build_long_multi_prompt, BLOCKS, {"CFG on": Mode({"guidance_scale": 3.0}, BATCHED, -2.0), "CFG off": Mode()}
    ),
}
