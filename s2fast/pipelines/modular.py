"""The interceptor of a compiled pipeline that has guiders, as modular pipelines do.

`guider.py` is imported inside functions, because it imports diffusers and `import s2fast` must not.
"""

from collections.abc import Mapping
from functools import partial
from types import MethodType
from typing import Any

from s2fast.errors import OptionError, UnsupportedError
from s2fast.guidance.session import GuidanceSession, StepPosition
from s2fast.options import DEFAULTS, Options
from s2fast.pipelines.branch_detection import BranchLayoutCache
from s2fast.pipelines.components import Guider, Pipeline, find_guider_names
from s2fast.pipelines.interceptor import PipelineInterceptor
from s2fast.pipelines.scheduler import get_step_position
from s2fast.runtime.local_runner import LocalRunner
from s2fast.utils.patching import Patch, patch_attribute
from s2fast.utils.traced_tensor import TracedTensor


def create_interceptor(
    pipe: Pipeline, arguments: Mapping[str, Any], options: Options, runner: LocalRunner, layout_cache: BranchLayoutCache
) -> PipelineInterceptor:
    cls = ModularPipelineInterceptor if find_guider_names(pipe) else PipelineInterceptor
    return cls(pipe, arguments, options, runner, layout_cache)


class ModularPipelineInterceptor(PipelineInterceptor):
    """Traces standard CFG, and guiders with more than two passes, like any other loop.

    Other guiders, such as APG, do not compute a weighted sum of the branches. Each is replaced during the call with a
    `GuiderProxy`, which adds the correction to its result.
    """

    def __init__(
        self,
        pipe: Pipeline,
        arguments: Mapping[str, Any],
        options: Options,
        runner: LocalRunner,
        layout_cache: BranchLayoutCache,
    ) -> None:
        from s2fast.pipelines.guider import is_supported_base

        super().__init__(pipe, arguments, options, runner, layout_cache)
        bases = [self._unwrap_guider(name, getattr(pipe, name)) for name in find_guider_names(pipe)]
        is_standard_cfg = all(type(x).__name__ == "ClassifierFreeGuidance" and not x.guidance_rescale for x in bases)
        self._uses_proxies = options.drops_blocks and all(map(is_supported_base, bases)) and not is_standard_cfg

    def finish_call(self) -> None:
        if not self._uses_proxies:
            super().finish_call()
        elif not self.loop.session.has_started:
            raise UnsupportedError(
                f"No block of this {type(self.pipe).__name__} used its guider, so S² was not applied. "
                "Compile the pipeline that denoises, or set its guider to a ClassifierFreeGuidance."
            )

    def _detect_custom_code(self) -> bool:
        return True  # a guider may add hooks to the model for a single pass

    def _create_patches(self) -> list[Patch]:
        patches = [
            patch_attribute([self.pipe], name, partial(self._create_replacement, name))
            for name in find_guider_names(self.pipe)
        ]
        if self._uses_proxies:
            return patches
        guiders = (self._unwrap_guider(name, getattr(self.pipe, name)) for name in find_guider_names(self.pipe))
        forward_patch = patch_attribute({id(x): x for x in guiders}.values(), "forward", _wrap_guider_forward)
        return [*patches, forward_patch, *super()._create_patches()]

    def _create_replacement(self, name: str, pipe: Pipeline, guider: Guider) -> Guider:
        from s2fast.pipelines.guider import GuiderProxy

        base = self._unwrap_guider(name, guider)
        return GuiderProxy(base, self._resolve_step) if self._uses_proxies else base

    def _unwrap_guider(self, name: str, guider: Guider) -> Guider:
        """Return the base of an `S2Guidance`, so that S² is not applied twice, and any other guider unchanged."""
        from s2fast.pipelines.guider import S2Guidance

        if not isinstance(guider, S2Guidance):
            return guider
        for option in DEFAULTS:
            value, compiled_value = getattr(guider.options, option), getattr(self.options, option)
            if value not in (getattr(Options(), option), getattr(self.runner.options, option), compiled_value):
                raise OptionError(
                    f"{name} has {option}={value!r}, which compile would override with {compiled_value!r}. "
                    "Give it to compile instead."
                )
        return guider.base

    def _resolve_step(self, loop_index: int, loop_step_count: int) -> tuple[GuidanceSession, LocalRunner, StepPosition]:
        position = get_step_position(self.pipe.scheduler, loop_index, loop_step_count)
        previous_index = self.loop.session.step_index
        if previous_index is not None and position.step_index < previous_index:  # the next segment of a long video
            self.loop.restart_session()
        return self.loop.session, self.runner, position


def _wrap_guider_forward(guider: Guider, instance_forward: Any) -> MethodType:
    """Return a `forward` whose `pred` is a sum on the tape, also without CFG, where the guider returns cond itself.

    A statistic of a single branch is uncorrected, and that of a sum is corrected. Qwen-Image's loop divides the two.
    """

    def run_forward(self: Guider, *args: Any, **kwargs: Any) -> Any:
        output = (instance_forward or partial(type(self).forward, self))(*args, **kwargs)
        prediction: object = getattr(output, "pred", None)
        if prediction is getattr(output, "pred_cond", None) and isinstance(prediction, TracedTensor):
            output["pred"] = prediction.lerp(prediction.clone(), 0.5)  # which is exact
        return output

    return MethodType(run_forward, guider)  # `deepcopy` binds a method to the copy
