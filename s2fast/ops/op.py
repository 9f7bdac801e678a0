"""Registers an op with `torch.library`, and selects its kernel for a device and dtype."""

import importlib
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from inspect import signature
from typing import Any, NamedTuple

import torch
from torch import Tensor

from s2fast.errors import S2FastWarning
from s2fast.ops.self_check import KERNEL_TOLERANCE, QUANTIZING_KERNEL_TOLERANCE, make_input_factory, outputs_match
from s2fast.utils.private_apis import get_missing_api_reason

KERNEL_DTYPES = (torch.float32, torch.float16, torch.bfloat16)

type InputFactory = Callable[..., Tensor]  # returns a random tensor of shape `*args`
type OpArgs = tuple[Any, ...]


class KernelProvider(NamedTuple):
    """The module that has the kernels of one device type, and the remedy if it cannot be used."""

    name: str
    module_name: str
    remedy: str


PROVIDERS = {
    "cpu": KernelProvider("cpp", "s2fast.ops.cpu", "Reinstall s2fast on a machine with GCC or Clang."),
    "cuda": KernelProvider(
        "triton",
        "s2fast.ops.cuda",
        "Install the Triton release that your PyTorch requires (on Windows, triton-windows), and a C compiler.",
    ),
}


def upcast_to_fp32(x: Tensor) -> Tensor:
    """Return `x` as float32, or unchanged if it is float64."""
    return x.to(torch.promote_types(x.dtype, torch.float32))


def needs_dispatcher() -> bool:
    """Return whether a dispatch mode or a profiler is active, or PyTorch lacks the APIs to detect one."""
    return bool(
        get_missing_api_reason("direct ops")
        or torch._C._len_torch_dispatch_stack()
        or torch.autograd._profiler_enabled()
    )


@dataclass(frozen=True)
class Kernel:
    """The implementation of an op for one device and dtype.

    Attributes:
        name: "cpp", "triton" or "pytorch".
        fallback_reason: Why `function` is no faster than the stock code that the op replaces, or None if it is faster.
    """

    name: str
    function: Callable[..., Any]
    fallback_reason: str | None = None


@dataclass(frozen=True, eq=False)
class Op:
    """The op `s2fast::<name>`. The device and dtype of its first tensor argument select the kernel.

    Attributes:
        reference: The PyTorch function that specifies the op, and that runs where there is no kernel.
        sample_factory: Returns small arguments for the self-check.
        mutates: The names of the parameters that receive the results.
        dtypes: The dtypes for which there are kernels.
    """

    reference: Callable[..., Any]
    sample_factory: Callable[[InputFactory], OpArgs]
    mutates: tuple[str, ...] = ()
    dtypes: tuple[torch.dtype, ...] = KERNEL_DTYPES

    @property
    def name(self) -> str:
        return self.reference.__name__

    def __post_init__(self) -> None:
        qualified_name = f"s2fast::{self.name}"
        torch.library.define(qualified_name, torch.library.infer_schema(self.reference, mutates_args=self.mutates))
        torch.library.impl(qualified_name, "default", self._call_kernel)
        torch.library.register_fake(qualified_name, self.reference)

    def __call__(self, *args: Any) -> Any:
        # PyTorch's dispatcher takes longer than a small kernel, so it is bypassed unless the call must be observable.
        if torch.compiler.is_compiling() or needs_dispatcher():
            return getattr(torch.ops.s2fast, self.name).default(*args)
        return self._call_kernel(*args)

    def get_kernel(self, device: torch.device, dtype: torch.dtype) -> Kernel:
        """Return the kernel for `device` and `dtype`. The first call runs its self-check."""
        return _select_kernel(self, device, dtype)

    def _call_kernel(self, first_arg: Any, *other_args: Any) -> Any:
        tensor = first_arg[0] if type(first_arg) is list else first_arg
        return _select_kernel(self, tensor.device, tensor.dtype).function(first_arg, *other_args)


@cache
def _select_kernel(op: Op, device: torch.device, dtype: torch.dtype) -> Kernel:
    """Return the provider's kernel if it exists and passes its self-check, and otherwise the reference."""
    if device.type not in PROVIDERS or dtype not in op.dtypes:
        return _make_fallback(op, f"s2fast has no kernels for {dtype} on {device.type}.")
    provider = PROVIDERS[device.type]
    try:
        module = importlib.import_module(provider.module_name)
    except ImportError as error:
        return _make_fallback(op, f"the {provider.name} kernels are missing ({error}). {provider.remedy}")
    if not hasattr(module, op.name):
        return _make_fallback(op, f"s2fast has no {provider.name} kernel of {op.name}.")

    function = getattr(module, op.name)
    try:
        if _matches_reference(op, function, device, dtype):
            return Kernel(provider.name, function, getattr(module, "FALLBACK_REASON", None))
        failure = "gave a wrong result in its self-check."
    except torch.OutOfMemoryError:
        raise  # not a fault of the kernel, so no fallback may be cached
    except Exception as error:
        failure = f"failed ({error}). {provider.remedy}"
    fallback = _make_fallback(op, f"the {provider.name} kernel of {op.name} {failure}")
    warnings.warn(str(fallback.fallback_reason), S2FastWarning, stacklevel=2)
    return fallback


def _make_fallback(op: Op, reason: str) -> Kernel:
    return Kernel("pytorch", op.reference, f"Running the PyTorch reference ops: {reason}")


def _matches_reference(op: Op, function: Callable[..., Any], device: torch.device, dtype: torch.dtype) -> bool:
    """Return whether `function` and `op.reference` give the same outputs for the op's sample arguments."""

    def compute_outputs(implementation: Callable[..., Any]) -> Any:
        args = op.sample_factory(make_input_factory(device, dtype))
        result = implementation(*args)
        args_by_name = signature(op.reference).bind(*args).arguments
        return [args_by_name[name] for name in op.mutates if args_by_name[name] is not None] if op.mutates else result

    tolerance = QUANTIZING_KERNEL_TOLERANCE if dtype.itemsize == 1 else KERNEL_TOLERANCE
    expected = compute_outputs(op.reference)
    call_count = 2 if device.type == "cuda" else 1  # the second call uses the cached launch
    return all(outputs_match(compute_outputs(function), expected, tolerance) for _ in range(call_count))
