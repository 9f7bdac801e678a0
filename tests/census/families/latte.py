import diffusers

from tests.census.builders import HEADS, IMAGE, build_case, build_model, make_default_cfg_modes, make_text_arguments
from tests.census.entry import Entry
from tests.support.tiny import CROSS


def build_latte():
    config = HEADS | CROSS | {"in_channels": 4, "out_channels": 8, "num_layers": 6, "patch_size": 2, "sample_size": 8}
    config |= {"norm_type": "ada_norm_single", "num_embeds_ada_norm": 1000, "norm_elementwise_affine": False}
    model = build_model("LatteTransformer3DModel", config | {"activation_fn": "gelu-approximate", "video_length": 3})
    arguments = make_text_arguments(batch=2) | {"negative_prompt": None, "video_length": 3, "mask_feature": False}
    return build_case("LattePipeline", model, arguments, diffusers.DDIMScheduler(clip_sample=False))


ENTRIES = {"LattePipeline": Entry(build_latte, {"transformer_blocks": IMAGE}, make_default_cfg_modes(7.5, "uc"))}
