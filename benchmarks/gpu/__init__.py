"""The `speed` stage of `make gpu-check`. docs/gpu-check.md describes its cases and its output files.

Each case has one worker process. As many cases as fit in GPU memory build their models and compile concurrently. They
are then timed one at a time, while any worker that is still compiling is suspended. Within a case the methods
alternate `repeat_count` times, and the median counts. Last, s2fast and the main baseline are profiled.

A case that runs out of memory is repeated once, with fewer concurrent workers. A method that raises loses only its
result. If it crashes the worker or loses the CUDA context, the case is repeated without it.
"""
