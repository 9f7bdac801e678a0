"""`s2fast.lock`, and `last_run` in a service with threads or asyncio tasks."""

import asyncio
import contextvars
import copy
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
from diffusers import StableDiffusion3Pipeline

import s2fast
from s2fast.utils import patching
from tests.gpu import GPU, IS_DRY_RUN
from tests.support.tiny import PipelineCase, add_lora, make_case

TIMEOUT_SECONDS = 60


def make_small_case(device="cpu"):
    return make_case("sd3", device, depth=3, size=(16, 16), steps=1).compile()


@pytest.fixture(scope="module")
def case():
    return make_small_case()


def wait_for_requests(model, request_count):
    """Block until `request_count` requests hold the lock of `model` or wait for it."""
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while len(patching._LOCK_QUEUES[model]) < request_count:
        assert time.monotonic() < deadline
        time.sleep(0.005)


def test_each_thread_gets_its_lora_on_pipelines_that_share_a_transformer():
    first = make_small_case()
    add_lora(first, "a"), add_lora(first, "bb")
    second = PipelineCase(copy.copy(first.pipe), first.arguments).compile()

    def handle_request(case, adapter_name, before_call=lambda: None):
        with s2fast.lock(case.pipe):
            case.pipe.set_adapters(adapter_name)
            before_call()
            return case()

    def start_second_request():
        futures.append(executor.submit(handle_request, second, "bb"))
        with pytest.raises(TimeoutError):  # a call would lend its lock to a thread that it waits for
            futures[0].result(0.2)

    expected, futures = [handle_request(first, "a"), handle_request(second, "bb")], []
    assert not torch.equal(*expected)
    with ThreadPoolExecutor(1) as executor:
        assert torch.equal(handle_request(first, "a", start_second_request), expected[0])
        assert torch.equal(futures[0].result(TIMEOUT_SECONDS), expected[1])


@pytest.mark.parametrize("uses_lock", [False, True])
def test_a_blocked_call_records_its_wait_once(case, uses_lock):
    def call_twice():
        with s2fast.lock(case.pipe) if uses_lock else threading.Lock():
            return [(case(), case.run.lock_wait_seconds)[1] for _ in range(2)]

    with ThreadPoolExecutor(1) as executor:
        with s2fast.lock(case.pipe):
            future = executor.submit(call_twice)
            wait_for_requests(case.model, 2)
            with pytest.raises(TimeoutError):
                future.result(0.3)
        first_wait, second_wait = future.result(TIMEOUT_SECONDS)
    assert first_wait >= 0.3 > second_wait


def test_a_shared_text_encoder_is_locked():
    first, second = make_small_case(), make_small_case()
    vars(first.pipe)["text_encoder"] = vars(second.pipe)["text_encoder"] = encoder = torch.nn.Linear(1, 1)

    def enter_lock():
        with s2fast.lock(second.pipe):
            pass

    with ThreadPoolExecutor(1) as executor, s2fast.lock(first.pipe):
        future = executor.submit(enter_lock)
        wait_for_requests(encoder, 2)
        assert not future.done()


def test_the_lock_is_reentrant_and_released_after_an_error(case):
    def lock_again(pipe, *_):
        with s2fast.lock(pipe):
            return {}

    with pytest.raises(s2fast.OptionError), s2fast.lock(case.pipe), s2fast.lock(case.pipe):
        expected = case(callback_on_step_end=lock_again)
        case(s2_scale=-1)
    with ThreadPoolExecutor(1) as executor:
        assert torch.equal(executor.submit(case).result(TIMEOUT_SECONDS), expected)


def test_workers_of_the_holder_can_call_the_pipeline():
    class DelegatingPipeline(StableDiffusion3Pipeline):
        def __call__(self, **kwargs):
            return executor.submit(super().__call__, **kwargs).result(TIMEOUT_SECONDS)

    case = make_small_case()
    expected = case()
    with ThreadPoolExecutor(1) as executor, s2fast.lock(case.pipe):
        assert torch.equal(executor.submit(contextvars.copy_context().run, case).result(TIMEOUT_SECONDS), expected)
        case.pipe.__class__ = DelegatingPipeline
        assert torch.equal(case.compile()(), expected)


def test_an_object_without_a_transformer_is_rejected():
    with pytest.raises(s2fast.UnsupportedError, match="NoneType has none"), s2fast.lock(None):
        pytest.fail("lock() did not raise")


def test_two_tasks_of_one_event_loop_must_lock_in_threads(case):
    async def lock_in_task():
        with s2fast.lock(case.pipe):
            return await asyncio.to_thread(case)

    def lock_in_thread():
        with s2fast.lock(case.pipe):
            return case()

    async def run_twice(function):
        return await asyncio.gather(function(), function(), return_exceptions=True)

    expected, error = asyncio.run(run_twice(lock_in_task))
    assert isinstance(error, s2fast.UnsupportedError)
    assert all(torch.equal(x, expected) for x in asyncio.run(run_twice(partial(asyncio.to_thread, lock_in_thread))))


@pytest.mark.parametrize("method", ["to_thread", "run_in_executor"])
def test_each_task_reads_the_run_of_the_call_that_it_awaited(case, method):
    def run_in_thread(function):
        if method == "to_thread":
            return asyncio.to_thread(function)
        return asyncio.get_running_loop().run_in_executor(None, function)

    async def handle_request(scale, barrier):
        await run_in_thread(partial(case, s2_scale=scale))
        await barrier.wait()
        return case.run.s2_scale

    async def handle_requests():
        barrier = asyncio.Barrier(3)
        return await asyncio.gather(*(handle_request(scale, barrier) for scale in (1, 2, 3)))

    case(s2_scale=0.5)
    assert asyncio.run(handle_requests()) == [1, 2, 3]
    assert case.run.s2_scale == 0.5


def test_a_task_has_no_run_after_its_call_has_raised(case, monkeypatch):
    wrap_future = asyncio.futures.wrap_future

    def wrap_future_late(*args, **kwargs):
        time.sleep(0.02)  # the worker starts before its future is chained
        return wrap_future(*args, **kwargs)

    async def handle_request():
        await asyncio.to_thread(case)
        assert case.run is not None
        monkeypatch.setattr(asyncio.futures, "wrap_future", wrap_future_late)
        with pytest.raises(s2fast.OptionError):
            await asyncio.to_thread(case, s2_scale=-1)
        return case.run

    assert asyncio.run(handle_request()) is None


def test_a_cpu_has_no_peak_memory(case):
    case()
    assert case.run.to_dict()["peak_memory_bytes"] is None


@pytest.mark.gpu
def test_peak_memory_is_pytorchs_and_is_not_reset():
    if IS_DRY_RUN:
        pytest.skip("needs CUDA's allocator")
    case = make_small_case(GPU)
    case()
    torch.cuda.reset_peak_memory_stats()
    resident_bytes = torch.cuda.memory_allocated()
    case()
    assert resident_bytes < case.run.peak_memory_bytes == torch.cuda.max_memory_allocated() < resident_bytes + 2**30
    torch.empty(2**30, dtype=torch.uint8, device=GPU)
    case()
    assert case.run.peak_memory_bytes == torch.cuda.max_memory_allocated() >= 2**30
