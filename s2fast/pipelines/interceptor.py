"""Patches a pipeline's transformers and schedulers during one call, and forwards their calls to a `LoopController`."""

from collections.abc import Callable, Collection, Mapping
from functools import partial
from typing import Any

from torch import nn

from s2fast.guidance.forecast.latent_changes import CallbackLatents
from s2fast.options import Options
from s2fast.pipelines.arguments import CALLBACK_PARAMETERS, get_diffusers_class, get_stock_class
from s2fast.pipelines.branch_detection import BranchLayoutCache
from s2fast.pipelines.components import (
    Pipeline,
    Scheduler,
    find_controlnets,
    find_schedulers,
    find_transformers,
    has_custom_loop,
    is_modular,
)
from s2fast.pipelines.loop_controller import LoopController
from s2fast.pipelines.scheduler import intercept_scheduler_step
from s2fast.pipelines.tape import unwrap_traced
from s2fast.pipelines.transformer_resolver import TransformerResolver
from s2fast.runtime.local_runner import LocalRunner
from s2fast.utils.call_args import CallArgs, map_leaves
from s2fast.utils.intercept import intercept_calls
from s2fast.utils.module_inspection import CALL_IMPL_ATTRIBUTE, is_third_party
from s2fast.utils.patching import Patch, acquire_model_locks, patch_attribute

type InterceptorFactory = Callable[
    [Pipeline, Mapping[str, Any], Options, LocalRunner, BranchLayoutCache], PipelineInterceptor
]


class PipelineInterceptor:
    """Owns the patches of one pipeline call, and examines the models again whenever user code has run.

    Attributes:
        loop: Receives the intercepted calls, and owns all state of the denoising loop.
    """

    def __init__(
        self,
        pipe: Pipeline,
        arguments: Mapping[str, Any],
        options: Options,
        runner: LocalRunner,
        layout_cache: BranchLayoutCache,
    ) -> None:
        self.pipe, self.options, self.runner = pipe, options, runner
        self._description = runner.state.spec_cache.description
        self._has_custom_code = self._detect_custom_code()
        self._resolver = TransformerResolver(options, runner.state.spec_cache)
        self._resolver.validate_pipeline(pipe)
        self._resolver.clear_handles()  # the pipeline may change the model before its loop, as PAG does
        has_callback = any(callable(arguments.get(name)) for name in CALLBACK_PARAMETERS)
        self.loop = LoopController(
            pipe,
            arguments,
            options,
            runner,
            layout_cache,
            has_user_code=self._has_custom_code or has_callback,
            has_custom_loop=options.uses_forecasts and has_custom_loop(pipe),
        )
        self._patches: list[Patch] = []
        self._patched_schedulers: list[Scheduler] = []
        self.is_in_transformer_call = False

    @property
    def is_attached(self) -> bool:
        return any(patch.is_open for patch in self._patches[-1:])

    @property
    def is_attached_in_current_thread(self) -> bool:
        return self._is_active_in_current_thread()

    def attach_patches(self, is_resumed: bool = False) -> None:
        """Patch the components that the pipeline has now. A callback may have replaced or removed any of them."""
        acquire_model_locks(find_transformers(self.pipe, self._description))
        if not is_resumed:  # a generator may yield between `set_timesteps` and its loop
            self.loop.ignore_current_timesteps()
        self._patched_schedulers = find_schedulers(self.pipe)
        self._patches = self._create_patches()
        for patch in self._patches:
            patch.open()

    def call_unpatched[T](self, function: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
        """Call user code with the patches removed. Its changes to the pipeline apply from the next step."""
        if not self._is_active_in_current_thread():
            return function(*args, **kwargs)
        self.loop.end_evaluation()
        self._detach_patches()
        args, kwargs = map_leaves(unwrap_traced, (args, kwargs))
        try:
            return function(*args, **kwargs)
        finally:
            self._invalidate_models()
            self.attach_patches()

    def invoke_callback(self, callback: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Call a step callback with the patches removed, and reset the forecasts if it changes the latents."""

        def invoke_and_compare(*args: Any, **kwargs: Any) -> Any:
            latents, result = CallbackLatents(args), callback(*args, **kwargs)
            if latents.detect_change(result):
                self.loop.session.reset_forecasts()
            return result

        is_compared = self.options.uses_forecasts and self._is_active_in_current_thread()
        return self.call_unpatched(invoke_and_compare if is_compared else callback, *args, **kwargs)

    def close_call(self) -> None:
        """Release the loop's tensors. This runs however the call ends, and may run again."""
        self.loop.close_tapes()

    def finish_call(self) -> None:
        """Raise `UnsupportedError` if the pipeline has returned without S² being applied."""
        self.loop.finish_call()

    def _create_patches(self) -> list[Patch]:
        transformers = find_transformers(self.pipe, self._description)
        sentinel_blocks, watched_models = [], []
        if self._has_custom_code and self.options.drops_blocks:
            sentinel_blocks = [self._resolver.get_sentinel_block(model, name) for model, name in transformers.items()]
            watched_models = list(transformers)
        return [
            # Only the calls of other threads get past the next patch to this one.
            _observe_calls(watched_models, self.loop.report_worker_call),
            intercept_calls(transformers, self._handle_transformer_call),
            intercept_calls(sentinel_blocks, self._handle_sentinel_call),
            self.runner.optimize_auxiliary_models(find_controlnets(self.pipe)),
            *(
                intercept_scheduler_step(scheduler, self.loop.handle_scheduler_step, self._is_active_in_current_thread)
                for scheduler in self._patched_schedulers
            ),
        ]

    def _handle_transformer_call(self, model: nn.Module, stock_call: Callable[..., Any], call_args: CallArgs) -> Any:
        if self._has_custom_code:  # which can change a model between any two calls, or wait for a thread that uses it
            acquire_model_locks([model])
            self._invalidate_models()
        is_new_loop = self.loop.prepare_transformer_call(call_args)
        if is_new_loop and list(map(id, self._patched_schedulers)) != list(map(id, find_schedulers(self.pipe))):
            self._detach_patches()
            self.attach_patches()
        call_args = map_leaves(unwrap_traced, call_args)
        self.is_in_transformer_call = True
        try:
            name = find_transformers(self.pipe, self._description).get(model, "transformer")
            transformer = self._resolver.get_handle(model, name, call_args)
            return self.loop.run_transformer(transformer, stock_call, call_args)
        finally:
            self.is_in_transformer_call = False

    def _handle_sentinel_call(self, block: nn.Module, stock_call: Callable[..., Any], call_args: CallArgs) -> Any:
        """Detect `transformer.forward(...)`, which runs the blocks but bypasses the transformer's patch."""
        if not self.is_in_transformer_call:
            self.loop.report_direct_forward()
        args, kwargs = call_args
        return stock_call(*args, **kwargs)

    def _detect_custom_code(self) -> bool:
        """Return whether the pipeline's `__call__` can run code from outside diffusers, apart from callbacks."""
        cls = get_stock_class(self.pipe)
        return is_modular(self.pipe) or cls is not get_diffusers_class(cls) or is_third_party(cls.__call__)

    def _is_active_in_current_thread(self) -> bool:
        """Test the latest patches: each callback replaces them, but a loop's copies of its scheduler keep the old."""
        return any(patch.is_active_in_current_thread for patch in self._patches[-1:])

    def _detach_patches(self) -> None:
        while self._patches:
            self._patches.pop().close()
        self._invalidate_models()

    def _invalidate_models(self) -> None:
        self._resolver.clear_handles()
        self.runner.invalidate_models()


def _observe_calls(modules: Collection[nn.Module], report_call: Callable[[], None]) -> Patch:
    """Return a patch that runs `report_call` before each call of `modules`, in any thread."""

    def dispatch_call(stock_call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        report_call()
        return stock_call(*args, **kwargs)

    return patch_attribute(
        modules, CALL_IMPL_ATTRIBUTE, lambda module, call: partial(dispatch_call, call or module._call_impl)
    )
