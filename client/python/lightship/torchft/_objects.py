"""State of any type, as the plain values and arrays that the codec takes.

torchft pickles state, so its programs put all kinds of objects there. They are taken apart by
pickle's protocol, `__reduce_ex__`. But unlike pickle, rebuilding calls only what this process's own
state is made with, and what merely holds data.
"""

import collections
import copyreg
import datetime
import decimal
import enum
import fractions
import pathlib
import sys
import types
from typing import Any

import torch

from lightship._codec import MAX_DEPTH
from lightship._codec_arrays import is_exactly
from lightship._errors import StateError

# An object is the tuple (_OBJECT, maker, arguments, state, items, entries). A class or a function
# is (_NAME, module, qualified name).
_OBJECT, _NAME = "lightship.torchft.object", "lightship.torchft.name"

_PLAIN = (type(None), bool, int, float, complex, str, bytes, bytearray)
_PLAIN_IN_TORCH = (torch.dtype, torch.device, torch.Size)
_NAMED = (type, types.FunctionType)
_HARMLESS: tuple[Any, ...] = (
    *(bool, int, float, str, dict, list, tuple, set, frozenset, range, slice),
    *(collections.Counter, collections.OrderedDict, collections.defaultdict, collections.deque),
    *(datetime.date, datetime.datetime, datetime.time, datetime.timedelta, datetime.timezone),
    *(decimal.Decimal, fractions.Fraction, pathlib.PosixPath, types.SimpleNamespace),
    vars(copyreg)["__newobj__"],
)


class Objects:
    """Takes state apart and rebuilds it, and remembers the classes and functions in it."""

    def __init__(self) -> None:
        self._known = {_name_of(each): each for each in _HARMLESS}

    def take_apart(self, value: Any, path: str = "", depth: int = 0) -> Any:
        """Arrays are not copied. `path` says where the value is, for errors."""
        kind = type(value)
        if kind in _PLAIN or kind in _PLAIN_IN_TORCH or _is_array(value):
            return value
        if depth > MAX_DEPTH:
            raise StateError(f"state{path[:200]} contains itself, or is too deep to be healed")
        depth += 1
        if kind in (list, tuple):
            return kind(self.take_apart(v, f"{path}[{i}]", depth) for i, v in enumerate(value))
        if kind is dict and all(type(key) in _PLAIN for key in value):
            return {key: self.take_apart(v, f"{path}[{key!r}]", depth) for key, v in value.items()}
        if isinstance(value, _NAMED) or isinstance(parts := _reduced(value, path), str):
            if getattr(value, "__name__", None) == "<lambda>":
                raise StateError(f"state{path} has a lambda, which has no name to be healed by")
            self._known[_name_of(value)] = value
            return _NAME, *_name_of(value)
        maker, arguments, state, items, entries = (*parts, None, None, None)[:5]
        parts = maker, arguments, state, items and list(items), entries and dict(entries)
        return _OBJECT, *(self.take_apart(part, path, depth) for part in parts)

    def rebuild(self, value: Any) -> Any:
        kind = type(value)
        if kind is dict:
            return {key: self.rebuild(item) for key, item in value.items()}
        if kind not in (list, tuple):
            return value
        mark = value[0] if kind is tuple and value and type(value[0]) is str else None
        if mark == _NAME:
            return self._find(*value[1:])
        if mark == _OBJECT:
            return self._make(*map(self.rebuild, value[1:]))
        return kind(map(self.rebuild, value))

    def _find(self, module: str, name: str) -> Any:
        if (module, name) in self._known:
            return self._known[module, name]
        found = sys.modules.get(module)
        for part in name.split("."):
            found = getattr(found, "__dict__", {}).get(part)
        if not _only_holds_data(found):
            raise StateError(
                f"a peer's state has a {module}.{name}, and this replica's own has none, so it is "
                "not trusted; have one in the state from the start, or save it as plain values"
            )
        return found

    def _make(self, maker: Any, arguments: Any, state: Any, items: Any, entries: Any) -> Any:
        if not isinstance(maker, enum.EnumMeta) and maker not in self._known.values():
            raise StateError(f"a peer's state asks for a call of {maker!r}, which is not trusted")
        made = maker(*arguments)
        if state is not None and hasattr(made, "__setstate__"):
            made.__setstate__(state)
        elif state is not None:
            attributes, slots = state if type(state) is tuple else (state, {})
            if attributes:
                vars(made).update(attributes)
            for name, item in slots.items():
                setattr(made, name, item)
        for item in items or ():
            made.append(item)
        for key, item in (entries or {}).items():
            made[key] = item
        return made


def _is_array(value: Any) -> bool:
    if is_exactly(value, "numpy", "ndarray"):
        return value.dtype.kind not in "OV"
    return isinstance(value, (torch.Tensor, getattr(sys.modules.get("numpy"), "generic", ())))


def _name_of(named: Any) -> tuple[str, str]:
    name = getattr(named, "__qualname__", None) or repr(named)
    return str(getattr(named, "__module__", "")), name


def _reduced(value: Any, path: str) -> Any:
    """The parts of an object, or the name of one that pickle would refer to by name."""
    # Objects that have been taken apart cannot be keys, so these two travel as lists.
    if type(value) is dict:
        return dict, (list(value.items()),)
    if type(value) in (set, frozenset):
        return type(value), (sorted(value, key=repr),)
    try:
        reduce = copyreg.dispatch_table.get(type(value))
        return reduce(value) if reduce else value.__reduce_ex__(4)
    except Exception as error:
        raise StateError(f"state{path} cannot be healed: {error}") from error


def _only_holds_data(kind: Any) -> bool:
    """Whether it is an enum, a named tuple, or a class that can be filled without running it."""
    if not isinstance(kind, type):
        return False
    if issubclass(kind, enum.Enum) or (issubclass(kind, tuple) and hasattr(kind, "_fields")):
        return True
    has_code = hasattr(kind, "__setstate__") or hasattr(kind, "__del__")
    return not has_code and kind.__new__ in (object.__new__, dict.__new__, list.__new__)
