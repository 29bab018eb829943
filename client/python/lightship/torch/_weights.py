"""Turns the weights that ranks give into the divisor of each gradient."""

import array
import logging
import math
from collections import Counter

from lightship import _mailbox
from lightship._gradients import GradientSync
from lightship._manager import Manager
from lightship.torch import _private
from lightship.torch._layout import Layout
from lightship.torch._shards import local

# The metric by which replicas with batches tell those without that the step has weights.
WEIGHTED = "lightship_weighted"


class Weights:
    """Makes a weighted step's result the sum of all gradients over the sum of all weights.

    GradientSync adds up the ranks' weights, and divides every gradient by that one number. So a
    loss that several ranks compute must count once, and whatever fully_shard or DDP has divided by
    must be undone. The commonest such divisor goes into the weight. Gradients with another, such as
    those of experts, are multiplied after the commit.
    """

    def __init__(self, layout: Layout, sync: GradientSync, manager: Manager, *, op: str) -> None:
        self._layout = layout
        self._sync = sync
        self._manager = manager
        self._averages = op == "avg"
        self._warned = False
        self.begin()

    def begin(self) -> None:
        self._base: float | None = None  # Known once the step has a weight.
        self._held = 0.0

    def add(self, weight: float) -> None:
        if self._base is None:
            self._note_weighted()
        if self._layout.pipelined and 0 <= weight < math.inf:
            self._held += weight
        else:
            self._hand_over(weight / self._layout.loss_copies)

    def before_commit(self, *, idle: bool) -> None:
        if self._layout.pipelined and self._manager.contributing:
            self._agree_between_stages()
        if self._base is None and not (idle or self._warned or self._layout.only_fully_sharded):
            self._warned = True
            self._warn_if_divided_unevenly()

    def after_commit(self) -> None:
        if WEIGHTED not in self._manager.__lightship_session__().native.metrics():
            return
        divisors = self._divisors()
        base, parameters = self._base_of(divisors), self._layout.model.parameters
        for name, divisor in divisors.items():
            if divisor != base and (gradient := parameters[name].grad) is not None:
                local(gradient).mul_(divisor / base)

    def _note_weighted(self) -> None:
        divisors = self._divisors()
        self._base = self._base_of(divisors)
        in_step = self._manager.__lightship_session__().native.attempt()
        if in_step and self._averages and set(divisors.values()) - {self._base}:
            self._manager.record(WEIGHTED, 1, "max")

    def _hand_over(self, weight: float) -> None:
        assert self._base is not None
        self._sync.add_weight(weight / self._base)

    def _agree_between_stages(self) -> None:
        """Only the last stage has a loss, so the others may give its weight, or 0, or none."""
        stages, rank = self._layout.stages, self._manager.rank
        totals = array.array("d", [0] * stages.total + [self._base is not None])
        totals[stages.of_rank[rank]] = self._held / self._layout.loss_copies
        # If this fails, so does the step.
        if self._manager.replica_group.allreduce(totals, "sum").wait() and totals.pop():
            if self._base is None:
                self._note_weighted()
            self._hand_over(max(totals) if rank == 0 else 0)

    def _divisors(self) -> dict[str, float]:
        """What PyTorch divides the sum of each gradient by, inside the replica."""
        model, spans = self._layout.model, self._layout.spans
        factors = _private.gradient_divisors(model.sharded)
        return {
            name: factors.get(id(model.parameters[name])) or len(spans[name].reducers) or 1
            for name in model.trainable()
        }

    def _base_of(self, divisors: dict[str, float]) -> float:
        """The divisor that goes into the weight. All the ranks must choose the same."""
        if self._layout.pipelined:
            return self._layout.data_size
        elements: Counter[float] = Counter()
        for name, divisor in divisors.items():
            elements[divisor] += self._layout.model.parameters[name].numel()
        return max(elements, key=elements.__getitem__, default=1)

    def _warn_if_divided_unevenly(self) -> None:
        spans = self._layout.spans
        trainable = self._layout.model.trainable()
        summed = [name for name in trainable if not spans[name].reducers]
        averaged = [name for name in trainable if len(spans[name].reducers) > 1]
        if summed and averaged:
            _mailbox.log(
                logging.WARNING,
                f"{self._manager.replica}: PyTorch averages the gradient of {averaged[0]!r} over "
                f"the ranks, and sums that of {summed[0]!r}. Unless the program allows for that, "
                "sum the loss and call replica.add_weight(), which puts them on one scale",
            )
