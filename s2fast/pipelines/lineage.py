"""Classifies a traced tensor by the operations that produced it, without reading any values."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from s2fast.utils.traced_tensor import TracedOp, TracedTensor

STATISTIC_OP_PATTERN = re.compile(r"(vector_|matrix_)?norm|(std|var)(_mean)?|mean|sum|a?max|a?min|median|quantile")
SUBTRACTION_OP_NAMES = frozenset(("sub", "subtract"))
SUM_OP_NAMES = SUBTRACTION_OP_NAMES | {"add", "rsub", "lerp", "addcmul", "addcdiv", "index_add"}
SCALING_OP_NAMES = frozenset(("mul", "multiply", "div", "divide", "truediv", "true_divide"))
NO_OFFSET = -1


class Lineage(NamedTuple):
    """
    Attributes:
        call_mask: A bit for each transformer call on whose prediction the tensor depends.
        is_branch_sum: Whether it depends on a sum of different traced tensors.
        is_difference: Whether it is a possibly scaled difference of two traced tensors, as cond − uncond is.
        is_gated: Whether it depends on a comparison of traced values, as the result of a threshold does.
        offset_index: The tape's index of the last operation that added an *offset*: an untraced tensor with the size
            of a prediction, such as the latents.
    """

    call_mask: int = 0
    is_branch_sum: bool = False
    is_difference: bool = False
    is_gated: bool = False
    offset_index: int = NO_OFFSET

    @property
    def has_offset(self) -> bool:
        return self.offset_index != NO_OFFSET


def derive_lineage(op: TracedOp, op_index: int, operands: Sequence[Lineage], outputs: list[Tensor]) -> Lineage:
    """Return the lineage of the `outputs` of `op`. `operands` has the lineage of each of `op.operands`."""
    call_mask, offset_index = 0, NO_OFFSET
    is_branch_sum = is_difference = is_gated = False
    for operand in operands:
        call_mask, offset_index = call_mask | operand.call_mask, max(offset_index, operand.offset_index)
        is_branch_sum |= operand.is_branch_sum
        is_difference |= operand.is_difference
        is_gated |= operand.is_gated
    if (name := op.name) in SUM_OP_NAMES:
        terms = {id(x): lineage for x, lineage in zip(op.operands, operands, strict=True) if lineage.call_mask}
        is_branch_sum |= len(terms) > 1
        if is_difference:
            is_difference = all(term.is_difference for term in terms.values())
        else:
            is_difference = len(terms) > 1 and name in SUBTRACTION_OP_NAMES
        if any(id(x) not in terms and is_full_size(get_uncorrected(x), outputs[0]) for x in op.call_args[0][:2]):
            offset_index = op_index
    elif is_statistic(op, outputs):
        is_difference = False
    elif _is_stack_sum(op, outputs):
        is_branch_sum = True
    elif outputs and outputs[0].dtype == torch.bool:
        is_difference, is_gated = False, True
    elif is_difference and name not in SCALING_OP_NAMES:  # a stack of uncond and a difference is none
        is_difference = not any(
            x.call_mask and not (x.is_difference or x.is_gated) and is_full_size(operand.value, op.operands[0].value)
            for operand, x in zip(op.operands, operands, strict=True)
        )
    return Lineage(call_mask, is_branch_sum, is_difference, is_gated, offset_index)


def get_uncorrected(value: Any) -> Any:
    """Return the value that a tensor on a tape has without S², and any other value unchanged."""
    return value.metadata.uncorrected if isinstance(value, TracedTensor) else value


def is_full_size(value: object, reference: Tensor) -> bool:
    """Return whether `value` is a floating-point tensor with at least the size of one sample of `reference`."""
    return isinstance(value, Tensor) and value.is_floating_point() and value.numel() >= reference.shape[1:].numel() > 1


def is_statistic(op: TracedOp, outputs: list[Tensor]) -> bool:
    """Return whether `op` is a reduction. The size test excludes the elementwise `max` and `min`."""
    return (
        bool(STATISTIC_OP_PATTERN.fullmatch(op.name))
        and outputs[0].numel() < op.operands[0].value.numel()
        and not _is_stack_sum(op, outputs)
    )


def _is_stack_sum(op: TracedOp, outputs: list[Tensor]) -> bool:
    """Return whether `op` sums stacked predictions over dim 0."""
    if op.name not in ("sum", "mean") or outputs[0].ndim < 2:
        return False
    args, kwargs = op.call_args
    return (args[1] if len(args) > 1 else kwargs.get("dim")) == 0
