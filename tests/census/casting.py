"""Moves a census case to another device or dtype."""

from contextlib import contextmanager
from dataclasses import replace
from types import FunctionType
from unittest import mock

import diffusers
import torch
from torch.utils._pytree import tree_map_only

from tests.census.oracle import run_pipeline


class StockPipelineError(Exception):
    """The stock pipeline has no usable output on this device and in this dtype. The message is a sentence."""


def cast_tensors(tree, device, dtype):
    """Return `tree` with its tensors on `device`. Its floating-point tensors and its dtypes become `dtype`."""
    tree = tree_map_only(torch.dtype, lambda _: dtype, tree)
    return tree_map_only(torch.Tensor, lambda x: x.to(device, dtype if x.is_floating_point() else x.dtype), tree)


def cast_pipeline(pipe, device, dtype, casts_vae):
    """Cast the components in place. Like `from_pretrained`, leave each model's `_keep_in_fp32_modules` in fp32."""
    kept_parameters = [
        (parameter, parameter.data.clone())
        for model in pipe.components.values()
        if isinstance(model, diffusers.ModelMixin)
        for name, parameter in model.named_parameters()
        if set(name.split(".")) & set(model._keep_in_fp32_modules or ()) or (not casts_vae and model is pipe.vae)
    ]
    pipe.to(device, dtype)
    for parameter, data in kept_parameters:
        parameter.data = data.to(device)


def build_cast_case(entry, mode, device, dtype, casts_vae=True):
    """Return a case on `device` in `dtype`, `mode` with its arguments cast, and the stock pipeline's output.

    Raises:
        StockPipelineError: If the stock pipeline raises, or its output is not finite.
    """

    def cast_result(stub):
        return lambda *args, **kwargs: cast_tensors(stub(*args, **kwargs), device, dtype)

    case, mode = entry.build_case(mode), replace(mode, arguments=cast_tensors(mode.arguments, device, dtype))
    case.arguments = cast_tensors(case.arguments, device, dtype)
    # Stubs replace encoders, whose results would be in the pipeline's dtype.
    vars(case.pipe).update({key: cast_result(x) for key, x in vars(case.pipe).items() if isinstance(x, FunctionType)})
    try:
        cast_pipeline(case.pipe, device, dtype, casts_vae)
        stock = run_pipeline(case, mode.arguments)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        raise StockPipelineError(f"The stock pipeline raises {error!r:.120}.") from error
    if not stock.isfinite().all():
        raise StockPipelineError("The stock pipeline's output is not finite.")
    return case, mode, stock


@contextmanager
def draw_noise_in_fp32():
    """Make `torch.randn` return the same values in every dtype, apart from rounding."""
    randn = torch.randn

    def draw_noise(*args, dtype=None, **kwargs):
        return randn(*args, **kwargs).to(dtype=dtype)

    with mock.patch("torch.randn", draw_noise):
        yield
