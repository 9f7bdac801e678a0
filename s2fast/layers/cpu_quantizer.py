"""Selects the layers that run as a `CpuQuantizedLinear`, and keeps their int8 copies equal to the weights."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from s2fast.layers import quantization_formats
from s2fast.layers.cpu_quantized_linear import CpuQuantizedLinear, CpuQuantizedWeight
from s2fast.layers.linear import is_unwrapped_layer
from s2fast.layers.quantizer import Quantizer, has_quantizable_shape, is_modulation
from s2fast.utils.module_inspection import iter_uncompiled_modules


class ChecksummedCopy(NamedTuple):
    copy: CpuQuantizedWeight
    checksum: Tensor  # of the weight from which `copy` was made


class CpuQuantizer(Quantizer[ChecksummedCopy]):
    """Makes a new copy of a layer's weight whenever the weight's checksum changes."""

    def build_layers(
        self,
        model: nn.Module,
        blocks: Sequence[nn.Module],
        dtype: torch.dtype,
        copy_class: type[CpuQuantizedWeight] | None,
    ) -> dict[nn.Module, CpuQuantizedLinear]:
        """Return the replacements for the linear layers of `blocks`, and free the other copies of `model`.

        If `copy_class` is None, there are no replacements, and all copies of `model` are freed.
        """
        layers = [] if copy_class is None else [layer for block in blocks for layer in _select_layers(block, dtype)]
        if self.copies:
            for module in set(model.modules()).difference(layers):
                self._drop_copy(module)
        if copy_class is None:
            return {}
        # An edit through `.data`, as in fusing a LoRA, changes neither a weight's address nor its version counter.
        checksums = {layer: _compute_checksum(layer.weight) for layer in layers}
        for layer in self._find_stale_layers(checksums, copy_class):
            self._drop_copy(layer)
            with torch.inference_mode(False), torch.no_grad():
                self.copies[layer] = ChecksummedCopy(copy_class(layer.weight.detach()), checksums[layer])
        return {layer: CpuQuantizedLinear(layer, self.copies[layer].copy) for layer in layers}

    def _find_stale_layers(
        self, checksums: dict[nn.Linear, Tensor], copy_class: type[CpuQuantizedWeight]
    ) -> list[nn.Linear]:
        """Return the layers that have no `copy_class` copy with their current checksum, using one host sync."""
        old_checksums = {}
        for layer, new in checksums.items():
            copy, old = self.copies.get(layer, (None, new))
            if type(copy) is copy_class and (old.shape, old.device) == (new.shape, new.device):
                old_checksums[layer] = old
        if not old_checksums:
            return list(checksums)
        is_equal = (torch.cat([*old_checksums.values()]) == torch.cat([checksums[x] for x in old_checksums])).cpu()
        chunks = is_equal.split([len(checksum) for checksum in old_checksums.values()])
        current_layers = {layer for layer, chunk in zip(old_checksums, chunks, strict=True) if chunk.all()}
        return [layer for layer in checksums if layer not in current_layers]


def _select_layers(block: nn.Module, dtype: torch.dtype) -> list[nn.Linear]:
    modulations = {module for path, module in block.named_modules() if is_modulation(path)}
    layers = [x for x in iter_uncompiled_modules(block) if isinstance(x, nn.Linear) and x not in modulations]
    min_width = quantization_formats.MIN_WIDTH
    return [x for x in layers if is_unwrapped_layer(x, dtype) and has_quantizable_shape(x.weight, min_width)]


def _compute_checksum(weight: Tensor) -> Tensor:
    """Return int16 sums over the rows and columns of `weight`.

    A row's sum of bit patterns detects an edit of a single bit. The column sums detect a permutation or a sign change.
    """
    row_sums = weight.detach().contiguous().view(torch.int16).sum(1, dtype=torch.int16)
    return torch.cat([row_sums, weight.detach().sum(0).view(torch.int16)])
