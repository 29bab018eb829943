"""ManagedProcessGroup under torch.distributed's own functions."""

from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch.distributed import _functional_collectives as functional

from cluster import on_replicas, stop, wait
from lightship import Manager, UsageError
from lightship.torch import ManagedProcessGroup
from trainer import emit, pause
from training import (
    assert_same_gradients,
    join_ranks,
    loss,
    me,
    report_commit,
    shard,
    small_model,
    until_stopped,
)

pytestmark = pytest.mark.core

AVG = dist.ReduceOp.AVG


@pytest.mark.parametrize("replicas", [1, 3])
@pytest.mark.parametrize("default_group", [False, True])
@on_replicas(None)
def test_the_collectives_of_torch_distributed(default_group):
    if default_group:
        join_ranks()
    with Manager() as manager:
        group = ManagedProcessGroup(manager)
        for _ in manager.steps(1):
            size, rank = group.size(), group.rank()
            assert size == dist.get_world_size(group) == manager.num_participants
            check_reductions(group, size, rank)
            check_the_rest(group, size, rank)
            assert manager.should_commit()
    if default_group:
        assert dist.get_backend(group) == "lightship"
        dist.destroy_process_group()


def check_reductions(group, size, rank):
    total = size * (size + 1) / 2
    ops = {"SUM": total, "AVG": total / size, "MAX": size, "MIN": 1}
    for name, expected in ops.items():
        tensor = torch.full((2, 3), rank + 1.0)
        dist.all_reduce(tensor.t()[::2], getattr(dist.ReduceOp, name), group)
        assert tensor[0].tolist() == [expected, rank + 1, expected]

    tensor = torch.tensor(rank + 1.0)
    assert functional.all_reduce(tensor, "sum", group).item() == total
    work = dist.all_reduce(tensor, AVG, group, async_op=True)
    assert work.get_future().then(lambda done: done.value()[0] * 2).wait() == size + 1
    assert work.wait(timedelta(seconds=100)) and work.is_completed()

    flag = torch.tensor(rank == size - 1)
    assert group.allreduce([flag]).wait() and flag
    assert group.allreduce([]).wait() and group.allreduce(torch.empty(0)).wait()


def check_the_rest(group, size, rank):
    mine, everyone = torch.tensor([rank, -rank]), [[n, -n] for n in range(size)]
    parts = [torch.empty_like(mine) for _ in range(size)]
    dist.all_gather(parts, mine, group)
    assert [part.tolist() for part in parts] == everyone

    gathered = torch.empty(size * 2, dtype=mine.dtype)
    dist.all_gather_into_tensor(gathered, mine, group)
    assert gathered.view(size, 2).tolist() == everyone

    share = torch.empty_like(mine)
    dist.reduce_scatter_tensor(share, gathered, group=group)
    assert torch.equal(share, mine * size)
    dist.reduce_scatter(share, parts, dist.ReduceOp.MAX, group)
    assert torch.equal(share, mine)

    dist.broadcast(mine, group_src=size - 1, group=group)
    assert mine.tolist() == everyone[-1]
    with pytest.raises(ValueError, match=r"not (registered|part of)"):
        dist.broadcast(mine, src=0, group=group)
    dist.barrier(group)


@on_replicas(2)
def test_a_refused_collective_raises_its_own_error_and_vetoes_the_step():
    join_ranks()
    with Manager() as manager:
        group = ManagedProcessGroup(manager)
        assert manager.start_step()
        with pytest.raises(UsageError, match=r"PRODUCT.*one of 'sum', 'avg'"):
            dist.all_reduce(torch.ones(1), dist.ReduceOp.PRODUCT, group)
        work = dist.all_reduce(torch.ones(2).to_sparse(), group=group, async_op=True)
        assert work.is_completed() and not work.is_success()
        with pytest.raises(UsageError, match="sparse"):
            work.get_future().wait()
        assert not manager.should_commit()
    with pytest.raises(UsageError, match="closed"):
        group.barrier().wait()


@pytest.mark.parametrize("how", ["length", "dtype", "op", "skip", "add"])
@on_replicas(3)
def test_a_rank_that_differs_is_named_and_nobody_dies(how):
    with Manager() as manager:
        group = ManagedProcessGroup(manager)
        for odd in (how if me() == 1 else None, None):
            assert manager.start_step()
            tensor = torch.ones(5 if odd == "length" else 4)
            tensor = tensor.double() if odd == "dtype" else tensor
            for _ in range({"skip": 0, "add": 2}.get(odd, 1)):
                dist.all_reduce(tensor, dist.ReduceOp.MAX if odd == "op" else AVG, group)
            if not manager.should_commit():
                assert "r1" in manager.last_error and "allreduce" in manager.last_error
        assert manager.step == 1


def reduce_in_an_fsdp_hook():
    model, reference = shard(small_model()), small_model()
    with Manager() as manager:
        group = ManagedProcessGroup(manager)
        for unit in (model, model[0]):
            unit.set_all_reduce_hook(lambda shards: dist.all_reduce(shards, AVG, group))
        for attempt, _ in enumerate(until_stopped(manager)):
            model.zero_grad()
            reference.zero_grad()
            if me() == 1 and attempt == 2:
                pause()
            loss(model, group.rank(), manager.rank).backward()
            counted = functional.all_reduce(torch.ones(1), "sum", group).item()
            if not manager.should_commit():
                emit("refused")
                continue
            assert counted == group.size()
            keys = [(lane, rank) for lane in range(group.size()) for rank in (0, 1)]
            (sum(loss(reference, *key) for key in keys) / len(keys)).backward()
            assert_same_gradients(model, reference)
            report_commit(manager)


def test_an_fsdp_hook_reduces_alone_together_and_through_a_kill(cluster):
    survivor = cluster.start(reduce_in_an_fsdp_hook, 0, 2)
    survivor.contributed(replicas=1)
    victim = cluster.start(reduce_in_an_fsdp_hook, 1, 2)
    for rank in victim:
        rank.wait_for("paused")
    victim.kill()
    survivor.contributed(step=victim.events()[-1]["step"] + 1, replicas=1)
    stop([survivor])
    assert len(survivor.events("refused")) == 1 and len(survivor.events(replicas=2)) == 2
    line = survivor[0].wait_for_text("was not committed")
    assert "r1" in line and "enough replicas" in line


def log_between_steps():
    with Manager() as manager:
        group = ManagedProcessGroup(manager)
        assert manager.start_step() and manager.should_commit()
        if me() == 1:
            pause()
        emit("waiting")
        work = dist.all_reduce(torch.ones(1), group=group, async_op=True)
        assert len(work.get_future().wait()) == 1
        assert not work.wait()


def test_a_peer_that_dies_between_steps_is_logged_and_raises_nothing(new_cluster):
    survivor, victim = new_cluster(min_replicas=2).start_all(log_between_steps, 2)
    survivor[0].wait_for("waiting")
    victim.kill()
    assert wait([survivor])[0][0].output.count("a collective between steps failed") == 1
