"""LTX-Video's block: self-attention with different rotary angles for each head, cross-attention, and a feed-forward."""

from torch import Tensor

from s2fast.blocks.fused.block_ops import BlockOps, Projection, ProjectionInput
from s2fast.blocks.fused.models import pixart
from s2fast.blocks.fused.modulation import Modulation
from s2fast.blocks.fused.module_classes import (
    FEED_FORWARD,
    OPTIONAL_WEIGHT_RMS_NORM,
    PROJECTIONS,
    prefix_paths,
    remove_fused_projections,
)
from s2fast.blocks.fused.rope import Rope
from s2fast.blocks.fused.spec import FusedBlockSpec
from s2fast.blocks.types import UntypedModule


def forward(
    ops: BlockOps,
    block: UntypedModule,
    hidden_states: Tensor,
    encoder_hidden_states: Tensor,
    temb: Tensor,
    image_rotary_emb: Rope,
    encoder_attention_mask: Tensor | None = None,
) -> Tensor:
    """temb: (B, 1 or T, 6D). image_rotary_emb: 2 × (B or 1, T, D). The mask: (B, 1, text tokens), additive."""
    x, attn = hidden_states, block.attn1
    modulation = Modulation.from_flat(temb, 6, block.scale_shift_table)
    layers = attn.to_q, attn.to_k, attn.to_v
    normed = modulation.apply_norm(x, block.norm1, shift=0, scale=1, out_format=ops.get_input_format(*layers))
    cos, sin = (table.expand(len(x), -1, -1) for table in image_rotary_emb)

    def project_and_rotate(layer: Projection, norm: UntypedModule) -> Tensor:
        """The norm and the tables span all heads, so the projection is treated as a single head of width D."""
        single_head = ops.project_heads(1, ProjectionInput(normed, layer, norm, (cos, sin)))
        return single_head[:, :, 0].unflatten(2, (attn.heads, -1))

    to_q, to_k, to_v = ops.merge_linears(*layers)
    attended = ops.run_attention_kernel(
        project_and_rotate(to_q, attn.norm_q),
        project_and_rotate(to_k, attn.norm_k),
        ops.project_heads(attn.heads, ProjectionInput(normed, to_v)),
    )
    del to_q, to_k, to_v  # merged projections reference their GEMM's output
    query_format = ops.get_input_format(block.attn2.to_q)
    x, query_input = modulation.add_for_projection(
        x, ops.apply_linear(attn.to_out[0], attended.flatten(2)), gate=2, out_format=query_format
    )
    del attended
    mask = None if encoder_attention_mask is None else encoder_attention_mask[:, None]
    update = ops.apply_attention(block.attn2, query_input, encoder_hidden_states, mask=mask)
    x, normed = modulation.add_norm(
        x, update, block.norm2, shift=3, scale=4, out_format=ops.get_feed_forward_format(block.ff)
    )
    del update, query_input
    return modulation.add_residual(x, ops.apply_feed_forward(block.ff, normed), gate=5)


ATTENTION = remove_fused_projections({"": "LTXAttention", **PROJECTIONS, "norm_q": "RMSNorm", "norm_k": "RMSNorm"})
BLOCK = {
    "": "LTXVideoTransformerBlock",
    **prefix_paths("attn1", ATTENTION),
    **prefix_paths("attn2", ATTENTION),
    **prefix_paths("ff", FEED_FORWARD),
    **dict.fromkeys(("norm1", "norm2"), OPTIONAL_WEIGHT_RMS_NORM),
}
SPECS = (FusedBlockSpec(forward, BLOCK, "LTXVideoAttnProcessor", pixart.slice_inputs, pixart.supports_inputs),)
