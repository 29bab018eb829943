"""When a replica writes a checkpoint, and on which thread."""

import contextlib
import logging
import os
from collections.abc import Iterator
from dataclasses import KW_ONLY, dataclass
from typing import Literal, NamedTuple

from lightship import _mailbox, _options
from lightship._errors import StateError, UsageError
from lightship.torch import _threads
from lightship.torch._checkpoint_files import CheckpointFiles
from lightship.torch._checkpoint_state import Snapshot, Staging, snapshot
from lightship.torch._position import Position
from lightship.torch._ranks import Ranks
from lightship.torch._training_state import TrainingState

# In seconds, how long the ranks of a replica wait for one another: to arrive when the replica is
# out of its job, and at least while one of them reads or writes.
_MEETING = 20.0
_WORKING = 1800.0


@dataclass(frozen=True)
class Checkpoints:
    """Has the primary replica save to `directory`, and every replica resume from there.

    It saves after each `every`-th step, when the job finishes and when it is drained, and leaves
    the last `keep`. The other replicas wait for it, for up to `timeout`. With `background`, they
    wait only while it copies the state in memory.

    `directory` is a path, or a URL that fsspec knows, such as "s3://bucket/run". All ranks of a
    replica must see the same one, and no other job may use it.

    A replica that gets a final error, or is drained with no lighthouse, saves its last committed
    step whether it is the primary or not.
    """

    directory: str | os.PathLike[str]
    _: KW_ONLY
    every: int
    keep: int = 3
    timeout: _options.Duration = 600.0
    background: bool = False


_Occasion = Literal["periodic", "last", "stand in", "rescue"]


class _Report(NamedTuple):
    """What a rank tells its siblings before a save."""

    step: int | None
    busy: bool
    connected: bool


class Checkpointer:
    """Keeps one directory of checkpoints. All the ranks of a replica make the same calls."""

    def __init__(self, settings: Checkpoints) -> None:
        if not isinstance(settings, Checkpoints):
            raise UsageError("checkpoints must be given as Checkpoints(directory, every=steps)")
        self._every = _positive("every", settings.every)
        self.timeout = _options.seconds("timeout", settings.timeout)
        if not isinstance(settings.background, bool):
            raise UsageError(f"background is {settings.background!r}; it must be True or False")
        self._staging = Staging() if settings.background else None
        self._files = CheckpointFiles(settings.directory, _positive("keep", settings.keep))
        # The training thread decides through `_ranks`. A save, on any thread, has `_writers`.
        self._ranks = self._writers = Ranks(0, 1, _WORKING)
        self._flight: _threads.Background | None = None
        self.resumed = False
        self._rescued = False
        self._saved_step = self._tried_step = self._live_step = 0

    def resume(self, position: Position, state: TrainingState) -> None:
        """Loads the newest checkpoint that is whole. Raises StateError if all are damaged."""
        self._ranks, self._writers = self._connect(position), self._connect(position)
        try:
            self._live_step = self._files.load_newest(self._ranks, state, position.replica) or 0
        except OSError as error:
            raise StateError(f"cannot read {self._files.location}: {error}") from error
        if self._live_step:
            why = "the job removes checkpoints faster than they can be read"
            _mailbox.log(logging.INFO, f"{position.replica}: waits to be healed, as {why}")

    def count_from(self, step: int) -> None:
        """Notes the step that `resume` led to, which needs no save."""
        self.resumed = True
        self._saved_step = self._tried_step = step

    def claim_turn(self, step: int) -> bool:
        """Whether a periodic save is due. True once for a step, on every replica.

        Raises StateError if this replica counted on a heal, and the job has started afresh instead.
        """
        if 0 < step < self._live_step:
            raise StateError(
                f"the job had reached step {self._live_step}, and died before it could heal this "
                f"replica; restart it to resume from {self._files.location}"
            )
        if step:
            self._live_step = 0
        if step % self._every or step == self._tried_step:
            return False
        self._tried_step = step
        return True

    def close(self) -> None:
        """Waits for a save in the background. Called when the Manager closes."""
        self._ranks.hang_up()
        if self._land():
            self._writers.hang_up()
        self._staging = None

    def save(self, position: Position, state: TrainingState) -> None:
        """Has the primary write a checkpoint and remove the oldest. StateError if it cannot."""
        self._save(position, state, "periodic")

    def save_last(self, position: Position, state: TrainingState) -> None:
        """Once the steps have ended in good order, has the primary save what it has not yet."""
        if position.outcome == "finished_elsewhere":
            # A sibling that did finish must not wait for this rank.
            self._ranks.hang_up()
            return
        self._land()
        if position.is_primary and (position.step != self._saved_step or state.is_past_commit()):
            self._save(position, state, "last")

    def rescue(self, position: Position, state: TrainingState) -> None:
        """Has a stranded replica save, unless the directory has that step or a later one.

        It cannot know whether others live, so any number of replicas may do this at once, beside a
        primary that trains on. Only the first call counts. Raises StateError if it cannot save.
        """
        if self._rescued or position.epoch == 0:
            return
        self._rescued = True
        self._save(position, state, "rescue")

    def stand_in(self, position: Position, state: TrainingState) -> None:
        """Saves as `rescue` does, for a primary whose state an audit has found wrong."""
        self._save(position, state, "stand in")

    def _save(self, position: Position, state: TrainingState, occasion: _Occasion) -> None:
        with self._saving(position.step):
            agreed = self._agree(position, occasion)
            if agreed is None:
                return
            staging = self._staging if agreed == "periodic" else None

            def take() -> Snapshot:
                live = snapshot(position, state)
                return staging.copy(live) if staging else live

            taken, epoch = self._ranks.each(take), position.epoch
            if staging:
                what = f"the save of step {taken.step} in {self._files.location}"
                self._flight = _threads.Background(
                    lambda: self._write_in_background(taken, epoch), what, self.timeout
                )
            elif agreed in ("periodic", "last"):
                self._write(taken, epoch)
            else:
                self._files.save_if_newest(self._writers, taken, self.timeout)

    def _write(self, taken: Snapshot, epoch: int) -> None:
        self._files.save(self._writers, taken, epoch)
        self._saved_step = taken.step

    def _write_in_background(self, taken: Snapshot, epoch: int) -> None:
        try:
            with self._saving(taken.step):
                self._write(taken, epoch)
        except StateError as error:
            _mailbox.log(logging.ERROR, f"{error}; training goes on")

    def _agree(self, position: Position, occasion: _Occasion) -> _Occasion | None:
        """The ranks may have come for different reasons. Returns what all do, if anything."""
        # One may still be in the loop's body, unless the job has failed under all of them.
        patience = _MEETING if occasion == "rescue" else max(_MEETING, self.timeout)
        occasions = set(self._ranks.gather(occasion, patience))
        agreed = occasion if len(occasions) == 1 else "stand in"
        self._rescued |= "rescue" in occasions
        if agreed != "periodic":
            self._land()
        step = position.step if occasion == "periodic" else position.committed_step
        busy = self._flight is not None and self._flight.running
        reports = self._ranks.gather(_Report(step, busy, self._writers.connected))
        if step is None or any(report.step != step for report in reports):
            why = "its state is not that of one committed step"
            _mailbox.log(logging.WARNING, f"{position.replica}: saves no checkpoint, as {why}")
            return None
        if any(report.busy for report in reports):
            if agreed != "periodic":
                raise StateError(f"an earlier save has not ended within {self.timeout:g} s")
            _mailbox.log(
                logging.WARNING,
                f"{position.replica}: saves no checkpoint of step {step}, as an earlier one is "
                "still being written; raise `every` if that happens often",
            )
            return None
        if not all(report.connected for report in reports):
            self._writers = self._connect(position)
        return agreed

    def _connect(self, position: Position) -> Ranks:
        return Ranks(position.rank, position.ranks_per_replica, max(_WORKING, 2 * self.timeout))

    def _land(self) -> bool:
        """Waits for a save in the background. False if it is still under way."""
        return self._flight is None or self._flight.wait()

    @contextlib.contextmanager
    def _saving(self, step: int) -> Iterator[None]:
        try:
            yield
        except (OSError, StateError) as error:
            where = self._files.location
            raise StateError(f"cannot save step {step} in {where}: {error}") from error


def _positive(name: str, value: object) -> int:
    if (number := _options.integer(name, value)) <= 0:
        raise UsageError(f"{name} is {number}; it must be positive")
    return number
