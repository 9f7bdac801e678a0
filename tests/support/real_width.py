"""Pipelines at real width for a GPU. In a dry run they are shrunk for a CPU."""

from dataclasses import replace

from s2fast.bench.model_configs import MODEL_CONFIGS
from tests.gpu import IS_DRY_RUN

DRY_RUN_VALUES = {"num_attention_heads": 2, "ffn_dim": 64, "height": 64, "width": 64, "frames": 5}
# The widths that `MODEL_CONFIGS` leaves at the model's defaults, and the settings that depend on them.
DRY_RUN_CONFIGS = {
    "z-image": {"dim": 128, "n_heads": 1, "n_kv_heads": 1},
    "pixart-sigma": {"num_attention_heads": 2, "cross_attention_dim": 144},
    "sana": {"num_attention_heads": 7, "num_cross_attention_heads": 2, "cross_attention_dim": 224},
    "ltx-video": {"num_attention_heads": 2, "cross_attention_dim": 128},
    "ltx-2": {
        "num_attention_heads": 1,
        "cross_attention_dim": 128,
        "audio_num_attention_heads": 1,
        "audio_cross_attention_dim": 64,
    },
}


def build_real_width_pipeline(name, device, dtype, steps, depth=None, size=()):
    """Return the pipeline of `MODEL_CONFIGS[name]`, and the arguments of a call."""
    model_config = MODEL_CONFIGS[name]
    config, size = model_config.config, {**model_config.size, **dict(size)}
    if IS_DRY_RUN:
        config, size = ({key: DRY_RUN_VALUES.get(key, x) for key, x in values.items()} for values in (config, size))
        if config:
            config |= DRY_RUN_CONFIGS.get(name, {"num_attention_heads": 2})
        steps, depth = min(steps, 3), 7 if config else None
    pipe = replace(model_config, config=config).build_pipeline(dtype, device, depth)
    pipe.set_progress_bar_config(disable=True)
    return pipe, model_config.make_arguments(pipe, 1, **size) | {"num_inference_steps": steps}
