"""Every use of PyTorch's private names, and whatever differs between its releases."""

import itertools
import re
from collections.abc import Iterable
from datetime import timedelta
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist
from torch import nn
from torch._C._distributed_c10d import PrefixStore, _register_process_group
from torch.amp.grad_scaler import GradScaler, OptState
from torch.distributed.checkpoint.filesystem import _StorageInfo
from torch.distributed.distributed_c10d import _get_default_store, _world
from torch.distributed.fsdp import FSDPModule
from torch.distributed.fsdp._fully_shard import _fsdp_collectives
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.utils._pytree import tree_leaves

from lightship._errors import UsageError
from lightship.torch._releases import RELEASE

Group = TypeVar("Group", bound=dist.ProcessGroup)

# What torch.compile and activation checkpointing add to names.
_WRAPPER_NAMES = re.compile(r"(?:^|\.)(?:_orig_mod|_checkpoint_wrapped_module)(?=\.|$)")


def unwrapped(name: str) -> str:
    """The name of a module, parameter or buffer, as it is in the model without wrappers."""
    return _WRAPPER_NAMES.sub("", name).removeprefix(".")


def version(tensor: torch.Tensor) -> int:
    """The count of a tensor's in-place writes. It misses those through .data or to_local()."""
    return tensor._version


def own_members(modules: Iterable[nn.Module]) -> list[tuple[str, int]]:
    """The names and ids of each module's children and parameters. Far quicker than a walk."""
    tables = (table for module in modules for table in (module._modules, module._parameters))
    return [(name, id(member)) for table in tables for name, member in table.items()]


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


def separate_learning_rates(optimizer: Optimizer) -> None:
    """Before 2.10, SequentialLR makes a tensor `lr` the very object that `initial_lr` is.

    Each change to the one then changes the other, which a copy of the state would not repeat.
    """
    for group in optimizer.param_groups:
        if group.get("lr") is group.get("initial_lr") and torch.is_tensor(group.get("lr")):
            group["lr"] = group["lr"].clone()


def separate_last_rates(objects: Iterable[object]) -> None:
    """Before 2.10, a scheduler's record of a tensor `lr` is that tensor. Call this between steps.

    The record of one that has had its turn would go on changing, but not in a copy of the state.
    """
    if RELEASE >= (2, 10):
        return
    for scheduler in objects:
        if isinstance(scheduler, LRScheduler) and hasattr(scheduler, "_last_lr"):
            rates: list[Any] = scheduler._last_lr
            scheduler._last_lr = [r.clone() if isinstance(r, torch.Tensor) else r for r in rates]
            separate_last_rates(getattr(scheduler, "_schedulers", ()))


def _parameter_groups(state: Any) -> list[Any]:
    """Those of a fully_shard module's state. Older releases have one at most."""
    if hasattr(state, "_fsdp_param_groups"):
        return list(state._fsdp_param_groups)
    return [state._fsdp_param_group] if state._fsdp_param_group else []


def gradient_divisors(units: Iterable[FSDPModule]) -> set[float | None]:
    """What set_gradient_divide_factor has set in these fully_shard modules. None is the default."""
    groups = [group for unit in units for group in _parameter_groups(unit._get_fsdp_state())]
    if RELEASE >= (2, 8):
        return {group.gradient_divide_factor for group in groups}
    if any(group.reduce_scatter_reduce_op is not None for group in groups):
        raise UsageError(
            "a weight cannot allow for set_reduce_scatter_divide_factor, whose effect in PyTorch "
            "2.7 depends on the dtype and the backend; remove that call, or use 2.8 or later"
        )
    return {None for _ in groups}


def forget_pass(units: Iterable[FSDPModule]) -> None:
    """Drops what a pass left in these fully_shard modules, also one that threw half-way."""
    for unit in units:
        state: Any = unit._get_fsdp_state()
        if state._is_root and hasattr(unit, "reset_iter_state"):
            unit.reset_iter_state()
        elif state._is_root:
            _reset_iteration(state)
        for group in _parameter_groups(state):
            for parameter in group.fsdp_params:
                _drop_unreduced_gradient(parameter)


def _reset_iteration(root: Any) -> None:
    """Puts a root module and those below it at rest, in a release without reset_iter_state."""
    context = root._state_ctx
    context.iter_forward_root = None
    context.post_backward_final_callback_queued = False
    root._comm_ctx.post_forward_order.clear()
    for state in context.all_states:
        state._training_state = type(state._training_state).IDLE
        state._modules_to_run_forward.clear()
        for group in _parameter_groups(state):
            group._training_state = state._training_state
            group._partial_reduce_output = None
            group.finalize_backward()  # It waits for the collectives that are under way.
            group.reshard()


def _drop_unreduced_gradient(parameter: Any) -> None:
    """Before 2.15, even reset_iter_state leaves this for the next reduce-scatter to add."""
    if hasattr(parameter, "_unsharded_param"):
        parameter._unsharded_param.grad = None
    if parameter.unsharded_accumulated_grad is not None:
        parameter.unsharded_accumulated_grad = None


def _make_fully_shard_average_over_gloo() -> None:
    """Gloo's reduce-scatter sums whatever it is asked to do, in the releases that call for this.

    fully_shard asks it to average float32 and bfloat16, so those gradients come out too large by
    the number of ranks. Other dtypes it divides itself, and this makes it do so for all.
    """
    collectives: Any = _fsdp_collectives
    choose = collectives._get_gradient_divide_factors

    def choose_for_gloo(shards: Any, copies: Any, dtype: Any, device: str, *more: Any) -> Any:
        over_gloo = device == "cpu" or dist.get_backend(shards) == "gloo"
        return choose(shards, copies, torch.float64 if over_gloo else dtype, device, *more)

    collectives._get_gradient_divide_factors = choose_for_gloo


if RELEASE < (2, 9):
    _make_fully_shard_average_over_gloo()


def add_other_names(group: type[Group]) -> type[Group]:
    """Gives a process group's collectives the other names by which some release calls them."""
    for method, names in {
        "allreduce": ["allreduce_coalesced"],
        "all_gather_single": [
            "all_gather_single_coalesced",
            "allgather_into_tensor_coalesced",
            "_allgather_base",
        ],
        "reduce_scatter_single": [
            "reduce_scatter_single_coalesced",
            "reduce_scatter_tensor_coalesced",
            "_reduce_scatter_base",
        ],
    }.items():
        for name in names:
            setattr(group, name, getattr(group, method))
    return group


def register_group(group: dist.ProcessGroup, name: str, backend: str) -> None:
    """Lets functional collectives find a group by name, and enters it in torch's tables.

    Without an entry there, torch replaces the group's exceptions with one of its own.
    """
    _register_process_group(cast(Any, name), group)
    world: Any = _world
    world.pg_map[group] = (backend, None)
    world.pg_names[group] = name
    world.pg_backend_config[group] = f"cpu:{backend},cuda:{backend}"
    if RELEASE < (2, 8):
        world.pg_group_ranks[group] = _NoGlobalRanks(group)


class _NoGlobalRanks(dict[int, int]):
    """A group's table of global ranks, for a release that looks one up even for `group_src=`.

    That search succeeds, and its result is not used. A search by global rank still raises.
    """

    def __init__(self, group: dist.ProcessGroup) -> None:
        self._group = group

    def items(self) -> Any:
        return [(-1, rank) for rank in range(self._group.size())]


_host_groups = itertools.count()


def host_group(rank: int, size: int, timeout: timedelta) -> Any:
    """A Gloo group of all the ranks, which must make theirs in the same order.

    Unlike one from new_group, it is in none of torch's tables. So it outlives
    destroy_process_group, and its connections close as soon as it is dropped.
    """
    store = PrefixStore(f"lightship/{next(_host_groups)}", _get_default_store())
    return dist.ProcessGroupGloo(store, rank, size, timeout)


def storage_info(file: str, offset: int, length: int) -> object:
    """The place of a chunk, as the index of a torch.distributed.checkpoint has it."""
    return _StorageInfo(file, offset, length)


def tensors_in(value: object) -> list[torch.Tensor]:
    """The tensors in a module's output, however it nests them."""
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, torch.Tensor)]
