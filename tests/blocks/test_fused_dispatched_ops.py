"""On its image tokens, a fused block runs only GEMMs, attention and s2fast's ops."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from s2fast.layers import linear
from tests.blocks.tiny_models import (
    IMAGE_LENGTH,
    MODEL_FACTORIES,
    build_overrides,
    prepare_model,
    record_model_block_calls,
)

pytestmark = pytest.mark.usefixtures("seeded_no_grad")

BENCHMARKED_MODELS = [
    "cogvideox",
    "cogvideox-no-rope",
    "flux",
    "flux2-klein",
    "hunyuan",
    "hunyuan-token-replace",
    "ltx",
    "ltx2",
    "pixart",
    "sana",
    "sd3",
    "wan",
    "z-image",
]
ALLOWED_OPS = ("s2fast::", "aten::addmm", "aten::mm", "aten::_scaled_dot_product", "aten::new_empty", "aten::empty")
HOST_OPS = ("aten::_local_scalar_dense", "aten::nonzero", "aten::lift_fresh")  # these would prevent CUDA graph capture
MIN_IMAGE_NUMEL = 2 * IMAGE_LENGTH * 16  # one attention head of the batch's image tokens


class OpRecorder(TorchDispatchMode):
    """Records the name of each op that is not a view, with the number of elements in its outputs."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        output = func(*args, **kwargs or {})
        if not func.is_view and func is not torch.ops.aten._unsafe_view.default:
            self.calls.append((func.name(), sum(x.numel() for x in tree_leaves(output) if torch.is_tensor(x))))
        return output


@pytest.mark.parametrize("name", BENCHMARKED_MODELS)
def test_block_has_no_pointwise_or_copy_pass_over_its_tokens(name, monkeypatch, force_kernel_rule):
    force_kernel_rule(cpp_gemm_max_numel=0)  # as on CUDA
    monkeypatch.setattr(linear, "MIN_TOKENS_PER_GEMM", 4)
    model, inputs = prepare_model(MODEL_FACTORIES[name])
    calls = record_model_block_calls(model, inputs)
    overrides = build_overrides(model)
    for block, (args, kwargs) in calls.items():
        overrides[block](*args, **kwargs)  # runs the self-check
        with OpRecorder() as recorder:
            overrides[block](*args, **kwargs)
        large_ops = [op_name for op_name, numel in recorder.calls if numel >= MIN_IMAGE_NUMEL]
        assert [op_name for op_name in large_ops if not op_name.startswith(ALLOWED_OPS)] == []
        assert [op_name for op_name, _ in recorder.calls if op_name.startswith(HOST_OPS)] == []
        assert any(op_name.startswith("s2fast::add_norm") for op_name, _ in recorder.calls)
