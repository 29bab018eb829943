"""A job whose replicas have state of a given size, and whose compute is a sleep."""

import contextlib
import json
import os
import subprocess
import time
import zlib
from collections.abc import Callable, Iterator
from ctypes import c_bool
from pathlib import Path
from typing import Any, NamedTuple

import torch

from compare import timeline
from compare.contenders import Contender, Model, ReplicaConfig
from compare.network import Host
from compare.processes import BINARIES, PATIENCE, Server, Tell, Worker, shared_flag, status
from compare.timeline import TimedAttempt

GRADIENT_ELEMENTS = 250
FIXED_TENSOR_BYTES = 16 << 20


class Workload(NamedTuple):
    """Sizes are in bytes."""

    changing: int = 16_000  # Half is weights and half momentum. Every update changes all of it.
    fixed: int = 0  # No update changes this.
    frozen: bool = False  # The fixed part is registered as frozen.
    step: float = 0.1

    @property
    def size(self) -> int:
        return self.changing + self.fixed


class Arrival(NamedTuple):
    """A replica's first message."""

    connecting: float  # When it had built its state, and began to connect.
    asking: float  # When it began its first step.
    resident: int  # KiB at that moment.


class Digest(NamedTuple):
    step: int
    crc: int


def _model(workload: Workload, index: int, seed: int) -> Model:
    shape = (workload.changing // 8 // GRADIENT_ELEMENTS, GRADIENT_ELEMENTS)
    start = torch.Generator().manual_seed(seed)
    weights, momentum = (torch.rand(shape, generator=start) for _ in range(2))
    fixed = {}
    for offset in range(0, workload.fixed, FIXED_TENSOR_BYTES):
        end = min(offset + FIXED_TENSOR_BYTES, workload.fixed)
        fixed[f"fixed {offset}"] = torch.arange(offset // 4, end // 4, dtype=torch.int32).add_(seed)
    data = torch.Generator().manual_seed(index)

    def compute(gradient: torch.Tensor) -> None:
        time.sleep(workload.step)
        gradient.normal_(generator=data)

    def update(gradient: torch.Tensor) -> None:
        torch.add(gradient, momentum, alpha=0.9, out=momentum)
        weights.add_(momentum, alpha=-0.01)

    tensors = {"weights": weights, "momentum": momentum, **fixed}
    frozen = set(fixed) if workload.frozen else set()
    return Model(tensors, frozen, torch.zeros(GRADIENT_ELEMENTS), compute, update)


def _train(
    tell: Tell,
    contender: Contender,
    config: ReplicaConfig,
    workload: Workload,
    seed: int,
    host: Host | None,
    digesting: c_bool,
) -> None:
    if host:
        host.enter()
    model = _model(workload, config.number, seed)
    # The first update loads PyTorch's kernels, which is no part of a heal's memory.
    warm = _model(Workload(step=0), 0, 0)
    warm.compute(warm.gradient)
    warm.update(warm.gradient)
    connecting = time.monotonic()
    with contender.updating(config, model) as attempts:
        Path("/proc/self/clear_refs").write_text("5")  # This resets the peak of resident memory.
        tell(Arrival(connecting, time.monotonic(), status(os.getpid(), "VmRSS")))
        for attempt in attempts:
            tell(TimedAttempt(time.monotonic(), *attempt))
            if digesting.value and attempt.committed:
                crc = 0
                for tensor in model.tensors.values():
                    crc = zlib.crc32(tensor.numpy().data, crc)
                tell(Digest(attempt.step, crc))


class Trainer(Worker):
    @property
    def arrival(self) -> Arrival:
        return Arrival(*self.result())

    @property
    def turns(self) -> list[TimedAttempt]:
        return [message for message in self.told[:] if isinstance(message, TimedAttempt)]

    @property
    def digests(self) -> dict[int, int]:
        return dict(message for message in self.told[:] if isinstance(message, Digest))

    def first_contribution(self, since: float = 0) -> TimedAttempt:
        """Waits for the first commit after `since` that has a batch of this replica."""

        def found() -> list[TimedAttempt]:
            return [turn for turn in self.turns if turn.contributed and turn.time > since]

        self.wait_for(lambda _: found())
        return found()[0]

    def growth(self) -> int:
        """The bytes by which its memory has ever exceeded that before its first step."""
        return 1024 * (status(self.pid, "VmHWM") - self.arrival.resident)


class StatefulJob:
    def __init__(
        self, contender: Contender, lighthouse: Server, workload: Workload, min_replicas: int
    ) -> None:
        self.live: dict[int, Trainer] = {}
        self._contender = contender
        self._address = lighthouse.address
        self._workload = workload
        self._min_replicas = min_replicas
        self._digesting = shared_flag()

    def start(self, index: int, seed: int = 0, host: Host | None = None) -> Trainer:
        """Replicas with the same seed start from the same state."""
        config = ReplicaConfig(self._address, index, self._min_replicas)
        self.live[index] = Trainer(
            _train, self._contender, config, self._workload, seed, host, self._digesting
        )
        return self.live[index]

    def kill(self, index: int) -> None:
        self.live.pop(index).kill()

    def settle(self, steps: int) -> float:
        """Waits for that many steps in a row with everybody, and returns how long one takes."""
        for trainer in self.live.values():

            def steady(_: object, trainer: Trainer = trainer) -> bool:
                latest = trainer.turns[-steps:]
                return (
                    sum(t.contributed and t.contributors == len(self.live) for t in latest) == steps
                )

            trainer.wait_for(steady)
        return timeline.step_seconds(trainer.turns[-steps:])

    def check_equal(self) -> None:
        """Fails unless all have the same state. Their steps are slow from then on."""
        self._digesting.value = True

        def common() -> set[int]:
            return set.intersection(*(set(trainer.digests) for trainer in self.live.values()))

        next(iter(self.live.values())).wait_for(lambda _: common())
        step = min(common())
        if len({trainer.digests[step] for trainer in self.live.values()}) > 1:
            raise RuntimeError(f"{self._contender.name}'s replicas differ at step {step}")

    def _ask(self, command: str, enough: Callable[[list[Any]], bool]) -> list[Any]:
        deadline = time.monotonic() + PATIENCE
        while time.monotonic() < deadline:
            words = [str(BINARIES / "lightship"), command, "--json", "--address", self._address]
            output = subprocess.run(words, check=True, stdout=subprocess.PIPE, text=True).stdout
            if enough(answers := [json.loads(line) for line in output.splitlines()]):
                return answers
            time.sleep(0.1)
        raise TimeoutError(f"lightship {command} is stuck at {output}")

    def healed_bytes(self, after_step: int = -1) -> int:
        """What the lighthouse has counted in the heals to later steps. For Lightship only."""

        def heals(events: list[Any]) -> list[Any]:
            return [e for e in events if "heal" in e and int(e["step"]) > after_step]

        events = self._ask("events", lambda events: not any(e["pending"] for e in heals(events)))
        return sum(int(event["heal"]["bytes"]) for event in heals(events))

    def await_spare(self) -> None:
        """Waits until some replica is a spare. For Lightship only."""
        self._ask(
            "status",
            lambda seen: any(r["role"] == "ROLE_SPARE" for r in seen[0]["jobs"][0]["replicas"]),
        )


@contextlib.contextmanager
def running(
    contender: Contender, workload: Workload, min_replicas: int, host: str = "127.0.0.1"
) -> Iterator[StatefulJob]:
    """Starts a lighthouse on `host`. The caller starts the replicas."""
    with contender.lighthouse(min_replicas, host) as lighthouse:
        job = StatefulJob(contender, lighthouse, workload, min_replicas)
        try:
            yield job
        finally:
            for index in list(job.live):
                job.kill(index)
