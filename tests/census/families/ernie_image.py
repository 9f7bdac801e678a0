from tests.census.builders import build_case, build_model, make_default_cfg_modes
from tests.census.entry import Entry
from tests.support.tiny import ROPE
from tests.support.variants import make_noise


def build_ernie_image():
    config = {"hidden_size": 32, "num_attention_heads": 2, "num_layers": 6, "ffn_hidden_size": 48}
    config |= {"in_channels": 16, "out_channels": 16, "text_in_dim": 12, "rope_axes_dim": ROPE}
    lengths = {"prompt_embeds": (5, 4), "negative_prompt_embeds": (2, 3)}
    arguments = {
        name: [make_noise(tokens, 12, seed=tokens) for tokens in token_counts] for name, token_counts in lengths.items()
    }
    return build_case("ErnieImagePipeline", build_model("ErnieImageTransformer2DModel", config), arguments)


ENTRIES = {"ErnieImagePipeline": Entry(build_ernie_image, {"layers": "x"}, make_default_cfg_modes(4.0, "uc"))}
