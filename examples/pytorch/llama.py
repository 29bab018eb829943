"""Trains a small Llama on streamed and packed text, with FSDP2 and tensor parallelism.

lightship run --replicas 2 --ranks-per-replica 4 -- python examples/pytorch/llama.py --tp 2
"""

import argparse
import math
import os
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    ParallelStyle,
    PrepareModuleInput,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)
from torch.nn import functional

from lightship.torch import Checkpoints, Loader, Replica, Stream

# A token is a byte, the end of a paragraph, or padding. The rest make the number divide evenly.
END, PAD, VOCABULARY = 256, 257, 264
CONTEXT, WIDTH, HEAD, HIDDEN, LAYERS = 64, 64, 16, 176, 2
ROWS_PER_RANK, WARM_UP = 8, 10


class Paragraphs:
    """One shard: the tokens of each paragraph of a UTF-8 file, with its place as the cursor."""

    def __init__(self, path: Path) -> None:
        self.file = path.open(encoding="utf-8-sig")

    def __iter__(self) -> Iterator[list[int]]:
        with self.file:
            lines: list[str] = []
            # Iterating over the file itself would disable tell().
            while (line := self.file.readline()) or lines:
                if line.strip():
                    lines.append(line.rstrip("\n"))
                elif lines:
                    yield [*"\n".join(lines).encode(), END]
                    lines = []

    def state_dict(self) -> dict[str, int]:
        return {"place": self.file.tell()}

    def load_state_dict(self, state: dict[str, int]) -> None:
        self.file.seek(state["place"])


def rotated(heads: torch.Tensor) -> torch.Tensor:
    """Rotary position embeddings."""
    speeds = 10_000 ** -(torch.arange(0, HEAD, 2, device=heads.device) / HEAD)
    angles = torch.outer(torch.arange(CONTEXT, device=heads.device), speeds)
    cos, sin, (x, y) = angles.cos(), angles.sin(), heads.chunk(2, -1)
    return torch.cat([x * cos - y * sin, x * sin + y * cos], -1)


class Attention(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.q, self.k, self.v, self.out = (nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(4))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        # Under tensor parallelism a rank has only some of the heads.
        q, k, v = (f(x).unflatten(2, (-1, HEAD)).transpose(1, 2) for f in (self.q, self.k, self.v))
        mixed = functional.scaled_dot_product_attention(rotated(q), rotated(k), v, is_causal=True)
        result: torch.Tensor = self.out(mixed.transpose(1, 2).flatten(2))
        return result


class FeedForward(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.gate, self.up = (nn.Linear(WIDTH, HIDDEN, bias=False) for _ in range(2))
        self.down = nn.Linear(HIDDEN, WIDTH, bias=False)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        result: torch.Tensor = self.down(functional.silu(self.gate(x)) * self.up(x))
        return result


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.attention_norm, self.attention = nn.RMSNorm(WIDTH), Attention()
        self.feed_forward_norm, self.feed_forward = nn.RMSNorm(WIDTH), FeedForward()

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = x + self.attention(self.attention_norm(x))
        result: torch.Tensor = x + self.feed_forward(self.feed_forward_norm(x))
        return result


class Llama(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, WIDTH)
        self.blocks = nn.Sequential(*(Block() for _ in range(LAYERS)))
        self.norm, self.head = nn.RMSNorm(WIDTH), nn.Linear(WIDTH, VOCABULARY, bias=False)

    def forward(self, tokens: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        scores = self.head(self.norm(self.blocks(self.embedding(tokens))))
        return functional.cross_entropy(scores.mT, targets, ignore_index=PAD, reduction="sum")


def parallelize(model: Llama, mesh: DeviceMesh) -> None:
    """This is plain PyTorch, to which the world is one replica. Replica reads the result."""
    by_position = Shard(1)
    plan: dict[str, ParallelStyle] = {
        "embedding": RowwiseParallel(input_layouts=Replicate(), output_layouts=by_position),
        "norm": SequenceParallel(),
        "head": ColwiseParallel(input_layouts=by_position, output_layouts=Replicate()),
    }
    for part, (*columns, row) in {
        "attention": ("q", "k", "v", "out"),
        "feed_forward": ("gate", "up", "down"),
    }.items():
        plan[f"blocks.*.{part}_norm"] = SequenceParallel()
        plan[f"blocks.*.{part}"] = PrepareModuleInput(
            input_layouts=by_position, desired_input_layouts=Replicate()
        )
        plan |= {f"blocks.*.{part}.{name}": ColwiseParallel() for name in columns}
        plan[f"blocks.*.{part}.{row}"] = RowwiseParallel(output_layouts=by_position)
    if mesh["tp"].size() > 1:
        parallelize_module(model, mesh["tp"], plan)
    for module in (*model.blocks, model):
        fully_shard(module, mesh=mesh["dp"])


def measure(model: Llama, rows: torch.Tensor) -> dict[str, torch.Tensor]:
    """The loss, summed over the tokens that are not padding, and the number of those."""
    inputs, targets = rows[:, :-1], rows[:, 1:]
    return {"loss": model(inputs, targets), "tokens": (targets != PAD).sum()}


def parse_flags() -> argparse.Namespace:
    python = sorted(Path(os.__file__).parent.glob("*.py"))
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--text", nargs="+", type=Path, default=python[4:], help="default: Python's own library")
    add("--validation", nargs="+", type=Path, default=python[:4])
    add("--steps", type=int, default=300)
    add("--passes", type=int, help="end sooner, after so many passes over the text")
    add("--tp", type=int, choices=[1, 2, 4], default=1, help="tensor-parallel ranks")
    add("--global-batches", type=int, default=4, help="micro-batches in a step")
    add("--evaluate-every", type=int, default=100, metavar="STEPS")
    add("--checkpoints", metavar="FOLDER", help="save there, and resume from there")
    return parser.parse_args()


def main() -> int:
    flags = parse_flags()
    torch.set_num_threads(1)  # The ranks may share a machine.
    torch.manual_seed(0)
    dist.init_process_group("gloo")
    data_size, rest = divmod(dist.get_world_size(), flags.tp)
    if rest:
        sys.exit(f"--tp {flags.tp} needs a multiple of that as --ranks-per-replica")
    model = Llama()
    parallelize(model, init_device_mesh("cpu", (data_size, flags.tp), mesh_dim_names=("dp", "tp")))
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-3, betas=(0.9, 0.95))
    scheduler = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min(1, (step + 1) / WARM_UP) * (1 - step / max(1, flags.steps))
    )
    # A row has one more token than the context, since each target is the next input.
    packed = partial(Stream, open=Paragraphs, pack=CONTEXT + 1, pad=PAD)
    text, validation = packed(flags.text, shuffle_buffer=100), packed(flags.validation)
    batch_size = ROWS_PER_RANK * data_size

    with Replica(
        model,
        optimizer,
        state={"scheduler": scheduler},
        global_batches=flags.global_batches,  # With the seed, faults do not change the result.
        seed=0,
        heal="rolling",
        checkpoints=flags.checkpoints and Checkpoints(flags.checkpoints, every=50, background=True),
    ) as replica:
        loader = Loader(replica, text, batch_size, passes=flags.passes, num_workers=1)

        def report(line: str) -> None:
            if replica.is_primary and replica.rank == 0:
                print(f"step {replica.step}, pass {loader.current_pass}: {line}", flush=True)

        for _ in replica.steps(flags.steps):
            optimizer.zero_grad()
            for rows in loader:
                sums = measure(model, rows)
                sums["loss"].backward()
                replica.add_weight(sums["tokens"])
                replica.record("loss", sums["loss"] / sums["tokens"], weight=sums["tokens"])
            if not replica.commit():
                continue
            norm = replica.clip_grad_norm_(1.0)
            optimizer.step()
            scheduler.step()
            if replica.step % 20 == 1:
                report(f"gradient norm {norm:.3f}, {replica.metrics}")
            last = replica.step == flags.steps or loader.current_pass >= (flags.passes or math.inf)
            if last or replica.step % flags.evaluate_every == 0:
                totals = replica.evaluate(validation, partial(measure, model), batch_size)
                mean = totals["loss"] / totals["tokens"]
                report(f"validation loss {mean:.5f} over {totals['tokens']} tokens")
    dist.destroy_process_group()
    return os.EX_TEMPFAIL if replica.outcome == "drained" else 0


if __name__ == "__main__":
    sys.exit(main())
