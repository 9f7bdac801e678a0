"""Runs a stock block under `torch.compile`, with s2fast's attention and GEMM substituted into its graph."""

import sys
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import AbstractContextManager
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.nn import functional
from torch.utils._pytree import tree_map_only

from s2fast.blocks.errors import UnsupportedBlockError, make_backend_error
from s2fast.blocks.stock.linear import apply_pointwise_conv, is_pointwise_conv, is_valid_linear_input
from s2fast.blocks.stock.sdpa_dispatch import match_sdpa_call, run_sdpa_with_kernel
from s2fast.blocks.types import Forward
from s2fast.layers.attention import select_attention_kernel
from s2fast.layers.kernel_selection import KernelRule
from s2fast.layers.linear import compute_linear
from s2fast.utils.module_inspection import get_unsupported_reason, merge_code_dependencies
from s2fast.utils.patching import Patch
from s2fast.utils.private_apis import get_missing_api_reason

RECOMPILE_LIMIT = 1 << 30  # effectively none: all block classes and shapes share one compiled function

type ForwardCaller = Callable[[Forward, nn.Module, Sequence[Any], Mapping[str, Any]], tuple[Any, bool]]


def compile_block(block: nn.Module, kernel_name: str, rule: KernelRule) -> Forward:
    """Return a compiled forward for `block`, which uses the attention kernel `kernel_name`.

    The block is an argument of the compiled code. Its weights are therefore read on every call, and blocks with the
    same structure use one graph.
    """
    if reason := get_missing_api_reason("compiled blocks"):
        raise UnsupportedBlockError(reason)
    for path, module in block.named_modules():
        if reason := get_unsupported_reason(module, allow_custom_code=True):
            raise UnsupportedBlockError(f"{path or 'the block'} {reason}")
    dependencies = merge_code_dependencies(block.modules())
    for binding in dependencies.patched_bindings:
        if binding.namespace in (torch, Tensor, functional):  # Dynamo and Inductor's cache identify these by name
            raise UnsupportedBlockError(f"{binding.name} is patched")
    code_key = dependencies.cache_key if dependencies.patched_bindings else None
    return partial(_run_compiled_block, _get_compiled_caller(kernel_name, rule, code_key), block)


def compile_with_inductor(graph: fx.GraphModule, inputs: list[Tensor]) -> Forward:
    from torch._inductor.compile_fx import compile_fx

    return compile_fx(graph, inputs)  # type: ignore[return-value]


@cache
def _get_compiled_caller(kernel_name: str, rule: KernelRule, code_key: Hashable) -> ForwardCaller:
    """Return `_call_forward`, compiled. Dynamo caches by backend object, so each backend is created only once.

    Dynamo does not guard every function that it inlines, so patched code has its own backend, selected by `code_key`.
    """

    def compile_graph(graph: fx.GraphModule, inputs: list[Tensor]) -> Forward:
        _substitute_ops(graph, kernel_name, rule)
        return compile_with_inductor(graph, inputs)

    # Without `fullgraph`, a graph break would silently leave part of the block in eager mode.
    return torch.compile(_call_forward, backend=compile_graph, fullgraph=True, dynamic=False)


def _call_forward(
    forward: Forward, block: nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> tuple[Any, bool]:
    """Return the block's output, and whether Dynamo has compiled this call."""
    return forward(block, *args, **kwargs), torch.compiler.is_dynamo_compiling()


def _run_compiled_block(caller: ForwardCaller, block: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    from torch import _dynamo, _inductor

    dynamo_config = _dynamo.config.patch(
        recompile_limit=RECOMPILE_LIMIT, accumulated_recompile_limit=RECOMPILE_LIMIT, suppress_errors=False
    )
    try:
        with _wrap_config_patch(dynamo_config), _wrap_config_patch(_inductor.config.patch(freezing=False)):
            output, was_compiled = caller(
                type(block).forward, block, *tree_map_only(Tensor, _normalize_strides, (args, kwargs))
            )
    except _dynamo.exc.TorchDynamoException as error:
        dynamo_error = error
    else:
        if not was_compiled:
            raise make_backend_error("backend", "compiled", "torch.compile is disabled")
        return output
    block.forward(*args, **kwargs)  # raises PyTorch's error if the arguments are invalid
    summary = str(dynamo_error).strip().partition("\n")[0].rstrip(".")
    reason = f"torch.compile failed on {type(block).__name__} ({summary})"
    raise make_backend_error("backend", "compiled", reason) from dynamo_error


def _wrap_config_patch(config_patch: AbstractContextManager[object]) -> Patch:
    """Return `config_patch` as a `Patch`, which is undone even after a `KeyboardInterrupt`."""
    entered: list[object] = []
    return Patch(
        lambda: entered.append(config_patch.__enter__()), lambda: entered and config_patch.__exit__(*sys.exc_info())
    )


def _normalize_strides(x: Tensor) -> Tensor:
    """Return `x` with contiguous strides. Dynamo recompiles for new strides, which depend on the preceding blocks."""
    if 0 in x.stride():  # a broadcast has the same strides in every block, and could be large if materialized
        return x
    return x.contiguous().view(-1).view(x.shape)  # the views also reset the strides of dimensions of size 1


def _substitute_ops(graph: fx.GraphModule, kernel_name: str, rule: KernelRule) -> None:
    """Replace the SDPA, linear and 1×1 convolution nodes of `graph` that s2fast's kernels support."""
    targets = functional.scaled_dot_product_attention, functional.linear, torch.conv2d
    for node in list(graph.graph.nodes):
        if node.op != "call_function" or node.target not in targets:
            continue
        args, kwargs = fx.map_arg((node.args, node.kwargs), lambda x: x.meta["example_value"])
        if node.target is functional.scaled_dot_product_attention:
            if match_sdpa_call(*args, **kwargs):
                node.target = _select_sdpa_target(kernel_name, args[0] if args else kwargs["query"])
        elif not kwargs and _can_use_cpp_gemm(rule, *args[:3]):
            if node.target is functional.linear and is_valid_linear_input(args[1], args[0]):
                _replace_linear(graph.graph, node)
            elif node.target is torch.conv2d and len(args) == 7 and is_pointwise_conv(args[0], args[1], *args[3:]):
                node.target, node.args = apply_pointwise_conv, node.args[:3]
    graph.recompile()


def _select_sdpa_target(kernel_name: str, query: Tensor) -> Callable[..., Tensor]:
    """Return a function with SDPA's signature. The kernel's self-check needs real tensors, so it precedes tracing."""
    kernel = select_attention_kernel(kernel_name, query.device, query.dtype, query.shape[3])
    if kernel.name == "sdpa":
        return functional.scaled_dot_product_attention

    def run_attention(*args: Any, **kwargs: Any) -> Tensor:
        tensors = match_sdpa_call(*args, **kwargs)
        assert tensors is not None
        return run_sdpa_with_kernel(kernel.function, *tensors)

    return run_attention


def _can_use_cpp_gemm(rule: KernelRule, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> bool:
    tensors = (x, weight) if bias is None else (x, weight, bias)
    return (
        # Dynamo's example value for a tensor subclass, such as a torchao weight, is not a FakeTensor.
        all(isinstance(tensor, torch._subclasses.FakeTensor) and tensor.dtype == x.dtype for tensor in tensors)
        and (bias is None or bias.shape == weight.shape[:1])
        and x.is_cpu
        and x.dtype in rule.dtypes
        and 0 < weight.numel() <= rule.cpp_gemm_max_numel
    )


def _replace_linear(graph: fx.Graph, node: fx.Node) -> None:
    """Make `node` call `compute_linear`. If its only user is a tanh GELU, fuse that into the GEMM's epilogue."""
    x, weight, bias = (*node.args, None)[:3]
    user, *other_users = node.users or (node,)
    has_gelu = not other_users and user.target is functional.gelu and user.kwargs == {"approximate": "tanh"}
    node.target, node.args, node.kwargs = compute_linear, (weight, bias, x), {"gelu": has_gelu}
    if has_gelu:
        user.replace_all_uses_with(node)
        graph.erase_node(user)
