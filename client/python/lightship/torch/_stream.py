"""A dataset that can only be read from the front, in shards."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypedDict

from lightship import _options
from lightship._errors import UsageError
from lightship._typing import Self, Unpack
from lightship.torch import _huggingface

_LONGEST_NAME = 100


class StreamOptions(TypedDict, total=False):
    shuffle_buffer: int
    pack: int | None
    pad: float | Mapping[str, float] | None
    name: str


class Stream:
    """Shards of samples, for a `Loader` or for `evaluate`.

        def read_shard(path):
            with open(path, encoding="utf-8") as lines:
                yield from map(tokenize, lines)

        Loader(replica, Stream(paths, read_shard, shuffle_buffer=1000, pack=2049), batch_size=8)

    A shard must give the same samples in the same order whenever and wherever it is opened.
    """

    def __init__(
        self,
        shards: int | Sequence[Any],
        open: Callable[[Any], Iterable[Any]],
        *,
        shuffle_buffer: int = 0,
        pack: int | None = None,
        pad: float | Mapping[str, float] | None = None,
        name: str = "",
    ) -> None:
        """`shards` is their number, or a list such as of paths. `open` gets an index or an element.

        If what it returns has state_dict() and load_state_dict(), they are the shard's cursor.
        Otherwise a shard that moves to another process is read again up to where it was.

        `shuffle_buffer` shuffles that many samples at a time. With `pack`, each sample is a
        sequence of tokens or a dict of such, and they are joined and cut into tensors of that
        length. What is left of a shard is filled up with `pad`, and without `pad` dropped. `name`
        tells a program's streams apart in heals and checkpoints.
        """
        if isinstance(shards, str | bytes) or not isinstance(shards, Sequence):
            self.shards: Sequence[Any] = range(_options.integer("shards", shards))
        else:
            self.shards = shards
        if not self.shards:
            raise UsageError(f"a Stream needs at least one shard, and shards is {shards!r}")
        if not callable(open):
            raise UsageError(f"open must be a function of a shard, not this {type(open).__name__}")
        self.open = open
        self.shuffle_buffer = _options.integer("shuffle_buffer", shuffle_buffer)
        if self.shuffle_buffer < 0:
            raise UsageError(f"shuffle_buffer is {shuffle_buffer}; it must not be negative")
        self.pack = None if pack is None else _options.integer("pack", pack)
        if self.pack is not None and self.pack <= 0:
            raise UsageError(f"pack is {pack}; it must be a positive number of tokens")
        if pad is not None and pack is None:
            raise UsageError("pad fills up a packed row, so it needs pack")
        self.pad = pad
        self.name = _options.text("name", name)
        if len(name) > _LONGEST_NAME or not name.isprintable():
            raise UsageError(f"name must be up to {_LONGEST_NAME} printable characters")

    @classmethod
    def from_dataset(cls, dataset: Any, **options: Unpack[StreamOptions]) -> Self:
        """The shards of a Hugging Face `IterableDataset`. The keywords are the constructor's."""
        shards = _huggingface.Shards(dataset)
        return cls(dataset.num_shards, shards, **options)

    def __str__(self) -> str:
        """All that is known to decide the samples. Heals, resumes and votes compare it."""
        what = f"the stream {self.name!r}" if self.name else "a stream"
        parts = [f"{what} of {len(self.shards)} shards"]
        if isinstance(self.open, _huggingface.Shards) and self.open.randomness:
            parts.append(f"which datasets mixes by the seeds {self.open.randomness}")
        if self.shuffle_buffer > 1:
            parts.append(f"with a shuffle buffer of {self.shuffle_buffer}")
        if self.pack is not None:
            parts.append(f"packed to {self.pack}{'' if self.pad is None else ' and padded'}")
        return ", ".join(parts)


def open_shard(stream: Stream, shard: int, pass_number: int) -> Any:
    if isinstance(stream.open, _huggingface.Shards):
        return stream.open(shard, pass_number)
    return stream.open(stream.shards[shard])


def shard_name(stream: Stream, shard: int) -> str:
    listed = "" if isinstance(stream.shards, range) else str(stream.shards[shard])
    if isinstance(stream.open, _huggingface.Shards):
        listed = stream.open.files(shard)
    return f"shard {shard}{listed and f' ({listed[:300]})'} of {stream}"


def as_stream(dataset: object) -> Stream | None:
    """None for a dataset that is no stream."""
    if _huggingface.is_stream(dataset):
        return Stream.from_dataset(dataset)
    return dataset if isinstance(dataset, Stream) else None
