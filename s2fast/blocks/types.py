"""Type aliases for blocks and their forward overrides."""

from collections.abc import Callable, Hashable, Mapping
from typing import Any

from torch import nn

from s2fast.layers.cpu_quantized_linear import CpuQuantizedLinear
from s2fast.layers.gpu_quantized_linear import GpuQuantizedLinear

# An `nn.Module` whose attributes are read by name. mypy types every attribute of `nn.Module` as `Tensor | Module`.
type UntypedModule = Any
type Forward = Callable[..., Any]  # has the signature of the forward that it overrides
type ForwardOverrides = dict[nn.Module, Forward]
type BlockArguments = dict[str, Any]  # by parameter name of the block's forward
type QuantizedLayers = Mapping[nn.Module, CpuQuantizedLinear | GpuQuantizedLinear]
type SelfCheckResults = dict[Hashable, str | None]  # for each cache key, the failure message, or None if it passed
