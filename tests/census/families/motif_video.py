from functools import partial
from types import SimpleNamespace

import diffusers

from tests.census.builders import HEADS, IMAGE_TEXT, MASK, build_case, build_model, make_text_arguments
from tests.census.entry import Entry, Mode
from tests.support.tiny import ROPE
from tests.support.variants import VIDEO_VAE, build_component, make_image, make_noise

BLOCKS = {"transformer_blocks": IMAGE_TEXT, "single_transformer_blocks": IMAGE_TEXT}
CONFIG = HEADS | {"in_channels": 9, "out_channels": 4, "text_embed_dim": 12, "image_embed_dim": 6}
CONFIG |= {"num_layers": 3, "num_single_layers": 3, "num_decoder_layers": 1, "rope_axes_dim": ROPE}
DECODER_VALUE_SCALE = 32


def build_motif_video(name, batch=1, **arguments):
    model = build_model("MotifVideoTransformer3DModel", CONFIG | {"enable_text_cross_attention_single": True})
    # The other blocks reach the output only through the decoder's attention. Unscaled, S² is below bf16's rounding.
    model.single_transformer_blocks[-1].attn.to_v.weight.data *= DECODER_VALUE_SCALE
    components = {
        "vae": build_component("AutoencoderKLWan", VIDEO_VAE),
        "guider": diffusers.ClassifierFreeGuidance(4.0),
    }
    return build_case(name, model, make_text_arguments(MASK, batch) | {"num_frames": 5} | arguments, **components)


def build_image_to_video():
    case = build_motif_video("MotifVideoImage2VideoPipeline", image=make_image(), prompt=None)
    case.pipe.text_encoder = SimpleNamespace(vision_tower=None)
    case.pipe._get_image_embeds = lambda **arguments: make_noise(1, 3, 6)
    return case


MODES = {"CFG on": Mode({}, ("c", "u"), -3.0)}
ENTRIES = {
    "MotifVideoPipeline": Entry(partial(build_motif_video, "MotifVideoPipeline", 2), BLOCKS, MODES),
    "MotifVideoImage2VideoPipeline": Entry(build_image_to_video, BLOCKS, MODES),
}
