"""Offloaded and quantized weights, set up before or after `compile`, on repeated calls."""

import pytest
import torch
from diffusers.hooks import apply_group_offloading

from tests.gpu import GPU, IS_DRY_RUN
from tests.support.offloads import OFFLOADS
from tests.support.oracle import assert_matches_reference, compute_max_relative_error, run_stock_loop
from tests.support.third_party_quantizers import quantize_with_bitsandbytes, quantize_with_gguf, quantize_with_torchao
from tests.support.tiny import make_case
from tests.support.variants import make_variant


@pytest.mark.parametrize(
    ("name", "offload", "is_offloaded_first"),
    [
        *(("sd3", offload, is_offloaded_first) for offload in OFFLOADS for is_offloaded_first in (True, False)),
        ("wan-vace", "groups-of-3", True),
    ],
)
def test_an_offloaded_model_matches_the_stock_loop(backend_config, tmp_path, name, offload, is_offloaded_first):
    """Block 3 is the first of its group, and block 5 the last."""
    case, masks = make_variant(name, backend_config.device), [((3, 5),)] * 2
    case.arguments["num_inference_steps"] = 2
    expected, options = run_stock_loop(case, masks), {"pool": masks[0], **backend_config.options}
    if not is_offloaded_first:
        case.compile(**options)()
    OFFLOADS[offload](case.model, torch.device(backend_config.device), str(tmp_path))
    if is_offloaded_first:
        case.compile(**options)
    for _ in range(2):
        assert compute_max_relative_error(case(), expected) < 1e-5
    assert not case.run.cuda_graphs


def test_streamed_offload_learns_the_block_order_from_a_full_depth_pass(device):
    """On a CPU, where diffusers has no streams, only the hook that tracks the order is registered."""
    from diffusers.hooks import HookRegistry
    from diffusers.hooks.group_offloading import LazyPrefetchGroupOffloadingHook

    case = make_case("sd3", device, steps=2).compile(pool=[(3, 6)])
    expected, has_streams = case(), device == "cuda"
    apply_group_offloading(case.model, torch.device(device), num_blocks_per_group=1, use_stream=has_streams)
    if not has_streams:
        HookRegistry.check_if_exists_or_initialize(case.model).register_hook(
            LazyPrefetchGroupOffloadingHook(), "lazy_prefetch_group_offloading"
        )
    for _ in range(2):
        assert compute_max_relative_error(case(), expected) < 1e-5
    hooks = [block._diffusers_hook.get_hook("group_offloading") for block in case.model.transformer_blocks]
    assert [hook.next_group for hook in hooks[:-1]] == [hook.group for hook in hooks[1:]]


QUANTIZERS = {
    "torchao-int8": lambda model: quantize_with_torchao(model, "Int8WeightOnlyConfig"),
    "torchao-fp8": lambda model: quantize_with_torchao(model, "Float8WeightOnlyConfig"),
    "bitsandbytes": quantize_with_bitsandbytes,
    "gguf": quantize_with_gguf,
    "layerwise-fp8": lambda model: model.enable_layerwise_casting(torch.float8_e4m3fn, torch.float32),
}


@pytest.mark.parametrize("quantizer", QUANTIZERS)
def test_quantized_weights_keep_the_fused_path(backend_config, quantizer):
    case = make_case("sd3.5", backend_config.device, depth=6, steps=1).compile(**backend_config.options)
    unquantized = case()
    QUANTIZERS[quantizer](case.model)
    for _ in range(2):
        assert compute_max_relative_error(assert_matches_reference(case, run_stock_loop), unquantized) > 1e-4
    assert case.run.backend == backend_config.backend
    assert case.run.cuda_graphs == (backend_config.graphs and "torchao" in quantizer)


@pytest.mark.parametrize("config", ["Int8WeightOnlyConfig", "Float8WeightOnlyConfig"])
def test_quantized_weights_in_bf16_equal_the_stock_backend_up_to_rounding(config):
    case = make_case("sd3.5", dtype=torch.bfloat16, steps=1)
    case.arguments["guidance_scale"] = 1.0
    quantize_with_torchao(case.model, config)
    assert compute_max_relative_error(case.compile()(), case.compile(backend="stock")()) < 0.03


def test_quantized_activations_match_the_stock_loop(backend_config):
    """Rounding to int8 amplifies a last-bit difference to a whole step, so the bound is the quantization error."""
    case = make_case("sd3.5", backend_config.device, steps=1).compile(s2_scale=5.0, **backend_config.options)
    unquantized = case()
    quantize_with_torchao(case.model, "Int8DynamicActivationInt8WeightConfig")
    expected = run_stock_loop(case, case.run.masks, 5.0)
    assert compute_max_relative_error(case(), expected) < compute_max_relative_error(unquantized, expected)
    assert (case.run.backend, case.run.cuda_graphs) == (backend_config.backend, False)


@pytest.mark.gpu
@pytest.mark.parametrize("method", ["enable_model_cpu_offload", "enable_sequential_cpu_offload"])
def test_pipeline_offload_does_not_change_the_result(method):
    if IS_DRY_RUN and "sequential" in method:
        pytest.skip("diffusers would offload to cpu:0, which accelerate does not support")
    case = make_case("wan2.2", GPU).compile()
    expected = case()
    getattr(case.pipe, method)(device=GPU)
    for _ in range(2):
        assert compute_max_relative_error(case(), expected) < 1e-5
