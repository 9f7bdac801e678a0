"""Finds the active `TorchFunctionMode`s and `TorchDispatchMode`s, which fused blocks and CUDA graphs would bypass."""

import torch

from s2fast.utils.private_apis import get_missing_api_reason

# `torch.device` and `torch.set_default_device` only select the device of a new tensor, and s2fast always names one.
HARMLESS_MODE_PREFIXES = ("s2fast.", "torch.utils._device")


def find_active_modes() -> list[object]:
    """Return this thread's modes, without those of `HARMLESS_MODE_PREFIXES`."""
    if get_missing_api_reason("modes"):
        return []
    modes: list[object] = [
        *map(torch._C._get_function_stack_at, range(torch._C._len_torch_function_stack())),
        *map(torch._C._get_dispatch_stack_at, range(torch._C._len_torch_dispatch_stack())),
    ]
    return modes and [mode for mode in modes if not type(mode).__module__.startswith(HARMLESS_MODE_PREFIXES)]


def describe_active_mode() -> str | None:
    """Return a clause that names the first of `find_active_modes`, or None if it is certain that there is none."""
    modes = find_active_modes()
    return f"the PyTorch mode {type(modes[0]).__name__} is active" if modes else get_missing_api_reason("modes")
