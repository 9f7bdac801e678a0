"""Tells whether a ComfyUI sampler adds noise, which decides how steps are forecast."""

from inspect import signature
from typing import Any

from torch import Tensor

# Whether it adds noise, for each of ComfyUI's own samplers whose parameters suggest the opposite.
NOISE_BY_NAME = {
    "sample_res_multistep": False,
    "sample_res_multistep_cfg_pp": False,
    "VOID_DDIM": False,
    "sample_ar_video": True,
    "sample_lcm_upscale": True,
}


def is_sampler_stochastic(sampler: Any, sigmas: Tensor) -> bool:
    """Return whether `sampler` adds noise with its current options. If that is unknown, it is assumed to."""
    function = getattr(sampler, "sampler_function", None)
    name = getattr(function, "__name__", type(sampler).__name__)
    if function is None or name in NOISE_BY_NAME:
        return NOISE_BY_NAME.get(name, True)
    values = {key: parameter.default for key, parameter in signature(function).parameters.items()}
    values |= sampler.extra_options
    if not getattr(function, "__module__", "").startswith("comfy."):  # its `eta` may control only a part of the noise
        return bool("noise_sampler" in values or sampler.extra_options.get("s_churn"))
    if values.get("s_noise") == 0 and not values.get("s_noise_end"):
        return False
    if values.get("tau_func"):  # SA-Solver
        return any(values["tau_func"](sigma) > 0 for sigma in sigmas[1:])
    return bool(values.get("s_churn", values.get("eta", "noise_sampler" in values)))
