"""Detects the patches and PyTorch modes that exist only during a transformer's forward pass."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import nn

from s2fast.blocks.types import Forward, ForwardOverrides
from s2fast.utils.code_dependencies import CodeDependencies
from s2fast.utils.module_inspection import get_unsupported_reason, get_wrapper_chain, merge_code_dependencies
from s2fast.utils.tensor_modes import find_active_modes

PATCHED_IN_FORWARD_REASON = "a function that the blocks call is patched during the transformer's forward pass"


def guard_overrides(model: nn.Module, overrides: ForwardOverrides, on_patch: Callable[[], None]) -> ForwardOverrides:
    """Return overrides that call `on_patch` and then the stock module while one of its functions is patched.

    Only a hook or custom code around the blocks can apply such a patch. Without one, `overrides` is returned unchanged,
    and costs no check.
    """
    if not any(get_unsupported_reason(wrapper, allow_weight_hooks=True) for wrapper in get_wrapper_chain(model)):
        return overrides
    return {
        module: partial(_run_guarded, merge_code_dependencies(module.modules()), forward, module, on_patch)
        for module, forward in overrides.items()
    }


def _run_guarded(
    dependencies: CodeDependencies,
    forward: Forward,
    module: nn.Module,
    on_patch: Callable[[], None],
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    if dependencies.is_current() and not find_active_modes():
        return forward(*args, **kwargs)
    on_patch()
    return module._call_impl(*args, **kwargs)
