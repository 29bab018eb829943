"""What must be true of a job that has ended."""

import statistics
from collections import defaultdict
from collections.abc import Iterator
from itertools import pairwise

from torchft_programs.job import Job
from torchft_programs.records import REPLICAS, Step


def history(job: Job) -> list[Step]:
    """Each committed step, as the first rank of a replica that contributed to it saw it."""
    ranks = [rank for rank in job.all_ranks if rank.hello.rank == 0]
    steps = {s.attempt.step: s for rank in ranks for s in rank.steps if s.attempt.contributed}
    return [steps[number] for number in sorted(steps)]


def losses(job: Job) -> tuple[float, float]:
    """The mean loss in the first and in the last twentieth of the steps."""
    values = [step.loss for step in history(job)]
    part = max(1, len(values) // 20)
    return statistics.fmean(values[:part]), statistics.fmean(values[-part:])


def final_weights(job: Job) -> set[tuple[str | None, ...]]:
    """The different sets of shards with which the replicas ended."""
    return {tuple(rank.final_weights for rank in ranks) for ranks in job.live.values()}


def problems(job: Job, package: str, kills: int) -> Iterator[str]:
    if (packages := {rank.hello.package for rank in job.all_ranks}) != {package}:
        yield f"the ranks ran on {sorted(packages)}, and not on {package}"

    firsts = [rank for rank in job.all_ranks if rank.hello.rank == 0]
    died = sum(rank.killed and rank.ended and not rank.final_weights for rank in firsts)
    trained = sum(any(attempt.contributed for attempt in rank.attempts) for rank in firsts)
    if died != kills or trained != REPLICAS + kills:
        yield f"{died} of {kills} kills hit, and {trained - REPLICAS} victims trained again"

    if len(final_weights(job)) != 1:
        yield "the replicas ended with different weights"
    # A later heal would hide a difference from the final weights.
    states = defaultdict(set)
    for rank in job.all_ranks:
        for step in rank.steps:
            if step.attempt.committed:
                states[step.attempt.step, rank.hello.rank].add((step.weights, step.counter))
    if differing := sorted({number for (number, _), seen in states.items() if len(seen) > 1}):
        yield f"weights or step counters differ after {len(differing)} steps, from {differing[0]}"

    steps = history(job)
    if [step.attempt.step for step in steps] != list(range(1, len(steps) + 1)):
        yield "some steps were skipped"
    if sum(a.weights != b.weights for a, b in pairwise(steps)) < 0.9 * len(steps):
        yield "the weights stood still in over a tenth of the steps"
    first, last = losses(job)
    if not last < 0.8 * first:
        yield f"the loss did not fall by a fifth: it went from {first:.3g} to {last:.3g}"
