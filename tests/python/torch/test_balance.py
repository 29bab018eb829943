"""Each kind of loop reports its own work, and balance="speed" trains the same model."""

import json
import subprocess
import time

import numpy as np
import pytest

import harness
from cluster import stop
from lightship import Manager
from lightship._gradients import Gradient, GradientSync
from lightship.torch import Replica
from trainer import emit
from training import assert_same_weights, loss, me, sgd, small_model, until_stopped

# What r1 sleeps for. A busy machine can add to a replica's time, but r0 is far from this.
LAG = 0.15


def lag():
    time.sleep(LAG * me())


def plain(between):
    with Manager() as manager:
        for _ in until_stopped(manager):
            if not between:
                lag()
            manager.allreduce(np.ones(1)).wait()
            manager.should_commit()
            if between:
                lag()


def overlapped():
    gradients = {"first": np.ones(4), "second": np.ones(4)}
    with Manager() as manager:
        sync = GradientSync(manager, bucket_bytes=32)
        sync.set_gradients(Gradient(name, 4, "float64") for name in gradients)
        for _ in until_stopped(manager):
            sync.ready("first", gradients["first"])
            lag()
            sync.ready("second", gradients["second"])
            sync.commit()


def replica_loop():
    model = small_model()
    with Replica(model, sgd(model)) as replica:
        for _ in until_stopped(replica):
            for batch in replica.batches():
                lag()
                loss(model, batch).backward()
            replica.commit()


@pytest.mark.parametrize(
    ("loop", "keywords"),
    [(plain, {"between": False}), (plain, {"between": True}), (overlapped, {}), (replica_loop, {})],
)
def test_a_wait_for_a_peer_is_not_work(new_cluster, loop, keywords):
    cluster = new_cluster(min_replicas=2)
    replicas = cluster.start_all(loop, 2, **keywords)

    def named():
        command = [harness.BINARY, "status", "--json"]
        command += [f"--{name}={cluster.options[name]}" for name in ("address", "job")]
        output = subprocess.run(command, capture_output=True, env=harness.environment()).stdout
        time.sleep(0.1)
        jobs = json.loads(output or '{"jobs": []}')["jobs"]
        return next((job for job in jobs if job["slow_replicas"]), None)

    job = harness.wait_until(named, "a slow replica")
    assert job["slow_replicas"] == ["r1"]
    assert job["replicas"][1]["batch_seconds"] >= LAG
    stop(replicas)


def balanced(total):
    model, reference = small_model(), small_model()
    optimizer, alone = sgd(model), sgd(reference)
    with Replica(model, optimizer) as replica:
        for step in until_stopped(replica):
            optimizer.zero_grad()
            batches = replica.batches()
            for batch in batches:
                time.sleep(0.03 * me())
                loss(model, batch).backward()
            if replica.commit():
                optimizer.step()
                emit("commit", step=step, share=len(batches))
    for step in range(replica.step):
        alone.zero_grad()
        for batch in range(step * total, (step + 1) * total):
            (loss(reference, batch) / total).backward()
        alone.step()
    assert_same_weights(model, reference)


def test_the_model_is_that_of_one_process(new_cluster):
    cluster = new_cluster(min_replicas=2, global_batches=8, balance="speed")
    fast, slow = replicas = cluster.start_all(balanced, 2, total=8)
    moved = slow[0].wait_for("commit", lambda event: event["share"] < 4)
    fast[0].wait_for("commit", step=moved["step"] + 3)
    stop(replicas)
    shares = [event["share"] for event in slow.events()]
    assert shares[0] == 4
    assert min(shares) >= 1
