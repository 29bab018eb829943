"""What is saved when a job must end, or when one replica ends it early."""

import json
import signal
import subprocess

import numpy as np
import pytest

import harness
from cluster import Cluster, wait
from lightship.torch import Checkpoints, LocalSGD, Replica
from trainer import emit, pause
from training import loss, me, report_commit, scratch, sgd, shard, shards, small_model


def saving():
    return Checkpoints(scratch() / "saved", every=1000)


def train(steps=9, veto_at=None, pause_at=None, finish_on=None, drift=False):
    model = shard(small_model())
    optimizer = sgd(model, momentum=0.9)
    replica = Replica(model, optimizer, checkpoints=saving())
    for step in replica.steps(steps):
        emit("begun", step=step, weights=shards(model))
        optimizer.zero_grad()
        for index in replica.batches():
            loss(model, index).backward()
        if step == pause_at:
            pause_at = pause()
        if step == veto_at:
            replica.report_error("the data is gone")
        if not replica.commit():
            continue
        optimizer.step()
        if drift and replica.step == 2:
            model[0].bias.data += me()
        report_commit(replica, weights=shards(model))
        if replica.step == 3 and me() == finish_on:
            replica.finish()
    emit("end", outcome=replica.outcome, step=replica.step)
    replica.close()


def saved(cluster):
    return sorted(path.name for path in (cluster.scratch / "saved").iterdir())


def paused(replicas):
    for replica in replicas:
        for rank in replica:
            rank.wait_for("paused")
    return [rank for replica in replicas for rank in replica]


def draining(cluster):
    status = [harness.BINARY, "status", "--json", "--job", cluster.options["job"]]
    environment = harness.environment(address=cluster.options["address"])
    (job,) = json.loads(subprocess.check_output(status, env=environment))["jobs"]
    return sum(bool(replica.get("draining")) for replica in job["replicas"])


@pytest.fixture
def assert_resumes_as(new_cluster):
    def check(replica, step):
        (resumed,) = new_cluster().run(train, 1, len(replica), steps=step + 1)
        for before, after in zip(replica, resumed, strict=True):
            (begun,) = after.events("begun")
            assert begun["step"] == step
            assert begun["weights"] == before.events("commit", step=step)[0]["weights"]

    return check


@pytest.fixture
def own_lighthouse():
    process = harness.Lighthouse()
    yield process
    process.close()


@pytest.fixture
def own_cluster(fork_server, new_job, tmp_path, own_lighthouse):
    return Cluster(fork_server, new_job(own_lighthouse.address), tmp_path, {"min_replicas": 2})


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_final_error_saves_the_last_commit_once(new_cluster, assert_resumes_as, ranks):
    cluster = new_cluster(min_replicas=2, max_retries=2)
    replicas = cluster.start_all(train, 2, ranks, veto_at=3)
    for replica in replicas:
        assert "JobError" in replica.wait(1)[0].output.splitlines()[-1]
    assert saved(cluster) == ["step-00000003"]
    assert sum(replica[0].output.count(": saved ") for replica in replicas) == 1
    assert_resumes_as(replicas[0], 3)


@pytest.mark.parametrize("ranks", [1, 2])
def test_sigterm_with_no_lighthouse_saves_without_the_primary(
    own_cluster, own_lighthouse, assert_resumes_as, ranks
):
    primary, other = own_cluster.start_all(train, 2, ranks, pause_at=3)
    paused([primary, other])
    own_lighthouse.kill()
    primary.kill()
    for rank in other:
        rank.signal(signal.SIGTERM)
        rank.resume()
    assert wait([other])[0].events("end", outcome="drained", step=3)
    assert saved(own_cluster) == ["step-00000003"]
    assert_resumes_as(other, 3)


@pytest.mark.parametrize(("when", "ranks"), [("in the step", 1), ("while it waits", 2)])
def test_a_drain_saves_if_the_primary_has_died(new_cluster, assert_resumes_as, when, ranks):
    cluster = new_cluster(min_replicas=2)
    primary, other = cluster.start_all(train, 2, ranks, pause_at=3)
    paused([primary, other])
    if when == "in the step":
        for rank in [*primary, *other]:
            rank.signal(signal.SIGTERM)
        harness.wait_until(lambda: draining(cluster) == 2, "the lighthouse to hear of both drains")
    primary.kill()
    for rank in other:
        rank.resume()
    if when == "while it waits":
        harness.wait_until(lambda: "have 1, need 2" in other[0].output.split("not committed")[-1])
        for rank in other:
            rank.signal(signal.SIGTERM)
    assert wait([other])[0].events("end", outcome="drained", step=3)
    assert saved(cluster) == ["step-00000003"]
    assert_resumes_as(other, 3)


def test_a_drain_beside_a_live_primary_saves_nothing(new_cluster):
    cluster = new_cluster(min_replicas=2)
    primary, other = cluster.start_all(train, 2, pause_at=3)
    ranks = paused([primary, other])
    other[0].signal(signal.SIGTERM)
    harness.wait_until(lambda: draining(cluster) == 1, "the lighthouse to hear of the drain")
    for rank in ranks:
        rank.resume()
    assert wait([other])[0].events("end", outcome="drained", step=4)
    assert saved(cluster) == []


def test_a_replica_that_is_behind_leaves_newer_checkpoints_alone(new_cluster):
    cluster = new_cluster()
    behind = cluster.start(train, pause_at=2)
    paused([behind])
    new_cluster().run(train, steps=5)
    evict = [harness.BINARY, "evict", "--job", cluster.options["job"], "--replica", "r0"]
    subprocess.run(evict, env=harness.environment(address=cluster.options["address"]), check=True)
    behind[0].resume()
    assert "JobError" in behind.wait(1)[0].output
    assert saved(cluster) == ["step-00000005"]


def test_replicas_that_differ_save_nothing(new_cluster):
    cluster = new_cluster(min_replicas=2, audit_every=1)
    for replica in cluster.start_all(train, 2, drift=True):
        assert "saves no checkpoint" in replica.wait(1)[0].output
    assert saved(cluster) == []


def stop_in_an_update():
    model = small_model()
    with Replica(model, sgd(model), checkpoints=saving()) as replica:
        for step in replica.steps():
            if replica.commit() and step == 2:
                pause()
                while True:
                    replica.allreduce(np.ones(1)).wait()


def test_an_update_that_is_cut_short_is_not_saved(own_cluster, own_lighthouse):
    own_cluster.options.update(min_replicas=1, lighthouse_timeout=2)
    replica = own_cluster.start(stop_in_an_update)
    paused([replica])
    own_lighthouse.kill()
    replica[0].resume()
    assert "saves no checkpoint" in replica.wait(1)[0].output
    assert saved(own_cluster) == []


def train_locally(veto):
    model = small_model()
    optimizer = sgd(model)
    with LocalSGD(model, optimizer, sync_every=2, checkpoints=saving()) as local:
        for step in local.steps(6):
            emit("begun", step=step, weights=shards(model))
            optimizer.zero_grad()
            loss(model, step).backward()
            optimizer.step()
            if veto and step >= 4:
                local.report_error("the data is gone")
                break
        # The window has moved the local weights, and is now aborted for good.
        local.start_step()


def test_local_sgd_saves_the_last_synchronisation(new_cluster):
    cluster = new_cluster(max_retries=1)
    failed = cluster.start(train_locally, veto=True).wait(1)
    assert saved(cluster) == ["step-00000002"]
    (resumed,) = new_cluster().run(train_locally, veto=False)
    assert resumed.events("begun")[0] == failed.events("begun", step=4)[0]


@pytest.mark.parametrize("finish_on", [0, 1])
def test_after_one_replicas_finish_all_have_finished_and_the_primary_saves(
    cluster, assert_resumes_as, finish_on
):
    replicas = cluster.run(train, 2, finish_on=finish_on)
    assert all(replica.events("end", outcome="finished", step=3) for replica in replicas)
    assert saved(cluster) == ["step-00000003"]
    assert_resumes_as(replicas[0], 3)
