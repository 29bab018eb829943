"""A Loader's batches of a stream."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

from torch.utils.data import Dataset

from lightship._errors import LightshipError, UsageError
from lightship.torch import _random, _workers
from lightship.torch._batches import MISSING, Settings
from lightship.torch._data_order import Order, place_among
from lightship.torch._shard_reader import ShardReader, first_sample
from lightship.torch._steps import Steps
from lightship.torch._stream import Stream, shard_name
from lightship.torch._stream_cursors import Report
from lightship.torch._stream_plan import END, Reach, Reading, Run, Seat, Span, StreamPlan, Visit

# A fetcher remembers the lengths of so many shards, to count through them without opening them.
_MOST_LENGTHS = 1 << 14


class StreamBatches:
    """A `Batches`. It reads each batch from its seat's track, and reports how far that came."""

    def __init__(self, steps: Steps, stream: Stream, source: object, settings: Settings) -> None:
        """`source` is the object that the program passed."""
        self._steps = steps
        self._settings = settings
        self._order_seed = (steps.seed or 0) if settings.shuffle else None
        order = "in order" if self._order_seed is None else "in a shuffled order"
        seeded = settings.shuffle or stream.shuffle_buffer > 1
        self._key = f"{stream}, {order}" + (f", with the seed {steps.seed or 0}" if seeded else "")
        steps.streams.declare(self._key, source, len(stream.shards))
        fetcher = partial(_Fetcher, stream, steps.seed, self._order_seed, settings.collate)
        # A track must stay with one worker, and a DataLoader would hand out its requests in turn.
        self._feeds = [_Feed(fetcher(), settings, n) for n in range(max(1, settings.workers))]

    @property
    def current_pass(self) -> int:
        return self._steps.streams.current_pass(self._key)

    def enter_step(self) -> None:
        if not self._settings.new_order:
            self._steps.streams.check(self._key)
        self._plan()
        size = self._settings.batch_size * self._steps.batches_per_index
        passes = "" if self._settings.passes is None else f", for {self._settings.passes} passes"
        reading = f"{size} at a time from {self._key}{passes}"
        self._steps.data_order.note(self._steps.position.step, reading)

    def count(self, batches: list[int]) -> int:
        return len(self._requests(self._slots(batches)))

    def fetch(self, batches: list[int]) -> Iterator[Any]:
        steps, passes = self._steps, self._settings.passes
        window, share = steps.batches_per_index, steps.position.share
        requests = self._requests(slots := self._slots(batches))
        reports, rows = steps.streams.reports(self._key), steps.streams.rows(self._key)
        for feed in self._feeds:
            feed.expect([request for request in requests.values() if self._feed(request) is feed])
        for batch, slot in slots.items():
            index, data, span = batch // window, MISSING, None
            if (request := requests.get(batch)) is not None:
                data, span = self._feed(request).take()
                # The span of a DiLoCo window grows with each inner step.
                if request.inner_step and index in reports:
                    span = _joined(reports[index].span, span)
                elif request.inner_step:
                    span = _joined(
                        self._feed(request).span_of(request._replace(inner_step=0)), span
                    )
            if slot < rows:
                all_slots = len(share) * steps.position.num_participants
                reports[index] = Report(slot, all_slots, passes, span)
            yield data

    def _slots(self, batches: list[int]) -> dict[int, int]:
        window, unused = self._steps.batches_per_index, self._steps.position.unused_batches
        return {batch: place_among(batch // window, *unused) for batch in batches}

    def _requests(self, slots: dict[int, int]) -> "dict[int, _Request]":
        """By batch, for those whose seats have something to read."""
        steps, plan = self._steps, self._plan()
        window, share = steps.batches_per_index, steps.position.share
        size, rows = self._settings.batch_size // steps.data_size, steps.streams.rows(self._key)
        return {
            batch: _Request(reading, size, window, batch % window, len(share))
            for batch, slot in slots.items()
            if slot < rows and (reading := plan.reading(Seat(steps.data_rank, slot)))
        }

    def _plan(self) -> StreamPlan:
        return self._steps.streams.plan(self._key, self._settings.passes)

    def _feed(self, request: "_Request") -> "_Feed":
        return self._feeds[request.reading.track % len(self._feeds)]


def _joined(first: Span | None, last: Span | None) -> Span | None:
    if first is None or last is None:
        return first or last
    return last._replace(first_place=first.first_place, start=first.start)


class _Request(NamedTuple):
    """One rank's slice of one batch. A seat's block has `window` of them, one unless in DiLoCo."""

    reading: Reading
    size: int
    window: int
    inner_step: int  # It may be beyond this step's window, in a request for a later step.
    open_shards: int

    def select(self, reach: Reach) -> list[Run]:
        step, inner_step = divmod(self.inner_step, self.window)
        block = step * self.reading.seats + self.reading.turn
        skip = (block * self.window + inner_step) * self.size
        return self.reading.route.select(skip, self.size, reach)


class _Fetched(NamedTuple):
    data: Any  # None if there are no samples.
    samples: int
    account: "_Account"


@dataclass
class _Account:
    """Which samples were fetched, and the lengths of the shards that ended on the way."""

    runs: list[Run] = field(default_factory=list)
    lengths: dict[int, int] = field(default_factory=dict)
    mark: bytes = b""

    def runs_for(self, request: _Request) -> list[Run] | None:
        """The runs that `request` stands for, if they are the ones that were fetched."""

        def reach(visit: Visit, start: int, stop: int, wanted: bool) -> int | None:
            length = self.lengths.get(visit.number)
            return length if length is not None and length <= stop else None

        runs = request.select(reach)
        return runs if [run[1:] for run in runs] == [run[1:] for run in self.runs] else None


@dataclass
class _Forecast:
    """A feed's sampler. It does not refer to the feed, so that the worker ends with the Loader."""

    requests: list[_Request] = field(default_factory=list)
    asked: int = 0  # It counts from the first of `requests`.

    def __iter__(self) -> Iterator[_Request]:
        while True:
            ahead, place = divmod(self.asked, len(self.requests))
            self.asked += 1
            request = self.requests[place]
            yield request._replace(inner_step=request.inner_step + ahead)


class _Feed:
    """One worker, or the trainer itself. It fetches ahead, as if its tracks went on as they are.

    Its sampler always starts from the latest plan. What was fetched from an earlier one is checked
    when its turn comes, and is fetched again if the plan has taken another course.
    """

    def __init__(self, fetcher: "_Fetcher", settings: Settings, number: int) -> None:
        options = dict(settings.options)
        if (start := options.get("worker_init_fn")) is not None:
            options["worker_init_fn"] = partial(_start_as, number, start)
        self._forecast = _Forecast()
        workers = min(1, settings.workers)
        self._loader = _workers.data_loader(fetcher, self._forecast, workers, options)
        self._fetched: Iterator[_Fetched] | None = None
        self._taken = 0  # Of the forecast's requests.

    def expect(self, requests: list[_Request]) -> None:
        """Sets what the next calls of `take` return."""
        self._forecast.requests = requests
        self._forecast.asked -= self._taken
        self._taken = 0

    def take(self) -> tuple[Any, Span | None]:
        request = self._forecast.requests[self._taken]
        # After an error, the next call starts afresh.
        ahead, self._fetched = self._fetched, None
        if ahead is None or (runs := (fetched := next(ahead)).account.runs_for(request)) is None:
            self._forecast.asked = self._taken
            fetched = next(ahead := iter(self._loader))
            runs = fetched.account.runs
        self._fetched = ahead
        self._taken += 1
        data = fetched.data if fetched.samples else MISSING
        if not runs:
            return data, None
        first, last = runs[0], runs[-1]
        return data, Span(first.place, first.start, last.place, last.stop, fetched.account.mark)

    def span_of(self, request: _Request) -> Span | None:
        """Fetches a batch out of turn, to learn where a window began before a resume or a heal."""
        before = self._forecast.requests, self._taken
        self._forecast.requests, self._taken, self._fetched = [request], 0, None
        try:
            return self.take()[1]
        finally:
            (self._forecast.requests, self._taken), self._fetched = before, None


def _start_as(number: int, start: Callable[[int], None], _: int) -> None:
    start(number)


@dataclass
class _Fetcher(Dataset[Any]):
    """Fetches what a request names. A worker gets a copy, and keeps its shards open."""

    stream: Stream
    seed: int | None
    order_seed: int | None
    collate: Callable[[list[Any]], Any]
    # Both are by visit, with the latest at the end.
    readers: dict[int, ShardReader] = field(default_factory=dict)
    lengths: dict[int, int] = field(default_factory=dict)

    def __getitem__(self, request: _Request) -> _Fetched:
        account = _Account()
        samples: list[Any] = []
        empty: set[int] = set()

        def reach(visit: Visit, start: int, stop: int, wanted: bool) -> int | None:
            length = self.lengths.get(visit.number)
            if length is None or (wanted and start < length):
                reader = self._reader(visit, start if wanted else END, request.size)
                while reader.position < stop and reader.has_more():
                    number, sample = reader.position, reader.take()
                    if wanted and number >= start:
                        samples.append(sample)
                if reader.has_more():
                    account.mark = reader.mark() if wanted else b""
                    self.readers[visit.number] = reader  # One that has failed is not put back.
                    return None
                length = self.lengths[visit.number] = reader.position
            account.lengths[visit.number] = length
            empty.update([] if length else [self._shard(visit.number)])
            if len(empty) == len(self.stream.shards):
                raise UsageError(f"there are no samples in {self.stream}")
            return length if length <= stop else None

        account.runs = request.select(reach)
        while len(self.readers) > request.open_shards:
            self.readers.pop(next(iter(self.readers))).close()
        while len(self.lengths) > _MOST_LENGTHS:
            del self.lengths[next(iter(self.lengths))]
        data = self._collate(samples, account.runs) if samples else None
        return _Fetched(data, len(samples), account)

    def _reader(self, visit: Visit, first_wanted: int, size: int) -> ShardReader:
        """The open reader, unless it is too far on or the visit's mark is a shorter way."""
        if (reader := self.readers.pop(visit.number, None)) is not None:
            behind = reader.position < visit.first_unused
            if reader.position <= first_wanted and not (
                behind and reader.position < first_sample(self.stream, visit.mark)
            ):
                return reader
            reader.close()
        shard, pass_number = self._shard(visit.number), visit.number // len(self.stream.shards)
        return ShardReader(
            self.stream, shard, pass_number, seed=self.seed, mark=visit.mark, mark_every=size
        )

    def _shard(self, visit: int) -> int:
        return Order(len(self.stream.shards), self.order_seed).at(visit)

    def _collate(self, samples: list[Any], runs: list[Run]) -> Any:
        if self.seed is not None:
            _random.seed_torch(self.seed, "stream batch", runs[0].visit, runs[0].start)
        try:
            return self.collate(samples)
        except Exception as error:
            shards = dict.fromkeys(self._shard(run.visit) for run in runs)
            names = " and ".join(shard_name(self.stream, shard) for shard in [*shards][:3])
            why = f"{type(error).__name__}: {error}"
            raise LightshipError(f"cannot make a batch from {names}: {why}") from error
