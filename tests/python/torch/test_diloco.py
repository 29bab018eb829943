"""LocalSGD and DiLoCo."""

import math
import signal

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn

from cluster import on_replicas, wait
from lightship import UsageError
from lightship.torch import Checkpoints, DiLoCo, Loader, LocalSGD
from trainer import emit, pause
from training import (
    assert_same_weights,
    loss,
    me,
    report_commit,
    scratch,
    sgd,
    shard,
    shards,
    small_model,
)

INNER, OUTER, MOMENTUM = 0.1, 0.7, 0.9


def targets(replica, step):
    return [replica + 0.1 * step, 2.0 - replica * step]


def by_hand(replicas_in_window, window):
    """Two numbers, each a fragment, with the loss (w - target)² / 2 and Nesterov outside.

    Returns the global weights after each window. A replica counts once it has done a whole round,
    and NaN stands for a window in which none does.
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
        before = replicas_in_window[max(0, number - 1)]
        counted = [replica for replica in replicas if replica in before]
        if not counted:
            history.append(math.nan)
            continue
        progress = sum(shared[i] - weights[replica][i] for replica in counted) / len(counted)
        velocity[i] = MOMENTUM * velocity[i] + progress
        shared[i] -= OUTER * (progress + MOMENTUM * velocity[i])
        for replica in replicas:
            weights[replica][i] = shared[i]
        history.append(shared[i])
    return history


def train_two_numbers(windows, pause_after=(), veto_at=None, heal=None):
    """Windows have 3 inner steps. A "commit" has the fragment that was just synchronised."""
    model = nn.ParameterList([torch.tensor(w, dtype=torch.float64) for w in (1.0, -1.0)])
    inner, outer = sgd(model, INNER), sgd(model, OUTER, momentum=MOMENTUM, nesterov=True)
    scheduler = torch.optim.lr_scheduler.ConstantLR(inner, 1.0)
    with DiLoCo(
        model, inner, outer, sync_every=6, fragments=list(model), state={"lr": scheduler}, heal=heal
    ) as diloco:

        def report(*_):
            weight = model[(diloco.step - 1) % 2]
            report_commit(diloco, weight=math.nan if weight.grad is None else weight.item())

        outer.register_step_post_hook(report)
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
            if step in pause_after:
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
    victim = cluster.start(train_two_numbers, 1, windows=5, pause_after=[8])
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
    first = cluster.start(train_two_numbers, 0, windows=10, pause_after=[6 + offset])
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


@pytest.mark.parametrize("offset", [1, 5])
def test_a_rolling_joiner_follows_whole_windows_and_then_counts_like_any_other(new_cluster, offset):
    cluster = new_cluster(audit_every=1)
    first = cluster.start(train_two_numbers, 0, windows=12, pause_after=[6 + offset])
    first[0].wait_for("paused")
    second = cluster.start(train_two_numbers, 1, windows=12, heal="rolling")
    second[0].wait_for_text("waiting for the next commit")
    first[0].resume()
    wait([first, second])
    alone = inner_steps(second)[0] // 3
    assert len(second.events(contributing=False)) == alone - 3 - offset // 3 > 0
    assert inner_steps(second) == list(range(alone * 3, 36))
    expected = by_hand([[0]] * alone + [[0, 1]] * (12 - alone), 3)
    assert weights_of(first) == pytest.approx(expected, rel=1e-12)
    assert weights_of(second)[alone - 12 :] == weights_of(first)[alone:]


@pytest.mark.parametrize("left", [[1], [1, 2]])
def test_joiners_that_outlive_their_donor_neither_lose_nor_inflate_their_progress(
    new_cluster, left
):
    cluster = new_cluster(audit_every=1)
    first = cluster.start(train_two_numbers, 0, windows=8, pause_after=[5, 6])
    first[0].wait_for("paused")
    joiners = [cluster.start(train_two_numbers, index, windows=8) for index in left]
    for joiner in joiners:
        joiner[0].wait_for_text("waiting for the next commit")
    first[0].resume()
    for joiner in joiners:
        joiner[0].wait_for("inner", step=8)
    first.kill()
    wait(joiners)
    # They keep their half of a round for the fragment's next turn.
    expected = by_hand([[0]] * 2 + [left] * 6, 3)[2:]
    for joiner in joiners:
        assert weights_of(joiner) == pytest.approx(expected, rel=1e-12, nan_ok=True)


def descend(pause_after=None):
    """Every gradient is 1, so every replica makes the same progress in the same time."""
    model = nn.Sequential(*(nn.Linear(1, 2, bias=False) for _ in range(3)))
    nn.utils.vector_to_parameters(torch.zeros(6), model.parameters())
    model = shard(model)
    inner, outer = sgd(model, 1), sgd(model, 0.5)
    with DiLoCo(model, inner, outer, sync_every=6, fragments=list(model)) as diloco:
        for step in diloco.steps(18):
            emit("inner", step=step, weights=shards(model))
            for parameter in model.parameters():
                parameter.grad = torch.ones_like(parameter)
            inner.step()
            if step == pause_after and diloco.rank == 0:
                pause()
    emit("end", weights=shards(model))


@pytest.mark.core
@pytest.mark.parametrize("ranks", [1, 2])
def test_a_joiner_dilutes_nothing(new_cluster, ranks):
    (alone,) = new_cluster().run(descend, 1, ranks)
    cluster = new_cluster(audit_every=1)
    first = cluster.start(descend, 0, ranks, pause_after=7)
    first[0].wait_for("paused")
    second = cluster.start(descend, 1, ranks)
    for rank in second:
        rank.wait_for_text("waiting for the next commit")
    first[0].resume()
    wait([first, second])
    assert inner_steps(second)[0] == 8
    assert first.events("inner") == alone.events("inner")
    # The first round of each fragment has 2, 4 or 6 inner steps, and its two others have 6.
    assert sorted(set(alone.events("end")[0]["weights"])) == [-9, -8, -7]
    assert first.events("end") == second.events("end") == alone.events("end")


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


@pytest.mark.parametrize("windows", [1, 2])
def test_a_lone_replica_that_drains_commits_no_part_of_a_window(cluster, windows):
    replica = cluster.start(train_long_windows, window=1000, windows=windows)
    replica[0].wait_for("paused")
    replica[0].signal(signal.SIGTERM)
    replica[0].resume()
    assert wait([replica])[0].events("end", outcome="drained", step=0)
    assert inner_steps(replica) == [0, 1, 2]


@pytest.mark.core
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


@pytest.mark.parametrize("ranks", [1, 2])
def test_the_mean_does_not_depend_on_the_number_of_batches(cluster, ranks):
    cluster.run(average_progress_of_three_batches, 2, ranks)


def average_progress_of_three_batches():
    model, reference = shard(small_model()), small_model()
    optimizer = sgd(model)
    with LocalSGD(model, optimizer, sync_every=1, batches_per_replica=3) as local:
        for _ in local.steps(1):
            for index in local.batches():
                loss(model, index).backward()
            optimizer.step()
    (sum(loss(reference, index) for index in range(6)) / 2).backward()
    sgd(reference).step()
    assert_same_weights(model, reference)


def train_to_an_end(how):
    model = small_model()
    inner, outer = sgd(model), sgd(model, 0.7, momentum=0.9)
    saving = Checkpoints(scratch() / "saved", every=100)
    with DiLoCo(model, inner, outer, sync_every=6, fragments=3, checkpoints=saving) as diloco:
        for step in diloco.steps(8 if how == "until" else None):
            if step == 9 and (how == "finish" or me() == 0):
                break
            inner.zero_grad()
            loss(model, step, me()).backward()
            inner.step()
        if diloco.outcome is None:
            diloco.finish()
        emit("end", outcome=diloco.outcome, weights=shards(model))


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("how", ["until", "finish", "a peer's finish"])
def test_every_replica_ends_with_the_weights_of_the_checkpoint(cluster, how):
    replicas = cluster.run(train_to_an_end, 2, how=how)
    model = small_model()
    with torch.no_grad():
        path = cluster.scratch / "saved/step-00000004"
        dcp.load({"model": dict(model.named_parameters())}, checkpoint_id=path, no_dist=True)
    for replica in replicas:
        assert replica.events("end", outcome="finished", weights=shards(model))


@on_replicas(1)
def test_a_weight_that_is_changed_between_two_loops_stays_so():
    model = small_model()
    inner = sgd(model)
    with DiLoCo(model, inner, sgd(model), sync_every=4, fragments=4) as diloco:
        for step in diloco.steps(2):
            loss(model, step).backward()
            inner.step()
        for parameter in model.parameters():
            nn.init.ones_(parameter)
        assert next(diloco.steps(4)) == 2
        assert set(shards(model)) == {1}


def train_with_a_layer_frozen_on_one_replica():
    model = small_model()
    model[0].requires_grad_(me() == 0)
    start = model[0].weight.detach().clone()
    optimizer = sgd(model, 1)
    with LocalSGD(model, optimizer, sync_every=1, audit_every=1) as local:
        for step in local.steps(4):
            model[0].requires_grad_(me() == 0 and step != 1)  # The first heal made them alike.
            for parameter in model[0].parameters():
                parameter.grad = torch.ones_like(parameter) if parameter.requires_grad else None
            optimizer.step()
    torch.testing.assert_close(model[0].weight.detach(), start - 3 / 2)


def test_a_frozen_weight_gets_the_mean_with_replicas_that_train_it(cluster):
    cluster.run(train_with_a_layer_frozen_on_one_replica, 2)


@pytest.mark.parametrize(
    ("change", "message"), [("add", "would never be synchronised"), ("replace", "not in the model")]
)
@on_replicas(1)
def test_a_parameter_that_comes_in_the_middle_of_a_run_is_refused(change, message):
    model = small_model()
    with (
        LocalSGD(model, sgd(model), sync_every=2) as local,
        pytest.raises(UsageError, match=message),
    ):
        for _ in local.steps(2):
            if change == "add":
                model.append(nn.Linear(1, 1))
            else:
                model[0] = nn.Linear(3, 5).double()
