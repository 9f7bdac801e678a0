"""The modules that the fork server of `tests.support.ranks` imports before it forks."""

import gc
from importlib import import_module

gc.set_threshold(50_000)
for name in ("tests.parallel.test_parallel", "s2fast.demo.model", "peft"):
    import_module(name)
gc.freeze()
