"""DiLoCo's global weights, which all replicas share, beside the local ones in the model."""

import ctypes
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from lightship import _codec
from lightship._errors import UsageError
from lightship.torch import _pieces
from lightship.torch._model import Model
from lightship.torch._pieces import Piece
from lightship.torch._shards import like, local

_MALLOC_TRIM = getattr(ctypes.CDLL(None), "malloc_trim", None)


class _Held(NamedTuple):
    weight: torch.Tensor
    idle: bool  # It was frozen, and had its global value.


class GlobalWeights:
    """Keeps a copy of each parameter of the outer optimizers, and steps those optimizers.

    A parameter that has no copy holds its global value itself. So a copy is freed for as long as
    its memory is of more use elsewhere, and made again before the next inner step.
    """

    def __init__(self, model: Model, outer: Sequence[Optimizer]) -> None:
        self._model = model
        self._outer = outer
        self.names = self._in_outer_optimizers()
        self._copies: dict[str, torch.Tensor] = {}
        # The parameters that no inner step can have changed since they had their global value.
        self._untrained = set(self.names)
        # The local weights that differ from the global ones, while the model shows those.
        self._set_aside: dict[str, torch.Tensor] | None = None
        # A fragment's local weights as they were sent, while inner steps go on from them.
        self._held: dict[str, _Held] = {}
        self.check_covered()

    def check_covered(self) -> None:
        """Raises unless the parameters are those of the start, as far as they are trained."""
        self._model.refresh()
        if gone := self.names - self._in_outer_optimizers():
            raise UsageError(
                f"parameter {min(gone)!r} has left the outer optimizer, whose parameters must stay "
                "the same; freeze it instead"
            )
        for name in self._model.trainable():
            if name not in self.names:
                raise UsageError(
                    f"parameter {name!r} is trained but would never be synchronised; give it to "
                    "the optimizers from the start, or freeze it"
                )

    def piece(self) -> Piece:
        """The model with its global weights. Loading it replaces the local ones too."""

        def tensors() -> dict[str, torch.Tensor]:
            self._model.refresh()
            return {**self._model.parameters, **self._copies}

        weights = _pieces.of_tensors(tensors)

        def load(theirs: Any) -> None:
            weights.load(theirs)
            self.drop_local()

        return Piece(
            weights.save, load, traits=_pieces.parameter_traits(self._model, optimized=True)
        )

    def drop_local(self) -> None:
        """Replaces the local weights with the global ones."""
        for name, value in self._copies.items():
            self._shard(name).copy_(local(value))
        self._model.forget_pass()
        self._untrained, self._set_aside, self._held = set(self.names), None, {}

    @property
    def untrained(self) -> bool:
        """Whether all the local weights are known to be the global ones."""
        return self._untrained == self.names

    def expect_training(self) -> None:
        self._untrained = set()

    def local_weights(self) -> dict[str, torch.Tensor]:
        """The local weights that may differ from the global ones, without a copy.

        All ranks must list a sharded parameter or none, so there the values do not decide.
        """
        if self._set_aside is not None:
            return self._set_aside
        return {
            name: parameter.detach()
            for name, parameter in self._model.parameters.items()
            if name in self.names
            and name not in self._untrained
            and (isinstance(parameter, DTensor) or self._moved(name))
        }

    def load_local(self, weights: Mapping[str, torch.Tensor]) -> None:
        self._model.reshard()
        for name in self.names & weights.keys():
            self._shard(name).copy_(local(weights[name]))
            self._untrained.discard(name)

    def show_global(self) -> None:
        """Puts the global weights into the model, until `show_local`."""
        if self._set_aside is not None:
            return
        self._model.forget_pass()
        self._model.reshard()
        self._make_copies()
        self._set_aside = {name: value.clone() for name, value in self.local_weights().items()}
        for name in self._set_aside:
            self._shard(name).copy_(local(self._copies[name]))

    def show_local(self) -> None:
        """Readies the model for inner steps. A weight that the caller has changed stays so."""
        self._make_copies()
        weights, self._set_aside = self._set_aside, None
        if weights:
            self.load_local({n: value for n, value in weights.items() if not self._moved(n)})

    def hold(self, names: Iterable[str]) -> None:
        """Fixes their `progress` until the next `step`, so that a retry sends the same."""
        self._model.reshard()
        for name in names:
            if name not in self._held:
                weight = self._model.parameters[name].detach().clone()
                self._held[name] = _Held(weight, self._idle(name))

    def save_held(self) -> dict[str, Any]:
        return {
            "weights": _codec.Bare({name: held.weight for name, held in self._held.items()}),
            "idle": [name for name, held in self._held.items() if held.idle],
        }

    def load_held(self, saved: Mapping[str, Any]) -> None:
        for name in self.names & saved["weights"].keys():
            weight = torch.empty_like(self._model.parameters[name])
            local(weight).copy_(local(saved["weights"][name]))
            self._held[name] = _Held(weight, name in saved["idle"])

    def make_room(self, names: Iterable[str]) -> None:
        """Frees what it can for their `progress`. No inner step may come before the next `step`."""
        self._model.clear_gradients()
        self._model.reshard()
        for name in filter(self._idle, names):
            self._copies.pop(name, None)
        _trim_heap()

    def progress(self, names: Iterable[str]) -> dict[str, torch.Tensor]:
        """The global weights less the local ones, in new row-major memory.

        It lists no frozen parameter that is as it was. The reduction makes room of its own for a
        result that is not listed.
        """
        model = self._model
        progress = {}
        for name in names:
            weight, idle = self._held.get(name) or (model.parameters[name], self._idle(name))
            if not idle:
                shard, dtype = local(weight), getattr(torch, model.gradient(name).dtype)
                progress[name] = shard.new_empty(shard.shape, dtype=dtype)
                torch.sub(local(self._copies[name]), shard, out=progress[name])
        return progress

    def step(self, mean: dict[str, torch.Tensor], spent: Iterable[str], blend: float) -> None:
        """Takes the outer step, and empties `mean`. Only its parameters move.

        `spent` names the parameters whose local progress, if they had any, is in `mean`. The
        local weights become the new global ones, but those that are trained keep the share `blend`.
        """
        self._model.reshard()
        self._model.clear_gradients()  # The outer optimizers must not see an inner step's.
        if not (blend or self._held):
            self._untrained.update(spent)
        self._held = {}
        names = list(mean)
        blended = mean.keys() & self._model.trainable() if blend else ()
        kept = {name: self._shard(name).clone() for name in blended}
        for name in names:
            parameter, shard = self._model.parameters[name], self._shard(name)
            if name in self._copies:
                shard.copy_(local(self._copies[name]))
            if shard.stride() != mean[name].view(shard.shape).stride():
                self._copies.pop(name, None)  # Makes room for a gradient in the parameter's layout.
            parameter.grad = like(parameter, mean.pop(name))
        for optimizer in self._outer:
            optimizer.step()
        self._model.clear_gradients()
        for name in self._copies.keys() & names:
            local(self._copies[name]).copy_(self._shard(name))
        self._make_copies()
        for name in list(kept):
            self._shard(name).lerp_(kept.pop(name), blend)
        _trim_heap()

    def _in_outer_optimizers(self) -> set[str]:
        return {name for o in self._outer for group in self._model.groups_of(o) for name in group}

    def _make_copies(self) -> None:
        for name, parameter in self._model.parameters.items():
            if name in self.names and name not in self._copies:
                self._copies[name] = parameter.detach().clone()

    def _shard(self, name: str) -> torch.Tensor:
        return local(self._model.parameters[name])

    def _idle(self, name: str) -> bool:
        return not self._model.parameters[name].requires_grad and not self._moved(name)

    def _moved(self, name: str) -> bool:
        return name in self._copies and not torch.equal(
            local(self._copies[name]), self._shard(name)
        )


def _trim_heap() -> None:
    """Has glibc give back the pages of freed tensors, whose holes seldom fit the next ones."""
    if _MALLOC_TRIM is not None:
        _MALLOC_TRIM(ctypes.c_size_t(0))
