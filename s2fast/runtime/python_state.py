"""Finds, reads and restores the Python variables that custom code can reach.

The search follows closures and containers, and those attributes and globals whose names occur in the code. It does not
follow a library's code, and so finds neither the private state of a logger or a queue, nor a module's parameters.
"""

import math
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, MutableMapping, Set
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property, partial
from io import IOBase
from itertools import islice
from operator import is_
from types import (
    BuiltinMethodType,
    CellType,
    CodeType,
    FunctionType,
    MemberDescriptorType,
    MethodType,
    MethodWrapperType,
    ModuleType,
)
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from s2fast.runtime.custom_code import CustomCode, is_custom, is_custom_package, unwrap_callable
from s2fast.utils.call_args import SCALAR_TYPES
from s2fast.utils.module_inspection import is_offloaded

ABSENT = object()  # the value of a variable that is not defined
MAX_SEARCHED_ITEM_COUNT = 1024  # of one container, which may be a long log
MAX_COPIED_NUMEL = 1 << 16  # a write to a larger tensor is detected by its version counter


@dataclass(eq=False, slots=True)
class Scope:
    """The variables of `owner`: a dict, a class, an object with slots, a cell, a tensor, an array or a container.

    In the last four cases there is one variable, whose key is None. That of a container is the tuple of its items, and
    that of a tensor or an array is a copy. `owner` may also be an iterator, whose state cannot be read.

    Attributes:
        label: The name of `owner` in messages.
        names: The keys that are variables, or None for all keys.
    """

    owner: Any
    label: str
    names: Set[str] | None = None

    def __hash__(self) -> int:
        return id(self.owner)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Scope) and self.owner is other.owner

    @property
    def is_iterator(self) -> bool:
        return self.names is None and isinstance(self.owner, Iterator)

    @property
    def is_large_tensor(self) -> bool:
        return isinstance(self.owner, Tensor) and self.owner.numel() > MAX_COPIED_NUMEL

    def read_values(self) -> dict[Any, object]:
        owner = self.owner
        if isinstance(owner, dict | type):
            entries = vars(owner) if isinstance(owner, type) else owner
            return dict(entries) if self.names is None else {key: entries[key] for key in entries.keys() & self.names}
        if self.names is not None:
            return {key: getattr(owner, key) for key in self.names & _find_slots(type(owner)) if hasattr(owner, key)}
        if isinstance(owner, CellType):
            with suppress(ValueError):  # the cell is empty
                return {None: owner.cell_contents}
            return {}
        if isinstance(owner, Tensor):
            return {None: owner.item() if owner.numel() == 1 else owner.detach().clone()}
        if isinstance(owner, np.ndarray):
            return {None: owner.copy()}
        return {} if self.is_iterator else {None: tuple(owner)}


class Variable(NamedTuple):
    scope: Scope
    key: Any

    @property
    def name(self) -> str:
        label, key = self.scope.label, self.key
        return f"{label}.{key}" if self.scope.names is not None else label

    def read_value(self) -> object:
        return self.scope.read_values().get(self.key, ABSENT)

    def write_value(self, value: Any) -> None:
        owner, key = self.scope.owner, self.key
        if isinstance(owner, CellType) or not (self.scope.names is None or isinstance(owner, dict)):
            name = key or "cell_contents"
            with suppress(AttributeError):  # it is absent already
                delattr(owner, name) if value is ABSENT else setattr(owner, name, value)
        elif isinstance(owner, Tensor):
            owner.detach().copy_(value) if isinstance(value, Tensor) else owner.detach().fill_(value)
        elif isinstance(owner, np.ndarray):
            owner[...] = value
        elif not isinstance(owner, dict):
            owner.clear()
            (owner.update if isinstance(owner, set) else owner.extend)(value)
        elif value is ABSENT:
            owner.pop(key, None)
        else:
            owner[key] = value


type Values = dict[Variable, object]


def find_scopes(model: nn.Module, code: Iterable[CustomCode]) -> list[Scope]:
    """Return the scopes that `code` can reach, when it runs in `model`."""
    return _ScopeSearch().find_scopes(model, code)


def write_values(values: Mapping[Variable, object]) -> None:
    for variable, value in values.items():
        variable.write_value(value)


@contextmanager
def track_writes(scopes: Iterable[Scope]) -> Iterator[Values]:
    """Yield a dict that on exit has the previous value of each variable that has changed.

    Large tensors are not copied in advance, because they may be gigabytes of weights. They get their final value.
    """
    scopes = list(scopes)
    versions = {x: x.owner._version for x in scopes if x.is_large_tensor and not x.owner.is_inference()}
    previous_values, copies = dict[Variable, object](), {x: x.read_values() for x in scopes if x not in versions}
    try:
        yield previous_values
    finally:
        for scope, version in versions.items():
            if scope.owner._version != version:
                previous_values[Variable(scope, None)] = scope.read_values()[None]
        for scope, copy in copies.items():
            values = scope.read_values()
            if values.keys() == copy.keys() and all(map(is_, values.values(), map(copy.get, values))):
                continue
            for key in {**copy, **values}:
                previous, value = copy.get(key, ABSENT), values.get(key, ABSENT)
                is_unchanged = is_equal_value if isinstance(scope.owner, Tensor | np.ndarray) else _is_unchanged
                if not is_unchanged(previous, value):
                    previous_values[Variable(scope, key)] = previous


def is_equal_value(first: object, second: object) -> bool:
    """Return whether two values are equal. Tensors and arrays are compared bitwise, and other objects by identity."""
    if first is second or type(first) is not type(second):
        return first is second
    if isinstance(first, Tensor) and isinstance(second, Tensor):
        if (first.shape, first.dtype, first.is_meta) != (second.shape, second.dtype, second.is_meta):
            return False
        if not _is_dense_tensor(first):
            return first.is_meta or torch.equal(first, second.to(first.device))
        return torch.equal(_get_bytes(first), _get_bytes(second).to(first.device))  # offloading moves buffers
    if isinstance(first, np.ndarray) and isinstance(second, np.ndarray):
        return first.tobytes() == second.tobytes()
    if isinstance(first, tuple | list) and isinstance(second, tuple | list):
        return len(first) == len(second) and all(map(is_equal_value, first, second))
    if isinstance(first, float) and isinstance(second, float) and math.isnan(first):
        return math.isnan(second)
    return isinstance(first, SCALAR_TYPES) and first == second


def _is_dense_tensor(x: Tensor) -> bool:
    is_dense = x.layout == torch.strided and not (x.is_meta or x.is_quantized or x.is_nested)
    return type(x) in (Tensor, nn.Parameter) and is_dense


def _get_bytes(x: Tensor) -> Tensor:
    return x.detach().clone(memory_format=torch.contiguous_format).view(-1).view(torch.uint8)


def _is_unchanged(previous: object, value: object) -> bool:
    if isinstance(previous, tuple) and isinstance(value, tuple):
        return len(previous) == len(value) and all(map(is_, previous, value))
    return previous is value or (isinstance(previous, SCALAR_TYPES) and is_equal_value(previous, value))


class _ScopeSearch:
    """One search. Each new name in `names` can make another attribute of an earlier scope reachable."""

    def __init__(self) -> None:
        self.names = {"__call__", "forward"}
        self.scopes: dict[int, Scope] = {}
        self.visited: dict[int, object] = {}  # by id; the references keep the ids unique
        self.pending: list[tuple[object, str]] = []  # with the name under which each was found

    def find_scopes(self, model: nn.Module, code: Iterable[CustomCode]) -> list[Scope]:
        values = [item.value for item in code]
        self.pending += ((x, "") for x in (*model.modules(), *values))
        # A library's code may call any method of a custom class.
        for cls in filter(is_custom, {base: None for x in values for base in type(x).__mro__}):
            self.pending += ((x, name) for name, x in vars(cls).items() if callable(x) and name != "__init__")
        searched_name_counts: dict[int, int] = {}  # by the id of a scope's owner
        while self.pending:
            while self.pending:
                value, label = self.pending.pop()
                if not isinstance(value, SCALAR_TYPES) and id(value) not in self.visited:
                    self.visited[id(value)] = value
                    self._visit_value(value, label)
            for owner_id, scope in self.scopes.items():
                if scope.names is not None and searched_name_counts.get(owner_id) != len(self.names):
                    searched_name_counts[owner_id] = len(self.names)
                    items = scope.read_values().items()
                    self.pending += (
                        (x, f"{scope.label}.{key}")
                        for key, x in items
                        if not isinstance(x, SCALAR_TYPES) and id(x) not in self.visited
                    )
        return list(self.scopes.values())

    def _visit_value(self, value: object, label: str) -> None:
        children: Iterable[object] = ()
        if isinstance(value, nn.Module):
            self._visit_object(value)
            return
        if isinstance(value, Tensor):
            if _is_dense_tensor(value) and 0 not in value.stride():  # an expanded tensor cannot be written to
                self._add_scope(value, label)
        elif isinstance(value, np.ndarray):
            if value.flags.writeable:
                self._add_scope(value, label)
        elif isinstance(value, Iterator) and not (isinstance(value, IOBase) or is_custom(value)):
            self._add_scope(value, label)
        elif isinstance(value, dict | list | deque | set | tuple | CellType):
            if not isinstance(value, tuple):
                self._add_scope(value, label)
            if isinstance(value, CellType):
                children = self.scopes[id(value)].read_values().values()
            else:
                children = islice(value.values() if isinstance(value, dict) else value, MAX_SEARCHED_ITEM_COUNT)
        elif isinstance(value, FunctionType):
            self._visit_function(value)
        elif isinstance(value, MethodType | MethodWrapperType | BuiltinMethodType):
            children = (value.__self__,)
        elif isinstance(value, partial):
            children = *value.args, *value.keywords.values()
        elif isinstance(value, property | cached_property):
            children = (value.fget if isinstance(value, property) else value.func,)
        elif isinstance(value, ModuleType):
            if is_custom_package(value.__name__):
                self._add_scope(vars(value), value.__name__, self.names)
        else:
            self._visit_object(value)
            if isinstance(value, MutableMapping):  # such as `WeakKeyDictionary`, which keeps its items in a dict
                children = getattr(value, "__dict__", {}).values()
        self.pending += ((x, label) for x in (*children, *unwrap_callable(value)[1:]))

    def _visit_function(self, function: FunctionType) -> None:
        if not is_custom(function):
            return
        code, label = function.__code__, function.__code__.co_qualname
        self.names.update(_iter_names(code))
        self._add_scope(function.__globals__, function.__globals__.get("__name__", ""), self.names)
        self._add_scope(vars(function), label, self.names)
        cells = zip(function.__closure__ or (), code.co_freevars, strict=True)
        self.pending += ((cell, f"{name} in {label}") for cell, name in cells)
        defaults = *(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()
        self.pending += ((x, f"a default argument of {label}") for x in defaults)

    def _visit_object(self, value: object) -> None:
        cls = value if isinstance(value, type) else type(value)
        has_class_state = is_custom(cls) or issubclass(cls, nn.Module) or cls.__module__.startswith("diffusers.")
        for base in cls.__mro__[:-1] if has_class_state and id(cls) not in self.scopes else ():
            self._add_scope(base, base.__name__, self.names)
        if value is not cls and isinstance(attributes := getattr(value, "__dict__", None), dict):
            self._add_scope(attributes, cls.__name__, self.names)
        if value is not cls and has_class_state and hasattr(cls, "__slots__"):
            self._add_scope(value, cls.__name__, self.names)
        if isinstance(value, nn.Module):
            self.pending += ((child, name) for name, child in value._modules.items())
            if value._buffers and not is_offloaded(value):  # offloading replaces the buffers in every pass
                self._add_scope(value._buffers, cls.__name__, self.names)

    def _add_scope(self, owner: object, label: str, names: Set[str] | None = None) -> None:
        if id(owner) not in self.scopes:
            self.scopes[id(owner)] = Scope(owner, label, names)


def _find_slots(cls: type) -> set[str]:
    return {name for base in cls.__mro__ for name, x in vars(base).items() if isinstance(x, MemberDescriptorType)}


def _iter_names(code: CodeType) -> Iterator[str]:
    """Yield the attribute and global names in `code`, and its string constants, which `getattr` may receive."""
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _iter_names(constant)
        elif isinstance(constant, str) and constant.isidentifier():
            yield constant
