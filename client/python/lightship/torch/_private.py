"""Every use of PyTorch's private names, and whatever differs between its releases."""

import re
from collections.abc import Iterable
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import nn
from torch._C._distributed_c10d import _register_process_group
from torch.amp.grad_scaler import GradScaler, OptState
from torch.distributed.distributed_c10d import _world
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

# What torch.compile and activation checkpointing add to names.
_WRAPPER_NAMES = re.compile(r"(?:^|\.)(?:_orig_mod|_checkpoint_wrapped_module)(?=\.|$)")


def unwrapped(name: str) -> str:
    """The name of a module, parameter or buffer, as it is in the model without wrappers."""
    return _WRAPPER_NAMES.sub("", name).removeprefix(".")


def version(tensor: torch.Tensor) -> int:
    """The count of a tensor's in-place writes. It misses those through .data or to_local()."""
    return tensor._version


def own_buffers(module: nn.Module) -> dict[str, torch.Tensor | None]:
    """The buffers of the module itself, with those that are None."""
    return module._buffers


def is_persistent(module: nn.Module, buffer: str) -> bool:
    return buffer not in module._non_persistent_buffers_set


def with_shard(tensor: DTensor, shard: torch.Tensor) -> DTensor:
    """A DTensor like `tensor` on `shard`, which from_local would move to the mesh's device."""
    return DTensor(shard, tensor._spec, requires_grad=False)


def is_unscaled(scaler: GradScaler, optimizer: Optimizer) -> bool:
    """Whether a second unscale_() would raise."""
    return scaler._per_optimizer_states[id(optimizer)]["stage"] is not OptState.READY


def gradient_divisors(units: Iterable[FSDPModule]) -> set[float | None]:
    """What set_gradient_divide_factor has set in these fully_shard modules. None is the default."""
    return {
        group.gradient_divide_factor
        for unit in units
        for group in unit._get_fsdp_state()._fsdp_param_groups
    }


def forget_pass(units: Iterable[FSDPModule]) -> None:
    """Drops what a pass left in these fully_shard modules, also one that threw half-way."""
    for unit in units:
        if unit._get_fsdp_state()._is_root and hasattr(unit, "reset_iter_state"):
            unit.reset_iter_state()


def register_group(group: dist.ProcessGroup, name: str, backend: str) -> None:
    """Lets functional collectives find a group by name, and enters it in torch's tables.

    Without an entry there, torch replaces the group's exceptions with one of its own.
    """
    _register_process_group(cast(Any, name), group)
    world: Any = _world
    world.pg_map[group] = (backend, None)
    world.pg_names[group] = name
    world.pg_backend_config[group] = f"cpu:{backend},cuda:{backend}"
