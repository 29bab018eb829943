"""The ranks of one replica, as a checkpoint's writers and readers."""

from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar, cast

import torch.distributed as dist

T = TypeVar("T")

# How long the ranks of a replica that is out of its job wait for one another to arrive.
_MEETING = timedelta(seconds=20)


@dataclass(frozen=True)
class Ranks:
    """`count` ranks, which talk through `group`. None is torch.distributed's default group."""

    count: int
    group: dist.ProcessGroup | None = None

    @classmethod
    def regrouped(cls, count: int, timeout: float) -> "Ranks":
        """Meets in a new group. Raises RuntimeError if a rank does not come.

        The default group is of no use once Lightship has stopped keeping the ranks in step: a rank
        may be dead, or may wait there in a collective of the model's.
        """
        if count == 1:
            return cls(count)
        # A group has one timeout, for meeting and for its collectives. The second one's must allow
        # for the slowest rank's writing.
        dist.barrier(cast(dist.ProcessGroup, dist.new_group(backend="gloo", timeout=_MEETING)))
        group = dist.new_group(backend="gloo", timeout=max(_MEETING, timedelta(seconds=timeout)))
        return cls(count, cast(dist.ProcessGroup, group))

    def gather(self, value: T) -> list[T]:
        """Every rank's value."""
        values = [value] * self.count
        if self.count > 1:
            dist.all_gather_object(values, value, self.group)
        return values

    def on_first(self, task: Callable[[], T]) -> T:
        """Runs `task` on rank 0. Every rank gets its result, or its OSError."""
        if self.count == 1:
            return task()
        box: list[Any] = [None]
        if dist.get_rank() == 0:
            try:
                box = [task()]
            except OSError as error:
                box = [error]
        dist.broadcast_object_list(box, src=0, group=self.group)
        outcome: T | OSError = box[0]
        if isinstance(outcome, OSError):
            raise outcome
        return outcome
