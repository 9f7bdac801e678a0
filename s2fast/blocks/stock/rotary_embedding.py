"""Replaces diffusers' rotary embedding functions with the `rotate` op.

Each model has its own function, so the layout that one uses is inferred by running it on sample inputs.
"""

import re
import sys
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from contextlib import ExitStack, suppress
from functools import cache, lru_cache, partial
from itertools import product
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import TreeSpec, tree_flatten, tree_unflatten

from s2fast.blocks.types import Forward
from s2fast.ops.op import KERNEL_DTYPES
from s2fast.ops.rotate import ROTATE
from s2fast.utils.module_inspection import is_third_party
from s2fast.utils.patching import Patch, get_unpatched_value, patch_attribute

EMBEDDINGS_MODULE = "diffusers.models.embeddings"  # some processors import from it inside `__call__`
FUNCTION_NAME_PATTERN = re.compile(r"_?apply_\w*(rotary|rope)\w*")

type FunctionLocation = tuple[ModuleType, str]  # a Python module, and the name of a function in it
type RotaryFunction = Callable[..., Tensor]  # diffusers' signatures vary
type Rotation = Callable[[Tensor, Tensor, Tensor], Tensor]  # takes x, cos and sin
type TableLayout = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]

# The candidate layouts of a cos or sin table. Each returns a 4-D view of x, and a table view that broadcasts to it.
TABLE_LAYOUTS: tuple[TableLayout, ...] = (
    lambda x, table: (x, table),
    lambda x, table: (x, table.unsqueeze(-2)),
    lambda x, table: (x.unsqueeze(2), table.unsqueeze(-2)),
    lambda x, table: (x.unflatten(2, (table.shape[1], -1)), table.transpose(1, 2)),
)


def find_rotary_functions(classes: Iterable[type]) -> list[FunctionLocation]:
    """Return diffusers' rotary functions that the code of `classes` can call."""
    module_names = {EMBEDDINGS_MODULE, *(cls.__module__ for cls in classes)}
    return [
        location
        for name in module_names
        if name.startswith("diffusers.") and name in sys.modules
        for location in _find_functions_in_module(name)
    ]


def override_rotary_functions(block_forward: Forward, locations: Sequence[FunctionLocation]) -> Forward:
    """Return a forward that runs `block_forward` with the functions patched, on inputs with contiguous channels."""

    def forward(*args: Any, **kwargs: Any) -> Any:
        with ExitStack() as stack:
            for location in locations:
                stack.enter_context(patch_rotary_function(location))
            return block_forward(
                *map(_make_channels_contiguous, args),
                **{name: _make_channels_contiguous(x) for name, x in kwargs.items()},
            )

    return forward


def patch_rotary_function(location: FunctionLocation) -> Patch:
    """Return a patch that sends the current thread's supported calls of the function to the `rotate` op."""
    module, name = location

    def intercept_call(original: RotaryFunction, /, *args: Any, **kwargs: Any) -> Tensor:
        if patch.is_active_in_current_thread:
            output = _try_rotation(get_unpatched_value(module, name), args, kwargs)
            if output is not None:
                return output
        return original(*args, **kwargs)

    patch = patch_attribute([module], name, lambda _, original: partial(intercept_call, original))
    return patch


def _make_channels_contiguous(x: object) -> object:
    """A patch embedding returns a transposed (B, T, D) tensor, and every residual sum would inherit its strides."""
    return x.contiguous() if type(x) is Tensor and x.ndim == 3 and x.stride(1) == 1 < x.stride(2) else x


@cache
def _find_functions_in_module(module_name: str) -> tuple[FunctionLocation, ...]:
    module = sys.modules[module_name]
    return tuple((module, name) for name in list(vars(module)) if FUNCTION_NAME_PATTERN.fullmatch(name))


def _try_rotation(function: RotaryFunction, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Tensor | None:
    """Return `function(*args, **kwargs)`, computed by the `rotate` op, or None if the op does not support the call."""
    leaves, tree_spec = tree_flatten((args, kwargs))
    tensors = [x for x in leaves if not isinstance(x, int | str | None)]
    if len(tensors) != 3 or not all(map(_is_supported_tensor, tensors)) or is_third_party(function):
        return None
    if any(x.device != tensors[0].device for x in tensors):
        return None
    leaf_specs = tuple((x.shape, x.stride(), x.dtype) if isinstance(x, Tensor) else x for x in leaves)
    rotation = _infer_rotation(function, tree_spec, leaf_specs, tensors[0].device)
    return rotation(*tensors) if rotation else None


def _is_supported_tensor(x: object) -> bool:
    return type(x) is Tensor and (x.is_cpu or x.is_cuda) and x.dtype in KERNEL_DTYPES and x.numel() > 0


@lru_cache(256)
def _infer_rotation(
    function: RotaryFunction, tree_spec: TreeSpec, leaf_specs: tuple[Hashable, ...], device: torch.device
) -> Rotation | None:
    """Return the rotation that equals `function` on sample arguments, or None if none does.

    `leaf_specs` has (shape, strides, dtype) for each tensor argument, and the value of every other argument. The
    samples are small integers, so no result is rounded and the comparison is exact.
    """
    if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
        device = torch.device("cpu")  # the comparison synchronizes, which would invalidate the capture
    generator = torch.Generator(device).manual_seed(0)

    def make_sample(shape: torch.Size, strides: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        storage_size = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
        storage = torch.randint(-7, 8, (storage_size,), generator=generator, dtype=dtype, device=device)
        return storage.as_strided(shape, strides)

    leaves = [make_sample(*x) if isinstance(x, tuple) else x for x in leaf_specs]
    args, kwargs = tree_unflatten(leaves, tree_spec)
    tensors = [x for x in leaves if isinstance(x, Tensor)]
    try:
        expected = function(*args, **kwargs)
    except Exception:  # the call with the real arguments raises it again
        return None
    if type(expected) is not Tensor or (expected.shape, expected.dtype) != (tensors[0].shape, tensors[0].dtype):
        return None
    for layout, pairs_halves in product(TABLE_LAYOUTS, (False, True)):
        # The output has the same strides as the function's, since the model may take views of it.
        rotation = partial(_apply_rotation, layout, pairs_halves, expected.stride())
        with suppress(IndexError, RuntimeError, ValueError):  # the shapes do not fit this layout
            if torch.equal(rotation(*tensors), expected):
                return rotation
    return None


def _apply_rotation(
    layout: TableLayout, pairs_halves: bool, output_strides: tuple[int, ...], x: Tensor, cos: Tensor, sin: Tensor
) -> Tensor:
    """Return `x`, rotated. A pair is two adjacent channels, or with `pairs_halves` two channels d/2 apart."""
    output = x.new_empty_strided(x.shape, output_strides)
    (out, cos), (x, sin) = layout(output, cos.float()), layout(x, sin.float())
    views = [out, x, *(table.expand(*x.shape[:3], -1) for table in (cos, sin))]
    # The transpose makes the kernel iterate in memory order.
    ROTATE(*(view.transpose(1, 2) if out.stride(1) < out.stride(2) else view for view in views), pairs_halves)
    return output
