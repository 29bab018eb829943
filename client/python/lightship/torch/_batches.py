"""What a Loader and `evaluate` need of either kind of dataset."""

from collections.abc import Callable, Iterator, Sized
from typing import Any, NamedTuple, Protocol

from torch.utils.data import DataLoader, IterableDataset, default_collate

from lightship import _options
from lightship._errors import UsageError

# Stands for a batch that has no samples, as beyond the end of the last pass.
MISSING = object()

_NOT_PASSED_ON = ("sampler", "batch_sampler", "drop_last", "generator", "in_order", "shuffle")


class Settings(NamedTuple):
    batch_size: int
    collate: Callable[[list[Any]], Any]
    workers: int
    options: dict[str, Any]  # For DataLoader.
    shuffle: bool = False
    passes: int | None = None
    new_order: bool = False

    @staticmethod
    def checked(batch_size: int, data_size: int, options: dict[str, Any]) -> "Settings":
        """`options` are DataLoader's keywords."""
        size, options = _options.integer("batch_size", batch_size), dict(options)
        if size <= 0 or size % data_size:
            raise UsageError(
                f"batch_size is {size}; it must be a positive multiple of {data_size}, since the "
                "data-parallel ranks of a replica divide each batch"
            )
        for name in options.keys() & _NOT_PASSED_ON:
            raise UsageError(f"this takes no {name}: the job decides which samples form a batch")
        collate = options.pop("collate_fn", None) or default_collate
        return Settings(size, collate, options.pop("num_workers", 0), options)


class Batches(Protocol):
    """Turns batch indices into this rank's slices of data."""

    @property
    def current_pass(self) -> int:
        """The first pass that has not been committed whole."""

    def enter_step(self) -> None:
        """Called in a step before anything is read, also on a replica that has no batches."""

    def count(self, batches: list[int]) -> int:
        """How many of these indices have samples, as far as is known without reading."""

    def fetch(self, batches: list[int]) -> Iterator[Any]:
        """Yields the data for each index, or MISSING."""


def check_indexed(dataset: object) -> None:
    if isinstance(dataset, IterableDataset | DataLoader) or not isinstance(dataset, Sized):
        raise UsageError(
            "give a dataset with len() and indexing, a Stream or a datasets.IterableDataset, not "
            f"this {type(dataset).__name__}; for any other iterable, use Stream(shards, open), "
            "or read the batches that replica.batches() lists"
        )
    if len(dataset) == 0:
        raise UsageError("the dataset is empty")
