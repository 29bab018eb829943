"""Waits on conditions."""

import time

# Enough for a pod to start on a machine that is busy with other work.
PATIENCE = 300


def wait_for(what, condition, pause=0.5):
    """Returns the first true value of `condition()`."""
    deadline = time.monotonic() + PATIENCE
    while not (value := condition()):
        assert time.monotonic() < deadline, f"waited {PATIENCE} s for {what}"
        time.sleep(pause)
    return value
