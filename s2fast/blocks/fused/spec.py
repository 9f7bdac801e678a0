"""`FusedBlockSpec` declares the blocks and calls that a fused forward supports. `match_block` checks a block."""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from functools import cache
from inspect import signature
from typing import Any

from torch import nn

from s2fast.blocks.errors import UnsupportedBlockError
from s2fast.blocks.fused.block_ops import BlockOps, has_fused_projections
from s2fast.blocks.fused.module_classes import ANY_MODULE, OPTIONAL_WEIGHT_RMS_NORM, ModuleClasses
from s2fast.blocks.types import BlockArguments, Forward, UntypedModule
from s2fast.layers.sparse_attention import TextPosition
from s2fast.utils.module_inspection import get_attention_processor, get_parameter_names, get_unsupported_reason

# If a module or processor in the block has one of these attributes, every fused forward assumes this value.
ASSUMED_ATTRIBUTES = {
    "_chunk_size": None,
    "_parallel_config": None,
    "approximate": "tanh",
    "norm_type": "ada_norm_zero",
    "rescale_output_factor": 1,
    "residual_connection": False,
}

BATCH_AXES = {0: "batch"}
TOKEN_AXES = {0: "batch", 1: "tokens"}
TEXT_TOKEN_AXES = {0: "batch", 1: "text_tokens"}


@dataclass(frozen=True)
class ExportSignature:
    """The inputs and outputs of a block's ONNX graph.

    Attributes:
        axes: For each tensor argument, the names of its dynamic dimensions by index.
        outputs: For each output, the name of the argument that has the same shape.
    """

    axes: Mapping[str, Mapping[int, str]]
    outputs: tuple[str, ...]


@dataclass(frozen=True)
class FusedBlockSpec:
    """A fused forward, and the blocks and calls that it supports.

    The three optional callables receive the block's arguments by name.

    Attributes:
        fused_forward: Takes a `BlockOps`, the block, and by name the block's arguments that are not None. Returns the
            block's output. A call is supported only if it fits this signature, so no argument is silently dropped.
        module_classes: The classes allowed at each path in the block.
        processor_classes: The allowed class names of the attention processors, separated by spaces.
        slice_inputs: Returns the self-check's value for each argument that its default slice along dim 1 does not fit.
        supports_inputs: Returns whether `fused_forward` supports the shapes of the arguments.
        get_export_signature: Also takes the block, as its first argument. None if the block cannot be exported.
        required_modules: The paths of modules that are optional in the block's class, but not in `fused_forward`.
        assumed_attributes: Additions and overrides for `ASSUMED_ATTRIBUTES`.
        ignored_arguments: The arguments that the stock block accepts and does not read.
        has_mixed_head_dims: Whether the attention layers differ in head dimension, so that each call selects a kernel.
        text_position: The position of the text tokens in the joint sequence, which sparse attention needs.
    """

    fused_forward: Forward
    module_classes: ModuleClasses
    processor_classes: str
    slice_inputs: Callable[..., BlockArguments] = lambda **_: {}
    supports_inputs: Callable[..., bool] = lambda **_: True
    get_export_signature: Callable[..., ExportSignature] | None = None
    required_modules: tuple[str, ...] = ()
    assumed_attributes: Mapping[str, object] = field(default_factory=dict)
    ignored_arguments: tuple[str, ...] = ()
    has_mixed_head_dims: bool = False
    text_position: TextPosition = None

    def forward(self, ops: BlockOps, block: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        """Return the output of `fused_forward`, or of the stock block if the call is not supported."""
        parameter_names = get_parameter_names(type(block).forward)
        try:
            arguments = self.select_arguments(dict(zip(parameter_names, args, strict=False), **kwargs))
        except UnsupportedBlockError:
            return block.forward(*args, **kwargs)
        return self.fused_forward(ops, block, **arguments)

    def slice_self_check_inputs(self, **arguments: Any) -> BlockArguments:
        return self.slice_inputs(**self.select_arguments(arguments))

    def select_arguments(self, arguments: Mapping[str, Any]) -> BlockArguments:
        """Return the arguments for `fused_forward`. Raise `UnsupportedBlockError` if the call is not supported."""
        selected = {
            name: value
            for name, value in arguments.items()
            if not (value is None or name in self.ignored_arguments or _is_lora_scale_only(name, value))
        }
        accepted_names, required_names = _get_argument_names(self.fused_forward)
        if unknown_names := selected.keys() - accepted_names:
            raise UnsupportedBlockError(f"it does not support the argument {', '.join(sorted(unknown_names))}")
        if missing_names := required_names.difference(selected):
            raise UnsupportedBlockError(f"it requires the argument {', '.join(sorted(missing_names))}")
        if not self.supports_inputs(**selected):
            raise UnsupportedBlockError("it does not support the shape of the attention mask or the rotary embedding")
        return selected


def _is_lora_scale_only(name: str, value: object) -> bool:
    """The model has already applied the LoRA scale in `attention_kwargs`, and the attention layers ignore it."""
    return name.endswith("attention_kwargs") and isinstance(value, Mapping) and value.keys() <= {"scale"}


@cache
def _get_argument_names(fused_forward: Forward) -> tuple[tuple[str, ...], frozenset[str]]:
    """Return the parameter names after `ops` and `block`, and those of them that have no default."""
    parameters = list(signature(fused_forward).parameters.values())[2:]
    return tuple(x.name for x in parameters), frozenset(x.name for x in parameters if x.default is x.empty)


@dataclass(frozen=True)
class BlockMatch:
    """The result of `match_block`.

    Attributes:
        cache_key: Equal for blocks that take the same path through the fused forward.
        called_modules: The modules at the spec's `ANY_MODULE` paths.
        processors: The attention processors.
    """

    cache_key: tuple[Hashable, ...]
    called_modules: tuple[nn.Module, ...]
    processors: tuple[object, ...]


def match_block(block: nn.Module, spec: FusedBlockSpec) -> BlockMatch:
    """Check every module in `block` against `spec`. Raise `UnsupportedBlockError` at the first mismatch."""
    cache_key: list[tuple[object, ...]] = []
    called_modules, processors = [], []
    pending, missing_paths = [("", block)], set(spec.required_modules)
    assumed_attributes = {**ASSUMED_ATTRIBUTES, **spec.assumed_attributes}
    while pending:
        path, module = pending.pop()
        class_names = spec.module_classes.get(path, "")
        missing_paths.discard(path)
        if class_names == ANY_MODULE:
            # The self-check calls the module two more times on a few tokens, which third-party code may not expect.
            for submodule in module.modules() if module._modules else (module,):
                if reason := get_unsupported_reason(submodule, allow_weight_hooks=True):
                    raise UnsupportedBlockError(f"{path} {reason}")
            cache_key.append((path, vars(module).get("in_features"), vars(module).get("out_features")))
            called_modules.append(module)
            continue
        if reason := get_unsupported_reason(module) or _describe_mismatch(module, class_names, assumed_attributes):
            raise UnsupportedBlockError(f"{path or 'the block'} {reason}")
        if (processor := get_attention_processor(module)) is not None:
            if reason := _describe_mismatch(processor, spec.processor_classes, assumed_attributes):
                raise UnsupportedBlockError(f"{path}'s processor {reason}")
            processors.append(processor)
            cache_key.append((type(processor), has_fused_projections(module)))
        shapes = (None if x is None else x.shape for x in module._parameters.values())
        cache_key.append((path, type(module), vars(module).get("heads"), vars(module).get("eps"), *shapes))
        pending += [(f"{path}.{name}" if path else name, x) for name, x in module._modules.items() if x is not None]
    if missing_paths:
        raise UnsupportedBlockError(f"the block has no {min(missing_paths)}")
    return BlockMatch(tuple(cache_key), tuple(called_modules), tuple(processors))


def _describe_mismatch(module: UntypedModule, class_names: str, assumed_attributes: Mapping[str, object]) -> str | None:
    """Return how a module or processor differs from the spec, as a clause without its subject; or None."""
    if type(module).__name__ not in class_names.split():
        return f"is a {type(module).__name__}"
    if type(module).__name__ == "RMSNorm":
        lacks_weight = module.weight is None and class_names != OPTIONAL_WEIGHT_RMS_NORM
        if lacks_weight or module.eps is None or getattr(module, "bias", None) is not None:
            return "has a bias, no weight or no eps"
    attributes = vars(module)
    for name in assumed_attributes.keys() & attributes.keys():
        if attributes[name] != assumed_attributes[name]:
            return f"has {name}={attributes[name]!r}"
    return None
