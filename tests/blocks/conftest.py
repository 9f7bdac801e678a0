import pytest
import torch


@pytest.fixture
def seeded_no_grad():
    """Seeds PyTorch's generator and disables gradients, with which no block would be overridden."""
    with torch.no_grad(), torch.random.fork_rng([]):
        torch.manual_seed(0)
        yield
