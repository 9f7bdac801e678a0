"""Builds the pool of masks for a model, and draws each step's masks from it.

A *partition* repeats one random permutation of the droppable blocks until it divides evenly into groups. Each group
holds the masks of one step. Any range of consecutive groups therefore drops all blocks equally often, to within one.
"""

import math
import random
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import accumulate, batched, cycle, islice, pairwise

from s2fast.errors import OptionError, UnsupportedError
from s2fast.options import Mask, Options, StepMasks
from s2fast.runtime.transformer import TransformerHandle


@dataclass(frozen=True)
class MaskPool:
    """The masks that the steps of a call can use.

    Attributes:
        candidate_count: The length of a permutation: the droppable blocks, or the masks of an explicit `pool`.
        group_size: The number of those candidates that one step uses.
    """

    partitions: tuple[tuple[StepMasks, ...], ...]
    candidate_count: int
    group_size: int

    @property
    def unique_step_masks(self) -> tuple[StepMasks, ...]:
        return tuple(dict.fromkeys(group for partition in self.partitions for group in partition))

    def draw_masks(self, seed: int) -> Iterator[StepMasks]:
        """Yield the masks of each guided step, without end. In every prefix, candidates' counts differ by at most 1."""
        rng = random.Random(seed)
        while True:
            for partition in _shuffle_items(self.partitions, rng):
                offset = int(rng.random() * len(partition))
                # Groups within one cycle of the permutation can be reordered. A group that spans two cycles keeps its
                # position.
                for index in sorted(_shuffle_items(range(len(partition)), rng), key=self._get_cycle_range):
                    yield partition[(offset + index) % len(partition)]

    def _get_cycle_range(self, group_index: int) -> tuple[int, int]:
        """Return the cycles of the permutation that contain the group's first and last candidates."""
        start = group_index * self.group_size
        return start // self.candidate_count, (start + self.group_size - 1) // self.candidate_count


def get_mask_pool(transformer: TransformerHandle, options: Options) -> MaskPool:
    """Return the pool for `transformer`. Blocks without a known passthrough are protected too."""
    undroppable_blocks = transformer.spec.undroppable_blocks
    is_all_undroppable = len(undroppable_blocks) == len(transformer.blocks)
    explicit_masks = () if isinstance(options.pool, int) else options.pool
    if is_all_undroppable or any(block in undroppable_blocks for mask in explicit_masks for block in mask):
        blocks = "the blocks" if is_all_undroppable else f"blocks {list(undroppable_blocks)}"
        raise UnsupportedError(
            f"In {transformer.name}, {blocks} do not add to their inputs, so the output of a dropped block is unknown. "
            "Define it with s2fast.Description(passthrough=...), or drop other blocks."
        )
    return build_mask_pool(transformer.block_list_lengths, options, undroppable_blocks)


def build_mask_pool(block_list_lengths: Sequence[int], options: Options, undroppable_blocks: Mask = ()) -> MaskPool:
    """Return the pool, or raise `OptionError`. It does not depend on `s2_seed`, so all seeds share CUDA graphs."""
    block_count = sum(block_list_lengths)
    protected_blocks = get_boundary_blocks(block_list_lengths) if options.protect is None else options.protect
    _validate_block_indices("protect", protected_blocks, block_count)
    first_block = int(options.drop_from * block_count)
    if not isinstance(options.pool, int):
        for mask in options.pool:
            _validate_explicit_mask(mask, block_count, protected_blocks, first_block)
        return _build_explicit_pool(options.pool, options.masks_per_step)

    excluded_blocks = {*protected_blocks, *undroppable_blocks}
    droppable_blocks = tuple(block for block in range(first_block, block_count) if block not in excluded_blocks)
    mask_size = get_mask_size(options.drop_ratio, block_count)
    if mask_size > len(droppable_blocks):
        raise OptionError(
            f"The model is too shallow for drop_ratio={options.drop_ratio}: a mask needs {mask_size} of its "
            f"{block_count} blocks, and {len(droppable_blocks)} are droppable. Lower drop_ratio or drop_from, "
            "protect fewer blocks, use a deeper model, or pass s2_scale=0."
        )
    return _generate_pool(droppable_blocks, mask_size, options.masks_per_step, options.pool)


def get_mask_size(drop_ratio: float, block_count: int) -> int:
    return max(1, round(drop_ratio * block_count))


def get_boundary_blocks(block_list_lengths: Sequence[int]) -> Mask:
    """Return the indices of the first and the last block of each list, which are protected by default."""
    bounds = pairwise([0, *accumulate(block_list_lengths)])
    return tuple(block for start, stop in bounds if stop > start for block in (start, stop - 1))


@lru_cache(maxsize=64)
def _generate_pool(droppable_blocks: Mask, mask_size: int, masks_per_step: int, min_mask_count: int) -> MaskPool:
    rng = random.Random(0)
    group_size = mask_size * masks_per_step
    partitions: list[tuple[StepMasks, ...]] = []
    while sum(map(len, partitions)) * masks_per_step < min_mask_count:
        groups = _partition_cyclically(_shuffle_items(droppable_blocks, rng), group_size)
        partitions.append(tuple(_split_into_masks(group, mask_size) for group in groups))
    return MaskPool(tuple(partitions), len(droppable_blocks), group_size)


def _build_explicit_pool(masks: tuple[Mask, ...], masks_per_step: int) -> MaskPool:
    if masks_per_step > len(masks):
        raise OptionError(
            f"masks_per_step={masks_per_step}, but pool has only {len(masks)}. Lower masks_per_step, or add masks to "
            "pool."
        )
    return MaskPool((_partition_cyclically(masks, masks_per_step),), len(masks), masks_per_step)


def _split_into_masks(blocks: Sequence[int], mask_size: int) -> StepMasks:
    return tuple(tuple(sorted(mask)) for mask in batched(blocks, mask_size))


def _partition_cyclically[T](items: Sequence[T], group_size: int) -> tuple[tuple[T, ...], ...]:
    """Return consecutive groups from the fewest repetitions of `items` that leave no remainder."""
    return tuple(batched(islice(cycle(items), math.lcm(len(items), group_size)), group_size))


def _shuffle_items[T](items: Iterable[T], rng: random.Random) -> list[T]:
    # Python guarantees the same sequence in every version for `random()`, but not for `shuffle`.
    return sorted(items, key=lambda _: rng.random())


def _validate_explicit_mask(mask: Mask, block_count: int, protected_blocks: Mask, first_block: int) -> None:
    _validate_block_indices("pool", mask, block_count)
    if overlap := sorted(set(mask) & set(protected_blocks)):
        raise OptionError(
            f"The mask {mask} in pool drops protected block {overlap[0]}. Change the mask, or pass protect=()."
        )
    if mask[0] < first_block:
        raise OptionError(
            f"The mask {mask} in pool drops block {mask[0]}, but drop_from excludes the blocks before {first_block}. "
            "Change the mask, or pass drop_from=0."
        )


def _validate_block_indices(option_name: str, indices: Mask, block_count: int) -> None:
    if indices and max(indices) >= block_count:
        raise OptionError(
            f"{option_name} contains block {max(indices)}, but the model has {block_count} blocks. Use indices from 0 "
            f"to {block_count - 1}."
        )
