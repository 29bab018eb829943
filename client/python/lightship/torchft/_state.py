"""What a heal carries: the results of a program's state functions, and torchft's two counters."""

import logging
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.nn.modules.module import register_module_forward_hook

from lightship import _mailbox, _options
from lightship._errors import StateError, UsageError
from lightship.torch import _private
from lightship.torch._copies import owned
from lightship.torchft._objects import Objects

Save = Callable[[], Any]
Load = Callable[[Any], object]


class State:
    """One piece of state for Lightship, whatever functions come and whenever they do.

    A peer's state is only set aside as it arrives. It is loaded at the end of start_quorum(), so
    that the rest of the step sees the job's counters. But some loops run the forward pass before
    that call, which torchft allows by loading at the vote. With `may_wait`, so does this class in
    such a loop.
    """

    def __init__(self, *, init_sync: bool, may_wait: bool) -> None:
        self.step = 0
        self.batches = 0
        self._init_sync = init_sync
        self._functions: dict[str, tuple[Load, Save]] = {}
        self._objects = Objects()
        self._arrived: Mapping[str, Any] | None = None
        self._passes = _OpenPass() if may_wait else None
        self._waits = False

    def add(self, key: str, load: Load, save: Save, *, first: bool = False) -> None:
        """Functions are called in the order in which they came, unless they are to be `first`."""
        if key in self._functions:
            raise UsageError(f"state functions under the key {key!r} have been registered already")
        if not callable(load) or not callable(save):
            raise UsageError(f"the state {key!r} needs a function to load it, and one to save it")
        new = {key: (load, save)}
        self._functions = new | self._functions if first else self._functions | new

    def counters(self) -> dict[str, int]:
        return {"step": self.step, "batches_committed": self.batches}

    def set_counters(self, counters: Mapping[str, Any]) -> None:
        try:
            step = _options.integer("step", counters["step"], bits=63)
            batches = _options.integer("batches_committed", counters["batches_committed"], bits=64)
        except (LookupError, TypeError) as error:
            raise StateError(f"that is not what state_dict() returned: {error!r}") from None
        if step < 0:
            raise StateError(f"that is not what state_dict() returned: its step is {step}")
        self.step, self.batches = step, batches

    def stop_watching(self, *, may_wait: bool) -> None:
        """The first step shows which kind of loop this is. Later calls change nothing."""
        if self._passes is not None:
            self._waits = self._passes.close() and may_wait
            self._passes = None

    @property
    def has_arrived(self) -> bool:
        """Whether a peer's state is here, and has not been loaded."""
        return self._arrived is not None

    def save(self) -> Mapping[str, Any]:
        # The functions may run collectives within the replica, so no rank may skip them.
        own = self._objects.take_apart({key: save() for key, (_, save) in self._functions.items()})
        return self._arrived or {"torchft": self.counters(), "user": own}

    def receive(self, saved: Mapping[str, Any]) -> None:
        step = saved["torchft"]["step"]
        if step == self.step == 0 and not (self._init_sync and saved["user"]):
            self.discard()
            return
        if saved["user"].keys() != self._functions.keys():
            raise StateError(
                f"a peer has the state functions {sorted(saved['user'])}, and this replica has "
                f"{sorted(self._functions)}; register the same ones before the first step"
            )
        if not self._functions:
            raise StateError(
                f"this replica cannot join at step {step}, since the Manager has no state "
                "functions; pass load_state_dict and state_dict, or call register_state_dict_fn"
            )
        self._arrived = saved

    def discard(self) -> None:
        self._arrived = None

    def accept(self) -> None:
        """Takes the counters of what has arrived, and the rest too unless that must wait."""
        if self._arrived is not None:
            self.set_counters(self._arrived["torchft"])
        if not self._waits:
            self.load()

    def load(self) -> None:
        if (saved := self._arrived) is None:
            return
        user = self._objects.rebuild(owned(saved["user"]))
        for key, (load, _) in self._functions.items():
            load(user[key])
        self._arrived = None
        self.set_counters(saved["torchft"])  # A function may have called Manager.load_state_dict.

    def warn_if_empty(self) -> None:
        if not self._functions:
            _mailbox.log(
                logging.WARNING,
                "the Manager has no state functions, so the replicas must start with equal "
                "weights, and none can join later",
            )


class _OpenPass:
    """Watches all modules for a forward pass whose backward pass is still to come."""

    def __init__(self) -> None:
        self._open = False
        self._hook = register_module_forward_hook(self._after_forward)

    def close(self) -> bool:
        """Whether there is one now."""
        self._hook.remove()
        return self._open

    def _after_forward(self, module: object, inputs: object, output: object) -> None:
        if torch.compiler.is_compiling() or self._open:
            return
        for tensor in _private.tensors_in(output):
            if tensor.grad_fn is not None:
                self._open = True
                tensor.register_hook(self._in_backward)

    def _in_backward(self, gradient: torch.Tensor) -> None:
        self._open = False
