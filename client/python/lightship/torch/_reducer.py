"""Hands a model's gradients to GradientSync: during backward where that is safe, else at commit."""

import logging
import threading
from collections.abc import Mapping
from functools import partial
from typing import NamedTuple, Protocol

import torch
from torch.utils.hooks import RemovableHandle

from lightship import _mailbox
from lightship._gradients import GradientSync
from lightship._session import Veto
from lightship.torch import _private
from lightship.torch._bucket_order import BucketOrder
from lightship.torch._model import Model
from lightship.torch._shards import is_offloaded, like, local, settle_gradient


class _Fingerprint(NamedTuple):
    """A gradient's identity, version and sum at one moment, to detect a later change."""

    gradient: torch.Tensor
    version: int
    total: torch.Tensor  # Writes through .data or to_local() leave the version as it is.

    @staticmethod
    def of(gradient: torch.Tensor) -> "_Fingerprint":
        total = local(gradient).sum(dtype=torch.promote_types(gradient.dtype, torch.float32))
        return _Fingerprint(gradient, _private.version(gradient), total)

    def is_for(self, gradient: torch.Tensor | None) -> bool:
        return gradient is self.gradient and _private.version(gradient) == self.version


def _changed(
    fingerprints: Mapping[str, _Fingerprint], parameters: Mapping[str, torch.Tensor]
) -> set[str]:
    """Names the gradients that changed. It compares in bulk, since each read waits for a GPU."""
    changed: set[str] = set()
    alike: dict[object, list[str]] = {}
    for name, fingerprint in fingerprints.items():
        if fingerprint.is_for(parameters[name].grad):
            alike.setdefault((fingerprint.total.device, fingerprint.total.dtype), []).append(name)
        else:
            changed.add(name)
    for names in alike.values():
        then = torch.stack([fingerprints[name].total for name in names])
        now = torch.stack([_Fingerprint.of(fingerprints[name].gradient).total for name in names])
        same = torch.isclose(now, then, 0, 0, equal_nan=True).tolist()
        changed.update(name for name, held in zip(names, same, strict=True) if not held)
    return changed


class BackwardListener(Protocol):
    """Hears of every backward pass, in a step or not, on the threads of autograd."""

    def before_gradient(self, name: str) -> None:
        """Called before the pass adds to a gradient, and by autograd.grad(), which will not."""

    def on_gradient(self, name: str, gradient: torch.Tensor) -> None:
        """Called when the pass has added to a gradient."""

    def on_edit(self, name: str) -> None:
        """Called at the commit, for an edit since the pass that left the version as it was."""


class Reducer:
    """Reduces a model's gradients. Hooks make that start sooner, and never change the result.

    Nothing says that a gradient is final when its hook fires: the loop may clip it, or run backward
    again. So the first pass only watches, and gradients that it sees change always wait for the
    commit. If one that was sent changes all the same, the step is vetoed and overlap ends.
    """

    def __init__(
        self,
        model: Model,
        sync: GradientSync,
        veto: Veto,
        order: BucketOrder,
        listener: BackwardListener,
    ) -> None:
        self._model = model
        self._sync = sync
        self._veto = veto
        self._order = order
        self._listener = listener
        self._lock = threading.Lock()  # Autograd has a thread for each device.
        self._hooks: list[RemovableHandle] = []
        # What the hooks and GradientSync's list are for. None if the list is out of date.
        self._parameters = model.parameters
        self._trainable: list[str] | None = None
        self._watched = False
        self._late: set[str] = set()
        self._fingerprints: dict[str, _Fingerprint] = {}
        self._added_to_again: set[str] = set()
        self._in_pass = False
        self._sending = False
        self._sent = False
        self.more_to_come = False

    def close(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()

    def reorder(self, learned: list[str] | None) -> None:
        """Takes the order of the buckets from a heal or a checkpoint."""
        self._order.load(learned)
        self._trainable = None

    def begin(self, *, repeated: bool) -> None:
        """Starts a step. A `repeated` one sends nothing early.

        There GradientSync adds the gradients that it kept to ours, which would look like a change.
        """
        self._fingerprints, self._added_to_again = {}, set()
        self._sent = self.more_to_come = False
        self._sending = self._watched and not repeated
        self._declare()
        self._order.begin()
        self._in_pass = True

    def commit(self) -> bool:
        self._in_pass = False
        self._check_fingerprints()
        if not self._sent:
            self._declare()
        parameters, trainable = self._parameters, set(self._trainable or ())
        gradients = {name: parameters[name].grad for name in trainable}
        if not self._sync.commit({**gradients, **self._order.proposal()}):
            return False
        received = self._sync.take_received()
        if self._order.learn(received, self._sync.used):
            self._trainable = None
        for name, parameter in parameters.items():
            if name in received:
                parameter.grad = like(parameter, torch.utils.dlpack.from_dlpack(received[name]))
            elif name not in trainable or not self._sync.used(name):
                parameter.grad = None  # Zeros would still move a parameter with momentum or decay.
        return True

    def _is_declared(self) -> bool:
        model = self._model
        return model.parameters is self._parameters and model.trainable() == self._trainable

    def _declare(self) -> None:
        if self._is_declared():
            return
        self._parameters, self._trainable = self._model.parameters, self._model.trainable()
        self._model.reshard()
        gradients = [self._model.gradient(name) for name in self._trainable]
        self._sync.set_gradients(self._order.layout(gradients))
        self.close()
        for name in self._trainable:
            parameter = self._parameters[name]
            self._hooks += [
                parameter.register_hook(partial(self._before_gradients, [name])),
                parameter.register_post_accumulate_grad_hook(partial(self._on_gradient, name)),
            ]
        # fully_shard calls no hook before it adds to a gradient.
        for unit in self._model.sharded_roots():
            inside = {id(p) for p in unit.parameters()}
            names = [name for name in self._trainable if id(self._parameters[name]) in inside]
            self._hooks.append(unit.register_forward_hook(partial(self._after_forward, names)))

    def _before_gradients(self, names: list[str], _: torch.Tensor) -> None:
        with self._lock:
            for name in names:
                self._listener.before_gradient(name)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _after_forward(self, names: list[str], _: object, __: object, outputs: object) -> None:
        if tensors := [each for each in _private.tensors_in(outputs) if each.grad_fn is not None]:
            hook = partial(self._before_gradients, names)
            torch.autograd.graph.register_multi_grad_hook(tensors, hook, mode="any")

    def _on_gradient(self, name: str, parameter: torch.Tensor) -> None:
        """The backward hook. Raising would leave fully_shard in the middle of an iteration."""
        if not self.more_to_come:
            settle_gradient(parameter)
        gradient = parameter.grad
        if gradient is None:
            return
        # Some releases of fully_shard call the hook while the gradient is still being offloaded.
        if is_offloaded(gradient):
            torch.cuda.current_stream().synchronize()
        with self._lock:
            self._listener.on_gradient(name, gradient)
            if not self._in_pass:
                return
            self._order.on_gradient(name)
            if name in self._fingerprints:
                self._added_to_again.add(name)
            # DistributedDataParallel has yet to write its average into the gradient.
            if self.more_to_come or id(parameter) in self._model.ddp_groups:
                return
            if name in self._late or name in self._fingerprints or gradient.layout != torch.strided:
                return
            if self._sending and not self._sent:
                # The loop may have frozen or unfrozen something since the step began.
                self._sending = self._sent = self._is_declared()
            if self._sending:
                self._sync.ready(name, gradient)
            self._fingerprints[name] = _Fingerprint.of(gradient)

    def _check_fingerprints(self) -> None:
        fingerprints, self._fingerprints = self._fingerprints, {}
        self._watched = self._watched or bool(fingerprints)
        parameters = self._parameters
        changed = _changed(fingerprints, parameters)
        for name in changed - self._added_to_again:
            if fingerprints[name].is_for(parameters[name].grad):
                self._listener.on_edit(name)
        if self._sent and not self._is_declared():
            now = self._model.trainable()
            changed |= set(now) ^ set(self._trainable or ()) or set(now)
        if changed and self._sent:
            reason = f"the gradient of {min(changed)!r} changed after its reduction had begun"
            _mailbox.log(logging.WARNING, f"{reason}; from now on reduction waits for commit()")
            self._veto(reason)
            changed = set(parameters)
        self._late |= changed
