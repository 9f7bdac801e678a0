"""Launchers of dense and block-sparse attention. They select the Hopper kernel or the portable one."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from s2fast.ops.attention import MAX_HEAD_DIM
from s2fast.ops.block_sparse_attention import KEY_BLOCK_SIZE, QUERY_BLOCK_SIZE
from s2fast.ops.cuda.attention_tile import BLOCK_Q, attend_tile
from s2fast.ops.cuda.launch import get_capability, launch_kernel
from s2fast.ops.cuda.tiles import IS_INTERPRETED, ceil_divide, get_checked_strides
from s2fast.ops.strides import has_aligned_rows

RETRY_TILES_PER_PROGRAM = tl.constexpr(16)
SPARSE_TILES = {2: (QUERY_BLOCK_SIZE, 8), 4: (16, 4)}  # queries and warps by item size; larger fp32 tiles spill
UNSPECIALIZED_PARAMETERS = ["tiles_per_head", "head_count", "query_count", "key_count"]


@triton.jit(do_not_specialize=UNSPECIALIZED_PARAMETERS)
def _attention(
    tensors: tl.tuple,
    mask: tl.tensor,
    sparsity: tl.tuple,
    strides: tl.tuple,
    tiles_per_head: int,
    head_count: int,
    query_count: int,
    key_count: int,
    HEAD_DIM: tl.constexpr,
    TILE_SIZE: tl.constexpr,
) -> None:
    """Run `attend_tile` on one tile for each program."""
    tile, sizes = tl.program_id(0).to(tl.int64), (tiles_per_head, head_count, query_count, key_count)
    attend_tile(tile, tensors, mask, sparsity, strides, sizes, HEAD_DIM, TILE_SIZE)


@triton.jit(do_not_specialize=[*UNSPECIALIZED_PARAMETERS, "tile_count"])
def _retry_attention(
    tensors: tl.tuple,
    mask: tl.tensor,
    sparsity: tl.tuple,
    strides: tl.tuple,
    tiles_per_head: int,
    head_count: int,
    query_count: int,
    key_count: int,
    HEAD_DIM: tl.constexpr,
    needs_retry: tl.tensor,
    tile_count: int,
) -> None:
    """Run `attend_tile` on the tiles marked in `needs_retry`. Usually none is, and a program ends after one load."""
    first_tile, stride = tl.program_id(0).to(tl.int64), tl.num_programs(0).to(tl.int64)
    sizes = tiles_per_head, head_count, query_count, key_count
    tiles = first_tile + tl.arange(0, RETRY_TILES_PER_PROGRAM) * stride
    if tl.max(tl.load(needs_retry + tiles, tiles < tile_count, 0), 0):
        for tile in range(first_tile, tile_count, stride):
            if tl.load(needs_retry + tile):
                attend_tile(tile, tensors, mask, sparsity, strides, sizes, HEAD_DIM, BLOCK_Q)


def attention(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None) -> Tensor:
    return _launch_attention(q, k, v, mask, None)


def block_sparse_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    key_bias: Tensor | None,
    block_indices: Tensor,
    block_counts: Tensor,
    k_means: Tensor,
    v_means: Tensor,
    mean_bias: Tensor,
    max_pair_count: int,
) -> Tensor:
    batch_size, query_count, head_count, head_dim = q.shape
    row_shape = batch_size, head_count, ceil_divide(query_count, QUERY_BLOCK_SIZE)
    pair_shape = *row_shape, ceil_divide(k.shape[1], KEY_BLOCK_SIZE)
    mean_shape = batch_size, pair_shape[3], head_count, head_dim
    sparsity = tuple(x.contiguous() for x in (block_indices, block_counts, k_means, v_means, mean_bias))
    get_checked_strides(sparsity, (pair_shape, row_shape, mean_shape, mean_shape, pair_shape))
    return _launch_attention(q, k, v, None if key_bias is None else key_bias[:, :, None], sparsity)


def _launch_attention(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, sparsity: tuple[Tensor, ...] | None
) -> Tensor:
    """Return the attention output, of the shape of `q`: (B, T, H, d). `attend_tile` describes `sparsity`."""
    (batch_size, query_count, head_count, head_dim), key_count = q.shape, k.shape[1]
    if head_dim > MAX_HEAD_DIM:
        raise ValueError(f"The head size q.shape[3] must be at most {MAX_HEAD_DIM}, not {head_dim}. Use SDPA instead.")
    out = q.new_empty(q.shape)
    key_shape, mask_shape = (batch_size, key_count, head_count, head_dim), (batch_size, head_count, 1, key_count)
    mask = None if mask is None else mask.expand(mask_shape)
    strides = get_checked_strides((out, q, k, v, mask), (q.shape, q.shape, key_shape, key_shape, mask_shape))
    if not out.numel() or not key_count:
        return out.zero_()

    means = sparsity[2:4] if sparsity else ()
    arguments = (out, q, k, v), mask, sparsity, (*strides, *(x.stride() for x in means))
    sizes = head_count, query_count, key_count, head_dim
    fits_tma = q.itemsize == 2 and all(map(has_aligned_rows, (q, k, v, *means)))
    if fits_tma and (mask is None or mask.stride(3) == 1) and _is_hopper(q.device):
        from s2fast.ops.cuda.attention_hopper import launch_attention

        needs_retry = launch_attention(out, q, k, v, mask, sparsity)
        grid = (ceil_divide(needs_retry.numel(), RETRY_TILES_PER_PROGRAM.value),)
        retry_arguments = needs_retry.shape[2], *sizes, needs_retry, needs_retry.numel()
        launch_kernel(_retry_attention, grid, q.device, *arguments, *retry_arguments, num_warps=4, num_stages=2)
    else:
        tile_size, warp_count = SPARSE_TILES[q.itemsize] if sparsity else (BLOCK_Q.value, 4)
        tiles_per_head, options = ceil_divide(query_count, tile_size), {"num_warps": warp_count, "num_stages": 2}
        grid = (batch_size * head_count * tiles_per_head,)
        launch_kernel(_attention, grid, q.device, *arguments, tiles_per_head, *sizes, tile_size, **options)
    return out


def _is_hopper(device: torch.device) -> bool:
    is_compiled_for_cuda = not (IS_INTERPRETED or torch.version.hip)
    return is_compiled_for_cuda and get_capability(device) == (9, 0)
