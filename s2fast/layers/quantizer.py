"""The base class of `CpuQuantizer` and `GpuQuantizer`, and their common criteria for quantizing a layer."""

from weakref import WeakKeyDictionary

from torch import Tensor, nn


class Quantizer[Entry]:
    """Owns 8-bit copies of weights. It never modifies the model's weights.

    Attributes:
        copies: The entry of each layer, which is freed with that layer.
        dropped_count: The number of entries dropped so far. A CUDA graph that was captured at another count may read
            freed memory.
    """

    def __init__(self) -> None:
        self.copies: WeakKeyDictionary[nn.Module, Entry] = WeakKeyDictionary()
        self.dropped_count = 0

    def _drop_copy(self, layer: nn.Module) -> None:
        if layer in self.copies:
            self.dropped_count += 1
            del self.copies[layer]


def is_modulation(path: str) -> bool:
    """Return whether the layer at `path` in a block computes a modulation.

    Such a layer has one input row for each sample, so quantizing it would save no time and cost the most accuracy.
    """
    return "norm" in path or "_mod" in path


def has_quantizable_shape(weight: Tensor, min_width: int) -> bool:
    """Return whether both sizes of `weight` are at least `min_width`, and multiples of 16 for the 8-bit GEMMs."""
    return all(size >= min_width and size % 16 == 0 for size in weight.shape)
