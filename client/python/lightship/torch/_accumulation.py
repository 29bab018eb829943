"""Gradients that the loop lets add up over several commits."""

import threading
from collections.abc import Mapping
from typing import Any

import torch

from lightship.torch import _private
from lightship.torch._copies import owned
from lightship.torch._model import Model
from lightship.torch._shards import like, local

# An attribute of each gradient that holds the result of a commit. A reference to the gradient would
# keep its memory alive after zero_grad().
_REDUCED = "_lightship_reduced"


class Accumulation:
    """Keeps the results of earlier commits out of the reduction, and adds them back after it.

    A loop that steps its optimizer after every fourth commit leaves those results in `.grad`. They
    are the same on all replicas, so reducing them again would weigh them wrongly. They are set
    aside when the backward pass begins, since only then is it clear that the loop has kept them.
    """

    def __init__(self, model: Model) -> None:
        self._model = model
        self._lock = threading.Lock()  # Autograd has a thread for each device.
        # The version of each earlier result that is still in .grad, until it is set aside.
        self._left: dict[str, int] = {}
        self._aside: dict[str, torch.Tensor] = {}
        # Each gradient of this step, and its version when the backward pass last added to it.
        self._marks: dict[str, tuple[torch.Tensor, int]] = {}
        self._in_step = False
        self._seen = False  # A backward pass has added to earlier results, here or on a donor.

    def begin(self, *, watch: bool) -> None:
        """Puts back what a refusal or a heal has left aside. With `watch`, notes what is left."""
        parameters = self._model.parameters
        for name, gradient in self._aside.items():
            parameters[name].grad = gradient
            setattr(gradient, _REDUCED, True)
        self._aside, self._marks = {}, {}
        self._left = {n: _private.version(g) for n, g in self._results().items()} if watch else {}
        self._in_step = True

    def set_aside(self) -> None:
        """Called before each gradient of a backward pass. Only the first call does anything."""
        with self._lock:
            left, self._left = self._left, {}
            if not left:
                return
            results = self._results()
            kept = {n: g for n, g in results.items() if _private.version(g) == left.get(n)}
            for name in _not_zero(kept):
                self._aside[name] = kept[name].detach().clone()
                local(kept[name]).zero_()
                self._marks[name] = kept[name], _private.version(kept[name])

    def on_gradient(self, name: str, gradient: torch.Tensor) -> None:
        """Called after the backward pass has added to a gradient."""
        if not self._in_step:
            vars(gradient).pop(_REDUCED, None)
            return
        self._left.pop(name, None)
        if name in self._aside:
            before, version = self._marks[name]
            if gradient is not before or _private.version(gradient) > version + 1:
                del self._aside[name]  # The loop has zeroed it since.
        self._marks[name] = gradient, _private.version(gradient)

    def note_version(self, name: str) -> None:
        """Called after Lightship itself has moved a gradient's version on."""
        if name in self._marks:
            gradient, _ = self._marks[name]
            self._marks[name] = gradient, _private.version(gradient)

    def end_pass(self, *, idle: bool) -> list[str]:
        """Returns the gradients that the loop has edited in place since their backward pass.

        `idle` is whether the replica had no batch, and so perhaps no backward pass.
        """
        added_to = bool(self._aside)
        if idle or self._seen:
            self.set_aside()
        self._left, self._in_step = {}, False
        marks, self._marks = self._marks, {}
        parameters = self._model.parameters
        same = {name: g for name, (g, _) in marks.items() if parameters[name].grad is g}
        changed = {name: g for name, g in same.items() if _private.version(g) != marks[name][1]}
        edited = _not_zero(changed)
        for name in marks.keys() - same.keys() | changed.keys() - edited:
            self._aside.pop(name, None)
        self._seen = self._seen or (added_to and bool(self._aside))
        return edited

    @property
    def has_earlier_results(self) -> bool:
        return self._seen and bool(self._aside)

    def add_back(self, *, seen_elsewhere: bool) -> None:
        """After a commit, `.grad` gets the earlier results too.

        An idle replica cannot tell whether the loop keeps them, or zeroes them before each batch.
        `seen_elsewhere` is whether some replica `has_earlier_results`.
        """
        self._seen = self._seen or seen_elsewhere
        if not self._seen:
            self._aside = {}
        for name, parameter in self._model.parameters.items():
            if (earlier := self._aside.pop(name, None)) is not None:
                if parameter.grad is None:
                    parameter.grad = earlier
                else:
                    local(parameter.grad).add_(local(earlier))
            if parameter.grad is not None:
                setattr(parameter.grad, _REDUCED, True)

    def save(self, *, applied: bool) -> dict[str, Any]:
        """`applied` is whether the optimizers have stepped since the last commit."""
        wanted = self._seen or not applied
        return {"seen": self._seen, "gradients": (self._aside or self._results()) if wanted else {}}

    def load(self, saved: Mapping[str, Any] | None) -> None:
        self._model.clear_gradients()
        self._left, self._aside = {}, {}
        if saved is None:
            return
        self._seen = saved["seen"]
        for name, gradient in saved["gradients"].items():
            parameter = self._model.parameters[name]
            elements = local(owned(gradient)).contiguous()
            self._aside[name] = like(parameter, elements.to(local(parameter).device))

    def _results(self) -> dict[str, torch.Tensor]:
        return {
            name: gradient
            for name, parameter in self._model.parameters.items()
            if (gradient := parameter.grad) is not None and _REDUCED in vars(gradient)
        }


def _not_zero(gradients: Mapping[str, torch.Tensor]) -> list[str]:
    """Asks about all before it reads any answer, since each read waits for a GPU."""
    answers = {name: local(gradient).any() for name, gradient in gradients.items()}
    return [name for name, answer in answers.items() if answer]
