"""Real diffusers pipelines with small seeded weights."""

from dataclasses import dataclass
from functools import cache

import diffusers
import torch

import s2fast
from s2fast.bench import arguments as bench_arguments
from s2fast.bench import models
from tests.support.copies import copy_case

MODEL_NAMES = ["sd3", "sd3.5", "wan2.1", "wan2.2", "dit"]
ROPE, CROSS = (4, 6, 6), {"caption_channels": 12, "cross_attention_dim": 32}
TWO_LIST_CONFIG = {"num_single_layers": None, "pooled_projection_dim": 8, "guidance_embeds": True}
EXTRA_MODEL_CONFIGS = {
    "flux": TWO_LIST_CONFIG | {"joint_attention_dim": 12, "axes_dims_rope": ROPE},
    "qwen": {"out_channels": 1, "joint_attention_dim": 12, "axes_dims_rope": ROPE},
    "pixart": CROSS | {"sample_size": 8},
    "sana": CROSS | {"out_channels": 4, "num_cross_attention_heads": 4, "cross_attention_head_dim": 8},
    "cogvideox": {"out_channels": 4, "text_embed_dim": 12, "time_embed_dim": 8, "max_text_seq_length": 5}
    | {"sample_height": 4, "sample_width": 6, "sample_frames": 9},
    "hunyuan": TWO_LIST_CONFIG
    | {"out_channels": 4, "text_embed_dim": 12, "rope_axes_dim": ROPE, "num_refiner_layers": 1},
    "ltx": CROSS | {"out_channels": 4},
}


@dataclass
class PipelineCase:
    """A pipeline and its call arguments. Each call starts from the same noise, and returns the first output."""

    pipe: object
    arguments: dict

    def make_seeded_arguments(self, overrides):
        return {**self.arguments, "generator": torch.Generator().manual_seed(3), **overrides}

    def __call__(self, **overrides):
        return self.pipe(**self.make_seeded_arguments(overrides))[0]

    def compile(self, **options):
        s2fast.compile(self.pipe, **options)
        return self

    @property
    def run(self):
        return s2fast.last_run(self.pipe)

    @property
    def model(self):
        return self.pipe.transformer


def make_case(name, device="cpu", dtype=torch.float32, depth=10, batch=1, size=(32, 48), steps=4, **config):
    """Return a new `PipelineCase`. On a CPU it is a copy of a cached template, which is faster than a rebuild."""
    if device != "cpu":
        case = _build_case(name, device, dtype, depth, batch, size, **config)
    else:
        case = copy_case(_get_template_case(name, device, dtype, depth, batch, tuple(size), **config))
    case.arguments["num_inference_steps"] = steps
    return case


def _build_case(name, device, dtype, depth, batch, size, **config):
    config = {"num_layers": depth, "num_attention_heads": 2, "attention_head_dim": 16, "in_channels": 4} | config
    if name.startswith("sd3"):
        if name == "sd3.5":
            config |= {"qk_norm": "rms_norm", "dual_attention_layers": (0, 1, 2, 3)}
        config = {"out_channels": 4, "joint_attention_dim": 12, "pooled_projection_dim": 8} | config
        pipe = models.build_sd3(dtype, "cpu", **config).to(device)
        arguments = bench_arguments.make_sd3_arguments(pipe, batch, *size, token_count=5)
    elif name.startswith("wan"):
        config = {"out_channels": 4, "text_dim": 12, "freq_dim": 16, "ffn_dim": 48, "rope_max_seq_len": 64} | config
        pipe = models.build_wan(dtype, "cpu", **config).to(device)
        arguments = bench_arguments.make_wan_arguments(pipe, batch, *size, frames=5, token_count=5)
        if name == "wan2.2":
            low_noise_model = models.build_seeded_model(
                diffusers.WanTransformer3DModel, config, dtype, "cpu", seed=1
            ).to(device)
            pipe = diffusers.WanPipeline(**pipe.components | {"transformer_2": low_noise_model}, boundary_ratio=0.8)
            arguments["guidance_scale_2"] = 3.0
    elif name in EXTRA_MODEL_CONFIGS:
        config = EXTRA_MODEL_CONFIGS[name] | config
        if "num_single_layers" in config:
            config |= {"num_layers": depth // 2, "num_single_layers": depth - depth // 2}
        pipe = getattr(models, f"build_{name}")(dtype, "cpu", **config).to(device)
        scale, frames = 4 if name in ("sana", "ltx") else 1, {"cogvideox": 5, "hunyuan": 5, "ltx": 9}.get(name)
        make_arguments = getattr(bench_arguments, f"make_{name}_arguments")
        arguments = make_arguments(pipe, batch, size[0] * scale, size[1] * scale, frames, token_count=5)
    else:
        pipe = models.build_dit(dtype, "cpu", sample_size=size[0] // 8, **config).to(device)
        arguments = bench_arguments.make_dit_arguments(pipe, batch)
    pipe.set_progress_bar_config(disable=True)
    return PipelineCase(pipe, arguments)


_get_template_case = cache(_build_case)


def add_lora(case, name="style"):
    """Add a seeded PEFT LoRA to the attention and feed-forward layers. It is strong enough to change the result."""
    from peft import LoraConfig

    with torch.random.fork_rng([]):
        torch.manual_seed(len(name))
        config = LoraConfig(r=2, target_modules=["to_q", "to_v", "net.0.proj"], init_lora_weights=False)
        case.model.add_adapter(config, adapter_name=name)
