"""Stock S²: the baseline that a user would write without s2fast. Each sub-network is a complete extra pass."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor, nn

from s2fast.guidance.schedule import get_step_scales
from s2fast.options import Mask, Options, S2Scale, StepMasks
from s2fast.pipelines.branch_detection import trim_to_common_suffix
from s2fast.pipelines.components import Pipeline, find_transformers
from s2fast.pipelines.scheduler import intercept_scheduler_step
from s2fast.pipelines.subclass import PipelineState
from s2fast.pipelines.transformer_resolver import TransformerResolver
from s2fast.runtime.plan import run_forward
from s2fast.runtime.transformer import TransformerHandle
from s2fast.utils.call_args import BatchChunk, CallArgs, get_batch_size
from s2fast.utils.intercept import intercept_calls, override_forwards

# Returns the transformer's prediction with the blocks of the mask dropped.
type ForwardPass = Callable[[TransformerHandle, Mask, CallArgs], Tensor]


def get_passthrough_overrides(transformer: TransformerHandle, mask: Mask) -> dict[nn.Module, Callable[..., Any]]:
    """Return the forward overrides that drop the blocks in `mask`."""
    return {transformer.blocks[index]: transformer.spec.get_passthrough(index) for index in mask}


def run_eager_pass(transformer: TransformerHandle, mask: Mask, call_args: CallArgs) -> Tensor:
    with override_forwards(get_passthrough_overrides(transformer, mask)):
        return run_forward(transformer, call_args)


def predict_cond_chunk(state: PipelineState, model: nn.Module, call_args: CallArgs) -> BatchChunk:
    """Return the chunk of the batch in `call_args` that `state` expects to be conditional."""
    return state.layout_cache.predict_layout(state.layout_cache.get_batch_key(call_args), model).chunk


def run_stock_s2(
    pipe: Pipeline,
    masks: Sequence[StepMasks],
    s2_scale: S2Scale,
    forward_pass: ForwardPass = run_eager_pass,
    pipeline_state: PipelineState | None = None,
    is_cache_hit: Callable[[], bool] = lambda: False,
    /,
    **arguments: Any,
) -> Any:
    """Return the result of the stock `pipe(**arguments)` with S².

    The correction is added to every branch. Their CFG weights sum to 1, so the guided prediction gets it once. A loop
    that rescales to the norm of cond therefore uses the norm of the corrected cond, which costs the same.

    Args:
        masks: The masks of each step.
        s2_scale: One ω, or one for each step.
        forward_pass: Runs the full passes and the sub-networks.
        pipeline_state: The state of a compiled copy of `pipe` that has been called. It supplies the blocks and the
            branch layout, which a user would look up in the source.
        is_cache_hit: If it returns true after a step's first pass, the step reuses the last delta, if there is one.
    """
    state = pipeline_state or PipelineState(Options())
    model_names = find_transformers(pipe, state.description)
    resolver = TransformerResolver(None, state.runtime_state.spec_cache)
    (options := Options(s2_scale, interval=(0, 1))).validate_scale_length(len(masks))
    scales = get_step_scales(options, len(masks))
    evaluations = (step for step in zip(masks, scales, strict=True) for _ in range(pipe.scheduler.order))
    cond_chunks: dict[int, BatchChunk] = {}  # by batch size
    deltas: dict[nn.Module, Tensor] = {}  # the last cond − mean(subs) of each model
    correction: Tensor | None = None
    is_first_call_of_step = True

    def run_transformer(model: nn.Module, stock_forward: Callable[..., Any], call_args: CallArgs) -> Any:
        nonlocal correction, is_first_call_of_step
        transformer = resolver.get_handle(model, model_names[model], call_args)
        prediction = forward_pass(transformer, (), call_args)
        if is_first_call_of_step:
            correction, is_first_call_of_step = compute_correction(transformer, call_args, prediction), False
        if correction is not None and (suffixes := trim_to_common_suffix(prediction, correction)):
            suffixes[0].unflatten(0, (-1, len(suffixes[1]))).add_(suffixes[1])
        return transformer.spec.output_packer.unpack_output(prediction, call_args, prediction)

    def compute_correction(transformer: TransformerHandle, call_args: CallArgs, prediction: Tensor) -> Tensor | None:
        (step_masks, scale), model = next(evaluations), transformer.model
        if not step_masks:
            return None
        if is_cache_hit():
            return scale * deltas[model] if model in deltas else None
        if (batch_size := get_batch_size(call_args)) not in cond_chunks:
            cond_chunks[batch_size] = predict_cond_chunk(state, model, call_args)
        cond_chunk = cond_chunks[batch_size]
        subs = [forward_pass(transformer, mask, cond_chunk.slice_args(call_args)) for mask in step_masks]
        deltas[model] = cond_chunk.slice_tensor(prediction) - sum(subs) / len(subs)
        return scale * deltas[model]

    def end_step(scheduler: object, step_args: CallArgs) -> CallArgs:
        nonlocal correction, is_first_call_of_step
        correction, is_first_call_of_step = None, True
        return step_args

    with intercept_calls(model_names, run_transformer), intercept_scheduler_step(pipe.scheduler, end_step):
        return pipe(**arguments)
