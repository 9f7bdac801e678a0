"""The parts of the ComfyUI nodes that need no ComfyUI."""

import json
import runpy
import sys
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import s2fast
from s2fast.comfyui import NODE_CLASS_MAPPINGS
from s2fast.integrations.comfyui.block_discovery import find_trunk_lists
from s2fast.integrations.comfyui.block_dropper import BlockDropper, ModelForward
from s2fast.integrations.comfyui.nodes import get_settings_path, parse_protect
from s2fast.integrations.comfyui.sampler_noise import is_sampler_stochastic
from tests.support.variants import make_noise

NODE_DIRECTORY = Path(__file__).parents[2] / "custom_nodes" / "comfyui-s2fast"
BLOCK_COUNT = 6


class JointBlock(nn.Module):
    """Updates the image in place, and returns its streams in the opposite order, as some of ComfyUI's blocks do."""

    def __init__(self, index):
        super().__init__()
        self.weight, self.activation, self.row_count = make_noise(4, 4, seed=index).double(), nn.Tanh(), 0

    def forward(self, img, txt, cache=None):
        self.row_count += len(img)
        if cache is not None:
            cache.append(txt)
        img += self.activation(txt @ self.weight)
        return txt + self.activation(img @ self.weight), img


def run_model(blocks, img, txt, residuals, skip_index=None, mask=()):
    """`residuals` are consumed, as a ControlNet's are. The output of block `skip_index` is also added at the end."""
    img, skip = img.clone(), 0
    for index, block in enumerate(blocks):
        if index not in mask:
            txt, img = block(img=img, txt=txt)
        img[:, :1] += residuals.pop()
        if index == skip_index:
            skip = img.clone()
    return img + skip


def make_blocks(count=BLOCK_COUNT):
    return nn.ModuleList(map(JointBlock, range(count)))


def run_passes(blocks, mask, function):
    """Return the sub-network's output for cond, which is the second row of the full pass's batch."""
    img, txt = make_noise(2, 2, 3, 4).double()
    dropper = BlockDropper()
    dropper.begin_evaluation([mask], {"cond"}, batch_size=1)
    dropper.run_full(ModelForward(function, ((img, txt, [0.1] * BLOCK_COUNT), {}), blocks, ["uncond", "cond"]))
    cond_args = (img[1:], txt[1:], [0.1] * BLOCK_COUNT), {}
    return dropper.run_subnetwork(mask, ModelForward(function, cond_args, blocks, ["cond"]))


@pytest.fixture
def settings_directory(tmp_path, monkeypatch):
    """Installs the functions of ComfyUI's `folder_paths` that the nodes use, without its handling of `..`."""
    (directory := tmp_path / "s2fast").mkdir()
    folder_paths = SimpleNamespace(
        models_dir=str(tmp_path),
        add_model_folder_path=lambda *_: None,
        get_filename_list=lambda _: [path.name for path in directory.iterdir()],
        get_full_path_or_raise=lambda _, name: str(directory / name),
    )
    monkeypatch.setitem(sys.modules, "folder_paths", folder_paths)
    return directory


@settings(max_examples=40, deadline=None, derandomize=True)
@given(st.sets(st.integers(0, BLOCK_COUNT - 1), min_size=1), st.none() | st.integers(0, BLOCK_COUNT - 1))
def test_subnetwork_matches_a_complete_pass_and_resumes_unless_a_skip_reads_the_prefix(indices, skip_index):
    blocks, mask = make_blocks(), tuple(sorted(indices))
    function = partial(run_model, blocks, skip_index=skip_index)
    result = run_passes(blocks, mask, function)
    reads_prefix = skip_index is not None and skip_index < mask[0] - 1
    assert blocks[0].row_count == 2 + reads_prefix
    img, txt = make_noise(2, 2, 3, 4).double()[:, 1:]
    torch.testing.assert_close(result, function(img, txt, [0.1] * BLOCK_COUNT, mask=mask))


@pytest.mark.parametrize("order", [[0, 1, 2], [0, 2, 1, 3], [0, 0, 1, 1, 2, 2, 3, 3], []])
def test_skipped_or_reordered_blocks_are_rejected(order):
    blocks = make_blocks(4)
    with pytest.raises(s2fast.UnsupportedError, match="once and in order"):
        run_passes(blocks, (1,), partial(run_model, [blocks[i] for i in order[:BLOCK_COUNT]]))


def test_block_may_write_only_to_a_cache_that_the_forward_creates():
    def run_with_cache(options):
        cache = options.get("cache", [])
        return run_model([partial(block, cache=cache) for block in blocks], img, txt, [0.1] * BLOCK_COUNT)

    blocks, (img, txt) = make_blocks(), make_noise(2, 1, 3, 4).double()
    result = BlockDropper().run_full(ModelForward(run_with_cache, (({},), {}), blocks))
    assert torch.equal(result, run_with_cache({}))
    with pytest.raises(s2fast.UnsupportedError, match="Block 0 writes to a cache"):
        BlockDropper().run_full(ModelForward(run_with_cache, (({"cache": []},), {}), blocks))


def test_block_that_changes_the_shape_must_be_protected():
    blocks = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 2), nn.Linear(2, 2)).double()
    with pytest.raises(s2fast.UnsupportedError, match="Add 1 to protect"):
        run_passes(blocks, (1,), lambda img, *_: blocks(img))
    expected = blocks[:2](make_noise(2, 2, 3, 4).double()[0, 1:])
    torch.testing.assert_close(run_passes(blocks, (2,), lambda img, *_: blocks(img)), expected)


@pytest.mark.parametrize(
    ("list_lengths", "expected"),
    [
        ({"noise_refiner": 2, "layers": 6, "vace_blocks": 3}, ("layers",)),
        ({"single_blocks": 6, "refiner": 3, "double_blocks": 2}, ("double_blocks", "single_blocks")),
    ],
)
def test_trunk_excludes_refiners_and_adapters(list_lengths, expected):
    model = nn.ModuleDict({name: make_blocks(length) for name, length in list_lengths.items()})
    assert find_trunk_lists(model, "Model") == expected


def test_model_without_a_trunk_is_rejected():
    unet = nn.ModuleDict({"input_blocks": nn.ModuleList([nn.Sequential(JointBlock(0))])})
    for model in (nn.Linear(1, 1), unet, nn.ModuleDict({f"block{i}": make_blocks(3) for i in range(4)})):
        with pytest.raises(s2fast.UnsupportedError, match="model is SDXL, which has no list"):
            find_trunk_lists(model, "SDXL")


def test_widget_order_is_stable_and_the_example_has_the_defaults():
    schema = NODE_CLASS_MAPPINGS["S2FastGuidance"].INPUT_TYPES()
    assert list(schema["required"]) == ["model", "s2_scale", "drop_ratio", "start", "stop", "s2_seed"]
    assert list(schema["optional"]) == ["step_budget", "preset", "protect"]
    defaults = [spec["default"] for _, spec in [*schema["required"].values(), *schema["optional"].values()][1:]]
    assert defaults == [0.25, 0.1, 0.1, 0.9, -1, 1, "exact", ""]
    workflow = json.loads(next(NODE_DIRECTORY.glob("example_workflows/*.json")).read_text(encoding="utf-8"))
    assert [node["widgets_values"] for node in workflow["nodes"] if node["type"] == "S2FastGuidance"] == [defaults]


def test_directory_exports_nodes_with_a_tooltip_on_every_input(settings_directory):
    assert runpy.run_path(str(NODE_DIRECTORY / "__init__.py"))["NODE_CLASS_MAPPINGS"] is NODE_CLASS_MAPPINGS
    for node_class in NODE_CLASS_MAPPINGS.values():
        assert all(spec["tooltip"] for inputs in node_class.INPUT_TYPES().values() for _, spec in inputs.values())


def test_settings_input_accepts_only_listed_json_files(settings_directory):
    for name in ("a.json", "notes.txt", "../outside.json"):
        (settings_directory / name).touch()
    assert get_settings_path("a.json") == settings_directory / "a.json"
    node = NODE_CLASS_MAPPINGS["S2FastSettings"]()
    for name in ("notes.txt", "../outside.json", str(settings_directory.parent / "outside.json"), "", None):
        for function in (node.IS_CHANGED, partial(node.patch, None)):
            with pytest.raises(s2fast.OptionError, match="name of a JSON file in ComfyUI's models/s2fast"):
                function(name)


def test_protect_accepts_indices_and_ranges():
    assert list(map(parse_protect, ("", " ", "None", "3", "0-2, 18 20,"))) == [None, None, (), (3,), (0, 1, 2, 18, 20)]
    for text in ("-1", "3-1", "1.5", "first", "none, 1", "0-99999999999"):
        with pytest.raises(s2fast.OptionError, match="protect must be"):
            parse_protect(text)


@pytest.mark.parametrize(
    ("module", "name", "options", "expected"),
    [
        ("comfy.k_diffusion.sampling", "sample_res_multistep", {}, False),
        ("comfy.k_diffusion.sampling", "sample_ddpm", {}, True),
        ("comfy.k_diffusion.sampling", "sample_euler_ancestral", {"eta": 0}, False),
        ("third_party", "sample_rk", {"eta": 0}, True),
    ],
)
def test_sampler_noise_follows_its_name_and_options(module, name, options, expected):
    def sample_latents(model, x, sigmas, noise_sampler=None): ...

    sample_latents.__module__, sample_latents.__name__ = module, name
    sampler = SimpleNamespace(sampler_function=sample_latents, extra_options=options)
    assert is_sampler_stochastic(sampler, torch.ones(2)) is expected
