"""Trains a small transformer on the bytes of a text, sharded within each replica (HSDP).

lightship run --replicas 2 --ranks-per-replica 2 -- python examples/pytorch/transformer.py
"""

import argparse
import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn import functional
from torch.utils.data import TensorDataset

from lightship.torch import Checkpoints, Loader, Replica

CONTEXT = 64
WIDTH = 64


class Transformer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.tokens = nn.Embedding(256, WIDTH)
        self.positions = nn.Embedding(CONTEXT, WIDTH)
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, batch_first=True, norm_first=True)
            for _ in range(2)
        )
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 256))

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        hidden = self.tokens(tokens) + self.positions(torch.arange(CONTEXT, device=tokens.device))
        mask = nn.Transformer.generate_square_subsequent_mask(CONTEXT, device=tokens.device)
        for block in self.blocks:
            hidden = block(hidden, mask, is_causal=True)
        scores: torch.Tensor = self.head(hidden)
        return scores


def read_dataset(path: Path) -> TensorDataset:
    """Runs of bytes, each with the run that starts one byte later."""
    text = torch.tensor(list(path.read_bytes()))
    if len(text) <= CONTEXT:
        sys.exit(f"{path} is too short; give a text of over {CONTEXT} bytes")
    runs = text.unfold(0, CONTEXT + 1, CONTEXT)
    return TensorDataset(runs[:, :-1], runs[:, 1:])


def sharded_model(device: str) -> Transformer:
    """To torch.distributed the world is one replica. Lightship joins the replicas."""
    mesh = init_device_mesh(device, (dist.get_world_size(),))
    model = Transformer().to(device)
    for block in model.blocks:
        fully_shard(block, mesh=mesh)
    fully_shard(model, mesh=mesh)
    return model


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--text", type=Path, default=argparse.__file__, help="default: some Python")
    parser.add_argument("--global-batches", type=int, default=4, help="micro-batches in a step")
    parser.add_argument("--checkpoints", metavar="FOLDER", help="save there, and resume from there")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--wire", default="widen", help="int8 sends a quarter of the bytes")
    flags = parser.parse_args()

    torch.set_num_threads(1)  # The ranks may share a machine.
    torch.manual_seed(0)
    if flags.device == "cuda":
        if torch.cuda.device_count() < int(os.environ["LOCAL_WORLD_SIZE"]):
            sys.exit("--device cuda needs a GPU for each rank, and PyTorch built for CUDA")
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if flags.device == "cuda" else "gloo")
    dataset = read_dataset(flags.text)
    model = sharded_model(flags.device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, flags.steps)

    with Replica(
        model,
        optimizer,
        state={"scheduler": scheduler},
        global_batches=flags.global_batches,
        seed=0,
        wire=flags.wire,
        heal="rolling",  # A joiner follows with no batches while its state arrives.
        checkpoints=Checkpoints(flags.checkpoints, every=50) if flags.checkpoints else None,
    ) as replica:
        loader = Loader(replica, dataset, batch_size=4 * replica.ranks_per_replica)
        for step in replica.steps(flags.steps):
            optimizer.zero_grad()
            for inputs, targets in loader:  # The replicas reduce once, however many these are.
                scores = model(inputs.to(flags.device)).mT
                loss = functional.cross_entropy(scores, targets.to(flags.device), reduction="sum")
                loss.backward()
                tokens = targets.numel()
                replica.add_weight(tokens)
                replica.record("loss", loss / tokens, weight=tokens)
            if replica.commit():
                norm = replica.clip_grad_norm_(1.0)
                optimizer.step()
                scheduler.step()
                due = step % 20 == 0 or step == flags.steps - 1
                if due and replica.is_primary and replica.rank == 0:
                    print(f"step {step}: gradient norm {norm:.3f}, {replica.metrics}")
    dist.destroy_process_group()
    return os.EX_TEMPFAIL if replica.outcome == "drained" else 0


if __name__ == "__main__":
    sys.exit(main())
