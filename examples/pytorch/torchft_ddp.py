"""A loop that is written for torchft, and knows nothing of Lightship.

lightship run --replicas 3 --kill-every 10s --kill-until-step 5000 -- \
    python -m lightship.torchft examples/pytorch/torchft_ddp.py --steps 10000
"""

import argparse
import itertools
import os
from typing import Any

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from torchft import (
    DistributedDataParallel,
    DistributedSampler,
    Manager,
    Optimizer,
    ProcessGroupGloo,
)


def replica_index() -> int:
    """torchft's launch scripts number the replicas, and `lightship run` names them a, b, c."""
    if "REPLICA_GROUP_ID" in os.environ:
        return int(os.environ["REPLICA_GROUP_ID"])
    return ord(os.environ.get("LIGHTSHIP_REPLICA", "a")[0]) - ord("a")


def main() -> None:
    parser = argparse.ArgumentParser(description="Fits a small network with torchft's API.")
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--replicas", type=int, default=3, help="the shares of the data")
    arguments = parser.parse_args()

    inputs = torch.randn(4096, 8, generator=torch.Generator().manual_seed(0))
    targets = inputs.sin().sum(dim=1, keepdim=True)
    dataset = TensorDataset(inputs, targets)
    sampler = DistributedSampler(
        dataset, replica_index(), arguments.replicas, group_rank=0, num_replicas=1
    )

    network = nn.Sequential(nn.Linear(8, 64), nn.Tanh(), nn.Linear(64, 1))
    adam = torch.optim.Adam(network.parameters(), lr=3e-3)

    def save() -> dict[str, Any]:
        return {"network": network.state_dict(), "adam": adam.state_dict()}

    def load(state: dict[str, Any]) -> None:
        network.load_state_dict(state["network"])
        adam.load_state_dict(state["adam"])

    manager = Manager(ProcessGroupGloo(), load, save, min_replica_size=1)
    model = DistributedDataParallel(manager, network)
    optimizer = Optimizer(manager, adam)

    batches = itertools.cycle(DataLoader(dataset, batch_size=32, sampler=sampler))
    while manager.current_step() < arguments.steps:
        x, y = next(batches)
        optimizer.zero_grad()  # Joins the quorum, and heals a replica that is behind.
        nn.functional.mse_loss(model(x), y).backward()
        optimizer.step()  # Votes, and updates the weights if the step is committed.
    manager.shutdown()

    with torch.no_grad():
        loss = nn.functional.mse_loss(network(inputs), targets)
    print(f"step {manager.current_step()}, loss {loss:.8f}")


if __name__ == "__main__":
    main()
