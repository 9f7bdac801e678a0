"""Infers what a block would return without its residual branches, by tracing its arguments along the residual path.

Each argument gets a shadow tensor, which goes through the same views, casts and concatenations, but to which nothing is
added. An output whose shadow equals an argument continues that argument. The result is exact, and depends on no weight.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from s2fast.blocks.types import Forward
from s2fast.ops.self_check import EXACT, outputs_match
from s2fast.utils.call_args import CallArgs, get_leaves, map_leaves
from s2fast.utils.traced_tensor import CAST_OP_NAMES, TracedOp, TracedTensor, get_traced_value, map_tensors

# Ops that add a branch to the residual stream. The shadow skips them.
ADDITION_OP_NAMES = frozenset(("add", "sub", "addcmul", "index_add", "scatter_add"))
# Ops that carry the residual stream on. The shadow goes through them too.
FORWARDING_OP_NAMES = CAST_OP_NAMES.union(
    ("view", "reshape", "flatten", "unflatten", "transpose", "permute", "movedim", "squeeze", "unsqueeze"),
    ("getitem", "setitem", "narrow", "chunk", "split", "split_with_sizes", "unbind", "cat", "concat", "stack"),
    ("contiguous", "clone", "detach", "clip", "clamp", "nan_to_num", "dropout"),
)

type ArgumentKey = int | str | None  # an argument's position or name; None for an output that is None


@dataclass(frozen=True)
class ArgumentPassthrough:
    """A passthrough that returns one of the block's arguments, or a tuple of them."""

    keys: ArgumentKey | tuple[ArgumentKey, ...]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return map_leaves(
            lambda key: key if key is None else kwargs[key] if isinstance(key, str) else args[key], self.keys
        )


class ShadowTensor(NamedTuple):
    """Of two that are added, such as a stream and its position embedding, the lower `argument_index` continues."""

    value: Tensor
    argument_index: int


def infer_passthrough(block: Forward, call_args: CallArgs) -> tuple[Any, ArgumentPassthrough | None]:
    """Return the block's output and its passthrough, which is None unless each output item continues an argument."""
    (args, kwargs), tracer = call_args, _ResidualTracer()
    arguments: dict[ArgumentKey, Any] = dict((*enumerate(args), *kwargs.items()))
    originals = {key: x.clone() for key, x in arguments.items() if type(x) is Tensor and x.is_floating_point()}
    traced_arguments = arguments | {
        key: TracedTensor.wrap_tensor(arguments[key], tracer, ShadowTensor(x.clone(), index))
        for index, (key, x) in enumerate(originals.items())
    }
    try:
        output = block(*(traced_arguments[i] for i in range(len(args))), **{x: traced_arguments[x] for x in kwargs})
    finally:
        tracer.is_open = False

    def find_argument(item: object) -> ArgumentKey:
        """Raise `StopIteration` if `item` continues no argument."""
        if not isinstance(item, TracedTensor):
            return None if item is None else next(key for key, x in arguments.items() if x is item)
        shadow = item.metadata.value
        return next(key for key, x in originals.items() if outputs_match(shadow.to(x), x, EXACT))

    try:
        keys = tuple([find_argument(x) for x in output]) if type(output) in (tuple, list) else find_argument(output)
        has_passthrough = any(isinstance(x, TracedTensor) for x in get_leaves(output))
    except StopIteration:
        has_passthrough = False
    return map_tensors(get_traced_value, output), ArgumentPassthrough(keys) if has_passthrough else None


class _ResidualTracer:
    """Propagates the shadows. The output of an op that leaves the residual path is not traced."""

    is_open = True

    def record_op(self, op: TracedOp) -> Any:
        output, name, args = op.run_with(get_traced_value), op.name, op.call_args[0]
        if name in ADDITION_OP_NAMES and isinstance(output, Tensor):
            summands = [x for x in args[: 2 if name == "add" else 1] if isinstance(x, TracedTensor)]
            if shadows := [x.metadata for x in summands if x.metadata.value.shape == output.shape]:
                return TracedTensor.wrap_tensor(output, self, min(shadows, key=lambda shadow: shadow.argument_index))
        elif name in FORWARDING_OP_NAMES and (
            inputs := [x for x in get_leaves(args[:1]) if isinstance(x, TracedTensor)]
        ):
            index, shadow_outputs = min(x.metadata.argument_index for x in inputs), list[Tensor]()
            map_tensors(shadow_outputs.append, op.run_with(lambda x: x.metadata.value))
            return map_tensors(
                lambda x: TracedTensor.wrap_tensor(x, self, ShadowTensor(shadow_outputs.pop(0), index)), output
            )
        elif isinstance(target := op.target, TracedTensor):  # any other in-place op destroys the residual stream
            target.metadata = ShadowTensor(torch.full_like(target.value, torch.nan), target.metadata.argument_index)
        return output
