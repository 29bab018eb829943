"""Registered state as a checkpoint's chunks of tensors, and back.

A DTensor is one tensor under its path, of which each rank has a chunk. Anything else may differ
between ranks, so each keeps its own: plain tensors under their paths, and the rest encoded as for a
heal, in more tensors of bytes.
"""

import hashlib
import json
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement, Replicate, Shard

from lightship import _codec, _gpu
from lightship._errors import StateError
from lightship._extension import native
from lightship.torch import _private, _shards
from lightship.torch._checkpoint_tensors import Chunk, Reader, Shape
from lightship.torch._position import Position
from lightship.torch._training_state import TrainingState

_TREE = "lightship/tree"
_RAW = "lightship/raw/"


class Snapshot(NamedTuple):
    """One rank's part of a checkpoint. Its chunks are the live tensors, unless it was staged."""

    replica: str
    step: int
    progress: dict[str, Any]
    chunks: list[Chunk]
    bound_to_ranks: list[str]


def snapshot(position: Position, state: TrainingState) -> Snapshot:
    own = _prefix(position.rank)
    keys = {own + _TREE}
    chunks: list[Chunk] = []
    bound_to_ranks: list[str] = []

    def unused(key: str) -> str:
        while key in keys:
            key += "'"
        keys.add(key)
        return key

    def store(value: torch.Tensor, path: _codec.Path) -> object:
        where = ".".join(map(str, path))
        if not isinstance(value, DTensor):
            if not _is_plain(value):
                return None
            chunks.append(_whole(unused(own + where), value.detach().as_subclass(torch.Tensor)))
            return chunks[-1].key, None
        shard, key, whole = _shards.local(value), unused(where), tuple(value.shape)
        offsets, shape = _region(whole, value.device_mesh, value.placements)
        if (
            type(shard) is not torch.Tensor
            or shard.shape != shape
            or value.device_mesh != state.layout.model.mesh
            or any(placement.is_partial() for placement in value.placements)
        ):
            # It is no plain block of a whole. The codec keeps it as this rank's own.
            bound_to_ranks.append(where)
            return None
        # Empty shards would share their offsets. The first is kept, in case there is no other.
        if _shards.counted_here(value) and (shard.numel() or position.rank == 0):
            chunks.append(Chunk(key, whole, offsets, shard))
        details = {
            "strides": value.stride(),
            "order": sorted(range(shard.ndim), key=lambda dim: -shard.stride()[dim]),
            "offloaded": shard.device.type != value.device_mesh.device_type,
        }
        return key, _shards.encode_placements(value), details

    saved = {name: piece.save() for name, piece in {**state.pieces, **state.optional}.items()}
    tree, buffers = _codec.encode(saved, "state", store=store)
    chunks.append(_whole(own + _TREE, torch.frombuffer(bytearray(tree), dtype=torch.uint8)))
    for index, (_, buffer) in enumerate(buffers):
        chunks.append(
            _whole(f"{own}{_RAW}{index}", torch.utils.dlpack.from_dlpack(buffer.export()))
        )
    # Other threads will read the tensors, on other streams.
    _finish_copies(chunks)
    progress = json.loads(json.dumps(state.progress.save()))
    return Snapshot(position.replica, position.step, progress, chunks, bound_to_ranks)


class Staging:
    """Memory on the host for one snapshot at a time, which the next one uses again."""

    def __init__(self) -> None:
        self._tensors: dict[tuple[object, ...], torch.Tensor] = {}

    def copy(self, live: Snapshot) -> Snapshot:
        """A snapshot that training cannot change. It is valid until the next call."""
        kinds = [(c.key, c.elements.dtype, c.elements.shape) for c in live.chunks]
        self._tensors = {kind: self._tensors[kind] for kind in kinds if kind in self._tensors}
        staged = []
        for kind, chunk in zip(kinds, live.chunks, strict=True):
            source = chunk.elements
            if kind not in self._tensors:
                self._tensors[kind] = torch.empty_like(
                    source, device="cpu", pin_memory=source.is_cuda
                )
            copied = self._tensors[kind].copy_(source, non_blocking=True)
            staged.append(chunk._replace(elements=copied))
        _finish_copies(live.chunks)
        return live._replace(chunks=staged)


def saved_ranks(reader: Reader) -> int:
    """How many ranks wrote the checkpoint."""
    count = 1
    while _prefix(count) + _TREE in reader.chunks:
        count += 1
    return count


def read(reader: Reader, rank: int, mesh: DeviceMesh | None) -> dict[str, Any]:
    """Each piece as `rank` saved it, with this process's shards of the DTensors on `mesh`."""
    tree, buffers = _read_tree(reader, rank)
    wanted: list[Chunk] = []
    tensors = {}
    for key, *how in _codec.references(tree):
        chunk, tensors[key] = _allocate(reader, key, mesh, *how)
        wanted.append(chunk)
    reader.fill(wanted)
    pieces: dict[str, Any] = _codec.decode(tree, buffers, lambda to: tensors[to[0]])
    return pieces


def fingerprints(reader: Reader, rank: int) -> dict[str, bytes]:
    """For each piece, a hash of what `rank` saved apart from its shards."""
    tree, buffers = _read_tree(reader, rank)
    own = [key for key, placed, *_ in _codec.references(tree) if placed is None]
    chunks = {key: _allocate(reader, key, None, None)[0] for key in own}
    reader.fill(chunks.values())
    pieces = _codec.decode(tree, buffers, lambda to: to[0] if to[1] else chunks[to[0]].elements)
    found = {}
    for name, piece in pieces.items():
        encoded, memory = _codec.encode(piece, name, for_audit=True)
        digest = hashlib.sha256(encoded)
        for _, buffer in memory:
            digest.update(buffer.export())
        found[name] = digest.digest()
    return found


def install(pieces: dict[str, Any], progress: object, state: TrainingState, where: str) -> None:
    """Loads what `read` returned. StateError if it does not fit `state`."""
    if differ := (pieces.keys() - state.optional.keys()) ^ state.pieces.keys():
        owner = "checkpoint" if min(differ) in pieces else "trainer"
        raise StateError(
            f"{where} does not fit: only the {owner} has the state {min(differ)!r}; register what "
            "was saved, or use another directory"
        )
    for name, saved in pieces.items():
        try:
            {**state.pieces, **state.optional}[name].load(saved)
        except Exception as error:
            raise StateError(f"cannot load state {name!r} from {where}: {error}") from error
    state.progress.load(progress)


def _read_tree(reader: Reader, rank: int) -> tuple[bytes, list[native.Buffer]]:
    own = _prefix(rank)
    count = sum(key.startswith(own + _RAW) for key in reader.chunks)
    keys = [own + _TREE, *(f"{own}{_RAW}{index}" for index in range(count))]
    chunks = [_allocate(reader, key, None, None)[0] for key in keys]
    reader.fill(chunks)
    tree, *buffers = (native.Buffer(chunk.elements, True, False) for chunk in chunks)
    return bytes(tree.export()), buffers


def _allocate(
    reader: Reader,
    key: str,
    mesh: DeviceMesh | None,
    placed: list[int | str | None] | None,
    details: dict[str, Any] | None = None,
) -> tuple[Chunk, torch.Tensor]:
    """The chunk to read, and the tensor that is on its memory. Layout 1 has no `details`."""
    whole, dtype = reader.chunks[key][0].whole, reader.chunks[key][0].dtype
    details = details or {"strides": torch.empty(whole, device="meta").stride()}
    order = details.get("order", range(len(whole)))
    if placed is None or mesh is None:
        tensor = torch.empty_permuted(whole, list(order), dtype=dtype, device="cpu")
        return _whole(key, tensor), tensor
    placements = _shards.decode_placements(placed)
    if len(placements) != mesh.ndim:
        # fully_shard shards along a mesh's last dimension, and replicates along the other.
        placements = [*[Replicate()] * (mesh.ndim - 1), placements[-1]]
    offsets, shape = _region(whole, mesh, placements)
    device = "cpu" if details.get("offloaded") else mesh.device_type
    shard = torch.empty_permuted(shape, list(order), dtype=dtype, device=device)
    outline = DTensor.from_local(
        shard.to("meta"), mesh, placements, shape=torch.Size(whole), stride=details["strides"]
    )
    return Chunk(key, whole, offsets, shard), _private.with_shard(outline, shard)


def _region(whole: Shape, mesh: DeviceMesh, placements: Sequence[Placement]) -> tuple[Shape, Shape]:
    """The offsets and the shape of this rank's shard. A DTensor divides as torch.chunk does."""
    offsets, shape = [0] * len(whole), list(whole)
    places = zip(placements, mesh.get_coordinate() or (), mesh.shape, strict=False)
    for placement, index, parts in places:
        if isinstance(placement, Shard):
            length = shape[placement.dim]
            full = -(-length // parts)
            start = min(index * full, length)
            offsets[placement.dim] += start
            shape[placement.dim] = min(full, length - start)
    return tuple(offsets), tuple(shape)


def _is_plain(tensor: torch.Tensor) -> bool:
    """Whether its own memory holds its elements. If not, the codec says why it is refused."""
    dispatches = type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    return not (dispatches or tensor.is_quantized or tensor.is_nested)


def _whole(key: str, tensor: torch.Tensor) -> Chunk:
    return Chunk(key, tuple(tensor.shape), (0,) * tensor.ndim, tensor)


def _finish_copies(chunks: list[Chunk]) -> None:
    for tensor in {chunk.elements.device: chunk.elements for chunk in chunks}.values():
        _gpu.finish(tensor)


def _prefix(rank: int) -> str:
    """The prefix of a rank's own keys."""
    return f"rank{rank}/" if rank else ""
