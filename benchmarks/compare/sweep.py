"""Finds each system's best timeouts, with and without compute. The tuned contenders get those."""

import math
from collections.abc import Callable
from statistics import mean
from typing import Any, NamedTuple

from compare import contenders
from compare.contenders import Contender, Timeouts, Tuned
from compare.search import Choices, search
from compare.strikes import Fault, strike
from compare.tasks import BARE, SMALL, Sleeping

FAULTS = {Fault.KILL: 5, Fault.STOP: 1, Fault.HANG: 1}


class Plan(NamedTuple):
    lightship: Choices
    torchft: Choices
    # Timeouts that keep a job from steady steps, or from recovering, run into this many seconds.
    limit: float


# Lightship takes no heartbeat timeout below 100 ms.
PLANS = {
    SMALL: Plan(
        {"heartbeat": (200, 100), "straggler": (500, 250, 125, 60)},
        {"heartbeat": (200, 100, 50), "collective": (500, 250, 125, 60), "join": (120, 60, 240)},
        limit=18,
    ),
    BARE: Plan(
        {"heartbeat": (200, 100), "straggler": (250, 125, 60)},
        {"heartbeat": (100, 50, 25), "collective": (250, 125, 60), "join": (60, 30, 10)},
        limit=10,
    ),
}


def _tune(
    build: Callable[[Timeouts], Contender], choices: Choices, recipe: Sleeping, share: float
) -> dict[str, Any]:
    faults = [fault for fault, count in FAULTS.items() for _ in range(math.ceil(count * share))]

    def loss(timeouts: Timeouts) -> float | None:
        """The mean seconds that a fault and the victim's return cost."""
        try:
            found = strike(build(timeouts), faults, recipe, PLANS[recipe].limit)
        except (TimeoutError, ChildProcessError):
            return None
        # Without compute, the steps before a return are many and faster, and drown out its cost.
        return float(mean(found["lost"]) + (mean(found["lost_to_joins"]) if recipe.seconds else 0))

    if share < 1:
        choices = {name: values[:2] for name, values in choices.items()}
    return search(choices, loss)


def sweep(share: float) -> dict[str, Any]:
    jobs = {
        str(recipe): {
            "Lightship": _tune(contenders.tuned_lightship, plan.lightship, recipe, share),
            "torchft": _tune(contenders.tuned_torchft, plan.torchft, recipe, share),
        }
        for recipe, plan in PLANS.items()
    }
    return {"share": share, "jobs": jobs}


def winners(found: dict[str, Any], recipe: Sleeping) -> Tuned:
    systems = found["jobs"][str(recipe)]
    return Tuned(
        contenders.tuned_lightship(systems["Lightship"]["best"]),
        contenders.tuned_torchft(systems["torchft"]["best"]),
    )
