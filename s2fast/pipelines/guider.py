"""S²-Guidance as a guider of modular diffusers."""

import sys
import traceback
import weakref
from collections.abc import Callable, Iterable, Mapping
from dataclasses import asdict
from typing import Any, Literal

import diffusers
from diffusers.guiders.guider_utils import BaseGuidance
from torch import Tensor, nn

from s2fast.errors import OptionError, UnsupportedError
from s2fast.guidance.seeds import derive_s2_seed
from s2fast.guidance.session import GuidanceSession, StepPosition
from s2fast.ops.op import upcast_to_fp32
from s2fast.options import DEFAULTS, Options, Placement, ScaleArgument, Seed
from s2fast.parallel.runner import create_runner
from s2fast.pipelines.arguments import find_generator
from s2fast.pipelines.components import Guider, find_modular_blocks, has_custom_loop, is_modular
from s2fast.pipelines.tape import Tape, unwrap_traced
from s2fast.pipelines.transformer_resolver import TransformerResolver
from s2fast.run import Run
from s2fast.runtime.local_runner import LocalRunner
from s2fast.runtime.state import RuntimeState
from s2fast.utils.call_args import CallArgs, copy_containers
from s2fast.utils.intercept import intercept_calls
from s2fast.utils.patching import Patch, acquire_model_locks, undo_patches_on_exit

PREDICTION_NAMES = ["pred_cond", "pred_uncond"]
DEFAULT_GUIDANCE_SCALE = 7.5  # as in diffusers

type BlockState = Any  # diffusers' container for the inputs and the prediction of one pass
type StepContext = tuple[GuidanceSession, LocalRunner, StepPosition]


def is_supported_base(guider: Guider) -> bool:
    """Return whether `guider` runs exactly a conditional and an unconditional pass of the unmodified model."""
    return getattr(guider, "_input_predictions", None) == PREDICTION_NAMES and type(guider).__name__ != "AutoGuidance"


class GuiderWrapper:
    """Adds the correction to the result of `base`, which still selects the passes and combines their predictions.

    The methods are those of diffusers' guider protocol. s2fast does not control this loop, and an interrupt skips
    `cleanup_models`. So the transformer's patch applies to one call, only from within the pipeline block that requested
    it, and is removed when that block's batches are freed.

    Args:
        resolve_step: Returns the context for the loop's step index and step count.
    """

    _identifier_key = BaseGuidance._identifier_key

    def __init__(self, base: Guider, resolve_step: Callable[[int, int], StepContext]) -> None:
        if not is_supported_base(base):
            raise UnsupportedError(
                f"base={type(base).__name__} is not supported. Use a guider that has only a conditional and an "
                "unconditional pass, such as ClassifierFreeGuidance, or set it as the guider of a compiled pipeline."
            )
        self.base = base
        self._resolve_step = resolve_step
        self._context: StepContext | None = None
        self._tape = Tape()
        self._patch: tuple[Patch, weakref.finalize] | None = None
        self._get_first_batch: Callable[[], BlockState | None] = lambda: None  # a weak reference

    @property
    def _enabled(self) -> bool:
        return self.base._enabled

    @property
    def num_conditions(self) -> int:
        return self.base.num_conditions

    @property
    def is_conditional(self) -> bool:
        return self.base.is_conditional

    def set_state(self, step: int, num_inference_steps: int, timestep: Tensor) -> None:
        session, _, (step_index, step_count) = context = self._resolve_step(step, num_inference_steps)
        session.options.validate_scale_length(step_count)
        if not session.has_started:
            session.options.validate_step_count(step_count - step_index)
        self._context = context
        self.base.set_state(step, num_inference_steps, timestep)

    def prepare_inputs(self, data: Mapping[str, Any]) -> list[BlockState]:
        return self._track_batches(self.base.prepare_inputs(data))

    def prepare_inputs_from_block_state(self, data: BlockState, input_fields: Mapping[str, Any]) -> list[BlockState]:
        return self._track_batches(self.base.prepare_inputs_from_block_state(data, input_fields))

    def prepare_models(self, denoiser: nn.Module) -> None:
        self._remove_patch()
        self.base.prepare_models(denoiser)
        block_frame_id = next((frame_id for frame_id, name in _get_stack_frames().items() if name == "__call__"), None)

        def handle_call(model: nn.Module, stock_call: Callable[..., Any], call_args: CallArgs) -> Any:
            self._remove_patch()
            if block_frame_id is None or block_frame_id in _get_stack_frames():
                return self._run_transformer(model, call_args)
            args, kwargs = call_args
            return stock_call(*args, **kwargs)

        patch = intercept_calls([denoiser], handle_call)
        self._patch = patch, weakref.finalize(self._get_first_batch() or self, patch.close)
        patch.open()

    def cleanup_models(self, denoiser: nn.Module) -> None:
        self._remove_patch()
        self.base.cleanup_models(denoiser)

    def __call__(self, data: list[BlockState]) -> Any:
        """Return the `GuiderOutput` of `base` for `data`, with the correction added to its `pred`."""
        (session, _, _), tape = self._get_context(), self._tape
        predictions, traced_cond = session.pop_predictions(), getattr(data[0], "noise_pred", None)
        if predictions is None or not tape.owns_tensor(traced_cond):
            raise UnsupportedError(
                "The first noise_pred that the guider received is not the transformer's conditional prediction, so S² "
                "cannot be applied. Use diffusers' own denoising block."
            )
        if session.options.parallel:  # the leaf was a placeholder until uncond ran
            tape.replay_with_leaves({0: (predictions.cond, None)})
        # The loop may have sliced, negated or converted cond, so apply the same operations to the subs.
        sources = (predictions.cond, *predictions.subs) if predictions.subs else ()
        transformed = [tape.evaluate_with_leaf(traced_cond, upcast_to_fp32(x).clone()) for x in sources]
        data[0].noise_pred = unwrap_traced(traced_cond)
        tape.close()
        output = self.base(data)
        if transformed:
            cond, *subs = transformed
            # With λ = 0 the equation is its `uncond` argument plus the correction.
            output["pred"] = session.combine_predictions(cond, output.pred.to(cond), subs, cfg_scale=0).to(output.pred)
        return output

    @undo_patches_on_exit
    def _run_transformer(self, model: nn.Module, call_args: CallArgs) -> Any:
        """Return the model's output. cond's prediction is traced, and uncond's is not."""
        session, runner, position = self._get_context()
        acquire_model_locks([model])
        name = f"{type(model).__name__} {id(model):x}"  # CUDA graphs are cached by name, and two experts have one class
        transformer = TransformerResolver(session.options, runner.state.spec_cache).get_handle(model, name, call_args)
        original_args, is_paired = copy_containers(call_args), self.num_conditions > 1
        if session.is_uncond_pending:
            prediction = session.run_uncond(transformer, call_args)
            return transformer.spec.output_packer.unpack_output(prediction, original_args, prediction)
        runner.invalidate_models()  # any block of the loop may have changed the model
        session.begin_evaluation(transformer, call_args, position, layout_key=is_paired)
        prediction = session.run_cond(transformer, call_args, is_paired)
        self._tape = Tape()
        leaf = self._tape.add_leaf(prediction, None)
        return transformer.spec.output_packer.unpack_output(leaf, original_args, prediction)

    def _get_context(self) -> StepContext:
        if self._context is None:
            raise UnsupportedError("The loop used its guider before set_state. Use diffusers' own denoising block.")
        return self._context

    def _track_batches(self, batches: list[BlockState]) -> list[BlockState]:
        self._get_first_batch = weakref.ref(batches[0])
        return batches

    def _remove_patch(self) -> None:
        if self._patch is not None:
            patch, finalizer = self._patch
            patch.close()
            finalizer.detach()


def _get_stack_frames() -> dict[int, str]:
    """Return each running function's name by frame id, innermost first. A frame object would keep its locals alive."""
    return {id(frame): frame.f_code.co_name for frame, _ in traceback.walk_stack(sys._getframe(1))}


class GuiderProxy(GuiderWrapper):
    """Replaces `base` in a compiled pipeline, and forwards to it the attributes that a loop reads or sets."""

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("base"), name)

    def __setattr__(self, name: str, value: Any) -> None:
        if not name.startswith("_") and hasattr(vars(self).get("base"), name):
            setattr(self.base, name, value)
        else:
            super().__setattr__(name, value)


class S2Guidance(GuiderWrapper, BaseGuidance):
    """A guider for modular diffusers: `pipe.update_components(guider=S2Guidance(guidance_scale=5.0))`.

    Args:
        guidance_scale: λ. The default is that of `base`, or 7.5.
        base: Another guider, or its saved configuration. The correction is added to its result.

    The other arguments are those of `s2fast.compile`.
    """

    _input_predictions = PREDICTION_NAMES

    def __init__(
        self,
        guidance_scale: float | None = None,
        base: BaseGuidance | Mapping[str, Any] | None = None,
        s2_scale: ScaleArgument = Options.s2_scale,
        drop_ratio: float = Options.drop_ratio,
        protect: Iterable[int] | None = Options.protect,
        interval: tuple[float, float] = Options.interval,
        masks_per_step: int = Options.masks_per_step,
        pool: int | Iterable[Iterable[int]] = Options.pool,
        s2_seed: Seed = Options.s2_seed,
        backend: str = Options.backend,
        attention: str = Options.attention,
        cuda_graphs: bool | Literal["auto"] = Options.cuda_graphs,
        preset: str = Options.preset,
        refresh_every: int | None = Options.refresh_every,
        drop_from: float | None = Options.drop_from,
        step_budget: float | Iterable[int] | Placement | Mapping[str, Any] | None = Options.step_budget,
        quantization: str | None = Options.quantization,
        attention_density: float | None = Options.attention_density,
    ) -> None:
        config = {name: value for name, value in locals().items() if name in DEFAULTS}
        self.options = Options(**config)
        base_guider = _create_base_guider(base, guidance_scale)
        GuiderWrapper.__init__(self, base_guider, self._resolve_standalone_step)
        # The config is saved as JSON, so it takes the parsed form of sets, arrays and dataclasses.
        config |= {name: getattr(self.options, name) for name in ("s2_scale", "protect", "interval", "pool")}
        config["step_budget"] = None if step_budget is None else asdict(self.options)["step_budget"]
        base_config = None if base is None else _serialize_guider(base_guider)
        self.register_to_config(guidance_scale=guidance_scale, base=base_config, **config)
        self._runtime_state = RuntimeState(self.options)

    @property
    def run(self) -> Run | None:
        """The record of the last generation."""
        if self._context is None:
            return None
        _, runner, _ = self._context
        return runner.record

    @property
    def guidance_scale(self) -> float:
        return self.base.guidance_scale

    @guidance_scale.setter
    def guidance_scale(self, value: float) -> None:
        self.base.guidance_scale = value

    def enable(self) -> None:
        self.base.enable()

    def disable(self) -> None:
        """Disable CFG. The correction still applies."""
        self.base.disable()

    def get_state(self) -> dict[str, Any]:
        return self.base.get_state()

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self).from_config, (dict(self.config),), {"base": self.base}

    def __call__(self, data: list[BlockState]) -> Any:
        output = super().__call__(data)
        _, runner, (step_index, step_count) = self._get_context()
        runner.recorder.update_duration()  # at every step, since another guider may run the last one
        if step_index + 1 == step_count:
            runner.finish_run()
        return output

    def _resolve_standalone_step(self, step_index: int, step_count: int) -> StepContext:
        """Continue the session if this step follows a complete one. Otherwise start a generation."""
        if step_index >= step_count:
            raise UnsupportedError(
                f"S2Guidance received step={step_index} with num_inference_steps={step_count}, as from a second-order "
                "scheduler, whose steps a guider cannot count. Use s2fast.compile(pipe)."
            )
        position = StepPosition(step_index, step_count)
        if self._context is not None:
            session, runner, previous_position = self._context
            if previous_position == (step_index - 1, step_count) and not session.is_uncond_pending:
                return session, runner, position
        options, runner = self.options, create_runner(self._runtime_state)
        if options.s2_seed == "generator":
            options = options.with_overrides(s2_seed=derive_s2_seed(_find_generator_seed()))
        can_change_latents = self.options.uses_forecasts and _is_user_code_in_loop()
        return GuidanceSession(options, runner, has_custom_loop=can_change_latents), runner, position


def _find_generator_seed() -> int:
    """Return the seed of the calling pipeline's generator, whose state before the noise was drawn is unknown here."""
    for frame, _ in traceback.walk_stack(sys._getframe(1)):
        # Each block receives the `PipelineState` as `state`.
        if frame.f_code.co_name == "__call__" and (generator := find_generator({"state": frame.f_locals.get("state")})):
            return generator.initial_seed()
    raise OptionError(
        "S2Guidance has s2_seed='generator', but the pipeline call has no generator. Pass generator= to the call, or "
        "an integer as s2_seed."
    )


def _is_user_code_in_loop() -> bool:
    """Return false if the calling pipeline has only diffusers' blocks, and none for a callback."""
    callers = (frame.f_locals.get("self") for frame, _ in traceback.walk_stack(sys._getframe(1)))
    if (pipe := next(filter(is_modular, callers), None)) is None:
        return True
    return has_custom_loop(pipe) or any(type(x).__name__ == "StepCallbackBlock" for x in find_modular_blocks(pipe))


def _create_base_guider(base: Guider | Mapping[str, Any] | None, guidance_scale: float | None) -> Guider:
    if base is None:
        return diffusers.ClassifierFreeGuidance(DEFAULT_GUIDANCE_SCALE if guidance_scale is None else guidance_scale)
    guider: Guider = base
    if isinstance(base, Mapping):
        guider = getattr(diffusers, base["class"]).from_config(dict(base["config"]))
    return guider if guidance_scale is None else guider.new(guidance_scale=guidance_scale)


def _serialize_guider(guider: Guider) -> dict[str, Any]:
    config = {name: value for name, value in guider.config.items() if not name.startswith("_")}
    return {"class": type(guider).__name__, "config": config}
