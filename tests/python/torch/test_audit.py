"""Replicas that have drifted since the last audit neither save nor finish with that state."""

import shutil

import pytest
import torch

from cluster import Cluster, wait
from harness import Lighthouse
from lightship import JobError, StateError
from lightship.torch import Checkpoints, Replica
from trainer import emit, pause
from training import loss, me, scratch, sgd, shard, shards, small_model, warnings_of, whole


def drift(drifter, at, steps=8, every=None, ending="until", lingers=None):
    """The replica `drifter` spoils a weight in the update that leads to step `at`."""
    model = shard(small_model())
    optimizer = sgd(model)
    checkpoints = every and Checkpoints(scratch() / "saved", every=every, keep=9)
    with Replica(model, optimizer, global_batches=3, checkpoints=checkpoints) as replica:
        try:
            for step in replica.steps(steps if ending == "until" else None):
                optimizer.zero_grad()
                for batch in replica.batches():
                    loss(model, batch).backward()
                if ending == "drain" and step == steps - 1:
                    replica.request_drain()
                if not replica.commit():
                    continue
                optimizer.step()
                last_rank = replica.rank == replica.ranks_per_replica - 1
                if (me(), replica.step) == (drifter, at) and last_rank:
                    model[0].bias.data.add_(1000)
                if (me(), replica.step) == (lingers, steps):
                    pause()
                if ending == "finish" and replica.step == steps:
                    replica.finish()
        except StateError as error:
            emit("end", error=str(error), outcome=replica.outcome)
        else:
            emit("end", error=None, outcome=replica.outcome, weights=shards(model))


def look_at_checkpoint():
    model = small_model()
    checkpoints = Checkpoints(scratch() / "saved", every=100)
    with Replica(model, sgd(model), checkpoints=checkpoints) as replica:
        assert not replica.start_step(0)
        emit("saved", step=replica.step, bias=whole(model[0].bias).abs().max().item())


def ends(replicas):
    return [replica.events("end")[0] for replica in replicas]


def saved(new_cluster):
    return new_cluster().run(look_at_checkpoint)[0].events("saved")[0]


@pytest.mark.core
@pytest.mark.parametrize(("ending", "ranks"), [("until", 1), ("finish", 1), ("until", 2)])
def test_a_primary_that_drifts_in_the_last_update_is_told_and_another_saves(
    new_cluster, ending, ranks
):
    replicas = new_cluster().run(drift, 3, ranks, drifter=0, at=8, every=100, ending=ending)
    wrong, *right = ends(replicas)
    assert "audit at step 8: the state of r0 differs from the majority's" in wrong["error"]
    assert '"model/0.bias' in wrong["error"] and wrong["outcome"] is None
    assert [(end["error"], end["outcome"]) for end in right] == [(None, "finished")] * 2
    assert saved(new_cluster)["step"] == 8 and saved(new_cluster)["bias"] < 100


def test_two_replicas_that_differ_at_the_end_both_fail_and_keep_the_older_checkpoint(new_cluster):
    for end in ends(new_cluster().run(drift, 2, drifter=1, at=7, every=6)):
        assert "there is no majority" in end["error"]
    assert saved(new_cluster)["step"] == 6


def test_a_primary_that_drifts_before_a_save_is_healed_and_another_saves(new_cluster, tmp_path):
    replicas = new_cluster().run(drift, 3, drifter=0, at=6, every=6)
    assert [end["error"] for end in ends(replicas)] == [None] * 3
    assert len({tuple(end["weights"]) for end in ends(replicas)}) == 1
    shutil.rmtree(tmp_path / "saved/step-00000008")
    assert saved(new_cluster)["step"] == 6 and saved(new_cluster)["bias"] < 100


def test_a_drain_of_all_saves_the_majoritys_state(new_cluster):
    replicas = new_cluster().run(drift, 3, drifter=0, at=8, every=100, ending="drain")
    assert [end["outcome"] for end in ends(replicas)] == ["drained"] * 3
    assert saved(new_cluster)["step"] == 8 and saved(new_cluster)["bias"] < 100


def test_a_replica_without_checkpoints_holds_up_no_save(new_cluster):
    cluster = new_cluster(min_replicas=2)
    replicas = [
        cluster.start(drift, index, drifter=None, at=None, every=every)
        for index, every in enumerate([2, None])
    ]
    assert [warnings_of(replica) for replica in wait(replicas)] == [[], []]
    assert len(list((cluster.scratch / "saved").glob("step-*"))) == 4


@pytest.mark.parametrize("dies", [True, False])
def test_the_end_does_not_wait_for_ever_for_a_peer(new_cluster, dies):
    cluster = new_cluster(min_replicas=2, **({} if dies else {"straggler_timeout": 5}))
    first, second = cluster.start_all(drift, 2, drifter=None, at=None, lingers=1)
    second[0].wait_for("paused")
    if dies:
        second.kill()
    assert ends([first.wait()])[0]["outcome"] == "finished"
    assert ("step 8 goes unaudited" in first[0].output) != dies


def test_with_audits_off_replicas_may_differ(new_cluster):
    replicas = new_cluster(audit_every=0).run(drift, 2, drifter=1, at=3, every=4)
    assert [end["outcome"] for end in ends(replicas)] == ["finished"] * 2


def fail_in_a_step():
    model = torch.nn.BatchNorm1d(1)
    checkpoints = Checkpoints(scratch() / "saved", every=100)
    replica = Replica(model, sgd(model), checkpoints=checkpoints, max_retries=2)
    with pytest.raises(JobError, match="max_retries"), replica:
        for step in replica.steps():
            model(torch.tensor([[0.0], [torch.nan if step == 3 else 1.0]])).sum().backward()
            if step == 3:
                replica.report_error("the loss is not finite")
            replica.commit()
    model = torch.nn.BatchNorm1d(1)
    with Replica(model, sgd(model), checkpoints=checkpoints, run_id="again") as replica:
        assert not replica.start_step(0)
    assert model.num_batches_tracked == 3 and model.running_mean.isfinite()


def test_a_last_checkpoint_has_no_trace_of_refused_passes(cluster):
    cluster.run(fail_in_a_step)


def test_a_new_lighthouse_finishes_the_audit(fork_server, new_job, tmp_path, request):
    store = f"file:{tmp_path / 'records'}"
    lighthouse = Lighthouse(store=store)
    request.addfinalizer(lighthouse.close)
    cluster = Cluster(fork_server, new_job(lighthouse.address), tmp_path, {"min_replicas": 3})
    replicas = cluster.start_all(drift, 3, drifter=0, at=8, lingers=2)
    replicas[2][0].wait_for("paused")
    lighthouse.kill()
    request.addfinalizer(Lighthouse(lighthouse.address, store).close)
    replicas[2][0].resume()
    wrong, *right = ends(wait(replicas))
    assert "the state of r0 differs" in wrong["error"]
    assert [end["outcome"] for end in right] == ["finished"] * 2


def test_a_primary_that_comes_late_is_compared_with_those_that_have_left(new_cluster):
    cluster = new_cluster(min_replicas=3, straggler_timeout=5)
    primary, *others = cluster.start_all(drift, 3, drifter=0, at=8, every=100, lingers=0)
    wait(others)
    primary[0].resume()
    assert "the state of r0 differs" in ends([primary.wait()])[0]["error"]
    assert not list((cluster.scratch / "saved").glob("step-*"))
