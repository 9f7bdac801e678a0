"""Qwen-Image 2.1. Its first step fills a KV cache for text and reference tokens, which later steps omit."""

import torch

from tests.census.builders import ROPE_HEADS, build_flow_case, build_model, make_ragged_masks, replace_vae_with_pooling
from tests.census.entry import Entry, Mode
from tests.census.families.flux import TRUE_CFG
from tests.support.variants import make_image, make_noise


class Processor:
    """The processor and tokenizer methods that the pipeline's constructor calls."""

    def __init__(self):
        self.tokenizer = self

    def apply_chat_template(self, *args, **kwargs):
        return [[0]]

    def encode(self, *args, **kwargs):
        return [0]


def encode_prompts(prompts, images, device):
    """Return the embeddings, their mask, and the slots for image tokens. One slot holds a reference's four tokens."""
    is_negative = prompts[0] == "negative"
    slots = torch.zeros(len(prompts), 5, dtype=torch.bool)
    slots[:, 1] = images is not None
    mask = make_ragged_masks("mask", len(prompts))["negative_mask" if is_negative else "mask"]
    return make_noise(len(prompts), 5, 12, seed=1 + is_negative), mask, slots


def build_qwenimage21():
    config = ROPE_HEADS | {"in_channels": 8, "out_channels": 8, "num_layers": 6, "context_in_dim": 12}
    components = {"transformer": build_model("QwenImage21Transformer2DModel", config), "processor": Processor()}
    arguments = {"prompt": ["a", "b"], "negative_prompt": ["negative"] * 2, "height": 64, "width": 96}
    arguments |= {"image": make_image().resize((32, 32)), "output_resolution": 32}
    case = build_flow_case("QwenImage21Pipeline", components, {}, arguments)
    case.pipe._get_qwen_prompt_embeds = encode_prompts  # the pipeline rejects embeddings together with an image
    return replace_vae_with_pooling(case, 16, 8)


MODES = TRUE_CFG | {
    "no KV cache": Mode({"true_cfg_scale": 3.0, "use_kv_cache": False}, ("c", "u"), -2.0),
    "no reference": Mode({"image": None}),
}
ENTRIES = {"QwenImage21Pipeline": Entry(build_qwenimage21, {"transformer_blocks": "hidden_states"}, MODES)}
