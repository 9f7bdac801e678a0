"""Small models in a real ComfyUI. `S2FAST_COMFYUI` is the path of its checkout."""

import os
import sys
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import pytest
import torch

from s2fast.comfyui import NODE_CLASS_MAPPINGS
from s2fast.guidance.mask_pool import build_mask_pool
from s2fast.options import Options
from tests.support.variants import make_noise

if not os.environ.get("S2FAST_COMFYUI"):
    pytest.skip("needs S2FAST_COMFYUI", allow_module_level=True)
sys.path.append(os.environ["S2FAST_COMFYUI"])
pytest.importorskip("comfy.cli_args").args.cpu = True

import comfy.model_patcher  # noqa: E402
import comfy.nested_tensor  # noqa: E402
import comfy.samplers  # noqa: E402
import comfy.supported_models  # noqa: E402

SIGMAS = torch.tensor([1.0, 0.9, 0.75, 0.6, 0.4, 0.2, 0.0])
SD3 = {"in_channels": 16, "patch_size": 2, "out_channels": 16, "input_size": None, "adm_in_channels": 8, "depth": 1}
SD3 |= {"num_blocks": 10, "pos_embed_max_size": 32, "num_patches": 1024, "pos_embed_scaling_factor": None}
SD3 |= {"context_embedder_config": {"target": "torch.nn.Linear", "params": {"in_features": 12, "out_features": 64}}}
WAN = {
    "image_model": "wan2.1",
    "model_type": "t2v",
    "dim": 32,
    "ffn_dim": 48,
    "num_heads": 2,
    "num_layers": 10,
    "text_dim": 12,
}
FLUX = {
    "image_model": "flux",
    "in_channels": 16,
    "out_channels": 16,
    "vec_in_dim": 8,
    "context_in_dim": 12,
    "patch_size": 2,
}
FLUX |= {
    "hidden_size": 32,
    "mlp_ratio": 2.0,
    "num_heads": 2,
    "depth": 5,
    "depth_single_blocks": 5,
    "axes_dim": [4, 6, 6],
}
FLUX |= {"theta": 10000, "qkv_bias": True, "guidance_embed": True, "txt_ids_dims": []}
FLUX2 = FLUX | {"image_model": "flux2", "in_channels": 128, "out_channels": 128, "patch_size": 1, "vec_in_dim": None}
FLUX2 |= {"axes_dim": [4] * 4, "txt_ids_dims": [3], "global_modulation": True, "mlp_silu_act": True, "ops_bias": False}
CHROMA = {key: x for key, x in FLUX.items() if key != "guidance_embed"} | {"image_model": "chroma", "in_channels": 64}
CHROMA |= {"out_channels": 64, "in_dim": 64, "out_dim": 32, "hidden_dim": 32, "n_layers": 2}
HUNYUAN = {key: x for key, x in FLUX.items() if key != "txt_ids_dims"} | {"image_model": "hunyuan_video"}
HUNYUAN |= {"patch_size": [1, 2, 2], "vision_in_dim": None}
HUNYUAN |= dict.fromkeys(("byt5", "meanflow", "meanflow_sum", "use_cond_type_embedding"), False)
HEADS = {"num_layers": 10, "attention_head_dim": 16, "num_attention_heads": 2}
QWEN = HEADS | {"axes_dims_rope": (4, 6, 6)}
Z_IMAGE = {"image_model": "lumina2", "in_channels": 16, "dim": 256, "n_layers": 10, "n_heads": 16, "cap_feat_dim": 12}
Z_IMAGE |= {"axes_dims": [4, 6, 6], "multiple_of": 8, "qk_norm": True, "z_image_modulation": True}
Z_IMAGE |= {"pad_tokens_multiple": 4, "ffn_dim_multiplier": 0.25}
LTX = HEADS | {"cross_attention_dim": 32, "caption_channels": 12}
LTX_AUDIO = {"audio_cross_attention_dim": 16, "audio_attention_head_dim": 8, "audio_num_attention_heads": 2}
LTX_AUDIO |= {"caption_channels": 6, "connector_attention_head_dim": 8, "connector_num_attention_heads": 2}
HUNYUAN_DIT = {"image_model": "hydit", "hidden_size": 32, "depth": 10, "num_heads": 2, "text_states_dim": 12}
HUNYUAN_DIT |= {"text_states_dim_t5": 16, "text_len": 5, "text_len_t5": 4}
KREA = {"image_model": "krea2", "features": 64, "txtdim": 12, "txtlayers": 1, "txtheads": 1, "txtkvheads": 1}
KREA |= {"heads": 2, "kvheads": 2, "layers": 10}
FLUX_LISTS = "double_blocks", "single_blocks"
IMAGE, VIDEO = (16, 8, 8), (16, 3, 8, 8)


class Family(NamedTuple):
    """`streams` are the arguments that a dropped block returns, if it has several outputs."""

    config: dict
    block_lists: tuple[str, ...]
    latent_shape: tuple[int, ...]
    streams: tuple[int | str, ...] = ()


# By their names in `comfy.supported_models`. Each has 10 blocks.
FAMILIES = {
    "SD3": Family(SD3, ("joint_blocks",), IMAGE, (0, 1)),
    "WAN21_T2V": Family(WAN, ("blocks",), VIDEO),
    "WAN21_Vace": Family(WAN | {"model_type": "vace", "vace_layers": 2, "vace_in_dim": 96}, ("blocks",), VIDEO),
    "WAN21_CausalAR_T2V": Family(WAN, ("blocks",), VIDEO),
    "WAN_Animate2": Family(WAN | {"model_type": "animate2"}, ("blocks",), VIDEO),
    "Flux": Family(FLUX, FLUX_LISTS, IMAGE, ("img", "txt")),
    "Flux2": Family(FLUX2, FLUX_LISTS, (128, 4, 4), ("img", "txt")),
    "Chroma": Family(CHROMA, FLUX_LISTS, IMAGE, ("img", "txt")),
    "QwenImage": Family(
        QWEN | {"image_model": "qwen_image", "joint_attention_dim": 12},
        ("transformer_blocks",),
        (16, 1, 8, 8),
        ("encoder_hidden_states", "hidden_states"),
    ),
    "QwenImage21": Family(
        QWEN | {"image_model": "qwen_image21", "context_in_dim": 12}, ("transformer_blocks",), (64, 4, 4)
    ),
    "ZImage": Family(Z_IMAGE, ("layers",), IMAGE),
    "LTXV": Family(LTX | {"image_model": "ltxv"}, ("transformer_blocks",), (128, 2, 3, 3)),
    "LTXAV": Family(LTX | LTX_AUDIO | {"image_model": "ltxav"}, ("transformer_blocks",), (128, 2, 3, 3)),
    "HunyuanVideo": Family(HUNYUAN, FLUX_LISTS, VIDEO, ("img", "txt")),
    "HunyuanDiT": Family(HUNYUAN_DIT, ("blocks",), (4, 8, 8)),
    "Krea2": Family(KREA, ("blocks",), (16, 1, 8, 8)),
}


def load_model(name, **config_overrides):
    """Return a `ModelPatcher` for `FAMILIES[name]` with seeded weights."""
    config = getattr(comfy.supported_models, name)(FAMILIES[name].config | config_overrides)
    config.set_inference_dtype(torch.float32, None)
    model, cpu = config.get_model({}), torch.device("cpu")
    seed_weights(model.diffusion_model)
    return comfy.model_patcher.ModelPatcher(model, cpu, cpu)


def seed_weights(module):
    for i, x in enumerate(module.state_dict().values()):
        x.copy_(make_noise(*x.shape, seed=i) * (0.5 / x[0].numel() ** 0.5 if x.ndim > 1 else 0.3))
    return module


def get_family_name(model):
    return type(model.model.model_config).__name__


def make_conditioning(seed, tokens=5, **extra):
    return [[make_noise(1, tokens, 12, seed=seed), {"pooled_output": make_noise(1, 8, seed=seed), **extra}]]


def run_sampler(model, positive=None, cfg=4.0, sampler="euler", size=None, batch=2, seed=0, sigmas=SIGMAS, **extra):
    """Return the latents. `extra` are arguments of `make_conditioning`. The noise does not depend on `seed`."""
    name = get_family_name(model)
    if name == "HunyuanDiT":
        extra |= {"conditioning_mt5xl": make_noise(1, 4, 16), "attention_mask_mt5xl": torch.ones(1, 4)}
    if name in ("HunyuanDiT", "LTXV"):
        extra |= {"attention_mask": torch.ones(1, 5, dtype=torch.long)}
    guider = comfy.samplers.CFGGuider(model)
    guider.set_conds(positive or make_conditioning(1, **extra), make_conditioning(2, **extra))
    guider.set_cfg(cfg)
    shape = FAMILIES[name].latent_shape
    noise = make_noise(batch, *shape[:-2], *((size, size) if size else shape[-2:]))
    if name == "LTXAV":
        noise = comfy.nested_tensor.NestedTensor([noise, make_noise(batch, 8, 5, 16)])
    with torch.inference_mode():
        result = guider.sample(noise, noise * 0, comfy.samplers.sampler_object(sampler), sigmas, None, None, True, seed)
    return torch.cat([x.flatten() for x in result.unbind()]) if result.is_nested else result


@contextmanager
def count_block_rows(model):
    """Yield a list with the number of samples on which each block has run."""
    blocks = get_blocks(model)
    row_counts = [0] * len(blocks)

    def count_rows(index, block, args, output):
        row_counts[index] += len(output if torch.is_tensor(output) else output[-1])

    with ExitStack() as stack:
        for index, block in enumerate(blocks):
            stack.enter_context(block.register_forward_hook(partial(count_rows, index)))
        yield row_counts


def apply_s2_node(model, scale=1.0, ratio=0.2, s2_seed=3, interval=(0.1, 0.9), **optional):
    """Return `model` as the S2FastGuidance node patches it."""
    return NODE_CLASS_MAPPINGS["S2FastGuidance"]().patch(model, scale, ratio, *interval, s2_seed, **optional)[0]


def get_block_lists(model):
    return [getattr(model.model.diffusion_model, name) for name in FAMILIES[get_family_name(model)].block_lists]


def get_blocks(model):
    return [block for block_list in get_block_lists(model) for block in block_list]


def apply_reference_s2(model, recompute_cond=True, ratio=0.2, scales=None, **options):
    """Return a clone of `model` that computes S² with complete passes, in which dropped blocks return their inputs."""
    blocks, family = get_blocks(model), FAMILIES[get_family_name(model)]
    method_name = "forward_gen" if get_family_name(model) == "WAN_Animate2" else "forward"
    list_lengths = list(map(len, get_block_lists(model)))
    mask_iterator = build_mask_pool(list_lengths, Options(drop_ratio=ratio, **options)).draw_masks(3)
    max_sigma, min_sigma = map(model.model.model_sampling.percent_to_sigma, (0.1, 0.9))
    scales = scales or [int(min_sigma <= (a + b) / 2 <= max_sigma) for a, b in pairwise(SIGMAS)]
    step_masks = [next(mask_iterator) if scale else () for scale in scales]

    def return_inputs(index, *args, **kwargs):
        arguments = dict(enumerate(args)) | kwargs
        if family.streams and index < list_lengths[0]:
            return tuple(arguments[key].clone() for key in family.streams)
        return args[0].clone() if torch.is_tensor(args[0]) else args[0]

    def apply_correction(args):
        def predict_cond():
            return comfy.samplers.calc_cond_batch(
                args["model"], [args["cond"]], args["input"], args["sigma"], args["model_options"]
            )[0]

        result = args["denoised"]
        for mask in step_masks[step := int((SIGMAS[:-1] - args["sigma"][0]).abs().argmin())]:
            with ExitStack() as stack:
                for i in mask:
                    setattr(blocks[i], method_name, partial(return_inputs, i))
                    stack.callback(vars(blocks[i]).pop, method_name)
                sub = predict_cond()
            result = result - scales[step] * (sub - (predict_cond() if recompute_cond else args["cond_denoised"]))
        return result

    model = model.clone()
    model.set_model_sampler_post_cfg_function(apply_correction)
    model.set_model_patch_replace(None, "dit", "unused", 0)  # disables Qwen-Image 2.1's cache of text keys
    return model
