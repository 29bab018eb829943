"""One weight that descends towards a target, which differs for each batch and rank."""

GLOBAL_BATCHES = 4
RATE = 0.1


def target(batch, rank):
    return float((7 * batch + 3 * rank) % 11)


def weights(steps, ranks):
    """The weight after each step of an unbroken run."""
    weight = 0.0
    for step in range(steps):
        batches = range(step * GLOBAL_BATCHES, (step + 1) * GLOBAL_BATCHES)
        targets = [target(batch, rank) for batch in batches for rank in range(ranks)]
        weight -= RATE * (weight - sum(targets) / len(targets))
        yield weight
