"""Finds the blocks of a ComfyUI model, and what each returns when it is dropped.

`runtime.discovery` traces a separate pass through a tensor subclass. ComfyUI's models fill caches during a pass and
choose their kernels by tensor type, so this module only observes the passes that sampling runs anyway.
"""

from collections.abc import Hashable
from typing import Any, NamedTuple

from torch import Tensor, nn

from s2fast.errors import UnsupportedError
from s2fast.runtime.discovery.block_tracer import find_block_lists
from s2fast.utils.call_args import CallArgs, get_leaves, map_leaves

MIN_TRUNK_FRACTION = 1 / 3  # of the modules in all lists; a smaller list is a part of a block, or an adapter


def find_trunk_lists(model: nn.Module, model_name: str) -> tuple[str, ...]:
    """Return the paths of the lists that masks index, in execution order.

    That is the list with the most modules, or the `double*` and `single*` lists if it is one of them.
    """
    sizes = {path: len(list(model.get_submodule(path).modules())) for path in find_block_lists(model)}
    largest = max(sizes, key=sizes.__getitem__, default="")
    stream_lists = [path for prefix in ("double", "single") for path in sizes if path.startswith(prefix)]
    paths = stream_lists if largest in stream_lists else [largest]
    if (
        not sizes
        or sum(sizes[path] for path in paths) < MIN_TRUNK_FRACTION * sum(sizes.values())
        or any(isinstance(block, nn.Sequential | nn.ModuleList) for block in model.get_submodule(largest).children())
    ):
        raise UnsupportedError(
            f"model is {model_name}, which has no list of transformer blocks that S² could drop. U-Nets such as "
            "SD 1.5 and SDXL are not supported. Remove the S² node."
        )
    return tuple(paths)


class _StreamKey(NamedTuple):
    """Locates a tensor in a block's arguments. `item_index` is None unless the argument is a tuple or a list."""

    argument: int | str
    item_index: int | None


class PassthroughTable:
    """Matches each output of a block with the argument that it continues.

    The two have the same shape. Of several such arguments, it is the one in which the next block of that class receives
    the output, or for a block with one output, the first.
    """

    def __init__(self) -> None:
        # By block index and call signature: the output, with each tensor replaced by the arguments of its shape.
        self._candidates: dict[tuple[int, Hashable], Any] = {}
        # By call signature and output index: the argument in which the next block has received that output.
        self._links: dict[tuple[Hashable, int], _StreamKey] = {}

    def has_block(self, index: int, block: nn.Module, call_args: CallArgs) -> bool:
        return (index, _get_signature(block, call_args)) in self._candidates

    def add_block(self, index: int, block: nn.Module, call_args: CallArgs, output: object) -> None:
        streams = _get_streams(call_args)

        def find_candidates(leaf: object) -> dict[_StreamKey, None] | None:
            shape = leaf.shape if isinstance(leaf, Tensor) else None
            return None if leaf is None else _KeySet.fromkeys(key for key, x in streams.items() if x.shape == shape)

        self._candidates[index, _get_signature(block, call_args)] = map_leaves(find_candidates, output)

    def add_links(self, previous_output: object, block: nn.Module, call_args: CallArgs) -> None:
        """Record where `block` receives the output of the preceding block, which has the same class."""
        signature, streams = _get_signature(block, call_args), _get_streams(call_args)
        for output_index, leaf in enumerate(get_leaves(previous_output)):
            if key := next((key for key, x in streams.items() if x is leaf), None):
                self._links.setdefault((signature, output_index), key)

    def get_passthrough(self, index: int, block: nn.Module, call_args: CallArgs) -> Any:
        """Return the output of the block if it is dropped, or None if that is unknown."""
        signature, streams = _get_signature(block, call_args), _get_streams(call_args)
        structure = self._candidates.get((index, signature))
        candidate_sets = get_leaves(structure)
        links = [self._links.get((signature, i)) for i in range(len(candidate_sets))]
        outputs: list[Tensor | None] = []
        for candidates, link in zip(candidate_sets, links, strict=True):
            if candidates is None:
                outputs.append(None)
                continue
            keys = [link] if link in candidates else [key for key in candidates if key not in links]
            if not keys or (len(keys) > 1 and len(candidate_sets) > 1) or keys[0] not in streams:
                return None
            outputs.append(streams[keys[0]])
        return map_leaves(lambda _: outputs.pop(0), structure)


class _KeySet(dict[_StreamKey, None]):
    """An ordered set, which is a leaf for `map_leaves`."""


def _get_signature(block: nn.Module, call_args: CallArgs) -> Hashable:
    return type(block), len(call_args[0]), *call_args[1]


def _get_streams(call_args: CallArgs) -> dict[_StreamKey, Tensor]:
    arguments: dict[int | str, object] = dict((*enumerate(call_args[0]), *call_args[1].items()))
    return {
        _StreamKey(name, item_index): item
        for name, value in arguments.items()
        for item_index, item in (enumerate(value) if isinstance(value, tuple | list) else [(None, value)])
        if isinstance(item, Tensor)
    }
