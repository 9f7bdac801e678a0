"""Records the operations that a loop applies to its transformer's predictions.

Each operation runs twice: on the *uncorrected* predictions, as without S², and on the *corrected* ones, which have the
correction added to every branch. The loop's weighted sum of those is the S² equation for any λ. Corrected values stay
in fp32 or wider, and the uncorrected ones determine the dtype that the loop sees.

A statistic of a single branch, such as the norm of cond to which some loops rescale the sum, is uncorrected. With
CFG off, that of a prediction with an offset, such as x₀ or the next latents, is corrected.

A plain tensor that the loop writes a prediction into is a *buffer*. It is traced from that write until the tape closes.
"""

import weakref
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any, TypeGuard

import torch
from torch import Tensor, nn

from s2fast.ops.op import upcast_to_fp32
from s2fast.pipelines.lineage import (
    SUBTRACTION_OP_NAMES,
    Lineage,
    derive_lineage,
    get_uncorrected,
    is_statistic,
)
from s2fast.pipelines.stale_tensors import Origin, StaleTracer
from s2fast.utils.call_args import SCALAR_TYPES, get_leaves, map_leaves
from s2fast.utils.traced_tensor import CAST_OP_NAMES, NO_LOCK, TracedOp, TracedTensor, get_traced_value, map_tensors

SCALAR_READ_OP_NAMES = frozenset(("bool", "item", "float", "int"))
EXPORT_OP_NAMES = frozenset(("numpy", "array", "tolist", "dlpack"))
VIEW_ATTRIBUTE_NAMES = frozenset(("data", "T", "mT", "H", "mH", "real", "imag"))
AUTOGRAD_OP_NAMES = frozenset(("grad", "backward"))

type ValueGetter = Callable[[TracedTensor], Tensor]


@dataclass
class TapeNode:
    """The `metadata` of a traced tensor, whose `value` is the corrected one.

    Attributes:
        buffer: For a view of a buffer, the node of the whole storage. Its lineage applies to all its views.
    """

    index: int
    uncorrected: Tensor
    node_lineage: Lineage
    buffer: "TapeNode | None" = None

    @property
    def root(self) -> "TapeNode":
        return self.buffer or self

    @property
    def lineage(self) -> Lineage:
        return self.root.node_lineage


@dataclass
class TapeEntry:
    """One operation. The lineages are those at that time, which a later in-place operation does not change.

    Attributes:
        scalar: The Python scalar that the operation returned, if any.
        origin: That of its untraced operand.
        is_guided: Whether the operation sees the correction even if it is a statistic.
    """

    index: int
    op: TracedOp
    origin: Origin = Origin.UNKNOWN
    outputs: list[TracedTensor] = field(default_factory=list)
    scalar: complex | None = None
    is_guided: bool = False
    operand_lineages: list[Lineage] = field(default_factory=list)
    lineage: Lineage = field(default_factory=Lineage)

    @property
    def uncorrected_outputs(self) -> list[Tensor]:
        return list(map(get_uncorrected, self.outputs))


@dataclass(frozen=True)
class UntracedBranch:
    """Argument `position` of a sum is a branch that lacks the correction.

    It gets the one that argument `source_position` of the entry `source_index` has.
    """

    position: int
    source_index: int
    source_position: int


# Returns the result of an entry's operation, from the getter of its operands' values.
type EntryEvaluator = Callable[[TapeEntry, ValueGetter], Any]


class ReplayDivergedError(Exception):
    """The loop has read a Python scalar from a prediction, and a replay gives another value.

    `args` are as in `BranchDetectionError`.
    """


class Tape:
    """Owns the traced tensors of one evaluation, and the operations on them.

    Args:
        stale_tracer: Receives the guided values that outlive the tape. With it, the loop is assumed to be user code,
            which may overwrite an untraced operand before a replay, so those are copied.

    Attributes:
        leaves: The prediction of each transformer call.
        has_leaked: Whether a value was copied to an array or an untraceable tensor, or passed through a module.
        before_read: Called before a value with an offset leaks or is read as a scalar. It may replay the tape.
        before_backward: Called before autograd differentiates a traced tensor, which no replay can repeat.
        untraced_branches: By entry index. They apply from the next replay.
        branch_masks: The `call_mask` of the calls that are used, and of those among them that are their window's only
            branch. None until that is known.
    """

    def __init__(self, stale_tracer: StaleTracer | None = None) -> None:
        self.is_open, self.lock = True, stale_tracer.lock if stale_tracer else NO_LOCK
        self.leaves: list[TracedTensor] = []
        self.operations: list[TapeEntry] = []
        self.has_leaked = False
        self.before_read: Callable[[], None] | None = None
        self.before_backward: Callable[[], None] | None = None
        self.untraced_branches: Mapping[int, UntracedBranch] = {}
        self.branch_masks: tuple[int, int] | None = None
        self._stale_tracer = stale_tracer
        self._branch_sum_indices: set[int] = set()  # of entries, from `mark_branch_sums`
        self._tensors: list[TracedTensor] = []
        self._buffers: dict[int, tuple[TracedTensor, Tensor]] = {}  # by address: the storage, and its initial contents
        self._is_inference = torch.is_inference_mode_enabled()
        self._is_cfg_off = False
        self._is_corrected = False  # if true, no leaf or buffer has one tensor for both of its values

    def add_leaf(self, uncorrected: Tensor, corrected: Tensor | None) -> TracedTensor:
        """Return a traced prediction. `corrected` is None if no correction applies.

        The first leaf with a correction requires a replay, unless it is the first leaf.
        """
        self._is_corrected |= corrected is not None
        self.leaves.append(leaf := self._add_node(uncorrected, uncorrected, Lineage()))
        self._set_leaf_values(len(self.leaves) - 1, uncorrected, corrected)
        return leaf

    def record_op(self, op: TracedOp) -> Any:
        """Run `op` and return its result, in which the tensors that depend on a prediction's values are traced."""
        attribute_name = get_attribute_name(op)
        if not op.reads_values or (attribute_name and attribute_name not in VIEW_ATTRIBUTE_NAMES):
            return op.run_with(lambda x: x.metadata.uncorrected if self.owns_tensor(x) else x.value)
        name, target = op.name, op.target
        if name in AUTOGRAD_OP_NAMES and self.before_backward:
            self.before_backward()
        has_parameter = any(isinstance(x, nn.Parameter) for x in op.call_args[0])  # as in a VAE that decodes a preview
        is_leak = name in EXPORT_OP_NAMES or has_parameter or not (target is None or self._adopt_buffer(target))
        is_read = is_leak or (name in SCALAR_READ_OP_NAMES and op.function is not Tensor.float)
        if is_read and self.before_read and any(x.metadata.lineage.has_offset for x in self._filter_owned(op)):
            self.before_read()
        if is_leak:
            self.has_leaked = True
            return op.run_with(self._get_external_value)

        entry = self._create_entry(op)
        uncorrected, corrected = self._run_entry(entry)
        if target is not None:
            entry.outputs = [target]
            self.operations.append(entry)
            return None if uncorrected is None else target  # `__setitem__` returns None
        if not (corrected_tensors := get_tensors(corrected)):
            if name not in SCALAR_READ_OP_NAMES:
                return uncorrected
            entry.scalar = corrected
            self.operations.append(entry)
            return corrected
        value_pairs = zip(get_tensors(uncorrected), corrected_tensors, strict=True)
        entry.outputs = [self._add_node(*values, entry.lineage) for values in value_pairs]
        self.operations.append(entry)
        output_iterator = iter(entry.outputs)
        return map_tensors(lambda _: next(output_iterator), uncorrected)

    def replay_with_leaves(self, leaf_values: Mapping[int, tuple[Tensor, Tensor | None]]) -> None:
        """Update every traced tensor for new values of the leaves. `leaf_values` has `add_leaf`'s arguments."""
        with torch.inference_mode() if self._is_inference else nullcontext():  # which the loop may have left by now
            self._replay_operations(leaf_values)

    def _replay_operations(self, leaf_values: Mapping[int, tuple[Tensor, Tensor | None]]) -> None:
        self._is_corrected = any(corrected is not None for _, corrected in leaf_values.values())
        for index, values in leaf_values.items():
            self._set_leaf_values(index, *values)
        for storage, initial in self._buffers.values():
            storage.value = self._make_corrected_twin(storage.metadata.uncorrected.copy_(initial))
            storage.metadata.node_lineage = Lineage()
        corrections: dict[int, Tensor] = {}
        for entry in self.operations:
            if (branch := self.untraced_branches.get(entry.index)) and branch.source_index == entry.index:
                source = entry.op.call_args[0][branch.source_position]
                corrections[entry.index] = source.value - source.metadata.uncorrected
            is_branch_sum = branch is not None or entry.index in self._branch_sum_indices
            uncorrected, corrected = self._run_entry(entry, is_branch_sum)
            if branch and self._is_corrected:
                corrected += get_sum_weights(entry.op)[branch.position] * corrections[branch.source_index]
            if entry.scalar is not None and corrected != entry.scalar:
                raise ReplayDivergedError(
                    "read a Python scalar from a prediction, and that value changed when the conditional branch was "
                    "identified",
                    "Call the pipeline again; the branch layout is now cached.",
                )
            if entry.op.target is None:
                for output, *pair in zip(entry.outputs, get_tensors(uncorrected), get_tensors(corrected), strict=True):
                    output.metadata.uncorrected, output.value = pair
                    output.metadata.node_lineage = entry.lineage

    def set_cfg_off(self, is_cfg_off: bool) -> bool:
        """Store whether each call is its window's only branch. Return whether that requires a replay."""
        has_changed, self._is_cfg_off = is_cfg_off != self._is_cfg_off, is_cfg_off
        return has_changed and any(
            x.lineage.has_offset and x.outputs and is_statistic(x.op, x.uncorrected_outputs) for x in self.operations
        )

    def mark_branch_sums(self, outputs: Sequence[TracedTensor]) -> bool:
        """Count the loop's `outputs` as sums of all branches, even if an operation such as `einsum` has summed them.

        Returns:
            Whether that changes a lineage, which then requires a replay.
        """
        roots = {x.metadata.root.index for x in outputs if not self._is_guided(x.metadata.lineage)}
        if not roots:
            return False
        last_writes = {x.metadata.root.index: entry.index for entry in self.operations for x in entry.outputs}
        new_indices = {last_writes[root] for root in roots & last_writes.keys()} - self._branch_sum_indices
        self._branch_sum_indices |= new_indices
        return bool(new_indices)

    def close(self, latents: object = None) -> None:
        """Stop recording, and make each traced tensor that the loop still holds a plain tensor.

        A guided value keeps the correction. One of several branches loses it, since the loop may reuse it as a branch.

        Args:
            latents: The next evaluation's latents. An offset that was added after them can belong to that evaluation.
        """
        last_offset_index = latents.metadata.lineage.offset_index if self.owns_tensor(latents) else len(self.operations)
        for storage, _ in self._buffers.values():
            with torch.inference_mode(storage.metadata.uncorrected.is_inference()):
                storage.metadata.uncorrected.copy_(self._get_external_value(storage))
        references = list(map(weakref.ref, self._tensors))
        self.is_open, self.before_read, self.before_backward = False, None, None
        self.leaves, self.operations, self._tensors, self._buffers = [], [], [], {}
        tensors = [x for reference in references if (x := reference()) is not None]
        del references  # `swap_tensors` rejects a tensor that has a weak reference
        for tensor in tensors:
            lineage = tensor.metadata.lineage
            self._convert_to_untraced(tensor)
            if self._stale_tracer is not None and self._is_guided(lineage) and tensor.is_floating_point():
                origin = Origin.MIXED if lineage.offset_index > last_offset_index else Origin.GUIDED
                self._stale_tracer.add_tensor(tensor, origin)

    def owns_tensor(self, value: object) -> TypeGuard[TracedTensor]:
        return isinstance(value, TracedTensor) and value.tracer is self

    def get_storage(self, tensor: TracedTensor) -> TracedTensor:
        """Return the whole buffer of which `tensor` is a view, or else `tensor`."""
        return self._tensors[tensor.metadata.root.index]

    def trace_buffer_view(self, value: Any) -> Any:
        """Return `value`. If it is an untraced view of a buffer, it is traced from now on."""
        if self._buffers and type(value) is Tensor and _get_address(value) in self._buffers:
            self._adopt_buffer(value)
        return value

    @property
    def structure(self) -> Hashable:
        """A key that is equal for tapes with the same operations and leaf shapes, whatever their scalar operands."""
        graph = tuple((entry.op.function, *(x.metadata.index for x in entry.op.operands)) for entry in self.operations)
        return graph, tuple(leaf.value.shape for leaf in self.leaves)

    @property
    def scalar_operands(self) -> list[float]:
        return [x for entry in self.operations for x in get_leaves(entry.op.call_args) if type(x) in (int, float)]

    @property
    def has_buffers(self) -> bool:
        return bool(self._buffers)

    @property
    def has_untraced_tensors(self) -> bool:
        """Whether there is a buffer, or an operation has an untraced tensor with more than one dimension."""
        leaves = get_leaves([entry.op.call_args for entry in self.operations])
        return self.has_buffers or any(type(x) is Tensor and x.ndim > 1 for x in leaves)

    def get_program(self, *outputs: TracedTensor) -> Hashable | None:
        """Return a key that determines the gradients of `outputs`, or None if an operation has an untraced object."""
        arguments = [entry.op.call_args for entry in self.operations]
        if self._buffers or not all(isinstance(x, TracedTensor) or _is_literal(x) for x in get_leaves(arguments)):
            return None
        # A repr distinguishes 1 from 1.0 and True, and includes the names of keyword arguments.
        text = repr(map_leaves(lambda x: {"traced": x.metadata.index} if isinstance(x, TracedTensor) else x, arguments))
        leaf_nodes = (leaf.metadata for leaf in self.leaves)
        leaf_types = tuple((node.index, node.uncorrected.dtype, node.uncorrected.device) for node in leaf_nodes)
        return self.structure, text, leaf_types, tuple(x.metadata.index for x in outputs), self.has_leaked

    def evaluate_with_leaf(self, output: TracedTensor, leaf_value: Tensor) -> Tensor:
        """Return the corrected value that `output` would have if the tape's only leaf were `leaf_value`."""
        *_, get_value = self.evaluate_stepwise(
            [leaf_value], lambda entry, get_value: _run_corrected(entry, get_value, entry.uncorrected_outputs)
        )
        return get_value(output)

    def evaluate_stepwise(self, leaf_values: list[Tensor], run_entry: EntryEvaluator) -> Iterator[ValueGetter]:
        """Run the operations on `leaf_values`, and change no traced tensor.

        Yields:
            The getter of the values, before each operation and after the last.
        """
        values = {leaf.metadata.index: value for leaf, value in zip(self.leaves, leaf_values, strict=True)}
        dtype = torch.promote_types(leaf_values[0].dtype, torch.float32)
        values |= {x.metadata.index: initial.detach().to(dtype, copy=True) for x, initial in self._buffers.values()}

        def get_value(tensor: TracedTensor) -> Tensor:
            return values[tensor.metadata.index]

        for entry in self.operations:
            yield get_value
            if entry.outputs:
                results = get_tensors(run_entry(entry, get_value))
                values.update(zip((x.metadata.index for x in entry.outputs), results, strict=False))
        yield get_value

    def _create_entry(self, op: TracedOp) -> TapeEntry:
        """Return an entry whose operands are all on this tape. Any other tensor is a constant."""
        if self._stale_tracer is None and not self._buffers and all(map(self.owns_tensor, op.operands)):
            return TapeEntry(len(self.operations), op)
        origins = []

        def convert_argument(value: Any) -> Any:
            if self.owns_tensor(self.trace_buffer_view(value)) or not isinstance(value, Tensor):
                return value
            if isinstance(value, TracedTensor) and value.tracer is self._stale_tracer:
                origins.append(value.metadata)
            return unwrap_traced(value) if self._stale_tracer is None else unwrap_traced(value).clone()

        call_args = map_leaves(convert_argument, op.call_args)
        operands = list(filter(self.owns_tensor, get_leaves(call_args)))
        return TapeEntry(len(self.operations), TracedOp(op.function, call_args, operands), *origins[:1])

    def _run_entry(self, entry: TapeEntry, is_branch_sum: bool = False) -> tuple[Any, Any]:
        """Return the uncorrected and the corrected result, which are one object if no operand has a correction."""
        op, target = entry.op, entry.op.target
        entry.operand_lineages = [x.metadata.lineage for x in op.operands]
        has_correction = any(x.value is not x.metadata.uncorrected for x in op.operands)
        if has_correction and target is not None and target.value is target.metadata.uncorrected:
            target.value = upcast_to_fp32(target.value).clone()
        uncorrected = op.run_with(get_uncorrected)
        outputs = get_tensors(uncorrected)
        entry.lineage = derive_lineage(op, entry.index, entry.operand_lineages, outputs)
        if is_branch_sum:
            entry.lineage = entry.lineage._replace(is_branch_sum=True)
        entry.is_guided = entry.lineage.is_branch_sum or (self._is_cfg_off and entry.lineage.has_offset)
        if target is not None:
            target.metadata.root.node_lineage = entry.lineage
        return uncorrected, _run_corrected(entry, get_traced_value, outputs) if has_correction else uncorrected

    def _adopt_buffer(self, target: Any) -> bool:
        """Trace `target` and the known tensors that share its storage. Return false if that is impossible."""
        if self.owns_tensor(target):
            return True
        if not (self._is_adoptable(target) and target.is_floating_point() and target.numel()):
            return False
        untraced_tensor = get_traced_value(target)
        if (address := _get_address(untraced_tensor)) not in self._buffers:
            base = untraced_tensor if untraced_tensor._base is None else get_traced_value(untraced_tensor._base)
            size = untraced_tensor.untyped_storage().nbytes() // untraced_tensor.itemsize
            flat = (base if torch.is_grad_enabled() else untraced_tensor.detach()).as_strided((size,), (1,), 0)
            self._buffers[address] = self._add_node(flat, self._make_corrected_twin(flat), Lineage()), flat.clone()
        storage, _ = self._buffers[address]
        stale_tensors = () if self._stale_tracer is None else self._stale_tracer.get_traced_tensors()
        for tensor in (target, untraced_tensor._base, *stale_tensors):
            view = get_traced_value(tensor)
            if self._is_adoptable(tensor) and _get_address(view) == address and view.dtype == untraced_tensor.dtype:
                geometry = view.shape, view.stride(), view.storage_offset()
                op = TracedOp(Tensor.as_strided, ((storage, *geometry), {}), [storage])
                self.operations.append(entry := TapeEntry(len(self.operations), op))
                uncorrected, corrected = self._run_entry(entry)
                node = TapeNode(len(self._tensors), uncorrected, entry.lineage, storage.metadata)
                entry.outputs = [TracedTensor.attach_tracer(tensor, corrected, self, node)]
                self._tensors += entry.outputs
        return True

    def _is_adoptable(self, value: object) -> bool:
        return type(value) is Tensor or (isinstance(value, TracedTensor) and value.tracer is self._stale_tracer)

    def _add_node(self, uncorrected: Tensor, corrected: Tensor, lineage: Lineage) -> TracedTensor:
        buffer = self._buffers.get(_get_address(uncorrected)) if self._buffers else None
        node = TapeNode(len(self._tensors), uncorrected, lineage, buffer[0].metadata if buffer else None)
        # A view of a buffer must still be one when it becomes a plain tensor.
        self._tensors.append(tensor := TracedTensor.wrap_tensor(uncorrected if buffer else corrected, self, node))
        tensor.value = corrected
        return tensor

    def _set_leaf_values(self, index: int, uncorrected: Tensor, corrected: Tensor | None) -> None:
        node = (leaf := self.leaves[index]).metadata
        node.uncorrected = uncorrected.clone()  # the loop may modify it in place
        node.node_lineage = Lineage(call_mask=1 << index)
        leaf.value = self._make_corrected_twin(node.uncorrected) if corrected is None else corrected

    def _make_corrected_twin(self, uncorrected: Tensor) -> Tensor:
        return upcast_to_fp32(uncorrected).clone() if self._is_corrected else uncorrected

    def _filter_owned(self, op: TracedOp) -> Iterator[TracedTensor]:
        return filter(self.owns_tensor, op.operands)

    def _is_guided(self, lineage: Lineage) -> bool:
        """Return whether a tensor has the correction in a loop that computes the S² equation itself."""
        if self.branch_masks is None:
            return lineage.is_branch_sum or lineage.has_offset
        used_mask, single_branch_mask = self.branch_masks
        is_complete = lineage.is_branch_sum or not lineage.call_mask & ~single_branch_mask
        return is_complete and bool(lineage.call_mask & used_mask)

    def _get_external_value(self, tensor: TracedTensor) -> Tensor:
        """Return the value of `tensor` for code that is not traced."""
        if self.owns_tensor(tensor) and not self._is_guided(tensor.metadata.lineage):
            return tensor.metadata.uncorrected
        return unwrap_traced(tensor)

    def _convert_to_untraced(self, tensor: TracedTensor) -> None:
        node = tensor.metadata
        if node.buffer:
            tensor.detach_tracer()
            return
        with torch.inference_mode(node.uncorrected.is_inference()), torch.enable_grad():
            value = self._get_external_value(tensor)
            if value.requires_grad:
                torch.utils.swap_tensors(tensor.detach_tracer(), value.as_subclass(Tensor))
            else:
                tensor.detach_tracer().data = value


def resolve_traced(value: object) -> None:
    """Give `value` its final correction, if it is the traced result of a loop's own update."""
    tape = value.tracer if isinstance(value, TracedTensor) else None
    if isinstance(tape, Tape) and tape.before_read and tape.owns_tensor(value) and value.metadata.lineage.has_offset:
        tape.before_read()


def unwrap_traced(value: Any) -> Any:
    """Return a traced tensor's corrected value in the dtype that the loop expects, and any other value unchanged."""
    if not isinstance(value, TracedTensor):
        return value
    return value.value.to(value.metadata.uncorrected.dtype) if isinstance(value.metadata, TapeNode) else value.value


def get_sum_weights(op: TracedOp) -> tuple[Any, Any]:
    """Return the weights of the first two arguments of an `add`, a `sub` or a `lerp`."""
    args, kwargs = op.call_args
    if op.name == "lerp":
        weight = get_uncorrected(args[2] if len(args) > 2 else kwargs["weight"])
        return 1 - weight, weight
    return 1, kwargs.get("alpha", 1) * (-1 if op.name in SUBTRACTION_OP_NAMES else 1)


def run_without_downcast(op: TracedOp, get_value: ValueGetter, uncorrected_outputs: list[Tensor]) -> Any:
    """Run `op`, but keep fp32 or wider where it casts to a 16-bit dtype."""
    if op.name in CAST_OP_NAMES and uncorrected_outputs and uncorrected_outputs[0].is_floating_point():
        source, uncorrected = upcast_to_fp32(get_value(op.call_args[0][0])), uncorrected_outputs[0]
        return source.to(uncorrected.device, torch.promote_types(source.dtype, uncorrected.dtype))
    try:
        return op.run_with(get_value)
    except RuntimeError:  # a few operations, such as lerp, do not promote their operands
        if op.target is None:
            return op.run_with(lambda x: get_value(x).to(x.metadata.uncorrected.dtype))
    dtype = get_value(op.target).dtype
    args, kwargs = map_leaves(lambda x: get_value(x) if isinstance(x, TracedTensor) else x, op.call_args)
    args, kwargs = map_leaves(
        lambda x: x.to(dtype) if isinstance(x, Tensor) and x.is_floating_point() else x, (args, kwargs)
    )
    return op.function(*args, **kwargs)


def get_attribute_name(op: TracedOp) -> str | None:
    """Return the name of the tensor attribute that `op` reads, such as `"shape"`, or None if it is a call."""
    getter: Any = op.function
    return getter.__self__.__name__ if op.name == "get" else None


def get_tensors(result: Any) -> list[Tensor]:
    tensors: list[Tensor] = []
    map_tensors(tensors.append, result)
    return tensors


def _run_corrected(entry: TapeEntry, get_value: ValueGetter, uncorrected_outputs: list[Tensor]) -> Any:
    if not entry.is_guided and is_statistic(entry.op, uncorrected_outputs):
        return uncorrected_outputs
    return run_without_downcast(entry.op, get_value, uncorrected_outputs)


def _get_address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _is_literal(value: object) -> bool:
    """Return whether `repr(value)` determines `value`."""
    if isinstance(value, slice):
        return all(map(_is_literal, (value.start, value.stop, value.step)))
    return isinstance(value, (*SCALAR_TYPES, type(...), torch.Size, torch.device))
