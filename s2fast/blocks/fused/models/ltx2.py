"""LTX-2's block. Video and audio each attend to themselves, to their text and to each other, before a feed-forward.

It supports both RoPE layouts, isolated modalities, perturbed attention (STG), and LTX-2.3's attention gates and text
modulation. The gates, the text modulation, and STG on a part of the batch each add one pointwise pass over the tokens.
"""

from typing import Any

import torch
from torch import Tensor, nn

from s2fast.blocks.fused.block_ops import BlockOps, Projection, is_attention_mask, normalize_heads
from s2fast.blocks.fused.models import ltx
from s2fast.blocks.fused.modulation import Modulation
from s2fast.blocks.fused.module_classes import ANY_MODULE, FEED_FORWARD, OPTIONAL_WEIGHT_RMS_NORM, prefix_paths
from s2fast.blocks.fused.rope import Rope
from s2fast.blocks.fused.spec import FusedBlockSpec
from s2fast.blocks.self_check import SELF_CHECK_TOKEN_COUNT, slice_attention_mask
from s2fast.blocks.types import BlockArguments, UntypedModule
from s2fast.layers.gpu_quantized_linear import Activation, InputFormat
from s2fast.ops.add_norm import NO_ROW

PERTURBED_PROCESSOR = "LTX2PerturbedAttnProcessor"


def forward(
    ops: BlockOps,
    block: UntypedModule,
    hidden_states: Tensor,
    audio_hidden_states: Tensor,
    encoder_hidden_states: Tensor,
    audio_encoder_hidden_states: Tensor,
    temb: Tensor,
    temb_audio: Tensor,
    temb_ca_scale_shift: Tensor,
    temb_ca_audio_scale_shift: Tensor,
    temb_ca_gate: Tensor,
    temb_ca_audio_gate: Tensor,
    temb_prompt: Tensor | None = None,
    temb_prompt_audio: Tensor | None = None,
    video_rotary_emb: Rope | None = None,
    audio_rotary_emb: Rope | None = None,
    ca_video_rotary_emb: Rope | None = None,
    ca_audio_rotary_emb: Rope | None = None,
    encoder_attention_mask: Tensor | None = None,
    audio_encoder_attention_mask: Tensor | None = None,
    self_attention_mask: Tensor | None = None,
    use_a2v_cross_attention: bool = True,
    use_v2a_cross_attention: bool = True,
    perturbation_mask: Tensor | None = None,
    all_perturbed: bool | Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Return the video and the audio.

    Each temb: (B, 1 or T, rows·D). Each mask: (B, 1 or queries, keys). perturbation_mask: (B, 1, 1).
    Each rotary embedding: 2 × (B, T, heads·d) for adjacent pairs, or 2 × (B, heads, T, d/2) for split halves.
    """
    video = _Modality(ops, block, "", hidden_states, temb, temb_ca_scale_shift, temb_ca_gate)
    audio = _Modality(
        ops, block, "audio_", audio_hidden_states, temb_audio, temb_ca_audio_scale_shift, temb_ca_audio_gate
    )
    video.attend_to_self(video_rotary_emb, self_attention_mask, perturbation_mask, all_perturbed)
    video.attend_to_text(encoder_hidden_states, temb_prompt, encoder_attention_mask)
    audio.attend_to_self(audio_rotary_emb, None, perturbation_mask, all_perturbed)
    audio.attend_to_text(audio_encoder_hidden_states, temb_prompt_audio, audio_encoder_attention_mask)

    # Both directions read the streams before either update. Rows 0 and 1 of `cross_modulation` are the scale and the
    # shift for audio-to-video, and rows 2 and 3 those for video-to-audio.
    scale_rows = [row for row, is_used in ((0, use_a2v_cross_attention), (2, use_v2a_cross_attention)) if is_used]
    a2v, v2a = block.audio_to_video_attn, block.video_to_audio_attn
    video_formats = {0: _get_query_format(ops, a2v), 2: ops.get_input_format(v2a.to_k, v2a.to_v)}
    audio_formats = {0: ops.get_input_format(a2v.to_k, a2v.to_v), 2: _get_query_format(ops, v2a)}
    video_inputs = [
        video.apply_norm(block.audio_to_video_norm, video.cross_modulation, row + 1, row, video_formats[row])
        for row in scale_rows
    ]
    audio_inputs = [
        audio.apply_norm(block.video_to_audio_norm, audio.cross_modulation, row + 1, row, audio_formats[row])
        for row in scale_rows
    ]
    ropes = ca_video_rotary_emb, ca_audio_rotary_emb
    if use_v2a_cross_attention:
        update = _apply_attention(ops, v2a, audio_inputs.pop(), video_inputs.pop(), ropes[::-1])
        audio.pending_update = update, audio.cross_gate, 0
    if use_a2v_cross_attention:
        update = _apply_attention(ops, a2v, video_inputs.pop(), audio_inputs.pop(), ropes)
        video.pending_update = update, video.cross_gate, 0
    return video.apply_feed_forward(), audio.apply_feed_forward()


class _Modality:
    """The residual stream `x` of the video or the audio. The block's attributes for it start with `prefix`.

    `pending_update` holds an attention's output, the modulation that has its gate, and the gate's row. The next
    `apply_norm` adds it to `x`, so that the sum and the norm run as one op.
    """

    def __init__(
        self,
        ops: BlockOps,
        block: UntypedModule,
        prefix: str,
        x: Tensor,
        temb: Tensor,
        cross_temb: Tensor,
        gate_temb: Tensor,
    ) -> None:
        self.ops, self.block, self.prefix, self.x = ops, block, prefix, x
        table = self.get_attribute("scale_shift_table")
        cross_table = getattr(block, f"{prefix or 'video_'}a2v_cross_attn_scale_shift_table")
        self.modulation = Modulation.from_flat(temb, len(table), table)
        self.cross_modulation = Modulation.from_flat(cross_temb, 4, cross_table[:4])
        self.cross_gate = Modulation.from_flat(gate_temb, 1, cross_table[4:])
        self.pending_update: tuple[Tensor, Modulation, int] | None = None

    def get_attribute(self, name: str) -> UntypedModule:
        return getattr(self.block, self.prefix + name)

    def apply_norm(
        self, norm: UntypedModule, modulation: Modulation, shift: int, scale: int, out_format: InputFormat | None
    ) -> Activation:
        """Add the pending update to the stream, and return the stream's modulated norm."""
        if self.pending_update is None:
            return modulation.apply_norm(self.x, norm, shift, scale, out_format)
        (update, gate_modulation, gate), self.pending_update = self.pending_update, None
        if gate != NO_ROW and gate_modulation is not modulation:
            # Concatenating per-token rows would cost more than a separate pass for the sum.
            if gate_modulation.rows.shape[1] > 1 or modulation.rows.shape[1] > 1:
                self.x = gate_modulation.add_residual(self.x, update, gate)
                return modulation.apply_norm(self.x, norm, shift, scale, out_format)
            modulation, gate = modulation.append_row(gate_modulation, gate), modulation.rows.shape[2]
        self.x, normed = modulation.add_norm(self.x, update, norm, gate, shift, scale, out_format=out_format)
        return normed

    def attend_to_self(
        self,
        rope: Rope | None,
        mask: Tensor | None,
        perturbation_mask: Tensor | None,
        all_perturbed: bool | Tensor | None,
    ) -> None:
        attn = self.get_attribute("attn1")
        out_format = _get_query_format(self.ops, attn, attn.to_k, attn.to_v)
        normed = self.apply_norm(self.get_attribute("norm1"), self.modulation, shift=0, scale=1, out_format=out_format)
        if not getattr(self.block, "perturbed_attn", False) or type(attn.processor).__name__ != PERTURBED_PROCESSOR:
            perturbation_mask, all_perturbed = None, False
        elif all_perturbed is None:
            all_perturbed = perturbation_mask is not None and not perturbation_mask.any()
        update = _apply_attention(
            self.ops, attn, normed, normed, (rope, rope), mask, perturbation_mask, bool(all_perturbed)
        )
        self.pending_update = update, self.modulation, 2

    def attend_to_text(self, text: Tensor, temb: Tensor | None, mask: Tensor | None) -> None:
        """From LTX-2.3 on, the queries, the text and the result are modulated."""
        shift, scale, gate = (6, 7, 8) if self.modulation.rows.shape[2] == 9 else (NO_ROW,) * 3
        attn = self.get_attribute("attn2")
        normed = self.apply_norm(
            self.get_attribute("norm2"), self.modulation, shift, scale, _get_query_format(self.ops, attn)
        )
        if getattr(self.block, "cross_attn_adaln", False):
            table = self.get_attribute("prompt_scale_shift_table")
            rows = table.to(text.dtype) if temb is None else table + temb.unflatten(2, (2, -1))
            text = torch.addcmul(rows[..., 0, :], text, 1 + rows[..., 1, :])
        self.pending_update = _apply_attention(self.ops, attn, normed, text, mask=mask), self.modulation, gate

    def apply_feed_forward(self) -> Tensor:
        ff = self.get_attribute("ff")
        out_format = self.ops.get_feed_forward_format(ff)
        normed = self.apply_norm(self.get_attribute("norm3"), self.modulation, shift=3, scale=4, out_format=out_format)
        return self.modulation.add_residual(self.x, self.ops.apply_feed_forward(ff, normed), gate=5)


def _get_query_format(ops: BlockOps, attn: UntypedModule, *other_layers: nn.Module) -> InputFormat | None:
    """Return the input format of the query projection, `other_layers`, and the attention gates' layer if any."""
    gate_layer = attn._modules.get("to_gate_logits")
    return ops.get_input_format(attn.to_q, *other_layers, *([] if gate_layer is None else [gate_layer]))


def _apply_attention(
    ops: BlockOps,
    attn: UntypedModule,
    x: Activation,
    context: Activation,
    ropes: tuple[Rope | None, Rope | None] = (None, None),
    mask: Tensor | None = None,
    perturbation_mask: Tensor | None = None,
    all_perturbed: bool = False,
) -> Tensor:
    """Return `attn(x, context)`. Where `perturbation_mask` is 0, or if `all_perturbed`, the values skip the attention.

    `ropes` has the tables for the queries and for the keys.
    """

    def project_and_rotate(layer: Projection, tokens: Activation, norm: UntypedModule, rope: Rope | None) -> Tensor:
        projected, table_head_count = ops.apply_linear(layer, tokens), 1
        if rope is not None and attn.rope_type == "split":
            rope, table_head_count = (rope[0].transpose(1, 2), rope[1].transpose(1, 2)), rope[0].shape[1]
        elif rope is not None:
            rope = rope[0].expand(len(tokens), -1, -1), rope[1].expand(len(tokens), -1, -1)
        normed = normalize_heads(projected.unflatten(2, (table_head_count, -1)), norm, rope)
        return normed.flatten(2).unflatten(2, (attn.heads, -1))

    to_q, to_k, to_v = attn.to_q, attn.to_k, attn.to_v
    if not all_perturbed and x is context:
        to_q, to_k, to_v = ops.merge_linears(to_q, to_k, to_v)
    elif not all_perturbed:
        to_k, to_v = ops.merge_linears(to_k, to_v)
    attended = values = ops.apply_linear(to_v, context).unflatten(2, (attn.heads, -1))
    if not all_perturbed:
        attended = ops.run_attention_kernel(
            project_and_rotate(to_q, x, attn.norm_q, ropes[0]),
            project_and_rotate(to_k, context, attn.norm_k, ropes[1]),
            values,
            None if mask is None else mask[:, None],
        )
        if perturbation_mask is not None:
            attended = torch.lerp(values.flatten(2), attended.flatten(2), perturbation_mask).view(values.shape)
    if (gate_layer := attn._modules.get("to_gate_logits")) is not None:
        attended = attended * (2 * ops.apply_linear(gate_layer, x).sigmoid()).unsqueeze(3)
    return ops.apply_linear(attn.to_out[0], attended.flatten(2))


KEY_NAME_BY_MASK_NAME = {
    "encoder_attention_mask": "encoder_hidden_states",
    "audio_encoder_attention_mask": "audio_encoder_hidden_states",
    "self_attention_mask": "hidden_states",
}


def supports_inputs(**arguments: Any) -> bool:
    has_both_ropes = ("ca_video_rotary_emb" in arguments) == ("ca_audio_rotary_emb" in arguments)
    return has_both_ropes and all(
        is_attention_mask(arguments.get(mask_name), arguments[key_name])
        for mask_name, key_name in KEY_NAME_BY_MASK_NAME.items()
    )


def slice_inputs(**arguments: Any) -> BlockArguments:
    ropes = {
        name: tuple(table[..., :SELF_CHECK_TOKEN_COUNT, :] for table in rope)
        for name, rope in arguments.items()
        if "rotary_emb" in name
    }
    masks = {name: slice_attention_mask(arguments[name]) for name in KEY_NAME_BY_MASK_NAME if name in arguments}
    return ropes | masks


# `to_qkv` and `to_kv` are allowed, since the processors never read the layers that `fuse_projections` adds.
ATTENTION = {**ltx.ATTENTION, "": "LTX2Attention", **dict.fromkeys(("to_gate_logits", "to_qkv", "to_kv"), ANY_MODULE)}
ATTENTION_LAYERS = "attn1", "attn2", "audio_attn1", "audio_attn2", "audio_to_video_attn", "video_to_audio_attn"
NORMS = (
    "norm1",
    "norm2",
    "norm3",
    "audio_norm1",
    "audio_norm2",
    "audio_norm3",
    "audio_to_video_norm",
    "video_to_audio_norm",
)
BLOCK = {
    "": "LTX2VideoTransformerBlock",
    **prefix_paths("ff", FEED_FORWARD),
    **prefix_paths("audio_ff", FEED_FORWARD),
    **dict.fromkeys(NORMS, OPTIONAL_WEIGHT_RMS_NORM),
}
for path in ATTENTION_LAYERS:
    BLOCK |= prefix_paths(path, ATTENTION)
SPECS = (
    FusedBlockSpec(
        forward,
        BLOCK,
        f"LTX2AudioVideoAttnProcessor {PERTURBED_PROCESSOR}",
        slice_inputs,
        supports_inputs,
        has_mixed_head_dims=True,
    ),
)
