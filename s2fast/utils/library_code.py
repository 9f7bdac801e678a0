"""Decides whether a name in a library still has the value that the library's source gives it.

A patch can precede `import s2fast`, so there is no earlier value to compare with. `functools.wraps` copies a function's
names, so a function is identified by its code object and its globals.
"""

import ast
import inspect
import sys
from collections import defaultdict
from collections.abc import Container, Iterable, Iterator
from functools import cache, cached_property, partial
from importlib.util import resolve_name
from pathlib import PurePath
from types import FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple, get_origin

import torch

TRUSTED_MODULE_PREFIXES = ("torch.nn.", "torch.ao.", "torch.utils.", "diffusers.", "peft.", "bitsandbytes.")
LIBRARY_PACKAGES = frozenset(prefix.partition(".")[0] for prefix in TRUSTED_MODULE_PREFIXES)
TRUSTED_PACKAGES = LIBRARY_PACKAGES | sys.stdlib_module_names | {"typing_extensions"}
LRU_CACHE_TYPE = type(cache(print))

type Namespace = ModuleType | type


class Origin(NamedTuple):
    """Where a function or class is defined. `module_name` is "" if that is unknown."""

    module_name: str
    qualified_name: str


class Import(NamedTuple):
    """`from module_name import attribute`, or `import module_name` if `attribute` is None."""

    module_name: str
    attribute: str | None


class Assignment(NamedTuple):
    identifiers: frozenset[str]  # in the assigned expression


class Definition(NamedTuple):
    """A `def` or `class` statement."""

    identifiers: frozenset[str]  # in the decorators


type Statement = Import | Assignment | Definition


def is_library_module(module_name: str) -> bool:
    return f"{module_name}.".startswith(TRUSTED_MODULE_PREFIXES)


def get_package_name(module_name: str) -> str:
    return module_name.partition(".")[0]


def get_qualified_name(namespace: Namespace) -> str:
    """Return the name of a module, or that of a class with its module."""
    return f"{namespace.__module__}.{namespace.__qualname__}" if isinstance(namespace, type) else namespace.__name__


def unwrap_function(value: object) -> list[object]:
    """Return `value` and each function that it wraps, outermost first, without descriptors and caches."""
    layers: list[object] = []
    while value is not None and not any(value is layer for layer in layers):
        if isinstance(value, staticmethod | classmethod | MethodType):
            value = value.__func__
        elif isinstance(value, property | cached_property):
            value = value.fget if isinstance(value, property) else value.func
        elif isinstance(value, LRU_CACHE_TYPE):
            value = value.__wrapped__
        else:
            layers.append(value)
            value = vars(value).get("__wrapped__") if isinstance(value, FunctionType) else None
    return layers


def is_original_value(namespace: Namespace, name: str, value: object) -> bool:
    """Return whether `value` is what the library binds to `name` in `namespace`. Constants always are."""
    layers = unwrap_function(value)
    if namespace is torch or namespace is torch.Tensor:  # mostly defined in C++
        if not any(map(callable, layers)) or _is_library_function(layers, {name}):
            return True
        # Some operators are aliases, as in `__neg__ = _C.TensorBase.neg`.
        statements = _parse_statements("torch._tensor").get(f"Tensor.{name}", ()) if namespace is torch.Tensor else ()
        return any(isinstance(x, Assignment) and _is_library_function(layers, x.identifiers) for x in statements)
    if isinstance(namespace, ModuleType):
        return _is_bound_by_source(namespace.__name__, name, value)
    path = f"{namespace.__qualname__}.{name}"
    if list(map(_get_origin, layers)) == [(namespace.__module__, path)]:
        return True
    statements_by_path = _parse_statements(namespace.__module__)
    if namespace.__qualname__ in statements_by_path and path not in statements_by_path:
        # Undoing a patch of an inherited method with `setattr` leaves the base class's method in the subclass.
        inherited = next((vars(base)[name] for base in namespace.__mro__[1:] if name in vars(base)), None)
        return not any(map(callable, layers)) or unwrap_function(inherited) == layers
    return _is_bound_by_source(namespace.__module__, path, value)


def has_third_party_layer(value: object, package_name: str) -> bool:
    """Return whether `value` is or wraps a callable from outside `package_name` and the trusted packages."""
    origins = (_get_origin(layer) for layer in unwrap_function(value) if isinstance(layer, FunctionType | partial))
    return any(get_package_name(x.module_name) not in TRUSTED_PACKAGES | {package_name} for x in origins)


def is_registered_by_source(module: ModuleType, key_name: str, value: object) -> bool:
    """Return whether `value` is a function of `module` whose decorators name the registry key `key_name`."""
    (module_name, name), *_ = map(_get_origin, reversed(unwrap_function(value) or [None]))
    if module_name != module.__name__ or not _is_bound_by_source(module_name, name, value):
        return False
    definitions = [x for x in _parse_statements(module_name).get(name, ()) if isinstance(x, Definition)]
    return not definitions or any(key_name in definition.identifiers for definition in definitions)


def _is_bound_by_source(module_name: str, path: str, value: object, visited_imports: tuple[Import, ...] = ()) -> bool:
    """Return whether a statement in the module can give `path`, a global or `Class.attribute`, the value `value`."""
    layers = unwrap_function(value)
    origins = list(map(_get_origin, layers))
    if origins == [(module_name, path)] or _is_trusted_constant(value):
        return True
    is_constant = not any(map(callable, layers))
    has_library_layers = all(get_package_name(origin.module_name) in TRUSTED_PACKAGES for origin in origins)

    def matches_statement(statement: Statement) -> bool:
        match statement:
            case Import(source_name, None):
                return value is sys.modules.get(source_name)
            case Import(source_name, attribute) if value is sys.modules.get(f"{source_name}.{attribute}"):
                return True
            case Import(source_name, str(attribute)) if is_library_module(source_name):
                imports = *visited_imports, statement
                return statement not in visited_imports and _is_bound_by_source(source_name, attribute, value, imports)
            case Import(source_name, str(attribute)):
                return value is getattr(sys.modules.get(source_name), attribute, None)
            case Assignment(identifiers):
                return is_constant or _is_library_function(layers, identifiers)
            case Definition(identifiers) if identifiers:
                # A decorator such as `torch.library.custom_op` returns an object that is not a function.
                return has_library_layers and ((module_name, path) in origins or not origins[0].qualified_name)
        return False

    if not (statements := _parse_statements(module_name).get(path)):  # generated code, or there is no source file
        return is_constant or has_library_layers
    return any(map(matches_statement, statements))


def _is_trusted_constant(value: object) -> bool:
    """Return whether `value` is data, a type alias or a library's module. For these, no source file is parsed."""
    if isinstance(value, ModuleType):
        return sys.modules.get(value.__name__) is value and get_package_name(value.__name__) in TRUSTED_PACKAGES
    is_data = isinstance(value, int | float | str | tuple | list | set | dict | None)
    return is_data or value is Any or get_origin(value) is not None


def _is_library_function(layers: list[object], names: Container[object]) -> bool:
    """Return whether all of `layers` are from a library, and one of them has one of `names`."""
    is_from_library = all(get_package_name(_get_origin(x).module_name) in LIBRARY_PACKAGES for x in layers)
    return is_from_library and any(getattr(x, "__name__", None) in names for x in layers)


def _get_origin(value: object) -> Origin:
    if isinstance(value, FunctionType):
        # The file differs if edited source was executed in the module's globals, or if `__code__` was replaced.
        code, module_globals = value.__code__, value.__globals__
        is_from_module = PurePath(code.co_filename).stem == PurePath(module_globals.get("__file__") or "").stem
        is_frozen = code.co_filename.startswith("<frozen ")
        return Origin(module_globals.get("__name__", "") if is_from_module or is_frozen else "", code.co_qualname)
    if inspect.isbuiltin(value) or inspect.isclass(value):
        return Origin(value.__module__ or "", value.__qualname__)
    if inspect.ismethoddescriptor(value) and hasattr(value, "__objclass__"):
        return Origin(value.__objclass__.__module__, value.__qualname__)
    module_name = type(value).__module__
    return Origin(module_name if get_package_name(module_name) in LIBRARY_PACKAGES else "", "")


@cache
def _parse_statements(module_name: str) -> dict[str, list[Statement]]:
    """Return the statements that bind each global and each `Class.attribute`. It is empty if there is no source."""
    try:
        module = sys.modules[module_name]
        tree = ast.parse(inspect.getsource(module))
    except (KeyError, OSError, TypeError):
        return {}
    statements = defaultdict(list)
    for path, statement in _iter_statements(tree, module.__package__, ""):
        statements[path].append(statement)
    return dict(statements)


def _iter_statements(parent: ast.AST, package: str | None, prefix: str) -> Iterator[tuple[str, Statement]]:
    """Yield each path that the body of a module or class binds, with its statement. `prefix` starts each path."""
    for node in ast.iter_child_nodes(parent):
        match node:
            case ast.Import():
                for alias in node.names:
                    module_name = alias.name if alias.asname else get_package_name(alias.name)
                    yield prefix + (alias.asname or module_name), Import(module_name, None)
            case ast.ImportFrom():
                module_name = resolve_name("." * node.level + (node.module or ""), package)
                yield from ((prefix + (x.asname or x.name), Import(module_name, x.name)) for x in node.names)
            case ast.FunctionDef() | ast.ClassDef():
                yield prefix + node.name, Definition(_get_identifiers(node.decorator_list))
                if isinstance(node, ast.ClassDef):
                    yield from _iter_statements(node, package, f"{prefix}{node.name}.")
            case ast.Assign(value=value) | ast.AnnAssign(value=ast.expr() as value):
                targets = node.targets if isinstance(node, ast.Assign) else [node.target]
                yield from ((prefix + ast.unparse(x), Assignment(_get_identifiers([value]))) for x in targets)
            case ast.If() | ast.Try() | ast.ExceptHandler() | ast.With():
                yield from _iter_statements(node, package, prefix)


def _get_identifiers(expressions: Iterable[ast.expr]) -> frozenset[str]:
    """Return the names and attributes in `expressions`, and the string literals that are identifiers."""
    nodes = (node for expression in expressions for node in ast.walk(expression))
    values = (value for node in nodes for _, value in ast.iter_fields(node))
    return frozenset(value for value in values if isinstance(value, str) and value.isidentifier())
