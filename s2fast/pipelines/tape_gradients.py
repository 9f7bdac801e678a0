"""Differentiates a tape at random predictions, which shows the weight that the loop gives to each branch."""

from collections.abc import Callable, Sequence
from enum import Enum, auto
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from s2fast.pipelines.lineage import SCALING_OP_NAMES, SUBTRACTION_OP_NAMES, is_statistic
from s2fast.pipelines.tape import Tape, TapeEntry, ValueGetter, get_attribute_name, run_without_downcast
from s2fast.utils.call_args import map_leaves
from s2fast.utils.traced_tensor import TracedTensor, map_tensors

MIN_COTANGENT_NUMEL = 512  # for each sample, over all draws, so that two samples cannot be parallel by chance
NOMINAL_SCALE = 2
# It makes the weight of a branch negative, and not zero, if the loop both adds and subtracts that branch.
SUBTRAHEND_GAIN = 1.01
SCALED_SUM_OP_NAMES = frozenset(("add", "addcmul", "addcdiv"))  # they scale their second term


class Weighting(Enum):
    """The weights for which gradients are computed."""

    ACTUAL = auto()
    NOMINAL = auto()  # every difference of branches has `NOMINAL_SCALE`, whatever scale the loop gives it
    WITHOUT_EDITS = auto()  # nominal, but a difference that is thresholded or stored in a buffer has weight 0


class TapeGradients(NamedTuple):
    """Vector-Jacobian products for several seeded random cotangents.

    Attributes:
        cotangents: Those of the first output, with shape (*output.shape, draws).
        calls: Each leaf's gradients, with shape (*leaf.shape, draws).
        call_sums: For each leaf, the derivative of the sum of all outputs when a constant is added to that leaf.
    """

    cotangents: Tensor
    calls: list[Tensor]
    call_sums: list[float]


def compute_gradients(tape: Tape, outputs: Sequence[TracedTensor], weighting: Weighting) -> TapeGradients:
    """Return the gradients where all branches are nearly the same random tensor, so they depend on no prediction.

    Statistics count as constants, so a rescaled sum still shows its weights.

    Raises:
        RuntimeError: `outputs` are not differentiable with respect to a row on which they depend.
    """
    device = outputs[0].value.device
    dtype = torch.float32 if device.type == "mps" else torch.float64  # large weights must cancel to a sum of 1
    draw_noise = make_noise_source(device)

    def evaluate_outputs(leaves: list[Tensor]) -> Tensor:
        *_, get_value = tape.evaluate_stepwise(leaves, partial(_run_weighted, weighting))
        return torch.cat([get_value(x).flatten().to(device, dtype) for x in outputs])

    with torch.inference_mode(False), torch.enable_grad():
        leaves = [x.requires_grad_() for x in draw_leaves(tape, draw_noise, dtype)]
        result = evaluate_outputs([x.clone() for x in leaves])
        sample_size = max(x.shape[1:].numel() for x in leaves)
        cotangents = draw_noise(1 + MIN_COTANGENT_NUMEL // (min(len(result), sample_size) + 1), len(result)).to(dtype)
        *draws, sums = (
            torch.autograd.grad(result, leaves, x, retain_graph=True, materialize_grads=True)
            for x in (*cotangents, torch.ones_like(result))
        )

        # A row without a gradient must have no effect on the result.
        row_masks = [find_zero_rows(gradient) for gradient in draws[0]]
        if weighting is Weighting.ACTUAL and any(mask.any() for mask in row_masks):
            has_edits = any(_is_edit_term(entry, weighting) for entry in tape.operations)
            perturbed = [x.detach() + mask * draw_noise(x.shape) for x, mask in zip(leaves, row_masks, strict=True)]
            if not (has_edits or torch.allclose(evaluate_outputs(perturbed), result, atol=1e-5, equal_nan=True)):
                raise RuntimeError("a branch enters only through a statistic or a rounding")
    shape = outputs[0].value.shape
    return TapeGradients(
        cotangents[:, : shape.numel()].T.reshape(*shape, -1),
        [torch.stack(leaf_draws, -1).nan_to_num() for leaf_draws in zip(*draws, strict=True)],
        torch.stack([x.sum() for x in sums]).tolist(),
    )


def make_noise_source(device: torch.device) -> Callable[..., Tensor]:
    return partial(torch.randn, generator=torch.Generator(device).manual_seed(0), device=device)


def draw_leaves(tape: Tape, draw_noise: Callable[..., Tensor], dtype: torch.dtype) -> list[Tensor]:
    """Return a value for each leaf. All rows are nearly equal, as the branches of a trained model are."""
    shapes = [leaf.value.shape for leaf in tape.leaves]
    base = draw_noise(max(shape[1:].numel() for shape in shapes)).to(dtype)
    return [base[len(base) - x[1:].numel() :].view(x[1:]) + 1e-3 * draw_noise(x) for x in shapes]


def find_zero_rows(tensor: Tensor) -> Tensor:
    """Return a boolean mask of shape (rows, 1, ..., 1) that is true where a row of `tensor` is all zeros."""
    return tensor.unsqueeze(-1).flatten(1).any(1).logical_not().view(-1, *[1] * (tensor.ndim - 1))


def _run_weighted(weighting: Weighting, entry: TapeEntry, get_value: ValueGetter) -> Any:
    target = entry.op.target
    if _is_edit_term(entry, weighting):
        return _run_differentiable(entry, lambda x: get_value(x) if x is target else get_value(x).detach())
    if weighting is not Weighting.ACTUAL and (result := _run_nominal(entry, get_value)) is not None:
        return result if target is None else get_value(target).copy_(result)
    return _run_differentiable(entry, get_value)


def _is_edit_term(entry: TapeEntry, weighting: Weighting) -> bool:
    """Return whether `entry` handles the difference for an editing prompt, as in semantic guidance.

    Such a prompt enters the sum as cond does. But its difference is thresholded, and stored in a buffer.
    """
    target = entry.op.target
    is_stored = target is not None and target.metadata.buffer is not None
    operands = zip(entry.op.operands, entry.operand_lineages, strict=True)
    sources = [lineage for operand, lineage in operands if operand is not target]
    if not sources or not all(x.is_difference for x in sources):
        return False
    is_gated = all(x.is_gated for x in sources)
    return (is_stored or is_gated) if weighting is Weighting.WITHOUT_EDITS else (is_stored and is_gated)


def _run_nominal(entry: TapeEntry, get_value: ValueGetter) -> Tensor | None:
    """Return the result with nominal scales, or None if the operation neither forms nor scales a difference."""
    op, name = entry.op, entry.op.name
    terms = [(x, lineage) for x, lineage in zip(op.operands, entry.operand_lineages, strict=True) if lineage.call_mask]
    differences = [x for x, lineage in terms if lineage.is_difference]
    if name in SCALING_OP_NAMES and len(terms) == len(differences) == 1:
        return get_value(differences[0]).expand_as(entry.outputs[0].value).clone()
    if len(terms) < 2 or terms[0][0] is terms[1][0]:
        return None
    first, second = (get_value(x) for x, _ in terms[:2])
    if name == "lerp":
        return first + NOMINAL_SCALE * (second - SUBTRAHEND_GAIN * first)
    if name in SUBTRACTION_OP_NAMES:
        return first - second if differences else NOMINAL_SCALE * (first - SUBTRAHEND_GAIN * second)
    return first + second if name in SCALED_SUM_OP_NAMES and terms[1][1].is_difference else None


def _run_differentiable(entry: TapeEntry, get_value: ValueGetter) -> Any:
    op, uncorrected_outputs = entry.op, entry.uncorrected_outputs
    if op.name == "detach" or get_attribute_name(op) == "data":
        return get_value(op.operands[0])
    # Autograd cannot save a tensor that was created in inference mode.
    args, kwargs = map_leaves(lambda x: x.detach().clone() if type(x) is Tensor else x, op.call_args)
    out = kwargs.pop("out", None)

    def get_operand(operand: TracedTensor) -> Tensor:  # a copy, which a later in-place operation cannot modify
        is_saved = op.name in SCALING_OP_NAMES or op.name == "pow" or is_statistic(op, uncorrected_outputs)
        return get_value(operand).clone() if is_saved and operand is not op.target else get_value(operand)

    result = run_without_downcast(op._replace(call_args=(args, kwargs)), get_operand, uncorrected_outputs)
    if out is not None:
        return get_value(out).copy_(result)
    if is_statistic(op, uncorrected_outputs):
        return map_tensors(Tensor.detach, result)
    if op.name in ("chunk", "split", "unbind"):  # autograd forbids in-place operations on their results
        return [get_value(op.operands[0]).as_strided(x.shape, x.stride(), x.storage_offset()) for x in result]
    return result
