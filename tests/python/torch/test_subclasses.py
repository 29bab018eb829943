"""Subclasses of the public classes: the package calls their overrides and spares their fields."""

import weakref
from collections import Counter

from cluster import on_replicas
from lightship import Manager
from lightship.torch import Checkpoints, Loader, LocalSGD, ManagedProcessGroup, Replica
from training import scratch, sgd, small_model


class Counting:
    """A mixin that counts calls. It is not hashable, and has fields with likely names."""

    __hash__ = None

    def __init__(self, *arguments, **options):
        self.calls = Counter()
        super().__init__(*arguments, **options)
        self._steps = self._state = self._position = self._averaging = None

    def start_step(self, until=None):
        self.calls["start_step"] += 1
        return super().start_step(until)

    def should_commit(self):
        self.calls["should_commit"] += 1
        return super().should_commit()

    def report_error(self, reason):
        self.calls["report_error"] += 1
        super().report_error(reason)


class CountingManager(Counting, Manager):
    pass


class CountingReplica(Counting, Replica):
    pass


class CountingLocalSGD(Counting, LocalSGD):
    pass


class ReplicaOverCountingManager(Replica, CountingManager):
    pass


@on_replicas(1)
def test_overrides_see_every_start_and_an_abandoned_step():
    model = small_model()
    for number, make in enumerate(
        [
            CountingManager,
            lambda **job: CountingReplica(model, sgd(model), **job),
            lambda **job: CountingLocalSGD(model, sgd(model), sync_every=1, **job),
            lambda **job: ReplicaOverCountingManager(model, sgd(model), **job),
        ]
    ):
        with make(run_id=number) as manager:
            for _ in manager.steps():
                assert ManagedProcessGroup(manager).barrier().wait()
                break
            assert manager.start_step()
            assert manager.calls == {"start_step": 2, "report_error": 1, "should_commit": 1}


@on_replicas(1)
def test_a_proxy_stands_for_a_replica():
    model = small_model()
    with Replica(model, sgd(model)) as replica:
        proxy = weakref.proxy(replica)
        loader = Loader(proxy, range(4), 1, shuffle=False)
        assert proxy.start_step()
        assert [int(batch) for batch in loader] == [0]
        assert ManagedProcessGroup(proxy).barrier().wait()
        assert proxy.commit()


class ReplicaWithItsOwnEpochs(Replica):
    @property
    def epoch(self):
        return self.step // self.steps_per_pass

    @property
    def process_group(self):
        return self.replica_group


@on_replicas(2)
def test_an_overridden_property_is_read_where_it_is_needed_and_nowhere_else():
    model = small_model()
    with ReplicaWithItsOwnEpochs(model, sgd(model)) as replica:
        loader = Loader(replica, range(4), 1)
        for _ in replica.steps(1):
            assert len(list(loader)) == 1
            assert (replica.num_participants, ManagedProcessGroup(replica).size()) == (2, 1)
            assert replica.commit()


class ReplicaWithNote(Replica):
    note = None

    def state_dict(self):
        return {**super().state_dict(), "note": self.note}

    def load_state_dict(self, state):
        super().load_state_dict(state)
        self.note = state["note"]


@on_replicas(1)
def test_checkpoints_keep_what_an_override_adds_to_the_progress():
    model, saving = small_model(), Checkpoints(scratch() / "saved", every=1)
    seen = []
    for until in (1, 2):
        with ReplicaWithNote(model, sgd(model), checkpoints=saving, run_id=until) as replica:
            loader = Loader(replica, range(4), 1, shuffle=False)
            for _ in replica.steps(until):
                seen.append((replica.note, [int(batch) for batch in loader]))
                assert replica.commit()
                replica.note = "kept"
    assert seen == [(None, [0]), ("kept", [1])]
