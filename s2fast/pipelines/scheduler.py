"""Reads a pipeline's scheduler: the arguments of its `step`, and its noise."""

import math
from collections.abc import Callable
from functools import wraps
from inspect import signature
from types import MethodType
from typing import Any

import torch
from torch import Tensor

from s2fast.errors import UnsupportedError
from s2fast.guidance.forecast.extrapolation import DenoisingCoefficients
from s2fast.guidance.forecast.step_budget import SchedulerSpec
from s2fast.guidance.session import StepPosition
from s2fast.pipelines.components import Scheduler
from s2fast.utils.call_args import CallArgs
from s2fast.utils.module_inspection import get_parameter_names
from s2fast.utils.patching import Patch, join_patches, patch_attribute

# These accept a generator, but use it only if their config or `eta` asks for noise.
DETERMINISTIC_SCHEDULERS = (
    "CogVideoXDDIMScheduler",
    "DDIMScheduler",
    "DPMSolverMultistepScheduler",
    "DPMSolverSinglestepScheduler",
    "EDMEulerScheduler",
    "EulerDiscreteScheduler",
    "FlowMatchEulerDiscreteScheduler",
    "FlowMatchHeunDiscreteScheduler",
)
# The config entries on which fitted forecast weights depend.
SOLVER_CONFIG_KEYS = ("prediction_type", "algorithm_type", "solver_type", "solver_order")


class SchedulerReference:
    """The object to which a patched `step` is bound. `deepcopy` redirects it only if it copies the scheduler too.

    MultiDiffusion saves and restores a scheduler's state as a deep copy of its `__dict__`, which has that `step`.
    """

    def __init__(self, scheduler: Scheduler) -> None:
        self.scheduler = scheduler

    def __deepcopy__(self, memo: dict[int, Any]) -> "SchedulerReference":
        return SchedulerReference(memo.get(id(self.scheduler), self.scheduler))


def intercept_scheduler_step(
    scheduler: Scheduler,
    handler: Callable[[Scheduler, CallArgs], CallArgs],
    is_active: Callable[[], bool] | None = None,
) -> Patch:
    """Return a patch with which `scheduler.step` runs on the arguments that `handler(scheduler, arguments)` returns.

    Copies of `scheduler` are patched too. The handler runs in the thread that opened the patch, until it is closed.
    `is_active` replaces that condition, so a copy can stay intercepted for longer.
    """
    class_step = type(scheduler).step

    def create_method(scheduler: Scheduler, instance_step: Any) -> MethodType:
        @wraps(class_step)  # pipelines inspect its signature
        def run_step(reference: SchedulerReference, *args: Any, **kwargs: Any) -> Any:
            self = reference.scheduler
            if is_active() if is_active else patch.is_active_in_current_thread:
                args, kwargs = handler(self, (args, kwargs))
            if instance_step is None:
                return class_step(self, *args, **kwargs)
            owner = getattr(instance_step, "__self__", None)
            if owner is scheduler or isinstance(owner, SchedulerReference):
                return instance_step.__func__(self if owner is scheduler else reference, *args, **kwargs)
            return instance_step(*args, **kwargs)

        return MethodType(run_step, SchedulerReference(scheduler))

    patch = join_patches(
        patch_attribute([scheduler], "step", create_method),
        patch_attribute(
            [scheduler], "__reduce_ex__", lambda x, _: MethodType(_reduce_scheduler, SchedulerReference(x))
        ),
    )
    return patch


def _reduce_scheduler(reference: SchedulerReference, protocol: int) -> tuple[Any, ...]:
    """Return `__reduce_ex__`'s result for a copy whose patched methods are bound to that copy, even in `copy.copy`."""
    scheduler = reference.scheduler
    class_reduce: Callable[..., Any] = type(scheduler).__reduce_ex__
    create_instance, args, state, *rest = class_reduce(scheduler, protocol)
    methods = {
        name: x for name, x in vars(scheduler).items() if type(getattr(x, "__self__", None)) is SchedulerReference
    }

    def create_copy(*args: Any) -> Scheduler:
        instance = create_instance(*args)
        vars(instance).update(
            {name: MethodType(x.__func__, SchedulerReference(instance)) for name, x in methods.items()}
        )
        return instance

    if isinstance(state, dict):
        state = {name: value for name, value in state.items() if name not in methods}
    return create_copy, args, state, *rest


def get_prediction_argument(scheduler_args: CallArgs) -> Any:
    args, kwargs = scheduler_args
    return args[0] if args else kwargs.get("model_output")


def get_timestep_argument(scheduler: Scheduler, scheduler_args: CallArgs) -> Tensor | float | None:
    """Return None if `scheduler.step` has no parameter named `timestep`, as can happen outside diffusers."""
    args, kwargs = scheduler_args
    return (dict(zip(get_parameter_names(type(scheduler).step), args, strict=False)) | kwargs).get("timestep")


def get_scheduler_order(scheduler: Scheduler) -> int:
    """Return the number of evaluations in a step, which is 2 for Heun's method."""
    return getattr(scheduler, "order", 1)


def get_step_position(scheduler: Scheduler, evaluation_index: int, loop_step_count: int) -> StepPosition:
    """Return the position of an evaluation in a loop that runs the last `loop_step_count` steps, as img2img does."""
    order = get_scheduler_order(scheduler)
    step_count = math.ceil(len(scheduler.timesteps) / order)
    return StepPosition(max(step_count - loop_step_count, 0) + evaluation_index // order, step_count)


class SchedulerNoiseModel:
    """Describes the loop's scheduler to the forecaster: whether it adds noise at each step, and how it denoises."""

    def __init__(self, get_scheduler: Callable[[], Scheduler], eta: object) -> None:
        self._get_scheduler, self._eta = get_scheduler, eta

    def update_eta(self, scheduler_args: CallArgs) -> bool:
        """Read the actual `eta`, which a decorator may have changed. Return whether that switched noise on or off."""
        previous_eta, self._eta = self._eta, scheduler_args[1].get("eta", self._eta)
        return bool(previous_eta) != bool(self._eta)

    def get_scheduler_spec(self) -> SchedulerSpec | None:
        """Return None if the scheduler adds noise or has no timesteps. Reading those synchronizes with the device."""
        scheduler = self._get_scheduler()
        if getattr(scheduler, "timesteps", None) is None or self._is_stochastic():
            return None
        settings = ", ".join(f"{key}={scheduler.config[key]}" for key in SOLVER_CONFIG_KEYS if key in scheduler.config)
        timesteps = torch.as_tensor(scheduler.timesteps).flatten().tolist()
        return SchedulerSpec(f"{type(scheduler).__name__}({settings})", tuple(map(float, timesteps)))

    def get_denoising_coefficients(self, step_index: int, evaluation_index: int) -> DenoisingCoefficients | None:
        """Return the coefficients for the latents as the model receives them, or None if no noise is added."""
        if not self._is_stochastic():
            return None
        scheduler = self._get_scheduler()
        index = step_index * scheduler.order + evaluation_index % scheduler.order
        prediction_type = scheduler.config.get("prediction_type")
        if prediction_type == "flow_prediction" or (prediction_type is None and hasattr(scheduler, "sigmas")):
            return DenoisingCoefficients(1, float(scheduler.sigmas[index]))
        if prediction_type == "sample":
            return DenoisingCoefficients(0, -1)
        if prediction_type not in ("epsilon", "v_prediction") or not hasattr(scheduler, "alphas_cumprod"):
            raise self._make_noise_error(f"has {prediction_type=} without a known noise schedule")
        if hasattr(scheduler, "sigmas"):  # noise-to-signal ratios, which may lie between two training timesteps
            alpha_cumprod = 1 / (1 + float(scheduler.sigmas[index]) ** 2)
        else:
            alpha_cumprod = float(scheduler.alphas_cumprod[int(scheduler.timesteps[index])])
        signal_scale, noise_scale = math.sqrt(alpha_cumprod), math.sqrt(1 - alpha_cumprod)
        if prediction_type == "v_prediction":
            return DenoisingCoefficients(signal_scale, noise_scale)
        return DenoisingCoefficients(1 / signal_scale, noise_scale / signal_scale)

    def require_deterministic_scheduler(self) -> None:
        """Raise if the scheduler adds noise. The coefficients are wrong for a loop that transforms the prediction."""
        if self._is_stochastic():
            raise self._make_noise_error("receives a prediction that the loop has transformed")

    def _is_stochastic(self) -> bool:
        """Return true also for an unknown scheduler that accepts a generator: a false positive only costs fidelity."""
        if (scheduler := self._get_scheduler()) is None:
            return False
        config, name, parameters = scheduler.config, type(scheduler).__name__, signature(scheduler.step).parameters
        if config.get("stochastic_sampling") or "sde" in f"{name} {config.get('algorithm_type')}".lower():
            return True
        if "eta" in parameters and self._eta:
            return True
        return "generator" in parameters and name not in DETERMINISTIC_SCHEDULERS

    def _make_noise_error(self, cause: str) -> UnsupportedError:
        return UnsupportedError(
            f"{type(self._get_scheduler()).__name__} adds noise at each step and {cause}, which forecasts cannot "
            "follow. Take fewer steps, with step_budget=1."
        )
