"""Traces a function of named tensors into an ONNX graph."""

import logging
import threading
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from s2fast.ops.add_norm import ADD_NORM
from s2fast.ops.gelu import GELU
from s2fast.ops.norm_rope import NORM_ROPE
from s2fast.utils.private_apis import get_missing_api_reason

if TYPE_CHECKING:
    from onnx import GraphProto

OPSET = 20
REFERENCE_FUNCTIONS = {f"s2fast::{op.name}": op.reference for op in (ADD_NORM, NORM_ROPE, GELU)}
_EXPORT_LOCK = threading.Lock()  # torch.export keeps its state in globals

type Axes = Mapping[str, Mapping[int, str]]  # for each input, the names of its dynamic dimensions by index


@dataclass(frozen=True, eq=False)
class OnnxGraph:
    """A serialized ONNX model. `inputs` has each input's shape, in which a string names a dynamic dimension."""

    serialized: bytes
    inputs: dict[str, tuple[int | str, ...]]
    outputs: tuple[str, ...]

    @classmethod
    def from_bytes(cls, serialized: bytes) -> Self:
        import onnx

        graph = onnx.load_from_string(serialized).graph
        shapes = {
            x.name: tuple(dim.dim_param or dim.dim_value for dim in x.type.tensor_type.shape.dim) for x in graph.input
        }
        return cls(serialized, shapes, tuple(x.name for x in graph.output))


def trace_to_onnx(
    function: Callable[[dict[str, Tensor]], dict[str, Tensor]], example_inputs: dict[str, Tensor], axes: Axes
) -> OnnxGraph:
    """Return the graph of `function`, without the inputs that it does not use. The bytes are reproducible.

    Only the shapes and dtypes of `example_inputs` are read.
    """
    output_names: list[str] = []

    class PositionalWrapper(nn.Module):
        def forward(self, tensors: list[Tensor]) -> tuple[Tensor, ...]:
            with _ReferenceOpMode():
                outputs = function(dict(zip(example_inputs, tensors, strict=True)))
            output_names[:] = outputs
            return tuple(outputs.values())

    dynamic_shapes = [dict.fromkeys(axes.get(name, ()), torch.export.Dim.DYNAMIC) for name in example_inputs]
    # With symbolic sizes, PyTorch's fake tensor cache makes tracing slower by 10% or more.
    dynamo_config = torch._dynamo.config.patch(
        {} if get_missing_api_reason("quick traces") else {"fake_tensor_cache_enabled": False}
    )
    with _EXPORT_LOCK, dynamo_config, _suppress_exporter_warnings(), torch.inference_mode(False), torch.no_grad():
        # These tensors are never read or written, so they take no physical memory.
        inputs = [torch.empty(x.shape, dtype=x.dtype, device="cpu") for x in example_inputs.values()]
        program = torch.export.export(
            PositionalWrapper().eval(), (inputs,), dynamic_shapes=(dynamic_shapes,), strict=False
        )
        onnx_program = torch.onnx.export(
            program, input_names=list(example_inputs), output_names=output_names, opset_version=OPSET, verbose=False
        )
    assert onnx_program is not None
    model = onnx_program.model_proto
    _normalize_graph(model.graph, axes)
    del model.metadata_props[:]
    return OnnxGraph.from_bytes(model.SerializeToString())


@contextmanager
def _suppress_exporter_warnings() -> Iterator[None]:
    """The exporter warns about its internal deprecations, and that torchvision is missing."""
    logger = logging.getLogger("torch.onnx._internal.exporter._registration")
    was_disabled, logger.disabled = logger.disabled, True
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logger.disabled = was_disabled


def _normalize_graph(graph: "GraphProto", axes: Axes) -> None:
    """Remove unused inputs, name the dynamic dimensions, and strip the exporter's metadata, which has file paths."""
    used_names = {name for node in graph.node for name in node.input}
    for value in [value for value in graph.input if value.name not in used_names]:
        graph.input.remove(value)
    name_by_symbol = {}
    for value in graph.input:
        for index, name in axes.get(value.name, {}).items():
            dim = value.type.tensor_type.shape.dim[index]
            name_by_symbol[dim.dim_param], dim.dim_param = name, name
    for dim in (dim for value in graph.output for dim in value.type.tensor_type.shape.dim if dim.dim_param):
        dim.dim_param = name_by_symbol.get(dim.dim_param, "")
    del graph.value_info[:]
    for proto in (graph, *graph.node, *graph.input, *graph.output, *graph.initializer):
        del proto.metadata_props[:]


class _ReferenceOpMode(TorchFunctionMode):
    """Runs s2fast's ops as their PyTorch reference functions, which the exporter can translate."""

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        op_name = func.name() if isinstance(func, torch._ops.OpOverload) else ""
        return REFERENCE_FUNCTIONS.get(op_name, func)(*args, **(kwargs or {}))
