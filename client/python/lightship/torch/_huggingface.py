"""Opens the shards of a Hugging Face `IterableDataset`. The package `datasets` is never imported.

Its public interface does not say whether a dataset shuffles, so this looks at the private steps of
its pipeline. One that it does not find or know counts as having no cursor, which is always exact.
"""

import sys
from collections.abc import Iterable, Iterator
from types import SimpleNamespace
from typing import Any

from lightship._errors import UsageError
from lightship.torch import _private, _random

# The steps that go on from their state_dict() with the very next sample. A shuffle does not: it
# forgets what was in its buffer.
_RESUME_EXACTLY = {
    "ArrowExamplesIterable",
    "ExamplesIterable",
    "FilteredExamplesIterable",
    "FormattedExamplesIterable",
    "MappedExamplesIterable",
    "RebatchedArrowExamplesIterable",
    "SelectColumnsIterable",
    "SkipExamplesIterable",
    "TakeExamplesIterable",
    "VerticallyConcatenatedMultiSourcesExamplesIterable",
}
_FILE_LISTS = ("files", "base_files", "tar_paths")
_SLEEPS = "_sleep_on_threads_shutdown"


def is_stream(dataset: object) -> bool:
    return isinstance(dataset, getattr(sys.modules.get("datasets"), "IterableDataset", ()))


class Shards:
    """A Stream's `open`."""

    def __init__(self, dataset: Any) -> None:
        if not is_stream(dataset):
            raise UsageError(
                f"this {type(dataset).__name__} is no datasets.IterableDataset; pick a split of "
                "load_dataset(..., streaming=True), or call to_iterable_dataset(num_shards=...)"
            )
        if _private.is_split_by_node(dataset):
            raise UsageError(
                "this dataset has been through split_dataset_by_node, so each replica would see "
                "only a part of it; pass the whole dataset, which the job divides by itself"
            )
        self._dataset = dataset
        steps = list(_steps(dataset))
        self.has_cursor = all(type(step).__name__ in _RESUME_EXACTLY for step in steps)
        # A shuffle with no seed numbers the shards differently in each process.
        states = [str(s.generator.bit_generator.state) for s in steps if hasattr(s, "generator")]
        self.randomness = f"{_random.derive(*states):016x}" if states else ""

    def __call__(self, index: int, pass_number: int = 0) -> Iterable[Any]:
        shard = self._shard(index)
        shard.set_epoch(pass_number)
        # A shuffled Parquet dataset sleeps for seconds at its end, in case the process is about to
        # exit. At the end of every shard that would hold up the whole job.
        for step in _steps(shard):
            if _SLEEPS in vars(step):
                setattr(step, _SLEEPS, False)
        samples: Iterable[Any] = shard if self.has_cursor else iter(shard)
        return samples

    def files(self, index: int) -> str:
        """The files of a shard, as far as the dataset tells."""
        given = [getattr(step, "kwargs", {}) for step in _steps(self._shard(index))]
        listed = [kwargs.get(name) for kwargs in given for name in _FILE_LISTS]
        return " and ".join(str(f) for files in listed if isinstance(files, list) for f in files)

    def _shard(self, index: int) -> Any:
        return self._dataset.shard(self._dataset.num_shards, index)


def _steps(dataset: object) -> Iterator[Any]:
    last = _private.last_step_of(dataset)
    return _with_inputs(SimpleNamespace() if last is None else last)


def _with_inputs(last: object) -> Iterator[Any]:
    yield last
    for name in ("ex_iterable", "ex_iterables"):
        inner = getattr(last, name, [])
        for step in inner if isinstance(inner, list) else [inner]:
            yield from _with_inputs(step)
