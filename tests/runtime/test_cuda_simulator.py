"""The CUDA simulator has the restrictions of a real capture. Where possible, the same tests run on a GPU."""

import pytest
import torch

from s2fast.runtime.cuda_graphs.capture import CUDAGraphCapturer


def create_capturer(where):
    return CUDAGraphCapturer(torch.empty(0, device=where.device).device)


def test_scalars_and_addresses_are_frozen_and_contents_are_not(graph_config):
    x, out = torch.ones(3, device=graph_config.device), torch.zeros(3, device=graph_config.device)
    weight, scale = torch.nn.Parameter(x * 2), [10.0]
    old_data = weight.data
    graph = create_capturer(graph_config).capture_graph(lambda: out.copy_(x * weight * scale[0]))
    assert out[0] != 20
    scale[0], weight.data = 99.0, old_data * 50
    x.fill_(3)
    graph.replay()
    assert out.tolist() == [60.0] * 3


@pytest.mark.parametrize(
    "synchronize",
    [lambda x: x.sum().item(), lambda x: x.tolist(), lambda x: x.cpu().numpy(), lambda x: bool(x[0]), torch.nonzero],
)
def test_a_host_sync_fails_the_capture_and_leaves_the_process_usable(graph_config, synchronize):
    x = torch.ones(3, device=graph_config.device)
    with pytest.raises(RuntimeError, match="captur"):
        create_capturer(graph_config).capture_graph(lambda: synchronize(x))
    assert torch.randn(3, device=graph_config.device).isfinite().all()
    create_capturer(graph_config).capture_graph(lambda: x.add_(1)).replay()


def test_pool_memory_is_nan_after_a_replay(simulated_cuda):
    x, pool_tensors = torch.ones(3), []
    CUDAGraphCapturer(x.device).capture_graph(lambda: pool_tensors.append(x * 2)).replay()
    assert pool_tensors[0].isnan().all()


def test_replay_that_reads_freed_memory_raises(simulated_cuda):
    inputs = [torch.ones(3)]
    graph = CUDAGraphCapturer(torch.device("cpu")).capture_graph(lambda: inputs[0] * 2)
    inputs.clear()
    with pytest.raises(AssertionError, match="freed"):
        graph.replay()
