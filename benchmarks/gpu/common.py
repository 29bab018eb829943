"""What the GPU benchmarks share: the device, a model, timing, and how they report."""

import json
import os
import statistics
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

from lightship.torch import Replica

# A dry run takes the same steps with tiny tensors on the CPU. Its figures mean nothing.
REAL = os.environ.get("TEST_ON_GPU") == "1"
DEVICE = "cuda" if REAL else "cpu"
REPLICA = os.environ["LIGHTSHIP_REPLICA"]
RANK = int(os.environ["RANK"])
SCRATCH = Path(os.environ["TEST_SCRATCH"])
VOCABULARY = 32_000 if REAL else 64

# The ranks share one GPU, which NCCL allows if it takes them to be on different hosts.
os.environ["NCCL_HOSTID"] = f"process{os.getpid()}"
if REAL:
    torch.cuda.set_device(0)


def report(name: str, value: float, unit: str) -> None:
    """Prints a figure in the form that the runner collects."""
    if RANK == 0:
        print("FIGURE", json.dumps([name, value, unit]), flush=True)


def now() -> float:
    """The time in seconds, once the GPU has done all its work."""
    if REAL:
        torch.cuda.synchronize()
    return time.perf_counter()


def median_ms(call: Callable[[], object], repeats: int, *, warm_up: int, runs: int = 3) -> float:
    """Times runs of several calls, within which the host may be ahead of the GPU."""
    for _ in range(warm_up):
        call()
    times = []
    for _ in range(runs if REAL else 1):
        start = now()
        for _ in range(repeats if REAL else 1):
            call()
        times.append(1000 * (now() - start) / repeats)
    return statistics.median(times)


def meet(place: str, replicas: Iterable[str]) -> None:
    """Waits until these replicas are all here. The runner's timeout bounds it."""
    (SCRATCH / f"{place}-{REPLICA}").touch()
    while not all((SCRATCH / f"{place}-{name}").exists() for name in replicas):
        time.sleep(0.002)


def join_world(name: str, rank: int, size: int) -> None:
    backend, place = "nccl" if REAL else "gloo", (SCRATCH / name).as_uri()
    dist.init_process_group(backend, init_method=place, rank=rank, world_size=size)


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.heads = max(width // 128, 1)
        self.norms = nn.ModuleList(nn.RMSNorm(width) for _ in range(2))
        self.q, self.k, self.v, self.out = (nn.Linear(width, width, bias=False) for _ in range(4))
        self.gate, self.up = (nn.Linear(width, 4 * width, bias=False) for _ in range(2))
        self.down = nn.Linear(4 * width, width, bias=False)

    def forward(self, x: torch.Tensor) -> Any:
        h = self.norms[0](x)
        q, k, v = (
            part(h).unflatten(-1, (self.heads, -1)).transpose(1, 2)
            for part in (self.q, self.k, self.v)
        )
        mixed = nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        h = self.norms[1](x)
        return x + self.down(nn.functional.silu(self.gate(h)) * self.up(h))


class Transformer(nn.Module):
    """Shaped as Llama is, and returns its loss. Width 2048 and 14 blocks make 1.07 billion."""

    def __init__(self, width: int, blocks: int) -> None:
        super().__init__()
        torch.manual_seed(0)
        width, blocks = (width, blocks) if REAL else (16, 2)
        with torch.device(DEVICE):
            self.embedding = nn.Embedding(VOCABULARY, width)
            self.blocks = nn.Sequential(*(Block(width) for _ in range(blocks)))
            self.norm = nn.RMSNorm(width)
            self.head = nn.Linear(width, VOCABULARY, bias=False)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        with torch.autocast(DEVICE, torch.bfloat16, enabled=REAL):
            logits = self.head(self.norm(self.blocks(self.embedding(tokens[:, :-1]))))
        return nn.functional.cross_entropy(logits.flatten(0, 1).float(), tokens[:, 1:].flatten())

    def shard(self, mesh: DeviceMesh) -> None:
        """Each block is a unit, which computes in bfloat16 and reduces in float32."""
        policy = MixedPrecisionPolicy(torch.bfloat16 if REAL else None, torch.float32)
        for unit in (*self.blocks, self):
            fully_shard(unit, mesh=mesh, mp_policy=policy)

    def optimizer(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=1e-4, fused=True)


def tokens(rows: int, length: int, seed: int = 0) -> torch.Tensor:
    shape = (rows, length + 1) if REAL else (2, 9)
    return torch.randint(VOCABULARY, shape, generator=torch.Generator().manual_seed(seed)).to(
        DEVICE
    )


def stock_step(model: nn.Module, optimizer: torch.optim.Optimizer, batch: torch.Tensor) -> None:
    optimizer.zero_grad()
    model(batch).backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()


def replica_step(
    replica: Replica, model: nn.Module, optimizer: torch.optim.Optimizer, batch: torch.Tensor
) -> bool:
    """One attempt. False if it was refused."""
    if not replica.start_step():
        raise RuntimeError(f"the job has ended: {replica.outcome}")
    optimizer.zero_grad()
    for _ in replica.batches():
        model(batch).backward()
    if committed := replica.commit():
        replica.clip_grad_norm_(1.0)
        optimizer.step()
    return committed
