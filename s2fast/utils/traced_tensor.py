"""A tensor subclass that reports each operation on it to a `Tracer`.

Unlike a `TorchFunctionMode`, it has no global state that an interrupt could leave behind.
"""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any, NamedTuple, Protocol, cast

import torch
from torch import Tensor

from s2fast.utils.call_args import CallArgs, get_leaves, map_leaves

CAST_OP_NAMES = frozenset(("to", "type", "type_as", "float", "double", "half", "bfloat16"))
NO_LOCK = nullcontext()
_INPLACE_OPERATORS = frozenset(
    f"__{name}__" for name in ("setitem", "iadd", "isub", "imul", "itruediv", "idiv", "ipow")
)


class TracedOp(NamedTuple):
    """One call of a PyTorch function. `operands` are the traced tensors in `call_args`."""

    function: Callable[..., Any]
    call_args: CallArgs
    operands: list["TracedTensor"]

    @property
    def name(self) -> str:
        """The normalized name: "add" for `torch.add`, `Tensor.add_`, `+` and `+=`."""
        name = getattr(self.function, "__name__", "").strip("_").removeprefix("linalg_")
        return name[1:] if name in ("iadd", "isub", "imul", "radd", "rmul") else name

    @property
    def target(self) -> Any:
        """The tensor that an in-place or `out=` op writes to, or None."""
        name = getattr(self.function, "__name__", "")
        is_inplace = name in _INPLACE_OPERATORS or (name.endswith("_") and not name.endswith("__"))
        return self.call_args[0][0] if is_inplace else self.call_args[1].get("out")

    @property
    def reads_values(self) -> bool:
        """False if the op reads only shapes, dtypes or devices, as `zeros_like(traced)` and `other.to(traced)` do."""
        name = self.name
        if name.endswith("_like") or name.startswith("new_"):
            return False
        return not (name in CAST_OP_NAMES or name.endswith("_as")) or isinstance(self.call_args[0][0], TracedTensor)

    def run_with(self, get_value: Callable[["TracedTensor"], Tensor]) -> Any:
        """Return the result of the op with each operand replaced by `get_value(operand)`."""
        args, kwargs = map_leaves(lambda x: get_value(x) if isinstance(x, TracedTensor) else x, self.call_args)
        return self.function(*args, **kwargs)


class Tracer(Protocol):
    """While `is_open`, `record_op` receives each op on this tracer's tensors, and returns the result of the op.

    A tracer whose tensors can reach other threads also has a `lock`, which is held during each op.
    """

    is_open: bool

    def record_op(self, op: TracedOp, /) -> Any: ...


class TracedTensor(Tensor):
    """Wraps `value`, with the `metadata` that `tracer` stores for it. It acts as `value` once `tracer` is closed."""

    value: Tensor
    tracer: Tracer
    metadata: Any

    @staticmethod
    def wrap_tensor(value: Tensor, tracer: Tracer, metadata: object) -> "TracedTensor":
        traced = value.as_subclass(TracedTensor)
        traced.value, traced.tracer, traced.metadata = value, tracer, metadata
        return traced

    @staticmethod
    def attach_tracer(tensor: Tensor, value: Tensor, tracer: Tracer, metadata: object) -> "TracedTensor":
        """Make `tensor` itself a `TracedTensor`, for all who hold a reference to it. `value` must be another object."""
        traced = cast(TracedTensor, tensor)
        traced.value, traced.tracer, traced.metadata = value, tracer, metadata
        traced.__class__ = TracedTensor
        return traced

    def detach_tracer(self) -> Tensor:
        """The inverse of `attach_tracer`. The plain tensor has the data with which it was created, not `value`."""
        self.__class__ = cast(type[TracedTensor], Tensor)
        del self.value, self.tracer, self.metadata
        return self

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: object, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if torch.compiler.is_compiling():  # as for a compiled VAE; a tracer may run the transformer, and must be eager
            return torch.compiler.disable(cls._dispatch_op)(func, (args, kwargs or {}))
        return cls._dispatch_op(func, (args, kwargs or {}))

    @staticmethod
    def _dispatch_op(func: Callable[..., Any], call_args: CallArgs) -> Any:
        leaves = [leaf for leaf in get_leaves(call_args) if isinstance(leaf, TracedTensor)]
        with getattr(getattr(leaves[0], "tracer", None) if leaves else None, "lock", NO_LOCK):
            # Another thread may have detached the tracer of an operand before the lock was acquired.
            op = TracedOp(func, call_args, [leaf for leaf in leaves if isinstance(leaf, TracedTensor)])
            tracer = next((operand.tracer for operand in op.operands if operand.tracer.is_open), None)
            return op.run_with(get_traced_value) if tracer is None else tracer.record_op(op)


def get_traced_value(x: object) -> Any:
    """Return `x.value` for a `TracedTensor`, and any other `x` unchanged."""
    return x.value if isinstance(x, TracedTensor) else x


def map_tensors(function: Callable[[Tensor], object], result: object) -> Any:
    """Apply `function` to each tensor in the result of an op or a block. Named tuples keep their type."""
    if isinstance(result, Tensor):
        return function(result)
    if isinstance(result, tuple | list) and any(isinstance(item, Tensor) for item in result):
        items = [map_tensors(function, item) for item in result]
        return getattr(result, "_make", type(result))(items)
    return result
