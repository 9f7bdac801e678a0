"""The structure of a transformer, and a handle that binds it to one model."""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, cast

from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from s2fast.blocks.types import Forward
from s2fast.layers.sparse_attention import SparseAttention
from s2fast.options import Mask
from s2fast.runtime.custom_code import CustomCode, find_custom_code, find_custom_modes
from s2fast.runtime.outputs import OutputPacker, TensorOutputPacker
from s2fast.runtime.snapshot import ModelSnapshot
from s2fast.runtime.step_cache_hooks import StepCache
from s2fast.utils.call_args import CallArgs, deepcopy_args
from s2fast.utils.module_inspection import get_attention_processor, get_wrapper_chain, is_compiled, is_offloaded

# Takes a block's arguments, and returns what the model's forward expects from that block when it is dropped.
type Passthrough = Callable[..., Any]


@dataclass(frozen=True, eq=False)
class TransformerSpec:
    """The structure of a transformer class, from the registry or from a trace.

    Attributes:
        block_lists: The paths of the lists from which masks drop blocks, in execution order.
        passthrough: The passthrough of all those blocks, unless `passthroughs` is set.
        output_packer: Converts the forward's output to one tensor, and back.
        side_block_lists: Lists of blocks that no mask affects. Each block returns its contribution, then its state.
        host_constant_modules: Modules whose outputs depend only on shapes, and which cannot run during a capture.
        has_variable_length_inputs: Whether the input shapes depend on the length of the prompt.
        is_custom_model: Whether the model belongs to a `Denoiser`. Each new mask is then validated.
        is_registered: Whether the spec is from the registry. The attributes below apply only if it is not.
        is_provisional: Whether the model has not been traced yet.
        other_block_lists: Lists of residual blocks that are optimized but never dropped, such as refiners.
        prefix_only_blocks: The path and passthrough of each of those blocks whose output reaches only block 0. A pass
            that resumes from a prefix skips them.
        passthroughs: The passthrough of each block, or None for a block that cannot be dropped.
        repeated_blocks: The blocks that a reduced-depth pass skips, because an earlier block has the same structure.
        is_chain: Whether each block's output is read only by the next block.
        writes_inputs: Whether the forward modifies its tensor arguments in place.
        eager_reason: Why a CUDA graph of the model would be incorrect, or None.
    """

    block_lists: tuple[str, ...]
    passthrough: Passthrough | None
    output_packer: OutputPacker = field(default_factory=TensorOutputPacker)
    side_block_lists: tuple[str, ...] = ()
    host_constant_modules: tuple[str, ...] = ()
    has_variable_length_inputs: bool = False
    is_custom_model: bool = False
    is_registered: bool = True
    is_provisional: bool = False
    other_block_lists: tuple[str, ...] = ()
    prefix_only_blocks: tuple[tuple[str, Passthrough], ...] = ()
    passthroughs: tuple[Passthrough | None, ...] = ()
    repeated_blocks: Mask = ()
    is_chain: bool = True
    writes_inputs: bool = False
    eager_reason: str | None = None

    @cached_property
    def undroppable_blocks(self) -> Mask:
        return tuple(index for index, passthrough in enumerate(self.passthroughs) if passthrough is None)

    def get_passthrough(self, block_index: int) -> Any:
        """Return the block's `Passthrough`. It is None for the `undroppable_blocks`, which no mask contains."""
        return self.passthroughs[block_index] if self.passthroughs else self.passthrough

    def copy_args(self, call_args: CallArgs) -> CallArgs:
        """Return a copy that a forward pass may modify. Tensors are cloned only if the model writes to them."""
        return deepcopy_args(call_args, Tensor.clone) if self.writes_inputs else deepcopy_args(call_args)


@dataclass(frozen=True)
class TransformerHandle:
    """A model with its spec. User code that changes the model invalidates the handle.

    Attributes:
        name: The model's name in messages and cache keys.
        model: The module that the sampling loop calls, which may be a wrapper.
        forward_overrides: The functions that run instead of some blocks and layers.
        step_cache: Another library's step cache on the model.
        snapshot: The state of `model` when the handle was created.
        sparse_attention: The object that `forward_overrides` call for attention.
    """

    name: str
    model: nn.Module
    spec: TransformerSpec
    forward_overrides: Mapping[nn.Module, Forward] = field(default_factory=dict)
    step_cache: StepCache | None = None
    snapshot: ModelSnapshot | None = None
    sparse_attention: SparseAttention | None = None

    def memoize[T](self, key: Hashable, compute: Callable[[], T], version: Hashable = None) -> T:
        """Return `compute()`, or its earlier result if neither the model nor `version` has changed since."""
        return compute() if self.snapshot is None else self.snapshot.memoize(key, compute, version)

    @cached_property
    def blocks(self) -> tuple[nn.Module, ...]:
        """The blocks that a mask indexes."""
        return self._get_blocks(self.spec.block_lists)

    @cached_property
    def side_blocks(self) -> tuple[nn.Module, ...]:
        return self._get_blocks(self.spec.side_block_lists)

    @cached_property
    def other_blocks(self) -> tuple[nn.Module, ...]:
        return self._get_blocks(self.spec.other_block_lists)

    @cached_property
    def all_blocks(self) -> tuple[nn.Module, ...]:
        return self.blocks + self.side_blocks + self.other_blocks

    @cached_property
    def prefix_only_blocks(self) -> dict[nn.Module, Passthrough]:
        return {self.model.get_submodule(path): passthrough for path, passthrough in self.spec.prefix_only_blocks}

    @cached_property
    def block_list_lengths(self) -> tuple[int, ...]:
        return tuple(len(self.model.get_submodule(path)._modules) for path in self.spec.block_lists)

    @cached_property
    def is_compiled(self) -> bool:
        return any(map(is_compiled, get_wrapper_chain(self.model)))

    @cached_property
    def has_custom_code(self) -> bool:
        return bool(find_custom_modes()) or self.memoize("custom code", lambda: bool(self._find_code_in_model()))

    def find_custom_code(self) -> list[CustomCode]:
        """The result is not memoized, because it can reference the model."""
        return self._find_code_in_model() + find_custom_modes()

    def _find_code_in_model(self) -> list[CustomCode]:
        return find_custom_code(self.model, (self.snapshot or ModelSnapshot(self.model)).code_dependencies)

    @cached_property
    def allows_reduced_depth(self) -> bool:
        """False if a block is offloaded, because streamed offloading learns the block order from the first pass."""
        return not any(is_offloaded(module) for block in self.blocks for module in block.modules())

    @cached_property
    def processor_classes(self) -> tuple[frozenset[type], ...]:
        """The classes of each block's attention processors."""
        key = "processors", self.spec.block_lists
        return self.memoize(key, lambda: tuple(map(_get_processor_classes, self.blocks)))

    def _get_blocks(self, list_paths: tuple[str, ...]) -> tuple[nn.Module, ...]:
        blocks = tuple(block for path in list_paths for block in self.model.get_submodule(path)._modules.values())
        return cast("tuple[nn.Module, ...]", blocks)


def _get_processor_classes(block: nn.Module) -> frozenset[type]:
    return frozenset(map(type, filter(None, map(get_attention_processor, block.modules()))))


def describe_output_mismatch(passthrough_output: object, block_output: object) -> str | None:
    """Return how the two outputs differ in structure or shapes, or None if they do not."""
    actual, expected = (
        [getattr(leaf, "shape", None) for leaf in tree_leaves(output)] for output in (passthrough_output, block_output)
    )
    if actual == expected and isinstance(passthrough_output, Tensor) == isinstance(block_output, Tensor):
        return None
    return f"returns shapes {expected}, but its passthrough returns {actual}"
