"""The models that `s2fast bench` accepts by name."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any

import torch

from s2fast.bench import arguments, models
from s2fast.demo import model as demo
from s2fast.pipelines.components import Pipeline

SQUARE = {"height": 1024, "width": 1024}
KLEIN_4B = {
    "num_layers": 5,
    "num_single_layers": 20,
    "num_attention_heads": 24,
    "joint_attention_dim": 7680,
    "guidance_embeds": False,
}


@dataclass(frozen=True)
class ModelConfig:
    """A model at its published size.

    Attributes:
        build: Returns the pipeline for `(dtype, device, **config)`.
        config: The transformer's settings that differ from its class defaults. Empty for the bundled model.
        make_arguments: Returns the call arguments for `(pipe, batch_size, **size)`.
        size: The default height, width and frame count.
        step_count: The number of steps with which the model is usually sampled.
    """

    build: Callable[..., Pipeline]
    config: Mapping[str, Any]
    make_arguments: arguments.ArgumentFactory
    size: Mapping[str, int]
    step_count: int

    def build_pipeline(self, dtype: torch.dtype, device: str, depth: int | None = None) -> Pipeline:
        config = dict(self.config)
        if depth:  # a model with two block lists gets half of the depth in each
            single_stream = {"num_single_layers": depth // 2} if "num_single_layers" in config else {}
            config |= single_stream | {
                "n_layers" if "n_layers" in config else "num_layers": depth - sum(single_stream.values())
            }
        return self.build(dtype, device, **config)


def _make_video_size(height: int, width: int, frames: int) -> dict[str, int]:
    return {"height": height, "width": width, "frames": frames}


def _make_sd3_config(depth: int, **extra: Any) -> ModelConfig:
    config = {"num_layers": depth, "num_attention_heads": depth, "attention_head_dim": 64, "pos_embed_max_size": 192}
    return ModelConfig(models.build_sd3, config | extra, arguments.make_sd3_arguments, SQUARE, 28)


def _make_wan_config(depth: int, head_count: int, ffn_dim: int) -> ModelConfig:
    config = {"num_layers": depth, "num_attention_heads": head_count, "attention_head_dim": 128, "ffn_dim": ffn_dim}
    return ModelConfig(models.build_wan, config, arguments.make_wan_arguments, _make_video_size(480, 832, 81), 50)


def _load_demo(dtype: torch.dtype, device: str) -> Pipeline:
    return demo.load_pipeline(dtype=dtype).to(device)


def _make_demo_arguments(pipe: Pipeline, batch_size: int) -> dict[str, Any]:
    labels = [i % len(demo.CLASSES) for i in range(batch_size)]
    return demo.call_arguments(labels, pipe.device, pipe.dtype) | {"guidance_scale": 1.5}


MODEL_CONFIGS = MappingProxyType(
    {
        "sd3-medium": _make_sd3_config(24),
        "sd3.5-medium": _make_sd3_config(24, qk_norm="rms_norm", dual_attention_layers=tuple(range(13))),
        "sd3.5-large": _make_sd3_config(38, qk_norm="rms_norm"),
        "wan-1.3b": _make_wan_config(30, 12, 8960),
        "wan-14b": _make_wan_config(40, 40, 13824),
        "dit-xl": ModelConfig(models.build_dit, {"num_layers": 28}, arguments.make_dit_arguments, {}, 50),
        "flux": ModelConfig(
            models.build_flux,
            {"num_single_layers": 38, "guidance_embeds": True},
            arguments.make_flux_arguments,
            SQUARE,
            28,
        ),
        "flux2": ModelConfig(models.build_flux2, {"num_single_layers": 48}, arguments.make_flux2_arguments, SQUARE, 50),
        "flux2-klein-4b": ModelConfig(models.build_klein, KLEIN_4B, arguments.make_flux2_arguments, SQUARE, 50),
        "z-image": ModelConfig(models.build_z_image, {"n_layers": 30}, arguments.make_z_image_arguments, SQUARE, 50),
        "qwen-image": ModelConfig(models.build_qwen, {"num_layers": 60}, arguments.make_qwen_arguments, SQUARE, 50),
        "pixart-sigma": ModelConfig(
            models.build_pixart,
            {"caption_channels": 4096, "use_additional_conditions": False},
            arguments.make_pixart_arguments,
            SQUARE,
            20,
        ),
        "sana": ModelConfig(models.build_sana, {"num_layers": 20}, arguments.make_sana_arguments, SQUARE, 20),
        "cogvideox-2b": ModelConfig(
            models.build_cogvideox,
            {"num_layers": 30},
            arguments.make_cogvideox_arguments,
            _make_video_size(480, 720, 49),
            50,
        ),
        "hunyuan-video": ModelConfig(
            models.build_hunyuan,
            {"num_single_layers": 40},
            arguments.make_hunyuan_arguments,
            _make_video_size(720, 1280, 129),
            50,
        ),
        "ltx-video": ModelConfig(
            models.build_ltx, {"num_layers": 28}, arguments.make_ltx_arguments, _make_video_size(512, 704, 161), 50
        ),
        "ltx-2": ModelConfig(
            models.build_ltx2, {"num_layers": 48}, arguments.make_ltx2_arguments, _make_video_size(512, 768, 121), 30
        ),
        "demo": ModelConfig(_load_demo, {}, _make_demo_arguments, {}, 28),
    }
)
