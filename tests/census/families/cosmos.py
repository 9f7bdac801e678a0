"""Cosmos 1 to 3. Up to 2.5, the loop computes cond + scale·(cond − uncond)."""

from types import SimpleNamespace
from unittest import mock

import diffusers
import torch

from tests.census.builders import (
    SEQUENTIAL,
    VIDEO_CONFIG,
    assemble_case,
    build_model,
    make_cfg_modes,
    make_embeddings,
    make_video,
)
from tests.census.entry import Entry, Mode
from tests.support.variants import VIDEO_VAE, build_component, make_image

COMMON_CONFIG = {"mlp_ratio": 2.0, "text_embed_dim": 12, "adaln_lora_dim": 4, "max_size": (4, 16, 16)}
# The transformer needs torchvision to resize a padding mask.
MODEL = VIDEO_CONFIG | COMMON_CONFIG | {"out_channels": 4, "concat_padding_mask": False}
VAE = {"latent_channels": 4, "encoder_block_out_channels": (8,) * 4, "decode_block_out_channels": (8,) * 4} | {
    "num_layers": 1,
    "latents_mean": None,
    "latents_std": None,
}
OMNI = {
    "num_hidden_layers": 6,
    "hidden_size": 32,
    "intermediate_size": 48,
    "head_dim": 16,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "rope_axes_dim": [4, 2, 2],
    "latent_channel": 4,
    "patch_latent_dim": 16,
    "vocab_size": 16,
    "sound_gen": True,
    "sound_dim": 8,
}
SOUND = {"sampling_rate": 200, "vocoder_input_dim": 8, "dec_dim": 4, "dec_c_mults": (1, 2), "dec_strides": (2, 2)}


class NoGuardrail(torch.nn.Module):
    """The pipelines require a safety checker, but call it only on prompt strings and decoded frames."""

    device, dtype = torch.device("cpu"), torch.float32


class Tokenizer:
    """The tokenizer attributes that the constructor of Cosmos 3 reads."""

    eos_token_id = 0

    def convert_tokens_to_ids(self, token):
        return 1


def create_unipc_scheduler():
    return diffusers.UniPCMultistepScheduler(prediction_type="flow_prediction", use_flow_sigmas=True, flow_shift=5.0)


def build_cosmos(name, components, config, batch=1, **arguments):
    default_components = {
        "transformer": build_model("CosmosTransformer3DModel", MODEL | config),
        "safety_checker": NoGuardrail(),
    }
    return assemble_case(name, default_components | components, make_embeddings(batch, 5, 12) | arguments)


def build_cosmos1(name, channels, **arguments):
    scheduler = diffusers.EDMEulerScheduler(final_sigmas_type="sigma_min")
    components = {"vae": build_component("AutoencoderKLCosmos", VAE), "scheduler": scheduler}
    return build_cosmos(name, components, {"in_channels": channels}, num_frames=9, **arguments)


def build_cosmos2(name, channels, components=(), config=(), **arguments):
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler(use_karras_sigmas=True)
    components = {"vae": build_component("AutoencoderKLWan", VIDEO_VAE), "scheduler": scheduler, **dict(components)}
    return build_cosmos(
        name, components, {"in_channels": channels, "extra_pos_embed_type": None, **dict(config)}, **arguments
    )


def build_predict():
    conditioning = {"video": make_video(1), "num_latent_conditional_frames": 1}
    return build_cosmos2(
        "Cosmos2_5_PredictBasePipeline", 5, {"scheduler": create_unipc_scheduler()}, num_frames=5, **conditioning
    )


def build_controlnet(config):
    """Return a ControlNet with a stub for torchvision, which resizes its padding mask and is not installed."""
    sizes = {"n_controlnet_blocks": 2, "in_channels": 8, "latent_channels": 6, "model_channels": 32}
    controlnet = build_model(
        "CosmosControlNetModel", COMMON_CONFIG | sizes | {"num_attention_heads": 2, "attention_head_dim": 16} | config
    )
    transforms = SimpleNamespace(
        functional=SimpleNamespace(resize=lambda x, size, interpolation: torch.nn.functional.interpolate(x, size)),
        InterpolationMode=SimpleNamespace(NEAREST=None),
    )
    controlnet.forward = mock.patch(f"{type(controlnet).__module__}.transforms", transforms, create=True)(
        controlnet.forward
    )
    return controlnet


def build_transfer():
    context = {"img_context_dim_in": 6, "img_context_dim_out": 32}
    components = {"scheduler": create_unipc_scheduler(), "controlnet": build_controlnet(context)}
    config = context | {"controlnet_block_every_n": 3, "img_context_num_tokens": 3}
    return build_cosmos2(
        "Cosmos2_5_TransferPipeline",
        5,
        components,
        config,
        controls=make_video(9),
        num_frames=5,
        num_frames_per_chunk=5,
    )


def build_omni():
    components = {
        "transformer": build_model("Cosmos3OmniTransformer", OMNI),
        "text_tokenizer": Tokenizer(),
        "vae": build_component("AutoencoderKLWan", VIDEO_VAE),
        "sound_tokenizer": build_component("Cosmos3AVAEAudioTokenizer", SOUND | {"encoder_enabled": False}),
        "scheduler": create_unipc_scheduler(),
        "enable_safety_checker": False,
    }
    case = assemble_case("Cosmos3OmniPipeline", components, {"prompt": "", "num_frames": 5})
    case.pipe.tokenize_prompt = lambda *args, **kwargs: ([2, 3, 4, 0, 1], [5, 0, 1])
    return case


BLOCKS, MODES = {"transformer_blocks": "hidden_states"}, make_cfg_modes(-7.0)
ENTRIES = {
    "CosmosTextToWorldPipeline": Entry(lambda: build_cosmos1("CosmosTextToWorldPipeline", 4, batch=2), BLOCKS, MODES),
    "CosmosVideoToWorldPipeline": Entry(
        lambda: build_cosmos1("CosmosVideoToWorldPipeline", 5, image=make_image()), BLOCKS, MODES
    ),
    "Cosmos2TextToImagePipeline": Entry(lambda: build_cosmos2("Cosmos2TextToImagePipeline", 4), BLOCKS, MODES),
    "Cosmos2VideoToWorldPipeline": Entry(
        lambda: build_cosmos2("Cosmos2VideoToWorldPipeline", 5, image=make_image(), num_frames=5), BLOCKS, MODES
    ),
    "Cosmos2_5_PredictBasePipeline": Entry(build_predict, BLOCKS, MODES),
    "Cosmos2_5_TransferPipeline": Entry(
        build_transfer, BLOCKS, make_cfg_modes(-3.0) | {"two chunks": Mode({"num_frames": 9}, SEQUENTIAL, -3.0)}
    ),
    "Cosmos3OmniPipeline": Entry(
        build_omni,
        {"layers": ("und_seq", "gen_seq")},
        make_cfg_modes(-5.0) | {"with sound": Mode({"enable_sound": True}, SEQUENTIAL, -5.0)},
    ),
}
