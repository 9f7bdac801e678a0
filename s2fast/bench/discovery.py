"""Resolves the transformers of a stock pipeline, so that a benchmark can count their blocks."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

from torch import nn

from s2fast.pipelines.components import Pipeline
from s2fast.pipelines.transformer_resolver import TransformerResolver
from s2fast.runtime.transformer import TransformerHandle
from s2fast.utils.call_args import CallArgs
from s2fast.utils.intercept import intercept_calls


class _StopPipelineCall(Exception):
    """Raised at the first transformer call, after which the rest of the pipeline call is not needed."""


def resolve_transformers(pipe: Pipeline, arguments: dict[str, Any]) -> dict[nn.Module, TransformerHandle]:
    """Return a handle for each transformer. Unregistered models are traced on the first transformer call's inputs."""
    resolver = TransformerResolver()
    handles = {handle.model: handle for handle in resolver.validate_pipeline(pipe)}

    def trace_transformers(model: nn.Module, stock_forward: Callable[..., Any], call_args: CallArgs) -> None:
        handles.update({x: resolver.get_handle(x, handle.name, call_args) for x, handle in handles.items()})
        raise _StopPipelineCall

    if any(handle.spec.is_provisional for handle in handles.values()):
        with intercept_calls(handles, trace_transformers), suppress(_StopPipelineCall):
            pipe(**arguments)
    return handles


def count_blocks(handles: dict[nn.Module, TransformerHandle]) -> int:
    """Return the number of droppable blocks of the first transformer in `handles`."""
    return len(next(iter(handles.values())).blocks)
