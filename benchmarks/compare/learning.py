"""The time that a real model takes to reach a loss, while a replica is killed every 30 s.

Each replica has a core of its own, so a death frees no CPU for the survivors, and a restart does
its imports on the dead replica's core.
"""

import contextlib
import itertools
import math
import os
import random
import signal
import time
from collections.abc import Iterator
from typing import Any, Protocol

from compare import contenders, curves, timeline, torchrun
from compare.checkpointed import Settings
from compare.contenders import Contender, Lightship, ReplicaConfig, Tuned
from compare.curves import Point
from compare.processes import Tell, Worker
from compare.strikes import REPLICAS, SEED
from compare.tasks import Language
from compare.timeline import TimedAttempt

KILL_EVERY = torchrun.FAULT_EVERY
# The goal is the loss of the run without faults after this many steps.
STEPS = 1000
# Enough to get past one kill.
FEWEST_STEPS = 250
# A run is given up after this many times the length of the one without faults.
MOST_SLOWDOWN = 3
WARM_UP = 5


class Run(Protocol):
    def points(self) -> list[Point]:
        """The losses of the batches that have been committed so far."""

    def kill(self, index: int) -> None:
        """Kills a replica, which starts again at once."""


def _train(tell: Tell, contender: Contender, config: ReplicaConfig, start: int) -> None:
    task = Language().build(start)
    tell(time.monotonic())
    for attempt in contender.train(config, task):
        tell(TimedAttempt(time.monotonic(), *attempt))


class _Replicas:
    """A run of Lightship or torchft."""

    def __init__(
        self, contender: Contender, address: str, cores: list[int], stack: contextlib.ExitStack
    ) -> None:
        self._contender = contender
        self._address = address
        self._cores = cores
        self._stack = stack
        self._live = [self._start(index, 0) for index in range(len(cores))]
        self._dead: list[Worker] = []
        self._restarts: list[tuple[float, Worker]] = []
        for worker in self._live:
            worker.wait_for(
                lambda told: sum(t.contributors == len(cores) for t in told[1:]) >= WARM_UP
            )

    def _start(self, index: int, start: int) -> Worker:
        config = ReplicaConfig(self._address, index, 1, len(self._cores))
        worker = Worker(_train, self._contender, config, start, core=self._cores[index])
        return self._stack.enter_context(worker)

    def points(self) -> list[Point]:
        for worker in self._live:
            worker.check_alive()
        turns = (turn for worker in self._dead + self._live for turn in worker.told[1:])
        return [Point(t.time, t.step, t.loss) for t in turns if t.contributed and t.computed]

    def kill(self, index: int) -> None:
        struck = time.monotonic()
        self._live[index].kill()
        self._dead.append(self._live[index])
        self._live[index] = self._start(index, len(self._dead))
        self._restarts.append((struck, self._live[index]))

    def absence(self, until: float) -> float:
        """The seconds from each kill until the new process could connect. A heal is not in it."""
        seconds = 0.0
        for struck, worker in self._restarts:
            ready = worker.told[0] if worker.told else until
            seconds += max(0, min(ready, until) - struck)
        return seconds


@contextlib.contextmanager
def _replicas(contender: Contender, cores: list[int]) -> Iterator[_Replicas]:
    with contender.lighthouse(1) as lighthouse, contextlib.ExitStack() as stack:
        yield _Replicas(contender, lighthouse.address, cores, stack)


class _Restarted:
    """A run of torchrun."""

    def __init__(self, job: torchrun.Job) -> None:
        self._job = job
        job.settle(WARM_UP)

    def points(self) -> list[Point]:
        return [Point(record.time, record.step, record.loss) for record in self._job.records()]

    def kill(self, index: int) -> None:
        self._job.strike(index, signal.SIGKILL)


def _steps(run: Run, count: int) -> list[Point]:
    """The curve of a run without faults, up to that step."""
    while len(curve := curves.curve(run.points())) <= count:
        time.sleep(1)
    return curve[:count]


def _through_kills(run: Run, replicas: int, goal: float, limit: float) -> dict[str, Any]:
    """The first kill comes after half an interval, so that a run of any length has its share."""
    schedule = random.Random(SEED)
    start = curves.curve(run.points())[WARM_UP - 1].time
    due = (start + (number + 0.5) * KILL_EVERY for number in itertools.count())
    next_kill, kills = next(due), []
    while time.monotonic() < start + limit and not curves.reached(run.points(), goal):
        time.sleep(max(0, min(1, next_kill - time.monotonic())))
        if time.monotonic() >= next_kill:
            kills.append(time.monotonic())
            run.kill(schedule.randrange(replicas))
            next_kill = next(due)
    usual = timeline.step_seconds(curves.curve(run.points()))
    if (end := curves.reached(run.points(), goal)) is None:
        return {"seconds": None, "kills": len(kills), "usual": usual}
    kills = [moment for moment in kills if moment < end.time]
    found = {"seconds": end.time - start, "steps": end.step, "kills": len(kills), "usual": usual}
    if isinstance(run, _Replicas):
        found["live"] = replicas - run.absence(end.time) / (end.time - start)
    return found


def time_to_loss(share: float, tuned: Tuned) -> dict[str, Any]:
    cores = sorted(os.sched_getaffinity(0))[:REPLICAS]
    if len(cores) < 2:
        raise RuntimeError("time-to-loss needs a core for each of at least two replicas")
    # Its steps have the same batches whoever is alive, so it learns as it would without faults.
    ours = Lightship(contenders.LIGHTSHIP.name, {"global_batches": len(cores)})
    steps = max(FEWEST_STEPS, round(STEPS * share))

    with _replicas(ours, cores) as run:
        curve = _steps(run, steps)
    goal = math.ceil(100 * curves.smoothed(curve)[-1].loss) / 100
    end = curves.reached(curve, goal)
    assert end is not None
    seconds = end.time - curve[WARM_UP - 1].time
    with _replicas(ours, cores[1:]) as run:
        short = _steps(run, steps // 10)[WARM_UP - 1 :]
    step_with_one_fewer = (short[-1].time - short[0].time) / (len(short) - 1)

    found = {}
    limit = MOST_SLOWDOWN * seconds
    for contender in (ours, contenders.TORCHFT_AS_USED, tuned.torchft):
        with _replicas(contender, cores) as run:
            found[contender.name] = _through_kills(run, len(cores), goal, limit)
    with torchrun.running(Settings(Language(), KILL_EVERY, cores), len(cores)) as job:
        found[torchrun.NAME] = _through_kills(_Restarted(job), len(cores), goal, limit)
        found[torchrun.NAME] |= job.checkpoints()
    return {
        "replicas": len(cores),
        "state_bytes": Language().state_bytes,
        "goal": goal,
        "without_faults": {
            "seconds": seconds,
            "steps": end.step,
            "usual": timeline.step_seconds(curve),
        },
        "with_one_fewer": step_with_one_fewer * (end.step - WARM_UP),
        "with_kills": found,
    }
