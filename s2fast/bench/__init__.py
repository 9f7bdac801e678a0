"""The benchmarks of `s2fast bench`, which compare s2fast with its baselines. Each timed variant is a *method*."""
