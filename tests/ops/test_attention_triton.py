"""The Triton attention kernels against fp64. test_attention.py has the tests that also cover the C++ kernel."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from s2fast.ops.attention import attention
from s2fast.ops.block_sparse_attention import KEY_BLOCK_SIZE, QUERY_BLOCK_SIZE, block_sparse_attention
from s2fast.ops.cuda.attention_hopper import launch_attention
from s2fast.ops.self_check import outputs_match
from tests.ops import gluon_simulator
from tests.support.attention import assert_attention_is_accurate
from tests.support.tensors import DTYPES, strided_tensors

HALF_DTYPES = [torch.bfloat16, torch.float16]


@pytest.fixture(params=["default", "simulated Hopper"], scope="module")
def kernels(request, triton_kernels):
    with pytest.MonkeyPatch.context() as patch:
        if request.param != "default":
            if triton_kernels.device == "cuda":
                pytest.skip("the simulator runs on CPU tensors")
            gluon_simulator.install_simulator(patch)
        yield triton_kernels


def make_inputs(kernels, dtype, batch_size, query_count, key_count, head_count, head_dim):
    torch.manual_seed(key_count)
    shapes = [(batch_size, count, head_count, head_dim) for count in (query_count, key_count, key_count)]
    return [torch.randn(shape).to(kernels.device, dtype) for shape in shapes]


@settings(max_examples=10)  # on a GPU, most examples compile a kernel
@given(st.data(), DTYPES, st.integers(0, 70), st.integers(1, 140), st.sampled_from([1, 7, 64, 72]))
def test_attention_is_accurate_with_any_strides(kernels, data, dtype, query_count, key_count, head_dim):
    torch.manual_seed(0)
    shapes = [(2, count, 2, head_dim) for count in (query_count, key_count, key_count)]
    assert_attention_is_accurate(
        kernels, *(data.draw(strided_tensors(shape, dtype, kernels.device)) for shape in shapes)
    )


@pytest.mark.parametrize("dtype", HALF_DTYPES)
@pytest.mark.parametrize("head_dim", [64, 128])
@pytest.mark.parametrize(("query_count", "key_count"), [(1, 1), (65, 128), (129, 129), (260, 77), (30, 700)])
def test_attention_is_accurate_at_block_boundaries(kernels, dtype, head_dim, query_count, key_count):
    assert_attention_is_accurate(kernels, *make_inputs(kernels, dtype, 1, query_count, key_count, 2, head_dim))


@pytest.mark.parametrize("dtype", HALF_DTYPES)
@pytest.mark.parametrize("masked_value", [None, -torch.inf, -1e4, -1e9, "min"])
@pytest.mark.parametrize("masked_keys", [slice(0), slice(200, None), slice(140), slice(None, -1, 3)], ids=str)
def test_masked_keys_are_ignored_in_any_block(kernels, dtype, masked_value, masked_keys):
    """With the first 140 keys masked, the first block has no unmasked key."""
    mask = torch.ones(2, 1, 1, 270, dtype=torch.bool, device=kernels.device)
    mask[1, ..., masked_keys] = False
    if masked_value is not None:
        masked_value = torch.finfo(dtype).min if masked_value == "min" else masked_value
        mask = torch.zeros_like(mask, dtype=torch.float32 if masked_value == -1e9 else dtype).masked_fill(
            ~mask, masked_value
        )
    assert_attention_is_accurate(kernels, *make_inputs(kernels, dtype, 2, 9, 270, 1, 128), mask=mask)


def test_each_head_gets_its_bias(kernels):
    inputs = make_inputs(kernels, torch.bfloat16, 2, 9, 270, 2, 64)
    assert_attention_is_accurate(kernels, *inputs, mask=torch.randn(1, 2, 1, 270).clamp(-4, 4).to(inputs[0]))


def test_a_sample_with_all_keys_masked_gives_zeros(kernels):
    mask = torch.tensor([True, False], device=kernels.device).view(2, 1, 1, 1).repeat(1, 1, 1, 140)
    result, _ = assert_attention_is_accurate(
        kernels, *make_inputs(kernels, torch.bfloat16, 2, 9, 140, 1, 128), mask=mask
    )
    assert result[0].any() and not result[1].any()


def test_attention_accepts_broadcast_and_packed_inputs(kernels):
    q, k, v = make_inputs(kernels, torch.bfloat16, 3, 70, 70, 2, 64)
    assert_attention_is_accurate(kernels, q, k[:1].expand_as(k), v[:1].expand_as(v))
    assert_attention_is_accurate(kernels, q[:1].expand_as(q), k, v)
    assert_attention_is_accurate(kernels, *torch.stack([q, k, v], 2).unbind(2))
    assert_attention_is_accurate(kernels, *(x.transpose(1, 2).contiguous().transpose(1, 2) for x in (q, k, v)))


@pytest.mark.parametrize("dtype", HALF_DTYPES)
@pytest.mark.parametrize("head_dim", [64, 72, 128])
def test_attention_is_accurate_when_some_of_many_tiles_overflow(kernels, dtype, head_dim):
    """On a GPU each persistent program takes several tiles. One key has a score of over 200 for one query."""
    head_count, token_count = (48, 900) if kernels.device == "cuda" else (1, 300)
    q, k, v = make_inputs(kernels, dtype, 2, token_count, token_count, head_count, head_dim)
    k[1, -1, ::2] = 64 * q[1, 3, ::2]
    result, _ = assert_attention_is_accurate(kernels, q, k, v)
    assert torch.equal(result[1, 3, 0], v[1, -1, 0])
    assert torch.equal(kernels.module.attention(q[1:], k[1:], v[1:]), result[1:])


@pytest.mark.parametrize("dtype", HALF_DTYPES)
@pytest.mark.parametrize("head_dim", [64, 128])
def test_the_hopper_kernel_retries_only_the_tiles_that_overflow(triton_kernels, monkeypatch, dtype, head_dim):
    """A retry repairs any tile whose sum is NaN, so it could hide a fault of this kernel from the other tests."""
    if triton_kernels.device == "cpu":
        gluon_simulator.install_simulator(monkeypatch)
    elif torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs a Hopper GPU")
    q, k, v = make_inputs(triton_kernels, dtype, 2, 256, 700, 2, head_dim)
    q[..., 0] = 0
    q[1, 70, 0, 0] = k[1, 600, 0, 0] = 64
    mask = (torch.arange(700, device=q.device) > 150).expand(2, 2, 1, 700)  # all of the first key block
    needs_retry = launch_attention(out := torch.empty_like(q), q, k, v, mask)
    assert needs_retry.nonzero().tolist() == ([[1, 0, 1]] if dtype == torch.bfloat16 else [])
    assert outputs_match(out[0], attention(q, k, v, mask)[0])


def make_sparse_inputs(kernels, dtype, query_count, key_count, head_dim, has_key_bias, head_count=1):
    """Return the arguments of `block_sparse_attention`, with lists of random lengths and invalid unused entries."""
    q, k, v = make_inputs(kernels, dtype, 2, query_count, key_count, head_count, head_dim)
    shape = 2, head_count, -(-query_count // QUERY_BLOCK_SIZE), -(-key_count // KEY_BLOCK_SIZE)
    indices, counts = torch.rand(shape).argsort(), torch.randint(1, min(shape[3], 7) + 1, shape[:3])
    mean_bias = torch.randn(shape).masked_fill(indices.argsort() < counts[..., None], -torch.inf)
    indices = indices.masked_fill(torch.arange(shape[3]) >= counts[..., None], 2**30)
    key_bias = torch.zeros(2, head_count, key_count)
    key_bias[1, :, 1::3], key_bias[1, :, 2::3] = -torch.inf, 1.5
    means = torch.randn(2, 2, shape[3], head_count, head_dim).to(dtype)
    selection = [x.to(kernels.device) for x in (key_bias, indices.int(), counts.int(), *means, mean_bias)]
    return [q, k, v, selection[0] if has_key_bias else None, *selection[1:], int(counts.sum())]


def assert_sparse_attention_is_accurate(actual, arguments):
    is_float = [torch.is_tensor(x) and x.is_floating_point() for x in arguments]
    expected = block_sparse_attention(*(x.double() if cast else x for x, cast in zip(arguments, is_float, strict=True)))
    tolerance = max(3 * torch.finfo(actual.dtype).eps, 1e-5)
    assert ((actual - expected).norm(dim=3) <= tolerance * expected.norm(dim=3)).all()


@pytest.mark.parametrize("has_key_bias", [False, True])
@pytest.mark.parametrize(
    ("dtype", "query_count", "key_count", "head_dim"),
    [(torch.bfloat16, 140, 330, 128), (torch.float16, 9, 448, 64), (torch.float32, 130, 65, 72)],
)
def test_block_sparse_attention_matches_its_reference(kernels, dtype, query_count, key_count, head_dim, has_key_bias):
    arguments = make_sparse_inputs(kernels, dtype, query_count, key_count, head_dim, has_key_bias)
    assert_sparse_attention_is_accurate(kernels.module.block_sparse_attention(*arguments), arguments)


@pytest.mark.parametrize("has_key_bias", [False, True])
@pytest.mark.parametrize("head_dim", [64, 128])
def test_the_sparse_hopper_kernel_retries_only_on_overflow(triton_kernels, monkeypatch, head_dim, has_key_bias):
    """The means fill two stages, of which the second is partial."""
    if triton_kernels.device == "cpu":
        gluon_simulator.install_simulator(monkeypatch)
    elif torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs a Hopper GPU")
    arguments = make_sparse_inputs(triton_kernels, torch.bfloat16, 200, 8300, head_dim, has_key_bias, head_count=2)
    q, k, v, key_bias, *sparsity, _ = arguments
    mask, out = key_bias[:, :, None] if has_key_bias else None, torch.empty_like(q)
    assert not launch_attention(out, q, k, v, mask, tuple(sparsity)).any()
    assert_sparse_attention_is_accurate(out, arguments)

    q[..., 0] = 0
    q[1, 150, 0, 0] = sparsity[2][1, :, 0, 0] = 64
    assert launch_attention(out, q, k, v, mask, tuple(sparsity)).nonzero().tolist() == [[1, 0, 2]]
    assert_sparse_attention_is_accurate(triton_kernels.module.block_sparse_attention(*arguments), arguments)
