"""Distributes the passes of one step over the ranks of a `BranchProcessGroup`.

Rank 0 runs cond, rank 1 runs uncond, and the other ranks run the sub-networks. If there is no other rank, each
sub-network is split: rank 0 runs its first half before it completes cond, and rank 1 runs its second half after uncond.
"""

from collections.abc import Container

import torch
from torch import Tensor

from s2fast.options import Mask, StepMasks
from s2fast.parallel.ranks import BranchProcessGroup
from s2fast.runtime.accounting import RunRecorder
from s2fast.runtime.plan import BlockRange, PrefixCache
from s2fast.runtime.transformer import TransformerHandle
from s2fast.utils.call_args import CallArgs, get_latents


class RankWorker:
    """Runs this rank's part of one step, and counts its blocks in `recorder`.

    `can_resume` is whether a pass may start from a cached block output.
    """

    def __init__(
        self,
        group: BranchProcessGroup,
        transformer: TransformerHandle,
        cond_args: CallArgs,
        can_resume: bool,
        recorder: RunRecorder,
    ) -> None:
        self.group, self.transformer, self.cond_args, self.can_resume = group, transformer, cond_args, can_resume
        self.prefix, self.depth, self.recorder = PrefixCache(transformer), len(transformer.blocks), recorder

    def make_placeholder(self) -> Tensor:
        """Return NaN in the prediction's shape. Block 0 runs, because context parallelism splits the tokens there."""
        return torch.full_like(self._run_on_cond(BlockRange(stop=1) if self.can_resume else BlockRange()), torch.nan)

    def run_step(self, uncond_args: CallArgs | None, masks: StepMasks, placeholder: Tensor) -> list[Tensor]:
        """Return, on every rank: cond, then uncond if there are `uncond_args`, then each mask's prediction."""
        rank, branch_count = self.group.rank, 1 if uncond_args is None else 2
        spare_count = self.group.size - branch_count
        mask_ranks = [branch_count + index % spare_count if spare_count else 1 for index in range(len(masks))]
        is_split = bool(masks) and not spare_count and self.can_resume
        local_predictions: list[Tensor] = []
        if rank == 0:
            local_predictions.append(self._run_first_halves(masks) if is_split else self._run_on_cond(BlockRange()))
        elif rank == 1 and uncond_args is not None:
            self.recorder.add_block_evaluations(self.depth)
            local_predictions.append(PrefixCache(self.transformer).run_pass(uncond_args, BlockRange()))
        for mask, mask_rank in zip(masks, mask_ranks, strict=True):
            if mask_rank == rank:
                local_predictions.append(
                    self._run_second_half(mask) if is_split else self._run_on_cond(BlockRange(mask))
                )
        return [
            self.group.broadcast_tensor(
                local_predictions.pop(0) if source == rank else torch.empty_like(placeholder), source
            )
            for source in (*range(branch_count), *mask_ranks)
        ]

    def _run_first_halves(self, masks: StepMasks) -> Tensor:
        """Run the prefix, send each sub-network's midpoint to rank 1, then complete cond and return it."""
        prefix_length = max(mask[0] for mask in masks)
        if prefix_length:
            self._run_on_cond(BlockRange(stop=prefix_length), cache_indices={mask[0] - 1 for mask in masks})
        prefix_outputs = dict(self.prefix.cached_outputs)
        for mask in masks:
            if split_index := self._get_split_index(mask):
                self._run_on_cond(BlockRange(mask, mask[0], split_index), cache_indices={split_index - 1})
                self.group.send_output(self.prefix.cached_outputs[split_index - 1], rank=1)
                self.prefix.cached_outputs = dict(prefix_outputs)
        return self._run_on_cond(BlockRange(start=prefix_length))

    def _run_second_half(self, mask: Mask) -> Tensor:
        if split_index := self._get_split_index(mask):
            device = get_latents(self.cond_args).device
            self.prefix.cached_outputs[split_index - 1] = self.group.receive_output(rank=0, device=device)
        return self._run_on_cond(BlockRange(mask, split_index))

    def _get_split_index(self, mask: Mask) -> int:
        """Return the first block that rank 1 runs. It is never past the last block, whose output may lack a stream."""
        indices = [index for index in range(mask[0], self.depth) if index not in mask]
        return indices[len(indices) // 2] if indices else mask[0]

    def _run_on_cond(self, block_range: BlockRange, cache_indices: Container[int] = ()) -> Tensor:
        self.recorder.add_block_evaluations(block_range.count_blocks(self.depth))
        return self.prefix.run_pass(self.cond_args, block_range, cache_indices=cache_indices)
