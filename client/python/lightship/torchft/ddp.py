"""Modules that average their gradients across replicas in the backward pass."""

import inspect
from typing import Any

import torch
from torch import nn
from torch.distributed import GradBucket  # type: ignore[attr-defined]

from lightship.torch import _private
from lightship.torchft._refusals import refusal
from lightship.torchft.manager import Manager
from lightship.torchft.process_group import ManagedProcessGroup

_KEYWORDS = inspect.signature(nn.parallel.DistributedDataParallel).parameters
# A joiner has missed whatever the others did before it came, so nothing may depend on that.
_FIXED: dict[str, Any] = {
    "init_sync": False,  # The first heal does that.
    "forward_sync_buffers" if "forward_sync_buffers" in _KEYWORDS else "broadcast_buffers": False,
    "find_unused_parameters": True,  # Without it, the buckets are rearranged after the first pass.
}


class DistributedDataParallel(nn.parallel.DistributedDataParallel):
    """PyTorch's, over a Manager's quorum. Each replica keeps its own buffers."""

    def __init__(self, manager: Manager, module: nn.Module, **kwargs: Any) -> None:
        for name in ("static_graph", "process_group", "device_mesh"):
            if kwargs.pop(name, None):
                raise refusal(f"DistributedDataParallel with {name}", "leave that argument out")
        kwargs.pop("broadcast_buffers", None)
        super().__init__(module, process_group=ManagedProcessGroup(manager), **kwargs | _FIXED)
        self.register_comm_hook(manager, _average)

        # A joiner or a spare must end with the participants' gradients. DDP would leave it its own
        # for a parameter that none of them has used.
        def drop_unless_participating(parameter: torch.Tensor) -> None:
            if manager.num_participants() and not manager.is_participating():
                parameter.grad = None

        for parameter in _private.reduced_by(self):
            if parameter.requires_grad:
                parameter.register_post_accumulate_grad_hook(drop_unless_participating)


def _average(manager: Manager, bucket: GradBucket) -> torch.futures.Future[torch.Tensor]:
    future: torch.futures.Future[torch.Tensor] = manager.allreduce(bucket.buffer()).get_future()
    return future


class PureDistributedDataParallel(nn.Module):
    """Averages each gradient by itself, as soon as it is there."""

    def __init__(self, manager: Manager, module: nn.Module) -> None:
        super().__init__()
        self.module = module

        def average(parameter: torch.Tensor) -> None:
            if parameter.grad is not None:
                manager.allreduce(parameter.grad).wait()

        for parameter in module.parameters():
            if parameter.requires_grad:
                parameter.register_post_accumulate_grad_hook(average)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.module(*args, **kwargs)
