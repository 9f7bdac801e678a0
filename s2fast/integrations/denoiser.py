"""S²-Guidance for any model with a list of blocks, under any sampler."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from numbers import Real
from typing import Any

import torch
from numpy import ndarray
from torch import Tensor, nn

from s2fast.description import Description
from s2fast.errors import OptionError
from s2fast.guidance.session import GuidanceSession, StepPosition
from s2fast.ops.combine import COMBINE
from s2fast.options import DEFAULTS, Options, Placement, Seed
from s2fast.parallel.runner import create_runner
from s2fast.pipelines.transformer_resolver import TransformerResolver
from s2fast.runtime.local_runner import LocalRunner
from s2fast.runtime.state import RuntimeState
from s2fast.utils.call_args import CallArgs, copy_containers
from s2fast.utils.patching import acquire_model_locks, undo_patches_on_exit

# `Denoiser` runs the model's blocks unmodified, so it does not have these options of `compile`.
BLOCK_OPTIONS = frozenset(("backend", "attention", "quantization", "attention_density"))
MODEL_NAME = "the model"  # in error messages

type ModelArguments = Sequence[Any] | Mapping[str, Any]  # positional or keyword
type Scale = float | Tensor


def combine(cond: Tensor, uncond: Tensor, subs: Tensor | Sequence[Tensor], cfg_scale: Scale, s2_scale: Scale) -> Tensor:
    """Return uncond + λ·(cond − uncond) − ω·(mean(subs) − cond), computed in fp32 or wider and rounded once.

    λ is `cfg_scale` and ω is `s2_scale`. Either may be a tensor that broadcasts to `cond`. Without CFG, pass `cond` as
    `uncond`. This is one kernel, except with a tensor scale, under autograd, or under `torch.compile`, which fuses the
    PyTorch formula with adjacent operations.
    """
    subs, scales = [subs] if isinstance(subs, Tensor) else list(subs), (cfg_scale, s2_scale)
    if not subs:
        raise OptionError("subs must have at least one tensor, but is empty.")
    for name, tensor in (("uncond", uncond), *(("subs", sub) for sub in subs)):
        if (tensor.shape, tensor.dtype, tensor.device) != (cond.shape, cond.dtype, cond.device):
            raise OptionError(
                f"cond, uncond and subs must have one shape, dtype and device, but cond is {_describe_tensor(cond)} "
                f"and {name} is {_describe_tensor(tensor)}."
            )
    if torch.compiler.is_compiling():
        return COMBINE.reference(cond, uncond, subs, *scales)
    _validate_scale("cfg_scale", cfg_scale, cond.shape)
    _validate_scale("s2_scale", s2_scale, cond.shape)
    if all(isinstance(x, Real) for x in scales) and not any(x.requires_grad for x in (cond, uncond, *subs)):
        return COMBINE(cond, uncond, subs, *map(float, scales))
    return COMBINE.reference(cond, uncond, subs, *(torch.as_tensor(x, device=cond.device) for x in scales))


class Denoiser:
    """Guides a model that calls each of its blocks once, in order. The model is not modified.

    Args:
        model: Returns the prediction, or a container whose first item is the prediction. The prediction is a tensor,
            or a list with one tensor for each sample.
        blocks: The name of the model's `nn.ModuleList` or `nn.Sequential`, or several names in execution order. The
            default is the list named `blocks`, or else the lists that s2fast detects.
        passthrough: Returns the output of a dropped block, from all of the block's arguments or from the first alone.
            By default a dropped block returns the arguments to which its outputs add a residual.
        options: Those of `s2fast.compile`, except `BLOCK_OPTIONS`. `cuda_graphs` is False by default, because a graph
            does not detect changes to Python state other than the attributes of the model's modules.
    """

    def __init__(
        self,
        model: nn.Module,
        blocks: str | Sequence[str] | None = None,
        passthrough: Callable[..., Any] | None = None,
        **options: Any,
    ) -> None:
        supported_names = DEFAULTS.keys() - BLOCK_OPTIONS
        if unknown_names := options.keys() - supported_names:
            raise OptionError(
                f"Denoiser has no option {', '.join(sorted(unknown_names))}. "
                f"Its options are {', '.join(sorted(supported_names))}."
            )
        options.setdefault("cuda_graphs", False)
        self.model, self.options = model, Options(**options, backend="stock")
        if blocks is None:
            blocks = "blocks" if isinstance(getattr(model, "blocks", None), nn.ModuleList | nn.Sequential) else ()
        description = Description(blocks=blocks, passthrough=passthrough)
        self._runtime_state = RuntimeState(self.options, description, is_custom_model=True)
        # Raises now for a model or options that cannot work.
        TransformerResolver(self.options, self._runtime_state.spec_cache).get_untraced_handle(model, MODEL_NAME)

    @contextmanager
    def sampling(
        self,
        steps: int,
        s2_scale: float | Iterable[float] | None = None,
        s2_seed: Seed | None = None,
        step_budget: float | Iterable[int] | Placement | Mapping[str, Any] | None = None,
    ) -> Iterator["SamplingSession"]:
        """Yield the callable for one sampling run of `steps` steps. Concurrent runs lock the model for each step."""
        if isinstance(steps, bool) or not isinstance(steps, int) or steps < 1:
            raise OptionError(f"steps must be an integer, 1 or more, not {steps!r}.")
        options = self.options.with_overrides(s2_scale=s2_scale, s2_seed=s2_seed, step_budget=step_budget)
        options.validate_scale_length(steps)
        options.validate_step_count(steps)
        with create_runner(self._runtime_state) as runner:
            yield SamplingSession(self.model, options, runner, steps)


class SamplingSession:
    """One sampling run of a `Denoiser`. `run` is its record."""

    def __init__(self, model: nn.Module, options: Options, runner: LocalRunner, step_count: int) -> None:
        self.run = runner.record
        self._model, self._runner, self._step_count = model, runner, step_count
        self._session = GuidanceSession(options, runner)

    @undo_patches_on_exit
    @torch.no_grad()
    def __call__(
        self, step: int, cond: ModelArguments, uncond: ModelArguments | None = None, cfg_scale: Scale = 1.0
    ) -> Any:
        """Return the guided prediction at `step`, counted from 0. A second-order sampler passes each step twice."""
        if not 0 <= step < self._step_count:
            raise OptionError(f"step must be from 0 to {self._step_count - 1}, not {step}.")
        if isinstance(cfg_scale, Tensor) and cfg_scale.numel() != 1:
            raise OptionError(
                f"cfg_scale must be one number, but has shape {tuple(cfg_scale.shape)}. "
                "Guide samples that have different scales apart, with one call for each scale."
            )
        if uncond is None and cfg_scale != 1:
            raise OptionError(f"cfg_scale={cfg_scale} requires uncond, the model's unconditional arguments.")
        session, cond_args, uses_cfg = self._session, _make_call_args("cond", cond), bool(cfg_scale != 1)
        acquire_model_locks([self._model])
        # The sampler may have changed the model since the last step.
        resolver = TransformerResolver(session.options, self._runner.state.spec_cache)
        transformer = resolver.get_handle(self._model, MODEL_NAME, cond_args)
        self._runner.invalidate_models()

        original_args = copy_containers(cond_args)
        session.begin_evaluation(transformer, cond_args, StepPosition(int(step), self._step_count), layout_key=uses_cfg)
        guided = session.run_cond(transformer, cond_args, is_paired=uses_cfg)
        if uses_cfg:
            session.run_uncond(transformer, _make_call_args("uncond", uncond))
        cond_prediction, uncond_prediction, subs = session.pop_predictions()  # type: ignore[misc]
        if subs or uses_cfg:
            # Substituting cond for a missing prediction makes its term zero.
            uncond_prediction = cond_prediction if uncond_prediction is None else uncond_prediction
            subs = subs or [cond_prediction]
            guided = session.combine_predictions(cond_prediction, uncond_prediction, subs, float(cfg_scale))
        return transformer.spec.output_packer.unpack_output(guided, original_args, guided)


def _validate_scale(name: str, scale: object, shape: torch.Size) -> None:
    if isinstance(scale, Real):
        return
    if isinstance(scale, Tensor | ndarray):
        size_pairs = zip(scale.shape[::-1], shape[::-1], strict=False)
        if scale.ndim <= len(shape) and all(size in (1, target_size) for size, target_size in size_pairs):
            return
    actual = f"shape {tuple(scale.shape)}" if isinstance(scale, Tensor | ndarray) else repr(scale)
    raise OptionError(f"{name} must be a number, or a tensor that broadcasts to {tuple(shape)}, not {actual}.")


def _describe_tensor(tensor: Tensor) -> str:
    return f"{tuple(tensor.shape)} {tensor.dtype} on {tensor.device}"


def _make_call_args(name: str, arguments: object) -> CallArgs:
    if not isinstance(arguments, Mapping | tuple | list):
        raise OptionError(f"{name} must be a tuple or a dict of the model's arguments, not {type(arguments).__name__}.")
    return ((), dict(arguments)) if isinstance(arguments, Mapping) else (tuple(arguments), {})
