"""Reads one shard of a stream: its source, then the shuffle buffer, then packing.

The buffer shuffles fixed windows of the source, and rows are cut at fixed counts of tokens. So all
that follows the start of a window is decided by the source's cursor there and two counts. That is
a *mark*. It holds no samples, and resuming from it reads at most one window twice.
"""

import base64
import contextlib
import json
import logging
import random
import zlib
from collections.abc import Generator, Iterator
from itertools import count, islice
from typing import Any, NamedTuple

import torch

from lightship import _codec, _mailbox
from lightship._errors import LightshipError
from lightship._extension import native
from lightship.torch import _random
from lightship.torch._packing import Packer
from lightship.torch._stream import Stream, open_shard, shard_name

# Every step carries room for the largest mark of every reader.
LARGEST_MARK = 64 << 10
_NOTHING = object()


class _Mark(NamedTuple):
    read: int = 0  # The source's samples before it.
    tokens: int = 0  # The tokens in those. Without packing, each sample counts as one.
    cursor: Any = None  # As `_encode` returns it.

    @staticmethod
    def of(packed: bytes) -> "_Mark":
        if not packed:
            return _Mark()
        return _Mark(*json.loads(zlib.decompressobj().decompress(packed, _codec.MAX_TREE_BYTES)))


# A sample and its number in the source. The first of a window has the cursor at the window's start.
_Entry = tuple[Any, int, _Mark | None]


class ShardReader:
    """Its samples are numbered as they come out. A failure is a LightshipError naming the shard."""

    def __init__(
        self,
        stream: Stream,
        shard: int,
        pass_number: int,
        *,
        seed: int | None,
        mark: bytes = b"",
        mark_every: int = 0,
    ) -> None:
        """Without a shuffle buffer, a mark is made for every `mark_every` samples. 0 makes none."""
        self._stream = stream
        self._shard = shard
        self._pass = pass_number
        self._seed = seed
        self._window = stream.shuffle_buffer if stream.shuffle_buffer > 1 else 0
        self._mark_every = mark_every and (self._window or mark_every)
        # The last mark that has been read, and the last before the sample that was taken last.
        self._latest: _Mark | None = None
        self._passed: _Mark | None = None
        self._packed: tuple[_Mark | None, bytes] = None, b""
        self._next = _NOTHING
        self.position = first_sample(stream, mark)
        self._samples = self._rows(_Mark.of(mark))

    def close(self) -> None:
        self._samples.close()

    def has_more(self) -> bool:
        """Reads one sample ahead, so that a shard's end is known with its last sample."""
        if self._next is _NOTHING:
            self._next = next(self._samples, _NOTHING)
        return self._next is not _NOTHING

    def take(self) -> Any:
        """The sample at `position`, after a true `has_more`."""
        sample, self._next = self._next, _NOTHING
        self._passed = self._latest
        self.position += 1
        return sample

    def mark(self) -> bytes:
        """The latest mark from which a reader can get to `position`. Empty if there is none."""
        reached = self.position * (self._stream.pack or 1)
        mark = self._latest if self._latest and self._latest.tokens <= reached else self._passed
        if mark is not None and mark is not self._packed[0]:
            self._packed = mark, zlib.compress(json.dumps(mark, separators=(",", ":")).encode())
        if len(self._packed[1]) > LARGEST_MARK:
            _mailbox.log(
                logging.WARNING,
                f"the cursor of {self} takes over {LARGEST_MARK} bytes and is not kept, so the "
                "shard is read again if it moves; keep only a position in state_dict()",
            )
            self._mark_every, self._packed = 0, (None, b"")
            self._latest = self._passed = None
        return self._packed[1]

    def __str__(self) -> str:
        return shard_name(self._stream, self._shard)

    def _rows(self, start: _Mark) -> Generator[Any, None, None]:
        stream = self._stream
        packer = Packer(stream.pack, stream.pad, start.tokens) if stream.pack else None
        with contextlib.closing(self._source(start)) as source:
            for sample, number, mark in self._shuffled(source) if self._window else source:
                if mark is not None and self._mark_every:
                    self._latest = mark._replace(tokens=packer.tokens if packer else mark.read)
                try:
                    rows = packer.add(sample) if packer else [sample]
                except Exception as error:
                    raise self._failure(f"pack sample {number} of", error) from error
                yield from rows
        try:
            rows = packer.finish() if packer else []
        except Exception as error:
            raise self._failure("pack the end of", error) from error
        yield from rows

    def _source(self, start: _Mark) -> Generator[_Entry, None, None]:
        try:
            self._seed_torch("open")
            opened = open_shard(self._stream, self._shard, self._pass)
            has_cursor = hasattr(opened, "state_dict") and hasattr(opened, "load_state_dict")
            if start.cursor is not None:
                opened.load_state_dict(_decode(*start.cursor))
            samples = iter(opened)
        except Exception as error:
            raise self._failure("open", error) from error
        try:
            for number in count(start.read):
                mark = None
                try:
                    # Before its first sample, a source may not yet show the cursor that it loaded.
                    due = self._mark_every and number % self._mark_every == 0
                    if has_cursor and due and number > start.read:
                        mark = _Mark(number, 0, _encode(opened.state_dict()))
                    self._seed_torch(number)
                    sample = next(samples, _NOTHING)
                except Exception as error:
                    raise self._failure(f"read sample {number} of", error) from error
                if sample is _NOTHING:
                    return
                yield sample, number, mark
        finally:
            for each in (samples, opened):
                getattr(each, "close", lambda: None)()

    def _shuffled(self, source: Iterator[_Entry]) -> Iterator[_Entry]:
        """Reads the next window while it gives out the last, so that the pace is even."""
        ready: list[_Entry] = []
        while True:
            coming = []
            for entry in islice(source, self._window):
                coming.append(entry)
                if ready:
                    yield ready.pop()
            yield from reversed(ready)
            if not coming:
                return
            _, first, mark = coming[0]
            # Python keeps random() the same in all releases, which it does not promise of shuffle.
            draw = random.Random(_random.derive(self._seed or 0, self._pass, self._shard, first))
            coming.sort(key=lambda _: draw.random())
            ready = [(sample, number, None) for sample, number, _ in coming]
            ready[-1] = (*ready[-1][:2], mark)

    def _seed_torch(self, what: int | str) -> None:
        """Only the host's generator, since this is done for every sample."""
        if self._seed is not None:
            seed = _random.derive(self._seed, "stream", self._pass, self._shard, what)
            torch.default_generator.manual_seed(seed)

    def _failure(self, doing: str, error: Exception) -> LightshipError:
        return LightshipError(f"cannot {doing} {self}: {type(error).__name__}: {error}")


def first_sample(stream: Stream, mark: bytes) -> int:
    """The number of the first sample that a reader gives if it starts from `mark`."""
    return -(-_Mark.of(mark).tokens // (stream.pack or 1))


def _encode(cursor: object) -> tuple[str, list[str]]:
    tree, buffers = _codec.encode(cursor, "its state_dict()")
    return tree.decode(), [base64.b64encode(buffer.export()).decode() for _, buffer in buffers]


def _decode(tree: str, arrays: list[str]) -> Any:
    buffers = [native.Buffer(bytearray(base64.b64decode(text)), True, False) for text in arrays]
    return _codec.decode(tree.encode(), buffers)
