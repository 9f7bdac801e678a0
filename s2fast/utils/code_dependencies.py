"""Finds the functions that a module's forward pass can call, and those of them that other code has patched.

The search starts at `forward`, and looks up each name in a function's code object in every namespace that the function
can see: its globals, the modules and classes that it names, `Tensor`, and the classes of the module, of its attention
processor and of its children. It may therefore find more functions than a call runs. The operators of `Tensor`, and the
handlers of a torchao weight, have no name in the code, and always count.
"""

import dis
import operator
import sys
import weakref
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator
from contextlib import suppress
from functools import lru_cache
from operator import attrgetter
from types import CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple, Self, cast

import torch
from torch import Tensor, nn

from s2fast.utils.dict_watcher import get_class_dict
from s2fast.utils.library_code import (
    Namespace,
    get_package_name,
    get_qualified_name,
    has_third_party_layer,
    is_library_module,
    is_original_value,
    is_registered_by_source,
    unwrap_function,
)
from s2fast.utils.patching import get_unpatched_value
from s2fast.utils.private_apis import get_missing_api_reason

ENTRY_METHOD_NAMES = ("__call__", "_call_impl", "forward")
# In a forward pass, these names are nearly always those of tensor methods, such as `to` and `float`.
BASE_MODULE_NAMES = frozenset(dir(nn.Module))
TENSOR_OPERATOR_NAMES = tuple(
    name
    for name in dir(Tensor)
    if name.startswith("__") and (hasattr(operator, name) or hasattr(operator, name.replace("__r", "__", 1)))
)
WEIGHT_PACKAGE = "torchao"
HANDLER_METHOD_NAMES = ("__torch_function__", "__torch_dispatch__")
HANDLER_TABLE_NAMES = ("_TORCH_FN_TABLE", "_ATEN_OP_TABLE")  # torchao's, by class and then by op
CONTAINER_CLASSES = frozenset((nn.ModuleList, nn.ModuleDict, nn.Sequential))
BACKEND_REGISTRY_NAME = "diffusers.models.attention_dispatch._AttentionBackendRegistry"
IMMUTABLE_TYPE_FLAG = 1 << 8  # CPython's Py_TPFLAGS_IMMUTABLETYPE
GET_CODE = attrgetter("__code__")


class IdentityKey:
    """A key that is equal only for the same object. It is weak if possible, since a closure can reference a model."""

    def __init__(self, value: object, on_free: Callable[[object], None] | None = None) -> None:
        self.value_id = id(value)
        try:
            self.get_value: Callable[[], object] = weakref.ref(value, on_free)
        except TypeError:  # None or a descriptor
            self.get_value = lambda: value

    def __hash__(self) -> int:
        return self.value_id

    def __eq__(self, other: object) -> bool:
        is_same_id = isinstance(other, IdentityKey) and self.value_id == other.value_id
        return is_same_id and self.get_value() is cast(IdentityKey, other).get_value()


class Binding(NamedTuple):
    """The entry `key` of `dictionary`, which is the attribute dictionary of `namespace` or a registry in it."""

    name: str  # for messages
    namespace: Namespace
    dictionary: dict[Any, Any]
    key: str

    def get_value(self) -> object:
        """Return the current value without s2fast's temporary patches, or None if there is no entry."""
        if isinstance(self.namespace, ModuleType) and self.dictionary is vars(self.namespace):
            return get_unpatched_value(self.namespace, self.key)
        return self.dictionary.get(self.key)


class CodeDependencies:
    """The bindings through which some code finds its functions, with their values at one time. Patches are held weakly.

    Attributes:
        bindings: They include absent entries that would shadow an inherited method.
        patched_bindings: Those of a library that do not have the value from its source.
        functions: The library functions that were searched.
        names: All names in the code.
        dead_references: It is not empty once a value has been freed, after which that value's id can recur.
    """

    def __init__(
        self,
        bindings: Iterable[tuple[Binding, object]],
        patched_bindings: Iterable[Binding],
        functions: Iterable[FunctionType],
        names: Iterable[str] = (),
    ) -> None:
        entries = {(id(binding.dictionary), binding.key): (binding, value) for binding, value in bindings}.values()
        self.bindings, self.patched_bindings = [binding for binding, _ in entries], list(patched_bindings)
        self.functions, self.names = list(dict.fromkeys(functions)), frozenset(names)
        self._dictionaries, self._keys = [x.dictionary for x in self.bindings], [x.key for x in self.bindings]
        self._codes, self._value_ids = list(map(GET_CODE, self.functions)), [id(value) for _, value in entries]
        self.dead_references: list[object] = []
        self._references = [IdentityKey(value, self.dead_references.append) for _, value in entries]

    @classmethod
    def merge_all(cls, dependencies: Iterable[Self]) -> Self:
        """Return the union of `dependencies`, which must be current."""
        if len(parts := list(dict.fromkeys(dependencies))) == 1:
            return parts[0]
        bindings = {(id(x.dictionary), x.key): x for part in parts for x in part.bindings}.values()
        merged = cls(
            ((binding, binding.get_value()) for binding in bindings),
            (binding for part in parts for binding in part.patched_bindings),
            (function for part in parts for function in part.functions),
        )
        if not all(part.is_current() for part in parts):  # another thread has applied a patch meanwhile
            merged.dead_references.append(None)
        return merged

    @property
    def cache_key(self) -> Hashable:
        """Equal if the same bindings have the same values."""
        return frozenset(zip((x.name for x in self.bindings), self._references, strict=True)), frozenset(self._codes)

    def describe_patch(self) -> str | None:
        """Return a clause that names the first patched function, or None if there is none."""
        return f"{self.patched_bindings[0].name} is patched" if self.patched_bindings else None

    def is_current(self) -> bool:
        """Return whether all bindings have their recorded values. The time does not depend on the number of modules."""
        if self.dead_references or list(map(GET_CODE, self.functions)) != self._codes:
            return False
        if list(map(id, map(dict.get, self._dictionaries, self._keys))) == self._value_ids:
            return True
        return [id(binding.get_value()) for binding in self.bindings] == self._value_ids


def get_module_dependencies(module: nn.Module, processor: object = None) -> CodeDependencies:
    """Return the current dependencies of `module` and its attention `processor`, without its children's `forward`."""
    child_classes: set[type] = set()
    for child in module._modules.values():
        if child is not None:
            child_classes.update(map(type, child._modules.values() if type(child) in CONTAINER_CLASSES else (child,)))
    entry_classes: tuple[type, ...] = (type(module),) if processor is None else (type(module), type(processor))
    if (weight_class := type(module._parameters.get("weight"))).__module__.startswith(WEIGHT_PACKAGE):
        entry_classes += (weight_class,)
    backend = getattr(processor, "_attention_backend", None)
    return _get_current_dependencies((), entry_classes, frozenset(child_classes), backend)


def get_function_dependencies(functions: tuple[Callable[..., object], ...]) -> CodeDependencies:
    """Return the current dependencies of `functions`."""
    return _get_current_dependencies(functions, (), frozenset(), None)


def _get_current_dependencies(*key: Any) -> CodeDependencies:
    slot = _get_cache_slot(*key)
    if (dependencies := slot[0]) is None or not dependencies.is_current():
        dependencies = slot[0] = _DependencySearch(*key).find_dependencies()
    return dependencies


@lru_cache(maxsize=512)
def _get_cache_slot(*key: Hashable) -> list[CodeDependencies | None]:
    return [None]


class _DependencySearch:
    """One search, from `functions` and from the entry methods of `entry_classes`.

    It enters the functions of the libraries, and of the packages that define the classes and the patches.

    Attributes:
        backend: The name of the processor's backend in diffusers' registry, or None for the active one.
    """

    def __init__(
        self,
        functions: Collection[Callable[..., object]],
        entry_classes: Collection[type],
        child_classes: Collection[type],
        backend: str | None,
    ) -> None:
        self.entry_classes, self.backend = entry_classes, backend
        self.receiver_classes = (*entry_classes, *sorted(child_classes, key=get_qualified_name), Tensor)
        module_names = (x.__module__ for x in (*functions, *(base for x in entry_classes for base in x.__mro__)))
        self.custom_packages = {get_package_name(name) for name in module_names if not is_library_module(name)}
        self.custom_packages -= {"builtins", "torch"}
        self.pending: list[object] = list(functions)
        self.visited_functions: dict[FunctionType, None] = {}
        self.bindings: dict[tuple[int, str], tuple[Binding, object]] = {}
        self.patched_bindings: list[Binding] = []
        self.names = set(ENTRY_METHOD_NAMES)

    def find_dependencies(self) -> CodeDependencies:
        for cls in self.entry_classes:
            if issubclass(cls, Tensor):
                self._add_weight_handlers(cls)
            else:
                self._search_class(cls, ENTRY_METHOD_NAMES)
        for name in TENSOR_OPERATOR_NAMES:
            self._add_attribute(Tensor, name)
        while self.pending:
            for function in unwrap_function(self.pending.pop()):
                if isinstance(function, FunctionType) and function not in self.visited_functions:
                    self._search_function(function)
        functions = (x for x in self.visited_functions if is_library_module(_get_module_name(x)))
        return CodeDependencies(self.bindings.values(), self.patched_bindings, functions, self.names)

    def _is_searched(self, module_name: str) -> bool:
        return is_library_module(module_name) or get_package_name(module_name) in self.custom_packages

    def _search_function(self, function: FunctionType) -> None:
        module = sys.modules.get(module_name := _get_module_name(function))
        if module is None or not self._is_searched(module_name):
            return
        self.visited_functions[function] = None
        for cell in function.__closure__ or ():  # a wrapper that does not set `__wrapped__`
            with suppress(ValueError):  # the cell is empty
                self.pending += [cell.cell_contents] if isinstance(cell.cell_contents, FunctionType) else []
        codes = list(_iter_code_objects(function.__code__))
        names = list(dict.fromkeys(name for code in codes for name in code.co_names))
        self.names.update(names)
        namespaces: list[Namespace] = [module, *self.receiver_classes, *self._find_imported_modules(module, codes)]
        for namespace in namespaces:  # the list grows
            if isinstance(namespace, type):
                ignored_names = () if issubclass(namespace, Tensor) else BASE_MODULE_NAMES
                self._search_class(namespace, [name for name in names if name not in ignored_names])
                continue
            for name in filter(vars(namespace).__contains__, names):
                value = self._add_attribute(namespace, name)
                if self._is_namespace(value) and value not in namespaces:
                    namespaces.append(value)

    def _is_namespace(self, value: object) -> bool:
        if isinstance(value, ModuleType):
            return value is torch or self._is_searched(value.__name__)
        return isinstance(value, type) and self._is_searched(value.__module__)

    def _search_class(self, cls: type, names: Iterable[str]) -> None:
        """Add each method of `names` in every base class, since `super()` reaches those that are overridden."""
        if get_qualified_name(cls) == BACKEND_REGISTRY_NAME and not get_missing_api_reason("forward overrides"):
            self._add_attention_backend(cls)
        base_attributes = [vars(base) for base in cls.__mro__]
        mutable_bases = [base for base in cls.__mro__ if not base.__flags__ & IMMUTABLE_TYPE_FLAG]
        for name in names:
            values = [attributes[name] for attributes in base_attributes if name in attributes]
            if name in ENTRY_METHOD_NAMES or any(map(_is_function, values)):
                for base in mutable_bases:
                    self._add_attribute(base, name)

    def _add_attribute(self, namespace: Namespace, name: str) -> Any:
        """Add the binding of `name`, unless it is a constant, and return its value."""
        is_class = isinstance(namespace, type)
        dictionary = get_class_dict(namespace) if isinstance(namespace, type) else vars(namespace)
        if (entry := self.bindings.get((id(dictionary), name))) is not None:
            return entry[1]
        binding = Binding(f"{get_qualified_name(namespace)}.{name}", namespace, dictionary, name)
        value, module_name = binding.get_value(), namespace.__module__ if is_class else namespace.__name__
        is_library = namespace in (torch, Tensor) or is_library_module(module_name)
        if module_name.startswith(WEIGHT_PACKAGE):  # its source creates many of its own functions dynamically
            is_library = has_third_party_layer(value, WEIGHT_PACKAGE)
        is_patched = is_library and not is_original_value(namespace, name, value)
        if is_patched or _is_function(value) or isinstance(value, ModuleType) or (is_class and value is None):
            self._add_binding(binding, value, is_patched)
        return value

    def _add_binding(self, binding: Binding, value: object, is_patched: bool = False) -> None:
        self.bindings[id(binding.dictionary), binding.key] = binding, value
        if is_patched:
            self.patched_bindings.append(binding)
            functions = (x for x in unwrap_function(value) if isinstance(x, FunctionType))
            self.custom_packages |= {get_package_name(_get_module_name(x)) for x in functions} - {"torch"}
        if binding.namespace is not nn.Module:  # whose methods only run the hooks and `forward`
            self.pending.append(value)

    def _add_weight_handlers(self, cls: type) -> None:
        """Add the functions through which torchao's tensor class `cls` implements PyTorch's ops."""
        self._search_class(cls, HANDLER_METHOD_NAMES)
        for table_name in HANDLER_TABLE_NAMES:
            table = getattr(cls, table_name, {}).get(cls, {})
            for op, handler in list(table.items()):
                binding = Binding(f"{get_qualified_name(cls)}'s handler of {op.__name__}", cls, table, op)
                self._add_binding(binding, handler, has_third_party_layer(handler, WEIGHT_PACKAGE))

    def _add_attention_backend(self, registry: Any) -> None:
        """Add the selected entry of diffusers' registry, which `dispatch_attention_fn` finds by value."""
        active_backend = Binding("the active attention backend", registry, get_class_dict(registry), "_active_backend")
        backends = Binding("the attention backends", registry, get_class_dict(registry), "_backends")
        for binding in (active_backend, backends):
            self._add_binding(binding, binding.get_value())
        backend = self.backend or registry._active_backend
        for key, function in list(registry._backends.items()):
            if key == backend and (id(registry._backends), key) not in self.bindings:
                is_original = is_registered_by_source(
                    sys.modules[registry.__module__], getattr(key, "name", key), function
                )
                name = f"diffusers' attention backend {getattr(key, 'value', key)!r}"
                self._add_binding(Binding(name, registry, registry._backends, key), function, not is_original)

    def _find_imported_modules(self, module: ModuleType, codes: Iterable[CodeType]) -> Iterator[ModuleType]:
        """Yield the searched modules that `codes` import, as some processors do for `apply_rotary_emb`."""
        parents = module.__name__.split(".")
        for code in codes:
            if dis.opmap["IMPORT_NAME"] not in code.co_code[::2]:
                continue
            for name in (x.argval for x in dis.get_instructions(code) if x.opname == "IMPORT_NAME"):
                for depth in range(len(parents)):  # for each level of a relative import
                    if self._is_searched(full_name := ".".join(filter(None, (*parents[:depth], name)))):
                        imported = sys.modules.get(full_name)  # if it is None, a later import is a change
                        self._add_binding(Binding(full_name, sys, sys.modules, full_name), imported)
                        yield from [] if imported is None else [imported]


def _is_function(value: object) -> bool:
    """Return whether `value` is callable, or is a descriptor for something callable."""
    return any(map(callable, unwrap_function(value)))


def _get_module_name(function: FunctionType) -> str:
    return function.__globals__.get("__name__", "")


def _iter_code_objects(code: CodeType) -> Iterator[CodeType]:
    """Yield `code`, and the code of the functions and generator expressions in it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _iter_code_objects(constant)
