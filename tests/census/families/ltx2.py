"""LTX-2, which predicts video and audio together."""

import diffusers

from tests.census.builders import (
    BATCHED,
    VIDEO_CONFIG,
    assemble_case,
    build_model,
    make_embeddings,
    make_padding_masks,
    make_video,
)
from tests.census.entry import Entry, Mode
from tests.support.variants import build_component, make_image, make_noise, override_arguments

MODEL = VIDEO_CONFIG | {
    "in_channels": 4,
    "out_channels": 4,
    "cross_attention_dim": 32,
    "audio_in_channels": 8,
    "audio_out_channels": 8,
    "audio_num_attention_heads": 2,
    "audio_attention_head_dim": 8,
    "audio_cross_attention_dim": 16,
    "caption_channels": 16,
    "rope_type": "split",
    "perturbed_attn": True,
}
# The settings of checkpoints from LTX-2.3 on.
LTX_2_3_CONFIG = dict.fromkeys(("gated_attn", "cross_attn_mod", "audio_gated_attn", "audio_cross_attn_mod"), True)
CONNECTOR = {"num_attention_heads": 2, "attention_head_dim": 8, "num_layers": 1, "num_learnable_registers": None}
CONNECTORS = {f"{side}_connector_{key}": x for side in ("video", "audio") for key, x in CONNECTOR.items()}
VAE = {
    "latent_channels": 4,
    "block_out_channels": (8,) * 4,
    "decoder_block_out_channels": (16, 32, 64),
    "layers_per_block": (1,) * 5,
    "decoder_layers_per_block": (1,) * 4,
    "spatial_compression_ratio": 32,
    "temporal_compression_ratio": 8,
}
AUDIO_VAE = {"base_channels": 8, "ch_mult": (1,), "num_res_blocks": 1, "latent_channels": 4, "mel_bins": 8}
UPSAMPLER = {"in_channels": 4, "mid_channels": 32, "num_blocks_per_stage": 1, "spatial_upsample": False}
SIZE = {"height": 96, "width": 128, "num_frames": 9}


def build_ltx2(name, config=(), components=(), batch=1, **arguments):
    default_components = {
        "transformer": build_model("LTX2VideoTransformer3DModel", MODEL | dict(config)),
        "connectors": build_component(
            "LTX2TextConnectors", CONNECTORS | {"caption_channels": 16, "text_proj_in_factor": 2}
        ),
        "vae": build_component("AutoencoderKLLTX2Video", VAE),
        "audio_vae": build_component("AutoencoderKLLTX2Audio", AUDIO_VAE),
        "scheduler": diffusers.FlowMatchEulerDiscreteScheduler(),
    }
    prompts = make_embeddings(batch, 5, 32) | {key: x.flip(1) for key, x in make_padding_masks(batch, 5).items()}
    return assemble_case(
        name,
        default_components | dict(components),
        SIZE | prompts | {"spatio_temporal_guidance_blocks": [2]} | arguments,
    )


def make_keyframe(index):
    """Return a keyframe condition. A nonzero `crf` would need a video codec."""
    return diffusers.pipelines.ltx2.LTX2VideoCondition(make_image(), index=index, strength=0.8, crf=0)


def build_condition():
    return build_ltx2("LTX2ConditionPipeline", LTX_2_3_CONFIG, conditions=[make_keyframe(0), make_keyframe(1)])


def build_in_context():
    reference = diffusers.pipelines.ltx2.LTX2ReferenceCondition(make_video(9))
    return build_ltx2("LTX2InContextPipeline", reference_conditions=reference, conditioning_attention_strength=0.5)


def build_hdr():
    return build_ltx2(
        "LTX2HDRPipeline", reference_conditions=diffusers.pipelines.ltx2.LTX2HDRReferenceCondition(make_video(9))
    )


def build_distilled(name, components=(), **arguments):
    case = build_ltx2(name, LTX_2_3_CONFIG | {"use_keyframes_abs_pos_embedding": True}, components)
    unsupported = ("num_inference_steps", "spatio_temporal_guidance_blocks")
    case.arguments = {key: x for key, x in case.arguments.items() if key not in unsupported and "negative" not in key}
    return override_arguments(case, sigmas=[1.0, 0.9, 0.7, 0.4], **arguments)


def build_dfr():
    from diffusers.pipelines.ltx2.dfr_layout import epilogue_tiles

    tiles = epilogue_tiles((4, 3, 4), frame_tiles=1, frame_seams=[])
    return build_distilled("LTX2DFRPipeline", num_frames=25, video_tiles=tiles)


def build_temporal_refine():
    components = {
        "scheduler": diffusers.LTXEulerAncestralRFScheduler(eta=0.5),
        "temporal_latent_upsampler": build_component(
            "LTX2LatentUpsamplerModel", UPSAMPLER | {"temporal_upsample": True}
        ),
    }
    first_stage = {
        "latents": make_noise(1, 4, 7, 2, 2),
        "keyframes_latents": make_noise(1, 4, 2, 2, 2, seed=1),
        "keyframe_positions": [24, 48],
        "audio_latents": make_noise(1, 4, 51, 2),
    }
    return build_distilled(
        "LTX2DFRTemporalRefinePipeline", components, height=64, width=64, num_frames=49, **first_stage
    )


def add_audio_scales(**scales):
    return scales | {f"audio_{key}": x for key, x in scales.items()}


BLOCKS = {"transformer_blocks": ("hidden_states", "audio_hidden_states")}
CFG_ONLY = add_audio_scales(guidance_scale=3.0, stg_scale=0.0, modality_scale=1.0, guidance_rescale=0.0)
ALL_PASSES = ("uc", "p", "p")
MODES = {
    "CFG on": Mode(CFG_ONLY, BATCHED, -2.0),
    "CFG off": Mode(CFG_ONLY | add_audio_scales(guidance_scale=1.0)),
    # The defaults rescale the prediction and use a separate scale for audio. The oracle supports one of these at a
    # time.
    "defaults, not rescaled": Mode(add_audio_scales(guidance_rescale=0.0), ALL_PASSES),
    "defaults, one scale": Mode({"audio_guidance_scale": 3.0}, ALL_PASSES, -2.0),
}
STG_ALONE = Mode(CFG_ONLY | add_audio_scales(guidance_scale=1.0, stg_scale=1.0), ("c", "p"))
EXTRA_MODES = {"STG alone": STG_ALONE, "video scale below 1": Mode(CFG_ONLY | {"guidance_scale": 0.5}, BATCHED)}
ENTRIES = {
    "LTX2Pipeline": Entry(lambda: build_ltx2("LTX2Pipeline", batch=2), BLOCKS, MODES | EXTRA_MODES),
    "LTX2ImageToVideoPipeline": Entry(
        lambda: build_ltx2("LTX2ImageToVideoPipeline", image=make_image(), image_crf=0), BLOCKS, MODES
    ),
    "LTX2ConditionPipeline": Entry(build_condition, BLOCKS, MODES),
    "LTX2InContextPipeline": Entry(build_in_context, BLOCKS, MODES),
    "LTX2HDRPipeline": Entry(
        build_hdr, BLOCKS, {"CFG on": Mode({"guidance_scale": 3.0}, BATCHED, -2.0), "CFG off": Mode()}
    ),
    "LTX2DFRPipeline": Entry(
        build_dfr, BLOCKS, {"CFG off": Mode({"video_tiles": None}), "tiles": Mode({}, ("c",) * 4)}
    ),
    "LTX2DFRTemporalRefinePipeline": Entry(build_temporal_refine, BLOCKS, {"CFG off": Mode()}),
}
