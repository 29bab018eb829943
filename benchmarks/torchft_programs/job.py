"""A launcher that is running, and what its ranks have told the driver."""

import contextlib
import math
import os
import queue
import signal
import socket
import subprocess
import threading
import time
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Self

from compare.timeline import TimedAttempt
from torchft_programs.records import FOLDER_VARIABLE, SOCKET, Finished, Hello, Step

PATIENCE = 180.0


class Failure(Exception):
    """The program did not do what it should."""


class Rank:
    """One process, from its greeting until it ends."""

    def __init__(self, connection: Connection) -> None:
        self.hello: Hello = connection.recv()
        self.steps: list[Step] = []
        self.attempts: list[TimedAttempt] = []
        self.final_weights: str | None = None
        self.killed = False
        self.closed_at = math.inf
        self._connection = connection
        self._listener = threading.Thread(target=self._listen, daemon=True)
        self._listener.start()

    def _listen(self) -> None:
        with contextlib.suppress(EOFError, OSError):
            while not isinstance(told := self._connection.recv(), Finished):
                self.steps.append(told)
                self.attempts.append(told.attempt)
            self.final_weights = told.weights
        self.closed_at = time.monotonic()

    def __str__(self) -> str:
        return f"rank {self.hello.rank} of replica {self.hello.replica}"

    @property
    def ended(self) -> bool:
        return not self._listener.is_alive()

    def release(self) -> None:
        self._connection.send(None)

    def end_at(self, counter: int) -> None:
        self._connection.send(counter)

    def kill(self) -> None:
        self.killed = True
        os.kill(self.hello.pid, signal.SIGKILL)


class Job:
    def __init__(self, command: Sequence[str], ranks: int, folder: Path, log: Path) -> None:
        self.live: dict[int, list[Rank]] = {}
        self.all_ranks: list[Rank] = []
        self._ranks = ranks
        self._waiting: list[Rank] = []
        self._greeted: queue.SimpleQueue[Rank] = queue.SimpleQueue()
        self._server = socket.create_server(str(folder / SOCKET), family=socket.AF_UNIX)
        threading.Thread(target=self._accept, daemon=True).start()
        with log.open("w") as output:
            self._launcher = subprocess.Popen(
                command,
                env=os.environ | {FOLDER_VARIABLE: str(folder)},
                stdout=output,
                stderr=output,
                start_new_session=True,
            )

    def _accept(self) -> None:
        with contextlib.suppress(EOFError, OSError):
            while True:
                self._greeted.put(Rank(Connection(self._server.accept()[0].detach())))

    def start(self, replica: int) -> list[Rank]:
        """Waits until the launcher has new processes for that replica, and lets them train."""

        def ready() -> list[Rank]:
            while not self._greeted.empty():
                self._waiting.append(self._greeted.get())
            return [rank for rank in self._waiting if rank.hello.replica == replica]

        self.wait_for(f"replica {replica} to start", lambda: len(ready()) == self._ranks)
        ranks = self.live[replica] = sorted(ready(), key=lambda rank: rank.hello.rank)
        for rank in ranks:
            self._waiting.remove(rank)
            self.all_ranks.append(rank)
            rank.release()
        return ranks

    def kill(self, replica: int) -> float:
        """Kills all its ranks, and returns the time at which the first one's socket closed."""
        ranks = self.live.pop(replica)
        for rank in ranks:
            rank.kill()
        self.wait_for(f"replica {replica} to die", lambda: all(rank.ended for rank in ranks))
        return min(rank.closed_at for rank in ranks)

    def live_ranks(self) -> list[Rank]:
        return [rank for ranks in self.live.values() for rank in ranks]

    def finish(self, counter: int) -> None:
        """Lets the program end by itself, after that step."""
        for rank in self.live_ranks():
            rank.end_at(counter)
        self.wait_for("the program to end", lambda: self._launcher.poll() == 0)
        self.wait_for("the weights", lambda: all(rank.ended for rank in self.live_ranks()))

    def wait_for(self, what: str, condition: Callable[[], object]) -> None:
        deadline = time.monotonic() + PATIENCE
        while True:
            status = self._launcher.poll()
            for rank in self.live_ranks():
                if rank.ended and not rank.final_weights:
                    raise Failure(f"{rank} failed, though nobody killed it")
            if condition():
                return
            if status:
                raise Failure(f"the launcher ended with status {status}")
            if time.monotonic() > deadline:
                raise Failure(f"waited {PATIENCE:.0f} s for {what}")
            time.sleep(0.02)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._launcher.pid, signal.SIGKILL)
        self._launcher.wait()
        self._server.shutdown(socket.SHUT_RDWR)
        self._server.close()
