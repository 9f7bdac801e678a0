"""The modular pipelines that have no standard counterpart."""

from unittest import mock

import diffusers
import torch
from torch.nn.attention.flex_attention import create_block_mask

from tests.census.builders import HEADS, IMAGE, IMAGE_TEXT, TEXT_IMAGE, build_model, make_embeddings
from tests.census.families import cosmos
from tests.census.modular import CFG_OFF, make_guider_modes, make_modular_entry
from tests.support.tiny import ROPE
from tests.support.variants import VIDEO_VAE, build_component, make_noise

GUIDER = make_guider_modes()
SIZE, STEPS = {"height": 32, "width": 64}, {"num_inference_steps": 4}


def build_components(class_name, config, scheduler=None, **components):
    scheduler = scheduler or diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0)
    return {"transformer": build_model(class_name, config), "scheduler": scheduler, **components}


def omit_negative(arguments):
    return {key: x for key, x in arguments.items() if not key.startswith("negative_")}


def build_anima():
    config = {"source_dim": 12, "target_dim": 12, "model_dim": 16, "num_layers": 1, "num_attention_heads": 2}
    conditioner = build_model("AnimaTextConditioner", config | {"target_vocab_size": 8, "min_sequence_length": 5})
    return build_components("CosmosTransformer3DModel", cosmos.MODEL | {"in_channels": 4}, text_conditioner=conditioner)


ANIMA_ARGUMENTS = SIZE | STEPS | make_embeddings(1, 5, 12, name="qwen_prompt_embeds")
ANIMA_ARGUMENTS |= {
    "t5_input_ids": torch.tensor([[1, 2, 3, 4, 5]]),
    "negative_t5_input_ids": torch.tensor([[7, 6, 0, 0, 0]]),
}
ANIMA_ARGUMENTS |= {
    f"{prefix}{encoder}_attention_mask": torch.ones(1, 5, dtype=torch.long)
    for prefix in ("", "negative_")
    for encoder in ("qwen", "t5")
}


def build_flux3(**config):
    config |= {"in_channels": 16, "cond_in_channels": 16, "num_layers": 1, "num_single_layers": 6}
    config |= {"joint_attention_dim": 12, "timestep_channels": 16, "axes_dims_rope": (4,) * 4}
    return build_components("Flux3Transformer2DModel", HEADS | config)


FLUX3_ARGUMENTS = SIZE | STEPS | make_embeddings(2, 5, 12)
FLUX3_BLOCKS = {"single_transformer_blocks": TEXT_IMAGE}


def build_kandinsky(scheduler=None, out_visual_dim=4):
    config = {"in_visual_dim": 4, "out_visual_dim": out_visual_dim, "in_text_dim": 12, "in_text_dim2": 8}
    config |= {"in_audio_dim": 6, "time_dim": 16, "model_dim": 32, "ff_dim": 48, "axes_dims": ROPE}
    config |= {"num_text_blocks": 1, "num_audio_blocks": 1, "num_visual_blocks": 6, "audio_inject_layers": (0, 3)}
    return build_components("KandinskyS2VTransformer3DModel", config | {"frame_buckets": (1, 2, 4)}, scheduler)


KANDINSKY_ARGUMENTS = make_embeddings(5, 12) | make_embeddings(1, 8, name="pooled_prompt_embeds")
KANDINSKY_ARGUMENTS |= {"reference_latents": make_noise(1, 8, 8, 4), "audio_embeds": make_noise(14, 6)}
KANDINSKY_ARGUMENTS |= {"num_chunks": 1, "num_latent_frames": 7, "num_inference_steps": 5, "output": ["latent_chunks"]}
KANDINSKY_BLOCKS = {"visual_transformer_blocks": "visual_embed"}


def build_minimax(class_name="MiniMaxH3Transformer3DModel", **components):
    config = {"hidden_size": 32, "num_layers": 6, "num_refiner_layers": 1, "ffn_dim": 48, "text_dim": 12}
    config |= {"freq_dim": 16, "time_embed_hidden_dim": 16, "time_embed_dim": 16, "rope_freq_dim": 2}
    scheduler, audio_scheduler = (
        diffusers.MiniMaxH3Scheduler(shift=x, shift_provided_sigmas=False) for x in (12.0, 3.0)
    )
    return build_components(class_name, HEADS | config, scheduler, audio_scheduler=audio_scheduler, **components)


MINIMAX_IMAGE = SIZE | {"prompt_embeds": make_noise(1, 5, 12), "text_token_tags": torch.ones(5, dtype=torch.long)}
MINIMAX_VIDEO = MINIMAX_IMAGE | {"num_frames": 124, "output": ["latents", "audio_latents"]}  # the shortest, 5 seconds
MINIMAX_SIGMAS = [1.0, 0.9, 0.7, 0.4, 0.0]
BLOCKS = {"transformer_blocks": IMAGE}


def build_pan2():
    config = {"num_layers": 6, "num_refiner_layers": 1, "mlp_ratio": 2.0, "text_embed_dim": 12, "rope_axes_dim": ROPE}
    return build_components("PAN2Transformer3DModel", HEADS | config)


def create_eager_block_mask(*args, _compile, **kwargs):
    """Wan-Animate-2 compiles its block mask, which takes longer than all of its checks."""
    return create_block_mask(*args, **kwargs)


def build_wan_animate():
    config = {"text_len": 5, "in_dim": 12, "out_dim": 4, "dim": 32, "ffn_dim": 48, "freq_dim": 16, "text_dim": 12}
    vae = build_component("AutoencoderKLWan", VIDEO_VAE)
    components = build_components("WanAnimate2Transformer3DModel", config | {"num_heads": 2, "num_layers": 6}, vae=vae)
    model = components["transformer"]
    model.create_mask = mock.patch(f"{type(model).__module__}.create_block_mask", create_eager_block_mask)(
        model.create_mask
    )
    return components


ANIMATE_ARGUMENTS = {"height": 32, "width": 32} | STEPS | make_embeddings(1, 5, 12)
ANIMATE_ARGUMENTS |= {"reference_image_latents": make_noise(8, 1, 4, 4), "prompt_ref_embeds": make_noise(1, 5, 12)}
ANIMATE_ARGUMENTS |= {"driving_video_pixels": make_noise(1, 3, 5, 32, 32), "output": ["segment_frames"]}
ANIMATE_ARGUMENTS |= {"segment_frame_length": 5, "num_segments": 1, "effective_segment": 4}
CLIP_FEATURES = make_noise(1, 3, 1280)
ANIMATE_ARGUMENTS |= {
    "condition_clip_context": CLIP_FEATURES,
    "denoiser_input_fields": {"encoder_hidden_states_image": CLIP_FEATURES},
}

# By class name without "ModularPipeline": the arguments of `make_modular_entry`.
PIPELINES = {
    "Anima": (build_anima, BLOCKS, GUIDER, ANIMA_ARGUMENTS),
    "Flux3": (build_flux3, FLUX3_BLOCKS, GUIDER, FLUX3_ARGUMENTS),
    "Flux3Distilled": (lambda: build_flux3(flow_map=True), FLUX3_BLOCKS, CFG_OFF, omit_negative(FLUX3_ARGUMENTS)),
    "KandinskyS2V": (build_kandinsky, KANDINSKY_BLOCKS, GUIDER, KANDINSKY_ARGUMENTS),
    "KandinskyS2VDistilled": (
        lambda: build_kandinsky(diffusers.PiflowScheduler(n_grid=2, num_policy_substeps=4), 8),
        KANDINSKY_BLOCKS,
        CFG_OFF,
        omit_negative(KANDINSKY_ARGUMENTS),
    ),
    "MiniMaxH3": (build_minimax, BLOCKS, CFG_OFF, MINIMAX_VIDEO | {"num_inference_steps": 5}),
    "MiniMaxH3Image": (
        lambda: build_minimax("MiniMaxH3ImageTransformer2DModel", sample_sigmas=MINIMAX_SIGMAS),
        BLOCKS,
        CFG_OFF,
        MINIMAX_IMAGE | {"min_generation_area": 1024},
    ),
    "PAN2": (
        build_pan2,
        {"transformer_blocks": IMAGE_TEXT},
        GUIDER,
        SIZE | STEPS | make_embeddings(1, 5, 12) | {"num_frames": 5},
    ),
    "PImageOSS": (build_minimax, BLOCKS, CFG_OFF, MINIMAX_IMAGE | {"sigmas": MINIMAX_SIGMAS}),
    "PikaH3Flex": (lambda: build_minimax(denoising_step_list=[1000, 750, 500, 250, 0]), BLOCKS, CFG_OFF, MINIMAX_VIDEO),
}
ENTRIES = {f"{key}ModularPipeline": make_modular_entry(f"{key}ModularPipeline", *x) for key, x in PIPELINES.items()}
ENTRIES |= {
    name: make_modular_entry(
        name,
        build_wan_animate,
        {"blocks": IMAGE},
        GUIDER,
        ANIMATE_ARGUMENTS,
        is_outside_steps=lambda kwargs: kwargs["kv_cache_mode"] == "extract",
    )
    for name in ("WanAnimate2ModularPipeline", "WanAnimate2DistilledModularPipeline")
}
