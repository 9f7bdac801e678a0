"""Redirects the calls of modules, for one thread, while a `Patch` is open. Other threads run the module unchanged."""

from collections.abc import Callable, Collection, Mapping
from functools import partial
from typing import Any

from torch import nn

from s2fast.utils.call_args import CallArgs
from s2fast.utils.module_inspection import CALL_IMPL_ATTRIBUTE
from s2fast.utils.patching import Patch, patch_attribute

type CallHandler = Callable[[nn.Module, Callable[..., Any], CallArgs], Any]


def intercept_calls(modules: Collection[nn.Module], handler: CallHandler) -> Patch:
    """Return a patch that sends calls of `modules` to `handler(module, stock_call, (args, kwargs))`.

    `stock_call` is what would run without this patch, including hooks and earlier patches.
    """

    def dispatch_call(module: nn.Module, stock_call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if patch.is_active_in_current_thread:
            return handler(module, stock_call, (args, kwargs))
        return stock_call(*args, **kwargs)

    patch = patch_attribute(
        modules, CALL_IMPL_ATTRIBUTE, lambda module, call: partial(dispatch_call, module, call or module._call_impl)
    )
    return patch


def override_forwards(overrides: Mapping[nn.Module, Callable[..., Any]]) -> Patch:
    """Return a patch that runs `overrides[module](*args, **kwargs)` instead of each module and its hooks."""

    def dispatch_call(
        override: Callable[..., Any], stock_call: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        return (override if patch.is_active_in_current_thread else stock_call)(*args, **kwargs)

    patch = patch_attribute(
        overrides,
        CALL_IMPL_ATTRIBUTE,
        lambda module, call: partial(dispatch_call, overrides[module], call or module._call_impl),
    )
    return patch
