"""The connection that a Manager shares with its process groups and its GradientSync."""

import contextlib
import os
import sys
import weakref
from collections.abc import Callable, Iterator
from typing import Any, Protocol, TypeAlias, TypeVar, cast

from lightship import _mailbox
from lightship._background import BackgroundVote
from lightship._errors import PeerError
from lightship._extension import native
from lightship._state import Traits
from lightship._work import StagedWorks

T = TypeVar("T")
Native: TypeAlias = native.Session
Veto = Callable[[str], None]


class SessionOwner(Protocol):
    """A Manager, as the modules that it imports see it."""

    def __lightship_session__(self) -> "Session":
        """Gives the session to the rest of the package, with no public name for users to rely on.

        Like `__array__`, it is looked up on the object, so a proxy for a Manager will do too.
        """

    def report_error(self, reason: object) -> None: ...


class Session:
    """The native session, and the Python bookkeeping that all of its users share.

    It holds no reference to its Manager, so it can close the connection when that is collected.
    """

    def __init__(self, connected: Native) -> None:
        self._connected = connected
        # It stands in for the native session while a step is decided in the background.
        self.vote: BackgroundVote | None = None
        self._late_records: list[tuple[Any, ...]] = []
        self.collectives = 0  # How many have been started.
        self.staged = StagedWorks()
        # For the package's own state, by the name under which it is about to be registered.
        self.traits: dict[str, Traits] = {}
        self._pid = os.getpid()
        self._abandoned_attempt = 0

    @property
    def native(self) -> Native:
        return cast(Native, self.vote or self._connected)

    def for_collective(self) -> Native:
        """The native session, once it can take a collective, which it cannot during a vote.

        Raises PeerError if the vote is waiting for this replica to be healed.
        """
        self.collectives += 1
        if (vote := self.vote) and not self.inherited and not vote.serve(until_decided=True):
            raise PeerError("this replica has fallen behind, and is healed when the step ends")
        return self._connected

    def start_vote(self, decide: Callable[[], bool]) -> None:
        """Has another thread make a native call that decides the step. `take_verdict` ends that."""
        self.vote = BackgroundVote(self._connected)
        try:
            self.vote.start(decide)
        except RuntimeError:
            self.vote = None  # There is no thread to be had, so the caller will vote itself.

    def take_verdict(self) -> bool:
        vote = self.vote
        assert vote is not None
        with self.blocking():
            try:
                return vote.wait()
            finally:
                self._late_records, self.vote = vote.late_records, None

    def cancel_vote(self) -> None:
        """For a rank that is leaving. It will not apply the step, even if that was committed."""
        if (vote := self.vote) is not None:
            vote.cancel()
            self.vote = None

    def record_late(self) -> None:
        """Gives the step that has just begun what was recorded during the last one's vote."""
        for arguments in self._late_records:
            self.native.record(*arguments)
        self._late_records = []

    def run_callback(self, callback: Callable[[], T], *, saves: bool) -> T:
        """Runs a save or load callback, which is always done on the training thread."""
        vote = self.vote
        return callback() if vote is None else vote.on_training_thread(callback, saves=saves)

    def belong_to(self, owner: SessionOwner) -> None:
        """Closes the session at exit, or once `owner` is gone."""
        weakref.finalize(owner, self._close_unattended)

    @property
    def inherited(self) -> bool:
        """Whether this process is a forked child of the one that connected."""
        return os.getpid() != self._pid

    @contextlib.contextmanager
    def blocking(self) -> Iterator[None]:
        """Wraps a native call that waits for collectives, and then delivers results and logs."""
        self.native.attempt()  # Raises in a forked child, before any lock is touched.
        try:
            yield
        finally:
            self._deliver()

    def abandon(self, attempt: int, veto: Veto) -> None:
        """Vetoes `attempt` if it is still in progress, and leaves its verdict for later.

        A generator's finalizer calls this, so it must not block. An attempt whose vote has begun is
        left to that.
        """
        if self.inherited or self.native.attempt() != attempt:
            return
        self._abandoned_attempt = attempt
        if self.vote is None:
            veto("the training loop was left in the middle of the step")

    def take_up_abandoned_vote(self) -> bool:
        """Whether an attempt was abandoned during its vote. If so, it now goes on."""
        if self.vote is None or self._abandoned_attempt != self.native.attempt():
            return False
        self._abandoned_attempt = 0
        return True

    def end_abandoned_step(self, vote: Callable[[], bool]) -> None:
        """Waits for the verdict on an abandoned attempt, if there is one, by calling `vote`."""
        if self._abandoned_attempt and self._abandoned_attempt == self.native.attempt():
            vote()
        self._abandoned_attempt = 0

    def close(self, *, may_finish: bool) -> None:
        """Leaves the job. Only with `may_finish` can that mark the job as complete."""
        if self.inherited:
            return
        self.cancel_vote()
        self.native.close(may_finish)
        self._deliver()

    def _close_unattended(self) -> None:
        # Python sets sys.last_value for an uncaught exception, and sys.ps1 at a prompt.
        self.close(may_finish=not hasattr(sys, "last_value") or hasattr(sys, "ps1"))

    def _deliver(self) -> None:
        self.staged.write_back()
        _mailbox.flush_logs()
