"""Threads for work on storage. They are daemons, so that one that hangs cannot block an exit."""

import concurrent.futures.thread
import functools
import logging
import threading
from collections.abc import Callable, Sequence
from typing import TypeVar

from lightship import _mailbox

T = TypeVar("T")
R = TypeVar("R")

# Hashing is slower than a good disk, and one connection is slower than an object store.
PARALLEL = 4


def start(task: Callable[[], object]) -> threading.Thread:
    thread = threading.Thread(target=task, name="lightship-checkpoint", daemon=True)
    thread.start()
    return thread


def in_parallel(task: Callable[[T], R], items: Sequence[T]) -> list[R]:
    """As `map`. It raises the first failure, once no thread works any more."""
    futures = [concurrent.futures.Future[R]() for _ in items]

    def work(first: int) -> None:
        for index in range(first, len(items), PARALLEL):
            try:
                futures[index].set_result(task(items[index]))
            except Exception as error:
                futures[index].set_exception(error)

    helpers = [start(functools.partial(work, n)) for n in range(1, min(PARALLEL, len(items)))]
    work(0)
    for helper in helpers:
        helper.join()
    return [future.result() for future in futures]


class Background:
    """A task on a thread of its own. The process waits for it before it exits."""

    def __init__(self, task: Callable[[], object], what: str, timeout: float) -> None:
        self._what = what
        self._timeout = timeout
        self._overdue = False
        self._thread = start(task)
        _started.difference_update([other for other in list(_started) if not other.running])
        _started.add(self)

    @property
    def running(self) -> bool:
        """False in a forked child, which has none of the threads."""
        return self._thread.is_alive()

    def wait(self) -> bool:
        """Whether the task has ended. It is given `timeout` once, and an error is logged then."""
        if self.running and not self._overdue:
            self._thread.join(min(self._timeout, threading.TIMEOUT_MAX))
            if self.running:
                self._overdue = True
                late = f"{self._what} has not ended within {self._timeout:g} s"
                _mailbox.log(logging.ERROR, f"{late}, and is lost if the process exits")
        return not self.running


_started: set[Background] = set()


def _wait_for_all() -> None:
    for task in list(_started):
        task.wait()


# `atexit` would be too late: by then thread pools refuse work, so that asyncio cannot look up a
# host, and a child of multiprocessing never gets there. This is the hook that shuts those pools
# down. It calls the latest function first, and theirs was added by the import above.
threading._register_atexit(_wait_for_all)  # type: ignore[attr-defined]  # noqa: SLF001
