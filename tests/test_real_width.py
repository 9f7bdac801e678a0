"""The README's call with default options, at real width and depth, against the reference loop."""

import pytest
import torch

from s2fast.bench.reference import upcast_pipeline
from tests.gpu import GPU, KERNEL_PROVIDER
from tests.support.oracle import run_reference_loop
from tests.support.real_width import build_real_width_pipeline
from tests.support.tiny import PipelineCase


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize(("name", "size"), [("sd3.5-medium", {}), ("wan-1.3b", {"frames": 9})], ids=["sd3", "wan"])
def test_default_options_match_the_reference_loop_at_real_width(name, size, dtype, record_property):
    """In bf16 the rounding error can exceed the effect of S² on random weights, so only fp32 checks that effect."""
    case = PipelineCase(*build_real_width_pipeline(name, GPU, dtype, steps=4, size=size)).compile()
    cold, warm, run = case(), case(), case.run
    fp32_arguments = {key: x.float() if torch.is_tensor(x) else x for key, x in case.arguments.items()}
    with upcast_pipeline(case.pipe):
        expected = run_reference_loop(PipelineCase(case.pipe, fp32_arguments), run.masks, noise_dtype=dtype)
    results = {"s2fast": warm, "reference loop": run_reference_loop(case, run.masks), "CFG": case(s2_scale=0)}
    errors = {key: float((x.float() - expected).norm() / expected.norm()) for key, x in results.items()}
    record_property("relative error against the reference loop in fp32", errors)
    record_property("attention", run.attention)
    record_property("notes", run.notes)

    if dtype == torch.float32:
        assert errors["s2fast"] < min(1e-4, errors["CFG"] / 20)
    else:
        assert errors["s2fast"] < 1.25 * errors["reference loop"]
    assert (run.backend, run.combination, run.cuda_graphs, run.captures) == ("fused", KERNEL_PROVIDER, True, 0)
    assert not any("PyTorch reference ops" in note or "stock" in note for note in run.notes)
    assert torch.equal(cold, warm)
