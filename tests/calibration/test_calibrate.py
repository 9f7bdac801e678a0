"""`s2fast.calibrate`: the measured effects, the suggested scale, the plot and the search for computed steps."""

import json
import math
from itertools import combinations

import diffusers
import pytest
import torch

import s2fast
from s2fast.calibration.plot import plot_effects
from s2fast.calibration.result import build_calibration, merge_calibrations, suggest_s2_scale
from s2fast.calibration.step_search import compute_psnr
from s2fast.calibration.trajectory import ERROR_CORRELATION, Trajectory
from s2fast.demo.model import call_arguments, load_pipeline
from s2fast.options import Options
from tests.support.modular import make_modular_cases
from tests.support.oracle import extrapolate_prediction, remove_blocks
from tests.support.tiny import PipelineCase, make_case


def calibrate_case(case, **arguments):
    return s2fast.calibrate(case.pipe, step_budgets=(), **case.make_seeded_arguments(arguments))


def insert_outlier_block(blocks, index):
    """Make block 0 add a large offset that block `index` subtracts, so that dropping that block has a large effect."""
    offset = 3 * torch.randn(32, generator=torch.Generator().manual_seed(0))
    blocks[0].register_forward_hook(lambda _, __, output: add_offset(output, offset))
    blocks[index].forward = lambda *args, original_forward=blocks[index].forward, **kwargs: add_offset(
        original_forward(*args, **kwargs), -offset
    )


def add_offset(output, offset):
    return output + offset if torch.is_tensor(output) else (output[0], output[1] + offset)


@pytest.mark.parametrize("name", ["sd3", "wan2.1", "flux"])
def test_inserted_outlier_is_detected_with_few_false_positives(name):
    case = make_case(name, depth=16, steps=6)
    assert len(calibrate_case(case).outliers) <= 1
    insert_outlier_block(case.model.blocks if name == "wan2.1" else case.model.transformer_blocks, 5)
    calibration = calibrate_case(case)
    assert 5 in calibration.outliers and len(calibration.outliers) <= 2
    assert {0, 5, 15} <= set(calibration.protect)
    case.compile(protect=calibration.protect, s2_scale=calibration.s2_scale, drop_ratio=0.3)()
    assert not any(5 in mask for step in case.run.masks for mask in step)


@torch.no_grad()
def test_effect_excludes_the_channels_that_the_loop_discards():
    case, calls = make_case("pixart", steps=1), []
    case.model.proj_out.bias.data.view(-1, 8)[:, 4:] += 20  # the learned variance
    with case.model.register_forward_pre_hook(lambda _, *call_args: calls.append(call_args), with_kwargs=True):
        case()
    (args, kwargs), calibration = calls[0], calibrate_case(case)
    cond = case.model(*args, **kwargs)[0][1, :4]
    with remove_blocks(case.model, [3]):
        sub = case.model(*args, **kwargs)[0][1, :4]
    assert calibration.effects["transformer"][3] == pytest.approx(float((sub - cond).norm() / cond.norm()), rel=1e-3)


@pytest.mark.parametrize(
    ("mask_effect", "cfg_effect", "scale"),
    [
        pytest.param(0.125, 0, 0.8, id="CFG off"),
        pytest.param(0.125, 0.05, 0.4, id="weak CFG"),
        pytest.param(0.125, 0.4, 0.25, id="strong CFG"),
        pytest.param(0.125, None, 0.25, id="unmeasured guidance"),
        pytest.param(0.01, 0.4, 0.25, id="strong CFG, small mask effect"),
        pytest.param(0.8, 0.4, 0.12, id="strong CFG, large mask effect"),
        pytest.param(0, 0, 1, id="upper limit"),
        pytest.param(math.inf, 0, 0.05, id="lower limit"),
    ],
)
def test_suggested_scale_brings_the_total_effect_to_the_target(mask_effect, cfg_effect, scale):
    assert suggest_s2_scale(mask_effect, cfg_effect) == scale


def test_suggested_scale_depends_on_all_experts_and_all_prompts():
    effects = dict.fromkeys("ab", (0.125,) * 4)
    calibrations = [build_calibration(effects, {"a": 0, "b": x}, {0, 3}, Options()) for x in (0.01, 0.07)]
    assert [part.s2_scale for part in calibrations] == [0.72, 0.25]
    calibration = merge_calibrations(calibrations, Options())
    assert calibration.cfg_effects == pytest.approx({"a": 0, "b": 0.05}) and calibration.s2_scale == 0.4


@pytest.mark.parametrize(
    ("options", "protect", "s2_scale"),
    [
        ({}, (0, 3), 0.54),
        ({"protect": [2]}, (0, 2, 3), 1),
        ({"drop_from": 0.5}, (0, 3), 0.42),
        ({"protect": (), "pool": [(1, 3)]}, (0,), 0.71),
    ],
    ids=str,
)
def test_suggestions_are_for_the_masks_of_the_options(options, protect, s2_scale):
    calibration = build_calibration({"a": (0.1, 0.1, 0.24, 0.1)}, {"a": 0}, {0, 3}, Options(**options))
    assert (calibration.protect, calibration.s2_scale) == (protect, s2_scale)


@pytest.mark.parametrize("options", [{"protect": [0, 2], "drop_from": 0.4}, {"protect": [2], "pool": [(4,)]}], ids=str)
def test_calibrate_uses_the_masks_of_a_compiled_pipeline(options):
    case = make_case("sd3", depth=5, steps=3, size=(16, 16)).compile(**options)
    calibration = s2fast.calibrate(case.pipe, step_budgets=[0.7], **case.make_seeded_arguments({}))
    assert 2 in calibration.protect
    budget = calibration.step_budgets[0.7]
    case.compile(**options | {"protect": calibration.protect, "s2_scale": calibration.s2_scale})
    assert compute_psnr(case(step_budget=budget.steps), case()) == pytest.approx(budget.psnr, abs=0.06)


def test_suggested_scale_decreases_to_the_default_as_the_cfg_scale_increases():
    case = PipelineCase(load_pipeline(), call_arguments([8]) | {"num_inference_steps": 8}).compile(interval=(0.4, 0.5))
    off, weak, strong = (calibrate_case(case, guidance_scale=x).s2_scale for x in (1.0, 1.5, 7.0))
    assert off > weak > strong == 0.25


@torch.no_grad()
@pytest.mark.parametrize(
    ("name", "scale", "config"),
    [
        ("sd3", {"guidance_scale": 1.0}, {}),
        ("pixart", {"guidance_scale": 3.0}, {}),  # one batch, of which the loop drops the learned variance
        ("qwen", {"true_cfg_scale": 4.0}, {}),  # two calls, and a sum that the loop rescales
        ("flux", {"true_cfg_scale": 2.0}, {"guidance_embeds": False}),
    ],
)
def test_cfg_effect_is_measured_from_the_loop(name, scale, config):
    case, results = make_case(name, depth=4, steps=1, **config), []
    with case.model.register_forward_hook(lambda _, __, output: results.append(output[0])):
        case(**scale)
    branches, (weight,) = torch.cat(results), scale.values()
    cond, uncond = branches[:, :4].flip(0) if name == "pixart" else branches[[0, -1]]
    expected = (weight - 1) * float((cond - uncond).norm() / cond.norm())
    assert (expected > 0) == (weight > 1)
    assert calibrate_case(case, **scale).cfg_effects == {"transformer": pytest.approx(expected, rel=1e-2)}


def test_cfg_effect_is_measured_for_a_dynamic_cfg_scale():
    case = make_case("cogvideox", depth=3, batch=2)
    constant, dynamic = (calibrate_case(case, use_dynamic_cfg=x).cfg_effects["transformer"] for x in (False, True))
    assert dynamic > 0 and dynamic != pytest.approx(constant, rel=0.05)


def test_cfg_effect_is_measured_for_each_expert():
    case = make_case("wan2.2", depth=3)
    first, second = calibrate_case(case, guidance_scale=3.0, guidance_scale_2=1.0).cfg_effects.values()
    assert first > 0 and second == 0


@pytest.mark.parametrize(
    "build_case",
    [
        lambda: make_case("flux", depth=6),
        lambda: make_modular_cases("sd3", guider=diffusers.AdaptiveProjectedGuidance, depth=3)[0],
    ],
    ids=["distilled", "no weighted sum"],
)
def test_unmeasurable_guidance_has_effect_none_instead_of_zero(build_case):
    calibration = calibrate_case(build_case(), num_inference_steps=1)
    assert list(calibration.to_dict()["cfg_effects"].values()) == [None] and calibration.s2_scale <= 0.25


@pytest.mark.parametrize(("outlier", "label"), [(0.4, None), (500, "500 →"), (math.inf, "not finite")])
def test_plot_has_a_linear_axis_and_clips_large_outliers(outlier, label):
    (axes,) = plot_effects({"transformer": (0.17, 0.1, outlier, 0)}, {}, (2,), (0, 2, 3), 0.25).axes
    (bottom, top), heights = axes.get_ylim(), [bar.get_height() for bar in axes.patches]
    assert axes.get_yscale() == "linear" and bottom == 0
    assert heights == [0.17, 0.1, top if label else outlier, 0] and top / 4 < 0.17 < top
    assert [text.get_text() for text in axes.texts] == [label] * bool(label)


def test_calibrate_preserves_the_pipeline_and_generators_and_measures_both_experts(tmp_path):
    case, generator = make_case("wan2.2").compile(s2_scale=0.7), torch.Generator().manual_seed(1)
    expected, run, states = case(), case.run, (generator.get_state(), torch.get_rng_state())
    calibration = s2fast.calibrate(case.pipe, **case.arguments, generator=generator)
    assert case.run is run and all(map(torch.equal, states, (generator.get_state(), torch.get_rng_state())))
    assert torch.equal(case(), expected)
    assert list(json.loads(json.dumps(calibration.to_dict()))["effects"]) == ["transformer", "transformer_2"]
    calibration.plot(tmp_path / "plot.png")
    assert (tmp_path / "plot.png").stat().st_size > 5000


def test_selected_steps_exceed_the_default_psnr_and_match_the_reported_psnr():
    case = PipelineCase(load_pipeline(), call_arguments([0, 8]) | {"num_inference_steps": 20, "guidance_scale": 4.0})
    case.pipe.scheduler = type(case.pipe.scheduler)(shift=5.0)
    calibration = s2fast.calibrate(case.pipe, step_budgets=[0.4], **case.make_seeded_arguments({}))
    budget = calibration.step_budgets[0.4]
    full = case.compile(protect=calibration.protect, s2_scale=calibration.s2_scale)()
    assert len(budget.steps) == 8 and budget.psnr > budget.default_psnr + 1
    measured = [compute_psnr(case(step_budget=step_budget), full) for step_budget in (budget.steps, 0.4)]
    assert measured == pytest.approx([budget.psnr, budget.default_psnr], abs=0.06)


def test_step_search_matches_exhaustive_search_on_a_short_trajectory():
    def compute_drift(steps):
        histories = [{i: predictions[i] for i in steps if i < step} for step in range(9)]
        errors = {j: extrapolate_prediction(histories[j], j) - predictions[j] for j in range(9) if j not in steps}
        return sum(float(errors[i] @ errors[j]) * ERROR_CORRELATION ** (abs(i - j) / 9) for i in errors for j in errors)

    predictions = (torch.arange(9.0)[:, None] * torch.tensor([0.2, 0.5, 0.8])).sin()
    best_steps = min(((0, *rest) for rest in combinations(range(1, 9), 3)), key=compute_drift)
    assert Trajectory.from_predictions(list(predictions), range(9, 0, -1)).find_best_steps(4 / 9, 0) == best_steps


@pytest.mark.parametrize(
    "build_case",
    [lambda: make_modular_cases("sd3", depth=3)[0], lambda: make_case("dit", depth=2)],
    ids=["modular", "shallow"],
)
def test_modular_and_shallow_pipelines_get_step_budgets(build_case):
    case = build_case()
    (budget,) = s2fast.calibrate(case.pipe, step_budgets=[0.5], **case.make_seeded_arguments({})).step_budgets.values()
    assert len(budget.steps) == 2 and 0 < budget.default_psnr <= budget.psnr < 100
    with pytest.raises(s2fast.OptionError, match="step_budgets must be"):
        s2fast.calibrate(case.pipe, step_budgets=0.5, **case.arguments)


def test_block_with_a_non_finite_effect_is_an_outlier(tmp_path):
    case = make_case("wan2.1", steps=1)
    case.model.blocks[0].register_forward_hook(lambda _, __, output: output.index_fill(2, torch.tensor(0), torch.inf))
    case.model.blocks[1].forward = lambda x, *rest: x.nan_to_num(0, 0, 0)
    calibration = calibrate_case(case)
    assert 1 in calibration.outliers and calibration.to_dict()["effects"]["transformer"][1] is None
    calibration.plot(tmp_path / "plot.png")
