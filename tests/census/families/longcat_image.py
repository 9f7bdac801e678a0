"""LongCat-Image."""

from tests.census.builders import (
    build_flow_case,
    build_image_vae,
    build_model,
    make_cfg_modes,
    replace_vae_with_pooling,
)
from tests.census.entry import Entry, Mode
from tests.census.families import flux
from tests.support.variants import make_image, make_noise


class Processor:
    """The editing pipeline's constructor reads this one attribute."""

    image_processor = None


def build_longcat_image(name, **arguments):
    model = build_model("LongCatImageTransformer2DModel", flux.CONFIG | {"in_channels": 64})
    components = {"transformer": model, "vae": build_image_vae(16), "text_processor": Processor()}
    case = build_flow_case(name, components, {}, arguments)
    # `encode_prompt` requires a prompt even if it receives embeddings.
    case.pipe._encode_prompt = lambda prompts, image=None: make_noise(len(prompts), 5, 12, seed=len(prompts[0]))
    return case


def build_text_to_image():
    return build_longcat_image(
        "LongCatImagePipeline", prompt=["a", "b"], negative_prompt=["no"] * 2, enable_prompt_rewrite=False
    )


def build_edit():
    case = build_longcat_image("LongCatImageEditPipeline", prompt="a", image=make_image().resize((32, 32)))
    return replace_vae_with_pooling(case, 128, 16)


MODES = make_cfg_modes(-3.5)
EXTRA_MODES = {"not renormalized": Mode({"enable_cfg_renorm": False}, ("c", "u"), -3.5)}
ENTRIES = {
    "LongCatImagePipeline": Entry(build_text_to_image, flux.BLOCKS, MODES | EXTRA_MODES),
    "LongCatImageEditPipeline": Entry(build_edit, flux.BLOCKS, MODES),
}
