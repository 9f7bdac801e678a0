"""Captures with concurrent threads: their kernels are not captured, and an invalidated capture is retried."""

import gc
import threading
from contextlib import suppress
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import s2fast
from s2fast.engines import streams as private_streams
from s2fast.runtime.cuda_graphs import capture
from s2fast.runtime.cuda_graphs.cache import MAX_CAPTURE_ATTEMPTS
from tests.support.cuda_simulator import STREAM_POOL_SIZE, SimulatedCuda

WIDTH, STEP_COUNT, POOL = 256, 4, [(1,), (3,)]


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        return x + self.layer(x).tanh()


def create_denoiser(device, capture_actions=(), **options):
    """Each captured pass pops one of `capture_actions`, and calls it with the activations after the third block."""

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.blocks = nn.ModuleList(Block() for _ in range(6))

        def forward(self, x):
            for index, block in enumerate(self.blocks):
                x = block(x)
                if index == 2 and capture_actions and capture.cuda.is_current_stream_capturing():
                    capture_actions.pop()(x)
            return x

    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(0)
        model = Model().to(device).eval()
    return s2fast.Denoiser(model, **{"cuda_graphs": "auto", "pool": POOL, "interval": (0, 1)} | options)


def run_sampler(denoiser, device):
    x = torch.randn(2, 16, WIDTH, generator=torch.Generator().manual_seed(1)).to(device)
    with denoiser.sampling(steps=STEP_COUNT) as guided:
        for step in range(STEP_COUNT):
            x = x + guided(step, cond=(x,)) / STEP_COUNT
    return x, guided.run


def sample_eagerly(device):
    return run_sampler(create_denoiser(device, cuda_graphs=False), device)[0]


def run_in_thread(action):
    thread = threading.Thread(target=action)
    thread.start()
    thread.join()


def synchronize_in_another_thread(_):
    def synchronize_device():
        with suppress(RuntimeError):  # CUDA rejects the call, and invalidates the capture
            capture.cuda.synchronize()

    run_in_thread(synchronize_device)


def assert_capture_state_is_clean(device):
    assert torch.randn(4, device=device).isfinite().all()
    if isinstance(simulator := capture.cuda, SimulatedCuda):
        assert not (simulator.routed_pools or simulator.leaked_pools or simulator.is_generator_capturing)


@pytest.mark.parametrize("cuda_graphs", ["auto", True])
def test_a_capture_that_another_thread_invalidates_is_retried(graph_config, cuda_graphs):
    actions = [synchronize_in_another_thread, *[lambda _: None] * 2]  # the first capture, of two passes, succeeds
    denoiser = create_denoiser(graph_config.device, actions, cuda_graphs=cuda_graphs)
    expected = sample_eagerly(graph_config.device)
    for _ in range(3):
        result, run = run_sampler(denoiser, graph_config.device)
        assert torch.equal(result, expected) and run.cuda_graphs
    assert not actions and run.captures == 0
    assert_capture_state_is_clean(graph_config.device)


def test_graphs_return_after_a_call_whose_captures_are_all_invalidated(graph_config):
    actions = [synchronize_in_another_thread] * MAX_CAPTURE_ATTEMPTS
    denoiser, expected = create_denoiser(graph_config.device, actions), sample_eagerly(graph_config.device)
    with pytest.warns(s2fast.S2FastWarning, match="another thread"):
        result, run = run_sampler(denoiser, graph_config.device)
    assert torch.equal(result, expected) and not run.cuda_graphs and not actions
    assert_capture_state_is_clean(graph_config.device)
    result, run = run_sampler(denoiser, graph_config.device)
    assert torch.equal(result, expected) and run.cuda_graphs


def test_an_invalidation_after_the_last_kernel_is_an_interruption(graph_config):
    x = torch.ones(3, device=graph_config.device)
    with pytest.raises(capture.CaptureInterruptedError):
        capture.CUDAGraphCapturer(x.device).capture_graph(lambda: synchronize_in_another_thread(x * 2))
    assert_capture_state_is_clean(graph_config.device)


def test_work_on_the_default_and_pooled_streams_stays_out_of_the_graph(graph_config):
    cuda = capture.cuda
    streams = [cuda.default_stream(), *(cuda.Stream() for _ in range(STREAM_POOL_SIZE))]
    counters, capture_states = torch.zeros(len(streams), device=graph_config.device), []
    counters[0].add_(0)  # loads the kernel
    cuda.synchronize()

    def increment_counters():
        for stream, counter in zip(streams, counters.unbind(), strict=True):
            with cuda.stream(stream):
                capture_states.append(cuda.is_current_stream_capturing())
                counter.add_(1)

    denoiser = create_denoiser(graph_config.device, [lambda _: run_in_thread(increment_counters)])
    result, run = run_sampler(denoiser, graph_config.device)
    cuda.synchronize()
    assert capture_states == [False] * len(streams)
    assert counters.tolist() == [1] * len(streams)
    assert torch.equal(result, sample_eagerly(graph_config.device)) and run.captures == len(POOL)


def test_a_host_read_in_the_model_is_not_retried_and_leaks_no_memory(graph_config):
    def get_reserved_bytes():
        if graph_config.device == "cpu":
            return 0
        gc.collect()
        torch.cuda.empty_cache()
        return torch.cuda.memory_reserved()

    def allocate_and_read(x):
        x.new_zeros(1 << 28 if x.is_cuda else 1)
        x.sum().item()

    expected, _ = run_sampler(create_denoiser(graph_config.device), graph_config.device)
    reserved_bytes = get_reserved_bytes()
    for _ in range(2):
        actions = [allocate_and_read] * 2
        denoiser = create_denoiser(graph_config.device, actions)
        with pytest.warns(s2fast.S2FastWarning, match="a capture failed"):
            result, _ = run_sampler(denoiser, graph_config.device)
        assert torch.equal(result, expected)
        assert not run_sampler(denoiser, graph_config.device)[1].cuda_graphs and len(actions) == 1
        assert_capture_state_is_clean(graph_config.device)
    assert get_reserved_bytes() - reserved_bytes < 256 << 20
    assert run_sampler(create_denoiser(graph_config.device), graph_config.device)[1].cuda_graphs


@pytest.mark.parametrize(
    ("os_name", "hip_version", "library", "symbol"),
    [
        ("posix", None, "libcuda.so.1", "cuStreamCreate"),
        ("nt", None, "nvcuda.dll", "cuStreamCreate"),
        ("posix", "7.2.0", torch._C.__file__, "hipStreamCreateWithFlags"),
        ("nt", "7.2.0", "amdhip64_7.dll", "hipStreamCreateWithFlags"),
    ],
    ids=["cuda", "cuda-windows", "rocm", "rocm-windows"],
)
def test_a_non_blocking_stream_is_created_on_each_platform(monkeypatch, os_name, hip_version, library, symbol):
    def create_stream(handle_reference, flags):
        handle_reference._obj.value = 123
        return 0 if flags.value == 1 else 1

    with monkeypatch.context() as patch:
        patch.setattr(private_streams, "os", SimpleNamespace(name=os_name))
        patch.setattr(torch.version, "hip", hip_version)
        patch.setattr(private_streams.ctypes, "CDLL", {library: SimpleNamespace(**{symbol: create_stream})}.get)
        assert private_streams.create_stream_handle() == 123
