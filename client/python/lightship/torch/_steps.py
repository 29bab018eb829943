"""The step interface: begin, batches, commit, position and state.

Replica, DiLoCo and Loader work through `Steps`, and checkpoints see only its `Position` and
`TrainingState`. An adapter for a framework makes a Replica, and drives the `Steps` that
`replica.__lightship_steps__()` returns.
"""

import contextlib
import logging
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Protocol

import torch
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from lightship import _mailbox
from lightship._errors import LightshipError, StateError
from lightship._gradients import GradientSync
from lightship._manager import Manager
from lightship.torch import _random
from lightship.torch._checkpoints import Checkpointer
from lightship.torch._data_order import DataOrder
from lightship.torch._layout import Layout
from lightship.torch._overlapping_sync import OverlappingSync
from lightship.torch._pieces import Piece
from lightship.torch._position import Position
from lightship.torch._stream_cursors import Slots, StreamCursors
from lightship.torch._training_state import TrainingState

_AUDIT_EXCUSE = 3600.0


class Algorithm(Protocol):
    """What a step does with the model: average its gradients, or synchronise a DiLoCo fragment.

    It is made before connecting, which can take minutes, so that bad arguments are refused first.
    """

    @property
    def batches_per_index(self) -> int:
        """How many batches each of the job's batch indices stands for."""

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
        """Called before a last checkpoint. Undoes what a resume would do a second time."""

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
        layout: Layout,
        *,
        start: Callable[[int | None], bool],
        seed: int | None,
        checkpointer: Checkpointer | None,
        slots: Slots,
    ) -> None:
        """`start` is the plain Manager's `start_step`, since a Replica's own leads back here."""
        self._manager = manager
        self._session = manager.__lightship_session__()
        self._algorithm = algorithm
        self._state = state
        self._layout = layout
        self._start = start
        self._seed = seed
        self._checkpointer = checkpointer
        self._data_order = DataOrder()
        state.add_optional("data", Piece(self._data_order.save, self._data_order.load), healed=True)
        self._streams = StreamCursors(manager, layout, slots)
        state.add_optional("streams", Piece(self._streams.save, self._streams.load), healed=True)
        self._ends: list[weakref.WeakMethod[Callable[[], bool]]] = []
        self._last_commit: tuple[int, int] | None = None  # Its epoch, and the step after it.
        self._commits = 0
        self._unchecked = False  # There has been a commit since the last `begin` or `end`.
        self._takes_batches = False
        self._warned_of_weights = False

    def attach(self, sync: OverlappingSync) -> None:
        """Called once, before any step."""
        self._streams.attach(sync)
        self._sync = sync

    def begin(self, until: int | None = None) -> bool:
        """Blocks until a step begins. False if the steps are over; `position.outcome` says why.

        They are over once `until` steps or a Loader's passes are committed, or when this rank is
        drained. Checkpoints are read and written here, and a heal may replace all registered state.
        So read `position` afterwards: the step repeats after a refusal, and jumps after a heal or a
        resume.

        Raises UsageError if an attempt is in progress that was not abandoned.
        """
        wanted = until is None or self.position.step < until
        if wanted and self._session.take_up_abandoned_vote():
            return True
        with self.saving_if_final():
            self._session.end_abandoned_step(self._manager.should_commit)
            position = self.position
            self._algorithm.prepare(position)
            self._after_update()
            if self._checkpointer is not None and not position.in_step:
                self._resume_or_save(self._checkpointer)
            begun = self._start_unless_over(until)
        if not begun:
            self.end()
            return False
        self._last_commit = None
        self._session.record_late()
        self._streams.make_room()
        self._algorithm.begin()
        return True

    def batches(self) -> list[int]:
        """The global indices of the batches to compute now. Empty between steps. Does not block.

        There may be any number: none during a heal, and after a refusal only those still missing.
        Take each from the list, by iterating or indexing, just before computing it. That seeds
        torch for the batch, and lets the reduction overlap the backward pass of the last one.
        """
        self._takes_batches = True
        indices = self._algorithm.batches(self._session.native.batches())
        self._algorithm.expect_more(len(indices) > 1)
        return _Batches(indices, self._seed_batch, self._algorithm.expect_more)

    def vote_in_background(self) -> None:
        """For an algorithm that has sent all its gradients: starts what `commit` then waits for.

        The step goes on until then. It does nothing if there are streams, whose cursors have to be
        committed with all that the step reads.
        """
        if not self._streams.carried:
            self._describe_data()
            self._sync.vote_in_background()

    def commit(self) -> bool:
        """Blocks to reduce and vote, and returns the verdict, which all ranks share.

        True: apply the update. False: apply nothing, advance no counter, and begin again.
        Raises UsageError between steps.
        """
        with self.saving_if_final():
            position = self.position
            if self._session.vote is None:
                self._describe_data()
            if position.in_step:
                self._streams.send()
            if not self._algorithm.commit(position):
                return False
            self._streams.receive()
            self._data_order.after_commit(position)
            self._last_commit = position.epoch, position.step
            self._commits += 1
            self._unchecked = True
            restore = self._seed_update()
            self._algorithm.apply(position)
            restore()
            return True

    def end_when(self, is_over: Callable[[], bool]) -> None:
        """Has one `begin` return false once this method, which is held weakly, returns true.

        Its answer must follow from committed state, so that all replicas end at the same step.
        """
        self._ends = [*(end for end in self._ends if end()), weakref.WeakMethod(is_over)]

    def count_batches(self, computed: int, *, may_lack: bool) -> None:
        """For readers, which may have no samples for some indices. As `CountingSync.count`."""
        self._sync.count(computed, may_lack=may_lack)

    def seed_steps_of(self, optimizer: Optimizer) -> list[RemovableHandle]:
        """Has the optimizer draw alike on all replicas, also in a loop that takes no batches."""
        restore: list[Callable[[], None]] = []

        def before(*_: object) -> None:
            restore[:] = [] if self._takes_batches else [self._seed_update()]

        def after(*_: object) -> None:
            while restore:
                restore.pop()()

        return [
            optimizer.register_step_pre_hook(torch.compiler.disable(before)),
            optimizer.register_step_post_hook(torch.compiler.disable(after)),
        ]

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
    def data_order(self) -> DataOrder:
        """Where in its datasets the run is."""
        return self._data_order

    @property
    def data_rank(self) -> int:
        """Which slice of each batch this rank reads. Ranks with the same one read the same data."""
        return self._layout.data_rank

    @property
    def data_size(self) -> int:
        """Into how many slices the ranks of the replica divide each batch."""
        return self._layout.data_size

    @property
    def streams(self) -> StreamCursors:
        """Where in its streams the run is."""
        return self._streams

    @property
    def after_commit(self) -> bool:
        """Whether this rank's last attempt was committed, so that its quorum is at this point."""
        return self._last_commit == (self.position.epoch, self.position.step)

    @property
    def batches_per_index(self) -> int:
        """As the algorithm's. Batch `i` belongs to the job's index `i // batches_per_index`."""
        return self._algorithm.batches_per_index

    @property
    def seed(self) -> int | None:
        """The seed from which each batch's randomness and the order of samples follow, if any."""
        return self._seed

    @seed.setter
    def seed(self, seed: int) -> None:
        """For steps that were made with a seed, and learn the job's from a heal."""
        self._seed = seed

    def end(self) -> None:
        """Once the steps are over, audits, and saves if that is this replica's task.

        A false `begin` calls it. Raises StateError if this replica's state has drifted.
        """
        position = self.position
        try:
            self._after_update()
            _, primary_doubted = self._audit()
            if self._checkpointer is not None:
                self._save_last(self._checkpointer, stand_in=primary_doubted)
        finally:
            self._algorithm.end(position)
        if position.outcome == "finished_elsewhere" and not self._warned_of_weights:
            self._warned_of_weights = True
            _mailbox.log(
                logging.WARNING,
                f"{position.replica}: the job has finished without this replica, whose model is "
                f"that of step {position.step} and not the result. Save or evaluate it only `if "
                'replica.outcome == "finished" and replica.is_primary:`',
            )

    def save_if_stranded(self) -> None:
        """For when an error is on its way up. A save that fails is logged, so as not to hide it."""
        if self._checkpointer is None or self._session.inherited or not self.position.stranded:
            return
        self._session.cancel_vote()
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

    def _describe_data(self) -> None:
        position = self.position
        _, next_index = position.unused_batches
        self._session.native.set_data_order(self._data_order.describe(position.step, next_index))

    def _start_unless_over(self, until: int | None) -> bool:
        position = self.position
        if position.in_step or not self._claim_end():
            if not self._start(until):
                return False
            if not self._claim_end():
                return True
            # The others have gone on to a later loop, and this replica has to follow them there.
            self._manager.report_error("a heal has taken this replica past its Loader's last pass")
            self._manager.should_commit()
        return self._start(position.step)

    def _claim_end(self) -> bool:
        for end in self._ends:
            if (is_over := end()) is not None and is_over():
                self._ends.remove(end)
                return True
        return False

    def _after_update(self) -> None:
        if not self._unchecked:
            return
        self._unchecked = False
        # An update can make state that cannot be encoded. A heal would be too late to find that.
        if self._commits & (self._commits - 1) == 0:
            self._state.check()

    def _audit(self) -> tuple[bool, bool]:
        """Whether this replica's state is in doubt, and whether the primary's is."""
        # The wait is for the slowest replica's update, and has a limit of its own.
        with self._manager.extend_deadline(_AUDIT_EXCUSE), self._session.blocking():
            return self._session.native.audit()

    def _resume_or_save(self, checkpointer: Checkpointer) -> None:
        position = self.position
        if not checkpointer.resumed:
            checkpointer.resume(position, self._state)
            checkpointer.count_from(position.step)
            return
        due = checkpointer.claim_turn(position.step)
        # A replica that is drained saves once it has left, and can ask nobody by then.
        if position.stranded or not (due or self._session.native.member_drains()):
            return
        doubts = bytearray(self._audit())
        if not due:
            return
        # After a failover the ranks may be a step apart. This collective then fails, where the
        # torch.distributed calls of a save would hang. It raises if the rank has just stopped,
        # which the start of the step will report.
        try:
            if not self._manager.replica_group.allreduce(doubts, "max").wait():
                return
        except LightshipError:
            return
        doubted, primary_doubted = doubts
        if doubted or not (position.is_primary or primary_doubted):
            return
        try:
            with self._manager.extend_deadline(checkpointer.timeout):
                save = checkpointer.stand_in if primary_doubted else checkpointer.save
                save(position, self._state)
        except StateError as error:
            _mailbox.log(logging.ERROR, f"{error}; training goes on")

    def _save_last(self, checkpointer: Checkpointer, *, stand_in: bool) -> None:
        position = self.position
        if position.stranded:
            self._algorithm.roll_back(position)
            checkpointer.rescue(position, self._state)
        elif position.outcome in ("finished", "drained"):
            # A replica that is drained in the middle of a step has run forward passes of it.
            self._algorithm.roll_back(position)
            with self._manager.extend_deadline(checkpointer.timeout):
                save = checkpointer.stand_in if stand_in else checkpointer.save_last
                save(position, self._state)
        elif position.outcome == "finished_elsewhere":
            checkpointer.save_last(position, self._state)

    def _seed_batch(self, index: int) -> None:
        if self._seed is not None:
            self._layout.seed_batch(self._seed, index)

    def _seed_update(self) -> Callable[[], None]:
        """Has all replicas draw the same numbers, until the result is called or a batch is taken.

        A loop that takes no batches may draw its data between steps, which must go on differing
        between replicas. Only for such a loop does the result do anything.
        """
        if self._seed is None:
            return lambda: None
        restore = (lambda: None) if self._takes_batches else _random.remember()
        self._layout.seed_update(self._seed, self._manager.step)
        return restore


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
