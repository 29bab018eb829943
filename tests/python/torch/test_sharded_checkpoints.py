"""Checkpoints of a replica with several ranks: unusual shards, and ranks that do not agree."""

import os

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor

from lightship.torch import Checkpoints, Replica, _checkpoint_manifest, _private
from trainer import emit, pause
from training import scratch, sgd, shard, shards, small_model

pytestmark = pytest.mark.core

SAVED = "saved/step-00000001"


class Quantized(torch.Tensor):
    """Keeps its elements in inner tensors, as the state of an 8-bit optimizer does."""

    def __new__(cls, codes, scale):
        return torch.Tensor._make_wrapper_subclass(cls, codes.shape, dtype=scale.dtype)

    def __init__(self, codes, scale):
        self.codes, self.scale = codes, scale

    def __tensor_flatten__(self):
        return ["codes", "scale"], None

    @staticmethod
    def __tensor_unflatten__(inner, context, shape, strides):
        return Quantized(inner["codes"], inner["scale"])

    @classmethod
    def __torch_dispatch__(cls, function, types, arguments=(), keywords=None):
        first, *rest = arguments
        if function in (torch.ops.aten.detach.default, torch.ops.aten.view.default):
            return Quantized(first.codes, first.scale)
        return function(first.codes * first.scale, *rest, **keywords or {})


def make(kind, mesh):
    rank = mesh.get_local_rank()
    grid = torch.arange(5.0 * 3 * 2 * 2).view(5, 3, 2, 2)
    if kind == "partial":
        return DTensor.from_local(torch.full((2,), rank + 1.0), mesh, [Partial()])
    if kind == "own":
        return torch.tensor(rank)
    tensor = distribute_tensor(
        grid, mesh, [{"replicated": Replicate(), "columns": Shard(1)}.get(kind, Shard(0))]
    )
    local = tensor.to_local()
    # Such an optimizer decides by the size of the shard, and so not alike on every rank.
    if kind == "quantized" and rank == 0:
        return _private.with_shard(tensor, Quantized(local.to(torch.uint8), torch.tensor(0.5)))
    # In PyTorch 2.7 an uneven shard is a view with gaps, which a checkpoint closes.
    layout = torch.channels_last if kind == "channels_last" else torch.contiguous_format
    return _private.with_shard(tensor, local.clone(memory_format=layout))


def describe(tensor):
    local = tensor.to_local() if isinstance(tensor, DTensor) else tensor
    inner = [local.codes, local.scale] if isinstance(local, Quantized) else [local]
    placements = getattr(tensor, "placements", None)
    return [type(local), tensor.shape, placements, [(t.tolist(), t.stride()) for t in inner]]


def keep(kinds, loading=False, background=False):
    """Saves one step, or checks what was loaded against what this number of ranks would make."""
    model = shard(small_model())
    made, loaded = {kind: make(kind, model[0].weight.device_mesh) for kind in kinds}, {}
    saving = Checkpoints(scratch() / "saved", every=1, background=background)
    with Replica(model, sgd(model), checkpoints=saving) as replica:
        replica.register_state("extra", save=made.copy, load=loaded.update, replicated=False)
        for _ in replica.steps(1):
            assert replica.commit() and not loading
    for kind in made if loading else ():
        if kind != "own":
            assert describe(loaded[kind]) == describe(made[kind]), kind


@pytest.mark.parametrize("background", [False, True])
def test_shards_that_are_no_plain_blocks_load_only_into_as_many_ranks(new_cluster, background):
    kinds = ["quantized", "partial"]
    new_cluster().run(keep, 1, 2, kinds=kinds, background=background)
    new_cluster().run(keep, 1, 2, kinds=kinds, loading=True)
    for rank in new_cluster().start(keep, 0, 3, kinds=kinds, loading=True).wait(1):
        error = rank.output.splitlines()[-1]
        assert "extra.partial cannot be divided anew" in error and "resume with 2" in error


def resume_with_8_bits():
    import torchao.optim

    def train(folder, until):
        torch.manual_seed(0)
        model = shard(torch.nn.Sequential(torch.nn.Linear(64, 128), torch.nn.Linear(128, 1)))
        optimizer = torchao.optim.AdamW8bit(model.parameters(), lr=0.01)
        saving = Checkpoints(scratch() / folder, every=1, background=True)
        with Replica(model, optimizer, checkpoints=saving, run_id=until, seed=1) as replica:
            for _ in replica.steps(until):
                optimizer.zero_grad()
                for _ in replica.batches():
                    model(torch.randn(4, 64)).square().mean().backward()
                assert replica.commit()
                optimizer.step()
                taken.append(replica.step)
        assert type(optimizer.state[model[0].weight]["exp_avg"].to_local()) is not torch.Tensor
        return shards(model)

    torch.compiler.set_stance("force_eager")
    taken = []
    train("broken", 2)
    resumed = train("broken", 4)
    os.environ["LIGHTSHIP_JOB"] += "-calm"
    assert resumed == train("calm", 4) and taken == [1, 2, 3, 4] * 2


def test_a_sharded_8_bit_optimizer_resumes_exactly(cluster):
    cluster.run(resume_with_8_bits, 1, 2)


@pytest.mark.parametrize("own", [[], ["own"]])
def test_another_number_of_ranks_gets_its_shards_and_hears_what_is_dropped(new_cluster, own):
    kinds = ["replicated", "columns", "channels_last", *own]
    new_cluster().run(keep, 1, 3, kinds=kinds)
    ((first, _),) = new_cluster().run(keep, 1, 2, kinds=kinds, loading=True)
    assert ("differed between them" in first.output) == bool(own)
    assert ("The state 'extra' differed" in first.output) == bool(own)


def keep_offloaded(loading):
    """The mesh is on the device "meta", which stands for a GPU that the shards are not on."""
    model = shard(small_model())
    mesh = model[0].weight.device_mesh
    on_cpu, loaded = make("rows", mesh), {}
    saving = Checkpoints(scratch() / "saved", every=1)
    with Replica(model, sgd(model), checkpoints=saving) as replica:
        replica.register_state("extra", save=lambda: {"it": on_cpu}, load=loaded.update)
        type(mesh).device_type = property(lambda _: "meta")
        for _ in replica.steps(1):
            assert replica.commit() and not loading
    assert not loading or describe(loaded["it"]) == describe(on_cpu)


def test_a_shard_that_was_offloaded_is_loaded_onto_the_host(new_cluster):
    for loading in (False, True):
        new_cluster().run(keep_offloaded, 1, 2, loading=loading)


def count_hashes():
    check = _checkpoint_manifest.check_hashes

    def counting(directory, *arguments):
        opened, open_file = [], directory.open
        directory.open = lambda folder, name: opened.append(name) or open_file(folder, name)
        check(directory, *arguments)
        emit("hashed", names=opened)

    _checkpoint_manifest.check_hashes = counting
    keep([], loading=True)


def test_the_ranks_share_the_hashing_and_all_hear_of_damage(new_cluster, tmp_path):
    new_cluster().run(keep, 1, 2, kinds=[])
    (replica,) = new_cluster().run(count_hashes, 1, 2)
    first, second = (rank.events("hashed")[0]["names"] for rank in replica)
    assert first and second
    assert sorted(first + second) == [".metadata", "__0_0.distcp", "__1_0.distcp"]

    path = tmp_path / SAVED / second[0]
    path.write_bytes(path.read_bytes()[:-1] + b"?")
    for rank in new_cluster().start(keep, 0, 2, kinds=[], loading=True).wait(1):
        assert f"{second[0]} is damaged" in rank.output.splitlines()[-1]


def save_beside_a_collective():
    """If a save used the default group, its messages would be matched with this barrier's."""
    model = shard(small_model())
    rank = dist.get_rank()
    pending = dist.barrier(async_op=True) if rank == 0 else None
    with Replica(model, sgd(model), checkpoints=Checkpoints(scratch() / "saved", every=1)) as it:
        for _ in it.steps(2):
            assert it.commit()
    (pending or dist.barrier(async_op=True)).wait()


def test_checkpoints_leave_the_default_group_alone(cluster):
    cluster.run(save_beside_a_collective, 1, 2)
    assert sorted(os.listdir(cluster.scratch / "saved")) == ["step-00000001", "step-00000002"]


def keep_with_a_deaf_group(loading):
    """PyTorch's "fake" backend delivers nothing, so it stands for NCCL that must not be used."""
    import torch.testing._internal.distributed.fake_pg  # noqa: F401

    store = dist.FileStore(os.environ["TEST_STORE"], 2)
    dist.init_process_group("fake", store=store, rank=int(os.environ["RANK"]), world_size=2)
    model = shard(small_model(seed=loading))
    saving = Checkpoints(scratch() / "saved", every=1, background=True)
    with Replica(model, sgd(model), checkpoints=saving) as replica:
        for _ in replica.steps(2):
            assert replica.commit() and not loading
    assert shards(model) == shards(shard(small_model()))


def test_saves_and_resumes_need_nothing_of_the_trainings_backend(new_cluster):
    for loading in (False, True):
        new_cluster().run(keep_with_a_deaf_group, 1, 2, loading=loading)


class Behind(Replica):
    @property
    def outcome(self):
        return super().outcome and "finished_elsewhere"


def end_apart(how):
    model = shard(small_model())
    kind = Behind if dist.get_rank() == 1 and how == "elsewhere" else Replica
    replica = kind(model, sgd(model), checkpoints=Checkpoints(scratch() / "saved", every=9))
    if dist.get_rank() == 1 and how == "stranded":
        position = type(replica.__lightship_steps__().position)
        position.stranded = property(lambda _: replica.outcome is not None)
    for _ in replica.steps(1):
        assert replica.commit()
    replica.close()
    pause()


@pytest.mark.parametrize("how", ["elsewhere", "stranded"])
def test_ranks_that_end_differently_do_not_wait_for_one_another_to_exit(cluster, how):
    first, second = cluster.start(end_apart, 0, 2, how=how)
    second.wait_for("paused")
    if how == "stranded":
        first.wait_for("paused")
        assert (cluster.scratch / SAVED).is_dir()
    else:
        assert "another rank of this replica has gone" in first.wait(1).output.splitlines()[-1]
