"""Caches the specs of models that are not in the registry. They come from the user's `Description` and from traces."""

from collections.abc import Hashable
from contextlib import nullcontext, suppress
from dataclasses import replace
from weakref import WeakKeyDictionary

from torch import nn

from s2fast.description import Description, get_first_argument
from s2fast.errors import OptionError, UnsupportedError
from s2fast.runtime.discovery.block_tracer import find_block_lists, trace_transformer_spec
from s2fast.runtime.outputs import StructuredOutputPacker
from s2fast.runtime.python_state import Values, find_scopes, track_writes
from s2fast.runtime.snapshot import SnapshotCache
from s2fast.runtime.transformer import TransformerHandle, TransformerSpec
from s2fast.utils.call_args import CallArgs, get_control_flow_key
from s2fast.utils.module_inspection import get_wrapper_chain, unwrap_model

MAX_OUTPUT_SPEC_COUNT = 1024  # for each model


class TransformerSpecCache:
    """Holds a snapshot of each model, and a spec for each control-flow key. It has no strong reference to a model."""

    def __init__(self, description: Description, is_custom_model: bool = False) -> None:
        self.description, self.is_custom_model = description, is_custom_model
        self.output_packers: dict[str, StructuredOutputPacker] = {}  # by model name
        self.specs: WeakKeyDictionary[nn.Module, dict[Hashable, TransformerSpec]] = WeakKeyDictionary()
        self.snapshots = SnapshotCache()
        # By model name, the previous values of the variables that a trace has written, until the next plan runs.
        self.trace_writes: dict[str, Values] = {}

    @property
    def has_too_many_output_specs(self) -> bool:
        return any(len(packer.output_specs) > MAX_OUTPUT_SPEC_COUNT for packer in self.output_packers.values())

    def clear_output_specs(self) -> None:
        for packer in self.output_packers.values():
            packer.output_specs.clear()

    def get_provisional_spec(self, model: nn.Module, name: str) -> TransformerSpec:
        """Return a spec without running `model`. Its block lists are candidates, unless the description names them."""
        described_lists = self.description.blocks
        if not all(_is_block_list(model, path) for path in described_lists):
            modules = (item for wrapper in get_wrapper_chain(model) for item in wrapper.named_modules())
            paths = {path for path, module in modules if isinstance(module, nn.ModuleList | nn.Sequential)}
            raise OptionError(
                f"blocks must name a list of blocks in {name}, such as {sorted(paths, key=len)[:3]}, "
                f"not {list(described_lists)}."
            )
        if not (block_lists := described_lists or find_block_lists(model)):
            raise UnsupportedError(
                f"s2fast finds no list of blocks in {name}, so none can be dropped. Store them in an nn.ModuleList, "
                "and name it in s2fast.Description(blocks=...)."
            )
        spec = TransformerSpec(
            block_lists,
            self.description.passthrough,
            self.output_packers.setdefault(name, StructuredOutputPacker(first_item_only=self.is_custom_model)),
            is_custom_model=self.is_custom_model,
            is_registered=False,
            is_provisional=True,
            eager_reason=None if self.is_custom_model else "the transformer has not been traced",
        )
        return self.specs.setdefault(model, {}).setdefault((name, block_lists), spec)

    def get_traced_spec(self, transformer: TransformerHandle, call_args: CallArgs) -> TransformerSpec:
        """Return the spec for `call_args`, and trace the model if it is new. `transformer.spec` must be provisional."""
        model, specs = unwrap_model(transformer.model), self.specs.setdefault(transformer.model, {})
        # A user may patch the forward of the class or of the instance. cache-dit's patch sets `_is_patched`.
        forward, cache = vars(model).get("forward"), transformer.step_cache
        forwards = type(model).forward, getattr(forward, "__code__", None), "_is_patched" in vars(model)
        key = transformer.spec, forwards, tuple(map(type, transformer.blocks)), get_control_flow_key(call_args)
        if key not in specs:
            scopes = find_scopes(model, transformer.find_custom_code()) if transformer.has_custom_code else ()
            with track_writes(scopes) as previous_values, cache.disable_cache() if cache else nullcontext():
                spec = trace_transformer_spec(transformer, call_args, keep_block_lists=bool(self.description.blocks))
            self.trace_writes[transformer.name] = previous_values
            if self.is_custom_model:  # `PlanValidator` tests each mask, and the user decides whether graphs are safe
                default = self.description.passthrough or get_first_argument
                passthroughs = tuple(passthrough or default for passthrough in spec.passthroughs)
                spec = replace(spec, passthroughs=passthroughs, prefix_only_blocks=(), eager_reason=None)
            specs[key] = replace(spec, is_provisional=False)
        return specs[key]


def _is_block_list(model: nn.Module, path: str) -> bool:
    for wrapper in get_wrapper_chain(model):
        with suppress(AttributeError):
            if isinstance(wrapper.get_submodule(path), nn.ModuleList | nn.Sequential):
                return True
    return False
