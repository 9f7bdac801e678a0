"""Exports the parts of a transformer's forward before its blocks (`embed`) and after them (`head`) as ONNX graphs."""

from collections.abc import Callable, Mapping
from functools import partial
from inspect import signature
from typing import Any

import torch
from torch import Tensor, nn

from s2fast.blocks.fused.models import get_fused_block_spec
from s2fast.blocks.types import UntypedModule
from s2fast.engines.block_graph import GraphBindings
from s2fast.engines.trace import OnnxGraph, trace_to_onnx
from s2fast.engines.weights import copy_with_tensors, iter_weight_readers

# "tokens" is the number of 2×2 patches in these frames.
EXAMPLE_SIZES = {"batch": 3, "frames": 5, "height": 8, "width": 12, "tokens": 5 * 4 * 6, "text_tokens": 7}
HEAD_INPUT_NAME = "last_hidden_states"  # the output of the last block

type InputShapes = Mapping[str, tuple[int | str, ...]]  # a string is the name of a dynamic dimension


class EmbedHeadExporter:
    """Traces a transformer's forward with its blocks skipped.

    Args:
        model: The transformer.
        blocks_path: The attribute of `model` that holds the blocks.
        passthrough: Returns a skipped block's output, from its `hidden_states` and `encoder_hidden_states`.
        input_shapes: The shape of each argument of the model's forward.
    """

    def __init__(
        self, model: UntypedModule, blocks_path: str, passthrough: Callable[..., Any], input_shapes: InputShapes
    ) -> None:
        self.model, self.blocks_path, self.passthrough = model, blocks_path, passthrough
        self.input_names = list(input_shapes)
        self.axes = {
            name: {dim: size for dim, size in enumerate(shape) if isinstance(size, str)}
            for name, shape in input_shapes.items()
        }
        self.weight_readers = {
            name: reader for name, reader in iter_weight_readers(model) if not name.startswith(f"{blocks_path}.")
        }
        self.example_inputs = {name: read_weight().to("meta") for name, read_weight in self.weight_readers.items()}
        for name, shape in input_shapes.items():
            sizes = [EXAMPLE_SIZES[size] if isinstance(size, str) else size for size in shape]
            dtype = torch.float32 if name == "timestep" else model.proj_out.weight.dtype
            self.example_inputs[name] = torch.empty(sizes, dtype=dtype, device="meta")

    def get_block_bindings(self) -> GraphBindings:
        """Return the arguments that the forward passes to the first block, as meta tensors."""
        return self._run_without_blocks(self.example_inputs)[0]

    def export_embed(self) -> OnnxGraph:
        """Return the graph from the model's inputs to the first block's inputs."""

        def forward(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
            bindings, _ = self._run_without_blocks(tensors)
            return {f"next_{name}": x.contiguous() for name, x in bindings.tensors.items()}

        return trace_to_onnx(forward, self.example_inputs, self.axes)

    def export_head(self) -> OnnxGraph:
        """Return the graph from the model's inputs and the last block's output to the prediction."""
        example_inputs = self.example_inputs | {HEAD_INPUT_NAME: self.get_block_bindings().tensors["hidden_states"]}
        axes = self.axes | {HEAD_INPUT_NAME: {0: "batch", 1: "tokens"}}
        return trace_to_onnx(lambda tensors: {"prediction": self._run_without_blocks(tensors)[1]}, example_inputs, axes)

    def _run_without_blocks(self, tensors: Mapping[str, Tensor]) -> tuple[GraphBindings, Tensor]:
        """Return the first block's arguments, and the prediction.

        Each block returns its input, or `tensors[HEAD_INPUT_NAME]` if that is present.
        """
        model, block_bindings = copy_with_tensors(self.model, tensors), []

        def skip_block(block: nn.Module, *args: Any, **kwargs: Any) -> Any:
            arguments = signature(type(block).forward).bind(block, *args, **kwargs).arguments
            block_bindings.append(GraphBindings.from_arguments(block, get_fused_block_spec(block), arguments))
            hidden_states = tensors.get(HEAD_INPUT_NAME, arguments["hidden_states"])
            return self.passthrough(hidden_states, arguments["encoder_hidden_states"])

        for block in getattr(model, self.blocks_path):
            block.forward = partial(skip_block, block)
        prediction = model(**{name: tensors[name] for name in self.input_names}, return_dict=False)[0]
        return block_bindings[0], prediction
