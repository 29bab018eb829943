"""Starting, hearing from, inspecting and ending the processes that are measured."""

import contextlib
import ctypes
import math
import multiprocessing
import os
import re
import signal
import socket
import subprocess
import threading
import time
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple, Self

BINARIES = Path(__file__).parents[2] / "build" / "bin"
PATIENCE = 300.0
HANG = signal.SIGUSR1

Tell = Callable[[Any], None]

# Workers fork from a process that has done the imports, which would otherwise take seconds of a
# core from the survivors at every restart.
_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["compare.contenders", "torch._dynamo"])
_fresh_context = multiprocessing.get_context("spawn")


def hang_on_signal() -> None:
    """From now on HANG blocks the main thread for good, and leaves the other threads running."""
    signal.signal(HANG, lambda *_: threading.Event().wait())


def _work(pipe: Connection, function: Callable[..., None], arguments: tuple[Any, ...]) -> None:
    log = os.open(os.environ["BENCHMARK_LOG"], os.O_WRONLY | os.O_APPEND)
    os.dup2(log, 1)
    os.dup2(log, 2)
    function(pipe.send, *arguments)
    pipe.recv()  # Leaving would disturb the peers that are still being timed.


class Worker:
    """Runs `function(tell, *arguments)` in a process, and keeps what it tells in `told`.

    With a `core` the process is a new interpreter, which does its own imports and runs only there.
    """

    def __init__(
        self, function: Callable[..., None], *arguments: object, core: int | None = None
    ) -> None:
        self.told: list[Any] = []
        self._pipe, theirs = _context.Pipe()
        process = _context.Process if core is None else _fresh_context.Process
        self._process = process(target=_work, args=(theirs, function, arguments), daemon=True)
        self._process.start()
        if core is not None:
            os.sched_setaffinity(self.pid, [core])
        theirs.close()
        self._listener = threading.Thread(target=self._listen, daemon=True)
        self._listener.start()

    def _listen(self) -> None:
        with contextlib.suppress(EOFError, OSError):
            while True:
                self.told.append(self._pipe.recv())

    @property
    def pid(self) -> int:
        assert self._process.pid is not None
        return self._process.pid

    def check_alive(self) -> None:
        if not self._listener.is_alive():
            raise ChildProcessError(f"a worker has died; see {os.environ['BENCHMARK_LOG']}")

    def wait_for(self, condition: Callable[[list[Any]], object], until: float = math.inf) -> None:
        deadline = min(until, time.monotonic() + PATIENCE)
        while not condition(self.told):
            self.check_alive()
            if time.monotonic() > deadline:
                raise TimeoutError(f"a worker is stuck; see {os.environ['BENCHMARK_LOG']}")
            time.sleep(0.02)

    def result(self) -> Any:
        """Waits for the worker's first message, and returns it."""
        self.wait_for(len)
        return self.told[0]

    def kill(self) -> None:
        self._process.kill()
        self._process.join()
        self._listener.join()
        self._pipe.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.kill()


def shared_flag() -> ctypes.c_bool:
    """A flag that workers see change, if it is among their arguments."""
    return _context.RawValue(ctypes.c_bool, False)


def results(count: int, function: Callable[..., None], *arguments: object) -> list[Any]:
    """Runs `function(tell, index, *arguments)` in `count` workers."""
    with contextlib.ExitStack() as stack:
        workers = [stack.enter_context(Worker(function, i, *arguments)) for i in range(count)]
        return [worker.result() for worker in workers]


class Program:
    """A command whose output is read line by line."""

    def __init__(self, *command: object, quiet: bool = False) -> None:
        with open(os.devnull if quiet else os.environ["BENCHMARK_LOG"], "a") as log:
            self._process = subprocess.Popen(
                [str(word) for word in command],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                text=True,
            )
        self.pid = self._process.pid

    def line(self) -> str:
        assert self._process.stdout is not None
        if line := self._process.stdout.readline():
            return str(line)
        raise RuntimeError(f"{self._process.args!r} ended; see {os.environ['BENCHMARK_LOG']}")

    def say(self, line: str) -> None:
        print(line, file=self._process.stdin, flush=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._process.kill()
        self._process.communicate()


class Server(NamedTuple):
    address: str
    pid: int


@contextlib.contextmanager
def serving(*command: object) -> Iterator[Server]:
    """Runs one of our servers, which print where they listen."""
    with Program(*command) as program:
        while not (line := program.line()).startswith("listening on "):
            pass
        yield Server(line.split()[-1], program.pid)


def free_address(host: str = "127.0.0.1") -> str:
    with socket.create_server((host, 0)) as probe:
        return f"{host}:{probe.getsockname()[1]}"


def status(pid: int, field: str) -> int:
    """A number from /proc/PID/status. Sizes are in KiB."""
    found = re.search(rf"^{field}:\s*(\d+)", Path(f"/proc/{pid}/status").read_text(), re.M)
    assert found, field
    return int(found[1])


def cpu_seconds(pid: int) -> float:
    # This is the clock that clock_getcpuclockid names. /proc counts only hundredths of a second.
    return time.clock_gettime(~pid << 3 | 2)


def received_bytes(device: str, pid: int) -> int:
    """The bytes that a device in that process's network namespace has received, with headers."""
    found = re.search(rf"\b{device}:\s*(\d+)", Path(f"/proc/{pid}/net/dev").read_text())
    assert found
    return int(found[1])


def loopback_bytes() -> int:
    """The bytes that this network namespace's loopback has carried, with TCP's headers."""
    return received_bytes("lo", os.getpid())


def sleep_until(moment: float) -> None:
    time.sleep(max(0, moment - time.monotonic()))
