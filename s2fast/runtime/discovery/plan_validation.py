"""Tests whether a model's sub-networks may run on the conditional chunk only, and resume from the prefix.

A pipeline's transformer is tested once for each call signature, in reduced-depth passes. A `Denoiser`'s model may
contain any code, so each of its masks is tested at full depth, and the resumed pass must be bit-identical.
With custom code, `prefix_guard` also checks every resumed pass. No test shows that such code treats the rows of the
batch independently at every timestep, so its sub-networks run on the whole batch.
"""

import sys
from collections.abc import Callable, Container, Hashable
from dataclasses import replace
from statistics import median
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from s2fast.blocks.fused.models import FUSED_BLOCK_SPECS
from s2fast.blocks.types import Forward
from s2fast.description import get_first_argument
from s2fast.errors import UnsupportedError
from s2fast.ops.self_check import BATCH_TOLERANCE, EXACT, ROW_TOLERANCE, Tolerance, outputs_match
from s2fast.options import Mask, StepMasks
from s2fast.run import Run
from s2fast.runtime.plan import (
    PREFIX_READ_NOTE,
    BlockRange,
    ExecutionPlan,
    PrefixCache,
    PrefixShapeError,
    fork_device_rng,
)
from s2fast.runtime.transformer import TransformerHandle, describe_output_mismatch
from s2fast.utils.call_args import (
    FULL_BATCH,
    BatchChunk,
    CallArgs,
    get_batch_size,
    get_control_flow_key,
    get_latents,
    get_leaves,
    get_samples,
    map_leaves,
)
from s2fast.utils.intercept import intercept_calls, override_forwards

# The cosine similarity of a block's input and output is near 1 if the block adds the residual, and else near 0.
MIN_RESIDUAL_COSINE = 0.3
# A custom model's first calls are validated even if their masks are not new: at t = 0 a gate may hide a dependency.
MIN_VALIDATED_CALL_COUNT = 2

type Optimize = Callable[[TransformerHandle, CallArgs], TransformerHandle]
type PassResult = Tensor | type[Exception]


class ValidationResult(NamedTuple):
    """The values that these fields of `ExecutionPlan` may have without changing the output."""

    uses_cond_chunk_only: bool
    reuses_prefix: bool


class PlanValidator:
    """Holds the validation results of one pipeline or `Denoiser`.

    Attributes:
        results: For a pipeline's transformers, the result for each call signature.
        validated_masks: For a custom model, the masks that were validated, each with a control-flow key.
        validated_call_count: For a custom model, the number of calls that ran validation passes.
        custom_model_reuses_prefix: It is false from the first resumed pass that differs from the complete pass.
    """

    def __init__(self) -> None:
        self.results: dict[Hashable, ValidationResult] = {}
        self.validated_masks: set[tuple[Mask, Hashable]] = set()
        self.validated_call_count = 0
        self.custom_model_reuses_prefix = True

    def validate_plan(
        self,
        transformer: TransformerHandle,
        plan: ExecutionPlan,
        call_args: CallArgs,
        optimize: Optimize,
        record: Run,
        code_key: Hashable = None,
    ) -> ExecutionPlan:
        """Return `plan` with prefix reuse and cond-only batching disabled where they would change the output.

        `optimize` provides the forward overrides for the validation passes. `record` gets a note for each setting that
        is disabled. `code_key` identifies the model's active custom code, if any. For a custom model, call
        `validate_new_masks` first.
        """
        if transformer.spec.is_custom_model:
            plan = replace(plan, reuses_prefix=plan.reuses_prefix and self.custom_model_reuses_prefix)
        elif not transformer.spec.is_registered or plan.cond_chunk != FULL_BATCH:
            result = self._get_result(transformer, plan.cond_chunk, call_args, optimize, code_key)
            reuses_prefix = plan.reuses_prefix and result.reuses_prefix
            plan = replace(plan, uses_cond_chunk_only=result.uses_cond_chunk_only, reuses_prefix=reuses_prefix)
        if not plan.reuses_prefix:
            record.add_note(PREFIX_READ_NOTE)
        if not plan.uses_cond_chunk_only:
            reason = "the output for cond depends on" if code_key is None else "custom code may mix cond's rows with"
            record.add_note(f"Sub-networks run on the whole batch: {reason} the other branches.")
        return plan

    def validate_new_masks(
        self, transformer: TransformerHandle, masks: StepMasks, call_args: CallArgs, checks_all_starts: bool = False
    ) -> list[Tensor] | None:
        """Validate a custom model's `masks`, and return the predictions that this computes, as `execute_plan` would.

        It returns None if there is nothing to validate, and raises `UnsupportedError` if a passthrough is incorrect.
        With `checks_all_starts`, the first calls also test resuming at every block, as parallel ranks do.
        """
        if not transformer.spec.is_custom_model:
            return None
        keys = {(mask, get_control_flow_key(call_args)) for mask in masks}
        is_early_call = self.validated_call_count < MIN_VALIDATED_CALL_COUNT
        if not masks or (keys <= self.validated_masks and not is_early_call):
            return None
        prefix, checks_all_starts = PrefixCache(transformer), checks_all_starts and is_early_call
        starts = range(len(transformer.blocks)) if checks_all_starts else [mask[0] for mask in masks]
        full = _run_with_passthrough_check(prefix, call_args, sum(masks, ()), {start - 1 for start in starts})
        resumed_subs = [self._run_resumed_pass(prefix, call_args, BlockRange(mask, mask[0])) for mask in masks]
        subs = [prefix.run_pass(call_args, BlockRange(mask)) for mask in masks]
        self.custom_model_reuses_prefix = all(_is_match(*pair, EXACT) for pair in zip(resumed_subs, subs, strict=True))
        if checks_all_starts:
            # A rank resumes after a pass on other inputs, which may have left other state in the model.
            other_args = tree_map_only(Tensor, lambda x: x / 2 if x.is_floating_point() else x, call_args)
            prefix.run_pass(other_args, BlockRange())
            resumed = (self._run_resumed_pass(prefix, call_args, BlockRange(start=start)) for start in reversed(starts))
            self.custom_model_reuses_prefix &= all(_is_match(result, full, EXACT) for result in resumed)
        self.validated_masks.update(keys)
        self.validated_call_count += 1
        return [full, *subs]

    def _run_resumed_pass(self, prefix: PrefixCache, call_args: CallArgs, block_range: BlockRange) -> PassResult | None:
        """Return None if prefix reuse is already disabled."""
        if not self.custom_model_reuses_prefix:
            return None
        return _try_pass(lambda: prefix.run_pass(call_args, block_range, poison_prefix=True))

    def _get_result(
        self,
        transformer: TransformerHandle,
        cond_chunk: BatchChunk,
        call_args: CallArgs,
        optimize: Optimize,
        code_key: Hashable,
    ) -> ValidationResult:
        spec, batch_size = transformer.spec, get_batch_size(call_args)
        tensors = [x for x in get_leaves(call_args) if isinstance(x, Tensor)]
        sliced_tensors = tensors if cond_chunk.chunk_count > 1 else ()
        batch_dims = tuple(tuple(size == batch_size for size in x.shape[:2]) for x in sliced_tensors)
        control_flow_key = get_control_flow_key(call_args)
        key = transformer.name, spec, transformer.processor_classes, cond_chunk, control_flow_key, batch_dims, code_key
        if (result := self.results.get(key)) is not None:
            return result
        needs_whole_batch = cond_chunk != FULL_BATCH and code_key is not None
        may_split_batch = cond_chunk != FULL_BATCH and _has_other_processors(transformer)
        is_batch_first = all(x.shape[:1] in ((batch_size,), (1,), ()) for x in tensors)
        if spec.is_registered and is_batch_first and not (may_split_batch or needs_whole_batch):
            result, is_cacheable = ValidationResult(uses_cond_chunk_only=True, reuses_prefix=True), True
        else:
            # Custom code may act on any block, whatever that block's structure.
            chunk, mask = (FULL_BATCH, ()) if needs_whole_batch else (cond_chunk, _get_reduced_depth_mask(transformer))
            overrides = optimize(transformer, call_args).forward_overrides
            with torch.no_grad(), override_forwards(overrides), fork_device_rng(get_latents(call_args).device):
                result, is_cacheable = _run_validation_passes(transformer, chunk, call_args, mask, may_split_batch)
            if needs_whole_batch:
                result = result._replace(uses_cond_chunk_only=False)
        if is_cacheable:
            self.results[key] = result
        return result


def _try_pass(run_pass: Callable[[], Tensor]) -> PassResult:
    """Return the prediction, or the class of the error.

    A pass may fail because an argument was mistaken for a batch, or because a skipped block of the prefix would have
    changed a shape or left state for a later block. Running out of memory says nothing about the model.
    """
    try:
        return run_pass()
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        return type(error)


def _is_match(result: PassResult | None, expected: Tensor, tolerance: Tolerance) -> bool:
    return isinstance(result, Tensor) and outputs_match(result, expected, tolerance)


def _has_other_processors(transformer: TransformerHandle) -> bool:
    """Return whether an attention processor is neither that of a fused block nor named by its own block's module.

    Such a processor may split the batch itself, as those of perturbed-attention guidance do.
    """
    known_names = {name for spec in FUSED_BLOCK_SPECS for name in spec.processor_classes.split()}
    return any(
        cls.__name__ not in known_names and cls.__name__ not in vars(sys.modules[type(block).__module__])
        for block, classes in zip(transformer.blocks, transformer.processor_classes, strict=True)
        for cls in classes
    )


def _run_validation_passes(
    transformer: TransformerHandle, cond_chunk: BatchChunk, call_args: CallArgs, mask: Mask, may_split_batch: bool
) -> tuple[ValidationResult, bool]:
    """Return the result of passes without the blocks in `mask`, and whether it holds for inputs of other lengths."""
    spec, is_cacheable = transformer.spec, True
    if cond_chunk == FULL_BATCH and not spec.is_chain:
        return ValidationResult(uses_cond_chunk_only=True, reuses_prefix=False), True
    prefix = PrefixCache(transformer)
    full = prefix.run_pass(spec.copy_args(call_args), BlockRange(mask), cache_indices={0})
    first_output = prefix.cached_outputs[0]

    def matches_full_pass(chunk: BatchChunk, start: int) -> bool:
        nonlocal is_cacheable
        prefix.cached_outputs, prefix.side_outputs = {0: tree_map_only(Tensor, chunk.slice_tensor, first_output)}, {}
        result = _try_pass(
            lambda: prefix.run_pass(spec.copy_args(chunk.slice_args(call_args)), BlockRange(mask, start))
        )
        is_cacheable &= result is not PrefixShapeError
        return _is_match(result, chunk.slice_tensor(full), BATCH_TOLERANCE)

    uses_cond_chunk_only = cond_chunk == FULL_BATCH or (
        (not may_split_batch or _has_independent_rows(transformer, cond_chunk, call_args, mask, full))
        and matches_full_pass(cond_chunk, start=0)
    )
    reuses_prefix = spec.is_chain and matches_full_pass(cond_chunk if uses_cond_chunk_only else FULL_BATCH, start=1)
    return ValidationResult(uses_cond_chunk_only, reuses_prefix), is_cacheable


def _has_independent_rows(
    transformer: TransformerHandle, cond_chunk: BatchChunk, call_args: CallArgs, mask: Mask, full: Tensor
) -> bool:
    """Return whether cond's rows of `full` are the same at any position in the batch, and next to any other rows.

    The passes have the shapes of the full pass, and so round as it does.
    """

    def matches_cond(batch_args: CallArgs, chunks: list[BatchChunk]) -> bool:
        run_pass = PrefixCache(transformer).run_pass
        result = _try_pass(lambda: run_pass(transformer.spec.copy_args(batch_args), BlockRange(mask)))
        return isinstance(result, Tensor) and all(
            outputs_match(chunk.slice_tensor(result), cond_chunk.slice_tensor(full), ROW_TOLERANCE) for chunk in chunks
        )

    repeated_args = _repeat_chunk(call_args, cond_chunk.slice_args(call_args), cond_chunk.chunk_count)
    if not matches_cond(repeated_args, [replace(cond_chunk, index=x) for x in range(cond_chunk.chunk_count)]):
        return False
    if not isinstance(latents := get_samples(call_args), Tensor):
        return True
    other_latents = -latents  # the branches have equal latents, which would hide an interaction
    cond_chunk.slice_tensor(other_latents).neg_()
    return matches_cond(map_leaves(lambda x: other_latents if x is latents else x, call_args), [cond_chunk])


def _repeat_chunk(value: Any, chunk: Any, chunk_count: int) -> Any:
    """Return `value` with every chunk of the batch replaced by `chunk`, which is a result of `slice_args`."""
    if isinstance(value, Tensor):
        return value if value.shape == chunk.shape else torch.cat([chunk] * chunk_count, int(len(value) == len(chunk)))
    if type(value) is dict:
        return {key: _repeat_chunk(item, chunk[key], chunk_count) for key, item in value.items()}
    if type(value) not in (tuple, list):
        return value
    if len(value) != len(chunk):
        return chunk * chunk_count
    return type(value)(_repeat_chunk(*pair, chunk_count) for pair in zip(value, chunk, strict=True))


def _get_reduced_depth_mask(transformer: TransformerHandle) -> Mask:
    """Return the blocks that have the structure and the attention processors of an earlier block."""
    if not transformer.allows_reduced_depth:
        return ()
    spec, processor_classes = transformer.spec, transformer.processor_classes
    repeated_blocks = range(1, len(transformer.blocks) - 1) if spec.is_registered else spec.repeated_blocks
    return tuple(index for index in repeated_blocks if processor_classes[index] in processor_classes[:index])


def _run_with_passthrough_check(
    prefix: PrefixCache, call_args: CallArgs, dropped_indices: Mask, cache_indices: Container[int]
) -> Tensor:
    """Return the full pass's prediction. Raise `UnsupportedError` if the passthroughs cannot replace their blocks."""
    blocks, spec, cosines = prefix.transformer.blocks, prefix.transformer.spec, []

    def check_block(block: nn.Module, stock_call: Forward, block_args: CallArgs) -> Any:
        passthrough, (args, kwargs) = spec.get_passthrough(blocks.index(block)), block_args
        passthrough_output = tree_map_only(Tensor, Tensor.clone, passthrough(*args, **kwargs))
        output = stock_call(*args, **kwargs)
        mismatch = describe_output_mismatch(passthrough_output, output)
        if mismatch and any(block is blocks[index] for index in dropped_indices):
            raise UnsupportedError(
                f"A {type(block).__name__} {mismatch}. "
                "Pass a passthrough that returns its streams as the block does, or protect the block."
            )
        if not mismatch and passthrough is get_first_argument and isinstance(output, Tensor):
            cosine = torch.cosine_similarity(passthrough_output.flatten().float(), output.flatten().float(), 0)
            cosines.append(float(cosine))
        return output

    with intercept_calls(blocks, check_block):
        full = prefix.run_pass(call_args, BlockRange(), cache_indices=cache_indices)
    if (median_cosine := median(cosines or [1])) < MIN_RESIDUAL_COSINE:
        raise UnsupportedError(
            f"The median cosine similarity of a block's output and its first argument is {median_cosine:.2f}, so a "
            "dropped block cannot return that argument. Pass a passthrough: one that returns zeros, if the model adds "
            "the residual itself."
        )
    return full
