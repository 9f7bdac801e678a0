"""Ideogram 4. A second model predicts uncond. The cond prediction has text tokens before the image tokens."""

import diffusers
import torch

from s2fast.bench.models import build_seeded_model
from tests.census.builders import HEADS, IMAGE, build_case, build_model
from tests.census.entry import Entry, Mode
from tests.support.variants import make_noise

CONFIG = HEADS | {"in_channels": 16, "num_layers": 6, "intermediate_size": 48, "adaln_dim": 8}
CONFIG |= {"llm_features_dim": 12, "mrope_section": (4, 2, 2)}


def build_ideogram4():
    uncond_model = build_seeded_model(diffusers.Ideogram4Transformer2DModel, CONFIG, torch.float32, "cpu", seed=1)
    arguments = {"prompt": ["a red book", "a sheep"], "max_sequence_length": 5, "guidance_schedule": (7, 7, 7, 3)}
    model, scheduler = build_model("Ideogram4Transformer2DModel", CONFIG), diffusers.FlowMatchEulerDiscreteScheduler()
    case = build_case("Ideogram4Pipeline", model, arguments, scheduler, unconditional_transformer=uncond_model)

    def encode_prompt(prompt, grid_h, grid_w, max_sequence_length, device):
        ids = case.pipe._prepare_ids([len(x.split()) for x in prompt], grid_h, grid_w, max_sequence_length, device)
        return make_noise(len(prompt), max_sequence_length + grid_h * grid_w, 12), *ids

    case.pipe.encode_prompt = encode_prompt
    return case


MODES = {
    "CFG on": Mode({}, ("c", "u")),
    "constant CFG": Mode({"guidance_scale": 7.0, "guidance_schedule": None}, ("c", "u"), -6.0),
    # The loop makes the unconditional prediction even where its weight is zero.
    "CFG off": Mode({"guidance_scale": 1.0, "guidance_schedule": None}, ("c", "u")),
}
ENTRIES = {"Ideogram4Pipeline": Entry(build_ideogram4, {"layers": IMAGE}, MODES)}
