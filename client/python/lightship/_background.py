"""A step that is decided on another thread, while the training thread computes on."""

import contextlib
import copy
import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, NamedTuple, TypeVar

from lightship._errors import StateError, UsageError
from lightship._extension import native

T = TypeVar("T")

# What a verdict or a retry changes, of all that the native session can be asked.
_POSITION = (
    "attempt",
    "batches",
    "committed_step",
    "contributing",
    "epoch",
    "is_primary",
    "metrics",
    "num_participants",
    "save_progress",
    "step",
    "unused_batches",
)
# The state is saved piece by piece. Without this wait, each piece would take an inner step.
_NEXT_PIECE_SECONDS = 0.02
_BETWEEN_STEPS = ("audit", "finish", "should_commit", "start_step")


class _Errand(NamedTuple):
    """A save or load callback, which a retry needs and only the training thread may run."""

    callback: Callable[[], Any]
    saves: bool
    result: Future[Any]


class BackgroundVote:
    """Runs a native call that reduces, votes and perhaps retries.

    Until the verdict is taken this object stands in for the native session. To the training thread
    the step then seems to go on as it began, however far the other thread has come.
    """

    def __init__(self, session: native.Session) -> None:
        self._session = session
        self._position = {name: getattr(session, name)() for name in _POSITION}
        self._in_errand = False
        self._errands: queue.SimpleQueue[_Errand | None] = queue.SimpleQueue()  # None at the end.
        self._put_off: _Errand | None = None
        self._verdict: Future[bool] = Future()
        self._thread: threading.Thread | None = None
        # The arguments of the calls to `record` that have come too late for this vote.
        self.late_records: list[tuple[Any, ...]] = []

    def __getattr__(self, name: str) -> Any:
        if name in _BETWEEN_STEPS:
            raise UsageError(f"{name} was called inside a step; leave the loop first")
        if name in _POSITION and not self._in_errand:
            return lambda: copy.copy(self._position[name])
        return getattr(self._session, name)

    def record(self, *arguments: Any) -> None:
        self.late_records.append(arguments)

    def start(self, decide: Callable[[], bool]) -> None:
        def run() -> None:
            _fulfil(self._verdict, decide)
            self._errands.put(None)

        self._thread = threading.Thread(target=run, name="lightship-vote", daemon=True)
        self._thread.start()

    def on_training_thread(self, callback: Callable[[], T], *, saves: bool) -> T:
        """Returns what `callback` does. The other thread waits here for `serve` or `wait`."""
        if threading.current_thread() is not self._thread:
            return callback()
        result: Future[T] = Future()
        self._errands.put(_Errand(callback, saves, result))
        return result.result()

    def serve(self) -> None:
        """Lets a retry save the state, for a joiner or an audit. Does not wait for any peer.

        This rank's own heal is put off until `wait`, which all its siblings reach together.
        """
        patience = 0.0
        with contextlib.suppress(queue.Empty):
            while self._put_off is None and (errand := self._errands.get(timeout=patience)):
                if errand.saves and self._session.contributing():
                    self._run(errand)
                    patience = _NEXT_PIECE_SECONDS
                else:
                    self._put_off = errand

    def wait(self) -> Future[bool]:
        """Blocks until the step is decided. Ctrl-C takes this rank out of the job."""
        try:
            self._attend(self._run)
        except BaseException:
            self.cancel()
            raise
        return self._verdict

    def cancel(self) -> None:
        """Takes this rank out of the job, unless the step is decided, and waits for the thread."""
        if not self._verdict.done():
            self._session.interrupt()
        self._attend(lambda errand: errand.result.set_exception(StateError("this rank has left")))

    def _attend(self, handle: Callable[[_Errand], None]) -> None:
        while not self._verdict.done():
            errand, self._put_off = self._put_off, None
            if errand := errand or self._errands.get():
                handle(errand)

    def _run(self, errand: _Errand) -> None:
        self._in_errand = True
        try:
            _fulfil(errand.result, errand.callback)
        finally:
            self._in_errand = False
        # The likes of KeyboardInterrupt are meant for this thread too.
        if (error := errand.result.exception()) and not isinstance(error, Exception):
            raise error


def _fulfil(future: Future[T], call: Callable[[], T]) -> None:
    try:
        future.set_result(call())
    except BaseException as error:
        future.set_exception(error)
