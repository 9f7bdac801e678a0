"""Connects one of ComfyUI's sampling runs to a `GuidanceSession`."""

import logging
from typing import Any

from torch import Tensor

from s2fast.errors import UnsupportedError
from s2fast.guidance.forecast.extrapolation import DenoisingCoefficients
from s2fast.guidance.seeds import derive_s2_seed
from s2fast.guidance.session import GuidanceSession, StepPosition
from s2fast.integrations.comfyui.block_dropper import MODEL_NAME
from s2fast.integrations.comfyui.runner import ComfyUIRunner, HookArgs, ModelCall
from s2fast.integrations.comfyui.sampler_noise import is_sampler_stochastic
from s2fast.options import Options
from s2fast.runtime.runner import Runner
from s2fast.runtime.transformer import TransformerHandle, TransformerSpec
from s2fast.settings import Settings
from s2fast.utils.patching import undo_patches_on_exit

LOGGER = logging.getLogger("s2fast")
SAMPLE_PARAMETERS = "noise", "latent_image", "sampler", "sigmas", "denoise_mask", "callback", "disable_pbar", "seed"

type ModelPatcher = Any  # ComfyUI's class


@undo_patches_on_exit
def run_sampler(
    options: Options, spec: TransformerSpec, settings: Settings | None, executor: Any, /, *args: Any, **kwargs: Any
) -> Tensor:
    """Wrap `CFGGuider.outer_sample`. By then all other nodes have patched the model, and `model_options` is a copy."""
    arguments = dict(zip(SAMPLE_PARAMETERS, args, strict=False)) | kwargs
    sigmas = arguments["sigmas"].cpu()
    model_options, patcher = executor.class_obj.model_options, executor.class_obj.model_patcher
    if "easycache" in model_options["transformer_options"]:
        raise UnsupportedError(
            "EasyCache and LazyCache would replace the sub-network's predictions with old results. Remove them."
        )
    if len(sigmas) < 2:
        return executor(*args, **kwargs)
    if settings:
        settings.validate_step_count(len(sigmas) - 1, options)
    options.validate_step_count(len(sigmas) - 1)
    if options.s2_seed == "generator":
        options = options.with_overrides(s2_seed=derive_s2_seed(arguments.get("seed") or 0))
    options = _adapt_options(options, sigmas, patcher)
    if not options.drops_blocks:
        return executor(*args, **kwargs)

    transformer = TransformerHandle(MODEL_NAME, patcher.model.diffusion_model, spec)
    runner = ComfyUIRunner(model_options.get("sampler_calc_cond_batch_function"))
    hooks = _SamplerHooks(options, transformer, runner, sigmas, is_sampler_stochastic(arguments["sampler"], sigmas))
    post_cfg_functions = model_options.get("sampler_post_cfg_function", [])
    model_options["sampler_calc_cond_batch_function"] = hooks.predict_branches
    model_options["sampler_post_cfg_function"] = [hooks.apply_correction, *post_cfg_functions]
    result = executor(*args, **kwargs)
    if not hooks.has_run:
        raise _make_bypass_error()
    if bypassed_blocks := sorted(runner.dropper.bypassed_blocks):
        message = f"Another node replaces blocks {bypassed_blocks}, so S² cannot drop them."
        if not runner.dropper.has_dropped_blocks:
            raise UnsupportedError(f"{message} Remove that node, or add those blocks to protect.")
        LOGGER.warning(message)
    for note in runner.record.notes:
        LOGGER.warning(note)
    return result


def _adapt_options(options: Options, sigmas: Tensor, patcher: ModelPatcher) -> Options:
    """Return `options` with `interval` converted from the model's noise schedule to a fraction of these steps."""
    step_count = len(sigmas) - 1
    max_sigma, min_sigma = map(patcher.get_model_object("model_sampling").percent_to_sigma, options.interval)
    guided_steps = [
        i for i, midpoint in enumerate((sigmas[:-1] + sigmas[1:]) / 2) if min_sigma <= midpoint <= max_sigma
    ]
    options.validate_scale_length(step_count)
    if guided_steps:
        return options.with_overrides(interval=(guided_steps[0] / step_count, (guided_steps[-1] + 1) / step_count))
    if isinstance(options.s2_scale, float) and options.s2_scale:  # as for the last of several chained samplers
        message = "None of this sampler's %d steps is between start=%g and stop=%g, so S² is not applied."
        LOGGER.warning(message, step_count, *options.interval)
        return options.with_overrides(s2_scale=0)
    return options


def _make_bypass_error() -> UnsupportedError:
    return UnsupportedError(
        "The sampler's guider bypasses ComfyUI's CFG function, so S² cannot be applied. Use CFGGuider or BasicGuider."
    )


class _SamplerHooks:
    """ComfyUI's hooks before and after CFG."""

    def __init__(
        self, options: Options, transformer: TransformerHandle, runner: Runner, sigmas: Tensor, is_stochastic: bool
    ) -> None:
        self.has_run = False
        self._transformer, self._sigmas, self._is_stochastic = transformer, sigmas, is_stochastic
        self._sigma = 0.0  # of the current evaluation
        self._uses_slopes = options.uses_forecasts
        self._session = GuidanceSession(options, runner, self._get_denoising_coefficients, has_custom_loop=False)

    def predict_branches(self, args: HookArgs) -> list[Tensor]:
        """Return the denoised image for each conditioning, like `calc_cond_batch`, and run the sub-networks."""
        sigma = self._sigma = float(args["sigma"].flatten()[0])
        step_index = int((self._sigmas[1:-1] >= sigma * (1 - 1e-6)).sum())
        active_uuids = [
            conditioning["uuid"]
            for conditionings in args["conds"]
            for conditioning in conditionings or ()
            if conditioning.get("timestep_end", 0) <= sigma <= conditioning.get("timestep_start", sigma)
        ]
        call = ModelCall(args, self._uses_slopes)
        # The UUIDs are an argument so that a change of conditioning resets the forecast history.
        call_args = (call, str(active_uuids)), {"hidden_states": args["input"]}
        session, transformer = self._session, self._transformer
        session.begin_evaluation(transformer, call_args, StepPosition(step_index, len(self._sigmas) - 1))
        cond = session.run_cond(transformer, call_args, is_paired=True)
        return [call.to_denoised(x).clone() for x in (cond, *session.run_uncond(transformer, call_args))]

    def apply_correction(self, args: HookArgs) -> Tensor:
        """Return the result of CFG, `args["denoised"]`, plus the correction."""
        if (predictions := self._session.pop_predictions()) is None:
            raise _make_bypass_error()
        self.has_run = True
        if not predictions.subs:
            return args["denoised"]
        cond, *subs = map(ModelCall(args, self._uses_slopes).to_denoised, (predictions.cond, *predictions.subs))
        # With λ = 0 the equation is its `uncond` argument plus the correction.
        return self._session.combine_predictions(cond, args["denoised"].to(cond), subs, cfg_scale=0)

    def _get_denoising_coefficients(self, step_index: int, evaluation_index: int) -> DenoisingCoefficients | None:
        return DenoisingCoefficients(1, self._sigma) if self._is_stochastic else None
