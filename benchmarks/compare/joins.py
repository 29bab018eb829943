"""What it costs to bring a replica in: over slow links, with state that it has, or as a spare."""

import dataclasses
import math
import random
import statistics
import time
from collections.abc import Callable
from datetime import timedelta
from itertools import pairwise
from typing import Any

from torchft.manager import WorldSizeMode

from compare import network, stateful, strikes, timeline
from compare.contenders import LIGHTSHIP, TORCHFT, Contender, Lightship, Tuned
from compare.network import HUB, Host
from compare.stateful import StatefulJob, Workload
from compare.strikes import Fault

ROLLING = Lightship("Lightship, rolling", {"heal": "rolling"})
PG_TRANSPORT = TORCHFT.with_pg_transport()

# Rates are in bytes a second.
SLOW_LINK = 4e6
STEPS_TO_CROSS = (20, 200)
KNOWN_BYTES = 1 << 30
DONOR_LINK = 20e6
DONATED = Workload(fixed=120_000_000, step=0.01)
DYING_DONOR_LINK = 2e6
DONATED_THROUGH_DEATH = Workload(changing=32_000_000)
START_REPLICAS = 16
START_LINK = 10e6
START = Workload(fixed=16_000_000, step=0.01)
STRENGTH = 3
SPARED = Workload(changing=16_000_000)

Sample = dict[str, float]
# How many samples each contender gets in a full run.
Counts = list[tuple[Contender, int]]


def _samples(count: int, share: float, take: Callable[..., Sample], *arguments: object) -> Any:
    """Each figure of `take(*arguments)`, as a list over its runs."""
    samples = [take(*arguments) for _ in range(math.ceil(count * share))]
    return {figure: [sample[figure] for sample in samples] for figure in samples[0]}


def _join(job: StatefulJob, workload: Workload, seed: int, host: Host | None = None) -> Sample:
    """Adds a replica to a job that trains, and returns what that cost it and the others."""
    usual = job.settle(20)
    others = list(job.live.values())
    joiner = job.start(len(others), seed, host)
    since = joiner.arrival.connecting
    whole = joiner.first_contribution().time - joiner.arrival.asking
    job.settle(3)
    lost, gaps = [], []
    for turns in (other.turns for other in others):
        cost = timeline.cost(turns, since, len(job.live), usual)
        assert cost is not None
        lost.append(cost.seconds)
        commits = [turn.time for turn in turns if turn.committed]
        gaps += [after - before for before, after in pairwise(commits) if after > since]
    sample = {
        "usual": usual,
        "longest": max(gaps),
        "lost": statistics.mean(lost),
        "whole": whole,
        "copies": joiner.growth() / workload.size,
    }
    job.check_equal()
    return sample


def _moved(contender: Contender, job: StatefulJob, workload: Workload) -> Sample:
    """The share of the state that heals have moved since the job's start, if the system says."""
    if not isinstance(contender, Lightship):
        return {}
    return {"moved": job.healed_bytes(after_step=0) / workload.size}


def _join_over_slow_link(contender: Contender, workload: Workload) -> Sample:
    with network.lan() as lan, stateful.running(contender, workload, 2, HUB) as job:
        for index in range(2):
            job.start(index, host=lan.host())
        return _join(job, workload, 1, lan.host(SLOW_LINK)) | _moved(contender, job, workload)


def rolling(share: float) -> dict[str, Any]:
    rate = network.plain_rate(None, SLOW_LINK)
    found = {}
    for steps in STEPS_TO_CROSS:
        workload = Workload(changing=round(steps * Workload().step * SLOW_LINK))
        ours = 3 if steps == min(STEPS_TO_CROSS) else 1
        counts: Counts = [(ROLLING, ours), (TORCHFT, 1), (PG_TRANSPORT, 1)]
        found[str(steps)] = {
            "bytes": workload.size,
            "raw": workload.size / rate,
            "joins": {
                c.name: _samples(n, share, _join_over_slow_link, c, workload) for c, n in counts
            },
        }
    return found


def _join_with_state(contender: Contender, frozen: bool) -> Sample:
    workload = Workload(fixed=KNOWN_BYTES, frozen=frozen)
    with stateful.running(contender, workload, 2) as job:
        for index in range(2):
            job.start(index)
        return _join(job, workload, 0) | _moved(contender, job, workload)


def known_state(share: float) -> dict[str, Any]:
    return {
        f"{ROLLING.name}, frozen": _samples(3, share, _join_with_state, ROLLING, True),
        ROLLING.name: _samples(3, share, _join_with_state, ROLLING, False),
        LIGHTSHIP.name: _samples(1, share, _join_with_state, LIGHTSHIP, False),
        TORCHFT.name: _samples(1, share, _join_with_state, TORCHFT, False),
        PG_TRANSPORT.name: _samples(1, share, _join_with_state, PG_TRANSPORT, False),
    }


def _join_from(contender: Contender, count: int) -> Sample:
    with network.lan() as lan, stateful.running(contender, DONATED, count, HUB) as job:
        for index in range(count):
            job.start(index, host=lan.host(DONOR_LINK))
        return _join(job, DONATED, 1, lan.host())


def _join_through_death(contender: Contender) -> Sample:
    workload = DONATED_THROUGH_DEATH
    with network.lan() as lan, stateful.running(contender, workload, 3, HUB) as job:
        for index in range(4):
            job.start(index, host=lan.host(DYING_DONOR_LINK))
        job.settle(5)
        before = int(job.live[0].turns[-1].step) - 1
        host = lan.host()
        joiner = job.start(4, 1, host)
        joiner.wait_for(lambda _: host.received() > workload.size / 2)
        job.kill(1)
        joiner.first_contribution()
        on_wire = host.received()
        job.check_equal()
        return {"moved": job.healed_bytes(before) / workload.size, "wire": on_wire / workload.size}


def donors(share: float) -> dict[str, Any]:
    counts: Counts = [(LIGHTSHIP, 2), (TORCHFT, 1)]
    return {
        "joins": {
            c.name: {str(count): _samples(n, share, _join_from, c, count) for count in (1, 4)}
            for c, n in counts
        },
        "deaths": {
            c.name: _samples(2, share, _join_through_death, c) for c in (LIGHTSHIP, ROLLING)
        },
    }


def _start(contender: Contender, different: bool) -> Sample:
    with network.lan() as lan, stateful.running(contender, START, START_REPLICAS, HUB) as job:
        hosts = [lan.host(START_LINK) for _ in range(START_REPLICAS)]
        trainers = [job.start(i, i if different else 0, host) for i, host in enumerate(hosts)]
        last_ready = max(trainer.arrival.asking for trainer in trainers)
        sample = {"seconds": max(t.first_contribution().time for t in trainers) - last_ready}
        sample["wire"] = sum(host.received() for host in hosts) / START.size
        job.check_equal()
        if isinstance(contender, Lightship):
            sample["bytes"] = job.healed_bytes()
        return sample


def start(share: float) -> dict[str, Any]:
    syncing = dataclasses.replace(TORCHFT, options={"init_sync": True})
    return {
        "raw": START.size / network.plain_rate(START_LINK, START_LINK),
        "different": {
            LIGHTSHIP.name: _samples(3, share, _start, LIGHTSHIP, True),
            syncing.name: _samples(1, share, _start, syncing, True),
        },
        "equal": {LIGHTSHIP.name: _samples(1, share, _start, LIGHTSHIP, False)},
    }


def small_join(share: float, tuned: Tuned) -> dict[str, Any]:
    # Untuned, torchft would wait out a timeout for each kill that makes room for a join.
    counts: Counts = [(LIGHTSHIP, 20), (ROLLING, 10), (tuned.torchft, 20)]
    return {
        c.name: strikes.strike(c, [Fault.KILL] * math.ceil(n * share))["lost_to_joins"]
        for c, n in counts
    }


def _replace_member(contender: Contender, schedule: random.Random) -> Sample:
    ours = isinstance(contender, Lightship)
    # torchft's spares are the replicas beyond its least number.
    with stateful.running(contender, SPARED, STRENGTH - 1 if ours else STRENGTH) as job:
        for index in range(STRENGTH):
            job.start(index)
        usual = job.settle(5)
        witness, spare = job.live[0], job.start(STRENGTH, seed=1)
        if ours:
            job.await_spare()
        else:
            spare.wait_for(lambda _: sum(turn.committed for turn in spare.turns) > 2)
        time.sleep(schedule.uniform(3, 4) * usual)
        struck = time.monotonic()
        job.kill(schedule.randrange(1, STRENGTH))
        full = spare.first_contribution(struck)
        assert full.contributors == STRENGTH
        before = max(turn.step for turn in witness.turns if turn.time < struck)
        job.check_equal()
        sample = {"seconds": full.time - struck, "usual": usual, "steps": full.step - before}
        return sample | ({"bytes": job.healed_bytes(before - 1)} if ours else {})


def spare(share: float, tuned: Tuned) -> dict[str, Any]:
    hot = Lightship("Lightship, hot spare", {"max_replicas": STRENGTH, "spares": "hot"})
    cold = Lightship("Lightship, cold spare", {"max_replicas": STRENGTH})
    options = tuned.torchft.options | {"world_size_mode": WorldSizeMode.FIXED_WITH_SPARES}
    # The members wait in their collective while the spare is healed.
    theirs = dataclasses.replace(
        tuned.torchft, options=options, collective_timeout=timedelta(milliseconds=500)
    )
    counts: Counts = [(hot, 6), (cold, 3), (theirs, 3)]
    return {
        c.name: _samples(n, share, _replace_member, c, random.Random(strikes.SEED))
        for c, n in counts
    }
