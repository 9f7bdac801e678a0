"""Temporarily gives a model the hooks, adapters and attributes that a `ModelSnapshot` has recorded."""

from collections.abc import Callable
from copy import copy
from functools import partial
from typing import Any

from torch import nn

from s2fast.runtime.snapshot import ModelSnapshot
from s2fast.utils.dict_watcher import get_class_dict
from s2fast.utils.patching import Patch, get_unpatched_attributes

# The options of each hook, which a snapshot omits because they change only together with the hooks.
HOOK_OPTION_NAMES = ("_forward_hooks_with_kwargs", "_forward_pre_hooks_with_kwargs")

type Container = dict[Any, Any] | list[Any] | set[Any]
type RecordedContainers = list[tuple[Container, Container]]  # each container with a copy of its contents


def record_hook_options(snapshot: ModelSnapshot) -> RecordedContainers:
    """Return the argument `hook_options` of `restore_snapshot`. The snapshot must be current."""

    def copy_options() -> RecordedContainers:
        modules = (x for x in (snapshot.model_reference(), *snapshot.owners) if isinstance(x, nn.Module))
        return [(options, copy(options)) for x in modules for name in HOOK_OPTION_NAMES if (options := vars(x)[name])]

    return snapshot.memoize("hook options", copy_options)


def restore_snapshot(snapshot: ModelSnapshot, hook_options: RecordedContainers) -> Patch:
    """Return a patch under which the model is as in `snapshot`, apart from its parameters, buffers and classes."""
    undo_functions: list[Callable[[], None]] = []

    def apply_patch() -> None:
        if snapshot.is_current():
            return
        owners = snapshot.model_reference(), *snapshot.owners
        for owner, recorded in zip(owners, snapshot.attribute_copies, strict=True):
            current = get_unpatched_attributes(owner)
            common_names = current.keys() & recorded.keys()
            names = (current.keys() ^ recorded.keys()) | {x for x in common_names if current[x] is not recorded[x]}
            if names:
                undo_functions.append(partial(_copy_items, vars(owner), current, names))
                _copy_items(vars(owner), recorded, names)
        class_dict_ids = {id(get_class_dict(base)) for cls in set(map(type, owners)) for base in cls.__mro__}
        for container, contents in (*_list_containers(snapshot), *hook_options):
            if id(container) not in class_dict_ids and _get_item_ids(container) != _get_item_ids(contents):
                undo_functions.append(partial(_replace_contents, container, copy(container)))
                _replace_contents(container, contents)

    def undo_patch() -> None:
        for undo in reversed(undo_functions):
            undo()

    return Patch(apply_patch, undo_patch)


def _list_containers(snapshot: ModelSnapshot) -> RecordedContainers:
    empty_containers = (x for x in (*snapshot.empty_containers, *snapshot.empty_hook_dicts) if x)
    return [
        *zip(snapshot.watched_dicts, snapshot.watched_copies, strict=True),
        *zip(snapshot.polled_containers, snapshot.polled_copies, strict=True),
        *((x, {}) for x in empty_containers),
    ]


def _get_item_ids(container: Container) -> list[int]:
    return list(map(id, (*container, *container.values()) if isinstance(container, dict) else container))


def _copy_items(target: dict[Any, Any], source: dict[Any, Any], keys: set[Any]) -> None:
    """Give each of `keys` the value that it has in `source`, or remove it from `target` if it has none."""
    for key in keys - source.keys():
        target.pop(key, None)
    target.update({key: value for key, value in source.items() if key in keys})


def _replace_contents(container: Container, contents: Any) -> None:
    if isinstance(container, list):
        container[:] = contents
    elif type(container) is dict:  # possibly a module's globals, which other threads must never find empty
        _copy_items(container, contents, container.keys() | contents.keys())
    else:
        container.clear()
        container.update(contents)
