"""Invalid input raises an error that names the cause, and leaves the pipeline unchanged."""

import diffusers
import pytest
import torch

import s2fast
from tests.support.oracle import assert_matches_reference
from tests.support.tiny import make_case

PYRAMID_CONFIG = diffusers.PyramidAttentionBroadcastConfig(
    spatial_attention_block_skip_range=2, current_timestep_callback=int
)
INVALID_VALUES = {
    "s2_scale": [
        -0.1,
        float("nan"),
        float("inf"),
        "0.25",
        None,
        True,
        10**400,
        [],
        [1, -1],
        {0.5},
        [True],
        [[]],
        [[1], 1],
        [[1], [1, 2]],
        [[[1]]],
        [[-1]],
    ],
    "drop_ratio": [0, -1, 1.5, 0.95, "x"],
    "protect": [3, [10], [-1], [1.5], "0", range(10)],
    "interval": [0.5, (0.9, 0.1), (-0.1, 0.5), (0, 2), (0.1,), "ab", (0, float("nan"))],
    "masks_per_step": [0, 1.0, True],
    "pool": [0, 10**9, 2.5, [], [()], [3, 7], [(10,)], [(0, 3)], "32"],
    "s2_seed": [-1, 0.5, "any", None],
    "backend": ["fast", None, []],
    "attention": ["fastest", 1],
    "cuda_graphs": ["yes", 1, None],
    "parallel": ["tensor"],
    "preset": ["best"],
    "refresh_every": [0, 1.5, True],
    "description": ["blocks", {}],
    "drop_from": [-0.1, 1, "half"],
}


@pytest.fixture(scope="module")
def compiled_case():
    return make_case("sd3", steps=2).compile(s2_scale=0.5)


@pytest.mark.parametrize(
    ("option", "value"), [(option, value) for option in INVALID_VALUES for value in INVALID_VALUES[option]]
)
def test_invalid_option_raises_and_leaves_the_pipeline_unchanged(compiled_case, option, value):
    state = dict(vars(compiled_case.pipe))
    with pytest.raises(s2fast.S2FastError, match=option) as error_info:
        s2fast.compile(compiled_case.pipe, **{option: value})
    assert isinstance(error_info.value, ValueError)
    assert vars(compiled_case.pipe) == state


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [({"s2_scale": -1}, "s2_scale"), ({"s2_seed": "x"}, "s2_seed"), ({"preset": "best"}, "preset")],
)
def test_invalid_per_call_option_raises_and_leaves_the_pipeline_usable(compiled_case, arguments, cause):
    with pytest.raises(s2fast.S2FastError, match=cause):
        compiled_case(**arguments)
    assert_matches_reference(compiled_case)


def test_masks_per_step_above_the_pool_size_raises(compiled_case):
    with pytest.raises(s2fast.OptionError, match="pool has only 1"):
        compiled_case.compile(pool=[(3,)], masks_per_step=2)


def test_model_without_droppable_blocks_raises():
    case = make_case("sd3", depth=2)
    with pytest.raises(s2fast.OptionError, match="too shallow"):
        case.compile()
    assert type(case.pipe) is diffusers.StableDiffusion3Pipeline


def test_cuda_graphs_true_raises_without_cuda(compiled_case, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(s2fast.BackendError, match="needs a CUDA device"):
        compiled_case.compile(cuda_graphs=True)


def test_object_without_a_transformer_raises(compiled_case):
    for other in (diffusers.SanaSprintPipeline(None, None, None, None, None), compiled_case.model, None):
        with pytest.raises(s2fast.UnsupportedError, match=f"{type(other).__name__} has no transformer.*Denoiser"):
            s2fast.compile(other)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda pipe: pipe.transformer.enable_cache(diffusers.TaylorSeerCacheConfig()), "step cache"),
        (lambda pipe: pipe.transformer.enable_cache(PYRAMID_CONFIG), "step cache"),
        (lambda pipe: setattr(pipe, "transformer", None), "no transformer"),
    ],
)
def test_unsupported_state_raises_in_compile_and_in_a_call(change, cause):
    case = make_case("wan2.1").compile()
    change(case.pipe)
    for action in (case, case.compile):
        with pytest.raises(s2fast.UnsupportedError, match=cause):
            action()


@pytest.mark.parametrize("function", [s2fast.last_run, s2fast.warmup])
def test_uncompiled_pipeline_raises(function):
    with pytest.raises(s2fast.S2FastError, match="not compiled"):
        function(make_case("sd3").pipe)
