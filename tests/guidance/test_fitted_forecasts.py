"""`step_budget` with a whole result of `calibrate`: fitted forecast weights, and the calls to which they apply."""

import copy
import functools
import json
import math
import pickle
from dataclasses import asdict, replace

import diffusers
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import s2fast
from examples.own_model import SiT
from s2fast.calibration import step_search
from s2fast.calibration.forecast_fitting import ForecastFitter, Recording
from s2fast.calibration.step_search import compute_psnr
from s2fast.demo.model import call_arguments, load_pipeline
from s2fast.options import Options, Placement
from tests.support.custom_models import build_model_and_inputs
from tests.support.modular import make_modular_cases
from tests.support.oracle import compute_max_relative_error
from tests.support.step_budgets import DEFAULT_STEPS, FITTED_STEPS, make_placement
from tests.support.tiny import PipelineCase, make_case
from tests.support.variants import make_variant

FALLBACK_NOTE = "instead of step_budget's fitted ones"


def get_fallback_notes(run):
    return [note for note in run.notes if FALLBACK_NOTE in note]


def record_scheduler_inputs(case, **overrides):
    """Return the prediction of each step, along latents that do not depend on the predictions."""
    scheduler, predictions = case.pipe.scheduler, []

    @functools.wraps(original_step := scheduler.step)
    def record_step(prediction, *args, **kwargs):
        predictions.append(prediction.clone())
        return original_step(torch.ones_like(prediction), *args, **kwargs)

    scheduler.step = record_step
    case(**overrides)
    del scheduler.step
    return predictions


@pytest.mark.parametrize("name", ["sd3", "wan2.1", "pixart"], ids=["batched", "separate calls", "learned variance"])
def test_a_forecast_is_the_weighted_sum_of_the_full_runs_terms_at_any_scale(name):
    case = make_case(name, depth=5, steps=8).compile(interval=(0, 1), s2_scale=2)
    budget = make_placement(case)
    uncorrected, full, actual = (
        record_scheduler_inputs(case, guidance_scale=3.0, **overrides)
        for overrides in ({"s2_scale": 0}, {}, {"step_budget": budget})
    )
    assert case.run.forecast_steps == [2, 4, 7] and not get_fallback_notes(case.run)
    for step, rows in enumerate(zip(budget.fit.prediction_weights, budget.fit.correction_weights, strict=True)):
        history = [x for x in FITTED_STEPS if x < step]
        terms = [a * uncorrected[i] + b * (full[i] - uncorrected[i]) for i, a, b in zip(history, *rows, strict=False)]
        assert compute_max_relative_error(actual[step], sum(terms) if terms else full[step]) < 1e-5


def test_fitted_forecasts_are_closer_on_other_seeds_and_have_the_reported_psnr():
    case = PipelineCase(
        load_pipeline(), call_arguments([0, 3, 7, 8]) | {"num_inference_steps": 16, "guidance_scale": 2.0}
    )
    case.pipe.scheduler = type(case.pipe.scheduler)(shift=4.0)
    calibration = s2fast.calibrate(case.pipe, step_budgets=[0.5], **case.make_seeded_arguments({}))
    budget = calibration.step_budgets[0.5]
    full = case.compile(protect=calibration.protect, s2_scale=calibration.s2_scale)()
    assert compute_psnr(case(step_budget=budget), full) == pytest.approx(budget.fit.psnr, abs=0.06)
    assert not any("fitted" in note for note in case.run.notes)
    assert len(budget.fit.steps) == 16 - len(case.run.forecast_steps) == 8
    full, fitted, default = (
        case(step_budget=step_budget, generator=torch.Generator().manual_seed(7))
        for step_budget in (1, budget, budget.steps)
    )
    assert compute_psnr(fitted, full) > compute_psnr(default, full) + 1
    (item,) = json.loads(json.dumps(calibration.to_dict()))["step_budgets"]
    assert Options(step_budget=item).step_budget == budget


def test_the_fit_uses_other_noise_and_is_dropped_if_its_check_is_worse(monkeypatch):
    def fit_negated_weights(self, *args):
        return tuple(tuple(tuple(-x for x in row) for row in rows) for rows in fit_weights(self, *args))

    case, initial_latents, fit_weights = make_case("sd3", depth=3, steps=6), [], ForecastFitter.fit_weights
    monkeypatch.setattr(ForecastFitter, "fit_weights", fit_negated_weights)
    prepare_latents = case.pipe.prepare_latents
    case.pipe.prepare_latents = lambda *args: initial_latents.append(prepare_latents(*args)) or initial_latents[-1]
    budget = s2fast.calibrate(case.pipe, step_budgets=[0.5], **case.make_seeded_arguments({})).step_budgets[0.5]
    assert (budget.fit, budget.step_count) == (None, 6)
    assert len({float(x.sum()) for x in initial_latents}) == 2 and torch.equal(initial_latents[0], initial_latents[-1])


def test_a_fit_for_two_experts_computes_two_steps_after_the_switch(monkeypatch):
    monkeypatch.setattr(step_search, "NOISE_EXPONENTS", (0,))
    case, fits, find_fit = make_case("wan2.2", depth=3, steps=10), [], step_search.FitSearch.find_fit
    monkeypatch.setattr(step_search.FitSearch, "find_fit", lambda *args: fits.append(find_fit(*args)))
    budget = s2fast.calibrate(case.pipe, step_budgets=[0.6], **case.make_seeded_arguments({})).step_budgets[0.6]
    case.compile()(step_budget=replace(budget, fit=fits[0]))
    switch_step = int((case.pipe.scheduler.timesteps >= 800).sum())
    assert {switch_step, switch_step + 1} <= set(fits[0].steps) and len(case.run.forecast_steps) == 4
    assert not get_fallback_notes(case.run)


@pytest.mark.parametrize(
    "scheduler",
    [diffusers.FlowMatchHeunDiscreteScheduler(), diffusers.FlowMatchEulerDiscreteScheduler(stochastic_sampling=True)],
    ids=["two evaluations per step", "adds noise"],
)
def test_an_unsupported_sampler_gets_steps_without_a_fit(scheduler):
    case = make_case("sd3", depth=3, steps=4)
    case.pipe.scheduler = scheduler
    budget = s2fast.calibrate(case.pipe, step_budgets=[0.5], **case.make_seeded_arguments({})).step_budgets[0.5]
    assert (budget.fit, budget.step_count) == (None, 4)
    case.compile(step_budget=budget)()
    assert len(case.run.forecast_steps) == 2


@settings(max_examples=15)
@given(st.integers(0, 1000), st.integers(6, 16), st.integers(3, 5))
def test_the_fit_cancels_the_drift_of_a_low_rank_trajectory(seed, step_count, computed_count):
    generator = torch.Generator().manual_seed(seed)
    predictions = torch.randn(step_count, 1, generator=generator).exp() * torch.randn(64, generator=generator)
    recording = Recording(list(predictions), list(0 * predictions), [None] * step_count)
    fitter = ForecastFitter([recording], np.arange(step_count, 0.0, -1))
    steps = fitter.search_steps(tuple(range(computed_count)), 3)
    prediction_weights, correction_weights = fitter.fit_weights(steps)
    assert len(steps) == computed_count and steps[0] == 0 and not any(correction_weights)
    for step, row in enumerate(prediction_weights):
        history = predictions[[x for x in steps if x < step]]
        assert step in steps or compute_max_relative_error(torch.tensor(row) @ history, predictions[step]) < 0.02


@pytest.mark.parametrize(
    ("scheduler", "reason"),
    [
        (diffusers.FlowMatchEulerDiscreteScheduler(shift=1.7), "other timesteps"),
        (diffusers.FlowMatchHeunDiscreteScheduler(), "but the scheduler is FlowMatchHeun"),
        (diffusers.FlowMatchEulerDiscreteScheduler(stochastic_sampling=True), "adds noise"),
    ],
    ids=["shift", "class", "noise"],
)
def test_another_scheduler_gets_default_forecasts_and_a_note(scheduler, reason):
    case = make_case("sd3", depth=3, steps=8)
    budget, case.pipe.scheduler = make_placement(case), scheduler
    torch.manual_seed(0)  # the noise of stochastic_sampling
    expected = case.compile()(step_budget=DEFAULT_STEPS)
    torch.manual_seed(0)
    assert torch.equal(case(step_budget=budget), expected)
    assert reason in get_fallback_notes(case.run)[0]


def test_a_history_reset_disables_the_fit_for_the_rest_of_the_call():
    def callback(pipe, step, timestep, tensors):
        return {"prompt_embeds": -tensors["prompt_embeds"]} if step == 2 else {}

    case = make_case("sd3", depth=3, steps=8).compile(s2_scale=0)
    budget = make_placement(case)
    arguments = {"callback_on_step_end": callback, "callback_on_step_end_tensor_inputs": ["prompt_embeds"]}
    expected, actual = (record_scheduler_inputs(case, step_budget=x, **arguments) for x in (FITTED_STEPS, budget))
    assert [step for step in range(8) if not torch.equal(actual[step], expected[step])] == [2]
    assert case.run.forecast_steps == [2, 7] and "reset before step 7" in get_fallback_notes(case.run)[0]


@pytest.mark.parametrize("options", [{"s2_seed": 1}, {"refresh_every": 2}, {"interval": (0, 1)}], ids=str)
def test_other_masks_get_fitted_predictions_and_the_default_correction(options):
    case = make_case("sd3", depth=5, steps=8)
    budget = make_placement(case)
    case.compile(**options)(step_budget=FITTED_STEPS)
    default_masks = case.run.masks
    expected = case(step_budget=replace(budget, fit=replace(budget.fit, correction_weights=((),) * 8)))
    assert torch.equal(case(step_budget=budget), expected) and case.run.masks == default_masks
    assert any("reuse the last correction" in note for note in case.run.notes) and not get_fallback_notes(case.run)


def test_another_step_count_raises_at_the_first_step_and_warmup_does_not():
    case, steps = make_case("sd3", depth=3, steps=8), []
    case.compile(step_budget=make_placement(case))
    s2fast.warmup(case.pipe, **case.arguments | {"num_inference_steps": 2})
    for step_count in (4, 9):
        with pytest.raises(s2fast.OptionError, match=f"calibrated for 8 steps, but this call runs {step_count}"):
            case(num_inference_steps=step_count, callback_on_step_end=lambda *args: steps.append(args) or {})
    case(num_inference_steps=4, step_budget=0.5)
    assert not steps and len(case.run.forecast_steps) == 2


def test_img2img_step_count_excludes_the_skipped_steps():
    case = make_variant("sd3-img2img")
    case.arguments |= {"num_inference_steps": 16, "strength": 0.5}
    case.compile(step_budget=make_placement(case), pool=[(1,)])()
    assert case.run.forecast_steps == [2, 4, 7] and not get_fallback_notes(case.run)
    with pytest.raises(s2fast.OptionError, match="calibrated for 8 steps, but this call runs 4"):
        case(num_inference_steps=8)


def test_a_sample_does_not_depend_on_its_batch():
    case = make_case("sd3", depth=3, steps=8, batch=2)
    case.compile(step_budget=make_placement(case))
    batch_result = case(generator=[torch.Generator().manual_seed(seed) for seed in (5, 3)])
    assert (
        compute_max_relative_error(
            case(**{key: x[1:] for key, x in case.arguments.items() if torch.is_tensor(x)}), batch_result[1:]
        )
        < 1e-5
    )


def test_a_saved_guider_stores_the_budget_and_uses_its_fit_only_when_compiled(tmp_path):
    case, standard_case = make_modular_cases("sd3", depth=3, steps=8)
    budget = make_placement(standard_case)
    s2fast.S2Guidance(standard_case.arguments["guidance_scale"], step_budget=budget).save_pretrained(tmp_path)
    case.pipe.update_components(guider=copy.deepcopy(s2fast.S2Guidance.from_pretrained(tmp_path)))
    assert compute_max_relative_error(case(), standard_case.compile(step_budget=DEFAULT_STEPS)()) < 1e-5
    assert "only a compiled pipeline" in get_fallback_notes(case.pipe.guider.run)[0]
    with pytest.raises(s2fast.OptionError, match="calibrated for 8 steps, but this call runs 5"):
        case(num_inference_steps=5)
    assert compute_max_relative_error(case.compile(step_budget=budget)(), standard_case(step_budget=budget)) < 1e-5


@torch.no_grad()
def test_a_denoiser_validates_the_step_count_and_uses_default_forecasts():
    model, x, labels = build_model_and_inputs(SiT)
    denoiser = s2fast.Denoiser(model, s2_scale=0, step_budget=make_placement(make_case("sd3", depth=3, steps=8)))
    with pytest.raises(s2fast.OptionError, match="for 8 steps, but this call runs 6"), denoiser.sampling(6):
        pass
    with denoiser.sampling(8) as guide:
        for step in range(8):
            guide(step, (x, torch.full((2,), step / 8), labels))
    assert guide.run.forecast_steps == [3, 5, 6] and get_fallback_notes(guide.run)


@pytest.fixture(scope="module")
def budget():
    return make_placement(make_case("sd3", depth=3, steps=8))


def test_options_are_equal_after_json_and_pickle_and_a_legacy_item_gives_its_steps(budget):
    options = Options(step_budget=budget)
    assert Options(**json.loads(json.dumps(asdict(options)))) == pickle.loads(pickle.dumps(options)) == options
    old_item = {"share": 0.5, "steps": [0, 2], "psnr": 30.0, "default_psnr": 29.0}
    assert (
        Options(step_budget=old_item).step_budget == Options(step_budget=Placement((0, 2), 1, 1)).step_budget == (0, 2)
    )


@pytest.mark.parametrize("row", [(), (math.nan,), (math.inf,), (1e9,), ("1",), (1, 1, 1), None, 1.0], ids=str)
def test_a_malformed_row_of_weights_raises(budget, row):
    rows = budget.fit.prediction_weights
    fit = replace(budget.fit, prediction_weights=(*rows[:2], row, *rows[3:]))
    with pytest.raises(s2fast.OptionError, match="invalid fit"):
        Options(step_budget=replace(budget, fit=fit))


@pytest.mark.parametrize(
    "fields",
    [{"weights": []}, {"step_count": 7}, {"step_count": None}, {"steps": [1]}, {"psnr": "high"}, {"fit": [1]}],
    ids=str,
)
def test_a_malformed_field_raises(budget, fields):
    with pytest.raises(s2fast.OptionError, match="step_budget must be one unmodified item"):
        Options(step_budget=asdict(budget) | fields)
