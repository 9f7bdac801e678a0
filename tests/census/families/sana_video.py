"""SANA-Video."""

import diffusers

from s2fast.bench.arguments import NO_PREPROCESSING
from tests.census.builders import (
    BATCHED,
    VIDEO_CONFIG,
    assemble_case,
    build_model,
    make_cfg_modes,
    make_embeddings,
    make_padding_masks,
)
from tests.census.entry import Entry
from tests.support.tiny import CROSS
from tests.support.variants import VIDEO_VAE, build_component, make_image

MODEL = VIDEO_CONFIG | CROSS | {"in_channels": 4, "out_channels": 4}
CROSS_HEADS = {"num_cross_attention_heads": 2, "cross_attention_head_dim": 16}


def build_sana_video(name, scheduler, batch=1, **arguments):
    components = {
        "transformer": build_model("SanaVideoTransformer3DModel", MODEL | CROSS_HEADS),
        "vae": build_component("AutoencoderKLWan", VIDEO_VAE),
        "scheduler": scheduler,
    }
    return assemble_case(
        name,
        components,
        make_embeddings(batch, 5, 12)
        | make_padding_masks(batch, 5)
        | NO_PREPROCESSING
        | {"frames": 5, "width": 64}
        | arguments,
    )


def build_text_to_video():
    flow = {"prediction_type": "flow_prediction", "use_flow_sigmas": True, "flow_shift": 8.0}
    return build_sana_video("SanaVideoPipeline", diffusers.DPMSolverMultistepScheduler(**flow), batch=2)


def build_image_to_video():
    return build_sana_video(
        "SanaImageToVideoPipeline", diffusers.FlowMatchEulerDiscreteScheduler(shift=8.0), image=make_image()
    )


BLOCKS, MODES = {"transformer_blocks": "hidden_states"}, make_cfg_modes(-5.0, BATCHED)
ENTRIES = {
    "SanaVideoPipeline": Entry(build_text_to_video, BLOCKS, MODES),
    "SanaImageToVideoPipeline": Entry(build_image_to_video, BLOCKS, MODES),
}
