"""The lifetime of a pipeline call: the locks that it holds, the calls nested in it, and its suspension.

A call runs in *segments*: one for an ordinary call, and one for each resumption of a generator or a coroutine. It has
its patches and its model locks only during a segment. A *root* is a call that is nested in no other. Its nested calls,
such as `super().__call__` in any thread, share its locks and its runner, and run one at a time.
"""

import time
import weakref
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from functools import cached_property, partial
from threading import get_ident
from typing import Any

from s2fast.description import Description
from s2fast.errors import UnsupportedError
from s2fast.options import Options
from s2fast.pipelines.components import Pipeline, find_schedulers, find_transformers
from s2fast.pipelines.interceptor import InterceptorFactory, PipelineInterceptor
from s2fast.pipelines.lock import pop_lock_wait
from s2fast.pipelines.sampling_state import SamplingStateSwap
from s2fast.run import Run
from s2fast.settings import CallArgument
from s2fast.utils.patching import MUTEX, Patch, acquire_model_locks, are_model_locks_available, undo_patches_on_exit

# An ordered set of the calls that have begun and not ended. An abandoned generator leaves it when it is freed.
_OPEN_CALLS: weakref.WeakKeyDictionary["PipelineCall", None] = weakref.WeakKeyDictionary()
# asyncio copies the context to its tasks and worker threads.
_CURRENT_CALL: ContextVar[weakref.ref["PipelineCall"] | None] = ContextVar("s2fast call", default=None)


class PipelineCall:
    """One call of a compiled pipeline.

    Args:
        interceptor_factory: Nested calls use it too, since calibration observes their loops through it.
        create_interceptor: Runs in the first segment, since it needs the model locks.
        publish_run: Sets `last_run` for the current thread or task.
        outer: The call in which this one is nested.
        can_delegate: Whether the `__call__` that runs is not diffusers' own, and so may start a worker thread.

    Attributes:
        lacks_generator: Whether `s2_seed` is "generator" and the call has none. A nested call may then supply one.
        lock_wait_seconds: The total wait for the model locks, including that of an enclosing `s2fast.lock`.
        settings_arguments: The result of `get_settings_arguments`. A nested call shares it, and adds what it lacks.
    """

    def __init__(
        self,
        pipe: Pipeline,
        options: Options,
        description: Description,
        interceptor_factory: InterceptorFactory,
        create_interceptor: Callable[[], PipelineInterceptor],
        publish_run: Callable[[Run | None], None],
        outer: "PipelineCall | None",
        can_delegate: bool,
    ) -> None:
        self.pipe, self.options, self.interceptor_factory = pipe, options, interceptor_factory
        self.description, self._create_interceptor, self._publish_run = description, create_interceptor, publish_run
        self.outer, self.can_delegate = outer, can_delegate
        self._is_open = self.is_suspended = self.has_worker = self.lacks_generator = False
        self.lock_wait_seconds = 0.0
        self.settings_arguments: dict[str, CallArgument] = outer.settings_arguments if outer else {}
        self._wait_start_time: float | None = None  # of the next segment, if a coroutine polls for the locks
        # Of a root, for itself and its nested calls.
        self.segment_threads: dict[object, int] = {}
        self.state_swap = SamplingStateSwap()

    @cached_property
    def interceptor(self) -> PipelineInterceptor:
        return self._create_interceptor()

    @property
    def can_resume(self) -> bool:
        """Whether `run_segment` would not block. The first query starts the segment's wait."""
        self._wait_start_time = self._wait_start_time or time.perf_counter()
        return are_model_locks_available(find_transformers(self.pipe, self.description), self._root)

    def run_segment[T](self, function: Callable[[], T]) -> T:
        """Return `function()` with S²-Guidance. The call stays open unless `function` calls `finish_call` or raises."""
        enclosing_calls = (call for call in _get_open_calls() if self._would_be_intercepted_by(call))
        if enclosing_call := next(enclosing_calls, None):
            # The patches that this reopens must outlast the segment, so it runs outside `undo_patches_on_exit`.
            return enclosing_call.interceptor.call_unpatched(self._run_patched, function)
        return self._run_patched(function)

    def invoke_callback(self, callback: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        return self.interceptor.invoke_callback(callback, *args, **kwargs)

    def finish_call(self) -> None:
        """End the call. Raise `UnsupportedError` if S² was not applied to its loop."""
        if self.has_worker and any(thread_id != get_ident() for thread_id in [*self.segment_threads.values()]):
            self.interceptor.loop.ignore_current_timesteps()  # they belong to a worker that outlasts this call
        self.interceptor.finish_call()
        self.close_call()
        self._publish_run(self.interceptor.runner.record)

    def close_call(self, error: BaseException | None = None) -> None:
        """End the call if it is open, without a check, as when its generator is closed early."""
        if self._is_open:
            self._mark_closed()
            if error is not None:
                self._publish_run(None)
            try:
                self.interceptor.runner.finish_run(error)
            except BaseException:
                self._publish_run(None)
                raise

    @property
    def _root(self) -> "PipelineCall":
        return self.outer._root if self.outer else self

    @undo_patches_on_exit
    def _run_patched[T](self, function: Callable[[], T]) -> T:
        root, segment, previous_call = self._root, object(), _CURRENT_CALL.get()
        start_time, self._wait_start_time = self._wait_start_time or time.perf_counter(), None
        acquire_model_locks(find_transformers(self.pipe, self.description), owner=root)
        self.lock_wait_seconds += time.perf_counter() - start_time
        if root is not self:
            acquire_model_locks([root])
        Patch(partial(root._enter_segment, segment), partial(root._exit_segment, segment)).open()
        Patch(partial(_CURRENT_CALL.set, weakref.ref(self)), partial(_CURRENT_CALL.set, previous_call)).open()
        interceptor, is_resumed = self.interceptor, self.is_suspended
        if root is self and not interceptor.runner.is_internal_run:
            self.lock_wait_seconds += pop_lock_wait()
            interceptor.runner.record.lock_wait_seconds = self.lock_wait_seconds
        Patch(self._mark_running, self._end_segment).open()
        try:
            interceptor.attach_patches(is_resumed)
            result = function()
        except BaseException as error:
            self.close_call(error)
            raise
        if self._is_open:
            self.is_suspended = True
            self._publish_run(interceptor.runner.record)
        return result

    def _mark_running(self) -> None:
        self._is_open, self.is_suspended, _OPEN_CALLS[self] = True, False, None

    def _end_segment(self) -> None:
        if not self.is_suspended:  # the call has ended, or an interrupt has skipped `close_call`
            self._mark_closed()
        if self.outer and self.outer.has_worker:
            self.outer.interceptor.loop.ignore_current_timesteps()

    def _mark_closed(self) -> None:
        self._is_open = self.is_suspended = False
        _OPEN_CALLS.pop(self, None)
        self.interceptor.close_call()

    def _enter_segment(self, segment: object) -> None:
        with MUTEX:
            is_first, self.segment_threads[segment] = not self.segment_threads, get_ident()
            if is_first:
                # A call in this thread encloses this one, and sees its changes as it would without s2fast.
                roots = (call for call in _get_open_calls() if call.outer is None and not call._is_running_here)
                self.state_swap.swap_in(self.pipe, [(root.pipe, root.state_swap) for root in roots])

    def _exit_segment(self, segment: object) -> None:
        with MUTEX:
            self.segment_threads.pop(segment, None)
            if not self.segment_threads:
                self.state_swap.swap_out()

    @property
    def _is_running_here(self) -> bool:
        return get_ident() in [*self._root.segment_threads.values()]

    def _would_be_intercepted_by(self, other: "PipelineCall") -> bool:
        """Return whether the patches of `other`, in whose own code this call is made, cover this call's components."""
        if other is self or not other.interceptor.is_attached_in_current_thread:
            return False
        if other.pipe is self.pipe:
            return True
        component_ids, other_ids = (
            set(map(id, (*find_transformers(call.pipe, call.description), *find_schedulers(call.pipe))))
            for call in (self, other)
        )
        return not other.interceptor.is_in_transformer_call and not component_ids.isdisjoint(other_ids)

    @staticmethod
    @undo_patches_on_exit
    def find_outer_call(pipe: Pipeline, description: Description, can_block: bool) -> "PipelineCall | None":
        """Return the call of `pipe` whose own code, and not a callback, makes a new call or waits for it."""
        if not (calls := [call for call in _get_open_calls() if call.pipe is pipe]):
            return None
        if outer := next((call for call in calls if call.interceptor.is_attached_in_current_thread), None):
            outer.can_delegate = False
            return outer
        if not can_block:
            return None
        acquire_model_locks(find_transformers(pipe, description))  # a call that still runs then waits for this thread
        waiting_calls = (call for call in calls if call.interceptor.is_attached)
        if outer := next((call for call in waiting_calls if not call.interceptor.is_in_transformer_call), None):
            outer.has_worker = True
        return outer

    @staticmethod
    def find_delegating_call(pipe: Pipeline, overrides: Mapping[str, object]) -> "PipelineCall | None":
        """Return the call of `pipe` from another thread or task on whose behalf `super().__call__` runs.

        `overrides` has each per-call option that `super().__call__` has received, or None for it.
        """
        calls = [call for call in _get_open_calls() if call.pipe is pipe and not call._is_running_here]
        if (reference := _CURRENT_CALL.get()) and (context_call := reference()) in calls:
            calls = [context_call]
        else:
            calls = [call for call in calls if call.can_delegate and not call.interceptor.loop.session.has_started]
            running_calls = [call for call in calls if not call.is_suspended]
            calls = running_calls + [call for call in calls if call.is_suspended and not call.has_worker] or calls
        for name, value in overrides.items():
            if value is None and len(values := {getattr(call.options, name) for call in calls}) > 1:
                raise UnsupportedError(
                    f"A worker thread of {type(pipe).__name__} called super().__call__ while calls with {name} in "
                    f"{values} are unfinished, so its own value is unknown. Start the worker with "
                    "contextvars.copy_context().run."
                )
        if calls:
            calls[0].has_worker = True
        return calls[0] if calls else None


def _get_open_calls() -> list[PipelineCall]:
    return [call for reference in _OPEN_CALLS.keyrefs() if (call := reference()) is not None]
