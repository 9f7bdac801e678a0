from functools import partial

from tests.census.builders import (
    HEADS,
    IMAGE_TEXT,
    MASK,
    build_case,
    build_model,
    make_default_cfg_modes,
    make_text_arguments,
)
from tests.census.entry import Entry, Mode
from tests.support.variants import build_component, make_noise

BLOCKS = {"transformer_blocks": IMAGE_TEXT}
CONFIG = HEADS | {"out_channels": 4, "patch_size": 2, "num_layers": 6, "time_embed_dim": 8, "text_embed_dim": 12}
VAE = {"latent_channels": 4, "block_out_channels": [4] * 4, "layers_per_block": 1, "norm_num_groups": 2}


def build_easyanimate(name, channels, batch=1, **arguments):
    model = build_model("EasyAnimateTransformer3DModel", CONFIG | {"in_channels": channels})
    arguments |= make_text_arguments(MASK, batch) | {"num_frames": 5}
    return build_case(name, model, arguments, vae=build_component("AutoencoderKLMagvit", VAE))


def make_video_tensor(channels):
    return make_noise(1, channels, 5, 32, 48).sigmoid()


def build_control():
    case = build_easyanimate("EasyAnimateControlPipeline", 12, control_video=make_video_tensor(3))
    encode_prompt = case.pipe.encode_prompt  # the pipeline passes it an unsupported argument
    case.pipe.encode_prompt = lambda text_encoder_index, **arguments: encode_prompt(**arguments)
    return case


def build_inpaint():
    case = build_easyanimate(
        "EasyAnimateInpaintPipeline", 9, video=make_video_tensor(3), mask_video=make_video_tensor(1).round()
    )
    case.pipe.vae.register_to_config(cache_mag_vae=True)  # the pipeline reads it, but only checkpoints have it
    return case


RESCALE = {"rescale": Mode({"guidance_rescale": 0.7}, ("uc",), -4.0)}
ENTRIES = {
    "EasyAnimatePipeline": Entry(
        partial(build_easyanimate, "EasyAnimatePipeline", 4, 2), BLOCKS, make_default_cfg_modes(5.0, "uc") | RESCALE
    ),
    "EasyAnimateControlPipeline": Entry(build_control, BLOCKS, make_default_cfg_modes(5.0, "uc")),
    "EasyAnimateInpaintPipeline": Entry(build_inpaint, BLOCKS, make_default_cfg_modes(5.0, "uc")),
}
