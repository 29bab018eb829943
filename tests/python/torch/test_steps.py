"""The step interface, driven from callbacks as an adapter for a framework would drive it."""

import itertools

import pytest
import torch

from cluster import on_replicas, wait
from lightship import Manager, UsageError
from lightship.torch import Checkpoints, Loader, Replica
from trainer import emit, pause
from training import losses, rows, scratch, sgd, shard, shards, small_model


def fit(callbacks, compute):
    """A framework's loop. It knows nothing of Lightship, and goes on after a bad read."""
    while callbacks.on_step_begin():
        try:
            while (batch := callbacks.next_batch()) is not None:
                compute(batch)
        except OSError:
            callbacks.on_exception()
        else:
            callbacks.on_step_end()


class Adapter:
    """Trains through the step interface alone, and keeps a counter of its own in the state."""

    def __init__(self, replica, optimizer, until, report=lambda position: None):
        self.steps = replica.__lightship_steps__()
        self.counters = {"global_step": 0}
        self.steps.state.register("counters", save=self.counters.copy, load=self.counters.update)
        self._optimizer, self._until, self._report = optimizer, until, report

    def on_step_begin(self):
        if not self.steps.begin(self._until):
            return False
        self._attempt = self.steps.position.attempt
        assert self.steps.position.step == self.counters["global_step"]
        self._batches = iter(self.steps.batches())
        self._optimizer.zero_grad()
        return True

    def next_batch(self):
        return next(self._batches, None)

    def on_step_end(self):
        if self.steps.commit():
            self._optimizer.step()
            self.counters["global_step"] += 1
            self._report(self.steps.position)

    def on_exception(self):
        self.steps.abandon(self._attempt)


def train(until, pause_at=None, fail_at=None, saving=False):
    """`pause_at` and `fail_at` count this process's batches. Dropout shows the seeding."""
    model = shard(small_model(dropout=0.3))
    optimizer = sgd(model, momentum=0.5)
    checkpoints = Checkpoints(scratch() / "saved", every=100) if saving else None
    computed = itertools.count()

    def compute(batch):
        losses(model, rows(batch)).mean().backward()
        number = next(computed)
        if number == pause_at:
            pause()
        if number == fail_at:
            raise OSError("a bad read")

    def report(position):
        emit("commit", step=position.step, weights=shards(model))

    with Replica(model, optimizer, global_batches=4, seed=7, checkpoints=checkpoints) as replica:
        adapter = Adapter(replica, optimizer, until, report)
        fit(adapter, compute)
        emit("end", outcome=adapter.steps.position.outcome, **adapter.counters)


def train_in_a_loop(until):
    model = shard(small_model(dropout=0.3))
    optimizer = sgd(model, momentum=0.5)
    with Replica(model, optimizer, global_batches=4, seed=7) as replica:
        for _ in replica.steps(until):
            optimizer.zero_grad()
            for batch in replica.batches():
                losses(model, rows(batch)).mean().backward()
            assert replica.commit()
            optimizer.step()
    emit("end", weights=shards(model))


@pytest.fixture
def assert_as_a_loop_without_faults(new_cluster):
    def check(replicas, until, ranks=1):
        (calm,) = new_cluster().run(train_in_a_loop, 1, ranks, until=until)
        for replica in replicas:
            assert replica.events("end", outcome="finished", global_step=until)
            for ours, theirs in zip(replica, calm, strict=True):
                expected = pytest.approx(theirs.wait_for("end")["weights"], rel=1e-10)
                assert ours.wait_for("commit", step=until)["weights"] == expected

    return check


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_kill_and_a_heal_carry_the_frameworks_counter(
    new_cluster, assert_as_a_loop_without_faults, ranks
):
    cluster = new_cluster(min_replicas=2, audit_every=1)
    survivor = cluster.start(train, 0, ranks, until=8)
    victim = cluster.start(train, 1, ranks, until=8, pause_at=6)
    victim[0].wait_for("paused")
    victim.kill()
    joiner = cluster.start(train, 2, ranks, until=8)
    wait([survivor, joiner])
    assert [event["step"] for event in joiner.events()] == [4, 5, 6, 7, 8]
    assert_as_a_loop_without_faults([survivor, joiner], 8, ranks)


def test_a_step_abandoned_by_one_replica_is_repeated_by_all(
    new_cluster, assert_as_a_loop_without_faults
):
    cluster = new_cluster(min_replicas=2)
    replicas = wait([cluster.start(train, 0, until=4), cluster.start(train, 1, until=4, fail_at=2)])
    assert "left in the middle of the step" in replicas[0][0].output
    assert_as_a_loop_without_faults(replicas, 4)


def test_a_resume_carries_the_frameworks_counter(new_cluster, assert_as_a_loop_without_faults):
    new_cluster().run(train, until=3, saving=True)
    resumed = new_cluster().run(train, 2, until=5, saving=True)
    assert [event["step"] for event in resumed[0].events()] == [4, 5]
    assert_as_a_loop_without_faults(resumed, 5)


@on_replicas(1)
def test_the_position_follows_the_attempts():
    model = small_model()
    with Replica(model, sgd(model), batches_per_replica=2) as replica:
        steps = replica.__lightship_steps__()
        assert not steps.position.in_step and steps.batches() == []
        with pytest.raises(UsageError, match="outside a step"):
            steps.commit()

        assert steps.begin(1)
        now, first = steps.position, steps.position.attempt
        assert (now.step, now.in_step, now.is_primary, now.replica) == (0, True, True, "r0")
        with pytest.raises(UsageError):
            steps.begin(1)
        steps.abandon(first)

        assert steps.begin(1)
        assert steps.position.step == 0 and steps.position.attempt not in (0, first)
        assert steps.batches() == [0, 1]
        steps.abandon(first)  # It is over, so the new attempt is not harmed.
        assert steps.commit()
        assert (now.step, now.in_step) == (1, False)

        assert steps.position.outcome is None
        assert not steps.begin(1) and steps.position.outcome == "finished"


@on_replicas(1)
def test_a_loader_follows_steps_begun_through_the_interface():
    model = small_model()
    with Replica(model, sgd(model), batches_per_replica=2) as replica:
        steps, loader = replica.__lightship_steps__(), Loader(replica, range(100), 1, shuffle=False)
        read = []
        while steps.begin(2):
            read.append(torch.cat(list(loader)).tolist())
            assert steps.commit()
        assert read == [[0, 1], [2, 3]]


@on_replicas(1)
def test_a_plain_manager_has_no_steps_for_a_loader():
    with Manager() as manager, pytest.raises(UsageError, match="must be a Replica"):
        Loader(manager, range(4), 1)
