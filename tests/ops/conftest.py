"""Fixtures that run a test on each implementation of the kernels."""

from dataclasses import dataclass
from types import ModuleType

import pytest
import torch
from s2fast._C import get_supported_kernels  # no skip: a checkout without its C++ kernels must fail

from tests.conftest import CUDA
from tests.gpu import IS_DRY_RUN
from tests.support.tensors import UNIT_ROUNDOFF


@dataclass(frozen=True)
class Kernels:
    """One implementation: `module` has its launchers, which take tensors on `device`."""

    module: ModuleType
    device: str
    truncates_bf16: bool = False

    def assert_rounded_once(self, result, expected, term_magnitudes, rounding_count):
        """Assert that `result` is the fp64 `expected` rounded to its dtype, up to the error of fp32 intermediates.

        `term_magnitudes` is the sum of the summands' magnitudes. Each rounding loses at most UNIT_ROUNDOFF of it.
        """
        dtype_info = torch.finfo(result.dtype)
        ulps = 1 if self.truncates_bf16 and result.dtype == torch.bfloat16 else 0.5
        fp32_error = rounding_count * UNIT_ROUNDOFF * term_magnitudes
        underflow = max(dtype_info.tiny * dtype_info.eps, torch.finfo(torch.float32).tiny)
        bound = ulps * dtype_info.eps * (expected.abs() + fp32_error) + fp32_error + underflow
        assert result.shape == expected.shape
        assert ((result - expected).abs() <= bound).all(), (
            f"{((result - expected).abs() / bound).max():.3g} times the bound"
        )


@pytest.fixture(params=[*get_supported_kernels(), "interpreter", CUDA], scope="module")
def kernels(request):
    """Every implementation: C++ for each instruction set of this CPU, and Triton interpreted or on a GPU."""
    yield from _iter_kernels(request)


@pytest.fixture(params=list(get_supported_kernels()), scope="module")
def cpp(request):
    """The C++ kernels of each instruction set of this CPU."""
    yield from _iter_kernels(request)


@pytest.fixture(params=["interpreter", CUDA], scope="module")
def triton_kernels(request):
    yield from _iter_kernels(request)


def _iter_kernels(request):
    from s2fast.ops import cpu, cuda

    if request.param == "cuda" and not IS_DRY_RUN:
        yield Kernels(cuda, "cuda")
    elif request.param in ("cuda", "interpreter"):
        if torch.cuda.is_available():
            pytest.skip("with a GPU, Triton's interpreter is off")
        yield Kernels(cuda, "cpu", truncates_bf16=True)
    else:
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(cpu, "KERNELS", get_supported_kernels()[request.param])
            yield Kernels(cpu, "cpu")
