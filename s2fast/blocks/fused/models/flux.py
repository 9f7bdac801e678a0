"""The double-stream and single-stream blocks of FLUX.1. LongCat-Image, Bria and FIBO have copies of them."""

import torch
from torch import Tensor
from torch.nn.functional import silu

from s2fast.blocks.fp16 import clamp_fp16
from s2fast.blocks.fused.block_ops import BlockOps
from s2fast.blocks.fused.joint_attention import add_attention_and_feed_forward, apply_joint_attention, get_input_formats
from s2fast.blocks.fused.modulation import Modulation, Segments
from s2fast.blocks.fused.module_classes import (
    ADA_NORM,
    ANY_MODULE,
    FEED_FORWARD,
    JOINT_ATTENTION,
    prefix_paths,
    remove_fused_projections,
)
from s2fast.blocks.fused.rope import Rope
from s2fast.blocks.fused.spec import FusedBlockSpec
from s2fast.blocks.self_check import SELF_CHECK_TOKEN_COUNT
from s2fast.blocks.types import BlockArguments, UntypedModule


def double_stream_forward(
    ops: BlockOps,
    block: UntypedModule,
    hidden_states: Tensor,
    encoder_hidden_states: Tensor,
    temb: Tensor,
    image_rotary_emb: Rope,
) -> tuple[Tensor, Tensor]:
    """Return the text and the image. temb: (B, D). image_rotary_emb: 2 × (text tokens + image tokens, d)."""
    image, text = hidden_states, encoder_hidden_states
    conditioning, width = silu(temb), image.shape[2]
    image_modulation = ops.compute_modulation(block.norm1.linear, conditioning, width)
    text_modulation = ops.compute_modulation(block.norm1_context.linear, conditioning, width)
    return apply_double_stream_block(ops, block, image, text, image_modulation, text_modulation, image_rotary_emb)


def single_stream_forward(
    ops: BlockOps,
    block: UntypedModule,
    hidden_states: Tensor,
    encoder_hidden_states: Tensor,
    temb: Tensor,
    image_rotary_emb: Rope,
) -> tuple[Tensor, Tensor]:
    """As `double_stream_forward`."""
    segments, text_length = (encoder_hidden_states, hidden_states), encoder_hidden_states.shape[1]
    modulation = ops.compute_modulation(block.norm.linear, silu(temb), hidden_states.shape[2])
    x = apply_single_stream_block(ops, block, segments, modulation.repeat_for_segments(segments), image_rotary_emb)
    return x[:, :text_length], x[:, text_length:]


def fibo_single_stream_forward(
    ops: BlockOps, block: UntypedModule, hidden_states: Tensor, temb: Tensor, image_rotary_emb: Rope
) -> Tensor:
    """hidden_states: (B, text tokens + image tokens, D)."""
    modulation = ops.compute_modulation(block.norm.linear, silu(temb), hidden_states.shape[2])
    return apply_single_stream_block(ops, block, hidden_states, modulation, image_rotary_emb)


def apply_double_stream_block(
    ops: BlockOps,
    block: UntypedModule,
    image: Tensor,
    text: Tensor,
    image_modulation: Modulation,
    text_modulation: Modulation,
    rope: Rope,
) -> tuple[Tensor, Tensor]:
    """Return the text and the image. `rope` has the text first."""
    image_format, text_format = get_input_formats(ops, block.attn)
    updates = apply_joint_attention(
        ops,
        block.attn,
        image_modulation.apply_norm(image, block.norm1.norm, shift=0, scale=1, out_format=image_format),
        text_modulation.apply_norm(text, block.norm1_context.norm, shift=0, scale=1, out_format=text_format),
        split_rope(rope, text.shape[1]),
    )
    text = add_attention_and_feed_forward(
        ops, text_modulation, text, updates.pop(), block.norm2_context, block.ff_context
    )
    image = add_attention_and_feed_forward(ops, image_modulation, image, updates.pop(), block.norm2, block.ff)
    return clamp_fp16(text), image


def apply_single_stream_block(
    ops: BlockOps, block: UntypedModule, x: Segments, modulation: Modulation, rope: Rope
) -> Tensor:
    """Return the (B, T, D) output. The attention and the feed-forward read one norm, and have one output projection."""
    input_format = ops.get_attention_format(block.attn, block.proj_mlp)
    normed = modulation.apply_norm(x, block.norm.norm, shift=0, scale=1, out_format=input_format)
    attended = ops.compute_attention(block.attn, normed, normed, rope)
    update = ops.apply_gelu_projection(block.proj_out, attended, block.proj_mlp, normed)
    return clamp_fp16(modulation.add_residual(x, update, gate=2))


def split_rope(rope: Rope, text_length: int) -> tuple[Rope, Rope]:
    """Return the image's tables and the text's, from tables that have the text first."""
    cos, sin = rope
    return (cos[text_length:], sin[text_length:]), (cos[:text_length], sin[:text_length])


def slice_inputs(image_rotary_emb: Rope, encoder_hidden_states: Tensor | None = None, **_: object) -> BlockArguments:
    return {"image_rotary_emb": tuple(slice_joint_rows(table, encoder_hidden_states) for table in image_rotary_emb)}


def slice_joint_rows(x: Tensor, text: Tensor | None) -> Tensor:
    """Return the self-check's rows of `x`, which has a row for each token of `text` and then of the other stream."""
    text_length = 0 if text is None else text.shape[1]
    return torch.cat([x[:text_length][:SELF_CHECK_TOKEN_COUNT], x[text_length:][:SELF_CHECK_TOKEN_COUNT]])


ATTENTION = {"": "FluxAttention LongCatImageAttention BriaAttention BriaFiboAttention", **JOINT_ATTENTION}
PROCESSORS = "FluxAttnProcessor LongCatImageAttnProcessor BriaAttnProcessor BriaFiboAttnProcessor"
DOUBLE_STREAM_BLOCK = {
    "": "FluxTransformerBlock LongCatImageTransformerBlock BriaTransformerBlock BriaFiboTransformerBlock",
    **prefix_paths("norm1", {"": "AdaLayerNormZero", **ADA_NORM}),
    **prefix_paths("norm1_context", {"": "AdaLayerNormZero", **ADA_NORM}),
    **prefix_paths("attn", ATTENTION),
    **prefix_paths("ff", FEED_FORWARD),
    **prefix_paths("ff_context", FEED_FORWARD),
    "norm2": "LayerNorm",
    "norm2_context": "LayerNorm",
}
SINGLE_STREAM_BLOCK = {
    "": "FluxSingleTransformerBlock LongCatImageSingleTransformerBlock BriaSingleTransformerBlock",
    **prefix_paths("norm", {"": "AdaLayerNormZeroSingle", **ADA_NORM}),
    **prefix_paths("attn", ATTENTION),
    "proj_mlp": ANY_MODULE,
    "act_mlp": "GELU",
    "proj_out": ANY_MODULE,
}
FIBO_SINGLE_STREAM_BLOCK = {
    **remove_fused_projections(SINGLE_STREAM_BLOCK),
    "": "BriaFiboSingleTransformerBlock",
    "attn": "Attention",
}
SPECS = (
    FusedBlockSpec(double_stream_forward, DOUBLE_STREAM_BLOCK, PROCESSORS, slice_inputs, text_position="last"),
    FusedBlockSpec(single_stream_forward, SINGLE_STREAM_BLOCK, PROCESSORS, slice_inputs, text_position="first"),
    FusedBlockSpec(
        fibo_single_stream_forward, FIBO_SINGLE_STREAM_BLOCK, PROCESSORS, slice_inputs, text_position="first"
    ),
)
