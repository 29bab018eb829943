"""A Loader over a stream gives each sample to one committed step of its pass, whatever fails."""

import gc
import multiprocessing
import os
from collections import Counter

import pytest
import torch
from torch.utils.data import get_worker_info

from cluster import on_replicas, wait
from harness import wait_until
from lightship import LightshipError, StateError, UsageError
from lightship.torch import Checkpoints, Loader, LocalSGD, Replica, Stream
from streams import (
    FULL_LENGTH,
    Numbers,
    assert_each_once_in_each_pass,
    check_through_kills,
    keep_ledger,
    ledger_of,
    numbered,
    reads_of,
    supervise,
)
from trainer import emit, pause
from training import die, loss, me, scratch, sgd, shard, small_model

TOTAL, KILLS, BATCH_SIZE = (100_000, 30, 64) if FULL_LENGTH else (3000, 4, 8)


def plain_replica(**options):
    model = shard(small_model())
    return Replica(model, sgd(model), **options)


def train(total, stream=None, **keywords):
    keep_ledger(numbered(total, **stream or {}), total, **keywords)


@pytest.mark.timeout(1200)
@pytest.mark.parametrize(("cursors", "workers"), [(True, 0), (False, 2)])
def test_kills_and_a_resume_give_the_run_without_faults(new_cluster, cursors, workers):
    stream = {"cursors": cursors, "shuffle_buffer": BATCH_SIZE + 2}
    firsts = check_through_kills(
        new_cluster, train, TOTAL, KILLS, stream=stream, num_workers=workers, batch_size=BATCH_SIZE
    )
    # The two windows of the buffer that a batch may span, the next one, and a sample ahead.
    assert not cursors or max(event["reads"] for event in firsts) <= 3 * (BATCH_SIZE + 2) + 1


@pytest.mark.parametrize(("heal", "shards"), [("blocking", 16), ("rolling", 2)])
def test_steps_that_follow_the_number_of_replicas(new_cluster, heal, shards):
    cluster = new_cluster(batches_per_replica=2, min_replicas=2, heal=heal)
    kills = [5 + n * (TOTAL // (5 * BATCH_SIZE * KILLS)) for n in range(KILLS)]
    stream = {"shards": shards, "shuffle_buffer": 7}
    options = {"total": TOTAL, "batch_size": BATCH_SIZE, "stream": stream, "passes": 2}
    ran = supervise(cluster, train, 3, kills=kills, **options)
    assert_each_once_in_each_pass(ran, 2)
    assert len(ran) == 3 + KILLS


def test_ranks_read_their_own_shards_and_resume_as_fewer(new_cluster):
    options = {"total": 900, "passes": 2, "kills": [9]}
    cluster = new_cluster(global_batches=3, min_replicas=2)
    ran = supervise(cluster, train, 2, 2, until=15, **options)
    assert Counter(ledger_of(ran)[0]) == {1: 15 * 3 * 8, 0: 900 - 15 * 3 * 8}
    assert_each_once_in_each_pass(new_cluster().run(train, 2, batch_size=5, **options), 2)


def test_ranks_fill_the_last_batches_from_the_next_pass(new_cluster):
    replicas = new_cluster(global_batches=2).run(train, 2, 2, total=803, passes=1)
    counts = Counter(ledger_of(replicas)[0])
    assert counts.keys() == {1, 2} and counts[2] < 5 * 8
    for end in (end for replica in replicas for rank in replica for end in rank.events("end")):
        assert end["trained"] % 4 == 0 and end["reads"] <= 1.2 * end["trained"]


@on_replicas(2)
def test_batches_that_the_last_pass_lacks_do_not_dilute_the_mean():
    model = torch.nn.Linear(1, 1, bias=False)
    with Replica(model, sgd(model), global_batches=4) as replica:
        loader = Loader(replica, Stream(4, lambda shard: range(2 + 2 * shard)), 2, passes=1)
        for step in replica.steps():
            model.zero_grad()
            for _ in loader:
                model(torch.ones(1)).backward()
                replica.record("batches", 1, "sum")
            assert replica.commit() and model.weight.grad.item() == 1
            assert replica.metrics == {"batches": 4 - step}
        assert replica.step == 4


def test_seats_in_one_process_share_a_shard_without_reading_it_twice(new_cluster):
    stream = {"shards": 2, "cursors": False}
    replicas = new_cluster(global_batches=8).run(train, 2, total=9000, stream=stream, until=20)
    assert [replica.events("end")[0]["reads"] for replica in replicas] == [20 * 4 * 8 + 1] * 2


def read_through_a_death():
    os.environ["TEST_READER"] = str(me())
    with plain_replica(global_batches=3) as replica:
        loader = Loader(replica, numbered(9000, shards=3), 4, shuffle=False)
        for step in replica.steps(21):
            for batch in loader:
                emit("batch", step=step, first=int(batch[0]))
            if step == 20 and me() == 2:
                die()
            replica.commit()


def test_a_dead_replicas_shard_goes_on_from_its_cursor_and_nobody_computes_twice(new_cluster):
    cluster = new_cluster(min_replicas=3)
    replicas = cluster.start_all(read_through_a_death, 3)
    (lost,) = replicas[2].died().events("batch", step=20)
    joiner = cluster.start(read_through_a_death, 3)
    wait([*replicas[:2], joiner])
    assert joiner.events("batch") == [lost]
    assert reads_of(cluster.scratch, 3) <= 4 + 1
    for index in range(2):
        assert len(replicas[index].events("batch")) == 21
        assert reads_of(cluster.scratch, index) == 21 * 4 + 1


def inner_steps(until, leave_at=None):
    model = small_model()
    optimizer = sgd(model)
    checkpoints = Checkpoints(scratch() / "checkpoints", every=100)
    with LocalSGD(model, optimizer, sync_every=4, checkpoints=checkpoints) as local_sgd:
        stream = Stream(5, lambda shard: Numbers(range(shard * 20, shard * 20 + 20)))
        loader = Loader(local_sgd, stream, 3, passes=1, num_workers=1)
        for inner_step in local_sgd.steps(until):
            optimizer.zero_grad()
            for batch in loader:
                emit("batch", samples=batch.tolist())
                loss(model, inner_step).backward()
            optimizer.step()
            if inner_step == leave_at:
                local_sgd.request_drain()


def test_windows_of_inner_steps_go_on_from_the_middle_of_one(new_cluster):
    ran = new_cluster().run(inner_steps, until=None, leave_at=9)
    assert len(ran[0].events("batch")) == 10
    ran += new_cluster().run(inner_steps, until=16)
    ran += new_cluster().run(inner_steps, 2, until=None)
    samples = [n for replica in ran for event in replica.events("batch") for n in event["samples"]]
    assert sorted(samples) == list(range(100))


def worker_and_number(shard):
    for number in range(1000):
        with open(scratch() / "reads", "a") as reads:
            reads.write(".")
        yield get_worker_info() and os.getpid(), shard, number


@on_replicas(1)
def test_each_shard_stays_with_one_worker_which_reads_ahead():
    workers = {}
    with plain_replica(batches_per_replica=2) as replica:
        loader = Loader(replica, Stream(4, worker_and_number), 5, num_workers=2, prefetch_factor=3)
        for step in replica.steps(6):
            for pids, shards, numbers in loader:
                assert workers.setdefault(int(shards[0]), int(pids[0])) == int(pids[0])
                assert numbers.tolist() == list(range(5 * step, 5 * step + 5))
            expected = 2 * (5 * (step + 1 + 3) + 1)
            wait_until(lambda n=expected: (scratch() / "reads").stat().st_size == n, "the reads")
            assert replica.commit()
    assert len(set(workers.values()) - {os.getpid()}) == 2


@on_replicas(1)
def test_workers_end_with_their_loader():
    gc.disable()
    with plain_replica() as replica:
        loader = Loader(replica, Stream(1, lambda _: range(9)), 3, num_workers=1)
        assert replica.start_step() and len(list(loader)) == 1 and replica.commit()
        assert multiprocessing.active_children()
        del loader
        assert not multiprocessing.active_children()


def faulty(path):
    if path == "missing.txt":
        open(scratch() / path).close()
    for number in range(20):
        if path == "bad.txt" and number == 13 and not (scratch() / "mended").exists():
            raise ValueError("a bad sample")
        yield "text" if path == "mixed.txt" and number == 2 else number


@pytest.mark.parametrize("workers", [0, 1])
@on_replicas(1)
def test_an_error_names_the_shard_and_the_step_can_be_tried_again(workers):
    with plain_replica() as replica:
        for path, error in [
            ("missing.txt", r"cannot open shard 1 \(missing.txt\)|sample 0 of shard 1 \(missing"),
            ("mixed.txt", r"cannot make a batch from shard 1 \(mixed.txt\)"),
            ("bad.txt", r"cannot read sample 13 of shard 1 \(bad.txt\).*ValueError: a bad sample"),
        ]:
            stream = Stream(["good.txt", path], faulty, name=path)
            loader = Loader(replica, stream, 5, shuffle=False, num_workers=workers, passes=1)
            committed = []
            with pytest.raises(LightshipError, match=error):
                for _ in replica.steps():
                    committed += [n for batch in loader for n in batch.tolist()]
                    assert replica.commit()
        (scratch() / "mended").touch()
        for _ in replica.steps():
            committed += [n for batch in loader for n in batch.tolist()]
            assert replica.commit()
        assert committed == [*range(20)] * 2


@pytest.mark.core
@on_replicas(2)
def test_two_streams_in_one_step_and_a_later_phase():
    def stream(name, length):
        return Stream(3, lambda shard: range(shard * length, (shard + 1) * length), name=name)

    sums = Counter()
    with plain_replica() as replica:
        code, text = stream("code", 10), stream("text", 1000)
        for passes in (1, 3):
            loaders = {
                "code": Loader(replica, code, passes + 1, passes=passes),
                "text": Loader(replica, text, 2),
            }
            for _ in replica.steps():
                for name, loader in loaders.items():
                    replica.record(name, sum(len(batch) for batch in loader), "sum")
                assert replica.commit()
                sums.update(replica.metrics)
            assert (sums["code"], loaders["code"].current_pass) == (30 * passes, passes)
        assert sums["text"] == 4 * replica.step and replica.outcome == "finished"


def make_a_stream_in_a_step():
    with plain_replica() as replica:
        loader = None
        for step in replica.steps(2):
            if loader is None:
                loader = Loader(replica, Stream(2, lambda _: range(9)), 3)
            if me() == 1:
                die()
            assert step == 0 or [batch.tolist() for batch in loader] == [[0, 1, 2]]
            assert replica.commit()


def test_a_stream_may_be_made_in_a_step_whose_retry_has_a_newcomer(new_cluster):
    cluster = new_cluster(min_replicas=2)
    survivor, victim = cluster.start_all(make_a_stream_in_a_step, 2)
    victim.died()
    wait([survivor, cluster.start(make_a_stream_in_a_step, 2)])


class Large(Numbers):
    def state_dict(self):
        generator = torch.Generator().manual_seed(self._at)
        return {"at": self._at, "noise": torch.rand(self.size, generator=generator)}


def resume(size, until):
    os.environ["TEST_READER"] = str(until)
    Large.size = size
    with plain_replica(checkpoints=Checkpoints(scratch() / "checkpoints", every=100)) as replica:
        loader = Loader(replica, Stream(1, lambda _: Large(range(1000), counted=True)), 5)
        for step in replica.steps(until):
            assert [batch.tolist() for batch in loader] == [[*range(5 * step, 5 * step + 5)]]
            assert replica.commit()


@pytest.mark.parametrize(("size", "reads"), [(1000, 5 + 1), (30_000, 55 + 1)])
def test_room_is_made_for_a_large_cursor_and_a_huge_one_is_counted(new_cluster, size, reads):
    (first,) = new_cluster().run(resume, size=size, until=10)
    assert ("is not kept" in first[0].output) == (size == 30_000)
    (cluster := new_cluster()).run(resume, size=size, until=11)
    assert reads_of(cluster.scratch, 11) == reads


def resume_with(shards, error=None, **options):
    with plain_replica(checkpoints=Checkpoints(scratch() / "checkpoints", every=100)) as replica:
        loader = Loader(replica, Stream(shards, lambda _: range(100)), 5, **options)
        assert replica.start_step()
        if error:
            with pytest.raises(StateError, match=error):
                list(loader)
        else:
            assert len(list(loader)) == 1 and replica.commit()
            replica.finish()


def test_a_resume_with_another_stream_is_refused_unless_it_is_meant(new_cluster):
    new_cluster().run(resume_with, shards=3)
    new_cluster().run(resume_with, shards=4, error="4 shards.*so far has read a stream of 3")
    new_cluster().run(resume_with, shards=3, shuffle=False, error="new_order=True")
    new_cluster().run(resume_with, shards=4, new_order=True)


@on_replicas(1)
def test_a_checkpoint_without_streams_names_none_for_earlier_releases_to_refuse():
    with plain_replica(checkpoints=Checkpoints(scratch() / "checkpoints", every=100)) as replica:
        for _ in replica.steps(1):
            assert replica.commit()
    saved = b"".join(path.read_bytes() for path in scratch().glob("checkpoints/*/*.distcp"))
    assert b"lightship.data" in saved and b"lightship.streams" not in saved


def differ():
    with plain_replica(retry_timeout=0.2) as replica:
        loader = Loader(replica, Stream(4, lambda _: range(100)), 2 + me())
        assert replica.start_step()
        list(loader)
        assert not replica.commit() and "3 at a time from a stream" in replica.last_error
        pause()


def test_replicas_that_read_a_stream_differently_commit_nothing(new_cluster):
    for replica in new_cluster(min_replicas=2).start_all(differ, 2):
        replica[0].wait_for("paused")


@on_replicas(1)
def test_streams_that_cannot_work():
    def nothing(_):
        return []

    for arguments, options, match in [
        ((0, nothing), {}, "at least one shard"),
        (("a.txt", nothing), {}, "shards"),
        ((2, "a.txt"), {}, "function of a shard"),
        ((2, nothing), {"pack": 0}, "positive"),
        ((2, nothing), {"pad": 0}, "needs pack"),
        ((2, nothing), {"shuffle_buffer": -1}, "negative"),
    ]:
        with pytest.raises(UsageError, match=match):
            Stream(*arguments, **options)
    with plain_replica() as replica:
        with pytest.raises(UsageError, match="no indices for a sampler"):
            Loader(replica, Stream(2, nothing), 2, sampler=range(3))
        loader = Loader(replica, Stream(2, nothing), 2)
        with pytest.raises(UsageError, match="its own name"):
            Loader(replica, Stream(2, range), 2)
        assert replica.start_step()
        with pytest.raises(UsageError, match="no samples in a stream of 2 shards"):
            list(loader)
