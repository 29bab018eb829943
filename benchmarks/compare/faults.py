"""Kills, freezes and joins in a job of four replicas whose compute is a sleep."""

import contextlib
import math
import os
import random
import signal
import statistics
import time
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from compare import contenders, timeline
from compare.contenders import Contender, ReplicaConfig
from compare.processes import Server, Tell, Worker, status
from compare.timeline import TimedAttempt

REPLICAS = 4
MIN_REPLICAS = 2
STEP = 0.1
KILL_EVERY = 5.0
RESTART_AFTER = 1.0
FAULTS = {signal.SIGKILL: 30, signal.SIGSTOP: 10}
SEED = 1


def _train(tell: Tell, index: int, contender: Contender, address: str) -> None:
    model = nn.Linear(256, 256)
    inputs = torch.randn(8, 256)

    def compute(module: nn.Module) -> None:
        loss = module(inputs).square().mean()
        time.sleep(STEP)
        loss.backward()

    for attempt in contender.train(ReplicaConfig(address, index, MIN_REPLICAS), model, compute):
        tell(TimedAttempt(time.monotonic(), *attempt))


class Job:
    def __init__(self, contender: Contender, lighthouse: Server) -> None:
        self.lighthouse = lighthouse
        self.live: dict[int, Worker] = {}
        self._contender = contender

    def start(self, index: int) -> None:
        self.live[index] = Worker(_train, index, self._contender, self.lighthouse.address)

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
            worker.wait_for(steady)
        return timeline.step_seconds(worker.told[-steps:])

    def cost(self, victim: int, since: float, contributors: int, usual: float) -> timeline.Cost:
        """Waits out a change, and returns the survivors' mean lost time and total waste."""
        costs = []
        for index, worker in self.live.items():
            if index != victim:
                worker.wait_for(lambda turns: timeline.cost(turns, since, contributors, usual))
                costs.append(timeline.cost(worker.told, since, contributors, usual))
        return timeline.Cost(
            statistics.mean(cost.seconds for cost in costs if cost),
            sum(cost.wasted_batches for cost in costs if cost),
        )


@contextlib.contextmanager
def running(contender: Contender) -> Iterator[Job]:
    with contender.lighthouse(MIN_REPLICAS) as lighthouse:
        job = Job(contender, lighthouse)
        try:
            for index in range(REPLICAS):
                job.start(index)
            job.settle(5)
            yield job
        finally:
            for index in list(job.live):
                job.kill(index)


def strike(contender: Contender, fault: signal.Signals, count: int) -> dict[str, Any]:
    """Strikes a replica and starts it again, that many times."""
    schedule = random.Random(SEED)
    losses, joins = [], []
    with running(contender) as job:
        usual = job.settle(25)
        for _ in range(count):
            victim = schedule.randrange(REPLICAS)
            # The fault then lands anywhere in a step, and anywhere between two heartbeats.
            time.sleep(schedule.uniform(0, 3 * STEP))
            struck = time.monotonic()
            os.kill(job.live[victim].pid, fault)
            losses.append(job.cost(victim, struck, REPLICAS - 1, usual))
            job.kill(victim)
            started = time.monotonic()
            job.start(victim)
            joins.append(job.cost(victim, started, REPLICAS, usual))
            job.settle(2)
    return {
        "lost": [cost.seconds for cost in losses],
        "wasted_batches": sum(cost.wasted_batches for cost in losses),
        "lost_to_joins": [cost.seconds for cost in joins],
    }


def _strike_all(fault: signal.Signals, share: float) -> dict[str, Any]:
    # At its defaults torchft can take a minute a fault, so it gets only the schedule's first few.
    counts = {c.name: 3 if c is contenders.TORCHFT else FAULTS[fault] for c in contenders.ALL}
    return {c.name: strike(c, fault, math.ceil(counts[c.name] * share)) for c in contenders.ALL}


def kills(share: float) -> dict[str, Any]:
    return _strike_all(signal.SIGKILL, share)


def freezes(share: float) -> dict[str, Any]:
    return _strike_all(signal.SIGSTOP, share)


def _sleep_until(moment: float) -> None:
    time.sleep(max(0, moment - time.monotonic()))


def _goodput(contender: Contender, count: int) -> dict[str, Any]:
    schedule = random.Random(SEED)
    turns: list[TimedAttempt] = []
    killed = []
    with running(contender) as job:
        usual = job.settle(25)
        start = time.monotonic()
        for period in range(count):
            victim = schedule.randrange(REPLICAS)
            _sleep_until(start + period * KILL_EVERY + 2 + schedule.uniform(0, STEP))
            killed.append(time.monotonic() - start)
            turns += job.kill(victim)
            _sleep_until(start + killed[-1] + RESTART_AFTER)
            job.start(victim)
        length = count * KILL_EVERY
        _sleep_until(start + length)
        turns += [turn for worker in job.live.values() for turn in worker.told]
    batches = sorted(
        t.time - start for t in turns if t.contributed and 0 < t.time - start <= length
    )
    possible = (REPLICAS * length - count * RESTART_AFTER) / STEP
    return {
        "goodput": len(batches) / possible,
        "without_faults": STEP / usual,
        "batches_at": batches,
        "kills_at": killed,
    }


def goodput(share: float) -> dict[str, Any]:
    return {c.name: _goodput(c, max(3, round(8 * share))) for c in contenders.ALL}


def _footprint(pid: int) -> dict[str, int]:
    return {
        "KiB": status(pid, "VmRSS"),
        "threads": status(pid, "Threads"),
        "descriptors": len(os.listdir(f"/proc/{pid}/fd")),
    }


def soak(share: float) -> dict[str, Any]:
    """Watches for leaks while killing any replica but the first, each time all are back."""
    schedule = random.Random(SEED)
    samples: dict[str, list[dict[str, int]]] = {"lighthouse": [], "trainer": []}
    seconds = 1800 * share
    with running(contenders.LIGHTSHIP) as job:
        end = time.monotonic() + seconds
        while time.monotonic() < end:
            victim = schedule.randrange(1, REPLICAS)
            time.sleep(schedule.uniform(0, 3 * STEP))
            job.kill(victim)
            job.start(victim)
            job.settle(5)
            samples["lighthouse"].append(_footprint(job.lighthouse.pid))
            samples["trainer"].append(_footprint(job.live[0].pid))
    return {"seconds": seconds, "samples": samples}
