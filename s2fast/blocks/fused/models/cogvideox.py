"""CogVideoX's block, with or without RoPE. Video and text use the same weights, but each has its own modulation."""

import torch
from torch import Tensor
from torch.nn.functional import silu

from s2fast.blocks.fused.block_ops import BlockOps
from s2fast.blocks.fused.joint_attention import add_attention_and_feed_forward, compute_concatenated_attention
from s2fast.blocks.fused.modulation import Modulation
from s2fast.blocks.fused.module_classes import ADA_NORM, FEED_FORWARD, PROJECTIONS, prefix_paths
from s2fast.blocks.fused.rope import Rope, is_unbatched_rope, slice_rope
from s2fast.blocks.fused.spec import FusedBlockSpec
from s2fast.blocks.types import BlockArguments, UntypedModule


def forward(
    ops: BlockOps,
    block: UntypedModule,
    hidden_states: Tensor,
    encoder_hidden_states: Tensor,
    temb: Tensor,
    image_rotary_emb: Rope | None = None,
) -> tuple[Tensor, Tensor]:
    """Return the video and the text. temb: (B, E). image_rotary_emb: 2 × (video tokens, d)."""
    segments, attn, conditioning = (hidden_states, encoder_hidden_states), block.attn1, silu(temb)
    lengths = [x.shape[1] for x in segments]
    # Each norm's layer returns (shift, scale, gate) for the video, and then for the text.
    rows = [ops.apply_linear(norm.linear, conditioning).unflatten(1, (2, 3, -1)) for norm in (block.norm1, block.norm2)]
    modulation = Modulation(torch.cat(rows, 2), segment_lengths=lengths)
    normed = modulation.apply_norm(
        segments, block.norm1.norm, shift=0, scale=1, out_format=ops.get_attention_format(attn)
    )
    update = ops.apply_linear(
        attn.to_out[0], compute_concatenated_attention(ops, attn, normed, lengths[0], image_rotary_emb)
    )
    del normed
    x = add_attention_and_feed_forward(ops, modulation, segments, update, block.norm2.norm, block.ff)
    video, text = x.split(lengths, 1)
    return video, text


def slice_inputs(image_rotary_emb: Rope | None = None, **_: object) -> BlockArguments:
    return {"image_rotary_emb": slice_rope(image_rotary_emb)}


def supports_inputs(image_rotary_emb: Rope | None = None, **_: object) -> bool:
    return is_unbatched_rope(image_rotary_emb)


QK_NORMS = ("attn1.norm_q", "attn1.norm_k")
BLOCK = {
    "": "CogVideoXBlock",
    **prefix_paths("norm1", {"": "CogVideoXLayerNormZero", **ADA_NORM}),
    **prefix_paths("norm2", {"": "CogVideoXLayerNormZero", **ADA_NORM}),
    **prefix_paths("attn1", {"": "Attention", **PROJECTIONS}),
    **dict.fromkeys(QK_NORMS, "LayerNorm"),
    **prefix_paths("ff", {**FEED_FORWARD, "net.3": "Dropout"}),
}
SPECS = (
    FusedBlockSpec(
        forward,
        BLOCK,
        "CogVideoXAttnProcessor2_0 FusedCogVideoXAttnProcessor2_0",
        slice_inputs,
        supports_inputs,
        required_modules=QK_NORMS,
        assumed_attributes={"is_cross_attention": False},
        text_position="last",
    ),
)
