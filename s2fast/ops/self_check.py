"""The sample inputs and the output comparison of every self-check."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves


@dataclass(frozen=True)
class Tolerance:
    """The largest accepted error of an output. `eps` is the machine epsilon of the expected tensor's dtype.

        ‖actual − expected‖ ≤ max(relative, eps_count·eps)·‖expected − input‖ + output_eps_count·eps·‖expected‖

    `input` is the nearest of the `residual_inputs` of `outputs_match`, or 0 if there is none.

    Attributes:
        non_finite: How to treat NaN and infinity in `expected`. "match" requires `actual` to be non-finite at exactly
            those elements, and "ignore" does not; both exclude them from the norms. With "reject", nothing matches.
        absolute: If not None, it replaces the formula, and bounds the error of each element. NaN then equals NaN.
    """

    relative: float = 0
    eps_count: int = 0
    output_eps_count: int = 0
    non_finite: Literal["match", "ignore", "reject"] = "match"
    absolute: float | None = None


EXACT = Tolerance(absolute=0)
# A kernel, a replacement layer or a CUDA graph, against its reference.
KERNEL_TOLERANCE = Tolerance(1e-4, eps_count=4)
# Kernels that write 8 bits use an approximate tanh.
QUANTIZING_KERNEL_TOLERANCE = Tolerance(2e-3, eps_count=4)
# The same pass at another batch size, for which a kernel may sum in another order.
BATCH_TOLERANCE = Tolerance(2e-5, eps_count=2, non_finite="reject")
# The same rows at another position in a batch of the same size. The kernels are the same, so it has no term for the
# dtype's rounding, and in 16 bits it requires nearly all elements to be equal.
ROW_TOLERANCE = Tolerance(2e-5, non_finite="reject")
# A fused block against the stock block. Its change to the input may be far smaller than its output.
BLOCK_TOLERANCE = Tolerance(2e-3, eps_count=16, output_eps_count=1, non_finite="ignore")
# Where activations are rounded to 8 bits, a last-bit difference becomes a whole quantization step.
QUANTIZED_BLOCK_TOLERANCE = Tolerance(0.125, eps_count=16, output_eps_count=1, non_finite="ignore")
# The fingerprints of two ranks' inputs: above the rounding differences between machines, and far below the effect of
# another seed or prompt.
FINGERPRINT_TOLERANCE = Tolerance(absolute=0.01)

# The relative tolerance of any 8-bit tensor, in which a few values round to the neighboring quantization step.
EIGHT_BIT_RELATIVE_ERROR = 0.02


def make_input_factory(device: torch.device, dtype: torch.dtype) -> Callable[..., Tensor]:
    """Return `make_input(*shape)`, which draws normal noise from a private generator with a fixed seed."""
    generator = torch.Generator().manual_seed(0)
    deviation = 16 if dtype == torch.int8 else 1
    return lambda *shape: (deviation * torch.randn(shape, generator=generator, device="cpu")).to(dtype).to(device)


def outputs_match(
    actual: object,
    expected: object,
    tolerance: Tolerance = KERNEL_TOLERANCE,
    residual_inputs: Sequence[Tensor] = (),
) -> bool:
    """Return whether two tensors, or two pytrees of tensors, have the same shapes and are equal within `tolerance`.

    With `residual_inputs`, the error is relative to the difference between `expected` and the nearest of them that
    has its shape. int32 tensors are indices, and must be equal.
    """
    pairs = zip(tree_leaves(actual), tree_leaves(expected), strict=True)
    return all(_is_within_tolerance(*pair, tolerance, residual_inputs) for pair in pairs)


def _is_within_tolerance(
    actual: Tensor, expected: Tensor, tolerance: Tolerance, residual_inputs: Sequence[Tensor]
) -> bool:
    if actual.shape != expected.shape:
        return False
    if tolerance.absolute is not None:
        return torch.allclose(actual, expected, rtol=0, atol=tolerance.absolute, equal_nan=True)
    if expected.dtype == torch.int32:
        return torch.equal(actual, expected)

    if expected.itemsize == 1:
        relative_error, rounding_error = EIGHT_BIT_RELATIVE_ERROR, 0.0
    else:
        eps = torch.finfo(expected.dtype).eps
        relative_error = max(tolerance.relative, tolerance.eps_count * eps)
        rounding_error = tolerance.output_eps_count * eps
    actual, expected = actual.float(), expected.float()
    is_finite = expected.isfinite()
    if tolerance.non_finite == "match" and not torch.equal(actual.isfinite(), is_finite):
        return False
    if tolerance.non_finite == "reject" and not is_finite.all():
        return False

    def compute_distance(other: Tensor | int) -> float:
        return (expected - other).where(is_finite, 0).norm().item()

    norm = compute_distance(0)
    change = min((compute_distance(x) for x in residual_inputs if x.shape == expected.shape), default=norm)
    return compute_distance(actual) <= relative_error * change + (rounding_error * norm if rounding_error else 0)
