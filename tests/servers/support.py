"""The model, the settings and the expected images of the server tests."""

import json
from functools import cache

import diffusers
import torch
import transformers

import s2fast
from tests.support.saved_models import build_sd3, build_wan

PROMPT, SEED, SIZE = "fox", 7, 8
# A warm-up request has fewer steps than the list of ω.
SETTINGS = {
    "type": "s2fast settings",
    "format": 1,
    "arguments": {"num_inference_steps": 4, "guidance_scale": 3.0},
    "options": {"s2_scale": [0.5, 1.0, 0.5, 0.0], "drop_ratio": 0.2},
}
REQUEST = {"prompt": PROMPT, "seed": SEED, "size": f"{SIZE}x{SIZE}", "response_format": "b64_json"}
REQUEST_OPTIONS = [{"s2_scale": 2.0}, {"s2_seed": 5}, {"step_budget": [0, 1, 3]}, {"preset": "fast"}]


def build_text_pipeline():
    """Return a tiny SD3 with all three text encoders, since a server cannot pass None for one."""
    config = transformers.T5Config(vocab_size=27, d_model=12, d_kv=4, d_ff=4, num_layers=1, num_heads=1)
    components = {"text_encoder_3": transformers.T5EncoderModel(config), "tokenizer_3": build_wan().tokenizer}
    return diffusers.StableDiffusion3Pipeline(**build_sd3().components | components)


@cache
def load_reference_pipeline(model_path):
    pipe = diffusers.DiffusionPipeline.from_pretrained(model_path)
    pipe.set_progress_bar_config(disable=True)
    return pipe


def generate_expected(model_path, options=None, **arguments):
    """Return the images of `s2fast.compile` alone, with `options` over those of `SETTINGS`. None is stock CFG."""
    return _generate_cached(model_path, json.dumps(options), **arguments)


@cache
def _generate_cached(model_path, options_json, **arguments):
    pipe = s2fast.restore(load_reference_pipeline(model_path))
    if (options := json.loads(options_json)) is not None:
        s2fast.compile(pipe, **SETTINGS["options"] | {"s2_seed": "generator"} | options)
    defaults = {"prompt": PROMPT, "height": SIZE, "width": SIZE, "output_type": "pt", **SETTINGS["arguments"]}
    return pipe(**defaults | arguments, generator=torch.Generator().manual_seed(SEED)).images


def assert_differs(image, other_image):
    assert (image - other_image).abs().max() > 1e-3


def get_logged_runs(caplog):
    return [json.loads(record.message) for record in caplog.records if record.name == "s2fast.requests"]
