"""One checkpoint's files, as docs/pytorch.md lays them out.

torch.distributed.checkpoint holds the tensors. The rest of the state is encoded as for a heal, and
stored as more tensors of bytes. A file that cannot be written or read raises OSError on every rank
of the replica.
"""

import contextlib
import json
import os
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch.distributed import tensor as dtensor
from torch.distributed.checkpoint.api import CheckpointException
from torch.distributed.checkpoint.filesystem import FileSystemReader, FileSystemWriter
from torch.distributed.checkpoint.state_dict_loader import load
from torch.distributed.checkpoint.state_dict_saver import save
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from lightship import _codec
from lightship._errors import StateError
from lightship._extension import native
from lightship.torch import _shards
from lightship.torch._position import Position
from lightship.torch._ranks import Ranks
from lightship.torch._training_state import TrainingState

VERSION = 1

_MANIFEST = "lightship.json"
_TREE = "lightship/tree"
_RAW = "lightship/raw/"


def write(path: Path, position: Position, state: TrainingState, ranks: Ranks) -> None:
    tensors: dict[str, torch.Tensor] = {}
    own = _prefix(position.rank)

    def store(value: torch.Tensor, path: _codec.Path) -> object:
        where = ".".join(map(str, path))
        key = where if isinstance(value, DTensor) else own + where
        while key in tensors:
            key += "'"
        if isinstance(value, DTensor):
            tensors[key] = value.detach()
            return key, _shards.encode_placements(value)
        tensors[key] = value.detach().as_subclass(torch.Tensor)
        return key, None

    saved = {name: piece.save() for name, piece in {**state.pieces, **state.optional}.items()}
    tree, buffers = _codec.encode(saved, "state", store=store)
    tensors[own + _TREE] = torch.frombuffer(bytearray(tree), dtype=torch.uint8)
    for index, (_, buffer) in enumerate(buffers):
        tensors[f"{own}{_RAW}{index}"] = torch.utils.dlpack.from_dlpack(buffer.export())
    with _as_os_error():
        save(
            tensors,
            storage_writer=FileSystemWriter(path),
            process_group=ranks.group,
            no_dist=ranks.count == 1,
        )


def seal(path: Path, position: Position, state: TrainingState) -> None:
    """Marks the checkpoint as complete. One rank calls it, once all have written."""
    manifest = {"version": VERSION, "step": position.step, **state.progress.save()}
    (path / _MANIFEST).write_text(json.dumps(manifest) + "\n")
    sync(path / _MANIFEST)
    sync(path)


def is_sealed(path: Path) -> bool:
    return (path / _MANIFEST).is_file()


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def read(path: Path, position: Position, state: TrainingState) -> None:
    """Loads a checkpoint, or nothing if it is damaged. StateError if it does not fit `state`."""
    reader = _CheckpointReader(path, position, state.mesh)
    tree = reader.state()
    if differ := (tree.keys() - state.optional.keys()) ^ state.pieces.keys():
        where = "checkpoint" if min(differ) in tree else "trainer"
        raise StateError(
            f"{path} does not fit: only the {where} has the state {min(differ)!r}; register what "
            "was saved, or use another directory"
        )
    for name, saved in tree.items():
        try:
            {**state.pieces, **state.optional}[name].load(saved)
        except Exception as error:
            raise StateError(f"cannot load state {name!r} from {path}: {error}") from error
    state.progress.load(reader.manifest)


class _CheckpointReader:
    def __init__(self, path: Path, position: Position, mesh: DeviceMesh | None) -> None:
        self._path = path
        self._position = position
        self._mesh = mesh
        with self._together():
            self.manifest = json.loads((path / _MANIFEST).read_text())
            version = self.manifest["version"]
            if version == VERSION:
                self._entries: dict[str, Any] = (
                    FileSystemReader(path).read_metadata().state_dict_metadata
                )
        if version != VERSION:
            raise StateError(
                f"{path} has layout version {version}, and this release reads {VERSION}; upgrade "
                "Lightship"
            )

    def state(self) -> dict[str, Any]:
        """Reads this rank's tree, or rank 0's if the replica that saved it had fewer ranks."""
        own = _prefix(self._position.rank)
        own = own if own + _TREE in self._entries else ""
        count = sum(key.startswith(own + _RAW) for key in self._entries)
        keys = [own + _TREE, *(f"{own}{_RAW}{index}" for index in range(count))]
        with self._together():
            tensors = {key: self._allocate(key, None) for key in keys}
        self._load(tensors)
        tree, *buffers = (native.Buffer(tensors[key], True, False) for key in keys)
        encoded = bytes(tree.export())
        with self._together():
            stored = {key: self._allocate(key, how) for key, how in _codec.references(encoded)}
        self._load(dict(stored))
        with self._together():
            decoded: dict[str, Any] = _codec.decode(encoded, buffers, lambda to: stored[to[0]])
        return decoded

    def _allocate(self, key: str, placed: list[int | str | None] | None) -> torch.Tensor:
        entry = self._entries[key]
        dtype, mesh = entry.properties.dtype, self._mesh
        if placed is None or mesh is None:
            return torch.empty(entry.size, dtype=dtype)
        placements = _shards.decode_placements(placed)
        return dtensor.empty(entry.size, dtype=dtype, device_mesh=mesh, placements=placements)

    def _load(self, tensors: dict[str, torch.Tensor]) -> None:
        with _as_os_error():
            load(
                tensors, storage_reader=FileSystemReader(self._path), no_dist=_alone(self._position)
            )

    @contextlib.contextmanager
    def _together(self) -> Iterator[None]:
        """If one rank fails in the block, all do, and so all go on to the same older checkpoint."""
        failure = None
        try:
            yield
        except Exception as error:
            failure = f"{type(error).__name__}: {error}"
        failures = Ranks(self._position.ranks_per_replica).gather(failure)
        if first := next(filter(None, failures), None):
            raise OSError(first)


def _prefix(rank: int) -> str:
    """The prefix of a rank's own keys. Anything but a DTensor may differ between ranks."""
    return f"rank{rank}/" if rank else ""


def _alone(position: Position) -> bool:
    return position.ranks_per_replica == 1


@contextlib.contextmanager
def _as_os_error() -> Iterator[None]:
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is disabled")
            yield
    except CheckpointException as error:
        first, _ = next(iter(error.failures.values()))
        raise OSError(f"{type(first).__name__}: {first}") from error
