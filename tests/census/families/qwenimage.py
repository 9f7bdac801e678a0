"""Qwen-Image. All but the layered pipeline rescale CFG's result to the norm of the conditional prediction."""

import torch

from tests.census.builders import (
    ROPE_HEADS,
    TEXT_IMAGE,
    build_flow_case,
    build_model,
    make_cfg_modes,
    make_embeddings,
    make_entries,
    make_img2img_arguments,
    make_inpaint_arguments,
    make_mask_image,
    make_ragged_masks,
    replace_vae_with_pooling,
)
from tests.census.entry import Mode
from tests.support.variants import VIDEO_VAE, build_component, make_image

CONFIG = ROPE_HEADS | {"in_channels": 16, "out_channels": 4, "num_layers": 6, "joint_attention_dim": 12}


class TextEncoder(torch.nn.Module):
    """The layered pipeline reads its text encoder's dtype, even if it receives embeddings."""

    def __init__(self):
        super().__init__()
        self.register_buffer("weight", torch.zeros(()))

    dtype = property(lambda self: self.weight.dtype)
    device = property(lambda self: self.weight.device)


def build_qwenimage(name, batch=1, config=(), control_channels=None, **arguments):
    components = {"transformer": build_model("QwenImageTransformer2DModel", CONFIG | dict(config))}
    components["vae"] = build_component("AutoencoderKLQwenImage", VIDEO_VAE)
    if control_channels is not None:
        control = {"num_layers": 2, "extra_condition_channels": control_channels}
        components["controlnet"] = build_model("QwenImageControlNetModel", CONFIG | control)
    common = (
        make_embeddings(batch, 5, 12)
        | make_ragged_masks("prompt_embeds_mask", batch)
        | {"control_image": make_image(2)}
    )
    return build_flow_case(name, components, common, arguments)


def build_edit(name, **arguments):
    is_layered = name == "QwenImageLayeredPipeline"
    # The layered pipeline accepts no size, and raises for output_type="latent".
    output_arguments = {"output_type": "pt"} if is_layered else {"height": 512, "width": 768}
    case = build_qwenimage(name, **arguments | output_arguments | {"image": make_image().resize((32, 32))})
    if is_layered:
        case.pipe.text_encoder, case.pipe.get_image_caption = TextEncoder(), lambda *_, **__: None
        # The random decoder turns a rounding error in one latent into an error as large as the effect of S².
        case.pipe.vae.decode = lambda latents, return_dict: (latents,)
        case.pipe.image_processor.postprocess = lambda image, output_type: image
    return replace_vae_with_pooling(case, 160 if is_layered else 128, 4)


MODES = make_cfg_modes(-3.0, true_cfg_scale=1.0)
PIPELINES = {
    "QwenImagePipeline": (MODES, lambda: {"batch": 2}),
    "QwenImageImg2ImgPipeline": (MODES, make_img2img_arguments),
    "QwenImageInpaintPipeline": (MODES, make_inpaint_arguments),
    "QwenImageControlNetPipeline": (MODES, lambda: {"control_channels": 0}),
    "QwenImageControlNetInpaintPipeline": (MODES, lambda: {"control_channels": 4, "control_mask": make_mask_image()}),
}
EDITS = {
    "QwenImageEditPipeline": (MODES, dict),
    "QwenImageEditInpaintPipeline": (MODES, make_inpaint_arguments),
    "QwenImageEditPlusPipeline": (MODES, lambda: {"config": {"zero_cond_t": True}}),
    "QwenImageLayeredPipeline": (
        MODES | {"renormalized": Mode({"cfg_normalize": True}, ("c", "u"), -3.0)},
        lambda: {"config": {"use_additional_t_cond": True, "use_layer3d_rope": True}},
    ),
}
BLOCKS = {"transformer_blocks": TEXT_IMAGE}
ENTRIES = make_entries(build_qwenimage, BLOCKS, PIPELINES) | make_entries(build_edit, BLOCKS, EDITS)
