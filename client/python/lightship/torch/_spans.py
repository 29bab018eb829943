"""Which ranks hold each parameter, and between which of them PyTorch reduces its gradient.

Ranks are those of torch.distributed's default group. Nothing here communicates.
"""

from typing import NamedTuple

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from lightship._errors import UsageError
from lightship.torch import _private
from lightship.torch._model import Model

Group = tuple[int, ...]


class Span(NamedTuple):
    """The ranks that have one parameter in common."""

    # The mesh of a DTensor. For a plain tensor, this rank alone.
    holders: Group
    # The ranks whose gradients fully_shard or DistributedDataParallel sums, if either does.
    reducers: Group

    @property
    def ranks(self) -> frozenset[int]:
        """Those among which PyTorch keeps the parameter consistent."""
        return frozenset(self.holders + self.reducers)


def own_rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def members(group: DeviceMesh | dist.ProcessGroup) -> Group:
    """The ranks of a mesh or a process group, in its own order."""
    if isinstance(group, DeviceMesh):
        return tuple(group.mesh.flatten().tolist())
    return tuple(dist.get_process_group_ranks(group))


def of_parameters(model: Model) -> dict[str, Span]:
    """Raises UsageError for a parameter that is placed in a way that cannot be trained."""
    known: dict[int, Group] = {}

    def ranks(group: DeviceMesh | dist.ProcessGroup) -> Group:
        if id(group) not in known:
            known[id(group)] = members(group)
        return known[id(group)]

    groups: dict[int, DeviceMesh | dist.ProcessGroup] = {**_private.shard_meshes(model.sharded)}
    groups |= model.ddp_groups
    spans = {}
    for name, parameter in model.parameters.items():
        holders: Group = (own_rank(),)
        if isinstance(parameter, DTensor):
            _check_placed(name, parameter)
            holders = ranks(parameter.device_mesh)
        reducers = groups.get(id(parameter))
        spans[name] = Span(holders, () if reducers is None else ranks(reducers))
    return spans


def shard_lines(tensor: torch.Tensor) -> set[Group]:
    """For each dimension of its mesh that divides `tensor`, the ranks on this rank's line."""
    if not isinstance(tensor, DTensor):
        return set()
    grid = tensor.device_mesh.mesh
    lines = (
        line
        for dim, placement in enumerate(tensor.placements)
        if not placement.is_replicate()
        for line in grid.movedim(dim, -1).reshape(-1, grid.shape[dim]).tolist()
    )
    return {tuple(line) for line in lines if own_rank() in line and len(line) > 1}


def _check_placed(name: str, parameter: DTensor) -> None:
    if parameter.device_mesh.get_coordinate() is None:
        raise UsageError(
            f"parameter {name!r} is on a mesh without this rank; in a pipeline, give each rank "
            "only the modules of its own stages"
        )
    if parameter.requires_grad and any(each.is_partial() for each in parameter.placements):
        raise UsageError(
            f"parameter {name!r} is placed as {parameter.placements}, so each rank would add the "
            "whole update to its term of the sum; redistribute it to Shard or Replicate"
        )
