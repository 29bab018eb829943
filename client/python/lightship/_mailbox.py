"""The one Python thread that hears from native threads, which never take the GIL themselves.

It passes their log lines to `logging`, and runs the callbacks of collectives that have completed.
"""

import logging
import os
import select
import sys
import threading
from collections.abc import Callable

from lightship._extension import native

logger = logging.getLogger("lightship")

_LEVELS = {
    "debug": logging.DEBUG,
    "info": logging.INFO,
    "warn": logging.WARNING,
    "warning": logging.WARNING,
    "error": logging.ERROR,
    "off": logging.CRITICAL + 1,
}
_FORMAT = logging.Formatter("%(asctime)s %(levelname)s %(name)s: %(message)s")

_starting = threading.Lock()
_thread: threading.Thread | None = None
_logging = threading.RLock()
_watched: dict[object, tuple[native.Work, Callable[[], None]]] = {}


def start() -> None:
    global _thread
    with _starting:
        if _thread is not None:
            return
        _read_level()
        thread = threading.Thread(
            target=_run, args=(native.open_mailbox(),), name="lightship", daemon=True
        )
        thread.start()
        _thread = thread


def _forget_thread() -> None:
    global _thread
    _thread = None


os.register_at_fork(after_in_child=_forget_thread)


def log(level: int, line: str) -> None:
    if logger.hasHandlers():
        logger.log(level, "%s", line)
    elif level >= (logger.level or logging.INFO) and sys.stderr is not None:
        # Python's fallback handler would hide INFO lines, which say why a trainer is waiting.
        record = logger.makeRecord(logger.name, level, "", 0, "%s", (line,), None)
        handler = logging.StreamHandler()
        handler.setFormatter(_FORMAT)
        handler.handle(record)


def flush_logs() -> None:
    """Logs the queued lines now, so that those of a blocking call appear before it returns."""
    with _logging:
        for level, line in native.read_mailbox():
            log(_LEVELS[level], line)


def when_done(work: native.Work | None, callback: Callable[[], None]) -> None:
    """Calls `callback` once `work` is done: now, or from this module's thread. It must not block.

    None stands for a collective that was refused, which is done already.
    """
    if work is None or work.done():
        callback()
        return
    _watched[object()] = (work, callback)
    work.wake_when_done()


def _read_level() -> None:
    wanted = os.environ.get("LIGHTSHIP_LOG_LEVEL", "").strip().lower()
    if wanted in _LEVELS and logger.level == logging.NOTSET:
        logger.setLevel(_LEVELS[wanted])


def _run(descriptor: int) -> None:
    readable = select.poll()
    readable.register(descriptor, select.POLLIN)
    while readable.poll():
        os.eventfd_read(descriptor)
        for task in (flush_logs, *_take_callbacks()):
            try:
                task()
            except Exception:
                sys.excepthook(*sys.exc_info())
        del task


def _take_callbacks() -> list[Callable[[], None]]:
    return [_watched.pop(key)[1] for key, (work, _) in _watched.copy().items() if work.done()]
