"""In a warm call, s2fast does not make the host wait for the device once the first pass has been enqueued."""

import sys
from pathlib import Path

import pytest
import torch
from torch.overrides import TorchFunctionMode

import s2fast
from s2fast.pipelines import branch_detection
from s2fast.pipelines.tape import Tape
from tests.support.modes import mark_as_harmless
from tests.support.oracle import assert_matches_reference
from tests.support.step_budgets import make_placement
from tests.support.tiny import make_case

PACKAGE_DIRECTORY = str(Path(s2fast.__file__).parent)
# Functions that read device memory on the host, or copy pageable host memory to the device.
BLOCKING_FUNCTIONS = frozenset(
    ("item", "tolist", "cpu", "numpy", "__bool__", "__float__", "__int__", "equal", "allclose", "nonzero", "tensor")
)


@mark_as_harmless
class BlockingCallRecorder(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.callers = []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        code = sys._getframe(1).f_code
        if getattr(function, "__name__", "") in BLOCKING_FUNCTIONS and code.co_filename.startswith(PACKAGE_DIRECTORY):
            self.callers.append(code.co_qualname.partition(".<locals>")[0])
        return function(*args, **kwargs or {})


@pytest.mark.parametrize("step_budget", [1, 0.7])
@pytest.mark.parametrize("name", ["sd3", "wan2.1"])
def test_warm_call_reads_only_its_first_latents(device_config, name, step_budget):
    case = make_case(name, device_config.device, depth=4, steps=6).compile(pool=[(2,)], step_budget=step_budget)
    callers = []
    for _ in range(2):
        with BlockingCallRecorder() as recorder:
            case(callback_on_step_end=lambda *_: {})
        callers.append(recorder.callers)
    assert len(callers[0]) > 1
    assert callers[1] == (["BranchLayoutCache.get_batch_key"] if name == "sd3" else [])


def test_forecasts_do_not_read_the_latents_of_a_subclass_that_calls_its_parent():
    case = make_case("wan2.1", depth=4, steps=6)

    class DelegatingPipeline(type(case.pipe)):
        def __call__(self, **arguments):
            return super().__call__(**arguments)

    case.pipe.__class__ = DelegatingPipeline
    case.compile(pool=[(2,)], step_budget=0.7)()
    with BlockingCallRecorder() as recorder:
        case()
    assert case.run.forecast_steps and not recorder.callers


def test_fitted_forecasts_read_only_the_timesteps_once(device_config):
    case = make_case("wan2.1", device_config.device, depth=4, steps=8).compile(pool=[(2,)])
    placement = make_placement(case)
    with BlockingCallRecorder() as recorder:
        case(step_budget=placement)
    assert recorder.callers == ["SchedulerNoiseModel.get_scheduler_spec"] and case.run.forecast_steps == [2, 4, 7]


def test_branch_analysis_is_cached_by_program(monkeypatch):
    monkeypatch.setattr(branch_detection, "MAX_CACHED_ANALYSES", 2)
    case = make_case("sd3", depth=4, steps=1).compile(pool=[(2,)])
    cache_sizes = []
    for guidance_scale in (5.0, 5.0, 1.5, 2.0):
        assert_matches_reference(case, guidance_scale=guidance_scale)
        cache_sizes.append(len(case.pipe._s2fast.layout_cache.analyses))
    assert cache_sizes == [1, 1, 2, 1]


def get_program(combine_branches):
    tape = Tape()
    return tape.get_program(combine_branches(tape.add_leaf(torch.ones(2, 3), None)))


def test_program_includes_constants_and_is_none_for_untraced_tensors():
    programs = [
        get_program(combine_branches)
        for combine_branches in (
            lambda x: x[:1] + 2 * (x[1:] - x[:1]),
            lambda x: x[1:] + 2 * (x[:1] - x[1:]),
            lambda x: x[:1] + -2 * (x[1:] - x[:1]),
        )
        for _ in range(2)
    ]
    assert programs[::2] == programs[1::2] and len(set(programs)) == 3
    assert get_program(lambda x: x * torch.ones(2, 1)) is None
    assert get_program(lambda x: x[: torch.tensor(1)]) is None
