"""evaluate() counts each sample once, and gives all replicas the same totals through any death."""

import math
import random
import signal
import sys
import time

import pytest
import torch
from torch import nn

from cluster import on_replicas, stop, wait
from harness import wait_until
from lightship import ProcessGroup, UsageError
from lightship.torch import LocalSGD, Replica, Stream
from streams import FULL_LENGTH
from trainer import emit
from training import (
    die,
    loss,
    losses,
    me,
    report_commit,
    rows,
    scratch,
    sgd,
    shard,
    small_model,
    until_stopped,
)

INPUTS = rows("validation", count=29)
SAMPLES = list(enumerate(INPUTS))
SHARDS = [range(3), range(3, 3), range(3, 24), range(24, 29)]


def measure(model, batch):
    inputs, numbers = batch.pop(), batch.pop()  # Functions may take their batches apart.
    return {
        "loss": losses(model, inputs).sum(),
        "samples": len(numbers),
        "seen": torch.bincount(numbers, minlength=len(SAMPLES)),
    }


def assert_exact(totals, model):
    assert totals["seen"].tolist() == [1] * 29 and totals["samples"] == 29
    assert type(totals["samples"]) is int
    with torch.no_grad():
        assert totals["loss"] == pytest.approx(losses(model.eval(), INPUTS).sum().item(), rel=1e-12)


def evaluate_each_way():
    model, reference = shard(small_model(dropout=0.5)), small_model()
    stream = Stream(SHARDS, lambda numbers: (SAMPLES[n] for n in numbers))
    with Replica(model, sgd(model)) as replica:

        def check(dataset, **options):
            seen = []
            totals = replica.evaluate(
                dataset, lambda batch: seen.append(1) or measure(model, batch), 4, **options
            )
            assert_exact(totals, reference)
            assert all(module.training for module in model.modules())
            return len(seen)

        assert check(SAMPLES) == 8  # Before the first step, each replica is on its own.
        for _ in replica.steps(2):
            assert replica.commit()
            state = torch.get_rng_state()
            assert check(SAMPLES) <= 4 and check(SAMPLES, num_workers=2) <= 4
            check(stream)
            assert torch.equal(state, torch.get_rng_state())
        assert check(SAMPLES) <= 4
        check(stream, num_workers=1)


@pytest.mark.parametrize(
    ("replicas", "ranks"), [pytest.param(3, 1, marks=pytest.mark.core), (2, 2)]
)
def test_each_sample_counts_once_and_the_work_is_shared(cluster, replicas, ranks):
    for replica in cluster.run(evaluate_each_way, replicas, ranks):
        assert "WARNING" not in replica[0].output


def die_at_line(count):
    """Dies when the evaluation has come to that many of its own lines."""
    left = [count]

    def trace(frame, event, _):
        if not frame.f_code.co_filename.endswith(("_evaluation.py", "_buffers.py")):
            return None
        left[0] -= event == "line"
        if left[0] == 0:
            die()
        return trace

    sys.settrace(trace)
    return left


def train_with_a_plateau(victims, line):
    model = shard(small_model())
    optimizer = sgd(model)
    plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0, threshold=0.5)
    with Replica(model, optimizer, state={"plateau": plateau}, audit_every=1) as replica:
        for step in replica.steps(4):
            optimizer.zero_grad()
            loss(model, step).backward()
            if replica.commit():
                optimizer.step()
                place = replica.process_group.rank
                doomed = step == 1 and replica.rank == 0 and place in victims
                left, batches = die_at_line(line) if doomed else [line], []
                totals = replica.evaluate(
                    SAMPLES, lambda batch, b=batches: b.append(1) or measure(model, batch), 4
                )
                sys.settrace(None)
                plateau.step(totals["loss"] / totals["samples"])
                assert totals["seen"].tolist() == [1] * 29 and len(batches) <= 8
                emit("totals", loss=totals["loss"].hex())
                emit("lines", step=step, place=place, count=line - left[0])


@pytest.mark.timeout(1200)
@pytest.mark.parametrize("ranks", [1, 2])
def test_a_death_at_any_point_leaves_the_totals_exact(new_cluster, ranks):
    def run(**keywords):
        cluster = new_cluster(min_replicas=3)
        return cluster, cluster.start_all(train_with_a_plateau, 3, ranks, **keywords)

    def totals(replica):
        return [rank.events("totals") for rank in replica]

    whole = wait(run(victims=[0, 1, 2], line=-1)[1])
    lines = {e["place"]: e["count"] for replica in whole for e in replica.events("lines", step=1)}
    points = 40 if FULL_LENGTH else 4 - ranks
    for turn in range(points):
        # The replicas talk to one another near both ends, where the points are closer together.
        place, share = turn % 3, (1 + math.cos(math.pi * (turn + 0.5) / points)) / 2
        cluster, replicas = run(victims=[place], line=math.ceil(share * lines[place]))
        (dead,) = wait_until(lambda all=replicas: [each for each in all if each[0]._ending()])
        dead[0].wait(-signal.SIGKILL)
        dead.kill()
        replicas.remove(dead)
        joiner = cluster.start(train_with_a_plateau, 3, ranks, victims=[], line=0)
        for survivor in wait([*replicas, joiner])[:2]:
            assert totals(survivor) == totals(whole[0])


def evaluate_with_own_statistics(victim):
    torch.manual_seed(0)
    model = nn.Sequential(nn.BatchNorm1d(3), nn.Linear(3, 1)).double()
    with Replica(model, sgd(model)) as replica:

        def noisy(batch):
            if me() == victim:
                die()
            return {**measure(model, batch), "noise": torch.rand(())}

        assert replica.start_step()
        loss(model, me()).backward()
        assert replica.commit()
        own = model[0].running_mean.clone()
        totals = replica.evaluate(SAMPLES, noisy, 4)
        assert torch.equal(model[0].running_mean, own)
        emit("totals", loss=totals["loss"], noise=totals["noise"], own=own.tolist())


def test_survivors_agree_despite_their_own_buffers_and_randomness(new_cluster):
    replicas = new_cluster(min_replicas=3).start_all(evaluate_with_own_statistics, 3, victim=2)
    a, b = (replica.events("totals")[0] for replica in wait(replicas[:2]))
    assert a.pop("own") != b.pop("own") and a == b


def evaluate_differently(victim):
    model = small_model()
    random.seed(me())
    with Replica(model, sgd(model)) as replica:
        assert replica.start_step() and replica.commit()
        if me() == victim:
            die()
        for _ in range(2):
            totals = replica.evaluate(range(4), lambda batch: {"own": random.random()}, 2)
            emit("totals", **totals)
        # The first to close would end the job, and the other would have no lighthouse to ask.
        (scratch() / f"done-{me()}").touch()
        wait_until((scratch() / f"done-{1 - me()}").exists)


def test_survivors_agree_although_their_numbers_differ(new_cluster):
    replicas = new_cluster(min_replicas=3).start_all(evaluate_differently, 3, victim=2)
    a, b = (replica.events("totals") for replica in wait(replicas[:2]))
    assert a == b and a[0] != a[1]


def evaluate_at_each_step():
    torch.manual_seed(me())
    model = nn.Sequential(nn.Linear(3, 100_000), nn.Linear(100_000, 1)).double()
    optimizer = sgd(model, lr=1e-6)
    with Replica(model, optimizer) as replica:
        for step in until_stopped(replica):
            optimizer.zero_grad()
            loss(model, step).backward()
            if replica.commit():
                optimizer.step()
                totals = replica.evaluate(SAMPLES[:3], lambda batch: measure(model, batch), 1)
                report_commit(replica, loss=totals["loss"], samples=totals["samples"])


@pytest.mark.parametrize("heal", ["overlapped", "rolling"])
def test_a_joiner_gets_the_totals_while_it_is_healed(new_cluster, heal):
    cluster = new_cluster(heal=heal)
    first = cluster.start(evaluate_at_each_step)
    first.contributed()
    joiner = cluster.start(evaluate_at_each_step, 1)
    joiner.contributed()
    stop([first, joiner])
    assert joiner.events(contributing=False)
    for event in joiner.events():
        assert first.events(step=event["step"], loss=event["loss"], samples=3)


def evaluate_slowly():
    model = small_model()
    with Replica(model, sgd(model)) as replica:
        for _ in replica.steps(2):
            assert replica.commit() and replica.num_participants == 2
            if replica.step == 1:
                replica.evaluate(range(2), lambda _: time.sleep(2.5 * me()), 1)


def test_a_slow_replica_is_no_straggler(new_cluster):
    for replica in new_cluster(straggler_timeout=1.5).run(evaluate_slowly, 2):
        assert "WARNING" not in replica[0].output


def evaluate_alone():
    model = small_model()
    with Replica(model, sgd(model)) as replica:
        for _ in replica.steps(2):
            if replica.commit() and me() == 0 and replica.step == 1:
                assert_exact(replica.evaluate(SAMPLES, lambda b: measure(model, b), 4), model)
        if replica.is_primary:
            assert_exact(replica.evaluate(SAMPLES, lambda b: measure(model, b), 4), model)


def test_a_replica_whose_peers_do_not_evaluate_does_it_all(cluster):
    assert "has not called evaluate()" in cluster.run(evaluate_alone, 2)[0][0].output


@on_replicas(2)
def test_local_sgd_evaluates_the_global_weights_between_loops():
    model = small_model()
    optimizer = sgd(model)
    with LocalSGD(model, optimizer, sync_every=2) as local_sgd:
        for until in (2, 4):
            for _ in local_sgd.steps(until):
                optimizer.zero_grad()
                loss(model, me()).backward()
                optimizer.step()
            assert_exact(local_sgd.evaluate(SAMPLES, lambda b: measure(model, b), 4), model)


@on_replicas(2)
def test_evaluations_that_cannot_work():
    model = small_model()
    with Replica(model, sgd(model)) as replica:
        for result, error in [
            (lambda batch: batch.sum(), "returned a Tensor; return a dict"),
            (lambda batch: {"name": "text"}, "a str as 'name'"),
            (lambda batch: {"each": batch}, "sum it over the batch"),
        ]:
            with pytest.raises(UsageError, match=error):
                replica.evaluate(range(5), result, 2)
        assert replica.start_step()
        with pytest.raises(UsageError, match="inside a step"):
            replica.evaluate(range(5), dict, 2)
        assert replica.commit()
        with pytest.raises(UsageError, match="the same arguments on all"):
            replica.evaluate(range(5 + me()), lambda _: {}, 2)


@on_replicas(2)
def test_no_replica_can_leave_before_the_slowest_has_heard_all_the_sums():
    """Closing without finishing counts as a failure, and the other would evaluate it all again."""
    model = small_model()
    heard, allgather = scratch() / "heard", ProcessGroup.allgather

    def allgather_slowly(*arguments):
        work = allgather(*arguments)
        time.sleep(0.3)
        heard.touch()
        return work

    with Replica(model, sgd(model)) as replica:
        assert replica.start_step() and replica.commit()
        if me() == 1:
            ProcessGroup.allgather = allgather_slowly
        assert replica.evaluate(range(5), lambda batch: {"n": len(batch)}, 2) == {"n": 5}
        assert heard.exists()
