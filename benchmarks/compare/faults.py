"""The time lost to each kind of fault, the goodput through kills, and the soak."""

import math
import os
import random
import time
from typing import Any

from compare import torchrun
from compare.contenders import (
    LIGHTSHIP,
    TORCHFT_AS_USED,
    USERS_TIMEOUT,
    Contender,
    Lightship,
    Tuned,
)
from compare.processes import sleep_until, status
from compare.strikes import REPLICAS, SEED, SPREAD, Fault, running, strike
from compare.tasks import BARE, LARGE, SMALL, Sleeping
from compare.timeline import TimedAttempt

STEP = SMALL.seconds
KILL_EVERY = 5.0
RESTART_AFTER = 1.0
GOODPUT_SECONDS = 10 * USERS_TIMEOUT
KILLS = 30
# torchft heals the large state well within this.
LARGE_HEAL_SECONDS = 1.0
DEFAULT_HEARTBEAT = 2.0
# Lightship with as much patience for a hang as torchft's users have.
IMPATIENT = Lightship(f"Lightship, {USERS_TIMEOUT} s", {"straggler_timeout": USERS_TIMEOUT})

# How many faults each contender gets in a full run. One that waits out a long timeout gets few.
Counts = list[tuple[Contender, int]]


def _strike_all(
    counts: Counts, fault: Fault, share: float, recipe: Sleeping = SMALL, restarts: int = 0
) -> dict[str, Any]:
    """`restarts` is the count for torchrun."""
    found = {c.name: strike(c, [fault] * math.ceil(n * share), recipe) for c, n in counts}
    if restarts:
        count = math.ceil(restarts * share)
        found[torchrun.NAME] = torchrun.strike(recipe, REPLICAS, fault.signal, count)
    return found


def _counts(tuned: Tuned, many: int, few: int) -> Counts:
    return [(LIGHTSHIP, many), (TORCHFT_AS_USED, few), *((c, many) for c in tuned)]


def kills(share: float, tuned: Tuned) -> dict[str, Any]:
    return _strike_all(_counts(tuned, KILLS, 5), Fault.KILL, share, restarts=5)


def bare_kills(share: float, tuned: Tuned) -> dict[str, Any]:
    """Kills with no compute for a recovery to hide behind."""
    return _strike_all(_counts(tuned, KILLS, 3), Fault.KILL, share, BARE)


def large_state(share: float, tuned: Tuned) -> dict[str, Any]:
    systems: list[Contender] = [
        LIGHTSHIP,
        Lightship("Lightship, rolling", {"heal": "rolling"}),
        TORCHFT_AS_USED.with_pg_transport(),
        tuned.torchft.with_time_to_heal(LARGE_HEAL_SECONDS).with_pg_transport(),
    ]
    return _strike_all([(c, 3) for c in systems], Fault.KILL, share, LARGE, restarts=2)


def _freeze_all(fault: Fault, share: float, tuned: Tuned) -> dict[str, Any]:
    found = _strike_all(_counts(tuned, 10, 2), fault, share)
    for ours in (LIGHTSHIP, tuned.lightship):
        found[ours.name]["timeout"] = ours.options.get("heartbeat_timeout", DEFAULT_HEARTBEAT)
    return found


def freezes(share: float, tuned: Tuned) -> dict[str, Any]:
    return _freeze_all(Fault.STOP, share, tuned)


def frozen_machine(share: float, tuned: Tuned) -> dict[str, Any]:
    return _freeze_all(Fault.FREEZE_MACHINE, share, tuned)


def hangs(share: float, tuned: Tuned) -> dict[str, Any]:
    counts: Counts = [(LIGHTSHIP, 1), (IMPATIENT, 2), (TORCHFT_AS_USED, 2)]
    return _strike_all([*counts, *((c, 10) for c in tuned)], Fault.HANG, share, restarts=1)


def _goodput(contender: Contender, count: int) -> dict[str, Any]:
    schedule = random.Random(SEED)
    turns: list[TimedAttempt] = []
    killed = []
    with running(contender) as job:
        usual = job.settle(25)
        start = time.monotonic()
        for period in range(count):
            victim = schedule.randrange(REPLICAS)
            sleep_until(start + period * KILL_EVERY + 2 + schedule.uniform(0, STEP))
            killed.append(time.monotonic() - start)
            job.live[victim].check_alive()
            turns += job.kill(victim)
            sleep_until(start + killed[-1] + RESTART_AFTER)
            job.start(victim)
        length = count * KILL_EVERY
        sleep_until(start + length)
        for worker in job.live.values():
            worker.check_alive()
            turns += worker.told
    batches = sorted(
        t.time - start for t in turns if t.contributed and 0 < t.time - start <= length
    )
    possible = (REPLICAS * length - count * RESTART_AFTER) / STEP
    return {
        "seconds": length,
        "goodput": len(batches) / possible,
        "without_faults": STEP / usual,
        "batches_at": batches,
        "kills_at": killed,
    }


def goodput(share: float, tuned: Tuned) -> dict[str, Any]:
    count = max(3, round(GOODPUT_SECONDS / KILL_EVERY * share))
    return {c.name: _goodput(c, count) for c in (LIGHTSHIP, TORCHFT_AS_USED, *tuned)}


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
    with running(LIGHTSHIP) as job:
        end = time.monotonic() + seconds
        while time.monotonic() < end:
            victim = schedule.randrange(1, REPLICAS)
            time.sleep(schedule.uniform(0, SPREAD))
            job.kill(victim)
            job.start(victim)
            job.settle(5)
            samples["lighthouse"].append(_footprint(job.lighthouse.pid))
            samples["trainer"].append(_footprint(job.live[0].pid))
    return {"seconds": seconds, "samples": samples}
