"""A model's buffers and extra state: saving and loading them, and sharing the primary's."""

import array
import logging
import struct
import weakref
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
_LARGE = 1 << 16  # In elements.


class Buffers:
    """All that a model holds besides its parameters: buffers, extra state and modules' modes."""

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
        self._from_the_start = {*map(model.plain, self._listed()), *self._unlisted()}
        # Each buffer as the program built it, with its version, and each module's mode.
        self._built = {n: (weakref.ref(b), _version(b)) for n, b in self._tensors().items()}
        self._modes = {name: module.training for name, module in model.modules.items()}

    def save(self) -> dict[str, Any]:
        modes = {name: module.training for name, module in self._model.modules.items()}
        # A model that is being evaluated says nothing of how it is trained.
        changed = modes.items() - self._modes.items() if self._model.module.training else ()
        return {
            "buffers": {self._model.without_ddp(k): v for k, v in self._listed().items()},
            "unlisted": self._unlisted(),
            "rebound": self._rebound(),
            "constant": self._constant(),
            "modes": dict(sorted(changed)),
        }

    def load(self, saved: Mapping[str, Any]) -> None:
        """Takes all of `saved`, or raises StateError with the name of what does not fit."""
        listed = {_private.unwrapped(key): value for key, value in saved["buffers"].items()}
        # The first release saved only what state_dict() lists.
        unlisted = saved.get("unlisted", self._unlisted())
        rebound, constant = set(saved.get("rebound", ())), set(saved.get("constant", ()))
        ours = self._listed()
        keys = {self._model.plain(key): key for key in ours}
        for name in (*keys, *(n for n, buffer in self._unlisted().items() if buffer is not None)):
            if name in self._from_the_start and name not in listed and name not in unlisted:
                raise _only_on_one_side(name, "here")
        here = self._tensors()
        for name, value in saved.get("unlisted", {}).items():
            if name not in constant or self._takes_constant(name, here.get(name), value):
                self._put(name, value, persistent=False, rebind=name in rebound)
        for name, value in listed.items():
            if name in here and (name in rebound or _must_be_replaced(here[name], value)):
                self._put(name, value, persistent=True, rebind=True)
        for name, training in saved.get("modes", {}).items():
            if name in self._model.modules:
                self._model.modules[name].training = training

        # Modules may have hooks for loading. They read their versions from this dict's attributes.
        entries = self._model.module.state_dict(keep_vars=True)
        entries.clear()
        entries.update({keys.get(name, name): owned(value) for name, value in listed.items()})
        for key in _private.load_entries(self._model.module, entries):
            name = self._model.plain(key)
            if name not in keys:
                self._put(name, listed[name], persistent=True)
        self._built |= {
            n: (weakref.ref(b), _version(b)) for n, b in self._tensors().items() if n in constant
        }

    def copy(self) -> dict[str, Any]:
        """Copies the buffers for `restore`, less the large ones that seem to be constants."""
        constant = set(self._constant())
        values = {
            name: buffer
            for name, _, buffer in self._registered()
            if buffer is None or name not in constant or buffer.numel() <= _LARGE
        }
        return {"values": copied(values), "rebound": self._rebound()}

    def restore(self, copy: Mapping[str, Any]) -> None:
        rebound = set(copy["rebound"])
        for name, value in copy["values"].items():
            self._put(name, value, persistent=True, rebind=name in rebound)

    def broadcast(self, lane: ProcessGroup) -> None:
        """Gives every replica the primary's buffers. If a peer fails, they stay as they are.

        The sizes go first, since a buffer may have grown on one replica only.
        """
        if lane.size == 1:
            return
        sends = lane.rank == 0
        message = bytearray()
        if sends:
            values = {name: buffer for name, _, buffer in self._registered()}
            message = _pack({"values": values, "rebound": self._rebound()})
        size = array.array("q", [len(message)])
        if not lane.allreduce(size, "max").wait():
            return
        message = message if sends else bytearray(size[0])
        if not lane.broadcast(message).wait():
            return
        if not sends:
            self.restore(_unpack(message))
        # A broadcast ends on each replica at its own time. One that then closed without finishing
        # would count as lost, and the lighthouse would cancel what the others are still receiving.
        lane.barrier().wait()

    def _registered(self) -> list[tuple[str, bool, torch.Tensor | None]]:
        """Each buffer's name, whether it is persistent, and its value."""
        return [
            (name, _private.is_persistent(module, leaf), buffer)
            for prefix, module in self._model.modules.items()
            for leaf, buffer in _private.own_buffers(module).items()
            if (name := f"{prefix}.{leaf}" if prefix else leaf) not in self._left_out
        ]

    def _tensors(self) -> dict[str, torch.Tensor]:
        return {name: buffer for name, _, buffer in self._registered() if buffer is not None}

    def _rebound(self) -> list[str]:
        """Those that the program has replaced. The ones that it built may be in use elsewhere."""
        built = self._built
        return [n for n, b in self._tensors().items() if n in built and built[n][0]() is not b]

    def _constant(self) -> list[str]:
        """Those that have been neither replaced nor written to, as far as PyTorch counts writes."""
        return [
            name
            for name, buffer in self._tensors().items()
            if (built := self._built.get(name))
            and built[0]() is buffer
            and built[1] == _version(buffer)
        ]

    def _takes_constant(self, name: str, here: torch.Tensor | None, saved: torch.Tensor) -> bool:
        """An unlisted constant that differs was drawn at random, or follows from new settings."""
        if here is None or name not in self._built:
            return True
        fits = here.shape == saved.shape
        if fits and torch.equal(local(here).to_dense().cpu(), local(saved).to_dense().cpu()):
            return True
        outcome = "It takes the saved values; if the change is meant, set it again in the loop"
        _mailbox.log(
            logging.WARNING,
            f"the buffer {name!r} was built differently here and in the state that is loaded. "
            + (outcome if fits else "Its shape has changed, so it stays as it is here"),
        )
        return fits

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

    def _put(self, name: str, value: object, *, persistent: bool, rebind: bool = False) -> None:
        """Sets a buffer, in place if it can be and not `rebind`. `persistent` is for a new one."""
        module, leaf = self._owner(name)
        if module is None or not (value is None or isinstance(value, torch.Tensor)):
            raise _only_on_one_side(name, "in the state to be loaded")
        here = getattr(module, leaf, None)
        if self._is_buffer(name):
            persistent = _private.is_persistent(module, leaf)
        elif here is not None:
            raise _only_on_one_side(name, "in the state to be loaded")
        if here is not None and value is not None:
            if here.shape == value.shape and not (rebind or _must_be_replaced(here, value)):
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


def _version(buffer: torch.Tensor) -> int:
    return 0 if buffer.is_inference() else _private.version(buffer)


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
