"""When a run's loss first fell to a goal, and how soon it would have without faults."""

from collections.abc import Iterable
from itertools import accumulate
from typing import NamedTuple

# One batch's loss is mostly noise, so a run's loss is the mean over this many steps.
WINDOW = 100


class Point(NamedTuple):
    time: float
    step: int
    loss: float


def curve(points: Iterable[Point]) -> list[Point]:
    """One point for each step: when it was first committed, and the mean of its losses."""
    steps: dict[int, list[Point]] = {}
    for point in points:
        steps.setdefault(point.step, []).append(point)
    return [
        Point(min(p.time for p in each), step, sum(p.loss for p in each) / len(each))
        for step, each in sorted(steps.items())
    ]


def smoothed(steps: list[Point]) -> list[Point]:
    sums = [0, *accumulate(point.loss for point in steps)]
    return [
        steps[end - 1]._replace(loss=(sums[end] - sums[end - WINDOW]) / WINDOW)
        for end in range(WINDOW, len(sums))
    ]


def reached(points: Iterable[Point], goal: float) -> Point | None:
    return next((point for point in smoothed(curve(points)) if point.loss <= goal), None)


def seconds_with(missing: float, with_all: float, with_one_fewer: float) -> float:
    """The length of a run without faults that has one replica fewer for that share of its time."""
    return 1 / ((1 - missing) / with_all + missing / with_one_fewer)
