"""Chroma's blocks: FLUX.1's, with a modulation that the model computes, and a mask on pairs of tokens."""

from dataclasses import replace
from functools import partial
from typing import Any

from torch import Tensor

from s2fast.blocks.fused.block_ops import BlockOps
from s2fast.blocks.fused.models import flux
from s2fast.blocks.fused.modulation import Modulation
from s2fast.blocks.fused.rope import Rope
from s2fast.blocks.fused.spec import FusedBlockSpec
from s2fast.blocks.types import BlockArguments, UntypedModule
from s2fast.layers.attention import AttentionFunction
from s2fast.ops.attention import attention


def double_stream_forward(
    ops: BlockOps,
    block: UntypedModule,
    hidden_states: Tensor,
    encoder_hidden_states: Tensor,
    temb: Tensor,
    image_rotary_emb: Rope,
    attention_mask: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Return the text and the image. temb: (B, 12, D). attention_mask: (B, text tokens + image tokens)."""
    image, text = hidden_states, encoder_hidden_states
    if attention_mask is not None:
        ops = _bind_pair_mask(ops, attention_mask.roll(-text.shape[1], 1))  # the joint sequence has the image first
    image_modulation, text_modulation = Modulation(temb[:, None, :6]), Modulation(temb[:, None, 6:])
    return flux.apply_double_stream_block(ops, block, image, text, image_modulation, text_modulation, image_rotary_emb)


def single_stream_forward(
    ops: BlockOps,
    block: UntypedModule,
    hidden_states: Tensor,
    temb: Tensor,
    image_rotary_emb: Rope,
    attention_mask: Tensor | None = None,
) -> Tensor:
    """hidden_states: (B, T, D). temb: (B, 3, D). attention_mask: (B, T)."""
    if attention_mask is not None:
        ops = _bind_pair_mask(ops, attention_mask)
    return flux.apply_single_stream_block(ops, block, hidden_states, Modulation(temb[:, None]), image_rotary_emb)


def _bind_pair_mask(ops: BlockOps, mask: Tensor) -> BlockOps:
    return replace(ops, attention_kernel=partial(_attend_with_pair_mask, ops.attention_kernel, mask))


def _attend_with_pair_mask(kernel: AttentionFunction, mask: Tensor, q: Tensor, k: Tensor, v: Tensor, _: None) -> Tensor:
    """Return the attention in which query i and key j have the mask mask[i]·mask[j]. mask: (B or 1, T).

    All queries with the same mask value have the same key mask, so `kernel` runs once for each value.
    """
    if not q.is_cpu:  # grouping the queries would synchronize with the device
        return attention(q, k, v, mask[:, None, None, :] * mask[:, None, :, None])
    output = q.new_empty(q.shape)
    for sample, sample_mask in enumerate(mask.expand(len(q), -1)):
        for value in sample_mask.unique():
            query_indices = (sample_mask == value).nonzero()[:, 0]
            key_mask = (value * sample_mask)[None, None, None]
            attended = kernel(
                q[sample, None].index_select(1, query_indices), k[sample, None], v[sample, None], key_mask
            )
            output[sample].index_copy_(0, query_indices, attended[0])
    return output


def slice_inputs(attention_mask: Tensor | None = None, **arguments: Any) -> BlockArguments:
    text = arguments.get("encoder_hidden_states")
    mask = None if attention_mask is None else flux.slice_joint_rows(attention_mask.T, text).T
    return flux.slice_inputs(**arguments) | {"attention_mask": mask}


DOUBLE_STREAM_BLOCK = {
    **flux.DOUBLE_STREAM_BLOCK,
    "": "ChromaTransformerBlock",
    **dict.fromkeys(("norm1", "norm1_context"), "ChromaAdaLayerNormZeroPruned"),
}
SINGLE_STREAM_BLOCK = {
    **flux.SINGLE_STREAM_BLOCK,
    "": "ChromaSingleTransformerBlock",
    "norm": "ChromaAdaLayerNormZeroSinglePruned",
}
SPECS = (
    FusedBlockSpec(double_stream_forward, DOUBLE_STREAM_BLOCK, "FluxAttnProcessor", slice_inputs, text_position="last"),
    FusedBlockSpec(
        single_stream_forward, SINGLE_STREAM_BLOCK, "FluxAttnProcessor", slice_inputs, text_position="first"
    ),
)
