"""One rank's batches of the parts into which `evaluate` divides a dataset."""

import copy
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any

from torch.utils.data import IterableDataset

from lightship.torch import _workers
from lightship.torch._batches import Settings, check_indexed
from lightship.torch._data_order import Order
from lightship.torch._indexed_batches import BatchSlices, Request
from lightship.torch._shard_reader import ShardReader
from lightship.torch._stream import Stream, as_stream


class ValidationSet:
    """The parts take turns at an indexed dataset's batches, and at a stream's shards.

    Each batch comes in a list of one, since a batch may be any value.
    """

    def __init__(
        self, dataset: Any, settings: Settings, data_rank: int, data_size: int, seed: int
    ) -> None:
        self._stream = as_stream(dataset)
        if self._stream is None:
            check_indexed(dataset)
        self._slices = BatchSlices(dataset, seed, settings.collate)
        self._settings = settings
        self._data_rank = data_rank
        self._data_size = data_size
        self._seed = seed
        self._share = settings.batch_size // data_size
        self._stand_in: list[Any] = []

    def __str__(self) -> str:
        data = self._stream or f"a dataset of length {len(self._slices.dataset)}"
        return f"{data} in batches of {self._settings.batch_size}"

    def batches(self, part: int, parts: int) -> Iterator[list[Any]]:
        workers, options = self._settings.workers, self._settings.options
        if self._stream is not None:
            first = self._data_rank * parts + part
            shards = range(first, len(self._stream.shards), parts * self._data_size)
            return iter(_workers.data_loader(self._read(shards), None, min(1, workers), options))
        length, size = len(self._slices.dataset), self._settings.batch_size
        starts = range(part * size + self._data_rank * self._share, length, parts * size)
        return iter(
            _workers.data_loader(self._slices, map(self._request, starts), workers, options)
        )

    def stand_in(self) -> list[Any]:
        """The first batch, for a rank that has none of its own."""
        if self._stream is None:
            self._stand_in = self._stand_in or self._slices[self._request(0)]
        else:
            shards = range(len(self._stream.shards))
            self._stand_in = self._stand_in or next(iter(self._read(shards)))
        return copy.deepcopy(self._stand_in)  # The function may change what it is given.

    def _request(self, start: int) -> Request:
        length = len(self._slices.dataset)
        places = range(start, min(start + self._share, length))
        return Request((-1, start), Order(length, None), places)

    def _read(self, shards: range) -> "_Shards":
        assert self._stream is not None
        return _Shards(self._stream, shards, self._share, self._settings, self._seed)


@dataclass
class _Shards(IterableDataset[list[Any]]):
    stream: Stream
    shards: range
    size: int
    settings: Settings
    seed: int

    def __iter__(self) -> Iterator[list[Any]]:
        samples = self._samples()
        while batch := list(islice(samples, self.size)):
            yield [self.settings.collate(batch)]

    def _samples(self) -> Iterator[Any]:
        for shard in self.shards:
            reader = ShardReader(self.stream, shard, 0, seed=self.seed)
            while reader.has_more():
                yield reader.take()
