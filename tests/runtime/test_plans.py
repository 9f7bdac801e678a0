"""Plans that reuse the prefix: their results, block counts and peak memory."""

from functools import cache

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import s2fast
from s2fast.bench.memory import measure_peak_bytes
from s2fast.pipelines.transformer_resolver import TransformerResolver
from s2fast.runtime.plan import ExecutionPlan, execute_plan
from s2fast.utils.call_args import FULL_BATCH, BatchChunk
from tests.support.oracle import compute_max_relative_error
from tests.support.tiny import make_case

MASKS = st.lists(st.sets(st.integers(0, 9), min_size=1).map(lambda blocks: tuple(sorted(blocks))), max_size=3)


@cache
def get_transformer():
    pipe = make_case("sd3.5").pipe
    return TransformerResolver().validate_pipeline(pipe)[0]


@settings(max_examples=25)
@given(MASKS, st.sampled_from([None, 0, 1]), st.booleans())
@torch.no_grad()
def test_any_plan_equals_separate_passes(masks, cond_index, has_residuals):
    torch.manual_seed(0)
    args = torch.randn(4, 4, 4, 4), torch.randn(4, 3, 12), torch.randn(4, 8), torch.rand(4) * 1000
    kwargs = {"block_controlnet_hidden_states": [torch.randn(4, 4, 32)] * 2} if has_residuals else {}
    plan = ExecutionPlan(tuple(masks), FULL_BATCH if cond_index is None else BatchChunk(cond_index, 2))
    full, *subs = execute_plan(transformer := get_transformer(), plan, (args, kwargs))
    assert compute_max_relative_error(full, transformer.model(*args, **kwargs).sample) < 1e-5
    rows = slice(None) if cond_index is None else slice(2 * cond_index, 2 * cond_index + 2)
    for mask, sub in zip(masks, subs, strict=True):
        assert compute_max_relative_error(sub, transformer.model(*args, **kwargs, skip_layers=mask).sample[rows]) < 1e-5


@pytest.mark.parametrize(("name", "depth", "steps", "max_overhead"), [("sd3", 24, 28, 0.26), ("wan2.1", 30, 50, 0.285)])
def test_block_counts_match_the_actual_calls_and_the_overhead_limit(name, depth, steps, max_overhead):
    case, batch_sizes = make_case(name, depth=depth, steps=steps, size=(16, 16)).compile(), []
    for block in case.model.blocks if name == "wan2.1" else case.model.transformer_blocks:
        block.register_forward_hook(lambda _, __, out: batch_sizes.append(len(out if torch.is_tensor(out) else out[1])))
    case()
    assert case.run.cfg_block_evaluations == 2 * depth * steps
    assert case.run.block_evaluations == sum(batch_sizes)
    assert 0.2 < case.run.overhead <= max_overhead


@pytest.mark.parametrize("mask_count", [1, 3])
@pytest.mark.parametrize(("name", "token_count"), [("sd3", 256 + 5), ("wan2.1", 2 * 256), ("dit", 256)])
def test_extra_peak_memory_is_a_block_output_per_mask_and_five_predictions(name, token_count, mask_count):
    case, cpu = make_case(name, size=(256, 256), steps=2, num_attention_heads=8), torch.device("cpu")
    stock_bytes, prediction_bytes = measure_peak_bytes(case, cpu), (2 * 8 if name == "dit" else 2 * 4) * 32 * 32 * 4
    case.compile(masks_per_step=mask_count, backend="stock")()
    extra_bytes = measure_peak_bytes(case, cpu) - stock_bytes
    assert 0 < extra_bytes <= mask_count * token_count * 128 * 4 + 5 * prediction_bytes


def test_a_forward_that_skips_blocks_is_rejected():
    case = make_case("sd3").compile()
    case.model.register_forward_pre_hook(
        lambda _, args, kwargs: (args, kwargs | {"skip_layers": [9]}), with_kwargs=True
    )
    with pytest.raises(s2fast.UnsupportedError, match="each of its blocks"):
        case()
