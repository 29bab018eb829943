"""What a trainer's record of its attempts says about the cost of a fault."""

import statistics
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

from compare.curves import Point


class TimedAttempt(NamedTuple):
    """An attempt at a step, and when it ended."""

    time: float
    step: int
    committed: bool
    contributors: int
    computed: int
    contributed: int
    loss: float = 0


class Record(NamedTuple):
    """One rank's step under torchrun."""

    time: float
    step: int
    rank: int
    pid: int
    loss: float
    saving: float  # The seconds that a checkpoint took before this step, or 0.


class Cost(NamedTuple):
    seconds: float
    wasted_batches: int


def step_seconds(turns: Sequence[TimedAttempt | Record | Point]) -> float:
    return statistics.median(after.time - before.time for before, after in pairwise(turns))


def cost(
    turns: Sequence[TimedAttempt], since: float, contributors: int, usual: float
) -> Cost | None:
    """What a survivor lost to a change at `since` that leaves that many `contributors`.

    It is the time beyond `usual` for each step, from the last commit before the change to the
    second one in a row with the new quorum. None until there has been one.
    """
    start = next(
        i for i in reversed(range(len(turns))) if turns[i].time <= since and turns[i].committed
    )
    for end in range(start + 2, len(turns)):
        if all(t.committed and t.contributors == contributors for t in turns[end - 1 : end + 1]):
            steps = turns[end].step - turns[start].step
            wasted = sum(t.computed - t.contributed for t in turns[start + 1 : end + 1])
            return Cost(turns[end].time - turns[start].time - steps * usual, wasted)
    return None


def restart_cost(records: Sequence[Record], last: Record, usual: float) -> Cost | None:
    """What a rank lost to a restart that came soon after its step `last`.

    It is the time beyond `usual` for each step, until the new process has taken two steps that the
    old one never took. None until it has.
    """
    reached = max(record.step for record in records if record.pid == last.pid)
    restarted = [record for record in records if record.time > last.time and record.pid != last.pid]
    for end in restarted:
        if end.step == reached + 2:
            seconds = end.time - last.time - (end.step - last.step) * usual
            return Cost(seconds, reached + 1 - restarted[0].step)
    return None
