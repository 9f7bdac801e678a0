"""A call that waits for another thread's call on the same transformer. Each wait has a timeout, so a deadlock fails."""

import asyncio
import contextvars
import copy
import math
import threading
import time
from concurrent import futures
from functools import cache, partial
from queue import Queue, SimpleQueue

import diffusers
import pytest
import torch

import s2fast
from s2fast.utils import thread_waits
from tests.support.tiny import PipelineCase, make_case

TIMEOUT_SECONDS = 10


def make_small_case(cls=diffusers.StableDiffusion3Pipeline):
    case = make_case("sd3", depth=3, steps=2, size=(16, 16))
    case.pipe.__class__ = cls
    return case.compile(backend="stock")


@cache
def get_serial_result(**overrides):
    return make_small_case()(**overrides)


def start_thread(function):
    (thread := threading.Thread(target=function, daemon=True)).start()
    return thread


def wait_by_join(function):
    results = []
    start_thread(lambda: results.append(function())).join(TIMEOUT_SECONDS)
    return results[0]


def wait_by_polling(function):
    results, deadline = [], time.monotonic() + TIMEOUT_SECONDS
    thread = start_thread(lambda: results.append(function()))
    while thread.is_alive() and time.monotonic() < deadline:
        time.sleep(0.01)
    return results[0]


def submit_function(function):
    executor = futures.ThreadPoolExecutor(1)
    future = executor.submit(function)
    executor.shutdown(wait=False)
    return future


def wait_by_event(function):
    results, is_done = [], threading.Event()
    start_thread(lambda: (results.append(function()), is_done.set()))
    is_done.wait(TIMEOUT_SECONDS)
    return results[0]


def wait_by_queue(function, queue_class=Queue):
    results = queue_class()
    start_thread(lambda: results.put(function()))
    return results.get(timeout=TIMEOUT_SECONDS)


def wait_by_raw_lock(function):
    results, lock = [], threading.Lock()
    lock.acquire()
    start_thread(lambda: (results.append(function()), lock.release()))
    lock.acquire(timeout=TIMEOUT_SECONDS)
    return results[0]


def wait_by_flag(function):
    results, deadline = [], time.monotonic() + TIMEOUT_SECONDS
    start_thread(lambda: results.append(function()))
    while not results and time.monotonic() < deadline:
        time.sleep(0.1)
    return results[0]


def wait_by_event_loop(function):
    async def await_result():
        return await asyncio.wait_for(asyncio.wrap_future(submit_function(function)), TIMEOUT_SECONDS)

    return asyncio.run(await_result())


WAIT_FUNCTIONS = {
    "join": wait_by_join,
    "polling": wait_by_polling,
    "future": lambda function: submit_function(function).result(TIMEOUT_SECONDS),
    "as_completed": lambda function: next(futures.as_completed([submit_function(function)], TIMEOUT_SECONDS)).result(),
    "event": wait_by_event,
    "queue": wait_by_queue,
    "two threads": lambda function: wait_by_join(partial(wait_by_queue, function)),
}
UNATTRIBUTED_WAIT_FUNCTIONS = {
    "raw lock": wait_by_raw_lock,
    "flag": wait_by_flag,
    "simple queue": partial(wait_by_queue, queue_class=SimpleQueue),
    "event loop": wait_by_event_loop,
}


@pytest.mark.parametrize("wait", WAIT_FUNCTIONS | UNATTRIBUTED_WAIT_FUNCTIONS)
def test_callback_can_wait_for_a_sibling_that_shares_the_transformer_and_scheduler(wait, monkeypatch):
    monkeypatch.setattr(thread_waits, "STALL_TIMEOUT_SECONDS", math.inf if wait in WAIT_FUNCTIONS else 0.2)
    case, results = make_small_case(), []
    sibling = PipelineCase(copy.copy(case.pipe), case.arguments | {"num_inference_steps": 1})

    def call_sibling(pipe, step, *_):
        if step == 0:
            results.append((WAIT_FUNCTIONS | UNATTRIBUTED_WAIT_FUNCTIONS)[wait](sibling))
        return {}

    assert torch.equal(case(callback_on_step_end=call_sibling), get_serial_result())
    assert torch.equal(results[0], get_serial_result(num_inference_steps=1))


def test_block_hook_can_wait_for_the_same_pipeline():
    case, results = make_small_case(), []

    def call_again(*_):
        hook.remove()
        results.append(wait_by_join(partial(case, guidance_scale=2.0)))

    hook = case.model.transformer_blocks[1].register_forward_hook(call_again)
    assert torch.equal(case(), get_serial_result())
    assert torch.equal(results[0], get_serial_result(guidance_scale=2.0))


def test_custom_call_can_call_a_sibling_in_its_own_thread():
    class TwoStagePipeline(diffusers.StableDiffusion3Pipeline):
        def __call__(self, **arguments):
            results.append(sibling())
            return super().__call__(**arguments)

    case, results = make_small_case(TwoStagePipeline), []
    sibling = PipelineCase(diffusers.StableDiffusion3Pipeline(**case.pipe.components), case.arguments)
    sibling.compile(backend="stock")
    assert torch.equal(case(), get_serial_result()) and torch.equal(results[0], get_serial_result())


def test_independent_thread_does_not_run_while_a_callback_waits_for_something_else():
    case, events, is_resumed = make_small_case(), [], threading.Event()
    is_paused = threading.Event()

    def pause_call(*_):
        is_paused.set()
        is_resumed.wait(0.1)
        events.append("first")
        return {}

    def call_when_paused():
        is_paused.wait(TIMEOUT_SECONDS)
        return case(callback_on_step_end=lambda *_: events.append("second") or {})

    future = submit_function(call_when_paused)
    results = case(callback_on_step_end=pause_call), future.result(TIMEOUT_SECONDS)
    assert events == ["first"] * 2 + ["second"] * 2 and all(torch.equal(x, get_serial_result()) for x in results)


@pytest.mark.parametrize("is_waiting", [False, True])
def test_call_that_computes_or_advances_is_not_stalled(is_waiting, monkeypatch):
    def pause_call(*_):
        has_started.set()
        deadline = time.monotonic() + 0.2
        while time.monotonic() < deadline:
            time.sleep(0.2) if is_waiting else torch.ones(300, 300).matrix_power(8)
        events.append("first")
        return {}

    monkeypatch.setattr(thread_waits, "STALL_TIMEOUT_SECONDS", 1.0 if is_waiting else 0.01)
    case, events, has_started = make_small_case(), [], threading.Event()
    future = submit_function(partial(case, num_inference_steps=7, callback_on_step_end=pause_call))
    assert has_started.wait(TIMEOUT_SECONDS)
    case(callback_on_step_end=lambda *_: events.append("second") or {})
    future.result(TIMEOUT_SECONDS)
    assert events == ["first"] * 7 + ["second"] * 2


def test_stalled_call_keeps_an_explicit_lock(monkeypatch):
    def pause_call(*_):
        has_started.set()
        time.sleep(0.3)
        events.append("first")
        return {}

    def call_with_lock():
        with s2fast.lock(case.pipe):
            case(callback_on_step_end=pause_call)

    monkeypatch.setattr(thread_waits, "STALL_TIMEOUT_SECONDS", 0.01)
    case, events, has_started = make_small_case(), [], threading.Event()
    future = submit_function(call_with_lock)
    assert has_started.wait(TIMEOUT_SECONDS)
    case(callback_on_step_end=lambda *_: events.append("second") or {})
    future.result(TIMEOUT_SECONDS)
    assert events == ["first"] * 2 + ["second"] * 2


def test_calls_whose_callbacks_poll_one_event_keep_their_scheduler_state():
    """Each thread may set the event, so each one appears to wait for the other."""
    case, is_cancelled, has_started = make_small_case(), threading.Event(), threading.Event()

    def poll_cancellation(*_):
        has_started.set()
        is_cancelled.wait(0.15)
        return {}

    def run_request(step_count):
        try:
            return case(num_inference_steps=step_count, callback_on_step_end=poll_cancellation)
        except Exception:
            is_cancelled.set()
            raise

    first = submit_function(partial(run_request, 2))
    assert has_started.wait(TIMEOUT_SECONDS)
    second = submit_function(partial(run_request, 3))
    results = first.result(TIMEOUT_SECONDS), second.result(TIMEOUT_SECONDS)
    assert all(map(torch.equal, results, (get_serial_result(), get_serial_result(num_inference_steps=3))))


@pytest.mark.parametrize("has_extra_stage", [False, True])
def test_super_call_in_a_worker_thread_gets_the_options_and_the_record(has_extra_stage):
    class ThreadedPipeline(diffusers.StableDiffusion3Pipeline):
        def __call__(self, **arguments):
            if has_extra_stage:
                super().__call__(**arguments | {"generator": None})
            return wait_by_join(partial(super().__call__, **arguments))

    case = make_small_case(ThreadedPipeline)
    result = case(s2_scale=2.0, callback_on_step_end=lambda *_: {})
    assert torch.equal(result, get_serial_result(s2_scale=2.0)) and len(case.run.masks) == 2 + 2 * has_extra_stage


def test_generator_can_stream_previews_from_a_worker_thread():
    class StreamingPipeline(diffusers.StableDiffusion3Pipeline):
        def __call__(self, **arguments):
            def send_preview(pipe, step, timestep, tensors):
                previews.put(tensors["latents"])
                assert was_received.acquire(timeout=TIMEOUT_SECONDS)
                return {}

            previews, was_received = Queue(), threading.Semaphore(0)
            future = submit_function(partial(super().__call__, **arguments, callback_on_step_end=send_preview))
            for _ in range(2):
                yield previews.get(timeout=TIMEOUT_SECONDS)
                was_received.release()
            yield future.result(TIMEOUT_SECONDS).images

    case = make_small_case(StreamingPipeline)
    _, preview, result = case.pipe(**case.make_seeded_arguments({"s2_scale": 2.0}))
    assert torch.equal(result, get_serial_result(s2_scale=2.0)) and torch.equal(preview, result)
    assert len(case.run.masks) == 2


def test_late_workers_of_calls_with_different_options_need_their_context():
    class QueuedPipeline(diffusers.StableDiffusion3Pipeline):
        def __call__(self, copies_context, **arguments):
            run_job = partial(super().__call__, **arguments)
            return executor.submit(partial(contextvars.copy_context().run, run_job) if copies_context else run_job)

    def submit_jobs(copies_context, scales):
        executor.submit((is_queued := threading.Event()).wait, TIMEOUT_SECONDS)
        jobs = [case.pipe(copies_context, **case.make_seeded_arguments({"s2_scale": scale})) for scale in scales]
        is_queued.set()
        return [job.result(TIMEOUT_SECONDS).images for job in jobs]

    case = make_small_case(QueuedPipeline)
    with futures.ThreadPoolExecutor(1) as executor:
        assert torch.equal(*submit_jobs(False, [2.0]), get_serial_result(s2_scale=2.0))
        results = submit_jobs(True, [2.0, 0.25])
        assert all(map(torch.equal, results, (get_serial_result(s2_scale=2.0), get_serial_result())))
        with pytest.raises(s2fast.UnsupportedError, match="copy_context"):
            submit_jobs(False, [2.0, 0.25])
