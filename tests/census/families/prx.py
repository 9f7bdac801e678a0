from functools import partial

from tests.census.builders import IMAGE, MASK, build_case, build_model, make_default_cfg_modes, make_text_arguments
from tests.census.entry import Entry

CONFIG = {"in_channels": 4, "context_in_dim": 12, "hidden_size": 32, "num_heads": 2, "depth": 6, "axes_dim": [8, 8]}


def build_prx(name, batch=1, **config):
    model = build_model("PRXTransformer2DModel", CONFIG | config)
    return build_case(name, model, make_text_arguments(MASK, batch) | {"use_resolution_binning": False})


# The batch size is 1: with CFG, the loop passes two timesteps regardless of the batch size.
build_pixel = partial(
    build_prx, "PRXPixelPipeline", in_channels=3, patch_size=8, bottleneck_size=16, resolution_embeds=True
)
ENTRIES = {
    "PRXPipeline": Entry(partial(build_prx, "PRXPipeline"), {"blocks": IMAGE}, make_default_cfg_modes(4.0, "uc")),
    "PRXPixelPipeline": Entry(build_pixel, {"blocks": IMAGE}, make_default_cfg_modes(4.0, "uc")),
}
