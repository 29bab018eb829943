"""PyTorch's tensors in the core package, where DLPack alone would lose or garble them."""

import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

from lightship import StateError, UsageError, _codec
from lightship._gradients import Gradient, GradientSync


def summed(job, make):
    def run(manager, index):
        assert manager.start_step()
        tensor = make(index + 1)
        assert manager.allreduce(tensor).wait()
        assert manager.should_commit()
        return tensor

    return job.on_threads(run, 2)


@pytest.mark.parametrize(
    "make",
    [
        lambda n: (torch.arange(6.0) * n).bfloat16().reshape(2, 3).T,
        lambda n: (
            (torch.arange(24.0) * n).reshape(1, 2, 3, 4).to(memory_format=torch.channels_last)
        ),
        lambda n: torch.tensor(n),
        lambda n: torch.empty(0, 3),
        lambda n: torch.nn.Parameter(torch.ones(3) * n),
        lambda n: (torch.ones(3) * n * 1j).conj().imag,
    ],
    ids=["transposed bf16", "channels last", "0-dim", "empty", "parameter", "negative bit"],
)
def test_a_tensor_is_reduced_in_place(job, make):
    for tensor in summed(job, make):
        assert torch.equal(tensor, make(3))


def test_a_negated_view_is_summed_with_its_sign(job):
    negated = (torch.ones(3) * 1j).conj().imag
    assert negated.is_neg()
    for tensor in summed(job, lambda n: negated if n == 1 else torch.full((3,), 5.0)):
        assert tensor.tolist() == [4, 4, 4]


def test_a_dtensor_stands_for_its_local_shard(job):
    torch.distributed.init_process_group(
        "gloo", store=torch.distributed.HashStore(), rank=0, world_size=1
    )
    try:
        sharded = distribute_tensor(torch.ones(3), init_device_mesh("cpu", (1,)), [Shard(0)])
        summed(job, lambda n: sharded if n == 1 else torch.full((3,), 5.0))
        assert sharded.to_local().tolist() == [6, 6, 6]
    finally:
        torch.distributed.destroy_process_group()


def test_autograd_notices_that_a_saved_tensor_was_overwritten(manager):
    weight, saved = torch.ones(2, requires_grad=True), torch.ones(2)
    loss = (weight * saved).sum()
    assert manager.start_step()
    assert manager.allreduce(saved).wait()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_an_inference_tensor_is_taken(manager):
    with torch.inference_mode():
        total = torch.ones(2)
    assert manager.start_step()
    assert manager.allreduce(total).wait()


@pytest.mark.parametrize(
    ("tensor", "why"),
    [
        (torch.ones(2).to_sparse(), "sparse"),
        (torch.ones(2, device="meta"), "on meta"),
        (torch.ones(1).expand(3), "share memory"),
        (torch.ones(2).to(torch.float8_e4m3fn), "type is float8"),
    ],
)
def test_a_tensor_that_cannot_be_reduced_is_refused(manager, tensor, why):
    assert manager.start_step()
    with pytest.raises(UsageError, match=why):
        manager.allreduce(tensor).wait()


@pytest.mark.parametrize(
    "tensor",
    [
        torch.arange(6.0).bfloat16().reshape(2, 3).T,
        torch.tensor(7.5),
        torch.arange(6)[::4][1:],
        torch.empty(0, 8),
        torch.tensor([True, False]),
        torch.tensor([-3, 4], dtype=torch.int16),
        torch.tensor([1 + 2j]).conj(),
        torch.tensor([1.5, -2]).to(torch.float8_e5m2),
        torch.nn.Parameter(torch.ones(2)),
    ],
)
def test_the_codec_carries_a_tensor_of_any_type(tensor):
    tree, buffers = _codec.encode([tensor, tensor.dtype, tensor.shape], "state")
    copy, dtype, shape = _codec.decode(tree, [buffer for _, buffer in buffers])
    assert (copy.dtype, copy.shape) == (dtype, shape) == (tensor.dtype, tensor.shape)
    assert copy.tolist() == tensor.tolist()


def test_the_codec_does_not_copy_a_contiguous_tensor():
    tensor = torch.ones(4)
    _, [(_, buffer)] = _codec.encode(tensor, "state")
    assert torch.from_dlpack(buffer.export()).data_ptr() == tensor.data_ptr()


def test_a_tensor_that_cannot_be_encoded_is_named(manager):
    table = torch.eye(2, device="meta")
    with pytest.raises(StateError, match=r"model\['table'\].*the tensor is on meta"):
        manager.register_state("model", save=lambda: {"table": table}, load=id)


def test_a_heal_follows_a_parameter_to_its_new_memory(job):
    def run(manager, index):
        weight = torch.nn.Parameter(torch.zeros(2, 3))
        manager.register_state("weight", weight)
        weight.data = torch.full((3, 2), index + 1.0).T
        assert manager.start_step()
        assert manager.should_commit()
        return weight

    first, second = job.on_threads(run, 2)
    assert first.all()
    assert torch.equal(first, second)


def test_a_gradient_from_a_peer_alone_becomes_a_tensor(job):
    def run(manager, index):
        sync = GradientSync(manager)
        sync.set_gradients([Gradient("expert", 2, "bfloat16")])
        assert manager.start_step()
        assert sync.commit({"expert": torch.full((2,), 3.0).bfloat16()} if index else {})
        return {name: torch.from_dlpack(flat) for name, flat in sync.take_received().items()}

    received, nothing = job.on_threads(run, 2)
    assert (received["expert"].dtype, received["expert"].tolist()) == (torch.bfloat16, [1.5, 1.5])
    assert nothing == {}


@pytest.mark.parametrize("bare", [False, True])
@pytest.mark.parametrize("order", [(0, 2, 3, 1), (3, 0, 1, 2), (1, 0, 2, 3)])
def test_a_permuted_tensor_is_lent_to_a_heal_without_a_copy(order, bare):
    tensor = torch.arange(120.0).reshape(2, 3, 4, 5).permute(order)
    tree, buffers = _codec.encode(_codec.Bare(tensor) if bare else tensor, "t", in_place=True)
    ((_, buffer),) = buffers
    torch.from_dlpack(buffer.export()).view(torch.float32).add_(1)
    assert tensor.min() == 1
    decoded = _codec.decode(tree, [buffer])
    assert torch.equal(decoded, tensor) and decoded.stride() == tensor.stride()
