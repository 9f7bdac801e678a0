"""Z-Image's block, which has an RMS norm before and after each layer. Its text refiner has no modulation."""

import torch
from torch import Tensor

from s2fast.blocks.fused.block_ops import BlockOps
from s2fast.blocks.fused.modulation import Modulation
from s2fast.blocks.fused.module_classes import ANY_MODULE, PROJECTIONS, prefix_paths
from s2fast.blocks.fused.rope import unpack_complex_rope
from s2fast.blocks.fused.spec import FusedBlockSpec
from s2fast.blocks.self_check import slice_padding_mask
from s2fast.blocks.types import BlockArguments, UntypedModule
from s2fast.ops.add_norm import NO_ROW


def forward(
    ops: BlockOps,
    block: UntypedModule,
    x: Tensor,
    freqs_cis: Tensor,
    attn_mask: Tensor | None = None,
    adaln_input: Tensor | None = None,
    noise_mask: Tensor | None = None,
    adaln_noisy: Tensor | None = None,
    adaln_clean: Tensor | None = None,
) -> Tensor:
    """x: (B, T, D). freqs_cis: complex (B, T, d/2). Each mask: (B, T). Each adaln conditioning: (B, E).

    With a `noise_mask`, `adaln_noisy` applies to the tokens where it is 1, and `adaln_clean` to the others.
    """

    def compute_rows(conditioning: Tensor | None) -> Tensor:
        assert conditioning is not None
        rows = ops.compute_modulation(block.adaLN_modulation[0], conditioning, x.shape[2]).rows
        rows[:, :, 1::2].tanh_()  # the gates
        return rows

    attn, ff = block.attention, block.feed_forward
    scale, gate, ff_scale, ff_gate = range(4) if block.modulation else [NO_ROW] * 4
    if not block.modulation:
        modulation = Modulation(x[:, :1, None])  # no row is read
    elif noise_mask is None:
        modulation = Modulation(compute_rows(adaln_input))
    else:
        is_noisy = noise_mask[:, :, None, None] == 1
        modulation = Modulation(torch.where(is_noisy, compute_rows(adaln_noisy), compute_rows(adaln_clean)))

    normed = modulation.apply_norm(x, block.attention_norm1, NO_ROW, scale, out_format=ops.get_attention_format(attn))
    key_mask = None if attn_mask is None else attn_mask[:, None, None]
    update = ops.apply_attention(attn, normed, normed, unpack_complex_rope(freqs_cis), key_mask)
    ff_format = ops.get_input_format(ff.w1, ff.w3)
    x, normed = modulation.add_norm(
        x, update, block.ffn_norm1, gate, scale=ff_scale, update_norm=block.attention_norm2, out_format=ff_format
    )
    del update
    update = ops.apply_gated_feed_forward(normed, [ff.w1, ff.w3], ff.w2)
    return modulation.add_residual(x, update, ff_gate, update_norm=block.ffn_norm2)


def slice_inputs(**arguments: Tensor) -> BlockArguments:
    return {name: slice_padding_mask(arguments[name]) for name in ("attn_mask", "noise_mask") if name in arguments}


def supports_inputs(attn_mask: Tensor | None = None, **_: object) -> bool:
    return attn_mask is None or attn_mask.ndim == 2


NORMS = ("attention_norm1", "attention_norm2", "ffn_norm1", "ffn_norm2")
QK_NORMS = ("attention.norm_q", "attention.norm_k")
BLOCK = {
    "": "ZImageTransformerBlock",
    **prefix_paths("adaLN_modulation", {"": "Sequential", "0": ANY_MODULE}),
    **prefix_paths("attention", {"": "Attention", **PROJECTIONS}),
    **prefix_paths("feed_forward", {"": "FeedForward", "w1": ANY_MODULE, "w2": ANY_MODULE, "w3": ANY_MODULE}),
    **dict.fromkeys(NORMS + QK_NORMS, "RMSNorm"),
}
SPECS = (
    FusedBlockSpec(
        forward,
        BLOCK,
        "ZSingleStreamAttnProcessor",
        slice_inputs,
        supports_inputs,
        required_modules=QK_NORMS,
        text_position="last",
    ),
)
