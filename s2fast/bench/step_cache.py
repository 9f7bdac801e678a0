"""The baseline of S² with cache-dit. A step that the cache skips also skips the sub-network."""

import copy
import os
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from importlib.util import find_spec
from typing import Any

import numpy as np
from torch import Tensor, nn

from s2fast.bench.fp8 import copy_modules
from s2fast.bench.stock_s2 import ForwardPass, predict_cond_chunk, run_eager_pass, run_stock_s2
from s2fast.bench.torch_compile import CompiledBlocks
from s2fast.errors import BackendError
from s2fast.guidance.forecast.step_budget import get_computed_steps
from s2fast.options import Mask, Options, S2Scale, StepMasks
from s2fast.pipelines.components import Pipeline, find_transformers
from s2fast.pipelines.scheduler import intercept_scheduler_step
from s2fast.pipelines.subclass import PipelineState
from s2fast.runtime.transformer import TransformerHandle
from s2fast.utils.call_args import CallArgs
from s2fast.utils.intercept import intercept_calls

type CacheKey = tuple[nn.Module, int]  # a model, and the index of its call within a step

# By step count, the fraction of its block evaluations that this baseline needs, with its best settings, for the PSNR of
# preset="turbo" on the bundled model. benchmarks/test_cache_baseline.py measures them, and they are rounded down.
EQUAL_PSNR_FRACTIONS = {28: 0.32, 50: 0.43}


def get_equal_psnr_fraction(step_count: int) -> float:
    """Return the value of `EQUAL_PSNR_FRACTIONS`, interpolated between its step counts and constant beyond them."""
    return float(np.interp(step_count, list(EQUAL_PSNR_FRACTIONS), list(EQUAL_PSNR_FRACTIONS.values())))


@dataclass(frozen=True)
class CacheSettings:
    """`config` has the arguments of `DBCacheConfig`. With `taylor_order=0` the cached residual is not extrapolated."""

    config: dict[str, Any]
    taylor_order: int = 1


def create_static_settings(steps: Sequence[int], step_count: int, taylor_order: int = 1) -> CacheSettings:
    """Return the settings with which cache-dit computes `steps`, and only the first block of each other step."""
    mask = [int(index in steps) for index in range(step_count)]
    config = {"steps_computation_mask": mask, "steps_computation_policy": "static"}
    return CacheSettings(config | {"Fn_compute_blocks": 1, "max_warmup_steps": 1}, taylor_order)


def select_computed_steps(
    masks: Sequence[StepMasks], depth: int, branch_count: int, fraction: float
) -> tuple[int, ...]:
    """Return the longest list of steps that costs at most `fraction` of the block evaluations, or else `(0,)`."""
    costs = [branch_count * depth + sum(depth - len(mask) for mask in step_masks) for step_masks in masks]
    for computed_count in range(len(masks), 1, -1):
        steps = get_computed_steps(computed_count / len(masks), len(masks))
        if sum(costs[index] for index in steps) + branch_count * (len(masks) - computed_count) <= fraction * sum(costs):
            return steps
    return (0,)


class CachedS2:
    """Runs full passes on cached copies of the model, which share its weights, and sub-networks on the model itself.

    Each transformer call of a step has a separate copy, and thus a separate cache. The pipeline is not patched.

    Attributes:
        block_fraction: The block evaluations of the last call, divided by those without the cache.
    """

    def __init__(self, compiled_blocks: CompiledBlocks | None = None) -> None:
        if not find_spec("cache_dit"):
            raise BackendError("cache-dit is not installed: pip install cache-dit.")
        os.environ.setdefault("CACHE_DIT_LOG_LEVEL", "error")  # read at import; it would log in each timed call
        self.subnetwork_pass: ForwardPass = compiled_blocks or run_eager_pass
        self.compiled_blocks = compiled_blocks
        self.cached_transformers: dict[CacheKey, TransformerHandle] = {}
        self.templates: dict[nn.Module, nn.Module] = {}  # copied outside a call, during which the model is patched
        self.block_fraction = 1.0

    def call_pipeline(
        self,
        pipe: Pipeline,
        masks: Sequence[StepMasks],
        s2_scale: S2Scale,
        settings: CacheSettings,
        pipeline_state: PipelineState | None,
        arguments: dict[str, Any],
    ) -> Any:
        """Return the result of `pipe(**arguments)` with S² and the cache. See `run_stock_s2` for the parameters."""
        state = pipeline_state or PipelineState(Options())
        models = find_transformers(pipe, state.description)
        self.templates |= {model: copy_modules(model) for model in models if model not in self.templates}
        call_index = evaluated_count = uncached_count = 0
        refreshed_keys = set()
        depth, is_cache_hit = 0, False

        def run_pass(transformer: TransformerHandle, mask: Mask, call_args: CallArgs) -> Tensor:
            nonlocal depth, is_cache_hit, call_index, evaluated_count, uncached_count
            depth = len(transformer.blocks)
            if mask:
                evaluated_count += depth - len(mask)
                return self.subnetwork_pass(transformer, mask, call_args)
            key = transformer.model, call_index
            if key not in refreshed_keys:
                self._reset_cache(key, transformer, pipe, settings, len(masks) * pipe.scheduler.order)
                refreshed_keys.add(key)
            prediction, block_count = self._run_cached_pass(self.cached_transformers[key], call_args)
            branch_count = predict_cond_chunk(state, transformer.model, call_args).chunk_count
            call_index += 1
            evaluated_count += branch_count * block_count
            uncached_count += branch_count * depth
            is_cache_hit = block_count < depth
            return prediction

        def end_step(scheduler: object, step_args: CallArgs) -> CallArgs:
            nonlocal call_index
            call_index = 0
            return step_args

        with intercept_scheduler_step(pipe.scheduler, end_step):
            result = run_stock_s2(pipe, masks, s2_scale, run_pass, state, lambda: is_cache_hit, **arguments)
        subnetwork_count = pipe.scheduler.order * sum(depth - len(mask) for step_masks in masks for mask in step_masks)
        self.block_fraction = evaluated_count / (uncached_count + subnetwork_count)
        return result

    def _run_cached_pass(self, transformer: TransformerHandle, call_args: CallArgs) -> tuple[Tensor, int]:
        """Return the prediction and the number of blocks that ran."""
        calls: list[nn.Module] = []

        def count_call(block: nn.Module, forward: Callable[..., Any], block_inputs: CallArgs) -> Any:
            calls.append(block)
            return forward(*block_inputs[0], **block_inputs[1])

        overrides = self.compiled_blocks.override_blocks(transformer) if self.compiled_blocks else nullcontext()
        with overrides, intercept_calls(transformer.blocks, count_call):
            return run_eager_pass(transformer, (), call_args), len(calls)

    def _reset_cache(
        self, key: CacheKey, transformer: TransformerHandle, pipe: Pipeline, settings: CacheSettings, step_count: int
    ) -> None:
        import cache_dit
        from cache_dit.caching.block_adapters import BlockAdapterRegister, FakeDiffusionPipeline

        config = cache_dit.DBCacheConfig(**settings.config, enable_separate_cfg=False, num_inference_steps=step_count)
        # The encoder calibrator fails on SD3, whose last block returns no text stream. No block reads the cached one.
        calibrator = cache_dit.TaylorSeerCalibratorConfig(
            enable_calibrator=settings.taylor_order > 0,
            enable_encoder_calibrator=False,
            taylorseer_order=max(settings.taylor_order, 1),
        )
        if key in self.cached_transformers:
            cache_dit.refresh_context(
                self.cached_transformers[key].model, cache_config=config, calibrator_config=calibrator
            )
            return
        cached = replace(transformer, model=copy_modules(self.templates[transformer.model]), snapshot=None)
        _ = cached.all_blocks  # resolved now, because cache-dit replaces the block lists during a forward pass
        # cache-dit selects an adapter by the pipeline. With a placeholder in the adapter, it patches only the model.
        pipe_copy: Any = copy.copy(pipe)
        pipe_copy.__dict__.update(transformer=cached.model, transformer_2=None)
        try:
            if (adapter := BlockAdapterRegister.get_adapter(pipe_copy)) is None:
                raise ValueError("it has no adapter")
            adapter.pipe = FakeDiffusionPipeline(cached.model)
            cache_dit.enable_cache(adapter, cache_config=config, calibrator_config=calibrator)
        except (AssertionError, AttributeError, NotImplementedError, ValueError) as error:
            raise BackendError(f"cache-dit cannot cache the transformer of {type(pipe).__name__}: {error}") from error
        self.cached_transformers[key] = cached
