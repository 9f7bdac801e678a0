"""Detects that user code changed the prompt or the weights between two steps, which invalidates earlier predictions."""

import re
from collections.abc import Hashable
from enum import Enum, auto
from itertools import zip_longest

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from s2fast.runtime.cuda_graphs.guards import freeze_attributes
from s2fast.runtime.cuda_graphs.lora import is_peft_module
from s2fast.runtime.transformer import TransformerHandle
from s2fast.utils.call_args import SCALAR_TYPES, CallArgs, get_latents, get_samples
from s2fast.utils.module_inspection import get_attention_processor, get_parameter_names, unwrap_model

# A keyword argument with one of these in its name changes at every step, and is not compared.
PER_STEP_SUBSTRINGS = ("timestep", "controlnet")
# Names of tensors that can change at every step, as the latents of a second modality do.
LATENT_NAME_PATTERN = re.compile(r"(?<!encoder_)hidden_states|latent|sigma|tokens|timestep")


class Variability(Enum):
    """Whether an argument is expected to change between steps.

    One number for each sample can be a class label or a timestep, and latents can be those of an input image. Such an
    argument starts as `UNKNOWN`, and becomes `PER_STEP` if it differs in both of its first two comparisons.
    """

    UNKNOWN = auto()
    CHANGED_ONCE = auto()
    PER_STEP = auto()
    CONSTANT = auto()


VARIABILITY_AFTER_CHANGE = {
    Variability.UNKNOWN: Variability.CHANGED_ONCE,
    Variability.CHANGED_ONCE: Variability.PER_STEP,
    Variability.CONSTANT: Variability.CONSTANT,
}


class ArgumentSnapshot:
    """The last value of one argument."""

    def __init__(self, value: object, variability: Variability) -> None:
        self.value, self.variability = value, variability
        self.copy = value.clone() if isinstance(value, Tensor) else value
        self.version = _get_version(value) if isinstance(value, Tensor) else None

    def matches_value(self, value: object) -> bool:
        """Compare a tensor by identity and version if possible, because comparing its elements waits for the device."""
        if not isinstance(value, Tensor) or not isinstance(self.copy, Tensor):
            return type(value) is type(self.copy) and value == self.copy
        if value is self.value and self.version is not None and value._version == self.version:
            return True
        return value.device == self.copy.device and torch.equal(value, self.copy)


class InputChangeDetector:
    """Holds a snapshot of each argument of each transformer call in a step, and of the model's weights."""

    def __init__(self) -> None:
        self.snapshots: dict[Hashable, list[ArgumentSnapshot]] = {}

    def detect_change(
        self, call_key: Hashable, transformer: TransformerHandle, call_args: CallArgs, check_weights: bool
    ) -> bool:
        """Update the snapshots for `call_key`, and return whether a value changed that is not `PER_STEP`.

        A change of an `UNKNOWN` argument is reported one step later, if the argument has not changed again by then.
        """
        named_values = _list_named_values(transformer.model, call_args)
        if check_weights:
            named_values.append(("", _get_weight_state(transformer)))
        snapshots = self.snapshots.get(call_key)
        if snapshots is None or len(snapshots) != len(named_values):
            self.snapshots[call_key] = [
                ArgumentSnapshot(value, Variability.UNKNOWN if _can_vary(name, value) else Variability.CONSTANT)
                for name, value in named_values
            ]
            return snapshots is not None
        has_changed = False
        for index, (snapshot, (_, value)) in enumerate(zip(snapshots, named_values, strict=True)):
            if snapshot.variability is Variability.PER_STEP:
                continue
            if snapshot.matches_value(value):
                has_changed |= snapshot.variability is Variability.CHANGED_ONCE
                snapshot.variability = Variability.CONSTANT
            else:
                has_changed |= snapshot.variability is Variability.CONSTANT
                snapshots[index] = ArgumentSnapshot(value, VARIABILITY_AFTER_CHANGE[snapshot.variability])
        return has_changed


def _list_named_values(model: nn.Module, call_args: CallArgs) -> list[tuple[str, object]]:
    """Return each tensor and scalar in `call_args` with its parameter's name, except those known to be per step."""
    latents, samples, (args, kwargs) = get_latents(call_args), get_samples(call_args), call_args
    parameter_names = get_parameter_names(type(unwrap_model(model)).forward)
    arguments = list(zip_longest(parameter_names[: len(args)], args, fillvalue=""))
    arguments += [(name, x) for name, x in kwargs.items() if not any(word in name for word in PER_STEP_SUBSTRINGS)]
    return [
        (name, leaf)
        for name, argument in arguments
        if argument is not samples
        for leaf in tree_leaves(argument)
        if leaf is not latents and isinstance(leaf, (Tensor, *SCALAR_TYPES))
    ]


def _can_vary(name: str, value: object) -> bool:
    if isinstance(value, Tensor):
        return value.shape[1:].numel() == 1 or bool(LATENT_NAME_PATTERN.search(name))
    return isinstance(value, int | float)


def _get_version(tensor: Tensor) -> int | None:
    return None if tensor.is_inference() else tensor._version


def _get_weight_state(transformer: TransformerHandle) -> list[Hashable]:
    """Return the parameters' identities and versions, and the adapters' attributes.

    Offloading changes addresses and replaces the parameters on the meta device at every step, so both are omitted.
    """
    parameter_dicts, adapters = transformer.memoize("weight owners", lambda: _find_weight_owners(transformer.model))
    parameters = (x for values in parameter_dicts for x in values.values() if x is not None and not x.is_meta)
    return [*((id(x), _get_version(x)) for x in parameters), *map(freeze_attributes, adapters)]


def _find_weight_owners(model: nn.Module) -> tuple[list[dict[str, nn.Parameter | None]], list[object]]:
    """Return the modules' parameter dictionaries, and the LoRA layers and IP-Adapter processors, which have scales."""
    modules = list(model.modules())
    processors = [processor for processor in map(get_attention_processor, modules) if hasattr(processor, "scale")]
    parameter_dicts = [module._parameters for module in modules if module._parameters]
    return parameter_dicts, [*filter(is_peft_module, modules), *processors]
