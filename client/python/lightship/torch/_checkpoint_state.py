"""Registered state as a checkpoint's chunks of tensors, and back.

A DTensor is one tensor under its path, of which each rank has a chunk. Anything else may differ
between ranks, so each keeps its own: plain tensors under their paths, and the rest encoded as for a
heal, in more tensors of bytes.

A DTensor that belongs to a parameter, as an optimizer's moments do, is loaded in whichever way that
parameter is divided by then.
"""

import hashlib
import json
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch.distributed.tensor import DTensor, Replicate

from lightship import _codec, _gpu
from lightship._errors import StateError
from lightship._extension import native
from lightship.torch import _private, _shards
from lightship.torch._checkpoint_tensors import Chunk, Reader
from lightship.torch._model import Model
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
    stages: tuple[int, ...] = ()


def snapshot(position: Position, state: TrainingState) -> Snapshot:
    layout = state.layout
    own, stage = _prefix(position.rank), layout.stages.of_rank[position.rank]
    leads_stage = position.rank == layout.stages.of_rank.index(stage)
    keys = {own + _TREE}
    chunks: list[Chunk] = []
    bound_to_ranks: list[str] = []
    saved = {name: piece.save() for name, piece in {**state.pieces, **state.optional}.items()}
    # A release that does not know an optional piece would refuse the checkpoint for its name.
    saved = {n: value for n, value in saved.items() if value is not None or n in state.pieces}

    def unused(key: str) -> str:
        while key in keys:
            key += "'"
        keys.add(key)
        return key

    def store(value: torch.Tensor, path: _codec.Path) -> object:
        where = ".".join(map(str, path))
        # The stages' weights together are one model, which PyTorch alone should be able to read.
        in_model = layout.stages.distinct_names and path[:1] == ("model",)
        if not isinstance(value, DTensor):
            if not _is_plain(value):
                return None
            key = unused(where if in_model and leads_stage else own + where)
            chunks.append(_whole(key, value.detach().as_subclass(torch.Tensor)))
            return key, None
        key = unused(where if in_model or not stage else f"stage{stage}/{where}")
        shard, block = _shards.local(value), _shards.region(value)
        parameter = _parameter_like(value, _names_on(path, saved), layout.model)
        mesh = value.device_mesh
        divisible = parameter or (
            mesh == layout.model.mesh and mesh.size() == position.ranks_per_replica
        )
        if not (divisible and block and type(shard) is torch.Tensor and shard.shape == block.shape):
            # It is no plain block of a whole. The codec keeps it as this rank's own.
            bound_to_ranks.append(where)
            return None
        counted = layout.counts(parameter) if parameter else _shards.is_first_copy(value)
        # Empty shards would share their offsets. The first is kept, in case there is no other.
        if counted and (shard.numel() or leads_stage):
            chunks.append(Chunk(key, tuple(value.shape), block.offsets, shard))
        details = {
            "strides": value.stride(),
            "order": sorted(range(shard.ndim), key=lambda dim: -shard.stride()[dim]),
            "offloaded": shard.device.type != mesh.device_type,
            "parameter": parameter,
        }
        return key, _shards.encode_placements(value), details

    tree, buffers = _codec.encode(saved, "state", store=store)
    chunks.append(_whole(own + _TREE, torch.frombuffer(bytearray(tree), dtype=torch.uint8)))
    for index, (_, buffer) in enumerate(buffers):
        chunks.append(
            _whole(f"{own}{_RAW}{index}", torch.utils.dlpack.from_dlpack(buffer.export()))
        )
    # Other threads will read the tensors, on other streams.
    _finish_copies(chunks)
    progress = json.loads(json.dumps(state.progress.save()))
    stages = layout.stages.of_rank
    return Snapshot(position.replica, position.step, progress, chunks, bound_to_ranks, stages)


def _names_on(path: _codec.Path, saved: Any) -> Iterator[object]:
    """The keys along a path into `saved`, with an optimizer's indices as its parameters' names."""
    yield from path
    for depth, key in enumerate(path[:-1]):
        if key == "state" and isinstance(saved, Mapping) and {"names", "param_groups"} <= {*saved}:
            for names, group in zip(saved["names"], saved["param_groups"], strict=False):
                pairs = zip(names, group["params"], strict=False)
                yield from (name for name, index in pairs if index == path[depth + 1])
        try:
            saved = saved[key]
        except (LookupError, TypeError):
            return  # The rest of the path is inside something that the codec has converted.


def _parameter_like(tensor: DTensor, names: Iterator[object], model: Model) -> str | None:
    """The first of `names` that is a parameter with the shape and the sharding of `tensor`."""
    for name in names:
        if isinstance(name, str) and isinstance(other := model.parameters.get(name), DTensor):
            alike = (other.shape, other.placements) == (tensor.shape, tensor.placements)
            if alike and other.device_mesh == tensor.device_mesh:
                return name
    return None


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


def read(reader: Reader, rank: int, model: Model) -> dict[str, Any]:
    """Each piece as `rank` saved it, with this process's shards of the DTensors."""
    tree, buffers = _read_tree(reader, rank)
    wanted: list[Chunk] = []
    tensors = {}
    for key, *how in _codec.references(tree):
        chunk, tensors[key] = _allocate(reader, key, model, *how)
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
    model: Model | None,
    placed: list[_shards.Encoded] | None,
    details: dict[str, Any] | None = None,
) -> tuple[Chunk, torch.Tensor]:
    """The chunk to read, and the tensor that is on its memory. Layout 1 has no `details`."""
    whole, dtype = reader.chunks[key][0].whole, reader.chunks[key][0].dtype
    details = details or {"strides": torch.empty(whole, device="meta").stride()}
    order = details.get("order", range(len(whole)))
    mesh, parameter = None, None
    if placed is not None and model is not None:
        parameter = model.parameters.get(details.get("parameter") or "")
        mesh = model.mesh if parameter is None else getattr(parameter, "device_mesh", None)
    if placed is None or mesh is None:
        tensor = torch.empty_permuted(whole, list(order), dtype=dtype, device="cpu")
        return _whole(key, tensor), tensor
    placements = _shards.decode_placements(placed)
    if isinstance(parameter, DTensor) and parameter.shape == whole:
        placements = list(parameter.placements)
    elif len(placements) != mesh.ndim:
        # fully_shard shards along a mesh's last dimension, and replicates along the other.
        placements = [*[Replicate()] * (mesh.ndim - 1), placements[-1]]
    if (block := _shards.region_on(mesh, placements, whole)) is None:
        raise StateError(f"{key} cannot be divided as {placements}; resume with the same meshes")
    offsets, shape = block
    device = "cpu" if details.get("offloaded") else mesh.device_type
    shard = torch.empty_permuted(shape, list(order), dtype=dtype, device=device)
    outline = DTensor.from_local(
        shard.to("meta"), mesh, placements, shape=torch.Size(whole), stride=details["strides"]
    )
    return Chunk(key, whole, offsets, shard), _private.with_shard(outline, shard)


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
