"""What goes round the reduction, or through it twice, is right, raises, or gets one warning."""

import gc
import weakref

import pytest
import torch
from torch.utils.data import DistributedSampler

from cluster import on_replicas, stop
from lightship import StateError
from lightship.torch import Checkpoints, Replica
from trainer import emit
from training import (
    assert_same_weights,
    loss,
    me,
    report_commit,
    scratch,
    sgd,
    shard,
    small_model,
    until_stopped,
    warnings_of,
)

pytestmark = pytest.mark.core


def accumulate(batches, until=None, vetoes=(), set_to_none=True):
    """Steps the optimizer after every fourth commit, and compares with one process."""
    model, reference = shard(small_model()), small_model()
    optimizer, vetoes = sgd(model, lr=0.01), set(vetoes)
    checkpoints = until and Checkpoints(scratch() / "saved", every=100)
    with Replica(model, optimizer, global_batches=batches, checkpoints=checkpoints) as replica:
        for step in replica.steps(until) if until else until_stopped(replica):
            for batch in replica.batches():
                loss(model, batch).backward()
            if step in vetoes:
                vetoes.remove(step)
                replica.report_error("on purpose")
            if replica.commit():
                if step % 4 == 3:
                    optimizer.step()
                    optimizer.zero_grad(set_to_none)
                report_commit(replica)
    optimizer = sgd(reference, lr=0.01)
    for window in range(replica.step // 4):
        optimizer.zero_grad()
        for batch in range(4 * batches * window, 4 * batches * (window + 1)):
            (loss(reference, batch) / batches).backward()
        optimizer.step()
    assert_same_weights(model, reference)


@pytest.mark.parametrize(
    ("ranks", "heal", "batches", "set_to_none"),
    [(1, "overlapped", 3, True), (1, "blocking", 1, False), (2, "overlapped", 3, False)],
)
def test_gradients_add_up_over_commits_through_joins_and_kills(
    new_cluster, ranks, heal, batches, set_to_none
):
    cluster = new_cluster(heal=heal)
    options = {"batches": batches, "set_to_none": set_to_none}
    first = cluster.start(accumulate, 0, ranks, vetoes=[1, 2, 7], **options)
    first.contributed()
    for _ in range(4):
        other = cluster.start(accumulate, 1, ranks, **options)
        other.contributed(step=other.contributed()["step"] + 5)
        other.kill()
    last = cluster.start(accumulate, 1, ranks, **options)
    last.contributed(step=last.contributed()["step"] + 5)
    assert not any(map(warnings_of, stop([first, last])))


def test_gradients_add_up_over_commits_through_a_resume(new_cluster):
    for until in (1, 6, 12):
        new_cluster().run(accumulate, 2, batches=3, until=until)


ZEROINGS = ["top", "top in place", "through data", "each batch", "late", "late in place"]


def zero_and_skip(how):
    """However the loop zeroes, the gradient of a step whose update it skipped does not linger."""
    model, reference = shard(small_model()), small_model()
    optimizers = sgd(model), sgd(reference)

    def zero(at):
        if how == "through data" and at == "top":
            for parameter in (p for p in model.parameters() if p.grad is not None):
                parameter.grad.data.zero_()
        elif how.startswith(at):
            optimizers[0].zero_grad(set_to_none="in place" not in how)

    with Replica(model, optimizers[0], global_batches=1) as replica:
        for step in replica.steps(5):
            zero("top")
            for batch in replica.batches():
                zero("each batch")
                value = loss(model, batch)
                zero("late")
                value.backward()
            assert replica.commit()
            optimizers[1].zero_grad()
            loss(reference, step).backward()
            for optimizer in optimizers * (step != 2):
                optimizer.step()
    assert_same_weights(model, reference)


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("how", ZEROINGS)
def test_zeroing_in_any_way_is_not_taken_for_adding_up(cluster, how, ranks):
    assert not any(map(warnings_of, cluster.run(zero_and_skip, 2, ranks, how=how)))


def go_round(how):
    model = small_model()
    optimizer = sgd(model)

    def closure():
        # A penalty is the same on all replicas, and a batch's loss is not.
        (loss(model, me()) if how != "penalty" else model[0].weight.square().sum()).backward()

    with Replica(model, optimizer, audit_every=0) as replica:
        try:
            for step in replica.steps(6 if how == "last" else 9):
                optimizer.zero_grad()
                for batch in replica.batches():
                    loss(model, batch).backward()
                if how == "early" and step >= 5:
                    with torch.no_grad():
                        model[0].bias -= model[0].bias.grad
                if replica.commit():
                    if how == "second backward" and step >= 5:
                        closure()
                    closes = how in ("closure", "penalty", "last") and step >= 5
                    optimizer.step(closure if closes else None)
        except StateError as error:
            emit("refused", text=str(error), step=replica.step)


@pytest.mark.parametrize("how", ["closure", "second backward", "early", "last", "penalty"])
def test_an_update_from_local_gradients_raises_at_once_even_with_audits_off(cluster, how):
    for replica in cluster.run(go_round, 2, how=how):
        cause = "changed before commit()" if how == "early" else "as in a closure"
        assert sum(cause in line for line in warnings_of(replica)) == 1
        refusals = [(e["step"], "differs" in e["text"]) for e in replica.events("refused")]
        assert refusals == ([] if how == "penalty" else [(6, True)])


def ported_loop(mistake):
    model = small_model(dropout=0.5 if mistake == "sampler" else 0)
    torch.manual_seed(me())
    optimizer, temperature = sgd(model), torch.ones((), requires_grad=True)
    other = torch.optim.SGD([temperature], lr=0.1)
    sampler = DistributedSampler(range(9), 1, 0) if mistake == "sampler" else None
    with Replica(model, optimizer) as replica:
        for step in replica.steps(4):
            if mistake == "decay" and step:
                torch._foreach_mul_([p.grad for p in model.parameters()], 0.5)
            elif mistake != "no zero_grad":
                optimizer.zero_grad()
            same = sampler or mistake == "same data"
            (temperature * loss(model, step, 0 if same else me())).backward()
            if mistake == "clip":
                torch.nn.utils.clip_grad_norm_(model.parameters(), 1000)
            if replica.commit():
                torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
                optimizer.step()
                if mistake == "other optimizer":
                    other.step()


@pytest.mark.parametrize(
    ("mistake", "remedy"),
    [
        (None, None),
        ("sampler", "lightship.torch.Loader"),
        ("same data", "lightship.torch.Loader"),
        ("clip", "replica.clip_grad_norm_()"),
        ("no zero_grad", "optimizer.zero_grad()"),
        ("decay", "right after that commit"),
        ("other optimizer", "pass it and its modules to Replica"),
    ],
)
def test_a_ported_loop_gets_one_warning_for_its_mistake(cluster, mistake, remedy):
    for replica in cluster.run(ported_loop, 2, mistake=mistake):
        assert [remedy in line for line in warnings_of(replica)] == [True] * bool(mistake)


def clip_shards():
    model = shard(small_model())
    with Replica(model, sgd(model)) as replica:
        for _ in replica.steps(1):
            for batch in replica.batches():
                loss(model, batch).backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1e-3)
            assert replica.commit()


def test_clipping_shards_before_the_commit_gets_the_warning_too(cluster):
    (warning,) = warnings_of(cluster.run(clip_shards, ranks=2)[0])
    assert "replica.clip_grad_norm_()" in warning


def test_a_replica_that_comes_after_the_end_is_told_that_it_lacks_the_result(new_cluster):
    cluster = new_cluster(run_id="once")
    cluster.run(ported_loop, mistake=None)
    (warning,) = warnings_of(cluster.start(ported_loop, 1, mistake=None).wait())
    assert "that of step 0" in warning and 'replica.outcome == "finished"' in warning


@pytest.mark.parametrize("how", ["copy", "data", "zero between passes", "backbone"])
@on_replicas(2)
def test_a_loop_that_writes_over_its_gradients_keeps_none(how):
    def compute(model, optimizer, step):
        parameters = list(model.parameters())
        if how == "backbone":  # Only the last layer is in the optimizer.
            optimizer.zero_grad()
        elif how == "zero between passes":
            loss(model, -1).backward()
            for parameter in parameters:
                parameter.grad.data.zero_()
        else:
            for p, g in zip(
                parameters, torch.autograd.grad(loss(model, step), parameters), strict=True
            ):
                if p.grad is None:
                    p.grad = g
                elif how == "copy":
                    p.grad.copy_(g)
                else:
                    p.grad.data = g
            return
        loss(model, step).backward()

    models = small_model(), small_model()
    optimizers = [sgd(each[3] if how == "backbone" else each) for each in models]
    with Replica(models[0], optimizers[0], global_batches=1, audit_every=1) as replica:
        for step in replica.steps(6):
            for _ in replica.batches():
                compute(models[0], optimizers[0], step)
            assert replica.commit()
            compute(models[1], optimizers[1], step)
            for optimizer in optimizers * (step != 2):
                optimizer.step()
    assert_same_weights(*models)


@pytest.mark.filterwarnings("ignore:Using backward")
@pytest.mark.parametrize("how", ["create_graph", "rebind", "never zero"])
@on_replicas(3)
def test_other_ways_of_adding_up(how):
    models = small_model(), small_model()
    optimizers = [sgd(each, lr=0.01) for each in models]
    with Replica(models[0], optimizers[0], global_batches=2) as replica:
        for step in replica.steps(8):
            for batch in replica.batches():
                loss(models[0], batch).backward(create_graph=how == "create_graph")
            assert replica.commit()
            ((loss(models[1], 2 * step) + loss(models[1], 2 * step + 1)) / 2).backward()
            for model, optimizer in zip(models, optimizers, strict=True):
                for parameter in model.parameters() if how == "rebind" else ():
                    parameter.grad = parameter.grad.clamp(-1, 1)
                if step % 2 or how == "never zero":
                    optimizer.step()
                if step % 2 and how != "never zero":
                    optimizer.zero_grad()
    assert_same_weights(*models)


class Noisy(torch.optim.Optimizer):
    def step(self):
        self.state["updates"] = self.state.get("updates", 0) + 1
        self.param_groups[0]["params"][0].data += torch.rand(())


@pytest.mark.parametrize("own_data", [False, True])
@on_replicas(2)
def test_with_a_seed_all_replicas_draw_alike_after_a_commit(own_data):
    model = small_model()
    torch.manual_seed(me())
    optimizer = Noisy(model.parameters(), {})

    def assert_differs(drawn):
        largest = drawn.clone()
        assert replica.allreduce(drawn).wait() and replica.allreduce(largest, "max").wait()
        assert drawn != 2 * largest

    with Replica(model, optimizer, seed=1, audit_every=1) as replica:
        for _ in replica.steps(4):
            for _ in [0] if own_data else replica.batches():
                assert_differs(torch.rand(1))
            assert replica.commit()
            optimizer.step()
            if own_data:
                assert_differs(torch.rand(1))  # That could be the next batch.
            else:
                model[0].bias.data += torch.rand(5)


class Opaque(torch.Tensor):
    @classmethod
    def __torch_dispatch__(cls, *_):
        raise NotImplementedError


@on_replicas(1)
def test_state_that_cannot_be_carried_is_refused_at_the_update_that_makes_it():
    model = small_model()
    optimizer, notes = sgd(model), {}
    with Replica(model, optimizer) as replica:
        replica.register_state("notes", save=lambda: notes, load=notes.update)
        assert replica.start_step() and replica.commit()
        optimizer.state[model[0].bias]["packed"] = torch.Tensor._make_subclass(
            Opaque, torch.ones(1)
        )
        with pytest.raises(StateError, match=r"\['packed'\].*Opaque.*__tensor_flatten__"):
            optimizer.step()
        optimizer.state.clear()
        notes["file"] = open
        with pytest.raises(StateError, match=r"notes\['file'\]"):
            replica.start_step()


def train_with_a_schedule(registered):
    model = small_model()
    optimizer = sgd(model)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    checkpoints = Checkpoints(scratch() / "saved", every=9)
    state = {"scheduler": scheduler} if registered else {}
    update = torch.compile(optimizer.step, backend="eager")
    with Replica(model, optimizer, state=state, checkpoints=checkpoints) as replica:
        for step in replica.steps(2):
            optimizer.zero_grad()
            loss(model, step).backward()
            assert replica.commit()
            update()


@pytest.mark.parametrize("registered", [True, False])
def test_a_scheduler_that_a_checkpoint_would_lack_gets_a_warning(cluster, registered):
    warnings = warnings_of(cluster.run(train_with_a_schedule, registered=registered)[0])
    assert ["start it afresh" in line for line in warnings] == [True] * (not registered)


@on_replicas(1)
def test_a_replica_that_is_dropped_unclosed_leaves_its_job():
    model = small_model()
    gone = weakref.ref(Replica(model, sgd(model)))
    del model
    gc.collect()
    assert gone() is None
    sgd(small_model()).step()
