import numpy as np

from tests.census.builders import MASK, build_case, build_model, make_default_cfg_modes, make_text_arguments
from tests.census.entry import Entry
from tests.support.variants import make_image, make_noise


def build_sana_wm():
    config = {"in_channels": 8, "num_layers": 6, "hidden_size": 32, "num_attention_heads": 2, "linear_head_dim": 16}
    poses = np.tile(np.eye(4), (9, 1, 1))
    poses[:, 2, 3] = np.linspace(0, 1, 9)
    arguments = make_text_arguments(MASK, shape=(1, 5, 12)) | {
        "image": make_image(),
        "prompt": None,
        "height": 64,
        "width": 96,
    }
    arguments |= {"c2w": poses, "intrinsics": [40.0, 40.0, 24.0, 16.0], "num_frames": 9}
    case = build_case(
        "SanaWMPipeline", build_model("SanaWMTransformer3DModel", config | {"caption_channels": 12}), arguments
    )
    case.pipe._encode_first_frame = lambda pixels, device, dtype: make_noise(1, 8, 1, 2, 3)
    return case


# The model casts to bf16 internally.
ENTRIES = {"SanaWMPipeline": Entry(build_sana_wm, {"blocks": "x"}, make_default_cfg_modes(5.0, "uc"), sensitive=True)}
