"""The `torch.compile` baseline, configured as an experienced user would for the device."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from s2fast.bench.stock_s2 import get_passthrough_overrides
from s2fast.blocks.stock.sdpa_dispatch import match_sdpa_call, run_sdpa_with_kernel
from s2fast.errors import BackendError
from s2fast.layers.attention import select_attention_kernel
from s2fast.layers.attention_libraries import LibraryKernel, load_flash_4
from s2fast.layers.kernel_selection import FLASH_3, FLASH_4, get_kernel_rule
from s2fast.options import Mask
from s2fast.runtime.cuda_graphs import capture
from s2fast.runtime.cuda_graphs.cache import CUDAGraphCache
from s2fast.runtime.cuda_graphs.guards import UncapturableError
from s2fast.runtime.cuda_graphs.signature import describe_call
from s2fast.runtime.plan import ExecutionPlan, execute_plan
from s2fast.runtime.transformer import TransformerHandle
from s2fast.utils.call_args import CallArgs
from s2fast.utils.intercept import override_forwards
from s2fast.utils.patching import patch_attribute

DEFAULT_HEAD_DIM = 128
RECOMPILE_LIMIT = 1024  # frozen blocks share no code, and each is compiled for two batch sizes
LIBRARY_ATTENTION = (FLASH_4, FLASH_3, "cudnn")
FLASH_4_HEAD_DIMS = (64, 128)
CPU_SETTINGS = {"freezing": True, "cpp_wrapper": True}  # prepacked weights and GEMM epilogues


def select_library_attention(device: torch.device, dtype: torch.dtype) -> str:
    """Return the name of the fastest third-party attention kernel that works on `device`."""
    for name in get_kernel_rule(device, dtype).attention:
        if name in LIBRARY_ATTENTION:
            with suppress(BackendError):
                return select_attention_kernel(name, device, dtype, DEFAULT_HEAD_DIM).name
    return "sdpa"


def wrap_sdpa(sdpa: Callable[..., Tensor], kernel: LibraryKernel) -> Callable[..., Tensor]:
    """Return a function like `sdpa` that passes the unmasked calls with a head_dim that it supports to `kernel`."""

    def call_attention(*args: Any, **kwargs: Any) -> Tensor:
        tensors = match_sdpa_call(*args, **kwargs)
        if tensors is None or tensors[3] is not None or tensors[0].shape[3] not in FLASH_4_HEAD_DIMS:
            return sdpa(*args, **kwargs)
        return run_sdpa_with_kernel(lambda q, k, v, mask: kernel(q, k, v), *tensors)

    return call_attention


class CompiledBlocks:
    """A `ForwardPass` with compiled blocks and, on CUDA, one graph for each pass. Call it within `activate()`.

    Each block is compiled separately, so that a new mask triggers no compilation. The model is not modified.
    """

    def __init__(self, device: torch.device, dtype: torch.dtype, settings: Mapping[str, Any] | None = None) -> None:
        """`settings` overrides Inductor's config. The default is `CPU_SETTINGS` on a CPU, and empty elsewhere."""
        self.device = device
        self.forwards: dict[nn.Module, Callable[..., Any]] = {}
        self.attention = select_library_attention(device, dtype)
        # diffusers has no backend for an installed FlashAttention 4, so it replaces SDPA. All calls share one
        # replacement, so that Dynamo's guards hold.
        self.sdpa = nn.functional.scaled_dot_product_attention
        if self.attention == FLASH_4:
            self.sdpa = wrap_sdpa(self.sdpa, load_flash_4())
        self.graphs = CUDAGraphCache() if device.type == capture.DEVICE_TYPE else None
        self.eager_reason: str | None = None
        default_settings = CPU_SETTINGS if device.type == "cpu" else {}
        self.settings = dict(default_settings if settings is None else settings)

    def __call__(self, transformer: TransformerHandle, mask: Mask, call_args: CallArgs) -> Tensor:
        transformer = replace(
            transformer,
            forward_overrides=self._get_forwards(transformer) | get_passthrough_overrides(transformer, mask),
        )
        if self.graphs is not None:
            try:
                # The mask goes into the signature and not into the transformer's name, because the cache evicts by
                # name.
                call = describe_call(transformer, call_args)
                return self.graphs.run_call(
                    replace(call, signature=(mask, call.signature)), ExecutionPlan(), is_warmup=True
                )[0]
            except UncapturableError as reason:
                self.graphs, self.eager_reason = None, f"The compiled baselines ran without CUDA graphs: {reason}."
        return execute_plan(transformer, ExecutionPlan(), call_args)[0]

    @contextmanager
    def override_blocks(self, transformer: TransformerHandle) -> Iterator[None]:
        """Run the compiled blocks without a graph. Autocast is set as in a capture, because Dynamo guards on it."""
        autocast = torch.autocast(self.device.type, enabled=False, cache_enabled=False)
        with autocast if self.graphs is not None else nullcontext(), override_forwards(self._get_forwards(transformer)):
            yield

    def _get_forwards(self, transformer: TransformerHandle) -> dict[nn.Module, Callable[..., Any]]:
        self.forwards |= {
            block: self._compile_block(block) for block in transformer.all_blocks if block not in self.forwards
        }
        return {block: self.forwards[block] for block in transformer.all_blocks}

    def _compile_block(self, block: nn.Module) -> Callable[..., Any]:
        forward = torch.compile(block.forward, dynamic=False)

        def call_with_flash_4(*args: Any, **kwargs: Any) -> Any:
            # Only within a block, since the graph cache rejects a call that begins with a replaced SDPA.
            with patch_attribute([nn.functional], "scaled_dot_product_attention", lambda *_: self.sdpa):
                return forward(*args, **kwargs)

        return call_with_flash_4 if self.attention == FLASH_4 else forward

    @contextmanager
    def activate(self) -> Iterator[None]:
        """Apply the baseline's Inductor, Dynamo and attention settings."""
        from diffusers import attention_backend
        from torch._inductor import config

        limit = RECOMPILE_LIMIT
        with ExitStack() as stack:
            stack.enter_context(config.patch(self.settings))
            stack.enter_context(torch._dynamo.config.patch(recompile_limit=limit, accumulated_recompile_limit=limit))
            if self.attention != "sdpa":  # SD3 and DiT ignore diffusers' attention backend, and follow only PyTorch's
                order = [SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION]
                stack.enter_context(sdpa_kernel(order, set_priority=True))
            if self.attention == FLASH_3:
                stack.enter_context(attention_backend(FLASH_3))
            yield
