"""Sparse attention against dense attention, and the kernel of each of its stages against the stage's reference."""

import math
from functools import partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.flop_counter import FlopCounterMode

from s2fast.ops import sparse_attention as sparse_module
from s2fast.ops.attention import attention
from s2fast.ops.block_sparse_attention import (
    BLOCK_SPARSE_ATTENTION,
    KEY_BLOCK_SIZE,
    QUERY_BLOCK_SIZE,
    block_sparse_attention,
)
from s2fast.ops.cluster_tokens import CLUSTER_TOKENS, cluster_tokens
from s2fast.ops.op import KERNEL_DTYPES
from s2fast.ops.permute_tokens import PERMUTE_TOKENS
from s2fast.ops.pool_key_blocks import POOL_KEY_BLOCKS
from s2fast.ops.project_tokens import FEATURE_COUNT, PROJECT_TOKENS, project_tokens
from s2fast.ops.select_blocks import ESTIMATE_BLOCK_ERRORS, SELECT_BLOCKS
from s2fast.ops.self_check import make_input_factory, outputs_match
from s2fast.ops.sparse_attention import compute_sparse_attention
from s2fast.runtime.cuda_graphs.capture import CUDAGraphCapturer
from tests.gpu import GPU
from tests.support.tensors import DTYPES, strided_tensors

STAGES = PROJECT_TOKENS, CLUSTER_TOKENS, PERMUTE_TOKENS, POOL_KEY_BLOCKS, ESTIMATE_BLOCK_ERRORS, SELECT_BLOCKS


@pytest.fixture(params=["cpu", pytest.param(GPU, marks=pytest.mark.gpu, id="gpu")], scope="module")
def device(request):
    return request.param


@pytest.fixture
def block_sparse_calls(monkeypatch):
    """The arguments of each call of `block_sparse_attention`."""
    calls = []
    monkeypatch.setattr(
        sparse_module, "BLOCK_SPARSE_ATTENTION", lambda *args: calls.append(args) or BLOCK_SPARSE_ATTENTION(*args)
    )
    return calls


def make_clustered_inputs(token_count, device="cpu", batch_size=1, head_count=2, head_dim=32):
    """Return q, k and v as views of one tensor. Tokens lie on a circle in random order, and attend to neighbors."""
    generator = torch.Generator().manual_seed(0)
    angles = torch.rand(batch_size, token_count, 1, head_count, 1, generator=generator) * 2 * math.pi
    plane = torch.linalg.qr(torch.randn(head_dim, 2, generator=generator)).Q.T
    noise = torch.randn(batch_size, token_count, 3, head_count, head_dim, generator=generator)
    return (torch.cat([angles.cos(), angles.sin()], -1) @ plane * 12 + 0.1 * noise).to(device).unbind(2)


def compute_relative_error(actual, expected):
    return float((actual.double() - expected.double()).norm() / expected.double().norm())


def attend_with_dense_mask(q, k, v, key_bias, block_indices, block_counts, k_means, v_means, mean_bias, _):
    is_exact = block_indices.argsort() < block_counts[..., None]
    bias = is_exact.double().log().repeat_interleave(KEY_BLOCK_SIZE, 3)[..., : k.shape[1]] + key_bias[:, :, None]
    bias = torch.cat([bias, mean_bias], 3).repeat_interleave(QUERY_BLOCK_SIZE, 2)[:, :, : q.shape[1]]
    return attention(q.double(), torch.cat([k, k_means], 1).double(), torch.cat([v, v_means], 1).double(), bias)


@settings(max_examples=12)
@given(st.data(), st.integers(1, 270), st.sampled_from([1, 64, 200, 1100]), st.sampled_from([7, 32, 72]), DTYPES)
def test_block_sparse_attention_is_a_joint_softmax_over_listed_blocks_and_means(
    cpp, data, query_count, key_count, head_dim, dtype
):
    torch.manual_seed(query_count)
    pair_shape = 2, 2, math.ceil(query_count / QUERY_BLOCK_SIZE), math.ceil(key_count / KEY_BLOCK_SIZE)
    lengths = query_count, key_count, key_count, pair_shape[3], pair_shape[3]
    q, k, v, *means = (data.draw(strided_tensors((2, length, 2, head_dim), dtype, "cpu")) for length in lengths)
    indices = torch.rand(pair_shape).argsort().int()
    counts = torch.randint(1, pair_shape[3] + 1, pair_shape[:3], dtype=torch.int32)
    key_bias, mean_bias = torch.randn(2, 2, key_count).relu().log(), torch.randn(pair_shape).relu().log()
    key_bias[0, 0] = mean_bias[0, 0] = -math.inf
    arguments = [q, k, v, key_bias, indices, counts, *means, mean_bias, int(counts.sum((1, 2)).max())]
    expected = attend_with_dense_mask(*arguments).to(dtype)
    arguments[4] = indices.masked_fill(torch.arange(pair_shape[3]) >= counts[..., None], 2**30)  # unspecified entries
    for function in block_sparse_attention, cpp.module.block_sparse_attention:
        actual = function(*arguments)
        assert outputs_match(actual, expected)
        assert actual.is_contiguous() and not actual[0, :, 0].any()


def test_the_cpp_kernel_rejects_tables_of_another_shape(cpp):
    for index in range(4, 9):
        arguments = list(BLOCK_SPARSE_ATTENTION.sample_factory(make_input_factory(torch.device("cpu"), torch.float32)))
        arguments[index] = arguments[index][:, :, :1].contiguous()
        with pytest.raises(ValueError, match="must agree"):
            cpp.module.block_sparse_attention(*arguments)


@settings(max_examples=20)
@given(data=st.data(), key_count=st.integers(1, 420), head_dim=st.sampled_from([1, 24, 136]), dtype=DTYPES)
def test_density_1_is_dense_attention(device, data, key_count, head_dim, dtype):
    torch.manual_seed(key_count)
    if device != "cpu":  # every other head size and dtype would compile the kernels again
        head_dim, dtype = 64, torch.bfloat16
    prefix = data.draw(st.integers(0, key_count) | st.just(0))
    suffix = data.draw(st.integers(0, key_count - prefix) | st.just(0))
    query_count = data.draw(st.sampled_from([key_count, key_count - suffix, key_count // 3]))
    q, k, v = torch.randn(2, key_count, 3, 2, head_dim).to(device, dtype).unbind(2)
    mask = data.draw(st.sampled_from([None, torch.rand(2, 1, 1, key_count) < 0.7, torch.randn(1, 2, 1, key_count)]))
    mask = None if mask is None else mask.to(device)
    actual = compute_sparse_attention(q[:, :query_count], k, v, mask, 1, prefix, suffix)
    assert actual.is_contiguous()
    assert outputs_match(actual, attention(q[:, :query_count].float(), k.float(), v.float(), mask).to(dtype))


def test_clustering_makes_a_low_density_accurate(device, monkeypatch):
    q, k, v = make_clustered_inputs(2048, device)
    expected = attention(q, k, v)
    error = compute_relative_error(compute_sparse_attention(q, k, v, None, 0.25), expected)
    assert error < 0.005
    monkeypatch.setattr(sparse_module, "CLUSTER_TOKENS", lambda features: cluster_tokens(features * 0))
    assert compute_relative_error(compute_sparse_attention(q, k, v, None, 0.25), expected) > 5 * error


@pytest.mark.parametrize("density", [0.001, 0.125])
def test_the_budget_is_distributed_over_heads_by_error(device, block_sparse_calls, density):
    q, k, v = make_clustered_inputs(1536, device)
    q[:, :, 0] *= 0.001  # nearly uniform attention, for which the means are exact
    compute_sparse_attention(q, k, v, None, density)
    [(*_, indices, counts, _, _, mean_bias, max_pair_count)] = block_sparse_calls
    assert counts.sum() == max_pair_count == max(int(density * indices.numel()), counts.numel())
    assert (counts[0, 0] == 1).all()
    assert torch.equal(indices.argsort() < counts[..., None], mean_bias.isneginf())


def test_the_first_listed_block_holds_high_scores(device, block_sparse_calls):
    compute_sparse_attention(*make_clustered_inputs(1024, device), None, 0.5)
    [(q, k, _, _, indices, *_)] = block_sparse_calls
    scores = torch.einsum("bqhd,bkhd->bhqk", q, k).unflatten(3, (-1, KEY_BLOCK_SIZE)).amax(4)
    scores = scores.unflatten(2, (-1, QUERY_BLOCK_SIZE)).mean(3)
    assert (scores.gather(3, indices[..., :1].long()) >= scores.topk(3).values[..., -1:]).all()


@pytest.mark.parametrize(("prefix", "suffix", "query_count"), [(70, 0, 900), (0, 70, 900), (0, 70, 830), (9, 70, 900)])
def test_text_tokens_are_exact_as_keys_and_as_queries(device, block_sparse_calls, prefix, suffix, query_count):
    q, k, v = torch.randn(3, 1, 900, 2, 32, generator=torch.Generator().manual_seed(0)).to(device)
    is_text = torch.ones(900, dtype=torch.bool, device=device)
    is_text[prefix : 900 - suffix] = False
    q = q[:, :query_count]
    is_exact = (compute_sparse_attention(q, k, v, None, 0.1, prefix, suffix) - attention(q, k, v)).abs().amax(3) < 1e-5
    assert is_exact[:, is_text[:query_count]].all()
    assert is_exact.float().mean() < 0.2
    assert block_sparse_calls[0][5].sum() <= block_sparse_calls[0][-1] < 0.5 * block_sparse_calls[0][4].numel()
    text_bias = 30.0 * is_text.view(1, 1, 1, -1)
    assert outputs_match(
        compute_sparse_attention(q, k, v, text_bias, 0.1, prefix, suffix), attention(q, k, v, text_bias)
    )


@pytest.mark.parametrize("masked_bias", [None, -math.inf, -10000, torch.finfo(torch.float32).min])
def test_masked_keys_do_not_affect_the_result(device, masked_bias):
    q, k, v = make_clustered_inputs(1100, device)
    mask = is_unmasked = (torch.arange(1100, device=device) % 500 < 400).view(1, 1, 1, -1)
    if masked_bias is not None:
        mask = torch.where(is_unmasked, 0.0, masked_bias)
    expected = compute_sparse_attention(q, k, v, mask, 0.3)
    assert compute_relative_error(expected, attention(q, k, v, mask)) < 0.01
    k, v = (x.where(is_unmasked.view(1, -1, 1, 1), value) for x, value in ((k, 300), (v, 1e30)))
    assert outputs_match(compute_sparse_attention(q, k, v, mask, 0.3), expected)


def test_a_sample_does_not_depend_on_its_batch(device):
    q, k, v = (x.bfloat16() for x in make_clustered_inputs(700, device, batch_size=3))
    q[0] *= 5
    unbatched = compute_sparse_attention(q[1:2], k[1:2], v[1:2], None, 0.3, 5)
    assert torch.equal(compute_sparse_attention(q, k, v, None, 0.3, 5)[1:2], unbatched)


@pytest.mark.parametrize("value", [math.nan, math.inf])
@pytest.mark.parametrize("tensor_index", range(3))
def test_non_finite_input_gives_valid_indices_and_affects_no_other_head(
    device, block_sparse_calls, value, tensor_index
):
    inputs = make_clustered_inputs(400, device)
    inputs[tensor_index][0, ::7, 0] = value
    result = compute_sparse_attention(*inputs, None, 0.5)
    [(*_, indices, counts, _, _, _, max_pair_count)] = block_sparse_calls
    assert (indices.sort().values == torch.arange(indices.shape[3], device=device)).all()
    assert counts.min() >= 1 and counts.sum() <= max_pair_count
    assert result[:, :, 1].isfinite().all() and not result[:, :, 0].isfinite().all()


@pytest.mark.parametrize("scale", [0, 1e-6, 5000])
def test_fp16_stays_finite_at_the_ends_of_its_range(device, scale):
    inputs = [(x * scale).half() for x in make_clustered_inputs(500, device)]
    assert compute_sparse_attention(*inputs, None, 0.3).isfinite().all()


def test_a_cuda_graph_replays_sparse_attention_on_new_inputs(graph_config):
    q, k, v = make_clustered_inputs(400, graph_config.device, batch_size=2)
    mask, out = torch.arange(400, device=q.device).view(1, 1, 1, -1) < 390, torch.empty_like(q)
    run = partial(compute_sparse_attention, q, k, v, mask, 0.3, 3, 20)
    original_output = run()
    graph = CUDAGraphCapturer(q.device).capture_graph(lambda: out.copy_(run()))
    k.neg_()
    graph.replay()
    assert torch.equal(out, run()) and not torch.equal(out, original_output)


def test_the_block_sparse_reference_is_capturable_and_reduces_flops(graph_config, block_sparse_calls):
    q, k, v = make_clustered_inputs(2048, graph_config.device, head_count=1)
    compute_sparse_attention(q, k, v, None, 0.2)
    run, out = partial(block_sparse_attention, *block_sparse_calls[0]), torch.empty_like(q)
    with FlopCounterMode(display=False) as counter:
        expected = run()
    assert 0.2 < counter.get_total_flops() / (4 * 2048 * q.numel()) < 0.3
    CUDAGraphCapturer(q.device).capture_graph(lambda: out.copy_(run())).replay()
    assert torch.equal(out, expected)


@pytest.mark.parametrize(
    ("key_count", "arguments", "message"),
    [(3, (0.5,), "Tq <= Tk"), (4, (0,), "density"), (4, (1.5,), "density"), (4, (0.5, 3, 2), "exact_prefix=3")],
)
def test_invalid_arguments_are_rejected(key_count, arguments, message):
    q, k = torch.ones(1, 4, 2, 8), torch.ones(1, key_count, 2, 8)
    with pytest.raises(ValueError, match=message):
        compute_sparse_attention(q, k, k, None, *arguments)


def test_features_preserve_score_distances_despite_a_channel_that_no_query_reads():
    q, k = torch.randn(2, 1, 600, 1, 40, generator=torch.Generator().manual_seed(0))
    q[..., 8:] = 0
    k[..., 8:] *= 10
    scores, features = k[0, :, 0] @ q[0, :, 0].T, project_tokens(q, k + 3, None)[0][0, 0, 1].float()
    ratios = torch.pdist(features[:50]) / torch.pdist(scores[:50])
    assert ratios.std() < 0.05 * ratios.mean()


def assert_kernel_matches_reference(kernels, op, *arguments):
    assert outputs_match(getattr(kernels.module, op.name)(*arguments), op.reference(*arguments))


@pytest.mark.parametrize("dtype", KERNEL_DTYPES)
@pytest.mark.parametrize("op", STAGES, ids=lambda op: op.name)
def test_each_stage_passes_its_self_check(triton_kernels, op, dtype):
    fixed_dtypes = {CLUSTER_TOKENS: torch.float16, SELECT_BLOCKS: torch.float32}
    if dtype != fixed_dtypes.get(op, torch.float16) and (op in fixed_dtypes or triton_kernels.truncates_bf16):
        pytest.skip("the op does not take this dtype, or Triton's interpreter would not round to bf16")
    assert_kernel_matches_reference(
        triton_kernels, op, *op.sample_factory(make_input_factory(torch.device(triton_kernels.device), dtype))
    )


@pytest.mark.parametrize("has_key_bias", [False, True])
def test_the_stage_kernels_support_strides_and_empty_blocks(triton_kernels, has_key_bias):
    torch.manual_seed(0)
    assert_matches = partial(assert_kernel_matches_reference, triton_kernels)
    with torch.device(triton_kernels.device):
        q = torch.randn(1, 2, 130, 24).half().transpose(1, 2)
        k, v = torch.randn(1, 130, 2, 2, 24).half().unbind(2)
        order, q_squares = torch.rand(1, 2, 2, 130).argsort().int()[:, :, 1], torch.rand(1, 2, 24)
        key_bias = (torch.arange(130) > 70).float().log().expand(1, 2, -1) if has_key_bias else None
    assert_matches(PROJECT_TOKENS, q[:, :, 1:], k[:, :, 1:], None if key_bias is None else key_bias[:, 1:])
    assert_matches(PERMUTE_TOKENS, q, order, False)
    assert_matches(POOL_KEY_BLOCKS, k, v, order, key_bias, q_squares)
    _, _, k_means, _, block_bias, error_scales = POOL_KEY_BLOCKS.reference(k, v, order, key_bias, q_squares)
    q[0, 5] = k_means[0, 1, 1] = math.nan
    assert_matches(ESTIMATE_BLOCK_ERRORS, q, k_means, block_bias, error_scales)


@pytest.mark.parametrize("token_count", [1, 65, 700, 20000])
def test_the_clustering_kernel_breaks_ties_by_position(triton_kernels, token_count):
    """The features take few values on a line, so rounding cannot change the order. 700 tokens fill several tiles."""
    if token_count > 1000 and triton_kernels.device == "cpu":
        pytest.skip("Triton's interpreter is too slow")
    values = torch.randint(0, 5, (1, token_count, 1), generator=torch.Generator().manual_seed(0))
    features = (values / 4 * (torch.arange(FEATURE_COUNT) == 2)).to(triton_kernels.device, torch.float16)
    order = triton_kernels.module.cluster_tokens(features)
    assert torch.equal(order, cluster_tokens(features))
    for block in range(KEY_BLOCK_SIZE, token_count, KEY_BLOCK_SIZE):
        assert features[0, order[0, :block], 2].max() <= features[0, order[0, block:], 2].min()
