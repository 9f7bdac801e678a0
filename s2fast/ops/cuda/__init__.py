"""The Triton kernels and their launchers. `Op` imports this package at the first use on a GPU.

A launcher has the name and the parameters of its op, whose reference function in `s2fast.ops` documents them.
"""

from s2fast.ops.cuda.add_norm import add_norm, add_norm_into, add_norm_quantize
from s2fast.ops.cuda.attention import attention, block_sparse_attention
from s2fast.ops.cuda.cluster_tokens import cluster_tokens
from s2fast.ops.cuda.combine import combine
from s2fast.ops.cuda.gated_conv import gated_conv
from s2fast.ops.cuda.gelu import gelu
from s2fast.ops.cuda.linear_attention import linear_attention
from s2fast.ops.cuda.norm_rope import norm_rope
from s2fast.ops.cuda.permute_tokens import permute_tokens
from s2fast.ops.cuda.pool_key_blocks import pool_key_blocks
from s2fast.ops.cuda.project_tokens import project_tokens
from s2fast.ops.cuda.quantize import gelu_quantize, quantize, quantize_weights, swiglu_quantize
from s2fast.ops.cuda.rotate import rotate
from s2fast.ops.cuda.scaled_matmul import scaled_matmul, tiled_scaled_matmul
from s2fast.ops.cuda.select_blocks import estimate_block_errors, select_blocks
from s2fast.ops.cuda.swiglu import swiglu

__all__ = [
    "add_norm",
    "add_norm_into",
    "add_norm_quantize",
    "attention",
    "block_sparse_attention",
    "cluster_tokens",
    "combine",
    "estimate_block_errors",
    "gated_conv",
    "gelu",
    "gelu_quantize",
    "linear_attention",
    "norm_rope",
    "permute_tokens",
    "pool_key_blocks",
    "project_tokens",
    "quantize",
    "quantize_weights",
    "rotate",
    "scaled_matmul",
    "select_blocks",
    "swiglu",
    "swiglu_quantize",
    "tiled_scaled_matmul",
]
