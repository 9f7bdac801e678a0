"""Perturbed-attention guidance adds a chunk to the batch, and an attention processor that splits the batch."""

from functools import partial

from tests.census.builders import TEXT_IMAGE
from tests.census.entry import Entry, Mode
from tests.census.families import hunyuandit, pixart, sana
from tests.support.tiny import make_case
from tests.support.variants import IMAGE_VAE, build_component, convert_pipeline, make_image

SD3_BLOCKS = {"transformer_blocks": TEXT_IMAGE}


def make_pag_modes(default_scale, without=()):
    modes = {
        "CFG on": Mode({}, ("ucp",), 1 - default_scale),
        "CFG off": Mode({"guidance_scale": 1.0}, ("cp",)),
        "CFG without PAG": Mode({"pag_scale": 0.0}, ("uc",), 1 - default_scale),
        "neither": Mode({"guidance_scale": 1.0, "pag_scale": 0.0}),
    }
    return {name: mode for name, mode in modes.items() if name not in without}


def build_sd3(name, batch=1, steps=4, **arguments):
    case = make_case("sd3", depth=6, batch=batch, steps=steps, in_channels=16, out_channels=16)
    del case.arguments["guidance_scale"]
    return convert_pipeline(
        case, name, {"vae": build_component("AutoencoderKL", IMAGE_VAE | {"latent_channels": 16})}, **arguments
    )


def build_sd3_img2img():
    return build_sd3("StableDiffusion3PAGImg2ImgPipeline", steps=6, image=make_image(), strength=0.7)


MODES_WITHOUT_PAG = ("CFG without PAG", "neither")
ADAPTIVE = {"adaptive": Mode({"pag_adaptive_scale": 0.005}, ("ucp",), -6.0)}
ENTRIES = {
    # With PAG and no CFG, diffusers passes this model three rows of image sizes for a batch of two, and fails.
    "HunyuanDiTPAGPipeline": Entry(
        partial(hunyuandit.build_hunyuandit, "HunyuanDiTPAGPipeline", 4),  # enough values to compare bf16 errors
        hunyuandit.BLOCKS,
        make_pag_modes(5.0, without=["CFG off"]),
    ),
    "PixArtSigmaPAGPipeline": Entry(
        partial(pixart.build_pixart, "PixArtSigmaPAGPipeline"), pixart.BLOCKS, make_pag_modes(4.5, MODES_WITHOUT_PAG)
    ),
    "SanaPAGPipeline": Entry(
        partial(sana.build_sana, "SanaPAGPipeline"), sana.BLOCKS, make_pag_modes(4.5, MODES_WITHOUT_PAG)
    ),
    "StableDiffusion3PAGPipeline": Entry(
        partial(build_sd3, "StableDiffusion3PAGPipeline", 2), SD3_BLOCKS, make_pag_modes(7.0) | ADAPTIVE
    ),
    "StableDiffusion3PAGImg2ImgPipeline": Entry(build_sd3_img2img, SD3_BLOCKS, make_pag_modes(7.0, MODES_WITHOUT_PAG)),
}
