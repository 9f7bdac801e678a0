"""Tracks the guided values of earlier evaluations, and the tensors that the loop computes from them.

A multistep solver extrapolates from its last guided prediction with the same arithmetic as CFG does from uncond. Only
the origin of the tensor distinguishes the two.
"""

from enum import Enum, auto
from threading import RLock
from typing import Any

from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from s2fast.utils.call_args import get_leaves
from s2fast.utils.traced_tensor import TracedOp, TracedTensor, get_traced_value, map_tensors


class Origin(Enum):
    """The origin of a tensor that is on no open tape."""

    UNKNOWN = auto()
    GUIDED = auto()  # only guided values of earlier evaluations, which include the latents of a loop's own update
    MIXED = auto()  # such values, and tensors of unknown origin


class StaleTracer:
    """The tracer of those tensors in one pipeline call. Their `metadata` is their `Origin`.

    Attributes:
        lock: Also that of the call's tapes. A worker thread, as for a preview, may use their tensors at any time.
    """

    def __init__(self) -> None:
        self.is_open, self.lock = True, RLock()
        self._origins = WeakIdKeyDictionary()

    def __contains__(self, value: object) -> bool:
        return isinstance(value, Tensor) and value in self._origins

    def add_tensor(self, tensor: Tensor, origin: Origin) -> None:
        """Track the plain `tensor` from the next `resume_tracing` on."""
        self._origins[tensor] = origin

    def get_traced_tensors(self) -> list[TracedTensor]:
        return [x for x in list(self._origins) if isinstance(x, TracedTensor) and x.tracer is self]

    def resume_tracing(self) -> None:
        for tensor, origin in list(self._origins.items()):
            if type(tensor) is Tensor:
                alias = tensor.as_subclass(Tensor) if tensor.requires_grad else tensor.detach()
                TracedTensor.attach_tracer(tensor, alias, self, origin)

    def suspend_tracing(self) -> None:
        """Make every tracked tensor a plain tensor, before user code sees it."""
        for tensor in self.get_traced_tensors():
            tensor.detach_tracer()

    def record_op(self, op: TracedOp) -> Any:
        if tape := next((x.tracer for x in op.operands if x.tracer is not self and x.tracer.is_open), None):
            return tape.record_op(op)
        result, leaves = op.run_with(get_traced_value), get_leaves(op.call_args)
        if not op.reads_values or any(isinstance(x, nn.Parameter) for x in leaves):
            return result
        is_mixed = any(x.metadata is not Origin.GUIDED for x in op.operands) or any(map(_has_samples, leaves))
        origin = Origin.MIXED if is_mixed else Origin.GUIDED
        if (target := op.target) is not None:
            if isinstance(target, TracedTensor):
                self._origins[target] = target.metadata = origin
            return None if result is None else target

        def track_tensor(tensor: Tensor) -> Tensor:
            if not tensor.is_floating_point():
                return tensor
            self._origins[traced := TracedTensor.wrap_tensor(tensor, self, origin)] = origin
            return traced

        return map_tensors(track_tensor, result)


def _has_samples(value: object) -> bool:
    """Return whether `value` is a plain floating-point tensor with more than one number for each sample."""
    return type(value) is Tensor and value.is_floating_point() and value.shape[1:].numel() > 1
