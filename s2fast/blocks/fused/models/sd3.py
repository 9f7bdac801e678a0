"""The joint text–image block of SD3, and of SD3.5 with its QK-norm and its second attention."""

from torch import Tensor
from torch.nn.functional import silu

from s2fast.blocks.fused.block_ops import BlockOps
from s2fast.blocks.fused.joint_attention import (
    FUSED_JOINT_PROCESSOR,
    add_attention_and_feed_forward,
    apply_joint_attention,
    get_input_formats,
)
from s2fast.blocks.fused.module_classes import ADA_NORM, FEED_FORWARD, JOINT_ATTENTION, prefix_paths
from s2fast.blocks.fused.spec import BATCH_AXES, TEXT_TOKEN_AXES, TOKEN_AXES, ExportSignature, FusedBlockSpec
from s2fast.blocks.types import UntypedModule


def forward(
    ops: BlockOps, block: UntypedModule, hidden_states: Tensor, encoder_hidden_states: Tensor, temb: Tensor
) -> tuple[Tensor | None, Tensor]:
    """Return the text, which is None in the last block, and the image.

    hidden_states: (B, image tokens, D). encoder_hidden_states: (B, text tokens, D). temb: (B, D).
    """
    image, text, is_last_block = hidden_states, encoder_hidden_states, block.context_pre_only
    conditioning, width = silu(temb), image.shape[2]
    image_modulation = ops.compute_modulation(block.norm1.linear, conditioning, width)
    text_modulation = ops.compute_modulation(block.norm1_context.linear, conditioning, width)
    text_shift, text_scale = (1, 0) if is_last_block else (0, 1)  # AdaLayerNormContinuous has the scale first
    image_format, text_format = get_input_formats(ops, block.attn)
    updates = apply_joint_attention(
        ops,
        block.attn,
        image_modulation.apply_norm(image, block.norm1.norm, shift=0, scale=1, out_format=image_format),
        text_modulation.apply_norm(text, block.norm1_context.norm, text_shift, text_scale, out_format=text_format),
    )
    gate = 2
    if block.use_dual_attention:  # the second attention also reads the block's input, and has rows 6 to 8
        normed = image_modulation.apply_norm(
            image, block.norm1.norm, shift=6, scale=7, out_format=ops.get_attention_format(block.attn2)
        )
        image = image_modulation.add_residual(image, updates[0], gate)
        updates[0], gate = ops.apply_attention(block.attn2, normed, normed), 8
        del normed
    image = add_attention_and_feed_forward(ops, image_modulation, image, updates.pop(0), block.norm2, block.ff, gate)
    if is_last_block:
        return None, image
    text = add_attention_and_feed_forward(
        ops, text_modulation, text, updates.pop(), block.norm2_context, block.ff_context
    )
    return text, image


BLOCK = {
    "": "JointTransformerBlock",
    **prefix_paths("norm1", {"": "AdaLayerNormZero SD35AdaLayerNormZeroX", **ADA_NORM}),
    **prefix_paths("norm1_context", {"": "AdaLayerNormZero AdaLayerNormContinuous", **ADA_NORM}),
    **prefix_paths("attn", {"": "Attention", **JOINT_ATTENTION}),
    **prefix_paths("attn2", {"": "Attention", **JOINT_ATTENTION}),
    **prefix_paths("ff", FEED_FORWARD),
    **prefix_paths("ff_context", FEED_FORWARD),
    "norm2": "LayerNorm",
    "norm2_context": "LayerNorm",
}
EXPORT_SIGNATURE = ExportSignature(
    axes={"hidden_states": TOKEN_AXES, "encoder_hidden_states": TEXT_TOKEN_AXES, "temb": BATCH_AXES},
    outputs=("encoder_hidden_states", "hidden_states"),
)
SPECS = (
    FusedBlockSpec(
        forward,
        BLOCK,
        f"JointAttnProcessor2_0 {FUSED_JOINT_PROCESSOR}",
        get_export_signature=lambda *_, **__: EXPORT_SIGNATURE,
        text_position="last",
    ),
)
