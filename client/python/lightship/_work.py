"""The result of a collective that may still be running."""

import contextlib
import math
import threading
from collections.abc import Generator
from typing import Any

from lightship import _mailbox, _options
from lightship._arrays import Loan
from lightship._errors import LightshipError, PeerError, from_status
from lightship._extension import native

# FAILED_PRECONDITION means that the ranks ran different collectives. It counts as a peer's fault,
# since nobody can say which rank is wrong.
_PEER_FAULTS = ("UNAVAILABLE", "ABORTED", "FAILED_PRECONDITION", "DEADLINE_EXCEEDED")


def error_of(code: str, message: str) -> LightshipError:
    """The exception for a collective that was started, and failed."""
    return PeerError(message) if code in _PEER_FAULTS else from_status(code, message)


class Work:
    """A collective. Every one completes. Thread-safe.

    Leave its arrays alone until then. Dropping the Work cancels nothing: the arrays stay alive, and
    hold the result by the time the step is decided. After a failure their values are unspecified.
    """

    __slots__ = ("_error", "_running", "_staged")

    def __init__(
        self,
        running: native.Work | None,
        staged: "StagedWorks | None" = None,
        error: LightshipError | None = None,
    ) -> None:
        """Not for users: collectives make these."""
        self._running = running
        self._staged = staged
        self._error = error

    def done(self) -> bool:
        """Whether it has completed, well or badly. Does not block."""
        if self._running is None:
            return True
        if not self._running.done():
            return False
        if self._staged is not None:
            self._staged.write_back()
        if self._error is None and (failure := self._running.failure()):
            self._error = error_of(*failure)
        return True

    @property
    def error(self) -> LightshipError | None:
        """Why it failed. None if it succeeded or is still running."""
        self.done()
        return self._error

    def wait(self, timeout: _options.Duration | None = None) -> bool:
        """Blocks until it completes. False for a peer's fault, which also refuses the step.

        Raises UsageError for the caller's own mistake, and TimeoutError if `timeout` passes first.
        After that, or after Ctrl-C, the collective is still running.
        """
        limit = math.inf if timeout is None else _options.seconds("timeout", timeout)
        if self._running is not None and not self._running.wait(limit):
            raise TimeoutError(f"the collective is still running after {limit:g} s")
        error = self.error
        if error is None or isinstance(error, PeerError):
            return error is None
        raise error

    def __await__(self) -> Generator[Any, None, bool]:
        """As `wait`, under asyncio. Cancelling the task leaves the collective running."""
        if not self.done():
            import asyncio  # Slow to import, and a program that awaits has done so.

            loop = asyncio.get_running_loop()
            completed = asyncio.Event()

            def wake() -> None:
                with contextlib.suppress(RuntimeError):  # The loop has closed.
                    loop.call_soon_threadsafe(completed.set)

            _mailbox.when_done(self._running, wake)
            yield from completed.wait().__await__()
        return self.wait()


class StagedWorks:
    """A Manager's collectives whose results have yet to be copied back to the caller's arrays.

    Whatever tells the caller that a collective is over calls `write_back` first.
    """

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._pending: dict[native.Work, Loan] = {}

    def add(self, work: native.Work, output: Loan) -> None:
        self.write_back()
        with self._lock:
            self._pending[work] = output

    def write_back(self) -> None:
        if not self._pending:
            return
        with self._lock:
            for work, output in list(self._pending.items()):
                if work in self._pending and work.done():
                    if work.failure() is None:
                        output.write_back()
                    self._pending.pop(work, None)
