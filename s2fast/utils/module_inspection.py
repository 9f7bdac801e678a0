"""Detects the hooks, wrappers and patches that other code has applied to a module."""

from collections.abc import Callable, Iterable, Iterator
from functools import cache, lru_cache
from inspect import signature
from types import FunctionType, MethodType
from typing import Any

import torch
from torch import nn
from torch.nn.modules import module as torch_module

from s2fast.errors import UnsupportedError
from s2fast.utils.code_dependencies import BASE_MODULE_NAMES, CodeDependencies, get_module_dependencies
from s2fast.utils.library_code import TRUSTED_MODULE_PREFIXES
from s2fast.utils.patching import Patch, get_unpatched_value, patch_attribute
from s2fast.utils.private_apis import get_missing_api_reason

# `Module.__call__` delegates to this attribute when it is set. It runs outside all hooks, and is neither pickled nor
# copied. `forward` cannot be patched instead, because offloading replaces and restores it during a pipeline call.
CALL_IMPL_ATTRIBUTE = "_compiled_call_impl"
# The hooks defined in these modules only move or cast weights.
WEIGHT_HOOK_MODULES = ("diffusers.hooks.group_offloading", "diffusers.hooks.layerwise_casting", "accelerate.hooks")


def get_unsupported_reason(
    module: nn.Module, allow_weight_hooks: bool = False, allow_custom_code: bool = False
) -> str | None:
    """Return why the Python code of `module` cannot be replaced or captured, or None. Children are not checked.

    The reason is a predicate for the module's name, such as "is offloaded or has a hook".

    Args:
        allow_weight_hooks: Accept hooks that only move or cast weights.
        allow_custom_code: Accept third-party classes and attention processors, and patched functions.
    """
    if _has_torch_hook(module) or (
        _is_forward_replaced(module) and not (allow_weight_hooks and _has_only_weight_hooks(module))
    ):
        return "is offloaded or has a hook"
    if is_compiled(module):
        return "is compiled with torch.compile"
    if not allow_custom_code and (description := describe_custom_code(module)):
        return f"runs custom code ({description})"
    if module.training and (module.p if isinstance(module, nn.Dropout) else vars(module).get("dropout_prob")):
        return "draws random numbers in training mode (call .eval())"
    return None


def describe_custom_code(module: nn.Module) -> str | None:
    """Return the third-party class or the patched function that `module` or its attention processor runs, or None."""
    components: list[object] = [x for x in (module, get_attention_processor(module)) if x is not None]
    for component in components:
        if not type(component).__module__.startswith(TRUSTED_MODULE_PREFIXES):
            return type(component).__name__
    dependencies = get_code_dependencies(module)
    for component in components:
        cls: type = type(component)
        names = vars(component).keys()
        for name in sorted(_get_method_names(cls).intersection(names) | dependencies.names.intersection(names)):
            if _is_instance_patch(component, name):
                return f"{cls.__name__}.{name} is patched on the instance"
    return dependencies.describe_patch()


def get_code_dependencies(module: nn.Module) -> CodeDependencies:
    """Return the functions that `module` and its attention processor can call, apart from its children's `forward`."""
    return get_module_dependencies(module, get_attention_processor(module))


def merge_code_dependencies(modules: Iterable[nn.Module]) -> CodeDependencies:
    return CodeDependencies.merge_all(map(get_code_dependencies, modules))


def is_compiled(module: nn.Module) -> bool:
    """Detect `module.compile()`, `torch.compile(module)` and a compiled `forward`, also one under a hook."""
    if "_orig_mod" in module._modules or (
        CALL_IMPL_ATTRIBUTE in vars(module) and get_unpatched_value(module, CALL_IMPL_ATTRIBUTE) is not None
    ):
        return True
    forward = vars(module).get("forward")
    while forward is not None and not hasattr(forward, "_torchdynamo_orig_callable"):
        forward = getattr(forward, "__wrapped__", None)
    return forward is not None


def get_wrapper_chain(model: nn.Module) -> list[nn.Module]:
    """Return `model`, then each module that `torch.compile` or `get_peft_model` has wrapped, outermost first."""
    is_wrapper = type(model).__module__.startswith(("torch._dynamo.", "peft.")) and len(model._modules) == 1
    return [model, *(get_wrapper_chain(next(model.children())) if is_wrapper else ())]


def unwrap_model(model: nn.Module) -> nn.Module:
    """Return the module inside the wrappers of `torch.compile` and `get_peft_model`, or `model` if it has none."""
    return get_wrapper_chain(model)[-1]


def force_eager() -> Patch:
    """Return a patch that disables `torch.compile`, which would recompile for each mask. It affects all threads."""
    if reason := get_missing_api_reason("compiled transformers"):
        raise UnsupportedError(f"The transformer is compiled, and {reason}. Call .compile() on each block instead.")
    eval_frame = torch._dynamo.eval_frame
    return patch_attribute([eval_frame], "_stance", lambda *_: eval_frame.DynamoStance("force_eager"))


def is_third_party(function: object) -> bool:
    """Return whether `function`, or a function that it wraps, is defined outside `TRUSTED_MODULE_PREFIXES`."""
    # `functools.wraps` copies a function's `__module__`, but not its globals.
    module_name = getattr(function, "__globals__", {}).get("__name__", "")
    return not module_name.startswith(TRUSTED_MODULE_PREFIXES) or (
        hasattr(function, "__wrapped__") and is_third_party(function.__wrapped__)
    )


def is_offloaded(module: nn.Module) -> bool:
    """Return whether `module` has a hook that moves or casts its weights. Layerwise casting counts."""
    return "_hf_hook" in vars(module) or any(
        type(hook).__module__ in WEIGHT_HOOK_MODULES for hook in get_diffusers_hooks(module).values()
    )


def is_context_parallel(module: nn.Module) -> bool:
    """Return whether `module` has diffusers' hook that splits the tokens between ranks."""
    return any(type(hook).__name__ == "ContextParallelSplitHook" for hook in get_diffusers_hooks(module).values())


def is_torchao_tensor(value: object) -> bool:
    """Return whether `value` is one of torchao's tensor subclasses, which store their data in inner tensors."""
    return type(value).__module__.startswith("torchao.") and hasattr(value, "__tensor_flatten__")


def iter_uncompiled_modules(module: nn.Module) -> Iterator[nn.Module]:
    """Yield `module.modules()` without compiled subtrees, where a patch would make Dynamo recompile at each call."""
    if not is_compiled(module):
        yield module
        for child in module.children():
            yield from iter_uncompiled_modules(child)


def is_sdpa_patched() -> bool:
    """Return whether `F.scaled_dot_product_attention` is replaced, as by SageAttention and attention-map tools."""
    return nn.functional.scaled_dot_product_attention is not torch._C._nn.scaled_dot_product_attention


def get_diffusers_hooks(module: nn.Module) -> dict[str, Any]:
    """Return the hooks in the diffusers `HookRegistry` of `module`, by name."""
    registry = vars(module).get("_diffusers_hook")
    return {} if registry is None else registry.hooks


def get_attention_processor(module: nn.Module) -> Any:
    """Return `module.processor`, or None. A processor that has weights is registered as a submodule."""
    return vars(module).get("processor") or module._modules.get("processor")


@lru_cache(maxsize=256)  # `signature` is too slow to run at each call
def get_parameter_names(method: Callable[..., object]) -> tuple[str, ...]:
    """Return the parameter names of the unbound `method`, without `self`."""
    return tuple(signature(method).parameters)[1:]


def run_group_offload_hooks(skipped_block: nn.Module) -> None:
    """Run the group offloading hooks of a block whose `forward` is skipped.

    The first block of a group loads the whole group, and the last one offloads it.
    """
    hook = get_diffusers_hooks(skipped_block).get("group_offloading")
    if hook is not None and len(hook.group.modules) > 1:
        hook.pre_forward(skipped_block)
        hook.post_forward(skipped_block, None)


def _has_torch_hook(module: nn.Module) -> bool:
    global_hooks = torch_module._global_forward_hooks or torch_module._global_forward_pre_hooks
    return bool(module._forward_hooks or module._forward_pre_hooks or global_hooks)


def _is_forward_replaced(module: nn.Module) -> bool:
    instance_forward = vars(module).get("forward")
    # Removing a hook leaves the class's method behind, bound, as an instance attribute.
    return instance_forward is not None and getattr(instance_forward, "__func__", None) is not type(module).forward


def _has_only_weight_hooks(module: nn.Module) -> bool:
    hooks = [*get_diffusers_hooks(module).values(), *filter(None, [vars(module).get("_hf_hook")])]
    return bool(hooks) and all(type(hook).__module__ in WEIGHT_HOOK_MODULES for hook in hooks)


def _is_instance_patch(component: object, name: str) -> bool:
    """Return whether the instance attribute `name` overrides a method, or is a third-party function."""
    value, method = vars(component)[name], getattr(type(component), name, None)
    if name in BASE_MODULE_NAMES and name != "_call_impl":  # diffusers and accelerate override some on instances
        return False
    if callable(method):  # undoing a patch with `setattr` leaves the class's method behind, bound
        return value is not method and value != MethodType(method, component)
    return isinstance(value, FunctionType | MethodType) and is_third_party(value)


@cache
def _get_method_names(cls: type) -> frozenset[str]:
    # Reading `__annotations__` caches it in the class, which would invalidate the model's snapshot.
    names = frozenset(dir(cls)) - BASE_MODULE_NAMES - {"__annotations__"}
    return frozenset(name for name in names if callable(getattr(cls, name, None)))
