"""The step interface: begin, batches, commit, position and state.

Replica, DiLoCo and Loader work through `Steps`, and checkpoints see only its `Position` and
`TrainingState`. An adapter for a framework makes a Replica, and drives the `Steps` that
`replica.__lightship_steps__()` returns.
"""

import contextlib
import logging
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Protocol

from lightship import _mailbox
from lightship._errors import LightshipError, StateError
from lightship._gradients import GradientSync
from lightship._manager import Manager
from lightship.torch import _random
from lightship.torch._checkpoints import Checkpointer
from lightship.torch._position import Position
from lightship.torch._training_state import TrainingState


class Algorithm(Protocol):
    """What a step does with the model: average its gradients, or synchronise a DiLoCo fragment.

    It is made before connecting, which can take minutes, so that bad arguments are refused first.
    """

    def attach(self, sync: GradientSync, manager: Manager, state: TrainingState) -> None:
        """Called once, after connecting. Installs any hooks, and adds any optional state."""

    def close(self) -> None:
        """Removes those hooks."""

    def prepare(self, position: Position) -> None:
        """Called before each try to begin a step, and so before any checkpoint or heal."""

    def begin(self) -> None:
        """Called once a step has begun."""

    def batches(self, share: list[int]) -> list[int]:
        """Returns the batches to compute now. `share` is the replica's part of the whole step."""

    def expect_more(self, more: bool) -> None:
        """Hears whether another batch may follow the next backward pass."""

    def commit(self, position: Position) -> bool:
        """Reduces, votes, and returns the verdict."""

    def apply(self, position: Position) -> None:
        """Called after a true `commit`, once torch has been seeded for the update."""

    def roll_back(self, position: Position) -> None:
        """Called before a stranded rank saves. Undoes what came after the last commit."""

    def end(self, position: Position) -> None:
        """Called when the steps are over, after any last checkpoint. More steps may follow."""


class Steps:
    """One rank's training steps, as plain calls that need not come from one loop or function.

        while steps.begin(until):
            for index in steps.batches():
                loss(index).backward()
            if steps.commit():
                optimizer.step()

    Every true `begin` starts an attempt, which one `commit` or `abandon` ends. Change registered
    state only between a true `commit` and the next `begin`. All ranks of a replica make the same
    calls, each from one thread at a time. A peer's failure raises nothing.

    With DiLoCo a step is a whole window, and `batches` lists those of the current inner step.
    """

    def __init__(
        self,
        manager: Manager,
        algorithm: Algorithm,
        state: TrainingState,
        *,
        start: Callable[[int | None], bool],
        seed: int | None,
        checkpointer: Checkpointer | None,
    ) -> None:
        """`start` is the plain Manager's `start_step`, since a Replica's own leads back here."""
        self._manager = manager
        self._session = manager.__lightship_session__()
        self._algorithm = algorithm
        self._state = state
        self._start = start
        self._seed = seed
        self._checkpointer = checkpointer

    def begin(self, until: int | None = None) -> bool:
        """Blocks until a step begins. False if the steps are over; `position.outcome` says why.

        They are over once `until` steps are committed, or when this rank is drained. Checkpoints
        are read and written here, and a heal may replace all registered state. So read `position`
        afterwards: the step repeats after a refusal, and jumps after a heal or a resume.

        Raises UsageError if an attempt is in progress that was not abandoned.
        """
        with self.saving_if_final():
            self._session.end_abandoned_step(self._manager.should_commit)
            position = self.position
            self._algorithm.prepare(position)
            if self._checkpointer is not None and not position.in_step:
                self._resume_or_save(self._checkpointer)
            begun = self._start(until)
        if not begun:
            self.end()
            return False
        self._algorithm.begin()
        return True

    def batches(self) -> list[int]:
        """The global indices of the batches to compute now. Empty between steps. Does not block.

        There may be any number: none during a heal, and after a refusal only those still missing.
        Take each from the list, by iterating or indexing, just before computing it. That seeds
        torch for the batch, and lets the reduction overlap the backward pass of the last one.
        """
        indices = self._algorithm.batches(self._session.native.batches())
        self._algorithm.expect_more(len(indices) > 1)
        return _Batches(indices, self._seed_batch, self._algorithm.expect_more)

    def commit(self) -> bool:
        """Blocks to reduce and vote, and returns the verdict, which all ranks share.

        True: apply the update. False: apply nothing, advance no counter, and begin again.
        Raises UsageError between steps.
        """
        with self.saving_if_final():
            if not self._algorithm.commit(self.position):
                return False
            self._algorithm.apply(self.position)
            return True

    def abandon(self, attempt: int) -> None:
        """Vetoes an attempt that will not reach `commit`, as after an exception. Does not block.

        `attempt` is what `position.attempt` was. If that attempt is over, nothing happens, so a
        late callback cannot harm a later step. The next `begin` waits for the verdict.
        """
        self._session.abandon(attempt, self._manager.report_error)

    @property
    def position(self) -> Position:
        """Where this rank is. It stays current as the steps go on."""
        return Position(self._manager)

    @property
    def state(self) -> TrainingState:
        """What heals and checkpoints carry. Add to it before the first `begin`, which resumes."""
        return self._state

    @property
    def seed(self) -> int | None:
        """The seed from which each batch's randomness and the order of samples follow, if any."""
        return self._seed

    def end(self) -> None:
        """Once the steps are over, saves if that is this replica's task. `begin` calls it."""
        try:
            self._save_last()
        finally:
            self._algorithm.end(self.position)

    def _save_last(self) -> None:
        position = self.position
        if self._checkpointer is None:
            return
        if position.stranded:
            self._algorithm.roll_back(position)
            self._checkpointer.rescue(position, self._state)
        elif position.outcome in ("finished", "drained"):
            with self._manager.extend_deadline(self._checkpointer.timeout):
                self._checkpointer.save_last(position, self._state)

    def save_if_stranded(self) -> None:
        """For when an error is on its way up. A save that fails is logged, so as not to hide it."""
        if self._checkpointer is None or self._session.inherited or not self.position.stranded:
            return
        try:
            self._algorithm.roll_back(self.position)
            self._checkpointer.rescue(self.position, self._state)
        except StateError as error:
            _mailbox.log(logging.ERROR, str(error))

    @contextlib.contextmanager
    def saving_if_final(self) -> Iterator[None]:
        """Saves the last committed step before a final error leaves the block."""
        try:
            yield
        except LightshipError:
            self.save_if_stranded()
            raise

    def _resume_or_save(self, checkpointer: Checkpointer) -> None:
        if not checkpointer.resumed:
            checkpointer.resume(self.position, self._state)
            checkpointer.count_from(self.position.step)
            return
        position = self.position
        if (
            not checkpointer.claim_turn(position.step)
            or not position.is_primary
            or position.stranded
        ):
            return
        # After a failover the ranks may be a step apart. This barrier then fails, where the
        # torch.distributed calls of a save would hang. It raises if the rank has just stopped,
        # which the start of the step will report.
        try:
            if not self._manager.replica_group.barrier().wait():
                return
        except LightshipError:
            return
        try:
            with self._manager.extend_deadline(checkpointer.timeout):
                checkpointer.save(position, self._state)
        except StateError as error:
            _mailbox.log(logging.ERROR, f"{error}; training goes on")

    def _seed_batch(self, index: int) -> None:
        if self._seed is not None:
            _random.seed_torch(self._seed, "step", index, self._manager.rank)


class _Batches(list[int]):
    """A list of batch indices that reports each one that is taken, and whether more follow.

    Slices and `len` report nothing.
    """

    def __init__(
        self,
        indices: Iterable[int],
        on_take: Callable[[int], None],
        expect_more: Callable[[bool], None],
    ) -> None:
        super().__init__(indices)
        self._on_take = on_take
        self._expect_more = expect_more

    def __iter__(self) -> Iterator[int]:
        for position in range(len(self)):
            yield self[position]
        # The caller may have copied the list, with all the backward passes still to come.
        self._expect_more(len(self) > 1)

    def __getitem__(self, position: Any) -> Any:
        taken = super().__getitem__(position)
        if not isinstance(position, slice):
            self._on_take(taken)
            self._expect_more(position % len(self) < len(self) - 1)
        return taken


class StepsOwner(Protocol):
    """A Replica, a LocalSGD or a DiLoCo, or a proxy for one."""

    def __lightship_steps__(self) -> Steps:
        """Gives the steps to the rest of the package, with no public name for users to rely on."""
