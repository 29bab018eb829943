"""What a trainer's record of its attempts says about the cost of a fault."""

import statistics
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple


class TimedAttempt(NamedTuple):
    """An attempt at a step, and when it ended."""

    time: float
    step: int
    committed: bool
    contributors: int
    computed: int
    contributed: int


class Cost(NamedTuple):
    seconds: float
    wasted_batches: int


def step_seconds(turns: Sequence[TimedAttempt]) -> float:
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
