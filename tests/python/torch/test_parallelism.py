"""Replicas with parallelism inside. all_parallelism.py has the layouts that take longer."""

import contextlib
import itertools
import logging
import shutil
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_module
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)
from torch.nn.parallel import DistributedDataParallel

from cluster import on_replicas
from lightship import StateError, UsageError, _codec
from lightship.torch import Checkpoints, Loader, LocalSGD, Replica, _random, _shards
from lightship.torch._buffers import Buffers
from lightship.torch._model import Model
from lightship.torch._releases import RELEASE
from parallel_runs import go_through_faults
from training import (
    assert_same_gradients,
    assert_same_weights,
    join_ranks,
    me,
    scratch,
    sgd,
    shards,
    whole,
)

SAMPLE = Path(__file__).parent / "data/pipeline-v2"

_jobs = itertools.count()


def start(model, kind=Replica, optimizer=None, **options):
    """A replica in a job of its own, so that one set of processes can try many."""
    return kind(model, optimizer or sgd(model), job=f"job{next(_jobs)}", **options)


def mlp(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.LayerNorm(4), nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 4)).double()


def split(model, mesh):
    return parallelize_module(model, mesh, {"1": ColwiseParallel(), "3": RowwiseParallel()})


def inputs(*key):
    generator = torch.Generator().manual_seed(hash(key) % 2**32)
    return torch.randn(4, 2, 4, dtype=torch.float64, generator=generator)


def grid(transposed=False):
    join_ranks()
    ranks = [[0, 2], [1, 3]] if transposed else [[0, 1], [2, 3]]
    return DeviceMesh("cpu", ranks, mesh_dim_names=("outer", "inner"))


def everyones(value):
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def pattern(value):
    """For each rank, the first rank that has the same value."""
    values = everyones(value)
    return [values.index(each) for each in values]


@contextlib.contextmanager
def warnings():
    found, handler = [], logging.Handler(logging.WARNING)
    handler.emit = lambda record: found.append(record.getMessage())
    logging.getLogger("lightship").addHandler(handler)
    yield found
    logging.getLogger("lightship").removeHandler(handler)


def one_step(replica, compute):
    with replica:
        for _ in replica.steps(1):
            for _ in replica.batches():
                compute()
            assert replica.commit()


@pytest.mark.parametrize(
    "plan", ["tp+sp", "ep", "1f1b", "ddp", pytest.param("gpipe", marks=pytest.mark.core)]
)
def test_a_run_with_faults_matches_one_process(new_cluster, plan):
    go_through_faults(new_cluster, plan)


@on_replicas(1, ranks=4)
def test_what_four_ranks_read_draw_and_count():
    mesh = grid()
    check_slices_and_seeds(mesh)
    check_fully_shard_with_tensor_parallelism(mesh)
    check_two_replicas_in_one_world(mesh)
    check_strided_regions(mesh)
    check_meshes_without_names(mesh)
    check_refusals_of_four(mesh)


def check_slices_and_seeds(mesh):
    outer, inner, everyone = mesh["outer"], mesh["inner"], join_ranks()
    alone, by_row, by_column, together = [0, 1, 2, 3], [0, 0, 2, 2], [0, 1, 0, 1], [0] * 4
    sharded, turned = fully_shard(mlp(), mesh=everyone), grid(transposed=True)
    for model, group, *expected in [
        # The ranks with equal samples, equal draws in the forward pass, and equal ones in updates.
        (sharded, None, alone, alone, alone),
        (fully_shard(mlp(), mesh=mesh), None, alone, alone, by_column),
        (fully_shard(split(mlp(), inner), mesh=outer), None, by_row, by_row, by_row),
        (fully_shard(split(mlp(), turned["inner"]), mesh=turned["outer"]), None, *[by_column] * 3),
        (sharded, outer, by_row, alone, alone),
        (sharded, inner.get_group(), by_column, alone, alone),
        (fully_shard(mlp(outer.get_local_rank()), mesh=inner), inner, by_column, alone, alone),
        (DistributedDataParallel(mlp()), None, alone, alone, together),
        (distribute_module(mlp(), everyone), None, alone, alone, together),
    ]:
        drawn = []
        getattr(model, "module", model).forward = lambda drawn=drawn: drawn.append(torch.rand(()))
        with start(model, data_parallel=group, seed=3) as replica:
            assert replica.data_size == len(set(expected[0]))
            loader = Loader(replica, range(8), 4, shuffle=False)
            for _ in replica.steps(1):
                for samples in loader:
                    assert samples[0] == replica.data_rank * 4 // replica.data_size
                    assert torch.initial_seed() == _random.derive(3, "step", 0, replica.data_rank)
                    with torch.no_grad():
                        model()
                assert replica.commit()
                seen = [samples.tolist(), drawn[0].item(), torch.initial_seed()]
                assert [pattern(each) for each in seen] == expected
                if expected[2] is alone:
                    assert torch.initial_seed() == _random.derive(3, "update", 1, replica.rank)


def check_fully_shard_with_tensor_parallelism(mesh):
    """The norm's layer is on the outer mesh alone, and the head has another divisor."""
    model, reference = split(mlp(), mesh["inner"]), mlp()
    fully_shard(model[3], mesh=mesh["outer"])
    fully_shard(model, mesh=mesh["outer"])
    if hasattr(model[3], "set_gradient_divide_factor"):
        model[3].set_gradient_divide_factor(8)
    reference(inputs(0)).square().sum().div(4).backward()
    with start(model) as replica:
        for _ in replica.steps(1):
            own = inputs(0).tensor_split([1])[replica.data_rank]
            model(own).square().sum().backward()
            replica.add_weight(len(own))
            assert replica.commit() and not replica.metrics
            assert_same_gradients(model, reference)
            for power in (1, 2, torch.inf):
                norm = nn.utils.get_total_norm([p.grad for p in reference.parameters()], power)
                assert replica.grad_norm(power) == pytest.approx(norm.item(), rel=1e-12)


def check_two_replicas_in_one_world(mesh):
    model, reference = fully_shard(mlp(), mesh=mesh["inner"]), mlp()
    reference(inputs(0)).square().sum().div(4).backward()
    index, rank = mesh.get_coordinate()
    place = {"replica": f"row{index}", "rank": rank, "ranks_per_replica": 2}
    with start(model, min_replicas=2, max_replicas=2, **place) as replica:
        for _ in replica.steps(1):
            for own in Loader(replica, inputs(0), 2, shuffle=False):
                model(own).square().sum().backward()
                replica.add_weight(len(own))
            assert replica.commit()
            assert_same_gradients(model, reference)


def check_strided_regions(mesh):
    for rows in (1, 2, 5, 6, 8) if RELEASE >= (2, 8) else (8,):  # 2.7 refuses the uneven ones.
        layer = nn.Linear(1, rows, bias=False)
        layer.weight.data = torch.arange(float(rows)).view(rows, 1)
        fully_shard(parallelize_module(layer, mesh["inner"], ColwiseParallel()), mesh=mesh["outer"])
        (first, _), (count, _) = _shards.region(layer.weight)
        assert shards(layer) == list(range(first, first + count))
        assert _codec.decode(*encoded(layer.weight)).placements == layer.weight.placements


def encoded(value):
    tree, buffers = _codec.encode(value, "it")
    copies = [type(buffer).empty(buffer.count, buffer.dtype) for _, buffer in buffers]
    for copied, (_, buffer) in zip(copies, buffers, strict=True):
        copied.copy_from(buffer)
    return tree, copies


def check_meshes_without_names(mesh):
    lines = [DeviceMesh.from_group(mesh[name].get_group(), "cpu") for name in ("outer", "inner")]
    tensors = [DTensor.from_local(torch.ones(1), line, [Shard(0)]) for line in lines]
    assert [each.device_mesh for each in _codec.decode(*encoded(tensors))] == lines


def check_refusals_of_four(mesh):
    outer, inner = mesh["outer"], mesh["inner"]
    with pytest.raises(UsageError, match=r"data_parallel has the ranks.*summed over the ranks"):
        start(fully_shard(split(mlp(), inner), mesh=outer), data_parallel=inner)
    with pytest.raises(UsageError, match=r"different data, but parameter '0.weight'.*fully_shard"):
        start(split(mlp(), inner), data_parallel=outer)
    with pytest.raises(UsageError, match=r"has 2 data-parallel rank.*rank 2 has 1"):
        start(fully_shard(mlp(), mesh=inner) if dist.get_rank() < 2 else split(mlp(), inner))
    own = mlp()[outer.get_local_rank() :: 2]
    stage = PipelineStage(own, outer.get_local_rank(), 2, "cpu", group=outer.get_group())
    with pytest.raises(UsageError, match=r"pipeline is 2 rank.*has 4 sets"):
        one_step(start(stage.submod), lambda: None)
    # A dimension of the mesh that nothing uses is not a pipeline.
    with pytest.raises(UsageError, match=r"has 4 rank.*'0.weight' is sharded over 2"):
        one_step(start(fully_shard(mlp(), mesh=inner)), lambda: None)
    with warnings() as found:
        one_step(start(fully_shard(mlp(dist.get_rank() // 2), mesh=inner)), lambda: None)
    assert len(found) == 1 and "taken for the stages of a pipeline" in found[0]


@pytest.mark.core
@on_replicas(1, ranks=2)
def test_habits_and_mistakes_of_two_ranks():
    mesh = join_ranks()
    check_partial_gradients_that_add_up(mesh)
    check_ddp_habits()
    check_names_under_ddp()
    check_experts_without_a_weight(mesh)
    check_refusals_of_two(mesh)
    check_offloaded_shards(mesh)


def check_partial_gradients_that_add_up(mesh):
    """The loop leaves the gradients of three commits in place, with two batches in each."""
    reference = mlp()[:1]
    model = parallelize_module(mlp()[:1], mesh, {"0": SequenceParallel()})
    with start(model, batches_per_replica=2) as replica:
        for _ in replica.steps(3):
            for index in replica.batches():
                model(inputs(index).chunk(2, 1)[replica.rank]).full_tensor().sin().sum().backward()
                reference(inputs(index)).sin().sum().div(2).backward()
            assert replica.commit()
            assert model[0].weight.grad.placements == (Replicate(),)
            assert_same_gradients(model, reference)
            norm = nn.utils.get_total_norm([p.grad for p in reference.parameters()])
            assert replica.grad_norm() == pytest.approx(norm.item())


def throw(*_):
    raise ArithmeticError


def check_ddp_habits():
    for as_views, throws in itertools.product([False, True], repeat=2):
        reference = mlp()
        model = DistributedDataParallel(mlp(), gradient_as_bucket_view=as_views)
        with start(model, batches_per_replica=2, bucket_bytes=64) as replica:
            if throws:
                with pytest.raises(ArithmeticError), model.module[1].weight.register_hook(throw):
                    for _ in replica.steps():
                        model(inputs(0)).sum().backward()
            with warnings() as found:
                for step in replica.steps(4):
                    model.zero_grad(set_to_none=step % 2)
                    reference.zero_grad()
                    for index in replica.batches():
                        with (
                            model.no_sync() if step > 1 and index % 2 == 0 else torch.enable_grad()
                        ):
                            model(inputs(index).chunk(2)[replica.data_rank]).sin().mean().backward()
                        reference(inputs(index)).sin().mean().div(2).backward()
                    assert replica.commit()
                    assert_same_gradients(model, reference)
            assert not [line for line in found if "not committed" not in line]


def check_names_under_ddp():
    """A module of the program's own that is called "module" keeps that name."""

    def model(wrap):
        return Model([nn.Linear(1, 1), wrap(nn.ModuleDict({"module": nn.BatchNorm1d(1)}))])

    wrapped, plain = model(DistributedDataParallel), model(lambda module: module)
    assert list(wrapped.parameters) == list(plain.parameters)
    for value, (source, target) in enumerate([(wrapped, plain), (plain, wrapped)], 1):
        source.modules["1.module"].running_mean.fill_(value)
        Buffers(target).load(Buffers(source).save())
        assert target.modules["1.module"].running_mean == value


def check_experts_without_a_weight(mesh):
    """They keep the gradient that PyTorch gave them, since a program may allow for it."""
    model = nn.ModuleDict({"dense": fully_shard(mlp(), mesh=mesh), "experts": nn.ParameterList()})
    model.experts.append(DTensor.from_local(torch.ones(1), mesh, [Shard(0)]))
    with warnings() as found:
        one_step(start(model), lambda: model.experts[0].to_local().sum().backward())
    assert whole(model.experts[0].grad).tolist() == [1, 1]
    assert len(found) == 1 and "sums that of 'experts.0'" in found[0]


def check_refusals_of_two(mesh):
    rank = dist.get_rank()
    with pytest.raises(UsageError, match="data_parallel is a str"):
        start(mlp(), data_parallel="dp")
    terms = nn.ParameterList([DTensor.from_local(torch.ones(2), mesh, [Partial()])])
    with pytest.raises(UsageError, match=r"'0' is placed as \(Partial"):
        start(terms)
    with pytest.raises(UsageError, match=r"has 1 rank.*over 2, by a mesh or by DistributedData"):
        start(DistributedDataParallel(mlp()), rank=0, ranks_per_replica=1, replica=f"own{rank}")
    wrapped = DistributedDataParallel(mlp())
    split(wrapped.module, mesh)
    with pytest.raises(UsageError, match="DTensors inside DistributedDataParallel"):
        start(wrapped)
    with pytest.raises(UsageError, match=r"sharded over 1.*make each PipelineStage first"):
        one_step(start(mlp(rank)), lambda: None)
    with pytest.raises(UsageError, match="GradScaler cannot be used in a pipeline"):
        start(mlp()[rank::2], scaler=torch.amp.GradScaler("cpu"))

    model = split(mlp(), mesh)
    with pytest.raises(UsageError, match=r"'0.weight', but differ in its gradient.*data_rank"):
        one_step(start(model), lambda: model[0](inputs(rank)).sin().sum().backward())
    model = split(mlp(), mesh)
    model[0].bias.data += rank
    with pytest.raises(UsageError, match=r"'0.bias', but differ in its values.*seed torch alike"):
        one_step(start(model), lambda: None)


def check_offloaded_shards(mesh):
    """The mesh claims a GPU, which the shards are not on. Moving one there would raise."""
    model = fully_shard(mlp(), mesh=mesh)
    weight, stock = model[1].weight, vars(type(mesh)).get("device_type")
    type(mesh).device_type = property(lambda _: "cuda")
    try:
        healed = _codec.decode(*encoded(weight.detach()))
        received = _shards.like(weight, torch.zeros(16, dtype=torch.float64))
    finally:
        del type(mesh).device_type
        if stock is not None:
            type(mesh).device_type = stock
    assert healed.to_local().is_cpu and received.to_local().is_cpu
    assert torch.equal(healed.to_local(), weight.to_local())


@on_replicas(2, ranks=2)
def test_local_sgd_averages_tensor_parallel_replicas():
    model, references = split(mlp(), join_ranks()), [mlp(), mlp()]
    with LocalSGD(model, optimizer := sgd(model), sync_every=2) as local:
        assert (local.data_rank, local.data_size) == (0, 1)
        for step in local.steps(2):
            optimizer.zero_grad()
            model(inputs(step, me())).sin().mean().backward()
            optimizer.step()
    for step, (index, reference) in itertools.product(range(2), enumerate(references)):
        reference.zero_grad()
        reference(inputs(step, index)).sin().mean().backward()
        sgd(reference).step()
    for first, second in zip(*(each.parameters() for each in references), strict=True):
        first.data.lerp_(second.data, 0.5)
    assert_same_weights(model, references[0])


def layer(stage):
    torch.manual_seed(stage)
    return nn.Linear(4, 4, bias=False).double()


def train_stages(until):
    """Two stages whose parameters have the same name. With four ranks, fully_shard divides each."""
    join_ranks()
    shape = 2, dist.get_world_size() // 2
    mesh = init_device_mesh("cpu", shape, mesh_dim_names=("pp", "dp"))
    number = mesh["pp"].get_local_rank()
    model = fully_shard(layer(number), mesh=mesh["dp"])
    optimizer = sgd(model, momentum=0.9)
    reference = nn.Sequential(layer(0), layer(1))
    plain = sgd(reference, momentum=0.9)
    saving = Checkpoints(scratch() / "saved", every=100)
    with Replica(model, optimizer, checkpoints=saving, global_batches=2) as replica:
        stage = PipelineStage(model, number, 2, torch.device("cpu"), group=mesh["pp"].get_group())
        schedule = ScheduleGPipe(stage, 2, loss_fn=nn.functional.mse_loss)
        for step in replica.steps(until):
            assert step == until - 1
            optimizer.zero_grad()
            for index in replica.batches():
                own = inputs(index).chunk(replica.data_size)[replica.data_rank]
                schedule.step(own) if number == 0 else schedule.step(target=own.sin())
            assert replica.commit()
            optimizer.step()
    for step in range(until):
        plain.zero_grad()
        both = torch.cat([inputs(2 * step), inputs(2 * step + 1)])
        nn.functional.mse_loss(reference(both), both.sin()).backward()
        plain.step()
    assert_same_weights(model, reference[number])


def resume_without_stages():
    model = fully_shard(layer(0), mesh=join_ranks())
    saving = Checkpoints(scratch() / "saved", every=100)
    with pytest.raises(StateError, match=r"saved by 2 stage\(s\).*this replica has 1"):
        Replica(model, sgd(model), checkpoints=saving).start_step()


def test_a_stored_checkpoint_of_a_pipeline_loads_into_fewer_ranks(new_cluster, tmp_path):
    """The sample is what `train_stages` saved after one step on four ranks."""
    shutil.copytree(SAMPLE, tmp_path / "saved/step-00000001")
    new_cluster().run(train_stages, 1, 2, until=2)
    new_cluster().run(train_stages, 1, 4, until=3)
    new_cluster().run(resume_without_stages, 1, 2)


def save_two_ways(loading):
    mesh = grid(transposed=loading)
    tp, dp = mesh["inner"], mesh["outer"]
    model, reference = fully_shard(split(mlp(seed=loading), tp), mesh=dp), mlp()
    optimizers = [sgd(each, momentum=0.9) for each in (model, reference)]
    saving = Checkpoints(scratch() / "saved", every=100)
    with Replica(model, optimizers[0], checkpoints=saving) as replica:
        for step in replica.steps(1 + loading):
            model(inputs(step).chunk(2)[replica.data_rank]).sin().mean().backward()
            assert replica.commit()
            optimizers[0].step()
    for step in range(1 + loading):
        reference.zero_grad()
        reference(inputs(step)).sin().mean().backward()
        optimizers[1].step()
    assert_same_weights(model, reference)
    if not dist.get_rank() and not loading:
        read = {"model": dict(mlp(seed=5).named_parameters())}
        dcp.load(read, checkpoint_id=scratch() / "saved/step-00000001", no_dist=True)
        torch.testing.assert_close(read["model"], dict(reference.named_parameters()))


def test_a_checkpoint_moves_to_a_mesh_of_the_same_shape_with_other_roles(new_cluster):
    for loading in (False, True):
        new_cluster().run(save_two_ways, 1, 4, loading=loading)
