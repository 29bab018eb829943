"""The two kinds of row in the table of results."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

JOIN_MS = 5


class Times(NamedTuple):
    what: str
    who: str
    seconds: Sequence[float]


class Target(NamedTuple):
    what: str
    value: float
    at_most: float = math.inf
    at_least: float = -math.inf


Rows = Iterator[Times | Target]


def amount(length: int) -> str:
    """Bytes to three digits, in GiB from one on and in decimal units below."""
    units = [("GiB", 1 << 30), ("MB", 10**6), ("kB", 10**3), ("B", 1)]
    return next(f"{length / size:.3g} {unit}" for unit, size in units if length >= size)
