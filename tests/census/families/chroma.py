"""Chroma."""

from tests.census.builders import (
    build_flow_case,
    build_image_vae,
    build_model,
    make_cfg_modes,
    make_embeddings,
    make_entries,
    make_img2img_arguments,
    make_inpaint_arguments,
    make_ragged_masks,
)
from tests.census.families import flux


def build_chroma(name, batch=1, **arguments):
    approximator = {"approximator_num_channels": 16, "approximator_hidden_dim": 16, "approximator_layers": 1}
    components = {"transformer": build_model("ChromaTransformer2DModel", flux.CONFIG | approximator)}
    components["transformer"].register_to_config(guidance_embeds=False)  # the inpainting pipeline reads it
    masks = {key: x.float() for key, x in make_ragged_masks("prompt_attention_mask", batch).items()}
    common = make_embeddings(batch, 5, 12) | masks
    return build_flow_case(name, components | {"vae": build_image_vae()}, common, arguments)


PIPELINES = {
    "ChromaPipeline": (make_cfg_modes(-4.0), lambda: {"batch": 2}),
    "ChromaImg2ImgPipeline": (make_cfg_modes(-4.0), make_img2img_arguments),
    "ChromaInpaintPipeline": (make_cfg_modes(-6.0), make_inpaint_arguments),
}
ENTRIES = make_entries(build_chroma, flux.CONCATENATED_BLOCKS, PIPELINES)
