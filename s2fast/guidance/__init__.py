"""What each step computes. `mask_pool.py` draws the masks, and `s2fast.ops.combine` has the equation."""
