"""Detects in constant time whether any of a set of dictionaries has been written to.

Dynamo installs a CPython dictionary watcher, which gives a watched dictionary the next value of one global counter at
each write. Writing to a probe dictionary therefore reads that counter.
"""

import gc
import sysconfig
from collections import OrderedDict
from collections.abc import Iterable
from functools import cache
from typing import Any

import torch
from torch import nn

from s2fast.utils.private_apis import get_missing_api_reason


class DictWatcher:
    """Counts the writes to all watched dictionaries in the process. The caller serializes calls of its methods.

    `update` on an empty `dict` and `OrderedDict.move_to_end` are not counted. The count may also grow without a
    write, so only an unchanged count is conclusive.
    """

    def __init__(self) -> None:
        self.get_version = torch._C._dynamo.guards.dict_version
        self.probe: dict[str, object] = {"value": None}
        self.ignored_write_count = 0
        self.add_dicts([self.probe])

    def add_dicts(self, dictionaries: Iterable[dict[Any, Any]]) -> None:
        for dictionary in dictionaries:
            self.get_version(dictionary)

    def get_write_count(self) -> int:
        """Return the number of writes, other than those made through `set_item` and `delete_item`."""
        self.set_item(self.probe, "value", object())
        return self.get_version(self.probe) - self.ignored_write_count

    def set_item(self, dictionary: dict[str, Any], key: str, value: object) -> None:
        """Set `dictionary[key]` without changing the count. Subtracting an uncounted write would hide another."""
        if key not in dictionary or dictionary[key] is not value:
            self.get_version(dictionary)
            dictionary[key] = value
            self.ignored_write_count += 1

    def delete_item(self, dictionary: dict[str, Any], key: str) -> None:
        self.get_version(dictionary)
        del dictionary[key]
        self.ignored_write_count += 1


def get_class_dict(cls: type) -> dict[str, Any]:
    """Return the dictionary behind the read-only `vars(cls)`. It must only be read."""
    return gc.get_referents(vars(cls))[0]


@cache
def get_dict_watcher() -> DictWatcher | None:
    """Return the process's watcher, or None if it does not count correctly on these releases of Python and PyTorch."""
    # Without the GIL, a write is counted before other threads can see it, and PyTorch 2.11 does not lock its table.
    if get_missing_api_reason("dict versions") or sysconfig.get_config_var("Py_GIL_DISABLED"):
        return None
    watcher, module, ordered = DictWatcher(), nn.Module(), OrderedDict(first=0)
    attributes, cls = vars(module), type("Probe", (), {"name": 0})
    watcher.add_dicts([attributes, ordered, get_class_dict(cls)])
    for write, is_counted in (
        (lambda: setattr(module, "name", 1), True),
        (lambda: setattr(module, "name", 2), True),
        (lambda: delattr(module, "name"), True),
        (lambda: setattr(cls, "name", 1), True),
        (ordered.popitem, True),
        (lambda: ordered.update({"second": 0}), True),
        (ordered.clear, True),
        (lambda: watcher.set_item(attributes, "name", 1), False),
        (lambda: watcher.set_item(attributes, "name", 2), False),
        (lambda: watcher.delete_item(attributes, "name"), False),
    ):
        count = watcher.get_write_count()
        write()
        if watcher.get_write_count() - count != is_counted:
            return None
    return watcher
