"""The double-stream and single-stream blocks of HunyuanVideo, and the double-stream block of HunyuanVideo 1.5.

In the token-replace blocks of image-to-video models, the first frame's tokens have their own modulation.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad, silu

from s2fast.blocks.fused.block_ops import BlockOps
from s2fast.blocks.fused.joint_attention import (
    add_attention_and_feed_forward,
    apply_joint_attention,
    compute_concatenated_attention,
    get_input_formats,
)
from s2fast.blocks.fused.modulation import Modulation, broadcast_batch
from s2fast.blocks.fused.module_classes import ADA_NORM, ANY_MODULE, FEED_FORWARD, JOINT_ATTENTION, prefix_paths
from s2fast.blocks.fused.rope import Rope, is_unbatched_rope, slice_rope
from s2fast.blocks.fused.spec import FusedBlockSpec
from s2fast.blocks.self_check import SELF_CHECK_TOKEN_COUNT, slice_padding_mask
from s2fast.blocks.types import BlockArguments, UntypedModule


def double_stream_forward(
    ops: BlockOps,
    block: UntypedModule,
    hidden_states: Tensor,
    encoder_hidden_states: Tensor,
    temb: Tensor,
    attention_mask: Tensor | None = None,
    freqs_cis: Rope | None = None,
    token_replace_emb: Tensor | None = None,
    num_tokens: int = 0,
    *,
    text_query_mask: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Return the video and the text.

    Args:
        temb: (B, D).
        attention_mask: (B, 1, 1, video tokens + text tokens).
        freqs_cis: 2 × (video tokens, d).
        token_replace_emb: (B, D). It replaces `temb` for the first `num_tokens` video tokens.
        text_query_mask: Passed only by `v15_forward`. See `apply_joint_attention`.
    """
    video, text, conditioning = hidden_states, encoder_hidden_states, silu(temb)
    text_modulation = ops.compute_modulation(block.norm1_context.linear, conditioning, text.shape[2])
    if token_replace_emb is None:
        video_modulation = ops.compute_modulation(block.norm1.linear, conditioning, video.shape[2])
    else:
        segments = video[:, :num_tokens], video[:, num_tokens:]
        video_modulation = _compute_segment_modulation(ops, block.norm1, segments, [token_replace_emb, temb])
    video_format, text_format = get_input_formats(ops, block.attn)
    updates = apply_joint_attention(
        ops,
        block.attn,
        video_modulation.apply_norm(video, block.norm1.norm, shift=0, scale=1, out_format=video_format),
        text_modulation.apply_norm(text, block.norm1_context.norm, shift=0, scale=1, out_format=text_format),
        (freqs_cis, None),
        attention_mask,
        text_query_mask,
    )
    text = add_attention_and_feed_forward(
        ops, text_modulation, text, updates.pop(), block.norm2_context, block.ff_context
    )
    video = add_attention_and_feed_forward(ops, video_modulation, video, updates.pop(), block.norm2, block.ff)
    return video, text


def single_stream_forward(
    ops: BlockOps,
    block: UntypedModule,
    hidden_states: Tensor,
    encoder_hidden_states: Tensor,
    temb: Tensor,
    attention_mask: Tensor | None = None,
    image_rotary_emb: Rope | None = None,
    token_replace_emb: Tensor | None = None,
    num_tokens: int = 0,
) -> tuple[Tensor, Tensor]:
    """As `double_stream_forward`."""
    video, text, video_length = hidden_states, encoder_hidden_states, hidden_states.shape[1]
    if token_replace_emb is None:
        segments = [video, text]
        modulation = ops.compute_modulation(block.norm.linear, silu(temb), video.shape[2]).repeat_for_segments(segments)
    else:
        segments = [video[:, :num_tokens], video[:, num_tokens:], text]
        modulation = _compute_segment_modulation(ops, block.norm, segments, [token_replace_emb, temb, temb])
    normed = modulation.apply_norm(
        segments, block.norm.norm, shift=0, scale=1, out_format=ops.get_attention_format(block.attn, block.proj_mlp)
    )
    attended = compute_concatenated_attention(ops, block.attn, normed, video_length, image_rotary_emb, attention_mask)
    update = ops.apply_gelu_projection(block.proj_out, attended, block.proj_mlp, normed)
    x = modulation.add_residual(segments, update, gate=2)
    return x[:, :video_length], x[:, video_length:]


def v15_forward(
    ops: BlockOps,
    block: UntypedModule,
    hidden_states: Tensor,
    encoder_hidden_states: Tensor,
    temb: Tensor,
    attention_mask: Tensor,
    freqs_cis: Rope | None = None,
) -> tuple[Tensor, Tensor]:
    """The block of HunyuanVideo 1.5. attention_mask: (B, text tokens).

    The stock block masks every pair with a padded token. That equals a mask on the keys, with zeros for padded queries.
    """
    text_mask = attention_mask.bool()
    key_mask = pad(text_mask, (hidden_states.shape[1], 0), value=True)[:, None, None]
    streams = hidden_states, encoder_hidden_states
    return double_stream_forward(ops, block, *streams, temb, key_mask, freqs_cis, text_query_mask=text_mask)


def _compute_segment_modulation(
    ops: BlockOps, norm: UntypedModule, segments: Sequence[Tensor], embeddings: list[Tensor]
) -> Modulation:
    """Return the modulation in which each of `segments` is conditioned on its own (B, D) embedding."""
    conditioning = silu(torch.stack(broadcast_batch(*embeddings), 1)).flatten(0, 1)
    rows = ops.compute_modulation(norm.linear, conditioning, segments[0].shape[2]).rows
    return Modulation(rows[:, 0].unflatten(0, (-1, len(segments))), segment_lengths=[x.shape[1] for x in segments])


def supports_inputs(
    hidden_states: Tensor, encoder_hidden_states: Tensor, attention_mask: Tensor | None = None, **arguments: Any
) -> bool:
    key_count = hidden_states.shape[1] + encoder_hidden_states.shape[1]
    is_key_mask = attention_mask is None or attention_mask.shape[1:] == (1, 1, key_count)
    has_token_count = ("token_replace_emb" in arguments) == ("num_tokens" in arguments)
    rope = arguments.get("freqs_cis", arguments.get("image_rotary_emb"))
    return is_key_mask and has_token_count and is_unbatched_rope(rope)


def supports_v15_inputs(
    encoder_hidden_states: Tensor, attention_mask: Tensor, freqs_cis: Rope | None = None, **_: object
) -> bool:
    return attention_mask.shape[1:] == encoder_hidden_states.shape[1:2] and is_unbatched_rope(freqs_cis)


def slice_inputs(hidden_states: Tensor, attention_mask: Tensor | None = None, **arguments: Any) -> BlockArguments:
    rope_names = arguments.keys() & {"freqs_cis", "image_rotary_emb"}
    sliced: BlockArguments = {name: slice_rope(arguments[name]) for name in rope_names}
    if "num_tokens" in arguments:
        sliced["num_tokens"] = min(arguments["num_tokens"], SELF_CHECK_TOKEN_COUNT // 2)
    if attention_mask is not None:
        mask, video_length = attention_mask[:, 0, 0], hidden_states.shape[1]
        segments = mask[:, :video_length][:, :SELF_CHECK_TOKEN_COUNT], slice_padding_mask(mask[:, video_length:])
        sliced["attention_mask"] = torch.cat(segments, 1)[:, None, None]
    return sliced


def slice_v15_inputs(attention_mask: Tensor, freqs_cis: Rope | None = None, **_: object) -> BlockArguments:
    """On a GPU the self-check has no padding, since SDPA's CUDA backends disagree on a query with no key."""
    mask = slice_padding_mask(attention_mask)
    return {"attention_mask": mask if mask.is_cpu else torch.ones_like(mask), "freqs_cis": slice_rope(freqs_cis)}


QK_NORMS = ("attn.norm_q", "attn.norm_k")
DOUBLE_STREAM_BLOCK = {
    "": "HunyuanVideoTransformerBlock",
    **prefix_paths("norm1", {"": "AdaLayerNormZero", **ADA_NORM}),
    **prefix_paths("norm1_context", {"": "AdaLayerNormZero", **ADA_NORM}),
    **prefix_paths("attn", {"": "Attention", **JOINT_ATTENTION}),
    **prefix_paths("ff", FEED_FORWARD),
    **prefix_paths("ff_context", FEED_FORWARD),
    **dict.fromkeys(("norm2", "norm2_context"), "LayerNorm"),
}
SINGLE_STREAM_BLOCK = {
    "": "HunyuanVideoSingleTransformerBlock",
    **prefix_paths("norm", {"": "AdaLayerNormZeroSingle", **ADA_NORM}),
    **prefix_paths("attn", {"": "Attention", **dict.fromkeys(("to_q", "to_k", "to_v", "to_qkv"), ANY_MODULE)}),
    **dict.fromkeys(QK_NORMS, "RMSNorm"),
    **dict.fromkeys(("proj_mlp", "proj_out"), ANY_MODULE),
    "act_mlp": "GELU",
}
TOKEN_REPLACE_DOUBLE_STREAM_BLOCK = DOUBLE_STREAM_BLOCK | {
    "": "HunyuanVideoTokenReplaceTransformerBlock",
    "norm1": "HunyuanVideoTokenReplaceAdaLayerNormZero",
}
TOKEN_REPLACE_SINGLE_STREAM_BLOCK = SINGLE_STREAM_BLOCK | {
    "": "HunyuanVideoTokenReplaceSingleTransformerBlock",
    "norm": "HunyuanVideoTokenReplaceAdaLayerNormZeroSingle",
}
V15_BLOCK = DOUBLE_STREAM_BLOCK | {"": "HunyuanVideo15TransformerBlock"}
# The blocks without token replacement accept any further arguments in `*args` and `**kwargs`, and read none of them.
IGNORED_ARGUMENTS = "args", "kwargs", "token_replace_emb", "num_tokens", "text_query_mask"
make_spec = partial(
    FusedBlockSpec,
    processor_classes="HunyuanVideoAttnProcessor2_0",
    slice_inputs=slice_inputs,
    supports_inputs=supports_inputs,
    required_modules=QK_NORMS,
    text_position="last",
)
SPECS = (
    make_spec(double_stream_forward, DOUBLE_STREAM_BLOCK, ignored_arguments=IGNORED_ARGUMENTS),
    make_spec(single_stream_forward, SINGLE_STREAM_BLOCK, ignored_arguments=IGNORED_ARGUMENTS),
    make_spec(double_stream_forward, TOKEN_REPLACE_DOUBLE_STREAM_BLOCK),
    make_spec(single_stream_forward, TOKEN_REPLACE_SINGLE_STREAM_BLOCK),
    FusedBlockSpec(
        v15_forward,
        V15_BLOCK,
        "HunyuanVideo15AttnProcessor2_0",
        slice_v15_inputs,
        supports_v15_inputs,
        required_modules=QK_NORMS,
        ignored_arguments=IGNORED_ARGUMENTS,
        text_position="last",
    ),
)
