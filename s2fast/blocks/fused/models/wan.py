"""Wan's block: self-attention with RoPE, cross-attention to the text and an optional image, and a feed-forward.

Wan-Animate and ChronoEdit have copies of it. VACE's block adds an input and an output projection. SkyReels-V2 and
AnyFlow pass its arguments in other layouts.
"""

from typing import Any

import torch
from torch import Tensor, nn

from s2fast.blocks.fused.block_ops import BlockOps, ProjectionInput
from s2fast.blocks.fused.modulation import Modulation
from s2fast.blocks.fused.module_classes import (
    ANY_MODULE,
    FEED_FORWARD,
    PROJECTIONS,
    prefix_paths,
    remove_fused_projections,
)
from s2fast.blocks.fused.rope import Rope, unpack_complex_rope
from s2fast.blocks.fused.spec import BATCH_AXES, TEXT_TOKEN_AXES, TOKEN_AXES, ExportSignature, FusedBlockSpec
from s2fast.blocks.self_check import SELF_CHECK_TOKEN_COUNT
from s2fast.blocks.types import BlockArguments, UntypedModule
from s2fast.layers.gpu_quantized_linear import Activation

TEXT_TOKEN_COUNT = 512  # in image-to-video models, the context is the image's tokens and then this many text tokens


def forward(
    ops: BlockOps,
    block: UntypedModule,
    hidden_states: Tensor,
    encoder_hidden_states: Tensor,
    temb: Tensor,
    rotary_emb: Rope,
) -> Tensor:
    """hidden_states: (B, T, D). temb: (B, 6, D), or (B, T, 6, D) for each token. rotary_emb: 2 × (1, T, 1, d)."""
    x = hidden_states
    modulation = Modulation(temb if temb.ndim == 4 else temb[:, None], block.scale_shift_table[0])
    cos, sin = (table[0, :, 0].float() for table in rotary_emb)

    normed = modulation.apply_norm(x, block.norm1, shift=0, scale=1, out_format=ops.get_attention_format(block.attn1))
    update = ops.apply_attention(block.attn1, normed, normed, (cos, sin))
    query_format = ops.get_input_format(block.attn2.to_q)
    if isinstance(block.norm2, nn.Identity):
        x, normed = modulation.add_for_projection(x, update, gate=2, out_format=query_format)
    else:
        x, normed = modulation.add_norm(x, update, block.norm2, gate=2, out_format=query_format)
    del update
    update = _apply_cross_attention(ops, block.attn2, normed, encoder_hidden_states)
    x, normed = modulation.add_norm(
        x, update, block.norm3, shift=3, scale=4, out_format=ops.get_feed_forward_format(block.ffn)
    )
    del update
    return modulation.add_residual(x, ops.apply_feed_forward(block.ffn, normed), gate=5)


def _apply_cross_attention(ops: BlockOps, attn: UntypedModule, x: Activation, context: Tensor) -> Tensor:
    """Return `attn(x, context)`. An image-to-video layer sums separate attentions to the text and to the image."""
    if "add_k_proj" not in attn._modules:
        return ops.apply_attention(attn, x, context)
    image_length = context.shape[1] - TEXT_TOKEN_COUNT
    image, text = context[:, :image_length], context[:, image_length:]
    q = ops.project_heads(attn.heads, ProjectionInput(x, attn.to_q, attn.norm_q))

    def attend_to(tokens: Tensor, key_norm: UntypedModule, *layer_names: str) -> Tensor:
        to_k, to_v = ops.get_projections(attn, *layer_names)
        k = ops.project_heads(attn.heads, ProjectionInput(tokens, to_k, key_norm))
        v = ops.project_heads(attn.heads, ProjectionInput(tokens, to_v))
        return ops.run_attention_kernel(q, k, v).flatten(2)

    attended = attend_to(text, attn.norm_k, "to_kv", "to_k", "to_v")
    if image.shape[1]:
        attended += attend_to(image, attn.norm_added_k, "to_added_kv", "add_k_proj", "add_v_proj")
    return ops.apply_linear(attn.to_out[0], attended)


def vace_forward(
    ops: BlockOps,
    block: UntypedModule,
    hidden_states: Tensor,
    encoder_hidden_states: Tensor,
    control_hidden_states: Tensor,
    temb: Tensor,
    rotary_emb: Rope,
) -> tuple[Tensor | None, Tensor]:
    """Return the hint that is added to a main block's output, and the control stream."""
    x = control_hidden_states
    if block.proj_in is not None:
        x = ops.apply_linear(block.proj_in, x) + hidden_states
    x = forward(ops, block, x, encoder_hidden_states, temb, rotary_emb)
    hint = None if block.proj_out is None else ops.apply_linear(block.proj_out, x)
    return hint, x


def skyreels_forward(
    ops: BlockOps,
    block: UntypedModule,
    hidden_states: Tensor,
    encoder_hidden_states: Tensor,
    temb: Tensor,
    rotary_emb: Rope,
) -> Tensor:
    """temb: (B, 6, D), or (B, 6, T, D) for each token."""
    temb = temb.transpose(1, 2) if temb.ndim == 4 else temb
    return forward(ops, block, hidden_states, encoder_hidden_states, temb, rotary_emb)


def anyflow_forward(
    ops: BlockOps,
    block: UntypedModule,
    hidden_states: Tensor,
    encoder_hidden_states: Tensor,
    temb: Tensor,
    rotary_emb: dict[str, Tensor],
) -> Tensor:
    """temb: (B, T, 6, D). rotary_emb: complex (1, 1, T, d/2), with the keys "query" and "key"."""
    rope = unpack_complex_rope(rotary_emb["query"].transpose(1, 2).to(torch.complex64))
    return forward(ops, block, hidden_states, encoder_hidden_states, temb, rope)


def slice_inputs(encoder_hidden_states: Tensor, **_: object) -> BlockArguments:
    """A context with image tokens is not sliced, since the block splits it at `TEXT_TOKEN_COUNT` from its end."""
    has_image = encoder_hidden_states.shape[1] > TEXT_TOKEN_COUNT
    return {"encoder_hidden_states": encoder_hidden_states} if has_image else {}


def slice_skyreels_inputs(temb: Tensor, **arguments: Any) -> BlockArguments:
    return slice_inputs(**arguments) | {"temb": temb[:, :, :SELF_CHECK_TOKEN_COUNT] if temb.ndim == 4 else temb}


def slice_anyflow_inputs(rotary_emb: dict[str, Tensor], **_: object) -> BlockArguments:
    return {"rotary_emb": dict.fromkeys(rotary_emb, rotary_emb["query"][:, :, :SELF_CHECK_TOKEN_COUNT])}


def supports_anyflow_inputs(rotary_emb: dict[str, Tensor], **_: object) -> bool:
    return rotary_emb["query"] is rotary_emb["key"]


def get_export_signature(block: UntypedModule, temb: Tensor, **_: object) -> ExportSignature:
    axes = {
        "hidden_states": TOKEN_AXES,
        "encoder_hidden_states": TEXT_TOKEN_AXES if block.attn2.add_k_proj is None else BATCH_AXES,
        "temb": TOKEN_AXES if temb.ndim == 4 else BATCH_AXES,
        "rotary_emb": {1: "tokens"},
    }
    return ExportSignature(axes, outputs=("hidden_states",))


def get_vace_export_signature(block: UntypedModule, **arguments: Any) -> ExportSignature:
    axes = {**get_export_signature(block, **arguments).axes, "control_hidden_states": TOKEN_AXES}
    return ExportSignature(axes, outputs=("hidden_states", "control_hidden_states"))


ATTENTION = {"": "WanAttention", **PROJECTIONS, "norm_q": "RMSNorm", "norm_k": "RMSNorm"}
IMAGE_PROJECTIONS = dict.fromkeys(("add_k_proj", "add_v_proj", "to_added_kv"), ANY_MODULE)
BLOCK = {
    "": "WanTransformerBlock",
    **prefix_paths("attn1", ATTENTION),
    **prefix_paths("attn2", {**ATTENTION, **IMAGE_PROJECTIONS, "norm_added_k": "RMSNorm"}),
    **prefix_paths("ffn", FEED_FORWARD),
    "norm1": "FP32LayerNorm",
    "norm2": "FP32LayerNorm Identity",
    "norm3": "FP32LayerNorm",
}
VACE_BLOCK = {**BLOCK, "": "WanVACETransformerBlock", "proj_in": ANY_MODULE, "proj_out": ANY_MODULE}
SKYREELS_BLOCK = {**BLOCK, "": "SkyReelsV2TransformerBlock", **dict.fromkeys(("attn1", "attn2"), "SkyReelsV2Attention")}
ANYFLOW_BLOCK = {
    **remove_fused_projections(BLOCK),
    "": "AnyFlowTransformerBlock",
    **dict.fromkeys(("attn1", "attn2"), "AnyFlowAttention"),
}
SPECS = (
    FusedBlockSpec(forward, BLOCK, "WanAttnProcessor", slice_inputs, get_export_signature=get_export_signature),
    FusedBlockSpec(
        vace_forward, VACE_BLOCK, "WanAttnProcessor", slice_inputs, get_export_signature=get_vace_export_signature
    ),
    FusedBlockSpec(skyreels_forward, SKYREELS_BLOCK, "SkyReelsV2AttnProcessor", slice_skyreels_inputs),
    FusedBlockSpec(
        anyflow_forward,
        ANYFLOW_BLOCK,
        "AnyFlowAttnProcessor AnyFlowCrossAttnProcessor",
        slice_anyflow_inputs,
        supports_anyflow_inputs,
    ),
)
