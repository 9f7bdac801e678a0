"""Selects how each block of a model runs: fused, compiled, stock with replacements inside it, or stock."""

import warnings
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from s2fast.blocks.errors import UnsupportedBlockError, make_backend_error
from s2fast.blocks.fused.block_ops import BlockOps
from s2fast.blocks.fused.models import get_fused_block_spec
from s2fast.blocks.fused.spec import match_block
from s2fast.blocks.inductor import compile_block
from s2fast.blocks.patch_guard import PATCHED_IN_FORWARD_REASON, guard_overrides
from s2fast.blocks.self_check import find_block_mismatch
from s2fast.blocks.stock.linear import build_linear_overrides
from s2fast.blocks.stock.registry import build_module_overrides
from s2fast.blocks.stock.rotary_embedding import find_rotary_functions, override_rotary_functions
from s2fast.blocks.stock.sdpa_dispatch import override_sdpa, require_sdpa_override_support
from s2fast.blocks.types import Forward, ForwardOverrides, QuantizedLayers, SelfCheckResults
from s2fast.errors import S2FastWarning
from s2fast.layers.attention import (
    AttentionFunction,
    AttentionKernel,
    get_diffusers_backend,
    get_head_dim,
    select_attention_kernel,
)
from s2fast.layers.kernel_selection import MAX_SMALL_WEIGHT_NUMEL, UNLIMITED, get_kernel_rule
from s2fast.layers.linear import is_unwrapped_layer
from s2fast.layers.sparse_attention import SparseAttention
from s2fast.ops.add_norm import ADD_NORM
from s2fast.ops.attention import ATTENTION
from s2fast.ops.gelu import GELU
from s2fast.ops.linear import LINEAR
from s2fast.ops.norm_rope import NORM_ROPE
from s2fast.ops.rotate import ROTATE
from s2fast.ops.swiglu import SWIGLU
from s2fast.options import Options
from s2fast.run import Run
from s2fast.utils.code_dependencies import get_function_dependencies
from s2fast.utils.module_inspection import get_attention_processor, get_wrapper_chain, is_compiled
from s2fast.utils.private_apis import get_missing_api_reason
from s2fast.utils.tensor_modes import describe_active_mode

# From this sequence length, SDPA is overridden even in a stock block that has only small linear layers.
MIN_DISPATCH_TOKEN_COUNT = 512
# For each option, the values that allow a fallback. Any other value raises where it cannot be applied.
FALLBACK_VALUES = {"backend": ("auto",), "attention": ("auto",), "attention_density": (None, 1)}
# The fallbacks and the self-checks of every fast path run these. A patch must not reach one, as its result is cached.
REFERENCE_FUNCTIONS = tuple(op.reference for op in (ADD_NORM, ATTENTION, GELU, LINEAR, NORM_ROPE, ROTATE, SWIGLU))

type NamedModules = Sequence[tuple[str, nn.Module]]  # the result of `block.named_modules()`


@dataclass(frozen=True)
class CallContext:
    """The properties of a transformer call on which its forward overrides depend.

    Attributes:
        device, dtype: Those of the latents.
        disabled_reason: Why no module may be overridden, or None.
        fusion_disabled_reason: Why no block may be fused, or None.
        sdpa_only: Whether the user has restricted PyTorch's attention kernels, which only SDPA respects.
        argument_signature: One entry for each tensor argument. A broadcast or a mask takes another code path, so each
            new signature is self-checked, which also raises the stock block's error for invalid arguments.
    """

    device: torch.device
    dtype: torch.dtype
    disabled_reason: str | None
    fusion_disabled_reason: str | None
    sdpa_only: bool
    argument_signature: tuple[Hashable, ...]


def get_call_context(latents: Tensor | Sequence[Tensor], kwargs: Mapping[str, Any]) -> CallContext:
    """Return the context of a transformer call. If `latents` is a list, its first tensor is used."""
    if not isinstance(latents, Tensor):
        latents = next(x for x in tree_leaves(latents) if isinstance(x, Tensor))
    disabled_reason = None
    if torch.is_autocast_enabled(latents.device.type):
        disabled_reason = "autocast is on"
    elif torch.is_grad_enabled():
        disabled_reason = "gradients are on"
    elif reason := get_missing_api_reason("forward overrides") or describe_active_mode():
        disabled_reason = reason
    else:
        disabled_reason = get_function_dependencies(REFERENCE_FUNCTIONS).describe_patch()
    attention_kwargs = (x for name, x in kwargs.items() if name.endswith("attention_kwargs") and isinstance(x, Mapping))
    unsupported_keys = [str(key) for x in attention_kwargs for key in x if key != "scale"]
    fusion_disabled_reason = f"the attention layers receive {', '.join(unsupported_keys)}" if unsupported_keys else None
    cuda = torch.backends.cuda
    sdpa_only = torch.are_deterministic_algorithms_enabled() or not (
        cuda.flash_sdp_enabled() and cuda.cudnn_sdp_enabled()
    )
    signature = tuple(_get_tensor_signature(x, latents) for x in tree_leaves(kwargs) if isinstance(x, Tensor))
    return CallContext(latents.device, latents.dtype, disabled_reason, fusion_disabled_reason, sdpa_only, signature)


def _get_tensor_signature(x: Tensor, latents: Tensor) -> Hashable:
    has_same_batch = x.shape[:1] == latents.shape[:1]
    is_broadcast = x.shape[:1] == (1,) and not has_same_batch
    return x.ndim, x.dtype, has_same_batch, is_broadcast, not x.numel()


class BlockOptimizer:
    """Builds the forward overrides for a model's blocks, and records the backend and the attention kernel in `run`."""

    def __init__(
        self,
        options: Options,
        self_check_results: SelfCheckResults,
        run: Run,
        sparse_attention: SparseAttention | None = None,
    ) -> None:
        self.options = options
        self.self_check_results = self_check_results
        self.run = self._build_run = run
        self.sparse_attention = sparse_attention

    @property
    def _fallback_backend(self) -> str:
        """The backend of the blocks that are not fused."""
        return "compiled" if self.options.backend == "compiled" else "stock"

    def build_overrides(
        self, model: nn.Module, blocks: Sequence[nn.Module], context: CallContext, quantized_layers: QuantizedLayers
    ) -> ForwardOverrides:
        """Return the overrides for `blocks`, and for the modules of `model` that are still called.

        Raises:
            BackendError: An explicit `backend`, `attention` or `attention_density` cannot be applied.
        """
        overrides = self._select_overrides(model, blocks, context, quantized_layers)
        return guard_overrides(model, overrides, self._report_patch_in_forward)

    def _select_overrides(
        self, model: nn.Module, blocks: Sequence[nn.Module], context: CallContext, quantized_layers: QuantizedLayers
    ) -> ForwardOverrides:
        if self.options.backend == "stock":
            return {}
        if context.disabled_reason:
            self._reject_explicit_options(context.disabled_reason, "backend", "attention", "attention_density")
            self.run.add_note(f"All blocks run stock: {context.disabled_reason}.")
            return {}
        has_kernels = self._check_kernels(context)
        fusion_disabled_reason = context.fusion_disabled_reason
        if not fusion_disabled_reason and not has_kernels and self.options.backend != "fused":
            fusion_disabled_reason = f"s2fast has no native kernels for {context.dtype} on {context.device.type}"

        overrides: ForwardOverrides = {}
        unfused_indices: dict[str, list[int]] = {}  # by reason
        called_modules: dict[nn.Module, Iterable[nn.Module]] = {}  # by fused or compiled block
        has_wide_stock_block = False
        for index, block in enumerate(blocks):
            try:
                if fusion_disabled_reason:
                    raise UnsupportedBlockError(fusion_disabled_reason)
                overrides[block], called_modules[block] = self._build_fused_forward(block, context, quantized_layers)
            except UnsupportedBlockError as error:
                unfused_indices.setdefault(str(error), []).append(index)
                if self.options.backend == "compiled":
                    overrides[block], called_modules[block] = self._build_compiled_forward(block, context), ()
                    continue
                self._reject_explicit_options(str(error), "backend")
                named_modules = list(block.named_modules())
                is_wide = has_kernels and any(_is_large_linear(module) for _, module in named_modules)
                if forward := self._build_stock_forward(block, named_modules, context, is_wide):
                    overrides[block] = forward
                has_wide_stock_block |= is_wide
        for reason, indices in unfused_indices.items():
            subject = "All blocks" if len(indices) == len(blocks) else f"Blocks {indices}"
            self.run.add_note(f"{subject} run {self._fallback_backend}: {reason}.")

        rule = get_kernel_rule(context.device, context.dtype)
        if not has_wide_stock_block and rule.cpp_gemm_max_numel != UNLIMITED:
            return overrides
        modules = _find_reachable_modules(model, called_modules)
        if has_wide_stock_block:
            module_overrides = build_module_overrides(
                modules, context.device, context.dtype, quantized_layers, self.self_check_results
            )
        else:
            module_overrides = {}
        return module_overrides | build_linear_overrides(modules, rule, context.dtype) | overrides

    def attach_run(self, run: Run) -> None:
        """Copy what `build_overrides` recorded into `run`, and record there from now on.

        Overrides are reused across pipeline calls, and some select their kernel only when they are called.
        """
        source, self.run = self._build_run, run
        self._record_selection(source.backend, source.attention, source.notes, source.approximations)

    def _check_kernels(self, context: CallContext) -> bool:
        """Return whether all ops of fused blocks have native kernels. If not, add the reason to the run's notes."""
        kernels = (op.get_kernel(context.device, context.dtype) for op in (ADD_NORM, NORM_ROPE, GELU, SWIGLU))
        reasons = [kernel.fallback_reason for kernel in kernels if kernel.fallback_reason]
        for reason in reasons if self.options.backend == "fused" else reasons[:1]:
            self.run.add_note(reason)
        return not reasons

    def _build_fused_forward(
        self, block: nn.Module, context: CallContext, quantized_layers: QuantizedLayers
    ) -> tuple[Forward, list[nn.Module]]:
        """Return the block's fused forward, and the modules that it calls instead of reading their weights.

        Raises:
            UnsupportedBlockError: The block has no spec, does not match it, or has failed its self-check.
        """
        spec = get_fused_block_spec(block)
        match = match_block(block, spec)
        kernel_names = {self.options.attention} - {"auto"} or set(map(get_diffusers_backend, match.processors))
        if len(kernel_names) > 1:
            raise UnsupportedBlockError(f"the attention layers have different backends, {sorted(kernel_names)}")
        kernel_name = kernel_names.pop()
        kernel = _select_kernel(kernel_name, get_head_dim(block), context)
        attention = partial(_attend_by_head_dim, kernel_name, context) if spec.has_mixed_head_dims else kernel.function
        unwrapped_linears = frozenset(
            x for x in match.called_modules if x not in quantized_layers and is_unwrapped_layer(x, context.dtype)
        )
        if self.sparse_attention:
            attention = self.sparse_attention.wrap_kernel(attention)
        fused_forward: Forward = partial(spec.forward, BlockOps(unwrapped_linears, attention, quantized_layers), block)
        if self.sparse_attention:
            fused_forward = self.sparse_attention.wrap_block(block, fused_forward, spec.text_position)

        layer_flags = tuple((x in unwrapped_linears, x in quantized_layers) for x in match.called_modules)
        cache_key = match.cache_key, layer_flags, kernel.name, context
        if failure := self.self_check_results.get(cache_key):
            raise UnsupportedBlockError(failure)

        def self_checking_forward(*args: Any, **kwargs: Any) -> Any:
            if cache_key not in self.self_check_results:
                mismatch = find_block_mismatch(
                    block, fused_forward, spec.slice_self_check_inputs, args, kwargs, bool(quantized_layers)
                )
                self._record_self_check(cache_key, mismatch)
            if self.self_check_results[cache_key]:
                return self._build_fallback_forward(block, context)(*args, **kwargs)
            self._record_kernel(kernel, "fused")
            return fused_forward(*args, **kwargs)

        called_modules = [x for x in match.called_modules if x not in unwrapped_linears]
        if cache_key not in self.self_check_results:
            return self_checking_forward, called_modules
        self._record_kernel(kernel, "fused")
        return fused_forward, called_modules

    def _build_fallback_forward(self, block: nn.Module, context: CallContext) -> Forward:
        """Return the forward for a block that has failed its self-check during the current call."""
        if self.options.backend == "compiled":
            return self._build_compiled_forward(block, context)
        return self._build_stock_forward(block, list(block.named_modules()), context, is_wide=False) or block.forward

    def _build_compiled_forward(self, block: nn.Module, context: CallContext) -> Forward:
        kernel = _select_kernel(self.options.attention, get_head_dim(block), context)
        kernel_name = _resolve_kernel_name(self.options.attention, context)
        try:
            require_sdpa_override_support(block.named_modules(), allow_custom_code=True)
            self._record_kernel(kernel)
        except UnsupportedBlockError as error:
            self._reject_explicit_options(str(error), "attention")
            kernel_name = "sdpa"  # leaves the block's attention calls unchanged
        try:
            forward = compile_block(block, kernel_name, get_kernel_rule(context.device, context.dtype))
        except UnsupportedBlockError as error:
            raise make_backend_error("backend", "compiled", error) from None
        self.run.backend = "compiled"
        return forward

    def _build_stock_forward(
        self, block: nn.Module, named_modules: NamedModules, context: CallContext, is_wide: bool
    ) -> Forward | None:
        """Return the stock forward with SDPA overridden, and rotary functions too if `is_wide`; None if neither is."""
        kernel_name, sparse = self.options.attention, self.sparse_attention
        kernel = _select_kernel(kernel_name, get_head_dim(block), context)
        try:
            require_sdpa_override_support(named_modules)
        except UnsupportedBlockError as error:
            self._reject_explicit_options(str(error), "attention", "attention_density")
            if sparse:
                self.run.add_note(f"Attention is dense in some blocks: {error}.")
            return None

        def select_attention(head_dim: int) -> AttentionFunction:
            attention = _select_kernel(kernel_name, head_dim, context).function
            return sparse.wrap_kernel(attention) if sparse else attention

        forward: Forward | None = None
        if sparse:
            forward = sparse.wrap_block(block, override_sdpa(block, select_attention))
        elif kernel.name != "sdpa":
            forward = override_sdpa(block, select_attention)
            if kernel_name == "auto" and not is_wide and _is_sdpa_fast_on_short_sequences(context):
                if self.run.attention == "stock":
                    self.run.attention = "sdpa"
                return partial(self._dispatch_by_token_count, block, forward, kernel)
        self._record_kernel(kernel)
        if not is_wide:
            return forward
        has_rotate_kernel = not ROTATE.get_kernel(context.device, context.dtype).fallback_reason
        classes = {type(get_attention_processor(module) or module) for _, module in named_modules}
        locations = find_rotary_functions(classes) if has_rotate_kernel else []
        return override_rotary_functions(forward or block._call_impl, locations)

    def _dispatch_by_token_count(
        self, block: nn.Module, forward: Forward, kernel: AttentionKernel, /, *args: Any, **kwargs: Any
    ) -> Any:
        """Run `forward` on long sequences, and the stock block on short ones.

        Overriding SDPA adds some microseconds to every op, which is more than `kernel` saves on a short sequence.
        """
        if not any(
            isinstance(x, Tensor) and max(x.shape[1:-1], default=0) >= MIN_DISPATCH_TOKEN_COUNT
            for x in (*args, *kwargs.values())
        ):
            return block._call_impl(*args, **kwargs)
        self._record_kernel(kernel)
        return forward(*args, **kwargs)

    def _record_kernel(self, kernel: AttentionKernel, backend: str = "stock") -> None:
        approximations = (kernel.approximation,) if kernel.approximation else ()
        self._record_selection(backend, kernel.name, kernel.notes, approximations)

    def _record_selection(
        self, backend: str, attention: str, notes: Iterable[str], approximations: Iterable[str]
    ) -> None:
        """Update `run`. The value "stock" overwrites nothing, and the backend "compiled" is never overwritten."""
        if backend != "stock" and self.run.backend != "compiled":
            self.run.backend = backend
        if attention != "stock":
            self.run.attention = attention
        for note in notes:
            self.run.add_note(note)
        for approximation in approximations:
            self.run.add_approximation(approximation)

    def _record_self_check(self, cache_key: Hashable, mismatch: str | None) -> None:
        """Store the result. On a mismatch, raise if `backend="fused"`, and otherwise warn."""
        failure = mismatch and f"the fused block failed its self-check: {mismatch}"
        self.self_check_results[cache_key] = failure
        if failure:
            if self.options.backend != "compiled":
                self._reject_explicit_options(failure, "backend")
            self.run.add_note(message := f"Some blocks run {self._fallback_backend}: {failure}.")
            warnings.warn(message, S2FastWarning, stacklevel=2)

    def _report_patch_in_forward(self) -> None:
        self._reject_explicit_options(PATCHED_IN_FORWARD_REASON, "backend", "attention", "attention_density")
        self.run.add_note(f"Some blocks run stock: {PATCHED_IN_FORWARD_REASON}.")

    def _reject_explicit_options(self, reason: str, *option_names: str) -> None:
        """Raise `BackendError` for the first of the options whose value allows no fallback."""
        for name in option_names:
            if (value := getattr(self.options, name)) not in FALLBACK_VALUES[name]:
                raise make_backend_error(name, value, reason)


def _find_reachable_modules(
    model: nn.Module, called_modules: Mapping[nn.Module, Iterable[nn.Module]]
) -> list[nn.Module]:
    """Return the submodules of `model` on which an override takes effect.

    Within a block that is a key of `called_modules`, only the listed modules are reachable. Modules that Dynamo traces
    are excluded, since a patch on one would trigger a recompilation on every call.
    """
    modules: list[nn.Module] = []
    pending = list(get_wrapper_chain(model)[-1]._modules.values())
    while pending:
        if (module := pending.pop()) is None:
            continue
        if module in called_modules:
            pending += called_modules[module]
        elif not is_compiled(module):
            modules.append(module)
            pending += module._modules.values()
    return modules


def _resolve_kernel_name(kernel_name: str, context: CallContext) -> str:
    return "sdpa" if kernel_name == "auto" and context.sdpa_only else kernel_name


def _select_kernel(kernel_name: str, head_dim: int, context: CallContext) -> AttentionKernel:
    return select_attention_kernel(_resolve_kernel_name(kernel_name, context), context.device, context.dtype, head_dim)


def _attend_by_head_dim(
    kernel_name: str, context: CallContext, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None
) -> Tensor:
    return _select_kernel(kernel_name, q.shape[3], context).function(q, k, v, mask)


def _is_sdpa_fast_on_short_sequences(context: CallContext) -> bool:
    """In a dtype that the CPU emulates, SDPA is slow at every length."""
    return context.device.type == "cpu" and not get_kernel_rule(context.device, context.dtype).is_emulated


def _is_large_linear(module: nn.Module) -> bool:
    """A block with such a layer is *wide*. In other blocks a replacement's host time exceeds what its kernel saves."""
    return isinstance(module, nn.Linear) and module.in_features * module.out_features > MAX_SMALL_WEIGHT_NUMEL
