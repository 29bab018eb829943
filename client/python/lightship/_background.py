"""A step that is decided on another thread, while the training thread computes on."""

import copy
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
_BETWEEN_STEPS = ("audit", "finish", "should_commit", "start_step")
_POLL_SECONDS = 0.001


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
        self._changed = threading.Condition()  # For the next two.
        self._errand: _Errand | None = None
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
            with self._changed:
                self._changed.notify_all()

        self._thread = threading.Thread(target=run, name="lightship-vote", daemon=True)
        self._thread.start()

    def on_training_thread(self, callback: Callable[[], T], *, saves: bool) -> T:
        """Returns what `callback` does. The other thread waits here for `serve` or `wait`."""
        if threading.current_thread() is not self._thread:
            return callback()
        result: Future[T] = Future()
        with self._changed:
            self._errand = _Errand(callback, saves, result)
            self._changed.notify_all()
        return result.result()

    def serve(self, *, until_decided: bool = False) -> bool:
        """Lets a retry save the state, for a joiner or an audit. Returns whether it is decided.

        It returns only once what the callbacks gave has been copied. This rank's own heal is left
        for `wait`, which all its siblings reach together, and `until_decided` does not outlast it.
        """
        while not self._verdict.done() and (until_decided or self._session.saving()):
            with self._changed:
                errand = self._await_errand(None if until_decided else _POLL_SECONDS)
                if errand and not (errand.saves and self._session.contributing()):
                    break
                self._errand = None
            if errand:
                self._run(errand)
        return self._verdict.done()

    def wait(self) -> bool:
        """Blocks for the verdict. Ctrl-C takes this rank out of the job."""
        try:
            self._attend(self._run)
        except BaseException:
            self.cancel()
            raise
        return self._verdict.result()

    def cancel(self) -> None:
        """Takes this rank out of the job, unless the step is decided, and waits for the thread."""
        if not self._verdict.done():
            self._session.interrupt()
        self._attend(lambda errand: errand.result.set_exception(StateError("this rank has left")))

    def _attend(self, handle: Callable[[_Errand], None]) -> None:
        while not self._verdict.done():
            with self._changed:
                errand, self._errand = self._await_errand(None), None
            if errand:
                handle(errand)

    def _await_errand(self, seconds: float | None) -> _Errand | None:
        """The caller holds `_changed`. The verdict ends the wait too."""
        self._changed.wait_for(lambda: self._errand or self._verdict.done(), seconds)
        return self._errand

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
