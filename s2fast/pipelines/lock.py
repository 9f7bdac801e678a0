"""The implementation of `s2fast.lock`."""

import asyncio
import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from weakref import WeakKeyDictionary

from torch import nn

from s2fast.description import Description
from s2fast.errors import UnsupportedError
from s2fast.pipelines.components import Pipeline, find_transformers
from s2fast.utils.patching import hold_exclusive_locks
from s2fast.utils.task_local import get_current_task

# The seconds that `lock_pipeline` has waited, until a call records them. Copies of the context share the list.
_UNRECORDED_WAITS: ContextVar[list[float]] = ContextVar("s2fast lock waits")
# For each locked transformer, the asyncio task that has locked it.
_HOLDING_TASKS: WeakKeyDictionary[nn.Module, asyncio.Task[object]] = WeakKeyDictionary()


@contextmanager
def lock_pipeline(pipe: Pipeline, description: Description) -> Iterator[None]:
    """Hold the locks of the transformers of `pipe`, and of its other components that can have a LoRA."""
    if not (transformers := find_transformers(pipe, description) if hasattr(pipe, "__dict__") else {}):
        raise UnsupportedError(
            f"pipe must be a pipeline that has a transformer, but this {type(pipe).__name__} has none."
        )
    task, start_time, outer_waits = get_current_task(), time.perf_counter(), _UNRECORDED_WAITS.get([])
    for holder in filter(None, map(_HOLDING_TASKS.get, transformers)):
        if task and holder is not task and holder.get_loop() is task.get_loop():
            raise UnsupportedError(
                "Another task of this event loop is suspended inside s2fast.lock, so waiting for it would deadlock. "
                "Move the whole with statement into a function, and run that with asyncio.to_thread."
            )
    components = (getattr(pipe, name, None) for name in getattr(pipe, "_lora_loadable_modules", ()))
    encoders = {x for x in components if isinstance(x, nn.Module)} - transformers.keys()
    # The transformers come first, since a callback that uses this function holds them already.
    with hold_exclusive_locks(transformers), hold_exclusive_locks(encoders):
        new_models = [model for model in transformers if task and model not in _HOLDING_TASKS]
        try:
            _HOLDING_TASKS.update((model, task) for model in new_models if task)
            _UNRECORDED_WAITS.set([pop_lock_wait() + time.perf_counter() - start_time])
            yield
        finally:
            _UNRECORDED_WAITS.set(outer_waits)
            for model in new_models:
                _HOLDING_TASKS.pop(model, None)


def pop_lock_wait() -> float:
    """Return the seconds that the enclosing `lock_pipeline` has waited, or 0 if they were returned before."""
    waits = _UNRECORDED_WAITS.get([])
    seconds, waits[:] = sum(waits, 0.0), []
    return seconds
