"""A model's buffers and extra state: saving and loading them, and sharing the primary's."""

import array
import logging
import struct
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from lightship import _codec, _mailbox
from lightship._errors import StateError
from lightship._extension import native
from lightship._process_group import ProcessGroup
from lightship.torch import _private
from lightship.torch._copies import copied, owned
from lightship.torch._model import Model
from lightship.torch._shards import local

_ALIGNMENT = 16


class Buffers:
    """All that a model holds besides its parameters, by the names that it has without wrappers."""

    def __init__(self, model: Model) -> None:
        self._model = model
        self._left_out: set[str] = set()
        for name, buffer in self._unlisted().items():
            try:
                _codec.encode(buffer, f"buffer {name!r}")
            except StateError as error:
                _mailbox.log(logging.WARNING, f"{error}. Heals and checkpoints leave it out")
                self._left_out.add(name)
        # A buffer that appears later is a cache, which a peer need not have made yet.
        self._from_the_start = {*map(_private.unwrapped, self._listed()), *self._unlisted()}

    def save(self) -> dict[str, Any]:
        return {"buffers": self._listed(), "unlisted": self._unlisted()}

    def load(self, saved: Mapping[str, Any]) -> None:
        """Takes all of `saved`, or raises StateError with the name of what does not fit."""
        listed = {_private.unwrapped(key): value for key, value in saved["buffers"].items()}
        # The first release saved only what state_dict() lists.
        unlisted = saved.get("unlisted", self._unlisted())
        ours = self._listed()
        keys = {_private.unwrapped(key): key for key in ours}
        for name in (*keys, *(n for n, buffer in self._unlisted().items() if buffer is not None)):
            if name in self._from_the_start and name not in listed and name not in unlisted:
                raise _only_on_one_side(name, "here")
        for name, value in saved.get("unlisted", {}).items():
            self._put(name, value, persistent=False)
        for name, value in listed.items():
            here = ours.get(keys.get(name, name))
            if _must_be_replaced(here, value) and self._is_buffer(name):
                self._put(name, value, persistent=True)

        # Modules may have hooks for loading. They read their versions from this dict's attributes.
        entries = self._model.module.state_dict(keep_vars=True)
        entries.clear()
        entries.update({keys.get(name, name): owned(value) for name, value in listed.items()})
        for key in self._model.module.load_state_dict(entries, strict=False).unexpected_keys:
            name = _private.unwrapped(key)
            if name not in keys:
                self._put(name, listed[name], persistent=True)

    def copy(self) -> dict[str, torch.Tensor | None]:
        """Copies the buffers, for `restore`."""
        return {name: copied(buffer) for name, _, buffer in self._registered()}

    def restore(self, copy: Mapping[str, torch.Tensor | None]) -> None:
        for name, value in copy.items():
            self._put(name, value, persistent=True)

    def broadcast(self, lane: ProcessGroup) -> None:
        """Gives every replica the primary's buffers. If a peer fails, they stay as they are.

        The sizes go first, since a buffer may have grown on one replica only.
        """
        if lane.size == 1:
            return
        sends = lane.rank == 0
        message = _pack({name: b for name, _, b in self._registered()}) if sends else bytearray()
        size = array.array("q", [len(message)])
        if not lane.broadcast(size).wait():
            return
        message = message if sends else bytearray(size[0])
        if lane.broadcast(message).wait() and not sends:
            self.restore(_unpack(message))

    def _registered(self) -> list[tuple[str, bool, torch.Tensor | None]]:
        """Each buffer's name, whether it is persistent, and its value."""
        return [
            (name, _private.is_persistent(module, leaf), buffer)
            for prefix, module in self._model.modules.items()
            for leaf, buffer in _private.own_buffers(module).items()
            if (name := f"{prefix}.{leaf}" if prefix else leaf) not in self._left_out
        ]

    def _listed(self) -> dict[str, Any]:
        entries = self._model.module.state_dict(keep_vars=True).items()
        return {key: value for key, value in entries if not self._model.has(value)}

    def _unlisted(self) -> dict[str, torch.Tensor | None]:
        return {n: b for n, persistent, b in self._registered() if b is None or not persistent}

    def _owner(self, name: str) -> tuple[nn.Module | None, str]:
        prefix, _, leaf = name.rpartition(".")
        return self._model.modules.get(prefix), leaf

    def _is_buffer(self, name: str) -> bool:
        module, leaf = self._owner(name)
        return module is not None and leaf in _private.own_buffers(module)

    def _put(self, name: str, value: object, *, persistent: bool) -> None:
        """Sets a buffer, in place if that gives `value` exactly. `persistent` is for a new one."""
        module, leaf = self._owner(name)
        if module is None or not (value is None or isinstance(value, torch.Tensor)):
            raise _only_on_one_side(name, "in the state to be loaded")
        here = getattr(module, leaf, None)
        if self._is_buffer(name):
            persistent = _private.is_persistent(module, leaf)
        elif here is not None:
            raise _only_on_one_side(name, "in the state to be loaded")
        if here is not None and value is not None:
            if here.shape == value.shape and not _must_be_replaced(here, value):
                local(here).copy_(local(value))
                return
            value = value.to(here.device)
        if not self._is_buffer(name) and hasattr(module, leaf):
            delattr(module, leaf)
        module.register_buffer(leaf, copied(value), persistent=persistent)


def _must_be_replaced(here: object, value: object) -> bool:
    """Whether a tensor of the same shape cannot be copied into the one that is here."""
    if not (isinstance(here, torch.Tensor) and isinstance(value, torch.Tensor)):
        return False
    if here.shape != value.shape:
        return False
    if here.dtype != value.dtype or here.layout != torch.strided or value.layout != torch.strided:
        return True
    expanded = any(s == 0 and n > 1 for s, n in zip(here.stride(), here.shape, strict=True))
    return expanded or here.is_inference()


def _only_on_one_side(name: str, side: str) -> StateError:
    return StateError(f"the buffer {name!r} is only {side}; build the same model everywhere")


def _pack(value: object) -> bytearray:
    """Lays out the codec's tree and buffers one after another, each with its length before it."""
    tree, buffers = _codec.encode(value, "the buffers")
    message = bytearray()
    for part in (memoryview(tree), *(_on_host(buffer) for _, buffer in buffers)):
        message += struct.pack("<q", len(part)).ljust(_ALIGNMENT)
        message += part
        message += bytes(-len(message) % _ALIGNMENT)
    return message


def _unpack(message: bytearray) -> Any:
    parts, rest = [], memoryview(message)
    while rest:
        (length,) = struct.unpack_from("<q", rest)
        parts.append(rest[_ALIGNMENT : _ALIGNMENT + length])
        rest = rest[_ALIGNMENT + length + -length % _ALIGNMENT :]
    return _codec.decode(bytes(parts[0]), [native.Buffer(p, True, False) for p in parts[1:]])


def _on_host(buffer: native.Buffer) -> memoryview:
    copy = native.Buffer.empty(buffer.count, buffer.dtype)
    copy.copy_from(buffer)
    return memoryview(copy.export())
