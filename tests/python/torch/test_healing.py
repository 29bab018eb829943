"""Replicas are killed and join again, and the model never shows it."""

import random
import time

import numpy as np
import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler

from cluster import on_replicas, stop, wait
from lightship import StateError
from lightship.torch import Loader, Replica
from trainer import emit, pause
from training import (
    assert_same_weights,
    loss,
    losses,
    me,
    report_commit,
    rows,
    sgd,
    shard,
    shards,
    small_model,
    until_stopped,
    whole,
)


def by_step(processes, field):
    """What was reported for each step, on which all must agree exactly."""
    seen = {}
    for process in processes:
        for event in process.events("commit"):
            assert seen.setdefault(event["step"], event[field]) == event[field], event["step"]
    return seen


def join(cluster, trainer, index, ranks=1, **keywords):
    replica = cluster.start(trainer, index, ranks, **keywords)
    replica.contributed()
    return replica


def train_with_dropout(steps=None):
    model = shard(small_model(dropout=0.3))
    optimizer = sgd(model, lr=0.02, momentum=0.5)
    scheduler = lr_scheduler.ExponentialLR(optimizer, 0.999)
    with Replica(model, optimizer, state={"lr": scheduler}, global_batches=3, seed=7) as replica:
        loader = Loader(replica, rows(0, count=50), batch_size=4)
        for _ in replica.steps(steps) if steps else until_stopped(replica):
            optimizer.zero_grad()
            for inputs in loader:
                losses(model, inputs).mean().backward()
            if replica.commit():
                replica.clip_grad_norm_(1.0)
                optimizer.step()
                scheduler.step()
                report_commit(replica, weights=shards(model))


@pytest.mark.parametrize(("count", "ranks"), [(3, 1), (2, 2)])
def test_twenty_kills_leave_a_model_with_dropout_as_it_is_without_them(new_cluster, count, ranks):
    chance, cluster = random.Random(1), new_cluster(audit_every=5)
    alive = [join(cluster, train_with_dropout, index, ranks) for index in range(count)]
    everyone = list(alive)
    for _ in range(20):
        time.sleep(chance.uniform(0, 0.03))  # The kill then lands anywhere in a step.
        victim = chance.randrange(count)
        alive[victim].kill(chance.randrange(ranks))
        alive[victim] = join(cluster, train_with_dropout, victim, ranks)
        everyone.append(alive[victim])
    stop(alive)

    steps = alive[0].events()[-1]["step"]
    calm = new_cluster().run(train_with_dropout, 2, ranks, steps=steps)[0]
    for rank in range(ranks):
        ours = by_step([replica[rank] for replica in everyone], "weights")
        theirs = by_step([calm[rank]], "weights")
        assert sorted(ours) == list(range(1, steps + 1))
        np.testing.assert_allclose([ours[s] for s in theirs], list(theirs.values()), atol=1e-10)


@on_replicas(3, ranks=2)
def test_replicas_that_start_from_different_weights_become_equal():
    model = shard(small_model(seed=me()))
    with Replica(model, sgd(model)) as replica:
        for _ in replica.steps(1):
            highest = torch.tensor(shards(model))
            assert replica.allreduce(highest, "max").wait()
            assert torch.equal(highest, torch.tensor(shards(model)))
            assert replica.commit()


def train_with_a_scaler(register_scheduler=True):
    model = shard(small_model(seed=me()).float())
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    scheduler = lr_scheduler.LambdaLR(optimizer, lambda step: 1 / (1 + step))
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**10, growth_interval=7, growth_factor=1.01)
    state = {"scheduler": scheduler} if register_scheduler else {}
    with Replica(model, optimizer, state=state, scaler=scaler) as replica:
        for step in until_stopped(replica):
            optimizer.zero_grad()
            for batch in replica.batches():
                value = losses(model, rows(batch, replica.rank).float()).mean()
                scaler.scale(value * (torch.inf if step == 1 else 1)).backward()
            if replica.commit():
                scaler.step(optimizer)
                scaler.update()
                scheduler.step()
                scale, rate = scaler.get_scale(), scheduler.get_last_lr()
                report_commit(replica, state=[shards(model), rate, scale])


@pytest.mark.core
@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("heal", ["overlapped", "blocking"])
def test_a_fresh_adam_scheduler_and_scaler_equal_their_peers_20_steps_on(new_cluster, ranks, heal):
    cluster = new_cluster(heal=heal, audit_every=1)
    first = cluster.start(train_with_a_scaler, 0, ranks)
    assert first.contributed(step=3)["state"][2] == 2**9
    second = cluster.start(train_with_a_scaler, 1, ranks)
    joined = second[0].wait_for("commit")
    assert joined["contributing"] == (heal == "blocking")
    second.contributed(step=joined["step"] + 20)
    stop([first, second])
    for lane in zip(first, second, strict=True):
        by_step(lane, "state")
    assert "audit" not in first[0].output


def test_the_audit_reports_a_scheduler_that_was_left_out(cluster):
    first = cluster.start(train_with_a_scaler, register_scheduler=False)
    first.contributed(step=3)
    second = cluster.start(train_with_a_scaler, 1, register_scheduler=False)
    last_line = second.wait(1)[0].output.splitlines()[-1]
    assert "audit" in last_line and "optimizer" in last_line
    first.contributed(step=second[0].events("commit")[-1]["step"] + 5)


def train_sharded_and_check():
    model, reference = shard(small_model()), small_model()
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    with Replica(model, optimizer) as replica:
        for _ in until_stopped(replica):
            optimizer.zero_grad()
            reference.load_state_dict({k: whole(v) for k, v in model.state_dict().items()})
            for batch in replica.batches():
                value = loss(model, batch)
                assert value.item() == pytest.approx(loss(reference, batch).item(), rel=1e-12)
                value.backward()
            with torch.no_grad():
                if not replica.contributing:
                    loss(model, 0)  # This leaves the root unsharded across the update.
            if replica.commit():
                optimizer.step()
                with torch.no_grad():
                    report_commit(replica, loss=loss(model, 0).item())


def test_thirty_joins_never_disturb_a_sharded_donor(new_cluster):
    chance, cluster = random.Random(2), new_cluster()
    donor = join(cluster, train_sharded_and_check, 0, 2)
    joiners = []
    for index in range(1, 31):
        joiners.append(join(cluster, train_sharded_and_check, index, 2))
        time.sleep(chance.uniform(0, 0.02))
        joiners[-1].kill()
    stop([donor])
    by_step([rank for replica in (donor, *joiners) for rank in replica], "loss")
    assert "audit" not in donor[0].output


def log_a_constant_loss():
    model = small_model()
    with Replica(model, sgd(model), global_batches=4) as replica:
        for _ in until_stopped(replica):
            for _ in replica.batches():
                replica.record("loss", torch.tensor(2.5, requires_grad=True))
            if replica.commit():
                report_commit(replica, loss=replica.metrics["loss"])


def test_a_constant_loss_is_logged_as_constant_while_the_quorum_changes(cluster):
    replicas = [join(cluster, log_a_constant_loss, index) for index in range(3)]
    replicas.pop().kill()
    three = replicas[0].contributed(replicas=3)["step"]
    replicas[0][0].wait_for("commit", lambda event: event["step"] > three, replicas=2)
    replicas.append(join(cluster, log_a_constant_loss, 2))
    stop(replicas)
    assert {event["loss"] for replica in replicas for event in replica.events()} == {2.5}


class Counter:
    def __init__(self):
        self.counts = {}

    def state_dict(self):
        return self.counts

    def load_state_dict(self, counts):
        self.counts = counts


def train_a_changing_model():
    torch.manual_seed(me())
    model = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Linear(3, 3), nn.Linear(3, 1))
    model[2].weight = model[0].weight
    model.double()[3].requires_grad_(False)
    # NAdam keeps one number as float32, which load_state_dict would make float64.
    optimizer = torch.optim.NAdam([p for p in model.parameters() if p.requires_grad])
    average = torch.optim.swa_utils.AveragedModel(model)
    total, counter, array = torch.zeros(()), Counter(), np.zeros(2)
    state = {"average": average, "total": total, "counter": counter}
    with Replica(model, optimizer, state=state) as replica:
        replica.register_state("array", array)
        for step in until_stopped(replica):
            optimizer.zero_grad()
            if me() == 0:
                assert optimizer.state[model[0].bias] is not None
            for batch in replica.batches():
                loss(model, batch).backward()
            if not replica.commit():
                continue
            optimizer.step()
            average.update_parameters(model)
            total += 1
            array += step
            counter.counts[step % 2] = step
            if step == 1:
                optimizer.add_param_group({"params": model[3].requires_grad_().parameters()})
            assert model[2].weight is model[0].weight
            report_commit(
                replica,
                shared=[shards(model), shards(average), total.item(), counter.counts, array[0]],
                mean=model[1].running_mean.tolist(),
                tracked=model[1].num_batches_tracked.item(),
            )


@pytest.mark.core
def test_a_joiner_gets_buffers_user_state_and_layers_unfrozen_before_it_came(new_cluster):
    cluster = new_cluster(audit_every=1)
    first = cluster.start(train_a_changing_model)
    first.contributed(step=4)
    second = cluster.start(train_a_changing_model, 1)
    second.contributed(step=second.contributed()["step"] + 5)
    stop([first, second])
    by_step([*first, *second], "shared")
    ours, theirs = first.events()[-1], second.events()[-1]
    assert ours["mean"] != theirs["mean"]
    assert theirs["tracked"] == ours["tracked"] - 1  # It computed nothing while it was healed.
    assert "audit" not in first[0].output


def train_other_widths(width):
    model = nn.Linear(3, width)
    try:
        with Replica(model, sgd(model)) as replica:
            for _ in until_stopped(replica):
                if replica.commit():
                    report_commit(replica)
    except StateError as error:
        emit("error", text=str(error))


def test_a_joiner_with_another_model_is_told_and_the_job_goes_on(cluster):
    first = join(cluster, train_other_widths, 0, width=1)
    (second,) = wait([cluster.start(train_other_widths, 1, width=2)])
    text = second.events("error")[0]["text"]
    assert "'weight' is torch.float32 (2, 3) here, but torch.float32 (1, 3)" in text
    assert stop([first])[0].events("error") == []


def count_computed_batches():
    model, reference = small_model(), small_model()
    optimizers = sgd(model), sgd(reference)
    with Replica(model, optimizers[0], global_batches=6, bucket_bytes=8) as replica:
        for step in replica.steps(6):
            model.zero_grad()
            for batch in replica.batches():
                loss(model, batch).backward()
                emit("computed", batch=batch)
            if step == 3 and me() == 2:
                pause()
            if replica.commit():
                optimizers[0].step()
    for step in range(6):
        reference.zero_grad()
        (sum(loss(reference, step * 6 + n) for n in range(6)) / 6).backward()
        optimizers[1].step()
    assert_same_weights(model, reference)


def test_survivors_make_up_lost_batches_and_compute_none_twice(new_cluster):
    cluster = new_cluster(min_replicas=3, max_replicas=3)
    *survivors, victim = cluster.start_all(count_computed_batches, 3)
    victim[0].wait_for("paused")
    victim.kill()
    survivors.append(cluster.start(count_computed_batches, 3))
    computed = [e["batch"] for replica in wait(survivors) for e in replica.events("computed")]
    assert sorted(batch for batch in computed if batch >= 18) == list(range(18, 36))
