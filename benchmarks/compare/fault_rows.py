"""The table's rows for the sweep, the faults, the goodput and the time to a loss."""

import math
from statistics import median
from typing import Any

from compare import curves, faults, learning, torchrun
from compare.contenders import LIGHTSHIP_TUNED, TORCHFT_AS_USED, TORCHFT_TUNED
from compare.rows import JOIN_MS, Rows, Target, Times, amount
from compare.tasks import BARE, LARGE, SMALL, Sleeping

AS_USED = TORCHFT_AS_USED.name


def sweep(found: dict[str, Any]) -> Rows:
    for job, systems in found["jobs"].items():
        for name, system in systems.items():
            for trial in system["trials"]:
                timeouts = ", ".join(f"{each} {ms}" for each, ms in trial["timeouts"].items())
                mark = " (**best**)" if trial["timeouts"] == system["best"] else ""
                lost = math.inf if trial["lost"] is None else 1000 * trial["lost"]
                yield Target(f"Sweep, {job}, ms lost per fault: {name}, {timeouts}{mark}", lost)


def _lost(fault: str, recipe: Sleeping, found: dict[str, Any]) -> Rows:
    what = f"Lost per {fault}, {recipe}"
    yield from (Times(what, name, row["lost"]) for name, row in found.items())
    if torchrun.NAME in found:
        yield from _checkpoints(f"{fault}, {recipe}", found[torchrun.NAME])


def _checkpoints(case: str, row: dict[str, Any]) -> Rows:
    yield Target(f"torchrun's ms for a checkpoint: {case}", 1000 * row["saving"])
    yield Target(f"torchrun's s between checkpoints: {case}", row["interval"])


def _joins(recipe: Sleeping, found: dict[str, Any]) -> Rows:
    for name, row in found.items():
        if name != torchrun.NAME:
            yield Times(f"Lost per join, {recipe}", name, row["lost_to_joins"])


def _kill_ratios(recipe: Sleeping, found: dict[str, Any]) -> Rows:
    for ours, theirs, limit in [
        ("Lightship", AS_USED, 0.02),
        (LIGHTSHIP_TUNED, TORCHFT_TUNED, 0.2),
    ]:
        ratio = median(found[ours]["lost"]) / median(found[theirs]["lost"])
        yield Target(f"Lost per SIGKILL, {recipe}: {ours} over {theirs}", ratio, limit)


def kills(found: dict[str, Any]) -> Rows:
    yield from _lost("SIGKILL", SMALL, found)
    yield from _joins(SMALL, found)
    yield from _kill_ratios(SMALL, found)
    for name, row in found.items():
        limit = 0 if name.startswith("Lightship") else math.inf
        what = f"Batches that survivors threw away per kill: {name}"
        yield Target(what, row["wasted_batches"] / len(row["lost"]), limit)
    lost = 1000 * median(found["Lightship"]["lost_to_joins"])
    yield Target(f"Lost per join, {SMALL}, ms", lost, JOIN_MS)


def bare_kills(found: dict[str, Any]) -> Rows:
    yield from _lost("SIGKILL", BARE, found)
    yield from _kill_ratios(BARE, found)
    for name, row in found.items():
        yield Target(f"Usual step, {BARE}, ms: {name}", 1000 * row["usual"])


def large_state(found: dict[str, Any]) -> Rows:
    yield from _lost("SIGKILL", LARGE, found)
    yield from _joins(LARGE, found)
    for name, row in found.items():
        # A restart by torchrun brings the victim back.
        joins = row.get("lost_to_joins", [0] * len(row["lost"]))
        both = [kill + join for kill, join in zip(row["lost"], joins, strict=True)]
        yield Times(f"Lost per SIGKILL and return, {LARGE}", name, both)


def _frozen(fault: str, found: dict[str, Any]) -> Rows:
    yield from _lost(fault, SMALL, found)
    beyond = max(max(row["lost"]) - row["timeout"] for row in found.values() if "timeout" in row)
    yield Target(f"Most lost per {fault} beyond `heartbeat_timeout`, ms", 1000 * beyond, 100)


def freezes(found: dict[str, Any]) -> Rows:
    return _frozen("SIGSTOP", found)


def frozen_machine(found: dict[str, Any]) -> Rows:
    return _frozen("frozen machine", found)


def hangs(found: dict[str, Any]) -> Rows:
    return _lost("hang with live heartbeats", SMALL, found)


def goodput(found: dict[str, Any]) -> Rows:
    ours = found["Lightship"]
    what = f"Goodput in {ours['seconds']:.0f} s with a kill every {faults.KILL_EVERY:.0f} s"
    best = max(found[name]["goodput"] for name in (AS_USED, TORCHFT_TUNED))
    for name, row in found.items():
        floor = best if name.startswith("Lightship") else -math.inf
        yield Target(f"{what}, {SMALL}: {name}", row["goodput"], at_least=floor)
    for name, row in found.items():
        yield Target(f"Goodput without faults: {name}", row["without_faults"])
    share = ours["goodput"] / ours["without_faults"]
    yield Target("Lightship's goodput, over its own without faults", share, at_least=0.95)


def time_to_loss(found: dict[str, Any]) -> Rows:
    replicas, calm = found["replicas"], found["without_faults"]
    what = f"Seconds to a loss of {found['goal']}, {amount(found['state_bytes'])} of state"
    yield Target(f"{what}, {replicas} replicas, no faults, {calm['steps']} steps", calm["seconds"])
    yield Target(f"{what}, one replica fewer, from its step time", found["with_one_fewer"])
    for name, row in found["with_kills"].items():
        case = f"a kill every {learning.KILL_EVERY:.0f} s, {row['kills']} in all"
        steps = f", {row['steps']} steps" if row["seconds"] else ""
        yield Target(f"{what}, {case}{steps}: {name}", row["seconds"] or math.inf)
    for name, row in {"Lightship, no faults": calm, **found["with_kills"]}.items():
        yield Target(f"Usual step on the way to that loss, ms: {name}", 1000 * row["usual"])
    yield from _checkpoints("the time to a loss", found["with_kills"][torchrun.NAME])
    ours = found["with_kills"]["Lightship"]
    seconds, live = ours["seconds"] or math.inf, ours.get("live", replicas)
    level = curves.seconds_with(replicas - live, calm["seconds"], found["with_one_fewer"])
    yield Target("Lightship's live replicas on average through those kills", live)
    yield Target("Its time, over that without faults", seconds / calm["seconds"])
    yield Target("Its time, over that without faults and as many live", seconds / level, 1.1)
