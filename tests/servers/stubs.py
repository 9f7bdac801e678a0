"""Stubs for the packages that a server imports, but that the tested code does not need."""

import sys
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from inspect import Signature


class Stub(type):
    """A class that has every attribute, and works as a base class, a decorator, a context and a type annotation."""

    def __getattr__(cls, name):
        if name.startswith("__") or not is_stub(cls):
            raise AttributeError(name)
        setattr(cls, name, create_stub(name))
        return getattr(cls, name)

    def __call__(cls, *args, **kwargs):
        if not is_stub(cls):
            return super().__call__(*args, **kwargs)
        return args[0] if len(args) == 1 and callable(args[0]) else cls

    def __getitem__(cls, _):
        return cls

    def __iter__(cls):
        return iter(())

    def __enter__(cls):
        return cls

    def __exit__(cls, *_):
        return False

    def __get_pydantic_core_schema__(cls, *_):
        return {"type": "any"}


def create_stub(name):
    return Stub(name, (), {"_is_stub": True, "__signature__": Signature()})


def is_stub(cls):
    return "_is_stub" in vars(cls)


class StubFinder(MetaPathFinder, Loader):
    def __init__(self, package_names):
        self.package_names = package_names

    def find_spec(self, name, path=None, target=None):
        is_stubbed = any(f"{name}.".startswith(f"{package_name}.") for package_name in self.package_names)
        return ModuleSpec(name, self, is_package=True) if is_stubbed else None

    def exec_module(self, module):
        def get_attribute(name):
            if name.startswith("__"):
                raise AttributeError(name)
            return vars(module).setdefault(name, create_stub(name))

        module.__getattr__ = get_attribute


def install_stubs(*package_names):
    sys.meta_path.insert(0, StubFinder(package_names))
