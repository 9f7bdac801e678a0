"""Temporary changes to third-party state, which are undone even after a `KeyboardInterrupt`.

Each attribute override and each model lock is a `Patch` on one process-wide stack. An entry point, decorated with
`undo_patches_on_exit`, closes the patches that its call left open.

`KeyboardInterrupt` can be raised between any two bytecodes, so no `finally` is certain to run. A patch is therefore
pushed before it is applied, and its undo function is idempotent and handles a partly applied patch.
"""

import operator
import os
import sys
import threading
import traceback
from collections.abc import Callable, Collection, Container, Iterable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import wraps
from threading import get_ident
from types import ModuleType
from typing import Any, cast
from weakref import WeakKeyDictionary

import torch
from torch.overrides import TorchFunctionMode

from s2fast.utils.dict_watcher import get_dict_watcher
from s2fast.utils.thread_waits import StallTimer, is_current_thread_awaited

WAIT_POLL_SECONDS = 0.05  # between two checks whether the holder of a lock has begun to wait for a blocked thread
_ABSENT = object()
MUTEX = threading.RLock()
# The stack, in the order of opening. Each value is the id of the thread that opened the patch.
_OPEN_PATCHES: dict["Patch", int] = {}
# (id(target), attribute name) -> [the original value or _ABSENT, then the value of each open patch]
_ATTRIBUTE_STACKS: dict[tuple[int, str], list[object]] = {}
# Each model's lock: its holder's request, then the waiting ones. It is no attribute, since a model must stay picklable.
_LOCK_QUEUES: WeakKeyDictionary[object, list["LockRequest"]] = WeakKeyDictionary()
# The owners of the exclusive requests in whose `with` statements the current context runs, or was copied.
_EXCLUSIVE_OWNERS: ContextVar[tuple[object, ...]] = ContextVar("s2fast lock owners", default=())


class Patch:
    """A single-use change to third-party state. `open` or `with` calls `apply`, and `close` calls `undo`."""

    def __init__(self, apply: Callable[[], object], undo: Callable[[], object]) -> None:
        self._callbacks: Any = apply, undo

    @property
    def is_active_in_current_thread(self) -> bool:
        return _OPEN_PATCHES.get(self) == get_ident()

    @property
    def is_open(self) -> bool:
        return self in _OPEN_PATCHES

    def open(self) -> None:
        _OPEN_PATCHES[self] = get_ident()
        self._callbacks[0]()

    def close(self, *_: object) -> None:
        with MUTEX:
            if self in _OPEN_PATCHES:
                self._callbacks[1]()
                del _OPEN_PATCHES[self]
            self._callbacks = None  # the closures would keep the model alive

    __enter__, __exit__ = open, close


def join_patches(*patches: Patch) -> Patch:
    """Return a patch that opens `patches` in order, and closes them in reverse."""

    def open_patches() -> None:
        for patch in patches:
            patch.open()

    def close_patches() -> None:
        for patch in reversed(patches):
            patch.close()

    return Patch(open_patches, close_patches)


def undo_patches_on_exit[F: Callable[..., Any]](entry_point: F) -> F:
    """Decorate `entry_point` so that each call closes the patches that it leaves open in its thread."""

    @wraps(entry_point)
    def call_entry_point(*args: Any, **kwargs: Any) -> Any:
        outer_patches = _OPEN_PATCHES.copy()
        try:
            try:
                return entry_point(*args, **kwargs)
            finally:
                _close_patches((get_ident(),), outer_patches)
        finally:  # an interrupt can abort the first attempt
            _close_patches((get_ident(),), outer_patches)

    return cast(F, call_entry_point)


def patch_attribute[T](targets: Collection[T], name: str, make_value: Callable[[T, Any], object]) -> Patch:
    """Return a patch that sets `vars(target)[name]` to `make_value(target, current_value)` for each of `targets`.

    `current_value` is None if the attribute is absent. `make_value` must return a new object, because values are
    removed by identity. Patches of one attribute can be closed in any order.
    """
    assignments: list[tuple[T, object]] = []

    def apply_patch() -> None:
        with MUTEX:
            for target in targets:
                attributes = vars(target)
                assignments.append((target, value := make_value(target, attributes.get(name))))
                _ATTRIBUTE_STACKS.setdefault((id(target), name), [attributes.get(name, _ABSENT)]).append(value)
                _set_attribute(target, name, value)

    def undo_patch() -> None:
        for target, value in assignments:
            if (stack := _ATTRIBUTE_STACKS.get(key := (id(target), name))) is not None:
                stack[1:] = [other for other in stack[1:] if other is not value]
                _set_attribute(target, name, stack[-1])
                if len(stack) == 1:
                    del _ATTRIBUTE_STACKS[key]

    return Patch(apply_patch, undo_patch)


def _set_attribute(target: object, name: str, value: object) -> None:
    """Write to `vars(target)`, or delete from it for `_ABSENT`. On a module, `watch_dicts` does not count that."""
    attributes = vars(target)
    watcher = get_dict_watcher() if isinstance(target, torch.nn.Module | ModuleType) else None
    if value is not _ABSENT:
        (watcher.set_item if watcher else operator.setitem)(attributes, name, value)
    elif name in attributes:
        (watcher.delete_item if watcher else operator.delitem)(attributes, name)


def watch_dicts(dictionaries: Iterable[dict[Any, Any]] = ()) -> int | None:
    """Watch `dictionaries`, and return the number of writes to all watched dictionaries, or None if it is unknown.

    Writes by `patch_attribute` are not counted.
    """
    with MUTEX:
        if (watcher := get_dict_watcher()) is None:
            return None
        watcher.add_dicts(dictionaries)
        return watcher.get_write_count()


def get_unpatched_value(target: object, name: str) -> Any:
    """Return `vars(target).get(name)` as it would be without any `patch_attribute`."""
    with MUTEX:
        value = _ATTRIBUTE_STACKS.get((id(target), name), [vars(target).get(name)])[0]
    return None if value is _ABSENT else value


def get_patched_ids() -> set[int]:
    """Return the id of each object that has an open `patch_attribute`."""
    with MUTEX:
        return {target_id for target_id, _ in _ATTRIBUTE_STACKS}


def get_unpatched_attributes(target: object) -> dict[str, Any]:
    """Return a copy of `vars(target)` as it would be without any `patch_attribute`."""
    with MUTEX:
        attributes = dict(vars(target))
        for name in {name for _, name in _ATTRIBUTE_STACKS} & attributes.keys():
            if (stack := _ATTRIBUTE_STACKS.get((id(target), name))) is not None:
                attributes[name] = stack[0]
                if stack[0] is _ABSENT:
                    del attributes[name]
    return attributes


class LockRequest:
    """One thread's entry in the queue of a model's lock. An exclusive one is not lent to a thread that it waits for."""

    def __init__(self, queue: list["LockRequest"], owner: object, is_exclusive: bool = False) -> None:
        self.thread_id, self.owner, self._queue, self.is_exclusive = get_ident(), owner, queue, is_exclusive
        self.grant_count, self._stall_timer = 0, StallTimer()
        self.completion_lock = threading.Lock()
        self.completion_lock.acquire()

    def enqueue_request(self) -> None:
        with MUTEX:
            self._queue.append(self)

    def release_lock(self) -> None:
        if self in self._queue:
            self._queue.remove(self)
            self.completion_lock.release()

    def wait_for_lock(self) -> None:
        """Block until this request is first. It overtakes a holder that shares the lock, awaits this thread or stalls.

        A request that has lent the lock never overtakes the borrower, whose state is on the scheduler until it ends.
        """
        while True:
            with MUTEX:
                if (holder := self._queue[0]) is self or self._can_overtake(holder):
                    self._queue[:] = self, *(request for request in self._queue if request is not self)
                    self.grant_count += 1
                    return
            if holder.completion_lock.acquire(timeout=WAIT_POLL_SECONDS):
                holder.completion_lock.release()

    def _can_overtake(self, holder: "LockRequest") -> bool:
        if _can_share_lock(self._queue, self.owner):
            return True
        if self.grant_count or any(request.is_exclusive and request.grant_count for request in self._queue):
            return False
        thread_ids, progress = _get_holding_threads(self._queue), (id(holder), holder.grant_count)
        is_stalled = self._stall_timer.poll_timeout(thread_ids, progress, excluded_code=self.wait_for_lock.__code__)
        return is_stalled or is_current_thread_awaited(thread_ids)


def acquire_model_locks(models: Iterable[object], owner: object = None) -> None:
    """Block until this thread holds the lock of each of `models`. The enclosing entry point releases them on exit.

    The locks are reentrant, and threads with the same `owner` hold them together. A holder that waits for this thread
    loses them until this thread has finished, and must call this function again before it uses a model.
    """
    for queue in _get_lock_queues(models):
        request = next((x for x in queue.copy() if x.thread_id == get_ident()), None) if owner is None else None
        if request is None:
            request = LockRequest(queue, owner or object())
            Patch(request.enqueue_request, request.release_lock).open()
        request.wait_for_lock()


@contextmanager
def hold_exclusive_locks(models: Iterable[object]) -> Iterator[None]:
    """Hold the lock of each of `models`. Only this thread, and those with a copy of its context, can acquire them."""
    owner, outer_owners, patches = object(), _EXCLUSIVE_OWNERS.get(), []
    try:
        for queue in _get_lock_queues(models):
            request = LockRequest(queue, owner, is_exclusive=True)
            patches.append(Patch(request.enqueue_request, request.release_lock))
            patches[-1].open()
            request.wait_for_lock()
        _EXCLUSIVE_OWNERS.set((*outer_owners, owner))
        yield
    finally:
        for patch in reversed(patches):
            patch.close()
        _EXCLUSIVE_OWNERS.set(outer_owners)


def are_model_locks_available(models: Iterable[object], owner: object) -> bool:
    """Return whether `acquire_model_locks(models, owner)` would not block."""
    with MUTEX:
        return all(_can_share_lock(queue, owner) for queue in filter(None, map(_LOCK_QUEUES.get, models)))


def _get_lock_queues(models: Iterable[object]) -> list[list[LockRequest]]:
    """Return the queue of each of `models`, in a global order that prevents deadlock between threads."""
    return sorted((_LOCK_QUEUES.setdefault(model, []) for model in models), key=id)


def _can_share_lock(queue: list[LockRequest], owner: object) -> bool:
    return queue[0].owner in (owner, *_EXCLUSIVE_OWNERS.get()) or get_ident() in _get_holding_threads(queue)


def _get_holding_threads(queue: list[LockRequest]) -> list[int]:
    return [request.thread_id for request in queue if request.owner is queue[0].owner]


def enter_function_mode(mode: TorchFunctionMode) -> Patch:
    """Return a patch that enters `mode`. PyTorch's mode stack is thread-local, so only this thread can undo it."""
    stack_depth, thread_id = torch._C._len_torch_function_stack(), get_ident()

    def exit_mode() -> None:
        # PyTorch pops the mode in a context manager while it dispatches. If that was interrupted, it pushes the mode
        # again when its frame is freed, which must happen before the stack is unwound here.
        for frame, _ in traceback.walk_tb(sys.exc_info()[2]):
            if frame.f_globals.get("__name__") == "contextlib":
                with suppress(RuntimeError):  # the frame is still executing
                    frame.clear()
        while get_ident() == thread_id and torch._C._len_torch_function_stack() > stack_depth:
            mode.__exit__(None, None, None)

    return Patch(mode.__enter__, exit_mode)


def _close_patches(thread_ids: Container[int], excluded: Container[Patch] = ()) -> None:
    for patch, thread_id in reversed(_OPEN_PATCHES.copy().items()):
        if thread_id in thread_ids and patch not in excluded:
            patch.close()


def _reset_after_fork() -> None:
    """Close the patches of the other threads, which do not exist in the child process and so cannot close them."""
    MUTEX.release()
    _close_patches(set(_OPEN_PATCHES.values()) - {get_ident()})


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=MUTEX.acquire, after_in_parent=MUTEX.release, after_in_child=_reset_after_fork)
