"""Each mistake raises at once, and says what to do."""

import os

import pytest
import torch
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader

from cluster import on_replicas
from lightship import StateError, UsageError
from lightship.torch import Checkpoints, DiLoCo, Loader, LocalSGD, Replica
from training import join_ranks, loss, me, scratch, sgd, shard, small_model

# Whatever is refused with these has been refused before waiting for a lighthouse.
NOWHERE = {"address": "unix:no-lighthouse.sock", "lighthouse_timeout": 0.1}


def refused(match):
    return pytest.raises(UsageError, match=match)


@on_replicas(1)
def test_an_update_without_a_commit():
    model = small_model()
    optimizer = sgd(model)
    before = model[0].weight.clone()
    remedy = r"without a commit; put it under `if replica.commit\(\):`"
    with Replica(model, optimizer) as replica:
        for veto in (False, True, False):
            assert replica.start_step()
            loss(model, 0).backward()
            with refused(remedy):
                optimizer.step()
            with refused(remedy):
                replica.clip_grad_norm_(1.0)
            with refused(r"commit\(\)"):
                replica.should_commit()
            if veto:
                replica.report_error("on purpose")
                assert not replica.commit() and model[0].weight.grad is None
                with refused(remedy):
                    optimizer.step()
            else:
                assert replica.commit()
        with refused("outside a step"):
            replica.commit()
    assert torch.equal(model[0].weight, before)
    optimizer.step()  # Closing has taken the hooks off.
    assert not torch.equal(model[0].weight, before)


@on_replicas(1)
def test_a_scheduler_stepped_without_a_commit():
    model = small_model()
    optimizer = sgd(model)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    with Replica(model, optimizer, state={"lr": scheduler}) as replica:
        with refused("'lr' was stepped after a refusal.*under `if replica.commit"):
            for step in replica.steps(3):
                if step == 1:
                    replica.report_error("on purpose")
                if replica.commit():
                    optimizer.step()
                scheduler.step()
        assert replica.step == 1


@on_replicas(1)
def test_models_that_cannot_be_trained():
    other = sgd(small_model())
    for model, match in [
        (nn.Sequential(nn.Embedding(3, 2, sparse=True)), "0 has sparse gradients.*sparse=False"),
        (nn.LazyLinear(2), "'weight' has no values yet.*one forward pass"),
        (nn.Linear(2, 2, device="meta"), "'weight' has no values yet.*to_empty"),
        (small_model(), r"shape \(5, 3\) is not in the model.*after fully_shard"),
        (small_model().parameters(), "must be a torch Module or a list"),
    ]:
        with refused(match):
            Replica(model, other, **NOWHERE)
    model = nn.Linear(2, 2, dtype=torch.complex64)
    with refused("'weight' is torch.complex64.*view_as_real"):
        Replica(model, sgd(model), **NOWHERE)


@on_replicas(2)
def test_a_sparse_gradient_is_refused_by_name_and_vetoes_the_step():
    model = nn.ParameterDict({"table": torch.zeros(4, 2)})
    with Replica(model, sgd(model)) as replica:
        assert replica.start_step()
        nn.functional.embedding(torch.tensor([1]), model.table, sparse=me() == 0).sum().backward()
        if me() == 0:
            with refused("gradient 'table': the tensor is sparse.*dense"):
                replica.commit()
        else:
            assert not replica.commit() and "sparse" in replica.last_error
        for _ in replica.steps(1):
            assert replica.commit()


@on_replicas(1)
def test_a_parameter_that_only_the_optimizer_knows():
    model = small_model()
    optimizer = sgd(model)
    with Replica(model, optimizer) as replica:
        assert replica.start_step()
        optimizer.add_param_group({"params": [nn.Parameter(torch.zeros(7))]})
        with refused(r"shape \(7,\) is not in the model"):
            replica.commit()


class Holder:
    def state_dict(self):
        return {"inner": [1, {"file": open}]}

    def load_state_dict(self, state):
        raise AssertionError


@on_replicas(1)
def test_state_that_cannot_be_carried():
    model = small_model()
    with pytest.raises(StateError, match=r"mine\['inner'\]\[1\]\['file'\].*save it as numbers"):
        Replica(model, sgd(model), state={"mine": Holder()}, **NOWHERE)
    for state, match in [
        ({"count": 3}, "'count' is a int.*register_state"),
        ({"optimizer": torch.zeros(1)}, "'optimizer' is in use"),
        ([Holder()], "must be a dict"),
    ]:
        with refused(match):
            Replica(model, sgd(model), state=state, **NOWHERE)


@on_replicas(1)
def test_use_from_a_forked_child():
    model = small_model()
    with Replica(model, sgd(model)) as replica:
        for _ in replica.steps(3):
            if (child := os.fork()) == 0:
                for call in (replica.commit, replica.batches, replica.start_step):
                    with refused("fork"):
                        call()
                replica.close()
                os._exit(0)
            assert os.waitpid(child, 0)[1] == 0
            loss(model, 0).backward()
            assert replica.commit()


@on_replicas(1, ranks=2)
def test_several_ranks_with_no_replica_name():
    model = shard(small_model())
    del os.environ["LIGHTSHIP_REPLICA"]
    with refused("LIGHTSHIP_REPLICA"):
        Replica(model, sgd(model))


@pytest.mark.parametrize("partly", [False, True])
@on_replicas(1, ranks=2)
def test_several_ranks_with_a_model_that_nothing_shards(partly):
    model, mesh = small_model(), join_ranks()
    if partly:
        fully_shard(model[0], mesh=mesh)
    with refused(f"'{3 if partly else 0}.weight' is sharded over 1.*fully_shard to the root"):
        Replica(model, sgd(model))


@on_replicas(1, ranks=2)
def test_loaders_that_cannot_work():
    model = shard(small_model())
    with Replica(model, sgd(model)) as replica:
        for dataset, size, options, match in [
            (range(8), 3, {}, "multiple of 2"),
            ([], 2, {}, "empty"),
            (iter(range(8)), 2, {}, r"len\(\) and indexing.*replica.batches"),
            (DataLoader(range(8)), 2, {}, "not this DataLoader"),
            (range(8), 2, {"drop_last": True}, "takes no drop_last"),
        ]:
            with refused(match):
                Loader(replica, dataset, size, **options)
        with refused("only during a step"):
            list(Loader(replica, range(8), 2))


@on_replicas(1)
def test_diloco_settings_that_cannot_work():
    model = small_model()
    inner, outer = sgd(model), sgd(model)
    for options, match in [
        ({"sync_every": 0}, "positive multiple"),
        ({"fragments": 3}, "multiple of the number of fragments, 3"),
        ({"fragments": 5}, "from 1 to 4"),
        ({"fragments": [model[0]]}, "'3.weight' is in 0 fragments"),
        ({"fragments": [model, model[0]]}, "'0.weight' is in 2 fragments"),
        ({"global_batches": 4}, "use batches_per_replica"),
        ({"heal": "overlapped"}, "'blocking'"),
    ]:
        with refused(match):
            DiLoCo(model, inner, outer, **{"sync_every": 4, **options, **NOWHERE})
    with refused("the same object"):
        DiLoCo(model, inner, inner, sync_every=4, **NOWHERE)
    with refused("'3.weight' is trained but would never be synchronised"):
        DiLoCo(model, inner, sgd(model[0]), sync_every=4, **NOWHERE)


@on_replicas(1)
def test_checkpoint_settings_that_cannot_work():
    model = small_model()
    (scratch() / "file").touch()
    for checkpoints, match in [
        (Checkpoints(scratch() / "file/below", every=1), "cannot write checkpoints in"),
        (Checkpoints("nowhere://bucket/run", every=1), "a URL that fsspec knows"),
        (Checkpoints(scratch(), every=0), "every is 0"),
        (str(scratch()), r"Checkpoints\(directory, every="),
    ]:
        with refused(match):
            LocalSGD(model, sgd(model), sync_every=1, checkpoints=checkpoints, **NOWHERE)
