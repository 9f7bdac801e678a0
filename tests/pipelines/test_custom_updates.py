"""Loops with their own update, buffers, untraced branches or temporary hooks equal a loop that adds S² itself."""

import copy
import sys
import threading
from contextlib import contextmanager, nullcontext

import diffusers
import pytest
import torch

import s2fast
from tests.support.loops import edit_pipeline_loop
from tests.support.modular import make_modular_cases
from tests.support.oracle import compute_max_relative_error
from tests.support.tiny import make_case
from tests.support.variants import make_noise

MODEL = make_case("sd3", depth=4).model
WEAK_MODEL = copy.deepcopy(MODEL)
STEP_COUNT = 3
IMAGE_LATENTS = make_noise(1, 4, 4, 6, seed=7)


def predict(x, t, prompt, model=MODEL, **kwargs):
    embeddings = make_noise(len(x), 5, 12, seed=ord(prompt))
    return model(x, embeddings, embeddings[:, 0, :8], t.expand(len(x)), **kwargs).sample


class FunctionPipeline(diffusers.DiffusionPipeline):
    def __init__(self, transformer, scheduler, inverse_scheduler):
        super().__init__()
        self.register_modules(transformer=transformer, scheduler=scheduler, inverse_scheduler=inverse_scheduler)

    @torch.no_grad()
    def __call__(self, run_loop, get_correction=lambda *_: 0, num_inference_steps=STEP_COUNT):
        return run_loop(self, get_correction)


def make_pipeline(**options):
    scheduler_class = diffusers.FlowMatchEulerDiscreteScheduler
    pipe = FunctionPipeline(MODEL, scheduler_class(), scheduler_class())
    return s2fast.compile(pipe, **{"s2_scale": 2.0, "pool": [(1,), (2,)], "interval": (0, 1)} | options)


def assert_matches_reference(run_loop, step_count=STEP_COUNT, **options):
    """`run_loop(pipe, get_correction)` adds `get_correction(step_index, x, t)`, which is 0 in the compiled pipeline."""
    pipe = make_pipeline(**options)
    cold, masks = pipe(run_loop), s2fast.last_run(pipe).masks
    assert type(cold) is torch.Tensor and len(masks) == step_count and any(masks)
    assert torch.equal(cold, pipe(run_loop)) and masks == s2fast.last_run(pipe).masks

    def compute_correction(step_index, x, t):
        return sum(2 * (predict(x, t, "c") - predict(x, t, "c", skip_layers=mask)) for mask in masks[step_index])

    expected = s2fast.restore(pipe)(run_loop, compute_correction)
    assert compute_max_relative_error(cold, expected) < 1e-5 < compute_max_relative_error(pipe(run_loop), expected) / 2


def make_loop(get_velocity, update=None, first_step=0):
    """`get_velocity(x, t, get_correction, state)` has a `state` dict that lasts for one call of the pipeline."""

    def run_loop(pipe, get_correction):
        x, state = make_noise(1, 4, 4, 6), {}
        pipe.scheduler.set_timesteps(STEP_COUNT)
        for i, t in enumerate(pipe.scheduler.timesteps[first_step:]):
            velocity = get_velocity(x, t, lambda x, i=i, t=t: get_correction(i, x, t), state)
            sigma, next_sigma = pipe.scheduler.sigmas[first_step + i : first_step + i + 2]
            x = update(x, velocity, sigma, next_sigma, state) if update else pipe.scheduler.step(velocity, t, x)[0]
        return x

    return run_loop


def predict_cond(x, t, get_correction, state):
    return predict(x, t, "c") + get_correction(x)


def predict_cfg(x, t, get_correction, state):
    uncond = predict(x, t, "u")
    return uncond + 4 * (predict(x, t, "c") - uncond) + get_correction(x)


def make_rf_inversion_update(eta):
    def update_latents(x, prediction, sigma, next_sigma, state):
        velocity, target_velocity = -prediction, (IMAGE_LATENTS - x) / sigma
        return x + (velocity + (eta if sigma > 0.1 else 0) * (target_velocity - velocity)) * (sigma - next_sigma)

    return update_latents


def update_with_two_velocities(x, velocity, sigma, next_sigma, state):
    """The Adams-Bashforth method, which has the arithmetic of CFG."""
    previous, state["velocity"] = state.get("velocity", velocity), velocity
    return x + (next_sigma - sigma) * (velocity + 0.5 * (velocity - previous))


def update_in_place(x, velocity, sigma, next_sigma, state):
    return x.add_(velocity, alpha=float(next_sigma - sigma))


@pytest.mark.parametrize(
    ("get_velocity", "update"),
    [
        (predict_cond, make_rf_inversion_update(0.7)),
        (predict_cond, make_rf_inversion_update(1.0)),
        (predict_cond, update_with_two_velocities),
        (predict_cfg, update_in_place),
        (predict_cfg, lambda x, velocity, sigma, next_sigma, _: torch.addcmul(x, velocity, next_sigma - sigma)),
    ],
)
def test_manual_update_matches_reference(get_velocity, update):
    assert_matches_reference(make_loop(get_velocity, update))


def test_manual_timesteps_and_a_decoder_match_reference():
    def run_loop(pipe, get_correction):
        x = make_noise(1, 4, 4, 6)
        for i, t in enumerate(torch.tensor([900.0, 600.0, 300.0])):
            x = x - 0.3 * predict_cfg(x, t, lambda x, i=i, t=t: get_correction(i, x, t), None)
        return MODEL.pos_embed.proj(x)

    assert_matches_reference(run_loop, interval=(0.4, 1))


def test_pipeline_without_a_scheduler_is_guided():
    def run_loop(pipe, get_correction):
        x = make_noise(1, 4, 4, 6)
        for t in torch.tensor([900.0, 600.0, 300.0]):
            x = x - 0.3 * predict(x, t, "c")
        return x

    pipe = s2fast.compile(FunctionPipeline(MODEL, None, None), s2_scale=2.0, pool=[(1,), (2,)], interval=(0, 1))
    assert torch.equal(pipe(run_loop), make_pipeline()(run_loop)) and all(s2fast.last_run(pipe).masks)


@pytest.mark.parametrize("has_scheduler", [False, True])
def test_manual_update_is_calibrated_like_a_scheduler_step(has_scheduler):
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler()
    scheduler.set_timesteps(STEP_COUNT)

    def run_loop(pipe, get_correction):
        x = make_noise(1, 4, 4, 6)
        for t, sigma_change in zip(scheduler.timesteps, scheduler.sigmas.diff(), strict=True):
            x = x + sigma_change * predict_cfg(x, t, lambda x: 0, None)
        return x

    expected = s2fast.calibrate(make_pipeline(), run_loop=make_loop(predict_cfg), step_budgets=())
    pipe = FunctionPipeline(MODEL, type(scheduler)() if has_scheduler else None, None)
    actual = s2fast.calibrate(s2fast.compile(pipe, pool=[(1,), (2,)], interval=(0, 1)), run_loop=run_loop)
    assert actual.effects["transformer"] == pytest.approx(expected.effects["transformer"], rel=1e-4)
    assert (actual.protect, actual.step_budgets) == (expected.protect, {})


def predict_windows(x, t, get_correction, state):
    total, counts = torch.zeros_like(x), torch.zeros_like(x)
    for window in (slice(0, 4), slice(2, 6)):
        total[..., window].add_(predict_cfg(x[..., window], t, get_correction, state))
        counts[..., window] += 1
    return total / counts


def make_semantic_guidance(has_cfg):
    def predict_edited(x, t, get_correction, state):
        cond, edit = predict(x, t, "c"), predict(x, t, "e")
        base = predict(x, t, "u") if has_cfg else cond
        guided = base + 4 * (cond - base) if has_cfg else cond
        edits, difference = torch.zeros(1, *x.shape), 5 * (edit - base)
        threshold = torch.quantile(difference.abs().flatten(2), 0.3, dim=2)[..., None, None]
        edits[0] = torch.where(difference.abs() >= threshold, difference, torch.zeros_like(difference))
        state["momentum"] = torch.einsum("c,cbkij->bkij", torch.ones(1), edits) + 0.3 * state.get("momentum", 0)
        return guided + state["momentum"] + get_correction(x)

    return predict_edited


def predict_with_cached_uncond(x, t, get_correction, state):
    cond = predict(x, t, "c")
    if "uncond" not in state:
        state["uncond"] = predict(x, t, "u")
    return state["uncond"].to(x.device) + 4 * (cond - state["uncond"].clone()) + get_correction(x)


def predict_denoised_with_weak_model(x, t, get_correction, state):
    sigma = t / 1000
    uncond, cond = torch.cat([x - sigma * predict(x, t, "u", WEAK_MODEL), x - sigma * predict(x, t, "c")]).chunk(2)
    return (x - (cond - 0.5 * (uncond - cond) * 6)) / sigma + get_correction(x)


def make_image_guidance(text_scale, image_scale):
    def predict_pix2pix(x, t, get_correction, state):
        uncond, image, cond = (predict(x, t, prompt) for prompt in "uic")
        return uncond + image_scale * (image - uncond) + text_scale * (cond - image) + get_correction(x)

    return predict_pix2pix


def predict_interpolated_cfg(x, t, get_correction, state):
    uncond, cond = predict(x, t, "u"), predict(x, t, "c")
    return cond + (0.5 - 1) * (cond - uncond) + get_correction(x)


@pytest.mark.parametrize(
    "get_velocity",
    [
        predict_windows,
        make_semantic_guidance(has_cfg=True),
        make_semantic_guidance(has_cfg=False),
        predict_with_cached_uncond,
        predict_denoised_with_weak_model,
        predict_interpolated_cfg,
        *(make_image_guidance(*scales) for scales in [(1.5, 1.6), (2, 2), (0.5, 1), (0, 1.5)]),
    ],
)
def test_prediction_matches_reference(get_velocity):
    assert_matches_reference(make_loop(get_velocity))


CFG_WEIGHTS = torch.tensor([-3.0, 4.0])
SCALE_MAP = 4 + IMAGE_LATENTS.tanh()


def sum_rows_of_buffer(uncond, cond):
    buffer = torch.zeros(2, *cond.shape)
    buffer[0], buffer[1] = -3 * uncond, 4 * cond
    return buffer.sum(0)


@pytest.mark.parametrize(
    "sum_branches",
    [
        lambda uncond, cond: torch.addcmul(uncond, cond - uncond, CFG_WEIGHTS[1]),
        lambda uncond, cond: torch.addcdiv(-3 * uncond, cond, 1 / CFG_WEIGHTS[1]),
        lambda uncond, cond: torch.lerp(uncond, end=cond, weight=4.0),
        lambda uncond, cond: torch.cat([-3 * uncond, 4 * cond]).sum(0, keepdim=True),
        lambda uncond, cond: torch.einsum("b,b...->...", CFG_WEIGHTS, torch.stack([uncond, cond])),
        lambda uncond, cond: (-3 * uncond).index_add(0, torch.tensor([0]), 4 * cond),
        lambda uncond, cond: cond.index_add(0, torch.tensor([0]), 3 * (cond - uncond)),
        lambda uncond, cond: (-3 * uncond).index_put_((torch.tensor([0]),), 4 * cond, accumulate=True),
        lambda uncond, cond: torch.cat([-3 * uncond, 4 * cond]).cumsum(0)[1:],
        lambda uncond, cond: cond + 3 * torch.rsub(uncond, cond),
        lambda uncond, cond: (x := torch.cat([-3 * uncond, 4 * cond])).add(x.flip(0))[:1],
        sum_rows_of_buffer,
        lambda uncond, cond: torch.stack([uncond, 4 * (cond - uncond)]).sum(0),
        lambda uncond, cond: 4 * cond - 3 * uncond,
        lambda uncond, cond: SCALE_MAP * cond + (1 - SCALE_MAP) * uncond,
    ],
)
@pytest.mark.parametrize(
    "update", [None, lambda x, velocity, sigma, next_sigma, _: x + (next_sigma - sigma) * velocity]
)
def test_unmeasurable_sum_raises_only_with_an_untraced_uncond(sum_branches, update):
    def make_summing_loop(model):
        return make_loop(
            lambda x, t, get_correction, _: (
                sum_branches(predict(x, t, "u", model), predict(x, t, "c")) + get_correction(x)
            ),
            update,
        )

    with pytest.raises(s2fast.UnsupportedError, match="untraced tensor that may be another branch"):
        make_pipeline()(make_summing_loop(WEAK_MODEL))
    assert_matches_reference(make_summing_loop(MODEL))


def test_scaled_cfg_raises_if_its_offset_resembles_a_prediction():
    def predict_autoguided(x, t, get_correction, state):
        return 1.5 * predict_cfg(x, t, get_correction, state) - 0.5 * predict(x, t, "c", WEAK_MODEL)

    with pytest.raises(s2fast.UnsupportedError, match="untraced tensor that may be another branch"):
        make_pipeline()(make_loop(predict_autoguided))


@pytest.mark.parametrize("is_batched", [False, True])
def test_blend_before_cfg_scales_the_correction(is_batched):
    def predict_blended(x, t, get_correction, state):
        branches = [predict(x, t, prompt) for prompt in "uc"]
        blended = [
            IMAGE_LATENTS + 0.6 * (v - IMAGE_LATENTS) for v in ([torch.cat(branches)] if is_batched else branches)
        ]
        uncond, cond = blended[0].chunk(2) if is_batched else blended
        return uncond + 4 * (cond - uncond) + 0.6 * get_correction(x)

    assert_matches_reference(make_loop(predict_blended))


@pytest.mark.parametrize(
    "update",
    [
        lambda x, step: (x + step) * IMAGE_LATENTS.sigmoid() + 0.1 * IMAGE_LATENTS,
        lambda x, step: torch.where(IMAGE_LATENTS > 0, x + step, IMAGE_LATENTS),
        lambda x, step: torch.addcmul(x + step, IMAGE_LATENTS, torch.tensor(0.1)),
    ],
)
def test_update_with_a_mask_or_noise_is_no_untraced_branch(update):
    assert_matches_reference(
        make_loop(predict_cfg, lambda x, v, sigma, next_sigma, _: update(x, (next_sigma - sigma) * v))
    )


def test_difference_that_is_filtered_in_the_frequency_domain_matches_reference():
    def predict_filtered(x, t, get_correction, state):
        uncond, cond = predict(x, t, "u"), predict(x, t, "c")
        spectrum = torch.fft.fft2(cond - uncond) * torch.linspace(1, 1.5, x.shape[-1])
        return uncond + 4 * torch.fft.ifft2(spectrum).real + get_correction(x)

    assert_matches_reference(make_loop(predict_filtered))


@pytest.mark.parametrize("get_velocity", [predict_cond, predict_cfg])
@pytest.mark.parametrize(
    "update",
    [
        lambda x, velocity, error, step_size: x + step_size * velocity - 0.5 * error,
        lambda x, velocity, error, step_size: x + step_size * (velocity + 0.4 * (IMAGE_LATENTS > 0) * error),
    ],
)
def test_target_of_the_denoised_latents_is_no_untraced_branch(get_velocity, update):
    def update_latents(x, velocity, sigma, next_sigma, state):
        return update(x, velocity, x - sigma * velocity - IMAGE_LATENTS, next_sigma - sigma)

    assert_matches_reference(make_loop(get_velocity, update_latents))


@pytest.mark.parametrize(
    "compute_gradient", [lambda loss, x: torch.autograd.grad(loss, x)[0], lambda loss, x: loss.backward() or x.grad]
)
def test_gradient_of_a_prediction_is_rejected(compute_gradient):
    def predict_steered(x, t, get_correction, state):
        velocity = predict_cfg(x, t, get_correction, state)
        with torch.enable_grad():
            denoised = (x - t / 1000 * velocity).detach().requires_grad_()
            return velocity + compute_gradient((denoised - IMAGE_LATENTS).square().mean(), denoised)

    run_loop = make_loop(predict_steered)
    with pytest.raises(s2fast.UnsupportedError, match="differentiates a function of a prediction"):
        make_pipeline()(run_loop)
    pipe = make_pipeline(s2_scale=0)
    assert compute_max_relative_error(pipe(run_loop), s2fast.restore(pipe)(run_loop)) < 1e-5


def test_scheduler_state_that_is_restored_for_each_window_matches_reference():
    """The loop of diffusers' MultiDiffusion pipeline."""

    def run_loop(pipe, get_correction):
        x, scheduler = make_noise(1, 4, 4, 6), pipe.scheduler
        scheduler.set_timesteps(STEP_COUNT)
        states = [copy.deepcopy(vars(scheduler))] * 2
        for i, t in enumerate(scheduler.timesteps):
            windows = list(x.chunk(2, dim=2))
            for j, window in enumerate(windows):
                vars(scheduler).update(states[j])
                velocity = predict_cfg(window, t, lambda x, i=i, t=t: get_correction(i, x, t), None)
                windows[j], states[j] = scheduler.step(velocity, t, window)[0], copy.deepcopy(vars(scheduler))
            x = torch.cat(windows, dim=2)
        return x

    def compute_correction(step_index, x, t):
        return 2 * (predict(x, t, "c") - predict(x, t, "c", skip_layers=[1])) if step_index else 0

    pipe = make_pipeline(pool=[(1,)], interval=(0.3, 1))
    actual = pipe(run_loop)
    assert "step" not in vars(pipe.scheduler)
    assert compute_max_relative_error(actual, s2fast.restore(pipe)(run_loop, compute_correction)) < 1e-5


def add_hook():
    return MODEL.transformer_blocks[3].ff.register_forward_hook(lambda _, args, kwargs, x: 9 * x, with_kwargs=True)


@contextmanager
def scale_weight():
    MODEL.proj_out.weight.mul_(2)
    yield
    MODEL.proj_out.weight.div_(2)


@pytest.mark.parametrize("change_model", [add_hook, scale_weight])
@pytest.mark.parametrize("changed_prompt", ["c", "u"])
def test_mispredicted_step_keeps_temporary_changes(change_model, changed_prompt):
    """uncond runs first, which is not the predicted layout. The loop also skips its first timestep."""

    def predict_changed(x, t, get_correction, state):
        with change_model() if changed_prompt == "u" else nullcontext():
            uncond = predict(x, t, "u")
        with change_model() if changed_prompt == "c" else nullcontext():
            return uncond + 4 * (predict(x, t, "c") - uncond) + get_correction(x)

    assert_matches_reference(make_loop(predict_changed, first_step=1), STEP_COUNT - 1)


def test_change_that_cannot_be_restored_raises_once():
    gains = []

    def predict_changed(x, t, get_correction, state):
        uncond = predict(x, t, "u")
        gains.append(2)
        cond = predict(x, t, "c")
        gains.clear()
        return uncond + 4 * (cond - uncond)

    pipe, run_loop = make_pipeline(), make_loop(predict_changed)
    with MODEL.proj_out.register_forward_hook(lambda _, args, x, get_gains=gains.copy: x * (1 + sum(get_gains()))):
        with pytest.raises(s2fast.UnsupportedError, match=r"changed its transformer.*Call the pipeline again"):
            pipe(run_loop)
        assert torch.equal(pipe(run_loop), pipe(run_loop))


def test_auto_guidance_keeps_its_hooks_in_modular_img2img():
    config = diffusers.LayerSkipConfig([2, 3, 4], "transformer_blocks", skip_attention=False)
    guider = diffusers.AutoGuidance(guidance_scale=5.0, auto_guidance_config=config, dropout=1.0)
    case = make_modular_cases("sd3", guider=lambda _: guider, steps=4)[0]
    arguments = {"image_latents": make_noise(1, 4, 4, 6), "strength": 0.5}
    expected = case(**arguments)
    assert compute_max_relative_error(case.compile(s2_scale=1e-9)(**arguments), expected) < 1e-5


def test_forecast_step_with_another_call_keeps_its_hooks():
    config = diffusers.LayerSkipConfig([2, 3, 4], "transformer_blocks", skip_attention=False)
    guider = diffusers.SkipLayerGuidance(guidance_scale=5.0, skip_layer_guidance_stop=1.0, skip_layer_config=config)
    case = make_modular_cases("sd3", guider=lambda _: guider)[0]
    expected, actual = case(), case.compile(s2_scale=0, step_budget=[0, 2, 3])()
    assert not case.run.forecast_steps and compute_max_relative_error(actual, expected) < 1e-5


def test_inversion_with_another_scheduler_has_separate_positions():
    def run_loop(pipe, get_correction):
        x, step_indices = make_noise(1, 4, 4, 6), iter(range(2 + STEP_COUNT))
        for scheduler, sigmas in ((pipe.inverse_scheduler, [0.2, 0.8]), (pipe.scheduler, [0.9, 0.6, 0.3])):
            scheduler.set_timesteps(sigmas=sigmas)
            for t in scheduler.timesteps:
                x = scheduler.step(predict(x, t, "c") + get_correction(next(step_indices), x, t), t, x)[0]
        return x

    assert_matches_reference(run_loop, 2 + STEP_COUNT, interval=(0.4, 1))


@pytest.mark.parametrize("is_failing", [False, True])
def test_predictions_that_outlive_the_call_are_untraced_tensors(is_failing):
    code = f"self.kept = [noise_pred, {{0: (latents - noise_pred_text,)}}]; 1 / {not is_failing}; latents_dtype ="
    case = edit_pipeline_loop(make_case("sd3", dtype=torch.bfloat16, depth=4, steps=1), "latents_dtype =", code)
    with pytest.raises(ZeroDivisionError) if is_failing else nullcontext():
        case.compile(pool=[(1,)])()
    for tensor in (case.pipe.kept[0], case.pipe.kept[1][0][0]):
        assert (type(tensor), tensor.dtype, vars(tensor)) == (torch.Tensor, torch.bfloat16, {})


def update_normalized(x, velocity, sigma, next_sigma, state):
    x = x + (next_sigma - sigma) * velocity
    return (x - x.mean()) / x.std()


def predict_thresholded(x, t, get_correction, state):
    x0 = x - t / 1000 * predict_cond(x, t, get_correction, state)
    threshold = x0.abs().quantile(0.8)
    return (x - x0.clamp(-threshold, threshold) / threshold) / (t / 1000)


@pytest.mark.parametrize(("get_velocity", "update"), [(predict_cond, update_normalized), (predict_thresholded, None)])
def test_statistic_without_cfg_is_corrected(get_velocity, update):
    assert_matches_reference(make_loop(get_velocity, update))


@pytest.mark.filterwarnings("ignore:To copy construct")
def test_untraceable_copy_of_a_difference_raises():
    def predict_copied(x, t, get_correction, state):
        uncond = predict(x, t, "u")
        return uncond + 4 * torch.tensor(predict(x, t, "c") - uncond)

    with pytest.raises(s2fast.UnsupportedError, match="cannot be traced"):
        make_pipeline()(make_loop(predict_copied))


@pytest.mark.parametrize("copy_scheduler", [copy.copy, copy.deepcopy, lambda x: copy.copy(copy.deepcopy(x))])
def test_copy_of_the_scheduler_has_separate_state(copy_scheduler):
    def run_loop(pipe, get_correction):
        x = make_noise(1, 4, 4, 6)
        pipe.scheduler.set_timesteps(STEP_COUNT)
        schedulers = [copy_scheduler(pipe.scheduler) for _ in range(2)]
        for i, t in enumerate(pipe.scheduler.timesteps):
            velocity = predict_cfg(x, t, lambda x, i=i, t=t: get_correction(i, x, t), None)
            x = sum(scheduler.step(velocity, t, x)[0] for scheduler in schedulers) / 2
        assert pipe.scheduler.step_index is None
        return x

    assert_matches_reference(run_loop)


@pytest.mark.parametrize("update", [None, update_in_place])
def test_preview_thread_can_run_while_the_loop_continues(update):
    threads, previews = [], []

    def predict_with_preview(x, t, get_correction, state):
        velocity = predict_cfg(x, t, get_correction, state)
        sample = x.clone()

        def make_previews():
            previews.append([(sample - t / 1000 * velocity).numpy() for _ in range(20)])

        threads.append(threading.Thread(target=make_previews))
        threads[-1].start()
        return velocity

    switch_interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-4)
    try:
        assert_matches_reference(make_loop(predict_with_preview, update))
    finally:
        sys.setswitchinterval(switch_interval)
    for thread in threads:
        thread.join()
    assert len(previews) == len(threads)
