"""`save_settings` and `load_settings`."""

import copy
import json
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch
from diffusers import StableDiffusion3Pipeline
from hypothesis import given, settings
from hypothesis import strategies as st

import s2fast
from s2fast.options import PRESETS, Options, Placement
from s2fast.settings import ARGUMENT_SCHEMA, ModelInfo, create_settings, encode_settings, read_settings, write_settings
from tests.census.entry import load_entries
from tests.support.tiny import make_case

VALID_FILE = {"type": "s2fast settings", "format": 1}
OPTIONS = st.builds(
    Options,
    s2_scale=st.floats(0, 4) | st.lists(st.floats(0, 4), min_size=1, max_size=3),
    protect=st.none() | st.lists(st.integers(0, 9), max_size=3),
    pool=st.sampled_from([32, 5, [(3, 7), (5,)]]),
    s2_seed=st.sampled_from([0, 2**70, "random"]),
    preset=st.sampled_from(list(PRESETS)),
    refresh_every=st.none() | st.integers(1, 2),
    drop_from=st.sampled_from([None, 0, 0.5]),
    step_budget=st.sampled_from([None, 1, 0.36, [0, 2], Placement((0, 2), 31.5, 30.0, 3)]),
    quantization=st.sampled_from([None, "none", "auto"]),
)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "chosen.json"


def save_case(path, **options):
    case = make_case("sd3", steps=4).compile(**options)
    s2fast.save_settings(case.pipe, path, num_inference_steps=4)
    return case


def test_saved_settings_reproduce_the_result(path):
    case = make_case("sd3", steps=4).compile(s2_scale=[1, 2, 2, 0], s2_seed=3, protect=[0, 4], step_budget=[0, 1, 3])
    expected = case(guidance_scale=2.5)
    s2fast.save_settings(case.pipe, path)
    data = json.loads(path.read_bytes())
    assert data["model"] == {"name": None, "class_name": "SD3Transformer2DModel", "block_count": 10}
    assert data["arguments"] == {"num_inference_steps": 4, "guidance_scale": 2.5}
    assert not torch.equal(case.compile()(guidance_scale=2.5), expected)
    loaded = s2fast.load_settings(path)
    assert torch.equal(case.compile(**loaded)(**loaded["settings"].arguments), expected)
    with pytest.raises(s2fast.OptionError, match="load_settings"):
        case.compile(settings=path)


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(OPTIONS)
def test_options_are_equal_after_writing_and_reading(tmp_path_factory, options):
    path = tmp_path_factory.getbasetemp() / "round-trip.json"
    expected = create_settings(options, ModelInfo("ü/名", "Model", 3), {"guidance_scale": 2, "height": 8})
    write_settings(expected, path)
    assert read_settings(path) == expected and expected.arguments == {"guidance_scale": 2}
    assert Options(**expected.options).explicit_values == options.explicit_values


def test_values_that_the_preset_implies_are_not_stored():
    assert create_settings(Options(preset="turbo"), ModelInfo(), {}).options == {
        "s2_scale": 0.25,
        "s2_seed": 0,
        "preset": "turbo",
    }


def test_a_bom_and_crlf_read_like_a_clean_file(path):
    expected = create_settings(Options(s2_scale=1), ModelInfo("ü"), {"negative_prompt": "a\nb"})
    path.write_bytes(b"\xef\xbb\xbf" + encode_settings(expected).replace(b"\n", b"\r\n"))
    assert read_settings(path) == expected


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "not a UTF-8 JSON file"),
        (b"\xff\xfe{\0}\0", "not a UTF-8 JSON file"),
        (b"[]", "type is not"),
        (b'{"format": 1, "options": {}}', "type is not"),  # a record of generate
        ({"format": 2, "new_key": 1}, "format is 2.*Upgrade"),
        ({"format": "1"}, "format must be 1"),
        ({"s2_scale": 1}, "unknown key 's2_scale'"),
        ({"options": []}, "options must be a JSON object"),
        ({"options": {"s2-scale": 1}}, "options has the unknown key 's2-scale'"),
        ({"options": {"s2_scale": "1"}}, "s2_scale must be"),
        ({"options": {"protect": ""}}, "options.protect must not be"),
        ({"options": {"attention": "os.system"}}, "attention must be"),
        ({"options": {"step_budget": {"steps": "x"}}}, "step_budget must be"),
        ({"model": {"block_count": 1.5}}, "model.block_count must be"),
        ({"arguments": {"guidance_scale": float("nan")}}, "arguments.guidance_scale must be"),
        ({"arguments": {"guidance_scale": 10**400}}, "arguments.guidance_scale must be"),
        ({"arguments": {"num_inference_steps": True}}, "arguments.num_inference_steps must be"),
        ({"arguments": {"callback": "f"}}, "arguments has the unknown key 'callback'"),
        ({"description": {"passthrough": "os.system"}}, "description has the unknown key 'passthrough'"),
        ({"description": {"blocks": 3}}, "blocks must be"),
    ],
)
def test_invalid_file_raises_with_its_name_and_the_key(path, content, cause):
    path.write_bytes(content if isinstance(content, bytes) else json.dumps(VALID_FILE | content).encode())
    with pytest.raises(s2fast.OptionError, match=f"chosen.json.*{cause}"):
        s2fast.load_settings(path)


def test_a_failed_write_leaves_the_old_file(path, monkeypatch):
    case = save_case(path, s2_scale=1)
    expected = path.read_bytes()

    def raise_disk_full(descriptor):
        raise OSError("No space left on device")

    monkeypatch.setattr("os.fsync", raise_disk_full)
    with pytest.raises(OSError, match="No space"):
        s2fast.save_settings(case.compile(s2_scale=2).pipe, path)
    assert [file.read_bytes() for file in path.parent.iterdir()] == [expected]


@pytest.mark.parametrize(
    ("name", "value", "override"),
    [("protect", [0, 4], None), ("pool", [[3]], 8), ("step_budget", Placement((0, 1, 3), step_count=4), 0.75)],
)
def test_block_indices_for_another_structure_raise(path, name, value, override):
    save_case(path, **{name: value})
    case = make_case("sd3", steps=4, depth=6)
    with pytest.raises(s2fast.OptionError, match=rf"chosen.json was made for .*10 blocks.*6 blocks.*its {name}"):
        case.compile(**s2fast.load_settings(path))
    assert "_s2fast" not in vars(case.pipe)
    with pytest.warns(s2fast.S2FastWarning, match="may not suit this model"):
        case.compile(**s2fast.load_settings(path) | {name: override})


@pytest.mark.parametrize(
    ("name", "is_same_model"),
    [
        ("owner/Model-1", True),
        ("/models/model-1/", True),
        (r"C:\hub\models--owner--Model-1\snapshots\0a1b", True),
        ("owner/Model-1-turbo", False),
    ],
)
def test_a_model_with_another_name_warns(path, name, is_same_model):
    case = make_case("sd3", steps=1).compile(protect=[0, 4])
    case.pipe.register_to_config(_name_or_path="owner/Model-1")
    s2fast.save_settings(case.pipe, path)
    case.pipe.register_to_config(_name_or_path=name)
    with warnings.catch_warnings(record=True, action="always", category=s2fast.S2FastWarning) as caught:
        case.compile(**s2fast.load_settings(path))
    assert [name in str(warning.message) for warning in caught] == [True] * (not is_same_model)


@pytest.mark.parametrize(("name", "value"), [("step_budget", [0, 1, 3]), ("s2_scale", [1, 1, 1, 0])])
def test_step_lists_for_another_step_count_raise(path, name, value):
    case = save_case(path, **{name: value}).compile(**s2fast.load_settings(path))
    case.pipe = copy.deepcopy(case.pipe)
    for arguments in ({"num_inference_steps": 5}, {"sigmas": [1, 0.8, 0.6, 0.4, 0.2]}):
        with pytest.raises(s2fast.OptionError, match=f"chosen.json was made for 4 steps.* has 5.*its {name}"):
            case(**arguments)
    assert case().isfinite().all()
    with pytest.warns(s2fast.S2FastWarning, match="may not suit this step count"):
        case(num_inference_steps=5, **{name: 1.0})


def test_an_omitted_cfg_scale_warns_if_the_default_differs(path):
    case = make_case("sd3", steps=1).compile()
    s2fast.save_settings(case.pipe, path, guidance_scale=1.5)
    case.compile(**s2fast.load_settings(path))(guidance_scale=3)
    case.arguments.pop("guidance_scale", None)
    with pytest.warns(s2fast.S2FastWarning, match=r"guidance_scale=1.5.*default, 7.0"):
        case()


class FixedStepsPipeline(StableDiffusion3Pipeline):
    def __call__(self, step_count=2, **kwargs):
        return super().__call__(**kwargs, num_inference_steps=step_count, guidance_scale=2)


def test_the_arguments_that_a_subclass_passes_are_saved_and_checked(path):
    case = make_case("sd3", depth=4, size=(16, 16))
    case.pipe.__class__ = FixedStepsPipeline
    case.arguments = {name: x for name, x in case.arguments.items() if name not in ARGUMENT_SCHEMA}
    expected = case.compile(s2_scale=[1, 0])()
    s2fast.save_settings(case.pipe, path)
    assert read_settings(path).arguments == {"num_inference_steps": 2, "guidance_scale": 2}
    with warnings.catch_warnings(action="error", category=s2fast.S2FastWarning):
        assert torch.equal(case.compile(**s2fast.load_settings(path))(), expected)
        s2fast.warmup(case.pipe, **case.arguments, step_count=1)
    with pytest.raises(s2fast.OptionError, match="made for 2 steps, but the call has 3"):
        case(step_count=3)


@pytest.mark.parametrize(("true_cfg_scale", "expected"), [(3, "blurry"), (1, None)])
def test_the_negative_prompt_that_enables_true_cfg_is_saved(path, true_cfg_scale, expected):
    case = load_entries()["FluxPipeline"].build().compile(s2_scale=0)
    embeddings = case.arguments.pop("prompt_embeds"), case.arguments.pop("pooled_prompt_embeds")
    case.arguments = {name: x for name, x in case.arguments.items() if not name.startswith("negative_")}
    case.pipe.encode_prompt = lambda **_: (*embeddings, torch.zeros(embeddings[0].shape[1], 3))
    prompts = ["fox"] * len(embeddings[0])
    case(prompt=prompts, negative_prompt="blurry", true_cfg_scale=true_cfg_scale, num_inference_steps=1)
    s2fast.save_settings(case.pipe, path)
    assert read_settings(path).arguments.get("negative_prompt") == expected


def test_numpy_and_pytorch_scalars_are_valid_arguments():
    arguments = {"num_inference_steps": np.int64(4), "guidance_scale": np.float64(2), "true_cfg_scale": torch.tensor(3)}
    content = encode_settings(create_settings(Options(), ModelInfo(), arguments))
    assert json.loads(content)["arguments"] == {"num_inference_steps": 4, "guidance_scale": 2, "true_cfg_scale": 3}


def test_saving_a_step_list_requires_the_step_count(path):
    pipe = make_case("sd3").compile(step_budget=[0, 1, 3]).pipe
    with pytest.raises(s2fast.OptionError, match="Pass num_inference_steps"):
        s2fast.save_settings(pipe, path)
    s2fast.save_settings(pipe, path, num_inference_steps=4)
    s2fast.save_settings(s2fast.compile(pipe, **s2fast.load_settings(path)), path)
    assert read_settings(path).arguments == {"num_inference_steps": 4}


def test_a_description_is_stored_unless_it_has_code(path):
    description = s2fast.Description(blocks="transformer_blocks", branches=["uncond", "cond"])
    pipe = save_case(path, description=description).pipe
    assert s2fast.load_settings(path)["description"] == description
    s2fast.compile(pipe, description=s2fast.Description(passthrough=torch.zeros_like))
    with pytest.warns(s2fast.S2FastWarning, match="passthrough"):
        s2fast.save_settings(pipe, path)
    assert "description" not in s2fast.load_settings(Path(path))
