"""Linear layers in int8 on a CPU, with oneDNN's GEMM or the C++ kernel `linear_int8`.

There is one scale for each weight row and one for each token, so a sample's result does not depend on its batch.
Each sample's `OUTLIER_COUNT` largest input channels stay in fp32 (see `s2fast.ops.int8`). A GPU has no such channels.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from s2fast.layers.linear import matches_weight
from s2fast.ops.int8 import FROM_INT8, LINEAR_INT8, PEAKS, TO_INT8, ZERO_POINT, pack_weight
from s2fast.ops.op import Op
from s2fast.ops.quantize import MIN_SCALE

OUTLIER_COUNT = 16  # input channels that stay in fp32
MAX_SUMS_PER_CHUNK = 1 << 22  # of oneDNN's fp32 result, so that the allocator reuses the buffer and the cache holds it


class QuantizedSample(NamedTuple):
    """One sample's outlier channels, and the results of `to_int8` for them."""

    outlier_channels: Tensor
    values: Tensor
    scales: Tensor
    outliers: Tensor


class CpuQuantizedWeight(ABC):
    """An int8 copy of one (N, K) weight. It holds no reference to that weight. Each subclass uses another GEMM.

    Attributes:
        ops: The ops that need a C++ kernel for this class to be fast.
        max_value: The largest magnitude of a quantized weight.
    """

    ops: tuple[Op, ...]
    max_value = 127

    def __init__(self, weight: Tensor) -> None:
        self.scales = (weight.abs().amax(1).float() / self.max_value).clamp(min=MIN_SCALE)
        values = (weight / self.scales[:, None]).round_()
        # This cancels the input's zero point. If oneDNN got the zero point, it would sum the rows in every call.
        self.offsets = -ZERO_POINT * values.sum(1) * self.scales
        self.packed = self._pack_values(values.to(torch.int8).contiguous())

    def quantize_input(self, x: Tensor, gelu: bool) -> list[QuantizedSample]:
        """Return each sample of `x` (B, T, K), or with `gelu` its GELU, in int8. Any copy can multiply the result."""
        outlier_channels = [PEAKS(sample).topk(OUTLIER_COUNT, sorted=False).indices for sample in x]
        return [
            QuantizedSample(channels, *TO_INT8(sample, channels, gelu))
            for sample, channels in zip(x, outlier_channels, strict=True)
        ]

    def multiply_samples(
        self, samples: list[QuantizedSample], weight: Tensor, bias: Tensor | None, out: Tensor | None
    ) -> Tensor:
        """Return the layer's (B, T, N) result. The outlier channels are multiplied by the unquantized `weight`.

        Each sample of `out` must be contiguous.
        """
        if out is None:
            out = weight.new_empty(len(samples), len(samples[0].values), len(weight))
        for sample, sample_out in zip(samples, out, strict=True):
            # Padded, because rows whose stride is a power of two would evict each other from the cache.
            buffer = torch.empty(OUTLIER_COUNT, len(weight) + 16, dtype=torch.float32, device="cpu")[:, :-16]
            self._run_gemm(sample_out, sample, buffer.copy_(weight.T[sample.outlier_channels]), bias)
        return out

    @abstractmethod
    def _pack_values(self, values: Tensor) -> Tensor:
        """Return the int8 `values` (N, K) in the layout that `_run_gemm` reads."""

    @abstractmethod
    def _run_gemm(self, out: Tensor, sample: QuantizedSample, outlier_weights: Tensor, bias: Tensor | None) -> None:
        """Write one sample's result to `out` (T, N). outlier_weights: fp32 (OUTLIER_COUNT, N)."""


class OneDnnInt8Weight(CpuQuantizedWeight):
    """Uses oneDNN's GEMM, and dequantizes its sums in a second pass."""

    ops = (PEAKS, TO_INT8, FROM_INT8)

    def _pack_values(self, values: Tensor) -> Tensor:
        return torch.ops.onednn.qlinear_prepack(values, None)

    def _run_gemm(self, out: Tensor, sample: QuantizedSample, outlier_weights: Tensor, bias: Tensor | None) -> None:
        chunk_count, zero_points = (
            -(-out.numel() // MAX_SUMS_PER_CHUNK),
            torch.zeros_like(self.scales, dtype=torch.int64),
        )
        chunks = (x.chunk(chunk_count) for x in (out, sample.values, sample.scales, sample.outliers))
        for out_chunk, values, scales, outliers in zip(*chunks, strict=True):
            sums = torch.ops.onednn.qlinear_pointwise(
                values, 1.0, 0, self.packed, self.scales, zero_points, self.offsets, 1.0, 0,
                torch.float32,  # with any other output dtype, oneDNN may select its slow reference kernel
                "none", [], "",
            )  # fmt: skip
            FROM_INT8(out_chunk, sums, scales, outliers, outlier_weights, bias)


class ReducedRangeInt8Weight(OneDnnInt8Weight):
    """Has 7-bit values. Without VNNI, pairs of products are summed in 16 bits, which 8-bit values would overflow."""

    max_value = 63


class VnniInt8Weight(CpuQuantizedWeight):
    """Uses the AVX-512 VNNI kernel `linear_int8`, which needs no second pass over its sums."""

    ops = (PEAKS, TO_INT8, LINEAR_INT8)

    def _pack_values(self, values: Tensor) -> Tensor:
        return pack_weight(values)

    def _run_gemm(self, out: Tensor, sample: QuantizedSample, outlier_weights: Tensor, bias: Tensor | None) -> None:
        _, values, scales, outliers = sample
        LINEAR_INT8(out, values, self.packed, self.scales, self.offsets, scales, outliers, outlier_weights, bias)


@dataclass(frozen=True)
class CpuQuantizedLinear:
    """Replaces the linear layer `layer`, using the int8 `copy` of its weight."""

    layer: Any
    copy: CpuQuantizedWeight

    def __call__(self, input: Tensor) -> Tensor:
        weight = self.layer.weight
        # Mismatched input must get PyTorch's error, and a matrix with one row for each sample would not run faster.
        if not matches_weight(input, weight, weight.dtype) or input.ndim < 3 or not input.numel():
            return self.layer.forward(input)
        return self.compute_output(self.copy.quantize_input(input.flatten(1, -2), False)).view(*input.shape[:-1], -1)

    def compute_output(self, samples: list[QuantizedSample], out: Tensor | None = None) -> Tensor:
        """Return the layer's (B, T, N) result for `samples`, which are from `quantize_input`."""
        parameters = self.layer._parameters
        return self.copy.multiply_samples(samples, parameters["weight"], parameters["bias"], out)
