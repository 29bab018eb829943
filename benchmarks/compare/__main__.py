"""Runs the measures, and writes results.json, table.md and the plots."""

import argparse
import importlib.metadata
import json
import os
import platform
import re
import resource
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from compare import diloco, faults, joins, learning, links, scale, steps, sweep, transfers, wires
from compare.tasks import BARE, SMALL

# Each function's argument is the fraction of the measure's full length to run.
MEASURES: dict[str, Callable[..., Any]] = {
    "sweep": sweep.sweep,
    "coordination": steps.coordination,
    "kills": faults.kills,
    "bare-kills": faults.bare_kills,
    "large-state": faults.large_state,
    "freezes": faults.freezes,
    "frozen-machine": faults.frozen_machine,
    "hangs": faults.hangs,
    "goodput": faults.goodput,
    "time-to-loss": learning.time_to_loss,
    "step-time": steps.step_time,
    "allreduce": transfers.allreduce,
    "heal": transfers.heal,
    "rolling": joins.rolling,
    "known-state": joins.known_state,
    "donors": joins.donors,
    "start": joins.start,
    "small-join": joins.small_join,
    "spare": joins.spare,
    "wire": wires.speed,
    "wire-loss": wires.loss,
    "diloco": diloco.computing,
    "encrypt": links.encrypt,
    "flows": links.flows,
    "large": scale.large,
    "growth": scale.growth,
    "replica-size": scale.replica_size,
    "soak": faults.soak,
}
# These also get the contenders that won the sweep for that job.
TUNED_FOR = {
    "coordination": SMALL,
    "kills": SMALL,
    "bare-kills": BARE,
    "large-state": SMALL,
    "freezes": SMALL,
    "frozen-machine": SMALL,
    "hangs": SMALL,
    "goodput": SMALL,
    "time-to-loss": SMALL,
    "small-join": SMALL,
    "spare": SMALL,
}


def _machine() -> str:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    packages = "torch", os.environ.get("BENCHMARK_TORCHFT", "torchft")
    versions = [f"{name} {importlib.metadata.version(name)}" for name in packages]
    cores = f"{len(os.sched_getaffinity(0))} cores of {model[1] if model else platform.machine()}"
    return ", ".join([cores, f"Python {platform.python_version()}", *versions])


def main() -> None:
    # Workers import this module again, and need no plotting.
    from compare import plots, table

    parser = argparse.ArgumentParser("scripts/benchmark")
    parser.add_argument("measures", nargs="*", type=str.lower, help=", ".join(MEASURES))
    parser.add_argument("--quick", action="store_true", help="a tenth of the samples")
    parser.add_argument("--report", action="store_true", help="only write the table and plots")
    parser.add_argument("--out", type=Path, default=Path("build/benchmark"), help="a folder")
    arguments = parser.parse_args()
    if unknown := set(arguments.measures) - set(MEASURES):
        parser.error(f"there is no measure {min(unknown)!r}; choose from {', '.join(MEASURES)}")

    out: Path = arguments.out
    out.mkdir(parents=True, exist_ok=True)
    (out / "log").write_text("")
    os.environ["BENCHMARK_LOG"] = str(out / "log")
    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))

    stored = out / "results.json"
    results: dict[str, Any] = json.loads(stored.read_text()) if stored.exists() else {}
    share = 0.1 if arguments.quick else 1

    def measure(name: str) -> None:
        tuned = []
        if name in TUNED_FOR:
            if results.get("sweep", {}).get("share", 0) < share:
                measure("sweep")
            tuned.append(sweep.winners(results["sweep"], TUNED_FOR[name]))
        start = time.monotonic()
        results[name] = MEASURES[name](share, *tuned)
        results["machine"] = _machine()
        stored.write_text(json.dumps(results))
        print(f"==> Measured {name} in {time.monotonic() - start:.0f} s", flush=True)

    for name in [] if arguments.report else arguments.measures or MEASURES:
        measure(name)

    text = table.render(results)
    (out / "table.md").write_text(text)
    plots.draw(results, out)
    print(f"\n{text}\nThe samples, this table and the plots are in {out}")


if __name__ == "__main__":
    main()
