"""A tiny transformer with inputs for each fused model and variant, and helpers that run it stock or fused.

Each `build_*` factory returns `(model, inputs)`, where `inputs` are the keyword arguments of the model's forward.
"""

from contextlib import ExitStack
from functools import partial

import diffusers
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

import s2fast
from s2fast.blocks.optimizer import BlockOptimizer, get_call_context
from s2fast.options import Options
from s2fast.utils.intercept import override_forwards
from s2fast.utils.module_inspection import get_parameter_names
from tests.support.blocks import randomize_norms

BASE_CONFIG = {"num_attention_heads": 2, "attention_head_dim": 16, "num_layers": 2}
FLUX_CONFIG = BASE_CONFIG | {
    "in_channels": 4,
    "num_single_layers": 2,
    "joint_attention_dim": 8,
    "axes_dims_rope": (4, 6, 6),
}
WAN_CONFIG = BASE_CONFIG | {"in_channels": 4, "out_channels": 4, "text_dim": 8, "freq_dim": 8, "ffn_dim": 48}
TEXT_LENGTH, IMAGE_LENGTH = 27, 30  # both above SELF_CHECK_TOKEN_COUNT
PADDING_MASK = torch.arange(TEXT_LENGTH) < torch.tensor([[TEXT_LENGTH], [2]])


def make_flux_inputs(axis_count=3, **overrides):
    return {
        "hidden_states": torch.randn(2, IMAGE_LENGTH, 4),
        "encoder_hidden_states": torch.randn(2, TEXT_LENGTH, 8),
        "timestep": torch.rand(2),
        "img_ids": torch.randint(9, (IMAGE_LENGTH, axis_count)),
        "txt_ids": torch.randint(9, (TEXT_LENGTH, axis_count)),
    } | overrides


def make_wan_inputs(**overrides):
    latents, text = torch.randn(2, 4, 2, 6, 10), torch.randn(2, TEXT_LENGTH, 8)
    return {"hidden_states": latents, "encoder_hidden_states": text, "timestep": torch.tensor([900, 300])} | overrides


def build_flux2(dev=False):
    model = diffusers.Flux2Transformer2DModel(**FLUX_CONFIG | {"axes_dims_rope": (4, 4, 4, 4)}, guidance_embeds=dev)
    return model, make_flux_inputs(4, guidance=torch.rand(2) if dev else None)


def build_flux2_with_reference_tokens():
    """Emulates reference tokens without a KV cache, which give FLUX.2 a modulation for each token."""
    model, inputs = build_flux2()
    for layer, token_count in (
        (model.double_stream_modulation_img, IMAGE_LENGTH),
        (model.single_stream_modulation, TEXT_LENGTH + IMAGE_LENGTH),
    ):
        layer.register_forward_hook(
            lambda _, __, out, n=token_count: out[:, None] * (torch.arange(n).to(out.device)[:, None] % 3)
        )
    return model, inputs


def build_z_image(padded=True, omni=False, **config):
    sizes = {"dim": 48, "n_heads": 3, "n_kv_heads": 3, "n_layers": 2, "n_refiner_layers": 1, "cap_feat_dim": 8}
    model = diffusers.ZImageTransformer2DModel(in_channels=4, axes_dims=[4, 6, 6], **sizes, **config)
    images = [torch.randn(4, 1, 12, 12), torch.randn(4, 1, *((4, 8) if padded else (8, 18)))]
    texts = [torch.randn(5, 8), torch.randn(40 if padded else 9, 8)]
    inputs = {"x": images, "t": torch.rand(2), "cap_feats": texts}
    if omni:
        inputs |= {"x": [[-x, x] for x in images], "cap_feats": [[x, -x] for x in texts]}
        inputs |= {"image_noise_mask": [[0, 1]] * 2, "siglip_feats": [None] * 2}
    return model, inputs


def build_chroma(dtype):
    model = diffusers.ChromaTransformer2DModel(**FLUX_CONFIG, approximator_hidden_dim=8, approximator_layers=1)
    mask = None if dtype is None else torch.cat([PADDING_MASK, torch.ones(2, IMAGE_LENGTH)], 1).to(dtype)
    return model, make_flux_inputs(attention_mask=mask)


def build_fibo():
    model = diffusers.BriaFiboTransformer2DModel(**FLUX_CONFIG, text_encoder_dim=8)
    return model, make_flux_inputs(text_encoder_layers=list(torch.randn(4, 2, TEXT_LENGTH, 8)))


def build_skyreels(forcing=False, **config):
    frame_inputs = {"timestep": torch.randint(999, (2, 2)), "enable_diffusion_forcing": True} if forcing else {}
    return diffusers.SkyReelsV2Transformer3DModel(**WAN_CONFIG, **config), make_wan_inputs(**frame_inputs)


def build_anyflow():
    timesteps = {name: torch.randint(999, (2, 2)) for name in ("timestep", "r_timestep")}
    return diffusers.AnyFlowTransformer3DModel(**WAN_CONFIG), make_wan_inputs(
        hidden_states=torch.randn(2, 2, 4, 6, 10), **timesteps
    )


def build_ltx(per_token=False, **config):
    sizes = {"in_channels": 4, "out_channels": 4, "cross_attention_dim": 32, "caption_channels": 8}
    return diffusers.LTXVideoTransformer3DModel(**BASE_CONFIG, **sizes, **config), {
        "hidden_states": torch.randn(2, IMAGE_LENGTH, 4),
        "encoder_hidden_states": torch.randn(2, TEXT_LENGTH, 8),
        "timestep": torch.randint(999, (2, IMAGE_LENGTH) if per_token else (2,)),
        "encoder_attention_mask": PADDING_MASK,
        "video_coords": torch.randint(20, (2, 3, IMAGE_LENGTH)),
    }


def build_cogvideox(rotary=True):
    sizes = {
        "in_channels": 4,
        "out_channels": 4,
        "text_embed_dim": 8,
        "time_embed_dim": 8,
        "max_text_seq_length": TEXT_LENGTH,
    }
    model = diffusers.CogVideoXTransformer3DModel(**BASE_CONFIG, **sizes, use_rotary_positional_embeddings=rotary)
    angles = torch.randn(IMAGE_LENGTH, 8).repeat_interleave(2, 1)
    rope = (angles.cos(), angles.sin()) if rotary else None
    return model, make_wan_inputs(hidden_states=torch.randn(2, 2, 4, 6, 10), image_rotary_emb=rope)


HUNYUAN_CONFIG = BASE_CONFIG | {
    "in_channels": 4,
    "out_channels": 4,
    "text_embed_dim": 8,
    "num_refiner_layers": 1,
    "rope_axes_dim": (4, 6, 6),
}


def build_hunyuan(frame_count=2, **config):
    model = diffusers.HunyuanVideoTransformer3DModel(
        **HUNYUAN_CONFIG, num_single_layers=2, pooled_projection_dim=8, **config
    )
    conditioning = {
        "pooled_projections": torch.randn(2, 8),
        "guidance": torch.rand(2),
        "encoder_attention_mask": PADDING_MASK,
    }
    return model, make_wan_inputs(hidden_states=torch.randn(2, 4, frame_count, 6, 10), **conditioning)


def build_hunyuan_v15():
    model = diffusers.HunyuanVideo15Transformer3DModel(
        **HUNYUAN_CONFIG, patch_size=2, text_embed_2_dim=8, image_embed_dim=8
    )
    return model, make_wan_inputs(
        encoder_attention_mask=PADDING_MASK,
        encoder_hidden_states_2=torch.randn(2, 3, 8),
        encoder_attention_mask_2=PADDING_MASK[:, :3],
        image_embeds=torch.randn(2, 2, 8),
        timestep=torch.rand(2),
    )


LTX2_AUDIO_CONFIG = {
    "in_channels": 4,
    "out_channels": 4,
    "num_attention_heads": 2,
    "attention_head_dim": 8,
    "cross_attention_dim": 16,
}
LTX2_3_CONFIG = dict.fromkeys(("gated_attn", "cross_attn_mod", "audio_gated_attn", "audio_cross_attn_mod"), True)
LTX2_STG_INPUTS = {"spatio_temporal_guidance_blocks": [1]}


def build_ltx2(config=(), per_token=False, **inputs):
    sizes = {"in_channels": 4, "out_channels": 4, "cross_attention_dim": 32, "caption_channels": 8}
    sizes |= {f"audio_{name}": size for name, size in LTX2_AUDIO_CONFIG.items()}
    model = diffusers.LTX2VideoTransformer3DModel(
        **BASE_CONFIG, **sizes, **{"rope_type": "split", "perturbed_attn": True} | dict(config)
    )
    return model, {
        "hidden_states": torch.randn(2, IMAGE_LENGTH, 4),
        "audio_hidden_states": torch.randn(2, 26, 4),
        "encoder_hidden_states": torch.randn(2, TEXT_LENGTH, 8),
        "audio_encoder_hidden_states": torch.randn(2, TEXT_LENGTH, 8),
        "timestep": torch.randint(999, (2, IMAGE_LENGTH) if per_token else (2,)),
        "audio_timestep": torch.randint(999, (2,)),
        "sigma": torch.randint(999, (2,)),
        "encoder_attention_mask": PADDING_MASK.flip(1),
        "audio_encoder_attention_mask": PADDING_MASK,
        "num_frames": 2,
        "height": 3,
        "width": 5,
        "audio_num_frames": 26,
    } | inputs


def build_pixart(**inputs):
    sizes = {"in_channels": 4, "cross_attention_dim": 32, "caption_channels": 8, "sample_size": 8}
    model = diffusers.PixArtTransformer2DModel(**BASE_CONFIG, **sizes)
    return model, make_wan_inputs(
        hidden_states=torch.randn(2, 4, 10, 12), encoder_attention_mask=PADDING_MASK, **inputs
    )


def build_sana(**config):
    sizes = {"in_channels": 4, "cross_attention_dim": 32, "caption_channels": 8}
    model = diffusers.SanaTransformer2DModel(
        **BASE_CONFIG, **sizes, **{"num_cross_attention_heads": 4, "cross_attention_head_dim": 8} | config
    )
    return model, make_wan_inputs(hidden_states=torch.randn(2, 4, 5, 6), encoder_attention_mask=PADDING_MASK)


def build_sd3():
    sizes = {"in_channels": 4, "joint_attention_dim": 8, "caption_projection_dim": 32, "pooled_projection_dim": 8}
    inputs = make_wan_inputs(hidden_states=torch.randn(2, 4, 10, 12), pooled_projections=torch.randn(2, 8))
    return diffusers.SD3Transformer2DModel(**BASE_CONFIG, **sizes), inputs


def build_latte():
    sizes = {"in_channels": 4, "cross_attention_dim": 32, "caption_channels": 8, "sample_size": 6, "patch_size": 2}
    config = {"norm_type": "ada_norm_single", "activation_fn": "gelu-approximate", "video_length": 2}
    return diffusers.LatteTransformer3DModel(**BASE_CONFIG, **sizes, **config), make_wan_inputs(
        hidden_states=torch.randn(2, 4, 2, 6, 6)
    )


MODEL_FACTORIES = {
    "cogvideox": build_cogvideox,
    "cogvideox-no-rope": partial(build_cogvideox, rotary=False),
    "hunyuan": build_hunyuan,
    "hunyuan-token-replace": partial(build_hunyuan, image_condition_type="token_replace"),
    "hunyuan-token-replace-one-frame": partial(build_hunyuan, 1, image_condition_type="token_replace"),
    "hunyuan1.5": build_hunyuan_v15,
    "ltx2": build_ltx2,
    "ltx2-interleaved": partial(build_ltx2, {"rope_type": "interleaved", "perturbed_attn": False}, **LTX2_STG_INPUTS),
    "ltx2-per-token": partial(build_ltx2, {"norm_elementwise_affine": True}, per_token=True),
    "ltx2-isolated": partial(build_ltx2, isolate_modalities=True),
    "ltx2-stg": partial(build_ltx2, **LTX2_STG_INPUTS),
    "ltx2-self-mask": partial(build_ltx2, video_self_attention_mask=torch.ones(2, IMAGE_LENGTH, IMAGE_LENGTH).tril()),
    "ltx2.3": partial(build_ltx2, LTX2_3_CONFIG),
    "ltx2.3-partial-stg": partial(
        build_ltx2, LTX2_3_CONFIG, per_token=True, perturbation_mask=torch.tensor([0.0, 1]), **LTX2_STG_INPUTS
    ),
    "ltx2.3-static-prompt": partial(build_ltx2, LTX2_3_CONFIG | {"use_prompt_adaln_single": False}, **LTX2_STG_INPUTS),
    "pixart": build_pixart,
    "pixart-self-mask": partial(build_pixart, attention_mask=torch.arange(IMAGE_LENGTH).expand(2, -1) % 3 > 0),
    "latte": build_latte,
    "sana": build_sana,
    "sana-qk-norm": partial(build_sana, qk_norm="rms_norm_across_heads"),
    "sd3": build_sd3,
    "wan": lambda: (diffusers.WanTransformer3DModel(**WAN_CONFIG), make_wan_inputs()),
    "flux": lambda: (
        diffusers.FluxTransformer2DModel(**FLUX_CONFIG, pooled_projection_dim=8),
        make_flux_inputs(pooled_projections=torch.randn(2, 8)),
    ),
    "flux2-klein": build_flux2,
    "flux2-dev": partial(build_flux2, dev=True),
    "flux2-per-token": build_flux2_with_reference_tokens,
    "z-image": build_z_image,
    "z-image-unpadded": partial(build_z_image, padded=False),
    "z-image-omni": partial(build_z_image, omni=True),
    "longcat": lambda: (diffusers.LongCatImageTransformer2DModel(**FLUX_CONFIG), make_flux_inputs()),
    "bria": lambda: (diffusers.BriaTransformer2DModel(**FLUX_CONFIG), make_flux_inputs()),
    "fibo": build_fibo,
    "chroma": partial(build_chroma, torch.float32),
    "chroma-boolean": partial(build_chroma, torch.bool),
    "chroma-unmasked": partial(build_chroma, None),
    "chronoedit": lambda: (diffusers.ChronoEditTransformer3DModel(**WAN_CONFIG), make_wan_inputs()),
    "skyreels": build_skyreels,
    "skyreels-forcing": partial(build_skyreels, forcing=True),
    "anyflow": build_anyflow,
    "ltx": build_ltx,
    "ltx-per-token": partial(build_ltx, per_token=True, norm_elementwise_affine=True),
}


def prepare_model(factory, device="cpu"):
    """Return the factory's model, in eval mode with random norm weights, and its inputs."""
    model, inputs = factory()
    randomize_norms(model.eval())
    return model.to(device), tree_map_only(torch.Tensor, lambda x: x.to(device), inputs)


def find_blocks(model):
    return [x for x in model.modules() if type(x).__name__.endswith(("TransformerBlock", "CogVideoXBlock"))]


def run_model(model, inputs):
    """Return all tensors in the model's output, flattened and concatenated."""
    return torch.cat([x.flatten() for x in tree_leaves(model(**inputs, return_dict=False)) if torch.is_tensor(x)])


def build_overrides(model, backend="fused", run=None, self_check_results=None, quantized_layers=None):
    """Return the forward overrides for `model`. With `backend="fused"`, a block that would run stock raises."""
    blocks = find_blocks(model)
    context = get_call_context(list(blocks[0].parameters())[-1].new_empty(0), {})
    self_check_results = {} if self_check_results is None else self_check_results
    optimizer = BlockOptimizer(Options(backend=backend), self_check_results, run or s2fast.Run(0, 0))
    return optimizer.build_overrides(model, blocks, context, quantized_layers or {})


def run_fused_model(model, inputs, **options):
    """As `run_model`, with the overrides from `build_overrides(model, **options)`."""
    with override_forwards(build_overrides(model, **options)):
        return run_model(model, inputs)


def record_model_block_calls(model, inputs):
    """Run the stock model, and return the `(args, kwargs)` of each block's last call, by block."""
    calls = {}

    def record_call(block, args, kwargs):
        calls[block] = args, kwargs

    with ExitStack() as hooks:
        for block in find_blocks(model):
            hooks.enter_context(block.register_forward_pre_hook(record_call, with_kwargs=True))
        run_model(model, inputs)
    return calls


def record_first_block_call(model, inputs):
    """Return the model's first block, and its arguments by name."""
    block = find_blocks(model)[0]
    args, kwargs = record_model_block_calls(model, inputs)[block]
    return block, dict(zip(get_parameter_names(type(block).forward), args, strict=False), **kwargs)
