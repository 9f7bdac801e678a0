"""The intervals and the conclusion of `compare`, on synthetic scores."""

import re
import shlex
from functools import cache

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from scipy import stats

from s2fast.cli import build_parser
from s2fast.cli.commands.compare.conclusion import Conclusion, compute_conclusion
from s2fast.cli.commands.compare.gain import compute_gain
from s2fast.cli.commands.compare.grid import build_grid
from s2fast.cli.commands.compare.settings_files import format_usage
from s2fast.cli.job import Job

JITTER = np.array([[0, 0.1, -0.1], [0.1, -0.1, 0], [-0.1, 0, 0.1], [0.1, 0.1, 0.1]])  # (prompts, seeds)


@cache
def parse_flags(flags, prompt_count, seed_count):
    prompts, seeds = [f"--prompt={index}" for index in range(prompt_count)], map(str, range(seed_count))
    return build_parser().parse_args(["compare", "demo", *prompts, "--seed", *seeds, *shlex.split(flags)])


def build_scored_grid(flags, scores, seconds=None):
    """`scores` is indexed by [setting][prompt][seed], and `seconds` by [setting]."""
    grid = build_grid(Job.from_flags(parse_flags(flags, *np.shape(scores[0]))))
    grid.scorer_name = "scorer"
    for index, (setting, setting_scores) in enumerate(zip(grid.settings, scores, strict=True)):
        for cell, score in zip(setting.cells, np.ravel(setting_scores), strict=True):
            cell.score, cell.seconds = float(score), seconds[index] if seconds else 1
    return grid


def compute_conclusion_from_means(flags, means, seconds=None):
    scores = [mean + JITTER * (index % 5) for index, mean in enumerate(means)]
    return compute_conclusion(build_scored_grid(flags, scores, seconds))


def compute_interval(differences):
    stock, s2 = build_scored_grid("", [np.zeros_like(differences), differences]).settings
    return compute_gain(s2, stock).compute_interval()


def test_a_best_setting_is_named_only_if_a_gain_is_significant():
    base = np.array([[10.0], [20], [30], [40]])
    better, best, noisy = base + np.array([[1, 1.1, 0.9, 1], [2, 2.1, 1.9, 2], [9, 9, 9, -9]])[..., None]

    def compute_conclusion_from_scores(flags, *scores):
        return compute_conclusion(build_scored_grid(flags, scores))

    conclusion = compute_conclusion_from_scores("--s2-scale 1 2", base, better, best)
    low, high = stats.ttest_rel(best[:, 0], base[:, 0]).confidence_interval(1 - 0.05 / 2)
    assert conclusion.text == (
        f"Best: --steps 16 --guidance-scale 1.5 --s2-scale 2 --s2-seed generator. "
        f"It gains +2 ({low:+.3g} to {high:+.3g}) over “CFG, λ 1.5”."
    )
    assert conclusion.best_setting is conclusion.chosen_setting and "best of 2 S² settings" in conclusion.notes[0]
    pattern = "Best: .*--s2-scale 3.*not significant, but .*ω 2” is."
    assert re.fullmatch(pattern, compute_conclusion_from_scores("--s2-scale 1 2 3", base, better, best, noisy).text)
    for conclusion, expected_label in (
        (compute_conclusion_from_scores("", base, base - 1), "CFG, λ 1.5"),
        (compute_conclusion_from_scores("", base, noisy), "CFG, λ 1.5"),
        (compute_conclusion_from_scores("--guidance-scale 1 3", base, best, base + 3, base), "CFG, λ 3"),
    ):
        assert conclusion.best_setting is None and conclusion.text.startswith("S² did not help")
        assert conclusion.chosen_setting.label == expected_label
    for conclusion in (
        compute_conclusion_from_scores("", base[:1], best[:1]),
        compute_conclusion_from_scores("--s2-scale 0", base, best),
    ):
        assert conclusion.chosen_setting is None and "did not help" not in conclusion.text


@pytest.mark.parametrize(
    ("flags", "means", "expected"),
    [
        ("--guidance-scale 2 3 4 --s2-scale 1 2 3", [0] * 4 + [1, 2, 9, 2] + [0] * 4, []),
        ("--guidance-scale 1 2 --s2-scale 1 2 3", [1, 0, 9, 0, 0, 0, 0, 0], []),
        (
            "--guidance-scale 1.5 1 --s2-scale 1 0.25",
            [1, 0, 0, 0, 9, 0],
            ["λ for stock, 1.5, is the largest", "ω for S², 1, is the largest"],
        ),
        (
            "--guidance-scale 2 3 --s2-scale 1 2",
            [1, 9, 0, 0, 0, 0],
            ["λ for stock and S², 2, is the smallest", "ω for S², 1, is the smallest"],
        ),
        ("--drop-ratio 0.1 0.2", [0, 1, 9], ["only λ 1.5", "only ω 0.25", "drop ratio for S², 0.2, is the largest"]),
        ("--steps 2 --s2-scale 1 1,2", [0, 1, 9], ["only λ 1.5"]),
    ],
)
def test_a_best_value_at_the_edge_of_the_grid_is_reported(flags, means, expected):
    edge_notes = [
        note for note in compute_conclusion_from_means(flags, means).notes if re.match("The (grid|best [^o])", note)
    ]
    assert all(text in note for text, note in zip(expected, edge_notes, strict=True))


@pytest.mark.parametrize(
    ("seconds", "expected"),
    [
        ([4, 6, 6, 9], r"At equal time, “S², steps 4.* \(6 s\) gains -1.0\d* \(.*over “CFG, steps 6.* \(6 s\)"),
        ([4, 3, 6, 4], r"At equal time, “S², steps 6.* \(4 s\) gains \+4.0\d* \(.*over “CFG, steps 4"),
        ([4, 5, 8, 12], r".* takes 1.50× the time of “CFG, steps 6.*try --steps 4 6 9\."),
    ],
)
def test_s2_is_compared_at_equal_time_only_with_a_stock_setting_that_takes_as_long(seconds, expected):
    notes = compute_conclusion_from_means("--steps 4 6", [0, 1, 2, 4], seconds).notes
    (note,) = (note for note in notes if "equal time" in note)
    assert re.match(expected, note)


def test_the_baseline_at_equal_time_can_be_a_faster_stock_setting():
    flags, seconds = "--steps 4 6 --guidance-scale 1 2", [2, 3, 4, 6, 3, 4.5, 6, 9]
    notes = compute_conclusion_from_means(flags, [0, 0, 3, 5, 0, 0, 1, 0], seconds).notes
    assert re.match("At equal time, “S², steps 4, λ 2.*over “CFG, steps 4, λ 2”", notes[1])


@pytest.mark.parametrize(
    ("flags", "shape", "expected"),
    [
        ("", (3, 3), []),
        ("", (1, 3), ["this prompt"]),
        ("", (3, 1), ["this seed's noise and mask order"]),
        ("--s2-seed random", (3, 1), ["this seed's noise"]),
        ("--s2-seed 0", (3, 3), ["the mask order of --s2-seed 0"]),
    ],
)
def test_the_conclusion_names_each_factor_that_the_intervals_omit(flags, shape, expected):
    conclusion = compute_conclusion(build_scored_grid(flags, np.random.default_rng(0).normal(size=(2, *shape))))
    assert re.findall(r"hold only for (.*?)\.", conclusion.format_text()) == expected


@pytest.mark.parametrize(("shape", "expected"), [((4, 2), ["2 seeds"]), ((3, 1), ["3 prompts"]), ((4, 4), [])])
def test_the_conclusion_names_each_factor_that_has_too_few_values(shape, expected):
    conclusion = compute_conclusion(build_scored_grid("", np.random.default_rng(0).normal(size=(2, *shape))))
    assert re.findall(r"With only (.*?),", conclusion.format_text()) == expected


@settings(max_examples=20)
@given(st.integers(2, 5), st.booleans(), st.integers(0, 99))
def test_with_one_prompt_or_one_seed_the_interval_is_that_of_a_paired_t_test(sample_count, has_one_seed, rng_seed):
    differences = np.random.default_rng(rng_seed).normal(size=sample_count)
    expected = tuple(stats.ttest_1samp(differences, 0).confidence_interval(0.95))
    assert compute_interval(differences[:, None] if has_one_seed else differences[None]) == pytest.approx(expected)


def test_with_prompts_and_seeds_the_squared_margins_of_their_t_intervals_are_added():
    differences = np.random.default_rng(0).normal(size=(5, 3))
    widths = [np.ptp(stats.ttest_1samp(differences.mean(axis), 0).confidence_interval()) for axis in (0, 1)]
    assert compute_interval(differences) == pytest.approx(
        differences.mean() + np.hypot(*widths) * np.array([-0.5, 0.5])
    )
    assert compute_interval(np.ones((2, 2))) == (1, 1)


def test_the_coverage_is_95_percent_with_two_seeds():
    """With Welch-Satterthwaite degrees of freedom it is 89%."""
    rng, experiment_count, covered_count = np.random.default_rng(0), 1000, 0
    stock, s2 = build_scored_grid("", np.zeros((2, 10, 2))).settings
    for _ in range(experiment_count):
        differences = rng.normal(size=(10, 2)) + 0.3 * rng.normal(size=(10, 1)) + 2 * rng.normal(size=2)
        for cell, score in zip(s2.cells, differences.ravel().tolist(), strict=True):
            cell.score = score
        low, high = compute_gain(s2, stock).compute_interval()
        covered_count += low < 0 < high
    assert covered_count / experiment_count > 0.935  # two standard errors below 95%


def test_the_false_positive_rate_is_within_5_percent_if_each_seed_shifts_all_its_prompts():
    """An interval over prompts alone reports a gain in half of these experiments."""
    rng, false_positive_count = np.random.default_rng(0), 0
    grid = build_scored_grid("--s2-scale 1 2 3 4 5 6", np.zeros((7, 6, 4)))
    for _ in range(200):
        scores = rng.normal(size=(7, 6, 4)) + 2 * rng.normal(size=(7, 1, 4))
        for cell, score in zip(grid.cells, scores.ravel().tolist(), strict=True):
            cell.score = score
        false_positive_count += compute_conclusion(grid).best_setting is not None
    assert false_positive_count <= 10


def test_the_printed_commands_have_each_flag_that_the_settings_file_lacks(tmp_path):
    Image.new("RGB", (32, 32)).save(image_path := tmp_path / "input.png")
    flags = f"--dtype bf16 --height 128 --image {shlex.quote(str(image_path))} --strength 0.5"
    job = Job.from_flags(parse_flags(flags, 1, 1))
    commands = format_usage(job, build_grid(job), Conclusion("")).splitlines()[1:3]
    generate_flags, serve_flags = (build_parser().parse_args(shlex.split(command)[1:]) for command in commands)
    assert (generate_flags.dtype, generate_flags.height, generate_flags.strength) == ("bf16", 128, 0.5)
    assert (serve_flags.dtype, serve_flags.height) == ("bf16", 128)
