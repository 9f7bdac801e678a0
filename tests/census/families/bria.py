from functools import partial
from types import SimpleNamespace

import torch

from tests.census.builders import (
    HEADS,
    IMAGE,
    TEXT_IMAGE,
    build_case,
    build_model,
    make_default_cfg_modes,
    make_text_arguments,
)
from tests.census.entry import Entry, Mode
from tests.support.tiny import ROPE
from tests.support.variants import IMAGE_VAE, VIDEO_VAE, build_component, make_image, make_noise

CONFIG = HEADS | {"in_channels": 16, "num_layers": 3, "num_single_layers": 3}
CONFIG |= {"joint_attention_dim": 12, "axes_dims_rope": ROPE}
SIZE = {"height": 64, "width": 96}


def build_bria():
    model = build_model("BriaTransformer2DModel", CONFIG)
    return build_case(
        "BriaPipeline", model, make_text_arguments(batch=2) | SIZE, vae=build_component("AutoencoderKL", IMAGE_VAE)
    )


def encode_fibo_prompt(prompt, **options):
    """Return the final hidden states, those of each layer, and the mask. The negative prompt has fewer tokens."""
    batch_size, token_count = len(prompt), 5 if prompt[0] else 3
    layers = [make_noise(batch_size, token_count, 6, seed=10 * token_count + layer) for layer in range(6)]
    return torch.cat(layers[-2:], -1), layers, torch.ones(batch_size, token_count)


def build_fibo(name, arguments, **components):
    model = build_model("BriaFiboTransformer2DModel", CONFIG | {"text_encoder_dim": 6})
    case = build_case(name, model, arguments | {"width": 64}, **components)
    case.pipe.get_prompt_embeds = encode_fibo_prompt
    case.pipe.text_encoder = SimpleNamespace(dtype=torch.float32)
    return case


def build_fibo_edit():
    config = VIDEO_VAE | {"z_dim": 16, "latents_mean": [0.0] * 16, "latents_std": [1.0] * 16}
    vae = build_component(
        "AutoencoderKLWan", config | {"dim_mult": [1] * 5, "temperal_downsample": [False, False, True, True]}
    )
    return build_fibo("BriaFiboEditPipeline", {"prompt": {"edit_instruction": "a cat"}, "image": make_image()}, vae=vae)


def build_fibo2():
    config = {"in_channels": 4, "dim": 32, "n_heads": 2, "n_layers": 6, "n_refiner_layers": 1, "cap_feat_dim": 12}
    config |= {"injection_layer_ids": (1, 3), "perceiver_num_layers": 1, "axes_dims": ROPE, "axes_lens": (32, 8, 8)}
    config |= {"min_num_gist_tokens": 2, "max_num_gist_tokens": 4, "gist_step": 1}
    model = build_model("BriaFibo2Transformer2DModel", config | {"gist_min_text_len": 3, "gist_max_text_len": 5})
    arguments = make_text_arguments("prompt_embeds_mask", 2, (3, 5, 12))
    arguments["prompt_embeds_mask"][1] = 1  # prompts of two lengths get different numbers of gist tokens
    return build_case(
        "BriaFibo2Pipeline", model, {key: x.bool() if "mask" in key else x for key, x in arguments.items()}
    )


BRIA_BLOCKS = {"transformer_blocks": TEXT_IMAGE, "single_transformer_blocks": TEXT_IMAGE}
FIBO_BLOCKS = BRIA_BLOCKS | {"single_transformer_blocks": IMAGE}
ENTRIES = {
    "BriaPipeline": Entry(
        build_bria,
        BRIA_BLOCKS,
        make_default_cfg_modes(5.0, "uc") | {"normalized": Mode({"normalize": True}, ("uc",), -4.0)},
    ),
    "BriaFiboPipeline": Entry(
        partial(build_fibo, "BriaFiboPipeline", {"prompt": ["a", "b"]}), FIBO_BLOCKS, make_default_cfg_modes(5.0, "uc")
    ),
    "BriaFiboEditPipeline": Entry(build_fibo_edit, FIBO_BLOCKS, make_default_cfg_modes(5.0, "uc")),
    "BriaFibo2Pipeline": Entry(build_fibo2, {"layers": "x"}, make_default_cfg_modes(5.0, "c", "u")),
}
