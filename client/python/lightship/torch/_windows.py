"""DiLoCo's algorithm: a step is a window of inner steps, after which one fragment is averaged."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.optim import Optimizer

from lightship import _options
from lightship._errors import UsageError
from lightship._gradients import GradientSync
from lightship._manager import Manager
from lightship.torch import _pieces
from lightship.torch._fragments import Fragments, split
from lightship.torch._model import Model
from lightship.torch._pieces import Piece
from lightship.torch._position import Position
from lightship.torch._shards import like, local
from lightship.torch._training_state import TrainingState


class WindowAveraging:
    """An `Algorithm`. It owns the global weights, and steps the outer optimizers at a commit."""

    def __init__(
        self, model: Model, outer: Sequence[Optimizer], fragments: Fragments, sync_every: int
    ) -> None:
        self._model = model
        self._outer = outer
        shared = {name for o in outer for group in model.groups_of(o) for name in group}
        self._fragments = split(model, shared, fragments)
        self.length = _window(_options.integer("sync_every", sync_every), len(self._fragments))
        self.batches_per_index = self.length
        self._global = {
            name: parameter.detach().clone()
            for name, parameter in model.parameters.items()
            if name in shared
        }
        _check_covered(model, self._global)
        self._mean: dict[str, torch.Tensor] = {}
        self._done = 0
        self._started = False
        self._at_window_start: list[_Snapshot] = []

    @property
    def done(self) -> int:
        """How many of this window's `length` inner steps are in the local weights."""
        return self._done

    def count_inner_step(self) -> None:
        self._done += 1

    def make_pieces(
        self, inner: Sequence[Optimizer], state: Mapping[str, object]
    ) -> list[dict[str, Piece]]:
        """Builds the state to register, in which the global weights stand for the model's."""
        model = self._model
        weights = _pieces.of_tensors(lambda: {**model.parameters, **self._global})

        def load_weights(theirs: Any) -> None:
            weights.load(theirs)
            for name, value in self._global.items():
                local(model.parameters[name]).copy_(local(value))
            model.forget_pass()
            self._done = 0

        pieces = [{**_pieces.of_model("model", model), "model": Piece(weights.save, load_weights)}]
        for index, optimizer in enumerate(self._outer):
            pieces.append({f"outer_optimizer{index or ''}": _pieces.of_optimizer(optimizer, model)})
        moving = _pieces.of_user_state(state)
        for index, optimizer in enumerate(inner):
            moving.append({f"inner_optimizer{index or ''}": _pieces.of_settings(optimizer)})
        for some in moving:
            held = {name: _Snapshot(piece) for name, piece in some.items()}
            self._at_window_start += held.values()
            pieces.append({n: Piece(h.save, h.load, replicated=False) for n, h in held.items()})
        return pieces

    def attach(self, sync: GradientSync, manager: Manager, state: TrainingState) -> None:
        self._sync = sync

    def close(self) -> None:
        """There are no hooks to remove."""

    def prepare(self, position: Position) -> None:
        if self._started:
            return
        self._started = True
        # The caller may have loaded weights since the constructor copied them.
        for name, value in self._global.items():
            local(value).copy_(local(self._model.parameters[name]))
        self._take_snapshots()

    def begin(self) -> None:
        """A window that is tried again goes on from the inner steps that are done."""

    def batches(self, share: list[int]) -> list[int]:
        """Each index in `share` stands for one batch in each of the window's inner steps."""
        return [index * self.length + self._done for index in share]

    def expect_more(self, more: bool) -> None:
        """Nothing is sent during a backward pass, so it makes no difference."""

    def commit(self, position: Position) -> bool:
        model = self._model
        _check_covered(model, self._global)
        model.reshard()
        names = self._fragments[position.step % len(self._fragments)]
        # A refusal zeroes these differences. The local weights keep the progress for the next try.
        progress = {
            name: local(self._global[name]) - local(model.parameters[name])
            for name in names
            if model.parameters[name].requires_grad or self._moved(name)
        }
        self._sync.set_gradients(map(model.gradient, names))
        if not self._sync.commit(progress):
            return False
        for name, flat in self._sync.take_received().items():
            progress[name] = torch.utils.dlpack.from_dlpack(flat)
        self._mean = progress
        return True

    def apply(self, position: Position) -> None:
        self._apply(self._mean)
        self._mean = {}
        self._done = 0
        self._take_snapshots()

    def roll_back(self, position: Position) -> None:
        """What is saved is of the window's start already."""

    def end(self, position: Position) -> None:
        """The local weights stay."""

    def _take_snapshots(self) -> None:
        for snapshot in self._at_window_start:
            snapshot.refresh()

    def _moved(self, name: str) -> bool:
        return not torch.equal(local(self._global[name]), local(self._model.parameters[name]))

    def _apply(self, progress: Mapping[str, torch.Tensor]) -> None:
        """Takes the outer step. Only this fragment has gradients, so only it moves."""
        parameters = self._model.parameters
        self._model.clear_gradients()
        for name, mean in progress.items():
            local(parameters[name]).copy_(local(self._global[name]))
            parameters[name].grad = like(parameters[name], mean.contiguous())
        for optimizer in self._outer:
            optimizer.step()
        self._model.clear_gradients()
        for name in progress:
            local(self._global[name]).copy_(local(parameters[name]))


class _Snapshot:
    """A copy of state that inner steps change, taken when the window began. Heals serve the copy.

    A donor may be retrying at the end of a window that its joiner must do from the start.
    """

    def __init__(self, piece: Piece) -> None:
        self._piece = piece
        self.refresh()

    def refresh(self) -> None:
        self._saved = copy.deepcopy(self._piece.save())

    def save(self) -> Any:
        return self._saved

    def load(self, saved: Any) -> None:
        self._piece.load(saved)
        self.refresh()


def _window(sync_every: int, fragments: int) -> int:
    if sync_every <= 0 or sync_every % fragments:
        raise UsageError(
            f"sync_every is {sync_every}; it must be a positive multiple of the number of "
            f"fragments, {fragments}"
        )
    return sync_every // fragments


def _check_covered(model: Model, shared: Mapping[str, object]) -> None:
    for name in model.trainable():
        if name not in shared:
            raise UsageError(
                f"parameter {name!r} is trained but would never be synchronised; give it to the "
                "optimizers from the start, or freeze it"
            )
