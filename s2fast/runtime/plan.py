"""Runs the passes of one transformer call: the full pass, then each sub-network from the end of its prefix."""

import sys
from collections.abc import Container
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from s2fast.blocks.types import Forward
from s2fast.errors import UnsupportedError
from s2fast.layers.sparse_attention import TokenOrderCache
from s2fast.ops.op import needs_dispatcher
from s2fast.options import Mask
from s2fast.runtime.accounting import RunRecorder
from s2fast.runtime.prefix_guard import PlaceholderTracer, PrefixReadError, get_argument_state
from s2fast.runtime.transformer import TransformerHandle, describe_output_mismatch
from s2fast.utils.call_args import FULL_BATCH, BatchChunk, CallArgs, copy_containers, get_leaves
from s2fast.utils.intercept import intercept_calls, override_forwards
from s2fast.utils.module_inspection import force_eager, is_context_parallel, run_group_offload_hooks

PREFIX_READ_NOTE = "The prefix is not shared: the model reads it again, through long skips or shared state."
PREFIX_SHAPE_NOTE = "The prefix is not shared at some steps: its shape depends on the other branches."


@dataclass(frozen=True)
class BlockRange:
    """The blocks that a pass runs: those in `range(start, stop)` that are not in `mask`."""

    mask: Mask = ()
    start: int = 0
    stop: int = sys.maxsize

    def __contains__(self, index: int) -> bool:
        return self.start <= index < self.stop and index not in self.mask

    def count_blocks(self, depth: int) -> int:
        indices = range(self.start, min(self.stop, depth))
        return len(indices) - sum(map(indices.__contains__, set(self.mask)))


@dataclass(frozen=True)
class ExecutionPlan:
    """The passes of one transformer call. It is also the key of their CUDA graph.

    Attributes:
        masks: The dropped blocks of each sub-network.
        cond_chunk: The conditional chunk of the batch.
        reuses_prefix: Whether a sub-network resumes from the full pass's output before its first dropped block.
        uses_cond_chunk_only: Whether sub-networks run on `cond_chunk` instead of the whole batch.
        is_sparse: Distinguishes the graph of a step with sparse attention from that of a dense step.
    """

    masks: tuple[Mask, ...] = ()
    cond_chunk: BatchChunk = FULL_BATCH
    reuses_prefix: bool = True
    uses_cond_chunk_only: bool = True
    is_sparse: bool = False

    @property
    def block_ranges(self) -> list[BlockRange]:
        """The blocks that each sub-network runs."""
        return [BlockRange(mask, mask[0] if self.reuses_prefix else 0) for mask in self.masks]

    @property
    def subnetwork_chunk(self) -> BatchChunk:
        return self.cond_chunk if self.uses_cond_chunk_only else FULL_BATCH

    @property
    def subnetwork_chunk_count(self) -> int:
        return 1 if self.uses_cond_chunk_only else self.cond_chunk.chunk_count

    def count_full_evaluations(self, depth: int) -> int:
        """Return the block evaluations of the full pass. Each chunk of the batch counts separately."""
        return depth * self.cond_chunk.chunk_count

    def count_subnetwork_evaluations(self, depth: int) -> int:
        return self.subnetwork_chunk_count * sum(block_range.count_blocks(depth) for block_range in self.block_ranges)


def execute_plan(
    transformer: TransformerHandle, plan: ExecutionPlan, call_args: CallArgs, recorder: RunRecorder | None = None
) -> list[Tensor]:
    """Return the full pass's prediction, then each mask's prediction for the conditional chunk of the batch.

    `recorder` gets the block evaluations beyond those of `plan`.
    """
    with override_forwards(transformer.forward_overrides):
        if not plan.masks:
            return [run_forward(transformer, call_args)]
        prefix = PrefixCache(transformer)
        return [prefix.run_full_pass(plan, call_args), *prefix.run_subnetworks(plan, recorder)]


class PrefixShapeError(Exception):
    """A cached output has another shape than the resumed pass needs, as when the whole batch had more padding."""


class BlockOrderError(UnsupportedError):
    """A forward has skipped or repeated a block."""


class PrefixCache:
    """Runs passes on one conditional input, and caches what they have in common.

    Attributes:
        subnetwork_args: The full pass's arguments, sliced to the sub-networks' chunk of the batch.
        cached_outputs: Block outputs by block index. A pass that starts at block `i` reads entry `i - 1`.
        side_outputs: The contribution of each side block, which is the same in all passes.
        token_orders: The full pass's token orders for sparse attention.
        executed_count: The number of blocks that have run.
        max_start: The first block that has modified its arguments. A pass that skips it would lack that side effect.
    """

    def __init__(self, transformer: TransformerHandle) -> None:
        self.transformer = transformer
        self.subnetwork_args: CallArgs = (), {}
        self.cached_outputs: dict[int, Any] = {}
        self.side_outputs: dict[nn.Module, Tensor] = {}
        self.token_orders = TokenOrderCache((), None)
        self.executed_count, self.max_start = 0, sys.maxsize

    def run_full_pass(self, plan: ExecutionPlan, call_args: CallArgs, allow_skipped_blocks: bool = False) -> Tensor:
        """Return the full network's prediction, and cache the outputs from which the plan's sub-networks resume."""
        transformer, chunk = self.transformer, plan.subnetwork_chunk
        self.subnetwork_args = transformer.spec.copy_args(chunk.slice_args(call_args))
        starts = {block_range.start for block_range in plan.block_ranges}
        self.token_orders = TokenOrderCache(transformer.blocks[min(starts, default=sys.maxsize) :], chunk.slice_tensor)
        prediction = self.run_pass(
            call_args,
            BlockRange(),
            cache_indices={start - 1 for start in starts},
            cache_chunk=chunk,
            allow_skipped_blocks=allow_skipped_blocks,
        )
        self.token_orders.select_rows = None
        return prediction

    def run_subnetworks(self, plan: ExecutionPlan, recorder: RunRecorder | None = None) -> list[Tensor]:
        """Return each mask's prediction for the conditional chunk. Call `run_full_pass` first.

        A pass that cannot resume runs again from block 0, and `recorder` gets the extra block evaluations.
        """
        block_ranges, subs = plan.block_ranges, []
        copy_args = partial(self.transformer.spec.copy_args, self.subnetwork_args)
        for index, block_range in enumerate(block_ranges):
            is_last_use = all(later.start != block_range.start for later in block_ranges[index + 1 :])
            planned_count = self.executed_count + block_range.count_blocks(len(self.transformer.blocks))
            try:
                subs.append(self.run_pass(copy_args(), block_range, is_last_use=is_last_use))
            except (PrefixShapeError, PrefixReadError) as error:
                note = PREFIX_READ_NOTE if isinstance(error, PrefixReadError) else PREFIX_SHAPE_NOTE
            else:
                continue
            subs.append(self.run_pass(copy_args(), BlockRange(block_range.mask)))
            if recorder is not None:
                recorder.add_block_evaluations(plan.subnetwork_chunk_count * (self.executed_count - planned_count))
                recorder.record.add_note(note)
        return subs if plan.uses_cond_chunk_only else list(map(plan.cond_chunk.slice_tensor, subs))

    def run_pass(
        self,
        call_args: CallArgs,
        block_range: BlockRange,
        *,
        cache_indices: Container[int] = (),
        cache_chunk: BatchChunk = FULL_BATCH,
        is_last_use: bool = False,
        poison_prefix: bool = False,
        allow_skipped_blocks: bool = False,
    ) -> Tensor:
        """Return the prediction of the model's own forward, in which only the blocks in `block_range` run.

        The block before the range returns its cached output. Other blocks outside it return their passthrough.

        Args:
            cache_indices: The blocks whose outputs are cached.
            cache_chunk: The chunk of the batch that is cached.
            is_last_use: Whether no later pass needs the cached output, which is then consumed instead of cloned.
            poison_prefix: Whether the earlier blocks of the prefix return NaN, to show if the model reads them.
            allow_skipped_blocks: Whether a step cache may leave blocks uncalled.

        Raises:
            PrefixShapeError, PrefixReadError: The pass cannot resume at `block_range.start`.
        """
        transformer, spec, resume_index = self.transformer, self.transformer.spec, block_range.start - 1
        pending_blocks = list(enumerate(transformer.blocks))[::-1]
        checks_shapes = not (spec.is_registered or spec.is_custom_model or is_context_parallel(transformer.blocks[0]))
        if 0 in block_range.mask and is_context_parallel(transformer.blocks[0]):
            raise UnsupportedError(
                f"Mask {block_range.mask} drops block 0, where context parallelism splits the tokens. "
                "Protect that block."
            )
        if block_range.start > self.max_start:
            raise PrefixReadError
        tracer = PlaceholderTracer() if transformer.has_custom_code and block_range.start else None
        guarded_indices = range(len(transformer.blocks)) if transformer.has_custom_code and cache_indices else ()
        last_index = max(filter(cache_indices.__contains__, guarded_indices), default=-1)

        def run_block(block: nn.Module, stock_call: Forward, block_args: CallArgs) -> Any:
            while allow_skipped_blocks and pending_blocks and pending_blocks[-1][1] is not block:
                pending_blocks.pop()
            if not pending_blocks or pending_blocks[-1][1] is not block:
                raise make_block_order_error(transformer.name)
            index = pending_blocks.pop()[0]
            if tracer and index <= resume_index:
                block_args = tracer.unwrap_values(block_args)
            elif tracer and tracer.has_placeholder(block_args):
                raise PrefixReadError
            passthrough, (args, kwargs) = spec.get_passthrough(index), block_args
            if index in block_range or (passthrough is None and index != resume_index):
                self.executed_count += index in block_range
                if index <= last_index:
                    output = self._run_prefix_block(index, stock_call, block_args)
                else:
                    output = stock_call(*args, **kwargs)
            else:
                run_group_offload_hooks(block)
                output = passthrough and passthrough(*args, **kwargs)
                if index == resume_index:
                    if checks_shapes and passthrough and describe_output_mismatch(output, self.cached_outputs[index]):
                        raise PrefixShapeError
                    if is_last_use:
                        return self.cached_outputs.pop(index)
                    return tree_map_only(Tensor, Tensor.clone, self.cached_outputs[index])
                if poison_prefix and index < resume_index:
                    output = tree_map_only(Tensor, lambda x: torch.full_like(x, torch.nan), output)
            if index in cache_indices:
                # A view would keep the unconditional chunk alive, and would see later in-place edits.
                self.cached_outputs[index] = tree_map_only(
                    Tensor, lambda x: cache_chunk.slice_tensor(x).clone(), output
                )
            return tracer.wrap_output(output) if tracer and index < resume_index else output

        def run_side_block(block: nn.Module, stock_call: Forward, block_args: CallArgs) -> Any:
            if block in self.side_outputs:
                run_group_offload_hooks(block)
                return self.side_outputs[block], None
            output = stock_call(*block_args[0], **block_args[1])
            self.side_outputs[block] = cache_chunk.slice_tensor(output[0])
            return output

        def skip_prefix_only_block(block: nn.Module, stock_call: Forward, block_args: CallArgs) -> Any:
            run_group_offload_hooks(block)
            output = transformer.prefix_only_blocks[block](*block_args[0], **block_args[1])
            return tracer.wrap_output(output) if tracer else output

        def run_other_block(block: nn.Module, stock_call: Forward, block_args: CallArgs) -> Any:
            """s2fast's kernels take no traced tensors."""
            if not (tracer and tracer.has_placeholder(block_args)):
                return stock_call(*block_args[0], **block_args[1])
            args, kwargs = tracer.unwrap_values(block_args)
            return tracer.wrap_output(stock_call(*args, **kwargs))

        with (
            tracer.guard_pass() if tracer else nullcontext(),
            intercept_calls(transformer.other_blocks, run_other_block) if tracer else nullcontext(),
            intercept_calls(transformer.blocks, run_block),
            intercept_calls(transformer.side_blocks, run_side_block),
            intercept_calls(transformer.prefix_only_blocks if block_range.start else (), skip_prefix_only_block),
        ):
            label = "sub-network" if block_range.mask else "full network"
            prediction = run_forward(transformer, call_args, label, self.token_orders)
        if pending_blocks and not allow_skipped_blocks:
            raise make_block_order_error(transformer.name)
        if tracer and tracer.has_placeholder(prediction):
            raise PrefixReadError
        return prediction

    def _run_prefix_block(self, index: int, stock_call: Forward, block_args: CallArgs) -> Any:
        """Return the block's output, and update `max_start` if it has modified its arguments."""
        arguments = *block_args[0], *block_args[1].values()
        previous_states = list(map(get_argument_state, arguments))
        output = stock_call(*block_args[0], **block_args[1])
        for argument, previous_state in zip(arguments, previous_states, strict=True):
            # A block may update its stream in place, and return it.
            if get_argument_state(argument) != previous_state and not any(x is argument for x in get_leaves(output)):
                self.max_start = min(self.max_start, index)
        return output


def run_forward(
    transformer: TransformerHandle,
    call_args: CallArgs,
    label: str = "full network",
    token_orders: TokenOrderCache | None = None,
) -> Tensor:
    """Call the model with its hooks but past s2fast's interceptor, and return its output packed into one tensor."""
    model, spec, sparse = transformer.model, transformer.spec, transformer.sparse_attention
    attention = sparse.track_pass(model, call_args, transformer.other_blocks, token_orders) if sparse else nullcontext()
    # An unregistered forward may modify the lists and dicts among its arguments, which the packer reads.
    original_args = call_args if spec.is_registered else copy_containers(call_args)
    with profile_range(label), attention, force_eager() if transformer.is_compiled else nullcontext():
        return spec.output_packer.pack_output(model._call_impl(*call_args[0], **call_args[1]), original_args)


def profile_range(label: str) -> AbstractContextManager[object]:
    """Return a context that a running profiler shows as "s2fast: {label}"."""
    return torch.profiler.record_function(f"s2fast: {label}") if needs_dispatcher() else nullcontext()


def fork_device_rng(device: torch.device) -> AbstractContextManager[None]:
    """Return a context that restores the global generators of the CPU and of `device` on exit."""
    return torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type)


def get_rng_states(device: torch.device) -> list[Tensor]:
    """Return the state of the CPU's global generator, then that of `device` if it is another device."""
    device_states = [] if device.type == "cpu" else [torch.get_device_module(device).get_rng_state(device)]
    return [torch.get_rng_state(), *device_states]


def set_rng_states(device: torch.device, states: list[Tensor]) -> None:
    """Restore the result of `get_rng_states(device)`."""
    torch.set_rng_state(states[0])
    if device.type != "cpu":
        torch.get_device_module(device).set_rng_state(states[1], device)


def make_block_order_error(model_name: str) -> BlockOrderError:
    return BlockOrderError(
        f"{model_name} did not call each of its blocks once and in order, so blocks cannot be dropped. "
        "Remove the step cache or the patch that changes its forward."
    )
