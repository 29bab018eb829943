"""Throughput through a kill, and growth with the number of replicas."""

from bisect import bisect_right
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from compare.contenders import TORCHFT_AS_USED, TORCHFT_TUNED
from compare.faults import RESTART_AFTER

COLOURS = {"Lightship": "#0072b2", "torchft": "#d55e00"}
THROUGHPUT_COLOURS = {
    "Lightship": COLOURS["Lightship"],
    TORCHFT_AS_USED.name: COLOURS["torchft"],
    TORCHFT_TUNED: "#e69f00",
}
SECONDS_SHOWN = 30


def _throughput(found: dict[str, Any]) -> Figure:
    figure = Figure(figsize=(8, 4.6), layout="constrained")
    rows = figure.subplots(len(THROUGHPUT_COLOURS), sharex=True, sharey=True)
    for axes, (name, colour) in zip(rows, THROUGHPUT_COLOURS.items(), strict=True):
        batches = found[name]["batches_at"]
        # The replicas report one commit within a few milliseconds.
        ends = [
            t for t, later in zip(batches, [*batches[1:], 1e9], strict=True) if later - t > 0.04
        ]
        counts = [bisect_right(batches, end) for end in ends]
        rates = [(counts[i] - counts[i - 1]) / (ends[i] - ends[i - 1]) for i in range(1, len(ends))]
        axes.stairs(rates, ends, fill=True, color=colour)
        for kill in found[name]["kills_at"]:
            axes.axvline(kill, color="black", linewidth=1)
            axes.axvline(kill + RESTART_AFTER, color="black", linewidth=1, linestyle=":")
        axes.set_title(name, loc="left", fontsize=10)
        axes.set(xlim=(0.2, min(SECONDS_SHOWN, found[name]["seconds"])), ylim=(0, 45))
    figure.supylabel("Committed batches per second", fontsize=10)
    figure.supxlabel("Seconds. A solid line is a SIGKILL, a dotted one the restart.", fontsize=10)
    return figure


def _growth(found: dict[str, Any]) -> Figure:
    """Leaves out wall times, since the two lighthouses have different clients."""
    figure = Figure(figsize=(8, 3), layout="constrained")
    cpu, traffic = figure.subplots(1, 2)
    for name, sizes in found.items():
        replicas, rows = [int(size) for size in sizes], sizes.values()
        style = {"label": name, "color": COLOURS[name], "marker": "o"}
        cpu.loglog(replicas, [1000 * row["round"]["cpu"] for row in rows], **style)
        traffic.loglog(replicas, [row["round"]["bytes"] / 1e6 for row in rows], **style)
    titles = {cpu: "Lighthouse CPU per step, ms", traffic: "MB per step"}
    for axes, title in titles.items():
        axes.set_title(title, fontsize=10)
        axes.set_xlabel("Replicas")
        axes.set_xticks(replicas, [str(count) for count in replicas])
        axes.set_xticks([], minor=True)
    cpu.legend()
    return figure


def draw(results: dict[str, Any], folder: Path) -> None:
    if "goodput" in results:
        _throughput(results["goodput"]).savefig(folder / "throughput.png", dpi=110)
    if "growth" in results:
        _growth(results["growth"]).savefig(folder / "growth.png", dpi=110)
