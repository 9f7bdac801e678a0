"""Fixtures that the tests and the benchmarks share."""

import os

import pytest
import torch

from tests.gpu import GPU, IS_DRY_RUN
from tests.support import cuda_simulator


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not IS_DRY_RUN and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(params=["cpu", pytest.param(GPU, marks=pytest.mark.gpu, id="cuda")], scope="session")
def device(request):
    return request.param


@pytest.fixture
def simulated_cuda(monkeypatch):
    """Simulate CUDA streams and graph capture on the CPU, and return the `SimulatedCuda`."""
    return cuda_simulator.install_simulator(monkeypatch)


@pytest.fixture(autouse=True)
def _simulate_cuda_in_dry_run(request):
    if IS_DRY_RUN:
        request.getfixturevalue("simulated_cuda")


@pytest.fixture(autouse=True, scope="session")
def _temporary_engine_cache(tmp_path_factory):
    """Point `S2FAST_CACHE` at one temporary directory, which all xdist workers share."""
    base_directory = tmp_path_factory.getbasetemp()
    os.environ["S2FAST_CACHE"] = str(
        (base_directory.parent if "PYTEST_XDIST_WORKER" in os.environ else base_directory) / "cache"
    )
