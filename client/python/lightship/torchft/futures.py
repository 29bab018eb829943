"""Time limits on PyTorch's futures."""

import threading
from datetime import timedelta
from typing import Any, NoReturn, TypeVar

from torch.futures import Future

from lightship.torchft._refusals import refusal

T = TypeVar("T")


def future_timeout(fut: Future[T], timeout: timedelta) -> Future[T]:
    """A future with the outcome of `fut`, or with a TimeoutError if that takes too long."""
    limited: Future[Any] = Future()
    first = threading.Lock()

    def expire() -> None:
        if first.acquire(blocking=False):
            limited.set_exception(TimeoutError(f"the future is not done after {timeout}"))

    def pass_on(done: Future[T]) -> None:
        timer.cancel()
        if first.acquire(blocking=False):
            try:
                limited.set_result(done.wait())
            except Exception as error:
                limited.set_exception(error)

    timer = threading.Timer(timeout.total_seconds(), expire)
    timer.daemon = True
    timer.start()
    fut.add_done_callback(pass_on)
    return limited


def future_wait(fut: Future[T], timeout: timedelta) -> T:
    return future_timeout(fut, timeout).wait()


def stream_timeout(*arguments: object, **keywords: object) -> NoReturn:
    raise refusal("stream_timeout", "a collective that hangs is aborted without it")


def context_timeout(*arguments: object, **keywords: object) -> NoReturn:
    raise refusal("context_timeout", "a collective that hangs is aborted without it")
