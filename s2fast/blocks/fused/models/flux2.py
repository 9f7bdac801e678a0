"""The double-stream and single-stream blocks of FLUX.2. They use SwiGLU, and the model computes their modulation."""

from torch import Tensor

from s2fast.blocks.fp16 import clamp_fp16
from s2fast.blocks.fused.block_ops import BlockOps, normalize_heads
from s2fast.blocks.fused.joint_attention import apply_joint_attention, get_input_formats
from s2fast.blocks.fused.models import flux
from s2fast.blocks.fused.modulation import Modulation
from s2fast.blocks.fused.module_classes import ANY_MODULE, JOINT_ATTENTION, prefix_paths
from s2fast.blocks.fused.rope import Rope
from s2fast.blocks.fused.spec import FusedBlockSpec
from s2fast.blocks.types import UntypedModule


def double_stream_forward(
    ops: BlockOps,
    block: UntypedModule,
    hidden_states: Tensor,
    encoder_hidden_states: Tensor,
    temb_mod_img: Tensor,
    temb_mod_txt: Tensor,
    image_rotary_emb: Rope,
) -> tuple[Tensor, Tensor]:
    """Return the text and the image.

    temb_mod_img, temb_mod_txt: (B, 6D), or (B, T, 6D). image_rotary_emb: 2 × (text tokens + image tokens, d).
    """
    image, text = hidden_states, encoder_hidden_states
    image_modulation, text_modulation = Modulation.from_flat(temb_mod_img, 6), Modulation.from_flat(temb_mod_txt, 6)
    image_format, text_format = get_input_formats(ops, block.attn)
    updates = apply_joint_attention(
        ops,
        block.attn,
        image_modulation.apply_norm(image, block.norm1, shift=0, scale=1, out_format=image_format),
        text_modulation.apply_norm(text, block.norm1_context, shift=0, scale=1, out_format=text_format),
        flux.split_rope(image_rotary_emb, text.shape[1]),
    )

    def add_updates(modulation: Modulation, x: Tensor, norm: UntypedModule, ff: UntypedModule) -> Tensor:
        """Return `x` after adding the last entry of `updates`, and then the feed-forward's update."""
        x, normed = modulation.add_norm(
            x, updates.pop(), norm, gate=2, shift=3, scale=4, out_format=ops.get_input_format(ff.linear_in)
        )
        return modulation.add_residual(x, ops.apply_gated_feed_forward(normed, [ff.linear_in], ff.linear_out), gate=5)

    text = add_updates(text_modulation, text, block.norm2_context, block.ff_context)
    return clamp_fp16(text), add_updates(image_modulation, image, block.norm2, block.ff)


def single_stream_forward(
    ops: BlockOps, block: UntypedModule, hidden_states: Tensor, temb_mod: Tensor, image_rotary_emb: Rope
) -> Tensor:
    """hidden_states: (B, text tokens + image tokens, D). temb_mod: (B, 3D), or (B, T, 3D)."""
    x, attn, modulation = hidden_states, block.attn, Modulation.from_flat(temb_mod, 3)
    layer = attn.to_qkv_mlp_proj
    projected = ops.apply_linear(
        layer, modulation.apply_norm(x, block.norm, shift=0, scale=1, out_format=ops.get_input_format(layer))
    )
    *qkv, gate, value = projected.split_with_sizes([attn.inner_dim] * 3 + [attn.mlp_hidden_dim] * 2, 2)
    q, k, v = (tensor.unflatten(2, (attn.heads, -1)) for tensor in qkv)
    attended = ops.run_attention_kernel(
        normalize_heads(q, attn.norm_q, image_rotary_emb), normalize_heads(k, attn.norm_k, image_rotary_emb), v
    ).flatten(2)
    compute_update = ops.prepare_swiglu_projection(attn.to_out, gate, value, attended)
    del projected, qkv, q, k, v, gate, value  # frees the block's largest tensor before the output projection
    return clamp_fp16(modulation.add_residual(x, compute_update(), gate=2))


ACTIVATION = {"": "Flux2SwiGLU", "gate_fn": "SiLU"}
GATED_FEED_FORWARD = {
    "": "Flux2FeedForward",
    "linear_in": ANY_MODULE,
    **prefix_paths("act_fn", ACTIVATION),
    "linear_out": ANY_MODULE,
}
PARALLEL_ATTENTION = {
    "": "Flux2ParallelSelfAttention",
    **dict.fromkeys(("norm_q", "norm_k"), "RMSNorm"),
    **dict.fromkeys(("to_qkv_mlp_proj", "to_out"), ANY_MODULE),
    **prefix_paths("mlp_act_fn", ACTIVATION),
}
DOUBLE_STREAM_BLOCK = {
    "": "Flux2TransformerBlock",
    **prefix_paths("attn", {"": "Flux2Attention", **JOINT_ATTENTION}),
    **prefix_paths("ff", GATED_FEED_FORWARD),
    **prefix_paths("ff_context", GATED_FEED_FORWARD),
    **dict.fromkeys(("norm1", "norm1_context", "norm2", "norm2_context"), "LayerNorm"),
}
SINGLE_STREAM_BLOCK = {
    "": "Flux2SingleTransformerBlock",
    "norm": "LayerNorm",
    **prefix_paths("attn", PARALLEL_ATTENTION),
}
SPECS = (
    FusedBlockSpec(
        double_stream_forward, DOUBLE_STREAM_BLOCK, "Flux2AttnProcessor", flux.slice_inputs, text_position="last"
    ),
    FusedBlockSpec(
        single_stream_forward,
        SINGLE_STREAM_BLOCK,
        "Flux2ParallelSelfAttnProcessor",
        flux.slice_inputs,
        text_position="first",
    ),
)
