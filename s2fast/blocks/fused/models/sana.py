"""Sana's block: linear self-attention and cross-attention, with optional QK-norm, and a convolutional feed-forward."""

from torch import Tensor

from s2fast.blocks.fp16 import clamp_fp16
from s2fast.blocks.fused.block_ops import BlockOps, ProjectionInput
from s2fast.blocks.fused.models import pixart
from s2fast.blocks.fused.modulation import Modulation, broadcast_batch
from s2fast.blocks.fused.module_classes import ANY_MODULE, PROJECTIONS, prefix_paths
from s2fast.blocks.fused.spec import FusedBlockSpec
from s2fast.blocks.stock.activations import apply_gated_convolutions
from s2fast.blocks.stock.linear_attention import LINEAR_ATTENTION_PROCESSOR, has_linear_attention
from s2fast.blocks.types import BlockArguments, UntypedModule
from s2fast.layers.gpu_quantized_linear import Activation
from s2fast.ops.linear_attention import LINEAR_ATTENTION

SELF_CHECK_HEIGHT, SELF_CHECK_WIDTH = 4, 6


def forward(
    ops: BlockOps,
    block: UntypedModule,
    hidden_states: Tensor,
    encoder_hidden_states: Tensor,
    timestep: Tensor,
    height: int,
    width: int,
    encoder_attention_mask: Tensor | None = None,
) -> Tensor:
    """hidden_states: (B, height·width, D). timestep: (B, 6D), the modulation. The mask: (B, 1, text tokens)."""
    x, mask = hidden_states, None if encoder_attention_mask is None else encoder_attention_mask[:, None]
    modulation = Modulation(timestep.reshape(len(x), 1, 6, -1), block.scale_shift_table)
    normed = modulation.apply_norm(x, block.norm1, shift=0, scale=1, out_format=ops.get_attention_format(block.attn1))
    update = _apply_attention(ops, block.attn1, normed, normed, None)
    x, normed = modulation.add_for_projection(x, update, gate=2, out_format=ops.get_input_format(block.attn2.to_q))
    del update
    update = _apply_attention(ops, block.attn2, normed, encoder_hidden_states, mask)
    x, image = modulation.add_norm(x, update, block.norm2, shift=3, scale=4)
    del update, normed
    image = image.unflatten(1, (height, width)).permute(0, 3, 1, 2)
    ff_output = apply_gated_convolutions(block.ff, image)
    if ff_output is None:
        ff_output = block.ff.forward(image)
    return modulation.add_residual(x, ff_output.flatten(2).mT, gate=5)


def _apply_attention(
    ops: BlockOps, attn: UntypedModule, x: Activation, context: Activation, mask: Tensor | None
) -> Tensor:
    """Return `attn(x, context)`, for a layer with either the linear processor or a softmax processor."""
    if not has_linear_attention(attn):
        return ops.apply_attention(attn, x, context, mask=mask)
    layers = attn.to_q, attn.to_k, attn.to_v
    to_q, to_k, to_v = ops.merge_linears(*layers) if x is context else layers
    attended = LINEAR_ATTENTION(
        *broadcast_batch(
            ops.project_heads(attn.heads, ProjectionInput(x, to_q, attn.norm_q)),
            ops.project_heads(attn.heads, ProjectionInput(context, to_k, attn.norm_k)),
            ops.project_heads(attn.heads, ProjectionInput(context, to_v)),
        )
    )
    return clamp_fp16(ops.apply_linear(attn.to_out[0], attended.flatten(2)))


def slice_inputs(hidden_states: Tensor, height: int, width: int, **arguments: Tensor) -> BlockArguments:
    height, width = min(height, SELF_CHECK_HEIGHT), min(width, SELF_CHECK_WIDTH)
    image_arguments = {"hidden_states": hidden_states[:, : height * width], "height": height, "width": width}
    return pixart.slice_inputs(**arguments) | image_arguments


ATTENTION = {"": "Attention", **PROJECTIONS, "norm_q": "RMSNorm", "norm_k": "RMSNorm"}
CONVOLUTIONS = dict.fromkeys(("conv_inverted", "conv_depth", "conv_point"), ANY_MODULE)
BLOCK = {
    "": "SanaTransformerBlock",
    **prefix_paths("attn1", ATTENTION),
    **prefix_paths("attn2", ATTENTION),
    **prefix_paths("ff", {"": "GLUMBConv", "nonlinearity": "SiLU", **CONVOLUTIONS}),
    **dict.fromkeys(("norm1", "norm2"), "LayerNorm"),
}
SPECS = (
    FusedBlockSpec(
        forward,
        BLOCK,
        f"{LINEAR_ATTENTION_PROCESSOR} SanaAttnProcessor2_0 AttnProcessor2_0",
        slice_inputs,
        pixart.supports_inputs,
        required_modules=("attn2",),
        assumed_attributes={"norm_type": None},
        ignored_arguments=("attention_mask",),
        has_mixed_head_dims=True,
    ),
)
