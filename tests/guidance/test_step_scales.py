"""`s2_scale` with one value for each step."""

import json
from dataclasses import asdict

import diffusers
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import s2fast
from examples.own_model import SiT, sample
from s2fast.bench.stock_s2 import run_stock_s2
from s2fast.cli.commands.export.writer import export_pipeline
from s2fast.options import Options
from tests.census.entry import load_entries
from tests.census.oracle import run_pipeline
from tests.support.custom_models import build_model_and_inputs, run_three_pass_loop
from tests.support.modular import make_modular_cases
from tests.support.oracle import (
    assert_matches_reference,
    compute_max_relative_error,
    run_reference_loop,
    run_stock_loop,
)
from tests.support.tiny import make_case
from tests.support.variants import make_variant

SCALES = (2.0, 0.5, 0.0, 1.0, 0.25, 3.0)  # the first and the last step are outside the default interval
ANY_SCALE = st.sampled_from([0, 0.5, 1, 3])


def make_small_case(name="sd3", device="cpu"):
    return make_case(name, device, depth=4, steps=len(SCALES))


def get_guided_flags(run):
    return [bool(entry) for entry in run.masks]


@pytest.fixture(scope="module")
def cached_case():
    return make_small_case()


@pytest.mark.parametrize("name", ["sd3", "wan2.2"])
def test_each_step_uses_its_scale_and_new_scales_capture_no_graph(device_config, name):
    case = make_small_case(name, device_config.device).compile(s2_scale=SCALES, pool=[(1,)])
    s2fast.warmup(case.pipe, **case.arguments | {"num_inference_steps": 5})
    for call_scales, scales in ((None, SCALES), (SCALES[::-1], SCALES[::-1])):
        assert_matches_reference(case, s2_scale=call_scales)
        run = case.run
        assert (run.s2_scale, get_guided_flags(run), run.to_dict()["s2_scale"]) == (
            scales,
            [*map(bool, scales)],
            [*scales],
        )
        assert run.block_evaluations == run.cfg_block_evaluations + 5 * 2
        assert (run.cuda_graphs, run.captures) == (device_config.graphs, 0)


@given(st.lists(st.floats(0, 100, width=32), min_size=1, max_size=8))
def test_every_sequence_type_gives_equal_options_after_json_serialization(values):
    options = Options(s2_scale=values)
    assert options.s2_scale == tuple(values)
    assert Options(**json.loads(json.dumps(asdict(options)))) == options
    tensor = torch.tensor(values, requires_grad=True)
    assert {Options(x) for x in (tuple(values), np.array(values, np.float32), tensor, list(tensor))} == {options}


def test_list_overrides_the_interval_and_its_zeros_disable_guidance(cached_case):
    assert torch.equal(cached_case.compile()(s2_scale=[0, 1, 1, 1, 1, 0]), cached_case(s2_scale=1))
    constant, notes = cached_case(s2_scale=[1] * 6), cached_case.run.notes
    assert torch.equal(cached_case.compile(interval=(0, 1))(s2_scale=1), constant)
    assert torch.equal(cached_case.compile(interval=(0.4, 0.6))(s2_scale=[1] * 6), constant)
    assert ["has no effect" in note for note in cached_case.run.notes if note not in notes] == [True]


def test_list_of_zeros_needs_no_droppable_block():
    case = make_case("sd3", depth=2, steps=2)
    stock = case()
    assert compute_max_relative_error(case.compile(s2_scale=[0, 0])(), stock) < 1e-5


def test_range_and_iterator_are_parsed_as_lists():
    assert Options(s2_scale=range(3)) == Options(s2_scale=map(float, "012")) == Options(s2_scale=[0, 1, 2])


@pytest.mark.parametrize("scales", [[1], [1] * 7, [0] * 5])
def test_wrong_list_length_raises_before_any_block_runs(cached_case, scales):
    calls = []
    with (
        cached_case.model.transformer_blocks[0].register_forward_hook(lambda *_: calls.append(1)),
        pytest.raises(s2fast.OptionError, match=rf"s2_scale has length {len(scales)}, .* is 6\."),
    ):
        cached_case.compile()(s2_scale=scales)
    assert not calls


@settings(max_examples=20)
@given(st.lists(ANY_SCALE, min_size=6, max_size=6), st.integers(1, 3), st.sets(st.integers(2, 5)))
def test_reused_correction_is_scaled_for_the_current_step(cached_case, scales, refresh_every, forecast_steps):
    budget = [i for i in range(6) if i not in forecast_steps]
    result = cached_case.compile(
        s2_scale=scales, refresh_every=refresh_every, step_budget={"steps": budget, "step_count": 6}
    )()
    has_masks, corrected_steps, consecutive_count = [], [], 0
    for i, scale in enumerate(scales):
        if i in budget:
            consecutive_count = consecutive_count + 1 if scale else 0
        has_masks.append(bool(scale) and i in budget and (consecutive_count - 1) % refresh_every == 0)
        corrected_steps += [i] * bool(scale and consecutive_count)
    assert get_guided_flags(cached_case.run) == has_masks
    expected = run_stock_loop(
        cached_case, cached_case.run.masks, scales, forecast_steps, corrected_steps, expect_guidance=any(has_masks)
    )
    assert compute_max_relative_error(result, expected) < 1e-5
    has_uncorrected_step = any(scale and i not in corrected_steps for i, scale in enumerate(scales))
    assert any("not corrected" in line for line in cached_case.run.approximations) == has_uncorrected_step


def test_both_evaluations_of_a_second_order_step_use_the_same_scale():
    case = make_small_case().compile(s2_scale=SCALES)
    case.pipe.scheduler = diffusers.FlowMatchHeunDiscreteScheduler()
    assert_matches_reference(case)


def test_img2img_uses_the_end_of_the_list():
    case = make_variant("sd3-img2img").compile(s2_scale=SCALES)
    assert_matches_reference(case, run_stock_loop)
    assert get_guided_flags(case.run) == [True] * 3
    case(s2_scale=[1, 1, 1, 0, 0, 0])
    assert any("S² is not applied: s2_scale is 0" in note for note in case.run.notes)
    with pytest.raises(s2fast.OptionError, match=r"length 3, .* is 6"):
        case(s2_scale=SCALES[3:])


@pytest.mark.parametrize("name", ["GlmImagePipeline", "LTXI2VLongMultiPromptPipeline", "SanaSprintImg2ImgPipeline"])
def test_list_applies_to_loops_with_an_early_call_several_chunks_or_an_unused_timestep(name):
    case = load_entries()[name].build().compile(interval=(0, 1))
    steps = case.arguments["num_inference_steps"]
    arguments = next(iter(load_entries()[name].modes.values())).arguments
    result = run_pipeline(case, arguments | {"s2_scale": [1] * steps})
    assert torch.equal(result, run_pipeline(case, arguments | {"s2_scale": 1}))
    run_pipeline(case, arguments | {"s2_scale": [1] * (steps - 2) + [0, 1]})
    assert get_guided_flags(case.run)[-3:] == [True, False, True]


def test_scheduler_with_an_extra_step_requires_an_extra_value():
    case = make_case("dit", depth=3, steps=4).compile()
    case.pipe.scheduler = diffusers.PNDMScheduler(skip_prk_steps=True)
    with pytest.raises(s2fast.OptionError, match=r"length 4, .* is 5"):
        case(s2_scale=[1, 2, 1, 2])
    assert_matches_reference(case, s2_scale=[1, 2, 1, 2, 3])


def test_length_is_validated_against_timesteps_set_before_the_call(monkeypatch):
    case = make_small_case().compile(s2_scale=SCALES)
    expected = case()
    monkeypatch.setattr(case.pipe.scheduler, "set_timesteps", lambda *_, **__: None)
    case.pipe.scheduler._step_index = None
    assert torch.equal(case(), expected)
    with pytest.raises(s2fast.OptionError, match="length 2"):
        case(s2_scale=[1, 1])


def test_denoiser_applies_the_list_and_validates_its_length():
    model, x, labels = build_model_and_inputs(SiT)
    denoiser = s2fast.Denoiser(model, s2_scale=np.array(SCALES))
    result, run = sample(denoiser, x, labels, steps=6)
    assert compute_max_relative_error(result, run_three_pass_loop(model, x, labels, run.masks, SCALES)) < 1e-5
    with pytest.raises(s2fast.OptionError, match=r"length 6, .* is 2"), denoiser.sampling(2):
        pytest.fail("sampling() did not raise")
    with denoiser.sampling(2, s2_scale=[1, 0]) as guide:
        assert guide.run.s2_scale == (1, 0)


def test_list_applies_to_a_saved_guider_and_a_compiled_modular_pipeline(tmp_path):
    case, standard_case = make_modular_cases("sd3", steps=6)
    s2fast.S2Guidance(case.pipe.guider.guidance_scale, s2_scale=torch.tensor(SCALES)).save_pretrained(tmp_path)
    case.pipe.update_components(guider=s2fast.S2Guidance.from_pretrained(tmp_path))
    result = case()
    assert (
        compute_max_relative_error(result, run_reference_loop(standard_case, case.pipe.guider.run.masks, SCALES)) < 1e-5
    )
    with pytest.raises(s2fast.OptionError, match=r"length 6, .* is 4"):
        case(num_inference_steps=4)
    assert compute_max_relative_error(case.compile(s2_scale=SCALES)(), result) < 1e-5


def test_list_works_with_calibrate_and_the_stock_baseline_but_export_raises(cached_case, tmp_path):
    result, run = cached_case.compile(s2_scale=SCALES)(), cached_case.run
    assert (
        s2fast.calibrate(
            cached_case.pipe, step_budgets=[], **cached_case.arguments | {"num_inference_steps": 3}
        ).s2_scale
        > 0
    )
    stock = s2fast.restore(cached_case.pipe)
    assert (
        compute_max_relative_error(
            run_stock_s2(stock, run.masks, run.s2_scale, **cached_case.make_seeded_arguments({}))[0], result
        )
        < 1e-5
    )
    with pytest.raises(s2fast.OptionError, match="single number"):
        export_pipeline(stock, Options(SCALES), tmp_path)
