"""Measures what busy readers add to a commit. The figures are in docs/monitoring.md.

PYTHONPATH=client/python:tests/python/support:tests/monitoring/support python THIS_FILE

Two lighthouses each have a replica that commits empty steps, and 1,000 spares. The first one's
votes are timed. Second by second, the readers rest, read the second lighthouse, and read the first.
The middle case shows what is due only to sharing the machine with them.
"""

import contextlib
import statistics
import tempfile
import time
from collections import defaultdict
from pathlib import Path

from crowd import spares
from harness import Job
from puppet import time_steps
from readers import busy_readers
from watching import Site, eventually

ROUNDS = 15


def measure(site, stack):
    timed, other = site.lighthouse(), site.lighthouse()
    for server in other, timed:
        trainer = site.keep(Job(server.address).spawn(time_steps, job="llm", max_replicas=1))
        trainer.wait_for("times")
        stack.enter_context(spares(server.address, 1000, max_replicas=1))
        eventually(lambda s=server: s.metric("lightship_replicas{") == 1001)

    names = ["lightship_monitor_snapshot_seconds_total", "lightship_monitor_snapshots_total"]
    before = [timed.metric(name) for name in names]
    periods, reads = defaultdict(list), defaultdict(int)
    for _ in range(ROUNDS):
        for case, server in {"resting": None, "reading the other": other, "reading": timed}.items():
            with busy_readers(server) if server else contextlib.nullcontext({}) as answers:
                start = time.monotonic()
                time.sleep(1)
                periods[case].append((start, time.monotonic()))
                reads[case] += sum(answers.values())
    seconds, count = (timed.metric(n) - b for n, b in zip(names, before, strict=True))

    times = [pair for event in trainer.events("times") for pair in event["times"]]
    lines = [f"a snapshot takes {1e3 * seconds / count:.2f} ms"]
    for case, spans in periods.items():
        taken = [1e3 * took for at, took in times if any(start <= at < end for start, end in spans)]
        cuts = statistics.quantiles(taken, n=100)
        lines.append(
            f"{case}: {reads[case] / ROUNDS:.0f} reads/s, "
            f"median {cuts[49]:.2f} ms, 99th percentile {cuts[98]:.2f} ms"
        )
    return lines


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        lines = measure(stack.enter_context(contextlib.closing(Site(Path(folder)))), stack)
    print(*lines, sep="\n")
