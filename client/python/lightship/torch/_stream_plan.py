"""Which samples of a stream have been committed, and who reads which next. It does no I/O.

A *visit* is one shard in one pass. A *seat* is one data rank's slice of the n-th batch of a step,
whichever replica has that batch. Each seat belongs to a *track*, which reads one visit after
another. A track has a single seat, unless there are more seats than shards to read. All
replicas hold the same plan, and change it alike at each commit.
"""

import copy
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import count
from typing import Any, NamedTuple

from lightship.torch import _random

# Where a range of samples stops if it takes in all the rest of its shard.
END = 2**62


class Seat(NamedTuple):
    data_rank: int
    slot: int  # The batch's place among the step's batches.


class Visit(NamedTuple):
    """`number` counts through the shards of the first pass, and then through those of the next."""

    number: int
    used: tuple[tuple[int, int], ...] = ()  # The committed ranges, in order and apart.
    mark: bytes = b""  # Lets a reader start at or before the first unused sample.

    @property
    def first_unused(self) -> int:
        return self.used[0][1] if self.used and self.used[0][0] == 0 else 0

    def unused(self) -> list[tuple[int, int]]:
        edges = [0, *(edge for each in self.used for edge in each), END]
        return [(a, b) for a, b in zip(edges[::2], edges[1::2], strict=True) if a < b]

    def using(self, start: int, stop: int) -> "Visit":
        merged: list[tuple[int, int]] = []
        for a, b in sorted([*self.used, (start, stop)]):
            if merged and a <= merged[-1][1]:
                a, b = merged[-1][0], max(b, merged.pop()[1])
            merged.append((a, b))
        return self._replace(used=tuple(merged))


class Run(NamedTuple):
    """Consecutive samples of one visit, which is at `place` on its route."""

    place: int
    visit: int
    start: int
    stop: int


class Span(NamedTuple):
    """All that a seat has read in a step: from a sample on its route to one further along."""

    first_place: int
    start: int
    last_place: int
    stop: int
    mark: bytes


# Gets a visit, a range of its samples, and whether they are wanted or only to be passed over.
# Returns the shard's length if that is at most the range's stop, and otherwise None.
Reach = Callable[[Visit, int, int, bool], int | None]


@dataclass(frozen=True)
class Route:
    """The visits that one track can read in a step without meeting another track.

    After its own come some that nobody holds. Those are divided into rows with a column for each
    track. The column changes from row to row, so that no track meets only the empty shards.
    """

    own: tuple[Visit, ...]
    spare: tuple[Visit, ...]
    next_number: int
    column: int
    columns: int
    limit: int  # No visit from this number on is read.

    def __iter__(self) -> Iterator[Visit]:
        yield from self.own
        for row in count():
            turn = row and _random.derive("row", row)
            n = row * self.columns + (self.column + turn) % self.columns
            beyond = n - len(self.spare)
            visit = self.spare[n] if beyond < 0 else Visit(self.next_number + beyond)
            if visit.number >= self.limit:
                return
            yield visit

    def select(self, skip: int, wanted: int, reach: Reach) -> list[Run]:
        """The `wanted` unused samples after the first `skip`, or fewer if the route ends."""
        runs = []
        for place, visit in enumerate(self):
            for start, stop in visit.unused():
                if skip:
                    length = reach(visit, start, passed := min(stop, start + skip), False)
                    if length is not None:
                        skip -= max(0, length - start)
                        break
                    skip, start = skip - (passed - start), passed
                    if start == stop:
                        continue
                length = reach(visit, start, stop := min(stop, start + wanted), True)
                runs.append(Run(place, visit.number, start, stop if length is None else END))
                wanted -= (stop if length is None else max(length, start)) - start
                if not wanted:
                    return runs
                if length is not None:
                    break
        return runs


class Reading(NamedTuple):
    """A track's samples are dealt in rounds of `seats` blocks. A seat gets the block `turn`."""

    track: int
    route: Route
    turn: int
    seats: int


@dataclass
class _Track:
    name: int  # It stays the same while other tracks come and go.
    seats: list[Seat]
    # The visit being read, and the next, so that a worker can open that ahead of time.
    visits: list[Visit] = field(default_factory=list)


class StreamPlan:
    """One stream's state. A seat keeps its track for as long as it can, so that none reopens."""

    def __init__(self, shards: int) -> None:
        self._shards = shards
        self._limit = END
        self._tracks: list[_Track] = []
        # The visits that no track holds: these, in order, and all from the number on.
        self._spare: list[Visit] = []
        self._next_number = 0
        self.slots = self.data_size = 0
        self._places: dict[Seat, tuple[int, int]] = {}

    @property
    def current_pass(self) -> int:
        """The first pass that has a shard which has not been committed to its end."""
        held = (visit.number for track in self._tracks for visit in track.visits)
        return min(self._first_free(), *held, END) // self._shards

    def limited(self, passes: int | None) -> "StreamPlan":
        """The plan that reads only so many passes. It is this one if nothing changes."""
        limit = END if passes is None else min(END, passes * self._shards)
        if limit == self._limit:
            return self
        plan = copy.deepcopy(self)
        plan.set_limit(limit)
        return plan

    def set_limit(self, limit: int) -> None:
        self._limit = limit
        self._regroup()

    def seat(self, slots: int, data_size: int) -> None:
        """Makes room for steps of `slots` batches, each in `data_size` slices."""
        if (slots, data_size) == (self.slots, self.data_size):
            return
        self.slots, self.data_size = slots, data_size
        seats = self._seats()
        if len(seats) > self._shards or any(len(track.seats) > 1 for track in self._tracks):
            self._regroup()
            return
        unseated = set(seats)
        for track in self._tracks:
            if track.seats[0] not in unseated:
                self._release(track.visits)
        self._tracks = [track for track in self._tracks if track.seats[0] in unseated]
        unseated -= {track.seats[0] for track in self._tracks}
        names = count(max((track.name + 1 for track in self._tracks), default=0))
        self._tracks += [_Track(next(names), [seat]) for seat in sorted(unseated)]
        self._tracks.sort(key=lambda track: track.seats)
        self._deal()

    def reading(self, seat: Seat) -> Reading | None:
        """What a seat reads in this step. None if the last pass has nothing left for its slot.

        A seat beyond `slots`, as after a join, borrows a block that follows those of a track's own
        seats. It gets a track of its own with the commit.
        """
        if seat in self._places:
            column, turn = self._places[seat]
        elif seat.slot < self.slots or not self._tracks:
            return None
        else:
            extra = (seat.slot - self.slots) * self.data_size + seat.data_rank
            turn, column = divmod(extra, len(self._tracks))
            turn += len(self._tracks[column].seats)
        track = self._tracks[column]
        return Reading(track.name, self._route(column), turn, len(track.seats))

    def commit(self, spans: Mapping[Seat, Span]) -> None:
        """Takes what the seats have read in a committed step."""
        by_track: dict[int, list[Span]] = {}
        routes: dict[int, Route] = {}
        for seat, span in spans.items():
            reading = self.reading(seat)
            assert reading is not None
            by_track.setdefault(reading.track, []).append(span)
            routes[reading.track] = reading.route
        taken: set[int] = set()
        for track in self._tracks:
            if track.name in by_track:
                visits = _visits_after(routes[track.name], sorted(by_track[track.name]))
                taken.update(visit.number for visit in visits[len(track.visits) :])
                track.visits = [visit for visit in visits if visit.first_unused < END]
        if taken:
            passed_over = range(self._next_number, max(taken) + 1)
            self._spare += map(Visit, passed_over)
            self._spare = [visit for visit in self._spare if visit.number not in taken]
            self._next_number += len(passed_over)
        self._deal()

    def save(self) -> list[Any]:
        """Lists, numbers and strings, for JSON."""
        tracks = [[t.name, [*map(list, t.seats)], _saved(t.visits)] for t in self._tracks]
        numbers = [self._limit, self._next_number, self.slots, self.data_size]
        return [*numbers, _saved(self._spare), tracks]

    def load(self, saved: list[Any]) -> None:
        self._limit, self._next_number, self.slots, self.data_size, spare, tracks = saved
        self._spare = _loaded(spare)
        self._tracks = [
            _Track(name, [Seat(*seat) for seat in seats], _loaded(visits))
            for name, seats, visits in tracks
        ]
        self._index()

    def _seats(self) -> list[Seat]:
        """Neighbours in this order are mostly in one process, where sharing a track is free."""
        return [Seat(rank, slot) for rank in range(self.data_size) for slot in range(self.slots)]

    def _route(self, column: int) -> Route:
        # Ranks that run one pass together all need samples, so they read on beyond the last pass.
        limit = self._limit if self.data_size == 1 else END
        own, columns = tuple(self._tracks[column].visits), len(self._tracks)
        return Route(own, tuple(self._spare), self._next_number, column, columns, limit)

    def _regroup(self) -> None:
        """Divides the seats evenly between as many tracks as can have different shards."""
        for track in self._tracks:
            self._release(track.visits)
        seats = self._seats()
        self._tracks = [_Track(name, []) for name in range(min(len(seats), self._shards))]
        for index, seat in enumerate(seats):
            self._tracks[index * len(self._tracks) // len(seats)].seats.append(seat)
        self._deal()

    def _deal(self) -> None:
        """Gives each track two visits, and ends the tracks for which the last pass has none."""
        for track in self._tracks:
            self._release([visit for visit in track.visits if visit.number >= self._limit])
            track.visits = [visit for visit in track.visits if visit.number < self._limit]
        for wanted in (1, 2):
            for track in self._tracks:
                if len(track.visits) < wanted and self._first_free() < self._limit:
                    track.visits.append(self._take())
        for dry in [track for track in self._tracks if not track.visits]:
            if rich := next((track for track in self._tracks if len(track.visits) > 1), None):
                dry.visits.append(rich.visits.pop())
        self._end_dry_tracks()
        self._index()

    def _end_dry_tracks(self) -> None:
        """Their seats fall idle, since to help another track would mean reading its shard too.

        But the ranks that compute one batch all need samples, so within a slot they do help.
        """
        dry = [seat for track in self._tracks if not track.visits for seat in track.seats]
        self._tracks = [track for track in self._tracks if track.visits]
        by_slot: dict[int, list[_Track]] = {}
        for track in self._tracks if dry else ():
            for seat in track.seats:
                by_slot.setdefault(seat.slot, []).append(track)
        for seat in dry:
            if seat.slot in by_slot:
                min(by_slot[seat.slot], key=lambda track: len(track.seats)).seats.append(seat)

    def _index(self) -> None:
        for track in self._tracks:
            track.seats.sort()
        self._places = {
            seat: (column, turn)
            for column, track in enumerate(self._tracks)
            for turn, seat in enumerate(track.seats)
        }

    def _first_free(self) -> int:
        return self._spare[0].number if self._spare else self._next_number

    def _take(self) -> Visit:
        if self._spare:
            return self._spare.pop(0)
        self._next_number += 1
        return Visit(self._next_number - 1)

    def _release(self, visits: list[Visit]) -> None:
        if visits:
            self._spare = sorted(self._spare + visits)


def _visits_after(route: Route, spans: list[Span]) -> list[Visit]:
    """A route's own visits, and any others that the spans reach, with the spans marked as used."""
    reached = max(len(route.own), *(span.last_place + 1 for span in spans))
    visits = [visit for _, visit in zip(range(reached), route, strict=False)]
    for first, start, last, stop, mark in spans:
        for place in range(first, last + 1):
            visits[place] = visits[place].using(
                start if place == first else 0, stop if place == last else END
            )
        # A mark beyond a sample that a lost replica had would be of no use to its next reader.
        if mark and stop <= visits[last].first_unused:
            visits[last] = visits[last]._replace(mark=mark)
    return visits


def _saved(visits: list[Visit]) -> list[Any]:
    return [[number, [*map(list, used)], mark.hex()] for number, used, mark in visits]


def _loaded(saved: list[Any]) -> list[Visit]:
    return [Visit(n, tuple(map(tuple, used)), bytes.fromhex(mark)) for n, used, mark in saved]
