"""Adaptive norms and gated residual sums, which run as the `add_norm` op."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor

from s2fast.blocks.types import UntypedModule
from s2fast.layers.gpu_quantized_linear import Activation, InputFormat, QuantizedTensor
from s2fast.ops.add_norm import ADD_NORM, ADD_NORM_INTO, NO_ROW
from s2fast.ops.quantize import ADD_NORM_QUANTIZE

type Segments = Tensor | Sequence[Tensor]  # a (B, T, D) sequence, as one tensor or as consecutive segments


def broadcast_batch(*tensors: Any) -> tuple[Any, ...]:
    """Return views of `tensors` with one batch size, and None for each None.

    Stock blocks accept one text or timestep for a whole batch, so fused blocks must too.
    """
    batch_sizes = [x.shape[0] for x in tensors if x is not None]
    if batch_sizes.count(batch_sizes[0]) == len(batch_sizes):
        return tensors
    batch_size = next(size for size in batch_sizes if size != 1)
    return tuple(None if x is None else x.expand(batch_size, *x.shape[1:]) for x in tensors)


@dataclass(frozen=True)
class Modulation:
    """The shift, scale and gate vectors of a block. A method's `shift`, `scale` and `gate` are indices of rows.

    If a method receives an `out_format`, its last result is a `QuantizedTensor` in that format.

    Attributes:
        rows: (B or 1, T or 1, row count, D). With `segment_lengths`, dim 1 has one entry for each segment instead.
        table: (row count, D), a learned offset that is added to `rows`.
        segment_lengths: The token count of each segment. The input may then be one tensor for each segment, and each
            result is still a single tensor.
    """

    rows: Tensor
    table: Tensor | None = None
    segment_lengths: Sequence[int] | None = None

    @classmethod
    def from_flat(cls, flat: Tensor, row_count: int, table: Tensor | None = None) -> Self:
        """flat: (B, row_count·D), or (B, 1 or T, row_count·D)."""
        return cls(flat.unflatten(-1, (1, row_count, -1) if flat.ndim == 2 else (row_count, -1)), table)

    def repeat_for_segments(self, segments: Sequence[Tensor]) -> "Modulation":
        """Return this per-sample modulation, for a sequence that is passed as `segments`."""
        return Modulation(self.rows.expand(-1, len(segments), -1, -1), self.table, [x.shape[1] for x in segments])

    def append_row(self, other: "Modulation", index: int) -> "Modulation":
        """Return this modulation with row `index` of `other` as its last row. Both must have a table."""
        assert self.table is not None and other.table is not None
        rows = torch.cat(broadcast_batch(self.rows, other.rows[:, :, index, None]), 2)
        return Modulation(rows, torch.cat([self.table, other.table[index, None]]))

    def apply_norm(
        self, x: Segments, norm: UntypedModule, shift: int, scale: int, out_format: InputFormat | None = None
    ) -> Activation:
        """Return norm(x)·(1 + scale) + shift."""
        return self.add_norm(x, None, norm, NO_ROW, shift, scale, out_format=out_format)[0]

    def add_residual(self, x: Segments, update: Tensor, gate: int, update_norm: UntypedModule = None) -> Tensor:
        """Return x + gate·update_norm(update)."""
        return self.add_norm(x, update, None, gate, update_norm=update_norm)[0]

    def add_for_projection(
        self, x: Tensor, update: Tensor, gate: int, out_format: InputFormat | None
    ) -> tuple[Tensor, Activation]:
        """Return x + gate·update, and the same sum as the input of a layer that takes `out_format`."""
        results = self.add_norm(x, update, None, gate, out_format=out_format)
        return results[0], results[-1]

    def add_norm(
        self,
        x: Segments,
        update: Tensor | None,
        norm: UntypedModule,
        gate: int = NO_ROW,
        shift: int = NO_ROW,
        scale: int = NO_ROW,
        update_norm: UntypedModule = None,
        out_format: InputFormat | None = None,
    ) -> list[Any]:
        """Return [total, norm(total)·(1 + scale) + shift], where total = x + gate·update_norm(update).

        The first entry is omitted if `update` is None, and the second if `norm` is None. `update_norm` is an RMS norm
        or None. An index of `NO_ROW` omits its term.
        """
        weight, bias, eps = (None, None, None) if norm is None else (norm.weight, getattr(norm, "bias", None), norm.eps)
        is_rms = type(norm).__name__ == "RMSNorm"
        update_weight, update_eps = (None, 0.0) if update_norm is None else (update_norm.weight, update_norm.eps)
        op_arguments = self.table, weight, bias, gate, shift, scale, eps, is_rms, update_weight, update_eps
        if out_format is not None:
            return self._add_norm_quantize(x, update, out_format, op_arguments)
        if (lengths := self.segment_lengths) is None:
            return ADD_NORM(*broadcast_batch(x, update, self.rows), *op_arguments)
        segments = x.split_with_sizes(lengths, 1) if isinstance(x, Tensor) else x
        *segments, update, rows = broadcast_batch(*segments, update, self.rows)
        shape = len(rows), sum(lengths), segments[0].shape[2]
        results = [segments[0].new_empty(shape) for operand in (update, norm) if operand is not None]
        sequences = results[0], results[1] if len(results) == 2 else None, update
        splits = ([None] * len(lengths) if full is None else full.split_with_sizes(lengths, 1) for full in sequences)
        for index, (out, normed_out, update_segment) in enumerate(zip(*splits, strict=True)):
            ADD_NORM_INTO(out, normed_out, segments[index], update_segment, rows[:, index, None], *op_arguments)
        return results

    def _add_norm_quantize(
        self, x: Segments, update: Tensor | None, out_format: InputFormat, op_arguments: tuple[object, ...]
    ) -> list[Activation]:
        lengths = self.segment_lengths
        segments = x if not isinstance(x, Tensor) else [x] if lengths is None else x.split_with_sizes(lengths, 1)
        *segments, update, rows = broadcast_batch(*segments, update, self.rows)
        shape = len(rows), sum(segment.shape[1] for segment in segments), segments[0].shape[2]
        out = QuantizedTensor.allocate_like(shape, segments[0], out_format)
        total = None if update is None else segments[0].new_empty(shape)
        if lengths is None:
            ADD_NORM_QUANTIZE(out.values, out.scales, out.norms, total, segments[0], update, rows, *op_arguments)
        start = 0
        for index, length in enumerate(lengths or ()):
            total_segment, update_segment = (
                None if full is None else full.narrow(1, start, length) for full in (total, update)
            )
            inputs = segments[index], update_segment, rows[:, index, None]
            ADD_NORM_QUANTIZE(*out.get_outputs(start, start + length), total_segment, *inputs, *op_arguments)
            start += length
        return [out] if total is None else [total, out]
