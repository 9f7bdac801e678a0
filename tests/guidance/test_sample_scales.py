"""`s2_scale` with one row for each sample."""

import numpy as np
import pytest
import torch
from diffusers import AdaptiveProjectedGuidance, FirstBlockCacheConfig
from hypothesis import example, given, settings
from hypothesis import strategies as st
from torch import nn

import s2fast
from s2fast.options import Options
from tests.census.entry import load_entries
from tests.census.oracle import run_pipeline
from tests.support.modular import CFG, make_modular_cases
from tests.support.oracle import compute_max_relative_error
from tests.support.step_budgets import make_placement
from tests.support.tiny import make_case

STEP_COUNT = 5
ANY_SCALE = st.sampled_from([0, 1, 3])


def assert_rows_match_uniform_calls(call, rows, tolerance=1e-5):
    """Assert that each sample of `call(s2_scale=rows)` equals that of a call in which all samples have its row."""
    result = call(s2_scale=rows)
    for index, row in enumerate(rows):
        expected = call(s2_scale=row if len(row) > 1 else row[0])
        assert compute_max_relative_error(result[index], expected[index]) < tolerance
    return result, expected


@pytest.fixture(scope="module")
def case():
    return make_case("sd3", depth=6, batch=2, size=(16, 16), steps=STEP_COUNT)


@settings(max_examples=2)
@given(
    st.lists(st.lists(ANY_SCALE, min_size=STEP_COUNT, max_size=STEP_COUNT), min_size=2, max_size=2),
    st.sampled_from([{}, {"refresh_every": 2}, {"masks_per_step": 2}, {"step_budget": [0, 1, 3]}]),
)
@example([[1] * 5, [0, 3, 3, 0, 1]], {"refresh_every": 2})
@example([[1, 0, 1, 1, 1], [0, 3, 3, 1, 1]], {"step_budget": [0, 1, 3], "masks_per_step": 2})
@example([[3], [0]], {"preset": "fast"})
def test_each_sample_equals_its_single_call(case, rows, options):
    generators = [torch.Generator().manual_seed(seed) for seed in (0, 1)]
    result = case.compile(**options)(s2_scale=rows, generator=generators)
    assert case.run.to_dict()["s2_scale"] == rows
    for index, row in enumerate(rows):
        prompt = {name: x[index, None] for name, x in case.arguments.items() if torch.is_tensor(x)}
        single = case(
            **prompt, s2_scale=row if len(row) > 1 else row[0], generator=generators[index].manual_seed(index)
        )
        assert compute_max_relative_error(result[index], single[0]) < 1e-5


def test_lists_arrays_and_tensors_give_equal_options():
    rows = [[0.5], [2.0]]
    values = rows, np.array(rows), torch.tensor(rows), list(torch.tensor(rows))
    assert {Options(x).s2_scale for x in values} == {((0.5,), (2.0,))}


def test_rows_add_no_pass_and_capture_no_graph(device_config):
    case = make_case("wan2.1", device_config.device, depth=4, batch=2, steps=2).compile()
    s2fast.warmup(case.pipe, **case.arguments, s2_scale=[[1], [0]])
    case(s2_scale=[[0.5], [2]])
    run = case.run
    assert (run.cuda_graphs, run.captures) == (device_config.graphs, 0)
    case(s2_scale=1)
    assert (run.masks, run.block_evaluations) == (case.run.masks, case.run.block_evaluations)
    assert_rows_match_uniform_calls(case, [[1, 2], [0, 3]])
    case(s2_scale=[[1, 2], [0, 3]], s2_seed=1)
    assert (len(case.run.masks[1]), case.run.captures) == (2, 0)


def test_fitted_corrections_apply_only_to_the_rows_with_the_fitted_masks():
    case = make_case("sd3", depth=4, batch=2, size=(16, 16), steps=8)
    case.compile(step_budget=make_placement(case))
    assert_rows_match_uniform_calls(case, [[1, 1, 0, 1, 1, 1, 1, 1], [0, 2, 2, 2, 2, 2, 2, 0]])


def test_a_row_applies_to_each_image_of_its_prompt():
    case = make_case("wan2.1", depth=4, batch=2, steps=2).compile()
    embeddings = {name: x.repeat_interleave(2, 0) for name, x in case.arguments.items() if torch.is_tensor(x)}
    latents = torch.randn(4, *case().shape[1:], generator=torch.Generator().manual_seed(0))
    arguments = embeddings | {"latents": latents, "num_videos_per_prompt": 2}
    expected, _ = assert_rows_match_uniform_calls(lambda **x: case(**arguments, **x), [[1], [1], [3], [3]])
    assert torch.equal(case(**arguments, s2_scale=[[1], [3]]), expected)


@pytest.mark.parametrize("row_count", [1, 4])
def test_a_wrong_row_count_raises_after_one_step(case, row_count):
    calls = []
    with (
        case.model.proj_out.register_forward_hook(lambda *_: calls.append(1)),
        pytest.raises(s2fast.OptionError, match=f"s2_scale has {row_count} rows, .* has 2 samples"),
    ):
        case.compile(interval=(0.5, 1))(s2_scale=[[1]] * row_count)
    assert len(calls) == 1
    assert torch.allclose(case(s2_scale=[[1], [1]]), case(s2_scale=1), atol=1e-5)


def test_a_wrong_row_length_is_rejected(case):
    with pytest.raises(s2fast.OptionError, match=r"Each row of s2_scale has length 2, .* is 5"):
        case.compile()(s2_scale=[[1, 2], [1, 2]])


@pytest.mark.parametrize("base", [CFG, AdaptiveProjectedGuidance])
def test_rows_apply_to_a_modular_pipeline_and_the_guider(base):
    case, _ = make_modular_cases("sd3", depth=4, batch=2, steps=2, size=(16, 16), guider=base)
    guider = case.pipe.guider
    expected, last_uniform = assert_rows_match_uniform_calls(case.compile(), [[3], [0]])
    assert compute_max_relative_error(expected[0], last_uniform[0]) > 1e-4
    s2fast.restore(case.pipe).update_components(guider=s2fast.S2Guidance(base=guider, s2_scale=np.array([[3], [0]])))
    assert compute_max_relative_error(case(), expected) < 1e-5
    case.pipe.update_components(guider=s2fast.S2Guidance(base=guider, s2_scale=[[3]] * 3))
    with pytest.raises(s2fast.OptionError, match="3 rows"):
        case()


def test_rows_apply_with_a_step_cache():
    case = make_case("wan2.1", depth=6, batch=2, steps=4).compile(masks_per_step=2)
    case.model.enable_cache(FirstBlockCacheConfig(threshold=1e9))
    assert_rows_match_uniform_calls(case, [[3], [0]])
    result = case(s2_scale=[[1, 1, 1, 1], [0, 2, 2, 2]])
    assert any("share their masks" in line for line in case.run.approximations)
    assert compute_max_relative_error(result[0], case(s2_scale=[1] * 4)[0]) < 1e-5


@pytest.mark.parametrize("name", ["LTX2Pipeline", "ZImagePipeline"])
def test_rows_apply_to_joint_outputs_and_lists_of_latents(name):
    case = load_entries()[name].build().compile(interval=(0, 1))

    def call_pipeline(s2_scale):
        output = case.pipe(**case.make_seeded_arguments({"s2_scale": s2_scale, "num_inference_steps": 2}))
        return torch.cat([x.flatten(1) for x in output.values()], 1)

    result, last_uniform = assert_rows_match_uniform_calls(call_pipeline, [[3], [0]])
    assert compute_max_relative_error(result[0], last_uniform[0]) > 1e-4


def test_floating_point_position_ids_are_not_taken_for_the_batch():
    case = load_entries()["Cosmos3OmniPipeline"].build().compile(interval=(0, 1))
    row_result, scalar_result = (
        run_pipeline(case, {"s2_scale": s2_scale, "num_inference_steps": 2}) for s2_scale in ([[3]], 3)
    )
    assert compute_max_relative_error(row_result, scalar_result) < 1e-5


class PackedModel(nn.Module):
    """Joins the tokens of all samples, and returns them as a list like its input, or else as one sequence."""

    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(nn.Linear(4, 4) for _ in range(4))

    def forward(self, samples):
        tokens = torch.cat(list(samples))
        for block in self.blocks:
            tokens = block(tokens)
        return list(tokens.split(list(map(len, samples)))) if isinstance(samples, list) else tokens


def guide_packed_model(denoiser, samples, s2_scale):
    with denoiser.sampling(1, s2_scale=s2_scale) as guide:
        return guide(0, (samples,))


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 1e-2)])
def test_rows_apply_to_samples_of_different_sizes(dtype, tolerance):
    denoiser = s2fast.Denoiser(PackedModel().to(dtype), passthrough=lambda x: x)
    samples = [torch.linspace(-1, 1, 4 * length, dtype=dtype).view(-1, 4) for length in (3, 5)]
    result, _ = assert_rows_match_uniform_calls(
        lambda **x: guide_packed_model(denoiser, samples, **x), [[3], [1]], tolerance
    )
    assert result[0].dtype == dtype


def test_a_prediction_that_is_not_batch_first_is_rejected():
    denoiser, samples = s2fast.Denoiser(PackedModel(), passthrough=lambda x: x), torch.ones(2, 3, 4)
    with pytest.raises(s2fast.UnsupportedError, match=r"shape \(6, 4\) does not have the 2 samples"):
        guide_packed_model(denoiser, samples, [[1], [2]])
    assert guide_packed_model(denoiser, samples, 1).shape == (6, 4)
