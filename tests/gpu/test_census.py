"""The first mode of every census entry on the GPU, against the reference S² loop."""

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

import s2fast
from s2fast.blocks import optimizer
from s2fast.blocks.stock import linear
from tests.census.casting import StockPipelineError, build_cast_case
from tests.census.comparison import S2_SCALE
from tests.census.entry import load_entries
from tests.census.oracle import run_pipeline, run_reference_s2
from tests.gpu import GPU
from tests.gpu.errors import compute_relative_error

ENTRIES = load_entries()
FP32_TOLERANCE, SENSITIVE_FP32_TOLERANCE = 1e-4, 2e-3
BF16_TOLERANCE = 0.06  # 8 times bf16's epsilon: the two loops round differently, and CFG amplifies that at each step


@pytest.mark.gpu
@pytest.mark.parametrize("name", ENTRIES)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=["bfloat16", "float32"])
def test_pipeline_matches_the_reference_loop(name, dtype, monkeypatch, record_property):
    """In bf16 the rounding error can exceed the effect of S², so only fp32 requires the error to be below it."""
    for module in (optimizer, linear):  # tiny models get the same kernels as real ones
        monkeypatch.setattr(module, "MAX_SMALL_WEIGHT_NUMEL", 0)
    entry = ENTRIES[name]
    try:
        case, mode, stock = build_cast_case(entry, next(iter(entry.modes.values())), GPU, dtype)
    except ImportError as error:
        pytest.skip(f"The pipeline needs another release of a package: {error}")
    except StockPipelineError as error:
        pytest.skip(f"On {GPU} in {dtype}: {error}")

    case.compile(s2_scale=S2_SCALE)
    cold, run = run_pipeline(case, mode.arguments), case.run
    warm = run_pipeline(case, mode.arguments)
    s2fast.restore(case.pipe)
    expected = run_reference_s2(entry, case, mode, run.masks, S2_SCALE)
    error, effect = compute_relative_error(cold, expected), compute_relative_error(stock, expected)
    run_fields = {
        "backend": run.backend,
        "attention": run.attention,
        "cuda_graphs": run.cuda_graphs,
        "notes": run.notes,
    }
    for key, value in {"error": error, "effect": effect, **run_fields}.items():
        record_property(key, value)

    assert any(run.masks)
    if dtype == torch.float32:
        assert error < min(SENSITIVE_FP32_TOLERANCE if entry.sensitive else FP32_TOLERANCE, effect)
    elif not error < BF16_TOLERANCE:  # then the reference loop itself must be that sensitive to rounding
        with sdpa_kernel(SDPBackend.MATH):
            rounding_error = compute_relative_error(run_reference_s2(entry, case, mode, run.masks, S2_SCALE), expected)
        assert error < 1.5 * rounding_error
    assert torch.equal(cold, warm), "the second call's result differs from the first call's"
