"""DTensors: their local shards, and how they pass through the state codec."""

import itertools
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from lightship import _codec
from lightship.torch import _private

# A mesh cannot be sent to a peer. A received DTensor gets this process's mesh of the same device
# type, shape and names. That is in here by then, because registering state encodes it once.
_meshes: dict[object, DeviceMesh] = {}

# A placement: Shard's dimension, Partial's operation, a strided shard's arguments, or Replicate.
Encoded = int | str | tuple[int, int] | None


class Region(NamedTuple):
    offsets: tuple[int, ...]
    shape: tuple[int, ...]


def local(tensor: torch.Tensor) -> torch.Tensor:
    """This rank's elements, on the same memory and outside autograd."""
    if not isinstance(tensor, DTensor):
        return tensor.detach()
    with torch.no_grad():
        return _private.arrived(tensor.to_local()).detach()


def is_offloaded(tensor: torch.Tensor) -> bool:
    """Whether it belongs to a mesh of GPUs, but has its shard on the host."""
    on_gpus = isinstance(tensor, DTensor) and tensor.device_mesh.device_type == "cuda"
    return on_gpus and tensor.device.type == "cpu"


def like(tensor: torch.Tensor, elements: torch.Tensor) -> torch.Tensor:
    """The reverse of `local`: `elements` with the shape and the sharding of `tensor`."""
    elements = elements.view(local(tensor).shape)
    if not isinstance(tensor, DTensor):
        if elements.stride() == tensor.stride():
            return elements
        # Fused optimizers assume that a gradient is laid out as its parameter is.
        return torch.empty_like(tensor, dtype=elements.dtype).copy_(elements)
    return _assemble(elements, tensor.device_mesh, tensor.placements, tensor.shape, tensor.stride())


def settle_gradient(parameter: torch.Tensor) -> None:
    """Gives the gradient its parameter's placements, by a collective of PyTorch's if they differ.

    Sequence parallelism, for one, leaves each rank a term of a sum. A replica with no batches could
    not know that, and neither a norm nor a heal could use such terms.
    """
    gradient = parameter.grad
    if isinstance(gradient, DTensor) and isinstance(parameter, DTensor):
        if gradient.placements != parameter.placements:
            with torch.no_grad():
                parameter.grad = gradient.redistribute(placements=parameter.placements)
    elif gradient is not None and (plain := _private.arrived(gradient)) is not gradient:
        parameter.grad = plain


def is_first_copy(tensor: torch.Tensor) -> bool:
    """True on just one of the ranks of its mesh that hold the same elements."""
    if not isinstance(tensor, DTensor):
        return True
    places = zip(tensor.placements, tensor.device_mesh.get_coordinate() or (), strict=True)
    return all(index == 0 for placement, index in places if placement.is_replicate())


def region(tensor: torch.Tensor) -> Region | None:
    """Where this rank's elements are in the whole tensor, or None if they are not one block."""
    if not isinstance(tensor, DTensor):
        return Region((0,) * tensor.ndim, tuple(tensor.shape))
    return region_on(tensor.device_mesh, tensor.placements, tensor.shape)


def region_on(
    mesh: DeviceMesh, placements: Sequence[Placement], whole: Sequence[int]
) -> Region | None:
    """As `region`, for a DTensor that is yet to be made. Each cut is that of torch.chunk."""
    # For each dimension of the tensor, the cuts in order: which part is taken, and of how many.
    cuts: list[list[tuple[int, int]]] = [[] for _ in whole]
    places = zip(placements, mesh.get_coordinate() or (), mesh.shape, strict=False)
    for placement, index, parts in reversed(list(places)):
        if strided := _private.as_strided_shard(placement):
            dim, earlier_parts = strided
        elif isinstance(placement, Shard):
            dim, earlier_parts = placement.dim, 1
        elif placement.is_replicate():
            continue
        else:
            return None
        made = list(itertools.accumulate((n for _, n in cuts[dim]), operator.mul, initial=1))
        if earlier_parts not in made:
            return None
        cuts[dim].insert(made.index(earlier_parts), (index, parts))
    offsets, shape = [0] * len(whole), list(whole)
    for dim, each in enumerate(cuts):
        for index, parts in each:
            full = -(-shape[dim] // parts)
            start = min(index * full, shape[dim])
            offsets[dim] += start
            shape[dim] = min(full, shape[dim] - start)
    return Region(tuple(offsets), tuple(shape))


def encode_placements(tensor: DTensor) -> list[Encoded]:
    return [_encode_placement(placement) for placement in tensor.placements]


def decode_placements(encoded: Sequence[Encoded]) -> list[Placement]:
    return [_decode_placement(how) for how in encoded]


def _encode_placement(placement: Placement) -> Encoded:
    if strided := _private.as_strided_shard(placement):
        return strided
    if type(placement) is Shard:
        return placement.dim
    if type(placement) is Partial:
        return placement.reduce_op
    if type(placement) is Replicate:
        return None
    raise ValueError(f"it is placed as {placement!r}; only Shard, Replicate and Partial are known")


def _decode_placement(how: Encoded) -> Placement:
    if isinstance(how, tuple):
        return _private.strided_shard(*how)
    return Replicate() if how is None else Partial(how) if isinstance(how, str) else Shard(how)


def _assemble(
    shard: torch.Tensor,
    mesh: DeviceMesh,
    placements: Sequence[Placement],
    shape: Sequence[int],
    stride: tuple[int, ...],
) -> DTensor:
    # Without the shape, uneven shards would each imply a different whole.
    outline = DTensor.from_local(
        shard.to("meta"), mesh, placements, run_check=False, shape=torch.Size(shape), stride=stride
    )
    return _private.with_shard(outline, shard)


def _encode(tensor: DTensor) -> object:
    mesh = tensor.device_mesh
    key: tuple[object, ...] = (
        mesh.device_type,
        tuple(mesh.shape),
        tuple(mesh.mesh_dim_names or ()),
    )
    known = _meshes.get(key, mesh)
    if known is not mesh and not torch.equal(known.mesh, mesh.mesh):
        # Two meshes with no names, such as the rows and the columns of a square, need their ranks.
        key += tuple(mesh.mesh.flatten().tolist())
    _meshes[key] = mesh
    return local(tensor), key, encode_placements(tensor), tuple(tensor.shape), tensor.stride()


def _decode(parts: Any) -> DTensor:
    shard, key, placements, shape, stride = parts
    if key not in _meshes:
        raise ValueError(f"it has a DTensor on the mesh {key}; shard alike on every replica")
    return _assemble(shard, _meshes[key], decode_placements(placements), shape, stride)


_codec.register(
    _codec.Extension(
        "torch.DTensor", lambda value: isinstance(value, DTensor), _encode, _decode, storable=True
    )
)
