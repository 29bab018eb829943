"""Tensors in the files of torch.distributed.checkpoint, so that PyTorch alone can load them.

A data file is a row of `torch.save` archives, each with one chunk of a tensor. The index is a
pickle that says where each chunk is. PyTorch's own writer and reader are not used: the writer
cannot hash what it writes, and the reader runs whatever the pickle names, including classes that
only some releases of Python and PyTorch have.
"""

import hashlib
import io
import itertools
import math
import pickle
import zipfile
from collections.abc import Callable, Iterable, Sequence
from typing import Any, BinaryIO, NamedTuple, cast

import torch
from torch.distributed.checkpoint import metadata as dcp

from lightship.torch import _private, _threads
from lightship.torch._checkpoint_directory import Directory
from lightship.torch._checkpoint_manifest import File

INDEX = ".metadata"

# A rank writes one more file, on one more thread, for each time that its state has this size.
_BYTES_PER_THREAD = 32 << 20

Shape = tuple[int, ...]


class Chunk(NamedTuple):
    """The `elements` that start at `offsets` in the tensor `key`, which has the shape `whole`."""

    key: str
    whole: Shape
    offsets: Shape
    elements: torch.Tensor


class Stored(NamedTuple):
    """Where the elements of a chunk are."""

    key: str
    whole: Shape
    dtype: torch.dtype
    offsets: Shape
    shape: Shape
    file: str
    start: int
    length: int


class Written(NamedTuple):
    name: str
    file: File
    chunks: list[Stored]


def write(directory: Directory, folder: str, rank: int, chunks: Sequence[Chunk]) -> list[Written]:
    """Writes one rank's data files."""
    total = sum(chunk.elements.nbytes for chunk in chunks)
    count = min(_threads.PARALLEL, 1 + total // _BYTES_PER_THREAD, len(chunks))
    shares: list[list[Chunk]] = [[] for _ in range(count)]
    sizes = [0] * count
    for chunk in sorted(chunks, key=lambda chunk: -chunk.elements.nbytes):
        smallest = sizes.index(min(sizes))
        shares[smallest].append(chunk)
        sizes[smallest] += chunk.elements.nbytes

    def write_file(number: int) -> Written:
        name = f"__{rank}_{number}.distcp"
        with directory.create(folder, name) as stream:
            sink = _HashingWriter(stream)
            stored = [_append(sink, name, chunk) for chunk in shares[number]]
        return Written(name, File(sink.size, sink.digest.hexdigest()), stored)

    return _threads.in_parallel(write_file, range(count))


def write_index(directory: Directory, folder: str, chunks: Iterable[Stored]) -> File:
    tensors: dict[str, Any] = {}
    places = {}
    for chunk in chunks:
        if chunk.key not in tensors:
            properties = dcp.TensorProperties(chunk.dtype)
            tensors[chunk.key] = dcp.TensorStorageMetadata(properties, torch.Size(chunk.whole), [])
        others = tensors[chunk.key].chunks
        place = _private.storage_info(chunk.file, chunk.start, chunk.length)
        places[dcp.MetadataIndex(chunk.key, chunk.offsets, len(others))] = place
        others.append(dcp.ChunkStorageMetadata(torch.Size(chunk.offsets), torch.Size(chunk.shape)))
    pickled = io.BytesIO()
    _IndexPickler(pickled, 4).dump(dcp.Metadata(tensors, {key: (key,) for key in tensors}, places))
    content = pickled.getvalue()
    with directory.create(folder, INDEX) as stream:
        stream.write(content)
    return File(len(content), hashlib.sha256(content).hexdigest())


class Reader:
    """Reads any part of any tensor, however the ranks that saved it had divided it."""

    def __init__(self, directory: Directory, folder: str, *, hashed: bool) -> None:
        """Files that no hash has vouched for get the check of each archive's own CRC."""
        self._open: Callable[[str], BinaryIO] = lambda file: directory.open(folder, file)
        self._hashed = hashed
        with self._open(INDEX) as stream:
            self.chunks = _read_index(stream.read())

    def fill(self, wanted: Iterable[Chunk]) -> None:
        """Overwrites the elements of each."""
        sources: dict[Stored, list[Chunk]] = {}
        for chunk in wanted:
            found = 0
            for stored in self.chunks[chunk.key]:
                if count := math.prod(map(len, _overlap(stored, chunk))):
                    sources.setdefault(stored, []).append(chunk)
                    found += count
            if found != chunk.elements.numel():
                raise OSError(f"it lacks a part of {chunk.key}")
        in_order = sorted(sources, key=lambda stored: (stored.file, stored.start))
        for file, in_file in itertools.groupby(in_order, lambda stored: stored.file):
            with self._open(file) as stream:
                for stored in in_file:
                    elements = self._load(stream, stored)
                    for chunk in sources[stored]:
                        common = _overlap(stored, chunk)
                        source = _part(elements, stored.offsets, common)
                        _part(chunk.elements, chunk.offsets, common).copy_(source)

    def _load(self, stream: BinaryIO, stored: Stored) -> torch.Tensor:
        stream.seek(stored.start)
        archive = io.BytesIO(stream.read(stored.length))
        if not self._hashed:
            with zipfile.ZipFile(archive) as records:
                # torch.save can be told to leave the CRCs out.
                if any(record.CRC for record in records.infolist()) and records.testzip():
                    raise OSError(f"its {stored.file} is damaged: {stored.key} fails its CRC")
            archive.seek(0)
        return cast(torch.Tensor, torch.load(archive, "cpu", weights_only=True, mmap=False))


class _HashingWriter:
    """The stream for torch.save, which would hide a failed write behind an error of its own."""

    def __init__(self, stream: BinaryIO) -> None:
        self._stream = stream
        self.size = 0
        self.digest = hashlib.sha256()
        self.failure: BaseException | None = None

    def write(self, data: Any) -> int:
        view = memoryview(data)
        # An object store's file copies all that it is given at once, and holds the GIL meanwhile.
        for start in range(0, view.nbytes, 1 << 20):
            if self.failure is None:
                try:
                    block = view[start : start + (1 << 20)]
                    self.digest.update(block)
                    self._stream.write(block)
                except BaseException as error:
                    self.failure = error
        self.size += view.nbytes
        return view.nbytes

    def flush(self) -> None:
        pass


def _append(sink: _HashingWriter, file: str, chunk: Chunk) -> Stored:
    elements = chunk.elements.resolve_conj().resolve_neg().cpu()
    # torch.save writes all of the memory that a view is on.
    if elements.untyped_storage().nbytes() != elements.nbytes:
        elements = elements.clone()
    start = sink.size
    torch.save(elements, cast(BinaryIO, sink))
    if sink.failure is not None:
        raise sink.failure
    shape, length = tuple(elements.shape), sink.size - start
    return Stored(chunk.key, chunk.whole, elements.dtype, chunk.offsets, shape, file, start, length)


def _overlap(stored: Stored, chunk: Chunk) -> list[range]:
    sides = zip(stored.offsets, stored.shape, chunk.offsets, chunk.elements.shape, strict=True)
    return [range(max(a, b), min(a + a_length, b + b_length)) for a, a_length, b, b_length in sides]


def _part(elements: torch.Tensor, offsets: Shape, ranges: list[range]) -> torch.Tensor:
    for dim, (offset, indices) in enumerate(zip(offsets, ranges, strict=True)):
        elements = elements.narrow(dim, indices.start - offset, len(indices))
    return elements


class _IndexPickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        """Later releases of PyTorch add an optional sixth property, which earlier ones refuse."""
        if type(value) is dcp.TensorProperties:
            return dcp.TensorProperties, (), value.__getstate__()[:5]
        return NotImplemented


class _Inert:
    """Stands for any object in the index, and only keeps its `state`."""

    def __init__(self, *arguments: object) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        self.state = state


class _IndexUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module == "torch" and isinstance(dtype := vars(torch).get(name), torch.dtype):
            return dtype
        return tuple if (module, name) == ("torch", "Size") else _Inert


def _read_index(content: bytes) -> dict[str, list[Stored]]:
    index = _IndexUnpickler(io.BytesIO(content)).load().state
    places = {
        (which.state["fqn"], which.state["offset"]): place.state
        for which, place in index["storage_data"].items()
    }
    chunks: dict[str, list[Stored]] = {}
    for key, tensor in index["state_dict_metadata"].items():
        whole, dtype = tensor.state["size"], tensor.state["properties"].state[0]
        for chunk in tensor.state["chunks"]:
            offsets, shape = chunk.state["offsets"], chunk.state["sizes"]
            place = places[key, offsets]
            where = place["relative_path"], place["offset"], place["length"]
            chunks.setdefault(key, []).append(Stored(key, whole, dtype, offsets, shape, *where))
    return chunks
