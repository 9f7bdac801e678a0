"""Computes the predictions of a forecast step from those of the last computed steps.

The default forecast is the mean of the line through the last two predictions and the parabola through the last three.
The extrapolation distance is limited to the gap between the last two, because a longer one mostly amplifies noise.

Each branch is forecast separately, so λ can change between steps. The abscissa is the step index: schedules are smooth
in it, and unlike the noise level it is known without the scheduler.

An old prediction cannot remove noise that a stochastic sampler added later. For such a sampler, the forecast is the
prediction that maps the current latents to the last denoised image.
"""

import math
from collections.abc import Sequence
from types import EllipsisType
from typing import NamedTuple

from torch import Tensor

from s2fast.ops.op import upcast_to_fp32

DEFAULT_HISTORY_LENGTH = 3  # computed steps from which a default forecast is made


class DenoisingCoefficients(NamedTuple):
    """denoised = latents_weight·latents − prediction_weight·prediction"""

    latents_weight: float
    prediction_weight: float


class NoisyLatents(NamedTuple):
    """The model's input at one step of a stochastic sampler."""

    coefficients: DenoisingCoefficients
    latents: Tensor


class StepPredictions(NamedTuple):
    """One evaluation of one step.

    Attributes:
        predictions: One for each transformer call of the evaluation.
        noisy_latents: None unless the sampler adds noise.
        corrections: [mean(subs) − cond] if it was computed at this step and fitted weights need it, or else empty.
    """

    step_index: int
    predictions: list[Tensor]
    noisy_latents: NoisyLatents | None
    corrections: list[Tensor]


def extrapolate_predictions(
    history: Sequence[StepPredictions], current: StepPredictions, fitted_weights: Sequence[float] = ()
) -> list[Tensor]:
    """Return a forecast for each transformer call of `current`. Without `fitted_weights`, the default ones apply."""
    last = history[-1]
    if current.noisy_latents and last.noisy_latents:
        return [_retarget_prediction(x, last.noisy_latents, current.noisy_latents) for x in last.predictions]
    weights = fitted_weights or compute_default_weights(
        [entry.step_index for entry in history[-DEFAULT_HISTORY_LENGTH:]], current.step_index
    )
    predictions_by_call = zip(*(entry.predictions for entry in history[-len(weights) :]), strict=True)
    return [compute_weighted_sum(weights, predictions) for predictions in predictions_by_call]


def compute_default_weights(computed_steps: Sequence[int], step_index: int) -> list[float]:
    """Return a weight for each of `computed_steps`, which has at most `DEFAULT_HISTORY_LENGTH` step indices."""
    max_distance = computed_steps[-1] - computed_steps[-2] if len(computed_steps) > 1 else 1
    position = computed_steps[-1] + max_distance * math.tanh((step_index - computed_steps[-1]) / max_distance)

    def compute_lagrange_weights(nodes: Sequence[int]) -> list[float]:
        return [math.prod((position - b) / (a - b) for b in nodes if b != a) * (a in nodes) for a in computed_steps]

    linear, quadratic = compute_lagrange_weights(computed_steps[-2:]), compute_lagrange_weights(computed_steps)
    return [(a + b) / 2 for a, b in zip(linear, quadratic, strict=True)]


def compute_weighted_sum(weights: Sequence[float], tensors: Sequence[Tensor]) -> Tensor:
    """Return the sum, accumulated in fp32 or wider and rounded to the dtype of `tensors`."""
    total = upcast_to_fp32(tensors[0]) * weights[0]
    for weight, tensor in zip(weights[1:], tensors[1:], strict=True):
        total.add_(tensor, alpha=weight)
    return total.to(tensors[0].dtype)


def _retarget_prediction(prediction: Tensor, previous: NoisyLatents, current: NoisyLatents) -> Tensor:
    """Return the prediction that gives the same denoised image from `current` as `prediction` does from `previous`.

    The latents can have extra channels for an input image, and the prediction for a learned variance. Only the common
    leading part of each dimension is changed.
    """
    size_pairs = zip(current.latents.shape, prediction.shape[-current.latents.ndim :], strict=True)
    overlap: tuple[EllipsisType | slice, ...] = (..., *(slice(min(sizes)) for sizes in size_pairs))
    result = prediction.clone()
    latents_weight, prediction_weight = previous.coefficients
    latents_term = latents_weight * upcast_to_fp32(previous.latents[overlap])
    denoised = latents_term - prediction_weight * upcast_to_fp32(prediction[overlap])
    latents_weight, prediction_weight = current.coefficients
    if prediction_weight:
        result[overlap] = (latents_weight * upcast_to_fp32(current.latents[overlap]) - denoised) / prediction_weight
    return result
