"""Process-wide test settings, and the fixtures that select devices, backends and kernels."""

import gc
import importlib.util
import os
import sys
from dataclasses import dataclass, field
from functools import cache

import pytest
import torch
from hypothesis import settings

from tests.gpu import GPU

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # read when Triton is imported
os.environ["HF_HUB_OFFLINE"] = "1"
torch.backends.cudnn.allow_tf32 = False  # the tolerances assume full fp32 precision

if extension_path := os.environ.get("S2FAST_TEST_EXTENSION"):  # the sanitized build of `make sanitize`
    spec = importlib.util.spec_from_file_location("s2fast._C", extension_path)
    sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules[spec.name])

# Autograd counts devices at its first use, and torch.compile registers a fake device. Autograd would start a thread for
# that device, and then raise in the child processes that some tests fork.
torch.ones((), requires_grad=True).backward()

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Freeze the million objects that imports create. Otherwise each full garbage collection takes almost a second."""
    gc.set_threshold(50_000)
    result = yield
    gc.collect()
    gc.freeze()
    return result


@pytest.fixture(autouse=True, scope="module")
def _freeze_surviving_objects():
    """Also freeze what earlier test modules imported or cached, such as TorchDynamo and ONNX Script."""
    gc.collect()
    gc.freeze()


@dataclass(frozen=True)
class DeviceConfig:
    """The device of a test, whether it expects CUDA graphs, and the options to pass to `s2fast.compile`."""

    device: str
    graphs: bool
    options: dict = field(default_factory=dict)

    @property
    def backend(self):
        return self.options.get("backend", "fused")


CUDA = pytest.param("cuda", marks=pytest.mark.gpu)


def _create_device_config(request):
    assert request.param in ("eager", "stock", "fused", "simulated", "cuda"), request.param
    if request.param == "simulated":
        request.getfixturevalue("simulated_cuda")
    options = {"backend": "stock"} if request.param == "stock" else {}
    return DeviceConfig(GPU if request.param == "cuda" else "cpu", request.param in ("simulated", "cuda"), options)


@pytest.fixture(autouse=True, scope="session")
def _small_gemm_size():
    """Shrink the GEMM of `measure_gemm_rate`. It takes seconds at full size, and no test asserts on a time."""
    from s2fast.bench import reference

    reference.GEMM_SIZES["cpu"] = 64, 64, 64


@pytest.fixture(scope="session")
def cached_onnx_registry():
    """Cache the operator registry of PyTorch's ONNX exporter, which takes a tenth of each graph's export time."""
    if importlib.util.find_spec("onnxscript"):
        from torch.onnx._internal.exporter._registration import ONNXRegistry

        ONNXRegistry.from_torchlib = staticmethod(cache(ONNXRegistry.from_torchlib))


@pytest.fixture
def cached_embed_head_traces(monkeypatch, cached_onnx_registry):
    """Cache the traces of the embed and head graphs on disk, like those of blocks. Each trace takes seconds."""
    from s2fast.engines import embed_head
    from s2fast.engines.disk_cache import load_or_build

    def trace_cached(function, examples, axes, original_trace=embed_head.trace_to_onnx):
        key = function.__qualname__, {name: (x.shape, x.dtype) for name, x in examples.items()}, axes
        return load_or_build(
            repr(key).encode(),
            lambda: original_trace(function, examples, axes).serialized,
            embed_head.OnnxGraph.from_bytes,
        )

    monkeypatch.setattr(embed_head, "trace_to_onnx", trace_cached)


@pytest.fixture
def clear_kernel_caches():
    """Clear the cached kernel selections before and after a test that patches the hardware or library detection."""
    from s2fast.layers import attention, kernel_selection
    from s2fast.ops import op

    def clear_caches():
        for cached_function in (op._select_kernel, attention.select_attention_kernel, kernel_selection.get_kernel_rule):
            cached_function.cache_clear()

    clear_caches()
    yield
    clear_caches()


@pytest.fixture
def force_kernel_rule(monkeypatch, clear_kernel_caches):
    """Return a function that makes `KernelRule(**fields)` the only rule for every device and dtype."""
    from s2fast.layers import kernel_selection
    from s2fast.ops.op import KERNEL_DTYPES

    def force_rule(**fields):
        monkeypatch.setattr(
            kernel_selection, "KERNEL_RULES", (kernel_selection.KernelRule("", KERNEL_DTYPES, **fields),)
        )
        kernel_selection.get_kernel_rule.cache_clear()

    return force_rule


@pytest.fixture
def no_fused_blocks(monkeypatch):
    """Empty the registry of fused blocks, so that every model runs stock blocks."""
    monkeypatch.setattr("s2fast.blocks.fused.models.FUSED_BLOCK_SPECS", ())


@pytest.fixture(params=["eager", "simulated", CUDA])
def device_config(request):
    """Eager execution on the CPU, simulated CUDA graphs on the CPU, and CUDA graphs on a GPU."""
    return _create_device_config(request)


@pytest.fixture(params=["simulated", CUDA])
def graph_config(request):
    """Simulated CUDA graphs on the CPU, and CUDA graphs on a GPU."""
    return _create_device_config(request)


@pytest.fixture(params=["stock", "fused", "simulated", CUDA])
def backend_config(request):
    """Stock blocks and fused blocks on the CPU, then fused blocks in simulated and in real CUDA graphs."""
    return _create_device_config(request)
