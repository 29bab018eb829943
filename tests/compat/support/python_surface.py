"""Usage: python_surface.py MODULE...

Prints the facts of what the modules export. As a program, it can import any tree's package.
"""

import dataclasses
import importlib
import inspect
import sys
import typing
from inspect import Parameter

# Users get these objects from a Manager, and never construct one.
MADE_BY_THE_LIBRARY = {"lightship.ProcessGroup", "lightship.Work"}
# The special methods that give an object a use. Others, such as __repr__, vary between Pythons.
PROTOCOLS = {"await", "call", "enter", "eq", "exit", "getitem", "hash", "iter", "len", "next"}


def read(modules):
    exported = {}
    for module in map(importlib.import_module, modules):
        for name in [*module.__all__, *{"__version__"}.intersection(vars(module))]:
            exported[f"{module.__name__}.{name}"] = getattr(module, name)
    package = modules[0].partition(".")[0]
    for name, value in exported.items():
        yield f"{name}: is exported"
        if typing.is_typeddict(value):
            yield from (f"{name}: has the key {key}" for key in value.__annotations__)
            yield from (f"{name}: requires {key}" for key in value.__required_keys__)
        elif inspect.isclass(value):
            yield from _bases(name, value, exported, package)
            yield from _members(name, value, package)
        elif inspect.isfunction(value):
            yield from _parameters(name, value)


def _is_ours(cls, package):
    return cls.__module__.partition(".")[0] == package


def _bases(name, cls, exported, package):
    """A base class of the package's own counts only if it is exported."""
    for base in cls.__mro__[1:-1]:
        if not _is_ours(base, package):
            if not base.__name__.startswith("pybind11"):
                yield f"{name}: derives from {base.__name__}"
        else:
            yield from (f"{name}: derives from {n}" for n, v in exported.items() if v is base)


def _members(name, cls, package):
    """Inherited members count as the class's own, so a method may move between base classes."""
    if dataclasses.is_dataclass(cls):
        yield from (f"{name}.{field.name}: can be read" for field in dataclasses.fields(cls))
    for member in {m for base in cls.__mro__ if _is_ours(base, package) for m in vars(base)}:
        value, path = getattr(cls, member, None), f"{name}.{member}"
        if member == "__init__":
            if name not in MADE_BY_THE_LIBRARY:
                yield from _parameters(name, value, skip=1)
        elif member.strip("_") in PROTOCOLS and member.startswith("__") and value:
            yield f"{path}: can be called"
        elif member.startswith("_"):
            continue
        elif inspect.isroutine(value):
            yield f"{path}: can be called"
            takes_self = inspect.isfunction(inspect.getattr_static(cls, member))
            yield from _parameters(path, value, skip=int(takes_self))
        else:
            yield f"{path}: can be read"
            if isinstance(value, property) and value.fset:
                yield f"{path}: can be set"


def _parameters(name, function, skip=0):
    parameters = list(inspect.signature(function).parameters.values())[skip:]
    for number, parameter in enumerate(parameters, 1):
        if parameter.kind is Parameter.VAR_POSITIONAL:
            yield f"{name}: takes further arguments"
            continue
        if parameter.kind is Parameter.VAR_KEYWORD:
            yield f"{name}: takes further keywords"
            continue
        if parameter.kind is not Parameter.KEYWORD_ONLY:
            yield f"{name}: takes {parameter.name} as argument {number}"
        if parameter.kind is not Parameter.POSITIONAL_ONLY:
            yield f"{name}: takes {parameter.name} by keyword"
        if parameter.default is Parameter.empty:
            yield f"{name}: requires {parameter.name}"
        else:
            yield f"{name}: {parameter.name} defaults to {parameter.default!r}"


if __name__ == "__main__":
    print(*read(sys.argv[1:]), sep="\n")
