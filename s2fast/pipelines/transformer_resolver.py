"""Creates a validated `TransformerHandle` for a model in its current state."""

from collections.abc import Hashable
from dataclasses import replace

import torch
from torch import nn

from s2fast.description import Description
from s2fast.errors import UnsupportedError
from s2fast.guidance.mask_pool import get_mask_pool
from s2fast.options import Options
from s2fast.pipelines.components import Pipeline, find_transformers
from s2fast.runtime.discovery.registry import get_registered_spec
from s2fast.runtime.discovery.spec_cache import TransformerSpecCache
from s2fast.runtime.step_caches import detect_step_cache, has_step_cache
from s2fast.runtime.transformer import TransformerHandle, TransformerSpec
from s2fast.utils.call_args import CallArgs, get_control_flow_key
from s2fast.utils.private_apis import get_missing_api_reason


class TransformerResolver:
    """Caches each model's handle until `clear_handles`. With `options=None`, any step cache is rejected."""

    def __init__(self, options: Options | None = None, spec_cache: TransformerSpecCache | None = None) -> None:
        self._options = options
        self._spec_cache = spec_cache or TransformerSpecCache(Description())
        self._handles: dict[Hashable, TransformerHandle] = {}  # untraced by model; traced by model and control flow

    def clear_handles(self) -> None:
        self._handles = {}

    def validate_pipeline(self, pipe: Pipeline) -> list[TransformerHandle]:
        """Run the checks that need no call arguments, and return the untraced handle of each transformer."""
        models = find_transformers(pipe, self._spec_cache.description) if hasattr(pipe, "__dict__") else {}
        if not models:
            raise UnsupportedError(
                f"This {type(pipe).__name__} has no transformer. Load it with one, name "
                "it in s2fast.Description(transformers=...), or guide a standalone model with s2fast.Denoiser."
            )
        return [self.get_untraced_handle(model, name) for model, name in models.items()]

    def get_handle(self, model: nn.Module, name: str, call_args: CallArgs) -> TransformerHandle:
        """Return the handle for a call. A model that is not in the registry is traced with `call_args`."""
        handle = self.get_untraced_handle(model, name)
        if not handle.spec.is_provisional:
            return handle
        if (key := (model, get_control_flow_key(call_args))) not in self._handles:
            self._handles[key] = self._trace_handle(handle, call_args)
        return self._handles[key]

    def get_untraced_handle(self, model: nn.Module, name: str) -> TransformerHandle:
        """Return a handle without running `model`. Its spec is provisional if the model is not in the registry."""
        if model not in self._handles:
            spec = self._get_untraced_spec(model, name)
            if not spec.is_custom_model and (reason := get_missing_api_reason("interception")):
                raise UnsupportedError(f"s2fast cannot run: {reason}. Upgrade s2fast, or downgrade that package.")
            handle = TransformerHandle(name, model, spec, snapshot=self._spec_cache.snapshots.get_current(model))
            self._validate_mask_pool(handle)
            self._handles[model] = self._attach_step_cache(handle)
        return self._handles[model]

    def get_sentinel_block(self, model: nn.Module, name: str) -> nn.Module:
        """Return a block that every forward pass calls: the first of the longest block list."""
        handle = TransformerHandle(name, model, self._get_untraced_spec(model, name))
        lengths = handle.block_list_lengths
        return handle.blocks[sum(lengths[: lengths.index(max(lengths))])]

    def count_blocks(self, model: nn.Module, name: str) -> int:
        """Return the number of blocks in the block lists that are known without a trace."""
        return len(TransformerHandle(name, model, self._get_untraced_spec(model, name)).blocks)

    def _get_untraced_spec(self, model: nn.Module, name: str) -> TransformerSpec:
        description = self._spec_cache.description
        ignores_registry = description.blocks or description.passthrough or self._spec_cache.is_custom_model
        registered_spec = None if ignores_registry else get_registered_spec(model)
        return registered_spec or self._spec_cache.get_provisional_spec(model, name)

    def _trace_handle(self, handle: TransformerHandle, call_args: CallArgs) -> TransformerHandle:
        if self._options is None or self._options.drops_blocks:
            spec = self._spec_cache.get_traced_spec(handle, call_args)
            return self._attach_step_cache(replace(handle, spec=spec, step_cache=None))
        # A model that is only optimized needs no trace, so skip one that could change its state or that fails.
        if handle.is_compiled or has_step_cache(handle):
            return handle
        try:
            return replace(handle, spec=self._spec_cache.get_traced_spec(handle, call_args))
        except torch.OutOfMemoryError:
            raise
        except Exception:  # if the error is the model's, the real pass raises it again
            return handle

    def _validate_mask_pool(self, handle: TransformerHandle) -> None:
        """Raise for options that give no valid pool, if the block lists are known without a trace."""
        spec, options = handle.spec, self._options
        has_known_blocks = not spec.is_provisional or len(spec.block_lists) == 1 or self._spec_cache.description.blocks
        if has_known_blocks and options is not None and options.max_s2_scale:
            get_mask_pool(handle, options)

    def _attach_step_cache(self, handle: TransformerHandle) -> TransformerHandle:
        step_cache = detect_step_cache(handle, self._options)
        return handle if step_cache is None else replace(handle, step_cache=step_cache)
