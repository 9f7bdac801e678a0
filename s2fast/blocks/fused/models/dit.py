"""DiT's block, which is diffusers' `BasicTransformerBlock` with adaLN-Zero."""

from torch import Tensor
from torch.nn.functional import silu

from s2fast.blocks.fused.block_ops import BlockOps
from s2fast.blocks.fused.joint_attention import add_attention_and_feed_forward
from s2fast.blocks.fused.module_classes import ADA_NORM, ANY_MODULE, FEED_FORWARD, PROJECTIONS, prefix_paths
from s2fast.blocks.fused.spec import FusedBlockSpec
from s2fast.blocks.types import UntypedModule


def forward(
    ops: BlockOps, block: UntypedModule, hidden_states: Tensor, timestep: Tensor, class_labels: Tensor
) -> Tensor:
    """hidden_states: (B, T, D). timestep, class_labels: (B,). Each block has its own embedding of the last two."""
    x, ada_norm = hidden_states, block.norm1
    conditioning = ada_norm.emb(timestep, class_labels, hidden_dtype=x.dtype)
    modulation = ops.compute_modulation(ada_norm.linear, silu(conditioning), x.shape[2])
    normed = modulation.apply_norm(x, ada_norm.norm, shift=0, scale=1, out_format=ops.get_attention_format(block.attn1))
    return add_attention_and_feed_forward(
        ops, modulation, x, ops.apply_attention(block.attn1, normed, normed), block.norm3, block.ff
    )


BLOCK = {
    "": "BasicTransformerBlock",
    **prefix_paths("norm1", {"": "AdaLayerNormZero", "emb": ANY_MODULE, **ADA_NORM}),
    **prefix_paths("attn1", {"": "Attention", **PROJECTIONS}),
    **prefix_paths("ff", FEED_FORWARD),
    "norm3": "LayerNorm",
}
SPECS = (FusedBlockSpec(forward, BLOCK, "AttnProcessor2_0"),)
