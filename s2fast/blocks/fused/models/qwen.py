"""Qwen-Image's double-stream block, with or without padded text and a modulation for each token."""

import torch
from torch import Tensor
from torch.nn.functional import pad, silu

from s2fast.blocks.fp16 import clamp_fp16
from s2fast.blocks.fused.block_ops import BlockOps
from s2fast.blocks.fused.joint_attention import add_attention_and_feed_forward, apply_joint_attention, get_input_formats
from s2fast.blocks.fused.modulation import Modulation
from s2fast.blocks.fused.module_classes import ANY_MODULE, FEED_FORWARD, JOINT_ATTENTION, prefix_paths
from s2fast.blocks.fused.rope import unpack_complex_rope
from s2fast.blocks.fused.spec import FusedBlockSpec
from s2fast.blocks.self_check import SELF_CHECK_TOKEN_COUNT
from s2fast.blocks.types import BlockArguments, UntypedModule


def forward(
    ops: BlockOps,
    block: UntypedModule,
    hidden_states: Tensor,
    encoder_hidden_states: Tensor,
    temb: Tensor,
    image_rotary_emb: tuple[Tensor, Tensor],
    encoder_hidden_states_mask: Tensor | None = None,
    modulate_index: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Return the text and the image.

    Args:
        temb: (B, D), or (2B, D) with a `modulate_index`.
        image_rotary_emb: Complex (tokens, d/2), for the image and for the text.
        encoder_hidden_states_mask: (B, text tokens), boolean.
        modulate_index: (B, image tokens). It is 1 where the second half of `temb` applies.
    """
    image, text, text_mask = hidden_states, encoder_hidden_states, encoder_hidden_states_mask
    conditioning, (image_length, width) = silu(temb), image.shape[1:]
    image_modulation = ops.compute_modulation(block.img_mod[1], conditioning, width)
    if modulate_index is not None:
        first_rows, second_rows = image_modulation.rows.chunk(2)
        image_modulation = Modulation(torch.where(modulate_index[:, :, None, None] == 0, first_rows, second_rows))
    text_conditioning = conditioning.chunk(2)[0] if block.zero_cond_t else conditioning
    text_modulation = ops.compute_modulation(block.txt_mod[1], text_conditioning, width)
    image_format, text_format = get_input_formats(ops, block.attn)
    updates = apply_joint_attention(
        ops,
        block.attn,
        image_modulation.apply_norm(image, block.img_norm1, shift=0, scale=1, out_format=image_format),
        text_modulation.apply_norm(text, block.txt_norm1, shift=0, scale=1, out_format=text_format),
        (unpack_complex_rope(image_rotary_emb[0]), unpack_complex_rope(image_rotary_emb[1])),
        None if text_mask is None else pad(text_mask, (image_length, 0), value=True)[:, None, None],
    )
    text = add_attention_and_feed_forward(ops, text_modulation, text, updates.pop(), block.txt_norm2, block.txt_mlp)
    image = add_attention_and_feed_forward(ops, image_modulation, image, updates.pop(), block.img_norm2, block.img_mlp)
    return clamp_fp16(text), clamp_fp16(image)


def slice_inputs(image_rotary_emb: tuple[Tensor, Tensor], **arguments: Tensor) -> BlockArguments:
    # The last columns have the text's padding, and the tokens whose `modulate_index` is 1.
    names = arguments.keys() & {"encoder_hidden_states_mask", "modulate_index"}
    sliced: BlockArguments = {name: arguments[name][:, -SELF_CHECK_TOKEN_COUNT:] for name in names}
    return sliced | {"image_rotary_emb": tuple(angles[:SELF_CHECK_TOKEN_COUNT] for angles in image_rotary_emb)}


MODULATION = {"": "Sequential", "0": "SiLU", "1": ANY_MODULE}
BLOCK = {
    "": "QwenImageTransformerBlock",
    **prefix_paths("img_mod", MODULATION),
    **prefix_paths("txt_mod", MODULATION),
    **prefix_paths("attn", {"": "Attention", **JOINT_ATTENTION}),
    **prefix_paths("img_mlp", FEED_FORWARD),
    **prefix_paths("txt_mlp", FEED_FORWARD),
    **dict.fromkeys(("img_norm1", "img_norm2", "txt_norm1", "txt_norm2"), "LayerNorm"),
}
SPECS = (
    FusedBlockSpec(
        forward,
        BLOCK,
        "QwenDoubleStreamAttnProcessor2_0",
        slice_inputs,
        required_modules=("attn.norm_q", "attn.norm_k"),
        text_position="last",
    ),
)
