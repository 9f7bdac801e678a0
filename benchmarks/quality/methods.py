"""The guidance methods. Each returns its samples, and its cost in full passes of the transformer."""

import copy
import random
import zlib
from functools import cache

import diffusers
import torch
from diffusers.hooks import HookRegistry, SmoothedEnergyGuidanceConfig
from diffusers.hooks.smoothed_energy_guidance_utils import _apply_smoothed_energy_guidance_hook

import s2fast
from benchmarks.quality.experiments import Experiment
from benchmarks.quality.tasks import TOY_SCALE
from s2fast.bench.stock_s2 import run_stock_s2
from s2fast.demo.model import call_arguments


def sample_s2fast(task, noise, labels, experiment, seed, **options):
    """Sample with `s2fast.compile(**options)`. CFG is ω = 0, and skip-layer guidance is a pool of one mask."""
    pipe = s2fast.compile(copy.copy(task.pipe), **{"s2_seed": seed} | options)
    # The noise is given, so only `s2_seed="generator"` uses this generator. Its seed differs for each batch.
    generator = torch.Generator().manual_seed(zlib.crc32(noise.numpy().tobytes()))
    samples = pipe(**_make_arguments(noise, labels, experiment), generator=generator).images
    return samples, s2fast.last_run(pipe).block_evaluations / len(pipe.transformer.transformer_blocks)


def sample_calibrated(task, noise, labels, experiment, seed):
    calibration = calibrate_task(task, experiment.scale, experiment.steps)
    return sample_s2fast(
        task, noise, labels, experiment, seed, protect=calibration.protect, s2_scale=calibration.s2_scale
    )


@cache
def calibrate_task(task, scale, steps):
    """Return the calibration on one sample of each class, with noise that no experiment uses."""
    noise = torch.randn(task.class_count, *task.shape, generator=torch.Generator().manual_seed(99))
    arguments = _make_arguments(noise, range(task.class_count), Experiment("", scale=scale, steps=steps))
    return s2fast.calibrate(task.pipe, step_budgets=(), **arguments)


def sample_fresh_masks(task, noise, labels, experiment, seed, s2_scale):
    """Sample with masks drawn independently for each step and each batch, as in the paper."""
    rng, depth = random.Random(float(noise.sum())), len(task.pipe.transformer.transformer_blocks)
    is_guided = [0.1 <= (i + 0.5) / experiment.steps <= 0.9 for i in range(experiment.steps)]
    masks = [((rng.randrange(1, depth - 1),),) if is_step_guided else () for is_step_guided in is_guided]
    passes = experiment.steps * (1 + (experiment.scale > 1)) + sum(is_guided) * (depth - 1) / depth
    return run_stock_s2(task.pipe, masks, s2_scale, **_make_arguments(noise, labels, experiment)).images, passes


def sample_cfg_zero_star(task, noise, labels, experiment, seed):
    return _sample_with_guider(
        diffusers.ClassifierFreeZeroStarGuidance(experiment.scale), task, noise, labels, experiment
    )


def sample_seg(task, noise, labels, experiment, seed, strength):
    """Smoothed Energy Guidance (Hong, 2024) at infinite blur, with diffusers' hook on the two middle blocks.

    diffusers 0.44's guider never installs that hook, and the hook takes the queries' mean for a finite sigma.
    """
    model, (condition, no_condition) = _wrap_transformer(task.pipe.transformer), _make_conditions(labels)

    def compute_velocity(x, t, *_):
        cond = model(x, t, condition)
        uncond = model(x, t, no_condition) if experiment.scale > 1 else cond
        _apply_smoothed_energy_guidance_hook(task.pipe.transformer, SmoothedEnergyGuidanceConfig([5, 6]), 1.0, "seg")
        smoothed = model(x, t, condition)
        HookRegistry.check_if_exists_or_initialize(task.pipe.transformer).remove_hook("seg", recurse=True)
        return s2fast.combine(cond, uncond, smoothed, experiment.scale, strength)

    return _run_euler(task, noise, experiment.steps, compute_velocity), (2 + (experiment.scale > 1)) * experiment.steps


def sample_autoguidance(task, noise, labels, experiment, seed):
    """CFG with the early checkpoint's conditional prediction as the weak one. diffusers' AutoGuidance uses dropout."""
    guider, condition = diffusers.ClassifierFreeGuidance(experiment.scale), _make_conditions(labels)[0]
    strong, weak = _wrap_transformer(task.pipe.transformer), _wrap_transformer(task.early_model)

    def compute_velocity(x, t, *_):
        return guider.forward(strong(x, t, condition), weak(x, t, condition)).pred

    return _run_euler(task, noise, experiment.steps, compute_velocity), 2 * experiment.steps


def sample_cfg_plus_plus(task, noise, labels, experiment, seed):
    """Denoise with the guided prediction, and add back the noise that uncond predicts (Chung et al., 2024)."""
    model, conditions = _wrap_transformer(task.pipe.transformer), _make_conditions(labels)

    def compute_velocity(x, t, step, sigma, next_sigma):
        cond, uncond = (model(x, t, condition) for condition in conditions)
        clean, noise = x - sigma * (uncond + experiment.scale * (cond - uncond)), x + (1 - sigma) * uncond
        return ((1 - next_sigma) * clean + next_sigma * noise - x) / (next_sigma - sigma)

    return _run_euler(task, noise, experiment.steps, compute_velocity), 2 * experiment.steps


def sample_classifier_guidance(task, noise, labels, experiment, seed):
    """Guide uncond with the gradient of the exact classifier of noisy points (Dhariwal and Nichol, 2021)."""
    model, unconditional = _wrap_transformer(task.pipe.transformer), _make_conditions(labels)[1]

    def compute_velocity(x, t, step, sigma, next_sigma):
        variance = ((1 - sigma) / TOY_SCALE) ** 2 + sigma**2
        posterior = (-torch.cdist(x.flatten(1), (1 - sigma) * task.modes).square() / (2 * variance)).softmax(1)
        gradient = sigma * (task.modes[labels] - posterior @ task.modes) / variance
        return model(x, t, unconditional) - experiment.scale * gradient.view_as(x)

    return _run_euler(task, noise, experiment.steps, compute_velocity), experiment.steps


# The keys are the values of `Experiment.method`, which quality.json stores.
METHODS = {
    "product": sample_s2fast,
    "calibrated": sample_calibrated,
    "fresh_masks": sample_fresh_masks,
    "cfg_zero_star": sample_cfg_zero_star,
    "seg": sample_seg,
    "autoguidance": sample_autoguidance,
    "cfg_plus_plus": sample_cfg_plus_plus,
    "classifier": sample_classifier_guidance,
}


def _make_arguments(noise, labels, experiment):
    return call_arguments(labels) | {
        "latents": noise,
        "guidance_scale": experiment.scale,
        "num_inference_steps": experiment.steps,
    }


def _make_conditions(labels):
    arguments = call_arguments(labels)
    return arguments["pooled_prompt_embeds"], arguments["negative_pooled_prompt_embeds"]


def _wrap_transformer(model):
    return lambda x, t, condition: model(x, condition[:, None], condition, t.expand(len(x))).sample


def _run_euler(task, x, steps, compute_velocity):
    scheduler = copy.deepcopy(task.pipe.scheduler)
    scheduler.set_timesteps(steps)
    for step, t in enumerate(scheduler.timesteps):
        x = scheduler.step(compute_velocity(x, t, step, *scheduler.sigmas[step : step + 2]), t, x).prev_sample
    return x


def _sample_with_guider(guider, task, noise, labels, experiment):
    model, passes = task.pipe.transformer, []

    def compute_velocity(x, t, step, *_):
        guider.set_state(step, experiment.steps, t)
        branches = guider.prepare_inputs({"condition": _make_conditions(labels)})
        for branch in branches:
            guider.prepare_models(model)
            branch.noise_pred = _wrap_transformer(model)(x, t, branch.condition)
            guider.cleanup_models(model)
        passes.append(len(branches))
        return guider(branches).pred

    return _run_euler(task, noise, experiment.steps, compute_velocity), sum(passes)
