"""Finds a model's blocks in one reduced-depth pass, in which only the first block of each structure runs.

The *trunk* is the blocks that masks can drop. It consists of the list of residual blocks with the most parameters, the
lists that run after it, and the earlier lists whose blocks return two streams. Refiners, which return one stream, and
adapters between the blocks are not part of it.
"""

from collections.abc import Hashable, Iterable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from s2fast.blocks.types import Forward
from s2fast.runtime.discovery.passthrough import infer_passthrough
from s2fast.runtime.outputs import has_extra_outputs
from s2fast.runtime.transformer import Passthrough, TransformerHandle, TransformerSpec, describe_output_mismatch
from s2fast.utils.call_args import CallArgs, deepcopy_args, get_control_flow_key, get_leaves, map_leaves
from s2fast.utils.intercept import intercept_calls
from s2fast.utils.module_inspection import (
    force_eager,
    get_attention_processor,
    is_compiled,
    is_context_parallel,
    unwrap_model,
)
from s2fast.utils.traced_tensor import TracedOp, TracedTensor, get_traced_value, map_tensors


class BlockLocation(NamedTuple):
    list_path: str
    block_index: int


def find_block_lists(model: nn.Module) -> tuple[str, ...]:
    """Return the paths of the outermost module lists in which every member has submodules."""

    def search_children(module: nn.Module, prefix: str) -> Iterator[str]:
        for name, child in module.named_children():
            members = child._modules.values() if isinstance(child, nn.ModuleList | nn.Sequential) else ()
            if members and all(member is not None and member._modules for member in members):
                yield prefix + name
            else:
                yield from search_children(child, f"{prefix}{name}.")

    return tuple(search_children(unwrap_model(model), ""))


def trace_transformer_spec(
    transformer: TransformerHandle, call_args: CallArgs, keep_block_lists: bool
) -> TransformerSpec:
    """Return `transformer.spec`, completed by a traced pass on a copy of `call_args`.

    The trunk is selected from the spec's `block_lists`. With `keep_block_lists`, it is all of them.
    """
    tracer, tensor_copies = _BlockTracer(transformer), list[Tensor]()

    def copy_tensor(x: Tensor) -> Tensor:
        with torch.inference_mode(False):  # an inference tensor has no version counter
            tensor_copies.append(x.detach().clone())
        return tensor_copies[-1]

    args, kwargs = call_args = deepcopy_args(call_args, copy_tensor)
    original_leaf_ids = list(map(id, get_leaves(call_args)))
    try:
        with (
            torch.no_grad(),
            intercept_calls(tracer.locations, tracer.trace_block),
            force_eager() if any(map(is_compiled, transformer.model.modules())) else nullcontext(),
        ):
            output = transformer.model._call_impl(*args, **kwargs)
    finally:
        tracer.is_open = False

    candidate_lists = transformer.spec.block_lists
    trunk_lists = candidate_lists if keep_block_lists else tracer.select_trunk_lists() or candidate_lists
    trunk = [BlockLocation(path, index) for path in trunk_lists for index in range(len(tracer.block_lists[path]))]
    writes_inputs = any(x._version for x in tensor_copies)
    modifies_args = writes_inputs or original_leaf_ids != list(map(id, get_leaves(call_args)))
    return replace(
        transformer.spec,
        block_lists=trunk_lists,
        other_block_lists=tuple(path for path in tracer.get_residual_lists() if path not in trunk_lists),
        passthroughs=tuple(map(tracer.passthroughs.get, trunk)),
        prefix_only_blocks=tracer.find_prefix_only_blocks(trunk, output),
        repeated_blocks=tuple(index for index, location in enumerate(trunk[:-1]) if location in tracer.skipped_blocks),
        is_chain=tracer.is_chain(trunk, output),
        writes_inputs=writes_inputs,
        eager_reason="the transformer fills a cache" if modifies_args or has_extra_outputs(output) else None,
    )


class _BlockTracer:
    """Records the data flow between blocks. A traced tensor's metadata is the blocks from whose outputs it derives.

    Attributes:
        passthroughs_by_structure: The passthrough of the first block that has one, for each structure key.
        stream_counts: For each list, the number of tensors that its first block returns.
        skipped_blocks: The blocks that returned their passthrough instead of running.
        source_blocks: For each block, the blocks from whose outputs its arguments derive directly.
        escaped_blocks: The blocks whose outputs were written into an untraced tensor, which anything may read.
    """

    is_open = True

    def __init__(self, transformer: TransformerHandle) -> None:
        self.model, self.described_passthrough = transformer.model, transformer.spec.passthrough
        self.allows_reduced_depth = transformer.allows_reduced_depth
        self.block_lists = {
            path: list(self.model.get_submodule(path).children()) for path in transformer.spec.block_lists
        }
        self.locations = {
            block: BlockLocation(path, index)
            for path, blocks in self.block_lists.items()
            for index, block in enumerate(blocks)
        }
        self.call_order: list[BlockLocation] = []
        self.passthroughs: dict[BlockLocation, Passthrough | None] = {}
        self.passthroughs_by_structure: dict[Hashable, Passthrough | None] = {}
        self.stream_counts: dict[str, int] = {}
        self.skipped_blocks: set[BlockLocation] = set()
        self.source_blocks: dict[BlockLocation, frozenset[BlockLocation]] = {}
        self.escaped_blocks: set[BlockLocation] = set()

    def trace_block(self, block: nn.Module, stock_call: Forward, call_args: CallArgs) -> Any:
        self.call_order.append(location := self.locations[block])
        self.source_blocks[location] = _get_source_blocks(get_leaves(call_args))
        args, kwargs = call_args = map_leaves(get_traced_value, call_args)
        key = location.list_path, get_control_flow_key(call_args), _get_structure_key(block)
        # An earlier block with this structure may lack a passthrough only because of a hook or a patch.
        if (passthrough := self.passthroughs_by_structure.get(key)) is None:
            output, self.passthroughs_by_structure[key] = self._find_passthrough(stock_call, call_args)
        elif self.allows_reduced_depth:
            output = passthrough(*args, **kwargs)
            self.skipped_blocks.add(location)
        else:
            output = stock_call(*args, **kwargs)
        self.passthroughs[location] = self.passthroughs_by_structure[key]
        self.stream_counts.setdefault(location.list_path, sum(isinstance(x, Tensor) for x in get_leaves(output)))
        return map_tensors(lambda x: TracedTensor.wrap_tensor(x, self, frozenset([location])), output)

    def record_op(self, op: TracedOp) -> Any:
        output, sources = op.run_with(get_traced_value), _get_source_blocks(op.operands)
        if isinstance(target := op.target, TracedTensor):
            target.metadata = sources
        elif target is not None:
            self.escaped_blocks |= sources
        if not op.reads_values:
            return output
        return map_tensors(lambda x: TracedTensor.wrap_tensor(x, self, sources), output)

    def get_residual_lists(self) -> list[str]:
        """Return the lists in which some block has a passthrough, in execution order."""
        return list(dict.fromkeys(location.list_path for location in self.call_order if self.passthroughs[location]))

    def select_trunk_lists(self) -> tuple[str, ...]:
        if not (paths := self.get_residual_lists()):
            return ()
        called_paths = [location.list_path for location in self.call_order]
        main_path = max(paths, key=self._count_parameters)
        start, stop = called_paths.index(main_path), len(called_paths) - called_paths[::-1].index(main_path)

        def is_trunk_extension(path: str) -> bool:
            is_interleaved, runs_later = path in called_paths[start:stop], path in called_paths[stop:]
            calls_each_block_once = called_paths.count(path) == len(self.block_lists[path])
            return not is_interleaved and calls_each_block_once and (runs_later or self.stream_counts[path] > 1)

        return tuple(path for path in paths if path == main_path or is_trunk_extension(path))

    def is_chain(self, trunk: Sequence[BlockLocation], output: object) -> bool:
        """Return whether only the next block reads a block's output, so that a pass can resume from that output."""
        if len(set(self.call_order)) < len(self.call_order) or not self.escaped_blocks.isdisjoint(trunk[:-1]):
            return False
        pairs = zip(trunk, self._get_successor_dependencies(trunk, output), strict=False)
        return all(dependencies & set(trunk) <= {location} for location, dependencies in pairs)

    def find_prefix_only_blocks(
        self, trunk: Sequence[BlockLocation], output: object
    ) -> tuple[tuple[str, Passthrough], ...]:
        """Return the path and passthrough of each block outside the trunk that only the trunk's first block needs."""
        needed_blocks = self._find_dependencies(self.escaped_blocks, trunk)
        needed_blocks.update(trunk, *self._get_successor_dependencies(trunk, output))
        block_names = {path: list(self.model.get_submodule(path)._modules) for path in self.block_lists}
        return tuple(
            (f"{location.list_path}.{block_names[location.list_path][location.block_index]}", passthrough)
            for location in self.call_order
            if location not in needed_blocks and (passthrough := self.passthroughs[location])
        )

    def _find_passthrough(self, stock_call: Forward, call_args: CallArgs) -> tuple[Any, Passthrough | None]:
        """Run a block. Return its output, and its passthrough: the described one if it matches, or the inferred one."""
        if (passthrough := self.described_passthrough) is None:
            return infer_passthrough(stock_call, call_args)
        args, kwargs = call_args
        output = stock_call(*args, **kwargs)
        return output, None if describe_output_mismatch(passthrough(*args, **kwargs), output) else passthrough

    def _count_parameters(self, list_path: str) -> int:
        return sum(x.numel() for block in self.block_lists[list_path] for x in block.parameters())

    def _get_successor_dependencies(self, trunk: Sequence[BlockLocation], output: object) -> list[set[BlockLocation]]:
        """Return the dependencies of each trunk block but the first, and then those of the model's output."""
        sources = [*(self.source_blocks.get(x, ()) for x in trunk[1:]), _get_source_blocks(tree_leaves(output))]
        return [self._find_dependencies(blocks, trunk) for blocks in sources]

    def _find_dependencies(self, blocks: Iterable[BlockLocation], trunk: Sequence[BlockLocation]) -> set[BlockLocation]:
        """Return `blocks` and their transitive sources. The search does not continue past a trunk block."""
        dependencies, pending = set(), list(blocks)
        while pending:
            if (location := pending.pop()) not in dependencies:
                dependencies.add(location)
                pending += () if location in trunk else self.source_blocks[location]
        return dependencies


def _get_source_blocks(leaves: Sequence[object]) -> frozenset[BlockLocation]:
    return frozenset().union(*(x.metadata for x in leaves if isinstance(x, TracedTensor)))


def _get_structure_key(block: nn.Module) -> tuple[object, ...]:
    """Return a key that is equal for blocks that run the same code."""
    flags = tuple(x for x in vars(block).values() if isinstance(x, bool))
    classes = tuple((type(module), type(get_attention_processor(module))) for module in block.modules())
    return flags, is_context_parallel(block), classes
