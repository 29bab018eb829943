"""Every use of PyTorch's and `datasets`' private names, and what differs between releases."""

import gc
import itertools
import re
from collections.abc import Callable, Iterable
from datetime import timedelta
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist
from torch import nn
from torch._C._distributed_c10d import PrefixStore, _register_process_group
from torch.amp.grad_scaler import GradScaler, OptState
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.distributed.checkpoint.filesystem import _StorageInfo
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.distributed_c10d import _get_default_store, _world
from torch.distributed.fsdp import FSDPModule
from torch.distributed.fsdp._fully_shard import _fsdp_collectives
from torch.distributed.pipelining.stage import PipelineStage, _PipelineStageBase
from torch.distributed.tensor import DTensor, Placement
from torch.distributed.tensor._random import manual_seed
from torch.distributed.tensor.placement_types import _StridedShard
from torch.nn.modules.module import _IncompatibleKeys
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.utils._pytree import tree_leaves

from lightship._errors import UsageError
from lightship.torch._releases import RELEASE

Group = TypeVar("Group", bound=dist.ProcessGroup)

# What torch.compile and activation checkpointing add to names.
_WRAPPER_NAMES = re.compile(r"(?:^|\.)(?:_orig_mod|_checkpoint_wrapped_module)(?=\.|$)")


def unwrapped(name: str) -> str:
    """The name of a module, parameter or buffer, less the wrappers that are known by name."""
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


def load_entries(root: nn.Module, entries: dict[str, Any]) -> list[str]:
    """Does as `load_state_dict(entries, strict=False)`, and returns the unexpected keys.

    That goes through all of a module's entries for each of its children, which takes minutes for
    tens of thousands. This deals them out in one pass.
    """
    if getattr(root.load_state_dict, "__func__", None) is not nn.Module.load_state_dict:
        return list(root.load_state_dict(entries, strict=False).unexpected_keys)
    versions = getattr(entries, "_metadata", {})
    keys = _IncompatibleKeys([], [])
    errors: list[str] = []

    def visit(module: nn.Module, prefix: str, own: dict[str, Any]) -> None:
        metadata = versions.get(prefix.removesuffix("."), {})
        module._load_from_state_dict(own, prefix, metadata, True, *keys, errors)
        shares: dict[str, dict[str, Any]] = {name: {} for name in module._modules}
        for key, value in own.items():
            name, dot, _ = key[len(prefix) :].partition(".")
            if dot and name in shares and key.startswith(prefix):
                shares[name][key] = value
        for name, child in module._modules.items():
            if child is not None:
                visit(child, f"{prefix}{name}.", shares[name])
        for hook in module._load_state_dict_post_hooks.values():
            hook(module, keys)

    visit(root, "", entries)
    if errors:
        raise RuntimeError(f"{type(root).__name__} cannot load its state: {' '.join(errors)}")
    return list(keys.unexpected_keys)


def with_shard(tensor: DTensor, shard: torch.Tensor) -> DTensor:
    """A DTensor like `tensor` on `shard`, which from_local would move to the mesh's device."""
    return DTensor(shard, tensor._spec, requires_grad=False)


def strided_shard(dim: int, split_factor: int) -> Placement:
    """A Shard that divides `dim` after later dimensions of the mesh have, into that many parts."""
    return _StridedShard(dim, split_factor=split_factor)


def as_strided_shard(placement: Placement) -> tuple[int, int] | None:
    """The arguments of `strided_shard`, if that is what `placement` is."""
    if not isinstance(placement, _StridedShard):
        return None
    return placement.dim, int(placement.split_factor)


def arrived(tensor: torch.Tensor) -> torch.Tensor:
    """The plain tensor behind the result of a functional collective. Any other is itself."""
    return tensor.wait() if isinstance(tensor, AsyncCollectiveTensor) else tensor


def seed_dtensors(seed: int, mesh: DeviceMesh) -> None:
    """Seeds the random operators of DTensors on an accelerator, with no collective.

    Left alone, a process's first such operator takes over the generator of the world's rank 0.
    """
    manual_seed(seed, mesh)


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


def _groups_in(units: Iterable[FSDPModule]) -> list[Any]:
    return [group for unit in units for group in _parameter_groups(unit._get_fsdp_state())]


def shard_meshes(units: Iterable[FSDPModule]) -> dict[int, DeviceMesh]:
    """By the id of each parameter, the mesh over which fully_shard reduces its gradient."""
    parameters = (each for group in _groups_in(units) for each in group.fsdp_params)
    return {id(each.sharded_param): each.mesh_info.mesh for each in parameters}


def gradient_divisors(units: Iterable[FSDPModule]) -> dict[int, float | None]:
    """By the id of each parameter, what set_gradient_divide_factor has set. None is the default."""
    groups = _groups_in(units)
    if RELEASE >= (2, 8):
        return {
            id(p.sharded_param): g.gradient_divide_factor for g in groups for p in g.fsdp_params
        }
    if any(group.reduce_scatter_reduce_op is not None for group in groups):
        raise UsageError(
            "a weight cannot allow for set_reduce_scatter_divide_factor, whose effect in PyTorch "
            "2.7 depends on the dtype and the backend; remove that call, or use 2.8 or later"
        )
    return {}


def reduced_by(wrapper: DistributedDataParallel) -> list[nn.Parameter]:
    """The parameters whose gradients it averages."""
    return [
        p
        for name, p in wrapper.module.named_parameters()
        if name not in wrapper.parameters_to_ignore
    ]


def is_flattened_dtensor(parameter: torch.Tensor) -> bool:
    """Whether DistributedDataParallel has put this plain tensor in the place of a DTensor."""
    return hasattr(parameter, "_st_info")


def forget_ddp_pass(wrapper: DistributedDataParallel) -> None:
    """If its backward pass threw half-way, lets it begin another. That is a collective."""
    try:
        wrapper.reducer._check_reducer_finalized()
    except RuntimeError:
        dist.barrier(wrapper.process_group)  # Buckets may still be under way.
        wrapper.reducer._reset_state()


def pipeline_length(modules: Iterable[nn.Module]) -> int | None:
    """If a stage of torch.distributed.pipelining runs any of these, the ranks in its pipeline."""
    kinds: list[type] = [_PipelineStageBase]
    for kind in kinds:
        kinds += kind.__subclasses__()
    stages = (each for each in gc.get_referrers(*kinds) if type(each) in kinds)
    ours = set(modules)
    return next((s.group_size for s in stages if ours.intersection(s.submod.modules())), None)


def _wrap_method(owner: type, name: str, wrapper: Callable[..., Any]) -> Callable[[], None]:
    """Has `wrapper` called with the method and its arguments, until the result is called."""
    original = getattr(owner, name)
    setattr(owner, name, lambda *arguments, **keywords: wrapper(original, *arguments, **keywords))
    return lambda: setattr(owner, name, original)


def watch_pipeline_scaling(callback: Callable[[nn.Module, int], None]) -> Callable[[], None]:
    """Reports each module whose gradients a schedule has divided, until the result is called."""

    def scale(original: Callable[..., None], stage: Any, grad_scale_factor: int) -> None:
        original(stage, grad_scale_factor)
        callback(stage.submod, grad_scale_factor)

    return _wrap_method(_PipelineStageBase, "scale_grads", scale)


def keep_shape_inference_from_drawing(
    remember: Callable[[], Callable[[], None]],
) -> Callable[[], None]:
    """A stage runs one more forward pass in its first batch, which must not shift the dropout.

    Later releases see to that themselves. It lasts until the result is called.
    """

    def infer(original: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        restore = remember()
        try:
            return original(*arguments, **keywords)
        finally:
            restore()

    if not hasattr(PipelineStage, "_shape_inference"):
        return lambda: None
    return _wrap_method(PipelineStage, "_shape_inference", infer)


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


def is_split_by_node(dataset: object) -> bool:
    """Whether a Hugging Face IterableDataset has been through split_dataset_by_node."""
    return bool(getattr(dataset, "_distributed", None))


def last_step_of(dataset: object) -> object | None:
    """The last step of a Hugging Face IterableDataset's pipeline, if that can be found."""
    return getattr(dataset, "_ex_iterable", None)
