"""What `compile` installs on a pipeline: a subclass that wraps `__call__`, and the state that it uses."""

import functools
import inspect
import time
from collections.abc import Hashable, Mapping
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from s2fast.description import Description
from s2fast.errors import OptionError
from s2fast.guidance.seeds import copy_default_generator, derive_generator_s2_seed
from s2fast.layers.sparse_attention import SparseAttention
from s2fast.options import CHOICES, Options, Seed
from s2fast.parallel.ranks import gather_from_ranks
from s2fast.parallel.runner import create_runner
from s2fast.pipelines.arguments import (
    STOCK_CLASS_ATTRIBUTE,
    add_keyword_parameters,
    bind_call_arguments,
    bind_explicit_arguments,
    find_generator,
    get_diffusers_class,
    get_stock_class,
    has_wrapping_call,
    wrap_callbacks,
)
from s2fast.pipelines.branch_detection import BranchLayoutCache
from s2fast.pipelines.call import PipelineCall
from s2fast.pipelines.components import Pipeline, find_modular_blocks, find_transformers, has_custom_loop
from s2fast.pipelines.interceptor import InterceptorFactory, PipelineInterceptor
from s2fast.pipelines.lazy_results import consume_result, is_lazy_function, run_function, wrap_lazy_function_result
from s2fast.pipelines.modular import create_interceptor
from s2fast.pipelines.settings_checks import get_settings_arguments, validate_call
from s2fast.run import Run
from s2fast.runtime.local_runner import LocalRunner
from s2fast.runtime.plan import fork_device_rng
from s2fast.runtime.state import RuntimeState
from s2fast.settings import CallArgument, Settings
from s2fast.utils.module_inspection import is_third_party
from s2fast.utils.task_local import TaskLocal

STATE_ATTRIBUTE = "_s2fast"
# The options that a single call can override, with their annotations in the signature of `__call__`.
PER_CALL_OPTIONS = {
    "s2_scale": float | list[float] | list[list[float]] | None,
    "s2_seed": Seed | None,
    "step_budget": float | list[int] | None,
    "preset": str | None,
}


@functools.cache
def get_compiled_subclass(stock_class: type) -> type:
    """Return the subclass of `stock_class` whose `__call__` applies S²-Guidance.

    It has the name of `stock_class`, which `save_pretrained` writes. If `stock_class` derives from a diffusers
    pipeline, that pipeline's compiled subclass goes between the two, where `super().__call__` has the final arguments.
    """

    @functools.wraps(stock_class.__call__)
    def __call__(self: Pipeline, *args: Any, **kwargs: Any) -> Any:
        state = vars(self).get(STATE_ATTRIBUTE)
        if state is None:  # created from this class, as by `pipe.from_pipe`, but never compiled
            return stock_class.__call__(self, *args, **kwargs)
        return state.call_pipeline(self, stock_class, args, kwargs)

    def __reduce_ex__(self: Pipeline, protocol: int) -> tuple[Any, ...]:
        return _new_uninitialized, (stock_class,), vars(self)

    signature = inspect.signature(stock_class.__call__)
    annotations = {
        name: x for name, x in PER_CALL_OPTIONS.items() if name != "preset" or name not in signature.parameters
    }
    vars(__call__)["__signature__"] = add_keyword_parameters(signature, annotations)
    namespace = {
        "__call__": __call__,
        "__reduce_ex__": __reduce_ex__,
        "__module__": stock_class.__module__,
        "__doc__": stock_class.__doc__,
        STOCK_CLASS_ATTRIBUTE: stock_class,
    }
    diffusers_class = get_diffusers_class(stock_class)
    bases = (stock_class,) if diffusers_class is stock_class else (stock_class, get_compiled_subclass(diffusers_class))
    return _get_metaclass(stock_class)(stock_class.__name__, bases, namespace)


def _new_uninitialized(stock_class: type) -> Pipeline:
    """Return an empty instance for `copy` and `pickle`, which cannot import the compiled subclass by name."""
    return object.__new__(get_compiled_subclass(stock_class))


class PipelineState:
    """The options and caches of a compiled pipeline. A shallow copy of the pipeline uses the same instance.

    Attributes:
        runtime_state: The caches for the compiled preset.
        last_run: The record of the last call, for each thread and asyncio task.
        settings: The settings file from which the options came.
        last_arguments: `PipelineCall.settings_arguments` of the last successful call, for `save_settings`.
    """

    def __init__(
        self,
        options: Options,
        description: Description | None = None,
        interceptor_factory: InterceptorFactory = create_interceptor,
        settings: Settings | None = None,
    ) -> None:
        self.options = options
        self.description = description or Description()
        self.interceptor_factory = interceptor_factory
        self.settings = settings
        self.last_arguments: Mapping[str, CallArgument] = {}
        self.runtime_state = RuntimeState(options, self.description)
        self._runtime_states = {_get_runtime_key(options): self.runtime_state}
        self.layout_cache = BranchLayoutCache()
        self.last_run = TaskLocal[Run]()

    def __reduce__(self) -> tuple[Any, ...]:
        return PipelineState, (self.options, self.description, self.interceptor_factory, self.settings)

    def resolve_preset(self, preset: str | None) -> tuple[RuntimeState, Options]:
        """Return the caches and the options of `preset`. Presets that run the same kernels share their caches."""
        if preset is None:
            return self.runtime_state, self.options
        options = self.options.with_overrides(preset=preset)
        if (key := _get_runtime_key(options)) not in self._runtime_states:
            runtime_state = RuntimeState(options, self.description)
            runtime_state.engines = self.runtime_state.engines  # no preset changes an engine
            self._runtime_states.setdefault(key, runtime_state)  # threads may race
        return self._runtime_states[key], options

    def call_pipeline(
        self,
        pipe: Pipeline,
        stock_class: type,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        runner: LocalRunner | None = None,
    ) -> Any:
        """Return the result of `stock_class.__call__(pipe, *args, **kwargs)` with S²-Guidance.

        A call that passes a `runner`, as warm-up and calibration do, does not change `last_run`, has the runner's
        preset, and runs a generator or a coroutine to its end.
        """
        overrides = pop_overrides(pipe, stock_class, kwargs)
        arguments = bind_call_arguments(stock_class, args, kwargs)
        is_internal, is_lazy = runner is not None, is_lazy_function(stock_class.__call__)
        outer, start_time = None, time.perf_counter()  # `find_outer_call` waits for the locks
        if not is_internal and stock_class is not get_stock_class(pipe):  # this is `super().__call__`
            outer = PipelineCall.find_delegating_call(pipe, overrides)
        if not is_internal and outer is None:
            outer = PipelineCall.find_outer_call(pipe, self.description, can_block=not is_lazy)
        wait_seconds = time.perf_counter() - start_time
        factory = (outer or self).interceptor_factory
        if outer is not None:  # both calls use one runner, and thus one record
            runner, overrides = outer.interceptor.runner, _inherit_options(outer, overrides, arguments)

        def publish_run(run: Run | None) -> None:
            if runner is None:  # a callback may have compiled `pipe` again
                vars(pipe).get(STATE_ATTRIBUTE, self).last_run.set_value(run)
                if run is not None:
                    self.last_arguments = settings_arguments

        def create_call_interceptor() -> PipelineInterceptor:
            call_runner = runner or create_runner(runtime_state, preset_options)
            call_options = self._resolve_generator_seed(pipe, arguments, options)
            interceptor = factory(pipe, arguments, call_options, call_runner, self.layout_cache)
            if outer is not None and options.uses_forecasts and not has_custom_loop(pipe, stock_class):
                interceptor.loop.assume_stock_loop()
            return interceptor

        publish_run(None)
        preset = overrides.pop("preset")
        runtime_state, preset_options = (runner.state, runner.options) if runner else self.resolve_preset(preset)
        if outer is not None and preset != preset_options.preset:
            raise OptionError(
                f"A nested call has preset={preset!r}, but the call that contains it has {preset_options.preset!r}. "
                "Pass preset to the outermost call only."
            )
        options = preset_options.with_overrides(**overrides)
        can_delegate = has_wrapping_call(stock_class)
        call = PipelineCall(
            pipe, options, self.description, factory, create_call_interceptor, publish_run, outer, can_delegate
        )
        settings_arguments = call.settings_arguments  # a reference to `call` in `publish_run` would form a cycle
        explicit_arguments = bind_explicit_arguments(stock_class, args, kwargs)
        call_values = get_settings_arguments(pipe, stock_class, arguments, explicit_arguments)
        new_values = {name: value for name, value in call_values.items() if name not in settings_arguments}
        if self.settings and not (runner and runner.is_internal_run):
            validate_call(self.settings, options, new_values, explicit_arguments)
        settings_arguments |= new_values
        call.lock_wait_seconds = wait_seconds
        call.lacks_generator = options.s2_seed == "generator" and find_generator(arguments) is None
        args, kwargs = wrap_callbacks(stock_class, args, kwargs, call.invoke_callback)
        call_stock = functools.partial(stock_class.__call__, pipe, *args, **kwargs)
        if is_internal:
            return run_function(lambda: consume_result(call_stock()), call)
        return wrap_lazy_function_result(call_stock(), call) if is_lazy else run_function(call_stock, call)

    def call_unrecorded(self, pipe: Pipeline, arguments: Mapping[str, Any], runner: LocalRunner) -> Any:
        """Call `pipe` with `runner`, without changing `last_run`, the generators in `arguments` or the global RNG."""
        kwargs = tree_map_only(torch.Generator, torch.Generator.clone_state, {**arguments, "s2_seed": 0})
        device = pipe._execution_device
        with fork_device_rng(device):
            return self.call_pipeline(pipe, get_stock_class(pipe), (), kwargs, runner)

    def _resolve_generator_seed(self, pipe: Pipeline, arguments: Mapping[str, Any], options: Options) -> Options:
        """Return `options` with an integer instead of `s2_seed="generator"`. Call it before the noise is drawn."""
        if options.s2_seed != "generator":
            return options
        generator = find_generator(arguments) or copy_default_generator(self._get_noise_device(pipe))
        seed = derive_generator_s2_seed(generator)
        return options.with_overrides(s2_seed=gather_from_ranks(seed)[0] if options.parallel else seed)

    def _get_noise_device(self, pipe: Pipeline) -> torch.device:
        parameters = (x for model in find_transformers(pipe, self.description) for x in model.parameters())
        return getattr(pipe, "_execution_device", None) or next((x.device for x in parameters), torch.device("cpu"))


def pop_overrides(pipe: Pipeline, stock_class: type, kwargs: dict[str, Any]) -> dict[str, Any]:
    """Remove the per-call options from `kwargs`, and return each of them, or None for it."""
    keeps_preset = "preset" in kwargs and _is_pipeline_preset(pipe, stock_class, kwargs["preset"])
    return {name: None if name == "preset" and keeps_preset else kwargs.pop(name, None) for name in PER_CALL_OPTIONS}


def _is_pipeline_preset(pipe: Pipeline, stock_class: type, value: object) -> bool:
    """Return whether a `preset` argument is for the pipeline's own code, which can use that name for anything."""
    parameters = inspect.signature(stock_class.__call__).parameters
    if "preset" in parameters or any(x.name == "preset" for root in find_modular_blocks(pipe)[:1] for x in root.inputs):
        return True
    has_kwargs = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    is_valid = isinstance(value, str | None) and value in (None, *CHOICES["preset"])
    return has_kwargs and not is_valid and is_third_party(stock_class.__call__)


def _get_runtime_key(options: Options) -> Hashable:
    """Return the part of a preset on which a `RuntimeState` depends."""
    return options.quantization, SparseAttention.from_options(options) is None


def _inherit_options(outer: PipelineCall, kwargs: dict[str, Any], arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Return `kwargs` with the outer call's value for each per-call option that it does not set."""
    inherited = {name: getattr(outer.options, name) for name in PER_CALL_OPTIONS}
    recorder = outer.interceptor.runner.recorder
    # A subclass may create the generator itself. Otherwise all loops use one integer, which reproduces the whole call.
    if not outer.lacks_generator or recorder.step_count or find_generator(arguments) is None:
        inherited["s2_seed"] = recorder.record.s2_seed
    return kwargs | {name: value for name, value in inherited.items() if kwargs.get(name) is None}


class CompiledPipelineMeta(type):
    """Forwards to the stock class the removal of a patch that it received before `compile`.

    cache-dit removes its patch through `pipe.__class__`. Without forwarding, that would replace the compiled
    `__call__` with the stock one for every pipeline of the class.
    """

    def __setattr__(cls, name: str, value: Any) -> None:
        stock_class = vars(cls).get(STOCK_CLASS_ATTRIBUTE)
        if stock_class and name == "__call__" and getattr(stock_class.__call__, "__wrapped__", None) is value:
            stock_class.__call__ = value
        else:
            super().__setattr__(name, value)

    def __delattr__(cls, name: str) -> None:
        if (stock_class := vars(cls).get(STOCK_CLASS_ATTRIBUTE)) and name not in vars(cls):
            delattr(stock_class, name)
        else:
            super().__delattr__(name)


def _get_metaclass(stock_class: type) -> type:
    """Return `CompiledPipelineMeta`, combined with the metaclass of `stock_class` if it has one, such as `ABCMeta`."""
    metaclass = type(stock_class)
    if metaclass in (type, CompiledPipelineMeta):
        return CompiledPipelineMeta
    return type(metaclass.__name__, (CompiledPipelineMeta, metaclass), {})


def has_cache_dit_patch(pipe: Pipeline) -> bool:
    """Return whether cache-dit was enabled on `pipe` after `compile`, and thus patched the compiled subclass."""
    return "_original_call" in vars(type(pipe)) and "_context_manager" in vars(pipe)
