"""A job that gives the servers something of every kind to show: a metric, a veto and a heal."""

import threading
import time

import numpy as np

import lightship


def train(name, ready):
    with lightship.Manager(replica=name, drain_on_sigterm=False) as manager:
        manager.register_state("weights", np.zeros(1))
        for attempt, step in enumerate(manager.steps()):
            manager.record("loss", 1)
            if attempt == 5:
                manager.report_error("a veto")
            if manager.should_commit() and step > 10:
                ready.set()
            time.sleep(0.02)


for name in "abc":
    ready = threading.Event()
    threading.Thread(target=train, args=(name, ready)).start()
    ready.wait()
print("all have joined", flush=True)
threading.Event().wait()
