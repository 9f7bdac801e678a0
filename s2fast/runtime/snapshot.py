"""Detects any change to a model's structure, code or tensor layout, so that what is derived from it can be reused.

Fusing blocks and describing a model for CUDA graphs take Python work for every module. A snapshot instead keeps a
shallow copy of every attribute dictionary, and compares them in a few calls that loop in C, or not at all if none has
been written to. Tensor contents are not compared, so nothing that is derived from them may be memoized.

A snapshot covers the modules' classes, attributes, hooks and attention processors; the device, dtype, shape and strides
of every tensor, and with CUDA graphs its address; the methods of the classes; the globals of the library modules that
define them; and every function that a forward pass can call. It is checked wherever user code may have run: between
pipeline calls, after a callback, and between the transformer calls of a subclass, a modular pipeline, a guider or a
`Denoiser`.
"""

import gc
import sys
import weakref
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterable
from contextlib import suppress
from dataclasses import is_dataclass
from functools import partial
from itertools import chain, compress
from operator import attrgetter, is_, is_not
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as torch_module
from torch.overrides import TorchFunctionMode

from s2fast.utils.call_args import SCALAR_TYPES
from s2fast.utils.dict_watcher import get_class_dict
from s2fast.utils.library_code import TRUSTED_MODULE_PREFIXES
from s2fast.utils.module_inspection import merge_code_dependencies
from s2fast.utils.patching import enter_function_mode, get_patched_ids, get_unpatched_attributes, watch_dicts
from s2fast.utils.private_apis import get_missing_api_reason

TENSOR_DICT_NAMES = frozenset(("_parameters", "_buffers"))
# Containers of `nn.Module` whose contents do not affect a forward pass, such as the state_dict hooks.
IGNORED_NAMES = frozenset(vars(nn.Module())) - TENSOR_DICT_NAMES - {"_modules", "_forward_hooks", "_forward_pre_hooks"}
# Attributes that hold an object whose attributes affect a forward pass.
OBJECT_NAMES = frozenset(("processor", "_diffusers_hook"))
GET_ATTRIBUTES = attrgetter("__dict__")  # faster than `vars`
OLDEST_GC_GENERATION = 2

_LIVE_CACHES: set[weakref.ref["SnapshotCache"]] = set()


class ModelSnapshot:
    """The state of a model at one time, and the values that were derived from that state.

    It references the submodules, but neither the model nor its parameters and buffers, which offloading replaces. A
    removed submodule, such as an unloaded LoRA, stays alive until the next transformer call or `gc.collect()`.
    """

    def __init__(self, model: nn.Module) -> None:
        self.model_reference = weakref.ref(model)
        self.memoized: dict[Hashable, tuple[Hashable, Any]] = {}
        self.owners: list[Any] = []  # submodules, processors and other objects whose `vars` are compared
        self.owner_indices: dict[int, int] = {}  # by id, into [model, *owners]
        self.attribute_copies: list[dict[str, Any]] = []
        self.watched_dicts: list[dict[Any, Any]] = []
        self.watched_copies: list[dict[Any, Any]] = []
        self.polled_containers: list[Any] = []  # which the dictionary watcher does not cover
        self.polled_copies: list[Any] = []
        self.empty_containers: list[Any] = []
        self.empty_hook_dicts: list[OrderedDict[Any, Any]] = []  # watched, unlike other empty containers
        self.tensor_dicts: list[dict[str, Any]] = []
        self.attribute_tensors: list[Tensor] = []
        self.visited_ids: set[int] = set()
        self.wrapper_types: set[type] = set()
        self._add_owner(model)
        self.owner_types, self.attribute_dicts = list(map(type, self.owners)), list(map(vars, self.owners))
        self._add_code(set(self.owner_types))
        modules = [owner for owner in self.owners if isinstance(owner, nn.Module)]
        # These are polled: some are globals of a user's script, and watching those would count a write at every step.
        self.code_dependencies = merge_code_dependencies(modules)
        watch_dicts([*map(vars, modules), *self.watched_dicts, *self.tensor_dicts, *self.empty_hook_dicts])
        self.write_count: int | None = None  # another thread may have written between the copies and the watch
        del self.owners[0]
        self.visited_ids.clear()
        self.keys = self._get_keys()
        self.tensor_layouts = _TensorLayouts(self._get_tensors())

    def is_current(self) -> bool:
        """Return whether the model is in the recorded state. s2fast's temporary patches do not count."""
        owners = self.model_reference(), *self.owners
        return (
            list(map(type, owners)) == self.owner_types
            and all(map(is_, map(GET_ATTRIBUTES, owners), self.attribute_dicts))
            and not any(self.empty_containers)
            and _are_equal(self.polled_copies, self.polled_containers)
            and self._are_watched_dicts_current(owners)
            and self.code_dependencies.is_current()
            and self.tensor_layouts.matches(self._get_tensors())
        )

    def track_addresses(self) -> None:
        """From now on, count a tensor's new address as a change. Only CUDA graphs depend on addresses."""
        if self.tensor_layouts.addresses is None:
            self.tensor_layouts.record_addresses(self._get_tensors())

    def _are_watched_dicts_current(self, owners: tuple[Any, ...]) -> bool:
        if (write_count := watch_dicts()) is not None and write_count == self.write_count:
            return True
        attributes: list[Any] = list(self.attribute_dicts)
        for owner_id in get_patched_ids() & self.owner_indices.keys():
            index = self.owner_indices[owner_id]
            attributes[index] = get_unpatched_attributes(owners[index])
        if not _are_equal([self.attribute_copies, self.watched_copies], [attributes, self.watched_dicts]):
            return False
        if any(self.empty_hook_dicts) or self._get_keys() != self.keys:
            return False
        # An equal container may have replaced a recorded one, and later writes to it would not be seen.
        values = chain.from_iterable(map(dict.values, (*attributes, *self.watched_dicts)))
        copies = chain.from_iterable(map(dict.values, (*self.attribute_copies, *self.watched_copies)))
        if not all(isinstance(value, SCALAR_TYPES) for value in _get_replaced_values(values, copies)):
            return False
        self.write_count = write_count
        return True

    def _get_keys(self) -> list[Any]:
        return list(chain.from_iterable((*self.watched_dicts, *self.tensor_dicts)))

    def memoize[T](self, key: Hashable, compute: Callable[[], T], version: Hashable = None) -> T:
        """Return `compute()`, or the last result for `key` at this `version`. No result may reference the model."""
        if key in self.memoized and self.memoized[key][0] == version:
            return self.memoized[key][1]
        if version is not None:  # results of other versions can reference discarded 8-bit copies
            self.memoized = {name: entry for name, entry in self.memoized.items() if entry[0] in (None, version)}
        value = compute()
        if self.is_current():  # otherwise `value` describes another state than the recorded one
            self.memoized[key] = version, value
        return value

    def _get_tensors(self) -> list[Any]:
        """Return the tensors, followed by the attribute values of those that are wrappers."""
        tensors = values = [*chain.from_iterable(map(dict.values, self.tensor_dicts)), *self.attribute_tensors]
        while self.wrapper_types and values:
            wrappers = compress(values, map(self.wrapper_types.__contains__, map(type, values)))
            values = list(chain.from_iterable(map(dict.values, map(GET_ATTRIBUTES, wrappers))))
            tensors = tensors + values
        return tensors

    def _add_owner(self, owner: Any) -> None:
        if id(owner) in self.owner_indices:
            return
        self.owner_indices[id(owner)] = len(self.owners)
        self.owners.append(owner)
        self.attribute_copies.append(attributes := get_unpatched_attributes(owner))
        if not isinstance(owner, nn.Module):
            self._add_polled_container(vars(owner), attributes)
        for name, value in attributes.items():
            if name in IGNORED_NAMES or isinstance(value, SCALAR_TYPES):
                continue
            if name in TENSOR_DICT_NAMES and isinstance(value, dict) and value:
                self.tensor_dicts.append(value)
                for tensor in value.values():
                    self._add_wrapper(tensor)
            elif name in OBJECT_NAMES and hasattr(value, "__dict__"):
                self._add_owner(value)
            else:
                self._add_value(value)

    def _add_value(self, value: Any) -> None:
        if isinstance(value, dict | list | set | tuple):
            self._add_container(value)
        elif isinstance(value, nn.Module) or _is_dataclass_instance(value):
            self._add_owner(value)
        elif isinstance(value, Tensor):
            self.attribute_tensors.append(value)
            self._add_wrapper(value)

    def _add_wrapper(self, tensor: Tensor | None) -> None:
        """If `tensor` is a wrapper, add its type and settings, without a reference to it or to its inner tensors."""
        if _is_wrapper_tensor(tensor):
            self.wrapper_types.add(type(tensor))
            for value in vars(tensor).values():
                (self._add_wrapper if isinstance(value, Tensor) else self._add_value)(value)

    def _add_container(self, container: Any) -> None:
        if not container:
            (self.empty_hook_dicts if type(container) is OrderedDict else self.empty_containers).append(container)
            return
        if id(container) in self.visited_ids:
            return
        self.visited_ids.add(id(container))
        if type(container) is dict:
            self._add_watched_dict(container)
        elif isinstance(container, dict):
            self._add_polled_container(container, OrderedDict(container))
        elif not isinstance(container, tuple):
            self._add_polled_container(container, list(container) if isinstance(container, list) else set(container))
        for item in container.values() if isinstance(container, dict) else container:
            self._add_value(item)

    def _add_watched_dict(self, dictionary: dict[Any, Any]) -> None:
        self.watched_dicts.append(dictionary)
        self.watched_copies.append(dict(dictionary))

    def _add_polled_container(self, container: Any, copy: Any) -> None:
        self.polled_containers.append(container)
        self.polled_copies.append(copy)

    def _add_code(self, owner_types: Iterable[type]) -> None:
        """Add the classes, the globals of the libraries that define them, and the process-wide hooks and backends."""
        classes = {base for owner_type in owner_types for base in owner_type.__mro__}
        if (dispatch := sys.modules.get("diffusers.models.attention_dispatch")) is not None:
            registry = getattr(dispatch, "_AttentionBackendRegistry", object)
            classes.add(registry)
            self._add_value(getattr(registry, "_backends", None))
        # The globals of a user's script change at every step.
        names = {
            cls.__module__ for cls in classes if cls.__module__.startswith(TRUSTED_MODULE_PREFIXES)
        } & sys.modules.keys()
        for name in names:
            self._add_watched_dict(vars(sys.modules[name]))
        for cls in classes - {object}:
            self._add_watched_dict(get_class_dict(cls))
        self._add_value(torch_module._global_forward_hooks)
        self._add_value(torch_module._global_forward_pre_hooks)


class _TensorLayouts:
    """The type, device, dtype, shape and strides of each of a list of tensors, and on request its address.

    The list may contain other values, such as the settings of a wrapper, which are compared with `==`.
    """

    def __init__(self, tensors: list[Any]) -> None:
        self.types, self.has_storage = list(map(type, tensors)), list(map(_has_storage, tensors))
        self.is_setting = [not isinstance(value, Tensor | None) for value in tensors]
        self.settings = list(compress(tensors, self.is_setting))
        self.layouts = self._read_property(_get_layout, tensors)
        self.addresses: list[int] | None = None
        self.guard: Any = None

    def record_addresses(self, tensors: list[Any]) -> None:
        self.addresses = self._read_property(Tensor.data_ptr, tensors) or []

    def matches(self, tensors: list[Any]) -> bool:
        if list(map(type, tensors)) != self.types:
            return False
        if self.settings and not _are_equal(self.settings, list(compress(tensors, self.is_setting))):
            return False
        if self.addresses is not None and self._read_property(Tensor.data_ptr, tensors) != self.addresses:
            return False
        # Dynamo's guard compares the layouts in C++. It also rejects tied weights, and a change of autocast or
        # inference mode, so only its acceptance is conclusive.
        if self.guard is not None and self.guard.check(*compress(tensors, self.has_storage)):
            return True
        if self.layouts is None or self._read_property(_get_layout, tensors) != self.layouts:
            return False
        if not get_missing_api_reason("tensor guards"):
            self.guard = torch._C._dynamo.guards.TensorGuards(
                *compress(tensors, self.has_storage), dynamic_dims_sizes=None, dynamic_dims_strides=None
            )
        return True

    def _read_property[T](self, get_property: Callable[[Tensor], T], tensors: list[Any]) -> list[T] | None:
        """Return the property of each tensor that has storage, or None if a tensor type does not support it."""
        with suppress(RuntimeError), torch._C.DisableTorchFunction():
            return list(map(get_property, compress(tensors, self.has_storage)))
        return None


class SnapshotCache:
    """The latest snapshot of each model. An entry is removed when its model is freed.

    A submodule can reference the model, as hooks do, and an entry would then keep the model alive. Only the garbage
    collector can free such a cycle, so every full collection starts by clearing all caches.
    """

    def __init__(self) -> None:
        self.snapshots: weakref.WeakKeyDictionary[nn.Module, ModelSnapshot] = weakref.WeakKeyDictionary()
        _LIVE_CACHES.add(weakref.ref(self, _LIVE_CACHES.discard))
        if _GC_CALLBACK not in gc.callbacks:
            gc.callbacks.append(_GC_CALLBACK)

    def get_current(self, model: nn.Module) -> ModelSnapshot:
        """Return a snapshot of `model` as it is now: the previous one if nothing has changed."""
        snapshot = self.snapshots.get(model)
        if snapshot is None or not snapshot.is_current():
            snapshot = self.snapshots[model] = ModelSnapshot(model)
        return snapshot


class _RejectTensorComparison(TorchFunctionMode):
    """Containers call `==` only on values that are not identical. For a tensor that alone is a change."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        raise ValueError("a tensor was replaced")


def _get_layout(tensor: Tensor) -> Hashable:
    return tensor.device, tensor.dtype, tensor.shape, tensor.stride()


def _are_equal(copies: list[Any], containers: list[Any]) -> bool:
    try:
        with enter_function_mode(_RejectTensorComparison()):
            return copies == containers
    except Exception:  # a replaced value is a tensor or an array, or has an __eq__ that raises
        return False


def _get_replaced_values(values: Iterable[Any], copies: Iterable[Any]) -> Iterable[Any]:
    values = list(values)
    return compress(values, map(is_not, values, copies))


class _CollectionListener:
    """Receives `setattr(listener, phase, info)` from the garbage collector.

    Only the "start" phase runs Python code. In the "stop" phase, Python code would receive a Ctrl-C that arrived during
    the collection, and the collector would discard the `KeyboardInterrupt`.
    """

    def clear_caches(self, info: dict[str, int]) -> None:
        if info["generation"] == OLDEST_GC_GENERATION:
            for reference in tuple(_LIVE_CACHES):
                if (cache := reference()) is not None:
                    cache.snapshots.clear()

    start = property(fset=clear_caches)


_GC_CALLBACK = partial(setattr, _CollectionListener())


def _is_wrapper_tensor(value: Any) -> bool:
    """Return whether `value` keeps its data in tensor attributes, as torchao's weights do."""
    return isinstance(value, Tensor) and hasattr(type(value), "__tensor_flatten__")


def _is_dataclass_instance(value: Any) -> bool:
    return is_dataclass(value) and not isinstance(value, type) and hasattr(value, "__dict__")


def _has_storage(value: Any) -> bool:
    if not isinstance(value, Tensor) or nn.parameter.is_lazy(value) or _is_wrapper_tensor(value):
        return False
    return value.layout == torch.strided
