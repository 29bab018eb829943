"""Runs each program on Lightship and on torchft. `scripts/acceptance torchft` calls this.

It fails if a program does not train correctly on Lightship, or loses over a step to a kill. Times,
and whatever happens on torchft, are only reported.
"""

import argparse
import json
import statistics
import sys
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

from torchft_programs import checks
from torchft_programs.job import Failure, Job
from torchft_programs.kills import Kill, strike


class Run(NamedTuple):
    package: str
    ranks: int
    launcher: tuple[str, ...]

    def command(self) -> list[str]:
        if self.package == "torchft":
            return [sys.executable, "-m", *self.launcher]
        # Ray's lighthouse listens on every interface, of which the caller's network has one.
        return [sys.executable, "-m", "lightship.torchft", "--insecure", "-m", *self.launcher]


RAY, TITAN = "torchft_programs.ray_launcher", "torchft_programs.titan_launcher"
RUNS = {
    "ray-lightship": Run("lightship", 1, (RAY,)),
    "ray-torchft": Run("torchft", 1, (RAY,)),
    "ray-torchft-mended": Run("torchft", 1, (RAY, "--mend")),
    "torchtitan-lightship": Run("lightship", 2, (TITAN,)),
    "torchtitan-torchft": Run("torchft", 2, (TITAN,)),
    "torchtitan-torchft-mended": Run("torchft", 2, (TITAN, "--mend")),
}


def measure(run: Run, count: int, log: Path) -> dict[str, Any]:
    kills: list[Kill] = []
    result: dict[str, Any] = {}
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:  # noqa: SIM117
        with Job(run.command(), run.ranks, Path(folder), log) as job:
            try:
                for kill in strike(job, count):
                    kills.append(kill)
            except Failure as failure:
                problems = [f"after {len(kills)} kills and rejoins, {failure}"]
            else:
                problems = list(checks.problems(job, run.package, count))
                result["steps"] = len(checks.history(job))
                result["loss"] = checks.losses(job)
                result["final_weights"] = list(checks.final_weights(job))
    if (refused := max((kill.refused_steps for kill in kills), default=0)) > 1:
        problems.append(f"a kill cost {refused} steps")
    return result | {"kills": [kill._asdict() for kill in kills], "problems": problems}


def report(result: dict[str, Any]) -> None:
    if "steps" in result:
        first, last = result["loss"]
        print(f"  {result['steps']} steps, with the loss from {first:.3g} to {last:.3g}")
        for shards in result["final_weights"]:
            print("  final weights:", *(shard[:16] for shard in shards))
    if kills := result["kills"]:
        print(
            f"  steps refused in each of {len(kills)} kills:", *(k["refused_steps"] for k in kills)
        )
        for name in ("usual_step", "dying", "lost", "lost_beyond_refused_steps", "lost_to_rejoin"):
            times = [1000 * kill[name] for kill in kills]
            print(f"  {name}: median {statistics.median(times):.1f} ms, most {max(times):.1f} ms")
    for problem in result["problems"]:
        print(f"  PROBLEM: {problem}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", nargs="*", metavar="RUN", help=f"of {', '.join(RUNS)}")
    parser.add_argument("--kills", type=int, default=10)
    parser.add_argument("--out", type=Path, default=Path("build/benchmark/torchft-programs"))
    options = parser.parse_args()
    if unknown := set(options.runs) - set(RUNS):
        parser.error(f"there is no run {min(unknown)}; the runs are {', '.join(RUNS)}")
    if options.kills < 1:
        parser.error("--kills must be at least 1")
    options.out.mkdir(parents=True, exist_ok=True)

    failed = []
    for name in options.runs or RUNS:
        log = options.out / f"{name}.log"
        print(f"{name}, with its output in {log}", flush=True)
        result = measure(RUNS[name], options.kills, log)
        log.with_suffix(".json").write_text(json.dumps(result, indent=2))
        report(result)
        if result["problems"] and RUNS[name].package == "lightship":
            failed.append(name)
    if failed:
        sys.exit(f"failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
