"""Buckets follow the order in which gradients become ready, on every replica alike."""

import os

import pytest
import torch
from torch import nn
from torch.distributed.fsdp import fully_shard

from cluster import stop
from harness import wait_until
from lightship.torch import Replica
from training import bytes_sent, join_ranks, me, report_commit, sgd, shards, until_stopped

WIDTH = 64


class Blocks(nn.Module):
    """Neither the order of its parameters nor the reverse is that of the backward pass."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.blocks = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(8))
        self.head = nn.Linear(WIDTH, 1)
        self.embedding = nn.Linear(1, WIDTH)
        self.never_used = nn.Linear(1, 1)

    def forward(self, x, on_first_block=None):
        x = self.blocks[0](self.embedding(x)).tanh()
        if on_first_block:
            x.register_hook(lambda _: on_first_block())
        for block in self.blocks[1:]:
            x = block(x).tanh()
        return self.head(x).square().mean()


def send_before_the_first_block(compiled):
    model = Blocks()
    for block in model.blocks if compiled else ():
        block.compile(backend="aot_eager")
    if os.environ["WORLD_SIZE"] != "1":
        mesh = join_ranks()
        for unit in (*model.blocks, model):
            fully_shard(unit, mesh=mesh)
    torchs, optimizer = bytes_sent(), sgd(model, lr=0.01)
    with Replica(model, optimizer, bucket_bytes=4096) as replica:
        size = 4 * sum(p.numel() for p in model.parameters()) // replica.ranks_per_replica
        together = 0

        def await_most():
            wait_until(lambda: sum(bytes_sent(torchs).values()) - before >= 0.75 * size, "overlap")

        for _ in until_stopped(replica):
            optimizer.zero_grad()
            # A process's first pass only watches, and one in a new quorum sends the layout too.
            together = together + 1 if replica.num_participants == 2 else 0
            before = sum(bytes_sent(torchs).values())
            for batch in replica.batches():
                model(torch.full((2, 1), batch % 5.0), together > 2 and await_most).backward()
            if replica.commit():
                optimizer.step()
                report_commit(replica, together=together, weights=sum(shards(model)))


@pytest.mark.core
@pytest.mark.parametrize(("ranks", "compiled"), [(2, False), (1, False), (1, True)])
def test_most_bytes_have_left_when_backward_reaches_the_first_block(cluster, ranks, compiled):
    first = cluster.start(send_before_the_first_block, 0, ranks, compiled=compiled)
    first.contributed(step=3)
    joiner = cluster.start(send_before_the_first_block, 1, ranks, compiled=compiled)
    joiner.contributed(together=5)
    stop([first, joiner])
    assert first.events()[-1]["weights"] == joiner.events()[-1]["weights"]
    assert "not committed" not in first[0].output


def train_in_own_order():
    layers = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(4))
    optimizer = sgd(layers, lr=0.01)
    with Replica(layers, optimizer, bucket_bytes=4096, global_batches=2, audit_every=1) as replica:
        for step in replica.steps(6):
            optimizer.zero_grad()
            layers[1].requires_grad_(step not in (2, 3))
            for _ in replica.batches():
                nn.Sequential(*layers[:: 1 if me() else -1])(torch.ones(WIDTH)).sum().backward()
            assert replica.commit()
            optimizer.step()


def test_replicas_agree_though_their_passes_differ_and_one_has_none(cluster):
    cluster.run(train_in_own_order, 3)
