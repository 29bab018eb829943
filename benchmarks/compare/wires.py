"""Gradients in 8 and 4 bits: their bytes, their speed on a slow link, and their final loss."""

import contextlib
import runpy
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.nn import functional

from compare import contenders, network
from compare.contenders import ReplicaConfig
from compare.processes import Tell, Worker, results
from compare.tasks import EXAMPLE
from lightship.torch import DiLoCo, Loader, Replica

RANKS = 4
LINK = 1e9 / 8
REDUCED_BYTES = 64 << 20
GLOO = "PyTorch's Gloo"
SEEDS = 3


def _reduce(tell: Tell, index: int, hosts: list[network.Host], address: str, turns: int) -> None:
    hosts[index].enter()
    contenders.join_gloo(ReplicaConfig(f"{hosts[0].address}:29500", index, RANKS))
    values = torch.randn(REDUCED_BYTES // 4, generator=torch.Generator().manual_seed(index))
    found: dict[str, dict[str, list[float]]] = {}

    def measure(name: str, reduce: Callable[[torch.Tensor], object]) -> None:
        row = found[name] = {"seconds": [], "bytes": []}
        reduce(tensor := values.clone())
        for _ in range(turns):
            tensor.copy_(values)
            before = sum(host.received() for host in hosts)
            dist.barrier()
            start = time.monotonic()
            reduce(tensor)
            dist.barrier()
            row["seconds"].append(time.monotonic() - start)
            row["bytes"].append(sum(host.received() for host in hosts) - before)
            dist.barrier()

    def step(replica: Replica, tensor: torch.Tensor) -> None:
        assert replica.start_step()
        model[0].grad = tensor
        assert replica.commit()

    model = torch.nn.ParameterList([torch.zeros_like(values)])
    sgd = torch.optim.SGD(model.parameters())
    measure(GLOO, dist.all_reduce)
    for wire in ("widen", "int8", "int4"):
        with Replica(model, sgd, address=address, job=wire, min_replicas=RANKS, wire=wire) as each:
            measure(wire, partial(step, each))
    tell(found)


def speed(share: float) -> dict[str, Any]:
    """Ours is a whole step of a Replica, with its error feedback and its vote."""
    with (
        network.lan() as lan,
        contenders.LIGHTSHIP.lighthouse(RANKS, network.HUB) as lighthouse,
        contextlib.ExitStack() as stack,
    ):
        hosts = [lan.host(LINK) for _ in range(RANKS)]
        arguments = hosts, lighthouse.address, round(30 * share)
        workers = [stack.enter_context(Worker(_reduce, n, *arguments)) for n in range(RANKS)]
        found: dict[str, Any] = workers[0].result()
        return found


def _train(
    tell: Tell, index: int, address: str, diloco: bool, wire: str, seed: int, steps: int
) -> None:
    example = runpy.run_path(str(EXAMPLE))
    dataset = example["read_dataset"](Path(example["argparse"].__file__))
    torch.manual_seed(seed)
    model = example["Transformer"]()
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    options: dict[str, Any] = {"address": address, "replica": f"r{index}", "min_replicas": RANKS}
    options |= {"wire": wire, "seed": seed, "state": {"scheduler": scheduler}}
    trainer: DiLoCo | Replica
    if diloco:
        outer = torch.optim.SGD(model.parameters(), lr=0.7, momentum=0.6, nesterov=True)
        trainer = DiLoCo(
            model, optimizer, outer, sync_every=20, fragments=2, delay=2, blend=0.5, **options
        )
    else:
        trainer = Replica(model, optimizer, **options)
    loader = Loader(trainer, dataset, batch_size=4)
    for _ in trainer.steps(steps):
        optimizer.zero_grad()
        for inputs, targets in loader:
            functional.cross_entropy(model(inputs).mT, targets).backward()
        if isinstance(trainer, DiLoCo) or trainer.commit():
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            scheduler.step()
    inputs, targets = (each[index::RANKS] for each in dataset.tensors)
    with torch.no_grad():
        tell(functional.cross_entropy(model.eval()(inputs).mT, targets).item())


def loss(share: float) -> dict[str, Any]:
    """The final weights' loss over the whole text, for each seed."""
    found: dict[str, dict[str, list[float]]] = {}
    for name, diloco, wire in [("every step", False, "int8"), ("DiLoCo", True, "int4")]:
        found[name] = {"widen": [], wire: []}
        for each, losses in found[name].items():
            for seed in range(SEEDS):
                with contenders.LIGHTSHIP.lighthouse(RANKS) as lighthouse:
                    arguments = lighthouse.address, diloco, each, seed, round(600 * share)
                    losses.append(sum(results(RANKS, _train, *arguments)) / RANKS)
    return found
