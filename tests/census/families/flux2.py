"""FLUX.2 and its Klein models."""

from tests.census.builders import (
    build_flow_case,
    build_model,
    make_cfg_modes,
    make_embeddings,
    make_entries,
    make_inpaint_arguments,
)
from tests.census.entry import Mode
from tests.census.families.flux import CONCATENATED_BLOCKS, CONFIG
from tests.support.variants import IMAGE_VAE, build_component, make_image


def build_flux2(name, batch=1, **arguments):
    config = CONFIG | {"axes_dims_rope": (4,) * 4, "guidance_embeds": name == "Flux2Pipeline"}
    vae = {key: x for key, x in IMAGE_VAE.items() if key != "shift_factor"} | {"latent_channels": 4}
    components = {
        "transformer": build_model("Flux2Transformer2DModel", config),
        "vae": build_component("AutoencoderKLFlux2", vae),
    }
    return build_flow_case(name, components, make_embeddings(batch, 5, 12), arguments)


def make_reference_arguments():
    return {"image": make_image().resize((64, 64))}  # the smallest that the pipelines accept


PIPELINES = {
    "Flux2Pipeline": ({"CFG off": Mode(), "no reference": Mode({"image": None})}, make_reference_arguments),
    "Flux2KleinPipeline": (make_cfg_modes(-3.0), lambda: make_reference_arguments() | {"batch": 2}),
    "Flux2KleinInpaintPipeline": (make_cfg_modes(-7.0), make_inpaint_arguments),
    "Flux2KleinKVPipeline": ({"KV cache": Mode(), "no reference": Mode({"image": None})}, make_reference_arguments),
}
ENTRIES = make_entries(build_flux2, CONCATENATED_BLOCKS, PIPELINES)
