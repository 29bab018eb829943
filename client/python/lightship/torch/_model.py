"""The modules that a replica trains, seen as one list of named parameters."""

from collections.abc import Iterable
from typing import Any, TypeVar, cast

import torch
from torch import nn
from torch.distributed import ProcessGroup
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from lightship import _gpu
from lightship._errors import UsageError
from lightship._gradients import Gradient
from lightship.torch import _private
from lightship.torch._shards import local

T = TypeVar("T")

_REDUCIBLE = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


def listed(name: str, given: T | Iterable[T], kind: type[T]) -> list[T]:
    """Returns an argument that may be one `kind` or several as a list."""
    single = isinstance(given, kind) or not isinstance(given, Iterable)
    items: list[Any] = [given] if single else list(given)  # type: ignore[arg-type]
    if not items or not all(isinstance(item, kind) for item in items):
        raise UsageError(
            f"{name} must be a torch {kind.__name__} or a list of them, not this "
            f"{type(given).__name__}"
        )
    return items


class Model:
    """One or more modules, with their parameters by the names that they have without wrappers.

    The parameters are collected between passes, because fully_shard swaps them out during one.
    """

    def __init__(self, modules: nn.Module | Iterable[nn.Module]) -> None:
        self.roots = listed("the model", modules, nn.Module)
        self.module = self.roots[0] if len(self.roots) == 1 else nn.ModuleList(self.roots)
        self.modules: dict[str, nn.Module] = {}
        self.parameters: dict[str, nn.Parameter] = {}
        self.synchronised_norms: dict[str, nn.SyncBatchNorm] = {}
        self.sharded = [unit for unit in self.module.modules() if isinstance(unit, FSDPModule)]
        # By the id of each parameter that DistributedDataParallel reduces, over which ranks.
        self.ddp_groups: dict[int, ProcessGroup] = {}
        self._ddp: dict[str, DistributedDataParallel] = {}
        # Whether the state that was loaded last had been saved from a model on a GPU.
        self.loaded_from_gpu = False
        self._names: dict[int, str] = {}
        self._walked: list[nn.Module] = []  # With the wrappers.
        self._members: list[tuple[str, int]] = []
        self.refresh()

    def refresh(self) -> None:
        """Follows a program that has added, removed or replaced modules or parameters.

        `parameters` is a new dict if, and only if, something has changed.
        """
        self.reshard()
        if self._walked and _private.own_members(self._walked) == self._members:
            return
        modules = list(self.module.named_modules(remove_duplicate=False))
        parameters = list(self.module.named_parameters())
        for name, module in modules:
            _check_module(name or "the model", module)
        self._ddp = {n: m for n, m in modules if isinstance(m, DistributedDataParallel)}
        for name, parameter in parameters:
            if nn.parameter.is_lazy(parameter) or parameter.is_meta:
                raise UsageError(
                    f"parameter {self.plain(name)!r} has no values yet; materialize the "
                    "model first, with to_empty() or, for a lazy module, one forward pass"
                )
        self._walked = [module for _, module in modules]
        self._members = _private.own_members(self._walked)
        # A wrapper comes before the module inside it, which takes the name from it.
        self.modules = {self.plain(name): module for name, module in modules}
        self.parameters = {self.plain(name): parameter for name, parameter in parameters}
        self._names = {id(parameter): name for name, parameter in self.parameters.items()}
        self.ddp_groups = {
            id(parameter): wrapper.process_group
            for wrapper in self._ddp.values()
            for parameter in _private.reduced_by(wrapper)
        }
        self.synchronised_norms = {
            name: norm for name, norm in self.modules.items() if isinstance(norm, nn.SyncBatchNorm)
        }

    def plain(self, name: str) -> str:
        """The name of a module, parameter or buffer, as it is in the model without wrappers."""
        return _private.unwrapped(self.without_ddp(name))

    def without_ddp(self, name: str) -> str:
        """Leaves out DistributedDataParallel's "module", which only this model can tell apart."""
        for wrapper in reversed(self._ddp):
            inner = f"{wrapper}.module".removeprefix(".")
            if name == inner or name.startswith(f"{inner}."):
                name = (wrapper + name.removeprefix(inner)).removeprefix(".")
        return name

    def refresh_unless_sharded(self) -> None:
        """For every step, where it would undo the gathering of weights that a program asked for."""
        if not self.sharded:
            self.refresh()

    def has(self, parameter: object) -> bool:
        return id(parameter) in self._names

    def trainable(self) -> list[str]:
        return [name for name, parameter in self.parameters.items() if parameter.requires_grad]

    def name_of(self, parameter: torch.Tensor) -> str:
        if not self.has(parameter):
            self.refresh()
        if not self.has(parameter):
            raise UsageError(
                f"a parameter of shape {tuple(parameter.shape)} is not in the model, so it would "
                "be neither reduced nor healed; pass every module in a list, and make optimizers "
                "after fully_shard"
            )
        return self._names[id(parameter)]

    def groups_of(self, optimizer: Optimizer) -> list[list[str]]:
        return [list(map(self.name_of, group["params"])) for group in optimizer.param_groups]

    def names_in(self, optimizer: Optimizer) -> list[str]:
        """Unlike `groups_of`, this passes over a parameter that is not in the model."""
        held = (id(p) for group in optimizer.param_groups for p in group["params"])
        return [self._names[each] for each in held if each in self._names]

    def gradient(self, name: str) -> Gradient:
        """Describes a parameter's gradient for GradientSync."""
        parameter = self.parameters[name]
        dtype = getattr(parameter, "grad_dtype", None) or parameter.dtype
        if dtype not in _REDUCIBLE:
            raise UsageError(
                f"parameter {name!r} is {dtype}, which cannot be reduced; keep it as float16, "
                "bfloat16, float32 or float64 (a complex one by way of torch.view_as_real)"
            )
        shard = local(parameter)
        return Gradient(name, shard.numel(), str(dtype).removeprefix("torch."), _gpu.index(shard))

    @property
    def on_gpu(self) -> bool:
        return any(parameter.is_cuda for parameter in self.parameters.values())

    @property
    def mesh(self) -> DeviceMesh | None:
        meshes = (p.device_mesh for p in self.parameters.values() if isinstance(p, DTensor))
        return next(meshes, None)

    def sharded_roots(self) -> list[nn.Module]:
        """The fully_shard modules that are inside no other."""
        units = cast(list[nn.Module], self.sharded)
        inner = {id(part) for unit in units for part in unit.modules() if part is not unit}
        return [unit for unit in units if id(unit) not in inner]

    def reshard(self) -> None:
        """Drops the weights that fully_shard gathered, which would be stale after an update."""
        for unit in self.sharded:
            unit.reshard()

    def clear_gradients(self) -> None:
        for parameter in self.parameters.values():
            parameter.grad = None

    def forget_pass(self) -> None:
        """Drops what a forward or backward pass left behind, also one that threw half-way."""
        self.clear_gradients()
        _private.forget_pass(self.sharded)
        for wrapper in self._ddp.values():
            _private.forget_ddp_pass(wrapper)


def _check_module(name: str, module: nn.Module) -> None:
    if isinstance(module, DistributedDataParallel) and any(
        isinstance(p, DTensor) or _private.is_flattened_dtensor(p)
        for p in _private.reduced_by(module)
    ):
        raise UsageError(
            f"{name} has DTensors inside DistributedDataParallel, which hides their placements; "
            "use fully_shard, with a mesh of the shape (ranks, 1) if it is not to shard"
        )
    if isinstance(module, FullyShardedDataParallel):
        raise UsageError(f"{name} is wrapped in FullyShardedDataParallel; use fully_shard")
    if isinstance(module, nn.Embedding | nn.EmbeddingBag) and (
        module.sparse and module.weight.requires_grad
    ):
        raise UsageError(
            f"{name} has sparse gradients, which cannot be reduced; make it with sparse=False"
        )
