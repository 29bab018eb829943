"""The connection that a Manager shares with its process groups and its GradientSync."""

import contextlib
import os
import sys
import weakref
from collections.abc import Callable, Iterator
from typing import Protocol

from lightship import _mailbox
from lightship._extension import native
from lightship._state import Traits
from lightship._work import StagedWorks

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

    def __init__(self, connected: native.Session) -> None:
        self.native = connected
        self.staged = StagedWorks()
        # For the package's own state, by the name under which it is about to be registered.
        self.traits: dict[str, Traits] = {}
        self._pid = os.getpid()
        self._abandoned_attempt = 0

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

        A generator's finalizer calls this, so it must not block.
        """
        if self.inherited or self.native.attempt() != attempt:
            return
        self._abandoned_attempt = attempt
        veto("the training loop was left in the middle of the step")

    def end_abandoned_step(self, vote: Callable[[], bool]) -> None:
        """Waits for the verdict on an abandoned attempt, if there is one, by calling `vote`."""
        if self._abandoned_attempt and self._abandoned_attempt == self.native.attempt():
            vote()
        self._abandoned_attempt = 0

    def close(self, *, may_finish: bool) -> None:
        """Leaves the job. Only with `may_finish` can that mark the job as complete."""
        if self.inherited:
            return
        self.native.close(may_finish)
        self._deliver()

    def _close_unattended(self) -> None:
        # Python sets sys.last_value for an uncaught exception, and sys.ps1 at a prompt.
        self.close(may_finish=not hasattr(sys, "last_value") or hasattr(sys, "ps1"))

    def _deliver(self) -> None:
        self.staged.write_back()
        _mailbox.flush_logs()
