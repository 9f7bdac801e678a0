"""A pipeline that runs the denoising loop that a `LoopSpec` describes, and is its own S² reference.

This module does not import s2fast. Given masks, the loop runs the sub-networks and adds the correction itself.
"""

from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial

import diffusers
import torch
from torch import nn

STEP_COUNT, BLOCK_COUNT, TOKEN_COUNT, WIDTH = 3, 4, 6, 8
THREAD_TIMEOUT_SECONDS = 20
PROMPT_SEEDS = {"cond": 1, "uncond": 2, "third": 3}

# Each takes cond, uncond and the CFG scale.
CFG_FORMULAS = {
    "from_uncond": lambda cond, uncond, scale: uncond + scale * (cond - uncond),
    "from_cond": lambda cond, uncond, scale: cond + (scale - 1) * (cond - uncond),
    "lerp": lambda cond, uncond, scale: torch.lerp(uncond, cond, scale),
    "add_alpha": lambda cond, uncond, scale: torch.add(uncond, cond - uncond, alpha=scale),
    "in_place": lambda cond, uncond, scale: cond.sub_(uncond).mul_(scale).add_(uncond),
    "addcmul": lambda cond, uncond, scale: torch.addcmul(uncond, cond - uncond, torch.as_tensor(scale)),
    "stack": lambda cond, uncond, scale: torch.stack([uncond, scale * (cond - uncond)]).sum(0),
    "weighted_sum": lambda cond, uncond, scale: scale * cond + (1 - scale) * uncond,
    "weighted_difference": lambda cond, uncond, scale: scale * cond - (scale - 1) * uncond,
    "reversed_difference": lambda cond, uncond, scale: uncond - scale * (uncond - cond),
}
COPY_OPS = {
    None: lambda x: x,
    "to_device": lambda x: x.to(x.device),
    "to_copy": lambda x: x.to(torch.float32, copy=True),
    "clone": torch.clone,
    "float": lambda x: x.float(),
    "double": lambda x: x.double().float(),
    "detach": lambda x: x.detach().cpu(),
    "transpose": lambda x: x.transpose(1, 2).contiguous().transpose(1, 2),
    "split": lambda x: torch.cat(x.split(2, dim=1), dim=1),
}


@dataclass(frozen=True)
class LoopSpec:
    """The parts of a loop. The defaults are plain CFG, with one transformer call for each branch.

    Attributes:
        calls: The branches in the batch of each transformer call, in call order and chunk order.
        scale_form: `"tensor"` has the CFG scale for each sample. `"decay"` halves its distance from 1 at each step.
        third_role: How a third branch enters: as InstructPix2Pix's `"image"` branch, or as PAG's `"perturbed"` one.
        has_cfg_cutoff: Whether the last step runs cond alone.
        negation: The negated tensor, each `"branch"` or the `"sum"`.
        buffer: How a tensor is written to a preallocated one. `"windows"` and `"tiles"` are separate transformer calls
            for ranges of tokens, which overlap only in `"windows"`.
        buffer_target: What is written to the buffer, each `"branch"` or the `"sum"`.
        model_change: What changes the model during each call that has the branch `changed_branch`.
        uncond_source: `"cache"` computes uncond at every second step. The other values name a second model.
        worker_scope: What runs in a worker thread: the whole pipeline `"call"`, its `"loop"`, or one branch's call.
        update: What advances the latents: `scheduler.step`, or the loop's own Euler update.
        first_step: The index of the first timestep that the loop runs, as in img2img.
        repetition: How a second loop follows the first: with `"new_timesteps"`, or with the `"same_timesteps"`.
        returns_estimate: Whether the result is computed from the last prediction, not returned by the update.
    """

    calls: tuple[tuple[str, ...], ...] = (("cond",), ("uncond",))
    sample_count: int = 1
    formula: str = "from_uncond"
    cfg_scale: float = 5.0
    scale_form: str | None = None
    third_role: str = "perturbed"
    third_scale: float = 1.5
    has_cfg_cutoff: bool = False
    negation: str | None = None
    branch_copy: str | None = None
    sum_copy: str | None = None
    buffer: str | None = None
    buffer_target: str = "sum"
    model_change: str | None = None
    changed_branch: str = "uncond"
    uncond_source: str | None = None
    worker_scope: str | None = None
    update: str = "scheduler"
    first_step: int = 0
    sets_num_timesteps: bool = False
    repetition: str | None = None
    returns_estimate: bool = False
    has_callback: bool = False
    uses_inference_mode: bool = False
    is_generator: bool = False

    @property
    def step_indices(self):
        """The index in the schedule of each step that one pipeline call runs."""
        return list(range(self.first_step, STEP_COUNT)) * (2 if self.repetition else 1)


def make_noise(*shape, seed):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def run_in_worker(function):
    """Return `function()` from a new thread. A deadlock raises `TimeoutError`."""
    executor = ThreadPoolExecutor(1)
    future = executor.submit(function)
    executor.shutdown(wait=False)
    return future.result(THREAD_TIMEOUT_SECONDS)


class ResidualBlock(nn.Module):
    def __init__(self, seed):
        super().__init__()
        self.linear = nn.Linear(WIDTH, WIDTH, bias=False).requires_grad_(False)
        self.linear.weight.copy_(make_noise(WIDTH, WIDTH, seed=seed) / WIDTH**0.5)
        self.adapter_scale = 0.0

    def forward(self, hidden_states, condition):
        mixed = hidden_states + hidden_states.mean(1, keepdim=True) + condition
        return hidden_states + torch.tanh(self.linear(mixed) + self.adapter_scale * mixed)


class MinimalTransformer(nn.Module):
    def __init__(self, seed):
        super().__init__()
        self.blocks = nn.ModuleList(ResidualBlock(seed + index) for index in range(BLOCK_COUNT))

    def forward(self, hidden_states, timestep, prompt_embeds, dropped_blocks=()):
        condition = prompt_embeds + timestep[:, None, None] / 1000
        for index, block in enumerate(self.blocks):
            if index not in dropped_blocks:
                hidden_states = block(hidden_states, condition)
        return (hidden_states / 4,)


class WeakModel(MinimalTransformer):
    """A second model of another class."""


@contextmanager
def change_model(model, change):
    """Change the output of `model` in the context. A mask can drop `middle_block`, but not the first or last one."""
    first_block, middle_block, *_, last_block = model.blocks
    match change:
        case "forward_hook":
            undo = last_block.register_forward_hook(lambda _, args, output: 0.7 * output).remove
        case "pre_hook":
            undo = middle_block.register_forward_pre_hook(lambda _, args: (args[0], -args[1])).remove
        case "stream_pre_hook":
            undo = first_block.register_forward_pre_hook(lambda _, args: (0.7 * args[0], args[1])).remove
        case "model_hook":
            undo = model.register_forward_hook(lambda _, args, output: (0.7 * output[0],)).remove
        case "forward_override":
            last_block.forward = lambda x, condition: ResidualBlock.forward(last_block, x, -condition)
            undo = partial(delattr, last_block, "forward")
        case "adapter":
            last_block.adapter_scale = 0.5
            undo = partial(setattr, last_block, "adapter_scale", 0.0)
        case "merged_adapter":
            last_block.linear.weight.mul_(2)
            undo = partial(last_block.linear.weight.div_, 2)
    try:
        yield
    finally:
        undo()


class DenoisingLoop:
    """The state of one pipeline call. `masks` is None, or has the masks of each step for the reference."""

    def __init__(self, pipe, spec, masks, s2_scale, callback):
        self.pipe, self.spec, self.s2_scale, self.callback = pipe, spec, s2_scale, callback
        self.masks = iter(masks or ())
        self.prompts = {name: make_noise(spec.sample_count, 1, WIDTH, seed=x) for name, x in PROMPT_SEEDS.items()}
        self.cached_uncond = {}  # by the first token of the window
        self.windows = {"windows": [slice(0, 4), slice(2, 6)], "tiles": [slice(0, 3), slice(3, 6)]}.get(
            spec.buffer, [slice(0, TOKEN_COUNT)]
        )

    def run_loops(self):
        spec, scheduler = self.spec, self.pipe.scheduler
        with torch.inference_mode() if spec.uses_inference_mode else torch.no_grad():
            latents = make_noise(spec.sample_count, TOKEN_COUNT, WIDTH, seed=0)
            scheduler.set_timesteps(STEP_COUNT)
            latents = self.run_steps(latents)
            if spec.repetition == "new_timesteps":
                scheduler.set_timesteps(STEP_COUNT)
            elif spec.repetition == "same_timesteps":
                scheduler._step_index = None  # as diffusers' tiled pipelines reset it
            return self.run_steps(latents.flip(1)) if spec.repetition else latents

    def run_steps(self, latents):
        spec, scheduler = self.spec, self.pipe.scheduler
        timesteps = scheduler.timesteps[spec.first_step :]
        if spec.sets_num_timesteps:
            self.pipe._num_timesteps = len(timesteps)
        for step, timestep in enumerate(timesteps, spec.first_step):
            velocity = self.predict_velocity(latents, timestep, step)
            if masks := next(self.masks, ()):
                velocity = velocity + self.compute_correction(latents, timestep, step, masks)
            sigma, next_sigma = scheduler.sigmas[step : step + 2]
            if spec.update == "euler":
                latents = latents + (next_sigma - sigma) * velocity
            elif spec.update == "euler_in_place":
                latents += (next_sigma - sigma) * velocity
            else:
                latents = scheduler.step(velocity, timestep, latents).prev_sample
            if self.callback:
                latents = self.callback(self.pipe, step, timestep, {"latents": latents})["latents"]
        return latents - 0.5 * velocity if spec.returns_estimate else latents

    def predict_velocity(self, latents, timestep, step):
        spec = self.spec
        window_branches = (self.predict_branches(latents, timestep, step, window) for window in self.windows)
        if spec.buffer_target == "sum":
            velocity = self.merge_windows((self.combine_branches(x, step) for x in window_branches), latents)
        else:
            results = list(window_branches)
            branches = {name: self.merge_windows([x[name] for x in results], latents) for name in results[0]}
            velocity = self.combine_branches(branches, step)
        velocity = COPY_OPS[spec.sum_copy](velocity)
        return -velocity if spec.negation == "sum" else velocity

    def compute_correction(self, latents, timestep, step, masks):
        """Return −ω·(mean(subs) − cond), with the loop's sign and windows, from the model as cond's call has it."""
        cond_call = next(call for call in self.get_calls(step) if "cond" in call)
        corrections = []
        with self.get_model_context(self.pipe.transformer, cond_call):
            for window in self.windows:
                predict = partial(self.call_model, self.pipe.transformer, ["cond"], latents[:, window], timestep)
                subs = torch.stack([predict(dropped_blocks=mask) for mask in masks])
                corrections.append(-self.s2_scale * (subs.mean(0) - predict()))
        correction = self.merge_windows(corrections, latents)
        return -correction if self.spec.negation else correction

    def get_calls(self, step):
        spec = self.spec
        if spec.has_cfg_cutoff and step == STEP_COUNT - 1:
            return [("cond",)]
        if spec.uncond_source is None:
            return spec.calls
        calls = []
        for call in spec.calls:  # uncond from another source needs its own call
            others = tuple(name for name in call if name != "uncond")
            calls += [call] if len(others) in (0, len(call)) else [others, ("uncond",)]
        return calls

    def get_model_context(self, model, call):
        spec = self.spec
        return (
            change_model(model, spec.model_change)
            if spec.model_change and spec.changed_branch in call
            else nullcontext()
        )

    def predict_branches(self, latents, timestep, step, window):
        spec, branches = self.spec, {}
        for call in self.get_calls(step):
            source = spec.uncond_source if call == ("uncond",) else None
            if source == "cache" and (step - spec.first_step) % 2:
                branches["uncond"] = self.cached_uncond[window.start]
                continue
            model = self.pipe.get_model(source)
            predict = partial(self.call_model, model, call, latents[:, window], timestep)
            with self.get_model_context(model, call):
                prediction = run_in_worker(predict) if spec.worker_scope in call else predict()
            branches.update(zip(call, prediction.chunk(len(call)) if len(call) > 1 else [prediction], strict=True))
            if source == "cache":
                self.cached_uncond[window.start] = prediction
        branches = {name: COPY_OPS[spec.branch_copy](x) for name, x in branches.items()}
        return {name: -x for name, x in branches.items()} if spec.negation == "branch" else branches

    def call_model(self, model, call, latents, timestep, **kwargs):
        batch = torch.cat([latents] * len(call)) if len(call) > 1 else latents
        return model(batch, timestep.expand(len(batch)), torch.cat([self.prompts[name] for name in call]), **kwargs)[0]

    def get_cfg_scale(self, step):
        spec = self.spec
        if spec.scale_form == "tensor" and spec.formula != "add_alpha":  # `alpha` must be a number
            return torch.full((spec.sample_count, 1, 1), spec.cfg_scale)
        return 1 + (spec.cfg_scale - 1) / 2**step if spec.scale_form == "decay" else spec.cfg_scale

    def combine_branches(self, branches, step):
        spec, scale = self.spec, self.get_cfg_scale(step)
        cond, uncond, third = map(branches.get, ("cond", "uncond", "third"))
        apply_cfg = partial(CFG_FORMULAS[spec.formula], scale=scale)
        if uncond is None:
            return cond
        if third is None:
            return apply_cfg(cond, uncond)
        if spec.third_role == "image":
            return uncond + scale * (cond - third) + spec.third_scale * (third - uncond)
        return spec.third_scale * (cond - third) + apply_cfg(cond, uncond)

    def merge_windows(self, predictions, latents):
        """Return one tensor with the shape of `latents`, from an iterable with the prediction for each window."""
        if self.spec.buffer is None:
            return next(iter(predictions))
        buffer, counts = torch.zeros_like(latents), torch.zeros(TOKEN_COUNT, 1)
        for window, prediction in zip(self.windows, predictions, strict=True):
            match self.spec.buffer:
                case "assign" | "tiles":
                    buffer[:, window] = prediction
                case "copy":
                    buffer.copy_(prediction)
                case "accumulate":
                    buffer += prediction
                case "windows":
                    buffer[:, window] += prediction
            counts[window] += 1
        return buffer / counts if self.spec.buffer == "windows" else buffer


class LoopPipeline(diffusers.DiffusionPipeline):
    def __init__(self, transformer, scheduler):
        super().__init__()
        self.register_modules(transformer=transformer, scheduler=scheduler)

    def __call__(self, spec, masks=None, reference_scale=None, callback_on_step_end=None):
        loop = DenoisingLoop(self, spec, masks, reference_scale, callback_on_step_end)
        return run_in_worker(loop.run_loops) if spec.worker_scope == "loop" else loop.run_loops()

    def get_model(self, source):
        """Return the model for a value of `LoopSpec.uncond_source`."""
        if source in (None, "cache"):
            return self.transformer
        return self.external_models[0] if source == "external_model" else self.weak_model


class StreamingLoopPipeline(LoopPipeline):
    def __call__(self, spec, masks=None, reference_scale=None, callback_on_step_end=None):
        yield LoopPipeline.__call__(self, spec, masks, reference_scale, callback_on_step_end)


def build_pipeline(spec):
    """Return a stock pipeline with the models that `spec` needs. The weights are the same in each."""
    cls = StreamingLoopPipeline if spec.is_generator else LoopPipeline
    pipe = cls(MinimalTransformer(seed=10), diffusers.FlowMatchEulerDiscreteScheduler())
    match spec.uncond_source:
        case "external_model":
            pipe.external_models = [MinimalTransformer(seed=20)]
        case "same_class_attribute":
            pipe.weak_model = MinimalTransformer(seed=20)
        case "other_class_attribute":
            pipe.weak_model = WeakModel(seed=20)
    return pipe
