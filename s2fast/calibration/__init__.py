"""`s2fast.calibrate`: measures the effect of each block, and searches for the steps of a `step_budget`."""
