"""Detects, in every resumed pass of a model with custom code, whether skipping the prefix changes the result.

A test at one timestep cannot show that, because a long skip may be enabled at others. The outputs of skipped blocks are
*placeholders*: traced tensors that may flow into other skipped blocks, and nowhere else.
"""

from collections.abc import Hashable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn

from s2fast.utils.call_args import get_leaves, map_leaves
from s2fast.utils.traced_tensor import TracedOp, TracedTensor, get_traced_value, map_tensors

# The ops that can return a tensor's values as a Python object, which is not traced.
UNTRACEABLE_OP_NAMES = frozenset(
    ("item", "tolist", "numpy", "array", "data_ptr", "bool", "int", "float", "index", "contains", "equal", "allclose")
)
MAX_ARGUMENT_DEPTH = 4  # of the nested containers and objects in which a block's side effects are detected


class PrefixReadError(Exception):
    """A resumed pass needs more of the prefix than its last output, and must run again from block 0."""


class PlaceholderTracer:
    """Traces the placeholders of one pass. What is computed from a placeholder is a placeholder."""

    is_open = True

    @contextmanager
    def guard_pass(self) -> Iterator[None]:
        """Close the tracer on exit. These errors can mean that the pass lacks state which a skipped block writes."""
        try:
            yield
        except (AttributeError, LookupError, TypeError) as error:
            raise PrefixReadError from error
        finally:
            self.is_open = False

    def wrap_output(self, output: object) -> Any:
        return map_leaves(lambda leaf: map_tensors(self._wrap_tensor, leaf), output)

    def unwrap_values(self, values: object) -> Any:
        return map_leaves(lambda leaf: leaf.value if self._is_placeholder(leaf) else leaf, values)

    def has_placeholder(self, values: object) -> bool:
        return any(map(self._is_placeholder, get_leaves(values)))

    def record_op(self, op: TracedOp) -> Any:
        if (target := op.target) is not None:
            if not isinstance(target, TracedTensor):
                raise PrefixReadError
            target.value = target.value.clone()  # a passthrough returns a tensor that the model may still need
        output = op.run_with(get_traced_value)
        if op.name in UNTRACEABLE_OP_NAMES and not isinstance(output, Tensor):
            raise PrefixReadError
        return map_tensors(self._wrap_tensor, output) if op.reads_values else output

    def _wrap_tensor(self, x: Tensor) -> Tensor:
        return TracedTensor.wrap_tensor(get_traced_value(x), self, None)

    def _is_placeholder(self, value: object) -> bool:
        return isinstance(value, TracedTensor) and value.tracer is self


def get_argument_state(value: object, depth: int = MAX_ARGUMENT_DEPTH) -> Hashable:
    """Return a key that changes if a container, an object or a tensor in `value` is modified."""
    if isinstance(value, Tensor):
        return id(value), None if value.is_inference() else value._version
    if isinstance(value, tuple | list | Mapping):
        items = value.values() if isinstance(value, Mapping) else value
    elif hasattr(value, "__dict__") and not isinstance(value, nn.Module | type):
        items = vars(value).values()
    else:
        return id(value)
    return tuple([get_argument_state(x, depth - 1) for x in items]) if depth else id(value)
