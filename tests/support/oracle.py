"""Reference implementations of the paper's method, as loops of separate passes. They share no code with s2fast."""

import copy
import functools
import inspect
from collections import defaultdict
from contextlib import ExitStack, contextmanager

import numpy as np
import torch
from diffusers import DiTPipeline, StableDiffusion3Pipeline
from diffusers.hooks import HookRegistry, LayerSkipConfig, apply_layer_skip
from diffusers.pipelines.ltx.pipeline_ltx import rescale_noise_cfg
from diffusers.utils.torch_utils import randn_tensor

TOLERANCE = 1e-5
MIN_GUIDANCE_EFFECT = 2 * TOLERANCE  # so that no result is within TOLERANCE of both S² and CFG


@contextmanager
def remove_blocks(model, mask):
    """Remove the blocks in `mask` from the model's block list. Yield the extra keyword arguments of the call: none."""
    name = "blocks" if hasattr(model, "blocks") else "transformer_blocks"
    blocks = getattr(model, name)
    setattr(model, name, torch.nn.ModuleList(block for i, block in enumerate(blocks) if i not in mask))
    try:
        yield {}
    finally:
        setattr(model, name, blocks)


@contextmanager
def skip_blocks_with_diffusers(model, mask):
    """Skip `mask` as diffusers does: with the yielded keyword argument on SD3, and with hooks on other models."""
    if hasattr(model, "context_embedder"):
        yield {"skip_layers": list(mask)}
        return
    apply_layer_skip(model, LayerSkipConfig(indices=list(mask)))
    try:
        yield {}
    finally:
        HookRegistry.check_if_exists_or_initialize(model).remove_hook("layer_skip_hook", recurse=True)


def get_step_scale(s2_scale, step, masks):
    """Return ω at the executed step `step`. A list covers the whole schedule, of which img2img runs only the end."""
    return s2_scale[step - len(masks)] if isinstance(s2_scale, list | tuple) else s2_scale


def assert_guidance(masks, s2_scale, expect_guidance):
    """Assert that some step has a mask and a nonzero ω, or that none has if `expect_guidance` is false.

    Tests pass the masks that s2fast reports. If S² were disabled, those would be empty and the loops would agree.
    """
    has_guidance = any(masks[step] and get_step_scale(s2_scale, step, masks) for step in range(len(masks)))
    assert has_guidance == expect_guidance, f"{expect_guidance=}, but {masks=} and {s2_scale=}"


@torch.no_grad()
def run_reference_loop(
    case, masks, s2_scale=0.25, drop_blocks=remove_blocks, on_step_end=None, expect_guidance=True, **overrides
):
    """Return the result of S² from a denoising loop written here, for SD3, Wan and DiT.

    `masks` has the masks of each step. `drop_blocks(model, mask)` is the context in which a sub-network runs.
    `on_step_end(step_index, arguments)` runs after each step, like a pipeline callback.
    """
    assert_guidance(masks, s2_scale, expect_guidance)
    pipe, arguments = case.pipe, case.make_seeded_arguments(overrides)
    transformer = pipe.transformer or pipe.transformer_2
    device, dtype, channels = pipe._execution_device, transformer.dtype, transformer.config.in_channels
    is_sd3, is_dit = isinstance(pipe, StableDiffusion3Pipeline), isinstance(pipe, DiTPipeline)
    if is_dit:
        shape = (
            len(arguments["class_labels"]),
            channels,
            transformer.config.sample_size,
            transformer.config.sample_size,
        )
    else:
        frames = () if is_sd3 else (arguments["num_frames"] // 4 + 1,)
        shape = (len(arguments["prompt_embeds"]), channels, *frames, arguments["height"] // 8, arguments["width"] // 8)
    if is_sd3 or is_dit:
        x = randn_tensor(shape, arguments["generator"], device, arguments.get("noise_dtype", dtype)).to(dtype)
    else:
        x = randn_tensor(shape, arguments["generator"], device, torch.float32)

    def run_transformer(model, x, t, prefix="", **extra):
        t = t.to(device).expand(len(x))
        if is_dit:
            labels = torch.tensor([1000] * len(x) if prefix else arguments["class_labels"], device=device)
            return model(x, t, labels).sample[:, :channels]
        text = arguments[f"{prefix}prompt_embeds"]
        if is_sd3:
            extra["joint_attention_kwargs"] = arguments.get("joint_attention_kwargs")
            return model(x, text, arguments[f"{prefix}pooled_prompt_embeds"], t, **extra).sample
        return model(x.to(dtype), t, text, attention_kwargs=arguments.get("attention_kwargs")).sample

    scheduler = copy.deepcopy(pipe.scheduler)
    scheduler.set_timesteps(arguments["num_inference_steps"], device=device)
    boundary = pipe.config.get("boundary_ratio")
    for step_index, t in enumerate(scheduler.timesteps):
        model, scale = pipe.transformer, arguments["guidance_scale"]
        if boundary is not None and t < boundary * 1000:
            model, scale = pipe.transformer_2, arguments.get("guidance_scale_2") or scale
        if is_dit:
            x = scheduler.scale_model_input(x, t)
        guided = cond = run_transformer(model, x, t)
        if arguments["guidance_scale"] > 1:
            uncond = run_transformer(model, x, t, "negative_")
            guided = uncond + scale * (cond - uncond)
        subs = []
        for mask in masks[step_index // scheduler.order]:
            with drop_blocks(model, mask) as extra:
                subs.append(run_transformer(model, x, t, **extra))
        if subs:
            guided = guided - get_step_scale(s2_scale, step_index // scheduler.order, masks) * (
                torch.stack(subs).mean(0) - cond
            )
        x = scheduler.step(guided, t, x).prev_sample
        if on_step_end:
            on_step_end(step_index, arguments)
    return (pipe.vae.decode(x).sample / 2 + 0.5).clamp(0, 1) if is_dit else x


def return_block_inputs(block, args, kwargs, output):
    """A forward hook that replaces a block's output with its inputs. It identifies the two streams by shape."""
    arguments = inspect.signature(block.forward).bind(*args, **kwargs).arguments
    if torch.is_tensor(output):
        return arguments["hidden_states"]
    streams = {arguments[name].shape: arguments[name] for name in ("hidden_states", "encoder_hidden_states")}
    assert len(streams) == 2
    return tuple(None if x is None else streams[x.shape] for x in output)


def extrapolate_prediction(history, step):
    """Return the forecast at `step` from `history`, a dict from step index to prediction.

    It is the mean of the line through the last two predictions and the parabola through the last three.
    """
    *_, previous_step, last_step = [-1, *history]
    fits, step = [], last_step + (last_step - previous_step) * np.tanh((step - last_step) / (last_step - previous_step))
    for steps in (list(history)[-2:], list(history)[-3:]):
        values = np.stack([history[i].double().cpu().numpy().ravel() for i in steps])
        fits.append(np.polyval(np.polyfit(steps, values, len(steps) - 1), step))
    return torch.from_numpy(sum(fits) / 2).to(history[steps[0]]).view_as(history[steps[0]])


@torch.no_grad()
def run_stock_loop(case, masks, s2_scale=0.25, forecast_steps=(), reuse_steps=(), expect_guidance=True, **overrides):
    """Return the result of S² from the pipeline's stock loop, with the correction added to `scheduler.step`'s input.

    It works for any pipeline, and needs neither λ nor the branch order: the conditional rows are those that contain the
    prompt. The correction comes from complete passes. At `forecast_steps`, extrapolations replace the model's outputs.
    Steps in `reuse_steps` that have no mask reuse the last correction.
    """
    assert_guidance(masks, s2_scale, expect_guidance)
    pipe, arguments, calls, steps = copy.copy(case.pipe), case.make_seeded_arguments(overrides), [], []
    histories, deltas = defaultdict(dict), {}
    pipe.__class__ = next(cls for cls in type(pipe).__mro__ if "_s2fast_stock" not in vars(cls))
    scheduler = vars(pipe)["scheduler"] = copy.deepcopy(pipe.scheduler)

    def compute_delta(step_masks):
        for model, args, kwargs, output in calls:
            text = kwargs["class_labels"] if "class_labels" in arguments else kwargs["encoder_hidden_states"]
            prompts = torch.as_tensor(arguments.get("class_labels", arguments.get("prompt_embeds"))).to(text)
            if rows := [i for i, x in enumerate(text) if any(torch.equal(x, prompt) for prompt in prompts)]:
                list_names = ("blocks", "transformer_blocks", "single_transformer_blocks")
                blocks, subs = [block for name in list_names for block in getattr(model, name, ())], []
                for mask in step_masks:
                    with ExitStack() as hooks:
                        for i in mask:
                            hooks.enter_context(blocks[i].register_forward_hook(return_block_inputs, with_kwargs=True))
                        subs.append(model.forward(*args, **kwargs)[0][rows])
                if subs:
                    deltas[len(steps) % scheduler.order] = output[rows] - torch.stack(subs).mean(0)
                return output[rows], deltas.get(len(steps) % scheduler.order, 0 * output[rows])
        raise AssertionError("no transformer call in this step received the prompt")

    @functools.wraps(original_step := scheduler.step)
    def run_corrected_step(guided, *args, **kwargs):
        if (step_masks := masks[len(steps) // scheduler.order]) or len(steps) // scheduler.order in reuse_steps:
            cond, correction = (x[:, : guided.shape[1]] for x in compute_delta(step_masks))
            correction = correction * get_step_scale(s2_scale, len(steps) // scheduler.order, masks)
            if "Qwen" in str(type(pipe).__mro__) and len(calls) == 2:
                uncond = calls[1][3][:, : guided.shape[1]]
                guided = uncond + arguments.get("true_cfg_scale", 4.0) * (cond - uncond) + correction
                guided = guided * cond.norm(dim=-1, keepdim=True) / guided.norm(dim=-1, keepdim=True)
            elif arguments.get("guidance_rescale"):
                uncond = calls[0][3][: len(cond)]
                guided = uncond + pipe.guidance_scale * (cond - uncond) + correction
                guided = rescale_noise_cfg(guided, cond, arguments["guidance_rescale"])
            else:
                guided = guided + torch.cat([correction] * (len(guided) // len(correction)))  # DiT steps both halves
        calls.clear()
        steps.append(None)
        return original_step(guided, *args, **kwargs)

    def record_call(model, args, kwargs, output):
        step_index, evaluation_index = divmod(len(steps), scheduler.order)
        history = histories[model, evaluation_index, len(calls)]
        if step_index in forecast_steps:
            output[0].copy_(extrapolate_prediction(history, step_index))
        elif forecast_steps:
            history[step_index] = output[0].clone()
        calls.append((model, args, kwargs, output[0]))

    scheduler.step = run_corrected_step
    with ExitStack() as hooks:
        for model in {getattr(pipe, name, None) for name in ("transformer", "transformer_2")} - {None}:
            hooks.enter_context(model.register_forward_hook(record_call, with_kwargs=True))
        return pipe(**arguments)[0]


def compute_max_relative_error(actual, expected):
    """Return max|actual − expected| / max|expected|. A NaN difference counts as infinite."""
    difference = (actual.float() - expected.float()).abs().nan_to_num(float("inf")).max()
    return (difference / expected.float().abs().max()).item()


def assert_matches_reference(case, loop=run_reference_loop, expect_guidance=True, **overrides):
    """Call the compiled pipeline, assert that its result matches `loop` on the current pipeline, and return it.

    The result must also differ from that of `loop` without S². With `expect_guidance=False`, no step may be guided.
    """
    result, run = case(**overrides), case.run
    arguments = {key: value for key, value in overrides.items() if key not in ("s2_scale", "s2_seed")}
    assert (
        compute_max_relative_error(
            result, loop(case, run.masks, run.s2_scale, expect_guidance=expect_guidance, **arguments)
        )
        < TOLERANCE
    )
    if expect_guidance:
        effect = compute_max_relative_error(
            result, loop(case, [()] * len(run.masks), expect_guidance=False, **arguments)
        )
        assert effect > MIN_GUIDANCE_EFFECT, f"S² changes the result by only {effect:.0e}. Increase s2_scale."
    return result
