"""A step of one replica of one rank, beside PyTorch's own. The GPU is its alone."""

import gc
from functools import partial

import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh

from gpu import common
from lightship.torch import Replica


def measure(name: str, *, sharded: bool = False, wrapper: str = "") -> None:
    model = common.Transformer(2048, 14)
    if sharded:
        model.shard(init_device_mesh(common.DEVICE, (1,)))
    optimizer, batch = model.optimizer(), common.tokens(8, 2048)
    if wrapper == "Replica":
        with Replica(model, optimizer, job=name.replace(" ", "-"), max_replicas=1) as replica:
            step = partial(common.replica_step, replica, model, optimizer, batch)
            took = common.median_ms(step, 4, warm_up=5)
    else:
        wrapped = nn.parallel.DistributedDataParallel(model) if wrapper == "DDP" else model
        took = common.median_ms(partial(common.stock_step, wrapped, optimizer, batch), 4, warm_up=3)
    common.report(name, took, "ms a step")


def main() -> None:
    common.join_world("world", 0, 1)
    for each in (
        partial(measure, "plain"),
        partial(measure, "DDP", wrapper="DDP"),
        partial(measure, "Replica", wrapper="Replica"),
        partial(measure, "fully_shard", sharded=True),
        partial(measure, "Replica on fully_shard", sharded=True, wrapper="Replica"),
    ):
        each()
        gc.collect()
        torch.cuda.empty_cache()


if __name__ == "__main__":
    main()
