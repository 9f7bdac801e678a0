"""`preset` as an argument of one call."""

import copy
import inspect

import pytest
import torch
from diffusers import StableDiffusion3Pipeline

import s2fast
from s2fast.options import PRESETS, Options
from s2fast.pipelines.subclass import STATE_ATTRIBUTE
from tests.support.tiny import make_case


def make_small_case(device="cpu", steps=3):
    return make_case("sd3", device, depth=6, size=(16, 16), steps=steps)


@pytest.mark.parametrize(("options", "preset"), [({}, "turbo"), ({"preset": "turbo"}, "exact")])
def test_a_call_equals_compiling_with_its_preset(options, preset):
    case = make_small_case(steps=9)
    expected, expected_run = case.compile(**options | {"preset": preset})(), case.run
    assert torch.equal(case.compile(**options)(preset=preset), expected)
    assert (case.run.approximations, case.run.notes) == (expected_run.approximations, expected_run.notes)
    assert not torch.equal(case(), expected)


@pytest.mark.parametrize("explicit", [{}, {"quantization": "none", "step_budget": 0.5}, {"pool": [(3,)]}])
def test_overrides_keep_only_the_explicit_options(explicit):
    options = copy.deepcopy(Options(**explicit)).with_overrides(s2_seed=1)
    for preset in reversed(PRESETS):
        options = options.with_overrides(preset=preset)
        assert options == Options(**explicit, s2_seed=1, preset=preset) == Options(**options.explicit_values)


def test_switching_presets_captures_nothing_after_their_warmups(device_config):
    case = make_small_case(device_config.device, steps=2).compile(pool=1)
    for preset in ("exact", "fast"):
        s2fast.warmup(case.pipe, **case.arguments, preset=preset)
    for preset in ("fast", "exact", "turbo", None):
        case(preset=preset)
        assert (case.run.cuda_graphs, case.run.captures) == (device_config.graphs, 0)


def test_all_presets_share_the_engines():
    pytest.importorskip("onnxruntime")
    state = getattr(make_small_case().compile(backend="onnx").pipe, STATE_ATTRIBUTE)
    assert state.resolve_preset("fast")[0].engines is state.runtime_state.engines is not None


def test_a_nested_call_inherits_the_preset_and_cannot_change_it():
    class WrappingPipeline(StableDiffusion3Pipeline):
        def __call__(self, inner_preset=None, **kwargs):
            return super().__call__(**kwargs, preset=inner_preset)

    case = make_small_case()
    expected = case.compile(preset="fast")()
    case.pipe.__class__ = WrappingPipeline
    with pytest.raises(s2fast.OptionError, match="nested call has preset='fast'"):
        case.compile()(inner_preset="fast")
    assert torch.equal(case(preset="fast"), expected)


class DeclaredPresetPipeline(StableDiffusion3Pipeline):
    def __call__(self, preset="photo", **kwargs):
        self.received_preset = preset
        return super().__call__(**kwargs)


class KeywordPresetPipeline(StableDiffusion3Pipeline):
    def __call__(self, **kwargs):
        self.received_preset = kwargs.pop("preset", None)
        return super().__call__(**kwargs)


@pytest.mark.parametrize(("cls", "value"), [(DeclaredPresetPipeline, "fast"), (KeywordPresetPipeline, "anime")])
def test_a_pipeline_that_uses_the_name_preset_receives_the_argument(cls, value):
    case = make_small_case(steps=1)
    case.pipe.__class__ = cls
    s2fast.warmup(case.compile().pipe, **case.arguments, preset=value)
    assert vars(case.pipe).pop("received_preset") == value
    case(preset=value)
    assert (case.pipe.received_preset, case.run.approximations) == (value, [])
    default = inspect.signature(case.pipe.__call__).parameters["preset"].default
    assert default == ("photo" if cls is DeclaredPresetPipeline else None)
