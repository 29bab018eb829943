"""LocalSGD and DiLoCo as torchft has them: contexts that hook into the inner optimizer's step."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from lightship import _options
from lightship._errors import UsageError
from lightship._typing import Self
from lightship.torch._global_weights import GlobalWeights
from lightship.torch._model import Model, listed
from lightship.torch._shards import local
from lightship.torchft.manager import Manager

Tensors = dict[str, torch.Tensor]


class _Periodic:
    """Counts an optimizer's steps inside a `with` block, and averages tensors across replicas."""

    def __init__(self, manager: Manager, optimizer: Optimizer, sync_every: int) -> None:
        if _options.integer("sync_every", sync_every) < 1:
            raise UsageError(f"sync_every is {sync_every}; it must be 1 or more")
        self._manager = manager
        self._local_optimizer = optimizer
        self._local_step = 0
        self._hooks: list[RemovableHandle] = []
        # Quorums start between inner steps, where a peer's state can always be loaded at once.
        manager.__lightship_quorums__().state.stop_watching(may_wait=False)

    def __enter__(self) -> Self:
        self._hooks.append(self._local_optimizer.register_step_post_hook(self._count))
        return self

    def __exit__(self, *exception: object) -> None:
        while self._hooks:
            self._hooks.pop().remove()

    def _count(self, *_: object) -> None:
        self._local_step += 1
        self._after_inner_step()
        # A window can be too long for a drain to wait. The last replica does, to hand its state on.
        quorums = self._manager.__lightship_quorums__()
        if quorums.manager.drain_requested and quorums.participants != 1:
            quorums.leave()

    def _after_inner_step(self) -> None:
        raise NotImplementedError

    def _start_average(self, tensors: Tensors, *, should_quantize: bool = False) -> None:
        for tensor in tensors.values():
            self._manager.allreduce(tensor, should_quantize)


class LocalSGD(_Periodic):
    """Every `sync_every` steps of `optimizer`, all replicas take the mean of their weights."""

    def __init__(
        self, manager: Manager, model: nn.Module, optimizer: Optimizer, sync_every: int
    ) -> None:
        super().__init__(manager, optimizer, sync_every)
        self._model = model
        self._sync_every = sync_every

    def _after_inner_step(self) -> None:
        if self._local_step >= self._sync_every:
            self.sync()

    def sync(self) -> None:
        """Takes the mean now. If a replica is lost meanwhile, the rest take theirs."""
        while True:
            self._manager.start_quorum()
            weights = {name: local(value) for name, value in self._model.named_parameters()}
            mean = {n: value.clone() for n, value in weights.items() if value.is_floating_point()}
            self._start_average(mean)
            if self._manager.should_commit():
                break
        for name, value in mean.items():
            weights[name].copy_(value)
        self._local_step = 0


class DiLoCo(_Periodic):
    """Each replica trains alone, and an outer optimizer applies the mean of their progress.

    The fragments take turns, so that each is synchronised once in `sync_every` inner steps.
    """

    def __init__(
        self,
        manager: Manager,
        model_fragments: Sequence[nn.Module],
        inner_optimizer: Optimizer,
        outer_optimizer: Optimizer | list[Optimizer],
        sync_every: int,
        backup_device: torch.device | None = None,
        pin_memory: bool = True,
        use_bucketization: bool = False,
        bucket_cap_mb: int | None = None,
        should_quantize: bool = False,
        fragment_sync_delay: int = 0,
        fragment_update_alpha: float = 0.0,
    ) -> None:
        """A fragment's progress is sent `fragment_sync_delay` inner steps before it is applied.

        `fragment_update_alpha` is the share of the local weights that is kept then. The arguments
        about the backup and about buckets have no effect.
        """
        super().__init__(manager, inner_optimizer, sync_every)
        fragments = listed("model_fragments", list(model_fragments), nn.Module)
        outer = listed("outer_optimizer", outer_optimizer, Optimizer)
        self._window, rest = divmod(sync_every, len(fragments))
        if manager._use_async_quorum:  # noqa: SLF001
            raise UsageError("DiLoCo needs a Manager with use_async_quorum=False")
        if not isinstance(outer_optimizer, Optimizer) and len(outer) != len(fragments):
            raise UsageError(f"{len(fragments)} fragments have {len(outer)} outer optimizers")
        if rest:
            raise UsageError(f"sync_every must be a multiple of the {len(fragments)} fragments")
        if not 0 <= fragment_sync_delay < self._window:
            raise UsageError(f"fragment_sync_delay must be from 0 to {self._window - 1}")
        if not 0 <= fragment_update_alpha <= 1:
            raise UsageError("fragment_update_alpha must be from 0 to 1")
        self._delay = fragment_sync_delay
        self._alpha = fragment_update_alpha
        self._should_quantize = should_quantize
        optimizers = outer if len(outer) == len(fragments) else outer * len(fragments)
        turns = list(zip(fragments, optimizers, strict=True))
        parts = {o: _Part([f for f, its in turns if its is o], o) for o in outer}
        self._parts = list(parts.values())
        self._turns = [(parts[o], parts[o].names_in(fragment)) for fragment, o in turns]
        self._mean: Tensors = {}
        # This resets the local weights, so it goes before the program's functions, which load them.
        manager.__lightship_quorums__().state.add("DiLoCo", self._load, self._save, first=True)

    def _save(self) -> list[Any]:
        return [part.save() for part in self._parts]

    def _load(self, saved: list[Any]) -> None:
        for part, its in zip(self._parts, saved, strict=True):
            part.load(its)

    def _after_inner_step(self) -> None:
        if self._local_step == self._window - self._delay:
            self._send()
        if self._local_step == self._window:
            while not self._manager.should_commit():
                self._send()
            part, _ = self._turn(self._manager.current_step() - 1)
            part.weights.step(self._mean, (), self._alpha)
            self._local_step = 0

    def _turn(self, step: int) -> tuple["_Part", list[str]]:
        return self._turns[step % len(self._turns)]

    def _send(self) -> None:
        self._mean = {}
        self._manager.start_quorum()
        part, names = self._turn(self._manager.current_step())
        if self._delay:
            part.weights.hold(names)
        else:
            part.weights.make_room(names)
        self._mean = part.weights.progress(names)
        self._start_average(self._mean, should_quantize=self._should_quantize)


class _Part:
    """One outer optimizer, and the global weights of the fragments that it steps."""

    def __init__(self, fragments: list[nn.Module], optimizer: Optimizer) -> None:
        self._model = Model(fragments)
        self._optimizer = optimizer
        self.weights = GlobalWeights(self._model, [optimizer])
        self.weights.show_local()

    def names_in(self, fragment: nn.Module) -> list[str]:
        names = map(self._model.name_of, fragment.parameters())
        return [name for name in names if name in self.weights.names]

    def save(self) -> dict[str, Any]:
        return {"global": self.weights.piece().save().value, "outer": self._optimizer.state_dict()}

    def load(self, saved: Mapping[str, Any]) -> None:
        self.weights.piece().load(saved["global"])
        self._optimizer.load_state_dict(saved["outer"])
