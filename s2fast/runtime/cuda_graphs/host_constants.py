"""Caches the tensors that a forward pass builds on the host, from the warm-up run, for all captures of a signature.

A capture cannot copy from the host. It must not fill a model's internal cache either, which would then point into the
graph memory pool.
"""

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from s2fast.runtime.transformer import TransformerHandle
from s2fast.utils.call_args import CallArgs
from s2fast.utils.intercept import intercept_calls
from s2fast.utils.patching import enter_function_mode


class HostConstantCache(TorchFunctionMode):
    """Memoizes the outputs of `TransformerSpec.host_constant_modules`, and `torch.tensor` of Python values."""

    def __init__(self) -> None:
        super().__init__()
        self.cached_values: dict[Hashable, Any] = {}

    @contextmanager
    def patch_transformer(self, transformer: TransformerHandle) -> Iterator[None]:
        names = {transformer.model.get_submodule(name): name for name in transformer.spec.host_constant_modules}

        def get_cached_output(module: nn.Module, stock_call: Callable[..., Any], call_args: CallArgs) -> Any:
            return self._memoize_call(names[module], stock_call, *call_args)

        with intercept_calls(names, get_cached_output), enter_function_mode(self):
            yield

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in (torch.tensor, torch.as_tensor) and args and isinstance(args[0], int | float | list):
            return self._memoize_call(repr((args, kwargs)), func, args, kwargs).clone()
        return func(*args, **kwargs)

    def _memoize_call[T](
        self, key: Hashable, function: Callable[..., T], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> T:
        if key not in self.cached_values:
            self.cached_values[key] = function(*args, **kwargs)
        return self.cached_values[key]
