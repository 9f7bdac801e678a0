import diffusers

from tests.census.builders import HEADS, IMAGE, build_case, build_model, make_text_arguments
from tests.census.entry import Entry, Mode

CONFIG = HEADS | {"in_channels": 4, "out_channels": 4, "text_dim": 12, "freq_dim": 16, "ffn_dim": 48}
CONFIG |= {"num_layers": 6, "rope_max_seq_len": 32}


def build_anyflow(name, arguments, **config):
    model = build_model(f"{name}Transformer3DModel", CONFIG | config)
    return build_case(f"{name}Pipeline", model, arguments, diffusers.FlowMapEulerDiscreteScheduler(shift=5.0))


def build_unchunked():
    return build_anyflow("AnyFlow", make_text_arguments(batch=2) | {"num_frames": 5})


def build_chunked():
    """Return a case with two chunks of four steps. A call between them caches the first chunk's keys and values."""
    return build_anyflow(
        "AnyFlowFAR", make_text_arguments() | {"num_frames": 9, "width": 64}, chunk_partition=(1, 2), full_chunk_limit=2
    )


def is_cache_fill(kwargs):
    return kwargs["kv_cache_flag"]["is_cache_step"]


# The loops batch a negative prompt whenever they receive one, even without CFG.
MODES = {"CFG on": Mode({"guidance_scale": 4.0}, ("uc",), -3.0), "CFG off": Mode({"negative_prompt_embeds": None})}
ENTRIES = {
    "AnyFlowPipeline": Entry(build_unchunked, {"blocks": IMAGE}, MODES),
    "AnyFlowFARPipeline": Entry(build_chunked, {"blocks": IMAGE}, MODES, is_cache_fill),
}
