"""What Replica.commit leaves in .grad, against one process that sees all the data."""

import math
import os

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

from cluster import on_replicas, wait
from harness import wait_until
from lightship.torch import Replica
from lightship.torch._releases import RELEASE
from trainer import emit
from training import (
    assert_same_gradients,
    assert_same_weights,
    bytes_sent,
    die,
    join_ranks,
    loss,
    losses,
    me,
    rows,
    scratch,
    sgd,
    shard,
    small_model,
    whole,
)


def follow(model, reference, compute, steps, batches=2, **options):
    """Trains both, and compares them in every step. Returns the reasons for refusals.

    compute(model, step, batch, rank) runs one micro-batch's backward.
    """
    optimizers = sgd(model), sgd(reference)
    refusals = []
    with Replica(model, optimizers[0], global_batches=batches, **options) as replica:
        ranks = replica.ranks_per_replica
        for step in replica.steps(steps):
            optimizers[0].zero_grad()
            for batch in replica.batches():
                compute(model, step, batch, replica.rank)
            if not replica.commit():
                refusals.append(replica.last_error)
                continue
            optimizers[1].zero_grad()
            for batch in range(step * batches, (step + 1) * batches):
                for rank in range(ranks):
                    compute(reference, step, batch, rank)
            for parameter in reference.parameters():
                if parameter.grad is not None:
                    parameter.grad /= batches * ranks
            assert_same_gradients(model, reference)
            for optimizer in optimizers:
                optimizer.step()
    assert_same_weights(model, reference)
    return refusals


def plainly(model, step, batch, rank):
    loss(model, batch, rank).backward()


@pytest.mark.core
@on_replicas(3)
def test_it_matches_stock_ddp():
    store = dist.FileStore(str(scratch() / "ddp"), 3)
    dist.init_process_group("gloo", store=store, rank=me(), world_size=3)
    model, stock = small_model(), DistributedDataParallel(small_model())
    ours, theirs = (torch.optim.SGD(m.parameters(), 0.1, momentum=0.9) for m in (model, stock))
    with Replica(model, ours, bucket_bytes=16) as replica:
        for step in replica.steps(20):
            ours.zero_grad()
            theirs.zero_grad()
            loss(model, step, me()).backward()
            loss(stock, step, me()).backward()
            assert replica.commit()
            expected = nn.utils.get_total_norm([p.grad for p in stock.parameters()]).item()
            assert replica.grad_norm() == pytest.approx(expected, rel=1e-10)
            ours.step()
            theirs.step()
    assert_same_weights(model, stock)
    dist.barrier()


@pytest.mark.core
@on_replicas(2, ranks=2)
def test_sharded_replicas_accumulate_like_one_process():
    assert follow(shard(small_model()), small_model(), plainly, 4, batches=5, bucket_bytes=8) == []


@on_replicas(3)
def test_a_replica_with_no_batch_gets_the_result():
    assert follow(small_model(), small_model(), plainly, 3, batches=2) == []


@pytest.mark.parametrize("replicas", [2, 3])
@pytest.mark.parametrize("op", ["sum", "avg"])
@pytest.mark.parametrize("predivide", [1, 4])
@on_replicas(None)
def test_every_dtype_and_layout_is_reduced_exactly(op, predivide):
    dtypes = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
    values = [torch.zeros(shape, dtype=t) for t in dtypes for shape in ((), (0,), (2, 3))]
    values.append(torch.zeros(3, 2).t())
    values.append(torch.zeros(1, 2, 3, 2).to(memory_format=torch.channels_last))
    model = nn.ParameterList(values)
    with Replica(model, sgd(model), op=op, predivide=predivide, bucket_bytes=12) as replica:
        for _ in replica.steps(2):
            model.zero_grad()
            ramps = [torch.arange(1, p.numel() + 1).view(p.shape).to(p.dtype) for p in model]
            for parameter, ramp in zip(model, ramps, strict=True):
                (parameter * ramp * (me() + 1)).sum().backward()
            assert replica.commit()
            count = replica.num_participants
            factor = count * (count + 1) / 2 / (count if op == "avg" else 1)
            for parameter, ramp in zip(model, ramps, strict=True):
                assert torch.equal(parameter.grad, ramp * factor)


@pytest.mark.core
@on_replicas(2)
def test_an_expert_that_nobody_used_keeps_no_gradient():
    def experts():
        return nn.ModuleList(small_model(seed) for seed in range(3))

    def compute(model, step, batch, rank):
        loss(model[batch % 2], batch).backward()

    model = experts()
    follow(model, experts(), compute, 3, bucket_bytes=8)
    assert [expert[0].weight.grad is None for expert in model] == [False, False, True]


@pytest.mark.core
@on_replicas(2)
def test_a_received_gradient_is_laid_out_as_its_parameter():
    model = nn.Conv2d(2, 3, 2).to(memory_format=torch.channels_last)
    ramp = torch.arange(24.0).view(3, 2, 2, 2)
    with Replica(model, sgd(model), op="sum") as replica:
        for _ in replica.steps(1):
            if me() == 0:
                (model.weight * ramp).sum().backward()
            assert replica.commit()
    assert torch.equal(model.weight.grad, ramp)
    assert model.weight.grad.stride() == model.weight.stride()


class Irregular(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.early, self.thawed, self.twin = map(small_model, range(4))
        self.twin[0].weight = self.body[0].weight
        self.thawed.requires_grad_(False)


@pytest.mark.core
@on_replicas(2)
def test_parameters_that_are_tied_unfrozen_later_or_only_in_the_first_micro_batch():
    def compute(model, step, batch, rank):
        model.thawed.requires_grad_(10 <= step < 12)
        parts = [model.body, model.thawed, model.twin] + [model.early] * (batch % 3 == 0)
        sum(loss(part, batch) for part in parts).backward()

    model = Irregular()
    assert follow(model, Irregular(), compute, 14, batches=6, bucket_bytes=8) == []
    assert not torch.equal(model.thawed[0].weight, Irregular().thawed[0].weight)


def weigh_by_tokens(divide_by=None):
    tokens = [10, 100, 0]
    model, reference = shard(small_model()), small_model()
    if divide_by:
        for unit in (model, model[0]):
            unit.set_gradient_divide_factor(divide_by)
            unit.set_force_sum_reduction_for_comms(True)
    all_were_in = False
    with Replica(model, sgd(model)) as replica:
        while replica.start_step():
            model.zero_grad()
            everyone = replica.num_participants == 3
            # The ranks get unequal parts, of which some are empty.
            mine = rows(me(), count=tokens[me()]).tensor_split(
                [3] * (replica.ranks_per_replica - 1)
            )
            losses(model, mine[replica.rank]).sum().backward()
            replica.add_weight(len(mine[replica.rank]))
            if me() == 1 and all_were_in:
                die()
            assert replica.commit()
            alive = range(3) if replica.num_participants == 3 else (0, 2)
            if everyone:
                all_were_in = True
                reference.zero_grad()
                inputs = torch.cat([rows(index, count=tokens[index]) for index in alive])
                losses(reference, inputs).mean().backward()
                assert_same_gradients(model, reference)
                emit("checked", replicas=len(alive))
            if everyone and len(alive) == 2:
                replica.finish()


@pytest.mark.core
@pytest.mark.parametrize(("ranks", "divide_by"), [(1, None), (2, None), (2, 1.0)])
def test_the_mean_is_weighted_by_tokens_before_and_after_a_loss(new_cluster, ranks, divide_by):
    if divide_by and RELEASE < (2, 8):
        pytest.skip("this PyTorch has no set_gradient_divide_factor")
    cluster = new_cluster(min_replicas=2)
    replicas = cluster.start_all(weigh_by_tokens, 3, ranks, divide_by=divide_by)
    for replica in wait(replicas[::2]):
        assert {event["replicas"] for event in replica.events("checked")} == {2, 3}


def wide_model():
    return nn.Sequential(nn.Linear(3, 256), nn.Linear(256, 256), nn.Linear(256, 1)).double()


@pytest.mark.core
@pytest.mark.parametrize("ranks", [1, 2])
def test_reduction_overlaps_the_last_backward(cluster, ranks):
    cluster.run(send_during_backward, 2, ranks)


def send_during_backward():
    model = shard(wide_model())
    torchs = bytes_sent()
    with Replica(model, sgd(model), batches_per_replica=2, bucket_bytes=1024) as replica:
        size = 256 * 256 * 8 // replica.ranks_per_replica

        def has_sent_most():
            return sum(bytes_sent(torchs).values()) - before > size * 0.9

        for step in replica.steps(3):
            before = sum(bytes_sent(torchs).values())
            for last, batch in enumerate(replica.batches()):
                inputs = rows(batch).requires_grad_()
                if step > 0 and last:  # Backward cannot end before the middle layer has left.
                    inputs.register_hook(lambda _: wait_until(has_sent_most) and None)
                model(inputs).sum().backward()
            assert replica.commit()


def count_bytes(micro_batches):
    model = shard(wide_model())
    torchs = bytes_sent()
    with Replica(model, sgd(model), batches_per_replica=micro_batches) as replica:
        sent = []
        for _ in replica.steps(4):
            model.zero_grad()
            for batch in replica.batches():
                loss(model, batch).backward()
                # Each micro-batch is scattered at once, so no rank holds a whole gradient.
                assert model[1].weight.grad.to_local().shape == (128, 256)
            assert replica.commit()
            sent.append(sum(bytes_sent(torchs).values()))
    emit("sent", per_step=(sent[3] - sent[1]) / 2)


def test_micro_batches_add_no_traffic_between_replicas(new_cluster):
    one, four = (
        new_cluster().run(count_bytes, 2, 2, micro_batches=count)[0].events("sent")[0]["per_step"]
        for count in (1, 4)
    )
    assert one == pytest.approx(128 * 256 * 8, rel=0.05)
    assert four == pytest.approx(one, rel=0.02)


@on_replicas(2, ranks=2)
def test_a_step_that_throws_in_a_micro_batch_leaves_nothing_behind():
    model, reference = shard(small_model()), small_model()
    faults = [3, 2] if me() == 0 else []

    def throw(_):
        raise ArithmeticError

    def train():
        for step in replica.steps(3):
            for position, batch in enumerate(replica.batches(), 1):
                inputs = rows(batch, replica.rank).requires_grad_()
                if step == 1 and faults and faults[-1] == position:
                    inputs.register_hook(throw)
                    faults.pop()
                losses(model, inputs).mean().backward()
            if replica.commit():
                keys = [(step * 6 + batch, rank) for batch in range(6) for rank in range(2)]
                (sum(loss(reference, *key) for key in keys) / 12).backward()
                assert_same_gradients(model, reference)
                model.zero_grad()
                reference.zero_grad()

    with Replica(model, sgd(model), global_batches=6, bucket_bytes=8) as replica:
        for _ in range(len(faults)):
            with pytest.raises(ArithmeticError):
                train()
        train()
        assert replica.step == 3


def change(model, how, batch, rank):
    if how == "backward":
        loss(model, batch, rank, 1).backward()
        return
    parameter = model[0].weight
    if how == "replace":
        parameter.grad = parameter.grad * 2
    elif how == "in place":
        parameter.grad.mul_(2)
    elif how == "data":
        parameter.grad.data.mul_(2)


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("how", ["backward", "replace", "in place", "data"])
@pytest.mark.parametrize("since", [0, 2])
def test_a_gradient_that_changes_after_its_hook_is_still_right(cluster, ranks, how, since):
    cluster.run(change_late, 2, ranks, how=how, since=since)


def change_late(how, since):
    model = shard(small_model())

    def compute(which, step, batch, rank):
        # The reference has other batches' gradients in .grad already.
        earlier = [p.grad for p in which.parameters()]
        which.zero_grad()
        plainly(which, step, batch, rank)
        if step >= since and batch % 2 == 0:
            change(which, how, batch, rank)
        for parameter, gradient in zip(which.parameters(), earlier, strict=True):
            if gradient is not None:
                parameter.grad += gradient

    refusals = follow(model, small_model(), compute, 5, bucket_bytes=8)
    # An edit that the first step sees costs nothing. One that starts later costs one attempt.
    assert len(refusals) == (since > 0)
    assert all("changed after its reduction had begun" in reason for reason in refusals)


@on_replicas(2)
def test_gradients_that_are_views_of_one_tensor_cost_no_attempt():
    def compute(which, step, batch, rank):
        # The backward pass of `cat` gives each parameter a slice, and they share a version counter.
        flat = torch.cat([parameter.flatten() for parameter in which.parameters()])
        (flat.sin().sum() * (1 + batch % 2)).backward()

    assert follow(small_model(), small_model(), compute, 4, bucket_bytes=8) == []


@on_replicas(2)
def test_a_layer_unfrozen_between_two_backward_passes_is_reduced():
    def pair():
        return nn.ModuleList([small_model(0), small_model(1).requires_grad_(False)])

    def compute(model, step, batch, rank):
        loss(model[0], batch).backward()
        if step >= 2:
            loss(model[1].requires_grad_(), batch).backward()

    assert len(follow(pair(), pair(), compute, 4, bucket_bytes=8)) == 1


@pytest.mark.core
@on_replicas(2)
def test_reentrant_checkpointing_with_a_shared_weight():
    def compute(model, step, batch, rank):
        inputs = rows(batch).requires_grad_()
        once = checkpoint(model, inputs, use_reentrant=True)
        checkpoint(model, inputs * once, use_reentrant=True).sum().backward()

    assert follow(small_model(), small_model(), compute, 3, bucket_bytes=8) == []


@pytest.mark.core
@on_replicas(2)
def test_a_compiled_model_trains_beside_a_plain_one():
    model = torch.compile(small_model(), backend="aot_eager") if me() else small_model()
    assert follow(model, small_model(), plainly, 3, bucket_bytes=8) == []


@on_replicas(2)
def test_lists_of_modules_and_optimizers():
    models, references = [small_model(me() + n) for n in (0, 5)], [small_model(), small_model()]
    optimizers = [sgd(model, momentum=0.5) for model in models]
    with Replica(models, optimizers, audit_every=1) as replica:
        for step in replica.steps(3):
            for model, reference in zip(models, references, strict=True):
                reference.load_state_dict(model.state_dict())
                model.zero_grad()
                reference.zero_grad()
                loss(model, step, me()).backward()
                ((loss(reference, step, 0) + loss(reference, step, 1)) / 2).backward()
            assert replica.commit()
            for model, reference, optimizer in zip(models, references, optimizers, strict=True):
                assert_same_gradients(model, reference)
                optimizer.step()


@pytest.mark.core
@on_replicas(2, ranks=2)
def test_bfloat16_compute_gives_full_precision_gradients():
    policy = MixedPrecisionPolicy(param_dtype=torch.bfloat16, reduce_dtype=torch.float32)
    model, reference = shard(small_model().float(), mp_policy=policy), small_model()
    with Replica(model, sgd(model)) as replica:
        for _ in replica.steps(1):
            losses(model, rows(me(), replica.rank).float()).mean().backward()
            assert replica.commit()
    (sum(loss(reference, index, rank) for index in (0, 1) for rank in (0, 1)) / 4).backward()
    expected = reference[0].weight.grad.float()
    torch.testing.assert_close(whole(model[0].weight.grad), expected, rtol=0.05, atol=0.005)


@pytest.mark.core
@pytest.mark.parametrize("offload", [False, True])
@on_replicas(1, ranks=3)
def test_shards_with_maxima_of_08_32_and_nothing_all_report_32(offload):
    model = nn.Linear(1, 2, bias=False).double()
    policy = {"offload_policy": CPUOffloadPolicy(pin_memory=False)} if offload else {}
    fully_shard(model, mesh=join_ranks(), **policy)
    gradient = torch.tensor([0.8, -3.2], dtype=torch.float64)
    with Replica(model, sgd(model)) as replica:
        for _ in replica.steps(1):
            (model(torch.ones(1, dtype=torch.float64)) * gradient).sum().backward()
            assert replica.commit()
            assert replica.grad_norm("inf") == pytest.approx(3.2)
            assert replica.grad_norm(1) == pytest.approx(4)
            before = replica.clip_grad_norm_(1.6, math.inf)
            assert type(before) is float and before == pytest.approx(3.2)
            torch.testing.assert_close(whole(model.weight.grad).flatten(), gradient / 2)


@on_replicas(2, ranks=2)
def test_a_rank_with_no_gradients_takes_part_in_the_norm():
    model, reference = small_model(), small_model()
    for each in (model, reference):
        each[0].requires_grad_(False)  # What is left has one row, which rank 0 holds.
    shard(model)
    with Replica(model, sgd(model)) as replica:
        for step in replica.steps(2):
            model.zero_grad()
            if step == 0:
                loss(model, 0).backward()
                loss(reference, 0).backward()
            assert replica.commit()
            if replica.rank == 1:
                model.zero_grad()
            gradients = torch.cat([p.grad.flatten() for p in reference[3].parameters()])
            for p in (1, 2, 3, math.inf):
                expected = gradients.norm(p).item() if step == 0 else 0
                assert replica.grad_norm(p) == pytest.approx(expected)


@pytest.mark.skipif(RELEASE < (2, 8), reason="this PyTorch cannot replicate shards on a CPU")
@on_replicas(1, ranks=4)
def test_a_norm_counts_replicated_shards_once():
    join_ranks()
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("copies", "shards"))
    model, reference = shard(small_model(), mesh=mesh), small_model()
    with Replica(model, sgd(model)) as replica:
        for _ in replica.steps(1):
            loss(model, int(os.environ["RANK"])).backward()
            (sum(loss(reference, rank) for rank in range(4)) / 4).backward()
            assert replica.commit()
            expected = nn.utils.get_total_norm([p.grad for p in reference.parameters()]).item()
            assert replica.clip_grad_norm_(expected / 2) == pytest.approx(expected)
            torch.testing.assert_close(whole(model[0].weight.grad), reference[0].weight.grad / 2)


@pytest.mark.core
@pytest.mark.parametrize("scaled", [False, True])
@on_replicas(2, ranks=2)
def test_an_infinity_in_one_shard_skips_the_update_on_every_rank(scaled):
    model = shard(small_model().float())
    optimizer = sgd(model)
    scaler = torch.amp.GradScaler("cpu", init_scale=1024.0, enabled=scaled)
    skipped = []
    with Replica(model, optimizer, scaler=scaler, audit_every=1) as replica:
        for step in replica.steps(4):
            optimizer.zero_grad()
            before = whole(model[0].weight).clone()
            scaler.scale(losses(model, rows(step, me()).float()).mean()).backward()
            if (step, me(), replica.rank) == (0, 1, 1):
                model[0].weight.grad.to_local()[0, 0] = math.inf
            assert replica.commit()
            norm = replica.clip_grad_norm_(100.0)
            assert norm == math.inf if step == 0 else norm < 100  # It has been unscaled.
            if scaled or math.isfinite(norm):
                scaler.step(optimizer)
                scaler.update()
            skipped.append(torch.equal(before, whole(model[0].weight)))
    assert skipped == [True, False, False, False]
    assert scaler.get_scale() == (512 if scaled else 1)
