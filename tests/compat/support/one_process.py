"""What the frozen programs must compute, worked out in one process and without Lightship."""

import itertools

import numpy as np

PROGRAMS = ["manager.cc", "gradient_sync.cc", "plain.py", "replica.py", "diloco.py"]
TOLERANCE = 1e-10


def _gradient(weights, sample):
    i = sample % 50
    x = np.array([np.sin(i), np.cos(2 * i), 1])
    return (weights @ x - np.cos(3 * i)) * x


def _local_progress(weights, window, replica):
    local = weights
    for inner_step in (2 * window, 2 * window + 1):
        local = local - 0.1 * _gradient(local, inner_step + 7 * ord(replica))
    return weights - local


def _synchronous_updates(weights, step, _reporters, _others):
    """A step has six batches, whichever replicas compute them."""
    yield np.mean([_gradient(weights, 6 * step + batch) for batch in range(6)], axis=0)


def _diloco_updates(weights, window, reporters, others):
    """A window averages its quorum's progress. A replica that did not report it may have been in
    the quorum too, and have died or left before its report."""
    for size in range(len(others) + 1):
        for silent in itertools.combinations(others, size):
            quorum = [*reporters, *silent]
            yield np.mean([_local_progress(weights, window, name) for name in quorum], axis=0)


def check(program, **commits):
    """Asserts that each replica's list of (step, weights) is right.

    A step that nobody reported, such as one before a checkpoint, is taken to be replica a's alone.
    """
    reports = {}
    for replica, reported in commits.items():
        assert reported, f"{replica} committed nothing"
        for step, weights in reported:
            reports.setdefault(step, {})[replica] = tuple(weights)
    diloco = program == "diloco.py"
    updates, rate = (_diloco_updates, 0.7) if diloco else (_synchronous_updates, 0.1)
    weights = velocity = np.zeros(3)
    for step in range(1, max(reports) + 1):
        seen = reports.get(step, {})
        assert len(set(seen.values())) <= 1, f"the replicas differ at step {step}: {seen}"
        reporters = list(seen) or ["a"]
        others = [replica for replica in commits if replica not in reporters]
        choices = [0.5 * velocity + u for u in updates(weights, step - 1, reporters, others)]
        actual = next(iter(seen.values()), weights - rate * choices[0])
        errors = [np.abs(weights - rate * choice - actual).max() for choice in choices]
        assert min(errors) < TOLERANCE, f"{program} is off by {min(errors):.3g} at step {step}"
        velocity = choices[np.argmin(errors)]
        weights = weights - rate * velocity
