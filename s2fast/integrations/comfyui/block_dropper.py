"""Runs the forward of a ComfyUI model with blocks dropped, resumed from the full pass's prefix where that is exact.

It intercepts the calls of the block modules, so other nodes' patches around a block apply to a dropped block too.
"""

from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from s2fast.blocks.types import Forward
from s2fast.errors import UnsupportedError
from s2fast.integrations.comfyui.block_discovery import PassthroughTable
from s2fast.options import Mask
from s2fast.runtime.plan import make_block_order_error
from s2fast.runtime.prefix_guard import PlaceholderTracer, PrefixReadError, get_argument_state
from s2fast.runtime.transformer import describe_output_mismatch
from s2fast.utils.call_args import CallArgs, copy_containers, get_leaves, map_leaves
from s2fast.utils.intercept import intercept_calls
from s2fast.utils.patching import patch_attribute
from s2fast.utils.traced_tensor import map_tensors

MODEL_NAME = "The model"  # in error messages
BLOCK_METHOD = "forward_gen"  # Wan Animate 2 calls this method of a block instead of the block

type BlockHandler = Callable[[int, nn.Module, Forward, CallArgs], Any]  # the first argument is the block's index


@dataclass(frozen=True)
class ModelForward:
    """One call of the model, on a batch that has an equal chunk for each conditioning.

    Attributes:
        uuids: The UUID of each of those conditionings.
        block_patch_count: The number of block patches of other nodes. Each may bypass its block.
    """

    function: Forward
    call_args: CallArgs
    blocks: Sequence[nn.Module]
    uuids: Sequence[Hashable] = ()
    block_patch_count: int = 0


class BlockDropper:
    """The state of one sampling run. For each evaluation, call `begin_evaluation`, `run_full`, then `run_subnetwork`.

    Args:
        allocation_scope: Returns the context in which a tensor that outlives its block must be allocated.

    Attributes:
        bypassed_blocks: The blocks that a mask contained, but that another node's patch did not call.
    """

    def __init__(self, allocation_scope: Callable[[], AbstractContextManager[object]] = nullcontext) -> None:
        self.bypassed_blocks: set[int] = set()
        self.has_dropped_blocks = False
        self._allocation_scope = allocation_scope
        self._passthroughs = PassthroughTable()
        self._can_resume = True
        self.begin_evaluation((), (), batch_size=0)

    def begin_evaluation(self, masks: Sequence[Mask], cond_uuids: Collection[Hashable], batch_size: int) -> None:
        """Discard the cached prefixes. `run_full` caches those of `masks` for the conditionings in `cond_uuids`."""
        self._prefix_ends = {mask[0] - 1 for mask in masks if self._can_resume}
        self._cond_uuids, self._batch_size = cond_uuids, batch_size
        # Block outputs by index and UUID, since ComfyUI may batch the conditionings differently in each pass. The value
        # is None for a conditioning that has run several times, as with tiles and context windows.
        self._cached_outputs: dict[tuple[int, Hashable], Any] = {}

    def run_full(self, forward: ModelForward) -> Any:
        previous_class: type | None = None
        previous_output = None

        def run_block(index: int, block: nn.Module, stock_call: Forward, call_args: CallArgs) -> Any:
            nonlocal previous_class, previous_output
            if type(block) is previous_class:
                self._passthroughs.add_links(previous_output, block, call_args)
            previous_output = None  # a patch may have replaced it, and it would then use memory during this block
            if self._passthroughs.has_block(index, block, call_args):
                output = stock_call(*call_args[0], **call_args[1])
            else:
                output = _run_stateless_block(index, stock_call, call_args, forward)
                self._passthroughs.add_block(index, block, call_args, output)
            if index in self._prefix_ends:
                self._cache_output(index, output, forward.uuids)
            previous_class, previous_output = type(block), output
            return output

        return _run_forward(forward, forward.call_args, run_block)[0]

    def run_subnetwork(self, mask: Mask, forward: ModelForward) -> Any:
        call_args = forward.call_args
        chunks = [self._cached_outputs.get((mask[0] - 1, uuid)) for uuid in forward.uuids]
        if self._can_resume and chunks and all(chunk is not None for chunk in chunks):
            call_args = copy_containers(call_args)  # a forward may consume a list, such as a ControlNet's residuals
            tracer = PlaceholderTracer()
            try:
                with tracer.guard_pass():
                    handler = partial(self._run_resumed_block, mask, chunks, tracer)
                    result = self._run_masked_forward(mask, forward, forward.call_args, handler)
                if not tracer.has_placeholder(result):
                    return result
            except PrefixReadError:
                pass
            self._can_resume = False  # a long skip or a patch reads the output of a block in the prefix
        return self._run_masked_forward(mask, forward, call_args, partial(self._run_masked_block, mask))

    def _run_masked_forward(self, mask: Mask, forward: ModelForward, call_args: CallArgs, handler: BlockHandler) -> Any:
        result, called_indices = _run_forward(forward, call_args, handler)
        self.bypassed_blocks.update(set(mask).difference(called_indices))
        return result

    def _run_masked_block(
        self, mask: Mask, index: int, block: nn.Module, stock_call: Forward, call_args: CallArgs
    ) -> Any:
        if index not in mask:
            return stock_call(*call_args[0], **call_args[1])
        if (output := self._passthroughs.get_passthrough(index, block, call_args)) is None:
            raise UnsupportedError(
                f"Block {index} ({type(block).__name__}) cannot be dropped, because its outputs do not match its "
                f"inputs one to one. Add {index} to protect."
            )
        self.has_dropped_blocks = True
        # ComfyUI adds residuals in place, and VACE and Z-Image's ControlNet read the first block's input again.
        return output if index else map_tensors(Tensor.clone, output)

    def _run_resumed_block(
        self,
        mask: Mask,
        cached_chunks: list[Any],
        tracer: PlaceholderTracer,
        index: int,
        block: nn.Module,
        stock_call: Forward,
        call_args: CallArgs,
    ) -> Any:
        if index >= mask[0]:
            if tracer.has_placeholder(call_args):
                raise PrefixReadError
            return self._run_masked_block(mask, index, block, stock_call, call_args)
        if (passthrough := self._passthroughs.get_passthrough(index, block, tracer.unwrap_values(call_args))) is None:
            raise PrefixReadError
        if index < mask[0] - 1:
            return tracer.wrap_output(passthrough)
        if any(describe_output_mismatch(chunk, cached_chunks[0]) for chunk in cached_chunks[1:]):
            raise PrefixReadError
        streams = zip(get_leaves(passthrough), *map(get_leaves, cached_chunks), strict=True)
        with self._allocation_scope():
            leaves = [x if x is None else torch.cat([chunk.to(x.device) for chunk in chunks]) for x, *chunks in streams]
        output = map_leaves(lambda _: leaves.pop(0), passthrough)
        if describe_output_mismatch(passthrough, output):  # the full pass's batch had more padding
            raise PrefixReadError
        return output

    def _cache_output(self, index: int, output: object, uuids: Sequence[Hashable]) -> None:
        batch_shape = (len(uuids) * self._batch_size,)
        is_batched = all(x is None or getattr(x, "shape", ())[:1] == batch_shape for x in get_leaves(output))

        def copy_chunk(chunk_index: int, x: Tensor | None) -> Tensor | None:
            return x if x is None else x.chunk(len(uuids))[chunk_index].clone()

        for chunk_index, uuid in enumerate(uuids):
            if (key := (index, uuid)) in self._cached_outputs or not is_batched:
                self._cached_outputs[key] = None
            elif uuid in self._cond_uuids:
                with self._allocation_scope():
                    self._cached_outputs[key] = map_leaves(partial(copy_chunk, chunk_index), output)


def _run_forward(forward: ModelForward, call_args: CallArgs, handler: BlockHandler) -> tuple[Any, list[int]]:
    """Return the model's output, with `handler` in place of each block, and the indices of the blocks that it calls."""
    block_indices = {block: index for index, block in enumerate(forward.blocks)}
    called_indices: list[int] = []

    def run_block(block: nn.Module, stock_call: Forward, block_args: CallArgs) -> Any:
        called_indices.append(index := block_indices[block])
        return handler(index, block, stock_call, block_args)

    def wrap_method(block: nn.Module, _: object) -> Forward:
        method = getattr(block, BLOCK_METHOD)
        return lambda *args, **kwargs: run_block(block, method, (args, kwargs))

    method_owners = [block for block in block_indices if hasattr(type(block), BLOCK_METHOD)]
    with intercept_calls(block_indices, run_block), patch_attribute(method_owners, BLOCK_METHOD, wrap_method):
        result = forward.function(*call_args[0], **call_args[1])
    # A wrapper may run the model several times, and a patch may call its block several times.
    unique_indices = list(dict.fromkeys(called_indices))
    if (
        len(unique_indices) < max(len(forward.blocks) - forward.block_patch_count, 1)
        or unique_indices != sorted(unique_indices)
        or (not forward.block_patch_count and called_indices != unique_indices * called_indices.count(0))
    ):
        raise make_block_order_error(MODEL_NAME)
    return result, unique_indices


def _run_stateless_block(index: int, stock_call: Forward, call_args: CallArgs, forward: ModelForward) -> Any:
    """Return the block's output. Raise if it writes to a cache that outlives the forward, as sub-networks would too."""
    # The model's arguments themselves, such as `transformer_options`, are new in each forward.
    model_arguments = *forward.call_args[0], *forward.call_args[1].values()
    shared_ids = {id(x) for argument in model_arguments for x in _walk_items(argument)}
    values = *call_args[0], *call_args[1].values()
    arguments = [x for x in values if id(x) in shared_ids and not isinstance(x, Tensor)]
    previous_state = get_argument_state(arguments)
    output = stock_call(*call_args[0], **call_args[1])
    if get_argument_state(arguments) != previous_state:
        raise UnsupportedError(
            f"Block {index} writes to a cache among its arguments, as in autoregressive video models, so the model "
            "cannot run twice in one step. Remove the S² node."
        )
    return output


def _walk_items(value: object) -> Iterator[object]:
    """Yield the items of a tuple, list or dict, at all depths."""
    for item in value.values() if isinstance(value, dict) else value if isinstance(value, tuple | list) else ():
        yield item
        yield from _walk_items(item)
