"""Patches the hooks of another library's step cache, to disable the cache or to see which blocks it skips."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

from torch import nn

from s2fast.blocks.types import Forward
from s2fast.utils.call_args import CallArgs
from s2fast.utils.intercept import intercept_calls, override_forwards
from s2fast.utils.module_inspection import get_diffusers_hooks
from s2fast.utils.patching import patch_attribute

LOSSLESS_CACHE = "TextKVCache"
# The supported caches of diffusers, by the module that defines their hooks and configs.
CACHE_NAMES_BY_MODULE = {
    "diffusers.hooks.first_block_cache": "FirstBlockCache",
    "diffusers.hooks.mag_cache": "MagCache",
    "diffusers.hooks.sea_cache": "SeaCache",
    "diffusers.hooks.text_kv_cache": LOSSLESS_CACHE,
}

# diffusers' `hook.fn_ref`. It holds the hook's `pre_forward`, `post_forward` and `forward`, and the
# `original_forward` that the hook wraps.
type HookFunctions = Any


class CallFlag:
    """Records whether one module has run. With a growing set instead, a compiled block would be recompiled."""

    was_called = False

    def call_function(self, function: Forward, /, *args: Any, **kwargs: Any) -> Any:
        self.was_called = True
        return function(*args, **kwargs)


@dataclass(frozen=True)
class StepCache:
    """The hooks by which a lossy step cache is attached to a model. Patches of them affect all threads.

    Attributes:
        hooks: diffusers' hooks.
        gates: For each module, the functions of the hook that decides whether the module runs.
        cache_dit_models: The models whose block lists cache-dit replaces during a forward pass.
        skippable_modules: The modules that must all run for a pass to be fully computed.
    """

    name: str
    hooks: tuple[Any, ...]
    gates: Mapping[nn.Module, HookFunctions]
    cache_dit_models: tuple[nn.Module, ...]
    skippable_modules: frozenset[nn.Module]

    @classmethod
    def from_model(cls, name: str, model: nn.Module, blocks: Iterable[nn.Module]) -> Self:
        hooks, gates, cache_dit_models, skippable_modules = [], {}, [], set(blocks)
        for module in model.modules():
            for hook in reversed(get_diffusers_hooks(module).values()):
                if CACHE_NAMES_BY_MODULE.get(type(hook).__module__, LOSSLESS_CACHE) == LOSSLESS_CACHE:
                    continue
                hooks.append(hook)
                functions = hook.fn_ref
                # diffusers unlinks a hook's forward when the hook beneath it is removed.
                if getattr(getattr(functions.forward, "func", None), "__self__", None) is hook:
                    gates[module] = functions
            if vars(module).get("_is_cached"):
                cache_dit_models.append(module)
            elif "_forward_pattern" in vars(module):  # a list that cache-dit replaces, which `blocks` may not cover
                skippable_modules.update(module.children())
        return cls(name, tuple(hooks), gates, tuple(cache_dit_models), frozenset(skippable_modules.union(gates)))

    @property
    def context_name(self) -> str | None:
        """The name under which diffusers stores the cache's state for the current pass."""
        if not self.hooks:
            return None
        manager = self.hooks[0].state_manager
        if hasattr(manager, "_current_context"):  # older diffusers releases, such as 0.40, store only the name
            return manager._current_context
        return getattr(manager._context, "name", None)

    @contextmanager
    def disable_cache(self) -> Iterator[None]:
        """Bypass the cache's hooks. All other hooks still run, in whichever order they were registered."""
        functions, gates = [hook.fn_ref for hook in self.hooks], self.gates
        # `BlockOptimizer` inspects `forward` to tell whether a block has a hook.
        outermost_gated = [x for x in gates if getattr(x.forward, "__wrapped__", None) is gates[x].original_forward]
        with (
            patch_attribute(functions, "pre_forward", lambda *_: _return_arguments),
            patch_attribute(functions, "post_forward", lambda *_: _return_output),
            patch_attribute([x for x in functions if x.original_forward], "forward", lambda x, _: x.original_forward),
            patch_attribute(outermost_gated, "forward", lambda block, _: gates[block].original_forward),
            patch_attribute(self.cache_dit_models, "_modules", lambda _, children: _FrozenChildren(children)),
            # cache-dit's forward of LTX-2 stores the geometry of each pass here, and bypasses the cache after a change.
            patch_attribute(self.cache_dit_models, "_cache_forward_marker", lambda *_: None),
        ):
            yield

    @contextmanager
    def track_block_calls(self, overrides: Mapping[nn.Module, Forward]) -> Iterator[dict[nn.Module, CallFlag]]:
        """Apply `overrides` beneath the cache's hooks, and yield a flag for each of the `skippable_modules`."""
        flags = {module: CallFlag() for module in self.skippable_modules}
        gated_blocks = {functions: block for block, functions in self.gates.items()}

        def track_ungated_call(module: nn.Module, stock_call: Forward, call_args: CallArgs) -> Any:
            return flags[module].call_function(stock_call, *call_args[0], **call_args[1])

        def wrap_gated_forward(functions: HookFunctions, forward: Forward) -> Forward:
            if (block := gated_blocks[functions]) in overrides:
                forward = partial(_call_override, block, forward, overrides[block])
            return partial(flags[block].call_function, forward)

        with (
            override_forwards({module: x for module, x in overrides.items() if module not in self.gates}),
            intercept_calls(self.skippable_modules - set(self.gates), track_ungated_call),
            patch_attribute(gated_blocks, "original_forward", wrap_gated_forward),
        ):
            yield flags


class _FrozenChildren(dict[str, nn.Module]):
    """A `_modules` that ignores writes. cache-dit's forward cannot be removed from a chain of hooks."""

    def __setitem__(self, name: str, child: nn.Module) -> None:
        pass

    def __delitem__(self, name: str) -> None:
        pass


def _call_override(block: nn.Module, stock_forward: Forward, override: Forward, /, *args: Any, **kwargs: Any) -> Any:
    """An override may call `block.forward`, as its self-check does, and must not reach the cache's hook again."""
    with patch_attribute([block], "forward", lambda *_: stock_forward):
        return override(*args, **kwargs)


def _return_arguments(module: nn.Module, /, *args: Any, **kwargs: Any) -> CallArgs:
    return args, kwargs


def _return_output[T](module: nn.Module, output: T) -> T:
    return output
