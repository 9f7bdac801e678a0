"""HunyuanVideo and FramePack."""

from tests.census.builders import IMAGE_TEXT, SEQUENTIAL, stub_image_encoder
from tests.census.entry import Entry, Mode
from tests.support.tiny import make_case
from tests.support.variants import build_component, convert_pipeline, make_image

VAE = {"latent_channels": 4, "block_out_channels": (4,) * 4, "layers_per_block": 1, "norm_num_groups": 2}


def build_image_to_video(name, **config):
    vae = build_component("AutoencoderKLHunyuanVideo", VAE)
    return convert_pipeline(make_case("hunyuan", depth=6, **config), name, {"vae": vae}, image=make_image())


def build_framepack():
    """Return a case that generates two sections."""
    case = make_case("hunyuan", depth=6, size=(64, 64))
    config = {key: x for key, x in case.model.config.items() if not key.startswith("_")}
    config |= {"has_image_proj": True, "image_proj_dim": 6, "has_clean_x_embedder": True}
    components = {
        "transformer": build_component("HunyuanVideoFramepackTransformer3DModel", config),
        "vae": build_component("AutoencoderKLHunyuanVideo", VAE),
    }
    arguments = {"image": make_image(), "num_frames": 9, "latent_window_size": 2}
    return stub_image_encoder(convert_pipeline(case, "HunyuanVideoFramepackPipeline", components, **arguments))


BLOCKS = dict.fromkeys(("transformer_blocks", "single_transformer_blocks"), IMAGE_TEXT)
MODES = {"CFG on": Mode({"true_cfg_scale": 3.0}, SEQUENTIAL, -2.0), "CFG off": Mode()}
ENTRIES = {
    "HunyuanVideoPipeline": Entry(lambda: make_case("hunyuan", depth=6, batch=2), BLOCKS, MODES),
    "HunyuanSkyreelsImageToVideoPipeline": Entry(
        lambda: build_image_to_video("HunyuanSkyreelsImageToVideoPipeline", in_channels=8),
        BLOCKS,
        {"CFG on": Mode({}, SEQUENTIAL, -5.0), "CFG off": Mode({"true_cfg_scale": 1.0})},
    ),
    "HunyuanVideoImageToVideoPipeline": Entry(
        lambda: build_image_to_video("HunyuanVideoImageToVideoPipeline", image_condition_type="token_replace"),
        BLOCKS,
        MODES,
    ),
    "HunyuanVideoFramepackPipeline": Entry(build_framepack, BLOCKS, MODES),
}
