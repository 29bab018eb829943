"""Shards its model over the ranks. It has no checkpoint but those of a drain and of the end."""

import time

import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard

import model
import records
from lightship.torch import Checkpoints, Replica

dist.init_process_group("gloo")
layer = torch.nn.Linear(1, dist.get_world_size(), bias=False, dtype=torch.float64)
torch.nn.init.zeros_(layer.weight)
fully_shard(layer)
optimizer = torch.optim.SGD(layer.parameters(), lr=model.RATE)
checkpoints = Checkpoints("checkpoints", every=10**6)

with Replica(
    layer, optimizer, global_batches=model.GLOBAL_BATCHES, checkpoints=checkpoints
) as replica:
    while replica.start_step(records.last_step()):
        optimizer.zero_grad()
        for batch in replica.batches():
            errors = layer(torch.ones(1, dtype=torch.float64)) - model.target(batch, replica.rank)
            (errors.square().sum() / 2).backward()
        time.sleep(0.3)
        if replica.commit():
            optimizer.step()
            records.write(replica, "commit", weight=layer.weight.to_local().item())
    records.write(replica, replica.outcome)
dist.destroy_process_group()
