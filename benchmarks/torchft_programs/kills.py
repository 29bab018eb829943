"""Kills a job's replicas one at a time, and works out what the survivors lost."""

import random
import time
from collections.abc import Iterator
from typing import NamedTuple

from compare import timeline
from torchft_programs.job import Job, Rank
from torchft_programs.records import REPLICAS

SEED = 1
STEADY_STEPS = 10


class Kill(NamedTuple):
    """Times are in seconds."""

    victim: int
    usual_step: float
    dying: float  # The kernel frees a process's memory before it closes its sockets.
    lost: float
    lost_beyond_refused_steps: float
    lost_to_rejoin: float
    refused_steps: int  # From the kill until the victim has long been back.


def _settle(job: Job) -> float:
    """Waits for steps in a row with all live replicas, and returns how long one takes."""

    def steady(rank: Rank) -> bool:
        last = rank.attempts[-STEADY_STEPS:]
        return sum(a.contributed and a.contributors == len(job.live) for a in last) == STEADY_STEPS

    ranks = job.live_ranks()
    job.wait_for(f"steps with {len(job.live)} replicas", lambda: all(map(steady, ranks)))
    return timeline.step_seconds(ranks[0].attempts[-STEADY_STEPS:])


def _lost(survivors: list[Rank], since: float, contributors: int, usual: float) -> timeline.Cost:
    costs = [timeline.cost(rank.attempts, since, contributors, usual) for rank in survivors]
    return max(cost for cost in costs if cost)


def strike(job: Job, count: int) -> Iterator[Kill]:
    """Starts the replicas, and yields each kill once its victim is back. Then ends the job."""
    schedule = random.Random(SEED)
    for replica in range(REPLICAS):
        job.start(replica)
    together = _settle(job)
    for _ in range(count):
        victim = schedule.randrange(REPLICAS)
        time.sleep(schedule.uniform(0, 3 * together))  # The kill then lands anywhere in a step.
        struck = time.monotonic()
        dying = job.kill(victim) - struck
        survivors = job.live_ranks()
        usual = (together + _settle(job)) / 2
        lost = _lost(survivors, struck, REPLICAS - 1, usual)
        beyond = lost.seconds - lost.wasted_batches * usual

        joiners = job.start(victim)
        together = _settle(job)
        asked = min(rank.steps[0].began for rank in joiners)
        refused = max(
            sum(not a.committed for a in rank.attempts if a.time > struck) for rank in survivors
        )
        rejoin = _lost(survivors, asked, REPLICAS, together)
        yield Kill(victim, usual, dying, lost.seconds, beyond, rejoin.seconds, refused)
    # Every rank must hear of the last step before it gets there.
    job.finish(survivors[0].steps[-1].counter + STEADY_STEPS + round(2 / together))
