"""DTensors: their local shards, and how they pass through the state codec."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from lightship import _codec
from lightship.torch import _private

# A mesh cannot be sent to a peer. A received DTensor gets this process's mesh of the same device
# type, shape and names. That is in here by then, because registering state encodes it once.
_meshes: dict[object, DeviceMesh] = {}


def local(tensor: torch.Tensor) -> torch.Tensor:
    """This rank's elements, on the same memory and outside autograd."""
    if not isinstance(tensor, DTensor):
        return tensor.detach()
    with torch.no_grad():
        return tensor.to_local().detach()


def like(tensor: torch.Tensor, elements: torch.Tensor) -> torch.Tensor:
    """The reverse of `local`: `elements` with the shape and the sharding of `tensor`."""
    elements = elements.view(local(tensor).shape)
    if not isinstance(tensor, DTensor):
        if elements.stride() == tensor.stride():
            return elements
        # Fused optimizers assume that a gradient is laid out as its parameter is.
        return torch.empty_like(tensor, dtype=elements.dtype).copy_(elements)
    return _assemble(elements, tensor.device_mesh, tensor.placements, tensor.shape, tensor.stride())


def counted_here(tensor: torch.Tensor) -> bool:
    """True on just one of the ranks that hold the same elements, so a norm counts them once."""
    if not isinstance(tensor, DTensor):
        return True
    places = zip(tensor.placements, tensor.device_mesh.get_coordinate() or (), strict=True)
    return all(index == 0 for placement, index in places if placement.is_replicate())


def encode_placements(tensor: DTensor) -> list[int | str | None]:
    return [_encode_placement(placement) for placement in tensor.placements]


def decode_placements(encoded: Sequence[int | str | None]) -> list[Placement]:
    return [
        Replicate() if how is None else Partial(how) if isinstance(how, str) else Shard(how)
        for how in encoded
    ]


def _encode_placement(placement: Placement) -> int | str | None:
    if type(placement) is Shard:
        return placement.dim
    if type(placement) is Partial:
        return placement.reduce_op
    if type(placement) is Replicate:
        return None
    raise ValueError(f"it is placed as {placement!r}; only Shard, Replicate and Partial are known")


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
    key = (mesh.device_type, tuple(mesh.shape), tuple(mesh.mesh_dim_names or ()))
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
