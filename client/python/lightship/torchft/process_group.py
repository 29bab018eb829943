"""ManagedProcessGroup, and the groups that a Manager takes."""

from typing import Any

import torch
import torch.distributed as dist

from lightship._typing import Self
from lightship.torch import _private, _process_group
from lightship.torchft._groups import (
    ErrorSwallowingProcessGroupWrapper,
    FakeProcessGroupWrapper,
    ProcessGroup,
    ProcessGroupBaby,
    ProcessGroupBabyGloo,
    ProcessGroupBabyNCCL,
    ProcessGroupBabyXCCL,
    ProcessGroupDummy,
    ProcessGroupGloo,
    ProcessGroupNCCL,
    ProcessGroupWrapper,
    ProcessGroupXCCL,
)
from lightship.torchft.manager import Manager

__all__ = [
    "ErrorSwallowingProcessGroupWrapper",
    "FakeProcessGroupWrapper",
    "ManagedProcessGroup",
    "ProcessGroup",
    "ProcessGroupBaby",
    "ProcessGroupBabyGloo",
    "ProcessGroupBabyNCCL",
    "ProcessGroupBabyXCCL",
    "ProcessGroupDummy",
    "ProcessGroupGloo",
    "ProcessGroupNCCL",
    "ProcessGroupWrapper",
    "ProcessGroupXCCL",
]


@_private.add_other_names
class ManagedProcessGroup(_process_group.ManagedProcessGroup):
    """The group across replicas, for torch.distributed. Its allreduce is the Manager's."""

    def __init__(self, manager: Manager) -> None:
        super().__init__(manager.__lightship_quorums__().manager)
        self._manager = manager

    def allreduce(self, tensors: Any, opts: Any = None) -> dist.Work:  # type: ignore[override]
        op = dist.ReduceOp.SUM if opts is None else getattr(opts, "reduceOp", opts)
        tensors = [tensors] if torch.is_tensor(tensors) else tensors
        return self._manager.__lightship_quorums__().allreduce(tensors, op)

    def size(self) -> int:
        """The number of participants, which leaves out a replica that is being healed."""
        return self._manager.num_participants()

    def register(self, name: str) -> Self:
        """Returns this group, which functional collectives have been able to find all along."""
        return self

    def unregister(self) -> None:
        """Has no effect. The group ends with its Manager."""

    def errored(self) -> Exception | None:
        return self._manager.errored()
