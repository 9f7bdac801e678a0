"""Faster forwards for transformer blocks. `optimizer` selects one of three for each block.

- `fused`: a forward written for the block's class. To add a model, see `fused/models/__init__.py`.
- `stock`: the model's forward, with replacements for single modules and functions inside it.
- `inductor`: the model's forward under `torch.compile`.
"""
