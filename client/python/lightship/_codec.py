"""State as a tagged JSON tree and raw buffers. Decoding never runs code that the bytes name.

None, bool, str, finite floats and 64-bit integers are themselves in the tree. Anything else is an
array that starts with a tag: ["list", *items], ["tuple", *items], ["set", *items],
["dict", key, value, ...], ["float", text], ["int", hex], ["raw", index of a buffer], or the tag of
an Extension and the one value that stands for the original. A checkpoint keeps tensors outside the
tree, which has ["checkpoint.tensor", reference] for each.
"""

import contextlib
import gc
import json
import math
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from lightship import _gpu
from lightship._arrays import Loan
from lightship._errors import LightshipError, StateError
from lightship._extension import native

MAX_DEPTH = 100
MAX_TREE_BYTES = 64 << 20
_MAX_PATH_BYTES = 1000
_STORED = "checkpoint.tensor"

Path = tuple[object, ...]
# Takes a tensor and its path, and returns a reference to it, or None to leave it in the tree.
Store = Callable[[Any, Path], object]


@dataclass(frozen=True)
class Raw:
    """Bytes that travel beside the tree, and that a donor serves without copying.

    To encode, `memory` is any array of uint8. Decoded, it is a writable, aligned memoryview, or
    a tensor of uint8 for the bytes of a tensor that have gone from GPU to GPU.
    """

    memory: Any


@dataclass(frozen=True)
class Bare:
    """Encodes as `value` does, less the details of its arrays: their strides, device and class.

    That suits state which is loaded in place. With `whole`, it is one part of what an Extension
    returns, and takes the path of the original.
    """

    value: Any
    whole: bool = False


@dataclass(frozen=True)
class Extension:
    """Adds a type to the codec, by converting it to and from a value that the codec takes.

    `decode` gets what a peer sent, so it must check it and allocate no more than it was given.
    """

    tag: str
    matches: Callable[[object], bool]
    encode: Callable[[Any], object]
    decode: Callable[[Any], object]
    detail: bool = False  # It only adds what `Bare` and an audit leave out.
    in_place: bool = False  # It spares a copy, and is used only by `encode(in_place=True)`.
    storable: bool = False  # Its values are offered to a checkpoint's `Store`.


_extensions: dict[str, Extension] = {}


def register(extension: Extension) -> None:
    """Adds an extension. If several match a value, the last one registered is used."""
    _extensions[extension.tag] = extension


def encode(
    value: object,
    name: str,
    *,
    for_audit: bool = False,
    in_place: bool = False,
    store: Store | None = None,
    read_only: set[int] | None = None,
) -> tuple[bytes, list[tuple[str, native.Buffer]]]:
    """Returns the tree, and each buffer with its path. Errors give the path from `name`.

    A heal keeps the order of a dict. `for_audit` sorts it, and encodes the value as `Bare`, so that
    equal values hash alike. `read_only` gets the indices of the buffers that must not be written.
    With `in_place`, more buffers are the arrays' own memory, in a form that the first release
    cannot decode.
    """
    encoder = _Encoder(name, for_audit, in_place, store)
    with _without_collections():
        tree = _dumps(encoder.encode(Bare(value) if for_audit else value, (), 0)).encode()
    if len(tree) > MAX_TREE_BYTES:
        raise StateError(
            f"{name} takes {len(tree)} bytes apart from its arrays, and the limit is "
            f"{MAX_TREE_BYTES}; keep long lists of numbers in arrays"
        )
    if read_only is not None:
        read_only |= encoder.read_only
    return tree, encoder.buffers


def decode(
    tree: bytes, buffers: Sequence[native.Buffer], fetch: Callable[[Any], object] | None = None
) -> Any:
    """Rebuilds a value. Safe on any input: time and memory are in proportion to its length.

    `fetch` turns each reference that a `Store` returned back into its tensor.
    """
    with _decoding(), _without_collections():
        return _decode(_loads(tree), dict(enumerate(buffers)), fetch, 0)


def references(tree: bytes) -> list[Any]:
    """What `decode` will pass to `fetch`, so that all the tensors can be read at once."""
    found = []
    with _decoding():
        nodes = [_loads(tree)]
        while nodes:
            if type(node := nodes.pop()) is not list:
                continue
            if node[0] == _STORED:
                found.append(_decode(node[1], {}, None, 0))
            else:
                nodes += reversed(node[1:])
    return found


@contextlib.contextmanager
def _without_collections() -> Iterator[None]:
    """A large tree has no cycles, yet building it would have the whole heap searched many times."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@contextlib.contextmanager
def _decoding() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise StateError(f"the state cannot be decoded: {type(error).__name__}: {error}") from error


def _loads(tree: bytes) -> Any:
    if len(tree) > MAX_TREE_BYTES:
        raise ValueError(f"the tree is longer than {MAX_TREE_BYTES} bytes")
    return json.loads(tree)


def _dumps(node: object) -> str:
    return json.dumps(node, separators=(",", ":"), allow_nan=False)


class _Encoder:
    def __init__(self, name: str, sort_dicts: bool, in_place: bool, store: Store | None) -> None:
        self._in_place = in_place
        self._name = name
        self._sort_dicts = sort_dicts
        self._store = store
        self._bare = False
        self.buffers: list[tuple[str, native.Buffer]] = []
        self.read_only: set[int] = set()

    def encode(self, value: Any, path: Path, depth: int) -> object:
        # Types are matched exactly, because a subclass would come back as its base.
        kind = type(value)
        if value is None or kind in (bool, str):
            return value
        if kind is int:
            return value if value.bit_length() < 64 else ["int", hex(value)]
        if kind is float:
            return value if math.isfinite(value) else ["float", repr(value)]
        if kind is Bare:
            was_bare, self._bare = self._bare, True
            node = self.encode(value.value, path[:-1] if value.whole else path, depth)
            self._bare = was_bare
            return node
        if depth >= MAX_DEPTH:
            raise self._error(path[:8], f"it contains itself, or is over {MAX_DEPTH} levels deep")
        depth += 1
        if kind in (list, tuple):
            items = (self.encode(item, (*path, i), depth) for i, item in enumerate(value))
            return [kind.__name__, *items]
        if kind is set:
            return ["set", *sorted((self._key(item, path, depth) for item in value), key=_dumps)]
        if kind is dict:
            return self._dict(value, path, depth)
        if kind is Raw:
            return self._raw(value, path)
        return self._extended(value, path, depth)

    def _key(self, key: object, path: Path, depth: int) -> object:
        before = len(self.buffers)
        node = self.encode(key, path, depth)
        if len(self.buffers) > before:
            raise self._error(path, "it has an array as a key; use a name or an index")
        return node

    def _dict(self, value: dict[Any, Any], path: Path, depth: int) -> object:
        keys = [(self._key(key, path, depth), key, item) for key, item in value.items()]
        if self._sort_dicts:
            keys.sort(key=lambda entry: _dumps(entry[0]))
        node: list[object] = ["dict"]
        for encoded, key, item in keys:
            node += (encoded, self.encode(item, (*path, key), depth))
        return node

    def _raw(self, value: Raw, path: Path) -> object:
        try:
            buffer = Loan(value.memory, writable=False).buffer
        except LightshipError as error:
            raise self._error(path, str(error)) from None
        if not getattr(getattr(value.memory, "flags", None), "writeable", True):
            self.read_only.add(len(self.buffers))
        label = "/".join(map(str, path)).encode(errors="replace")[:_MAX_PATH_BYTES]
        self.buffers.append((label.decode(errors="ignore"), buffer))
        return ["raw", len(self.buffers) - 1]

    def _extended(self, value: object, path: Path, depth: int) -> object:
        for extension in reversed(_extensions.values()):
            off = (extension.detail and self._bare) or (extension.in_place and not self._in_place)
            if off or not extension.matches(value):
                continue
            if extension.storable and self._store and (reference := self._store(value, path)):
                return [_STORED, self.encode(reference, path, depth)]
            try:
                plain = extension.encode(value)
            except Exception as error:
                raise self._error(path, str(error)) from error
            return [extension.tag, self.encode(plain, path, depth)]
        kind = type(value)
        raise self._error(
            path,
            f"it is a {kind.__module__}.{kind.__qualname__}; save it as numbers, strings, bytes, "
            "arrays, and lists, tuples, sets or dicts of those",
        )

    def _error(self, path: Path, why: str) -> StateError:
        where = self._name + "".join(f"[{key!r}]" for key in path)
        return StateError(f"cannot encode {where}: {why}")


def _decode(
    node: Any, unused: dict[int, native.Buffer], fetch: Callable[[Any], object] | None, depth: int
) -> Any:
    if node is None or type(node) in (bool, int, float, str):
        return node
    if type(node) is not list or depth > MAX_DEPTH:
        raise ValueError("the tree is malformed or too deep")
    tag, *children = node
    items = [_decode(child, unused, fetch, depth + 1) for child in children]
    if tag == "dict":
        return dict(zip(items[::2], items[1::2], strict=True))
    if tag in _CONTAINERS:
        return _CONTAINERS[tag](items)
    (item,) = items
    if tag == "raw":
        # Each buffer can be used once, or a short tree could ask for many copies of a large one.
        buffer = unused.pop(item)
        return Raw(_gpu.view(buffer) if buffer.on_gpu else memoryview(buffer.export()))
    if tag in _NUMBERS:
        return _NUMBERS[tag](item)
    if tag == _STORED and fetch is not None:
        return fetch(item)
    if tag not in _extensions:
        raise ValueError(f"it has a {tag!r}, which is unknown here; run the same code everywhere")
    return _extensions[tag].decode(item)


_CONTAINERS: dict[str, Callable[[list[Any]], object]] = {"list": list, "tuple": tuple, "set": set}
_NUMBERS: dict[str, Callable[[str], object]] = {"float": float, "int": lambda text: int(text, 16)}


def _register_builtin(
    kind: type, encode: Callable[[Any], object], decode: Callable[[Any], object]
) -> None:
    register(Extension(kind.__name__, lambda value: type(value) is kind, encode, decode))


_register_builtin(OrderedDict, dict, OrderedDict)
_register_builtin(Counter, dict, lambda counts: Counter(dict(counts)))
_register_builtin(frozenset, set, frozenset)
_register_builtin(complex, lambda z: (z.real, z.imag), lambda parts: complex(*parts))
_register_builtin(bytes, bytes.hex, bytes.fromhex)
_register_builtin(bytearray, Raw, lambda raw: bytearray(raw.memory))
