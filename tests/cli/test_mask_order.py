"""The `s2_seed` of `generate`: each image has its own mask order, and a stored directory keeps the one that it has."""

import shutil
from pathlib import Path

import numpy as np
import pytest

import s2fast
from s2fast.cli import main
from tests.support.commands import DATA, load_json, read_directory, read_pixels

ARGV = ["generate", "demo", "--prompt", "Bag", "--steps", "4", "--s2-scale", "2", "--device", "cpu"]
STORED_DIRECTORY = DATA / "generate-0.8.0"  # from ARGV with --seed 0, in that release


def read_s2_seeds(directory="outputs"):
    return [load_json(path)["run"]["s2_seed"] for path in sorted(Path(directory).glob("*.json"))]


@pytest.mark.exhaustive
def test_an_image_depends_only_on_its_seed():
    assert main([*ARGV, "--seed", "0", "1", "2"]) == 0
    assert read_s2_seeds() == [s2fast.derive_s2_seed(seed) for seed in range(3)]
    assert len({str(load_json(path)["run"]["masks"]) for path in Path("outputs").glob("*.json")}) == 3
    assert main([*ARGV, "--seed", "2", "--out", "resumed"]) == 0
    assert main([*ARGV, "--seed", "2", "1", "0", "--out", "resumed"]) == 0
    for path in Path("outputs").glob("*.png"):
        assert np.array_equal(read_pixels(path), read_pixels(Path("resumed", path.name)))


def test_a_stored_directory_resumes_with_its_order(capsys):
    shutil.copytree(STORED_DIRECTORY, "outputs")
    assert main([*ARGV, "--seed", "1"]) == 0  # none of this command's results exists
    assert main([*ARGV, "--seed", "0", "1", "2"]) == 0
    stdout = capsys.readouterr().out
    assert "Using --s2-seed 0" in stdout and "Keeping 2 existing" in stdout and read_s2_seeds() == [0, 0, 0]
    assert read_directory(STORED_DIRECTORY).items() <= read_directory().items()
    assert main([*ARGV, "--s2-seed", "generator"]) == 1 and "differs in s2_seed" in capsys.readouterr().err
    assert main([*ARGV, "--overwrite"]) == 0 and read_s2_seeds() == [s2fast.derive_s2_seed(0), 0, 0]
    assert main([*ARGV, "--seed", "2", "3"]) == 0 and read_s2_seeds()[3] == 0  # its own results decide


def test_s2_seed_0_gives_the_images_of_earlier_releases():
    assert main([*ARGV, "--s2-seed", "0"]) == main([*ARGV, "--out", "default"]) == 0
    expected = read_pixels(STORED_DIRECTORY / "0001-bag-seed0.png").astype(int)
    errors = [abs(read_pixels(f"{name}/0001-bag-seed0.png") - expected).max() for name in ("outputs", "default")]
    assert errors[0] <= 1 and errors[1] > 10  # another CPU can round a pixel differently
