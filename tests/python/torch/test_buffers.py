"""Every buffer and parameter arrives or is named, and sync_buffers keeps buffers alike."""

import os
import time

import pytest
import torch
from torch import nn

from cluster import on_replicas, stop
from lightship import StateError, UsageError, _codec
from lightship.torch import Checkpoints, Replica, _pieces
from lightship.torch._buffers import Buffers
from lightship.torch._model import Model
from training import (
    loss,
    me,
    report_commit,
    rows,
    scratch,
    sgd,
    shard,
    small_model,
    until_stopped,
    warnings_of,
)

pytestmark = pytest.mark.core


def holding(persistent=True, **buffers):
    inner = nn.Linear(1, 1)
    for name, buffer in buffers.items():
        inner.register_buffer(name, buffer, persistent)
    return nn.Sequential(inner)


def carry(source, target, change=lambda saved: None, train=lambda: None):
    piece = _pieces.of_model("model", Model(source))["model_local"]
    train()
    saved = piece.save()
    change(saved)
    tree, buffers = _codec.encode(saved, "model")
    received = _codec.decode(tree, [buffer for _, buffer in buffers])
    _pieces.of_model("model", Model(target))["model_local"].load(received)
    return target


@pytest.mark.parametrize("persistent", [True, False])
def test_a_buffer_that_one_side_lacks_is_carried_over_or_named(persistent):
    ones = torch.ones(2)
    for target in (holding(), holding(persistent, x=None)):
        carried = carry(holding(persistent, x=ones), target)
        assert torch.equal(carried[0].x, ones)
        assert ("0.x" in carried.state_dict()) == persistent
    assert carry(holding(persistent, x=None), holding(persistent, x=ones))[0].x is None
    with pytest.raises(StateError, match=r"'0\.x' is only here"):
        carry(holding(), holding(persistent, x=ones))
    with pytest.raises(StateError, match=r"'1\.0\.x' is only in the state to be loaded"):
        carry(holding().append(holding(persistent, x=ones)), holding())


def test_a_persistent_buffer_of_another_shape_is_named():
    with pytest.raises(RuntimeError, match=r"size mismatch for 0\.x"):
        carry(holding(x=torch.ones(2)), holding(x=torch.ones(3)))


def test_a_buffer_is_loaded_in_place_where_it_can_be():
    target = holding(False, x=(kept := torch.zeros(2)), y=nn.Parameter(torch.zeros(1)))
    with torch.inference_mode():
        target[0].register_buffer("z", torch.zeros(1))
    source = holding(x=torch.ones(2), y=nn.Parameter(torch.ones(1)), z=torch.ones(1))
    assert carry(source, target)[0].x is kept
    assert all(buffer.eq(1).all() for buffer in target.buffers())


def test_a_buffer_that_was_replaced_is_replaced_again_and_its_aliases_stay():
    source, target = (holding(x=(shared := torch.zeros(2)), y=shared) for _ in range(2))
    carry(source, target, train=lambda: setattr(source[0], "x", torch.ones(3)))
    assert (target[0].x.tolist(), target[0].y.tolist()) == ([1, 1, 1], [0, 0])


def test_a_constant_that_was_built_differently_is_named(caplog):
    source = holding(False, base=torch.ones(2), mask=torch.ones(2), same=torch.ones(1))
    target = holding(False, base=torch.zeros(2), mask=torch.zeros(4), same=torch.ones(1))
    carry(source, target)
    assert (target[0].base.tolist(), target[0].mask.tolist()) == ([1, 1], [0] * 4)
    assert [message.split("'")[1] for message in caplog.messages] == ["0.base", "0.mask"]


def test_a_module_that_was_put_in_eval_mode_stays_so():
    source, target = holding(), holding()
    assert not carry(source, target, train=source[0].eval)[0].training and target.training
    assert carry(source := holding(), holding(), train=source.eval)[0].training


def test_state_of_the_first_release_leaves_unlisted_buffers_alone():
    source = torch.compile(holding(x=torch.ones(1)), backend="eager")
    target = holding(x=torch.zeros(1))
    target.register_buffer("cache", torch.zeros(1), persistent=False)
    carry(source, target, lambda saved: saved.pop("unlisted"))
    assert (target[0].x.item(), target.cache.item()) == (1, 0)


def train_with_a_meta_buffer():
    model = holding(False, x=torch.ones(1, device="meta"))
    with Replica(model, sgd(model)) as replica:
        assert replica.start_step() and replica.commit()


def test_an_unlisted_buffer_that_cannot_be_carried_gets_a_warning(cluster):
    for replica in cluster.run(train_with_a_meta_buffer, 2):
        (warning,) = warnings_of(replica)
        assert "buffer '0.x'" in warning


@on_replicas(2)
def test_parameters_that_come_and_go_are_reduced_and_saved():
    model = nn.ModuleDict({"first": small_model()})
    optimizer = sgd(model)
    checkpoints = Checkpoints(scratch() / "saved", every=100)
    with Replica(model, optimizer, checkpoints=checkpoints, audit_every=1) as replica:
        for step in replica.steps(6):
            model.zero_grad()
            for batch in replica.batches():
                sum(loss(part, batch) for part in model.values()).backward()
            assert replica.commit()
            optimizer.step()
            if step == 2:
                model["second"] = small_model(1)
                optimizer.add_param_group({"params": model["second"].parameters()})
    assert not torch.equal(model["second"][0].weight, small_model(1)[0].weight)
    if replica.is_primary:
        model = nn.ModuleDict({"first": small_model()})
        options = {"checkpoints": checkpoints, "run_id": "again", "min_replicas": 1}
        missing = pytest.raises(StateError, match=r"'second\.0\.weight' is missing here")
        with Replica(model, sgd(model), **options) as replica, missing:
            replica.start_step()


def train_with_statistics(sync_buffers):
    model = small_model()
    model.insert(0, nn.BatchNorm1d(3, affine=False).double())
    model.register_buffer("history", torch.zeros(0), persistent=False)
    optimizer = sgd(shard(model), lr=0.01)
    with Replica(model, optimizer, sync_buffers=sync_buffers, batches_per_replica=2) as replica:
        computed = []
        for _ in until_stopped(replica):
            optimizer.zero_grad()
            for batch in replica.batches():
                loss(model, batch).backward()
                model.history = torch.full((1 + batch % 7,), me())
                assert batch not in computed
                computed.append(batch)
            if replica.commit():
                optimizer.step()
                buffers = [buffer.tolist() for buffer in model.buffers()]
                report_commit(replica, buffers=buffers, primary=replica.is_primary)


@pytest.mark.parametrize(("sync_buffers", "ranks"), [(True, 1), (True, 2), (False, 1)])
def test_sync_buffers_gives_all_the_primarys_and_a_death_costs_no_batch(
    cluster, sync_buffers, ranks
):
    replicas = []
    for index in range(3):
        replicas.append(
            cluster.start(train_with_statistics, index, ranks, sync_buffers=sync_buffers)
        )
        replicas[-1].contributed(replicas=index + 1)
    step = replicas[2].contributed(replicas=3)["step"]
    for index in (1, 0):
        replicas[index][0].wait_for("commit", step=step + 1)
    replicas[0].kill()
    replicas[2][0].wait_for("commit", lambda event: event["step"] > step, replicas=2)
    _, second, third = replicas[0], *stop(replicas[1:])
    for pair, at in ((replicas, step), ([second, third], third.events()[-1]["step"])):
        first, *others = (replica.events(step=at)[0]["buffers"] for replica in pair)
        assert [each == first for each in others] == [sync_buffers] * len(others)
        assert set(first[0]) == {replicas.index(pair[0])}


@on_replicas(3)
def test_no_replica_can_leave_before_the_slowest_has_the_primarys_buffers():
    """Closing without finishing counts as a failure, which would cancel the others' broadcast."""
    model = holding(x=torch.zeros(1))
    arrived, restore = scratch() / "arrived", Buffers.restore

    def restore_slowly(*arguments):
        time.sleep(0.3)
        restore(*arguments)
        arrived.touch()

    with Replica(model, sgd(model), sync_buffers=True) as replica:
        assert replica.start_step()
        model[0].x.fill_(1 + replica.process_group.rank)
        if replica.process_group.rank == 2:
            Buffers.restore = restore_slowly
        assert replica.commit()
        assert arrived.exists()
    assert model[0].x.item() == 1


def train_with_sync_batch_norm(training):
    model = nn.Sequential(nn.SyncBatchNorm(3)).double()
    with Replica(model, sgd(model)) as replica:
        model.train(training)
        assert replica.start_step()
        model(rows(me())).sum().backward()
        if training and os.environ["LIGHTSHIP_MIN_REPLICAS"] == "2":
            with pytest.raises(UsageError, match=r"0 is a SyncBatchNorm.*sync_buffers"):
                replica.commit()
        else:
            assert replica.commit()


@pytest.mark.parametrize(
    ("count", "training", "warned"), [(2, True, 0), (2, False, 0), (1, True, 1)]
)
def test_sync_batch_norm_is_refused_where_it_would_be_wrong(cluster, count, training, warned):
    replicas = cluster.run(train_with_sync_batch_norm, count, training=training)
    assert sum("SyncBatchNorm" in line for line in warnings_of(replicas[0])) == warned


class Key(str):
    """A key of a state dict that counts how often any is held against a module's prefix."""

    __slots__ = ()
    comparisons = 0

    def startswith(self, prefix):
        Key.comparisons += 1
        return super().startswith(prefix)


def test_loading_buffers_does_not_compare_each_key_with_each_module():
    def wide(value):
        return nn.ModuleList(holding(x=torch.full((1,), value)) for _ in range(200))

    def count_comparisons(module, entries, *_):
        for key in list(entries):
            entries[Key(key)] = entries.pop(key)

    target = wide(0.0)
    target.register_load_state_dict_pre_hook(count_comparisons)
    Key.comparisons = 0
    assert all(block[0].x.item() == 1 for block in carry(wide(1.0), target))
    assert Key.comparisons <= 10 * len(target)


def test_loading_buffers_calls_a_models_hooks_and_its_own_load_state_dict():
    calls = []

    class Own(nn.Sequential):
        def load_state_dict(self, *arguments, **keywords):
            calls.append("own")
            return super().load_state_dict(*arguments, **keywords)

    def before(module, entries, prefix, metadata, *_):
        calls.append((prefix, metadata["version"], sorted(entries)))
        entries[f"{prefix}running_mean"] += 5

    for kind, first in (nn.Sequential, []), (Own, ["own"]):
        calls.clear()
        source, target = (
            kind(holding(x=torch.ones(1)), nn.BatchNorm1d(1, affine=False)) for _ in range(2)
        )
        target[1].register_load_state_dict_pre_hook(before)
        target.register_load_state_dict_post_hook(lambda m, keys: calls.append(keys.missing_keys))
        assert carry(source, target)[1].running_mean.item() == 5
        norm = ["1.num_batches_tracked", "1.running_mean", "1.running_var"]
        assert calls == [*first, ("1.", 2, norm), ["0.0.weight", "0.0.bias"]]
