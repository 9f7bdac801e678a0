"""Operations for blocks in which text and image tokens attend to each other."""

from collections.abc import Sequence

import torch
from torch import Tensor

from s2fast.blocks.fused.block_ops import ADDED_QKV, QKV, BlockOps, Projection, ProjectionInput, normalize_heads
from s2fast.blocks.fused.modulation import Modulation, Segments
from s2fast.blocks.fused.rope import Rope
from s2fast.blocks.types import UntypedModule
from s2fast.layers.gpu_quantized_linear import Activation, InputFormat

FUSED_JOINT_PROCESSOR = "FusedJointAttnProcessor2_0"


def get_input_formats(ops: BlockOps, attn: UntypedModule) -> tuple[InputFormat | None, InputFormat | None]:
    """Return the formats in which `apply_joint_attention` takes the image and the text."""
    return ops.get_attention_format(attn), ops.get_attention_format(attn, names=ADDED_QKV)


def apply_joint_attention(
    ops: BlockOps,
    attn: UntypedModule,
    image: Activation,
    text: Activation,
    ropes: tuple[Rope | None, Rope | None] = (None, None),
    mask: Tensor | None = None,
    text_query_mask: Tensor | None = None,
) -> list[Tensor]:
    """Return the image's update, and then the text's unless `attn.context_pre_only` is set.

    The result is a list so that the caller can pop each update, and free it before that stream's feed-forward.

    Args:
        image, text: (B, image tokens, D) and (B, text tokens, D).
        ropes: The image's and the text's.
        mask: (B, 1, 1, image tokens + text tokens).
        text_query_mask: (B, text tokens), boolean. Where it is false, the attention output is zero.
    """
    norms = (attn.norm_q, attn.norm_added_q), (attn.norm_k, attn.norm_added_k), (None, None)
    if type(attn.processor).__name__ == FUSED_JOINT_PROCESSOR:  # this processor skips SD3.5's QK-norm
        norms = (None, None), (None, None), (None, None)
    is_image_only = bool(vars(attn).get("context_pre_only"))
    attended = ops.run_attention_kernel(
        *_project_streams(ops, attn, (image, text), norms, ropes, is_image_only), mask
    ).flatten(2)
    updates = [ops.apply_linear(attn.to_out[0], attended[:, : image.shape[1]])]
    if is_image_only:
        return updates
    attended = attended[:, image.shape[1] :]
    if text_query_mask is not None:
        attended = torch.where(text_query_mask[:, :, None], attended, 0)
    return [*updates, ops.apply_linear(attn.to_add_out, attended)]


def _project_streams(
    ops: BlockOps,
    attn: UntypedModule,
    inputs: Sequence[Activation],
    norms: Sequence[Sequence[UntypedModule]],
    ropes: Sequence[Rope | None],
    is_image_only: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    """Return q, k and v of the joint sequence, each (B, T, heads, d). If `is_image_only`, the text has no queries.

    `inputs`, `ropes`, and the entries of `norms` for q, k and v, each have the image's value and then the text's.
    """
    stream_counts = 1 if is_image_only else 2, 2, 2
    image_gemm, text_gemm = (ops.get_merged_projection(attn, names) for names in (QKV, ADDED_QKV))
    if image_gemm is None or text_gemm is None or len(inputs[0]) != len(inputs[1]):
        layer_pairs = zip(ops.get_projections(attn, *QKV), ops.get_projections(attn, *ADDED_QKV), strict=True)
        q, k, v = (
            ops.project_heads(attn.heads, *map(ProjectionInput, inputs[:stream_count], layer_pair, norm_pair, ropes))
            for stream_count, layer_pair, norm_pair in zip(stream_counts, layer_pairs, norms, strict=True)
        )
        return q, k, v

    # Each stream's GEMM writes its tokens of one (B, T, 3, heads, d) tensor. A result without a norm is a view of it.
    lengths = [x.shape[1] for x in inputs]
    qkv = inputs[0].new_empty(len(inputs[0]), sum(lengths), 3 * inputs[0].shape[2])
    for gemm, x, out in zip((image_gemm, text_gemm), inputs, qkv.split_with_sizes(lengths, 1), strict=True):
        gemm.compute_output(x, out)

    def normalize_streams(x: Tensor, stream_count: int, norm_pair: Sequence[UntypedModule]) -> Tensor:
        sizes = lengths[:stream_count]
        x = x[:, : sum(sizes)]
        if all(norm is None for norm in norm_pair):
            return x
        output = x.new_empty(x.shape)
        for stream, out, norm, rope in zip(x.split(sizes, 1), output.split(sizes, 1), norm_pair, ropes, strict=False):
            if norm is None:
                out.copy_(stream)
            else:
                normalize_heads(stream, norm, rope, out)
        return output

    q, k, v = map(normalize_streams, qkv.unflatten(2, (3, attn.heads, -1)).unbind(2), stream_counts, norms)
    return q, k, v


def compute_concatenated_attention(
    ops: BlockOps, attn: UntypedModule, x: Activation, image_length: int, rope: Rope | None, mask: Tensor | None = None
) -> Tensor:
    """Return the self-attention of `x` before its output projection. `rope` covers the first `image_length` tokens."""
    if rope is None:
        return ops.compute_attention(attn, x, x, None, mask)

    def project_and_rotate(layer: Projection, norm: UntypedModule) -> Tensor:
        projected = ops.project_heads(attn.heads, ProjectionInput(x, layer))
        out = projected.new_empty(projected.shape)
        normalize_heads(projected[:, :image_length], norm, rope, out[:, :image_length])
        normalize_heads(projected[:, image_length:], norm, None, out[:, image_length:])
        return out

    to_q, to_k, to_v = ops.get_projections(attn, *QKV)
    q, k = project_and_rotate(to_q, attn.norm_q), project_and_rotate(to_k, attn.norm_k)
    return ops.run_attention_kernel(q, k, ops.project_heads(attn.heads, ProjectionInput(x, to_v)), mask).flatten(2)


def add_attention_and_feed_forward(
    ops: BlockOps,
    modulation: Modulation,
    x: Segments,
    update: Tensor,
    norm: UntypedModule,
    ff: UntypedModule,
    gate: int = 2,
) -> Tensor:
    """Return the stream `x` after adding the attention's `update` with row `gate`, and then the feed-forward's.

    Rows 3, 4 and 5 of `modulation` are the feed-forward's shift, scale and gate.
    """
    x, normed = modulation.add_norm(x, update, norm, gate, shift=3, scale=4, out_format=ops.get_feed_forward_format(ff))
    del update
    return modulation.add_residual(x, ops.apply_feed_forward(ff, normed), gate=5)
