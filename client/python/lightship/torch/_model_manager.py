"""The Manager methods that Replica, LocalSGD and DiLoCo share."""

import json
import os
from collections.abc import Callable, Iterable, Mapping
from types import TracebackType
from typing import Any, cast

from lightship import _codec, _options
from lightship._errors import LightshipError, StateError, UsageError
from lightship._manager import Manager
from lightship.torch._checkpoints import Checkpointer, Checkpoints
from lightship.torch._evaluation import Evaluator
from lightship.torch._layout import Layout
from lightship.torch._overlapping_sync import OverlappingSync
from lightship.torch._pieces import Piece
from lightship.torch._steps import Algorithm, Steps
from lightship.torch._stream_cursors import Slots
from lightship.torch._training_state import TrainingState

_CURSORS, _STREAMS = "loaders", "streams"


class ModelManager(Manager):
    """A Manager that trains a model. It puts a `Steps` together, and forwards to it.

    Users subclass its subclasses, so fields that could clash with theirs start with `__`.
    """

    def __init__(
        self,
        layout: Layout,
        algorithm: Algorithm,
        pieces: Iterable[dict[str, Piece]],
        *,
        seed: int | None,
        checkpoints: Checkpoints | None,
        reduction: dict[str, Any],
        options: _options.Options,
    ) -> None:
        self._model = model = layout.model
        seed = None if seed is None else _options.integer("seed", seed, bits=65)
        checkpointer = None if checkpoints is None else Checkpointer(checkpoints)
        self._undo: list[Callable[[], object]] = []
        # Connecting can take minutes, so whatever can be refused without it goes first.
        named = _merged(pieces)
        for name, piece in named.items():
            _codec.encode(piece.save(), name)
        for name in model.trainable():
            model.gradient(name)
        super().__init__(**options)
        # These look the methods up at each call, so that one replaced on the instance counts.
        progress = Piece(lambda: self.state_dict(), lambda saved: self.load_state_dict(saved))
        self.__steps = Steps(
            self,
            algorithm,
            TrainingState(super().register_state, progress, layout),
            layout,
            start=super().start_step,
            seed=seed,
            checkpointer=checkpointer,
            slots=_slots(options),
        )
        self.__evaluator = Evaluator(self, self.__steps, model)
        try:
            layout.attach(self)
            self._undo.append(layout.close)
            self._sync = OverlappingSync(self, **reduction)
            self.__steps.attach(self._sync)
            self._undo.append(self._sync.close)
            for name, (save, load, replicated, traits) in named.items():
                self._session.traits[name] = traits
                self.register_state(name, save=save, load=load, replicated=replicated)
            algorithm.attach(self._sync, self, self.__steps.state)
            self._undo.append(algorithm.close)
            if checkpointer is not None:
                self._undo.append(checkpointer.close)
        except BaseException:
            self.close()
            raise

    def __lightship_steps__(self) -> Steps:
        return self.__steps

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        try:
            # A collective of the caller's own may have raised the final error.
            if isinstance(error, LightshipError):
                self.__steps.save_if_stranded()
        finally:
            super().__exit__(kind, error, traceback)
            self._release()

    def close(self) -> None:
        """Leaves the job, and takes all hooks off the model and the optimizers."""
        super().close()
        self._release()

    @property
    def data_rank(self) -> int:
        """Which slice of each batch this rank reads. Ranks with the same one read the same data."""
        return self.__steps.data_rank

    @property
    def data_size(self) -> int:
        """Into how many slices the ranks of this replica divide each batch."""
        return self.__steps.data_size

    def register_state(
        self,
        name: str,
        array: object = None,
        *,
        save: Callable[[], object] | None = None,
        load: Callable[[Any], object] | None = None,
        replicated: bool = True,
        frozen: bool = False,
    ) -> None:
        """As Manager's. Checkpoints hold this state too."""
        self.__steps.state.register(
            name, array, save=save, load=load, replicated=replicated, frozen=frozen
        )

    def state_dict(self) -> dict[str, str]:
        """As Manager's, with the position of any Loader."""
        cursors = self.__steps.data_order.save()
        more = {_CURSORS: cursors and json.dumps(cursors), _STREAMS: self.__steps.streams.save()}
        return super().state_dict() | {name: text for name, text in more.items() if text}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """As Manager's."""
        super().load_state_dict(state)
        try:
            if _CURSORS in state:
                self.__steps.data_order.load(json.loads(state[_CURSORS]))
            if _STREAMS in state:
                self.__steps.streams.load(state[_STREAMS])
        except (AttributeError, TypeError, ValueError) as error:
            raise StateError(f"that is not what state_dict() returned: {error!r}") from None

    def start_step(self, until: int | None = None) -> bool:
        """As Manager's. Checkpoints are read and written here, where the state is whole."""
        return self.__steps.begin(until)

    def should_commit(self) -> bool:
        """As Manager's. It takes only a step that has been vetoed, or whose vote has begun."""
        if self._session.vote is not None:
            return self.__steps.commit()
        with self.__steps.saving_if_final():
            return super().should_commit()

    def finish(self) -> None:
        """As Manager's. With `checkpoints`, the primary then saves."""
        with self.__steps.saving_if_final():
            super().finish()
        self.__steps.end()

    def batches(self) -> list[int]:
        """The global indices of the batches to compute now. Empty outside a step.

        With `seed`, taking one from the list, by a loop or an index, seeds torch for it.
        """
        return self.__steps.batches()

    def evaluate(
        self,
        dataset: Any,
        fn: Callable[[Any], Mapping[str, Any] | None],
        batch_size: int,
        **options: Any,
    ) -> dict[str, Any]:
        """Calls `fn` on each batch of `dataset`, and returns the sums of what it returned, by name.

        Call it on all ranks of all replicas after the same commit and its update. They share the
        batches, count each sample once, and get the same totals, also if some die meanwhile.

        `dataset` is whatever a Loader takes, and the data-parallel ranks divide `batch_size`. `fn`
        returns a dict of numbers or tensors, each a sum over the samples that it was given. It runs
        in eval mode, without gradients. `options` are `collate_fn` and DataLoader's.
        """
        with self.__steps.saving_if_final():
            return self.__evaluator.run(dataset, fn, batch_size, options)

    def _release(self) -> None:
        while self._undo and not self._session.inherited:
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


def _slots(options: _options.Options) -> Slots:
    """The options have been checked by now. Either of the two keywords overrides both variables."""
    names = ("global_batches", "batches_per_replica")
    given: list[Any] = [options.get(name) for name in names]
    given = given if any(given) else [setting(options, name) for name in names]
    total, each = given
    replicas: Any = setting(options, "min_replicas")
    return Slots(int(total or 0) or int(each or 1) * int(replicas or 1), fixed=bool(total))


def _merged(pieces: Iterable[dict[str, Piece]]) -> dict[str, Piece]:
    merged: dict[str, Piece] = {}
    for some in pieces:
        if taken := merged.keys() & some.keys():
            raise UsageError(f"the state name {taken.pop()!r} is in use; choose another")
        merged |= some
    return merged
