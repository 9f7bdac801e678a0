"""Wan, and the editors built on it: ChronoEdit and Lucy Edit."""

import diffusers

from tests.census.builders import (
    SEQUENTIAL,
    VIDEO_CONFIG,
    assemble_case,
    build_model,
    make_cfg_modes,
    make_embeddings,
    make_video,
    stub_image_encoder,
)
from tests.census.entry import Entry, Mode
from tests.support.tiny import make_case
from tests.support.variants import VIDEO_VAE, build_component, make_image, override_arguments

MODEL = VIDEO_CONFIG | {"in_channels": 4, "out_channels": 4, "text_dim": 12, "freq_dim": 16, "ffn_dim": 48}
IMAGE_CONFIG = {"in_channels": 12, "image_dim": 6, "added_kv_proj_dim": 32}
ANIMATE = IMAGE_CONFIG | {
    "latent_channels": 4,
    "motion_encoder_channel_sizes": {"4": 4, "8": 4},
    "motion_encoder_size": 8,
    "motion_style_dim": 8,
    "motion_dim": 4,
    "motion_encoder_dim": 8,
    "face_encoder_hidden_dim": 8,
    "face_encoder_num_heads": 2,
    "inject_face_latents_blocks": 3,
}


def build_wan(name, config=(), class_name="WanTransformer3DModel", components=(), batch=1, **arguments):
    config = MODEL | dict(config)
    default_components = {
        "transformer": build_model(class_name, config),
        "vae": build_component("AutoencoderKLWan", VIDEO_VAE),
        "scheduler": diffusers.UniPCMultistepScheduler(
            prediction_type="flow_prediction", use_flow_sigmas=True, flow_shift=3.0
        ),
    }
    tokens = 512 if "image_dim" in config else 5  # attention treats all but the last 512 tokens as image tokens
    return assemble_case(name, default_components | dict(components), make_embeddings(batch, tokens, 12) | arguments)


def build_image_to_video(name, class_name="WanTransformer3DModel", **arguments):
    return stub_image_encoder(build_wan(name, IMAGE_CONFIG, class_name, image=make_image(), num_frames=5, **arguments))


def build_two_experts():
    return override_arguments(make_case("wan2.2", depth=6, batch=2), guidance_scale_2=None)


def build_vace():
    config, mask = {"vace_layers": [0, 3], "vace_in_channels": 72}, [make_image(9).convert("L")] * 5
    return build_wan(
        "WanVACEPipeline", config, "WanVACETransformer3DModel", video=make_video(5), mask=mask, num_frames=5
    )


def build_animate():
    """Return a case that generates two segments."""
    videos = {
        "pose_video": make_video(9),
        "face_video": [x.resize((8, 8)) for x in make_video(9)],
        "segment_frame_length": 5,
    }
    case = build_wan("WanAnimatePipeline", ANIMATE, "WanAnimateTransformer3DModel", image=make_image(), **videos)
    return stub_image_encoder(override_arguments(case, output_type="pt"))  # its latent output has only the last segment


def build_lucy():
    return build_wan(
        "LucyEditPipeline", {"in_channels": 8}, components={"expand_timesteps": True}, video=make_video(5), num_frames=5
    )


BLOCKS, MODES = {"blocks": "hidden_states"}, make_cfg_modes(-4.0)
REASONING = {"enable_temporal_reasoning": True, "num_temporal_reasoning_steps": 2, "num_frames": 13}
ENTRIES = {
    "WanPipeline": Entry(
        build_two_experts, BLOCKS, MODES | {"a scale per expert": Mode({"guidance_scale_2": 3.0}, SEQUENTIAL)}
    ),
    "WanImageToVideoPipeline": Entry(lambda: build_image_to_video("WanImageToVideoPipeline"), BLOCKS, MODES),
    "WanVideoToVideoPipeline": Entry(
        lambda: build_wan("WanVideoToVideoPipeline", video=make_video(5), num_inference_steps=6), BLOCKS, MODES
    ),
    "WanVACEPipeline": Entry(build_vace, BLOCKS, MODES),
    "WanAnimatePipeline": Entry(
        build_animate, BLOCKS, {"CFG on": Mode({"guidance_scale": 3.0}, SEQUENTIAL, -2.0), "CFG off": Mode()}
    ),
    "ChronoEditPipeline": Entry(
        lambda: build_image_to_video("ChronoEditPipeline", "ChronoEditTransformer3DModel"),
        BLOCKS,
        MODES | {"frames dropped midway": Mode(REASONING, SEQUENTIAL, -4.0)},
    ),
    "LucyEditPipeline": Entry(build_lucy, BLOCKS, MODES),
}
