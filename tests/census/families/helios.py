import diffusers

from s2fast.cli.loading.model import patch_numpy_linspace
from tests.census.builders import HEADS, IMAGE, build_case, build_model, make_default_cfg_modes, make_text_arguments
from tests.census.entry import Entry
from tests.support.tiny import ROPE
from tests.support.variants import VIDEO_VAE, build_component

CONFIG = HEADS | {"in_channels": 4, "out_channels": 4, "text_dim": 12, "freq_dim": 16, "ffn_dim": 48}
CONFIG |= {"num_layers": 6, "rope_dim": ROPE}
TWO_CHUNKS = {"num_frames": 10, "num_latent_frames_per_chunk": 2, "history_sizes": [4, 2, 1]}


def build_helios(name, arguments, **settings):
    with patch_numpy_linspace():
        scheduler = diffusers.HeliosScheduler(**settings)
    model = build_model("HeliosTransformer3DModel", CONFIG)
    return build_case(
        name, model, arguments | TWO_CHUNKS, scheduler, vae=build_component("AutoencoderKLWan", VIDEO_VAE)
    )


def build_base():
    return build_helios(
        "HeliosPipeline", make_text_arguments(batch=2), stages=1, stage_range=[0, 1], use_dynamic_shifting=True
    )


def build_pyramid():
    arguments = make_text_arguments() | {"height": 64, "width": 64, "pyramid_num_inference_steps_list": [2, 2]}
    # The default gamma, 1/3, makes the noise's covariance singular, and its factorization fails here.
    settings = {"stages": 2, "stage_range": [0, 0.5, 1], "use_dynamic_shifting": True, "gamma": 0.3}
    case = build_helios("HeliosPyramidPipeline", arguments, **settings)
    del case.arguments["num_inference_steps"]
    return case


ENTRIES = {
    "HeliosPipeline": Entry(build_base, {"blocks": IMAGE}, make_default_cfg_modes(5.0, "c", "u")),
    "HeliosPyramidPipeline": Entry(build_pyramid, {"blocks": IMAGE}, make_default_cfg_modes(5.0, "c", "u")),
}
