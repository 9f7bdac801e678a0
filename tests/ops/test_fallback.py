"""Without a kernel, or with a broken one, the PyTorch reference runs and `last_run` reports it."""

import sys

import pytest
import torch

import s2fast
from s2fast.ops import cpu, op
from s2fast.ops.combine import COMBINE
from tests.gpu import GPU, KERNEL_PROVIDER
from tests.support.oracle import assert_matches_reference
from tests.support.tiny import make_case

pytestmark = pytest.mark.usefixtures("clear_kernel_caches")


def test_a_missing_extension_selects_the_reference_ops_and_stock_blocks(monkeypatch):
    monkeypatch.delitem(sys.modules, "s2fast.ops.cpu")
    monkeypatch.setitem(sys.modules, "s2fast._C", None)
    case = make_case("sd3").compile()
    assert_matches_reference(case)
    assert case.run.combination == "pytorch"
    assert case.run.backend == "stock"
    assert any("GCC or Clang" in note for note in case.run.notes)
    assert_matches_reference(case.compile(backend="fused"))
    assert (case.run.backend, case.run.attention) == ("fused", "sdpa")


def test_kernels_built_without_openmp_run_only_on_request(monkeypatch):
    monkeypatch.setattr(sys.modules["s2fast._C"], "THREADED", False)
    monkeypatch.delitem(sys.modules, "s2fast.ops.cpu")
    monkeypatch.setattr("s2fast.ops.cpu", cpu)  # which the next import replaces
    case = make_case("sd3").compile()
    with torch.profiler.profile() as trace:
        assert_matches_reference(case)
    assert (case.run.backend, case.run.attention) == ("stock", "sdpa")
    assert any("OpenMP" in note for note in case.run.notes)
    assert not {"s2fast::linear", "s2fast::attention"} & {event.name for event in trace.events()}
    assert_matches_reference(case.compile(backend="fused", attention="cpu"))
    assert (case.run.backend, case.run.attention) == ("fused", "cpu")


def test_missing_triton_selects_the_reference_and_names_the_remedy(monkeypatch):
    for name in [name for name in sys.modules if name.startswith("s2fast.ops.cuda")]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setitem(sys.modules, "triton", None)
    kernel = COMBINE.get_kernel(torch.device("cuda", 0), torch.float16)
    assert kernel.function is COMBINE.reference
    assert "Install the Triton" in kernel.fallback_reason and "triton-windows" in kernel.fallback_reason


@pytest.mark.parametrize("broken_kernel", [lambda cond, *_: cond, lambda *_: 1 / 0], ids=["wrong", "raises"])
def test_a_broken_kernel_is_never_used(monkeypatch, broken_kernel):
    monkeypatch.setattr(cpu, "combine", broken_kernel)
    case = make_case("sd3").compile()
    with pytest.warns(s2fast.S2FastWarning, match="cpp kernel of combine"):
        assert_matches_reference(case)
    assert case.run.combination == "pytorch"


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", op.KERNEL_DTYPES)
def test_a_gpu_uses_triton(dtype):
    case = make_case("sd3", GPU, dtype).compile()
    case()
    assert (case.run.combination, case.run.backend) == (KERNEL_PROVIDER, "fused")
