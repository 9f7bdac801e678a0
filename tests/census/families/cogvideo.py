"""CogVideoX."""

import diffusers

from tests.census.builders import BATCHED, IMAGE_TEXT, make_cfg_modes, make_video
from tests.census.entry import Entry, Mode
from tests.support.tiny import make_case
from tests.support.variants import build_component, convert_pipeline, make_image

VAE = {"latent_channels": 4, "block_out_channels": (4,) * 4, "layers_per_block": 1, "norm_num_groups": 2}


def build_with_vae(name, config, components=(), **arguments):
    case = make_case("cogvideox", depth=6, use_rotary_positional_embeddings=True, **config)
    del case.arguments["num_frames"]
    return convert_pipeline(
        case, name, {"vae": build_component("AutoencoderKLCogVideoX", VAE), **dict(components)}, **arguments
    )


def build_image_to_video():
    """Return a case like CogVideoX 1.5, with patches of two frames and an offset embedding."""
    config = {"in_channels": 8, "patch_size_t": 2, "ofs_embed_dim": 8}
    return build_with_vae("CogVideoXImageToVideoPipeline", config, image=make_image(), num_frames=5)


def build_video_to_video():
    """Return a case with the DPM scheduler, whose `step` has a different signature."""
    components = {"scheduler": diffusers.CogVideoXDPMScheduler(prediction_type="v_prediction", clip_sample=False)}
    return build_with_vae("CogVideoXVideoToVideoPipeline", {"steps": 6}, components, video=make_video(5))


BLOCKS, MODES = {"transformer_blocks": IMAGE_TEXT}, make_cfg_modes(-5.0, BATCHED)
ENTRIES = {
    "CogVideoXPipeline": Entry(
        lambda: make_case("cogvideox", depth=6, batch=2),
        BLOCKS,
        MODES | {"dynamic CFG": Mode({"use_dynamic_cfg": True}, BATCHED)},
    ),
    "CogVideoXImageToVideoPipeline": Entry(build_image_to_video, BLOCKS, MODES),
    "CogVideoXVideoToVideoPipeline": Entry(build_video_to_video, BLOCKS, MODES),
    "CogVideoXFunControlPipeline": Entry(
        lambda: build_with_vae("CogVideoXFunControlPipeline", {"in_channels": 8}, control_video=make_video(5)),
        BLOCKS,
        MODES,
    ),
}
