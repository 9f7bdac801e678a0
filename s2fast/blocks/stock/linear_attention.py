"""The replacement for an attention layer that has Sana's linear processor."""

from torch import Tensor, nn

from s2fast.blocks.fp16 import clamp_fp16
from s2fast.blocks.types import UntypedModule
from s2fast.ops.linear_attention import LINEAR_ATTENTION
from s2fast.utils.module_inspection import get_attention_processor

LINEAR_ATTENTION_PROCESSOR = "SanaLinearAttnProcessor2_0"


def has_linear_attention(attn: nn.Module) -> bool:
    return type(get_attention_processor(attn)).__name__ == LINEAR_ATTENTION_PROCESSOR


def apply_linear_attention(attn: UntypedModule, hidden_states: Tensor) -> Tensor | None:
    """Return the layer's self-attention of a (B, T, D) input, or None if the shapes are not supported.

    Each head computes q·(kᵀv) / (q·Σk + ε) in fp32, after a ReLU on q and k.
    """
    x = hidden_states
    if x.ndim != 3:
        return None
    q, k, v = attn.to_q(x), attn.to_k(x), attn.to_v(x)
    q, k = (tensor if norm is None else norm(tensor) for tensor, norm in ((q, attn.norm_q), (k, attn.norm_k)))
    if not q.shape == k.shape == v.shape or q.shape[2] % attn.heads:
        return None
    attended = LINEAR_ATTENTION(*(tensor.unflatten(2, (attn.heads, -1)) for tensor in (q, k, v))).flatten(2)
    return clamp_fp16(attn.to_out[1](attn.to_out[0](attended)))
