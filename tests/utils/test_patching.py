"""No patch and no model lock outlives an interrupt, another thread's call, or a fork."""

import gc
import multiprocessing
import random
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from types import SimpleNamespace

import pytest
import torch
import tqdm.auto
from hypothesis import given
from hypothesis import strategies as st

import s2fast
from examples.own_model import SiT, sample
from s2fast.pipelines import call as pipeline_call
from s2fast.utils import patching
from s2fast.utils.module_inspection import CALL_IMPL_ATTRIBUTE
from tests.support.modular import make_modular_cases
from tests.support.oracle import compute_max_relative_error
from tests.support.tiny import make_case
from tests.support.variants import make_noise, make_variant

pytestmark = pytest.mark.filterwarnings("ignore:.*fork")


def assert_unpatched(*models, pipe=None):
    assert not any(CALL_IMPL_ATTRIBUTE in vars(module) for model in models for module in model.modules())
    assert pipe is None or "step" not in vars(pipe.scheduler)
    assert pipe is None or "GuiderWrapper" not in type(getattr(pipe, "guider", None)).__name__
    assert not any(patching._LOCK_QUEUES.values()) and not pipeline_call._OPEN_CALLS
    assert not patching._OPEN_PATCHES and not patching._ATTRIBUTE_STACKS and not torch._C._len_torch_function_stack()


def run_in_forked_process(function):
    """Return the exit code of the child process."""

    def run_child():
        torch.set_num_threads(1)  # OpenMP's threads do not survive a fork
        function()

    (process := multiprocessing.get_context("fork").Process(target=run_child)).start()
    process.join(90)
    process.kill()
    return process.exitcode


def run_with_interrupt(function, delay_seconds):
    """Call `function`, raise `KeyboardInterrupt` in it after `delay_seconds`, and return whether that aborted it."""
    signals = []
    signal.signal(signal.SIGALRM, lambda *args: signals.append(args[0]) or signal.default_int_handler(*args))
    try:
        signal.setitimer(signal.ITIMER_REAL, delay_seconds)
        try:
            function()
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)
    except BaseException:  # NumPy can convert the interrupt to another exception
        if not signals:
            raise
        return True
    return False


def make_entry_point(name):
    """Return a function that makes a short call through the entry point `name`, its model, and its pipeline."""
    size = {"depth": 3, "steps": 1, "size": (16, 16)}
    if name == "denoiser":
        model, latents, labels = SiT(16, 3, 2).eval(), make_noise(1, 2, 4), torch.tensor([3])
        denoiser = s2fast.Denoiser(model)
        return lambda: sample(denoiser, latents, labels, 2)[0], model, None
    if name in ("modular", "guider"):
        case = make_modular_cases("sd3", guider=s2fast.S2Guidance, **size)[0]
        return case.compile() if name == "modular" else case, case.model, case.pipe
    case = make_case(name, **size).compile()
    return partial(case, **{"callback_on_step_end": lambda *_: {}} if name != "pixart" else {}), case.model, case.pipe


@pytest.mark.parametrize(
    ("name", "interrupt_count"),
    [("sd3", 500), ("wan2.1", 300), ("pixart", 300), ("modular", 300), ("guider", 300), ("denoiser", 300)],
)
def test_randomly_timed_interrupts_leave_no_patch(name, interrupt_count):
    """It runs in a child process, because interrupts do corrupt the state and locks of other packages."""
    (call, model, pipe), rng = make_entry_point(name), random.Random(0)

    def interrupt_calls():
        for progress_bar_class in (tqdm.tqdm, tqdm.auto.tqdm):
            progress_bar_class.monitor_interval = 0
            progress_bar_class.set_lock(threading.RLock())  # the default lock is shared with the parent
        expected, start_time, aborted_count = call(), time.perf_counter(), 0
        call()
        call_seconds = time.perf_counter() - start_time
        while aborted_count < interrupt_count:
            aborted_count += run_with_interrupt(call, rng.uniform(1e-6, call_seconds))
            if patching._OPEN_PATCHES and name == "guider":
                gc.collect()
            assert_unpatched(model, pipe=pipe)
        assert torch.equal(call(), expected)

    assert run_in_forked_process(interrupt_calls) == 0


def test_a_guider_patch_is_inactive_while_a_traceback_references_it(monkeypatch):
    """A notebook retains the last traceback."""
    case = make_modular_cases("sd3", guider=s2fast.S2Guidance)[0]
    args = make_noise(1, 4, 4, 4), make_noise(1, 3, 12), make_noise(1, 8), torch.ones(1)
    expected, guided, original_prepare = case.model(*args).sample, case(), s2fast.S2Guidance.prepare_models

    def prepare_models(self, denoiser):
        original_prepare(self, denoiser)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt) as exception_info:
        patch.setattr(s2fast.S2Guidance, "prepare_models", prepare_models)
        case()
    with ThreadPoolExecutor(1) as executor:
        assert torch.allclose(executor.submit(make_modular_cases("sd3")[0].compile()).result(60), guided, atol=1e-5)
    result = case.model(*args).sample
    assert torch.equal(result, expected) and result.requires_grad and exception_info.value.__traceback__
    assert_unpatched(case.model)


@given(st.permutations(range(4)), st.booleans())
def test_attribute_patches_close_in_any_order(close_order, has_original):
    original_attributes = {"x": "original"} if has_original else {}
    target, open_indices = SimpleNamespace(**original_attributes), [0, 1, 2, 3]
    patches = [patching.patch_attribute([target], "x", lambda *_, index=index: [index]) for index in open_indices]
    for patch in patches:
        patch.open()
    for index in close_order:
        assert target.x == open_indices[-1:]
        assert patching.get_unpatched_value(target, "x") == original_attributes.get("x")
        patches[index].close()
        patches[index].close()  # closing is idempotent
        open_indices.remove(index)
    assert vars(target) == original_attributes


def make_blocking_hook(entered_event, resume_event):
    def wait_for_resume(*_):
        entered_event.set()
        assert resume_event.wait(60)

    return wait_for_resume


def test_two_threads_can_use_the_same_controlnet():
    """The first thread to enter exits first, so the patches close out of stack order."""
    first, second = make_variant("sd3-controlnet").compile(), make_variant("sd3-controlnet").compile()
    second.pipe.controlnet, expected = first.pipe.controlnet, first()
    first_entered, second_entered, first_exited = (threading.Event() for _ in range(3))
    first.model.register_forward_hook(make_blocking_hook(first_entered, second_entered))
    second.model.register_forward_hook(make_blocking_hook(second_entered, first_exited))
    with ThreadPoolExecutor(2) as executor:
        futures = [executor.submit(first)]
        first_entered.wait(60)
        futures.append(executor.submit(second))
        futures[0].add_done_callback(lambda _: first_exited.set())
        assert all(compute_max_relative_error(future.result(), expected) < 1e-5 for future in futures)
    assert_unpatched(first.model, second.model, first.pipe.controlnet)


def test_a_process_forked_during_another_threads_call_has_no_patch():
    case, entered, forked = make_case("sd3", steps=1).compile(), threading.Event(), threading.Event()
    expected, block = case(), case.model.transformer_blocks[4]
    hook = block.register_forward_hook(make_blocking_hook(entered, forked))

    def check_child():
        hook.remove()
        assert_unpatched(case.model, pipe=case.pipe)
        assert compute_max_relative_error(case(), expected) < 1e-5

    with ThreadPoolExecutor(1) as executor:
        future = executor.submit(case)
        entered.wait(60)
        exit_code = run_in_forked_process(check_child)
        forked.set()
        assert exit_code == 0 and compute_max_relative_error(future.result(), expected) < 1e-5
