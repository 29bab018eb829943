"""The trainer's side of a test: models, data, and ways to see what happened."""

import contextlib
import os
import select
import signal
import socket
import struct
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor

from trainer import emit


def me():
    """This replica's index."""
    return int(os.environ["LIGHTSHIP_REPLICA"].removeprefix("r"))


def scratch():
    return Path(os.environ["TEST_SCRATCH"])


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def small_model(seed=0, dropout=0.0):
    """Its layers have 5 rows and 1, so over 2 ranks one is uneven and one has an empty shard."""
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(3, 5), nn.Tanh(), nn.Dropout(dropout), nn.Linear(5, 1)).double()


def join_ranks():
    """Returns the mesh of this replica's ranks."""
    rank, ranks = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    if not dist.is_initialized():
        store = dist.FileStore(os.environ["TEST_STORE"], ranks)
        dist.init_process_group("gloo", store=store, rank=rank, world_size=ranks)
    return init_device_mesh("cpu", (ranks,))


def shard(model, **options):
    """Leaves the model plain in a replica of one rank. The last layer belongs to the root."""
    if os.environ["WORLD_SIZE"] != "1":
        options.setdefault("mesh", join_ranks())
        for layer in list(model.children())[:-1]:
            if isinstance(layer, nn.Linear):
                fully_shard(layer, **options)
        fully_shard(model, **options)
    return model


def sgd(model, lr=0.1, **options):
    return torch.optim.SGD(model.parameters(), lr=lr, **options)


def rows(*key, count=4):
    """Inputs for small_model, which differ for every key."""
    generator = torch.Generator().manual_seed(hash(key) % 2**32)
    return torch.randn(count, 3, dtype=torch.float64, generator=generator)


def losses(model, inputs):
    return (model(inputs).flatten() - inputs.sum(1).sin()).square()


def loss(model, *key):
    return losses(model, rows(*key)).mean()


def whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def shards(model):
    """This rank's weights as a list. It runs no collective."""
    parts = (p.to_local() if isinstance(p, DTensor) else p for p in model.parameters())
    return [value for part in parts for value in part.flatten().tolist()]


def assert_same_weights(model, reference):
    pairs = zip(model.parameters(), reference.parameters(), strict=True)
    for ours, theirs in pairs:
        torch.testing.assert_close(whole(ours), theirs, rtol=1e-10, atol=1e-12)


def assert_same_gradients(model, reference):
    for (name, ours), theirs in zip(model.named_parameters(), reference.parameters(), strict=True):
        assert (ours.grad is None) == (theirs.grad is None), name
        if ours.grad is not None:
            torch.testing.assert_close(whole(ours.grad), theirs.grad, rtol=1e-10, atol=1e-12)


def until_stopped(replica):
    """Steps until the test resumes any rank, and then ends the job on all at the same step."""
    for step in replica.steps():
        # Waiting here leaves the processor to replicas that are starting.
        told, _, _ = select.select([0], [], [], 0.01)
        replica.record("stop", len(told), "max")
        yield step
        if replica.step > step and replica.metrics.get("stop"):
            replica.finish()


def report_commit(replica, **fields):
    emit(
        "commit",
        step=replica.step,
        contributing=replica.contributing,
        replicas=replica.num_participants,
        **fields,
    )


def bytes_sent(besides=()):
    """By descriptor, what the kernel has sent on each TCP socket of this process."""
    sent = {}
    for descriptor in set(map(int, os.listdir("/proc/self/fd"))) - set(besides):
        with contextlib.suppress(OSError):
            connection = socket.socket(fileno=descriptor)
            try:
                info = connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 216)
            finally:
                connection.detach()
            total, again = struct.unpack_from("QQ", info, 200)
            sent[descriptor] = total - again
    return sent


def warnings_of(replica):
    """The warnings that a replica's first rank has logged, less those of refused steps."""
    lines = replica[0].output.splitlines()
    return [line for line in lines if " WARNING lightship" in line and "not committed" not in line]
