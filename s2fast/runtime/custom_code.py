"""Finds the *custom code* that a model runs: classes, patches and hooks from outside the known libraries.

s2fast can assume nothing about such code. It may keep state between passes, or treat rows of the batch by position.
"""

import sys
from collections.abc import Hashable, Iterator
from functools import partial
from itertools import compress
from types import FunctionType, MethodType
from typing import NamedTuple

from torch import nn
from torch.nn.modules import module as torch_module

from s2fast.utils.code_dependencies import CodeDependencies
from s2fast.utils.module_inspection import CALL_IMPL_ATTRIBUTE, get_attention_processor, get_diffusers_hooks
from s2fast.utils.patching import get_unpatched_value
from s2fast.utils.tensor_modes import find_active_modes

KNOWN_PACKAGES = sys.stdlib_module_names.union(
    ("torch", "torchvision", "torchao", "triton", "numpy", "scipy", "einops", "PIL", "tqdm", "typing_extensions"),
    ("diffusers", "transformers", "peft", "accelerate", "huggingface_hub", "safetensors", "kernels"),
    ("bitsandbytes", "flash_attn", "xformers", "cache_dit", "s2fast"),
)
HOOK_ATTRIBUTES = ("_forward_pre_hooks", "_forward_hooks")


class CustomCode(NamedTuple):
    """A function or object `value` in the module or the global at `path`. `is_hook` is true for a module's hook."""

    path: str
    value: object
    is_hook: bool = False

    @property
    def key(self) -> Hashable:
        """It references no model, and is equal for all closures of one function."""
        layers = unwrap_callable(self.value)
        return self.path, tuple(x.__code__ if isinstance(x, FunctionType) else type(x).__qualname__ for x in layers)


def find_custom_code(model: nn.Module, dependencies: CodeDependencies) -> list[CustomCode]:
    """Return the custom code in the modules of `model`, their attention processors and hooks, and `dependencies`."""
    code = [CustomCode(binding.name, binding.get_value()) for binding in dependencies.patched_bindings]
    for path, module in model.named_modules():
        for owner in _iter_code_owners(module):
            attributes = getattr(owner, "__dict__", {})
            names = compress(attributes, map(callable, attributes.values()))
            callables = (attributes[name] for name in names if name != CALL_IMPL_ATTRIBUTE)
            code += (CustomCode(path, x) for x in (owner, *callables) if runs_custom_code(x))
        for name in filter(vars(module).get, HOOK_ATTRIBUTES):
            hooks = get_unpatched_value(module, name).values()  # `StateMonitor` wraps them while it observes a pass
            code += (CustomCode(path, hook, is_hook=True) for hook in hooks if runs_custom_code(hook))
    global_hooks = *torch_module._global_forward_pre_hooks.values(), *torch_module._global_forward_hooks.values()
    return code + [CustomCode("", hook) for hook in global_hooks if runs_custom_code(hook)]


def find_custom_modes() -> list[CustomCode]:
    """Return the active PyTorch modes that are custom code. Unlike the rest, they are no part of a snapshot."""
    return [CustomCode("", mode) for mode in find_active_modes() if is_custom(mode)]


def runs_custom_code(value: object) -> bool:
    if isinstance(value, nn.Module) or (type(value) is FunctionType and not hasattr(value, "__wrapped__")):
        return is_custom(value)
    return any(map(is_custom, unwrap_callable(value)))


def is_custom(value: object) -> bool:
    """Return whether a function, a class or an instance's class is defined outside `KNOWN_PACKAGES`."""
    if isinstance(value, FunctionType):  # `functools.wraps` copies a function's `__module__`, but not its globals
        return is_custom_package(value.__globals__.get("__name__", ""))
    return is_custom_package((value if isinstance(value, type) else type(value)).__module__)


def is_custom_package(module_name: str) -> bool:
    return module_name.partition(".")[0] not in KNOWN_PACKAGES


def unwrap_callable(value: object) -> list[object]:
    """Return `value` and the callables that it wraps, outermost first."""
    layers = [value]
    for layer in layers:  # the list grows
        if isinstance(layer, MethodType | staticmethod | classmethod):
            inner: list[object] = [layer.__func__]
        elif isinstance(layer, FunctionType | partial):
            inner = [vars(layer).get("__wrapped__"), getattr(layer, "func", None)]
        else:
            continue
        layers += [x for x in inner if x is not None and not any(x is other for other in layers)]
    return layers


def _iter_code_owners(module: nn.Module) -> Iterator[object]:
    """Yield `module`, its attention processor, and the hook objects of accelerate and diffusers."""
    hooks = get_diffusers_hooks(module).values()
    owners = module, get_attention_processor(module), vars(module).get("_hf_hook"), *hooks
    return (x for x in (*owners, *(getattr(hook, "fn_ref", None) for hook in hooks)) if x is not None)
