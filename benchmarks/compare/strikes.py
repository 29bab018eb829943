"""A job of four replicas whose compute is a sleep, and what a fault costs its survivors."""

import contextlib
import enum
import math
import os
import random
import signal
import statistics
import time
from collections import Counter
from collections.abc import Iterator
from typing import Any

from compare import network, timeline
from compare.contenders import Contender, ReplicaConfig
from compare.network import Host, Lan
from compare.processes import HANG, Server, Tell, Worker, hang_on_signal
from compare.tasks import SMALL, Sleeping
from compare.timeline import TimedAttempt

REPLICAS = 4
MIN_REPLICAS = 2
SEED = 1
# A fault comes up to this many seconds late, so that it lands anywhere in a step.
SPREAD = 0.3


class Fault(enum.Enum):
    KILL = enum.auto()
    STOP = enum.auto()  # The process stands still, and its kernel goes on answering.
    FREEZE_MACHINE = enum.auto()  # No packet leaves its host any more.
    HANG = enum.auto()  # The training thread blocks, and the heartbeats go on.

    @property
    def signal(self) -> signal.Signals:
        return {Fault.KILL: signal.SIGKILL, Fault.HANG: HANG}.get(self, signal.SIGSTOP)


def _train(
    tell: Tell,
    contender: Contender,
    config: ReplicaConfig,
    recipe: Sleeping,
    start: int,
    host: Host | None,
) -> None:
    if host:
        host.enter()
    hang_on_signal()
    task = recipe.build(start)
    for attempt in contender.train(config, task):
        tell(TimedAttempt(time.monotonic(), *attempt))
        if attempt.contributed:
            task.check_ballast()


class Job:
    def __init__(
        self,
        contender: Contender,
        lighthouse: Server,
        recipe: Sleeping,
        lan: Lan | None,
        limit: float,
    ) -> None:
        self.lighthouse = lighthouse
        self.live: dict[int, Worker] = {}
        self.hosts: dict[int, Host] = {}
        self._contender = contender
        self._recipe = recipe
        self._lan = lan
        self._deadline = time.monotonic() + limit
        self._starts: Counter[int] = Counter()

    def start(self, index: int, renamed: bool = False) -> None:
        """In a network, every start is on a new host."""
        if self._lan:
            self.hosts[index] = self._lan.host()
        number = index + REPLICAS * self._starts[index] if renamed else index
        config = ReplicaConfig(self.lighthouse.address, number, MIN_REPLICAS)
        self.live[index] = Worker(
            _train,
            self._contender,
            config,
            self._recipe,
            self._starts[index],
            self.hosts.get(index),
        )
        self._starts[index] += 1

    def kill(self, index: int) -> list[TimedAttempt]:
        worker = self.live.pop(index)
        worker.kill()
        return worker.told

    def settle(self, steps: int) -> float:
        """Waits for that many steps in a row with everybody, and returns how long one takes."""

        def steady(turns: list[TimedAttempt]) -> bool:
            return (
                sum(t.contributed and t.contributors == REPLICAS for t in turns[-steps:]) == steps
            )

        for worker in self.live.values():
            worker.wait_for(steady, self._deadline)
        return timeline.step_seconds(worker.told[-steps:])

    def cost(self, victim: int, since: float, contributors: int, usual: float) -> timeline.Cost:
        """Waits out a change, and returns the survivors' mean lost time and total waste."""
        costs = []
        for index, worker in self.live.items():
            if index != victim:
                worker.wait_for(
                    lambda turns: timeline.cost(turns, since, contributors, usual), self._deadline
                )
                costs.append(timeline.cost(worker.told, since, contributors, usual))
        return timeline.Cost(
            statistics.mean(cost.seconds for cost in costs if cost),
            sum(cost.wasted_batches for cost in costs if cost),
        )


@contextlib.contextmanager
def running(
    contender: Contender, recipe: Sleeping = SMALL, lan: Lan | None = None, limit: float = math.inf
) -> Iterator[Job]:
    with contender.lighthouse(MIN_REPLICAS, network.HUB if lan else "127.0.0.1") as lighthouse:
        job = Job(contender, lighthouse, recipe, lan, limit)
        try:
            for index in range(REPLICAS):
                job.start(index)
            job.settle(5)
            yield job
        finally:
            for index in list(job.live):
                job.kill(index)


def strike(
    contender: Contender,
    faults: list[Fault],
    recipe: Sleeping = SMALL,
    limit: float = math.inf,
) -> dict[str, Any]:
    """Strikes a replica and replaces it, for each fault. Fails after `limit` seconds."""
    schedule = random.Random(SEED)
    losses, joins = [], []
    with (
        network.lan() if Fault.FREEZE_MACHINE in faults else contextlib.nullcontext() as lan,
        running(contender, recipe, lan, limit) as job,
    ):
        usual = job.settle(25 if recipe.seconds else 250)
        for fault in faults:
            victim = schedule.randrange(REPLICAS)
            time.sleep(schedule.uniform(0, SPREAD))
            struck = time.monotonic()
            os.kill(job.live[victim].pid, fault.signal)
            if fault is Fault.FREEZE_MACHINE:
                job.hosts[victim].cut()
            losses.append(job.cost(victim, struck, REPLICAS - 1, usual))
            job.kill(victim)
            started = time.monotonic()
            # Lightship holds back a name that keeps failing, and the next fault would have to wait.
            job.start(victim, renamed=True)
            joins.append(job.cost(victim, started, REPLICAS, usual))
            job.settle(2)
    return {
        "usual": usual,
        "lost": [cost.seconds for cost in losses],
        "wasted_batches": sum(cost.wasted_batches for cost in losses),
        "lost_to_joins": [cost.seconds for cost in joins],
    }
