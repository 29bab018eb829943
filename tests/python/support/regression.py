"""A NumPy trainer whose result does not depend on faults. It also runs as a script."""

import sys

import numpy as np

from trainer import emit, loaded_libraries, pause

BATCHES = 6
STEPS = 12


def gradient(weights, batch):
    inputs = np.random.default_rng(batch).normal(size=(8, 4))
    return inputs.T @ (inputs @ (weights - np.arange(4))) / 8


def reference():
    weights, velocity = np.zeros(4), np.zeros(4)
    for step in range(STEPS):
        batches = range(step * BATCHES, (step + 1) * BATCHES)
        velocity = 0.5 * velocity + np.mean([gradient(weights, batch) for batch in batches], axis=0)
        weights -= 0.1 * velocity
    return weights


def train(pause_at=None):
    import lightship  # Not at the top: check_install.py imports this file without it.

    weights, optimizer = np.zeros(4), {}
    with lightship.Manager(global_batches=BATCHES) as manager:
        manager.register_state("weights", weights)
        manager.register_state("optimizer", save=optimizer.copy, load=optimizer.update)
        for step in manager.steps(STEPS):
            if step == pause_at:
                pause()
            total = sum((gradient(weights, batch) for batch in manager.batches()), np.zeros(4))
            manager.allreduce(total, "avg", weight=len(manager.batches())).wait()
            if manager.should_commit():
                optimizer["velocity"] = 0.5 * optimizer.get("velocity", 0) + total
                weights -= 0.1 * optimizer["velocity"]
                emit("commit", step=step)
        emit("end", outcome=manager.outcome, weights=weights.tolist(), loaded=loaded_libraries())


def train_through_a_kill(start):
    """start(*arguments, **options) runs this script. Returns the last event of each finisher."""
    survivor, victim = start(min_replicas=2), start("5", min_replicas=2)
    victim.wait_for("paused")
    victim.kill()
    newcomer = start(min_replicas=2)
    ends = [process.wait().wait_for("end", outcome="finished") for process in (survivor, newcomer)]
    assert newcomer.events("commit")[0]["step"] == 5
    for end in ends:
        np.testing.assert_allclose(end["weights"], reference(), rtol=1e-12)
    return ends


if __name__ == "__main__":
    train(*map(int, sys.argv[1:]))
