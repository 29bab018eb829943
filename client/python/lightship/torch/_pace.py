"""How many of a window's inner steps a slow DiLoCo replica leaves out, and what its work weighs."""

from collections import deque
from statistics import median


class Pace:
    """A replica leaves out one run of inner steps, round the point at which it sends its progress.

    So it sends, and ends its window, at about the same time as the fastest replica. It always makes
    the first and the last inner step, by which a Stream knows what the window has read.
    """

    def __init__(self, length: int, delay: int, fragments: int) -> None:
        self._length = length
        self._delay = delay
        # The least `seconds` of any replica in the window before, if that is known.
        self.fastest: float | None = None
        self._durations: list[float] = []  # Of this window's inner steps.
        self._before: float | None = None  # What `seconds` was in the window before.
        # What was due and what has been left out in this window, and the fraction of an inner step
        # that earlier windows have left owing.
        self._due, self._left_out, self._owed = 0.0, 0, 0.0
        self._earlier: deque[int] = deque(maxlen=fragments - 1)

    def count(self, seconds: float) -> None:
        """Notes how long an inner step took."""
        self._durations.append(seconds)

    @property
    def seconds(self) -> float | None:
        """The usual inner step of this window. A pause, as for an evaluation, does not move it."""
        return median(self._durations) if self._durations else None

    def to_leave_out(self) -> int:
        own, fastest = self._before or self.seconds, self.fastest
        if not fastest or not own or own <= fastest:
            return 0
        self._due = self._length * (1 - fastest / own) + self._owed
        return max(0, round(self._due))

    def skip(self, done: int, count: int) -> int:
        """How many inner steps to pass over after `done`, so as to leave out `count` in all."""
        end = min(
            self._length - self._delay * (self._length - count) // self._length, self._length - 1
        )
        skipped = end - done if end - count <= done < end else 0
        self._left_out += skipped
        return skipped

    @property
    def left_out(self) -> list[int]:
        """For each window of the last round. Setting it to none starts afresh."""
        return [*self._earlier, self._left_out]

    @left_out.setter
    def left_out(self, windows: list[int]) -> None:
        *earlier, self._left_out = windows or [0]
        self._earlier = deque(earlier, self._earlier.maxlen)

    @property
    def share(self) -> float:
        """The part of its inner steps that this replica has made in the last round."""
        windows = self.left_out
        return 1 - sum(windows) / (len(windows) * self._length)

    def close_window(self) -> None:
        self._earlier.append(self._left_out)
        self._before, self._durations = self.seconds, []
        self._owed = max(-0.5, min(self._due - self._left_out, 0.5))
        self._due, self._left_out = 0, 0
