"""DiLoCo's algorithm: a step is a window of inner steps, after which one fragment is averaged."""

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
from lightship.torch._global_weights import GlobalWeights
from lightship.torch._inner_progress import InnerProgress
from lightship.torch._inner_state import InnerState
from lightship.torch._model import Model
from lightship.torch._pace import Pace
from lightship.torch._pieces import Piece
from lightship.torch._position import Position
from lightship.torch._training_state import TrainingState


class WindowAveraging:
    """An `Algorithm`. It reduces a fragment's progress, and has the outer optimizers apply it."""

    def __init__(
        self,
        model: Model,
        inner: Sequence[Optimizer],
        outer: Sequence[Optimizer],
        state: Mapping[str, object],
        fragments: Fragments,
        sync_every: int,
        delay: int,
        blend: float,
    ) -> None:
        self._model = model
        self._outer = outer
        self._weights = GlobalWeights(model, outer)
        self._fragments = split(model, self._weights.names, fragments)
        length = _window(_options.integer("sync_every", sync_every), len(self._fragments))
        self.batches_per_index = length
        self.delay = _options.integer("delay", delay)
        if not 0 <= self.delay < length:
            raise UsageError(
                f"delay is {delay}; it must be from 0 to {length - 1}, since a window has {length} "
                "inner steps, which is sync_every / fragments"
            )
        self._blend = _options.number("blend", blend)
        if not 0 <= self._blend <= 1:
            raise UsageError(f"blend is {blend}; it must be from 0 to 1")
        pace = Pace(length, self.delay, len(self._fragments))
        self._inner = InnerState(model, inner, state)
        self.progress = InnerProgress(model, self._weights, self._inner, length, pace)
        self._mean: dict[str, torch.Tensor] = {}
        self._spent: list[str] = []
        self.sent_in = 0  # The last attempt in which `send` was called.

    def make_pieces(self) -> list[dict[str, Piece]]:
        """Builds the state to register, in which the global weights stand for the model's."""
        model, weights = self._model, self._weights.piece()

        def load_weights(theirs: Any) -> None:
            weights.load(theirs)
            self.progress.start_over()

        pieces = [
            {**_pieces.of_model("model", model), "model": weights._replace(load=load_weights)}
        ]
        for index, optimizer in enumerate(self._outer):
            pieces.append({f"outer_optimizer{index or ''}": _pieces.of_optimizer(optimizer, model)})
        return pieces + self._inner.pieces()

    def attach(self, sync: GradientSync, manager: Manager, state: TrainingState) -> None:
        self._sync = sync
        self._manager = manager
        # The inner state that a joiner gets is that of a window's start, so it must contribute to
        # the very window in which it gets it.
        manager.__lightship_session__().native.block_for_last_heal()
        self.progress.attach(manager, state)
        self._inner.watch()

    def close(self) -> None:
        self._inner.close()

    def prepare(self, position: Position) -> None:
        self._weights.show_local()
        self.progress.prepare()

    def begin(self) -> None:
        """A window that is tried again goes on from the inner steps that are done."""
        if not self._manager.contributing:
            return
        self.progress.begin()
        self._weights.expect_training()

    def batches(self, share: list[int]) -> list[int]:
        return self.progress.batches(share)

    def expect_more(self, more: bool) -> None:
        """Nothing is sent during a backward pass, so it makes no difference."""

    def send(self, position: Position, *, early: bool) -> None:
        """Starts to reduce the fragment's progress. If it is `early`, inner steps may follow."""
        self._mean = {}
        self._weights.check_covered()
        count = len(self._fragments)
        names = self._fragments[position.step % count]
        # A part of a round would dilute the mean, and scaled up to a whole one it would overshoot.
        # If no replica has a whole round, all keep their progress for the fragment's next turn.
        round_began = max(0, position.step + 1 - count)
        counts = self._manager.contributing and (
            self.progress.joined <= round_began or position.num_participants == 1
        )
        if early:
            self._weights.hold(names)
        elif self._manager.contributing:
            self._weights.make_room(names)
        # A refusal zeroes these differences. The local weights keep the progress for the next try.
        progress = self._weights.progress(names) if counts else {}
        work = self.progress.pace.share if counts else 0
        self._sync.set_gradients(map(self._model.gradient, names))
        # The weights of a replica's ranks add up. The default would be its number of batches.
        self._sync.add_weight(work if position.rank == 0 else 0)
        for name in names:
            if name not in progress:
                self._sync.unused(name)
            else:
                self._sync.ready(name, progress[name] if work == 1 else progress[name].mul_(work))
        self._mean, self._spent = progress, names if counts else []
        self.sent_in = position.attempt

    def commit(self, position: Position) -> bool:
        if not position.in_step:
            return self._sync.commit()  # Raises, saying why there is no step.
        if self.sent_in != position.attempt:
            self.send(position, early=False)
        progress, self._mean = self._mean, {}
        if not self._sync.commit():
            return False
        for name, flat in self._sync.take_received().items():
            progress[name] = torch.utils.dlpack.from_dlpack(flat)
        self._mean = progress
        return True

    def apply(self, position: Position) -> None:
        blend = self._blend if self._manager.contributing else 0
        self._weights.step(self._mean, self._spent, blend)
        self.progress.pace.close_window()
        self.progress.close_window()

    def roll_back(self, position: Position) -> None:
        """Nothing is undone, since a checkpoint holds the inner progress too."""
        if position.stranded:
            self.progress.distrust_open_step()

    def end(self, position: Position) -> None:
        self.progress.end()
        self._weights.show_global()


def _window(sync_every: int, fragments: int) -> int:
    if sync_every <= 0 or sync_every % fragments:
        raise UsageError(
            f"sync_every is {sync_every}; it must be a positive multiple of the number of "
            f"fragments, {fragments}"
        )
    return sync_every // fragments
