"""The position in the data is state: it goes on with another batch size, or is refused."""

import random
from collections import Counter

import pytest

from cluster import on_replicas, stop
from lightship import JobError, LightshipError, StateError
from lightship.torch import Checkpoints, Loader, LocalSGD, Replica
from lightship.torch._data_order import Cursor, Order
from trainer import emit
from training import me, report_commit, scratch, sgd, small_model, until_stopped, warnings_of

pytestmark = pytest.mark.core


@pytest.mark.parametrize("seed", range(50))
def test_resizing_a_cursor_uses_every_place_once_whatever_was_left_out(seed):
    chance = random.Random(seed)
    cursor = Cursor(Order(10, None), chance.randint(1, 9))
    used, returned, next_index = [], [], 0
    for _ in range(6):
        offered = [*returned, *range(next_index, next_index := next_index + chance.randrange(5))]
        returned = [index for index in offered if chance.random() < 0.5]
        for index in set(offered) - set(returned):
            used += cursor.places(index, range(cursor.size))
        cursor = cursor.resized(chance.randint(1, 9), returned, next_index)
    for index in [*returned, *range(next_index, next_index + 300)]:
        used += cursor.places(index, range(1)) + cursor.places(index, range(1, cursor.size))
    assert sorted(used) == list(range(len(used)))


def read(until, run, size=4, length=500, seed=1, windows=None, **options):
    """Resumes, and returns the samples up to step `until`."""
    model = small_model()
    checkpoints = Checkpoints(scratch() / "saved", every=100)
    settings = {"seed": seed, "checkpoints": checkpoints, "run_id": run}
    if windows:
        replica = LocalSGD(model, sgd(model), sync_every=windows, **settings)
    else:
        replica = Replica(model, sgd(model), batches_per_replica=2, **settings)
    with replica:
        loader, seen = Loader(replica, range(length), size, **options), []
        for _ in replica.steps(until):
            seen += [sample for batch in loader for sample in batch.tolist()]
            assert windows or replica.commit()
    return seen


@pytest.mark.parametrize("windows", [None, 2])
@on_replicas(1)
def test_another_batch_size_goes_on_from_the_same_sample(windows):
    seen = []
    for run, size in enumerate([4, 3, 7, 7, 1], 1):
        seen += read(4 * run, str(run), size, windows=windows, num_workers=run % 2)
    (scratch() / "saved").rename(scratch() / "aside")
    assert seen == read(len(seen), "whole", 1, windows=windows)[: len(seen)]


@on_replicas(1)
def test_a_resume_with_another_order_is_refused_unless_it_is_meant():
    read(2, "first")
    for run, (change, now) in enumerate(
        [
            ({"length": 501}, "length 501"),
            ({"seed": 2}, "the seed 2"),
            ({"shuffle": False}, "in order"),
        ]
    ):
        with pytest.raises(StateError, match=rf"{now}.*length 500, shuffled with the seed 1.*new_"):
            read(4, str(run), **change)
    assert len(read(4, "meant", length=9, new_order=True)) == 16
    assert len(read(6, "after", length=9)) == 16


def train_in_phases(until):
    model = small_model()
    checkpoints = Checkpoints(scratch() / "saved", every=100)
    with Replica(model, sgd(model), checkpoints=checkpoints, run_id=str(until)) as replica:
        labelled, unlabelled = (Loader(replica, range(90), n, shuffle=False) for n in (1, 2))
        for step in replica.steps(min(until, 2)):
            assert [b.tolist() for b in (*labelled, *unlabelled)] == [
                [step],
                [2 * step, 2 * step + 1],
            ]
            assert replica.commit()
        for end, size in ((4, 3), (6, 5)):
            loader = Loader(replica, range(80), size, shuffle=False)
            for _ in replica.steps(min(until, end)):
                emit("read", samples=next(iter(loader)).tolist())
                assert replica.commit()


def test_phases_with_other_data_and_batch_sizes_resume_anywhere(new_cluster):
    runs = [new_cluster().run(train_in_phases, until=until)[0] for until in range(1, 7)]
    samples = [sample for run in runs for e in run.events("read") for sample in e["samples"]]
    assert samples == list(range(6, 22))
    assert not any(map(warnings_of, runs))


def read_with_others(size=4, length=500, local=False):
    model = small_model()
    replica = LocalSGD(model, sgd(model), sync_every=2) if local else Replica(model, sgd(model))
    try:
        with replica:
            loader = Loader(replica, range(length), size)
            for _ in replica.steps(100) if local else until_stopped(replica):
                samples = [sample for batch in loader for sample in batch.tolist()]
                if not local and replica.commit():
                    report_commit(replica, samples=samples)
    except LightshipError as error:
        emit("refused", kind=type(error).__name__, text=str(error), step=replica.step)


@pytest.mark.parametrize(
    ("change", "named"), [({"size": 5}, "5 at a time"), ({"length": 7}, "length 7")]
)
def test_a_joiner_that_reads_otherwise_is_sent_away_before_it_counts(cluster, change, named):
    first = cluster.start(read_with_others, 0, length=10**6)
    first.contributed()
    joiner = cluster.start(read_with_others, 1, **{"length": 10**6, **change}).wait()
    assert named in joiner.events("refused")[0]["text"] and not joiner.events()
    first.contributed(step=first.events()[-1]["step"] + 1)
    stop([first])
    counts = Counter(sample for event in first.events() for sample in event["samples"])
    assert set(counts.values()) == {1} and not first.events("refused")


def read_unlike(local):
    read_with_others(size=4 + me(), local=local)


@pytest.mark.parametrize("local", [False, True])
def test_replicas_that_start_with_other_batch_sizes_commit_nothing(cluster, local):
    for replica in cluster.run(read_unlike, 2, local=local):
        (refused,) = replica.events("refused")
        assert (refused["kind"], refused["step"]) == (JobError.__name__, 0)
        assert "at a time from a dataset of length 500" in refused["text"]


@on_replicas(1)
def test_a_checkpoint_of_the_programs_own_holds_the_position_too():
    model, progress, seen = small_model(), None, []
    for until, size in ((2, 3), (4, 2)):
        with Replica(model, sgd(model), run_id=str(until)) as replica:
            loader = Loader(replica, range(99), size, shuffle=False)
            if progress:
                replica.load_state_dict(progress)
            for _ in replica.steps(until):
                seen += next(iter(loader)).tolist()
                assert replica.commit()
            progress = replica.state_dict()
    assert seen == list(range(10))


def read_two_at_once():
    model = small_model()
    with Replica(model, sgd(model)) as replica:
        others = Loader(replica, range(7), 1)
        for step in until_stopped(replica):
            # The size changes in every step, and so in the one in which a joiner has no batch.
            loader = Loader(replica, range(10**6), 1 + step % 3, shuffle=False)
            pairs = zip(loader, others, strict=False) if len(loader) else ()
            samples = [sample for batch, _ in pairs for sample in batch.tolist()]
            assert replica.commit()
            report_commit(replica, samples=samples)


def test_a_joiner_keeps_its_place_through_a_step_without_batches(cluster):
    first = cluster.start(read_two_at_once, 0)
    first.contributed()
    joiner = cluster.start(read_two_at_once, 1)
    joiner.contributed(step=joiner.contributed()["step"] + 3)
    events = [event for replica in stop([first, joiner]) for event in replica.events()]
    samples = sorted(sample for event in events for sample in event["samples"])
    assert samples == list(range(len(samples)))
