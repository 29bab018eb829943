"""Hooks inside a rank, which tell the driver of each step. They change no result."""

import hashlib
import math
import os
import time
from collections.abc import Callable
from multiprocessing.connection import Client
from pathlib import Path
from typing import Any

import torch
import torchft
from torch.distributed.tensor import DTensor

from compare.timeline import TimedAttempt
from torchft_programs.records import FOLDER_VARIABLE, SOCKET, Finished, Hello, Step

ENDLESS = 10**9


def folder() -> Path:
    return Path(os.environ[FOLDER_VARIABLE])


def after(owner: type, name: str, hook: Callable[[Any, Any], None]) -> None:
    """Calls `hook(self, result)` after each call of that method."""
    method = getattr(owner, name)

    def hooked(self: Any, *arguments: object, **keywords: object) -> Any:
        result = method(self, *arguments, **keywords)
        hook(self, result)
        return result

    setattr(owner, name, hooked)


class Observer:
    """Making one waits until the driver lets this rank start."""

    def __init__(self, replica: int, rank: int) -> None:
        # A program that does not end by its manager's step replaces this.
        self.counter: Callable[[], int] = lambda: self._attempt.step
        # The driver lowers this once the last victim is back, and `on_last_step` then hears it.
        self.last_step = ENDLESS
        self.on_last_step: Callable[[int], None] = lambda _: None
        self._began = self._loss = math.nan

        self._driver = Client(str(folder() / SOCKET))
        package = torchft.Manager.__module__.partition(".")[0]
        self._driver.send(Hello(replica, rank, os.getpid(), package))
        self._driver.recv()
        after(torchft.Optimizer, "zero_grad", self._on_zero_grad)
        after(torch.Tensor, "backward", self._on_backward)
        after(torchft.Manager, "should_commit", self._on_verdict)
        after(torchft.Optimizer, "step", self._on_step)

    def finish(self) -> None:
        self._driver.send(Finished(self._weights()))

    def _on_zero_grad(self, optimizer: Any, _: None) -> None:
        self._optimizer, self._began = optimizer, time.monotonic()

    def _on_backward(self, loss: torch.Tensor, _: None) -> None:
        self._loss = loss.item()

    def _on_verdict(self, manager: Any, committed: bool) -> None:
        self._attempt = TimedAttempt(
            time.monotonic(),
            manager.current_step(),
            committed,
            manager.num_participants(),
            computed=1,
            contributed=int(committed and manager.is_participating()),
        )

    def _on_step(self, *_: object) -> None:
        step = Step(self._began, self._attempt, self.counter(), self._loss, self._weights())
        self._driver.send(step)
        if self._driver.poll():
            self.last_step = self._driver.recv()
            self.on_last_step(self.last_step)

    def _weights(self) -> str:
        digest = hashlib.sha256()
        for group in self._optimizer.param_groups:
            for weight in group["params"]:
                shard = weight.detach()
                digest.update((shard.to_local() if isinstance(shard, DTensor) else shard).numpy())
        return digest.hexdigest()
