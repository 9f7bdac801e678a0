"""The adaLN-single block of PixArt and Latte: self-attention, optional cross-attention, and a feed-forward."""

from torch import Tensor

from s2fast.blocks.fused.block_ops import BlockOps, is_attention_mask
from s2fast.blocks.fused.modulation import Modulation
from s2fast.blocks.fused.module_classes import FEED_FORWARD, PROJECTIONS, prefix_paths
from s2fast.blocks.fused.spec import FusedBlockSpec
from s2fast.blocks.self_check import slice_attention_mask
from s2fast.blocks.types import BlockArguments, UntypedModule
from s2fast.layers.gpu_quantized_linear import Activation
from s2fast.ops.add_norm import NO_ROW


def forward(
    ops: BlockOps,
    block: UntypedModule,
    hidden_states: Tensor,
    timestep: Tensor,
    attention_mask: Tensor | None = None,
    encoder_hidden_states: Tensor | None = None,
    encoder_attention_mask: Tensor | None = None,
) -> Tensor:
    """hidden_states: (B, T, D). timestep: (B, 6D), the modulation. Each mask: (B, 1 or T, keys)."""

    def apply_attention(attn: UntypedModule, x: Activation, context: Tensor | None, mask: Tensor | None) -> Tensor:
        mask = None if mask is None else mask[:, None]
        return ops.apply_attention(attn, x, x if context is None else context, mask=mask)

    x, gate = hidden_states, 2
    modulation = Modulation(timestep.reshape(len(x), 1, 6, -1), block.scale_shift_table)
    normed = modulation.apply_norm(x, block.norm1, shift=0, scale=1, out_format=ops.get_attention_format(block.attn1))
    update = apply_attention(block.attn1, normed, None, attention_mask)
    del normed
    if block.attn2 is not None:
        query_format = None if encoder_hidden_states is None else ops.get_input_format(block.attn2.to_q)
        x, query_input = modulation.add_for_projection(x, update, gate, query_format)
        update = apply_attention(block.attn2, query_input, encoder_hidden_states, encoder_attention_mask)
        gate = NO_ROW  # the cross-attention's update is not gated
        del query_input
    x, normed = modulation.add_norm(
        x, update, block.norm2, gate, shift=3, scale=4, out_format=ops.get_feed_forward_format(block.ff)
    )
    del update
    return modulation.add_residual(x, ops.apply_feed_forward(block.ff, normed), gate=5)


def slice_inputs(**arguments: Tensor) -> BlockArguments:
    return {name: slice_attention_mask(mask) for name, mask in arguments.items() if name.endswith("attention_mask")}


def supports_inputs(
    hidden_states: Tensor,
    attention_mask: Tensor | None = None,
    encoder_hidden_states: Tensor | None = None,
    encoder_attention_mask: Tensor | None = None,
    **_: object,
) -> bool:
    context = hidden_states if encoder_hidden_states is None else encoder_hidden_states
    return (
        is_attention_mask(attention_mask, hidden_states)
        and is_attention_mask(encoder_attention_mask, context)
        and hidden_states.ndim == 3
    )


BLOCK = {
    "": "BasicTransformerBlock",
    **prefix_paths("attn1", {"": "Attention", **PROJECTIONS}),
    **prefix_paths("attn2", {"": "Attention", **PROJECTIONS}),
    **prefix_paths("ff", FEED_FORWARD),
    **dict.fromkeys(("norm1", "norm2"), "LayerNorm"),
}
SPECS = (
    FusedBlockSpec(
        forward,
        BLOCK,
        "AttnProcessor2_0 FusedAttnProcessor2_0",
        slice_inputs,
        supports_inputs,
        assumed_attributes={"norm_type": "ada_norm_single", "only_cross_attention": False},
    ),
)
