"""Pipelines whose `__call__` returns before its loop has run: generators, coroutines, iterators and futures."""

import asyncio
import gc
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import diffusers
import pytest
import torch

import s2fast
from s2fast.utils import patching
from tests.support.loops import subclass_pipeline
from tests.support.oracle import compute_max_relative_error
from tests.support.tiny import make_case
from tests.support.variants import make_noise

STEP_COUNT, CFG_SCALE = 3, 4.0
COMPILE_OPTIONS = {"s2_scale": 1.0, "interval": (0, 1), "pool": [(1,)], "backend": "stock"}


def predict_velocity(model, latents, timestep, seed, **arguments):
    text = make_noise(1, 5, 12, seed=seed)
    return model(latents, text, text[:, 0, :8], timestep[None], **arguments).sample


@torch.no_grad()
def stream_latents(pipe, step_count=STEP_COUNT, reference_scale=0.0, output_type="latent"):
    """Yield None at each point where a loop may be suspended, and the latents after each step.

    With `reference_scale` as ω, the loop adds the correction itself.
    """
    latents = make_noise(1, 4, 4, 4)
    pipe.scheduler.set_timesteps(step_count)
    yield None
    for timestep in pipe.scheduler.timesteps:
        cond = predict_velocity(pipe.transformer, latents, timestep, 1)
        yield None
        uncond = predict_velocity(pipe.transformer, latents, timestep, 2)
        guided = uncond + CFG_SCALE * (cond - uncond)
        if reference_scale:
            sub = predict_velocity(pipe.transformer, latents, timestep, 1, skip_layers=[1])
            guided = guided - reference_scale * (sub - cond)
        yield None
        latents = pipe.scheduler.step(guided, timestep, latents).prev_sample
        yield latents


async def stream_latents_async(pipe, **arguments):
    for item in stream_latents(pipe, **arguments):
        await asyncio.sleep(0)
        yield item


async def sample_async(pipe, **arguments):
    return [item async for item in stream_latents_async(pipe, **arguments)]


async def collect_items(stream):
    return [item async for item in stream]


class LatentIterable:
    def __init__(self, pipe):
        self.pipe = pipe

    def __iter__(self):
        yield from stream_latents(self.pipe)


class LatentAsyncIterator:
    def __init__(self, pipe):
        self.stream = stream_latents_async(pipe)

    def __aiter__(self):
        return self

    def __anext__(self):
        return anext(self.stream)


def make_pipeline(function):
    case = make_case("sd3", depth=3)
    case.pipe.scheduler = diffusers.UniPCMultistepScheduler(prediction_type="flow_prediction", use_flow_sigmas=True)
    return subclass_pipeline(case, __call__=function).pipe


def compile_pipeline(function):
    return s2fast.compile(make_pipeline(function), **COMPILE_OPTIONS)


@cache
def get_reference_latents(s2_scale=1.0, step_count=STEP_COUNT):
    return list(make_pipeline(stream_latents)(step_count, s2_scale))[-1]


def assert_guided(actual, s2_scale=1.0, step_count=STEP_COUNT):
    assert compute_max_relative_error(actual, get_reference_latents(s2_scale, step_count)) < 1e-5
    assert compute_max_relative_error(actual, get_reference_latents(0, step_count)) > 1e-3


def consume_async(stream):
    return asyncio.run(collect_items(stream))


LAZY_CALLS = {
    "generator": (stream_latents, list),
    "returned generator": (lambda pipe: stream_latents(pipe), list),
    "generator in a tuple": (lambda pipe: (stream_latents(pipe), "metadata"), lambda result: list(result[0])),
    "iterator": (lambda pipe: map(lambda item: item, stream_latents(pipe)), list),  # noqa: C417
    "iterable": (lambda pipe: LatentIterable(pipe), list),
    "function": (lambda pipe: lambda: list(stream_latents(pipe)), lambda function: function()),
    "coroutine": (sample_async, asyncio.run),
    "async generator": (stream_latents_async, consume_async),
    "async iterator": (lambda pipe: LatentAsyncIterator(pipe), consume_async),
}


@pytest.mark.parametrize("name", LAZY_CALLS)
def test_lazy_call_matches_reference(name):
    function, consume = LAZY_CALLS[name]
    pipe = compile_pipeline(function)
    assert_guided(consume(pipe(s2_scale=0.5))[-1], 0.5)
    run = s2fast.last_run(pipe)
    assert (run.masks, run.s2_scale) == ([((1,),)] * STEP_COUNT, 0.5) and run.seconds > 0
    assert not patching._OPEN_PATCHES


@pytest.mark.parametrize("name", ["generator", "coroutine", "async generator"])
def test_warmup_and_calibrate_run_a_lazy_call_to_its_end(name):
    pipe, passes = compile_pipeline(LAZY_CALLS[name][0]), []
    with pipe.transformer.register_forward_hook(lambda *_: passes.append(None)):
        s2fast.warmup(pipe)
    assert passes and all(s2fast.calibrate(pipe, step_budgets=()).effects["transformer"])


def test_warmup_of_a_coroutine_in_an_event_loop_needs_a_thread():
    async def warm_up(pipe):
        with pytest.raises(s2fast.UnsupportedError, match="to_thread"):
            s2fast.warmup(pipe)
        await asyncio.to_thread(s2fast.warmup, pipe)
        return await pipe()

    assert_guided(asyncio.run(warm_up(compile_pipeline(sample_async)))[-1])


def test_interleaved_generators_get_their_serial_results_in_any_thread():
    pipe, last_items = compile_pipeline(stream_latents), {}
    streams = {(0.5, 2): pipe(2, s2_scale=0.5), (1.0, 3): pipe(3)}
    with ThreadPoolExecutor(1) as executor:
        for index in range(14):
            for key, stream in streams.items():
                item = executor.submit(next, stream, None).result(60) if index % 2 else next(stream, None)
                last_items[key] = last_items.get(key) if item is None else item
                assert not patching._OPEN_PATCHES
    for key, latents in last_items.items():
        assert_guided(latents, *key)


def test_concurrent_coroutines_get_their_serial_results():
    async def sample_twice(pipe):
        return await asyncio.gather(pipe(step_count=2, s2_scale=0.5), pipe())

    first, second = asyncio.run(sample_twice(compile_pipeline(sample_async)))
    assert_guided(first[-1], 0.5, 2)
    assert_guided(second[-1])


def test_coroutine_does_not_block_the_event_loop_while_a_worker_has_the_model():
    class AsyncPipeline(diffusers.StableDiffusion3Pipeline):
        async def __call__(self, **arguments):
            event_loop = asyncio.get_running_loop()

            def report_progress(*_):
                return asyncio.run_coroutine_threadsafe(asyncio.sleep(0.02, {}), event_loop).result(20)

            return await asyncio.to_thread(super().__call__, **arguments, callback_on_step_end=report_progress)

    async def sample_twice():
        return await asyncio.gather(*(case.pipe(**case.make_seeded_arguments({"s2_scale": x})) for x in (0.5, 2)))

    case = make_case("sd3", depth=3, steps=2).compile()
    expected = [case(s2_scale=scale) for scale in (0.5, 2)]
    s2fast.restore(case.pipe).__class__ = AsyncPipeline
    case.compile()
    assert all(map(torch.equal, (output.images for output in asyncio.run(sample_twice())), expected))


def test_generator_receives_values_and_exceptions_and_returns_its_result():
    def echo_values(pipe):
        try:
            yield (yield "first")
        except KeyError:
            yield "caught"
        return list(stream_latents(pipe))[-1]

    stream = compile_pipeline(echo_values)()
    assert [next(stream), stream.send("sent"), stream.throw(KeyError())] == ["first", "sent", "caught"]
    with pytest.raises(StopIteration) as stop_info:
        next(stream)
    assert_guided(stop_info.value.value)


def test_failed_generator_has_no_record_and_an_abandoned_one_frees_the_model():
    pipe = compile_pipeline(stream_latents)
    failed, abandoned = pipe(), pipe()
    next(abandoned), next(abandoned), next(failed), next(failed)
    with pytest.raises(KeyError):
        failed.throw(KeyError())
    assert s2fast.last_run(pipe) is None
    assert_guided(list(pipe())[-1])
    model_reference = weakref.ref(pipe.transformer)
    del pipe, failed, abandoned
    gc.collect()
    assert model_reference() is None


def test_own_loop_after_a_super_call_is_guided():
    class TwoStagePipeline(diffusers.StableDiffusion3Pipeline):
        def __call__(self):
            super().__call__(**make_case("sd3", depth=3, steps=STEP_COUNT).arguments)
            return list(stream_latents(self))[-1]

    (pipe := make_pipeline(None)).__class__ = TwoStagePipeline
    assert_guided(s2fast.compile(pipe, **COMPILE_OPTIONS)())


def test_future_of_a_loop_in_another_thread_raises():
    has_returned = threading.Event()
    with ThreadPoolExecutor(1) as executor:
        pipe = compile_pipeline(lambda pipe: executor.submit(lambda: has_returned.wait(60) and [*stream_latents(pipe)]))
        future = pipe()
        has_returned.set()
        with pytest.raises(s2fast.UnsupportedError, match="another thread"):
            future.result(60)


@pytest.mark.parametrize("make_iterator", [iter, enumerate, lambda images: zip(images, enumerate(images), strict=True)])
def test_iterator_over_finished_images_ends_the_call(make_iterator):
    case = make_case("sd3", depth=4, steps=2)
    call_stock = type(case.pipe).__call__
    subclass_pipeline(case, __call__=lambda self, **arguments: make_iterator(call_stock(self, **arguments)[0]))
    result = case.compile().pipe(**case.arguments)
    assert case.run.seconds and type(result).__module__ == "builtins"
