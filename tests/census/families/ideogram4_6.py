import diffusers

from tests.census.builders import IMAGE, build_case, build_model
from tests.census.entry import Entry, Mode
from tests.census.families.ideogram4 import CONFIG
from tests.support.variants import make_noise


def build_ideogram4_6():
    model = build_model("Ideogram46Transformer2DModel", CONFIG | {"ref_in_channels": 64})
    arguments, scheduler = {"prompt": ["a red book", "a sheep"]}, diffusers.FlowMatchEulerDiscreteScheduler()
    case = build_case("Ideogram46Pipeline", model, arguments, scheduler, min_image_side=32)

    def encode_prompt(prompt, reference_images, grid_h, grid_w, max_sequence_length, device):
        lengths = [2 + len(x.split()) for x in prompt]
        ids = case.pipe._prepare_ids(lengths, reference_images, grid_h, grid_w, max(lengths), device)
        return make_noise(len(prompt), max(lengths), 12, seed=len(prompt[0])), None, *ids, max(lengths)

    case.pipe.encode_prompt = encode_prompt
    return case


MODES = {"CFG on": Mode({"guidance_scale": 4.0}, ("c", "u"), -3.0), "CFG off": Mode()}
ENTRIES = {"Ideogram46Pipeline": Entry(build_ideogram4_6, {"layers": IMAGE}, MODES)}
