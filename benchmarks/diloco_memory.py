"""Measures the memory that LocalSGD and DiLoCo add to a plain training loop.

`scripts/acceptance diloco` runs it, and it exits with 1 if LocalSGD misses its target. For each row
two real replicas train a model alone and then together. The figure is the larger rise in their peak
resident memory, in copies of the model.
"""

import argparse
import os
import resource
import subprocess
import sys

import torch
from torch import nn

from lightship.torch import DiLoCo, LocalSGD

TARGET = 2.5
FRAGMENTS = {"LocalSGD": 1, "DiLoCo": 1, "DiLoCo, 4 fragments": 4, "DiLoCo, 8 fragments": 8}
# The algorithm, the model, its dtype, and the wire.
ROWS = [
    ("LocalSGD", "transformer", "float32", "widen"),
    ("LocalSGD", "one tensor", "float32", "widen"),
    ("LocalSGD", "transformer", "bfloat16", "native"),
    ("LocalSGD", "transformer", "bfloat16", "widen"),
    ("DiLoCo", "transformer", "float32", "widen"),
    ("DiLoCo, 4 fragments", "transformer", "float32", "widen"),
    ("DiLoCo, 8 fragments", "transformer", "float32", "widen"),
]


def build(kind: str) -> nn.Module:
    """Both have about 100 million parameters."""
    if kind == "one tensor":
        return nn.Sequential(nn.Embedding(130_000, 768), nn.Linear(768, 8))
    blocks = [nn.TransformerEncoderLayer(768, 12, 3072) for _ in range(12)]
    return nn.Sequential(nn.Embedding(16_000, 768), *blocks, nn.Linear(768, 8))


def peak_bytes() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def train(algorithm: str, kind: str, dtype: str, wire: str) -> None:
    torch.manual_seed(0)
    torch.set_default_dtype(getattr(torch, dtype))
    model = build(kind)
    # A fused optimizer has no temporaries, behind whose peak a synchronisation could hide.
    inner = torch.optim.AdamW(model.parameters(), fused=True)

    def inner_step() -> None:
        inner.zero_grad()
        model(torch.randint(16_000, (4, 1))).square().mean().backward()
        inner.step()

    for _ in range(3):
        inner_step()
    plain = peak_bytes()
    count = FRAGMENTS[algorithm]
    if algorithm == "LocalSGD":
        job: DiLoCo = LocalSGD(model, inner, sync_every=1, wire=wire)
    else:
        outer = torch.optim.SGD(model.parameters(), lr=0.7, momentum=0.9, nesterov=True)
        job = DiLoCo(model, inner, outer, sync_every=count, fragments=count, wire=wire)
    with job:
        for _ in job.steps(2 * count + 2):
            inner_step()
    print((peak_bytes() - plain) / sum(parameter.nbytes for parameter in model.parameters()))


def measure(address: str, number: int) -> float:
    shared = {
        **os.environ,
        "OMP_NUM_THREADS": "1",
        "LIGHTSHIP_ADDRESS": address,
        "LIGHTSHIP_JOB": f"memory-{number}",
        "LIGHTSHIP_MIN_REPLICAS": "2",
        "LIGHTSHIP_HEARTBEAT_TIMEOUT": "60",
        "LIGHTSHIP_STRAGGLER_TIMEOUT": "600",
        "LIGHTSHIP_LOG_LEVEL": "warning",
    }
    trainers = [
        subprocess.Popen(
            [sys.executable, __file__, f"--train={number}"],
            env={**shared, "LIGHTSHIP_REPLICA": name},
            stdout=subprocess.PIPE,
        )
        for name in "ab"
    ]
    try:
        return max(float(trainer.communicate(timeout=900)[0]) for trainer in trainers)
    finally:
        for trainer in trainers:
            trainer.kill()
            trainer.wait()


def report(address: str) -> bool:
    """Prints the table, and returns whether the target is met."""
    print("| Algorithm | Model | dtype | `wire` | Copies |")
    print("|---|---|---|---|--:|")
    met = True
    for number, row in enumerate(ROWS):
        copies = measure(address, number)
        print(f"| {' | '.join(row)} | {copies:.2f} |", flush=True)
        algorithm, _, dtype, wire = row
        # A float32 buffer for 16-bit weights is two copies by itself.
        widened = dtype == "bfloat16" and wire == "widen"
        met &= algorithm != "LocalSGD" or copies <= TARGET + widened
    return met


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binary", nargs="?", default="lightship", help="the lightship program")
    parser.add_argument("--train", type=int, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.train is not None:
        return train(*ROWS[arguments.train])
    options = ["--listen=127.0.0.1:0", "--http=off", "--store=memory:", "--log-level=off"]
    command = [arguments.binary, "lighthouse", *options]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as lighthouse:
        try:
            met = report(
                next(s for s in lighthouse.stdout or () if "listening on" in s).split()[-1]
            )
        finally:
            lighthouse.kill()
    sys.exit(0 if met else 1)


if __name__ == "__main__":
    main()
