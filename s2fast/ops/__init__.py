"""The custom ops. Each has a PyTorch reference function, which is its specification and its fallback.

An op's C++ kernel is in `cpu` and its Triton kernel in `cuda`, under the name of its reference function.

    C++ and Triton   combine, add_norm, add_norm_into, norm_rope, rotate, gelu, swiglu, gated_conv, attention,
                     block_sparse_attention
    C++ only         linear, peaks, to_int8, from_int8, linear_int8
    Triton only      linear_attention (for d <= 64), the ops of `quantize`, tiled_scaled_matmul, and the six ops that
                     `sparse_attention` runs before block_sparse_attention
    CUDA libraries   scaled_matmul

Kernels compute in fp32, round once, support strides and use 64-bit offsets. Profilers show them as `s2fast::<name>`.
Shapes use B for the batch, T for tokens, D for channels, H for heads and d for the head dimension.
"""
