"""Which samples each batch index stands for. That is part of the state, like the indices used."""

import bisect
import logging
from collections.abc import Hashable, Sequence
from dataclasses import astuple, dataclass, field, replace
from typing import Any, NamedTuple

from lightship import _mailbox
from lightship._errors import StateError
from lightship.torch import _random
from lightship.torch._position import Position

# A program that makes ever new datasets forgets where it was in those before the latest so many.
_MOST_CURSORS = 64


class Order(NamedTuple):
    """What decides the endless run of passes over a dataset."""

    length: int
    seed: int | None  # None without shuffling.
    sampled: bool = False  # The program's own sampler orders each pass.

    def at(self, place: int) -> int:
        """The sample at a place in the run, unless it is `sampled`."""
        passes, place = divmod(place, self.length)
        if self.seed is None:
            return place
        return _random.shuffled(place, self.length, _random.derive(self.seed, "pass", passes))

    def __str__(self) -> str:
        if self.sampled:
            return f"a sampler of length {self.length}, with the seed {self.seed}"
        how = "in order" if self.seed is None else f"shuffled with the seed {self.seed}"
        return f"a dataset of length {self.length}, {how}"


def place_among(index: int, returned: list[int], next_index: int) -> int:
    """How many unused batch indices come before this one."""
    return bisect.bisect_left(returned, index) + max(0, index - next_index)


@dataclass(frozen=True)
class Cursor:
    """Maps batch indices to places in the run of one `Order`.

    When it was made, the indices in `returned` and all from `next_index` on were unused, and so
    were the places in `gaps` and all from `next_place` on. Each index takes the next `size` places.
    One that is `resting` has come to the end of a Loader's passes, and indices take none.
    """

    order: Order
    size: int
    returned: list[int] = field(default_factory=list)
    next_index: int = 0
    gaps: list[tuple[int, int]] = field(default_factory=list)
    next_place: int = 0
    resting: bool = False

    def places(self, index: int, offsets: range) -> list[int]:
        """The places at these offsets of an index."""
        return [place for span in self._spans(index, offsets) for place in range(*span)]

    def resized(self, size: int, returned: list[int], next_index: int) -> "Cursor":
        """The cursor that goes on from here with another size, given the indices now unused."""
        if self.resting:
            return Cursor(self.order, size, returned, next_index, self.gaps, self.next_place)
        gaps = [span for index in returned for span in self._spans(index, range(self.size))]
        *later, (next_place, _) = self._spans(next_index, range(self._gap_places() + 1))
        return replace(
            self,
            size=size,
            returned=returned,
            next_index=next_index,
            gaps=gaps + later,
            next_place=next_place,
        )

    def first_unused(self, returned: list[int], next_index: int) -> int:
        """The earliest place that no commit has used, given the indices that none has."""
        if self.resting:
            returned, next_index = self.returned, self.next_index
        return self.places(min([*returned, next_index]), range(1))[0]

    def _gap_places(self) -> int:
        return sum(stop - start for start, stop in self.gaps)

    def _spans(self, index: int, offsets: range) -> list[tuple[int, int]]:
        turn = place_among(index, self.returned, self.next_index)
        skip, count = turn * self.size + offsets.start, len(offsets)
        spans = []
        for start, stop in self.gaps:
            if taken := max(0, min(count, stop - start - skip)):
                spans.append((start + skip, start + skip + taken))
            skip, count = max(0, skip - (stop - start)), count - taken
        start = self.next_place + skip
        return [*spans, (start, start + count)] if count else spans


class Continuity:
    """Notices a Loader that, after a heal or a resume, stands in for one that read other data."""

    def __init__(self) -> None:
        self._made: set[Hashable] = set()
        # What this program had a Loader for when state was last loaded, and what was being read
        # when that state was saved.
        self._made_at_load: set[Hashable] = set()
        self._read_at_save: Sequence[Hashable] = []

    def declare(self, data: Hashable) -> None:
        """Notes that the program has made a Loader, which it may read now or in a later phase."""
        self._made.add(data)

    def loaded(self, being_read: Sequence[Hashable]) -> None:
        self._read_at_save, self._made_at_load = being_read, set(self._made)

    def check(self, data: Hashable) -> None:
        """For data that the run has not read before. Raises, warns or does nothing."""
        lacking = [saved for saved in self._read_at_save if saved not in self._made]
        if not lacking:
            return
        change = (
            f"this Loader reads {data}, but the run so far has read {lacking[0]}, so samples may "
            "be repeated and skipped. Use the same dataset, shuffle and seed, or pass "
            "new_order=True to the Loader if the change is meant"
        )
        if data in self._made_at_load:
            raise StateError(change)
        # It was made in the loop, perhaps for a phase that begins at this very step.
        self._read_at_save = []
        _mailbox.log(logging.WARNING, change)


class DataOrder:
    """The cursors of a rank's Loaders. All replicas change them alike, in the same steps."""

    def __init__(self) -> None:
        self._cursors: list[tuple[Cursor, int]] = []  # Each with the step that last read it.
        self._continuity = Continuity()
        # A step, and what it has read so far, in that order.
        self._reached: tuple[int, list[Cursor | str]] = -1, []
        self._stops: dict[Order, tuple[int, bool]] = {}

    def declare(self, order: Order) -> None:
        """Notes that the program has made a Loader, which it may read now or in a later phase."""
        self._continuity.declare(order)

    def check(self, order: Order) -> None:
        """Raises if a Loader seems to stand in for one that read in another order."""
        if self.latest(order) is None:
            self._continuity.check(order)

    def latest(self, order: Order) -> Cursor | None:
        """The cursor by which that order was last read, if it has been."""
        return next((c for c, _ in reversed(self._cursors) if c.order == order), None)

    def cursor(self, fresh: Cursor, position: Position) -> Cursor:
        """The cursor for this step, which is `fresh` if the run has none for its order.

        One of another size is resized, unless the step reads both. One that rests goes on.
        """
        step = position.step
        alike = [entry for entry in self._cursors if entry[0].order == fresh.order]
        exact = [entry for entry in alike if entry[0].size == fresh.size]
        if exact and exact[0][1] == step:
            return exact[0][0]
        found = next(iter(exact + [entry for entry in alike if entry[1] != step]), None)
        if found is None:
            cursor = fresh
        else:
            self._cursors.remove(found)
            cursor = found[0]
            if cursor.resting or not exact:
                cursor = cursor.resized(fresh.size, *position.unused_batches)
        self._cursors = [*self._cursors[1 - _MOST_CURSORS :], (cursor, step)]
        self.note(step, cursor)
        return cursor

    def stop_at(self, cursor: Cursor, place: int, *, cut: bool) -> None:
        """Notes where a Loader's passes end. With `cut`, this step's batches end there too."""
        self._stops[cursor.order] = place, cut

    def after_commit(self, position: Position) -> None:
        """Has a cursor rest at the end of its passes, for a later Loader with more of them."""
        stops, self._stops = self._stops, {}
        for n, (cursor, step) in enumerate(self._cursors):
            if cursor.order not in stops:
                continue
            unused, (stop, cut) = position.unused_batches, stops[cursor.order]
            if cursor.first_unused(*unused) >= stop:
                rest = replace(cursor.resized(cursor.size, *unused), resting=True)
                self._cursors[n] = replace(rest, gaps=[], next_place=stop) if cut else rest, step

    def note(self, step: int, reading: Cursor | str) -> None:
        """Adds to what `describe` says of a step."""
        if self._reached[0] != step:
            self._reached = step, []
        if reading not in self._reached[1]:
            self._reached[1].append(reading)

    def describe(self, step: int, next_index: int | None = None) -> str:
        """How a step reads its data, and with `next_index` where, Loader by Loader.

        A replica that has no batch may not reach them all, so its text is the start of the others'.
        """
        parts = []
        for reading in self._reached[1] if self._reached[0] == step else ():
            if isinstance(reading, str):
                parts.append(reading)
                continue
            parts.append(f"{reading.size} at a time from {reading.order}")
            if next_index is not None:
                parts[-1] += f" (at sample {reading.places(next_index, range(1))[0]})"
        return " and ".join(parts)

    def save(self) -> list[Any]:
        # Earlier releases know only the first two fields of an Order, and six of a Cursor.
        return [
            (each.order[: 2 + each.order.sampled], *astuple(each)[1 : 6 + each.resting], step)
            for each, step in self._cursors
        ]

    def load(self, saved: Sequence[Any] | None) -> None:
        if saved is None:
            return
        last = max((step for *_, step in saved), default=0)
        # Here no step has read them yet, so they count back from -1.
        self._cursors = [(Cursor(Order(*o), *rest), step - last - 1) for o, *rest, step in saved]
        self._reached = -1, []
        self._continuity.loaded([cursor.order for cursor, step in self._cursors if step == -1])
