"""Turns a step's batch indices into data."""

import os
from collections.abc import Callable, Iterator, Sequence, Sized
from dataclasses import dataclass
from functools import partial
from itertools import count
from typing import Any, NamedTuple, cast

import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset, default_collate

from lightship import _options
from lightship._errors import UsageError
from lightship._extension import native
from lightship.torch import _random
from lightship.torch._data_order import Cursor, Order
from lightship.torch._steps import StepsOwner

_NOT_PASSED_ON = ("sampler", "batch_sampler", "drop_last", "generator", "in_order")


class Loader:
    """Yields this rank's slice of each batch that the current step has to compute.

    The dataset is read as one endless run of passes, and batch `i` is the `i`-th `batch_size`
    samples of it. So a batch is the same on whichever replica computes it, none is short, and every
    pass has each sample once. After a change of `batch_size` the run goes on from the same sample.
    """

    def __init__(
        self,
        replica: StepsOwner,
        dataset: Dataset[Any] | Sequence[Any],
        batch_size: int,
        *,
        shuffle: bool = True,
        num_workers: int = 0,
        collate_fn: Callable[[list[Any]], Any] | None = None,
        worker_init_fn: Callable[[int], None] | None = None,
        new_order: bool = False,
        **options: Any,
    ) -> None:
        """The data-parallel ranks of a replica divide `batch_size` between them.

        `replica` is a Replica, a LocalSGD or a DiLoCo, and `dataset` has len() and indexing. With
        `shuffle` each pass has a new order, which the replica's `seed` picks. A heal or a resume
        with another length, `shuffle` or `seed` is refused, unless `new_order` allows it.

        The other keywords are DataLoader's, less those that choose a batch's samples. Workers are
        always persistent.
        """
        size = _options.integer("batch_size", batch_size)
        try:
            self.__steps = replica.__lightship_steps__()
        except AttributeError:
            raise UsageError(
                "a Loader's first argument must be a Replica, a LocalSGD or a DiLoCo"
            ) from None
        _check(dataset, size, self.__steps.data_size, options)
        self._forecast = _BatchForecast()
        self._ahead: Iterator[Any] = iter(())
        self.__dataset = cast(Sized, dataset)
        self.__size = size
        self.__order = Order(len(self.__dataset), (self.__steps.seed or 0) if shuffle else None)
        self.__new_order = new_order
        self.__steps.data_order.declare(self.__order)
        share = size // self.__steps.data_size
        first = self.__steps.data_rank * share
        self.__requests = _Requests(
            self._forecast,
            Cursor(self.__order, size * self.__steps.batches_per_index),
            size,
            range(first, first + share),
        )
        slices = _BatchSlices(dataset, self.__steps.seed, collate_fn or default_collate)
        generator = torch.Generator()  # Or restarting the workers would use torch's global one.
        generator.seed()
        self._loader = DataLoader(
            slices,
            batch_size=None,
            sampler=self.__requests,
            num_workers=num_workers,
            collate_fn=_unchanged,
            worker_init_fn=partial(_start_worker, os.getpid(), worker_init_fn),
            generator=generator,
            **{**options, "persistent_workers": num_workers > 0},
        )

    def __len__(self) -> int:
        """The number of batches to compute now."""
        self.__find_place()
        return len(self.__steps.batches())

    def __iter__(self) -> Iterator[Any]:
        # An idle replica must follow a change of the batch size too, though it may never iterate.
        self.__find_place()
        return self.__read()

    def __read(self) -> Iterator[Any]:
        position = self.__steps.position
        if not position.in_step:
            raise UsageError(
                "a Loader has batches only during a step; use it inside "
                "`for step in replica.steps(n):`, and a DataLoader for evaluation"
            )
        self.__find_place()
        batches = self.__steps.batches()
        indices = batches[:]  # A slice does not count as taking the batches.
        if indices and not self._forecast.accept(indices, position.num_participants):
            self._ahead = iter(self._loader)  # The same workers start over.
        taking = iter(batches)
        for _ in indices:
            self._forecast.taken += 1
            data = next(self._ahead)
            next(taking)  # Seeds torch, and so comes after the dataset's own use of it.
            yield data
        next(taking, None)

    def __find_place(self) -> None:
        steps = self.__steps
        if not steps.position.in_step:
            return
        order = self.__order._replace(length=len(self.__dataset))
        # A dataset that grows while it is read has a new order each time.
        if not self.__new_order and order == self.__order:
            steps.data_order.check(order)
        size = self.__size * steps.batches_per_index
        cursor = steps.data_order.cursor(order, size, steps.position)
        if cursor != self.__requests.cursor:
            self.__requests.cursor = cursor
            self._forecast.forget()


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


class _Request(NamedTuple):
    """One rank's slice of one batch."""

    batch: int
    first_offset: int
    order: Order
    places: list[int]


@dataclass
class _Requests:
    """The sampler. It stays in the trainer, so workers need not hear when the cursor changes."""

    forecast: _BatchForecast
    cursor: Cursor
    batch_size: int
    offsets: range

    def __iter__(self) -> Iterator[_Request]:
        for batch in self.forecast:
            index, turn = divmod(batch, self.cursor.size // self.batch_size)
            start = turn * self.batch_size + self.offsets.start
            places = self.cursor.places(index, range(start, start + len(self.offsets)))
            yield _Request(batch, self.offsets.start, self.cursor.order, places)


@dataclass
class _BatchSlices(Dataset[Any]):
    """Fetches what a request names. Workers get a copy."""

    dataset: Any
    seed: int | None
    collate: Callable[[list[Any]], Any]

    def __getitem__(self, request: _Request) -> Any:
        if self.seed is not None:
            _random.seed_torch(self.seed, "data", request.batch, request.first_offset)
        samples = [_sample(request.order, place) for place in request.places]
        if fetch_many := getattr(self.dataset, "__getitems__", None):
            return self.collate(fetch_many(samples))
        return self.collate([self.dataset[sample] for sample in samples])


def _sample(order: Order, place: int) -> int:
    passes, place = divmod(place, order.length)
    if order.seed is None:
        return place
    return _random.shuffled(place, order.length, _random.derive(order.seed, "pass", passes))


def _check(dataset: object, batch_size: int, ranks: int, options: dict[str, Any]) -> None:
    if isinstance(dataset, IterableDataset | DataLoader) or not isinstance(dataset, Sized):
        raise UsageError(
            f"a Loader needs a dataset with len() and indexing, not this {type(dataset).__name__}; "
            "for a stream, read the batches that replica.batches() lists"
        )
    if len(dataset) == 0:
        raise UsageError("the dataset is empty")
    if batch_size <= 0 or batch_size % ranks:
        raise UsageError(
            f"batch_size is {batch_size}; it must be a positive multiple of {ranks}, since the "
            "data-parallel ranks of a replica divide each batch"
        )
    for name in options.keys() & _NOT_PASSED_ON:
        raise UsageError(f"a Loader takes no {name}: the job decides which samples form a batch")


def _unchanged(batch: Any) -> Any:
    return batch


def _start_worker(trainer: int, then: Callable[[int], None] | None, worker: int) -> None:
    """Has a worker ignore any SIGTERM that is not from its trainer, and then calls `then`.

    A scheduler signals every process, and a draining trainer still needs its workers.
    """
    native.heed_sigterm_only_from(trainer)
    if then is not None:
        then(worker)
