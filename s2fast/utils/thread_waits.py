"""Detects from their stacks that one thread waits for another. If that one needs the first one's lock, both would hang.

A thread *awaits* a `Thread`, `Future`, `Event` or `Queue` while it blocks on it. A thread *signals* its own `Thread`,
and each object that a function on its stack references and has yet to set or fill. A wait on anything else, such as
a raw lock or an event loop, does not show its signaling thread, so it is detected by a timeout.
"""

import dis
import sys
import threading
import time
import traceback
from collections.abc import Iterable
from concurrent import futures
from contextlib import suppress
from functools import lru_cache
from queue import Queue
from types import CodeType, FrameType

BLOCKING_CODES = frozenset(
    function.__code__
    for function in (
        *(threading.Thread.join, threading.Event.wait, Queue.get),
        *(futures.Future.result, futures.Future.exception, futures.wait, futures.as_completed),
    )
)
POLLING_NAMES = frozenset(("is_alive", "done"))  # of `Thread` and `Future`
SIGNALING_NAMES = frozenset(("set", "set_result", "put", "put_nowait"))
# Waits of locks, queues, sockets and event loops end in one of these calls. A wait for the GPU does not.
WAITING_NAMES = frozenset(("acquire", "__enter__", "get", "select", "poll", "recv", "sleep"))
STALL_TIMEOUT_SECONDS = 5.0


class StallTimer:
    """Measures for how long threads have stayed in the same calls of `WAITING_NAMES`."""

    def __init__(self) -> None:
        self._state: object = None
        self._start_time = 0.0

    def poll_timeout(self, thread_ids: Iterable[int], progress: object, excluded_code: CodeType) -> bool:
        """Return whether the threads' positions and `progress` have not changed for `STALL_TIMEOUT_SECONDS`.

        A wait in `excluded_code` does not count.
        """
        frames = list(filter(None, map(sys._current_frames().get, thread_ids)))
        is_waiting = all(
            frame.f_code is not excluded_code and frame.f_lasti in _find_call_offsets(frame.f_code, WAITING_NAMES)
            for frame in frames
        )
        state = progress, [(id(frame), frame.f_lasti) for frame in frames]
        if not (frames and is_waiting) or state != self._state:
            self._state, self._start_time = state, time.monotonic()
        return time.monotonic() - self._start_time > STALL_TIMEOUT_SECONDS


def is_current_thread_awaited(thread_ids: Iterable[int]) -> bool:
    """Return whether one of `thread_ids` waits for the current thread, directly or through other threads."""
    stacks = {key: [frame for frame, _ in traceback.walk_stack(top)] for key, top in sys._current_frames().items()}
    thread_objects = {thread.ident: id(thread) for thread in threading.enumerate()}
    waiting_ids = [thread_id for thread_id in thread_ids if stacks.get(thread_id)]
    for waiting_id in waiting_ids:  # the list grows
        if awaited_objects := _find_awaited_objects(stacks[waiting_id]):
            waiting_ids += [
                thread_id
                for thread_id, stack in stacks.items()
                if thread_id not in waiting_ids
                and awaited_objects & {thread_objects.get(thread_id), *_find_signaled_objects(stack)}
            ]
    stacks.clear()  # it references this frame
    return threading.get_ident() in waiting_ids


def _find_awaited_objects(stack: list[FrameType]) -> set[int]:
    """Return the ids of the objects that the innermost function of `stack` blocks on or polls."""
    if POLLING_NAMES.intersection(stack[0].f_code.co_names) and stack[0].f_code not in BLOCKING_CODES:
        candidates = _find_referenced_objects(stack[0])
        return {id(x) for x in candidates if issubclass(type(x), threading.Thread | futures.Future)}
    arguments = (frame.f_locals for frame in stack if frame.f_code in BLOCKING_CODES)
    return {id(x) for values in arguments for x in _flatten_collections([values.get("self") or values.get("fs", ())])}


def _find_signaled_objects(stack: list[FrameType]) -> set[int]:
    frames = (x for x in stack if x.f_lasti < max(_find_call_offsets(x.f_code, SIGNALING_NAMES), default=-1))
    return {id(x) for frame in frames for x in _find_referenced_objects(frame)}


@lru_cache(maxsize=256)
def _find_call_offsets(code: CodeType, names: frozenset[str]) -> frozenset[int]:
    """Return the offset of each instruction that calls a method or a global function in `names`."""
    offsets, call_starts = set(), set()
    for instruction in dis.get_instructions(code):
        # A method is loaded before its arguments are evaluated. The load and the call start at one source position.
        start = instruction.positions and (instruction.positions.lineno, instruction.positions.col_offset)
        name = instruction.argrepr if instruction.opname == "LOAD_SPECIAL" else instruction.argval
        if instruction.opname in ("LOAD_ATTR", "LOAD_GLOBAL", "LOAD_SPECIAL") and name in names:
            call_starts.add(start)
        is_enter = instruction.opname == "BEFORE_WITH" and "__enter__" in names  # before Python 3.14
        if is_enter or (instruction.opname.startswith("CALL") and start in call_starts):
            offsets.add(instruction.offset)
    return frozenset(offsets)


def _find_referenced_objects(frame: FrameType) -> list[object]:
    """Return the variables of `frame`, those of their attributes that its code names, and the items of both."""
    names = frame.f_code.co_names
    variables = [*frame.f_locals.values(), *(frame.f_globals[name] for name in names if name in frame.f_globals)]
    for variable in variables.copy():
        with suppress(AttributeError):
            attributes = object.__getattribute__(variable, "__dict__")  # runs no `__getattr__`
            variables += [attributes[name] for name in names if name in attributes]
    return _flatten_collections(variables)


def _flatten_collections(values: list[object]) -> list[object]:
    """Replace each list, tuple and set in `values` with its items, and each dict with its keys."""
    return [x for value in values for x in (tuple(value) if isinstance(value, list | tuple | set | dict) else [value])]
