"""Fused forwards: a block's linear layers, with s2fast's ops and the selected attention kernel between them.

`models` has the forwards, one file for each model family, and says how to add one. They are written with `block_ops`,
`modulation` and `joint_attention`. `spec` decides whether a block and a call match a forward.

In tensor shapes, B is the batch size, T the token count, D the model width, d the head dimension, and E the width of
the conditioning embedding.
"""
