"""LighthouseServer, which runs `lightship lighthouse`. torchft's raw clients are refused."""

import contextlib
import os
import queue
import shutil
import socket
import subprocess
import sys
import sysconfig
import threading
import weakref
from collections import deque
from collections.abc import Sequence
from pathlib import Path

from lightship import _options
from lightship._errors import JobError, UsageError
from lightship.torchft._address import Address
from lightship.torchft._refusals import refused_class

# Set to 1, this variable does what `lightship lighthouse --insecure` does.
CONSENT = "TORCHFT_INSECURE"

_REMEDY = "quorums are formed only by a Manager, in start_quorum()"
LighthouseClient = refused_class("LighthouseClient", _REMEDY)
ManagerClient = refused_class("ManagerClient", _REMEDY)
ManagerServer = refused_class("ManagerServer", _REMEDY)
Quorum = refused_class("Quorum", _REMEDY)
QuorumMember = refused_class("QuorumMember", _REMEDY)

_START_SECONDS, _STOP_SECONDS = 60, 5
_LISTENING = "listening on "
# Asks the kernel for a SIGKILL when the parent thread ends, and then becomes the lighthouse.
_DIE_WITH_PARENT = """\
import ctypes, os, signal, sys
ctypes.CDLL(None).prctl(1, ctypes.c_ulong(signal.SIGKILL))
if os.getppid() == int(sys.argv[1]):
    os.execv(sys.argv[2], sys.argv[2:])
"""


def has_consent() -> bool:
    return os.environ.get(CONSENT, "").strip().lower() in ("1", "true", "yes")


class LighthouseServer:
    """A lighthouse in a child process, which ends with this object, and with this process."""

    def __init__(
        self,
        bind: str,
        min_replicas: int,
        join_timeout_ms: int | None = None,
        quorum_tick_ms: int | None = None,
        heartbeat_timeout_ms: int | None = None,
        *,
        flags: Sequence[str] = (),
    ) -> None:
        """`min_replicas` and `heartbeat_timeout_ms` reach the trainers in `address()`.

        `join_timeout_ms` and `quorum_tick_ms` have no effect. `flags` are further ones for
        `lightship lighthouse`, such as its credentials.
        """
        min_replicas = max(_options.integer("min_replicas", min_replicas), 1)
        if heartbeat_timeout_ms is not None:
            heartbeat_timeout_ms = _options.integer("heartbeat_timeout_ms", heartbeat_timeout_ms)
        self._child = _Child(_command(_options.text("bind", bind), flags))
        self._stop = weakref.finalize(self, self._child.stop)
        try:
            listening = self._child.wait_until_listening()
        except BaseException:
            self._stop()
            raise
        self._address = Address(_reachable(listening), min_replicas, heartbeat_timeout_ms)

    def address(self) -> str:
        """What trainers need in TORCHFT_LIGHTHOUSE."""
        return str(self._address)

    def shutdown(self) -> None:
        self._stop()

    def wait(self) -> int:
        """Blocks until the lighthouse has ended, and returns its exit status."""
        return self._child.wait()

    def send_signal(self, number: int) -> None:
        self._child.send_signal(number)


class _Child:
    """The process, and the thread that starts it and passes its output on to standard error.

    The kernel ties a child's life to the thread that started it, so that cannot be the caller's.
    """

    def __init__(self, command: list[str]) -> None:
        self._owner = os.getpid()
        self._process: subprocess.Popen[str] | None = None
        self._last_lines = deque[str](maxlen=5)
        self._listening = queue.SimpleQueue[str | None]()
        self._thread = threading.Thread(target=self._run, args=(command,), daemon=True)
        self._thread.start()

    def _run(self, command: list[str]) -> None:
        try:
            with subprocess.Popen(
                [sys.executable, "-I", "-S", "-c", _DIE_WITH_PARENT, str(self._owner), *command],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                errors="replace",
                start_new_session=True,  # Ctrl-C is for the owner to act on.
            ) as self._process:
                for line in self._process.stdout or ():
                    self._last_lines.append(line)
                    if line.startswith(_LISTENING):
                        self._listening.put(line.removeprefix(_LISTENING).strip())
                    with contextlib.suppress(OSError, ValueError, AttributeError):
                        sys.stderr.write(line)  # It may be closed, or None.
        finally:
            self._listening.put(None)

    def wait_until_listening(self) -> str:
        try:
            address = self._listening.get(timeout=_START_SECONDS)
        except queue.Empty:
            raise JobError(f"the lighthouse has not started in {_START_SECONDS} s") from None
        if address is not None:
            return address
        why = "".join(self._last_lines).strip()
        if "--insecure" in why:
            why += (
                f"\nHere, that consent is `python -m lightship.torchft --insecure` or {CONSENT}=1. "
                'On one machine, bind "127.0.0.1:PORT" instead'
            )
        raise UsageError(f"the lighthouse cannot start: {why}")

    def wait(self) -> int:
        self._thread.join()
        return 1 if self._process is None else self._process.wait()

    def send_signal(self, number: int) -> None:
        if self._process is not None:
            self._process.send_signal(number)

    def stop(self) -> None:
        if self._process is None or os.getpid() != self._owner:
            return
        self._process.terminate()
        try:
            self._process.wait(_STOP_SECONDS)
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait()


def _command(bind: str, flags: Sequence[str]) -> list[str]:
    # Lighthouses that share the default store would elect one leader, and the rest stand by.
    usual = {"--listen": bind, "--store": "memory:"}
    given = {flag.partition("=")[0] for flag in flags}
    chosen = [f"{flag}={value}" for flag, value in usual.items() if flag not in given]
    consent = ["--insecure"] if has_consent() and "--insecure" not in given else []
    return [_program(), "lighthouse", *chosen, *consent, *flags]


def _program() -> str:
    """The command that came with this package: a checkout's, or else the installed one."""
    checkout = Path(__file__).resolve().parent / "../../../../build/bin"
    schemes = (sysconfig.get_default_scheme(), "posix_user")
    folders = [str(checkout), *(sysconfig.get_path("scripts", scheme) for scheme in schemes)]
    if found := shutil.which("lightship", path=os.pathsep.join([*folders, *os.get_exec_path()])):
        return os.path.realpath(found)
    raise UsageError(
        "the command `lightship`, which pip installs with this package, is not on PATH"
    )


def _reachable(listening: str) -> str:
    if listening.startswith("unix:"):
        return listening
    host, _, port = listening.rpartition(":")
    return f"http://{socket.gethostname() if host in ('[::]', '0.0.0.0') else host}:{port}"
