"""A transformer call, with what is needed to run it again after the loop has changed the model."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace

import torch
from torch import Tensor, nn

from s2fast.options import StepMasks
from s2fast.runtime.snapshot import ModelSnapshot
from s2fast.runtime.snapshot_restore import record_hook_options, restore_snapshot
from s2fast.runtime.transformer import TransformerHandle
from s2fast.utils.call_args import CallArgs, get_latents, map_leaves
from s2fast.utils.module_inspection import get_parameter_names, unwrap_model

TIMESTEP_PARAMETERS = ("timestep", "timesteps", "t", "time", "sigma")


class RecordedCall:
    """Create it before the call runs.

    Args:
        has_user_code: Whether the loop can change the model, the latents or autocast once the call has returned.

    Attributes:
        call_args: The arguments as they were before the call.
        computed_prediction: The full network's result. It is None for a forecast, and for a cond that awaits its pair.
        speculative_subs: The sub-networks' results, if they ran at once because the weights may change again.
    """

    def __init__(self, transformer: TransformerHandle, call_args: CallArgs, has_user_code: bool) -> None:
        self.transformer, self.call_args = transformer, transformer.spec.copy_args(call_args)
        self.computed_prediction: Tensor | None = None
        self.speculative_subs: dict[StepMasks, list[Tensor]] = {}
        self._snapshot = transformer.snapshot if has_user_code else None
        if self._snapshot is not None:
            latents = get_latents(call_args)
            self.call_args = map_leaves(lambda x: latents.clone() if x is latents else x, self.call_args)
            self._hook_options, device_type = record_hook_options(self._snapshot), latents.device.type
            self._autocast = device_type, torch.get_autocast_dtype(device_type), torch.is_autocast_enabled(device_type)
            self._is_grad_enabled = torch.is_grad_enabled()

    @property
    def has_model_changed(self) -> bool:
        return self._snapshot is not None and not self._snapshot.is_current()

    @contextmanager
    def restore_state(self) -> Iterator[tuple[TransformerHandle, CallArgs]]:
        """Yield what to call, while the model has the hooks and adapters of the original call."""
        transformer = self.transformer
        with ExitStack() as stack:
            if self._snapshot is not None:
                stack.enter_context(restore_snapshot(self._snapshot, self._hook_options))
                stack.enter_context(torch.autocast(*self._autocast))
                stack.enter_context(torch.set_grad_enabled(self._is_grad_enabled))
            if transformer.step_cache:  # it has already counted this step
                stack.enter_context(transformer.step_cache.disable_cache())
            yield replace(transformer, step_cache=None), transformer.spec.copy_args(self.call_args)


def get_weight_version(snapshot: ModelSnapshot) -> int:
    """Return a number that grows with each in-place write to a parameter, which no snapshot can undo."""
    tensors = (x for tensors in snapshot.tensor_dicts for x in tensors.values())
    return sum([x._version for x in tensors if type(x) is nn.Parameter and not x.is_inference()])


def read_timestep(transformer: TransformerHandle, call_args: CallArgs) -> float | None:
    """Return the largest timestep in `call_args`, or None if there is none. It synchronizes with the device."""
    names = get_parameter_names(type(unwrap_model(transformer.model)).forward)
    arguments = dict(zip(names, call_args[0], strict=False)) | call_args[1]
    values = (arguments.get(name) for name in TIMESTEP_PARAMETERS)
    return next((float(torch.as_tensor(x).max()) for x in values if isinstance(x, Tensor | int | float)), None)
