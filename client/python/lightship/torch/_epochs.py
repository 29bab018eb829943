"""Reads a framework's own DataLoader in epochs, with each step's batches shared among the replicas.

Unlike a Loader's, these batches are the very ones that the DataLoader would give, and a step ends
with its epoch. So a script trains as it would in one process.
"""

import contextlib
import random
import sys
import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass
from functools import partial
from itertools import islice
from typing import Any, NamedTuple, Protocol

import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset

from lightship._errors import UsageError
from lightship.torch import _random, _workers
from lightship.torch._data_order import place_among
from lightship.torch._loader import Loader
from lightship.torch._replica import Replica
from lightship.torch._stream import Stream, as_stream

_DRAWING_SECONDS = 600.0
_PASSED_ON = ("worker_init_fn", "prefetch_factor", "timeout", "multiprocessing_context")


@dataclass
class Progress:
    """Where a run is. It is the same on all replicas, and heals and checkpoints carry it."""

    seed: int
    step: int = 0  # The updates so far.
    epoch: int = 0
    batch: int = 0  # The committed batches of this epoch.
    epoch_ended: bool = False  # The next step begins another.
    length: int = 0  # The batches in the epoch of the last commit, or 0 for a stream.

    def state_dict(self) -> dict[str, Any]:
        return asdict(self)

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        vars(self).update(asdict(Progress(**saved)))


class Batch(NamedTuple):
    data: Any
    number: int  # Within the epoch.
    last: bool  # This replica computes no other before the commit.


class Epochs(Protocol):
    """One rank's reader of the training data, at the place that its `Progress` names."""

    def length(self) -> int | None:
        """The batches in this epoch, unless the data is a stream."""

    def batches(self) -> Iterator[Batch]:
        """This replica's batches that are still to compute in the current step."""

    def advance(self) -> None:
        """Called after a commit, to move the progress past the step's batches."""


def epochs_of(
    owner: Replica, loader: DataLoader[Any], progress: Progress, size: int, limit: int | None
) -> Epochs:
    """A step has `size` batches. An epoch has at most `limit`."""
    if not isinstance(loader, DataLoader):
        raise UsageError(
            f"the training data is a {type(loader).__name__}, whose batches cannot be shared among "
            "replicas; give one torch.utils.data.DataLoader"
        )
    streamed = isinstance(loader.dataset, IterableDataset)
    kind = _StreamedEpochs if streamed else _IndexedEpochs
    return kind(owner, loader, progress, size, sys.maxsize if limit is None else limit)


class _Request(NamedTuple):
    seed: int
    epoch: int
    number: int
    rank: int
    indices: Any


class _IndexedEpochs:
    """Draws each epoch's batches from the DataLoader's sampler, alike on all replicas."""

    def __init__(
        self, owner: Replica, loader: DataLoader[Any], progress: Progress, size: int, limit: int
    ) -> None:
        self._steps = owner.__lightship_steps__()
        self._progress = progress
        self._size = size
        self._limit = limit
        batched = loader.batch_sampler is not None
        self._sampler: Any = loader.batch_sampler if batched else loader.sampler
        self._excused = partial(owner.extend_deadline, _DRAWING_SECONDS)
        if limit == sys.maxsize and not _has_length(self._sampler):
            raise UsageError(
                "the training DataLoader's sampler has no len(), and each epoch's order is drawn "
                "whole; give it a length, or use an IterableDataset"
            )
        self._orders: dict[tuple[int, int], list[Any]] = {}
        self._forecast = _Forecast()
        fetcher = _Fetcher(loader.dataset, loader.collate_fn, batched)
        self._loader = _workers.data_loader(
            fetcher, self._forecast, loader.num_workers, _options_of(loader)
        )
        self._ahead: Iterator[Any] = iter(())
        # The requests whose data `_ahead` has next.
        self._expected: Iterator[_Request] = iter(())

    def length(self) -> int:
        return len(self._order(self._progress.epoch))

    def batches(self) -> Iterator[Batch]:
        steps, progress = self._steps, self._progress
        order, first = self._order(progress.epoch), progress.batch
        if steps.position.share:
            self._note(order[first : first + self._size])
        indices, unused = steps.batches(), steps.position.unused_batches
        slots = {place_among(index, *unused): at for at, index in enumerate(indices[:])}
        numbers = [first + slot for slot in slots if first + slot < len(order)]
        for number in numbers:
            data = self._fetch(number, [*slots])
            _ = indices[slots[number - first]]  # Seeds torch, after the dataset's own use of it.
            yield Batch(data, number, number == numbers[-1])

    def advance(self) -> None:
        progress = self._progress
        progress.length = self.length()
        progress.batch = min(progress.batch + self._size, progress.length)
        progress.epoch_ended = progress.batch == progress.length

    def _note(self, batches: list[Any]) -> None:
        """Has the votes compare what the step reads. Only rank 0's samples are alike everywhere."""
        position, progress = self._steps.position, self._progress
        text = f"epoch {progress.epoch} from batch {progress.batch} of {self.length()}"
        if position.rank == 0:
            text += f", whose samples have the hash {zlib.crc32(repr(batches).encode()):08x}"
        self._steps.data_order.note(position.step, text)

    def _fetch(self, number: int, slots: list[int]) -> Any:
        """Workers fetch ahead, on the guess that this replica keeps its slots in later steps."""
        progress, expected = self._progress, next(self._expected, None)
        if expected is None or expected[:3] != (progress.seed, progress.epoch, number):
            start = progress.epoch, progress.batch, number
            self._forecast.requests = lambda: self._requests(*start, slots)
            self._ahead, self._expected = iter(self._loader), iter(self._forecast)
            next(self._expected)
        return next(self._ahead)[0]

    def _requests(
        self, epoch: int, first: int, number: int, slots: Sequence[int]
    ) -> Iterator[_Request]:
        rank = self._steps.data_rank
        while True:
            order = self._order(epoch)
            for start in range(first, len(order), self._size):
                for each in (start + slot for slot in slots):
                    if number <= each < len(order):
                        yield _Request(self._progress.seed, epoch, each, rank, order[each])
            if min(slots) >= len(order):
                return
            epoch, first, number = epoch + 1, 0, 0

    def _order(self, epoch: int) -> list[Any]:
        key = self._progress.seed, epoch
        if key not in self._orders:
            with self._excused(), _seeded(self._sampler, *key):
                order = list(islice(self._sampler, self._limit))
            if not order:
                raise UsageError("the training DataLoader has no batches")
            now = self._progress.epoch
            self._orders = {k: v for k, v in self._orders.items() if k[1] >= now} | {key: order}
        return self._orders[key]


def _has_length(sampler: Any) -> bool:
    try:
        return len(sampler) >= 0
    except TypeError:  # A batch sampler has the method even where the sampler inside it has not.
        return False


class _Forecast:
    """The workers' sampler. It stays in the trainer, which changes what it requests."""

    requests: Callable[[], Iterator[_Request]]

    def __iter__(self) -> Iterator[_Request]:
        return self.requests()


@dataclass
class _Fetcher(Dataset[Any]):
    """Gives a request's batch in a list of one, since a batch may be any value."""

    dataset: Any
    collate: Callable[[Any], Any]
    batched: bool
    epoch: int = -1

    def __getitem__(self, request: _Request) -> list[Any]:
        if request.epoch != self.epoch and hasattr(self.dataset, "set_epoch"):
            self.dataset.set_epoch(request.epoch)
        self.epoch = request.epoch
        _random.seed_torch(request.seed, "data", request.epoch, request.number, request.rank)
        if not self.batched:
            return [self.collate(self.dataset[request.indices])]
        if fetch_many := getattr(self.dataset, "__getitems__", None):
            return [self.collate(fetch_many(request.indices))]
        return [self.collate([self.dataset[index] for index in request.indices])]


@contextlib.contextmanager
def _seeded(sampler: Any, seed: int, epoch: int) -> Iterator[None]:
    """Makes whatever a sampler may draw from depend on the seed and the epoch alone."""
    number = _random.derive(seed, "epoch", epoch)
    with contextlib.ExitStack() as undo:
        undo.callback(_random.remember())
        _random.seed_torch(number)
        undo.callback(random.setstate, random.getstate())
        random.seed(number)
        if numpy := sys.modules.get("numpy"):
            undo.callback(numpy.random.set_state, numpy.random.get_state())
            numpy.random.seed(number % 2**32)
        while sampler is not None:
            if isinstance(generator := getattr(sampler, "generator", None), torch.Generator):
                generator.manual_seed(number)
            if hasattr(sampler, "set_epoch"):
                sampler.set_epoch(epoch)
            sampler = getattr(sampler, "batch_sampler", getattr(sampler, "sampler", None))
        yield


class _StreamedEpochs:
    """An epoch is a pass of a Loader. The DataLoader is one that no framework has sharded."""

    def __init__(
        self, owner: Replica, loader: DataLoader[Any], progress: Progress, size: int, limit: int
    ) -> None:
        self._owner = owner
        self._given = loader
        self._progress = progress
        self._size = size
        self._limit = limit
        self._loader: Loader | None = None
        self._pass = 0

    def length(self) -> None:
        return None

    def batches(self) -> Iterator[Batch]:
        # The Loader takes the seed for good, and that is the job's only once a step has begun.
        loader = self._loader = self._open() if self._loader is None else self._loader
        self._pass, steps = loader.current_pass, self._owner.__lightship_steps__()
        count, indices = len(loader), steps.batches()[:]
        for turn, data in enumerate(loader):
            slot = place_among(indices[turn], *steps.position.unused_batches)
            yield Batch(data, self._progress.batch + slot, turn == count - 1)

    def advance(self) -> None:
        progress = self._progress
        progress.batch += self._size
        passed = self._loader is not None and self._loader.current_pass > self._pass
        progress.epoch_ended = passed or progress.batch >= self._limit

    def _open(self) -> Loader:
        given, ranks = self._given, self._owner.__lightship_steps__().data_size
        # A dataset that yields whole batches has none to divide, so each rank takes its own.
        collate: Any = given.collate_fn if given.batch_size else _Only(given.collate_fn)
        return Loader(
            self._owner,
            as_stream(given.dataset) or Stream([given.dataset], iter),
            (given.batch_size or 1) * ranks,
            shuffle=False,
            num_workers=given.num_workers,
            collate_fn=collate,
            **_options_of(given),
        )


class _Only(NamedTuple):
    convert: Callable[[Any], Any]

    def __call__(self, samples: list[Any]) -> Any:
        return self.convert(samples[0])


def _options_of(loader: DataLoader[Any]) -> dict[str, Any]:
    # With nothing to pin for, every restart of the workers would warn.
    pins = loader.pin_memory and torch.accelerator.is_available()
    return {"pin_memory": pins, **{name: getattr(loader, name) for name in _PASSED_ON}}
