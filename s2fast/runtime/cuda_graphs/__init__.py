"""Captures an `ExecutionPlan` as a CUDA graph, and replays it.

`cache.py` looks up, captures and replays graphs, and `capture.py` makes the CUDA calls of a capture. A graph is valid
for one call signature (`signature.py`) and one model state (`guards.py`). `policy.py` decides when to capture.
"""
