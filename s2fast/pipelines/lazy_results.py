"""Wraps a result of `__call__` that runs the denoising loop later, such as a generator or a coroutine."""

import asyncio
import gc
import inspect
import io
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Generator, Iterator, Sized
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from functools import partial, wraps
from types import FunctionType
from typing import Any

from s2fast.errors import UnsupportedError
from s2fast.pipelines.call import PipelineCall
from s2fast.pipelines.tape import resolve_traced, unwrap_traced
from s2fast.utils.call_args import get_leaves, map_leaves

LOCK_POLL_SECONDS = 0.01  # a coroutine must not block its event loop while another thread has the model
CONTAINER_ITERATOR_TYPES = frozenset(map(type, (iter([0]), iter((0,)), iter(range(1)), reversed([0]))))

type Wrapper = Callable[[Any, PipelineCall], Any]


def is_lazy_function(function: object) -> bool:
    """Return whether a call of `function` runs none of its code."""
    flags = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
    return inspect.isfunction(function) and bool(function.__code__.co_flags & flags)


def run_function(function: Callable[[], Any], call: PipelineCall) -> Any:
    """Return `function()` from a segment of `call`. That ends `call`, unless the result has a lazy part."""
    return call.run_segment(lambda: _finish_or_wrap(function(), call))


def wrap_lazy_function_result(result: object, call: PipelineCall) -> Any:
    """Wrap a generator, a coroutine or an asynchronous generator that has not started."""
    if isinstance(result, Generator):
        return _drive_generator(result, call)
    return _wrap_async_generator(result, call) if isinstance(result, AsyncGenerator) else _wrap_awaitable(result, call)


def consume_result(result: Any) -> Any:
    """Run a lazy `result` to its end, and return its return value or else its last item."""
    if isinstance(result, Future):
        return consume_result(result.result())
    if isinstance(result, Awaitable | AsyncIterator):
        if _has_running_event_loop():
            if inspect.iscoroutine(result):
                result.close()
            raise UnsupportedError(
                "warmup and calibrate cannot await this pipeline's __call__ inside a running event loop. Call them "
                "through asyncio.to_thread."
            )
        return consume_result(asyncio.run(_consume_async(result)))
    if not isinstance(result, Iterator):
        return result
    item = None
    try:
        while True:
            item = next(result)
    except StopIteration as stop:
        return item if stop.value is None else stop.value


async def _consume_async(result: Any) -> Any:
    if isinstance(result, Awaitable):
        return await result
    last_item = None
    async for item in result:
        last_item = item
    return last_item


def _finish_or_wrap(result: Any, call: PipelineCall) -> Any:
    has_steps = bool(call.interceptor.runner.recorder.step_count)
    if not any(_select_wrapper(leaf, has_steps) for leaf in get_leaves(result)):
        call.finish_call()
        return result
    return map_leaves(lambda x: wrapper(x, call) if (wrapper := _select_wrapper(x, has_steps)) else x, result)


def _select_wrapper(value: object, has_steps: bool) -> Wrapper | None:
    """Return None unless `value` is lazy. A function or an iterable counts only if the call has run no step yet."""
    if isinstance(value, Future):
        return _wrap_future
    if asyncio.isfuture(value):
        return lambda future, call: asyncio.ensure_future(_wrap_awaitable(future, call))
    if isinstance(value, Generator | AsyncGenerator | Awaitable):
        return wrap_lazy_function_result
    if isinstance(value, AsyncIterator):
        return AsyncIteratorProxy
    if isinstance(value, Iterator) and not isinstance(value, io.IOBase):
        return None if _is_container_iterator(value) else IteratorProxy
    if has_steps or isinstance(value, Sized):
        return None
    if isinstance(value, FunctionType | partial):
        return lambda function, call: wraps(function)(lambda *a, **k: run_function(partial(function, *a, **k), call))
    return IterableProxy if inspect.isgeneratorfunction(getattr(type(value), "__iter__", None)) else None


def _is_container_iterator(iterator: object) -> bool:
    """Return whether `iterator` only yields items that a built-in container already has, and so runs no loop."""
    if type(iterator) not in (enumerate, zip):
        return type(iterator) in CONTAINER_ITERATOR_TYPES
    return all(_is_container_iterator(x) for x in get_leaves(gc.get_referents(iterator)) if isinstance(x, Iterator))


def _advance_iterator(function: Callable[[], Any], call: PipelineCall, is_last_stop: bool = True) -> tuple[bool, Any]:
    """Run `function` as a segment. Return false and its item, or true and the value of its `StopIteration`."""

    def get_outcome() -> tuple[bool, Any]:
        try:
            return False, _unwrap_item(function())
        except StopIteration as stop:
            return True, _finish_or_wrap(stop.value, call) if is_last_stop else _unwrap_item(stop.value)
        except StopAsyncIteration:
            call.finish_call()
            raise

    return call.run_segment(get_outcome)


def _unwrap_item(item: Any) -> Any:
    """Return `item` without traced tensors. It is the same object if it has none."""
    map_leaves(resolve_traced, item)
    return map_leaves(unwrap_traced, item) if any(unwrap_traced(x) is not x for x in get_leaves(item)) else item


def _drive_generator(
    generator: Generator[Any, Any, Any], call: PipelineCall, is_async: bool = False, is_last_stop: bool = True
) -> Generator[Any, Any, Any]:
    """Like `yield from generator`, with each resumption as a segment of `call`."""
    resume = partial(generator.send, None)
    try:
        while True:
            while is_async and not call.can_resume and _has_running_event_loop():
                try:
                    yield from asyncio.sleep(LOCK_POLL_SECONDS).__await__()
                except asyncio.CancelledError as error:
                    resume = partial(generator.throw, error)
            has_stopped, value = _advance_iterator(resume, call, is_last_stop)
            if has_stopped:
                return value
            try:
                resume = partial(generator.send, (yield value))
            except GeneratorExit:
                raise
            except BaseException as error:
                resume = partial(generator.throw, error)
    except GeneratorExit:  # not in a segment, since the garbage collector must not wait for a lock
        generator.close()
        call.close_call()
        raise


class SegmentedAwaitable:
    """Awaits `awaitable`, with the code between two suspensions as a segment of `call`."""

    def __init__(self, awaitable: Awaitable[Any], call: PipelineCall, is_last_stop: bool) -> None:
        self._generator = _drive_generator(awaitable.__await__(), call, True, is_last_stop)

    def __await__(self) -> Generator[Any, Any, Any]:
        return self._generator


async def _wrap_awaitable(awaitable: Any, call: PipelineCall) -> Any:
    return await SegmentedAwaitable(awaitable, call, is_last_stop=True)


async def _wrap_async_generator(generator: AsyncGenerator[Any, Any], call: PipelineCall) -> AsyncGenerator[Any, Any]:
    resumption = generator.asend(None)
    while True:
        try:
            item = await SegmentedAwaitable(resumption, call, is_last_stop=False)
        except StopAsyncIteration:
            return
        try:
            resumption = generator.asend((yield item))
        except GeneratorExit:
            await generator.aclose()
            call.close_call()
            raise
        except BaseException as error:
            resumption = generator.athrow(error)


def _wrap_future(future: Future[Any], call: PipelineCall) -> Future[Any]:
    """Return a future that has the outcome of `future`, or the error of `call.finish_call`."""

    def copy_outcome(_: object) -> None:
        with suppress(InvalidStateError):  # the caller has cancelled `checked_future`
            try:
                result = future.result()
                call.finish_call()
            except BaseException as error:
                call.close_call(error)
                checked_future.set_exception(error)
            else:
                checked_future.set_result(result)

    checked_future: Future[Any] = Future()
    checked_future.add_done_callback(lambda _: future.cancel())
    future.add_done_callback(copy_outcome)
    return checked_future


class ResultProxy:
    """Forwards attribute reads to `target`."""

    _target: Any = None  # `copy` reads attributes before it has set any

    def __init__(self, target: Any, call: PipelineCall) -> None:
        self._target, self._call = target, call

    def __getattr__(self, name: str) -> Any:
        return getattr(self._target, name)


class IterableProxy(ResultProxy):
    def __iter__(self) -> Iterator[Any]:
        return _drive_generator(iter(self._target), self._call)


class IteratorProxy(ResultProxy, Iterator[Any]):
    def __next__(self) -> Any:
        has_stopped, value = _advance_iterator(self._target.__next__, self._call)
        if has_stopped:
            raise StopIteration(value)
        return value


class AsyncIteratorProxy(ResultProxy, AsyncIterator[Any]):
    async def __anext__(self) -> Any:
        return await SegmentedAwaitable(anext(self._target), self._call, is_last_stop=False)


def _has_running_event_loop() -> bool:
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return False
    return True
