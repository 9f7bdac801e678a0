"""A value for each thread and asyncio task, which a worker thread also sets for the task that awaits it.

A `ContextVar` cannot do that: `asyncio.to_thread` gives its worker a copy of the context, and discards the copy.
"""

import asyncio
import inspect
import sys
import threading
import time
import traceback
from contextlib import suppress
from contextvars import Context
from typing import Any
from weakref import WeakKeyDictionary

CHAIN_TIMEOUT_SECONDS, CHAIN_POLL_SECONDS = 0.1, 0.001


class TaskLocal[T]:
    """Holds the values. A task that has set none reads its thread's, since a notebook's cells can be separate tasks."""

    def __init__(self) -> None:
        self._thread_local = threading.local()
        self._task_values: WeakKeyDictionary[asyncio.Task[Any], T | None] = WeakKeyDictionary()

    def get_value(self) -> T | None:
        thread_value: T | None = getattr(self._thread_local, "value", None)
        return self._task_values.get(task, thread_value) if (task := get_current_task()) else thread_value

    def set_value(self, value: T | None) -> None:
        self._thread_local.value = value
        if task := get_current_task():
            self._task_values[task] = value
        if future := _find_awaited_future():
            # When this runs, the task has begun to await `future`, and the job's result is not yet delivered.
            with suppress(RuntimeError):  # the loop is closed
                future.get_loop().call_soon_threadsafe(self._set_for_awaiting_tasks, future, value)

    def _set_for_awaiting_tasks(self, future: asyncio.Future[Any], value: T | None) -> None:
        for callback, _ in getattr(future, "_callbacks", None) or ():
            if isinstance(task := getattr(callback, "__self__", None), asyncio.Task):
                self._task_values[task] = value


def get_current_task() -> asyncio.Task[Any] | None:
    try:
        return asyncio.current_task()
    except RuntimeError:  # this thread has no running event loop
        return None


def _find_awaited_future() -> asyncio.Future[Any] | None:
    """Return the asyncio future of the thread pool job that this thread runs, if there is one."""
    for frame, _ in traceback.walk_stack(sys._getframe(1)):
        is_executor_frame = frame.f_globals.get("__name__") == "concurrent.futures.thread"
        if is_executor_frame and hasattr(work_item := frame.f_locals.get("self"), "future"):
            return _get_chained_future(work_item)
    return None


def _get_chained_future(work_item: Any) -> asyncio.Future[Any] | None:
    """Return the asyncio future to which `run_in_executor` has chained the future of an executor's `work_item`."""
    function = getattr(work_item, "fn", None) or getattr(work_item, "task", [None])[0]  # `task` from Python 3.14
    is_to_thread = isinstance(getattr(getattr(function, "func", None), "__self__", None), Context)
    callbacks, deadline = getattr(work_item.future, "_done_callbacks", ()), time.monotonic() + CHAIN_TIMEOUT_SECONDS
    while is_to_thread and not callbacks and time.monotonic() < deadline:  # the job can start before it is chained
        time.sleep(CHAIN_POLL_SECONDS)
    for callback in filter(inspect.isfunction, list(callbacks)):
        if callback.__module__ == "asyncio.futures":
            return inspect.getclosurevars(callback).nonlocals.get("destination")
    return None
