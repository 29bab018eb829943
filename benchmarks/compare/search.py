"""A search for the timeouts with which a system loses least."""

from collections.abc import Callable
from typing import Any

# The milliseconds to try for each timeout. The search starts from the first of each.
Choices = dict[str, tuple[int, ...]]


def search(choices: Choices, loss: Callable[[dict[str, int]], float | None]) -> dict[str, Any]:
    """Varies one timeout after another, and keeps the value that loses least.

    `loss` is None for timeouts with which the job does not work.
    """
    best = {name: values[0] for name, values in choices.items()}
    trials: list[dict[str, Any]] = []
    for name, values in choices.items():
        for timeouts in [best | {name: value} for value in values]:
            if all(trial["timeouts"] != timeouts for trial in trials):
                trials.append({"timeouts": timeouts, "lost": loss(timeouts)})
        if working := [trial for trial in trials if trial["lost"] is not None]:
            best = min(working, key=lambda trial: trial["lost"])["timeouts"]
    if not working:
        raise RuntimeError("the job works with none of the sweep's timeouts; is the machine idle?")
    return {"best": best, "trials": trials}
