"""Rejects custom code whose output depends on earlier passes, as that of a cache or a call counter does.

S² adds passes, which such code would count as steps, and would serve from its cache. Writing state is harmless, as in a
log. So once a pass has written a variable, each plan of that call runs again from one fixed state, the *baseline*, and
must give the same result. The writes of those passes are undone. Later calls with the same code and settings skip this.

A hook is *passive* until it returns a value or modifies an argument. The state of passive hooks is never tested.
"""

from collections import UserDict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import starmap
from typing import Any
from weakref import WeakKeyDictionary, ref

import torch
from torch import Tensor, nn

from s2fast.errors import S2FastError, UnsupportedError
from s2fast.runtime.accounting import RunRecorder
from s2fast.runtime.custom_code import HOOK_ATTRIBUTES, CustomCode
from s2fast.runtime.plan import BlockOrderError, ExecutionPlan, fork_device_rng
from s2fast.runtime.prefix_guard import get_argument_state
from s2fast.runtime.python_state import (
    ABSENT,
    Scope,
    Values,
    Variable,
    find_scopes,
    is_equal_value,
    track_writes,
    write_values,
)
from s2fast.runtime.state import RuntimeState
from s2fast.runtime.transformer import TransformerHandle
from s2fast.utils.call_args import SCALAR_TYPES, CallArgs, get_latents, get_leaves, map_leaves
from s2fast.utils.module_inspection import iter_uncompiled_modules
from s2fast.utils.patching import patch_attribute

# If a model is random, its result may differ by this multiple of the difference between two identical runs.
MAX_NOISE_RATIO = 4
MAX_VALIDATED_KEY_COUNT = 1024  # for each model; all are discarded above it

type Execute = Callable[[ExecutionPlan, CallArgs], list[Tensor]]
type Settings = frozenset[tuple[str, object]]  # the name and value of each scalar variable


class StatefulModelError(UnsupportedError):
    """The model's output depends on state that its passes write."""


@dataclass
class _CallState:
    """One model's state in one pipeline call.

    Attributes:
        snapshot: The `ModelSnapshot` for which the keys, settings and hooks were computed, or None if they are stale.
        code_keys: The key of each piece of custom code, with whether it is active.
        plan_key: The result of `StateMonitor.get_plan_key`.
        hook_paths: The modules that have passive hooks.
        iterator_names: The iterators that active code can reach.
        initial_values: The value of each written variable before its first write.
    """

    snapshot: Callable[[], object] | None = None
    code_keys: frozenset[tuple[Hashable, bool]] = frozenset()
    plan_key: Hashable = None
    settings: Settings = frozenset()
    hook_paths: frozenset[str] = frozenset()
    iterator_names: tuple[str, ...] = ()
    is_tracked: bool = False
    tracked_keys: set[tuple[Hashable, Settings]] = field(default_factory=set)
    initial_values: Values = field(default_factory=dict)
    baseline: Values = field(default_factory=dict)


class StateMonitor:
    """Tests the plans of one pipeline call. Its methods are only for a transformer that `has_custom_code`.

    Attributes:
        has_altered_passes: Whether the model has had other passes than in the stock pipeline.
    """

    def __init__(self, runtime_state: RuntimeState, recorder: RunRecorder) -> None:
        self.runtime_state, self.findings, self.recorder = runtime_state, runtime_state.state_findings, recorder
        self.has_altered_passes, self.schedule_length = bool(runtime_state.options.parallel), 0
        self.call_states: WeakKeyDictionary[nn.Module, tuple[str, _CallState]] = WeakKeyDictionary()

    def get_plan_key(self, transformer: TransformerHandle) -> Hashable:
        """Return a key for the active custom code and its boolean settings, or None if no code is active."""
        return self._get_call_state(transformer).plan_key

    def allows_prefix_reuse(self, transformer: TransformerHandle) -> bool:
        """Return false if passes have side effects, which a resumed pass would lack for the blocks of its prefix."""
        return self.get_plan_key(transformer) not in self.findings[transformer.name].unresumable_plan_keys

    def disable_prefix_reuse(self, transformer: TransformerHandle) -> None:
        """Make `allows_prefix_reuse` false for the active code, if there is any."""
        if plan_key := self.get_plan_key(transformer):
            self.findings[transformer.name].unresumable_plan_keys.add(plan_key)

    def activate_hooks(self, transformer: TransformerHandle) -> None:
        """Treat all of the model's hooks as active from now on."""
        self.findings[transformer.name].active_hooks.update(x.key for x in transformer.find_custom_code() if x.is_hook)
        self._get_call_state(transformer).snapshot = None

    @contextmanager
    def track_plan(
        self, transformer: TransformerHandle, plan: ExecutionPlan, call_args: CallArgs, execute: Execute
    ) -> Iterator[None]:
        """Record what the passes of `plan` write. If they fail because of that, raise `StatefulModelError`."""
        state, findings = self._get_call_state(transformer), self.findings[transformer.name]
        traced = self.runtime_state.spec_cache.trace_writes.pop(transformer.name, {})
        state.initial_values = traced | state.initial_values
        self.has_altered_passes |= bool(plan.masks or traced or self.recorder.record.forecast_steps)
        key = state.code_keys, state.settings, self.schedule_length
        self._reject_iterators(transformer)
        state.is_tracked |= findings.validated_step_counts.get(key, -1) < self.recorder.step_count
        if not state.is_tracked:
            with self._observe_hooks(transformer, state):
                yield
            return
        state.tracked_keys.add(key[:2])
        scopes = find_scopes(transformer.model, transformer.find_custom_code())
        previous_values: Values = {}
        try:
            with track_writes(scopes) as previous_values, self._observe_hooks(transformer, state):
                yield
        except Exception as error:
            state.initial_values = previous_values | state.initial_values
            if isinstance(error, BlockOrderError) or not isinstance(error, S2FastError | torch.OutOfMemoryError):
                self._check_error_cause(transformer, call_args, execute, previous_values, error)
            raise
        state.initial_values = previous_values | state.initial_values

    def check_plan(
        self,
        transformer: TransformerHandle,
        plan: ExecutionPlan,
        call_args: CallArgs,
        execute: Execute,
        predictions: list[Tensor] | None = None,
    ) -> None:
        """Raise `StatefulModelError` if `plan` gives another result from the baseline. Call it after `track_plan`.

        `predictions` are the result of `execute` from the actual state. If they are None, they are computed.
        """
        state = self._get_call_state(transformer)
        self._reject_iterators(transformer)  # a hook may have become active
        if not (self.has_altered_passes and (initial_values := self._get_active_writes(transformer))):
            return
        if not initial_values.keys() <= state.baseline.keys():
            state.baseline = _build_baseline(transformer, call_args, execute, initial_values) | state.baseline
        changed = [x for x, value in state.baseline.items() if not is_equal_value(value, x.read_value())]
        if not changed:  # as with a table that is computed once
            return
        self.recorder.record.add_note(
            f"Passes run twice in this call, to test that the output does not depend on {changed[0].name}."
        )
        run_plan = partial(_run_isolated, transformer, partial(execute, plan), call_args)
        try:
            with fork_device_rng(get_latents(call_args).device):
                actual = run_plan(_read_values(state.baseline))[0] if predictions is None else predictions
                expected, writes = run_plan(state.baseline)
                distance = _compute_distance(actual, expected)
                is_match = not distance or (
                    distance <= MAX_NOISE_RATIO * _compute_distance(run_plan(state.baseline)[0], expected) < torch.inf
                )
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            raise self._reject_model(transformer) from error
        if not is_match:
            raise self._reject_model(transformer)
        if any(_has_activations(state.baseline[x]) for x in writes.keys() & state.baseline.keys()):
            self.disable_prefix_reuse(transformer)

    def finish_call(self) -> None:
        """Record that the tracked models have passed the test, for as many steps as this call has run."""
        for name, state in self.call_states.values():
            findings = self.findings[name]
            if state.initial_values and state.plan_key and not self.has_altered_passes:
                continue
            findings.written_names.update(variable.name for variable in state.initial_values)
            if len(findings.validated_step_counts) > MAX_VALIDATED_KEY_COUNT:
                findings.validated_step_counts.clear()
            for code_keys, settings in state.tracked_keys:
                settings = frozenset(x for x in settings if x[0] not in findings.written_names)
                findings.validated_step_counts[code_keys, settings, self.schedule_length] = self.recorder.step_count

    def _get_call_state(self, transformer: TransformerHandle) -> _CallState:
        _, state = self.call_states.setdefault(transformer.model, (transformer.name, _CallState()))
        if state.snapshot is None or state.snapshot() is not transformer.snapshot:
            code, findings = transformer.find_custom_code(), self.findings[transformer.name]
            active_code = self._select_active_code(transformer, code)
            ignored_names = findings.written_names.union(variable.name for variable in state.initial_values)
            scopes = find_scopes(transformer.model, active_code) if active_code else []
            state.iterator_names = tuple(scope.label for scope in scopes if scope.is_iterator)
            active_keys = frozenset(x.key for x in active_code)
            state.code_keys = frozenset((x.key, x.key in active_keys) for x in code)
            state.settings = frozenset(x for x in _iter_settings(scopes) if x[0] not in ignored_names)
            flags = frozenset(x for x in state.settings if isinstance(x[1], bool))
            state.plan_key = (active_keys, flags) if active_keys else None
            state.hook_paths = frozenset(x.path for x in code if x.key not in active_keys)
            state.snapshot = None if transformer.snapshot is None else ref(transformer.snapshot)
        return state

    def _select_active_code(self, transformer: TransformerHandle, code: list[CustomCode]) -> list[CustomCode]:
        """A hook in a compiled module is not observed, since that would recompile it, and so counts as active."""
        model, active_hooks = transformer.model, self.findings[transformer.name].active_hooks
        if not any(x.is_hook for x in code):
            return code
        observable = set(iter_uncompiled_modules(model))
        return [
            x for x in code if not x.is_hook or x.key in active_hooks or model.get_submodule(x.path) not in observable
        ]

    def _observe_hooks(self, transformer: TransformerHandle, state: _CallState) -> AbstractContextManager[object]:
        """Return the context in which a passive hook that has an effect is added to `active_hooks`."""
        paths = {transformer.model.get_submodule(path): path for path in state.hook_paths}

        def call_hook(hook: Callable[..., Any], module: nn.Module, /, *args: Any) -> Any:
            previous_state = get_argument_state(args)
            # An inference tensor has no version counter.
            copies = [(x, x.clone()) for x in get_leaves(args) if type(x) is Tensor and x.is_inference()]
            result = hook(module, *args)
            is_unchanged = (result is None or result is args[-1]) and get_argument_state(args) == previous_state
            if not (is_unchanged and all(starmap(is_equal_value, copies))):
                self.findings[transformer.name].active_hooks.add(CustomCode(paths.get(module, ""), hook).key)
                state.snapshot = None
            return result

        stack = ExitStack()
        for name in HOOK_ATTRIBUTES if paths else ():
            stack.enter_context(patch_attribute(paths, name, lambda _, hooks: _ObservedHooks(hooks, call_hook)))
        return stack

    def _get_active_writes(self, transformer: TransformerHandle) -> Values:
        """Return the initial values of the written variables that active code can reach."""
        state = self._get_call_state(transformer)
        if not (state.initial_values and state.plan_key):
            return {}
        code = self._select_active_code(transformer, transformer.find_custom_code())
        names = {scope: scope.names for scope in find_scopes(transformer.model, code)}
        return {
            variable: value
            for variable, value in state.initial_values.items()
            if variable.scope in names and ((keys := names[variable.scope]) is None or variable.key in keys)
        }

    def _check_error_cause(
        self,
        transformer: TransformerHandle,
        call_args: CallArgs,
        execute: Execute,
        previous_values: Values,
        error: Exception,
    ) -> None:
        """Raise `StatefulModelError` if the full pass succeeds from the state before this plan or before this call."""
        if not (self.has_altered_passes and (initial_values := self._get_active_writes(transformer))):
            return
        for values in (initial_values, previous_values):
            try:
                _run_isolated(transformer, partial(execute, ExecutionPlan()), call_args, _select_resettable(values))
            except Exception:
                continue
            raise self._reject_model(transformer) from error

    def _reject_iterators(self, transformer: TransformerHandle) -> None:
        """Raise `StatefulModelError` if active code can reach an iterator, which can be neither read nor restored."""
        if self.has_altered_passes and (names := self._get_call_state(transformer).iterator_names):
            raise StatefulModelError(
                f"Custom code in {transformer.name} uses an iterator ({names[0]}). S² adds passes, which may advance "
                "it, and s2fast cannot test whether that changes the output. Replace the iterator with an int counter, "
                "or pass s2_scale=0 and step_budget=1."
            )

    def _reject_model(self, transformer: TransformerHandle) -> StatefulModelError:
        """Restore the variables to their values before this call, and return the error."""
        initial_values = self._get_active_writes(transformer)
        names = list(dict.fromkeys(variable.name for variable in initial_values))
        write_values(initial_values)
        del self.call_states[transformer.model]
        self.runtime_state.clear_pass_results()  # the cache has also served the trace and the validation
        return StatefulModelError(
            f"{transformer.name} has a step cache or a call counter ({', '.join(names[:3])}). Its output depends on "
            "earlier passes, and S² adds passes. Remove that cache, or pass s2_scale=0 and step_budget=1."
        )


class _ObservedHooks(UserDict[int, Callable[..., Any]]):
    """A view of a module's hooks, in which each one is called through `call_hook`."""

    def __init__(self, hooks: dict[int, Callable[..., Any]], call_hook: Callable[..., Any]) -> None:
        self.data, self.call_hook = hooks, call_hook

    def __getitem__(self, hook_id: int) -> Callable[..., Any]:
        return partial(self.call_hook, self.data[hook_id])


def _iter_settings(scopes: list[Scope]) -> Iterator[tuple[str, object]]:
    for scope in scopes:
        for key, value in () if scope.is_large_tensor else scope.read_values().items():
            if all(isinstance(x, SCALAR_TYPES) for x in (value if type(value) is tuple else (value,))):
                yield Variable(scope, key).name, value


def _read_values(variables: Iterable[Variable]) -> Values:
    return {variable: variable.read_value() for variable in variables}


def _run_isolated(
    transformer: TransformerHandle, run: Callable[[CallArgs], list[Tensor]], call_args: CallArgs, values: Values
) -> tuple[list[Tensor], Values]:
    """Return the result of `run` when the variables have `values`, and the values that it wrote. Undo all writes."""
    model, saved_values, previous_values = transformer.model, _read_values(values), dict[Variable, object]()
    try:
        write_values(values)
        with track_writes(find_scopes(model, transformer.find_custom_code())) as previous_values, torch.no_grad():
            predictions = run(transformer.spec.copy_args(call_args))
        return predictions, _read_values(previous_values)
    finally:
        write_values(previous_values | saved_values)


def _build_baseline(
    transformer: TransformerHandle, call_args: CallArgs, execute: Execute, initial_values: Values
) -> Values:
    """Return the state after one more full pass, on other latents. Any stored activations are then incorrect.

    That pass starts with an empty cache if it can, because a full one might store nothing.
    """
    latents, current_values = get_latents(call_args), _read_values(initial_values)
    other_args = map_leaves(lambda x: x.flip(-1) if x is latents else x, call_args)
    starts = [_select_resettable(initial_values)] if any(map(_has_activations, current_values.values())) else []
    with fork_device_rng(latents.device):
        for values in (*starts, {}):
            with suppress(Exception):
                run_full_pass = partial(execute, ExecutionPlan())
                _, writes = _run_isolated(transformer, run_full_pass, other_args, current_values | values)
                return current_values | values | {x: writes[x] for x in writes.keys() & current_values.keys()}
    return current_values | _select_resettable(initial_values)


def _select_resettable(values: Mapping[Variable, object]) -> Values:
    """Return the counters and activations. Another variable may guard an initialization that must not run twice."""

    def is_resettable(variable: Variable) -> bool:
        value = variable.read_value()
        is_counter = type(value) is int or isinstance(variable.scope.owner, list)
        return is_counter or _has_activations(value) or (value is ABSENT and _has_activations(values[variable]))

    return {variable: value for variable, value in values.items() if is_resettable(variable)}


def _has_activations(value: object) -> bool:
    """Return whether `value` contains a tensor of shape (batch, tokens, ...), unlike a weight or a scale."""
    return any(isinstance(x, Tensor) and x.ndim > 2 and x.is_floating_point() for x in get_leaves(value))


def _compute_distance(actual: list[Tensor], expected: list[Tensor]) -> float:
    if [x.shape for x in actual] != [x.shape for x in expected]:
        return torch.inf
    first, second = (
        torch.cat([x.detach().float().flatten() for x in xs]).nan_to_num(0, 0, 0) for xs in (actual, expected)
    )
    return torch.dist(first, second).item()
