"""Gradients that the loop lets add up over several commits."""

import enum
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import torch

from lightship.torch import _private
from lightship.torch._copies import owned
from lightship.torch._model import Model
from lightship.torch._shards import like, local

# Reading a gradient waits for a GPU. A loop that zeroes after these many updates will go on so.
_FIRST_STEPS = 3


class Habit(enum.IntEnum):
    """Which results of a commit a loop has been seen to leave in `.grad` for the next step."""

    NONE = 0
    UNAPPLIED = 1  # Those that no optimizer has stepped on yet.
    ALL = 2


class _Mark(NamedTuple):
    """Tells whether a gradient has been replaced or written to, and keeps no memory alive."""

    identity: int
    address: int
    version: int

    @staticmethod
    def of(gradient: torch.Tensor | None) -> "_Mark | None":
        if gradient is None or gradient.layout != torch.strided:
            return None
        address = gradient.data_ptr() if type(gradient) is torch.Tensor else 0
        return _Mark(id(gradient), address, _private.version(gradient))


class Accumulation:
    """Keeps the results of earlier commits out of the reduction, and adds them back after it.

    A loop that steps its optimizer after every fourth commit leaves those results in `.grad`. They
    are the same on all replicas, so reducing them again would weigh them wrongly. They are taken
    out once a backward pass has added to them, since only that shows that the loop keeps them.
    """

    def __init__(self, model: Model) -> None:
        self._model = model
        self.habit = Habit.NONE
        self._steps = 0
        self._in_step = False
        self._holds_results = False  # No backward pass has run since the last commit or load.
        self._unapplied: Collection[str] = ()
        # Earlier results go from `_left`, by way of a copy in `_copies`, to `_aside`.
        self._left: dict[str, _Mark] = {}
        self._copies: dict[str, torch.Tensor] = {}
        self._aside: dict[str, torch.Tensor] = {}
        # Results that the loop has written to in the step, and one that a pass then added to.
        self._doubtful: set[str] = set()
        self.rewritten: str | None = None
        # Each gradient's id and version after the backward pass. For `_aside`, if it was not zero.
        self._marks: dict[str, tuple[int, int]] = {}
        self._had_values: dict[str, torch.Tensor] = {}

    def begin(self, *, held: Collection[str], unapplied: Collection[str]) -> None:
        """Puts back what a refusal or a heal has left aside, and notes what is in `.grad`.

        `held` are the optimizers' parameters. `unapplied` are those that have not been stepped on
        since the last commit.
        """
        parameters = self._model.parameters
        for name, gradient in self._aside.items():
            parameters[name].grad = gradient
        self._steps += 1
        watched = held if self.habit is Habit.ALL or self._steps <= _FIRST_STEPS else unapplied
        marks = {n: _Mark.of(parameters[n].grad) for n in watched} if self._holds_results else {}
        self._left = {name: mark for name, mark in marks.items() if mark is not None}
        self._aside, self._marks, self._had_values = {}, {}, {}
        self._unapplied, self._in_step = unapplied, True

    def before_gradient(self, name: str) -> None:
        """Called when a pass has a gradient for `name`. autograd.grad() goes no further."""
        self._holds_results &= self._in_step
        if name in self._left:
            self._copies.pop(name, None)
            self._doubtful.discard(name)
            if (result := self._result(name)) is not None:
                self._copies[name] = result.detach().clone()
            elif self._was_rewritten(name):
                self._doubtful.add(name)
        elif name in self._aside and self._was_zeroed(name):
            del self._aside[name]

    def on_gradient(self, name: str, gradient: torch.Tensor) -> None:
        """Called when the pass has added to a gradient."""
        self._holds_results &= self._in_step
        if self._left.pop(name, None) and name in self._doubtful:
            self.rewritten = name
        if (earlier := self._copies.pop(name, None)) is not None:
            local(gradient).sub_(local(earlier))
            self._aside[name] = earlier
        if name in self._aside:
            self._had_values[name] = local(gradient).any()
        self.note_write(name, gradient)

    def note_write(self, name: str, gradient: torch.Tensor) -> None:
        self._marks[name] = id(gradient), _private.version(gradient)

    def end_pass(self, *, idle: bool) -> list[str]:
        """Returns the gradients that the loop has edited in place since their backward pass.

        `idle` is whether the replica had no batch, and so no backward pass to tell the habit by.
        """
        for name in [name for name in self._had_values if self._was_zeroed(name)]:
            self._aside.pop(name, None)
        for name in self._had_values.keys() & self._aside.keys():
            self.habit = max(self.habit, self._habit_for(name))
        for name in self._left:
            kept = idle or self._habit_for(name) <= self.habit
            if kept and (result := self._result(name)) is not None:
                self._aside[name] = result.detach().clone()
                local(result).zero_()
        edited = [name for name in self._marks if self._was_edited(name)]
        self._left, self._copies, self._marks, self._had_values = {}, {}, {}, {}
        self._in_step = False
        return edited

    def add_back(self, habit: Habit) -> None:
        """After a commit, `.grad` gets the earlier results too. `habit` is the other replicas'."""
        self.habit = max(self.habit, habit)
        aside, self._aside = self._aside, {}
        for name, earlier in aside.items():
            parameter = self._model.parameters[name]
            if self._habit_for(name) > self.habit:
                continue  # The loop would have zeroed it before a batch.
            if parameter.grad is None:
                parameter.grad = earlier
            else:
                local(parameter.grad).add_(local(earlier))
        self._holds_results = True

    def save(self, *, held: Collection[str], unapplied: Collection[str]) -> dict[str, Any]:
        gradients = dict(self._aside)
        if self._holds_results and not self._aside:
            names = held if self.habit is Habit.ALL else unapplied
            parameters = self._model.parameters
            gradients = {n: g for n in names if (g := parameters[n].grad) is not None}
        return {"habit": int(self.habit), "gradients": gradients}

    def load(self, saved: Mapping[str, Any] | None) -> None:
        self._model.clear_gradients()
        self._left, self._aside = {}, {}
        if saved is None:
            return
        self.habit, self._holds_results = Habit(saved["habit"]), True
        for name, gradient in saved["gradients"].items():
            parameter = self._model.parameters[name]
            elements = local(owned(gradient)).contiguous()
            self._aside[name] = like(parameter, elements.to(local(parameter).device))

    def _habit_for(self, name: str) -> Habit:
        return Habit.UNAPPLIED if name in self._unapplied else Habit.ALL

    def _result(self, name: str) -> torch.Tensor | None:
        """The gradient, if it still holds what it did when the step began, and that is not zero."""
        gradient = self._model.parameters[name].grad
        if gradient is None or _Mark.of(gradient) != self._left[name]:
            return None
        return gradient if local(gradient).any() else None

    def _was_rewritten(self, name: str) -> bool:
        gradient, then = self._model.parameters[name].grad, self._left[name]
        if gradient is None or id(gradient) != then.identity or _Mark.of(gradient) == then:
            return False
        return gradient.layout == torch.strided and bool(local(gradient).any())

    def _was_zeroed(self, name: str) -> bool:
        gradient = self._model.parameters[name].grad
        return gradient is None or bool(self._had_values[name] and not local(gradient).any())

    def _was_edited(self, name: str) -> bool:
        gradient, (identity, version) = self._model.parameters[name].grad, self._marks[name]
        if gradient is None or id(gradient) != identity or _private.version(gradient) == version:
            return False
        return gradient.layout == torch.strided and bool(local(gradient).any())
