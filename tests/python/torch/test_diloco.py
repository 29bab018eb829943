"""LocalSGD and DiLoCo."""

import signal

import pytest
import torch
from torch import nn

from cluster import on_replicas, wait
from lightship.torch import DiLoCo, Loader, LocalSGD
from trainer import emit, pause
from training import (
    assert_same_weights,
    loss,
    me,
    report_commit,
    sgd,
    shard,
    small_model,
)

INNER, OUTER, MOMENTUM = 0.1, 0.7, 0.9


def targets(replica, step):
    return [replica + 0.1 * step, 2.0 - replica * step]


def by_hand(replicas_in_window, window):
    """Two numbers, each a fragment, with the loss (w - target)² / 2 and Nesterov outside.

    Returns the global weights after each window.
    """
    shared, velocity, history = [1.0, -1.0], [0.0, 0.0], []
    weights = {replica: list(shared) for replica in replicas_in_window[0]}
    for number, replicas in enumerate(replicas_in_window):
        for replica in replicas:
            mine = weights.setdefault(replica, list(shared))
            for step in range(number * window, (number + 1) * window):
                for i, target in enumerate(targets(replica, step)):
                    mine[i] -= INNER * (mine[i] - target)
        i = number % 2
        progress = sum(shared[i] - weights[replica][i] for replica in replicas) / len(replicas)
        velocity[i] = MOMENTUM * velocity[i] + progress
        shared[i] -= OUTER * (progress + MOMENTUM * velocity[i])
        for replica in replicas:
            weights[replica][i] = shared[i]
        history.append(shared[i])
    return history


def train_two_numbers(windows, pause_after=None, veto_at=None):
    """Windows have 3 inner steps. A "commit" has the fragment that was just synchronised."""
    model = nn.ParameterList([torch.tensor(w, dtype=torch.float64) for w in (1.0, -1.0)])
    inner, outer = sgd(model, INNER), sgd(model, OUTER, momentum=MOMENTUM, nesterov=True)
    scheduler = torch.optim.lr_scheduler.ConstantLR(inner, 1.0)
    with DiLoCo(
        model, inner, outer, sync_every=6, fragments=list(model), state={"lr": scheduler}
    ) as diloco:
        outer.register_step_post_hook(
            lambda *_: report_commit(diloco, weight=model[(diloco.step - 1) % 2].item())
        )
        outer.register_load_state_dict_post_hook(lambda _: emit("healed"))
        for step in diloco.steps(windows * 3):
            assert scheduler.last_epoch == step == diloco.inner_step
            inner.zero_grad()
            sum(
                (w - t) ** 2 / 2 for w, t in zip(model, targets(me(), step), strict=True)
            ).backward()
            inner.step()
            scheduler.step()
            emit("inner", step=step)
            if step == veto_at:
                diloco.report_error("on purpose")
            if step == pause_after:
                pause()
    emit("end", outcome=diloco.outcome)


def weights_of(replica):
    return [event["weight"] for event in replica.events()]


def inner_steps(replica):
    return [event["step"] for event in replica.events("inner")]


def test_the_outer_updates_match_a_calculation_by_hand(cluster):
    for replica in cluster.run(train_two_numbers, 3, windows=6):
        assert weights_of(replica) == pytest.approx(by_hand([[0, 1, 2]] * 6, 3), rel=1e-12)


def test_a_refusal_keeps_the_inner_progress(cluster):
    for replica in cluster.run(train_two_numbers, 2, windows=4, veto_at=4):
        assert "on purpose" in replica[0].output
        assert inner_steps(replica) == list(range(12))
        assert weights_of(replica) == pytest.approx(by_hand([[0, 1]] * 4, 3), rel=1e-12)


def test_a_death_in_the_outer_reduction_redoes_no_inner_step(new_cluster):
    """The survivor then heals the newcomer from the end of a window that the newcomer has to do."""
    cluster = new_cluster(min_replicas=2, audit_every=1)
    survivor = cluster.start(train_two_numbers, 0, windows=5)
    victim = cluster.start(train_two_numbers, 1, windows=5, pause_after=8)
    victim[0].wait_for("paused")
    survivor[0].wait_for("inner", step=8)
    victim.kill()
    newcomer = cluster.start(train_two_numbers, 2, windows=5)
    wait([survivor, newcomer])
    assert inner_steps(survivor) == list(range(15))
    assert inner_steps(newcomer) == list(range(6, 15))
    expected = by_hand([[0, 1]] * 2 + [[0, 2]] * 3, 3)
    assert weights_of(survivor) == pytest.approx(expected, rel=1e-12)
    assert weights_of(newcomer) == weights_of(survivor)[2:]


@pytest.mark.parametrize("offset", range(6))
def test_a_replica_joins_at_any_inner_offset(new_cluster, offset):
    cluster = new_cluster(audit_every=1)
    first = cluster.start(train_two_numbers, 0, windows=10, pause_after=6 + offset)
    first[0].wait_for("paused")
    second = cluster.start(train_two_numbers, 1, windows=10)
    second[0].wait_for_text("waiting for the next commit")
    first[0].resume()
    wait([first, second])
    alone = inner_steps(second)[0] // 3
    assert alone == 3 + offset // 3
    assert inner_steps(second) == list(range(alone * 3, 30))
    assert len(second.events("healed")) == 1 and not first.events("healed")
    expected = by_hand([[0]] * alone + [[0, 1]] * (10 - alone), 3)
    assert weights_of(first) == pytest.approx(expected, rel=1e-12)
    assert weights_of(second) == weights_of(first)[alone:]


def train_long_windows(window, windows=1):
    model = shard(small_model())
    optimizer = sgd(model, 0.01)
    with LocalSGD(model, optimizer, sync_every=window) as local:
        for step in local.steps(window * windows):
            optimizer.zero_grad()
            loss(model, step, me()).backward()
            optimizer.step()
            emit("inner", step=step)
            if step == 2 and local.rank == 0:
                pause()
    emit("end", outcome=local.outcome, step=local.step)


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_drain_does_not_wait_for_the_end_of_the_window(new_cluster, ranks):
    cluster = new_cluster(min_replicas=2)
    stayer, leaver = cluster.start_all(train_long_windows, 2, ranks, window=8)
    leaver[0].wait_for("paused")
    leaver[0].signal(signal.SIGTERM)
    leaver[0].resume()
    for rank in wait([leaver])[0]:  # The other replica is still held up in the window.
        assert rank.events("end", outcome="drained") and inner_steps(rank) == [0, 1, 2]
    newcomer = cluster.start(train_long_windows, 2, ranks, window=8)
    for replica in (stayer, newcomer):
        replica[0].resume()
    wait([stayer, newcomer])
    assert inner_steps(stayer) == list(range(8)) and stayer.events("end", outcome="finished")


@pytest.mark.parametrize(("windows", "committed"), [(2, 1), (1, 0)])
def test_a_lone_replica_that_drains_commits_unless_that_ends_the_job(cluster, windows, committed):
    replica = cluster.start(train_long_windows, window=1000, windows=windows)
    replica[0].wait_for("paused")
    replica[0].signal(signal.SIGTERM)
    replica[0].resume()
    assert wait([replica])[0].events("end", outcome="drained", step=committed)
    assert inner_steps(replica) == [0, 1, 2]


@pytest.mark.parametrize("ranks", [1, 2])
def test_local_sgd_takes_the_mean_of_the_weights(cluster, ranks):
    cluster.run(average_weights, 2, ranks)


def average_weights():
    model, references = shard(small_model()), [small_model(), small_model()]
    for each in (model, *references):
        each[0].bias.requires_grad_(False)
    optimizer, *optimizers = (sgd(each, momentum=0.5) for each in (model, *references))
    with LocalSGD(model, optimizer, sync_every=3) as local:
        for step in local.steps(8):  # It rounds up to 9.
            optimizer.zero_grad()
            loss(model, step, me()).backward()
            optimizer.step()
    for step in range(9):
        for index, reference in enumerate(references):
            optimizers[index].zero_grad()
            loss(reference, step, index).backward()
            optimizers[index].step()
        if step % 3 == 2:
            for a, b in zip(*(each.parameters() for each in references), strict=True):
                a.data = b.data.add_(a.data).div_(2).clone()
    assert_same_weights(model, references[0])


def read_windows():
    model = small_model()
    with DiLoCo(model, sgd(model), sgd(model), sync_every=6, fragments=3) as diloco:
        loader = Loader(diloco, range(1000), 2, shuffle=False, num_workers=1)
        for _ in diloco.steps(12):
            for samples in loader:
                emit("read", samples=samples.tolist())


def test_every_inner_step_of_every_replica_reads_other_samples(cluster):
    events = [event for replica in cluster.run(read_windows, 2) for event in replica.events("read")]
    assert sorted(sample for event in events for sample in event["samples"]) == list(range(48))


@on_replicas(1)
def test_weights_loaded_before_the_first_step_are_the_global_ones():
    model, loaded = small_model(0), small_model(1)
    with DiLoCo(model, sgd(model), sgd(model), sync_every=1) as diloco:
        model.load_state_dict(loaded.state_dict())
        assert list(diloco.steps(2)) == [0, 1]
    assert_same_weights(model, loaded)


@on_replicas(1)
def test_a_loop_that_is_left_goes_on_where_it_was():
    model = small_model()
    with LocalSGD(model, sgd(model), sync_every=4) as local:
        for step in local.steps(8):
            if step == 6:
                break
        assert list(local.steps(8)) == [6, 7] and local.step == 2
