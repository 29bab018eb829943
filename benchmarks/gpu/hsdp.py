"""Two replicas of two ranks under fully_shard, beside stock HSDP on the same four processes.

The runs take the same batches, so they must end with the same loss.
"""

import math
import os
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

import lightship
from gpu import common
from lightship.torch import ManagedProcessGroup, Replica


def managed_step(
    manager: lightship.Manager, model: Any, optimizer: torch.optim.Optimizer, batch: torch.Tensor
) -> None:
    """As a torchft loop has it: each unit's hook averages over the replicas."""
    manager.start_step()
    optimizer.zero_grad()
    model(batch).backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    if manager.should_commit():
        optimizer.step()


def main() -> None:
    place = 2 * "ab".index(common.REPLICA) + common.RANK
    common.join_world("world", place, 4)
    mesh = init_device_mesh(common.DEVICE, (2, 2), mesh_dim_names=("replicate", "shard"))
    batch = common.tokens(4, 512, seed=place)
    losses = {}

    def build(sharded_over: Any) -> tuple[Any, torch.optim.Optimizer]:
        model = common.Transformer(512, 6)
        model.shard(sharded_over)
        return model, model.optimizer()

    def measure(name: str, model: Any, step: Any) -> None:
        took = common.median_ms(step, 3, warm_up=5)
        with torch.no_grad():
            losses[name] = model(batch).item()
        if common.REPLICA == "a":
            common.report(f"{name}{connections}", took, "ms a step")

    limit = os.environ.get("CUDA_DEVICE_MAX_CONNECTIONS")
    connections = f", {limit} connection" if limit else ""
    model, optimizer = build(mesh)
    measure("stock HSDP", model, partial(common.stock_step, model, optimizer, batch))

    model, optimizer = build(mesh["shard"])
    with Replica(model, optimizer, job="replica", min_replicas=2) as replica:
        measure("Replica", model, partial(common.replica_step, replica, model, optimizer, batch))
        replica.finish()

    model, optimizer = build(mesh["shard"])
    with lightship.Manager(job="managed", min_replicas=2) as manager:
        average = partial(dist.all_reduce, op=dist.ReduceOp.AVG, group=ManagedProcessGroup(manager))
        for unit in (*model.blocks, model):
            unit.set_all_reduce_hook(average)
        step = partial(managed_step, manager, model, optimizer, batch)
        measure("ManagedProcessGroup", model, step)
        manager.finish()

    if not all(math.isclose(loss, losses["stock HSDP"], rel_tol=2e-3) for loss in losses.values()):
        raise RuntimeError(f"the losses differ: {losses}")


if __name__ == "__main__":
    main()
