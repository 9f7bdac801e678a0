"""Warp-specialized attention for sm_90 and 16-bit inputs, in Triton's experimental Gluon dialect (3.6 and 3.9).

A persistent program has three partitions. One producer warp copies key and value blocks into a ring buffer with TMA.
Two consumer warpgroups take 64 queries each, so that one computes its softmax while the other uses the tensor cores.
Stage j of a tile holds key block j and value block j - 1: a consumer issues both products together. The softmax
weights are rounded to the inputs' dtype once, as in FlashAttention. A mask is added only in key blocks where it is
nonzero.

In bf16 the softmax has no running maximum, which saves a maximum and a rescaling for each key block. Its reference is
fixed after the first key block, which holds the same tokens as the queries, and bf16's exponent range absorbs later
scores of up to 90 above that block's maximum. `needs_retry` marks each group of 64 queries whose sum left that range.
The portable kernel recomputes those, so an overflow costs time and no accuracy. On one image of 1,601 tokens, the
largest excess in the 24 layers of DINOv2-small and ViT-base was 60, in DINOv2's first layer, and all others were under
20. No trained diffusion model has been measured. fp16 has too small a range, and uses the online softmax.

For block-sparse attention, a stage's keys are two of the tile's listed blocks, and the last stages hold the means.
"""

import torch
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from s2fast.ops.cuda.attention_tile import BLOCK_Q, LOG2_E, SPARSE_BLOCK_K, get_padded_head_dim, load_bias
from s2fast.ops.cuda.launch import get_sm_count, launch_kernel, make_descriptor
from s2fast.ops.cuda.tiles import ceil_divide

BLOCK_K = gl.constexpr(128)
CONSUMER_COUNT = gl.constexpr(2)
STAGE_COUNTS = {64: 4, 128: 3}  # by padded head dimension; 3 stages of 128 channels fill the shared memory
HEADROOM = gl.constexpr(30.0)  # log2 of the factor by which the fixed reference exceeds the first block's maximum
MIN_SUM, MAX_SUM = gl.constexpr(2.0**-80), gl.constexpr(2.0**100)
# A lower reference, as of a block with only masked keys, would have a rounding error that overflows an fp16 weight.
MIN_REFERENCE = gl.constexpr(-1e6)

# Triton 3.6 has the longer names.
_load_async = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared
_store_async = getattr(tma, "async_store", None) or tma.async_copy_shared_to_global


@gluon.constexpr_function
def _get_mma_layout(column_count: int) -> gl.NVMMADistributedLayout:
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, column_count, 16])


@gluon.jit
def _locate_tile(tile: gl.tensor, sizes: gl.tuple) -> tuple[gl.tensor, gl.tensor, gl.tensor]:
    """Return the batch, head and query block of `tile`. sizes: (tiles per head, heads, tiles, keys)."""
    # An unsigned division needs fewer registers, of which the producer has only 24.
    index, tiles_per_head, head_count = tile.to(gl.uint32), sizes[0].to(gl.uint32), sizes[1].to(gl.uint32)
    sequence, query_block = index // tiles_per_head, index % tiles_per_head
    batch, head = sequence // head_count, sequence % head_count
    return batch.to(gl.int32), head.to(gl.int32), query_block.to(gl.int32)


@gluon.jit
def _get_key_block(step: gl.tensor, query_block: gl.tensor, block_count: gl.tensor) -> gl.tensor:
    """Return the key block of a tile's `step`. After the diagonal block, all tiles read in one order and reuse L2."""
    diagonal = gl.minimum(query_block, block_count - 1)
    return gl.where(step == 0, diagonal, gl.where(step <= diagonal, step - 1, step))


@gluon.jit
def _advance_stage(ring: gl.tuple, stage: gl.tensor, phase: gl.tensor) -> tuple[gl.tensor, gl.tensor]:
    wraps = stage == ring[0].shape[0] - 1
    return gl.where(wraps, 0, stage + 1), gl.where(wraps, phase ^ 1, phase)


@gluon.jit
def _count_tiles(sizes: gl.tuple, sparsity: gl.tuple) -> gl.tensor:
    """Return the number of tiles of this program. A constant 1 frees the registers of the loop over them."""
    return gl.cdiv(sizes[2] - gl.program_id(0), gl.num_programs(0)) if sparsity is None else 1


@gluon.jit
def _count_steps(tile: gl.tensor, key_count: gl.tensor, sparsity: gl.tuple) -> tuple[gl.tensor, gl.tensor]:
    """Return the number of stages of keys that `tile` reads, and the number of blocks in its list."""
    if sparsity is None:
        step_count, listed_count = gl.cdiv(key_count, BLOCK_K), 0
    else:
        listed_count = gl.load(sparsity[1] + gl.to_tensor(tile).to(gl.int64))
        step_count = gl.cdiv(listed_count, 2) + gl.cdiv(gl.cdiv(key_count, SPARSE_BLOCK_K), BLOCK_K)
    return step_count, listed_count


@gluon.jit
def _load_listed_blocks(
    tile: gl.tensor, step: gl.tensor, listed_count: gl.tensor, key_count: gl.tensor, sparsity: gl.tuple
) -> tuple[gl.tensor, gl.tensor]:
    """Return the two blocks of `step` from the list of `tile`. Past its end, they lie past the last key."""
    block_count, slot = gl.cdiv(key_count, SPARSE_BLOCK_K), step + step
    entry = sparsity[0] + gl.to_tensor(tile).to(gl.int64) * block_count + slot
    return gl.load(entry, slot < listed_count, block_count), gl.load(entry + 1, slot + 1 < listed_count, block_count)


@gluon.jit
def _load_sparse_stage(
    descriptors: gl.tuple,
    coordinates: gl.tuple,
    blocks: gl.tuple,
    mean_step: gl.tensor,
    barrier: gl.shared_memory_descriptor,
    buffer: gl.shared_memory_descriptor,
    predicate: gl.tensor,
) -> None:
    """Copy the two `blocks` of descriptors[0] into `buffer`, or from `mean_step` 0 on, the means in descriptors[1]."""
    batch, head = coordinates
    for half in gl.static_range(2):
        destination = buffer.slice(half * SPARSE_BLOCK_K, SPARSE_BLOCK_K, 2)
        start = blocks[half] * SPARSE_BLOCK_K
        _load_async(descriptors[0], [batch, head, start, 0], barrier, destination, predicate & (mean_step < 0))
    _load_async(descriptors[1], [batch, head, mean_step * BLOCK_K, 0], barrier, buffer, predicate & (mean_step >= 0))


@gluon.jit
def _run_producer(
    k: tma.tensor_descriptor, v: tma.tensor_descriptor, sparsity: gl.tuple, ring: gl.tuple, sizes: gl.tuple
) -> None:
    keys, values, full, empty = ring
    BYTE_COUNT: gl.constexpr = 2 * BLOCK_K * keys.shape[4]
    stage, phase = gl.to_tensor(0), gl.to_tensor(1)  # a new barrier counts as having completed phase 1
    tile = gl.program_id(0)
    for _ in range(_count_tiles(sizes, sparsity)):
        batch, head, query_block = _locate_tile(tile, sizes)
        step_count, listed_count = _count_steps(tile, sizes[3], sparsity)
        blocks = gl.to_tensor(0), gl.to_tensor(0)
        for step in range(step_count + 1):
            has_keys, has_values, barrier = step < step_count, step > 0, full.index(stage)
            if sparsity is not None:
                value_blocks, mean_step = blocks, step - gl.cdiv(listed_count, 2)
                blocks = _load_listed_blocks(tile, step, listed_count, sizes[3], sparsity)
            mbarrier.wait(empty.index(stage), phase)
            mbarrier.expect(barrier, 2 * BYTE_COUNT, has_keys & has_values)
            mbarrier.expect(barrier, BYTE_COUNT, has_keys != has_values)
            if sparsity is None:
                start = _get_key_block(step, query_block, step_count) * BLOCK_K
                _load_async(k, [batch, head, start, 0], barrier, keys.index(stage), has_keys)
                start = _get_key_block(step - 1, query_block, step_count) * BLOCK_K
                _load_async(v, [batch, head, start, 0], barrier, values.index(stage), has_values)
            else:
                sequence, key_sources, value_sources = (batch, head), (k, sparsity[2]), (v, sparsity[3])
                _load_sparse_stage(key_sources, sequence, blocks, mean_step, barrier, keys.index(stage), has_keys)
                buffer = values.index(stage)
                _load_sparse_stage(value_sources, sequence, value_blocks, mean_step - 1, barrier, buffer, has_values)
            stage, phase = _advance_stage(ring, stage, phase)
        tile += gl.num_programs(0)


@gluon.jit
def _wait_for_next_stage(ring: gl.tuple, stage: gl.tensor, phase: gl.tensor) -> tuple[gl.tensor, gl.tensor]:
    stage, phase = _advance_stage(ring, stage, phase)
    mbarrier.wait(ring[2].index(stage), phase)
    return stage, phase


@gluon.jit
def _get_matrix(buffers: gl.shared_memory_descriptor, index: gl.tensor) -> gl.shared_memory_descriptor:
    return buffers.index(index).reshape((buffers.shape[3], buffers.shape[4]))


@gluon.jit
def _issue_scores(
    query: gl.tensor, keys: gl.shared_memory_descriptor, stage: gl.tensor
) -> hopper.warpgroup_mma_accumulator:
    scores = gl.zeros((BLOCK_Q, BLOCK_K), gl.float32, _get_mma_layout(BLOCK_K))
    return hopper.warpgroup_mma(query, _get_matrix(keys, stage).permute((1, 0)), scores, use_acc=False, is_async=True)


@gluon.jit
def _get_columns(COUNT: gl.constexpr) -> gl.tensor:
    """Return arange(COUNT), of which each warp has a copy."""
    return gl.arange(0, COUNT, gl.SliceLayout(0, gl.BlockedLayout([1, COUNT // 32], [1, 32], [4, 1], [1, 0])))


@gluon.jit
def _prefetch_bias(
    mask: gl.tensor, strides: gl.tuple, sparsity: gl.tuple, position: gl.tuple, step: gl.tensor
) -> tuple[gl.tensor, gl.tensor]:
    """Return the argument `prefetched` of `_add_bias`, and whether the keys of `step` may have a bias."""
    tile, batch, head, query_block, step_count, listed_count, key_count = position
    if sparsity is None:
        block = _get_key_block(step, query_block, step_count)
        prefetched = load_bias(mask, strides, batch, head, block, _get_columns(BLOCK_K), key_count, BLOCK_K)
        has_bias = block >= key_count // BLOCK_K if mask is None else gl.max((prefetched != 0).to(gl.int32), 0) != 0
    else:
        prefetched = _load_listed_blocks(tile, step, listed_count, key_count, sparsity)
        has_bias = gl.maximum(prefetched[0], prefetched[1]) >= key_count // SPARSE_BLOCK_K
        if mask is not None:
            for half in gl.static_range(2):
                columns = _get_columns(SPARSE_BLOCK_K)
                bias = load_bias(mask, strides, batch, head, prefetched[half], columns, key_count, SPARSE_BLOCK_K)
                has_bias |= gl.max((bias != 0).to(gl.int32), 0) != 0
    return prefetched, has_bias


@gluon.jit
def _add_bias(
    scores: gl.tensor,
    prefetched: gl.tensor,
    mask: gl.tensor,
    strides: gl.tuple,
    sparsity: gl.tuple,
    position: gl.tuple,
    step: gl.tensor,
    scale: float,
) -> gl.tensor:
    """`prefetched` is the bias itself or, with `sparsity`, the indices of the step's two blocks."""
    tile, batch, head, _, _, listed_count, key_count = position
    if sparsity is None:
        bias = prefetched
    else:
        columns, mean_step = _get_columns(BLOCK_K), step - gl.cdiv(listed_count, 2)
        if mean_step >= 0:
            mean_count = gl.cdiv(key_count, SPARSE_BLOCK_K)
            row = sparsity[4] + gl.to_tensor(tile).to(gl.int64) * mean_count
            bias = load_bias(row, (0, 0, 0, 1), 0, 0, mean_step, columns, mean_count, BLOCK_K)
        else:
            blocks = gl.where(columns < SPARSE_BLOCK_K, prefetched[0], prefetched[1])
            bias = load_bias(mask, strides, batch, head, blocks, columns % SPARSE_BLOCK_K, key_count, SPARSE_BLOCK_K)
    return scores + gl.convert_layout(bias * (LOG2_E / scale), gl.SliceLayout(0, scores.type.layout))[None, :]


@gluon.jit
def _sum_within_threads(weights: gl.tensor) -> gl.tensor:
    """Return (BLOCK_Q, 8) partial row sums, which need no shuffle."""
    return gl.sum(weights.reshape(BLOCK_Q, BLOCK_K // 8, 8), 1)


@gluon.jit
def _convert_rows(x: gl.tensor, like: gl.tensor) -> gl.tensor:
    return gl.convert_layout(x, gl.SliceLayout(1, like.type.layout), assert_trivial=True)[:, None]


@gluon.jit
def _prefetch_queries(
    q: tma.tensor_descriptor,
    tile: gl.tensor,
    sizes: gl.tuple,
    buffer: gl.shared_memory_descriptor,
    barrier: gl.shared_memory_descriptor,
    INDEX: gl.constexpr,
) -> None:
    """A tile past the last one reads zeros."""
    batch, head, query_block = _locate_tile(tile, sizes)
    mbarrier.expect(barrier, q.block_type.nbytes)
    _load_async(q, [batch, head, (query_block * CONSUMER_COUNT + INDEX) * BLOCK_Q, 0], barrier, buffer)


@gluon.jit
def _run_consumer(
    common: gl.tuple, mask: gl.tensor, strides: gl.tuple, sparsity: gl.tuple, INDEX: gl.constexpr
) -> None:
    """One buffer holds the previous tile's output until it is stored, and then the next tile's queries."""
    out, q, needs_retry, buffers, barriers, ring, sizes, scale = common
    keys, values, empty = ring[0], ring[1], ring[3]
    ONLINE: gl.constexpr = q.dtype == gl.float16
    BLOCK_D: gl.constexpr = keys.shape[4]
    total_layout: gl.constexpr = _get_mma_layout(BLOCK_D)
    query_layout: gl.constexpr = gl.DotOperandLayout(0, _get_mma_layout(BLOCK_K), 2)
    weight_layout: gl.constexpr = gl.DotOperandLayout(0, total_layout, 2)
    buffer, barrier, matrix = buffers.index(INDEX), barriers.index(INDEX), _get_matrix(buffers, INDEX)
    key_count = sizes[3]

    _prefetch_queries(q, gl.program_id(0), sizes, buffer, barrier, INDEX)
    mbarrier.wait(barrier, 0)
    query, query_phase = matrix.load(query_layout), 1
    stage, phase = gl.to_tensor(keys.shape[0] - 1), gl.to_tensor(1)
    tile = gl.program_id(0)
    for _ in range(_count_tiles(sizes, sparsity)):
        batch, head, query_block = _locate_tile(tile, sizes)
        step_count, listed_count = _count_steps(tile, key_count, sparsity)
        position = tile, batch, head, query_block, step_count, listed_count, key_count
        stage, phase = _wait_for_next_stage(ring, stage, phase)
        scores = _issue_scores(query, keys, stage)
        prefetched, has_bias = _prefetch_bias(mask, strides, sparsity, position, gl.to_tensor(0))
        scores = hopper.warpgroup_mma_wait(0, (scores,))
        mbarrier.arrive(empty.index(stage))
        if not ONLINE:  # before the bias, since all keys of this block may be masked
            reference = gl.max(scores, 1) * scale + HEADROOM
        if has_bias:
            scores = _add_bias(scores, prefetched, mask, strides, sparsity, position, gl.to_tensor(0), scale)
        if ONLINE:
            reference = gl.maximum(gl.max(scores, 1) * scale, MIN_REFERENCE)
        exponentials = gl.exp2(scores * scale - reference[:, None])
        sums = _sum_within_threads(exponentials)
        weights = gl.convert_layout(exponentials.to(q.dtype), weight_layout, assert_trivial=True)
        tma.store_wait(0)
        _prefetch_queries(q, tile + gl.num_programs(0), sizes, buffer, barrier, INDEX)

        total = gl.zeros((BLOCK_Q, BLOCK_D), gl.float32, total_layout)
        stage, phase = _wait_for_next_stage(ring, stage, phase)
        for step in range(1, step_count):
            pending_scores = _issue_scores(query, keys, stage)
            pending_total = hopper.warpgroup_mma(weights, _get_matrix(values, stage), total, is_async=True)
            prefetched, has_bias = _prefetch_bias(mask, strides, sparsity, position, step)
            scores = hopper.warpgroup_mma_wait(1, (pending_scores,))
            if has_bias:
                scores = _add_bias(scores, prefetched, mask, strides, sparsity, position, step, scale)
            if ONLINE:
                previous, reference = reference, gl.maximum(reference, gl.max(scores, 1) * scale)
                decay = gl.exp2(previous - reference)
                sums *= _convert_rows(decay, sums)
            exponentials = gl.exp2(scores * scale - reference[:, None])
            sums += _sum_within_threads(exponentials)
            # This wait ends a basic block. Otherwise ptxas would move the next one above the exponentials.
            next_stage, phase = _wait_for_next_stage(ring, stage, phase)
            total, weights, exponentials = hopper.warpgroup_mma_wait(0, (pending_total, weights, exponentials))
            mbarrier.arrive(empty.index(stage))
            if ONLINE:
                total *= _convert_rows(decay, total)
            weights, stage = gl.convert_layout(exponentials.to(q.dtype), weight_layout, assert_trivial=True), next_stage

        pending_total = hopper.warpgroup_mma(weights, _get_matrix(values, stage), total, is_async=True)
        row_sum = gl.sum(sums, 1)
        is_in_range = (row_sum > MIN_SUM) & (row_sum < MAX_SUM)  # false for NaN
        flag = needs_retry + gl.to_tensor(tile).to(gl.int64) * CONSUMER_COUNT + INDEX
        gl.store(flag, 1 - gl.min(is_in_range.to(gl.int32), 0))
        total, weights = hopper.warpgroup_mma_wait(0, (pending_total, weights))
        mbarrier.arrive(empty.index(stage))
        result = (total * _convert_rows(1 / row_sum, total)).to(q.dtype)
        mbarrier.wait(barrier, query_phase)
        query, query_phase = matrix.load(query_layout), query_phase ^ 1
        matrix.store(result)
        hopper.fence_async_shared()
        _store_async(out, [batch, head, (query_block * CONSUMER_COUNT + INDEX) * BLOCK_Q, 0], buffer)
        tile += gl.num_programs(0)
    tma.store_wait(0)


@gluon.jit
def _allocate_barriers(COUNT: gl.constexpr, ARRIVAL_COUNT: gl.constexpr) -> gl.shared_memory_descriptor:
    barriers = gl.allocate_shared_memory(gl.int64, [COUNT, 1], mbarrier.MBarrierLayout())
    for index in gl.static_range(COUNT):
        mbarrier.init(barriers.index(index), count=ARRIVAL_COUNT)
    return barriers


@gluon.jit(do_not_specialize=["tiles_per_head", "head_count", "tile_count", "key_count", "batch_stride", "head_stride"])
def _attention_hopper(
    out: tma.tensor_descriptor,
    q: tma.tensor_descriptor,
    k: tma.tensor_descriptor,
    v: tma.tensor_descriptor,
    mask: gl.tensor,
    block_indices: gl.tensor,
    block_counts: gl.tensor,
    k_means: tma.tensor_descriptor,
    v_means: tma.tensor_descriptor,
    mean_bias: gl.tensor,
    needs_retry: gl.tensor,
    batch_stride: int,
    head_stride: int,
    tiles_per_head: int,
    head_count: int,
    tile_count: int,
    key_count: int,
    scale: float,
    STAGES: gl.constexpr,
) -> None:
    """out = softmax(q·kᵀ/√d + mask)·v, with scale = log2(e)/√d. The two strides are those of `mask`.

    The five arguments after `mask` are None for dense attention. Triton 3.6 cannot launch a descriptor in a tuple.
    """
    if block_indices is None:
        sparsity: gl.constexpr = None
    else:
        sparsity = block_indices, block_counts, k_means, v_means, mean_bias
    sizes, strides = (tiles_per_head, head_count, tile_count, key_count), (batch_stride, head_stride, 0, 1)
    BLOCK_D: gl.constexpr = q.block_type.shape[3]
    buffers = gl.allocate_shared_memory(q.dtype, [CONSUMER_COUNT, 1, 1, BLOCK_Q, BLOCK_D], q.layout)
    keys = gl.allocate_shared_memory(q.dtype, [STAGES, 1, 1, BLOCK_K, BLOCK_D], k.layout)
    values = gl.allocate_shared_memory(q.dtype, [STAGES, 1, 1, BLOCK_K, BLOCK_D], v.layout)
    ring = keys, values, _allocate_barriers(STAGES, 1), _allocate_barriers(STAGES, CONSUMER_COUNT)
    common = out, q, needs_retry, buffers, _allocate_barriers(CONSUMER_COUNT, 1), ring, sizes, scale
    hopper.fence_async_shared()
    gl.warp_specialize(
        [
            (_run_consumer, (common, mask, strides, sparsity, 0)),
            (_run_consumer, (common, mask, strides, sparsity, 1)),
            (_run_producer, (k, v, sparsity, ring, sizes)),
        ],
        [4, 1],
        [240, 24],
    )


def _make_descriptor_layout() -> gl.NVMMASharedLayout:
    return gl.NVMMASharedLayout(128, 16, 4)


def launch_attention(
    out: Tensor, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, sparsity: tuple[Tensor, ...] | None = None
) -> Tensor:
    """Write attention to `out`, and return `needs_retry` of shape (B, heads, groups of BLOCK_Q queries).

    All four tensors are (B, tokens, heads, d) with TMA-compatible strides. mask: (B, heads, 1, keys), last stride 1.
    """
    batch_size, query_count, head_count, head_dim = q.shape
    block_d = get_padded_head_dim(head_dim)
    tiles_per_head = ceil_divide(query_count, CONSUMER_COUNT.value * BLOCK_Q.value)
    program_count = tile_count = batch_size * head_count * tiles_per_head
    needs_retry = q.new_empty((batch_size, head_count, tiles_per_head * CONSUMER_COUNT.value), dtype=torch.int32)

    def make_descriptors(tensors: tuple[Tensor, ...], row_count: int) -> list[TensorDescriptor]:
        block_shape, dims = (1, 1, row_count, block_d), (0, 2, 1, 3)
        return [make_descriptor(TensorDescriptor, x, block_shape, dims, _make_descriptor_layout) for x in tensors]

    key_block_size = SPARSE_BLOCK_K if sparsity else BLOCK_K
    descriptors = make_descriptors((out, q), BLOCK_Q.value) + make_descriptors((k, v), key_block_size.value)
    sparse_arguments: list[Tensor | TensorDescriptor | None] = [None] * 5
    if sparsity:
        sparse_arguments = [*sparsity[:2], *make_descriptors(sparsity[2:4], BLOCK_K.value), sparsity[4]]
    if sparsity is None:  # sparse tiles differ in length, so the hardware schedules them one by one
        program_count = min(tile_count, get_sm_count(q.device))
    mask_strides = (0, 0) if mask is None else mask.stride()[:2]
    sizes, scale = (tiles_per_head, head_count, tile_count, k.shape[1]), LOG2_E.value * head_dim**-0.5
    arguments = *descriptors, mask, *sparse_arguments, needs_retry, *mask_strides, *sizes, scale
    options = {"num_warps": 4, "maxnreg": 168}
    launch_kernel(_attention_hopper, (program_count,), q.device, *arguments, STAGE_COUNTS[block_d], **options)
    return needs_retry
