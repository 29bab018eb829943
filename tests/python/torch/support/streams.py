"""A job that keeps in its weights the ledger of a stream's numbered samples, and kills itself."""

import json
import os
import signal
from collections import Counter

import torch

import harness
from lightship.torch import Checkpoints, Loader, Replica, Stream
from trainer import emit
from training import die, me, scratch, sgd, shard

# With this, the tests have the sizes that the docs quote.
FULL_LENGTH = bool(os.environ.get("LIGHTSHIP_TEST_FULL_LENGTH"))


def bounds(total, shards=16):
    """The first sample of each shard, and the total. The longest is three times the shortest."""
    weights = [2 + (7 * shard) % 5 for shard in range(shards)]
    return [total * sum(weights[:shard]) // sum(weights) for shard in range(shards + 1)]


def note_read():
    """Adds a byte to this rank's file, from the trainer or from a worker."""
    with open(scratch() / f"reads-{os.environ['TEST_READER']}", "ab") as reads:
        reads.write(b".")


def reads_of(folder, reader):
    path = folder / f"reads-{reader}"
    return path.stat().st_size if path.exists() else 0


class Numbers:
    """A shard with a cursor."""

    def __init__(self, numbers, counted=False):
        self._numbers, self._counted, self._at = numbers, counted, 0

    def __iter__(self):
        while self._at < len(self._numbers):
            self._at += 1
            if self._counted:
                note_read()
            yield self._numbers[self._at - 1]

    def state_dict(self):
        return {"at": self._at}

    def load_state_dict(self, state):
        self._at = state["at"]


def numbered(total, cursors=True, shards=16, **options):
    starts = bounds(total, shards)

    def read(shard):
        numbers = Numbers(range(starts[shard], starts[shard + 1]), counted=True)
        return numbers if cursors else iter(numbers)

    return Stream(shards, read, **options)


def keep_ledger(dataset, total, *, until=None, kills=(), batch_size=8, **loading):
    """Each sample adds 1 to its count, and the step to its stamp. `kills` are steps."""
    os.environ["TEST_READER"] = str(os.getpid())
    model = torch.nn.Embedding(total, 2, dtype=torch.float64)
    torch.nn.init.zeros_(model.weight)
    optimizer = sgd(shard(model), lr=1)
    checkpoints = Checkpoints(scratch() / "checkpoints", every=10**6) if until or kills else None
    trained, first = 0, None
    with Replica(model, optimizer, op="sum", seed=3, checkpoints=checkpoints) as replica:
        loader = Loader(replica, dataset, batch_size, **loading)

        def maybe_die(step, point):
            due = step in kills and list(kills).index(step) % 3 == point and replica.contributing
            turn = due and step % replica.num_participants == replica.process_group.rank
            if turn and replica.rank == 0 and not (scratch() / f"killed-{step}").exists():
                (scratch() / f"killed-{step}").touch()
                die()

        for step in replica.steps(until):
            optimizer.zero_grad()
            maybe_die(step, 0)
            for batch in loader:
                samples = batch["number"] if isinstance(batch, dict) else batch
                if first is None:
                    first = reads_of(scratch(), os.getpid())
                    emit("first", step=step, reads=first)
                value = model(samples) @ torch.tensor([1, step], dtype=torch.float64)
                (-value.sum() * replica.ranks_per_replica).backward()
                trained += len(samples)
            maybe_die(step, 1)
            before = loader.current_pass
            if replica.commit():
                maybe_die(step, 2)
                optimizer.step()
                if loader.current_pass > before and replica.contributing:
                    least = int(local(model)[:, 0].min())
                    emit("pass", number=loader.current_pass, least=least, step=step)
        ledger = local(model).long().T.tolist()
        path = scratch() / f"ledger-{me()}-{replica.rank}.json"
        path.write_text(json.dumps(ledger))
        reads = reads_of(scratch(), os.getpid())
        report = {"path": str(path), "step": replica.step, "trained": trained, "reads": reads}
    emit("end", outcome=replica.outcome, primary=replica.is_primary, **report)


def local(model):
    weight = model.weight.detach()
    return weight.to_local() if hasattr(weight, "to_local") else weight


def supervise(cluster, function, replicas, ranks=1, **keywords):
    """Restarts each replica that is killed, until the primary has ended. Returns all that ran."""
    running = cluster.start_all(function, replicas, ranks, **keywords)
    everyone = list(running)

    def ended(replica):
        return all(rank.events("end", outcome="finished", primary=True) for rank in replica)

    def stopped():
        found = [n for n, each in enumerate(running) if each[0]._ending() or ended(each)]
        return [n for n in found if ended(running[n]) or running[n][0]._ending().si_status]

    while not any(map(ended, running)):
        for index in harness.wait_until(stopped, "a death or the end"):
            if not ended(running[index]):
                running[index][0].wait(-signal.SIGKILL)
                running[index].kill()
                running[index] = cluster.start(function, index, ranks, **keywords)
                everyone.append(running[index])
    for replica in running:
        replica.kill()
    return everyone


def ledger_of(replicas):
    """The counts and the stamps."""
    primary = next(each for each in replicas if each.events("end", primary=True))
    parts = []
    for rank in primary:
        with open(rank.events("end")[0]["path"]) as file:
            parts.append(json.load(file))
    return [[value for part in parts for value in part[column]] for column in range(2)]


def assert_each_once_in_each_pass(replicas, passes):
    assert Counter(ledger_of(replicas)[0]).keys() == {passes}
    ends = [event for replica in replicas for event in replica.events("pass")]
    assert {event["number"] for event in ends} >= {passes}
    assert all(event["least"] >= event["number"] for event in ends)


def check_through_kills(new_cluster, function, total, kills, **keywords):
    """Compares a run through kills and a resume with one that has no faults, over two passes."""
    keywords |= {"total": total, "passes": 2}
    whole = new_cluster(global_batches=6).run(function, 3, **keywords)
    assert_each_once_in_each_pass(whole, 2)
    ends = [replica.events("end")[0] for replica in whole]
    # A share is a third of all the samples, or what the replica trained on if that is less.
    shares = [end["reads"] / min(end["trained"], 2 * total / 3) for end in ends]
    assert max(shares) <= 1.2
    expected, steps = ledger_of(whole), whole[0].events("end")[0]["step"]

    keywords["kills"] = [steps * (n + 1) // (kills + 1) + n % 2 for n in range(kills)]
    cluster = new_cluster(global_batches=6, min_replicas=2)
    ran = supervise(cluster, function, 4, until=steps // 2 + 3, **keywords)
    ran += (
        resumed := supervise(new_cluster(global_batches=6, min_replicas=2), function, 2, **keywords)
    )
    assert len(list(cluster.scratch.glob("killed-*"))) == kills
    assert ledger_of(resumed) == expected
    assert all(event["least"] >= event["number"] for each in ran for event in each.events("pass"))
    firsts = [event for replica in ran for event in replica.events("first")]
    assert max(event["step"] for event in firsts) > steps * 3 // 4
    print(
        f"RESULT: {len(ran)} replicas in {steps} steps, which read up to {max(shares):.4f} shares"
    )
    print("RESULT: reads before a first batch, by step:", {e["step"]: e["reads"] for e in firsts})
    return firsts
