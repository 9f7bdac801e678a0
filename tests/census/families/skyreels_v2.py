"""SkyReels-V2. With diffusion forcing, each frame has a separate timestep and scheduler."""

from tests.census.builders import SEQUENTIAL, make_cfg_modes, make_video
from tests.census.entry import Entry, Mode
from tests.census.families.wan import BLOCKS, build_image_to_video, build_wan
from tests.support.variants import make_image

MODEL_CLASS_NAME = "SkyReelsV2Transformer3DModel"


def build_diffusion_forcing(task, **arguments):
    name, defaults = f"SkyReelsV2DiffusionForcing{task}Pipeline", {"prompt": None, "num_frames": 9}
    return build_wan(name, {"inject_sample_info": True}, MODEL_CLASS_NAME, **defaults | arguments)


def build_video_extension():
    return build_diffusion_forcing("VideoToVideo", video=make_video(5), overlap_history=1, base_num_frames=9)


TEXT_MODES, IMAGE_MODES = make_cfg_modes(-5.0), make_cfg_modes(-4.0)
TWO_SEGMENTS = {"num_frames": 17, "base_num_frames": 9, "overlap_history": 1, "addnoise_condition": 20}
FORCING_MODES = {
    "asynchronous": Mode({"ar_step": 1}, SEQUENTIAL, -5.0),
    "two segments": Mode(TWO_SEGMENTS, SEQUENTIAL, -5.0),
}
ENTRIES = {
    "SkyReelsV2Pipeline": Entry(
        lambda: build_wan("SkyReelsV2Pipeline", class_name=MODEL_CLASS_NAME, batch=2, num_frames=5), BLOCKS, TEXT_MODES
    ),
    "SkyReelsV2ImageToVideoPipeline": Entry(
        lambda: build_image_to_video("SkyReelsV2ImageToVideoPipeline", MODEL_CLASS_NAME), BLOCKS, IMAGE_MODES
    ),
    "SkyReelsV2DiffusionForcingPipeline": Entry(
        lambda: build_diffusion_forcing(""), BLOCKS, TEXT_MODES | FORCING_MODES
    ),
    "SkyReelsV2DiffusionForcingImageToVideoPipeline": Entry(
        lambda: build_diffusion_forcing("ImageToVideo", image=make_image()), BLOCKS, IMAGE_MODES
    ),
    "SkyReelsV2DiffusionForcingVideoToVideoPipeline": Entry(build_video_extension, BLOCKS, TEXT_MODES),
}
