"""The results as Markdown: the figures, and each target with whether it was met."""

import math
from statistics import mean, median
from typing import Any

from compare import fault_rows, links
from compare.joins import DONATED, DONATED_THROUGH_DEATH, KNOWN_BYTES, SPARED, START, START_REPLICAS
from compare.rows import JOIN_MS, Rows, Target, Times, amount
from compare.tasks import SMALL
from compare.transfers import HEAL_BYTES
from compare.wires import GLOO


def _ratio(times: dict[str, Any], ours: str, theirs: str) -> float:
    return float(median(times[ours]) / median(times[theirs]))


def _coordination(times: dict[str, Any]) -> Rows:
    yield from (Times("Empty step, 4 replicas", *row) for row in times.items())
    best = min(("torchft", "torchft, tuned"), key=lambda name: median(times[name]))
    yield Target("Empty step from Python, over torchft's", _ratio(times, "Lightship", best), 0.25)
    ratio = _ratio(times, "Lightship, C++", "bare barrier")
    yield Target("Empty step from C++, over the bare barrier", ratio, 2)


def _step_time(times: dict[str, Any]) -> Rows:
    yield from (Times("Step, 25M parameters", *row) for row in times.items())
    yield Target("Step time, over stock DDP's", _ratio(times, "Lightship", "stock DDP"), 1.05)
    yield Target("Step time, over torchft's", _ratio(times, "Lightship", "torchft"), 1)


def _size(length: int) -> str:
    units = [("MiB", 20), ("KiB", 10), ("B", 0)]
    return next(f"{length >> shift} {unit}" for unit, shift in units if length >> shift)


def _allreduce(found: dict[str, Any]) -> Rows:
    for ranks, sizes in found.items():
        for length, times in sizes.items():
            what = f"Allreduce of {_size(int(length))}, {ranks} ranks"
            yield from (Times(what, *row) for row in times.items())
            ratio = _ratio(times, "Lightship", "PyTorch's Gloo")
            yield Target(f"{what}, over Gloo's", ratio, 0.7 if int(length) <= 1 << 20 else 1)


def _heal(found: dict[str, Any]) -> Rows:
    times = {name: row["seconds"] for name, row in found.items()}
    yield from (Times(f"Heal of {HEAL_BYTES >> 30} GiB", *row) for row in times.items())
    for name, floor in [("plain TCP", 0.6), ("torchft", 2), ("torchft, PGTransport", 2)]:
        ratio = _ratio(times, name, "Lightship")
        yield Target(
            f"Heal rate for {amount(HEAL_BYTES)}, over that of {name}", ratio, at_least=floor
        )
    warm = _ratio(times, "plain TCP", "Lightship, warm pages")
    yield Target("Heal rate with warm pages, over plain TCP's", warm)
    for end, limit in [("joiner", 1), ("donor", 0)]:
        copies = round(max(found["Lightship"][end]), 1)
        yield Target(f"Extra copies of the state in the {end}", copies, limit)
    for name in ("torchft", "torchft, PGTransport"):
        yield Target(f"The same in the joiner: {name}", round(max(found[name]["joiner"]), 1))


def _if_ours(name: str, limit: float) -> float:
    return limit if name.startswith("Lightship") else math.inf


def _in_steps(row: dict[str, list[float]], figure: str) -> list[float]:
    return [seconds / usual for seconds, usual in zip(row[figure], row["usual"], strict=True)]


def _rolling(found: dict[str, Any]) -> Rows:
    for steps, size in found.items():
        what = f"{amount(size['bytes'])} of state, which take {steps} steps to cross"
        yield Times(f"{what}: until whole", "plain TCP", [size["raw"]])
        for name, row in size["joins"].items():
            yield Times(f"{what}: until whole", name, row["whole"])
            yield Times(f"{what}: the others' longest step", name, row["longest"])
            for figure, value, limit in [
                ("the others' longest step, in usual steps", max(_in_steps(row, "longest")), 1.25),
                ("time until whole, over the raw transfer", max(row["whole"]) / size["raw"], 2),
                ("extra copies in the joiner", max(row["copies"]), 0.25),
            ]:
                yield Target(f"{what}, {figure}: {name}", value, _if_ours(name, limit))
            if "moved" in row:
                yield Target(f"{what}, copies moved: {name}", max(row["moved"]))


def _known_state(found: dict[str, Any]) -> Rows:
    what = f"Join with {KNOWN_BYTES >> 30} GiB that the joiner has"
    for name, row in found.items():
        yield Times(f"{what}: lost", name, row["lost"])
        yield Times(f"{what}: until whole", name, row["whole"])
        if "moved" in row:
            yield Target(f"{what}, % moved: {name}", 100 * max(row["moved"]), 1)
        limit = 50 if "rolling" in name else math.inf
        yield Target(f"{what}, ms lost: {name}", 1000 * median(row["lost"]), limit)


def _donors(found: dict[str, Any]) -> Rows:
    for name, rows in found["joins"].items():
        times = {count: row["whole"] for count, row in rows.items()}
        yield Times(f"Join with {amount(DONATED.size)} from one donor", name, times["1"])
        yield Times(f"Join with {amount(DONATED.size)} from four donors", name, times["4"])
        floor = 3.2 if name == "Lightship" else -math.inf
        yield Target(
            f"Rate from four donors, over one's: {name}", _ratio(times, "1", "4"), at_least=floor
        )
    for name, row in found["deaths"].items():
        yield Target(
            f"% of {amount(DONATED_THROUGH_DEATH.size)} moved again with a donor's death: {name}",
            100 * (max(row["moved"]) - 1),
            5,
        )
        yield Target(
            f"The same on the wire, with headers and gradients: {name}",
            100 * (max(row["wire"]) - 1),
        )


def _start(found: dict[str, Any]) -> Rows:
    yield Times("One transfer of a start's state", "plain TCP", [found["raw"]])
    for weights in ("different", "equal"):
        what = f"Start of {START_REPLICAS} replicas from {weights} weights of {amount(START.size)}"
        for name, row in found[weights].items():
            yield Times(what, name, row["seconds"])
            yield Target(f"{what}, copies on the wire: {name}", max(row["wire"]))
            if weights == "equal":
                yield Target(f"{what}, bytes moved: {name}", max(row["bytes"]), 0)
            else:
                transfers = median(row["seconds"]) / found["raw"]
                yield Target(f"{what}, in transfers: {name}", transfers, _if_ours(name, 2))


def _small_join(lost: dict[str, Any]) -> Rows:
    what = f"Lost per join with {amount(SMALL.state_bytes)} of state"
    for name, seconds in lost.items():
        yield Times(what, name, seconds)
        limit = JOIN_MS if name == "Lightship" else math.inf
        yield Target(f"{what}, ms: {name}", 1000 * median(seconds), limit)


def _spare(found: dict[str, Any]) -> Rows:
    what = f"From a death to full strength, with {amount(SPARED.size)} of state"
    for name, row in found.items():
        hot = "hot" in name
        yield Times(what, name, row["seconds"])
        yield Target(f"{what}, most commits: {name}", max(row["steps"]), 2 if hot else math.inf)
        steps = median(_in_steps(row, "seconds"))
        yield Target(f"{what}, in usual steps: {name}", steps, 2 if hot else math.inf)
        if "bytes" in row:
            yield Target(f"{what}, bytes moved: {name}", max(row["bytes"]), 0 if hot else math.inf)


def _wire(found: dict[str, Any]) -> Rows:
    what = "Allreduce of 64 MiB at 1 Gbit/s, 4 ranks"
    times, sent = ({name: row[key] for name, row in found.items()} for key in ("seconds", "bytes"))
    yield from (Times(what, *row) for row in times.items())
    for wire, most, least in [("int8", 0.27, 3), ("int4", 0.145, -math.inf)]:
        yield Target(f"Bytes on the wire, over fp32's: {wire}", _ratio(sent, wire, "widen"), most)
        yield Target(
            f"{what}, speed over Gloo's: {wire}", _ratio(times, GLOO, wire), at_least=least
        )


def _wire_loss(found: dict[str, Any]) -> Rows:
    for name, wires in found.items():
        (_, exact), (wire, rounded) = wires.items()
        yield Target(f"Final loss, {name}: fp32", mean(exact))
        off = max(abs(ours / theirs - 1) for ours, theirs in zip(rounded, exact, strict=True))
        yield Target(f"Final loss, {name}: {wire}, % from fp32's in the worst seed", 100 * off, 1)


def _diloco(found: dict[str, Any]) -> Rows:
    for case, systems in found.items():
        for name, row in systems.items():
            what = f"DiLoCo at 100 Mbit/s and 100 ms, {case}"
            floor = 95 if name.startswith("Lightship") else -math.inf
            share = 100 * min(row["computing"])
            yield Target(f"{what}, least % of time computing: {name}", share, at_least=floor)
            if "back_after" in row:
                yield Target(f"{what}, s until it computes again: {name}", row["back_after"])


def _over_links(links_are: str, found: dict[str, Any]) -> Rows:
    reduce = f"allreduce of {_size(links.REDUCED_BYTES)}, {links.RANKS} ranks"
    for figure, what in [
        ("first", f"a job's first {reduce}"),
        ("allreduce", reduce),
        ("heal", f"heal of {_size(links.HEALED_BYTES)}"),
    ]:
        yield from (Times(f"{links_are}: {what}", name, row[figure]) for name, row in found.items())


def _encrypt(found: dict[str, Any]) -> Rows:
    yield from _over_links("At 1 Gbit/s", found)
    plain, encrypted = (found[contender.name] for contender in links.CONTENDERS)
    for figure in ("allreduce", "heal"):
        ratio = median(plain[figure]) / median(encrypted[figure])
        yield Target(f"Encrypted {figure} at 1 Gbit/s, over the plain rate", ratio, at_least=0.9)
    what = f"Lost per SIGKILL, {SMALL}"
    yield from (Times(what, name, row["lost"]) for name, row in found.items())
    more = median(encrypted["lost"]) - median(plain["lost"])
    yield Target("More lost per SIGKILL with `encrypt`, ms", 1000 * more, 5)


def _flows(found: dict[str, Any]) -> Rows:
    what = f"Each flow limited to 1/{links.FLOWS_TO_FILL} of 1 Gbit/s"
    yield from _over_links(what, found["transfers"])
    for name, row in found["transfers"].items():
        for figure, length in [("allreduce", links.SENT_BYTES), ("heal", links.HEALED_BYTES)]:
            times = length / median(row[figure]) / found["one_flow"]
            yield Target(f"{what}, {figure} over one flow's rate: {name}", times, at_least=6)


def _large(found: dict[str, Any]) -> Rows:
    for shape, rows in found.items():
        ours, floor = rows["Lightship"], rows["bare barrier"]["round"]["cpu"]
        for name, row in rows.items():
            yield Times(f"Round, {shape}", name, row["round"]["seconds"])
        yield Times(f"Re-forming, {shape}", "Lightship", ours["loss"]["seconds"])
        yield Target(f"{shape}: the bare barrier's CPU time, ms", 1000 * floor)
        for phase, what, limit in [("round", "a round", 2), ("loss", "re-forming", 10)]:
            yield Target(
                f"{shape}: CPU time of {what}, over that", ours[phase]["cpu"] / floor, limit
            )
            yield Target(f"{shape}: MB for {what}", ours[phase]["bytes"] / 1e6)
        yield Times(f"Failover, {shape}", "Lightship", ours["failover"]["seconds"])
        yield Target(f"{shape}: CPU time of a failover, ms", 1000 * ours["failover"]["cpu"])
        busy = ours["pause"]["cpu"] / mean(ours["pause"]["seconds"])
        yield Target(f"{shape}: share of a core while the ranks compute", busy)
        yield Target(f"{shape}: peak memory, MiB", ours["peak_KiB"] / 1024, 1024)


def _powers(found: dict[str, Any], unit: str) -> Rows:
    for name, sizes in found.items():
        few, many = min(sizes, key=int), max(sizes, key=int)
        for phase, what in [("round", "Round"), ("loss", "Re-forming")]:
            if phase not in sizes[few]:
                continue
            yield from (
                Times(f"{what}, {n} {unit}", name, sizes[n][phase]["seconds"]) for n in sizes
            )
            for quantity, key in [("CPU time", "cpu"), ("bytes", "bytes")]:
                ratio = sizes[many][phase][key] / sizes[few][phase][key]
                yield Target(
                    f"{what}, {name}: {quantity} as a power of the {unit}",
                    math.log(ratio, int(many) / int(few)),
                    1 if name == "Lightship" else math.inf,
                )


def _soak(found: dict[str, Any]) -> Rows:
    samples = found["samples"]
    yield Target(f"Kills in a soak of {found['seconds'] / 60:.0f} min", len(samples["trainer"]))
    for process, series in samples.items():
        quarter = len(series) // 4
        for quantity, limit in [("KiB", 1024), ("threads", 0), ("descriptors", 0)]:
            early, late = (
                median(sample[quantity] for sample in part)
                for part in (series[quarter : 2 * quarter], series[-quarter:])
            )
            yield Target(f"Growth in the soak: {process}, {quantity}", late - early, limit)


_MEASURES = {
    "sweep": fault_rows.sweep,
    "coordination": _coordination,
    "kills": fault_rows.kills,
    "bare-kills": fault_rows.bare_kills,
    "large-state": fault_rows.large_state,
    "freezes": fault_rows.freezes,
    "frozen-machine": fault_rows.frozen_machine,
    "hangs": fault_rows.hangs,
    "goodput": fault_rows.goodput,
    "time-to-loss": fault_rows.time_to_loss,
    "step-time": _step_time,
    "allreduce": _allreduce,
    "heal": _heal,
    "rolling": _rolling,
    "known-state": _known_state,
    "donors": _donors,
    "start": _start,
    "small-join": _small_join,
    "spare": _spare,
    "wire": _wire,
    "wire-loss": _wire_loss,
    "diloco": _diloco,
    "encrypt": _encrypt,
    "flows": _flows,
    "large": _large,
    "growth": lambda found: _powers(found, "replicas"),
    "replica-size": lambda found: _powers(found, "ranks in a replica"),
    "soak": _soak,
}


def _number(value: float) -> str:
    if value == math.inf:
        return "did not finish"
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def _times_line(row: Times) -> str:
    ordered = sorted(1000 * seconds for seconds in row.seconds)
    low, high, p99 = (ordered[math.ceil(q * len(ordered)) - 1] for q in (0.25, 0.75, 0.99))
    cells = [_number(median(ordered)), f"{_number(low)} to {_number(high)}", _number(p99)]
    return f"| {row.what} | {row.who} | {' | '.join(cells)} | {len(ordered):,} |"


def _target_line(row: Target) -> str:
    if row.at_most < math.inf:
        goal = f"at most {_number(row.at_most)}"
    elif row.at_least > -math.inf:
        goal = f"at least {_number(row.at_least)}"
    else:
        return f"| {row.what} | {_number(row.value)} | | |"
    verdict = "met" if row.at_least <= row.value <= row.at_most else "**missed**"
    return f"| {row.what} | {_number(row.value)} | {goal} | {verdict} |"


def render(results: dict[str, Any]) -> str:
    rows = [row for name, of in _MEASURES.items() if name in results for row in of(results[name])]
    lines = [
        f"Measured on {results.get('machine')}.",
        "",
        "| Measure | Result | Target | |",
        "|---|--:|---|---|",
        *(_target_line(row) for row in rows if isinstance(row, Target)),
        "",
        "| Measure | System | Median, ms | Middle half | p99 | Samples |",
        "|---|---|--:|--:|--:|--:|",
        *(_times_line(row) for row in rows if isinstance(row, Times)),
    ]
    return "\n".join(lines) + "\n"
