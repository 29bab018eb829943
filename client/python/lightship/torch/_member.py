"""What Replica, LocalSGD and DiLoCo share: a Manager that knows a model."""

import os
from collections.abc import Callable, Iterable, Iterator
from types import TracebackType
from typing import Any, cast

from lightship import _codec, _options
from lightship._errors import UsageError
from lightship._gradients import GradientSync
from lightship._manager import Manager
from lightship.torch import _pieces, _random
from lightship.torch._checkpoints import Checkpointer, Checkpoints
from lightship.torch._model import Model
from lightship.torch._pieces import Piece


class Batches(list[int]):
    """Batch indices that say when the loop takes one, and when it has taken them all."""

    def __init__(self, indices: Iterable[int], member: "Member") -> None:
        super().__init__(indices)
        self._indices = tuple(super().__iter__())
        self._member = member

    def __iter__(self) -> Iterator[int]:
        for position in range(len(self)):
            yield self[position]
        self._member._expect_more(len(self) > 1)

    def __getitem__(self, position: Any) -> Any:
        taken = super().__getitem__(position)
        if not isinstance(position, slice):
            self._member._seed_batch(taken)
            self._member._expect_more(position % len(self) < len(self) - 1)
        return taken


class Member(Manager):
    def __init__(
        self,
        model: Model,
        pieces: Iterable[dict[str, Piece]],
        *,
        seed: int | None,
        checkpoints: Checkpoints | None,
        reduction: dict[str, Any],
        options: _options.Options,
    ) -> None:
        self._model = model
        self._seed = None if seed is None else _options.integer("seed", seed, bits=65)
        self._pieces: dict[str, Piece] = {}
        self._checkpointer = None if checkpoints is None else Checkpointer(checkpoints)
        self._undo: list[Callable[[], object]] = []
        # Connecting can take minutes, so whatever can be refused without it goes first.
        named = _merged(pieces)
        for name, piece in named.items():
            _codec.encode(piece.save(), name)
        for name in model.trainable():
            model.gradient(name)
        super().__init__(**options)
        try:
            model.check_spans(self.ranks_per_replica)
            self._sync = GradientSync(self, **reduction)
            self._undo.append(self._sync.close)
            for name, (save, load, replicated) in named.items():
                self.register_state(name, save=save, load=load, replicated=replicated)
        except BaseException:
            self.close()
            raise

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        super().__exit__(kind, error, traceback)
        self._release()

    def close(self) -> None:
        """Leaves the job, and takes all hooks off the model and the optimizers."""
        super().close()
        self._release()

    def register_state(
        self,
        name: str,
        array: object = None,
        *,
        save: Callable[[], object] | None = None,
        load: Callable[[Any], object] | None = None,
        replicated: bool = True,
    ) -> None:
        """As Manager's. Checkpoints hold this state too."""
        arguments: dict[str, Any] = {"save": save, "load": load, "replicated": replicated}
        super().register_state(name, array, **arguments)
        self._pieces[name] = Piece(save, load) if save and load else _pieces.of_array(name, array)

    def start_step(self, until: int | None = None) -> bool:
        """As Manager's. Checkpoints are read and written here, where the state is whole."""
        self._end_abandoned_step()
        if self._checkpointer is None or self._session.attempt():
            return super().start_step(until)
        self._checkpointer.between_steps(self)
        started = super().start_step(until)
        if not started:
            self._checkpointer.at_end(self)
        return started

    def finish(self) -> None:
        """As Manager's. With `checkpoints`, the primary then saves."""
        super().finish()
        if self._checkpointer is not None:
            self._checkpointer.at_end(self)

    def _seed_batch(self, index: int) -> None:
        if self._seed is not None:
            _random.seed_torch(self._seed, "step", index, self.rank)

    def _expect_more(self, more: bool) -> None:
        """Hears whether another micro-batch may follow the backward pass that comes next."""

    def _batches(self) -> Batches:
        raise NotImplementedError

    def batches(self) -> list[int]:
        """The global indices of the batches to compute now. Empty outside a step.

        With `seed`, taking one from the list, by a loop or an index, seeds torch for it.
        """
        return self._batches()

    def _release(self) -> None:
        while self._undo and not self._close.inherited:
            self._undo.pop()()


def setting(options: _options.Options, name: str) -> object:
    """An option as it was given, here or in the environment, or None."""
    if (given := options.get(name)) is not None:
        return given
    return os.environ.get(f"LIGHTSHIP_{name.upper()}", "").strip() or None


def with_default(options: _options.Options, name: str, default: object) -> _options.Options:
    if setting(options, name) is not None:
        return options
    return cast(_options.Options, {**options, name: default})


def _merged(pieces: Iterable[dict[str, Piece]]) -> dict[str, Piece]:
    merged: dict[str, Piece] = {}
    for some in pieces:
        if taken := merged.keys() & some.keys():
            raise UsageError(f"the state name {taken.pop()!r} is in use; choose another")
        merged |= some
    return merged
