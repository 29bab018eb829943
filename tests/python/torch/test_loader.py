"""Loader gives each sample to exactly one committed step."""

import os
import signal
import subprocess
from collections import Counter

import pytest
import torch
from torch.utils.data import DistributedSampler, WeightedRandomSampler, get_worker_info

from cluster import on_replicas, stop, wait
from harness import wait_until
from lightship import UsageError
from lightship.torch import Checkpoints, Loader, Replica, Stream
from lightship.torch._random import derive, shuffled
from trainer import emit, pause
from training import loss, me, report_commit, scratch, sgd, shard, small_model, until_stopped


def plain_replica(**options):
    model = shard(small_model())
    return Replica(model, sgd(model), **options)


def count_samples(batch_size):
    """A sample adds 1 to its own element of the gradient, so the weights are the ledger."""
    model = torch.nn.Linear(1, 4000, bias=False)
    torch.nn.init.zeros_(model.weight)
    optimizer = sgd(shard(model), lr=1)
    with Replica(model, optimizer, op="sum", seed=3) as replica:
        loader = Loader(replica, range(1000), batch_size, num_workers=2, prefetch_factor=3)
        for _ in until_stopped(replica):
            optimizer.zero_grad()
            for index, samples in zip(replica.batches(), loader, strict=True):
                passes = min(index * batch_size // 1000, 3)
                value = model(torch.ones(1))[passes * 1000 + samples].sum()
                (-value * replica.ranks_per_replica).backward()
            if replica.commit():
                optimizer.step()
                counts = model.weight.detach()
                counts = counts.full_tensor() if replica.ranks_per_replica > 1 else counts
                first_pass = Counter(map(int, counts.flatten()[:1000].tolist()))
                report_commit(
                    replica, seen=first_pass[1], twice=1000 - first_pass[0] - first_pass[1]
                )


@pytest.mark.parametrize(
    ("ranks", "options"), [(1, {"batches_per_replica": 2}), (2, {"global_batches": 5})]
)
def test_1000_samples_are_each_committed_once_through_kills_and_joins(new_cluster, ranks, options):
    cluster = new_cluster(min_replicas=2, **options)
    replicas = cluster.start_all(count_samples, 3, ranks, batch_size=2)
    for turn in range(4):
        for replica in replicas:
            replica.contributed()
        replicas[turn % 3].kill()
        replicas[turn % 3] = cluster.start(count_samples, turn % 3, ranks, batch_size=2)
        if turn == 0:
            assert replicas[0].contributed()["seen"] < 1000
    for replica in replicas:
        replica.contributed(seen=1000)
    for replica in stop(replicas):
        assert (replica.events()[-1]["seen"], replica.events()[-1]["twice"]) == (1000, 0)


class Noisy:
    def __len__(self):
        return 10

    def __getitem__(self, index):
        return {"index": index, "noise": torch.rand(())}


def read_batches(workers, **options):
    with plain_replica(global_batches=2, seed=5) as replica:
        loader = Loader(replica, Noisy(), 4, num_workers=workers, **options)
        for _ in replica.steps(5):
            assert len(loader) == len(replica.batches())
            for index, batch in zip(replica.batches(), loader, strict=True):
                read = {key: value.tolist() for key, value in batch.items()}
                emit("batch", number=index, dropout=torch.rand(()).item(), **read)
            assert replica.commit()


def batches_of(replicas, rank=0):
    events = [event for replica in replicas for event in replica[rank].events("batch")]
    return sorted(events, key=lambda event: event["number"])


def test_a_batch_is_the_same_whoever_reads_it(new_cluster):
    alone = batches_of(new_cluster().run(read_batches, workers=0))
    assert batches_of(new_cluster().run(read_batches, 2, workers=2)) == alone
    assert len({batch["dropout"] for batch in alone}) == 10

    stream = [index for batch in alone for index in batch["index"]]
    passes = {tuple(stream[start : start + 10]) for start in range(0, 40, 10)}
    assert len(passes) == 4 and all(sorted(order) == list(range(10)) for order in passes)

    sharded = new_cluster().run(read_batches, 1, 2, workers=1)
    for batch, left, right in zip(alone, batches_of(sharded), batches_of(sharded, 1), strict=True):
        assert left["index"] + right["index"] == batch["index"]
        assert left["dropout"] != right["dropout"] and left["noise"] != right["noise"]


def test_without_shuffling_the_samples_come_in_order(cluster):
    batches = batches_of(cluster.run(read_batches, workers=0, shuffle=False))
    assert [index for batch in batches for index in batch["index"]] == list(range(10)) * 4


@pytest.mark.parametrize("length", [1, 2, 3, 16, 17, 1000])
def test_a_shuffle_is_a_permutation(length):
    assert sorted(shuffled(n, length, key=9) for n in range(length)) == list(range(length))


def test_a_shuffle_spreads_evenly():
    firsts = Counter(shuffled(0, 10, key=key * 7919) for key in range(5000))
    assert all(400 < firsts[value] < 600 for value in range(10))


def test_the_order_is_that_of_earlier_releases():
    """A job that resumes under another order would repeat some samples and miss others."""
    order = [shuffled(n, 10, derive(0, "pass", 0)) for n in range(10)]
    assert order == [4, 9, 0, 6, 5, 7, 8, 3, 2, 1]


def read_passes(until=None, passes=2, **options):
    checkpoints = Checkpoints(scratch() / "checkpoints", every=100)
    with plain_replica(global_batches=3, checkpoints=checkpoints) as replica:
        loader = Loader(replica, range(11), 4, passes=passes, **options)
        for step in replica.steps(until):
            for batch in loader:
                emit("batch", step=step, samples=batch.tolist(), turn=loader.current_pass)
            assert replica.commit()
        emit("end", step=replica.step, turn=loader.current_pass, outcome=replica.outcome)


def samples_of(replicas):
    events = [event for replica in replicas for rank in replica for event in rank.events("batch")]
    return Counter(sample for event in events for sample in event["samples"])


def test_the_steps_end_with_the_last_pass(new_cluster):
    ran = new_cluster().run(read_passes, until=1) + new_cluster().run(read_passes, 2, num_workers=1)
    assert samples_of(ran) == dict.fromkeys(range(11), 2)
    assert all(event["turn"] == event["step"] for each in ran for event in each.events("batch"))
    again = new_cluster().run(read_passes)
    assert not samples_of(again)
    for replica in ran[1:] + again:
        assert replica.events("end", step=2, turn=2, outcome="finished")
    assert samples_of(new_cluster().run(read_passes, passes=3)) == Counter(range(11))


def test_ranks_fill_the_last_batch_from_the_next_pass(cluster):
    assert Counter(samples_of(cluster.run(read_passes, 1, 2)).values()) == {2: 9, 3: 2}


def take_turns(rounds):
    checkpoints = Checkpoints(scratch() / "checkpoints", every=100)
    with plain_replica(global_batches=2, checkpoints=checkpoints) as replica:
        for passes in range(1, rounds + 1):
            for data in (range(8), range(100, 121)):
                loader = Loader(replica, data, 2 * passes, shuffle=False, passes=passes)
                for _ in replica.steps():
                    for batch in loader:
                        emit("batch", samples=batch.tolist())
                    assert replica.commit()


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_dataset_waits_at_its_last_pass_while_another_is_read(new_cluster, ranks):
    ran = [new_cluster().run(take_turns, 1, ranks, rounds=rounds)[0] for rounds in (2, 3)]
    counts = samples_of(ran)
    for data in (range(8), range(100, 121)):
        read = [counts[sample] for sample in data]
        assert read == sorted(read, reverse=True) and read[-1] == 3 and read[0] <= 2 + ranks


@on_replicas(1)
def test_a_loader_whose_passes_are_over_leaves_the_weight_to_another():
    model = torch.nn.Linear(1, 1, bias=False)
    with Replica(model, sgd(model), global_batches=3) as replica:
        short, endless = Loader(replica, range(4), 1, passes=1), Loader(replica, range(9), 1)
        for _ in range(2):
            for _ in replica.steps(4):
                model.zero_grad()
                list(short)
                for _ in endless:
                    model(torch.ones(1)).backward()
                assert replica.commit() and model.weight.grad.item() == 1
        assert replica.step == 4


@pytest.mark.parametrize("ranks", [1, 2])
def test_len_leaves_out_the_batches_that_the_last_pass_lacks(cluster, ranks):
    cluster.run(count_to_the_end, 1, ranks)


def count_to_the_end():
    with plain_replica(global_batches=3) as replica:
        for data in (range(14), Stream(6, lambda shard: range(2 + 5 * shard))):
            loader = Loader(replica, data, 4, passes=1)
            for _ in replica.steps():
                assert len(loader) == len(list(loader)) and replica.commit()
            assert replica.start_step() and len(loader) == 0 and replica.commit()


def two_phases():
    with plain_replica() as replica:
        for phase, length in enumerate((3, 10**6)):
            loader = Loader(replica, range(length), 1, shuffle=False, passes=1)
            for _ in until_stopped(replica):
                emit("batch", phase=phase, samples=[int(batch) for batch in loader])
                if replica.commit():
                    report_commit(replica, phase=phase)


def test_a_joiner_follows_the_job_into_the_loop_of_a_later_loader(cluster):
    first = cluster.start(two_phases)
    first.contributed(phase=1)
    joiner = cluster.start(two_phases, 1)
    joiner.contributed(phase=1)
    stop([first, joiner])
    later = samples_of([first, joiner]) - Counter(range(3))
    assert later == Counter(range(len(later))) and not joiner.events("batch", phase=0)


def read_weighted(workers, generator):
    torch.manual_seed(me())
    generator = torch.Generator().manual_seed(os.getpid()) if generator else None
    sampler = WeightedRandomSampler([0, 1, 9], 40, generator=generator)
    with plain_replica(global_batches=2, seed=5) as replica:
        loader = Loader(
            replica, ["a", "b", "c"], 10, sampler=sampler, passes=3, num_workers=workers
        )
        for _ in replica.steps():
            for index, batch in zip(replica.batches(), loader, strict=True):
                emit("batch", number=index, samples=batch)
            assert replica.commit()


@pytest.mark.parametrize("generator", [False, True])
def test_a_sampler_gives_the_same_order_on_any_replicas(new_cluster, generator):
    alone = batches_of(new_cluster().run(read_weighted, workers=0, generator=generator))
    assert batches_of(new_cluster().run(read_weighted, 2, workers=1, generator=generator)) == alone
    samples = [sample for batch in alone for sample in batch["samples"]]
    assert len({tuple(samples[start : start + 40]) for start in (0, 40, 80)}) == 3
    assert len(samples) == 120 and "a" not in samples and 4 <= samples.count("b") <= 24


@on_replicas(2)
def test_samplers_that_cannot_work():
    class Short(list):
        def __len__(self):
            return 3

    with plain_replica() as replica:
        for sampler, error in [
            (iter([0]), "len"),
            (DistributedSampler(range(8), 2, 0), "all of it"),
        ]:
            with pytest.raises(UsageError, match=error):
                Loader(replica, range(8), 2, sampler=sampler)
        assert replica.start_step()
        list(Loader(replica, range(8), 2, sampler=[me(), 1, 2, 3]))
        assert not replica.commit() and "its order has the hash" in replica.last_error
        assert replica.start_step()
        for sampler, error in [([8], "from 8 to 8"), ([[0, 1]], "single"), (Short([0]), "gave 1")]:
            with pytest.raises(UsageError, match=error):
                list(Loader(replica, range(8), 2, sampler=sampler))


class Traced:
    """Leaves a line in a file for every read."""

    def __len__(self):
        return 10_000

    def __getitem__(self, index):
        with open(scratch() / "reads", "a") as reads:
            reads.write(f"{index}\n")
        return index


@on_replicas(2)
def test_workers_fetch_the_next_steps_batches_ahead():
    def reads():
        return Counter(map(int, (scratch() / "reads").read_text().split()))

    # The shares are 3 and 2, so the first guess at the stride is wrong.
    with plain_replica(global_batches=5) as replica:
        loader = Loader(replica, Traced(), 1, shuffle=False, num_workers=1)
        for step in replica.steps(12):
            first, *_ = (int(batch) for batch in loader)
            if step >= 2:
                wait_until(lambda first=first: reads()[first + 5], "the next step's first batch")
            assert replica.commit()
    assert [reads()[index] for index in range(30, 60)] == [1] * 30


class Faulty:
    def __len__(self):
        return 100

    def __getitem__(self, index):
        if index == 2 and not (scratch() / "failed").exists():
            (scratch() / "failed").touch()
            raise OSError("a bad read")
        return index


@pytest.mark.parametrize("workers", [0, 1])
@on_replicas(1)
def test_a_step_that_is_tried_again_gets_its_batches_again(workers):
    committed = []
    with plain_replica(batches_per_replica=2) as replica:
        loader = Loader(replica, Faulty(), 1, shuffle=False, num_workers=workers)
        for _ in replica.steps(3):
            try:
                batches = [int(batch) for batch in loader]
            except OSError as error:
                replica.report_error(error)
            if replica.commit():
                committed += batches
    assert committed == list(range(6)) and (scratch() / "failed").exists()


class Reporting:
    def __len__(self):
        return 100

    def __getitem__(self, index):
        return os.getpid() if get_worker_info() else 0


def train_with_workers(pause_at=None):
    model = small_model()
    with Replica(model, sgd(model)) as replica:
        loader = Loader(replica, Reporting(), 1, num_workers=2, multiprocessing_context="fork")
        steps = 0
        for _ in until_stopped(replica):
            workers = [int(batch) for batch in loader]
            steps += replica.num_participants == 2 and replica.contributing
            if steps == pause_at:
                os.kill(workers[0], signal.SIGSTOP)  # So it cannot notice that we die, and leave.
                pause()
            loss(model, 0).backward()
            if replica.commit():
                report_commit(replica)
    emit("end", outcome=replica.outcome)


def test_forked_workers_do_not_hide_their_trainers_death(new_cluster):
    # Neither timeout can fire within this test, so only the closed sockets can tell.
    cluster = new_cluster(heartbeat_timeout=3000, straggler_timeout=3000)
    survivor = cluster.start(train_with_workers)
    survivor.contributed()
    victim = cluster.start(train_with_workers, 1, pause_at=3)
    victim[0].wait_for("paused")
    victim.kill()
    survivor.contributed(step=victim.events()[-1]["step"] + 1, replicas=1)


def test_sigterm_to_a_trainer_and_its_workers_is_a_drain(cluster):
    survivor, leaver = cluster.start_all(train_with_workers, 2)
    leaver.contributed(step=leaver.contributed(replicas=2)["step"] + 3)
    os.killpg(leaver[0].pid, signal.SIGTERM)
    assert wait([leaver])[0].events("end", outcome="drained")
    assert "not committed" not in stop([survivor])[0][0].output


@on_replicas(1)
def test_a_worker_that_uses_the_replica_is_told_not_to():
    with plain_replica() as replica:
        loader = Loader(replica, range(4), 1, num_workers=1, collate_fn=lambda _: replica.batches())
        for _ in replica.steps(1):
            with pytest.raises(UsageError, match="fork"):
                list(loader)
            assert replica.commit()


class Decoded:
    """Each sample starts a child process, terminates it, and is how that ended."""

    def __len__(self):
        return 2

    def __getitem__(self, index):
        if index == 0:
            with subprocess.Popen(["sleep", "1000"]) as decoder:
                decoder.terminate()
            return decoder.returncode
        ready, tell = os.pipe()
        if (child := os.fork()) == 0:
            os.write(tell, b".")
            while True:
                signal.pause()
        os.read(ready, 1)
        os.kill(child, signal.SIGTERM)
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


@on_replicas(1)
def test_the_children_of_a_worker_can_be_terminated():
    with plain_replica() as replica:
        loader = Loader(replica, Decoded(), 2, num_workers=1)
        assert replica.start_step()
        assert [batch.tolist() for batch in loader] == [[-signal.SIGTERM] * 2]
