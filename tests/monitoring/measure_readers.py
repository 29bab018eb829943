"""Measures what busy readers add to a step. The figures are in docs/monitoring.md.

PYTHONPATH=client/python:tests/python/support:tests/monitoring/support python THIS_FILE

One replica commits empty steps, so that a step is one round trip to the lighthouse, while 1,000
more wait as spares. Quiet and busy seconds take turns, so that other load falls on both.
"""

import statistics
import tempfile
import time
from pathlib import Path

from crowd import spares
from harness import Job
from readers import busy_readers
from trainer import emit
from watching import Site, eventually

ROUNDS = 10


def time_steps():
    import lightship

    with lightship.Manager() as manager:
        times = []
        for _ in manager.steps():
            start = time.monotonic()
            manager.should_commit()
            times.append((start, time.monotonic() - start))
            if len(times) == 100:
                emit("times", times=times)
                times = []
            time.sleep(0.002)


def measure(site):
    lighthouse = site.lighthouse()
    trainer = site.keep(Job(lighthouse.address).spawn(time_steps, job="llm", max_replicas=1))
    trainer.wait_for("times")
    periods = {"quiet": [], "busy": []}
    reads = 0

    def sit(kind):
        start = time.monotonic()
        time.sleep(1)
        periods[kind].append((start, time.monotonic()))

    with spares(lighthouse.address, 1000, max_replicas=1):
        eventually(lambda: lighthouse.metric("lightship_replicas{") == 1001)
        names = ["lightship_monitor_snapshot_seconds_total", "lightship_monitor_snapshots_total"]
        before = [lighthouse.metric(name) for name in names]
        for _ in range(ROUNDS):
            sit("quiet")
            with busy_readers(lighthouse) as answers:
                sit("busy")
            reads += sum(answers.values())
        seconds, count = (lighthouse.metric(n) - b for n, b in zip(names, before, strict=True))
    times = [pair for event in trainer.events("times") for pair in event["times"]]
    lines = [
        f"{reads / ROUNDS:.0f} reads/s when busy; a snapshot takes {1e3 * seconds / count:.2f} ms"
    ]
    for kind, spans in periods.items():
        taken = [took for at, took in times if any(start <= at < end for start, end in spans)]
        cuts = statistics.quantiles(taken, n=100)
        lines.append(f"{kind}: median {1e3 * cuts[49]:.2f} ms, 99th {1e3 * cuts[98]:.2f} ms")
    return lines


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        site = Site(Path(folder))
        try:
            lines = measure(site)
        finally:
            site.close()
        print(*lines, sep="\n")
