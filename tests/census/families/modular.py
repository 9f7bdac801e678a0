"""The modular pipelines whose models are those of a standard pipeline."""

from dataclasses import replace

import diffusers
import torch

from s2fast.bench.models import build_seeded_model
from s2fast.cli.loading.model import patch_numpy_linspace
from tests.census.builders import SEQUENTIAL, make_cfg_modes, make_ragged_masks
from tests.census.entry import Mode
from tests.census.families import (
    cosmos,
    ernie_image,
    flux,
    flux2,
    helios,
    hunyuan_video1_5,
    ideogram4,
    ideogram4_6,
    krea2,
    ltx,
    ltx2,
    qwenimage,
    qwenimage21,
    stable_diffusion_3,
    wan,
    z_image,
)
from tests.census.modular import CFG_OFF, convert_entry, make_guider_modes
from tests.support.variants import make_noise

GUIDER, TWO_GUIDERS = make_guider_modes(), make_guider_modes("guider", "guider_2")
# Qwen-Image rescales the guider's result to cond's norm, and CFG-Zero* is not a weighted sum of the branches.
NONLINEAR_GUIDER = make_guider_modes(corrects_guider_output=True)


def make_wan_entry(expert_count, class_name="WanTransformer3DModel", **config):
    """Return a standard entry with the 16 latent channels that the modular blocks assume."""

    def build():
        model_config = wan.MODEL | {"in_channels": 16, "out_channels": 16} | config
        case = wan.build_wan("WanPipeline", model_config, class_name, num_frames=5)
        if expert_count == 2:
            case.pipe.transformer_2 = build_seeded_model(
                getattr(diffusers, class_name), model_config, torch.float32, "cpu", seed=1
            )
        case.pipe.vae = None
        return case

    return replace(wan.ENTRIES["WanPipeline"], build=build)


def build_distilled_pyramid():
    case = helios.build_pyramid()
    with patch_numpy_linspace():
        case.pipe.scheduler = diffusers.HeliosDMDScheduler.from_config(case.pipe.scheduler.config)
    return case


def make_ltx2_mode(calls, uncond_weight=None, **config):
    cfg_only = {
        "stg_scale": 0.0,
        "modality_scale": 1.0,
        "guidance_rescale": 0.0,
        "spatio_temporal_guidance_blocks": [2],
    }
    return Mode({}, calls, uncond_weight, dict.fromkeys(("guider", "audio_guider"), cfg_only | config))


LTX2_MODES = {
    "CFG on": make_ltx2_mode(SEQUENTIAL, -2.0, guidance_scale=3.0),
    "CFG off": make_ltx2_mode(("c",), guidance_scale=1.0),
    "four passes": make_ltx2_mode(("c", "u", "p", "p"), -2.0, guidance_scale=3.0, stg_scale=1.0, modality_scale=3.0),
}
LTX2_ARGUMENTS = {"output": ["latents", "audio_latents"]}
for seed, prefix in enumerate(("", "negative_")):
    LTX2_ARGUMENTS |= {
        f"{prefix}connector_prompt_embeds": make_noise(2, 5, 16, seed=seed),
        f"{prefix}connector_audio_prompt_embeds": make_noise(2, 5, 16, seed=seed + 2),
        f"{prefix}connector_attention_mask": torch.ones(2, 5, dtype=torch.long),
    }
ECHO_ARGUMENTS = {key: x for key, x in LTX2_ARGUMENTS.items() if "negative" not in key}
COSMOS_TOKENS = {"cond_input_ids": [2, 3, 4, 0, 1], "uncond_input_ids": [5, 0, 1]}
IDEOGRAM_TEXT = {"text_features": make_noise(2, 5, 12), "text_lengths": [5, 3]}
QWEN21_TEXT = {"prompt_embeds": make_noise(2, 5, 12, seed=1), "negative_prompt_embeds": make_noise(2, 5, 12, seed=2)}
QWEN21_TEXT |= make_ragged_masks("prompt_embeds_mask", 2)
QWEN21_TEXT |= dict.fromkeys(("image_pad_mask", "negative_image_pad_mask"), torch.zeros(2, 5, dtype=torch.bool))
QWEN21_TURBO_TEXT = {key: x for key, x in QWEN21_TEXT.items() if "negative" not in key}
QWEN_IMAGE_LATENTS = make_noise(1, 4, 1, 4, 6)
QWEN_EDIT = {"height": 32, "width": 48}
WAN_CONDITION = {"image_condition_latents": make_noise(1, 20, 2, 4, 6)}
EXPERTS = {"boundary_ratio": 0.8}
FOUR_SIGMAS = [1.0, 0.9, 0.7, 0.4]

FLUX, KLEIN = flux.ENTRIES["FluxPipeline"], flux2.ENTRIES["Flux2KleinPipeline"]
COSMOS3, PYRAMID = cosmos.ENTRIES["Cosmos3OmniPipeline"], helios.ENTRIES["HeliosPyramidPipeline"]
KREA2, LTX2 = krea2.ENTRIES["Krea2Pipeline"], ltx2.ENTRIES["LTX2Pipeline"]
QWEN21 = qwenimage21.ENTRIES["QwenImage21Pipeline"]

# By class name without "ModularPipeline": the standard entry, the modes, and further arguments of `convert_entry`.
PIPELINES = {
    "Cosmos3Omni": (COSMOS3, make_cfg_modes(-5.0), COSMOS_TOKENS),
    "Cosmos3Distilled": (
        COSMOS3,
        CFG_OFF,
        COSMOS_TOKENS
        | {"components": {"scheduler": diffusers.FlowMatchEulerDiscreteScheduler(), "distilled_sigmas": FOUR_SIGMAS}},
    ),
    "Echo": (LTX2, CFG_OFF, ECHO_ARGUMENTS | {"sigmas": [*FOUR_SIGMAS, 0.0]}),
    "ErnieImage": (ernie_image.ENTRIES["ErnieImagePipeline"], GUIDER, {}),
    "Flux": (FLUX, CFG_OFF, {}),
    "FluxKontext": (flux.ENTRIES["FluxKontextPipeline"], CFG_OFF, {"image_latents": make_noise(1, 4, 4, 6)}),
    "Flux2": (flux2.ENTRIES["Flux2Pipeline"], CFG_OFF, {}),
    "Flux2Klein": (KLEIN, CFG_OFF, {}),
    "Flux2KleinBase": (KLEIN, GUIDER, {}),
    "Helios": (helios.ENTRIES["HeliosPipeline"], GUIDER, {"output": ["latent_chunks"]}),
    "HeliosPyramid": (PYRAMID, NONLINEAR_GUIDER, {"output": ["latent_chunks"]}),
    "HeliosPyramidDistilled": (
        replace(PYRAMID, build=build_distilled_pyramid),
        GUIDER,
        {"output": ["latent_chunks"], "is_amplify_first_chunk": False},
    ),
    "HunyuanVideo15": (hunyuan_video1_5.ENTRIES["HunyuanVideo15Pipeline"], GUIDER, {}),
    "Ideogram4": (
        ideogram4.ENTRIES["Ideogram4Pipeline"],
        {
            "CFG on": Mode({"guidance_schedule": (7.0,) * 4}, SEQUENTIAL, -6.0),
            "CFG off": Mode({"guidance_schedule": (1.0,) * 4}, SEQUENTIAL),
        },
        IDEOGRAM_TEXT,
    ),
    "Ideogram46": (
        ideogram4_6.ENTRIES["Ideogram46Pipeline"],
        CFG_OFF,
        IDEOGRAM_TEXT | {"components": {"min_image_side": 32}},
    ),
    "Krea2": (KREA2, GUIDER, {}),
    "Krea2Turbo": (KREA2, CFG_OFF, {}),
    "LTX": (ltx.ENTRIES["LTXPipeline"], GUIDER, {}),
    "LTX2": (LTX2, LTX2_MODES, LTX2_ARGUMENTS | {"batch_size": 2, "dtype": torch.float32}),
    "LTX25": (LTX2, LTX2_MODES, LTX2_ARGUMENTS | {"batch_size": 2, "dtype": torch.float32}),
    "QwenImage": (qwenimage.ENTRIES["QwenImagePipeline"], NONLINEAR_GUIDER, {}),
    "QwenImageEdit": (
        qwenimage.ENTRIES["QwenImageEditPipeline"],
        NONLINEAR_GUIDER,
        QWEN_EDIT | {"image_latents": QWEN_IMAGE_LATENTS},
    ),
    "QwenImageEditPlus": (
        qwenimage.ENTRIES["QwenImageEditPlusPipeline"],
        NONLINEAR_GUIDER,
        QWEN_EDIT | {"image_latents": [QWEN_IMAGE_LATENTS]},
    ),
    "QwenImageLayered": (
        qwenimage.ENTRIES["QwenImageLayeredPipeline"],
        NONLINEAR_GUIDER,
        {"image_latents": QWEN_IMAGE_LATENTS.transpose(1, 2)},
    ),
    "QwenImage21": (QWEN21, GUIDER, QWEN21_TEXT),
    "QwenImage21Turbo": (QWEN21, CFG_OFF, QWEN21_TURBO_TEXT | {"sigmas": FOUR_SIGMAS}),
    "StableDiffusion3": (stable_diffusion_3.ENTRIES["StableDiffusion3Pipeline"], GUIDER, {}),
    "Wan": (make_wan_entry(1), GUIDER, {}),
    "WanImage2Video": (
        make_wan_entry(1, **wan.IMAGE_CONFIG | {"in_channels": 36}),
        GUIDER,
        WAN_CONDITION | {"image_embeds": make_noise(1, 3, 6)},
    ),
    "Wan22": (make_wan_entry(2), TWO_GUIDERS, {"components": EXPERTS}),
    "Wan22Image2Video": (make_wan_entry(2, in_channels=36), TWO_GUIDERS, WAN_CONDITION | {"components": EXPERTS}),
    "Wan22Vace": (
        make_wan_entry(2, "WanVACETransformer3DModel", vace_layers=[0, 3], vace_in_channels=8),
        TWO_GUIDERS,
        {
            "components": EXPERTS,
            "denoiser_input_fields": {"control_hidden_states": make_noise(1, 8, 2, 4, 6)},
            "num_reference_images": 0,
        },
    ),
    "ZImage": (z_image.ENTRIES["ZImagePipeline"], GUIDER, {}),
}
ENTRIES = {
    f"{prefix}ModularPipeline": convert_entry(f"{prefix}ModularPipeline", standard_entry, modes, **arguments)
    for prefix, (standard_entry, modes, arguments) in PIPELINES.items()
}
