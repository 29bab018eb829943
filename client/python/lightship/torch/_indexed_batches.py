"""A Loader's batches of a dataset that has len() and indexing."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import count
from typing import Any, NamedTuple

from torch.utils.data import Dataset

from lightship.torch import _random, _workers
from lightship.torch._batches import MISSING, Settings
from lightship.torch._data_order import Cursor, Order
from lightship.torch._sampled_order import SampledOrder
from lightship.torch._steps import Steps


class IndexedBatches:
    """A `Batches`. The dataset is one run of passes, and each batch index has the next samples."""

    def __init__(self, steps: Steps, dataset: Any, sampler: Any, settings: Settings) -> None:
        self._steps = steps
        self._settings = settings
        self._sized = dataset if sampler is None else sampler
        seed = (steps.seed or 0) if settings.shuffle or sampler is not None else None
        self._order = Order(len(self._sized), seed, sampler is not None)
        self._sampled = None if sampler is None else SampledOrder(sampler, dataset, seed or 0)
        steps.data_order.declare(self._order)
        self._forecast = _BatchForecast()
        self._ahead: Iterator[Any] = iter(())
        share = settings.batch_size // steps.data_size
        self._requests = _Requests(
            self._forecast,
            Cursor(self._order, settings.batch_size * steps.batches_per_index),
            settings.batch_size,
            range(steps.data_rank * share, (steps.data_rank + 1) * share),
            # Ranks that run one pass together all need samples, so they read on beyond the last.
            settings.passes if steps.data_size == 1 else None,
            self._sampled,
        )
        slices = BatchSlices(dataset, steps.seed, settings.collate)
        self._loader = _workers.data_loader(
            slices, self._requests, settings.workers, settings.options
        )

    @property
    def current_pass(self) -> int:
        order = self._order._replace(length=len(self._sized))
        cursor = self._steps.data_order.latest(order) or self._fresh(order)
        return cursor.first_unused(*self._steps.position.unused_batches) // order.length

    def enter_step(self) -> None:
        if self._is_over():
            return
        steps = self._steps
        order = self._order._replace(length=len(self._sized))
        # A dataset that grows while it is read has a new order each time.
        if not self._settings.new_order and order == self._order:
            steps.data_order.check(order)
        cursor = steps.data_order.cursor(self._fresh(order), steps.position)
        if cursor != self._requests.cursor:
            self._requests.cursor = cursor
            self._forecast.forget()
        if (passes := self._settings.passes) is not None:
            cut = self._requests.passes is not None
            steps.data_order.stop_at(cursor, passes * order.length, cut=cut)
        if self._sampled is not None:
            digest = self._sampled.digest(self.current_pass)
            steps.data_order.note(steps.position.step, f"its order has the hash {digest}")

    def count(self, batches: list[int]) -> int:
        return 0 if self._is_over() else sum(bool(self._requests.places(each)) for each in batches)

    def fetch(self, batches: list[int]) -> Iterator[Any]:
        if self._is_over():
            yield from [MISSING] * len(batches)
            return
        if batches and not self._forecast.accept(batches, self._steps.position.num_participants):
            self._ahead = iter(self._loader)  # The same workers start over.
        for _ in batches:
            self._forecast.taken += 1
            yield next(iter(next(self._ahead)), MISSING)

    def _is_over(self) -> bool:
        return self._settings.passes is not None and self.current_pass >= self._settings.passes

    def _fresh(self, order: Order) -> Cursor:
        """A Loader that counts its passes starts at the first, and any other by the job's index."""
        size = self._settings.batch_size * self._steps.batches_per_index
        if self._settings.passes is None:
            return Cursor(order, size)
        return Cursor(order, size, *self._steps.position.unused_batches)


class _BatchForecast:
    """Predicts the batch indices of coming steps, so that workers can fetch them ahead.

    It takes one step's indices and adds a fixed stride for each later step. That is right while the
    quorum stays the same. When it is wrong, what was fetched is thrown away.
    """

    def __init__(self) -> None:
        self._first: Sequence[int] = ()
        self._stride = 0
        self._last_start = -1
        self.taken = 0

    def __iter__(self) -> Iterator[int]:
        return map(self._at, count())

    def forget(self) -> None:
        self._first = ()

    def accept(self, wanted: Sequence[int], replicas: int) -> bool:
        """Whether `wanted` comes next. If not, the forecast begins anew with it."""
        seen, self._last_start = wanted[0] - self._last_start, wanted[0]
        if self._first and all(self._at(self.taken + n) == i for n, i in enumerate(wanted)):
            return True
        # Guess that all replicas have equal shares. If the last guess failed after a single step,
        # use the stride that was seen instead.
        failed_at_once = self.taken == len(self._first) > 0 and seen > 0
        self._stride = seen if failed_at_once else len(wanted) * replicas
        self._first, self.taken = wanted, 0
        return False

    def _at(self, position: int) -> int:
        step, offset = divmod(position, len(self._first))
        return self._first[offset] + step * self._stride


class Request(NamedTuple):
    """One rank's slice of one batch: the samples at `places` in the run of `order`."""

    key: tuple[int, ...]  # It seeds the reading.
    order: Order
    places: Sequence[int]


@dataclass
class _Requests:
    """The sampler. It stays in the trainer, so workers need not hear when the cursor changes."""

    forecast: _BatchForecast
    cursor: Cursor
    batch_size: int
    offsets: range
    passes: int | None
    sampled: SampledOrder | None

    def places(self, batch: int) -> list[int]:
        index, turn = divmod(batch, self.cursor.size // self.batch_size)
        start = turn * self.batch_size + self.offsets.start
        places = self.cursor.places(index, range(start, start + len(self.offsets)))
        if self.passes is None:
            return places
        return [place for place in places if place < self.passes * self.cursor.order.length]

    def __iter__(self) -> Iterator[Request]:
        for batch in self.forecast:
            order, places = self.cursor.order, self.places(batch)
            if self.sampled is not None:
                order, places = Order(self.sampled.bound, None), [*map(self.sampled.at, places)]
            yield Request((batch, self.offsets.start), order, places)


@dataclass
class BatchSlices(Dataset[Any]):
    """Fetches what a request names, as a list of one batch or none. Workers get a copy."""

    dataset: Any
    seed: int | None
    collate: Callable[[list[Any]], Any]

    def __getitem__(self, request: Request) -> list[Any]:
        if self.seed is not None:
            _random.seed_torch(self.seed, "data", *request.key)
        if not (samples := [*map(request.order.at, request.places)]):
            return []
        if fetch_many := getattr(self.dataset, "__getitems__", None):
            return [self.collate(fetch_many(samples))]
        return [self.collate([self.dataset[sample] for sample in samples])]
