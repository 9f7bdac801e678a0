"""Detects that user code replaced or edited the latents, so that earlier predictions belong to another trajectory."""

import re
from collections.abc import Hashable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from s2fast.guidance.forecast.change_detection import ArgumentSnapshot, Variability
from s2fast.utils.call_args import get_leaves

# The names of a callback's tensors that enter the transformer as its latents, or as further channels of them.
CALLBACK_LATENT_PATTERN = re.compile(r".*latent.*|mask")
# The largest ratio of the sizes of two consecutive updates of the latents, in an inpainting loop too.
MAX_SMOOTH_RATIO = 4.0
# Strong CFG can turn an update to a lower cosine with the previous one, but such an update grows by less than this.
MIN_SMOOTH_COSINE, MAX_TURNING_RATIO = 0.7, 2.0
MIN_JUMP_SIZE = 0.05  # relative to the latents. The direction of a smaller update can be that of its rounding errors.


class CallbackLatents:
    """The latents among the arguments of one invocation of a step callback."""

    def __init__(self, args: tuple[object, ...]) -> None:
        # `callback_on_step_end` receives a dict last, and the older `callback` the latents themselves.
        tensors = args[-1] if args else None
        self._latents = _select_latents(tensors if isinstance(tensors, Mapping) else {"latents": tensors})
        self._snapshots = {key: ArgumentSnapshot(x, Variability.CONSTANT) for key, x in self._latents.items()}

    def detect_change(self, result: object) -> bool:
        """Return whether the callback has edited the latents, or its `result` replaces them with other values."""
        latents = self._latents | (_select_latents(result) if isinstance(result, Mapping) else {})
        return not all(key in self._snapshots and self._snapshots[key].matches_value(x) for key, x in latents.items())


def _select_latents(tensors: Mapping[str, object]) -> dict[tuple[str, int], Tensor]:
    return {
        (name, index): leaf
        for name, value in tensors.items()
        if CALLBACK_LATENT_PATTERN.fullmatch(name)
        for index, leaf in enumerate(get_leaves(value))
        if isinstance(leaf, Tensor)
    }


class TrajectoryPoint(NamedTuple):
    """The latents of a step as fp32 of shape (samples, elements), and their difference from those of the last step."""

    step_index: int
    latents: Tensor
    update: Tensor | None


class LatentJumpDetector:
    """Examines the transformer's input, since a custom loop may change its latents anywhere between two steps."""

    def __init__(self) -> None:
        self.points: dict[Hashable, TrajectoryPoint] = {}

    def detect_jump(self, history_key: Hashable, step_index: int, latents: Tensor, is_stochastic: bool) -> bool:
        """Return whether the last two updates of a sample differ as no sampler's do. It waits for the device."""
        previous = self.points.get(history_key)
        if previous is not None and step_index <= previous.step_index:  # a step that runs again
            return False
        latents = torch.atleast_2d(latents.detach()).flatten(1).to(torch.float32, copy=True)
        update = latents - previous.latents if previous and previous.latents.shape == latents.shape else None
        has_jumped = False
        if previous and previous.update is not None and update is not None:
            norms = torch.stack([previous.update.norm(dim=1), update.norm(dim=1)])
            is_irregular = norms.amax(0) > MAX_SMOOTH_RATIO * norms.amin(0)
            if not is_stochastic:
                has_turned = (previous.update * update).sum(1) < MIN_SMOOTH_COSINE * norms.prod(0)
                is_irregular |= has_turned & (norms[1] > MAX_TURNING_RATIO * norms[0])
            has_jumped = bool((is_irregular & (norms.amax(0) > MIN_JUMP_SIZE * latents.norm(dim=1))).any())
        self.points[history_key] = TrajectoryPoint(step_index, latents, update)
        return has_jumped

    def discard_updates(self) -> None:
        """Compare no later update with an earlier one. After a jump or a new prompt, the direction is another."""
        self.points = {key: point._replace(update=None) for key, point in self.points.items()}
