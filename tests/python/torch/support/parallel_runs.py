"""Runs of support/parallel.py's model through faults, compared with one process."""

import torch

from cluster import stop
from lightship.torch import Checkpoints, Loader, Replica
from parallel import (
    BATCH_SIZE,
    GLOBAL_BATCHES,
    MAX_NORM,
    PLANS,
    SEED,
    Divided,
    OneProcess,
    adamw,
    samples,
)
from trainer import emit
from training import report_commit, scratch, until_stopped, warnings_of, whole


def train(plan, seed=0, until=None, heal="overlapped", ballast=0):
    torch.set_num_threads(1)
    model = Divided(PLANS[plan], seed)
    optimizer = adamw(model.modules)
    with Replica(
        model.modules,
        optimizer,
        data_parallel=model.data_parallel,
        seed=SEED,
        global_batches=GLOBAL_BATCHES,
        checkpoints=Checkpoints(scratch() / "saved", every=10**6),
        audit_every=2,
        bucket_bytes=2048,
        heal=heal,
    ) as replica:
        assert replica.data_rank == model.mesh["dp"].get_local_rank()
        assert replica.data_size == model.plan.dp
        if ballast and replica.rank == 0:
            replica.register_state("ballast", torch.rand(ballast // 4))
        loader = Loader(replica, samples(), BATCH_SIZE, shuffle=False)
        for _ in until_stopped(replica) if until is None else replica.steps(until):
            optimizer.zero_grad()
            for inputs, targets in loader:
                model.backward(replica, inputs, targets)
            if replica.commit():
                norm = replica.clip_grad_norm_(MAX_NORM)
                optimizer.step()
                report_commit(replica, norm=norm)
    weights = {name: whole(p).tolist() for name, p in model.named_parameters()}
    emit("end", step=replica.step, weights=weights)


def assert_matches(reference, finished, killed=()):
    """Every rank's norms, and the weights of those that finished, must be `reference`'s."""
    assert max(reference.norms) > MAX_NORM
    for replica in (*finished, *killed):
        for rank in replica:
            for commit in rank.events("commit"):
                expected = reference.norms[commit["step"] - 1]
                torch.testing.assert_close(commit["norm"], expected, rtol=1e-8, atol=0)
    expected = {name: p.tolist() for name, p in reference.model.named_parameters()}
    for replica in finished:
        seen = [rank.events("end")[0]["weights"] for rank in replica]
        assert {name for weights in seen for name in weights} == expected.keys()
        for weights in seen:
            torch.testing.assert_close(
                weights, {n: expected[n] for n in weights}, rtol=0, atol=1e-8
            )
        # A slow heal may bring the advice to roll.
        assert [line for line in warnings_of(replica) if "rolling" not in line] == []


def go_through_faults(new_cluster, name, **options):
    """Each of two replicas is killed and returns with other weights. Then the job is resumed.

    Returns the replica that came back by a rolling heal.
    """
    plan, cluster = PLANS[name], new_cluster()
    replicas, killed = cluster.start_all(train, 2, plan.ranks, plan=name, **options), []
    replicas[1].contributed(replicas=2)
    for victim, heal in [(1, "rolling"), (0, "overlapped")]:
        killed.append(replicas[victim])
        replicas[victim].kill(first=-victim)
        last = killed[-1].events()[-1]["step"]
        replicas[1 - victim].contributed(replicas=1, where=lambda it, last=last: it["step"] > last)
        returning = {"plan": name, "seed": 1, "heal": heal, **options}
        replicas[victim] = cluster.start(train, victim, plan.ranks, **returning)
        replicas[victim].contributed(replicas=2)
    end = stop(replicas)[0].events("end")[0]["step"]
    reference = OneProcess(plan).train(plan, end)
    assert_matches(reference, replicas, killed)
    resume(new_cluster, name, reference, **options)
    return replicas[1]


def go_through_layouts(new_cluster, *names):
    """Each layout trains for two steps, and the next resumes from its checkpoint."""
    reference = OneProcess(PLANS[names[0]])
    for name in names:
        resume(new_cluster, name, reference)


def resume(new_cluster, name, reference, **options):
    """A new job goes on from the checkpoint for two steps, and so does `reference`."""
    plan, start = PLANS[name], len(reference.norms)
    options |= {"plan": name, "seed": 2 if start else 0, "until": start + 2}
    (replica,) = new_cluster().run(train, 1, plan.ranks, **options)
    assert [commit["step"] for commit in replica.events()] == [start + 1, start + 2]
    assert_matches(reference.train(plan, start + 2), [replica])
