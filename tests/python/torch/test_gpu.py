"""CUDA tensors through Manager, ManagedProcessGroup and Replica. See support/gpu.py."""

import contextlib
import copy
import os
import subprocess
import sys
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import exact
import gpu
import harness
import lightship
import training
from cluster import on_replicas, stop, wait
from fork_server import ForkServer
from lightship import _gpu
from lightship.torch import Checkpoints, DiLoCo, LocalSGD, ManagedProcessGroup, Replica
from trainer import emit

both_backends = pytest.mark.parametrize("backend", ["nccl", "gloo"])
needs_a_gpu = pytest.mark.skipif(not gpu.REAL, reason="the pretended GPU cannot do this")
needs_the_stand_in = pytest.mark.skipif(gpu.REAL, reason="a real GPU cannot be made to do this")


@pytest.fixture(scope="module")
def fork_server():
    with contextlib.closing(ForkServer(gpu.libraries())) as server:
        yield server


class Foreign:
    """An array of some other library, such as CuPy."""

    def __init__(self, tensor):
        self.tensor = tensor

    def __dlpack__(self, **_):
        return torch.utils.dlpack.to_dlpack(self.tensor)


def matrix(factor, dtype=torch.float32):
    return (torch.arange(6, device=gpu.DEVICE).reshape(2, 3) * factor).to(dtype)


def loss(model, *key):
    return training.losses(model, training.rows(*key).to(gpu.DEVICE)).mean()


@contextlib.contextmanager
def busy_side_stream():
    """Runs the block on a stream that is kept busy, so that its results are ready late."""
    if not gpu.REAL:
        yield
        return
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        torch.cuda._sleep(200_000_000)
        yield


@both_backends
@on_replicas(2)
def test_a_manager_reduces_and_heals_arrays_on_a_gpu(backend):
    gpu.start()
    weights = matrix(training.me() + 1).t()
    with lightship.Manager(backend=backend.upper()) as manager:
        manager.register_state("weights", weights)
        assert manager.start_step()
        lane, factor = manager.process_group, manager.process_group.rank + 1
        both = torch.empty(2, 3, 2, device=gpu.DEVICE)
        assert lane.allgather(both, weights).wait()
        assert torch.equal(both[0], weights)
        assert torch.equal(both[1], weights)

        with busy_side_stream():
            dense, strided = matrix(factor, torch.bfloat16), matrix(factor).t()
            works = [manager.allreduce(dense, op="avg"), manager.allreduce(strided)]
        foreign, host = Foreign(matrix(factor)), bytearray([factor])
        works += [manager.allreduce(foreign, op="max"), manager.allreduce(host)]
        assert all(work.wait() for work in works)
        assert torch.equal(dense, matrix(1.5, torch.bfloat16))
        assert torch.equal(strided, matrix(3).t())
        assert torch.equal(foreign.tensor, matrix(2))
        assert host == bytearray([3])
        assert manager.should_commit()

        for array, why in (
            (Foreign(matrix(1).t()), "on a GPU and is not contiguous"),
            (torch.ones(1, device=gpu.DEVICE).expand(3), "share memory"),
        ):
            with pytest.raises(lightship.UsageError, match=why):
                manager.allreduce(array).wait()
    gpu.assert_used(backend)


@on_replicas(2)
def test_torch_distributed_calls_take_tensors_on_a_gpu():
    gpu.start()
    with lightship.Manager() as manager:
        group = ManagedProcessGroup(manager)
        assert manager.start_step()
        mine = matrix(group.rank() + 1)
        parts = [torch.empty_like(mine) for _ in range(2)]
        dist.all_gather(parts, mine, group=group)
        assert torch.equal(torch.stack(parts), torch.stack([matrix(1), matrix(2)]))
        row = torch.empty(3, device=gpu.DEVICE)
        dist.reduce_scatter(row, list(mine), group=group)
        assert torch.equal(row, matrix(3)[group.rank()])
        work = dist.all_reduce(mine, op=dist.ReduceOp.AVG, group=group, async_op=True)
        assert torch.equal(work.get_future().wait()[0], matrix(1.5))
        assert manager.should_commit()
    gpu.assert_used("nccl")


@on_replicas(2)
def test_waiting_in_a_step_orders_the_stream_and_leaves_the_host_free():
    gpu.start()
    with lightship.Manager() as manager:
        group = ManagedProcessGroup(manager)
        assert manager.start_step()
        dist.all_reduce(matrix(1), group=group)
        mine = matrix(group.rank() + 1)
        with busy_side_stream():
            gpu.stall(True)
            work = dist.all_reduce(mine, group=group, async_op=True)
            assert work.wait()
            assert not work.is_completed()
            gpu.stall(False)
            if gpu.REAL:
                assert torch.equal(mine, matrix(3))
        assert manager.should_commit()
        assert torch.equal(mine, matrix(3))


@needs_a_gpu
@on_replicas(2)
def test_a_graph_can_be_captured_while_a_collective_runs():
    gpu.start()
    with lightship.Manager() as manager:
        assert manager.start_step()
        first, second, graph = matrix(1), matrix(1), torch.cuda.CUDAGraph()
        assert manager.allreduce(first).wait()
        second *= 2
        with busy_side_stream():
            work = manager.allreduce(first)
        with torch.cuda.stream(torch.cuda.Stream()):
            graph.capture_begin()
            second *= 2
            assert work.wait()
            graph.capture_end()
        graph.replay()
        assert torch.equal(first, second)
        assert manager.should_commit()


@needs_the_stand_in
@on_replicas(2)
def test_buckets_are_taken_before_the_first_pass_and_from_a_full_cache():
    gpu.start()
    gpu.control("memory_bytes", 1 << 30)
    gpu.control("cached_bytes", 1 << 30)
    _gpu.empty_cache = lambda: gpu.control("cached_bytes", 0)
    model = training.small_model()
    with Replica(model, training.sgd(model), audit_every=0) as replica:
        assert replica.start_step()
        gpu.control("cached_bytes", 1 << 30)
        _gpu.empty_cache = lambda: None
        loss(model, 0).backward()
        assert replica.commit()


@needs_the_stand_in
def test_the_nccl_that_pip_installs_is_found_before_torch_has_loaded_it(tmp_path, job):
    (tmp_path / "nvidia/nccl/lib").mkdir(parents=True)
    (tmp_path / "nvidia/nccl/lib/libnccl.so.2").symlink_to(f"{gpu.STAND_IN}/libnccl.so.2")
    program = f"""
import ctypes, lightship
ctypes.CDLL("{gpu.STAND_IN}/libcuda.so.1")
lightship.Manager(backend="nccl").close()
assert "{os.path.realpath(gpu.STAND_IN)}/libnccl" in open("/proc/self/maps").read()
"""
    environment = harness.environment(**job.options)
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, env=environment, check=True)


class Experts(nn.Module):
    """The second expert is used by one batch in a step, and so by one replica."""

    def __init__(self, seed):
        super().__init__()
        self.main = training.small_model(seed)
        self.rare = nn.Linear(3, 1).double()
        # Its gradient is not contiguous.
        self.main[0].weight = nn.Parameter(self.main[0].weight.detach().t().contiguous().t())

    def losses(self, batch):
        return loss(self.main, batch) + (loss(self.rare, batch) if batch % 6 == 0 else 0)


def train_experts(backend, seed, dies_at=None, heal="overlapped"):
    gpu.start()
    model = Experts(seed).to(gpu.DEVICE)
    optimizer = training.sgd(model, lr=0.01, momentum=0.5)
    options = {"backend": backend, "heal": heal, "bucket_bytes": 64, "audit_every": 1}
    with Replica(model, optimizer, **options) as replica:
        for step in training.until_stopped(replica):
            optimizer.zero_grad()
            for batch in replica.batches():
                model.losses(batch).backward()
            if replica.num_participants == 2 and dies_at is not None and step >= dies_at:
                training.die()
            if replica.commit():
                replica.clip_grad_norm_(0.5)
                optimizer.step()
                training.report_commit(replica)
        steps = replica.step
    # A rolling heal has NCCL only until the donor's first collective, which may come at once.
    gpu.assert_used(backend, healed=seed > 0 and heal != "rolling")

    reference = Experts(0).to(gpu.DEVICE)
    optimizer = training.sgd(reference, lr=0.01, momentum=0.5)
    for step in range(steps):
        optimizer.zero_grad()
        (sum(reference.losses(6 * step + i) for i in range(6)) / 6).backward()
        norm = torch.cat([p.grad.flatten() for p in reference.parameters()]).norm().item()
        for parameter in reference.parameters():
            parameter.grad *= min(1, 0.5 / norm)
        optimizer.step()
    for ours, theirs in zip(model.parameters(), reference.parameters(), strict=True):
        torch.testing.assert_close(ours, theirs, rtol=1e-6, atol=1e-8)
    emit("checked")


@pytest.mark.parametrize(
    ("backend", "heal"), [("nccl", "overlapped"), ("nccl", "rolling"), ("gloo", "overlapped")]
)
def test_a_replica_trains_on_a_gpu_through_a_kill_and_a_heal(new_cluster, backend, heal):
    cluster = new_cluster(global_batches=6)
    first = cluster.start(train_experts, 0, backend=backend, seed=0)
    first.contributed()
    cluster.start(train_experts, 1, backend=backend, seed=1, dies_at=5).died()
    second = cluster.start(train_experts, 2, backend=backend, seed=2, heal=heal)
    second.contributed()
    for replica in stop([first, second]):
        assert replica.events("checked")


@on_replicas(2)
def test_buffers_on_a_gpu_are_broadcast():
    gpu.start()
    model = nn.BatchNorm1d(3).double().to(gpu.DEVICE)
    with Replica(model, training.sgd(model), sync_buffers=True) as replica:
        assert replica.start_step()
        model(training.rows(replica.process_group.rank).to(gpu.DEVICE)).sum().backward()
        assert replica.commit()
    torch.testing.assert_close(model.running_mean.cpu(), 0.1 * training.rows(0).mean(0))


@on_replicas(2)
def test_local_sgd_on_a_gpu():
    gpu.start()
    model = training.small_model().to(gpu.DEVICE)
    reference = copy.deepcopy(model)
    optimizer = training.sgd(model)
    with LocalSGD(model, optimizer, sync_every=1) as local:
        for step in local.steps(3):
            optimizer.zero_grad()
            loss(model, step, training.me()).backward()
            optimizer.step()
    gpu.assert_used("nccl")
    assert_equals_averaging(model, reference)


def assert_equals_averaging(model, reference):
    optimizer = training.sgd(reference)
    for step in range(3):
        optimizer.zero_grad()
        ((loss(reference, step, 0) + loss(reference, step, 1)) / 2).backward()
        optimizer.step()
    training.assert_same_weights(model, reference)


@on_replicas(2, ranks=2)
def test_fully_shard_on_a_gpu():
    gpu.start()
    model = training.small_model().to(gpu.DEVICE)
    reference = copy.deepcopy(model)
    fully_shard(model, mesh=gpu.mesh())
    optimizer = training.sgd(model)
    with Replica(model, optimizer, global_batches=2) as replica:
        for _ in replica.steps(3):
            optimizer.zero_grad()
            for batch in replica.batches():
                loss(model, batch, int(os.environ["RANK"])).backward()
            if replica.commit():
                norm = replica.grad_norm()
                optimizer.step()
    gpu.assert_used("nccl")

    optimizer = training.sgd(reference)
    for step in range(3):
        optimizer.zero_grad()
        keys = [(2 * step + i, rank) for i in range(2) for rank in range(2)]
        (sum(loss(reference, *key) for key in keys) / 4).backward()
        optimizer.step()
    gradients = torch.cat([p.grad.flatten() for p in reference.parameters()])
    assert norm == pytest.approx(gradients.norm().item())
    training.assert_same_weights(model, reference)


def train_in_low_precision(how):
    gpu.start()
    torch.manual_seed(training.me())
    model = nn.Sequential(nn.Linear(64, 256), nn.GELU(), nn.Linear(256, 64)).to(gpu.DEVICE)
    scaler = torch.amp.GradScaler(enabled=how == "scaler")
    if how != "scaler":
        policies = {"mp_policy": MixedPrecisionPolicy(torch.bfloat16, torch.float32)}
        policies |= {"offload_policy": CPUOffloadPolicy()} if how == "offload" else {}
        mesh = gpu.mesh("cuda:nccl,cpu:gloo")
        for unit in (model[0], model[2], model):
            fully_shard(unit, mesh=mesh, **policies)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    checkpoints = Checkpoints(training.scratch() / "saved", every=5)
    options = {"scaler": scaler, "checkpoints": checkpoints, "audit_every": 1, "bucket_bytes": 4096}
    with Replica(model, optimizer, seed=0, **options) as replica:
        for step in training.until_stopped(replica):
            optimizer.zero_grad()
            for _ in replica.batches():
                rows = torch.randn(8, 64, device=gpu.DEVICE)
                with torch.autocast(gpu.DEVICE, torch.float16, enabled=how == "scaler"):
                    error = (model(rows) - rows).float().square().mean()
                scaler.scale(error).backward()
            if training.me() == 1 and replica.num_participants == 2 and step >= 8:
                training.die()
            if replica.commit():
                replica.clip_grad_norm_(1.0)
                scaler.step(optimizer)
                scaler.update()
                training.report_commit(replica)
    weights = [getattr(p, "to_local", p.detach)().double() for p in model.parameters()]
    emit("ended", step=replica.step, total=sum(each.sum().item() for each in weights))


@needs_a_gpu
@pytest.mark.parametrize(("how", "ranks"), [("bf16", 2), ("offload", 2), ("scaler", 1)])
def test_low_precision_goes_through_a_kill_a_heal_and_a_resume(new_cluster, how, ranks):
    cluster = new_cluster()
    first = cluster.start(train_in_low_precision, 0, ranks, how=how)
    first.contributed()
    cluster.start(train_in_low_precision, 1, ranks, how=how).died()
    second = cluster.start(train_in_low_precision, 2, ranks, how=how)
    second.contributed()
    stop([first, second])
    (ended,) = first.events("ended")
    assert [ended] == second.events("ended")

    resumed = new_cluster(max_replicas=1).start(train_in_low_precision, 3, ranks, how=how)
    assert resumed.contributed()["step"] > ended["step"]
    stop([resumed])


@needs_a_gpu
@on_replicas(1)
def test_an_offloaded_gradient_is_read_only_once_it_has_reached_the_host():
    gpu.start()
    model = nn.Linear(4096, 4096, bias=False, device=gpu.DEVICE)
    fully_shard(model, mesh=gpu.mesh("cuda:nccl,cpu:gloo"), offload_policy=CPUOffloadPolicy())
    with Replica(model, training.sgd(model), bucket_bytes=1) as replica:
        for step in replica.steps(5):
            model.zero_grad()
            total = model(torch.full((1, 4096), step + 1.0, device=gpu.DEVICE)).sum()
            torch.cuda._sleep(100_000_000)
            total.backward()
            assert replica.commit()
            assert model.weight.grad.to_local().unique().tolist() == [step + 1]


@needs_a_gpu
@on_replicas(1, ranks=4)
def test_the_seed_reaches_dropout_under_fully_shard_with_tensor_parallelism():
    gpu.start()
    gpu.mesh()
    mesh = init_device_mesh(gpu.DEVICE, (2, 2), mesh_dim_names=("dp", "tp"))

    def train(job, seed, disturbance):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(8, 16), nn.Dropout(0.5), nn.Linear(16, 8)).to(gpu.DEVICE)
        plan = {"0": ColwiseParallel(use_local_output=False), "2": RowwiseParallel()}
        fully_shard(parallelize_module(model, mesh["tp"], plan), mesh=mesh["dp"])
        optimizer = training.sgd(model)
        job = f"{os.environ['LIGHTSHIP_JOB']}-{job}"
        with Replica(model, optimizer, data_parallel=mesh["dp"], seed=seed, job=job) as replica:
            for _ in replica.steps(3):
                optimizer.zero_grad()
                with torch.no_grad():
                    for _ in range(disturbance):
                        model(torch.ones(4, 8, device=gpu.DEVICE))
                for _ in replica.batches():
                    model(torch.randn(4, 8, device=gpu.DEVICE)).square().mean().backward()
                if replica.commit():
                    replica.clip_grad_norm_(1.0)
                    optimizer.step()
        return training.shards(model)

    first = train("first", seed=1, disturbance=0)
    assert train("again", seed=1, disturbance=2) == first
    assert train("other", seed=2, disturbance=0) != first


@needs_a_gpu
@on_replicas(2)
def test_diloco_on_a_gpu():
    gpu.start()
    model = training.small_model().to(gpu.DEVICE)
    reference = copy.deepcopy(model)
    inner, outer = training.sgd(model), torch.optim.SGD(model.parameters(), lr=1)
    with DiLoCo(model, inner, outer, sync_every=1) as diloco:
        for step in diloco.steps(3):
            inner.zero_grad()
            loss(model, step, training.me()).backward()
            inner.step()
    assert_equals_averaging(model, reference)


class Average:
    """Keeps the tensors that it is given, as many classes in the wild do."""

    def __init__(self, model):
        self.shadow = {"weight": model[0].weight.detach().clone(), "updates": torch.zeros(())}

    def state_dict(self):
        return self.shadow

    def load_state_dict(self, saved):
        self.shadow = saved


def convolution(leg, heal):
    torch.manual_seed(leg)
    model = nn.Sequential(
        nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.Dropout(0.1), nn.Conv2d(4, 2, 1)
    )
    model.to(gpu.DEVICE, memory_format=torch.channels_last)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, fused=True)
    average = Average(model)

    def after_update(replica):
        average.shadow["weight"].lerp_(model[0].weight.detach(), 0.1)
        average.shadow["updates"] += 1

    images = torch.randn(9, 3, 5, 5, generator=torch.Generator().manual_seed(0))
    return exact.Program(
        model,
        [optimizer],
        images,
        lambda batch: model(batch.to(gpu.DEVICE)).square().mean(),
        heal,
        {"average": average},
        after_update,
        options={"bucket_bytes": 64},
    )


def heal_and_resume(role):
    gpu.start()
    torch.backends.cudnn.deterministic = True
    for heal in exact.HEALS:
        getattr(exact, role)(heal, partial(convolution, heal=heal))


@needs_a_gpu
def test_state_returns_to_its_device_through_a_heal_and_a_resume(cluster):
    roles = enumerate(["be_donor", "be_successor"])
    wait([cluster.start(heal_and_resume, index, role=role) for index, role in roles])
