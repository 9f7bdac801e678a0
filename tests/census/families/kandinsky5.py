"""Kandinsky 5. Its attention rounds queries and keys to bf16 even in fp32, which amplifies rounding differences."""

from functools import partial

import diffusers
import torch

from tests.census.builders import assemble_case, build_model, make_cfg_modes, make_embeddings
from tests.census.entry import Entry
from tests.census.families.hunyuan_video import VAE
from tests.support.tiny import ROPE
from tests.support.variants import IMAGE_VAE, build_component, make_image

MODEL = {"num_text_blocks": 1, "num_visual_blocks": 6, "model_dim": 32, "ff_dim": 48, "axes_dims": ROPE}
WIDTHS = {"in_text_dim": 12, "in_text_dim2": 8, "time_dim": 16}


def build_kandinsky5(task, batch=1, **arguments):
    is_video = task.endswith("V")
    vae = build_component("AutoencoderKLHunyuanVideo", VAE) if is_video else build_component("AutoencoderKL", IMAGE_VAE)
    components = {
        "transformer": build_model("Kandinsky5Transformer3DModel", MODEL | WIDTHS | {"visual_cond": task != "T2I"}),
        "vae": vae,
        "scheduler": diffusers.FlowMatchEulerDiscreteScheduler(shift=5.0),
    }
    prompts = make_embeddings(batch, 5, 12, name="prompt_embeds_qwen")
    prompts |= make_embeddings(batch, 8, name="prompt_embeds_clip")
    bounds = dict.fromkeys(("prompt_cu_seqlens", "negative_prompt_cu_seqlens"), 5 * torch.arange(batch + 1))
    case = assemble_case(f"Kandinsky5{task}Pipeline", components, prompts | bounds | arguments)
    if not is_video:
        case.pipe.resolutions = [(48, 32)]  # the pipeline selects the nearest of these
    return case


BLOCKS = {"visual_transformer_blocks": "visual_embed"}
VIDEO_MODES, IMAGE_MODES = make_cfg_modes(-4.0), make_cfg_modes(-2.5)
make_sensitive_entry = partial(Entry, sensitive=True)  # its attention casts to bf16
ENTRIES = {
    "Kandinsky5T2VPipeline": make_sensitive_entry(
        lambda: build_kandinsky5("T2V", batch=2, num_frames=5), BLOCKS, VIDEO_MODES
    ),
    # The pipeline matches the statistics of the first four latent frames to those of the other frames.
    "Kandinsky5I2VPipeline": make_sensitive_entry(
        lambda: build_kandinsky5("I2V", image=make_image(), num_frames=21), BLOCKS, VIDEO_MODES
    ),
    "Kandinsky5T2IPipeline": make_sensitive_entry(lambda: build_kandinsky5("T2I"), BLOCKS, IMAGE_MODES),
    "Kandinsky5I2IPipeline": make_sensitive_entry(
        lambda: build_kandinsky5("I2I", image=make_image()), BLOCKS, IMAGE_MODES
    ),
}
